"""A trial's tools as an MCP server. It needs the extra `mcp`.

The process that an agent's MCP client starts. It passes calls on to the trial's runner.
"""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import anyio
import mcp_types as types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import ASGIApp, Receive, Scope, Send

from afterrun.model.transcript import ToolDefinition
from afterrun.model.values import Json, as_text
from afterrun.sdk.trial import TRIAL_URL, in_trial, tell_runner

_Call = Callable[[str, dict[str, Json]], dict[str, Json]]
"""From a tool's name and arguments to its `result` and `error`."""


def http_app(tools: list[ToolDefinition], call: _Call) -> ASGIApp:
    """For one request. The state is the environment's, so MCP needs no session."""
    manager = StreamableHTTPSessionManager(_server(tools, call), json_response=True, stateless=True)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        async with manager.run():
            await manager.handle_request(scope, receive, send)

    return app


def _serve_stdio(tools: list[ToolDefinition], call: _Call) -> None:
    server = _server(tools, call)

    async def serve() -> None:
        async with stdio_server() as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())

    anyio.run(serve)


def _server(tools: list[ToolDefinition], call: _Call) -> Server[Any]:
    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[
                types.Tool(name=one.name, description=one.description, input_schema=one.parameters)
                for one in tools
            ]
        )

    async def call_tool(_: object, asked: types.CallToolRequestParams) -> types.CallToolResult:
        answer = await anyio.to_thread.run_sync(call, asked.name, asked.arguments or {})
        result, error = answer["result"], answer["error"]
        return types.CallToolResult(
            content=[types.TextContent(text=as_text(result if error is None else error))],
            structured_content=result if isinstance(result, dict) else None,
            is_error=error is not None,
        )

    return Server("afterrun", on_list_tools=list_tools, on_call_tool=call_tool)


def main() -> None:
    if not in_trial():
        sys.exit(f"{TRIAL_URL} is not set. Start this with the `env` of the task's `mcp.stdio`.")
    try:
        pass
    except ImportError:
        with suppress(HTTPError):
            _get("mcp")  # the runner lacks it too, and so learns that the agent is not at fault
        sys.exit("MCP is not installed. Install afterrun[mcp].")
    _serve_stdio([ToolDefinition(**tool) for tool in _get("tools")], _call)


def _get(route: str) -> Json:
    with build_opener(ProxyHandler({})).open(f"{os.environ[TRIAL_URL]}/{route}") as reply:
        return json.load(reply)


def _call(name: str, arguments: dict[str, Json]) -> dict[str, Json]:
    return tell_runner("call", {"name": name, "arguments": arguments})


if __name__ == "__main__":
    main()
