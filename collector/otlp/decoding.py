"""OTLP export requests in protobuf to spans and log records."""

import base64
import hashlib
import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from afterrun.collector.salvage import has_more_records, salvage
from afterrun.model.spans import Attributes, Batch, Event, LogRecord, Span
from afterrun.model.values import Json

Signal = Literal["traces", "logs"]

MAX_REQUEST_BYTES = 64 * 1024 * 1024
MAX_REQUEST_RECORDS = 100_000
UNREADABLE = "a record is malformed, or has a value nested over 30 levels deep"
REQUESTS: dict[Signal, Any] = {
    "traces": ExportTraceServiceRequest,
    "logs": ExportLogsServiceRequest,
}

_BAD_IDS = "a span needs a 16-byte trace id and an 8-byte span id"
# JSON cannot spell these, so they are kept as OTLP's own JSON does.
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class Undecodable(Exception):
    """Sending the same bytes again cannot help."""


class TooManyRecords(Exception):
    pass


@dataclass
class Decoded:
    batch: Batch = field(default_factory=Batch)
    rejected: Counter[str] = field(default_factory=Counter)
    """How many records were left out, by reason."""
    size: int = 0
    """Of the request, uncompressed."""


def from_protobuf(body: bytes, signal: Signal | None = None, limit: float = math.inf) -> Decoded:
    """With no signal, whichever the bytes hold: nothing in them says so."""
    # Traces and logs are laid out alike down to their records, and a record takes two bytes.
    if len(body) > 2 * limit and has_more_records(body, ExportTraceServiceRequest, limit):
        raise TooManyRecords
    if signal is None:
        return _either_signal(body)
    decoded, unreadable = Decoded(size=len(body)), 0
    try:
        request = REQUESTS[signal].FromString(body)
    except DecodeError:
        try:
            request, unreadable = salvage(body, REQUESTS[signal])
        except DecodeError:
            raise Undecodable(f"not an OTLP export of {signal} in protobuf") from None
    decoded.rejected += Counter({UNREADABLE: unreadable})
    add_request(decoded, request)
    return decoded


def add_request(decoded: Decoded, request: Any) -> None:
    for group in getattr(request, "resource_spans", ()):
        resource = _attributes(group.resource.attributes)
        for scoped in group.scope_spans:
            scope = scoped.scope.name
            for span in scoped.spans:
                if _id(span.trace_id, 16) and _id(span.span_id, 8):
                    decoded.batch.spans.append(_span(span, resource, scope))
                else:
                    decoded.rejected[_BAD_IDS] += 1
    for group in getattr(request, "resource_logs", ()):
        resource = _attributes(group.resource.attributes)
        for scoped in group.scope_logs:
            decoded.batch.logs += [_log(record, resource) for record in scoped.log_records]


def _either_signal(body: bytes) -> Decoded:
    traces = from_protobuf(body, "traces")
    if not traces.batch.spans:
        with suppress(Undecodable):
            logs = from_protobuf(body, "logs")
            if any(log.event.time_ns or log.trace_id for log in logs.batch.logs):
                return logs
    return traces


def _span(span: Any, resource: Attributes, scope: str) -> Span:
    return Span(
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        parent_span_id=_id(span.parent_span_id, 8),
        name=span.name,
        start_ns=span.start_time_unix_nano,
        end_ns=span.end_time_unix_nano,
        attributes=_attributes(span.attributes),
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
    name = record.event_name or attributes.get("event.name")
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


def _attributes(pairs: Iterable[KeyValue]) -> Attributes:
    # Most values are text, and asking for that first saves asking what they are.
    return {pair.key: (value := pair.value).string_value or _value(value) for pair in pairs}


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
