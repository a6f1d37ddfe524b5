"""Every check of one task."""

from collections.abc import Iterator

from afterrun.graders.grader import Grader
from afterrun.graders.judging.judge import Judge
from afterrun.replay.tasks.task import Task
from afterrun.replay.validate import behaviour
from afterrun.replay.validate.findings import Checked, Finding
from afterrun.replay.validate.history import Tally, never_solved
from afterrun.replay.validate.late_start import mistake_in_history
from afterrun.replay.validate.playing import (
    Play,
    is_unmeasured,
    play,
    play_recorded,
    reference_calls,
)
from afterrun.replay.validate.reach import of_order, still_wanted
from afterrun.replay.validate.values import unknowable_values


def check_task(task: Task, graders: list[Grader], trials: Tally, ask_judges: bool) -> Checked:
    spec, path = task.spec, str(task.file.path)
    if not any(grader.options.gates for grader in graders):
        cause = "it has no grader that gates, so every trial is inconclusive"
        step = "Add one under `graders`, such as `state` or `unchanged`."
        return Checked(task.id, path, [Finding("unsound", "grader", cause, step)])
    asked = graders if ask_judges else without_judges(graders)
    unasked = [grader for grader in graders if grader not in asked]
    deciders = [grader.name for grader in unasked if grader.options.gates]

    idle = play(task, asked, [], "")
    if asked != without_judges(asked) and not idle.gating("fail"):
        idle = play(task, asked, [], "OK.")  # a judge is not asked about an empty answer
    unanswered = _needing_an_answer(task, asked)
    able = [grader for grader in asked if grader.name not in unanswered]
    reference = recorded = None
    if spec.reference:
        reference = play(task, able, reference_calls(task), spec.reference.answer)
    if spec.recorded.calls or spec.recorded.answer or spec.recorded.failed or spec.recorded.error:
        recorded = play_recorded(task, asked)
    plays = [one for one in (idle, recorded, reference) if one]

    unknowable = unknowable_values(task, _asking_for_more(asked, idle), reference, plays)
    findings = [
        *behaviour.broken_graders(plays),
        *(
            behaviour.of_reference(reference)
            if reference
            else _unproven(task, asked, idle, recorded, trials)
        ),
        *of_order(task, asked),
        *behaviour.of_missing_answer(unanswered),
        *(behaviour.of_recorded(task, recorded, deciders) if recorded else ()),
        *behaviour.of_idleness(task, idle, reference, deciders),
        # An agent that passed has shown that the merely doubtful values can be worked out.
        *(one for one in unknowable if one.level == "unsound" or not trials.passed),
        *never_solved(task.id, trials),
    ]
    unmeasured = [grade.grader for grade in idle.trial.grades if is_unmeasured(grade)]
    return Checked(task.id, path, findings, [*(grader.name for grader in unasked), *unmeasured])


def without_judges(graders: list[Grader]) -> list[Grader]:
    return [grader for grader in graders if not isinstance(grader.check, Judge)]


def _needing_an_answer(task: Task, graders: list[Grader]) -> list[str]:
    """Those that cannot grade a reference that has only calls."""
    if not task.spec.reference or task.spec.reference.answer is not None:
        return []
    by_code = without_judges(graders)
    unknown_without, unknown_with = (
        {g.grader for g in play(task, by_code, reference_calls(task), answer).graded("unknown")}
        for answer in (None, "")
    )
    return [g.name for g in graders if g not in by_code or g.name in unknown_without - unknown_with]


def _asking_for_more(graders: list[Grader], idle: Play) -> list[Grader]:
    """An agent needs to know no value to leave it as it is."""
    content = {grade.grader for grade in idle.graded("pass")}
    return [grader for grader in graders if grader.name not in content]


def _unproven(
    task: Task, graders: list[Grader], idle: Play, recorded: Play | None, trials: Tally
) -> Iterator[Finding]:
    """With no reference, only a trial that passed shows that the task can be solved."""
    if trials.passed:
        return
    findings = []
    for expected, obstacle in still_wanted(task, graders, [idle], recorded):
        if cause := mistake_in_history(task, expected, obstacle) or obstacle:
            findings.append(cause.finding)
    yield from dict.fromkeys(findings)
    if not findings:
        yield Finding(
            "warning",
            "reference",
            "it has no reference, so nothing shows that it can be solved",
            "Add `reference`, with the `calls` and the `answer` of one right solution.",
        )
