"""Runs the user's own MCP server on a trial's copy, in a sandbox of its own, and calls it."""

import json
import secrets
import socket
import sys
import threading
import time
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from afterrun.collector.attributes import mapping, sequence, text
from afterrun.errors import AfterrunError, Unknown
from afterrun.model.transcript import ToolDefinition
from afterrun.model.values import Json, decoded, dump_json, escape_controls, one_line
from afterrun.replay.sandbox.process import Launcher, Overrides
from afterrun.replay.simulators.protocol import Answer

_PIPE = [sys.executable, "-I", "-S", str(Path(__file__).with_name("mcp_pipe.py"))]
_START_SECONDS, _EXIT_SECONDS = 120, 2
_MAX_MESSAGE_BYTES, _MAX_PAGES = 64 * 2**20, 100
_GREETING = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "afterrun", "version": "1"},
}
_STATELESS = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}
# Without these, `npx` and `uvx` try the network although they have the package.
_OFFLINE = {"npm_config_offline": "true", "UV_OFFLINE": "1"}


@dataclass(frozen=True)
class ServerAnswer(Answer):
    """An answer of the real server. An MCP client gets `whole`, which is its result as it was."""

    whole: dict[str, Json] = field(default_factory=dict)


@dataclass(frozen=True)
class ServerCommand:
    """How a server is started. With no `folder`, it starts where the agent does."""

    words: tuple[str, ...]
    folder: str | None = None
    variables: tuple[tuple[str, str], ...] = ()


class RealServer:
    """A server on standard input and output. `stack` ends it when it closes."""

    def __init__(
        self, command: ServerCommand, launcher: Launcher, given: Overrides, stack: ExitStack
    ) -> None:
        self._seconds, self._ids = launcher.timeout, count(1)
        self._envelope: dict[str, Json] = {}
        self._problem: str | None = None
        self._lock = threading.Lock()
        self.description: dict[str, Json] = {}
        """Its results for `initialize` and `tools/list`, by method."""
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        port, secret = listener.getsockname()[1], secrets.token_hex(16)
        given = replace(given, hosts=[*given.hosts, f"127.0.0.1:{port}"])
        launcher = replace(launcher, overrides=[lambda _: nullcontext(given)])
        start = {
            "command": command.words,
            "folder": command.folder,
            "variables": dict(command.variables),
        }
        job = json.dumps(start | {"port": port, "secret": secret})
        self._process = stack.enter_context(
            launcher.start(_PIPE, "", stdin=job, in_project=True, variables=_OFFLINE)
        )
        try:
            self._connection = stack.enter_context(self._accept(listener))
            self._replies = stack.enter_context(self._connection.makefile("rb"))
            stack.callback(self._stop)
            self._connection.settimeout(_START_SECONDS)
            if self._replies.readline(100).strip() != secret.encode():
                raise Unknown("another program connected in its place")
            self.tools = self._list_tools()
        except (Unknown, OSError) as problem:
            raise AfterrunError(
                f"the MCP server {Path(command.words[0]).name} did not start: "
                f"{str(problem).rstrip('.')}. Correct its command."
            ) from None

    def call(self, name: str, arguments: dict[str, Json]) -> Answer:
        """Return the server's answer, or raise Unknown if it gave none."""
        try:
            with self._lock:
                reply = self._ask(
                    "tools/call", {"name": name, "arguments": arguments}, self._seconds
                )
        except Unknown as problem:
            raise Unknown(f"the MCP server cannot answer, since {problem}") from None
        if "result" not in reply:
            error = text(mapping(reply.get("error")), "message") or "the call was refused"
            return Answer(None, error, "code", refused=True)
        whole = {k: v for k, v in mapping(reply["result"]).items() if k != "resultType"}
        blocks = list(map(mapping, sequence(whole.get("content"))))
        said = "\n".join(text(block, "text") or "" for block in blocks)
        whole = {"isError": False} | whole
        if whole["isError"]:
            return ServerAnswer(None, said, "code", refused=True, whole=whole)
        if any(block.get("type") != "text" for block in blocks):
            return ServerAnswer(blocks, source="code", whole=whole)
        value = decoded(said) if said.startswith(("{", "[")) else said
        result = value if blocks else whole.get("structuredContent")
        return ServerAnswer(result, source="code", whole=whole)

    def _accept(self, listener: socket.socket) -> socket.socket:
        listener.settimeout(0.1)
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline and self._process.wait(0) is None:
            with suppress(TimeoutError):
                return listener.accept()[0]
        raise Unknown(self._why_it_ended())

    def _list_tools(self) -> list[ToolDefinition]:
        if "result" in (greeting := self._ask("initialize", _GREETING, _START_SECONDS)):
            self._send(method="notifications/initialized")
        else:
            self._envelope = {"_meta": _STATELESS}
        listed: list[Json] = []
        params: dict[str, Json] = {}
        for _ in range(_MAX_PAGES):
            page = mapping(self._ask("tools/list", params, _START_SECONDS).get("result"))
            listed += sequence(page.get("tools"))
            if not (params := {"cursor": page["nextCursor"]} if page.get("nextCursor") else {}):
                break
        tools = [
            ToolDefinition(name, text(tool, "description"), tool.get("inputSchema"))
            for tool in map(mapping, listed)
            if (name := text(tool, "name"))
        ]
        self.description = {"initialize": greeting.get("result"), "tools/list": {"tools": listed}}
        if not tools:
            raise Unknown("it lists no tools")
        return tools

    def _ask(self, method: str, params: dict[str, Json], seconds: float) -> dict[str, Json]:
        """Return the reply to a request. Once one has had none, the server is not asked again."""
        number, deadline = next(self._ids), time.monotonic() + seconds
        try:
            if not self._problem:
                self._send(id=number, method=method, params=params | self._envelope)
            while not self._problem:
                self._connection.settimeout(max(deadline - time.monotonic(), 1e-6))
                line = self._replies.readline(_MAX_MESSAGE_BYTES)
                if time.monotonic() > deadline:
                    raise TimeoutError
                if not line.endswith(b"\n"):
                    too_long = f"its reply has more than {_MAX_MESSAGE_BYTES >> 20} MB"
                    self._problem = too_long if line[1000:] else self._why_it_ended()
                # Some servers log to standard output.
                message = mapping(decoded(line.decode(errors="replace").strip()))
                if "method" in message and "id" in message:
                    self._send(id=message["id"], error={"code": -32601, "message": "not offered"})
                elif message.get("id") == number:
                    # The reply may only report what the sandbox kept from the server.
                    if not (refusal := self._process.result().refusal):
                        return message
                    self._problem = refusal.reason
        except TimeoutError:
            self._problem = f"it gave no answer in {seconds:g} seconds"
        except OSError:
            self._problem = self._why_it_ended()
        raise Unknown(self._problem)

    def _send(self, **message: Json) -> None:
        self._connection.sendall(dump_json({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def _why_it_ended(self) -> str:
        self._process.wait(_EXIT_SECONDS)
        result = self._process.result()
        if result.refusal:
            return result.refusal.reason
        lines = [line for line in result.stderr.splitlines() if line.strip()]
        errors = [line for line in lines if "Error" in line] or lines or ["it gave no reason"]
        return f"it ended ({escape_controls(one_line(errors[-1], 300))})"

    def _stop(self) -> None:
        """Close the server's input, and give it a moment to save what it holds."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)
            self._process.wait(_EXIT_SECONDS)
            self._connection.shutdown(socket.SHUT_RDWR)  # A call may still be waiting.
        with self._lock:
            self._problem = self._problem or "it has been stopped"
