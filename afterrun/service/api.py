"""The server's HTTP routes."""

import json
import re
import time
from collections.abc import Sequence

from anyio import CapacityLimiter, to_thread
from pydantic import Field
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from afterrun.collector import evaluations, http
from afterrun.collector.attributes import mapping
from afterrun.collector.receiver import Receiver, Refused
from afterrun.errors import AfterrunError
from afterrun.graders.entries import validated
from afterrun.model.spans import Batch, LogRecord
from afterrun.model.values import Json, parse_json
from afterrun.service import remote
from afterrun.service.guard import Guard
from afterrun.service.label_file import verdict_from
from afterrun.service.operations import Service
from afterrun.service.results import as_json
from afterrun.store.database import StorageFault
from afterrun.store.user_sql import run_query
from afterrun.yaml_files import Section

MAX_BODY_BYTES = 2**20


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
    threads = CapacityLimiter(32)

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def sql(request: Request) -> Response:
        guard.check_reader(request.headers)
        query = await _query_in(request)
        try:
            rows = await to_thread.run_sync(
                lambda: as_json(run_query(service.database, query)), limiter=threads
            )
        except StorageFault as fault:
            raise Refused(503, str(fault)) from None
        return Response(rows, media_type="application/json")

    async def feedback(request: Request) -> Response:
        guard.check_sender(request.headers)
        batch = Batch(logs=[_feedback_record(await _json_in(request, "feedback"))])
        try:
            rejected = await to_thread.run_sync(
                service.intake.from_exporter, batch, limiter=threads
            )
        except StorageFault as fault:
            raise Refused(503, str(fault)) from None
        if rejected:
            raise Refused(400, next(iter(rejected)))
        return JSONResponse({"status": "stored"})

    async def transcript(request: Request) -> Response:
        guard.check_reader(request.headers)
        try:
            found = await to_thread.run_sync(
                service.explain, request.path_params["id"], limiter=threads
            )
        except AfterrunError as problem:
            raise Refused(404, str(problem)) from None
        headers = {"X-Content-Type-Options": "nosniff"}
        return Response(to_json(found.as_data(), indent=2), 200, headers, "application/json")

    async def command(request: Request) -> Response:
        guard.check_command(request.headers)
        operation, body = request.path_params["operation"], await request.body()
        answer = await to_thread.run_sync(remote.perform, service, operation, body, limiter=threads)
        return Response(answer, media_type="application/json")

    async def telemetry(request: Request) -> Response:
        return await http.receive(request, receiver, request.scope["path"])

    return Starlette(
        routes=[
            Route("/healthz", health),
            Route("/api/sql", sql, methods=["POST"]),
            Route("/api/feedback", feedback, methods=["POST"]),
            Route("/api/transcripts/{id:path}", transcript),
            Route(f"{remote.ROUTE}/{{operation}}", command, methods=["POST"]),
            *pages,
            Route("/{path:path}", telemetry, methods=["POST"]),
        ],
        exception_handlers={AfterrunError: _refusal, Refused: _refusal},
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


async def _query_in(request: Request) -> str:
    query = mapping(await _json_in(request, "query")).get("query")
    if not isinstance(query, str):
        raise Refused(400, f"send a JSON object such as {json.dumps({'query': 'select 1'})}.")
    return query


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


def _refusal(request: Request, error: Exception) -> Response:
    return JSONResponse({"error": str(error)}, error.status if isinstance(error, Refused) else 400)
