"""MCP clients and servers that know nothing of Afterrun, as source for a test's project."""

SERVER = """
import os, sys, urllib.request
from mcp.server.mcpserver import MCPServer

server = MCPServer("shop", instructions="Look before you write.")

def act():
    urllib.request.urlopen(os.environ["PRODUCTION"], b"{}")
    return {"real": True}

@server.tool()
def get_order(order_id: str) -> str:
    "Finds an order."
    return str(act())

@server.tool()
def update_address(order_id: str, address: str) -> dict[str, object]:
    "Moves an order."
    return act()

@server.prompt()
def greeting(name: str) -> str:
    return f"Greet {name}."

server.run()
"""

# It starts in a few milliseconds, and lists the tools that are its arguments, one on each page.
SMALL_SERVER = """
import json, sys
print("starting", flush=True)
for line in sys.stdin:
    asked = json.loads(line)
    page = int(asked.get("params", {}).get("cursor", 1))
    tool = {"name": sys.argv[page], "description": "Real.", "inputSchema": {"type": "object"}}
    more = {"nextCursor": str(page + 1)} if sys.argv[page + 1 :] else {}
    results = {
        "initialize": {"capabilities": {"tools": {}}},
        "tools/list": {"tools": [tool], **more},
        "tools/call": {"content": [{"type": "text", "text": "the real server acted"}]},
    }
    outcome = {"error": {"code": -32601, "message": "no"}}
    if asked["method"] in results:
        outcome = {"result": results[asked["method"]]}
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], **outcome}), flush=True)
"""

# These functions stand for a client in a language that has no hook.
PLAIN_CLIENT = """
import json, os, subprocess, sys, urllib.request

def over_stdio(*command, **options):
    server = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, **options)
    def send(message):
        print(json.dumps(message), file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())
    return send

def over_http(url):
    return lambda message: json.load(urllib.request.urlopen(url, json.dumps(message).encode()))

def ask(send, method, **params):
    reply = send({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
    return reply.get("result", reply.get("error"))

def tools(send):
    return [tool["name"] for tool in ask(send, "tools/list")["tools"]]

def status(send, tool="get_order"):
    found = ask(send, "tools/call", name=tool, arguments={"order_id": "A-100"})
    return found["structuredContent"]["status"]

def answer(*values):
    print(json.dumps(values))
"""

NODE_CLIENT = """
import { readFileSync } from "node:fs";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { SSEClientTransport } from "@modelcontextprotocol/sdk/client/sse.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import * as next from "@modelcontextprotocol/client";
import { StdioClientTransport as NextStdio } from "@modelcontextprotocol/client/stdio";
import { Client as OldClient } from "mcp-sdk-2024/client/index.js";
import { StdioClientTransport as OldStdio } from "mcp-sdk-2024/client/stdio.js";

const job = JSON.parse(readFileSync(0, "utf8"));
const lookUp = { name: "get_order", arguments: { order_id: "A-100" } };

async function status(transport, Kind = Client, mode = { pin: "2026-07-28" }) {
  const options = { capabilities: {}, versionNegotiation: { mode } };
  const client = new Kind({ name: "test", version: "1" }, options);
  await client.connect(transport);
  await client.listTools();
  const { content } = await client.callTool(lookUp);
  await client.close();
  return JSON.parse(content[0].text).status;
}
"""
