"""Learns when each tool refuses a call, and in which words.

A refusal is explained by a condition on the arguments and the record, or by a conflict with another
record, such as a duplicate name or an overlapping booking.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations, islice, permutations, product

from afterrun.model import naming
from afterrun.model.naming import is_first_page
from afterrun.model.outcome import Record
from afterrun.model.tool_status import found_nothing, says_not_found
from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay.simulators.records.expressions import (
    MissingValue,
    Partial,
    Scope,
    names_under,
    other_record_functions,
    path_expression,
    whole_formula,
)
from afterrun.replay.simulators.records.learning.evidence import (
    Case,
    Evidence,
    Place,
    ToolUse,
    count_distinct,
    evaluate_each,
    mostly,
    one_of_condition,
    places,
    unique,
)
from afterrun.replay.simulators.records.learning.templates import learn_template
from afterrun.replay.simulators.records.recordings import observe, recover_seed
from afterrun.replay.simulators.records.results import observed_records
from afterrun.replay.simulators.records.rules import Rule, Rules
from afterrun.replay.simulators.records.state import NoSuchRecord, State, matches, other_records

_LATEST_WRITTEN = 20

_MAX_ROWS = 30


@dataclass
class CallWithState:
    """A recorded call, with the state that it met."""

    use: ToolUse
    scope: Scope
    record_seen: bool
    """Whether more than the key of the call's record was known."""
    listed: list[Record] = field(default_factory=list)
    """For a list, the records that it showed. For a write, the known records of its table."""
    left_out: list[Record] = field(default_factory=list)
    """For a list, the records written earlier that fit its arguments but were not shown."""


def calls_with_state(evidence: Evidence, rules: Rules) -> dict[str, list[CallWithState]]:
    """Replay the conversations, and return each tool's calls with their records as they were."""
    by_tool = defaultdict(list)
    for conversation in evidence.conversations:
        calls, context = [use.call for use in conversation.uses], conversation.context
        has_refusal = any(use.refused for use in conversation.uses)
        seed = recover_seed([], calls if has_refusal else [], rules, context)
        state = State(seed, rules, context, adopts=True)
        for use in conversation.uses:
            rule, record = rules[use.call.name], Record(Partial())
            with suppress(MissingValue, NoSuchRecord, StopIteration):
                if rule.table and (rule.key or rule.written_table) and not rule.creates:
                    _, record = next(state.target(rule, use.scope))
            is_seen = len(record) > len(rule.key)
            scope = use.scope | {"record": record if is_seen else Partial()}
            by_tool[use.call.name].append(one := CallWithState(use, scope, is_seen))
            if rule.written_table:
                tables = {name: dict(rows) for name, rows in state.tables.items()}
                scope |= other_record_functions(partial(other_records, tables, rule, use.scope))
                one.listed = list(tables.get(rule.written_table, {}).values())
            if rule.lists and not use.refused:
                _compare_with_state(one, state)
            observe(state, use.call, use.at)
    return by_tool


def _compare_with_state(one: CallWithState, state: State) -> None:
    """Fill in the records that a list showed, and those that it unexpectedly left out."""
    use, rule = one.use, state.rules[one.use.call.name]
    shown = {seen.key: seen.fields for seen in observed_records(use.call, state.rules, use.scope)}
    table = rule.lists or ""
    one.listed = [Partial((state.get(table, key) or {}) | fields) for key, fields in shown.items()]
    implied = {n: v for n, v in use.args.items() if n in rule.implied and not is_first_page(n, v)}
    may_be_cut = rule.limit_argument in use.args or len(shown) == rule.limit
    if may_be_cut or rule.searches:
        return
    one.left_out = [
        record
        for written, key in islice(reversed(state.effects), _LATEST_WRITTEN)
        if written == table and key not in shown and (record := state.get(table, key))
        if matches(rule.where, record, use.scope)
        and all(same(record.get(name), value) for name, value in implied.items())
    ]


def learn_refusals(rule: Rule, calls: list[CallWithState]) -> dict[str, Json]:
    """Learn a rule's `refuses` and `not_found`, and add to `untested` what they leave open."""
    missing = [one for one in calls if _is_not_found(rule, one)]
    accepted = [one.scope for one in calls if one.use.accepted]
    kinds = _grouped_by_pattern([one for one in calls if one.use.refused and one not in missing])
    refusals, guessed = [], []
    for kind in kinds:
        scopes = [one.scope for one in kind]
        search = _ConditionSearch(scopes, accepted, _refusal_text(kind[0]), rule.fields_written)
        if condition := search.condition():
            refusals.append({"when": condition, **_refusal_reply(kind), "calls": len(kind)})
            guessed += search.untested_range(condition)
        elif conflict := _explaining_conflict(
            rule, kind, [one for one in calls if one.use.accepted]
        ):
            refusals.append({"when": conflict[0], **_refusal_reply(kind), "calls": len(kind)})
            guessed += conflict[1:]
    # Where two conditions hold, the tool's own choice between them shows which it checks first.
    everyone = [one.scope for kind in kinds for one in kind]
    refusals.sort(key=lambda r: sum(map(bool, evaluate_each(r["when"], everyone))) - r["calls"])
    usual = max(_grouped_by_pattern(missing), key=len, default=[])
    return {
        "refuses": refusals,
        "not_found": _refusal_reply(usual) if usual else None,
        "untested": rule.untested + guessed,
    }


def _grouped_by_pattern(calls: list[CallWithState]) -> list[list[CallWithState]]:
    kinds: dict[str, list[CallWithState]] = defaultdict(list)
    for one in calls:
        kinds[_refusal_pattern(one)].append(one)
    return list(kinds.values())


def _is_not_found(rule: Rule, one: CallWithState) -> bool:
    if rule.reads or rule.finds:
        return found_nothing(one.use.call)
    if rule.lists or not rule.key or not says_not_found(one.use.call):
        return bool(rule.lists) and says_not_found(one.use.call)
    return not one.record_seen


def _refusal_text(one: CallWithState) -> str:
    return one.use.call.error or as_text(one.use.result)


def _refusal_pattern(one: CallWithState) -> str:
    """Return a refusal's words without the values in them."""
    words = _refusal_text(one)[:500]
    record = [value for value in one.scope["record"].values() if isinstance(value, str)]
    for value in sorted({*map(as_text, leaves(one.use.args)), *record}, key=len, reverse=True):
        words = words.replace(value, "") if len(value) > 2 else words
    return " ".join(re.findall(r"\b[^\W\d]+\b", words))


def _refusal_reply(calls: list[CallWithState]) -> dict[str, Json]:
    if calls[0].use.call.error is None:
        return {
            "result": learn_template([Case(one.use, one.scope, one.use.result) for one in calls])
        }
    error = learn_template(
        [Case(one.use, one.scope, one.use.call.error) for one in calls if one.use.call.error]
    )
    return {"error": error}


@dataclass
class _ConditionSearch:
    """Searches for a condition that holds for the refused calls and not for the accepted ones."""

    refused: list[Scope]
    accepted: list[Scope]
    message: str
    """The text of one of the refusals."""
    written: set[str]
    """The fields that the tool writes."""

    def condition(self) -> str | None:
        """Return the first condition that tells the calls apart, trying the likeliest first."""
        kinds = (
            self._by_value,
            self._by_amount,
            self._by_shape,
            self._by_membership,
            self._by_threshold,
        )
        covering = [condition for kind in kinds for condition in kind() if self._covers(condition)]
        # Data also changes unseen, so a rare exception is allowed if nothing fits better.
        for forgiven in (0, len(self.accepted) // 30):
            for condition in covering:
                if sum(map(bool, evaluate_each(condition, self.accepted))) <= forgiven:
                    return condition
        return None

    def untested_range(self, condition: str) -> list[str]:
        """Return a condition for the values above the largest accepted one, for a threshold.

        The true threshold lies somewhere between that value and the smallest refused one.
        """
        if not (threshold := re.fullmatch(r"(\S+) >= [\d.]+", condition)):
            return []
        taken = [v for v in evaluate_each(threshold[1], self.accepted) if type(v) in (int, float)]
        return [f"{threshold[1]} > {max(taken)}"] if taken else []

    def _covers(self, condition: str) -> bool:
        """Return whether a condition holds for most of the refused calls.

        It does not count if no accepted call had the arguments that it tests.
        """
        needed = {*names_under(condition, "args")}
        is_tested = not self.accepted or any(needed <= s["args"].keys() for s in self.accepted)
        return is_tested and mostly(evaluate_each(condition, self.refused), 0.8)

    def _places(self, root: str) -> list[Place]:
        scope = max(self.refused, key=lambda scope: len(scope.get("record", ())))
        found = [p for p in places(scope, root) if not any(step == -1 for step in p.path)]
        return sorted(
            found,
            key=lambda place: (
                not self._is_mentioned(place),
                not place.is_status,
                place.name not in self.written,
            ),
        )

    def _is_mentioned(self, place: Place) -> bool:
        return naming.mentions(self.message, place.name)

    def _by_value(self) -> Iterator[str]:
        """Yield conditions on a status, a flag or another field with few possible values."""
        for place in self._places("record") + self._places("args"):
            if not place.is_plain:
                continue
            bad, good = (
                unique(evaluate_each(place.formula, side)) for side in (self.refused, self.accepted)
            )
            said = [
                v
                for v in bad + good
                if isinstance(v, str) and v and naming.mentions(self.message, v)
            ]
            is_state = (
                place.root != "args"
                and (place.is_status or (isinstance(place.value, bool) and bool(good)))
                and (len(place.path) == 1 or (bool(good) and not isinstance(place.value, bool)))
            )
            recurs = len(self.refused) >= 3 * len(bad) and len(self.accepted) >= 3
            if not (is_state or recurs or ((said or self._is_mentioned(place)) and good)):
                continue
            if all(map(naming.is_enum_value, bad + good)) and (
                is_state or all(not str(v).istitle() or not isinstance(v, str) for v in bad + good)
            ):
                # The message, or else the counts, decide whether a value never seen is refused.
                only_good = bool(good) and (
                    any(v in good for v in said)
                    or (place.root == "args" and len(self.accepted) >= 4 * len(good) > 4)
                    or (not said and len(good) == 1 and (len(bad) > 1 or len(self.accepted) >= 5))
                )
                yield (
                    one_of_condition(place.formula, good, negated=True)
                    if only_good
                    else one_of_condition(place.formula, bad)
                )
                if is_state and place.name in self.written and len(place.path) == 1:
                    # A closed record may take only the call that opens it again.
                    new = f"default({path_expression('args', place.path)}, {place.formula})"
                    yield f"{one_of_condition(place.formula, bad)} and {one_of_condition(new, bad)}"
            elif good == [None] and self._is_mentioned(place):
                yield f"{place.formula} != null"

    def _by_amount(self) -> Iterator[str]:
        """Yield conditions that compare a number or a date with a stated limit or with another."""
        given, held = (
            [p for p in self._places(root) if _is_comparable(p)] for root in ("args", "record")
        )
        numbers = re.findall(r"(?<![\w.-])\d+(?:\.\d+)?(?![\w-])", self.message.replace(",", ""))
        for place in (place for place in given if not isinstance(place.value, str)):
            limits = [number for number in numbers if float(number) != place.value]
            limits = [n for n in limits if all(float(n) != other.value for other in held)]
            yield from (f"{place.formula} > {limit}" for limit in limits)
            yield f"{place.formula} <= 0"
        for one, other in [*product(given, held), *combinations(given, 2)] if self.accepted else ():
            if isinstance(one.value, str) == isinstance(other.value, str):
                is_likely = (
                    other.name in self.written
                    or self._is_mentioned(other)
                    or self._is_mentioned(one)
                )
                if is_likely or len(self.refused) > 1 or len(self.accepted) > 4:
                    yield f"{one.formula} > {other.formula}"
                if len(self.refused) > 1 and is_likely:
                    yield f"{one.formula} < {other.formula}"
        yield from (
            f"{p.formula} <= 0" for p in held if not isinstance(p.value, str) and self.accepted
        )

    def _by_membership(self) -> Iterator[str]:
        """Yield conditions on whether an argument equals a field of the record, or is in it."""
        given = [place for place in self._places("args") if len(place.path) == 1]
        for one, other in product(given, self._places("record")):
            if isinstance(one.value, dict) or any(isinstance(step, int) for step in other.path):
                continue
            if not isinstance(other.value, list | dict):
                if naming.same_field(one.name, other.name) and self.accepted:
                    yield from (f"{one.formula} {sign} {other.formula}" for sign in ("==", "!="))
                continue
            is_list = isinstance(one.value, list)
            inside = (
                f"subset({one.formula}, {other.formula})"
                if is_list
                else f"{one.formula} in {other.formula}"
            )
            outside = f"not {inside}" if is_list else f"{one.formula} not in {other.formula}"
            if any(evaluate_each(inside, self.accepted)):
                yield outside
                yield from self._with_exception(outside, one)
            elif self.accepted:
                yield inside

    def _with_exception(self, condition: str, argument: Place) -> Iterator[str]:
        """Yield the condition with an exemption for one kind of id, known by its prefix."""
        exempt = [scope for scope in self.accepted if any(evaluate_each(condition, [scope]))]
        kinds = {
            re.split(r"\d", as_text(value))[0] for value in evaluate_each(argument.formula, exempt)
        }
        if len(kinds) == 1 and len(self.refused) > 2 and (kind := kinds.pop()):
            yield f"{condition} and not starts_with({argument.formula}, {kind!r})"

    def _by_shape(self) -> Iterator[str]:
        """Yield conditions on the arguments alone: empty or unequal lists, made-up or equal ids."""
        given = [place for place in self._places("args") if len(place.path) == 1]
        lists = [place.formula for place in given if isinstance(place.value, list)]
        yield from (f"len({formula}) == 0" for formula in lists)
        for one, other in combinations(lists, 2) if self.accepted else ():
            yield from (f"len({one}) != len({other})", f"overlap({one}, {other})")
        ids = [place.formula for place in given if naming.looks_like_id(place.value)]
        coded = [p for p in given if p.value and all(map(naming.looks_like_id, leaves(p.value)))]
        if len(self.accepted) > 2:
            yield from (f"made_up({p.formula})" for p in coded if "@" not in as_text(p.value))
        yield from (f"{one} == {other}" for one, other in combinations(ids, 2))

    def _by_threshold(self) -> Iterator[str]:
        """Yield conditions that an argument is at least the smallest refused value."""
        for place in self._places("args"):
            if (
                _is_comparable(place)
                and not isinstance(place.value, str)
                and len(self.accepted) > 2
            ):
                with suppress(TypeError, ValueError):
                    if len(self.refused) > 2 or self._is_mentioned(place):
                        smallest = min(evaluate_each(place.formula, self.refused))
                        yield f"{place.formula} >= {smallest}"


def _is_comparable(place: Place) -> bool:
    is_number = type(place.value) in (int, float) and not naming.is_id_name(place.name)
    return (is_number or naming.is_date(place.value)) and all(
        isinstance(s, str) for s in place.path
    )


def _explaining_conflict(
    rule: Rule, refused: list[CallWithState], accepted: list[CallWithState]
) -> list[str]:
    """Return the conflict that explains the refused calls, followed by the untested conflicts.

    Its condition names every field that the refused calls shared with some record. Fewer fields may
    be enough for a conflict, unless an accepted call shows otherwise.
    """

    def holds_for_all(condition: str) -> bool:
        return _count_holding(condition, refused) == len(refused)

    if len(refused) < 2:
        return []
    pairs = [f"{name!r}, {value}" for name, value in _fields_from_arguments(rule).items()]
    shared = [pair for pair in pairs if holds_for_all(_taken_condition(rule, pair))]
    if (
        shared
        and holds_for_all(whole := _taken_condition(rule, *shared))
        and not _count_holding(whole, accepted)
    ):
        fewer = [_taken_condition(rule, pair) for pair in shared] if len(shared) > 1 else []
        return [whole, *(one for one in fewer if not _count_holding(one, accepted))]
    spans = [one for one in _overlap_conflicts(rule, accepted) if holds_for_all(one)]
    return spans[-1:]


def untested_conflicts(rule: Rule, accepted: list[CallWithState], rules: Rules) -> Iterator[str]:
    """Yield the conflicts that no accepted call had, and that the known records also avoid."""
    overlapping = next(_overlap_conflicts(rule, accepted), None)
    yield from filter(None, [overlapping])
    unique = () if overlapping else _uniqueness_conflicts(rule, accepted, rules)
    for condition in (*unique, *_reference_conflicts(rule)):
        if not _count_holding(condition, accepted):
            yield condition


def without_disproved(conditions: list[str], results: list[list[Record]]) -> list[str]:
    """Drop the repeats, and each doubt that a field is unique if a list showed a value twice."""

    def is_disproved(condition: str) -> bool:
        found = re.fullmatch(r"taken\('\w+', '(\w+)', args\.\w+\)", condition)
        held = ([r[found[1]] for r in one if r.get(found[1])] for one in results if found)
        return any(count_distinct(values) < len(values) for values in held)

    return [condition for condition in dict.fromkeys(conditions) if not is_disproved(condition)]


def _uniqueness_conflicts(rule: Rule, accepted: list[CallWithState], rules: Rules) -> Iterator[str]:
    """Yield conditions for duplicates of an address, a name or a time, which are often unique."""
    keys = {name for table in rules.tables.values() for name in table.key}
    for name, formula in _fields_from_arguments(rule).items():
        values = evaluate_each(formula, [one.scope for one in accepted])
        if name in keys or "id" in naming.words(name) or not values:
            continue
        is_significant = all(isinstance(value, str) for value in values) and (
            naming.is_id_name(name)
            or name == "name"
            or all(naming.looks_like_id(value) or _is_clock(value) for value in values)
        )
        held = ([row[name] for row in one.listed if name in row] for one in accepted)
        if is_significant and all(count_distinct(map(str, found)) == len(found) for found in held):
            yield _taken_condition(rule, f"{name!r}, {formula}")


def _reference_conflicts(rule: Rule) -> Iterator[str]:
    """Yield conditions for deleting a record that others point to, which may be refused."""
    for other in rule.also if rule.deletes else ():
        for condition in other.where if other.is_blind else ():
            if found := re.fullmatch(r"record\.(\w+) == (\S+)", condition):
                yield f"taken({other.updates!r}, {found[1]!r}, {found[2]})"


def _overlap_conflicts(rule: Rule, accepted: list[CallWithState]) -> Iterator[str]:
    """Yield conditions for ranges, such as bookings, that were never seen to overlap.

    The first compares all records, and later ones only those that share some fields.
    """
    given, rows = (
        _fields_from_arguments(rule),
        [row for one in accepted for row in one.listed[:_MAX_ROWS]],
    )
    fields = max(([*row] for row in rows), key=len, default=[])
    now = {name: path_expression("record", [name]) for name in fields if rule.updates}
    now |= {n: f"default({v}, {now[n]})" if n in now else v for n, v in given.items()}
    ordered = [
        n for n in now if not naming.is_id_name(n) and all(_is_ordered(r.get(n)) for r in rows)
    ]
    for first, last in permutations(ordered if rows else (), 2):
        if given.keys().isdisjoint((first, last)) or not all(
            _is_span(row[first], row[last]) for row in rows
        ):
            continue
        # A moved start may take the end with it.
        span = f"{first!r}, {now[first]}, {last!r}, {now[last if last in given else first]}"
        others = [n for n in now if n not in (first, last) and type(rows[0].get(n)) in (str, int)]
        for shared in (group for size in range(3) for group in combinations(others[:8], size)):
            meetings = [
                _spans_overlap(one, other, first, last)
                for made in accepted
                for one, other in combinations(made.listed[:_MAX_ROWS], 2)
                if all(one.get(name) == other.get(name) for name in shared)
            ]
            pairs = "".join(f", {name!r}, {now[name]}" for name in shared)
            condition = f"overlaps({rule.table!r}, {span}{pairs})"
            is_shown = len(meetings) > 1 or (isinstance(rows[0][first], str) and not shared)
            if is_shown and not any(meetings) and not _count_holding(condition, accepted):
                yield condition


def _spans_overlap(one: Record, other: Record, first: str, last: str) -> bool:
    return bool(one[first] < other[last] and other[first] < one[last])


def _is_span(start: Json, end: Json) -> bool:
    return isinstance(start, str) == isinstance(end, str) and bool(start < end)


def _is_ordered(value: Json) -> bool:
    return type(value) in (int, float) or naming.is_date(value) or _is_clock(value)


def _is_clock(value: Json) -> bool:
    return naming.is_time(value) or bool(re.fullmatch(r"\d\d:\d\d(:\d\d)?", str(value)))


def _fields_from_arguments(rule: Rule) -> dict[str, str]:
    """Return the fields that are set from an argument, each with its formula."""
    formulas = {name: whole_formula(template) or "" for name, template in rule.sets.items()}
    return {n: f for n, f in formulas.items() if re.fullmatch(r"args\.\w+", f) and "$" not in n}


def _taken_condition(rule: Rule, *pairs: str) -> str:
    return f"taken({rule.table!r}, {', '.join(pairs)})"


def _count_holding(condition: str, calls: list[CallWithState]) -> int:
    return sum(map(bool, evaluate_each(condition, [one.scope for one in calls])))
