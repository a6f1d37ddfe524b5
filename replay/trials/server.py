"""The HTTP server at which trials reach their environments and send their spans.

It listens on loopback, and each running trial has a secret path of its own.
"""

import math
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial

from anyio import CapacityLimiter, to_thread
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.types import Receive, Scope, Send

from afterrun import webserver
from afterrun.collector.attributes import mapping, text
from afterrun.collector.otlp import Receiver, http
from afterrun.errors import AfterrunError
from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.model.values import Json, decoded, parse_json
from afterrun.replay.simulators.records.simulator import ToolCode
from afterrun.replay.tasks.task import Task, offered_tools
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.mcp_tools import HttpTransport, all_tools

_UNWRAP = "If {} only calls another agent, or is safe to run, list it under `unwrapped` instead."


class TrialServer:
    """Routes each request to the attempt whose secret is in its path."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._attempts: dict[str, Attempt] = {}
        # The default limit is 40 threads for all trials, and a slow tool or user holds one
        # throughout.
        self._threads = CapacityLimiter(math.inf)
        self._mcp_transport = HttpTransport()

    @classmethod
    @contextmanager
    def start(cls) -> Iterator["TrialServer"]:
        """Serve on a free port until the block ends."""
        with webserver.listen("127.0.0.1", 0) as listener:
            server = cls(f"http://{webserver.address_of(listener)}")
            routes = [
                Route("/{secret}/call", server._call, methods=["POST"]),
                Route("/{secret}/retrieve", server._retrieve, methods=["POST"]),
                Route("/{secret}/tools", server._tools, methods=["GET"]),
                Route("/{secret}/mcp", server._mcp, methods=["GET", "POST", "DELETE"]),
                Route("/{secret}/mcp/give-up", server._give_up, methods=["POST"]),
                Route("/{secret}/turn", server._turn, methods=["POST"]),
                Route("/{secret}/arguments", server._arguments, methods=["POST"]),
                Route("/{secret}/marked", server._marked, methods=["POST"]),
                Route("/{secret}/context", server._context, methods=["POST"]),
                Route("/{secret}/give-up", server._give_up, methods=["POST"]),
                Mount("/{secret}/model", server._model),
                Route("/{secret}{path:path}", server._telemetry, methods=["POST"]),
            ]
            with webserver.serving(Starlette(routes=routes), listener):
                yield server

    @contextmanager
    def hosting(self, attempt: Attempt) -> Iterator[str]:
        """Serve an attempt until the block ends, and yield its URL."""
        secret = secrets.token_hex(16)
        self._attempts[secret] = attempt
        try:
            yield f"{self.url}/{secret}"
        finally:
            del self._attempts[secret]

    def _attempt(self, request: Request) -> Attempt:
        if attempt := self._attempts.get(request.path_params["secret"]):
            return attempt
        raise HTTPException(404, "no trial is running here")

    async def _call(self, request: Request) -> Response:
        """Answer a tool call.

        If the tool may run for real and the caller says `can_run`, the reply tells the caller to
        run it. The caller then posts the call again, with its result under `ran`.
        """
        attempt = self._attempt(request)
        try:
            call = parse_json((await request.body()).decode())
            name, arguments = str(call["name"]), dict(call.get("arguments") or {})
        except (ValueError, KeyError, TypeError):
            raise HTTPException(400, 'send {"name": ..., "arguments": {...}}') from None
        if call.get("unmarked") and name in attempt.unwrapped:
            return JSONResponse({"run": True})
        if not _may_run(attempt.task, name, call):
            advice = _UNWRAP.format(name) if call.get("unmarked") else None
            ask = partial(attempt.call, name, arguments, advice)
            answer = await to_thread.run_sync(ask, limiter=self._threads)
            return JSONResponse(asdict(answer))
        if "ran" in call:
            ran = mapping(call["ran"])
            attempt.record_real_call(
                ToolCall(name, arguments, ran.get("result"), text(ran, "error"), True)
            )
        elif not call.get("can_run"):
            return JSONResponse(asdict(attempt.call(name, arguments)))
        return JSONResponse({"run": True})

    async def _retrieve(self, request: Request) -> Response:
        attempt = self._attempt(request)
        asked = mapping(decoded((await request.body()).decode(errors="replace")))
        if not isinstance(query := asked.get("query"), str):
            raise HTTPException(400, 'send {"name": ..., "query": ..., "options": {...}}')
        name, options = text(asked, "name") or "retriever", mapping(asked.get("options"))
        search = partial(attempt.retrieve, name, query, options)
        return JSONResponse(asdict(await to_thread.run_sync(search, limiter=self._threads)))

    async def _tools(self, request: Request) -> Response:
        return JSONResponse(list(map(asdict, _tools_of(self._attempt(request)))))

    async def _mcp(self, request: Request) -> Response:
        attempt = self._attempt(request)
        attempt.has_listed_tools = True
        give_up = partial(_fail_as_broken, attempt)
        return await self._mcp_transport.serve(request, all_tools(attempt), give_up)

    async def _model(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a request for the agent's provider to the trial's gateway."""
        attempt = self._attempts.get(scope["path_params"]["secret"])
        if not (attempt and attempt.gateway):
            raise HTTPException(404, "no trial is running here")
        await attempt.gateway(scope["raw_path"].decode().split("/", 3)[3], scope, receive, send)

    async def _turn(self, request: Request) -> Response:
        answer = text(mapping(decoded((await request.body()).decode())), "answer")
        next_turn = self._attempt(request).next_turn
        return JSONResponse(await to_thread.run_sync(next_turn, answer, limiter=self._threads))

    async def _arguments(self, request: Request) -> Response:
        """Tell a mark which arguments its tool's rule or recordings name, if it has either."""
        task, name = self._attempt(request).task, await _name_in(request)
        calls = (*task.spec.recorded.calls, *task.spec.recordings)
        known = [c.arguments for c in calls if c.tool == name and isinstance(c.arguments, dict)]
        if not task.rules[name].is_empty and name not in task.rules.translations:
            known.append(dict.fromkeys(task.rules[name].arguments_known))
        return JSONResponse({"known": sorted(set[str]().union(*known)) if known else None})

    async def _marked(self, request: Request) -> Response:
        self._attempt(request).marked.add(await _name_in(request))
        return JSONResponse({})

    async def _context(self, request: Request) -> Response:
        """Note that a tool's mark has set the run's context, and any part that it could not set."""
        attempt, report = self._attempt(request), mapping(decoded((await request.body()).decode()))
        attempt.context_kept.add(name := text(report, "name") or "")
        if doubt := text(report, "doubt"):
            attempt.context_lost[name] = list(map(str, report.get("lost") or ())), doubt
            attempt.cast_doubt(doubt)
        return JSONResponse({})

    async def _give_up(self, request: Request) -> Response:
        """Make the trial an error, since a tool's mark could not do its part."""
        reason = text(mapping(decoded((await request.body()).decode())), "reason")
        self._attempt(request).fault = Ending("broken", reason)
        return JSONResponse({})

    async def _telemetry(self, request: Request) -> Response:
        receiver = Receiver(self._attempt(request).add_telemetry)
        return await http.receive(request, receiver, request.path_params["path"])


async def _name_in(request: Request) -> str:
    return text(mapping(decoded((await request.body()).decode())), "name") or ""


def _may_run(task: Task, name: str, call: dict[str, Json]) -> bool:
    """Return whether a tool's body runs, given what its mark found that the body `only` does."""
    rules, rule, only = task.rules, task.rules[name], call.get("only")
    if task.runs_for_real(name) or only == "delegate" or (rule.sub_agent and call.get("unmarked")):
        return True
    if only != "use context" or rule.table or rule.simulator:
        return False
    code = ToolCode(rules)
    return not (code.backend or code.function(name))


def _tools_of(attempt: Attempt) -> list[ToolDefinition]:
    attempt.has_listed_tools = True
    try:
        return offered_tools(attempt.task)
    except AfterrunError as problem:
        raise _fail_as_broken(attempt, str(problem)) from None


def _fail_as_broken(attempt: Attempt, problem: str) -> HTTPException:
    """Mark the attempt as broken through no fault of the agent, and return the error to raise."""
    attempt.fault = Ending("broken", problem)
    return HTTPException(500, problem)
