"""Speaks the server's side of MCP, in every published version and over each transport.

It keeps no state about a client, so any request is answered whatever came before it. The `mcp`
package is not used: its releases differ too much, and it ties a connection to one version.
"""

import asyncio
import math
import secrets
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from anyio import CapacityLimiter, to_thread
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from afterrun.collector.attributes import mapping
from afterrun.errors import cause_of
from afterrun.model.transcript import ToolDefinition
from afterrun.model.values import Json, as_text, dump_json, parse_json
from afterrun.replay.copies.mcp_server import ServerAnswer
from afterrun.replay.simulators.protocol import Answer
from afterrun.replay.tasks.task import offered_tools
from afterrun.replay.trials.attempt import Attempt

BRIDGE = [sys.executable, "-I", "-S", str(Path(__file__).with_name("mcp_bridge.py"))]
"""The command of the stdio bridge. Its first argument is the URL to pass messages to."""

HANDSHAKE_VERSIONS = ("2024-10-07", "2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSIONS = ("2026-07-28",)
LISTS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}
"""The methods that list something, each with the key of the list in its result."""
_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
_ACKNOWLEDGED = ("ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe")
_NOT_JSON, _NOT_A_REQUEST, _NO_METHOD, _BAD_PARAMS, _FAILED = -32700, -32600, -32601, -32602, -32603
_UNKNOWN_VERSION = -32022
_MEDIA_BLOCKS = {"image": "data", "audio": "data", "resource": "resource", "resource_link": "uri"}

Ask = Callable[[str, dict[str, Json]], dict[str, Json] | None]
"""Takes a request's method and parameters, and returns its result, or None if it has none.

For `initialize`, the result holds only what describes the server, such as its `instructions`.
"""


class RequestRefused(Exception):
    """Raised while answering a request, to give the client a JSON-RPC error."""

    def __init__(self, message: str, code: int = _FAILED, data: Json = None) -> None:
        self.error = {"code": code, "message": message} | ({"data": data} if data else {})


def connections(trial_url: str) -> dict[str, Json]:
    """Return the two ways for an agent's MCP client to reach a trial's tools."""
    url = f"{trial_url}/mcp"
    stdio = {"command": BRIDGE[0], "args": [*BRIDGE[1:], url], "env": {}}
    return {"http": {"url": url}, "stdio": stdio}


def respond(body: bytes, ask: Ask) -> Json:
    """Return the reply to a message or to a batch of them, or None if none is due."""
    try:
        message = parse_json(body.decode(errors="replace"))
    except ValueError:
        return _envelope(None, error=RequestRefused("the message is not JSON", _NOT_JSON).error)
    if isinstance(message, list) and message:
        return [reply for one in message if (reply := _reply(one, ask))] or None
    return _reply(message, ask)


def _reply(message: Json, ask: Ask) -> Json:
    fields = message if isinstance(message, dict) else {}
    if not isinstance(method := fields.get("method"), str):
        if fields.keys() & {"result", "error"}:
            return None
        refused = RequestRefused("the message has no method", _NOT_A_REQUEST)
        return _envelope(fields.get("id"), error=refused.error)
    if fields.get("id") is None:
        return None
    try:
        return _envelope(fields["id"], result=_result(method, mapping(fields.get("params")), ask))
    except RequestRefused as refused:
        return _envelope(fields["id"], error=refused.error)


def _envelope(request_id: Json, **outcome: Json) -> dict[str, Json]:
    return {"jsonrpc": "2.0", "id": request_id, **outcome}


def _result(method: str, params: dict[str, Json], ask: Ask) -> dict[str, Json]:
    if method == "initialize":
        wanted = params.get("protocolVersion")
        agreed = wanted if wanted in HANDSHAKE_VERSIONS else HANDSHAKE_VERSIONS[-1]
        return _description(ask) | {"protocolVersion": agreed}
    version = mapping(params.get("_meta")).get(_VERSION_KEY)
    if version not in (None, *STATELESS_VERSIONS, *HANDSHAKE_VERSIONS):
        versions = {"supported": [*STATELESS_VERSIONS, *HANDSHAKE_VERSIONS], "requested": version}
        raise RequestRefused("this protocol version is not known", _UNKNOWN_VERSION, versions)
    if method == "server/discover":
        result = _description(ask) | {"supportedVersions": list(STATELESS_VERSIONS)}
        result["_meta"] = {"io.modelcontextprotocol/serverInfo": result.pop("serverInfo")}
    else:
        result = _ordinary_result(method, params, ask)
    if method != "server/discover" and version not in STATELESS_VERSIONS:
        return result
    may_be_cached = method in (*LISTS, "server/discover", "resources/read")
    caching = {"cacheScope": "private", "ttlMs": 0} if may_be_cached else {}
    return result | caching | {"resultType": "complete"}


def _description(ask: Ask) -> dict[str, Json]:
    default = {"capabilities": {"tools": {}}, "serverInfo": {"name": "afterrun", "version": "1"}}
    return default | (ask("initialize", {}) or {})


def _ordinary_result(method: str, params: dict[str, Json], ask: Ask) -> dict[str, Json]:
    if method in _ACKNOWLEDGED:
        return {}
    if method == "tools/call":
        params = params | {"arguments": params.get("arguments") or {}}
        if not (isinstance(params.get("name"), str) and isinstance(params["arguments"], dict)):
            raise RequestRefused("give a tool's name, and an object of arguments", _BAD_PARAMS)
    if (result := ask(method, params)) is not None:
        return result
    if method in LISTS:
        return {LISTS[method]: []}
    raise RequestRefused(f"there is no method {method}", _NO_METHOD)


def listed(tool: ToolDefinition) -> dict[str, Json]:
    """Return a tool's entry in the result of `tools/list`."""
    fields = asdict(tool)
    fields["inputSchema"] = fields.pop("parameters")
    return {key: value for key, value in fields.items() if value is not None}


def call_result(answer: Answer) -> dict[str, Json]:
    """Return the environment's answer as the result of `tools/call`."""
    if isinstance(answer, ServerAnswer):
        return answer.whole
    if answer.error is not None:
        return {"content": [{"type": "text", "text": answer.error}], "isError": True}
    if _is_media(answer.result):
        return {"content": answer.result, "isError": False}
    result = {"content": [{"type": "text", "text": as_text(answer.result)}], "isError": False}
    return result | ({"structuredContent": answer.result} if type(answer.result) is dict else {})


def _is_media(value: Json) -> bool:
    """Return whether a result is MCP's own content with more than text, as a trace keeps it."""
    blocks = [mapping(block) for block in value] if isinstance(value, list) else []
    media = [block for block in blocks if block.keys() != {"type", "text"}]
    return bool(media) and all(_MEDIA_BLOCKS.get(str(b.get("type"))) in b for b in media)


def all_tools(attempt: Attempt) -> Ask:
    """Return a server that offers every tool of an attempt's task."""

    def ask(method: str, params: dict[str, Json]) -> dict[str, Json] | None:
        if method == "tools/list":
            return {"tools": list(map(listed, offered_tools(attempt.task)))}
        if method == "tools/call":
            return call_result(attempt.call(params["name"], params["arguments"]))
        return None

    return ask


class HttpTransport:
    """Serves Streamable HTTP and the older transport of server-sent events, both at any URL."""

    def __init__(self) -> None:
        self._streams: dict[str, asyncio.Queue[Json]] = {}
        self._threads = CapacityLimiter(math.inf)

    async def serve(self, request: Request, ask: Ask, give_up: Callable[[str], object]) -> Response:
        """Answer one request. `give_up` is told if `ask` fails, which is not the agent's fault."""
        if request.method == "DELETE":
            return Response()
        if request.method != "POST":
            # Only a client of the older transport opens a stream before it has a session.
            has_begun = "mcp-session-id" in request.headers
            if has_begun or "text/event-stream" not in request.headers.get("accept", ""):
                return Response(status_code=405, headers={"Allow": "POST, DELETE"})
            return StreamingResponse(self._events(request), media_type="text/event-stream")
        body, guarded = await request.body(), partial(_guarded, ask, give_up)
        reply = await to_thread.run_sync(respond, body, guarded, limiter=self._threads)
        if reply is None:
            return Response(status_code=202)
        if stream := self._streams.get(request.query_params.get("afterrun-stream", "")):
            stream.put_nowait(reply)
            return Response(status_code=202)
        session = {"Mcp-Session-Id": "afterrun"}
        return Response(dump_json(reply), headers=session, media_type="application/json")

    async def _events(self, request: Request) -> AsyncIterator[str]:
        key = secrets.token_hex(16)
        replies = self._streams[key] = asyncio.Queue()
        try:
            path = request.scope["raw_path"].decode()
            yield f"event: endpoint\ndata: {path}?afterrun-stream={key}\n\n"
            while True:
                yield f"event: message\ndata: {dump_json(await replies.get())}\n\n"
        finally:
            del self._streams[key]


def _guarded(
    ask: Ask, give_up: Callable[[str], object], method: str, params: dict[str, Json]
) -> dict[str, Json] | None:
    try:
        return ask(method, params)
    except RequestRefused:
        raise
    except Exception as error:
        reason = cause_of(error)
        give_up(reason)
        raise RequestRefused(reason) from None
