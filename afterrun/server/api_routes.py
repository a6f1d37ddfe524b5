"""What the API's routes share: methods, headers, `Accept`, and errors as JSON."""

import logging
import re
from collections.abc import Awaitable, Callable
from http import HTTPMethod

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from afterrun.collector.otlp import RETRY_SECONDS, Refused
from afterrun.errors import AfterrunError, describe
from afterrun.service.readers import BrokenProject, NotFound
from afterrun.store.database import STORAGE_FAULTS

Handler = Callable[[Request], Awaitable[Response]]

# Answers hold customers' words: a browser must neither run them nor keep them.
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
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
        reply.headers.update(_HEADERS)
        return reply

    return Route(path, endpoint, methods=list(HTTPMethod))


def refusal(request: Request, error: Exception) -> Response:
    status, problem = _status_of(error), str(error)
    if not isinstance(error, AfterrunError | Refused | ClientDisconnect):
        advice = "Check its disk and memory" if status == 503 else "Please report it"
        problem = f"unexpected {describe(error)}, in the server. {advice}."
        log.warning("%s", problem)
    return JSONResponse({"error": problem}, status, _HEADERS | _HINTS.get(status, {}))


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
