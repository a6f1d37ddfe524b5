"""OTLP export requests, in protobuf or JSON, to spans."""

import base64
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from afterrun.model.spans import Attributes, Batch, Event, Span
from afterrun.model.values import Json

MAX_REQUEST_BYTES = 64 * 1024 * 1024

_ID_KEYS = ("traceId", "spanId", "parentSpanId")


class Undecodable(Exception):
    """Sending the same bytes again cannot help."""


@dataclass
class Decoded:
    batch: Batch = field(default_factory=Batch)
    rejected: list[str] = field(default_factory=list)
    """One reason for each span that was left out."""


def from_protobuf(body: bytes) -> Decoded:
    try:
        return _from_request(ExportTraceServiceRequest.FromString(body))
    except DecodeError:
        raise Undecodable("not an OTLP trace export in protobuf") from None


def from_json(document: Json) -> Decoded:
    if not isinstance(document, dict):
        raise Undecodable("not an OTLP export: expected a JSON object")
    request = ExportTraceServiceRequest()
    try:
        json_format.ParseDict(_with_base64_ids(document), request, ignore_unknown_fields=True)
    except (json_format.ParseError, TypeError) as error:
        raise Undecodable(f"not an OTLP trace export: {error}") from None
    return _from_request(request)


def _with_base64_ids(value: Json) -> Json:
    """OTLP writes ids in hex, which protobuf's parser would silently read as base64."""
    if isinstance(value, list):
        return [_with_base64_ids(item) for item in value]
    if not isinstance(value, dict):
        return value
    converted = {}
    for key, item in value.items():
        if key in _ID_KEYS:
            try:
                converted[key] = base64.b64encode(bytes.fromhex(item)).decode()
            except (ValueError, TypeError):
                converted[key] = ""
        else:
            converted[key] = item if key == "attributes" else _with_base64_ids(item)
    return converted


def _from_request(request: ExportTraceServiceRequest) -> Decoded:
    decoded = Decoded()
    for group in request.resource_spans:
        resource = _attributes(group.resource.attributes)
        for scoped in group.scope_spans:
            for span in scoped.spans:
                if _id(span.trace_id, 16) and _id(span.span_id, 8):
                    decoded.batch.spans.append(_span(span, resource, scoped.scope.name))
                else:
                    decoded.rejected.append("a span needs a 16-byte trace id and an 8-byte span id")
    return decoded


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
        events=[Event(e.name, e.time_unix_nano, _attributes(e.attributes)) for e in span.events],
        links=[
            {
                "trace_id": link.trace_id.hex(),
                "span_id": link.span_id.hex(),
                "attributes": _attributes(link.attributes),
            }
            for link in span.links
        ],
        dropped_attributes=span.dropped_attributes_count,
        dropped_events=span.dropped_events_count,
    )


def _id(raw: bytes, length: int) -> str | None:
    return raw.hex() if len(raw) == length and any(raw) else None


def _attributes(pairs: Iterable[KeyValue]) -> Attributes:
    return {pair.key: _value(pair.value) for pair in pairs}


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


# JSON cannot spell these, so they are kept as OTLP's own JSON does.
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
