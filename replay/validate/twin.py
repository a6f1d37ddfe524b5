"""Puts a task's counter-case together. It writes nothing."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from afterrun.errors import AfterrunError, Unknown
from afterrun.graders.catalog import Catalog
from afterrun.graders.grader import split_entry
from afterrun.graders.judging.judge import JUDGE_KINDS
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, same
from afterrun.project.yaml_files import YamlFile
from afterrun.replay.promote.expectations import expected_entries
from afterrun.replay.simulators.records.state import Seed
from afterrun.replay.tasks.task import Task
from afterrun.replay.validate import solutions
from afterrun.replay.validate.checking import without_judges
from afterrun.replay.validate.demands import demands_of
from afterrun.replay.validate.flipped import flipped
from afterrun.replay.validate.flips import Flip
from afterrun.replay.validate.playing import Play, acts, play, reference_calls

_OF_THE_STATE = ("state", "unchanged", "same_outcome")
_OF_THE_ANSWER = ("contains", "not_contains", "matches", "number", *JUDGE_KINDS)
_IF_NOT = "If not, pass --expect or --unchanged, with --force."


@dataclass(frozen=True)
class Twin:
    task: Task
    notes: list[str]
    """What was assumed or left out, for a person to confirm."""


@dataclass(frozen=True)
class _Plan:
    expected: list[Json]
    solutions: list[list[ToolCall]]
    """The first that passes becomes the reference."""
    assumption: str


@dataclass(frozen=True)
class TwinMaker:
    original: Task
    catalog: Catalog
    live: list[Json]
    """The graders of live traces, which hold for every case."""
    path: Path

    def make(self, flips: list[Flip], unchanged: bool, expect: Sequence[str]) -> Twin:
        original, world = self.original, flipped(self.original, flips)
        description = f"The counter-case of {original.id}: {'; '.join(map(str, flips))}."
        document = world.document | {"description": description}
        bare = self._task(document)
        given = expected_entries(unchanged, expect, Seed(bare.spec.seed), bare.rules)
        demands = demands_of(original, self.catalog.build(original.file, "graders"))
        holds_back = _asks_no_change(bare, given) if given else demands.wants_action
        plan = (self._holding_back if holds_back else self._acting)(bare, flips, given)

        kept, dropped = self._inherited(holds_back, plan.expected)
        document["graders"] = kept + plan.expected
        tasks = [self._with_reference(document, calls) for calls in plan.solutions]
        # With none that works, the check says what is wrong, or that there is no reference.
        twin = next(filter(self._is_solved, tasks), self._task(document) if expect else tasks[0])
        notes = [] if given else [plan.assumption]
        if original.spec.reference and self._is_solved(twin, reference_calls(original)):
            notes.append(
                f"The reference of {original.id} passes here too, as when the tool itself refuses. "
                "If even trying is wrong, add `not_called`."
            )
        if dropped:
            notes.append(f"Left out the original's expectations: {', '.join(dropped)}.")
        return Twin(twin, notes + world.notes)

    def _holding_back(self, bare: Task, flips: list[Flip], given: list[Json]) -> _Plan:
        looks = solutions.looking(self.original, bare, flips)
        if not given and (others := solutions.other_writes(self.original, flips)):
            assumption = "Assumed that only the writes to other records are still right."
            return _Plan(["same_outcome"], [looks + others], f"{assumption} {_IF_NOT}")
        reader = solutions.only_reader(bare.rules, flips[0])
        expected = (given or ["unchanged"]) + [{"called": reader}] * bool(reader)
        return _Plan(expected, [looks], f"Assumed that nothing should change. {_IF_NOT}")

    def _acting(self, bare: Task, flips: list[Flip], given: list[Json]) -> _Plan:
        looks = solutions.looking(self.original, bare, flips)
        recorded = solutions.answerable(bare, self.original.recorded_calls)
        candidates = [recorded, looks + [c for c in recorded if acts(bare.rules, c.name)]]
        if given:
            candidates += [looks + solutions.writing(bare, given), reference_calls(self.original)]
        expected = given or self._effect_of(play(bare, [], recorded))
        return _Plan(expected, candidates, f"Assumed that the recorded write is right. {_IF_NOT}")

    def _effect_of(self, recorded: Play) -> list[Json]:
        changes = recorded.trial.outcome.changes
        if recorded.gap or not changes:
            cause = recorded.gap or "it has no recorded write that changes anything there"
            raise AfterrunError(
                f"cannot tell what should happen in the twin of {self.original.id}: {cause}. "
                "Say it with --expect TABLE.KEY.FIELD=VALUE or --unchanged."
            )
        if all(c.kind == "changed" and c.after_known and c.path.count(".") == 2 for c in changes):
            return [{"state": {"path": c.path, "equals": c.after}} for c in changes]
        return ["same_outcome"]

    def _inherited(self, holds_back: bool, expected: list[Json]) -> tuple[list[Json], list[str]]:
        """The entries that hold on both sides, and the kinds of those that do not."""
        kept: list[Json] = []
        dropped: dict[str, None] = {}
        for entry in self.original.spec.graders:
            kind, given, _ = split_entry(entry)
            tool: Json = given.get("tool") if isinstance(given, dict) else given
            forbids = kind == "not_called" or (
                kind == "max_calls" and isinstance(given, dict) and not given["limit"]
            )
            if kind == "called" and holds_back and acts(self.original.rules, tool):
                kept.append({"not_called": tool})
            elif kind in _OF_THE_STATE or (
                entry not in self.live and (kind in _OF_THE_ANSWER or (forbids and not holds_back))
            ):
                dropped[kind] = None
            else:
                kept.append(entry)
        unique = [entry for at, entry in enumerate(kept) if entry not in kept[:at] + expected]
        return unique, list(dropped)

    def _with_reference(self, document: dict[str, Json], calls: list[ToolCall]) -> Task:
        entries = [{call.name: call.arguments} for call in calls]
        return self._task(document | {"reference": {"calls": entries}})

    def _is_solved(self, twin: Task, calls: list[ToolCall] | None = None) -> bool:
        graders = without_judges(self.catalog.build(twin.file, "graders"))
        return play(twin, graders, reference_calls(twin) if calls is None else calls, "").passes

    def _task(self, document: dict[str, Json]) -> Task:
        filled = {key: value for key, value in document.items() if value not in (None, [], {})}
        return Task.of(YamlFile(self.path, filled), self.original.rules)


def _asks_no_change(twin: Task, expected: list[Json]) -> bool:
    states = [entry["state"] for entry in expected if isinstance(entry, dict)]
    with closing(twin.environment()) as environment, suppress(Unknown):
        return all(same(environment.outcome.value(one["path"]), one["equals"]) for one in states)
    return False
