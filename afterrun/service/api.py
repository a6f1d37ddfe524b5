"""The server's HTTP routes."""

import json

from anyio import CapacityLimiter, to_thread
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from afterrun.collector import http
from afterrun.collector.receiver import Receiver, Refused
from afterrun.errors import AfterrunError
from afterrun.model.values import parse_json
from afterrun.service import remote
from afterrun.service.guard import Guard
from afterrun.service.operations import Service
from afterrun.service.results import as_json
from afterrun.store.database import StorageFault
from afterrun.store.user_sql import run_query

MAX_QUERY_BYTES = 2**20


def make_app(service: Service, receiver: Receiver, guard: Guard) -> Starlette:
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
            Route(f"{remote.ROUTE}/{{operation}}", command, methods=["POST"]),
            Route("/{path:path}", telemetry, methods=["POST"]),
        ],
        exception_handlers={AfterrunError: _refusal, Refused: _refusal},
    )


async def _query_in(request: Request) -> str:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_QUERY_BYTES:
            raise Refused(413, "the query is over 1 MiB. Shorten it.")
    try:
        query = parse_json(body.decode("utf-8-sig"))["query"]
    except (ValueError, KeyError, TypeError):
        query = None
    if not isinstance(query, str):
        raise Refused(400, f"send a JSON object such as {json.dumps({'query': 'select 1'})}.")
    return query


def _refusal(request: Request, error: Exception) -> Response:
    return JSONResponse({"error": str(error)}, error.status if isinstance(error, Refused) else 400)
