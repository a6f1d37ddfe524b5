"""Offers a trial's tools as an MCP server, over HTTP or over standard input and output.

The trial server mounts `http_app`. For stdio, the agent's MCP client starts this module as a
process, which passes each call on to the trial server. Both need the extra `mcp`, which is imported
on first use so that its absence can be reported.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.error import HTTPError

from afterrun.model.transcript import ToolDefinition
from afterrun.model.values import Json, as_text
from afterrun.sdk.trial import TRIAL_URL, ask_runner, in_trial, tell_runner

if TYPE_CHECKING:
    from mcp.server.lowlevel import Server
    from starlette.types import ASGIApp, Receive, Scope, Send

_Call = Callable[[str, dict[str, Json]], dict[str, Json]]
"""Takes a tool's name and arguments, and returns its `result` and `error`."""


def http_app(tools: list[ToolDefinition], call: _Call) -> "ASGIApp":
    """Return an app that serves one MCP request, or raise ImportError without the extra.

    The environment holds all the state, so MCP needs no session.
    """
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

    manager = StreamableHTTPSessionManager(_server(tools, call), json_response=True, stateless=True)

    async def app(scope: "Scope", receive: "Receive", send: "Send") -> None:
        async with manager.run():
            await manager.handle_request(scope, receive, send)

    return app


def main() -> None:
    """Serve the tools of the running trial on standard input and output."""
    if not in_trial():
        sys.exit(f"{TRIAL_URL} is not set. Start this with the `env` of the task's `mcp.stdio`.")
    try:
        import anyio
        import mcp_types  # noqa: F401 (older releases of mcp come without it)
        from mcp.server.stdio import stdio_server
    except ImportError:
        # The runner lacks the extra too, so this request makes it end the trial as broken, and
        # not blame the agent.
        with suppress(HTTPError):
            ask_runner("mcp")
        sys.exit("MCP is not installed. Install afterrun[mcp].")
    server = _server(
        [ToolDefinition(**tool) for tool in ask_runner("tools")],
        lambda name, arguments: tell_runner("call", {"name": name, "arguments": arguments}),
    )

    async def serve() -> None:
        async with stdio_server() as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())

    anyio.run(serve)


def _server(tools: list[ToolDefinition], call: _Call) -> "Server[Any]":
    import anyio
    import mcp_types as types
    from mcp.server.lowlevel import Server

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


if __name__ == "__main__":
    main()
