"""Keeps `promote` from writing a task that no fixed agent passes."""

from dataclasses import replace

from afterrun.errors import AfterrunError
from afterrun.graders import outcome
from afterrun.graders.catalog import Catalog
from afterrun.graders.grader import Grader
from afterrun.model.tool_status import is_refusal
from afterrun.model.values import Json, as_text, leaves, quoted
from afterrun.project.yaml_files import YamlFile
from afterrun.replay.tasks.task import Task
from afterrun.replay.validate.checking import without_judges
from afterrun.replay.validate.late_start import Mistake, last_change, mistake_in_history
from afterrun.replay.validate.playing import play, play_recorded, reference_calls
from afterrun.replay.validate.reach import is_sorted_by_tools, still_wanted
from afterrun.replay.validate.values import unknowable_values


class StartsLate(Exception):
    def __init__(self, mistake: Mistake) -> None:
        self.mistake = mistake


def refuse_late_start(task: Task, catalog: Catalog, wants_no_change: bool) -> None:
    """Raises StartsLate."""
    if not task.spec.history:
        return
    graders = _graders(task, catalog)
    recorded = play_recorded(task, graders)
    mistakes = [
        mistake_in_history(task, *one)
        for one in still_wanted(task, graders, [play(task, graders, [])], recorded)
    ]
    if wants_no_change and recorded.trial.status == "pass" and not task.spec.recorded.failed:
        mistakes.append(last_change(task))
    if found := min(filter(None, mistakes), key=lambda one: one.turn, default=None):
        raise StartsLate(found)


def refuse_unpassable(task: Task, catalog: Catalog) -> list[str]:
    """Return warnings of expected words that only the system prompt could give the agent."""
    graders = _graders(task, catalog)
    if not task.spec.reference and not any(grader.check is outcome.state for grader in graders):
        return []
    plays, recorded, reference = [play(task, graders, [])], play_recorded(task, graders), None
    if task.spec.reference:
        reference = play(task, graders, reference_calls(task), task.spec.reference.answer)
        plays.append(reference)
        step = "Name another with --like, or say what should have happened with --expect."
        if reference.gap:
            raise AfterrunError(
                f"an agent that acts as the good run did would be inconclusive: {reference.gap}. "
                "Complete the rules in evals/tools.yaml, or the seed with --seed-from."
            )
        for call in filter(is_refusal, reference.calls):
            if task.rules[call.name].written_table:
                words = quoted(call.error or call.result)
                raise AfterrunError(f"here the good run's {call.name} is refused: {words}. {step}")
        checks = (outcome.state, outcome.unchanged, outcome.same_outcome)
        for grader, grade in zip(graders, reference.trial.grades, strict=True):
            if grader.check in checks and grade.gates and grade.verdict != "pass":
                cause = f"{grade.grader}: {grade.reason}".partition("\n")[0]
                raise AfterrunError(f"the good run would not pass this task ({cause}). {step}")
    wanted = list(still_wanted(task, graders, plays, recorded))
    for _, obstacle in wanted:
        if obstacle:
            raise AfterrunError(
                f"no agent could pass, since {obstacle.cause}. {obstacle.next_step}"
            )
    warnings = []
    for expected, _ in wanted:
        for finding in unknowable_values(task, [expected.grader], reference, [*plays, recorded]):
            step = "Correct the value, or add the record that shows it with --seed-from."
            is_id = not any(" " in as_text(leaf) for leaf in leaves(expected.value))
            if finding.level == "unsound" and is_id:
                raise AfterrunError(f"no agent could pass, since {finding.cause}. {step}")
            if finding.level == "unsound":
                warnings.append(f"`afterrun check` will reject this task: {finding.cause}. {step}")
    return warnings


def with_order_settled(task: Task, catalog: Catalog) -> list[Json]:
    """Return the entries, with `any_order` turned off if order is all that the run got wrong."""

    def strict(entry: Json) -> Json:
        for kind in ("state", "same_outcome"):
            settings = entry.get(kind) if isinstance(entry, dict) else None
            if isinstance(settings, dict) and settings.get("any_order"):
                path = settings.get("path", [])
                if not is_sorted_by_tools(task, path.split(".") if isinstance(path, str) else path):
                    return entry | {kind: settings | {"any_order": False}}
        return entry

    entries = list(map(strict, task.spec.graders))
    if entries == task.spec.graders:
        return entries
    other = replace(task, file=YamlFile(task.file.path, task.file.data | {"graders": entries}))
    statuses = [play_recorded(task, _graders(one, catalog)).trial.status for one in (task, other)]
    return entries if statuses == ["pass", "fail"] else task.spec.graders


def _graders(task: Task, catalog: Catalog) -> list[Grader]:
    return without_judges(catalog.build(task.file, "graders"))
