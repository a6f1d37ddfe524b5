"""The `http` translation, under which each route of a tool is a record tool of its own."""

import re
from copy import deepcopy
from dataclasses import replace
from typing import Annotated

from pydantic import AfterValidator, StringConstraints

from afterrun.model import naming
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.protocol import Answer, Call
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.translation import Translation, Untranslatable
from afterrun.replay.simulators.translations.http.replies import (
    BARE,
    Reply,
    Style,
    has_no_body,
    read_reply,
    records_in,
    status_line,
    write_reply,
)
from afterrun.replay.simulators.translations.http.requests import Request, RequestForm
from afterrun.replay.simulators.translations.http.routes import Pattern, Route, parse_route

DONE = {"ok": True}
"""The plain result of a write that worked and whose reply has no body."""


def _checked_form(form: Json) -> Json:
    if form != BARE and "$status" not in as_text(form):
        raise ValueError('write $body, or a form with $status such as "HTTP $status\\n$body".')
    return form


_Form = Annotated[Json, AfterValidator(_checked_form)]


class Http(Translation):
    """How a tool takes requests and gives replies, and the routes that it is known to reach.

    A plain result is the body of a success, or `{status, body}` for a refusal.
    """

    request: RequestForm
    reply: _Form = BARE
    refusal: _Form | None = None
    """The form of a reply with a status from 400, if that differs."""
    empty: Json = None
    """The form of a success with no body."""
    style: Style = "spaced"
    """How JSON is laid out where a body is given as text."""
    base: Annotated[str, StringConstraints(pattern=r"^(https?://[^/\s]+)?$")] = ""
    """The scheme and the host of the routes that name none."""
    routes: dict[Annotated[str, StringConstraints(pattern=r"^\w+$")], Route] = {}

    def plain_calls(self, call: ToolCall) -> list[ToolCall]:
        reply = self.reply_in(call)
        status = (reply and reply.status) or 0
        try:
            request = self.request.read(call.arguments)
            name, route, ids = self.route_of(request)
            plain = Call(f"{call.name}.{name}", route.arguments(request, ids))
        except Untranslatable as problem:
            # The server rejected the request, whatever it asked for.
            problem.only_reads |= 400 <= status < 500 and status != 408
            raise
        if not call.answered or call.error is not None:
            return [replace(plain, error=call.error, answered=call.answered)]
        if reply is None:
            raise Untranslatable("its result does not have the form of a reply", request.only_reads)
        if status // 100 in (1, 3) or status == 207 or (status >= 500 and not request.only_reads):
            reason = f"the status {status} does not say what became of the request"
            raise Untranslatable(reason, request.only_reads)
        result = reply.body
        if status >= 400:
            result = {"status": status_line(status), "body": reply.body}
        elif has_no_body(reply) and route.empty:
            result = dict(DONE)
        elif route.adds:
            for record in _keyed_records(result := deepcopy(result)):
                if not record.keys().isdisjoint(route.adds):
                    reason = "its records have a field that is named like one in the route's `adds`"
                    raise Untranslatable(reason, request.only_reads)
                record.update({name: plain.arguments.get(name) for name in route.adds})
        return [replace(plain, result=result, answered=True, accepted=status in (200, 201, 204))]

    def real_answer(self, call: ToolCall, answers: list[Answer]) -> Answer:
        [answer] = answers
        if answer.error is not None:
            return answer
        _, route, _ = self.route_of(self.request.read(call.arguments))
        plain, guessed = answer.result, answer.estimated
        if route.adds and not answer.refused:
            for record in _keyed_records(plain := deepcopy(plain)):
                for name in route.adds:
                    record.pop(name, None)
            guessed = [path for path in guessed if path.rpartition(".")[2] not in route.adds]
        form, reply, is_unsure = self.reply, Reply(route.status[0], plain), len(route.status) > 1
        has_status = isinstance(plain, dict) and plain.keys() == {"status", "body"}
        if answer.refused and has_status and self.reply != BARE:
            code = re.match(r"[1-5]\d\d", as_text(plain["status"]))
            form, is_unsure = self.refusal or form, "status" in guessed or not code
            reply = Reply(int(code[0]) if code else 400, plain["body"])
            guessed = [path[5:] for path in guessed if path.partition(".")[0] == "body"]
        elif plain == DONE and route.empty:
            form = self.reply if self.empty is None else self.empty
            reply, guessed = replace(reply, body=None), []
        result, paths = write_reply(form, reply, guessed, self.style, is_unsure)
        whole = [""] * ("" in answer.estimated)
        return replace(answer, result=result, estimated=[*dict.fromkeys(whole + paths)])

    def real_call(self, tool: str, plain: ToolCall) -> ToolCall:
        if (route := self.routes.get(plain.name.removeprefix(f"{tool}."))) is None:
            raise Untranslatable(f"{tool} has no such route")
        return ToolCall(tool, self.request.write(route.request(plain.named_arguments, self.base)))

    def readers(self, tool: str) -> list[str]:
        return [f"{tool}.{n}" for n, one in self.routes.items() if one.route.startswith("GET ")]

    def route_of(self, request: Request) -> tuple[str, Route, dict[str, str]]:
        """Return a request's route with its name and ids. A word in a path wins over an id."""
        is_disguised = request.method == "GET" and not request.only_reads
        found = [
            (name, route, ids)
            for name, route in self.routes.items()
            if (ids := parse_route(route.route, self.base).values_in(request)) is not None
        ]
        if not found or is_disguised or any("method" in name for name in request.others):
            raise Untranslatable(
                f"no route is known for this {request.method}: run `afterrun tools learn` once a "
                "trace shows it, or add it under `translations` in evals/tools.yaml",
                request.only_reads,
            )
        return min(found, key=lambda one: len(one[2]))

    def reply_in(self, call: ToolCall) -> Reply | None:
        """Return the reply that a call got, or None if it got none of a known form."""
        if not call.answered or call.error is not None:
            return None
        for form in (self.reply, self.refusal, self.empty):
            if form is not None and (reply := read_reply(form, call.result)):
                return reply
        return None


def _keyed_records(body: Json) -> list[dict[str, Json]]:
    """Return the records in a body that have an id, which an error's message has not."""
    return [record for record in records_in(body) if any(map(naming.is_id_name, record))]


def routes_in(rules: Rules) -> dict[str, Pattern]:
    """Return the pattern of each route of a project, by the name of its plain calls."""
    return {
        f"{tool}.{name}": parse_route(route.route, http.base)
        for stage in rules.translator.stages
        for tool, http in stage.items()
        if isinstance(http, Http)
        for name, route in http.routes.items()
    }
