"""OTLP in JSON, also as Tempo and protobuf's own JSON printer write it."""

import base64
import math
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from google.protobuf import json_format

from afterrun.collector.attributes import first
from afterrun.collector.otlp.decoding import (
    REQUESTS,
    UNREADABLE,
    Decoded,
    Signal,
    TooManyRecords,
    Undecodable,
    add_request,
)
from afterrun.model.values import Json

# For each signal: the keys of its groups, of their scopes, and of the records.
_LAYOUTS: dict[Signal, tuple[tuple[str, ...], ...]] = {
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
_FAILURES = (json_format.ParseError, TypeError, ValueError, AttributeError, RecursionError)


def from_json(document: Json, decimal_ids: bool = False, limit: float = math.inf) -> Decoded:
    """`decimal_ids` is for files, some of which hold Python's integers in place of hex."""
    if not isinstance(document, dict):
        raise Undecodable("not an OTLP export: expected a JSON object")
    if any(total > limit for total in accumulate(_sizes(document))):
        raise TooManyRecords
    decoded = Decoded()
    for signal, (groups, scopes, records) in _LAYOUTS.items():
        request = REQUESTS[signal]()
        for given_group in _objects(document, groups):
            group = getattr(request, groups[0]).add()
            _parse_header(given_group.get("resource"), group.resource)
            for given_scope in _objects(given_group, scopes):
                scope = getattr(group, scopes[0]).add()
                _parse_header(first(given_scope, "scope", "instrumentationLibrary"), scope.scope)
                for given in _list(given_scope, records):
                    if not _add_record(given, getattr(scope, records[0]), decimal_ids):
                        decoded.rejected[UNREADABLE] += 1
        add_request(decoded, request)
    return decoded


def _sizes(document: dict[str, Json]) -> Iterator[int]:
    """How many records each scope has. An empty resource or scope counts as one."""
    for groups, scopes, records in _LAYOUTS.values():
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
    except _FAILURES:
        raise Undecodable("not an OTLP export: a resource or a scope is malformed") from None


def _add_record(given: Json, records: Any, decimal_ids: bool) -> bool:
    try:
        record = _with_base64_ids(given, decimal_ids)
        record["links"] = [_with_base64_ids(link, decimal_ids) for link in given.get("links") or []]
    except _FAILURES:
        return False
    try:
        json_format.ParseDict(record, records.add(), ignore_unknown_fields=True)
    except _FAILURES:
        del records[-1]
        return False
    return True


def _with_base64_ids(record: dict[str, Json], decimal: bool) -> dict[str, Json]:
    """OTLP writes ids in hex, which protobuf's parser would silently read as base64."""
    trace_id = str(first(record, "traceId", "trace_id"))
    decimal = decimal and trace_id.isdecimal() and len(trace_id) > 32
    ids = {key: _id(record[key], size, decimal) for key, size in _ID_BYTES.items() if key in record}
    return record | {key: base64.b64encode(raw).decode() for key, raw in ids.items()}


def _id(given: Json, size: int, decimal: bool) -> bytes:
    """Empty if it is not an id."""
    text = str(given)
    if decimal and re.fullmatch(r"[0-9]{1,39}", text) and int(text) < 256**size:
        return int(text).to_bytes(size)
    if re.fullmatch(rf"[0-9a-fA-F]{{{2 * size}}}", text):
        return bytes.fromhex(text)
    return base64.b64decode(text) if re.fullmatch(r"[\w+/]{11}=|[\w+/]{22}==", text) else b""
