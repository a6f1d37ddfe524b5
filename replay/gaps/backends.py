"""Calls the real backend that `record` in afterrun.yaml names: Python code or an MCP server.

It runs outside the sandbox, with the user's own credentials. Callers send it only reads.
"""

import importlib
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import httpx2
from pydantic import ConfigDict, validate_call

from afterrun.collector.attributes import mapping
from afterrun.errors import AfterrunError, describe
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, decoded
from afterrun.project.mcp_settings import McpServerSettings
from afterrun.project.settings import Project
from afterrun.project.user_code import UserThread
from afterrun.replay.agents.mcp.ask_server import Connection
from afterrun.replay.simulators.protocol import as_json
from afterrun.sdk.trial import register_as_afterrun_sdk

Backend = Callable[[ToolCall], list[ToolCall]]
"""Makes a call, and returns it answered in each form that a trace may hold, the likeliest first."""

_WHERE = "`record` in afterrun.yaml"


@contextmanager
def opened_backend(project: Project, named: str | McpServerSettings) -> Iterator[Backend]:
    """Yield the backend, or raise AfterrunError if it cannot be reached.

    A call that raises, or outlasts the project's `timeout`, comes back with that as its error.
    """
    thread = UserThread(str(project.root))
    with ExitStack() as stack:
        stack.callback(thread.close)
        try:
            if isinstance(named, str):
                find = thread.run(partial(_load, project, named))
                backend = partial(_call_python, find, thread)
            else:
                connection = _connect(project, named, stack)
                if thread.run(connection.open) is None:
                    raise EOFError
                backend = partial(_call_server, connection, thread)
        except (Exception, SystemExit) as error:
            cause = describe(error, str(project.root))
            cause = "it did not answer as an MCP server" if type(error) is EOFError else cause
            raise AfterrunError(f"cannot open {_WHERE}: {cause}. Check it.") from None
        yield partial(_answered, backend)


def _answered(backend: Backend, call: ToolCall) -> list[ToolCall]:
    try:
        return backend(call)
    except (Exception, SystemExit) as error:
        return [ToolCall(call.name, call.arguments, None, str(error) or describe(error), True)]


def _load(project: Project, named: str) -> Callable[[ToolCall], Any]:
    """Return a function that makes a call with the module's tools, or with its one function."""
    register_as_afterrun_sdk()
    sys.path += [str(project.root)] * (str(project.root) not in sys.path)
    module_name, _, function = named.partition(":")
    module = importlib.import_module(module_name)
    if function:
        dispatch = getattr(module, function)
        return lambda call: dispatch(call.name, call.arguments)

    def call_tool(call: ToolCall) -> Any:
        tool: Any = vars(module).get(call.name)
        if hasattr(tool, "invoke"):  # LangChain's tools are objects.
            return tool.invoke(call.arguments)
        if not callable(tool):
            raise TypeError(f"{module_name} lacks a plain function of that name")
        # A framework would turn the model's JSON into the types of the parameters.
        typed = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(tool)
        return typed(**call.arguments)

    return call_tool


def _call_python(
    function: Callable[[ToolCall], Any], thread: UserThread, call: ToolCall
) -> list[ToolCall]:
    result = decoded(as_json(thread.run(partial(function, call))))
    return [ToolCall(call.name, call.arguments, result, None, True)]


def _call_server(connection: Connection, thread: UserThread, call: ToolCall) -> list[ToolCall]:
    params = {"name": call.name, "arguments": call.arguments}
    if (result := thread.run(partial(connection.ask, "tools/call", params))) is None:
        raise ValueError("the server refused the request")
    blocks = result.get("content") or []
    text = "\n".join(as_text(mapping(block).get("text", "")) for block in blocks)
    if result.get("isError"):
        raise ValueError(text)
    forms = [decoded(text), result.get("structuredContent"), blocks, result]
    return [
        ToolCall(call.name, call.arguments, one, None, True) for one in forms if one is not None
    ]


def _connect(project: Project, server: McpServerSettings, stack: ExitStack) -> Connection:
    if server.url:
        client = stack.enter_context(httpx2.Client(timeout=project.config().timeout))
        transport = _HttpTransport(client, server.url)
        return Connection(transport.send, transport)
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        server.command or [], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, cwd=project.root
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return Connection.to(process)


class _HttpTransport:
    """MCP's streamable HTTP: each message is a POST, answered with JSON or a stream of events."""

    def __init__(self, client: httpx2.Client, url: str) -> None:
        self._client, self._url = client, url
        self._headers = {"Accept": "application/json, text/event-stream"}
        self._replies: deque[str] = deque()

    def send(self, message: dict[str, Json]) -> None:
        params = mapping(message.get("params"))
        version = mapping(params.get("_meta")).get("io.modelcontextprotocol/protocolVersion")
        named = {
            "Mcp-Method": message.get("method"),
            "Mcp-Name": params.get("name"),
            "MCP-Protocol-Version": version,
        }
        headers = self._headers | {name: value for name, value in named.items() if value}
        reply = self._client.post(self._url, json=message, headers=headers)
        if session := reply.headers.get("Mcp-Session-Id"):
            self._headers["Mcp-Session-Id"] = session
        if "event-stream" in reply.headers.get("Content-Type", ""):
            lines = reply.text.replace("\r", "").split("\n")
            self._replies += (line[5:] for line in lines if line.startswith("data:"))
        elif reply.is_success or "jsonrpc" in mapping(decoded(reply.text)):
            self._replies.append(reply.text)
        else:
            reply.raise_for_status()
        for one in self._replies if message.get("method") == "initialize" else ():
            if agreed := mapping(mapping(decoded(one.strip())).get("result")).get(
                "protocolVersion"
            ):
                self._headers["MCP-Protocol-Version"] = as_text(agreed)

    def __iter__(self) -> Iterator[str]:
        while self._replies:
            yield self._replies.popleft()
