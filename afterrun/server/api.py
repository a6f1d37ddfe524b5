"""The server's HTTP routes."""

import csv
import io
import json
import re
import time
from collections.abc import Sequence

import pyarrow
from anyio import CapacityLimiter, to_thread
from pydantic import Field
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from afterrun.collector import evaluations
from afterrun.collector.attributes import mapping
from afterrun.collector.otlp import Receiver, Refused, http
from afterrun.errors import AfterrunError
from afterrun.graders.grader import validated
from afterrun.model.spans import Batch, LogRecord
from afterrun.model.values import Json, parse_json
from afterrun.project.yaml_files import Section
from afterrun.server.api_routes import best_type, refusal, route
from afterrun.server.guard import Guard
from afterrun.service import remote
from afterrun.service.label_file import verdict_from
from afterrun.service.operations import Service
from afterrun.service.readers import ARROW, DEFAULT_IDS, StoreReader, checked_limit
from afterrun.service.results import as_json, column_names, csv_rows
from afterrun.store.user_sql import Params

MAX_BODY_BYTES = 2**20
_JSON, _CSV = "application/json", "text/csv"


class _Feedback(Section):
    transcript_id: str = Field(min_length=1, max_length=1000)
    name: str = Field(default="feedback", min_length=1, max_length=200)
    verdict: str | bool | None = None
    score: float | None = Field(default=None, allow_inf_nan=False)
    reason: str | None = None


def make_app(
    service: Service, receiver: Receiver, guard: Guard, pages: Sequence[BaseRoute]
) -> Starlette:
    # Threads of their own, so that slow queries cannot use up those of the exporters.
    threads, health_threads = CapacityLimiter(32), CapacityLimiter(2)
    reader = StoreReader(service)

    async def health(request: Request) -> Response:
        if problem := await to_thread.run_sync(service.health.problem, limiter=health_threads):
            raise Refused(503, f"{problem.brief}. See `afterrun status`.")
        return JSONResponse({"status": "ok"})

    async def sql(request: Request) -> Response:
        guard.check_reader(request.headers)
        query, params = await _query_in(request)
        form = best_type(request, [_JSON, _CSV, ARROW])
        body = await to_thread.run_sync(
            lambda: _encoded(reader.sql(query, params), form), limiter=threads
        )
        return Response(body, media_type=form)

    async def failures(request: Request) -> Response:
        guard.check_reader(request.headers)
        given = request.query_params.get("limit", str(DEFAULT_IDS))
        limit = checked_limit(int(given) if re.fullmatch("[0-9]{1,9}", given) else given)
        return JSONResponse(await to_thread.run_sync(reader.failures, limit, limiter=threads))

    async def feedback(request: Request) -> Response:
        guard.check_sender(request.headers)
        batch = Batch(logs=[_feedback_record(await _json_in(request, "feedback"))])
        rejected = await to_thread.run_sync(service.intake.from_exporter, batch, limiter=threads)
        if rejected:
            raise Refused(400, next(iter(rejected)))
        return JSONResponse({"status": "stored"})

    async def transcript(request: Request) -> Response:
        guard.check_reader(request.headers)
        found = await to_thread.run_sync(reader.show, request.path_params["id"], limiter=threads)
        return Response(json.dumps(found, ensure_ascii=False, indent=2), media_type=_JSON)

    async def command(request: Request) -> Response:
        guard.check_command(request.headers)
        operation, body = request.path_params["operation"], await request.body()
        answer = await to_thread.run_sync(remote.perform, service, operation, body, limiter=threads)
        return Response(answer, media_type=_JSON)

    async def telemetry(request: Request) -> Response:
        return await http.receive(request, receiver, request.scope["path"])

    async def unknown(request: Request) -> Response:
        # Vendors' exporters post under /api too, and `status` tells of those that miss.
        if request.method == "POST":
            reply = await telemetry(request)
            if request.scope["path"].rstrip("/").replace("//", "/") in http.PATHS:
                return reply
        raise Refused(
            404,
            f"there is no route {request.scope['path'][:80]}. Use /api/sql, /api/failures, "
            "/api/transcripts/ID or /api/feedback, or send OTLP to /v1/traces.",
        )

    return Starlette(
        routes=[
            route("GET", "/healthz", health),
            route("POST", "/api/sql", sql),
            route("GET", "/api/failures", failures),
            route("POST", "/api/feedback", feedback),
            route("GET", "/api/transcripts/{id:path}", transcript),
            route("POST", f"{remote.ROUTE}/{{operation}}", command),
            route(None, "/api", unknown),
            route(None, "/api/{path:path}", unknown),
            *pages,
            Route("/{path:path}", telemetry, methods=["POST"]),
        ],
        exception_handlers={AfterrunError: refusal, Refused: refusal},
    )


async def _json_in(request: Request, what: str) -> Json:
    """None if it is not JSON."""
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_BODY_BYTES:
            raise Refused(413, f"the {what} is over 1 MiB. Shorten it.")
    try:
        return parse_json(body.decode("utf-8-sig"))
    except ValueError:
        return None


async def _query_in(request: Request) -> tuple[str, Params]:
    body = mapping(await _json_in(request, "query"))
    query, params = body.get("query"), body.get("params")
    if not isinstance(query, str):
        raise Refused(400, f"send a JSON object such as {json.dumps({'query': 'select 1'})}.")
    if not isinstance(params, list | dict | None):
        raise Refused(400, "`params` is one value. Send an array for ?, or an object for $name.")
    return query, params


def _encoded(table: pyarrow.Table, form: str) -> str | bytes:
    if form == _JSON:
        return as_json(table)
    if form == _CSV:
        text = io.StringIO()
        csv.writer(text).writerows(csv_rows(table))
        return text.getvalue()
    names, stream = column_names(table), io.BytesIO()
    schema = pyarrow.schema(map(pyarrow.Field.with_name, table.schema, names))
    with pyarrow.ipc.new_stream(stream, schema) as writer:
        writer.write_table(pyarrow.Table.from_arrays(table.columns, schema=schema))
    return stream.getvalue()


def _feedback_record(body: Json) -> LogRecord:
    try:
        given = validated("feedback", _Feedback, mapping(body))
    except ValueError as problem:
        raise Refused(400, str(problem)) from None
    if given.verdict is None and given.score is None:
        raise Refused(400, "feedback needs a `verdict` or a `score`. Add one.")
    fields = {"name": given.name, "explanation": given.reason, "score.value": given.score}
    fields["score.label"] = None if given.verdict is None else verdict_from(str(given.verdict))
    is_trace_id = re.fullmatch("[0-9A-F]{32}", given.transcript_id)
    target = given.transcript_id.lower() if is_trace_id else given.transcript_id
    return evaluations.as_record(target, fields, time.time_ns())
