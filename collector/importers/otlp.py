"""Reads OTLP in JSON, as the Collector's file exporter and the APIs of Tempo and Jaeger give it."""

from collections.abc import Iterator

from afterrun.collector.attributes import mapping
from afterrun.collector.otlp.decoding import DecodedBatch, from_json
from afterrun.model.values import Json

_KEYS = {
    *("resourceSpans", "resourceLogs", "resourceMetrics", "batches"),
    *("resource_spans", "resource_logs"),
}
# Tempo's and Jaeger's newer APIs put the export under one of these.
_ENVELOPES = ("trace", "result")


def read(document: dict[str, Json]) -> Iterator[DecodedBatch]:
    for envelope in _ENVELOPES:
        if (inner := mapping(document.get(envelope))).keys() & _KEYS:
            document = inner
    if document.keys() & _KEYS:
        yield from_json(document, decimal_ids=True)
