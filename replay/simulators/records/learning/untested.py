"""Calls unlike any that a tool was seen to get, which it may well refuse.

Accepting one would be a guess that changes the outcome, so it is a gap instead.
"""

import re
from collections.abc import Iterator
from itertools import combinations

from afterrun.model import naming
from afterrun.model.values import Json, leaves
from afterrun.replay.simulators.records.expressions import (
    UNKNOWN,
    Scope,
    formulas_in,
    look_up,
    path_expression,
)
from afterrun.replay.simulators.records.learning.cases import Place, places
from afterrun.replay.simulators.records.learning.clashes import untested_clashes
from afterrun.replay.simulators.records.learning.conditions import (
    among,
    never_held,
    once,
    values_of,
)
from afterrun.replay.simulators.records.learning.evidence import Use, arguments_of
from afterrun.replay.simulators.records.learning.relations import broken_relations
from afterrun.replay.simulators.records.learning.tries import Try
from afterrun.replay.simulators.records.rules import Rule, Rules, Writing

# With fewer, that a tool was only ever used in one way says little.
ENOUGH_TO_DOUBT = 8
_ENOUGH_FOR_A_MOVE = 3


def learn_untested(rule: Rule, tries: list[Try], rules: Rules) -> list[str]:
    accepted = [one for one in tries if one.use.accepted]
    if not rule.written_table or not accepted:
        return []
    scopes, explained = [one.scope for one in accepted], [r.when for r in rule.refuses]
    doubts = [
        condition
        for condition in (*_overdrafts(rule, scopes), *_checked_elsewhere(rule, rules))
        if condition not in explained and not any(values_of(condition, scopes))
    ]
    unseen = [*untested_clashes(rule, accepted, rules), *broken_relations(rule, accepted)]
    doubts += [condition for condition in unseen if condition not in explained]
    return [*_other_states(rule, scopes, rules), *doubts, *_other_texts(rule, scopes)] + [
        condition
        for condition in _other_arguments(rule, [one.use for one in accepted])
        if condition not in explained
        if never_held(condition, scopes, ENOUGH_TO_DOUBT)
    ]


def _other_texts(rule: Rule, accepted: list[Scope]) -> Iterator[str]:
    """An argument that was always a part of the record's text, as the old text of an edit is."""
    for name in rule.unexplained:
        for field in rule.fields_written:
            argument, text = path_expression("args", [name]), path_expression("record", [field])
            both = [*values_of(argument, accepted), *values_of(text, accepted)]
            condition = f"{argument} not in {text}"
            if all(isinstance(value, str) for value in both) and never_held(condition, accepted):
                yield condition


def _overdrafts(rule: Rule, accepted: list[Scope]) -> Iterator[str]:
    """Taking away more than there is."""
    amounts = [
        place.formula
        for place in places(accepted[0], "args", deepest=2)
        if type(place.value) in (int, float) and not naming.is_id_name(place.name)
    ]
    for writing in (rule, *rule.also):
        if not writing.updates or not (record := _record_of(writing, rule)):
            continue
        for formula in formulas_in(writing.sets):
            if moved := re.search(r"\brecord([\w.]+) ([+-]) (args[\w.]+)(\)|,|$)", formula):
                held, amount = f"{record}{moved[1]}", moved[3]
                is_signed = any(values_of(f"{amount} < 0", accepted))
                if moved[2] == "-" or is_signed:
                    yield f"{amount} > {held}" if moved[2] == "-" else f"{held} + {amount} < 0"
        # Of two records of one kind, the first is the one that gives.
        if writing is next((one for one in rule.also if one.updates == writing.updates), None):
            unknown = [name for name, template in writing.sets.items() if template == UNKNOWN]
            bounds = (
                f"{a} > {path_expression(record, [name])}" for a in amounts for name in unknown
            )
            yield from (bound for bound in bounds if values_of(bound, accepted))


def _record_of(writing: Writing, rule: Rule) -> str | None:
    """Return how a condition names the record that a part of the rule writes to."""
    if writing is rule:
        return "record"
    if len(writing.key) != 1 or writing.key[0].startswith("$"):
        return None
    return f"lookup({writing.updates!r}, {path_expression('args', writing.key)})"


def _checked_elsewhere(rule: Rule, rules: Rules) -> Iterator[str]:
    """A state in which a record is refused may also stop a call that names it second."""
    for writing in (one for one in rule.also if one.updates):
        record = _record_of(writing, rule)
        refusals = (
            r for one in rules.tools.values() if one.updates == writing.updates for r in one.refuses
        )
        for refusal in refusals if record else ():
            if refusal.when.startswith("record.") and "args" not in refusal.when:
                yield f"{record}{refusal.when.removeprefix('record')}"


def _other_states(rule: Rule, accepted: list[Scope], rules: Rules) -> Iterator[str]:
    """A tool may well check a status that it moves, or that the table's other tools check.

    So it may one that was the same on all of its many calls.
    """
    checked = {
        (found[1], any(values_of(refusal.when, accepted)))
        for other in rules.tools.values()
        if other.written_table == rule.written_table
        for refusal in other.refuses
        if (found := re.match(r"(record\S+) (==|!=|in|not in) ", refusal.when))
    }
    for place in places({"record": max((scope["record"] for scope in accepted), key=len)}):
        if not place.is_plain:
            continue
        tried = values_of(place.formula, accepted)
        # One that took a record which another tool refuses does not share that check.
        is_state = place.is_status or isinstance(place.value, bool)
        is_checked = (place.formula, False) in checked and is_state
        is_checked |= is_state and len(tried) >= ENOUGH_TO_DOUBT and len(once(tried)) == 1
        is_telling = len(tried) >= _ENOUGH_FOR_A_MOVE or (place.formula, True) in checked
        is_moved = is_telling and _is_moved(rule, place)
        if (is_checked or is_moved) and tried and all(map(naming.is_enum_value, tried)):
            condition = among(place.formula, once(tried), negated=True)
            has_both = {*tried} == {True, False}
            is_free = not is_checked and len({*tried}) > 2
            if not (has_both or is_free or any(r.when == condition for r in rule.refuses)):
                yield condition


def _is_moved(rule: Rule, place: Place) -> bool:
    value = look_up(rule.sets, place.path)
    is_constant = (
        isinstance(value, str | bool) and naming.is_enum_value(value) and "$" not in str(value)
    )
    return is_constant and type(value) is type(place.value)


def _other_arguments(rule: Rule, uses: list[Use]) -> Iterator[str]:
    """An id that no tool ever gave, and lists that no longer pair up."""
    names = [name for name in arguments_of(uses) if name not in rule.key]
    keys = {name for other in rule.also if not other.is_vague for name in other.key}
    for name in (name for name in names if naming.is_id_name(name) and name not in keys):
        ids = [(use, one) for use in uses for one in _ids_in(use.args.get(name))]
        if ids and all(use.was_shown(one) for use, one in ids):
            yield f"made_up({path_expression('args', [name])})"
    lists = [n for n in names if all(isinstance(use.args.get(n), list) for use in uses)]
    for one, other in combinations(lists, 2):
        if len({len(use.args[one]) for use in uses}) > 1:
            yield f"len({path_expression('args', [one])}) != len({path_expression('args', [other])})"


def _ids_in(value: Json) -> list[Json]:
    """Empty unless it is an id or a list of them."""
    found = list(leaves(value))
    is_flat = not isinstance(value, dict) and found in (value, [value])
    return (
        found
        if is_flat and all(naming.looks_like_id(v) and "@" not in str(v) for v in found)
        else []
    )
