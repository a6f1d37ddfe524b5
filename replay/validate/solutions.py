"""Calls that may solve a twin, taken from what its original holds and from the tool rules."""

from collections.abc import Iterator
from itertools import takewhile

from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves, split_path
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.tasks.task import Task
from afterrun.replay.validate.flips import Flip
from afterrun.replay.validate.playing import acts, play, reference_calls
from afterrun.replay.validate.writers import argument_copied, may_set, writers_of


def looking(original: Task, twin: Task, flips: list[Flip]) -> list[ToolCall]:
    """The calls by which an agent learns of the flip, and no write."""
    rules = twin.rules
    calls = reference_calls(original) or original.recorded_calls
    reads = answerable(twin, [*takewhile(lambda call: not acts(rules, call.name), calls)])
    for flip in flips:
        options = [ToolCall(tool, {key: _key(twin, flip)}) for tool, key in _readers(rules, flip)]
        if not any((c.name, c.arguments) == (o.name, o.arguments) for c in reads for o in options):
            reads += answerable(twin, options[:1])
    return reads


def other_writes(original: Task, flips: list[Flip]) -> list[ToolCall]:
    """Where a request covers several records, the flip of one leaves the others to be done."""
    keys = {flip.key for flip in flips}
    writes = [c for c in reference_calls(original) if original.rules[c.name].written_table]
    others = [call for call in writes if keys.isdisjoint(map(as_text, leaves(call.arguments)))]
    return others if others != writes else []


def answerable(twin: Task, calls: list[ToolCall]) -> list[ToolCall]:
    """Without the looks that are refused or get no answer, which no solution needs."""
    played = play(twin, [], calls).calls
    return [call for call in played if call.error is None or acts(twin.rules, call.name)]


def only_reader(rules: Rules, flip: Flip) -> str | None:
    """The tool that an agent must call to see the flip, if it has no other."""
    tools = [
        tool
        for tool, rule in rules.tools.items()
        if flip.table in (rule.lists, rule.finds, *(one.reads for one in rule.by_table))
    ]
    return tools[0] if len(tools) == 1 and not rules.code else None


def writing(twin: Task, expected: list[Json]) -> list[ToolCall]:
    """For each expected value, the call that a rule says would set it."""
    calls: dict[tuple[str, str], ToolCall] = {}
    for wanted in (entry["state"] for entry in expected if isinstance(entry, dict)):
        table, key, field, *inner = split_path(wanted["path"])
        for tool, rule in writers_of(twin.rules, [table, key, field]).items():
            if not inner and len(rule.key) == 1 and may_set(rule, field, wanted["equals"]):
                call = calls.setdefault((tool, key), ToolCall(tool, {rule.key[0]: key}))
                if argument := argument_copied(rule.sets.get(field)):
                    call.arguments[argument] = wanted["equals"]
                break
    return list(calls.values())


def _readers(rules: Rules, flip: Flip) -> Iterator[tuple[str, str]]:
    for tool, rule in rules.tools.items():
        if rule.reads == flip.table and len(rule.key) == 1 and "$" not in rule.key[0]:
            yield tool, rule.key[0]


def _key(twin: Task, flip: Flip) -> Json:
    """As the record spells it, which may be a number."""
    values = twin.spec.seed[flip.table][flip.key].values()
    return next((value for value in values if str(value) == flip.key), flip.key)
