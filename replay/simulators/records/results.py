"""Reads one tool call through its rule.

The arguments give the scope of the rule's formulas and the key of its record. A real result gives
the records that it showed, whether the call was refused, and the times and random ids that a real
call would not give again.
"""

import hashlib
import re
import string
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from itertools import count

from afterrun.model import naming
from afterrun.model.outcome import Estimated, Record, is_known, resolve_estimates
from afterrun.model.result_texts import LIKELY_REFUSED, OK, REFUSED, Finding, ToolRole, is_sentence
from afterrun.model.tool_status import (
    assess_call,
    assign_statuses,
    is_accepted,
    normalized_reply,
    sounds_confirming,
)
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, decoded, dump_json, same
from afterrun.replay.simulators.protocol import Call, CallContext
from afterrun.replay.simulators.records.expressions import (
    EACH,
    GUESS,
    RECORD,
    RECORDS,
    Arguments,
    MissingValue,
    OmittedArgument,
    Partial,
    Placeholder,
    Scope,
    look_up,
    names_under,
    path_expression,
    render,
    split_template,
    whole_formula,
)
from afterrun.replay.simulators.records.rules import NO_RULE, Rule, Rules, Table, Writing, is_edited
from afterrun.replay.simulators.records.translation import WithNulls

USER_KEY = "$context.user_id"

_ALPHABETS = {"9": string.digits, "A": string.ascii_uppercase, "a": string.ascii_lowercase}
_ALPHABETS |= {"f": "0123456789abcdef", "F": "0123456789ABCDEF"}
_MAX_TEXT_LENGTH = 2000
_MAX_CLOCK_REPLY_LENGTH = 80
_VOLATILE = re.compile(
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d|\b\d{4},? \d\d?:\d\d:\d\d|\b\d\d:\d\d:\d\d (?:\w+ )?\d{4}\b"
    r"|(?<![^\W_])(?=[a-f]{0,39}\d)(?=\d{0,39}[a-f])[\da-f]{8,40}(?![^\W_])"
)


def given_arguments(arguments: Json, key: Container[str] = ()) -> Arguments:
    """Return a call's arguments without nulls, which models send for optional ones that they skip.

    If `key` names the key's arguments and a null is the only other one, it stays: it clears a
    field.
    """
    named = arguments if isinstance(arguments, dict) else {}
    if isinstance(named, WithNulls):
        return Arguments(named)
    if None not in named.values() or (key and sum(name not in key for name in named) == 1):
        return Arguments(named)
    return Arguments({name: value for name, value in named.items() if value is not None})


def scope_of(
    arguments: Arguments, context: CallContext, serial: int = 0, taken: Container[str] = ()
) -> dict[str, Json]:
    """Return the names that formulas can use for a call, apart from those that need the state.

    `serial` makes fresh ids differ from call to call, yet be the same from trial to trial. A fresh
    id is never one of `taken`.
    """

    def now(form: str = "%Y-%m-%dT%H:%M:%S") -> Estimated:
        moment = context.now or datetime.now(UTC)
        epoch = {"seconds": int(moment.timestamp()), "ms": int(moment.timestamp() * 1000)}
        return Estimated(epoch.get(form) or moment.strftime(form), varies=True)

    def new_id(start: str | int, shape: str = "") -> Estimated:
        made = (_made_up_id(start, shape, n) for n in count(serial))
        tries = zip(range(1000), made, strict=False)
        return Estimated(
            next((one for _, one in tries if str(one) not in taken), None), varies=True
        )

    return {"args": arguments, "context": Partial(context.caller), "now": now, "new_id": new_id}


def _made_up_id(start: str | int, shape: str, serial: int) -> str | int:
    """Return a counted number, or `start` and a character of the kind of each mark in `shape`."""
    if isinstance(start, int):
        return start + serial
    noise = hashlib.shake_128(f"{start} {shape} {serial}".encode()).digest(len(shape))
    letters = (_ALPHABETS.get(mark, mark) for mark in shape)
    return start + "".join(among[n % len(among)] for among, n in zip(letters, noise, strict=True))


def key_parts(rule: Writing, scope: Scope) -> list[Json]:
    """Return the values that make the key of a rule's record, or raise MissingValue."""

    def part(name: str) -> Json:
        if name == USER_KEY and "user_id" not in scope["context"]:
            return "me"  # a conversation has one user, named or not
        value = render(name, scope) if name.startswith("$") else look_up(scope["args"], [name])
        if value is None:
            raise OmittedArgument(name)
        if not is_known(value):
            raise MissingValue(name)
        return resolve_estimates(value)

    return list(map(part, rule.key))


def keys_of(rule: Writing, scope: Scope) -> list[str]:
    """Return the key of a rule's record, or several if the argument lists keys.

    Raises MissingValue if the call does not give the key.
    """
    parts = key_parts(rule, scope)
    if len(parts) == 1 and isinstance(parts[0], list):
        return list(dict.fromkeys(map(as_text, parts[0])))
    return [joined_key(parts)]


def joined_key(parts: list[Json]) -> str:
    return "/".join(map(as_text, parts))


def key_of_record(record: Record, table: Table) -> str:
    """Return a record's key from its own fields, or raise MissingValue."""
    if not table.key:  # floats are left out, as a search's scores are no part of a passage
        content = dump_json({k: v for k, v in record.items() if not isinstance(v, float)})
        return f"p{hashlib.sha256(content.encode()).hexdigest()[:7]}"
    parts = [resolve_estimates(record.get(name)) for name in table.key]
    if None in parts:
        raise MissingValue("the record does not show its key")
    return joined_key(parts)


@dataclass(slots=True)
class ObservedRecord:
    """What a real result showed of one record. `whole` says that it showed every field."""

    table: str
    key: str
    fields: Record
    whole: bool


def observed_records(call: ToolCall, rules: Rules, scope: Scope) -> Iterator[ObservedRecord]:
    """Yield the records that an accepted call showed, if its rule reads, finds or lists."""
    rule = rules[call.name].for_call(call.arguments)
    if not rule.table or rule.written_table or call.result in (None, {}) or not is_accepted(call):
        return
    rendered = render(rule.implied, scope) if rule.implied else {}
    implied = {
        name: resolve_estimates(value) for name, value in rendered.items() if is_known(value)
    }
    template = rule.each if rule.lists else rule.reply
    for item in _records_in(rule.reply, call.result) if rule.lists else [call.result]:
        fields, whole = fields_shown(template, item)
        fields |= {name: not flag for name, flag in rule.marks.items()}  # as it was found
        if rule.also:
            rule = max(rule.by_table, key=partial(_field_overlap, fields, rules))
        with suppress(MissingValue):
            if rule.reads:
                key = joined_key(key_parts(rule, scope))
            elif fields:
                key = key_of_record(implied | fields, rules.table(rule.table))
            if fields:
                yield ObservedRecord(
                    rule.table or "", key, implied | fields, whole and not rule.fields
                )


def _field_overlap(record: Record, rules: Rules, rule: Rule) -> float:
    expected = {*(rule.fields or rules.table(rule.table).fields)}
    return len(expected & record.keys()) / (len(expected | record.keys()) or 1)


def _records_in(template: Json, result: Json) -> list[Json]:
    found = (value for place, value in _aligned(template, result) if place == RECORDS)
    return next((value for value in found if isinstance(value, list)), [])


def fields_shown(template: Json, result: Json) -> tuple[Record, bool]:
    """Return the fields of a record that a result shows, by the template of its reply.

    The second value says whether the result held the whole record, and not just some fields.
    """
    if template == RECORD:
        return (dict(result), True) if isinstance(result, dict) else ({}, False)
    fields: Record = {}
    whole = False
    for place, value in _aligned(template, result):
        formula = whole_formula(place)
        if formula == "record" and isinstance(value, dict):
            fields, whole = fields | value, True
        elif formula:
            fields |= dict.fromkeys(_field_named(formula), value)
        elif isinstance(value, str):
            fields |= _fields_in_text(place, value)
    return fields, whole


def _aligned(template: Json, result: Json) -> Iterator[tuple[str, Json]]:
    """Yield each text of a template that has a placeholder, with the result's value there."""
    if isinstance(template, dict) and isinstance(result, dict):
        for key in (key for key in template if key in result):
            yield from _aligned(template[key], result[key])
    elif isinstance(template, list) and isinstance(result, list):
        for pair in zip(template, result, strict=False):
            yield from _aligned(*pair)
    elif isinstance(template, str) and "$" in template:
        yield template, result


@lru_cache(maxsize=8192)
def _field_named(formula: str) -> tuple[str, ...]:
    """Return the one field, if the formula is just `record.FIELD`, or else nothing."""
    names = names_under(formula, "record")
    return tuple(name for name in names if formula == path_expression("record", [name]))


def _fields_in_text(template: str, text: str) -> Record:
    """Return the record's fields that a text holds where its template has placeholders.

    It goes from one piece of literal text to the next, so it takes linear time.
    """
    found: Record = {}
    rest, pending = text[:_MAX_TEXT_LENGTH] + "\0", None
    for piece in (*split_template(template), "\0"):
        if isinstance(piece, Placeholder):
            if pending:
                return {}
            pending = piece
            continue
        # The last piece may also stand inside the value before it, as a full stop does.
        ending = piece + "\0" if template.endswith(piece) and rest.endswith(piece + "\0") else piece
        value, there, rest = rest.partition(ending)
        if not there or (value and not pending):
            return {}
        rest += "\0" * (ending != piece)
        number = decoded(value) if re.fullmatch(r"-?[\d.]+", value) else value
        exact = number if as_text(number) == value else value
        found |= dict.fromkeys(_field_named(pending) if pending else (), exact)
        pending = None
    return found


def mark_statuses(conversations: Iterable[list[ToolCall]], rules: Rules) -> None:
    """Set each call's `status` afresh, from its result, its rule and its tool's other results.

    The rule carries what other traces showed.
    """
    pairs = [[(call, rules.plain([call])) for call in calls] for calls in conversations]
    plain = [[part for _, parts in calls for part in parts] for calls in pairs]
    assign_statuses(plain, lambda call: _status_by_rule(call, rules[call.name]))
    for call, parts in (pair for calls in pairs for pair in calls):
        # A call with several parts was refused only if all of them were.
        statuses = {part.status for part in parts} or {"ok"}
        call.status = (
            "unclear" if "unclear" in statuses else "ok" if "ok" in statuses else "refused"
        )


def copy_statuses(known: list[ToolCall], copies: list[ToolCall]) -> None:
    """Give the calls in an agent's own spans the statuses that the environment gave them."""
    waiting: dict[str, deque[ToolCall]] = defaultdict(deque)
    for call in known:
        waiting[call.name + dump_json(call.arguments)].append(call)
    for copy in copies:
        if queue := waiting[copy.name + dump_json(copy.arguments)]:
            copy.status = queue.popleft().status


def _status_by_rule(call: ToolCall, rule: Rule) -> Finding:
    own = assess_call(call)
    if own.status == "unclear" and isinstance(call, Call) and call.accepted:
        own = OK
    if rule is NO_RULE or call.error is not None or not call.answered:
        return own
    worded, letters = _status_by_wording(call.result, rule)
    if worded and worded.status != own.status:
        # A person's wording corrects any status. A learned one only settles what is unclear, and
        # only if no sentence can hide in its placeholders.
        is_close = own.status == "unclear" and letters >= 0.8 * _count_letters(
            normalized_reply(call)
        )
        if is_close or rule.learned is None or is_edited(rule):
            return worded
    if own.status != "unclear":
        return own
    gives_records = rule.reply == RECORD or (
        isinstance(rule.reply, dict) and rule.reply and not rule.reply.keys() & {EACH, GUESS}
    )
    if gives_records and is_sentence(call.result) and not sounds_confirming(call):
        return LIKELY_REFUSED
    role: ToolRole | None = "acts" if rule.written_table else "reads" if rule.table else None
    return assess_call(call, role) if role else own


def _status_by_wording(result: Json, rule: Rule) -> tuple[Finding | None, int]:
    """Return the status of the rule's wording that fits a result best, and its matched letters."""
    replies = [*rule.refuses, *filter(None, [rule.not_found])]
    refusing = max(
        (
            _matched_letters(template, result) or 0
            for one in replies
            for template in (one.result, one.error)
        ),
        default=0,
    )
    accepting = _matched_letters(rule.returns, result) or 0
    if refusing == accepting:
        return None, 0
    return (REFUSED, refusing) if refusing > accepting else (OK, accepting)


def _matched_letters(template: Json, value: Json) -> int | None:
    """Return how many letters of a value the template spells out, or None if it does not fit."""
    if template is None or whole_formula(template):
        return 0
    if isinstance(template, dict):
        if template.keys() & {EACH, GUESS}:
            return _matched_letters(template.get(GUESS), value)
        if not isinstance(value, dict) or not template.keys() <= value.keys():
            return None
        parts = [_matched_letters(item, value[name]) for name, item in template.items()]
        if None in parts:
            return None
        letters = sum(filter(None, parts))
        return letters and letters + _count_letters("".join(template))
    if isinstance(template, list):
        return 0 if isinstance(value, list) else None
    if isinstance(template, str):
        return _matched_letters_in_text(template, value.strip()) if isinstance(value, str) else None
    return len(as_text(template)) if same(template, value) else None


def _matched_letters_in_text(template: str, text: str) -> int | None:
    """Return how many letters of a text the template spells out, or None if it does not fit.

    A placeholder stands for any text. The search never goes back, so it takes linear time.
    """
    parts, at, is_open = split_template(template.strip()), 0, False
    for number, part in enumerate(parts, 1):
        if isinstance(part, Placeholder):
            is_open = True
            continue
        if number == len(parts) and is_open:
            found = len(text) - len(part) if text.endswith(part) else -1
        else:
            found = text.find(part, at) if is_open else at if text.startswith(part, at) else -1
        if found < at:
            return None
        at, is_open = found + len(part), False
    if at < len(text) and not is_open:
        return None
    return _count_letters("".join(part for part in parts if not isinstance(part, Placeholder)))


def _count_letters(text: str) -> int:
    return sum(map(str.isalpha, text))


def is_volatile(value: Json) -> bool:
    """Return whether a value that a tool made is a time or a random id, not a serial number."""
    if isinstance(value, str):
        return naming.is_date(value) or not re.fullmatch(r"[^\d]*\d{0,9}", value)
    return type(value) in (int, float) and value > 1e9


class VolatileMarker:
    """Marks the times and random ids in recorded results that a real call would not repeat.

    A time that is data, such as a meeting's, stays unmarked. It counts as data if it was known
    before, or if a read showed it before any write and it is not within a day of `now`.
    """

    def __init__(self, now: datetime | None, *known: Json) -> None:
        days = [now + timedelta(shift) for shift in (-1, 0, 1)] if now else []
        self._today = tuple(day.date().isoformat() for day in days)
        self._unread = list(known)
        self._fixed: set[str] = set()

    def marked(self, result: Json, arguments: Json, after_a_write: bool) -> Json:
        """Return the result with each value that holds a volatile one marked as an estimate."""
        self._fixed |= _volatile_parts([self._unread, arguments])
        self._unread = []
        tells_the_time = not arguments and len(as_text(result)) < _MAX_CLOCK_REPLY_LENGTH
        if not (after_a_write or tells_the_time):
            self._fixed |= {
                one for one in _volatile_parts(result) if not one.startswith(self._today)
            }
        return self._marked(result, "", after_a_write or tells_the_time)

    def _marked(self, value: Json, name: str, is_fresh: bool) -> Json:
        if isinstance(value, dict):
            return {key: self._marked(item, key, is_fresh) for key, item in value.items()}
        if isinstance(value, list):
            return [self._marked(item, name, is_fresh) for item in value]
        if isinstance(value, str):
            varies = not _volatile_parts(value) <= self._fixed
        else:
            varies = is_fresh and naming.is_epoch(name, value)
        return Estimated(value, varies=True) if varies else value


def _volatile_parts(value: Json) -> set[str]:
    return {found.replace("T", " ") for found in _VOLATILE.findall(as_text(value))}
