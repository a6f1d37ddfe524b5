"""Sends live grades on as OpenTelemetry evaluation events, in order and at least once."""

import logging
import os
import time
from contextlib import suppress
from itertools import groupby

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord
from opentelemetry.util.re import parse_env_headers

from afterrun.collector.evaluations import EVENT, OUR_VERSION, PREFIX
from afterrun.pipeline.outgoing import NotDelivered, post
from afterrun.project.settings import Forwarding
from afterrun.store.database import Database, Row
from afterrun.store.grades import GradeStore
from afterrun.store.metadata import read_metadata, write_metadata

HEADERS = "AFTERRUN_GRADES_HEADERS"
_AT_ONCE = 500
_MARK = "grades sent"

log = logging.getLogger(__name__)


class Forwarder:
    def __init__(self, database: Database, grades: GradeStore) -> None:
        self._database = database
        self._grades = grades
        self._idle_since = time.time_ns()

    def send(self, settings: Forwarding) -> bool:
        """Says whether more may be waiting. Raises NotDelivered."""
        if not settings.endpoint:
            self._idle_since = time.time_ns()
            return False
        if (sent := read_metadata(self._database, _MARK)) is None:  # earlier grades stay here
            write_metadata(self._database, _MARK, sent := self._idle_since)
        if not (grades := self._grades.since(sent, _AT_ONCE)):
            return False
        url = settings.endpoint.rstrip("/").removesuffix("/v1/logs") + "/v1/logs"
        headers = dict(parse_env_headers(os.environ.get(HEADERS, ""), liberal=True))
        body = _request(grades, settings.reasons).SerializeToString()
        try:
            post(url, body, headers | {"Content-Type": "application/x-protobuf"})
        except NotDelivered as problem:
            if problem.status not in (400, 413):  # these would be refused for ever
                raise
            log.warning("%s grades were not sent on, because %s", len(grades), problem)
        write_metadata(self._database, _MARK, grades[-1]["graded_ns"])
        return len(grades) == _AT_ONCE


def _request(grades: list[Row], with_reasons: bool) -> ExportLogsServiceRequest:
    request = ExportLogsServiceRequest()
    for service, own in groupby(grades, lambda grade: grade["service"]):
        group = request.resource_logs.add()
        group.resource.attributes.extend(_pairs({"service.name": service}))
        scope = group.scope_logs.add(log_records=[_record(grade, with_reasons) for grade in own])
        scope.scope.name = "afterrun"
    return request


def _record(grade: Row, with_reason: bool) -> LogRecord:
    broke = grade["verdict"] == "error"
    attributes = {
        f"{PREFIX}name": grade["grader"],
        f"{PREFIX}score.value": grade["score"],
        f"{PREFIX}score.label": None if broke else grade["verdict"],
        f"{PREFIX}explanation": grade["reason"] if with_reason else None,
        "error.type": "grader_error" if broke else None,
        OUR_VERSION: grade["grader_version"],
        "afterrun.grader.layer": grade["layer"],
        "afterrun.transcript.id": grade["transcript_id"],
    }
    record = LogRecord(time_unix_nano=grade["graded_ns"], attributes=_pairs(attributes))
    record.event_name = EVENT
    with suppress(TypeError):  # a chat log has no span
        record.span_id = bytes.fromhex(grade["span_id"])
        record.trace_id = bytes.fromhex(grade["transcript_id"])
    return record


def _pairs(values: dict[str, str | float | None]) -> list[KeyValue]:
    return [
        KeyValue(
            key=key,
            value=AnyValue(string_value=v) if isinstance(v, str) else AnyValue(double_value=v),
        )
        for key, v in values.items()
        if v is not None
    ]
