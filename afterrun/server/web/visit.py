"""One request, as a page sees it."""

from dataclasses import dataclass

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from afterrun.api.operations import Api, Explanation
from afterrun.collector.otlp import Refused
from afterrun.errors import AfterrunError
from afterrun.model.outcome import OutcomeSummary
from afterrun.project.settings import Project
from afterrun.server.auth import Guard, Tickets
from afterrun.server.web.rendering import render
from afterrun.store.database import StorageFault


@dataclass
class Visit:
    project: Project
    store: Api
    guard: Guard
    tickets: Tickets
    request: Request
    given: QueryParams
    """The form of a POST, or else the URL's query."""

    @property
    def id(self) -> str:
        return str(self.request.path_params["id"])

    @property
    def cookie_name(self) -> str:
        """Browsers share a host's cookies among its ports."""
        return f"afterrun{self.request.url.port or ''}"

    @property
    def ticket(self) -> str:
        return self.request.cookies.get(self.cookie_name, "")

    @property
    def origin(self) -> str:
        """As the browser knows this server, which may be behind a proxy."""
        is_secure = self.request.headers.get("x-forwarded-proto") == "https"
        return f"{'https' if is_secure else 'http'}://{self.request.url.netloc}"

    def check_access(self) -> None:
        """A ticket opens the web page and nothing else."""
        if not (self.guard.needs_read_token and self.tickets.is_valid(self.ticket)):
            self.guard.check_reader(self.request.headers)

    def text(self, name: str) -> str | None:
        return self.given.get(name, "").strip() or None

    def number(self, name: str) -> int | None:
        if (text := self.text(name)) is None:
            return None
        if not (text.isdecimal() and len(text) < 10):
            raise AfterrunError(f"{name} is not a whole number. Correct the address.")
        return int(text)

    def explanation(self, prefix: str) -> Explanation:
        """Tool rules that do not load hide the outcome, and not the conversation."""
        try:
            return self.store.explain(prefix)
        except StorageFault:
            raise
        except AfterrunError as problem:
            unknown = OutcomeSummary(None, str(problem))
        try:
            found = self.store.find(prefix)
        except StorageFault:
            raise
        except AfterrunError as problem:
            raise Refused(404, str(problem)) from None
        return Explanation(found.transcript, unknown, found.grades, None)

    def page(self, template: str, status: int = 200, **values: object) -> Response:
        # Other statuses may be answers to someone who has not signed in.
        problem = self.store.pipeline.health.problem() if status == 200 else None
        shared = {
            "storage_problem": problem and problem.detail,
            "given": self.given,
            "project": self.project.root.name,
            "has_ticket": bool(self.ticket),
        }
        return HTMLResponse(render(template, **shared, **values), status)


def redirect(address: str) -> Response:
    return RedirectResponse(address, 303)
