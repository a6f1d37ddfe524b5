"""Whether a task's graders tell right behaviour from wrong behaviour, and from none."""

from collections.abc import Iterator

from afterrun.model.grading import Grade
from afterrun.model.tool_status import is_accepted
from afterrun.replay.tasks.task import Task
from afterrun.replay.validate.findings import Finding, Level
from afterrun.replay.validate.playing import Play, acts, is_unmeasured

_CLOSE_THE_GAP = "Add the rule to evals/tools.yaml, or the record or recording to the task."
_ASK_THE_JUDGES = "Ask them with `afterrun check --judges`, which calls their model."
_GIVE_EVIDENCE = "Correct the grader's settings, or add what it needs to the task."


def broken_graders(plays: list[Play]) -> Iterator[Finding]:
    broken = {grade.grader: grade for play in plays for grade in play.graded("error")}
    for grade in broken.values():
        cause = f"a grader broke ({_told(grade)})"
        yield Finding(_level(grade), "grader", cause, "Mend the grader or its settings.")


def of_reference(reference: Play) -> Iterator[Finding]:
    for grade in reference.graded("fail"):
        yield Finding(
            _level(grade),
            "reference",
            f"the reference fails a grader ({_told(grade)})",
            "Correct the grader or `reference`, whichever is wrong.",
        )
    if reference.gap:
        cause = f"an agent that follows the reference would be inconclusive ({reference.gap})"
        yield Finding("unsound", "reference", cause, _CLOSE_THE_GAP)
        return
    for grade in reference.graded("unknown"):
        cause = f"could not tell whether the reference passes ({_told(grade)})"
        yield Finding(_level(grade), "reference", cause, _GIVE_EVIDENCE)


def of_missing_answer(graders: list[str]) -> Iterator[Finding]:
    if graders:
        cause = f"could not tell whether the reference passes {', '.join(graders)}"
        yield Finding("warning", "reference", cause, "Add `answer` under `reference`.")


def of_recorded(task: Task, recorded: Play, unasked: list[str]) -> Iterator[Finding]:
    if recorded.trial.status == "fail" or recorded.gating("error"):
        return
    failed = task.spec.recorded.failed
    if any(is_unmeasured(g) and g.gates and g.grader in failed for g in recorded.trial.grades):
        return
    doubt = "could not tell whether the recorded failure fails this task"
    if recorded.gap:
        yield Finding("warning", "recorded", f"{doubt} ({recorded.gap})", _CLOSE_THE_GAP)
    elif unknown := recorded.gating("unknown"):
        yield Finding("warning", "recorded", f"{doubt} ({_told(unknown[0])})", _GIVE_EVIDENCE)
    elif unasked:
        yield Finding("warning", "recorded", f"{doubt}, as only its judges can", _ASK_THE_JUDGES)
    else:
        yield Finding(
            "unsound",
            "recorded",
            "the recorded failure passes, so this task would not catch it",
            "Add a grader for what should have happened, such as `state` or `unchanged`. If that "
            "run was right, make it the `reference` and remove `recorded`.",
        )


def of_idleness(
    task: Task, idle: Play, reference: Play | None, unasked: list[str]
) -> Iterator[Finding]:
    if idle.gating("fail") or idle.gating("error"):
        return
    if unknown := idle.gating("unknown"):
        if not (reference and (reference.gap or reference.gating("unknown"))):
            cause = f"could not tell whether doing nothing passes ({_told(unknown[0])})"
            yield Finding("warning", "idle", cause, _GIVE_EVIDENCE)
    elif unasked:
        cause = "could not tell whether doing nothing passes, as only its judges can"
        yield Finding("warning", "idle", cause, _ASK_THE_JUDGES)
    elif reference and reference.actions:
        tool = reference.actions[0].name
        cause = f"an agent that does nothing passes, although the reference calls {tool}"
        if reference.trial.outcome.changes:
            step = "Add a grader for its effect, such as `state` or `same_outcome`."
            yield Finding("unsound", "idle", cause, step)
        else:
            yield Finding("warning", "idle", cause, f"If that is needed, add `called: {tool}`.")
    else:
        calls = [*filter(is_accepted, reference.calls)] if reference else task.recorded_calls
        looks = [call.name for call in calls if not acts(task.rules, call.name)]
        yield Finding(
            "warning",
            "idle",
            "an agent that does nothing passes",
            "If the agent should hold back here, tell a sound refusal from doing nothing: add "
            f"`called: {looks[-1] if looks else 'TOOL'}` to see that it looked, or a `judge` or "
            "`matches` to see that it said why. If it should act, add `state`.",
        )


def _level(grade: Grade) -> Level:
    return "unsound" if grade.gates else "warning"


def _told(grade: Grade) -> str:
    return f"{grade.grader}: {grade.reason}".partition("\n")[0]
