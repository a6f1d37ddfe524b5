"""The page's routes, and what stands between any request and its page."""

import logging
from collections.abc import Callable
from urllib.parse import urlsplit

from anyio import CapacityLimiter, to_thread
from starlette.datastructures import Headers, QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from afterrun.api.operations import Api
from afterrun.collector.otlp import Refused
from afterrun.errors import AfterrunError, describe
from afterrun.project.settings import Project
from afterrun.server.auth import Guard, Tickets
from afterrun.server.web import overview, promoting, review, runs, signing_in, sql, transcripts
from afterrun.server.web.rendering import STATIC
from afterrun.server.web.visit import Visit
from afterrun.store.database import StorageFault

Page = Callable[[Visit], Response]

MAX_FORM_BYTES = 2**20

_PAGES: dict[str, Page] = {
    "GET /": overview.overview,
    "GET /transcripts": transcripts.listing,
    "GET /transcripts/{id:path}": transcripts.one,
    "GET /promote/{id:path}": promoting.form,
    "POST /promote/{id:path}": promoting.promote,
    "GET /runs": runs.listing,
    "GET /runs/{id:path}": runs.one,
    "GET /compare": runs.compare,
    "GET /side-by-side": runs.side_by_side,
    "GET /review": review.questions,
    "GET /review/{id:path}": review.ask,
    "POST /review": review.go_on,
    "POST /label/{id:path}": review.label,
    "GET /sql": sql.console,
    "GET /sql.csv": sql.download,
    "POST /sign-in": signing_in.sign_in,
    "POST /sign-out": signing_in.sign_out,
}
_HEADERS = {
    # If trace text ever did become markup, it could still run nothing and fetch nothing.
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}

log = logging.getLogger(__name__)


def pages(project: Project, service: Api, guard: Guard) -> list[BaseRoute]:
    # Threads of their own, so that slow pages cannot use up those of the exporters.
    threads = CapacityLimiter(16)
    tickets = Tickets(service.database, lambda: guard.secret_with(service.key()))

    def route(line: str, page: Page) -> Route:
        async def endpoint(request: Request) -> Response:
            visit = Visit(project, service, guard, tickets, request, request.query_params)
            try:
                _refuse_other_sites(request.method, request.headers)
                if page not in (signing_in.sign_in, signing_in.sign_out):
                    await to_thread.run_sync(visit.check_access, limiter=threads)
                if request.method == "POST":
                    visit.given = await _form_in(request)
                response = await to_thread.run_sync(page, visit, limiter=threads)
            except Exception as error:
                response = _explained(visit, error)
            response.headers.update(_HEADERS)
            return response

        method, path = line.split()
        return Route(path, endpoint, methods=[method])

    return [
        *(route(*item) for item in _PAGES.items()),
        Mount("/static", StaticFiles(directory=STATIC)),
        route("GET /{path:path}", _missing),
    ]


def _refuse_other_sites(method: str, headers: Headers) -> None:
    """Another site may link to a page. It may not submit a form, or load a page unseen."""
    if site := headers.get("sec-fetch-site"):
        is_link = method != "POST" and headers.get("sec-fetch-dest") == "document"
        is_allowed = is_link or site in ("same-origin", "none")
    else:  # browsers send that header only to HTTPS and to loopback
        origin = headers.get("origin")
        is_allowed = origin is None or urlsplit(origin).netloc == headers.get("host")
    if not is_allowed:
        raise Refused(403, "this request came from another web site. Open the page here instead.")


async def _form_in(request: Request) -> QueryParams:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_FORM_BYTES:
            raise Refused(413, "the form is over 1 MiB. Shorten what you typed.")
    return QueryParams(body)


def _missing(visit: Visit) -> Response:
    if "text/html" not in visit.request.headers.get("accept", ""):
        return Response("Method Not Allowed", 405, {"Allow": "POST"})  # as OTLP's paths answer
    raise Refused(404, "there is no such page. Choose one above.")


def _explained(visit: Visit, error: Exception) -> Response:
    status, problem = 400, str(error)
    if isinstance(error, Refused):
        status = error.status
    elif isinstance(error, StorageFault):
        status = 503
    elif not isinstance(error, AfterrunError):
        status, problem = 500, f"unexpected {describe(error)}. Please report it."
        log.warning("%s: %s", visit.request.url.path, problem)
    if status == 401:
        return signing_in.form(visit)
    return visit.page("problem", status, problem=problem)
