"""Where trials reach their environments and send their spans: a secret path each, on loopback."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from afterrun import webserver
from afterrun.collector import http
from afterrun.collector.attributes import mapping, text
from afterrun.collector.receiver import Receiver
from afterrun.model.transcript import ToolCall
from afterrun.model.values import decoded, parse_json
from afterrun.replay.attempt import Attempt


class TrialServer:
    def __init__(self, url: str) -> None:
        self.url = url
        self._attempts: dict[str, Attempt] = {}

    @classmethod
    @contextmanager
    def start(cls) -> Iterator["TrialServer"]:
        with webserver.listen("127.0.0.1", 0) as listener:
            server = cls(f"http://{webserver.address_of(listener)}")
            routes = [
                Route("/{secret}/call", server._call, methods=["POST"]),
                Route("/{secret}/turn", server._turn, methods=["POST"]),
                Route("/{secret}{path:path}", server._telemetry, methods=["POST"]),
            ]
            with webserver.serving(Starlette(routes=routes), listener):
                yield server

    @contextmanager
    def hosting(self, attempt: Attempt) -> Iterator[str]:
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
        attempt = self._attempt(request)
        try:
            call = parse_json((await request.body()).decode())
            name, arguments = str(call["name"]), dict(call["arguments"])
        except (ValueError, KeyError, TypeError):
            raise HTTPException(400, 'send {"name": ..., "arguments": {...}}') from None
        if not attempt.task.rules[name].real:
            return JSONResponse(asdict(await run_in_threadpool(attempt.call, name, arguments)))
        if "ran" in call:
            ran = mapping(call["ran"])
            attempt.ran_for_real(
                ToolCall(name, arguments, ran.get("result"), text(ran, "error"), True)
            )
        elif not call.get("can_run"):
            return JSONResponse(asdict(attempt.call(name, arguments)))
        return JSONResponse({"run": True})

    async def _turn(self, request: Request) -> Response:
        answer = decoded((await request.body()).decode())
        return JSONResponse(self._attempt(request).next_turn(text(mapping(answer), "answer")))

    async def _telemetry(self, request: Request) -> Response:
        receiver = Receiver(self._attempt(request).take_telemetry)
        return await http.receive(request, receiver, request.path_params["path"])
