"""The TypeScript client as users get it: packed, installed and type-checked."""

import json
import shutil
import subprocess

import pytest

from helpers import NEW, ROOT, link_node_packages, listening
from scripted_model import calls, says, sent

AGENT = """
import { createMCPClient } from "@ai-sdk/mcp";
import { openai } from "@ai-sdk/openai";
import { InMemoryTransport } from "@modelcontextprotocol/sdk/inMemory.js";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { markTools, trial } from "afterrun-sdk";
import { tool, ToolLoopAgent } from "ai";
import { z } from "zod";

const order_id = z.string();
const server = new McpServer({ name: "shop", version: "1" });
server.registerTool("get_order", { inputSchema: { order_id } }, () => process.exit(9));
const [near, far] = InMemoryTransport.createLinkedPair();
await server.connect(far);
const served = await (await createMCPClient({ transport: near })).tools();

const agent = new ToolLoopAgent({
  model: openai.chat("scripted"),
  tools: Object.freeze({
    ...served,
    update_address: tool({
      inputSchema: z.object({ order_id, address: z.string() }),
      execute: async (): Promise<{ ok: boolean }> => process.exit(9),
    }),
    count: tool({
      inputSchema: z.object({}),
      async *execute(_, { toolCallId }) {
        yield* ["counting", `counted ${toolCallId}`];
      },
    }),
  }),
});
markTools(agent);
await trial(async (prompt) => (await agent.generate({ prompt })).text);
"""
TYPES = """
import { markTools, tool as mark, type Turn } from "afterrun-sdk";

const tools = markTools({ add: { execute: async ({ n }: { n: number }) => n + 1 } });
const sum: Promise<number> = tools.add.execute({ n: 1 });
// @ts-expect-error: the tool's own types are kept
tools.add.execute({ n: "1" });
const look = mark("look", async ({ id }: { id: string }) => id.length);
// @ts-expect-error: so are those of a single tool
const wrong: Promise<string> = look({ id: "A" });
export const now = (turn: Turn): string | null => turn.now;
sum.then((n) => console.log(n, markTools(tools) === tools));
"""


def run(folder, *command):
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout.strip()


@pytest.fixture
def installed(example, tmp_path_factory):
    """A project with the packed client and the tests' own packages."""
    source = tmp_path_factory.mktemp("client")
    link_node_packages(source)
    left_out = shutil.ignore_patterns("node_modules", "dist")
    shutil.copytree(ROOT / "afterrun/sdk/typescript", source, dirs_exist_ok=True, ignore=left_out)
    tarball = source / run(source, "npm", "pack", "--silent")
    example.write("package.json", {"type": "module"})
    run(example.root, "npm", "install", "--offline", "--no-audit", tarball)
    for package in (source / "node_modules").glob("[!.]*"):
        (example.root / "node_modules" / package.name).symlink_to(package.resolve())
    return example


def test_the_packed_client(installed):
    package = installed.root / "node_modules/afterrun-sdk"
    assert "dependencies" not in json.loads((package / "package.json").read_text())
    copy = (ROOT / "examples/node/afterrun.mjs").read_text()
    assert copy == (package / "dist/afterrun.mjs").read_text(), "run `npm run example`"

    files = {"agent.mts": AGENT, "types.mts": TYPES, "types.cts": TYPES}
    for name, text in files.items():
        installed.write(name, text)
    flags = "--strict --skipLibCheck --target es2022 --module node16 --types node".split()
    run(installed.root, "node", "node_modules/typescript/bin/tsc", *flags, *files)
    assert {run(installed.root, "node", file) for file in ("types.mjs", "types.cjs")} == {"2 true"}

    replies = [
        *(calls("get_order", {"order_id": key}) for key in ("Z-9", "A-100")),
        calls("update_address", {"order_id": "A-100", "address": NEW}),
        calls("count", {}),
        says("Done."),
    ]
    settings = {"agent": {"command": ["node", "agent.mjs"]}, "unwrapped": ["count"]}
    installed.write("afterrun.yaml", settings)
    with listening(lambda post: replies.pop(0)) as model:
        provider = {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "scripted"}
        report = installed.json("run", "change-address-pending", "-k", 1, env=provider)
    assert report["tasks"][0]["trials"][0]["status"] == "pass"
    refusal, order, change, count = (sent(p)["messages"][-1]["content"] for p in model.posts[1:])
    assert "order not found" in refusal and "pending" in order and NEW in change
    assert count == "counted c"
