"""Trades the server's token for a cookie that opens the web page alone."""

import re

from starlette.responses import Response

from afterrun.collector.otlp import Refused
from afterrun.server.web.visit import Visit, redirect
from afterrun.store.metadata import TICKET_SECONDS


def form(visit: Visit, problem: str | None = None) -> Response:
    scope = visit.request.scope
    asked = scope["raw_path"] + b"?" * bool(scope["query_string"]) + scope["query_string"]
    then = visit.text("then") if scope["method"] == "POST" else asked.decode("latin-1")
    return visit.page("sign_in", 401, problem=problem, then=then or "/")


def sign_in(visit: Visit) -> Response:
    try:
        visit.guard.check_command({"x-api-key": visit.text("token") or ""})
    except Refused as refusal:
        return form(visit, "That is not the token." if refusal.status == 401 else str(refusal))
    then = visit.text("then") or ""
    response = redirect(then if re.match(r"/\w|/\?", then) else "/")  # never to another host
    is_secure = visit.request.headers.get("origin", "").startswith("https:")
    ticket = visit.tickets.issue()
    response.set_cookie(visit.cookie_name, ticket, TICKET_SECONDS, secure=is_secure, httponly=True)
    return response


def sign_out(visit: Visit) -> Response:
    visit.tickets.end(visit.ticket)
    response = redirect("/")
    response.delete_cookie(visit.cookie_name)
    return response
