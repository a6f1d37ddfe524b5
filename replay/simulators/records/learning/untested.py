"""Learns the conditions under which a call is unlike any that the tool was seen to get.

The tool may well refuse such a call. Accepting it would be a guess that changes the outcome, so the
environment reports a gap instead.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, permutations

from afterrun.model import naming
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.simulators.records.expressions import (
    EACH,
    UNKNOWN,
    Scope,
    formulas_in,
    look_up,
    path_expression,
    referenced,
    whole_formula,
)
from afterrun.replay.simulators.records.learning.evidence import (
    Conversation,
    Place,
    ToolUse,
    arguments_of,
    evaluate_each,
    never_held,
    one_of_condition,
    places,
    unique,
)
from afterrun.replay.simulators.records.learning.refusals import CallWithState, untested_conflicts
from afterrun.replay.simulators.records.learning.templates import looks_personal
from afterrun.replay.simulators.records.rules import Rule, Rules, Writing

_ENDED = naming.word_set("cancelled canceled void voided terminated revoked")
_MAX_CHOICES = 8
_MIN_CHOICE_CONVERSATIONS = 3

# With fewer calls than this, it means little that a tool was only ever used in one way.
_MIN_CALLS_TO_DOUBT = 8
_MIN_CALLS_FOR_STATUS_CHANGE = 3


def learn_untested(rule: Rule, calls: list[CallWithState], rules: Rules) -> list[str]:
    """Return the `untested` conditions of a writing tool's rule."""
    accepted = [one for one in calls if one.use.accepted]
    if not rule.written_table or not accepted:
        return []
    scopes, explained = [one.scope for one in accepted], [r.when for r in rule.refuses]
    doubts = [
        condition
        for condition in (*_overdrafts(rule, scopes), *_checked_elsewhere(rule, rules))
        if condition not in explained and not any(evaluate_each(condition, scopes))
    ]
    unseen = [*untested_conflicts(rule, accepted, rules), *_broken_relations(rule, accepted)]
    doubts += [condition for condition in unseen if condition not in explained]
    return [*_unseen_states(rule, scopes, rules), *doubts, *_missing_texts(rule, scopes)] + [
        condition
        for condition in _unusual_arguments(rule, [one.use for one in accepted])
        if condition not in explained
        if never_held(condition, scopes, _MIN_CALLS_TO_DOUBT)
    ]


def _unseen_states(rule: Rule, accepted: list[Scope], rules: Rules) -> Iterator[str]:
    """Yield conditions for the statuses and flags with which the tool was never called.

    A tool may well check a status that it sets, that the table's other tools check, or that was the
    same in all of its many calls. It may also refuse a record that another tool has cancelled.
    """
    checked = {
        (found[1], any(evaluate_each(refusal.when, accepted)))
        for other in rules.tools.values()
        if other.written_table == rule.written_table
        for refusal in other.refuses
        if (found := re.match(r"(record\S+) (==|!=|in|not in) ", refusal.when))
    }
    for place in places({"record": max((scope["record"] for scope in accepted), key=len)}):
        if not place.is_plain:
            continue
        tried = evaluate_each(place.formula, accepted)
        # A tool that accepted a record which another tool refuses does not share that check.
        is_state = place.is_status or isinstance(place.value, bool)
        is_checked = (place.formula, False) in checked and is_state
        is_checked |= is_state and len(tried) >= _MIN_CALLS_TO_DOUBT and len(unique(tried)) == 1
        is_significant = (
            len(tried) >= _MIN_CALLS_FOR_STATUS_CHANGE or (place.formula, True) in checked
        )
        is_moved = is_significant and _is_set_to_constant(rule, place)
        if (is_checked or is_moved) and tried and all(map(naming.is_enum_value, tried)):
            condition = one_of_condition(place.formula, unique(tried), negated=True)
            has_both = {*tried} == {True, False}
            is_free = not is_checked and len({*tried}) > 2
            if not (has_both or is_free or any(r.when == condition for r in rule.refuses)):
                yield condition
        elif place.is_status and not any(place.formula in one.when for one in rule.refuses):
            writers = (one for one in rules.tools.values() if one.updates == rule.written_table)
            set_to = unique([one.sets.get(place.name) for one in writers])
            if ended := [v for v in set_to if str(v).lower() in _ENDED and v not in tried]:
                yield one_of_condition(place.formula, ended)


def _is_set_to_constant(rule: Rule, place: Place) -> bool:
    value = look_up(rule.sets, place.path)
    is_constant = (
        isinstance(value, str | bool) and naming.is_enum_value(value) and "$" not in str(value)
    )
    return is_constant and type(value) is type(place.value)


def _overdrafts(rule: Rule, accepted: list[Scope]) -> Iterator[str]:
    """Yield conditions for taking away more than there is."""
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
                is_signed = any(evaluate_each(f"{amount} < 0", accepted))
                if moved[2] == "-" or is_signed:
                    yield f"{amount} > {held}" if moved[2] == "-" else f"{held} + {amount} < 0"
        # Of two records of one kind, the first is the one that gives.
        if writing is next((one for one in rule.also if one.updates == writing.updates), None):
            unknown = [name for name, template in writing.sets.items() if template == UNKNOWN]
            bounds = (
                f"{a} > {path_expression(record, [name])}" for a in amounts for name in unknown
            )
            yield from (bound for bound in bounds if evaluate_each(bound, accepted))


def _record_of(writing: Writing, rule: Rule) -> str | None:
    """Return how a condition names the record that a part of the rule writes to."""
    if writing is rule:
        return "record"
    if len(writing.key) != 1 or writing.key[0].startswith("$"):
        return None
    return f"lookup({writing.updates!r}, {path_expression('args', writing.key)})"


def _checked_elsewhere(rule: Rule, rules: Rules) -> Iterator[str]:
    """Yield the states in which other tools refuse a record that this tool also updates."""
    for writing in (one for one in rule.also if one.updates):
        record = _record_of(writing, rule)
        refusals = (
            r for one in rules.tools.values() if one.updates == writing.updates for r in one.refuses
        )
        for refusal in refusals if record else ():
            if refusal.when.startswith("record.") and "args" not in refusal.when:
                yield f"{record}{refusal.when.removeprefix('record')}"


def _missing_texts(rule: Rule, accepted: list[Scope]) -> Iterator[str]:
    """Yield conditions for an argument that is not part of the record's text, though it always was.

    The old text of an edit is such an argument.
    """
    for name in rule.unexplained:
        for field in rule.fields_written:
            argument, text = path_expression("args", [name]), path_expression("record", [field])
            both = [*evaluate_each(argument, accepted), *evaluate_each(text, accepted)]
            condition = f"{argument} not in {text}"
            if all(isinstance(value, str) for value in both) and never_held(condition, accepted):
                yield condition


def _unusual_arguments(rule: Rule, uses: list[ToolUse]) -> Iterator[str]:
    """Yield conditions for an id that no tool ever returned, and for lists of unequal length."""
    names = [name for name in arguments_of(uses) if name not in rule.key]
    keys = {name for other in rule.also if not other.is_vague for name in other.key}
    for name in (name for name in names if naming.is_id_name(name) and name not in keys):
        ids = [(use, one) for use in uses for one in _ids_in(use.args.get(name))]
        if ids and all(use.was_shown(one) for use, one in ids):
            yield f"made_up({path_expression('args', [name])})"
    lists = [n for n in names if all(isinstance(use.args.get(n), list) for use in uses)]
    for one, other in combinations(lists, 2):
        if len({len(use.args[one]) for use in uses}) > 1:
            first, second = path_expression("args", [one]), path_expression("args", [other])
            yield f"len({first}) != len({second})"


def _ids_in(value: Json) -> list[Json]:
    """Return the ids in a value that is an id or a list of ids, and otherwise nothing."""
    found = list(leaves(value))
    is_flat = not isinstance(value, dict) and found in (value, [value])
    return (
        found
        if is_flat and all(naming.looks_like_id(v) and "@" not in str(v) for v in found)
        else []
    )


def _broken_relations(rule: Rule, accepted: list[CallWithState]) -> Iterator[str]:
    """Yield conditions that break a relation between arguments and record that every call kept.

    A backend often insists on one: the version must match, the member must be new, the end must
    come after the start. Production seldom breaks it, so no refusal shows it.
    """
    scopes = [one.scope for one in accepted]
    given = {
        name: next(one.use.args[name] for one in accepted if name in one.use.args)
        for name in arguments_of([one.use for one in accepted])
        if name not in rule.key and name not in rule.ignores
    }
    record = list(places({"record": max((scope["record"] for scope in scopes), key=len)}))
    for condition in (
        *_mismatches(rule, given, record),
        *_memberships(rule, given, record),
        *_dates_out_of_order(rule, given, record),
        *_bounds(rule, given),
    ):
        if never_held(condition, scopes):
            yield condition
    yield from _unseen_choices(rule, accepted)


def _mismatches(rule: Rule, given: dict[str, Json], record: list[Place]) -> Iterator[str]:
    """Yield conditions that an argument differs from its field, such as a version or an owner."""
    written = set(map(whole_formula, rule.sets.values()))
    for name in given:
        argument = path_expression("args", [name])
        for place in record if argument not in written else ():
            is_alike = naming.subject(name)[-1:] == naming.subject(place.name)[-1:] != []
            if len(place.path) == 1 and is_alike:
                yield f"{argument} != {place.formula}"


def _memberships(rule: Rule, given: dict[str, Json], record: list[Place]) -> Iterator[str]:
    """Yield conditions that an item added to or taken from a list is in it, and that it is not."""
    for place in (one for one in record if isinstance(one.value, list)):
        if place.path[0] not in rule.fields_written or len(place.path) > 1 + place.is_column:
            continue
        for name, value in given.items():
            is_item = isinstance(value, str) and not naming.is_prose(value)
            is_flat = not any(isinstance(item, dict) for item in place.value)
            fits = naming.same_field(name, place.name) if place.is_column else is_flat
            if fits and (is_item or (type(value) is int and naming.is_id_name(name))):
                argument = path_expression("args", [name])
                yield from (f"{argument} {sign} {place.formula}" for sign in ("in", "not in"))


def _dates_out_of_order(rule: Rule, given: dict[str, Json], record: list[Place]) -> Iterator[str]:
    """Yield conditions on the order of two dates, of which at least one is an argument."""
    dates = [
        path_expression("args", [name]) for name, value in given.items() if naming.is_date(value)
    ]
    held = [
        place.formula
        for place in record
        if len(place.path) == 1 and naming.is_date(place.value)
        if place.name not in rule.fields_written
    ]
    yield from (f"{one} <= {other}" for one, other in permutations(dates, 2))
    yield from (f"{one} <= {other}" for one in dates for other in held)


def _bounds(rule: Rule, given: dict[str, Json]) -> Iterator[str]:
    """Yield conditions that an amount is not positive, a count ran out, or a list's length is not
    1.
    """
    for name, value in given.items():
        if type(value) in (int, float) and not naming.is_id_name(name):
            yield f"{path_expression('args', [name])} <= 0"
    for formula in formulas_in(rule.sets):
        if counted := re.fullmatch(r"(record[\w.]+) - \d+", formula):
            yield f"{counted[1]} <= 0"
    for template in (*rule.sets.values(), *rule.appends.values()):
        source = template.get(EACH, "") if isinstance(template, dict) else ""
        if source.startswith("record"):
            yield f"len({source}) != 1"


def _unseen_choices(rule: Rule, accepted: list[CallWithState]) -> Iterator[str]:
    """Yield conditions that a call gives a new word for a field that holds one of a few words."""
    for field, template in rule.sets.items():
        for name in referenced(template, "args") - {"*"} if isinstance(template, str) else ():
            callers: dict[str, set[Conversation]] = defaultdict(set)
            for one in accepted:
                held = [row.get(field) for row in one.listed]
                for value in (v for v in (one.use.args.get(name), *held) if v is not None):
                    callers[as_text(value) if _is_choice(value) else ""].add(one.use.conversation)
            usual = [
                value for value, found in callers.items() if len(found) >= _MIN_CHOICE_CONVERSATIONS
            ]
            is_closed = "" not in callers and len(callers) <= min(_MAX_CHOICES, 2 * len(usual))
            if usual and is_closed and not naming.is_about_a_person(field):
                argument = path_expression("args", [name])
                is_other = one_of_condition(argument, usual, negated=True)
                yield f"{is_other} and made_up({argument})"


def _is_choice(value: Json) -> bool:
    is_token = isinstance(value, str) and re.fullmatch(r"[^\W\d][\w-]{0,30}", value)
    # An account number or another long code is somebody's own, however few of them there are.
    return bool(is_token) and not looks_personal(value) and not re.search(r"\d{5}", value)
