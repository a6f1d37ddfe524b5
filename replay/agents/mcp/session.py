"""Stands in for all of an agent's MCP servers during one trial."""

import secrets
import threading
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from afterrun.collector.attributes import mapping, sequence, text
from afterrun.model.values import Json
from afterrun.replay.agents.mcp.catalog import Catalog, Listing
from afterrun.replay.agents.mcp.project_files import Evidence
from afterrun.replay.agents.mcp.redirection import Redirection
from afterrun.replay.agents.mcp.servers import RealServers, Server, identified, started_in_trial
from afterrun.replay.copies.environment import CopyEnvironment
from afterrun.replay.copies.mcp_server import RealServer, ServerCommand
from afterrun.replay.sandbox.files import is_within
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.mcp_tools import LISTS, HttpTransport, RequestRefused

_METHODS = ["GET", "POST", "DELETE"]
_READS = ("prompts/get", "resources/read")


class Session:
    """Answers each of the agent's clients as the server that it meant to reach."""

    redirection: Redirection

    def __init__(
        self, attempt: Attempt, evidence: Evidence, real: RealServers, unwrapped: Collection[str]
    ) -> None:
        self.secret = secrets.token_hex(16)
        self.catalog = Catalog(attempt.task, evidence, unwrapped)
        self.was_reached = False
        self.kept_waiting: set[Server] = set()
        """The servers whose clients had to wait for a real one, and have not been heard since."""
        self._attempt, self._evidence, self._real = attempt, evidence, real
        self._known = list(evidence.servers)
        self._started: list[Server] = []
        self._commands: dict[Server, ServerCommand] = {}
        """How to start each of those on the trial's copy, if it has one."""
        self._transport = HttpTransport()
        self._lock = threading.Lock()

    def app(self) -> Starlette:
        own = f"/{self.secret}"
        return Starlette(
            routes=[
                Route(f"{own}/start", self._start, methods=["POST"]),
                Route(f"{own}/give-up", self._give_up, methods=["POST"]),
                Route(own + "/started/{number:int}", self._over_stdio, methods=["POST"]),
                Route(own + "/at/{address}/{rest:path}", self._at_address, methods=_METHODS),
                Route("/{path:path}", self._redirected, methods=_METHODS),
            ]
        )

    async def _start(self, request: Request) -> Response:
        """Tell the bridge whether to stand in for a command, or to run it."""
        started = await request.json()
        command, variables = started["command"], started["variables"]
        path = self.redirection.real_path(variables.get("PATH", ""))
        if not (
            started["is_server"] or (started["is_piped"] and self.redirection.is_server(command))
        ):
            arguments, servers = self.redirection.with_servers_replaced(command[1:])
            self._known += servers
            return JSONResponse({"arguments": arguments, "path": path or None})
        variables |= {"PATH": path} if path else {}
        server = started_in_trial(command, started["folder"], variables)
        name = identified(Server(command=tuple(command)), self._known).name
        self._started.append(identified(replace(server, name=name), self._known))
        number = len(self._started) - 1
        if copy := self._attempt.copy:
            is_in_copy = is_within(started["folder"], str(copy.overrides.folder))
            folder = started["folder"] if is_in_copy else server.folder
            self._commands[self._started[number]] = ServerCommand(
                server.command, folder, server.variables
            )
        return JSONResponse({"url": f"{request.base_url}{self.secret}/started/{number}"})

    async def _give_up(self, request: Request) -> Response:
        self._break_off(text(await request.json(), "reason"))
        return JSONResponse({})

    async def _over_stdio(self, request: Request) -> Response:
        return await self._serve(request, self._started[request.path_params["number"]])

    async def _at_address(self, request: Request) -> Response:
        url = bytes.fromhex(request.path_params["address"]).decode(errors="replace")
        return await self._serve(request, identified(Server(url=url), self._known))

    async def _redirected(self, request: Request) -> Response:
        meant = Server(url=str(request.url))
        if server := next((one for one in self._known if one.is_at(meant)), None):
            return await self._serve(request, identified(Server(url=server.url), self._known))
        raise self._not_mcp(request, meant)

    async def _serve(self, request: Request, server: Server) -> Response:
        wants_events = "text/event-stream" in request.headers.get("accept", "")
        has_session = "mcp-session-id" in request.headers
        if not (
            server.command or wants_events or has_session or b"jsonrpc" in await request.body()
        ):
            raise self._not_mcp(request, server)
        self.was_reached = True
        return await self._transport.serve(request, partial(self._ask, server), self._break_off)

    def _not_mcp(self, request: Request, server: Server) -> HTTPException:
        if "/.well-known/" not in request.url.path:  # Clients look there for a way to sign in.
            self._attempt.cast_doubt(
                f"the agent asked {server.label} for something else than a known MCP server, and "
                "got a 404 that production may not give"
            )
        return HTTPException(404)

    def _break_off(self, reason: str | None) -> None:
        self._attempt.fault = Ending("broken", reason)

    def _ask(self, server: Server, method: str, params: dict[str, Json]) -> dict[str, Json] | None:
        if method != "initialize":
            self.kept_waiting.discard(server)
        elif not (self._names_the_copy(server) or self._real.has_described(server)):
            self.kept_waiting.add(server)
        is_on_copy = self._names_the_copy(server)
        real = self._on_copy(server).description if is_on_copy else self._real.description(server)
        found = self._real.read(server, method, params) if real and method in _READS else None
        if method == "initialize":
            return _greeting(mapping(real.get(method)))
        if method == "tools/list":
            return {"tools": self._listing(server, real).tools}
        if method == "tools/call":
            listing, name = self._listing(server, real), str(params["name"])
            if server in self._commands and isinstance(self._attempt.environment, CopyEnvironment):
                self._attempt.environment.servers[listing.names.get(name, name)] = (
                    lambda arguments: self._on_copy(server).call(name, arguments)
                )
            return self._call(listing, name, params["arguments"])
        if method in _READS and found is None:
            reason = f"the trial has no answer to {method} from the MCP server {server.label}"
            self._attempt.cast_doubt(reason)
            raise RequestRefused(reason)
        return real.get(method) if method in LISTS else found

    def _names_the_copy(self, server: Server) -> bool:
        """Return whether a server is given the trial's copy, and so cannot start without it."""
        copy, said = self._attempt.copy, [*server.command, *dict(server.variables).values()]
        if not copy or server not in self._commands:
            return False
        return any(address in word for address in copy.addresses for word in said)

    def _on_copy(self, server: Server) -> RealServer:
        assert self._attempt.copy
        return self._attempt.copy.started(self._commands[server])

    def _listing(self, server: Server, real: dict[str, Json]) -> Listing:
        tools = sequence(mapping(real.get("tools/list")).get("tools")) if real else None
        stated = {name for one in self._evidence.servers for name in one.tools or ()}
        with self._lock:
            return self.catalog.listing(server, tools, self._real.tool_names | stated)

    def _call(self, listing: Listing, name: str, arguments: dict[str, Json]) -> dict[str, Json]:
        answer = self._attempt.call(listing.names.get(name, name), arguments)
        result = listing.result_of(name, answer)
        if listing.breaks_schema(name, result):
            self._attempt.cast_doubt(
                f"the environment's result for {name} does not fit the tool's outputSchema"
            )
        return result


def _greeting(real: dict[str, Json]) -> dict[str, Json]:
    """Return what a real server says of itself, without its offers of notifications."""
    kinds = [kind for kind in ("prompts", "resources") if kind in mapping(real.get("capabilities"))]
    said = {key: real[key] for key in ("serverInfo", "instructions") if real.get(key)}
    return said | {"capabilities": {kind: {} for kind in ("tools", *kinds)}}
