"""Spans and log records as columns of their tables, and back. It needs no database."""

from collections import defaultdict
from dataclasses import dataclass, fields
from operator import attrgetter, itemgetter
from typing import Any

from msgspec import json

from afterrun.model.spans import Attributes, Batch, Event, LogRecord, Span, service_of

Columns = dict[str, list[Any]]

SPAN_COLUMNS = [field.name for field in fields(Span)]
LOG_COLUMNS = ["digest", "trace_id", "span_id", "name", "time_ns", "attributes", "body", "resource"]


@dataclass
class Stored:
    """Records as the store holds them, which is cheap to hand to another process."""

    spans: Columns
    logs: Columns

    def traces(self) -> dict[str, Batch]:
        """Of a record that is stored twice, the first copy counts."""
        traces: dict[str, Batch] = defaultdict(Batch)
        spans, logs = self.spans, self.logs
        resources = {text: json.decode(text) for text in {*spans["resource"], *logs["resource"]}}
        spans = spans | {
            "attributes": list(map(json.decode, spans["attributes"])),
            "resource": [resources[text] for text in spans["resource"]],
            "events": [[] if text == "[]" else _events(text) for text in spans["events"]],
            "links": [[] if text == "[]" else json.decode(text) for text in spans["links"]],
        }
        every = map(Span, *(spans[name] for name in SPAN_COLUMNS))
        seen: set[object] = set()
        for _, span in sorted(zip(spans["batch"], every, strict=True), key=itemgetter(0)):
            if (ids := (span.trace_id, span.span_id)) not in seen:
                seen.add(ids)
                traces[span.trace_id].spans.append(span)
        for row in zip(*(logs[name] for name in LOG_COLUMNS), strict=True):
            digest, trace_id, span_id, name, time_ns, attributes, body, resource = row
            if digest in seen:
                continue
            seen.add(digest)
            event = Event(name, time_ns, json.decode(attributes), json.decode(body))
            log = LogRecord(digest, trace_id, span_id, event, resources[resource])
            traces[trace_id].logs.append(log)
        return dict(traces)


def span_columns(spans: list[Span]) -> Columns:
    columns = {name: list(map(attrgetter(name), spans)) for name in SPAN_COLUMNS}
    return columns | {
        **_resource_columns(columns["resource"]),
        "attributes": list(map(json.encode, columns["attributes"])),
        "events": [
            json.encode([[e.name, e.time_ns, e.attributes, e.body] for e in own]) if own else b"[]"
            for own in columns["events"]
        ],
        "links": list(map(json.encode, columns["links"])),
    }


def log_columns(logs: list[LogRecord]) -> Columns:
    return {
        **_resource_columns([log.resource for log in logs]),
        "seq": list(range(len(logs))),
        "digest": [log.digest for log in logs],
        "trace_id": [log.trace_id for log in logs],
        "span_id": [log.span_id for log in logs],
        "name": [log.event.name for log in logs],
        "time_ns": [log.event.time_ns for log in logs],
        "attributes": [json.encode(log.event.attributes) for log in logs],
        "body": [json.encode(log.event.body) for log in logs],
    }


def _resource_columns(resources: list[Attributes]) -> Columns:
    """The records of one request share a few."""
    distinct = {id(resource): resource for resource in resources}
    texts = {key: json.encode(resource) for key, resource in distinct.items()}
    services = {key: service_of(resource) for key, resource in distinct.items()}
    keys = list(map(id, resources))
    return {"resource": [texts[key] for key in keys], "service": [services[key] for key in keys]}


def _events(text: str) -> list[Event]:
    return [Event(*event) for event in json.decode(text)]
