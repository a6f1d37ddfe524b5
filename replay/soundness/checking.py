"""Every check of one task."""

from collections.abc import Iterator

from afterrun.graders.grader import Grader
from afterrun.graders.judging.judge import Judge
from afterrun.replay.promotion.expectations import out_of_reach
from afterrun.replay.soundness import behaviour
from afterrun.replay.soundness.findings import Checked, Finding
from afterrun.replay.soundness.history import Tally, never_solved
from afterrun.replay.soundness.playing import is_unmeasured, play, reference_calls
from afterrun.replay.soundness.values import unknowable_values
from afterrun.replay.task import Task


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
    reference = spec.reference and play(task, asked, reference_calls(task), spec.reference.answer)
    recorded = None
    if spec.recorded.calls or spec.recorded.answer or spec.recorded.failed:
        recorded = play(task, asked, task.recorded_calls, spec.recorded.answer)
    plays = [one for one in (idle, recorded, reference) if one]

    findings = [
        *behaviour.broken_graders(plays),
        *(behaviour.of_reference(reference) if reference else _unproven(task, trials)),
        *(behaviour.of_recorded(task, recorded, deciders) if recorded else ()),
        *behaviour.of_idleness(task, idle, reference, deciders),
        *unknowable_values(task, asked, reference, plays),
        *never_solved(task.id, trials),
    ]
    unmeasured = [grade.grader for grade in idle.trial.grades if is_unmeasured(grade)]
    return Checked(task.id, path, findings, [*(grader.name for grader in unasked), *unmeasured])


def without_judges(graders: list[Grader]) -> list[Grader]:
    return [grader for grader in graders if not isinstance(grader.check, Judge)]


def _unproven(task: Task, trials: Tally) -> Iterator[Finding]:
    """With no reference, only a trial that passed shows that the task can be solved."""
    if trials.passed:
        return
    if obstacles := out_of_reach(task):
        cause, _, step = obstacles[0].rpartition(": ")
        yield Finding("unsound", "reference", cause, f"{step[:1].upper()}{step[1:]}.")
    else:
        yield Finding(
            "warning",
            "reference",
            "it has no reference, so nothing shows that it can be solved",
            "Add `reference`, with the `calls` and the `answer` of one right solution.",
        )
