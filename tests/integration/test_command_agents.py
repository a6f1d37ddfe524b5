"""Agents that are commands, with their tools over HTTP or MCP."""

import json
import os
import shutil
import sys

import pytest

from helpers import NEW, OLD, ROOT, conversation, listening, request, update_address

PENDING = "change-address-pending"


@pytest.fixture
def node(project):
    if not shutil.which("node"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs node")
    shutil.copytree(ROOT / "examples/node", project.root, dirs_exist_ok=True)
    return project


def use(project, *command, **config):
    project.write("afterrun.yaml", {"agent": {"command": command}} | config)


def trials(project, *words, status=0, **options):
    report = project.json("run", *words, "-k", 1, status=status, **options)
    return {task["task"]: task["trials"][0] for task in report["tasks"]}


def answer_of(project, trial):
    return project.json("show", trial["transcript"])["final_message"]


def test_the_node_example_passes_and_its_careless_self_fails(node):
    assert [trial["status"] for trial in trials(node).values()] == ["pass", "pass"]
    use(node, "node", "agent.mjs", "--careless")
    assert [trial["status"] for trial in trials(node, status=1).values()] == ["pass", "fail"]


def test_the_node_wrapper_tells_refusals_outages_and_crashes_apart(node):
    agent = """
        import { tool, trial, ToolError } from "./afterrun.mjs";
        const look = tool("get_order", () => "production"), add = tool("add", ({ n }) => n + 1);
        setInterval(() => {}, 1000);
        await trial(async (input) => {
          console.log("noise");
          if (input === "down") throw new Error("busy", { cause: { status: 429 } });
          if (input === "bug") throw new Error("oops");
          const refusal = await look({ order_id: "Z-9" }).catch((error) => error);
          return `${refusal instanceof ToolError} ${refusal.message} ${await add({ n: 1 })}`;
        });
        """
    node.write("agent.mjs", agent)
    rules = node.yaml("evals/tools.yaml")
    node.write("evals/tools.yaml", rules | {"tools": rules["tools"] | {"add": {"real": True}}})
    for name in ("down", "bug", "fine"):
        node.write(f"evals/tasks/{name}.yaml", {"input": name, "graders": [{"max_calls": 2}]})
    ended = trials(node, "down", "bug", "fine", status=1)
    assert [trial["status"] for trial in ended.values()] == ["error", "fail", "pass"]
    assert "not available: Error: busy" in ended["down"]["reason"]
    assert "oops" in ended["bug"]["reason"]
    assert answer_of(node, ended["fine"]) == "true order not found 2"


def test_a_command_gets_each_turn_and_finds_the_projects_files(example):
    script = '#!/bin/sh\n[ -f "${1#--rules=}" ] && [ "$2" = evals ] && [ -z "$(ls)" ] && cat\n'
    example.write("bin/agent", script).chmod(0o755)
    use(example, "bin/agent", "--rules=evals/tools.yaml", "evals")
    task = example.yaml(f"evals/tasks/{PENDING}.yaml")
    task |= {"turns": ["Já?"], "context": {"user_id": "u"}, "graders": ["unchanged"]}
    example.write("evals/tasks/t.yaml", task)
    job = json.loads(answer_of(example, trials(example, "t")["t"]))
    assert job.keys() == {"input", "history", "context", "now", "mcp"}
    assert (job["input"], job["context"]) == ("Já?", {"user_id": "u"})
    asked, answered = (message["content"] for message in job["history"])
    assert asked == json.loads(answered)["input"] == task["input"]


def test_a_command_that_ends_without_a_cause_may_have_met_an_outage(example):
    ask = "import os, urllib.request as r; r.urlopen(os.environ['ANTHROPIC_BASE_URL'], b''); "
    with listening(lambda post: (200, {}, {})) as provider:
        example.write(".env", f"ANTHROPIC_BASE_URL={provider.url}")
        use(example, sys.executable, "-c", ask + "exit('Sorry.')")
        assert "provider was the cause" in trials(example, PENDING, status=2)[PENDING]["reason"]
        for code in (ask + "exit('TypeError: no order')", "exit('Sorry, before any request.')"):
            use(example, sys.executable, "-c", code)
            assert trials(example, PENDING, status=1)[PENDING]["status"] == "fail"


def test_a_command_that_never_answers_runs_out_of_time(example):
    use(example, "sleep", "600", timeout=0.2)
    trial = trials(example, PENDING, status=1)[PENDING]
    assert trial["reason"] == "the agent timed out: no answer in 0.2 seconds"


@pytest.mark.parametrize(
    ("agent", "problem"),
    [
        ({"command": ["no-such-program"]}, "is not in the project or on PATH"),
        ({"command": ["./afterrun.yaml"]}, "is not executable"),
        ({"command": ["sh", "agnet.sh"]}, "there is no agnet.sh"),
        ({"command": ["./no-interpreter"]}, "its #! line"),
        ({"command": ["sh", "-c", "no-such-program"]}, "not found"),
        ({"command": "node agent.js"}, "agent.command: expected list"),
        ({"comand": ["node"]}, "Did you mean command?"),
        ({"command": []}, "write one of"),
    ],
)
def test_a_command_that_cannot_start_is_bad_usage(example, agent, problem):
    example.write("no-interpreter", "#!/no/such/program\n").chmod(0o755)
    example.write("afterrun.yaml", {"agent": agent})
    assert problem in example.error("run", PENDING, "-k", 1)


MCP_AGENT = f"""
import asyncio, json, sys
from mcp import Client, StdioServerParameters

async def main(servers):
    over_stdio = sys.argv[1] == "stdio"
    server = StdioServerParameters(**servers["stdio"]) if over_stdio else servers["http"]["url"]
    async with Client(server, mode="legacy") as client:
        before = await client.call_tool("get_order", {{"order_id": "A-100"}})
    async with Client(server) as client:
        tools = (await client.list_tools()).tools
        missing = await client.call_tool("get_order", {{"order_id": "Z-9"}})
        await client.call_tool("update_address", {{"order_id": "A-100", "address": {NEW!r}}})
    return [
        {{tool.name: [tool.description, tool.input_schema] for tool in tools}},
        before.structured_content["address"],
        [missing.is_error, missing.content[0].text],
    ]

print(json.dumps(asyncio.run(main(json.load(sys.stdin)["mcp"]))))
"""


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_official_mcp_client_reaches_the_environment(example, transport):
    example.write("agent.py", MCP_AGENT)
    use(example, sys.executable, "agent.py", transport)
    schema = {"type": "object", "properties": {"order_id": {"type": "string", "minLength": 3}}}
    tools = [{"name": "get_order", "description": "Finds it.", "parameters": schema}]
    example.write("evals/harnesses/shop.yaml", {"tools": [*tools, {"name": "update_address"}]})
    path = f"evals/tasks/{PENDING}.yaml"
    example.write(path, example.yaml(path) | {"harness": "shop"})
    listed, address, refusal = json.loads(answer_of(example, trials(example, PENDING)[PENDING]))
    worked_out = {name: {"type": "string"} for name in ("order_id", "address")}
    assert listed == {
        "get_order": ["Finds it.", schema],
        "update_address": [None, {"type": "object", "properties": worked_out}],
    }
    assert (address, refusal) == (OLD, [True, "order not found"])


def test_tools_that_we_cannot_list_are_not_the_agents_failure(example):
    listing = "import os, urllib.request as r; r.urlopen(os.environ['AFTERRUN_TRIAL_URL']+'/tools')"
    use(example, sys.executable, "-c", listing)
    example.write("evals/tasks/t.yaml", {"input": "Oi", "harness": "gone"})
    trial = trials(example, "t", status=2)["t"]
    assert trial["status"] == "error" and "no evals/harnesses/gone.yaml" in trial["reason"]


def test_a_tool_that_its_spans_show_running_outside_stops_the_run(example):
    spans = json.dumps(request(*conversation(update_address())))
    code = f"""
        import os, urllib.request as web
        url = os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"]
        web.urlopen(web.Request(url, {spans!r}.encode(), {{"Content-Type": "application/json"}}))
        """
    example.write("agent.py", code)
    example.write("afterrun.yaml", {"agent": {"command": [sys.executable, "agent.py"]}})
    assert "update_address ran outside" in example.error("run", "-k", 1)
