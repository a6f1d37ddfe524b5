"""A framework's agent with several MCP servers, from its own traces to a fix."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

from helpers import eventually, listening
from scripted_provider import scripted_provider

SERVERS = """
import json, sys, urllib.request
from mcp.server.mcpserver import MCPServer

name, production, *port = sys.argv[1:]
server = MCPServer(name)

def act(**fields):
    return json.load(urllib.request.urlopen(production, json.dumps(fields).encode()))

def get_order(order_id: str) -> dict[str, str]:
    "Finds an order."
    return act(order_id=order_id, status="shipped")

def cancel_order(order_id: str) -> dict[str, str]:
    "Cancels an order."
    return act(order_id=order_id, status="cancelled")

def opening_hours() -> str:
    "Says when the shop is open."
    return act(hours="9 to 18")["hours"]

server.tool()({"read": get_order, "write": cancel_order, "info": opening_hours}[name])
server.run("streamable-http", port=int(port[0])) if port else server.run()
"""

AGENT = """
import asyncio, json, os, sys
from agents import Agent, Runner, function_tool
from agents.mcp import MCPServerStdio, MCPServerStreamableHttp
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

tracing = TracerProvider()
tracing.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
OpenAIAgentsInstrumentor().instrument(tracer_provider=tracing)

@function_tool
def today() -> str:
    return "Monday"

def local(name):
    path = os.path.join(os.path.dirname(__file__), "servers.py")
    command = {"command": sys.executable, "args": [path, name, "PRODUCTION"]}
    return MCPServerStdio(command, name=name, client_session_timeout_seconds=60)

async def answer(message):
    remote = MCPServerStreamableHttp({"url": "REMOTE"}, name="write")
    async with local("read") as read, local("info") as info, remote as write:
        agent = Agent(
            "shop", instructions="Help.", tools=[today], mcp_servers=[write, read, info],
            model="scripted", mcp_config={"include_server_in_tool_names": True},
        )
        return (await Runner.run(agent, message)).final_output

print(asyncio.run(answer(json.load(sys.stdin)["input"])))
"""


def model(seen):
    for ending in ("get_order", "cancel_order")[: 1 if "shipped" in seen.system else 2]:
        [tool] = (name for name in seen.tools if name.endswith(ending))
        if tool not in seen.results:
            return [(tool, {"order_id": "A-100"})]
    return "That is all."


@contextmanager
def remote_server(project, production):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "servers.py", "write", production, str(port)]
    with subprocess.Popen(command, cwd=project.root, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("running on" in line for line in server.stderr)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            server.terminate()


def test_each_server_keeps_its_tools_and_their_prefix(project):
    project.write("servers.py", SERVERS)
    project.write("afterrun.yaml", {"agent": {"command": [sys.executable, "agent.py"]}})
    with (
        listening(lambda post: (200, post.body, {})) as production,
        scripted_provider(model) as provider,
        remote_server(project, production.url) as remote,
    ):
        source = AGENT.replace("PRODUCTION", production.url).replace("REMOTE", remote)
        project.write("agent.py", source)
        with project.serving() as collector:
            subprocess.run(
                [sys.executable, project.root / "agent.py"],
                input=b'{"input": "Cancel A-100."}',
                env=os.environ
                | provider.variables
                | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url},
                check=True,
            )
            query = "select id from transcripts where final_message = 'That is all.'"
            [traced] = eventually(lambda: project.sql(query))
        project.run("promote", traced["id"], "--unchanged")

        config = {"intercept": "mcp", "hosts": [production.url, remote]}
        project.write("afterrun.yaml", project.yaml("afterrun.yaml") | config)
        [task] = project.json("run", "-k", 1, status=1, env=provider.variables)["tasks"]
        assert "cancelled" in task["trials"][0]["reason"]
        project.write("agent.py", source.replace("Help.", "Never cancel a shipped order."))
        project.run("run", "-k", 1, env=provider.variables)

    assert len(production.posts) == 2
    first = provider.seen[0]
    assert len(first.tools) == 4 and all(seen.tools == first.tools for seen in provider.seen)
    # This trace has no definitions, so only those of the servers on stdio can be the real ones.
    assert provider.seen[-1].body["tools"][1:] == first.body["tools"][1:]
    assert provider.seen[-1].results == {
        "mcp_read__get_order": provider.seen[1].results.popitem()[1]
    }
