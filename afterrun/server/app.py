"""What the API's routes share: methods, headers, `Accept`, and errors as JSON.

The server's HTTP routes.
"""

import csv
import io
import json
import logging
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPMethod

import pyarrow
from anyio import CapacityLimiter, to_thread
from pydantic import Field
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from afterrun import client
from afterrun.api.labels import verdict_from
from afterrun.api.operations import Api
from afterrun.api.results import as_json, column_names, csv_rows
from afterrun.collector import evaluations
from afterrun.collector.attributes import mapping
from afterrun.collector.otlp import RETRY_SECONDS, Receiver, Refused, http
from afterrun.connection import (
    ARROW,
    DEFAULT_IDS,
    BrokenProject,
    NotFound,
    StoreReader,
    checked_limit,
)
from afterrun.errors import AfterrunError, describe
from afterrun.graders.grader import validated
from afterrun.model.spans import Batch, LogRecord
from afterrun.model.values import Json, parse_json
from afterrun.project.yaml_files import Section
from afterrun.server.auth import Guard
from afterrun.store.database import STORAGE_FAULTS
from afterrun.store.user_sql import Params

Handler = Callable[[Request], Awaitable[Response]]

# Answers hold customers' words: a browser must neither run them nor keep them.
_API_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
_HINTS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": str(RETRY_SECONDS)}}

log = logging.getLogger(__name__)


def route(method: str | None, path: str, handler: Handler) -> Route:
    """It matches every method, or a wrong POST would fall through to the exporters' route."""
    allowed = ["GET", "HEAD"] if method == "GET" else [method] if method else list(HTTPMethod)

    async def endpoint(request: Request) -> Response:
        if request.method not in allowed:
            problem = f"this route does not take a {request.method}. Send a {method}."
            reply: Response = JSONResponse({"error": problem}, 405, {"Allow": ", ".join(allowed)})
        else:
            try:
                reply = await handler(request)
            except Exception as error:
                reply = refusal(request, error)
        reply.headers.update(_API_HEADERS)
        return reply

    return Route(path, endpoint, methods=list(HTTPMethod))


def refusal(request: Request, error: Exception) -> Response:
    status, problem = _status_of(error), str(error)
    if not isinstance(error, AfterrunError | Refused | ClientDisconnect):
        advice = "Check its disk and memory" if status == 503 else "Please report it"
        problem = f"unexpected {describe(error)}, in the server. {advice}."
        log.warning("%s", problem)
    return JSONResponse({"error": problem}, status, _API_HEADERS | _HINTS.get(status, {}))


def best_type(request: Request, offered: list[str]) -> str:
    """By RFC 9110, section 12.5.1. Of equals, one that is named wins, and then the first."""
    weights = {}
    for entry in (request.headers.get("accept") or "*/*").lower().replace(" ", "").split(","):
        weight = re.search(r";q=(\d*\.?\d+)", entry)
        weights[entry.partition(";")[0]] = float(weight[1]) if weight else 1.0

    def rank(kind: str) -> tuple[float, bool]:
        ranges = (kind, f"{kind.partition('/')[0]}/*", "*/*")
        return next((weights[one] for one in ranges if one in weights), 0), kind in weights

    best = max(offered, key=rank)
    if not rank(best)[0]:
        raise Refused(406, f"no type in `Accept` is offered. Ask for one of {', '.join(offered)}.")
    return best


def _status_of(error: Exception) -> int:
    if isinstance(error, Refused):
        return error.status
    if isinstance(error, STORAGE_FAULTS):
        return 503
    if isinstance(error, NotFound):
        return 404
    is_the_clients = isinstance(error, AfterrunError | ClientDisconnect)
    return 400 if is_the_clients and not isinstance(error, BrokenProject) else 500


MAX_BODY_BYTES = 2**20
_JSON, _CSV = "application/json", "text/csv"


class _Feedback(Section):
    transcript_id: str = Field(min_length=1, max_length=1000)
    name: str = Field(default="feedback", min_length=1, max_length=200)
    verdict: str | bool | None = None
    score: float | None = Field(default=None, allow_inf_nan=False)
    reason: str | None = None


def make_app(
    service: Api, receiver: Receiver, guard: Guard, pages: Sequence[BaseRoute]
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
        answer = await to_thread.run_sync(client.perform, service, operation, body, limiter=threads)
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
            route("POST", f"{client.ROUTE}/{{operation}}", command),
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
