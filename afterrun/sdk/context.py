"""Does to the run's context what a tool's body would have done, although the body does not run.

A tool may set `ctx.deps.seat`, or return a Command that updates a graph's state, for a later prompt
or tool to read. Dry runs show each way through the body. The way whose result fits the
environment's answer is the one that the real tool took, and its changes are made. Where that does
not settle a change, the runner is told that the trial differs from production.
"""

import ast
import inspect
import textwrap
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, get_type_hints

from .assignments import HOLDERS, Definition, assigned_parts
from .commands import command_from, described_command, update_of, words_of
from .dry_run import Copy, DryRun, DryRuns, codes_in, is_command
from .functions import FRAMEWORKS, Tool, innermost, is_library, lineage
from .results import Misfit, converted, declared_result, find_class
from .stand_ins import MISSING, Made, NotKnown, as_pattern, as_real
from .trial import current, tell_runner
from .unknowns import Known, Record, Stuck, match

_Only = Literal["delegate", "use context"]
_NOT_KNOWN: Any = object()
_WHOLE: Any = object()
# Parallel calls would otherwise each start from the same copy of a list, and lose an item.
_changing = threading.Lock()


@dataclass(frozen=True)
class _Place:
    """An attribute, an item, or a whole list that a body changes. With no owner, it is state."""

    owner_id: int | None
    name: Any
    copy: Copy | None = field(default=None, compare=False)

    @property
    def names(self) -> list[str]:
        steps = [*(self.copy.key if self.copy else ()), self.name]
        return [step for step in steps if isinstance(step, str)]


class Body:
    """The body of a tool, for one call. `contexts` names the arguments that a framework passed."""

    def __init__(
        self, tool: Tool, name: str, given: inspect.BoundArguments, contexts: set[str]
    ) -> None:
        self._tool, self._name, self._given, self._contexts = tool, name, given, contexts
        self._runs = DryRuns(tool.function, given, contexts)
        self._function = innermost(tool.function)
        self._command = find_class(declared_result(tool), "langgraph", "Command")

    def does_only(self) -> _Only | None:
        """Return what the body does, if it provably touches nothing of production's.

        It may hand over to another agent, or use nothing but the context. No recording could
        answer for those, so the body itself should run.
        """
        if not (self._tool.is_unmarked or (self._contexts and current.context_parts)):
            return None
        with suppress(Exception, Stuck):  # The body's own values may be anything.
            return self._does_only()
        return None

    def _does_only(self) -> _Only | None:
        runs = []
        for run in self._runs.every_way(trusts_data=False):
            changes_others = any(not p.copy.is_context for p, _ in _changes(run) if p.copy)
            if run.way.outside_calls or run.is_stuck or changes_others:
                return None
            runs.append(run)
        commands = [run.result for run in runs if is_command(run.result)]
        if self._tool.is_unmarked:
            if any(run.way.asks_agent for run in runs):
                return "delegate"
            is_stock = is_library(self._function.__code__.co_filename)
            if commands and (is_stock or any("goto" in one._fields for one in commands)):
                return "use context"
        is_reader = len(runs) == 1 and not commands and self._reads_what_tools_set(runs[0])
        return "use context" if is_reader else None

    def carry_out(self, answer: dict[str, Any]) -> Any:
        """Make the body's changes to the context, and return its Command if it returns one."""
        package = str(getattr(self._function, "__module__", "")).partition(".")[0]
        if not (self._command or (self._contexts and package not in FRAMEWORKS)):
            return None
        with _changing:
            try:
                runs, is_sure = self._ways_taken(answer)
                agreed, lost = _agreed(runs)
            except (Exception, Stuck):  # The body's own values may be anything.
                runs, is_sure, agreed, lost = [], False, {}, set()
            if not is_sure:
                made = {name for place in agreed for name in place.names}
                lost |= self._assigned_in_source() - made
            lost |= {p.names[-1] for p, value in agreed.items() if p.copy and not _make(p, value)}
        state = {place.name: value for place, value in agreed.items() if not place.copy}
        command = self._command_for(runs, state, answer, lost)
        changed = {name for place in agreed for name in place.names}
        current.context_parts |= changed - {*HOLDERS, *self._contexts}
        doubt = (
            f"{self._name} sets {', '.join(sorted(lost))} in the run's context, and neither its "
            "arguments nor its result show to what. Have it return those values, or give "
            f"{self._name} the rule `real: true` if it is safe to run."
        )
        if agreed or lost or self._assigned_in_source():
            report = {"name": self._name, "lost": sorted(lost), "doubt": doubt if lost else None}
            tell_runner("context", report)
        return command

    def _ways_taken(self, answer: dict[str, Any]) -> tuple[list[DryRun], bool]:
        """Return the runs that the real tool may have taken, and whether no other is possible."""
        for trusts_data in (True, False):
            runs = list(self._runs.every_way(trusts_data))
            matters = any(_effects(run) or is_command(run.result) or run.way.lost for run in runs)
            if trusts_data and not matters and _are_all_ways(runs):
                return [], True
            best = self._fitting(runs, answer)
            shown = list({repr(found): found for _, found in best}.values())
            again = [run for one in shown[:4] for run in self._runs.every_way(trusts_data, one)]
            taken = [run for run, _ in self._fitting(again, answer)]
            if taken and len(shown) <= 4 and not any(run.way.guessed_length for run in taken):
                return taken, _are_all_ways(again)
        runs = list(self._runs.every_way(False, {}))
        if answer["refused"] or answer["error"] is not None:
            # Only what comes before the first call that could refuse is certain.
            failed = [run for run in runs if run.error and not run.is_stuck]
            return sorted(failed, key=lambda run: run.way.outside_calls)[:1], True
        usual = [run for run in runs if not run.way.went_wrong]
        ended = [run for run in usual if not run.error]
        if answer["source"] != "recorded" and not any(run.way.guessed_length for run in ended):
            # A rule words its answer in its own way. It accepted, so the body did not leave early.
            most = max((run.way.outside_calls for run in ended), default=0)
            ended = [run for run in ended if run.way.outside_calls == most]
        return ended, bool(ended) and not any(run.is_stuck for run in usual)

    def _fitting(self, runs: list[DryRun], answer: dict[str, Any]) -> list[tuple[DryRun, Known]]:
        """Return the runs whose ending fits the answer best, each with the values that it shows."""
        scored = []
        for run in runs:
            found: Known = {}
            with suppress(Exception, Stuck):  # The body's own values may be anything.
                if (score := self._fit(run, answer, found)) is not None:
                    is_refusal = answer["refused"] or answer["error"] is not None
                    earliest = -run.way.outside_calls if is_refusal else 0
                    scored.append(((score, run.way.went_wrong == is_refusal, earliest), run, found))
        best = max(score for score, _, _ in scored) if scored else None
        # A call that went wrong may end just as the usual way does, which the answer cannot show.
        return [
            (run, found)
            for score, run, found in scored
            if best and (score == best or (score[0] == best[0] > 0 and not best[2]))
        ]

    def _fit(self, run: DryRun, answer: dict[str, Any], found: Known) -> int | None:
        error, result = answer["error"], run.result
        if run.error:
            is_refusal = error is not None and not run.is_stuck
            return match(str(run.error), error, run.way.keys, found) if is_refusal else None
        wanted = answer["result"] if error is None else error
        if is_command(result):
            state, wanted = described_command(wanted)
            own = {name: value for name, value in update_of(result).items() if name in state}
            score = match(as_pattern(own), state, run.way.keys, found) if own else 0
            said = match(as_pattern(words_of(result)), wanted, run.way.keys, found)
            return None if score is None or said is None else score + said
        if self._tool.returns_artifact:
            result = result[0]
        elif type(result) is Made and ("pydantic_ai", "ToolReturn") in lineage(result._kind):
            result = result.return_value
        score = match(as_pattern(result), wanted, run.way.keys, found)
        return score if error is None or score else None

    def _command_for(
        self, runs: list[DryRun], state: dict[str, Any], answer: dict[str, Any], lost: set[str]
    ) -> Any:
        made = [run for run in runs if is_command(run.result)]
        if not made or (answer["error"] is not None and len(made) < len(runs)):
            return None
        _, words = described_command(answer["error"] or answer["result"])
        goals = {repr(run.result._fields.get("goto")) for run in made}
        try:
            if len(goals) == 1:
                return command_from(made[0].result, state, words, _originals(made[0]))
        except NotKnown:
            pass
        lost.add("the next step")
        return None

    def _reads_what_tools_set(self, run: DryRun) -> bool:
        """Return whether the result comes from parts of the context that tools have set.

        Other data in the context may stand for production's, which only the environment knows.
        """
        codes = [code for function in run.functions for code in codes_in(function.__code__)]
        named = {n for c in codes for n in (*c.co_names, *c.co_consts) if isinstance(n, str)}
        data = {copy.key[-1] for copy in run.copies.values() if len(copy.key) > 1}
        others = (named & data) - {*HOLDERS, *current.context_parts}
        return bool(named & current.context_parts) and not (others or run.error or _effects(run))

    def _assigned_in_source(self) -> set[str]:
        """Return what the source assigns to, for a body that dry runs could not follow."""
        holders = {self._function: self._contexts} | next(self._runs.every_way(False)).helpers
        parts: set[str] = set()
        for function, names in holders.items():
            with suppress(OSError, TypeError, SyntaxError):
                tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
                parts |= assigned_parts(tree, names) if isinstance(tree, Definition) else set()
        return parts


def _are_all_ways(runs: list[DryRun]) -> bool:
    """Return whether every run was followed to its end, apart from those after a failed call."""
    return not any(run.is_stuck and not run.way.went_wrong for run in runs)


def _originals(run: DryRun) -> dict[int, Any]:
    return {id(copy.stand_in): copy.real for copy in run.copies.values()}


def _changes(run: DryRun) -> Iterator[tuple[_Place, Any]]:
    """Yield each place that a run changed, with its new value. MISSING is a removed item."""
    for owner, copy in list(run.copies.items()):
        now, before = copy.stand_in, copy.at_first
        if before is None:
            yield from ((_Place(owner, name, copy), v) for name, v in now._assigned.items())
        elif isinstance(before, dict):
            for name in {**before, **now}:
                if now.get(name, MISSING) is not before.get(name, MISSING):
                    yield _Place(owner, name, copy), now.get(name, MISSING)
        elif list(map(id, now)) != list(map(id, before)):
            yield _Place(owner, _WHOLE, copy), list(now)
    if is_command(run.result):
        for name, value in update_of(run.result).items():
            yield _Place(None, name), value


def _effects(run: DryRun) -> dict[_Place, Any]:
    """Return what a run did to the context, as real values or _NOT_KNOWN."""
    effects, originals = {}, _originals(run)
    for place, value in _changes(run):
        if place.copy is None or place.copy.is_context:
            try:
                effects[place] = as_real(value, originals)
            except NotKnown:
                effects[place] = _NOT_KNOWN
    return effects


def _agreed(runs: list[DryRun]) -> tuple[dict[_Place, Any], set[str]]:
    """Return the changes that all these runs make alike, and the names of the other changes."""
    each, agreed = list(map(_effects, runs)), {}
    lost = {name for run in runs for name in run.way.lost}
    for place in dict.fromkeys(place for effects in each for place in effects):
        first, *others = (effects.get(place, _NOT_KNOWN) for effects in each)
        if first is not _NOT_KNOWN and all(other is first or other == first for other in others):
            agreed[place] = first
        else:
            lost.add(place.names[-1])
    return agreed, lost


def _make(place: _Place, value: Any) -> bool:
    """Make one change to the real context, and return whether that was possible."""
    assert place.copy
    owner = place.copy.real
    try:
        if place.name is _WHOLE:
            owner.clear()
            (owner.update if isinstance(owner, set) else owner.extend)(value)
        elif not isinstance(owner, dict):
            setattr(owner, place.name, _as_annotated(type(owner), place.name, value))
        elif value is MISSING:
            del owner[place.name]
        else:
            was_text = isinstance(owner.get(place.name), str) and type(value) in (int, float)
            owner[place.name] = str(value) if was_text else value
    except Exception:  # The context's own class may refuse it.
        return False
    return True


def _as_annotated(kind: type, name: str, value: Any) -> Any:
    """Give a value from a JSON answer the type of the field that it goes into."""
    if not isinstance(value, str | int | float | Record | list) or isinstance(value, Enum):
        return value
    with suppress(Misfit, LookupError, NameError, TypeError, ValueError):
        declared = get_type_hints(kind)[name]
        for number in (int, float):
            if isinstance(value, str) and declared in (number, number | None):
                return number(value)
        return converted(declared, value)
    return value
