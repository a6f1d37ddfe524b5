"""Decodes OTLP export requests, in protobuf or JSON, into spans and log records.

A bad record is left out and counted, so that it does not cost the others.
"""

import base64
import hashlib
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any, Literal

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from afterrun.collector.attributes import first
from afterrun.model.spans import Attributes, Batch, Event, LogRecord, Span
from afterrun.model.values import Json

_RECORDS = ("spans", "log_records")
_Field = descriptor_pb2.FieldDescriptorProto

Signal = Literal["traces", "logs"]

MAX_REQUEST_BYTES = 64 * 1024 * 1024
MAX_REQUEST_RECORDS = 100_000
UNREADABLE = "a record is malformed, or has a value nested over 30 levels deep"
_REQUESTS: dict[Signal, Any] = {
    "traces": ExportTraceServiceRequest,
    "logs": ExportLogsServiceRequest,
}

_BAD_IDS = "a span needs a 16-byte trace id and an 8-byte span id"
# JSON has no such numbers, so they are kept as text, spelled as in OTLP's own JSON.
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}

# For each signal: the keys of its groups, of their scopes, and of the records.
_JSON_LAYOUTS: dict[Signal, tuple[tuple[str, ...], ...]] = {
    "traces": (
        ("resource_spans", "resourceSpans", "batches"),
        ("scope_spans", "scopeSpans", "instrumentationLibrarySpans"),
        ("spans",),
    ),
    "logs": (
        ("resource_logs", "resourceLogs"),
        ("scope_logs", "scopeLogs"),
        ("log_records", "logRecords"),
    ),
}
_ID_BYTES = {"traceId": 16, "spanId": 8, "parentSpanId": 8}
_ID_BYTES |= {"trace_id": 16, "span_id": 8, "parent_span_id": 8}
_JSON_FAILURES = (json_format.ParseError, TypeError, ValueError, AttributeError, RecursionError)


class Undecodable(Exception):
    """The input cannot be read, so sending the same bytes again cannot help."""


class TooManyRecords(Exception):
    """A request holds more spans or log records than the limit."""


@dataclass
class DecodedBatch:
    """The records that could be read, and a count of those that could not."""

    batch: Batch = field(default_factory=Batch)
    rejected: Counter[str] = field(default_factory=Counter)
    """How many records were left out, by reason."""
    size: int = 0
    """The size of the uncompressed request in bytes."""


# Protobuf


def from_protobuf(
    body: bytes, signal: Signal | None = None, limit: float = math.inf
) -> DecodedBatch:
    """Decode a request in protobuf.

    The bytes do not say whether they hold traces or logs, so both are tried if no `signal` is
    given.
    """
    # Traces and logs are laid out alike down to their records, and a record takes two bytes.
    if len(body) > 2 * limit and _has_more_records(body, ExportTraceServiceRequest, limit):
        raise TooManyRecords
    if signal is None:
        return _either_signal(body)
    decoded, unreadable = DecodedBatch(size=len(body)), 0
    try:
        request = _REQUESTS[signal].FromString(body)
    except DecodeError:
        try:
            request, unreadable = _salvage(body, _REQUESTS[signal])
        except DecodeError:
            raise Undecodable(f"not an OTLP export of {signal} in protobuf") from None
    decoded.rejected += Counter({UNREADABLE: unreadable})
    _add_request(decoded, request)
    return decoded


def _add_request(decoded: DecodedBatch, request: Any) -> None:
    texts: dict[str, str] = {}
    for group in getattr(request, "resource_spans", ()):
        resource = _attributes(group.resource.attributes)
        for scoped in group.scope_spans:
            scope = scoped.scope.name
            for span in scoped.spans:
                if _id(span.trace_id, 16) and _id(span.span_id, 8):
                    decoded.batch.spans.append(_span(span, resource, scope, texts))
                else:
                    decoded.rejected[_BAD_IDS] += 1
    for group in getattr(request, "resource_logs", ()):
        resource = _attributes(group.resource.attributes)
        for scoped in group.scope_logs:
            decoded.batch.logs += [_log(record, resource) for record in scoped.log_records]


def _either_signal(body: bytes) -> DecodedBatch:
    traces = from_protobuf(body, "traces")
    if not traces.batch.spans:
        with suppress(Undecodable):
            logs = from_protobuf(body, "logs")
            if any(log.event.time_ns or log.trace_id for log in logs.batch.logs):
                return logs
    return traces


def _span(span: Any, resource: Attributes, scope: str, texts: dict[str, str]) -> Span:
    return Span(
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        parent_span_id=_id(span.parent_span_id, 8),
        name=span.name,
        start_ns=span.start_time_unix_nano,
        end_ns=span.end_time_unix_nano,
        attributes=_attributes(span.attributes, texts),
        resource=resource,
        scope=scope,
        kind=span.kind,
        flags=span.flags,
        status_code=span.status.code,
        status_message=span.status.message,
        events=list(map(_event, events)) if (events := span.events) else [],
        links=list(map(_link, links)) if (links := span.links) else [],
        dropped_attributes=span.dropped_attributes_count,
        dropped_events=span.dropped_events_count,
    )


def _event(event: Any) -> Event:
    return Event(event.name, event.time_unix_nano, _attributes(event.attributes))


def _link(link: Any) -> Attributes:
    ids = {"trace_id": link.trace_id.hex(), "span_id": link.span_id.hex()}
    return ids | {"attributes": _attributes(link.attributes)}


def _log(record: Any, resource: Attributes) -> LogRecord:
    attributes = _attributes(record.attributes)
    name = record.event_name or attributes.get("event.name") or attributes.get("otel.event.name")
    time_ns = record.time_unix_nano or record.observed_time_unix_nano
    return LogRecord(
        digest=hashlib.sha256(record.SerializeToString(deterministic=True)).hexdigest()[:32],
        trace_id=_id(record.trace_id, 16),
        span_id=_id(record.span_id, 8),
        event=Event(str(name or ""), time_ns, attributes, _value(record.body)),
        resource=resource,
    )


def _id(raw: bytes, length: int) -> str | None:
    return raw.hex() if len(raw) == length and any(raw) else None


def _attributes(pairs: Iterable[KeyValue], texts: dict[str, str] | None = None) -> Attributes:
    """Decode attributes. A text that is in `texts` already, such as a prompt, is not held twice."""
    shared = ({} if texts is None else texts).setdefault
    # Most values are text, and asking for that first saves asking what they are.
    return {
        pair.key: shared(text, text)
        if (text := (value := pair.value).string_value)
        else _value(value)
        for pair in pairs
    }


def _value(value: AnyValue) -> Json:
    match value.WhichOneof("value"):
        case "string_value":
            return value.string_value
        case "int_value":
            return value.int_value
        case "bool_value":
            return value.bool_value
        case "double_value":
            number = value.double_value
            return number if math.isfinite(number) else _NOT_FINITE[str(number)]
        case "array_value":
            return [_value(item) for item in value.array_value.values]
        case "kvlist_value":
            return _attributes(value.kvlist_value.values)
        case "bytes_value":
            try:
                return value.bytes_value.decode()
            except UnicodeDecodeError:
                return base64.b64encode(value.bytes_value).decode()
    return None


# JSON


def from_json(document: Json, decimal_ids: bool = False, limit: float = math.inf) -> DecodedBatch:
    """Decode a request in OTLP's JSON, or as Tempo and protobuf's own JSON printer write it.

    `decimal_ids` is for files, some of which hold Python's integers in place of hex ids.
    """
    if not isinstance(document, dict):
        raise Undecodable("not an OTLP export: expected a JSON object")
    if any(total > limit for total in accumulate(_sizes(document))):
        raise TooManyRecords
    decoded = DecodedBatch()
    for signal, (groups, scopes, records) in _JSON_LAYOUTS.items():
        request = _REQUESTS[signal]()
        for given_group in _objects(document, groups):
            group = getattr(request, groups[0]).add()
            _parse_header(given_group.get("resource"), group.resource)
            for given_scope in _objects(given_group, scopes):
                scope = getattr(group, scopes[0]).add()
                _parse_header(first(given_scope, "scope", "instrumentationLibrary"), scope.scope)
                for given in _list(given_scope, records):
                    if not _add_record(given, getattr(scope, records[0]), decimal_ids):
                        decoded.rejected[UNREADABLE] += 1
        _add_request(decoded, request)
    return decoded


def _sizes(document: dict[str, Json]) -> Iterator[int]:
    """Yield how many records each scope has. An empty resource or scope counts as one."""
    for groups, scopes, records in _JSON_LAYOUTS.values():
        for group in _objects(document, groups):
            for scope in _objects(group, scopes) or [{}]:
                yield len(_list(scope, records)) or 1


def _list(parent: dict[str, Json], keys: tuple[str, ...]) -> list[Json]:
    items = first(parent, *keys)
    if not isinstance(items, list | None):
        raise Undecodable(f"not an OTLP export: {keys[-1]} is not a list")
    return items or []


def _objects(parent: dict[str, Json], keys: tuple[str, ...]) -> list[dict[str, Json]]:
    if not all(isinstance(item, dict) for item in _list(parent, keys)):
        raise Undecodable(f"not an OTLP export: {keys[1]} holds something other than objects")
    return _list(parent, keys)


def _parse_header(given: Json, message: Any) -> None:
    try:
        json_format.ParseDict(given or {}, message, ignore_unknown_fields=True)
    except _JSON_FAILURES:
        raise Undecodable("not an OTLP export: a resource or a scope is malformed") from None


def _add_record(given: Json, records: Any, decimal_ids: bool) -> bool:
    try:
        record = _with_base64_ids(given, decimal_ids)
        record["links"] = [_with_base64_ids(link, decimal_ids) for link in given.get("links") or []]
    except _JSON_FAILURES:
        return False
    try:
        json_format.ParseDict(record, records.add(), ignore_unknown_fields=True)
    except _JSON_FAILURES:
        del records[-1]
        return False
    return True


def _with_base64_ids(record: dict[str, Json], decimal: bool) -> dict[str, Json]:
    """Convert a record's ids from OTLP's hex, which protobuf's parser would misread as base64."""
    trace_id = str(first(record, "traceId", "trace_id"))
    decimal = decimal and trace_id.isdecimal() and len(trace_id) > 32
    ids = {
        key: _json_id(record[key], size, decimal)
        for key, size in _ID_BYTES.items()
        if key in record
    }
    return record | {key: base64.b64encode(raw).decode() for key, raw in ids.items()}


def _json_id(given: Json, size: int, decimal: bool) -> bytes:
    """Return the bytes of an id, or no bytes if it is not one."""
    text = str(given)
    if decimal and re.fullmatch(r"[0-9]{1,39}", text) and int(text) < 256**size:
        return int(text).to_bytes(size)
    if re.fullmatch(rf"[0-9a-fA-F]{{{2 * size}}}", text):
        return bytes.fromhex(text)
    return base64.b64decode(text) if re.fullmatch(r"[\w+/]{11}=|[\w+/]{22}==", text) else b""


# Reading protobuf without parsing its records


def _salvage(body: bytes, request_type: Any) -> tuple[Any, int]:
    """Parse a request record by record, and return it with the number of records lost.

    For the usual parser, one bad record or one string of invalid UTF-8 spoils the whole request.
    Raises DecodeError if the bytes are no request at all.
    """
    request = request_type()
    return request, _copy_readable(_lenient_type(request.DESCRIPTOR).FromString(body), request)


def _has_more_records(body: bytes, request_type: Any, limit: float) -> bool:
    """Return whether a request has more than `limit` records, without parsing them.

    An empty resource or scope counts as one. Bytes that are no request hold none.
    """
    try:
        groups = _lenient_type(request_type.DESCRIPTOR).FromString(body).resource_spans
    except DecodeError:
        return False
    scopes = (scope for group in groups for scope in group.scope_spans or [None])
    sizes = (len(scope.spans) or 1 if scope else 1 for scope in scopes)
    return any(total > limit for total in accumulate(sizes))


def _copy_readable(source: Any, target: Any) -> int:
    """Copy a leniently parsed message into a real one, and return how many records were lost."""
    lost = 0
    for member, value in source.ListFields():
        real = target.DESCRIPTOR.fields_by_name[member.name]
        place = getattr(target, member.name)
        repeated = hasattr(place, "append")
        for item in value if repeated else [value]:
            if member.name in _RECORDS:
                try:
                    item = _lenient_type(real.message_type).FromString(item)
                except DecodeError:
                    lost += 1
                    continue
            if real.message_type:
                inner = place.add() if repeated else place
                inner.SetInParent()
                lost += _copy_readable(item, inner)
                continue
            item = item.decode(errors="replace") if real.type == _Field.TYPE_STRING else item
            if repeated:
                place.append(item)
            else:
                setattr(target, member.name, item)
    return lost


@cache
def _lenient_type(message: Any) -> Any:
    """Return a message type whose strings and records are bytes, which no parser looks into."""
    pool = descriptor_pool.DescriptorPool()
    _add_file(pool, message.file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(message.full_name))


def _add_file(pool: Any, file: Any) -> None:
    for dependency in file.dependencies:
        _add_file(pool, dependency)
    copy = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
    messages = [*copy.message_type, *(n for m in copy.message_type for n in m.nested_type)]
    for member in (member for message in messages for member in message.field):
        if member.type == _Field.TYPE_STRING or member.name in _RECORDS:
            member.type = _Field.TYPE_BYTES
            member.ClearField("type_name")
    pool.Add(copy)
