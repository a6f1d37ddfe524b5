"""Refines the rule of a list by the known records that its calls did not give.

The records that a call gave fit many readings of its arguments. Those that it left out tell the
readings apart, show the defaults, and show whether all conversations see the same records.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from afterrun.model import naming
from afterrun.model.outcome import Record
from afterrun.model.tool_status import says_not_found
from afterrun.model.values import Json, as_text, same
from afterrun.replay.simulators.records.expressions import Partial, names_under
from afterrun.replay.simulators.records.filters import Filters, arguments_in, bound_in
from afterrun.replay.simulators.records.learning.declared import declared_arguments
from afterrun.replay.simulators.records.learning.evidence import (
    Evidence,
    RuleParts,
    ToolUse,
    mostly,
    unique,
)
from afterrun.replay.simulators.records.learning.filters import (
    candidate_conditions,
    filters_by,
    holds_for_results,
)
from afterrun.replay.simulators.records.learning.history import WriteHistory
from afterrun.replay.simulators.records.learning.templates import looks_personal
from afterrun.replay.simulators.records.results import observed_records
from afterrun.replay.simulators.records.rules import Rule, Rules
from afterrun.replay.simulators.records.state import matches

_MAX_CALLS = 100
_MAX_RECORDS = 300
_MAX_CANDIDATES = 12
_MAX_READINGS = 4
_MIN_CALLS_TO_SHARE = 3
_MIN_LINKED_SHARE = 0.6
_ROUND_SIZE = 5


@dataclass
class _Listed:
    """A recorded call, with the records that it gave and the known ones that it did not."""

    use: ToolUse
    shown: dict[str, Record]
    left_out: list[Record]


def refine_list(tool: str, rules: Rules, evidence: Evidence, history: WriteHistory) -> RuleParts:
    """Return a list's `where`, `defaults`, `limit_keeps`, `unsure` and `shared`."""
    rule = rules[tool]
    known, seen_by = _known_records(rules, rule.lists or "", evidence, history)
    calls = list(islice(_listed(tool, rules, evidence, known), _MAX_CALLS))
    keeps_last = _keeps_last(tool, rule, calls)
    for one in calls if keeps_last else ():
        one.left_out *= not Filters(rule, one.use.args).may_be_cut(len(one.shown))
    schemas = declared_arguments(evidence.declared.get(tool))
    rule = rule.model_copy(update={"defaults": _defaults(rule, calls, schemas)})
    others: list[str] = []
    for at, condition in enumerate(rule.where):
        best, *rest = _readings(condition, rule, calls)
        rule = rule.model_copy(update={"where": [*rule.where[:at], best, *rule.where[at + 1 :]]})
        others += rest
    longest = max((len(one.shown) for one in calls), default=0)
    may_stop = not rule.limit and longest and longest % _ROUND_SIZE == 0
    unsure: dict[str, Json] = {"where": others, "limit": longest if may_stop else None}
    unsure["arguments"] = list(_with_possible_defaults(rule, calls))
    unsure["selection"] = _selects_unseen(rule, calls, known, seen_by)
    return {
        "where": rule.where,
        "defaults": rule.defaults,
        "limit_keeps": "last" if keeps_last else None,
        "unsure": {name: value for name, value in unsure.items() if value},
        "shared": not rule.per_user and _is_shared(rule, calls, known, seen_by),
    }


def _first_write(use: ToolUse, rules: Rules, table: str) -> int:
    """Return the position of the conversation's first call that may have changed the table."""
    uses = use.conversation.uses
    for other in uses:
        rule = rules[other.call.name]
        if rule.is_empty or table in (one.written_table for one in (rule, *rule.also)):
            return other.at
    return len(uses)


def _known_records(
    rules: Rules, table: str, evidence: Evidence, history: WriteHistory
) -> tuple[dict[str, Record], dict[str, set[str]]]:
    """Return the records that conversations saw before they wrote, and the users who saw each."""
    known: dict[str, Record] = {}
    seen_by: dict[str, set[str]] = {}
    for conversation in (one for one in evidence.conversations if one.uses):
        end = _first_write(conversation.uses[0], rules, table)
        for at, seen in history.observations[conversation]:
            if (
                seen.table == table
                and at < end
                and (seen.key in known or len(known) < _MAX_RECORDS)
            ):
                known[seen.key] = Partial(seen.fields | known.get(seen.key, {}))
                seen_by.setdefault(seen.key, set()).add(conversation.user)
    return known, seen_by


def _listed(
    tool: str, rules: Rules, evidence: Evidence, known: dict[str, Record]
) -> Iterator[_Listed]:
    rule = rules[tool]
    for use in evidence.uses[tool]:
        if not (use.accepted or says_not_found(use.call)):
            continue
        seen = observed_records(use.call, rules, use.scope)
        shown: dict[str, Record] = {one.key: Partial(one.fields) for one in seen}
        left_out = [record for key, record in known.items() if key not in shown]
        if use.at > _first_write(use, rules, rule.lists or ""):
            left_out = []
        elif Filters(rule, use.args).may_be_cut(len(shown)):
            left_out = _before_the_cut(left_out, [*shown.values()][-1], rule.sorted_by)
        yield _Listed(use, shown, left_out)


def _before_the_cut(records: list[Record], last: Record, order: str | None) -> list[Record]:
    """Return the records that would have come before the last one of a result that was cut."""
    name = (order or "").removeprefix("-")
    if type(last.get(name)) not in (str, int, float):
        return []
    alike = [record for record in records if type(record.get(name)) is type(last[name])]
    return [r for r in alike if (r[name] < last[name] if name == order else r[name] > last[name])]


def _missed(conditions: list[str], rule: Rule, one: _Listed) -> list[Record]:
    """Return the known records that meet the conditions, and that the call left out."""
    filters = Filters(rule.model_copy(update={"where": conditions}), one.use.args, one.use.scope)
    return [record for record in one.left_out if filters.matches(record)]


def _readings(condition: str, rule: Rule, calls: list[_Listed]) -> list[str]:
    """Return the readings of a condition's argument that fit best, the likeliest first."""
    if len(names := arguments_in(condition)) != 1:
        return [condition]
    [name] = names
    given = [one for one in calls if filters_by(name, one.use)]
    passed = [(one.use, [*one.shown.values()]) for one in given if one.shown]
    if not passed:  # it only ever found nothing, so all that is known is the field's name
        field, _, argument = condition.partition(" == ")
        is_text = argument and all(isinstance(one.use.args[name], str) for one in given)
        is_whole = naming.is_id_name(name) or not given
        return [condition, *[f"contains({field}, {argument})"] * bool(is_text and not is_whole)]
    fields = {*names_under(condition, "record")}
    is_named = all(naming.mentions(name, f) or naming.same_field(name, f) for f in fields)
    is_id = all(naming.looks_like_id(use.args[name]) for use, _ in passed)
    is_exact = is_id or any(naming.is_date(use.args[name]) for use, _ in passed)
    options = (
        one
        for one in candidate_conditions(name, passed)
        if not is_named or {*names_under(one, "record")} == fields
        if not (is_exact and " == " in condition and one.startswith(("contains(", "has_phrase(")))
        if not (
            is_exact and one.startswith("lower(") and "@" not in as_text(passed[0][0].args[name])
        )
        if not bound_in(one) or bound_in(condition)
        if holds_for_results(one, passed)
    )
    rest = [one for one in rule.where if one != condition]
    # Only the records that meet the other conditions say anything about this one.
    near = [(one, _missed(rest, rule, one)) for one in given]

    def faults(option: str) -> int:
        return sum(
            any(matches([option], r, one.use.scope) for r in left_out)
            or any(matches([option], r, one.use.scope) is False for r in one.shown.values())
            for one, left_out in near
        )

    scores = {
        one: faults(one) for one in dict.fromkeys([condition, *islice(options, _MAX_CANDIDATES)])
    }
    best, *others = [one for one, score in scores.items() if score == min(scores.values())]
    # A reading that lies between the best one and a wider one adds no doubt.
    wide = [one.removeprefix("contains") for one in others if one.startswith("contains(")]
    between = {f"has_phrase{inside}" for inside in wide} | {
        "lower({}) == lower({})".format(*inside[1:-1].rsplit(", ", 1)) for inside in wide
    }
    others = [one for one in others if one not in between]
    return [best, *(others if len(others) <= _MAX_READINGS else [*others[:2], *others[-2:]])]


def _keeps_last(tool: str, rule: Rule, calls: list[_Listed]) -> bool:
    """Return whether a limit keeps the end of a list, as with "the latest five", oldest first."""
    asked = [(Filters(rule, one.use.args), [*one.shown]) for one in calls if one.shown]
    ends = [
        (keys == more[: len(keys)], keys == more[-len(keys) :])
        for filters, keys in asked
        for other, more in asked
        if len(keys) == filters.limit and len(keys) < len(more)
        if filters.is_within(other) and other.is_within(filters)
    ]
    if told := [is_last for is_first, is_last in ends if is_first or is_last]:
        return mostly(told, 0.6)
    longest = max(([*one.shown.values()] for one in calls), key=len, default=[])
    dates: list[Json] = [
        [r.get(n) for r in longest] for n in (longest[0] if len(longest) > 2 else ())
    ]
    is_rising = any(all(map(naming.is_date, one)) and one == sorted({*one}) for one in dates)
    return is_rising and not {"recent", "latest", "last"}.isdisjoint(naming.words(tool))


def _selects_unseen(
    rule: Rule, calls: list[_Listed], known: dict[str, Record], seen_by: dict[str, set[str]]
) -> bool:
    """Return whether a list leaves out fitting records that only other tools show."""
    never_shown = known.keys() - {key for one in calls for key in one.shown}
    is_for_all = not (rule.per_user or rule.where or rule.implied)
    verdicts = []
    for one in calls:
        user = one.use.conversation.user
        others = {id(known[key]) for key in never_shown if is_for_all or user in seen_by[key]}
        if others and one.left_out:
            verdicts.append(any(id(record) in others for record in _missed(rule.where, rule, one)))
    return mostly(verdicts, 0.5)


def _defaults(rule: Rule, calls: list[_Listed], schemas: dict[str, Json]) -> dict[str, Json]:
    """Return the values that the tool takes for filters that are left out.

    A default is declared in the tool's schema, or shows in results that hold only one value of a
    status or a flag although records with others were known.
    """
    found = {}
    for condition in (one for one in rule.where if len(arguments_in(one)) == 1):
        [name] = arguments_in(condition)
        without = [one for one in calls if name not in one.use.args]
        shown = [(one, record) for one in without for record in one.shown.values()]
        values = unique([record.get(name) for _, record in shown])
        value = schemas.get(name, {}).get("default")
        is_state = naming.is_status(name) or type(values and values[0]) is bool
        if value is None and is_state and len(values) == 1 and len(shown) > 2:
            missed = [r for one in without for r in _missed(rule.where, rule, one)]
            missed += _shown_only_with(name, calls)
            if any(not same(record.get(name, values[0]), values[0]) for record in missed):
                [value] = values
        is_plain = naming.is_enum_value(value) and not looks_personal(value)
        if is_plain and value is not None and as_text(value).lower() not in ("", "all", "any", "*"):
            scope = {"args": {name: value}}
            if all(matches([condition], record, scope) for _, record in shown):
                found[name] = value
    size = schemas.get(rule.limit_argument or "", {}).get("default")
    sizes = [len(one.shown) for one in calls if rule.limit_argument not in one.use.args]
    if rule.limit_argument and type(size) is int and size >= max([1, *sizes]):
        found[rule.limit_argument] = size
    return found


def _shown_only_with(name: str, calls: list[_Listed]) -> Iterator[Record]:
    """Yield the records that a call gave with an argument, and not without it."""
    for one in (one for one in calls if name in one.use.args):
        rest = {n: value for n, value in one.use.args.items() if n != name}
        for other in calls:
            if other.use.conversation is one.use.conversation and other.use.args == rest:
                yield from (record for key, record in one.shown.items() if key not in other.shown)


def _with_possible_defaults(rule: Rule, calls: list[_Listed]) -> Iterator[str]:
    """Yield the filters on a status or a flag without which the tool never showed two values."""
    for condition in rule.where:
        names, fields = arguments_in(condition), [*names_under(condition, "record")]
        if len(names) != 1 or len(fields) != 1 or names <= rule.defaults.keys():
            continue
        without = (one for one in calls if names.isdisjoint(one.use.args))
        values = unique([r.get(fields[0]) for one in without for r in one.shown.values()])
        if len(values) == 1 and (naming.is_status(fields[0]) or type(values[0]) is bool):
            yield from names


def _is_shared(
    rule: Rule, calls: list[_Listed], known: dict[str, Record], seen_by: dict[str, set[str]]
) -> bool:
    """Return whether calls got the fitting records that other users saw, and got them unchanged."""
    verdicts = []
    for one in calls:
        common = [key for key in one.shown if seen_by.get(key, set()) - {one.use.conversation.user}]
        if _missed(rule.where, rule, one):
            verdicts.append(False)
        elif common:
            verdicts.append(all(one.shown[key].items() <= known[key].items() for key in common))
    return len(verdicts) >= _MIN_CALLS_TO_SHARE and mostly(verdicts) and _is_one_group(seen_by)


def _is_one_group(seen_by: dict[str, set[str]]) -> bool:
    """Return whether the records that users have in common link most of them to each other.

    A customer who comes back unnamed looks like several users, who form a group of their own. A
    record that most users saw links nobody, since it may be a public one among private ones.
    """
    most = _MIN_LINKED_SHARE * len({user for users in seen_by.values() for user in users})
    groups: list[set[str]] = []
    for users in (users for users in seen_by.values() if len(users) < most):
        joined = users.union(*(group for group in groups if group & users))
        groups = [*(group for group in groups if not group & users), joined]
    sizes = [len(group) for group in groups]
    return not sizes or max(sizes) >= max(2, _MIN_LINKED_SHARE * sum(sizes))
