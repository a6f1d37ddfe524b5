"""A trial's tools as an MCP server. It needs the extra `mcp`."""

from collections.abc import Callable
from typing import Any

import anyio
import mcp_types as types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import ASGIApp, Receive, Scope, Send

from afterrun.model.transcript import ToolDefinition
from afterrun.model.values import Json, as_text

Call = Callable[[str, dict[str, Json]], dict[str, Json]]
"""From a tool's name and arguments to its `result` and `error`."""


def over_http(tools: list[ToolDefinition], call: Call) -> ASGIApp:
    """For one request. The state is the environment's, so MCP needs no session."""
    manager = StreamableHTTPSessionManager(_server(tools, call), json_response=True, stateless=True)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        async with manager.run():
            await manager.handle_request(scope, receive, send)

    return app


def over_stdio(tools: list[ToolDefinition], call: Call) -> None:
    server = _server(tools, call)

    async def serve() -> None:
        async with stdio_server() as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())

    anyio.run(serve)


def _server(tools: list[ToolDefinition], call: Call) -> Server[Any]:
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
