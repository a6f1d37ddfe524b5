"""Replaces sensitive values with stand-ins before anything is stored.

A stand-in is a keyed hash, so a value gets the same one wherever it appears, and graders can still
compare values.
"""

import hmac
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from msgspec.json import encode

from afterrun.collector import sensitive
from afterrun.collector.attributes import snake_case
from afterrun.collector.dialects import DIALECTS
from afterrun.collector.messages import decode_nested
from afterrun.collector.sensitive import Finder, Label
from afterrun.model.patterns import hint_matcher
from afterrun.model.repeats import LONG_TEXT, Memo, in_pieces, listed_objects
from afterrun.model.spans import Attributes, Batch, Event, LogRecord, Span
from afterrun.model.transcript import CHAT_ROLES, MARK, MARK_PREFIX, WAS_NUMBER
from afterrun.model.values import Json, as_text, decoded, dump_json, encodable, leaves
from afterrun.project.settings import Redaction

# Redacting a customer's `name` must not rename the tools.
_PROTOCOL_KEYS = {"name", "id", "type", "role", "content", "text", "description", "title", "input"}
_PROTOCOL_MARKS = {
    *("arguments", "args", "parameters", "input_schema", "inputSchema", "parameters_json_schema"),
    *("parts", "tool_calls", "tool_call_id", "toolUseId", "response", "answered"),
}
_PROTOCOL_TYPES = ("text", "function", "tool_call", "tool_call_response", "tool_use", "tool_result")
_CONVENTIONS = (
    *(prefix for dialect in DIALECTS for prefix in dialect.prefixes),
    *("service.", "telemetry.", "otel.", "event.", "exception.", "error."),
)
_METADATA = tuple(key for dialect in DIALECTS for key in dialect.metadata)
_QUOTED_PAIR = re.compile(r"""(\w{1,64})\\*['"]?\s?[:=]\s?\\*(['"])(.{1,500}?)\\*\2""")

_REMEMBERED_TRACES = 10_000
_REMEMBERED_LABELS = 100_000
_MEMO_MEGABYTES = 4
# Shorter values, replaced in all of a trace's text, would hit unrelated words and numbers.
_SHORTEST_IN_PROSE = 4

_KEY_NAME = re.compile(rf"{sensitive.KEY_NAME}$", re.IGNORECASE)
_SECRET_NAME = re.compile(rf"({sensitive.KEY_NAME}|authorization)$", re.IGNORECASE)
# Matches only a header's spelling. A payment's `authorization` is another thing, with no scheme.
_HEADER_NAME = re.compile(r"(Authorization|headers?\.(proxy[-_])?authorization)$")
_SCHEME = re.compile(r"(basic|bearer|token|apikey) (?=\S{8,}$)", re.IGNORECASE)
_PLAIN_KEY = re.compile(r"[a-zA-Z_.]+(\d{1,4}[a-zA-Z_.]+)*")

_Record = TypeVar("_Record", Span, LogRecord)


class Redactor:
    """Redacts telemetry by a project's settings.

    It remembers labels and the values of named fields from one batch to the next, so it must not be
    used by two threads at once.
    """

    def __init__(self, settings: Redaction, key: bytes) -> None:
        self._key = key
        self._hides_keys = settings.api_keys
        self._finders = [
            *sensitive.API_KEYS * settings.api_keys,
            *[sensitive.CARDS] * settings.cards,
            *[sensitive.EMAILS] * settings.emails,
            *[sensitive.PHONES] * settings.phones,
            *(Finder("value", re.compile(pattern), "") for pattern in settings.patterns),
        ]
        self._may_hold_any = hint_matcher(*(finder.hint for finder in self._finders))
        self._fields = _NamedFields(settings.fields)
        self._values_by_trace: OrderedDict[str | None, set[str]] = OrderedDict()
        # An order's number is labelled in a tool call, and bare in the next turn's prose.
        self._labels: OrderedDict[str, Label] = OrderedDict()
        self._numbers: set[str] = set()
        """The stand-ins that replaced JSON numbers in the current record."""
        self._clean = Memo[int, bool](_MEMO_MEGABYTES)
        """Whether each piece of a long text was clean, by its hash."""
        self._redacted = Memo[str, str](_MEMO_MEGABYTES)
        self._uses_of_context = 0
        """Grows whenever a result depends on more than its text, and so cannot be remembered."""

    def batch(self, batch: Batch) -> Batch:
        """Return a batch with its sensitive values replaced. The given one is not changed."""
        if not self._finders and not self._fields:
            return batch
        known = self._named_values(batch) if self._fields else {}
        resources: dict[int, Attributes] = {}
        for record in batch.records:
            if id(record.resource) not in resources:
                resources[id(record.resource)] = self._attributes(record.resource, self._finders)

        suspect = {id(record): record for record in batch.records if self._is_suspect(record)}
        for record in suspect.values():
            self._note_labels(_texts(record))  # A clean text may label the value beside it.

        def redacted(record: _Record) -> _Record:
            if id(record) in suspect:
                self._numbers = set()
                record = self._record(record, known.get(record.trace_id, self._finders))
                record = _with_numbers_noted(record, self._numbers)
            resource = resources[id(record.resource)]
            return record if resource == record.resource else replace(record, resource=resource)

        return Batch(list(map(redacted, batch.spans)), list(map(redacted, batch.logs)))

    def value(self, value: Json) -> Json:
        """Redact a value that did not come as telemetry, such as a trial's transcript."""
        self._note_labels(value)
        return self._value(value, self._finders_with(set(self._fields.values_in(value))))

    def spellings(self, text: str, as_field: bool = True) -> list[str]:
        """Return the forms in which an id that someone types may have been stored.

        With `as_field`, they include the one that it has as the value of a named field.
        """
        # Whether it was redacted depended on its label, which is not known here.
        unlabelled = [replace(finder, odds=lambda _: "sure") for finder in self._finders]
        found = (self._text(text, finders) for finders in (self._finders, unlabelled))
        return list(dict.fromkeys([text, *found, *[self._hide_text(text)] * as_field]))

    def _note_labels(self, value: Json) -> None:
        try:
            text = encode(value).decode()
        except UnicodeError:
            return
        for found, label in sensitive.labels_in(text):
            self._labels[found] = (
                sensitive.strongest_label(label, self._labels.pop(found, None)) or label
            )
        while len(self._labels) > _REMEMBERED_LABELS:
            self._labels.popitem(last=False)

    def _is_suspect(self, record: Span | LogRecord) -> bool:
        return not self._is_clean(_texts(record, self._without_clean_texts))

    def _without_clean_texts(self, attributes: Attributes) -> Attributes:
        return {
            key: None if type(v) is str and len(v) >= LONG_TEXT and self._is_clean(v) else v
            for key, v in attributes.items()
        }

    def _is_clean(self, value: Json) -> bool:
        """Return whether a value needs no redaction.

        Most need none, and one search of the JSON tells.
        """
        if self._fields:
            return False
        if type(value) is not str or len(value) < LONG_TEXT:
            return self._has_no_hint(value)
        if self._clean.get(hash(value)):  # A prompt is one piece, and cutting is slower than this.
            return True
        pieces = in_pieces(value)[1]
        # Most often all are known to be clean, which the first test finds with no Python call.
        return all(map(self._clean.get, map(hash, pieces))) or all(
            map(self._is_clean_piece, pieces)
        )

    def _is_clean_piece(self, piece: str) -> bool:
        known = self._clean.get(key := hash(piece))
        return self._clean.add(key, self._has_no_hint(piece), 0) if known is None else known

    def _has_no_hint(self, value: Json) -> bool:
        try:
            return not self._may_hold_any(encode(value))
        except UnicodeError:
            return False

    def _named_values(self, batch: Batch) -> dict[str | None, list[Finder]]:
        """Return finders for each trace that also find the values of its named fields.

        Such a value may stand in prose too, in this batch or in a later one.
        """
        remembered = self._values_by_trace
        for record in batch.records:
            values = remembered.setdefault(record.trace_id, set())
            remembered.move_to_end(record.trace_id)
            for attributes, body in _contents(record):
                values.update(
                    self._fields.values_in_attributes(attributes), self._fields.values_in(body)
                )
        traces = {record.trace_id for record in batch.records}
        finders = {trace: self._finders_with(remembered[trace]) for trace in traces}
        remembered.pop(None, None)
        while len(remembered) > _REMEMBERED_TRACES:
            remembered.popitem(last=False)
        return finders

    def _finders_with(self, values: set[str]) -> list[Finder]:
        long_enough = sorted(
            (v for v in values if len(v) >= _SHORTEST_IN_PROSE), key=len, reverse=True
        )
        if not long_enough:
            return self._finders
        pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, long_enough))})(?!\w)")
        return [*self._finders, Finder("value", pattern, "")]

    def _record(self, record: _Record, finders: list[Finder]) -> _Record:
        if isinstance(record, LogRecord):
            return replace(record, event=self._event(record.event, finders))
        return replace(
            record,
            name=self._text(record.name, finders),
            attributes=self._attributes(record.attributes, finders),
            status_message=self._text(record.status_message, finders),
            events=[self._event(event, finders) for event in record.events],
            links=[
                link | {"attributes": self._value(link.get("attributes"), finders)}
                for link in record.links
            ],
        )

    def _event(self, event: Event, finders: list[Finder]) -> Event:
        attributes, body = (
            self._attributes(event.attributes, finders),
            self._value(event.body, finders),
        )
        return Event(self._text(event.name, finders), event.time_ns, attributes, body)

    def _attributes(self, attributes: Attributes, finders: list[Finder]) -> Attributes:
        named = (
            {key for key in attributes if self._fields.names_attribute(key)} if self._fields else ()
        )
        return {
            self._text(key, finders) if not _PLAIN_KEY.fullmatch(key) else key: (
                self._hide_all(value) if key in named else self._value_under(key, value, finders)
            )
            for key, value in attributes.items()
        }

    def _value_under(self, key: str, value: Json, finders: list[Finder]) -> Json:
        """Redact a value, and hide it whole if its key names a secret."""
        if not self._hides_keys or not _SECRET_NAME.search(key[-24:]):
            return self._value(value, finders)
        if isinstance(value, list):  # OpenTelemetry records a header as a list of its values
            return [self._value_under(key, item, finders) for item in value]
        if isinstance(value, str) and MARK_PREFIX not in value:
            if scheme := _SCHEME.match(value):
                return scheme[0] + self._stand_in("key", value[scheme.end() :])
            is_named = _KEY_NAME.search(key[-24:]) or _HEADER_NAME.search(key)
            if is_named and len(value) >= 16 and not sensitive.names_a_key(value):
                return self._stand_in("key", value)
        return self._value(value, finders)

    def _value(self, value: Json, finders: list[Finder]) -> Json:
        if isinstance(value, str):
            return self._text(value, finders)
        if self._is_clean(value):
            return value
        if isinstance(value, list):
            return [self._value(item, finders) for item in value]
        if isinstance(value, dict):
            named = self._fields.keys_in(value)
            return {
                self._text(key, finders): (
                    self._hide_all(item) if key in named else self._value_under(key, item, finders)
                )
                for key, item in value.items()
            }
        if type(value) is int and value > 10**12:
            replaced = self._text(str(value), finders)
            return value if replaced == str(value) else self._for_number(replaced)
        return value

    def _text(self, text: str, finders: list[Finder]) -> str:
        if len(text) >= LONG_TEXT and finders is self._finders:
            return self._text_once(text)
        return self._new_text(text, finders)

    def _text_once(self, text: str) -> str:
        """Redact a text that may have come before, or a list of messages that may have."""
        if (known := self._redacted.get(text)) is not None:
            return known
        if (listed := listed_objects(text)) and all(item[:1] == b"{" for item in listed):
            items = [item.decode() for item in listed]
            cleaned = list(map(self._text_once, items))
            return text if cleaned == items else f"[{','.join(cleaned)}]"
        before, result = self._uses_of_context, self._new_text(text, self._finders)
        if self._uses_of_context == before:
            self._redacted.add(text, result, len(text) + len(result) * (result is not text))
        return result

    def _new_text(self, text: str, finders: list[Finder]) -> str:
        if self._is_clean(text):
            return text
        likely = [finder for finder in finders if _may_be_in(finder, text)]
        if not likely and not self._fields:
            return text
        # Replacing inside JSON's own text would miss escaped values, and break it around numbers.
        if text.lstrip()[:1] in ("{", "[", '"') and (parsed := decoded(text)) is not text:
            cleaned = self._value(parsed, finders)
            return text if cleaned == parsed else dump_json(cleaned)
        for finder in likely:
            pieces, done = [], 0
            for start, end, value in finder.find(text, self._label_of):
                pieces += [text[done:start], self._stand_in(finder.kind, value)]
                done = end
            text = "".join([*pieces, text[done:]])
        return text

    def _label_of(self, value: str) -> Label | None:
        self._uses_of_context += 1
        return self._labels.get(value)

    def _hide_all(self, value: Json) -> Json:
        """Replace every text and number in the value of a named field."""
        if isinstance(value, dict):
            return {key: self._hide_all(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hide_all(item) for item in value]
        if isinstance(value, bool) or value in (None, ""):
            return value
        stand_in = self._hide_text(as_text(value))
        return stand_in if isinstance(value, str) else self._for_number(stand_in)

    def _for_number(self, stand_in: str) -> str:
        self._uses_of_context += 1
        self._numbers.add(stand_in)
        return stand_in

    def _hide_text(self, text: str) -> str:
        """Return a stand-in for a whole text.

        An email keeps the one that it has everywhere else.
        """
        found = self._text(text, self._finders)
        return found if MARK.fullmatch(found) else self._stand_in("value", text)

    def _stand_in(self, kind: str, value: str) -> str:
        digest = hmac.digest(self._key, value.encode(), "sha256")
        # Letters only, so that no pattern for numbers finds something in a stand-in.
        code = "".join(chr(ord("a") + byte % 26) for byte in digest[:12])
        return f"{MARK_PREFIX}{kind}-{code}" + "@example.invalid" * (kind == "email")


def _with_numbers_noted(record: _Record, stand_ins: set[str]) -> _Record:
    """Note on a record which stand-ins replaced numbers.

    A stand-in is text, and graders need to know the type that its value had.
    """
    notes = {f"{WAS_NUMBER}{one}": True for one in sorted(stand_ins) if MARK.fullmatch(one)}
    if not notes:
        return record
    if isinstance(record, Span):
        return replace(record, attributes=record.attributes | notes)
    return replace(record, event=replace(record.event, attributes=record.event.attributes | notes))


def _may_be_in(finder: Finder, text: str) -> bool:
    return not finder.hint or hint_matcher(finder.hint)(encodable(text))


def _texts(record: Span | LogRecord, chosen: Callable[[Attributes], Attributes] = dict) -> Json:
    """Return a record's content without its ids and times, whose digits look like a card's."""
    events = record.events if isinstance(record, Span) else [record.event]
    texts = [(event.name, chosen(event.attributes), event.body) for event in events]
    if isinstance(record, Span):
        more = record.status_message, record.links
        texts.append((record.name, chosen(record.attributes), more))
    return texts


def _contents(record: Span | LogRecord) -> Iterator[tuple[Attributes, Json]]:
    if isinstance(record, Span):
        yield record.attributes, None
    for event in record.events if isinstance(record, Span) else [record.event]:
        yield event.attributes, event.body


# The fields that the user named


class _NamedFields:
    """Finds the fields that the user wants redacted, sparing messages' own keys of that name."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = set(map(snake_case, names))

    def __bool__(self) -> bool:
        return bool(self._names)

    def names_attribute(self, key: str) -> bool:
        is_own = not key.startswith(_CONVENTIONS) or key.startswith(_METADATA)
        by_last_part = is_own and snake_case(key.rpartition(".")[2]) in self._names
        return by_last_part or snake_case(key) in self._names

    def keys_in(self, fields: dict[str, Json]) -> set[str]:
        keys = {key for key in fields if snake_case(key) in self._names} if self._names else set()
        if keys and _is_protocol(fields):
            keys -= _PROTOCOL_KEYS
        return {key for key in keys if not _is_schema(fields[key])}

    def values_in_attributes(self, attributes: Attributes) -> Iterator[str]:
        for key, value in attributes.items():
            yield from _leaf_texts(value) if self.names_attribute(key) else self.values_in(value)

    def values_in(self, value: Json) -> Iterator[str]:
        parsed = decode_nested(value) if self._names else None
        if isinstance(parsed, dict):
            named = self.keys_in(parsed)
            for key, item in parsed.items():
                yield from _leaf_texts(item) if key in named else self.values_in(item)
        elif isinstance(parsed, list):
            for item in parsed:
                yield from self.values_in(item)
        elif isinstance(parsed, str):  # cut JSON, or a repr inside prose
            for name, _, found in _QUOTED_PAIR.findall(parsed):
                if snake_case(name) in self._names - _PROTOCOL_KEYS:
                    yield found


def _leaf_texts(value: Json) -> Iterator[str]:
    return (as_text(leaf) for leaf in leaves(value) if not isinstance(leaf, bool | None))


def _is_protocol(fields: dict[str, Json]) -> bool:
    is_message = fields.get("role") in CHAT_ROLES and "content" in fields
    return (
        is_message
        or fields.get("type") in _PROTOCOL_TYPES
        or not _PROTOCOL_MARKS.isdisjoint(fields)
    )


def _is_schema(value: Json) -> bool:
    """Return whether a value is a JSON schema, which describes a field but holds no value of it."""
    types = ("string", "integer", "number", "boolean", "object", "array")
    return isinstance(value, dict) and (
        value.get("type") in types or "anyOf" in value or "$ref" in value
    )
