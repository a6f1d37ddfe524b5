"""The server's HTTP routes."""

import hmac
import json
from functools import partial
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from afterrun.collector import http
from afterrun.errors import AfterrunError
from afterrun.service import remote
from afterrun.service.operations import Service
from afterrun.service.results import as_json
from afterrun.store.user_sql import run_query

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


def make_app(service: Service, token: str) -> Starlette:
    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def sql(request: Request) -> Response:
        _refuse_other_sites(request)
        try:
            query = json.loads(await request.body())["query"]
        except (ValueError, KeyError, TypeError, RecursionError):
            query = None
        if not isinstance(query, str):
            raise HTTPException(400, 'send a JSON object such as {"query": "select 1"}.')
        rows = await run_in_threadpool(lambda: as_json(run_query(service.database, query)))
        return Response(rows, media_type="application/json")

    async def internal(request: Request) -> Response:
        sent = request.headers.get("authorization", "").encode()
        if not hmac.compare_digest(sent, f"Bearer {token}".encode()):
            raise HTTPException(401, "this route is for the afterrun command. Use /api/sql.")
        operation, body = request.path_params["operation"], await request.body()
        try:
            if operation not in remote.OPERATIONS:
                raise ValueError(operation)
            answer = await run_in_threadpool(remote.perform, service, operation, body)
        except ValueError:
            raise HTTPException(400, "the server runs another release. Restart it.") from None
        return Response(answer, media_type="application/json")

    return Starlette(
        routes=[
            Route("/healthz", health),
            Route("/v1/traces", partial(http.receive, sink=service.ingest), methods=["POST"]),
            Route("/api/sql", sql, methods=["POST"]),
            Route(f"{remote.ROUTE}/{{operation}}", internal, methods=["POST"]),
        ],
        exception_handlers={AfterrunError: _refusal, HTTPException: _refusal},
    )


def _refuse_other_sites(request: Request) -> None:
    """A web page can send requests to loopback, and can point its own host name there."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if request.url.hostname not in _LOOPBACK_NAMES or (origin and urlsplit(origin).netloc != host):
        raise HTTPException(403, "requests from other sites are refused. Use localhost.")


def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    return JSONResponse({"error": str(error)}, 400)
