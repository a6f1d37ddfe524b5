"""`--like`: a good run of the same request, whose outcome a task then expects."""

from afterrun.errors import AfterrunError
from afterrun.graders.comparison import Comparison, holds_sequence
from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import ToolCall, Transcript, calls_in
from afterrun.model.values import Json
from afterrun.replay.promote.gathered import Gathered
from afterrun.replay.promote.lists import has_several_items
from afterrun.replay.promote.passable import StartsLate
from afterrun.replay.promote.turns import Cut, cut_at, turns_of
from afterrun.replay.simulators.records.following import may_have_written
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.scope import Setting
from afterrun.replay.simulators.records.seed import recover_seed
from afterrun.replay.simulators.records.statuses import mark_statuses
from afterrun.replay.trials.interruptions import subjects_of
from afterrun.replay.validate.late_start import Mistake, turns_of_calls


def reference_from(good: Transcript, own: Cut, gathered: Gathered) -> dict[str, Json]:
    """Also adds what that run saw to the seed. Raises StartsLate."""
    rules = gathered.rules
    mark_statuses([good.history_calls + good.tool_calls], rules)
    cut, done = _aligned(good, own, rules)
    if not good.calls_known or not all(isinstance(call.arguments, dict) for call in cut.calls):
        raise AfterrunError(f"--like {good.id[:12]} does not show all of its calls. Name another.")
    seed = recover_seed(calls_in(cut.history), cut.calls, rules, Setting.of(good))
    if [*seed] and [*gathered.seed] and not any(found in gathered.seed for found in seed):
        raise AfterrunError(
            f"--like {good.id[:12]} is about other records, so its outcome cannot be this task's. "
            "Name a good run of the same request, or use --expect."
        )
    gathered.add_all(seed, good.id)
    for call in cut.calls:
        if call.answered and not rules[call.name].table and not rules[call.name].has_reply:
            gathered.recordings.append(call)
        if may_have_written(call, rules):
            break
    left = [c for c in cut.calls if not is_refusal(c) and not any(c is one for one in done)]
    calls = [{call.name: call.arguments} for call in left]
    return {"calls": calls} | ({"answer": good.final_message} if good.final_message else {})


def same_outcome_entry(reference: dict[str, Json], rules: Rules) -> Json:
    """Leave the order of a list to the agent, unless the list looks like a sequence."""
    calls = [(rules[name], given) for one in reference["calls"] for name, given in one.items()]
    writes = [(rule, given) for rule, given in calls if rule.written_table]
    has_lists = any(has_several_items(given) for _, given in writes) or (
        sum(bool(rule.appends) for rule, _ in writes) > 1
    )
    names = [name for rule, _ in writes for name in rule.fields_written]
    is_ordered = any(holds_sequence("", given) for _, given in writes) or any(
        holds_sequence(name, [0, 1]) for name in names
    )
    return {"same_outcome": {"any_order": True}} if has_lists and not is_ordered else "same_outcome"


def _aligned(good: Transcript, own: Cut, rules: Rules) -> tuple[Cut, list[ToolCall]]:
    """Return the part of the good run that the task stands for, and its writes that are done.

    Two runs of one conversation seldom do the same in the same turn, so their writes align them.
    """
    said, default = turns_of(good)
    earlier = [m.content for m in own.history if m.role == "user" and m.content and not m.nested]
    if not earlier or not said:
        first, last = (
            _likeness(own.asked[0], said[n - 1]) if said else 0 for n in (1, default or 1)
        )
        is_whole = first > last or (first == last and len(own.asked) > 1)
        return cut_at(good, 1 if is_whole else None), []
    if _likeness(said[0], own.asked[0]) > _likeness(said[0], earlier[0]):
        return cut_at(good, None), []  # it is a run of the later request alone

    def writes(calls: list[tuple[int, ToolCall]]) -> list[tuple[int, ToolCall]]:
        return [(n, c) for n, c in calls if n and rules[c.name].written_table and not is_refusal(c)]

    pending, done = writes([*turns_of_calls(good.history + good.messages)]), []
    for turn, call in writes([*turns_of_calls(own.history)]):
        twin = next((one for one in pending if _is_same(call, one[1])), None)
        if twin is None:
            raise StartsLate(Mistake(turn, f"{call.name} made a write that the good run did not"))
        pending = [one for one in pending if one is not twin]
        done.append(twin[1])
    return cut_at(good, min([len(earlier) + 1, len(said), *(n for n, _ in pending)])), done


def _is_same(call: ToolCall, other: ToolCall) -> bool:
    return call.name == other.name and Comparison(any_order=True).equal(
        call.arguments, other.arguments
    )


def _likeness(one: str, other: str) -> float:
    mine, theirs = subjects_of(one), subjects_of(other)
    return len(mine & theirs) / len(mine | theirs) if mine | theirs else 1
