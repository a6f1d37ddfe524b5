"""What the public and the internal routes share: threads, headers, and errors as JSON."""

import logging
from collections import defaultdict
from collections.abc import Callable, Coroutine
from http import HTTPMethod
from typing import Any, TypeVar, TypeVarTuple

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from afterrun.collector.otlp import RETRY_SECONDS, Refused
from afterrun.errors import AfterrunError, describe
from afterrun.store.database import STORAGE_FAULTS

# Answers hold customers' words, so a browser must neither run them nor cache them.
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": str(RETRY_SECONDS)}}

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
Handler = Callable[[Request], Coroutine[Any, Any, Response]]

log = logging.getLogger(__name__)


class Threads:
    """A limited set of threads for blocking work.

    FastAPI would run a plain `def` route in the threads that OTLP uses, where slow queries could
    keep exporters out. So routes are `async`, and hand their work to one of these.
    """

    def __init__(self, count: int) -> None:
        self._limiter = CapacityLimiter(count)

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await to_thread.run_sync(work, *arguments, limiter=self._limiter)


class ApiRoute(APIRoute):
    """A route that answers any exception as JSON, and adds the API's headers to every answer."""

    def get_route_handler(self) -> Handler:
        handler = super().get_route_handler()

        async def answer(request: Request) -> Response:
            try:
                response = await self.respond(request, handler)
            except Exception as error:
                response = error_response(error)
            response.headers.update(_HEADERS)
            return response

        return answer

    async def respond(self, request: Request, handler: Handler) -> Response:
        """Call FastAPI's handler. A subclass can act here before the body is read."""
        return await handler(request)


def error_response(error: Exception) -> Response:
    """Return the error as `{"error": ...}`, with the status that fits its type."""
    if isinstance(error, Refused):
        status = error.status
    elif isinstance(error, STORAGE_FAULTS):
        status = 503
    else:
        status = 400 if isinstance(error, AfterrunError | ClientDisconnect) else 500
    problem = str(error)
    if not isinstance(error, AfterrunError | Refused | ClientDisconnect):
        advice = "Check its disk and memory" if status == 503 else "Please report it"
        problem = f"unexpected {describe(error)}, in the server. {advice}."
        log.warning("%s", problem)
    return JSONResponse({"error": problem}, status, _HEADERS | _HEADERS_BY_STATUS.get(status, {}))


def wrong_method_routes(router: APIRouter) -> list[Route]:
    """Return routes that answer 405 at the router's paths, to be placed after the router's own.

    Without them, a POST to a path that takes GET would fall through to the exporters' route.
    """
    allowed = defaultdict[str, set[str]](set)
    for route in router.routes:
        if isinstance(route, APIRoute):
            allowed[route.path].update(route.methods or ())
    return [wrong_method_route(path, sorted(methods)) for path, methods in allowed.items()]


def wrong_method_route(path: str, allowed: list[str]) -> Route:
    async def refuse(request: Request) -> Response:
        problem = f"this route does not take a {request.method}. Send a {allowed[0]}."
        return JSONResponse({"error": problem}, 405, {"Allow": ", ".join(allowed)} | _HEADERS)

    return Route(path, refuse, methods=[method for method in HTTPMethod if method not in allowed])
