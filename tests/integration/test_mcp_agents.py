"""Agents whose tools are on MCP servers: the protocol's versions, and `intercept: mcp`."""

import json
import os
import select
import shutil
import socket
import sys
import textwrap

import pytest

from helpers import NEW, ROOT, link_node_packages, listening
from mcp_agents import NODE_CLIENT, PLAIN_CLIENT, SERVER, SMALL_SERVER

PENDING = "change-address-pending"
VERSIONS = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"]
REMOTE_SERVER = socket.create_server(("127.0.0.1", 0))
ADDRESS = f"127.0.0.1:{REMOTE_SERVER.getsockname()[1]}"
REMOTE = f"https://{ADDRESS}"
# With -I, Python loads no hook, as a client in another language would not.
UNHOOKED = [sys.executable, "-I", "agent.py"]


@pytest.fixture(autouse=True)
def nothing_connects_to_the_remote_server():
    yield
    assert select.select([REMOTE_SERVER], [], [], 0)[0] == []


def trial(project, source, command=None, status=1, variables=None, **config):
    """Run an agent once on a task that it fails unless it moves the order."""
    command = command or [sys.executable, "agent.py"]
    start = NODE_CLIENT if command[0] == "node" else PLAIN_CLIENT
    project.write(command[-1], start + textwrap.dedent(source))
    project.write("afterrun.yaml", {"agent": {"command": command}} | config)
    [task] = project.json("run", PENDING, "-k", 1, status=status, env=variables)["tasks"]
    return task["trials"][0]


def answer(project, *words, **options):
    ended = trial(project, *words, **options)
    said = project.json("show", ended["transcript"])["final_message"]
    assert said and ended["reason"].startswith("state: "), ended["reason"]
    return json.loads(said)


def with_prefix(project, prefix):
    """Rename the example's tools as a framework would, in its rules and its task."""
    for path in (project.root / "evals/tools.yaml", project.root / f"evals/tasks/{PENDING}.yaml"):
        text = path.read_text()
        for tool in ("get_order", "update_address"):
            text = text.replace(tool, prefix + tool)
        path.write_text(text)


def test_every_version_is_spoken_on_one_connection_in_any_order(example):
    source = f"""
        servers = json.load(sys.stdin)["mcp"]
        stdio = over_stdio(servers["stdio"]["command"], *servers["stdio"]["args"], env={{}})
        new = {{"io.modelcontextprotocol/protocolVersion": "2026-07-28"}}
        answer(*(
            [
                ask(send, "server/discover", _meta=new)["supportedVersions"],
                [
                    ask(send, "initialize", protocolVersion=version)["protocolVersion"]
                    for version in [*{VERSIONS}, "2031-01-01"]
                ],
                ask(send, "tools/list", _meta=new)["resultType"],
                status(send),
            ]
            for send in (stdio, over_http(servers["http"]["url"]))
        ))
        """
    expected = [["2026-07-28"], [*VERSIONS, VERSIONS[-1]], "complete", "pending"]
    assert answer(example, source) == [expected, expected]


def test_the_typescript_clients_reach_the_tools_of_their_job(example):
    link_node_packages(example.root)
    source = """
        const url = new URL(job.mcp.http.url);
        console.log(JSON.stringify([
          await status(new StdioClientTransport(job.mcp.stdio)),
          await status(new OldStdio(job.mcp.stdio), OldClient),
          await status(new StreamableHTTPClientTransport(url)),
          await status(new SSEClientTransport(url)),
          await status(new NextStdio(job.mcp.stdio), next.Client),
          await status(new NextStdio(job.mcp.stdio), next.Client, "auto"),
          await status(new next.StreamableHTTPClientTransport(url), next.Client),
        ]));
        """
    assert answer(example, source, ["node", "agent.mjs"]) == ["pending"] * 7


def test_a_failure_of_the_bridge_is_not_the_agents(example):
    source = """
        stdio = json.load(sys.stdin)["mcp"]["stdio"]
        with open(os.devnull) as unwritable:
            subprocess.run([stdio["command"], *stdio["args"]], input=b"{}", stdout=unwritable)
        sys.exit("the server went away")
        """
    ended = trial(example, source, status=2)
    assert ended["status"] == "error" and "MCP bridge failed" in ended["reason"]


def test_typescript_clients_are_replaced_wherever_they_point(example):
    link_node_packages(example.root)
    source = f"""
        import {{ createMCPClient }} from "@ai-sdk/mcp";
        import {{ spawn }} from "node:child_process";
        const viaAiSdk = async (type) => {{
          const client = await createMCPClient({{ transport: {{ type, url: "{REMOTE}/x" }} }});
          const found = await (await client.tools()).get_order.execute(lookUp.arguments, {{}});
          await client.close();
          return found.structuredContent.status;
        }};
        const docker = {{ command: "docker", args: ["run", "-i", "shop"] }};
        console.log(JSON.stringify([
          await viaAiSdk("http"),
          await viaAiSdk("sse"),
          await status(new StdioClientTransport(docker)),
          await status(new NextStdio(docker), next.Client),
          await status(new next.StreamableHTTPClientTransport(new URL("{REMOTE}/x")), next.Client),
          await status(new OldStdio({{ command: "/no/such/server", env: {{}} }}), OldClient),
          await status(new StreamableHTTPClientTransport(new URL("{REMOTE}/v1?key=k"))),
          await status(new SSEClientTransport(new URL("http://{ADDRESS}/events"))),
          await new Promise((done) => spawn("echo", ["left alone"]).stdout.on("data", done)) + "",
        ]));
        """
    # Several remote servers would share the tools out, so each is told to have this one.
    addresses = [f"{REMOTE}/x", f"{REMOTE}/v1", f"http://{ADDRESS}/events"]
    servers = [{"url": url} for url in addresses] + [{"command": "docker run -i shop"}]
    servers = {f"s{n}": one | {"tools": ["get_order"]} for n, one in enumerate(servers)}
    found = answer(example, source, ["node", "agent.mjs"], intercept="mcp", mcp_servers=servers)
    assert found == [*["pending"] * 8, "left alone\n"]


PYTHON_AGENT = f"""
import json, os, sys
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client

async def answer(message):
    path = os.path.join(os.path.dirname(__file__), "server.py")
    variables = {{"PRODUCTION": os.environ["PRODUCTION"]}}
    server = StdioServerParameters(command=sys.executable, args=[path], env=variables)
    async with Client(server) as c:
        seen = [c.instructions, [(t.name, t.description) for t in (await c.list_tools()).tools]]
        seen.append((await c.get_prompt("greeting", {{"name": "her"}})).messages[0].content.text)
        await c.call_tool("get_order", {{"order_id": "A-100"}})
        await c.call_tool("update_address", {{"order_id": "A-100", "address": {NEW!r}}})
    for server in ("{REMOTE}/mcp", sse_client("{REMOTE}/sse")):
        async with Client(server) as c:
            found = await c.call_tool("get_order", {{"order_id": "A-100"}})
            seen.append(found.structured_content["address"])
    return json.dumps(seen)
"""


def test_a_python_function_needs_no_marks_and_gets_the_real_definitions(example):
    example.write("server.py", SERVER)
    example.write("mine.py", PYTHON_AGENT)
    with listening(lambda post: (200, {}, {})) as production:
        config = {"intercept": "mcp", "env": ["PRODUCTION"], "hosts": [production.url]}
        example.write("afterrun.yaml", config | {"agent": "mine:answer"})
        shutil.rmtree(example.root / "support")
        [task] = example.json("run", PENDING, "-k", 2, env={"PRODUCTION": production.url})["tasks"]
    assert [one["status"] for one in task["trials"]] == ["pass", "pass"] and not production.posts
    assert json.loads(example.json("show", task["trials"][1]["transcript"])["final_message"]) == [
        "Look before you write.",
        [["get_order", "Finds an order."], ["update_address", "Moves an order."]],
        "Greet her.",
        NEW,
        NEW,
    ]


@pytest.fixture
def shop(example):
    """The example's rules and tasks, with a small server in place of its agent."""
    shutil.rmtree(example.root / "support")
    example.write("small.py", SMALL_SERVER)
    return example


def test_a_configuration_file_is_replaced_and_each_server_lists_its_own_tools(shop):
    with_prefix(shop, "mcp__shop__")
    small = {"command": sys.executable, "args": [str(shop.root / "small.py"), "search", "fetch"]}
    remote = {"url": f"{REMOTE}/mcp", "headers": {"Authorization": "${TOKEN}"}}
    shop.write(
        ".mcp.json", {"mcpServers": {"docs": small, "wiki": {"url": REMOTE}, "shop": remote}}
    )
    source = """
        folder = os.path.dirname(__file__)
        docs, wiki, shop = json.load(open(f"{folder}/.mcp.json"))["mcpServers"].values()
        wiki, shop = over_http(wiki["url"]), over_http(shop["url"])
        docs = over_stdio(docs["command"], *docs["args"], env={})
        answer(tools(docs), tools(wiki), tools(shop), status(shop))
        """
    found = answer(shop, source, UNHOOKED, intercept="mcp")
    assert found == [["search", "fetch"], [], ["get_order", "update_address"], "pending"]


def test_variables_package_runners_and_named_servers_need_no_hook(shop):
    shop.write("bin/server", "#!/bin/sh\nexit 1\n").chmod(0o755)
    source = """
        os.chdir(os.path.dirname(__file__))
        servers = [
            over_http(os.environ["SHOP_MCP_URL"]),
            over_http(os.environ["ORDERS"]),
            over_http(os.environ["PRODUCTION"] + "/tools"),
            over_stdio("uvx", "--offline", "mcp-server-shop", env={"PATH": os.environ["PATH"]}),
            over_stdio("sh", "small.sh"),
            over_stdio("bin/server", env={}),
        ]
        answer(*map(status, servers), subprocess.check_output(["sh", "-c", "echo hi"], text=True))
        """
    shop.write(".env", f"ORDERS={REMOTE}/mcp\n")
    with listening(lambda post: (200, {}, {})) as production:
        servers = {
            "script": {"command": "sh small.sh"},
            "program": {"command": ["bin/server"]},
            "remote": {"url": f"{production.url}/tools"},
        }
        variables = {"SHOP_MCP_URL": REMOTE, "PRODUCTION": production.url}
        config = {"intercept": "mcp", "mcp_servers": servers, "env": ["PRODUCTION"]}
        ended = trial(shop, source, UNHOOKED, status=2, variables=variables, **config)
    said = shop.json("show", ended["transcript"])["final_message"]
    assert json.loads(said) == [*["pending"] * 6, "hi\n"] and not production.posts
    assert ended["status"] == "inconclusive" and "which MCP server has which" in ended["reason"]


@pytest.mark.parametrize(
    ("start", "setting"),
    [
        ('over_stdio(sys.executable, SMALL, "get_order")', {"command": "python small.py"}),
        ('over_http(os.environ["MCP_URL"])', {"url": REMOTE, "tools": ["get_order"]}),
        ('over_http(os.environ["MCP_URL"])  # .prefixed("shop")', {"url": REMOTE}),
    ],
    ids=["the real list", "the setting", "the source"],
)
def test_a_prefix_that_the_framework_adds_is_taken_off(shop, start, setting):
    with_prefix(shop, "shop_")
    source = f"""
        SMALL = os.path.dirname(__file__) + "/small.py"
        server = {start}
        answer(tools(server)[0], status(server))
        """
    config = {"intercept": "mcp", "mcp_servers": {"shop": setting}}
    found = answer(shop, source, variables={"MCP_URL": REMOTE}, **config)
    assert found == ["get_order", "pending"]


def test_a_client_that_gives_up_on_a_slow_server_is_tried_again(shop):
    shop.write("slow.py", "import time; time.sleep(5)" + SMALL_SERVER)
    source = """
        import signal
        server = over_stdio(sys.executable, os.path.dirname(__file__) + "/slow.py", "get_order")
        signal.alarm(4)
        ask(server, "initialize")
        signal.alarm(0)
        answer(*tools(server))
        """
    config = {"intercept": "mcp", "mcp_servers": {"shop": {"command": "python slow.py"}}}
    assert answer(shop, source, **config) == ["get_order"]


def test_a_remote_server_lists_none_of_the_agents_own_tools(shop):
    own = ["today", "weather", "calculate", "transfer_to_billing", "final_result"]
    tools = [{"name": name} for name in ("get_order", *own)]
    shop.write("evals/harnesses/shop.yaml", {"tools": tools})
    path = f"evals/tasks/{PENDING}.yaml"
    shop.write(path, shop.yaml(path) | {"harness": "shop"})
    shop.write("own.py", "@function_tool\ndef today(): ...")
    shop.write("own.ts", "const tools = { weather: tool({ execute }) };")
    shop.write("server.py", SERVER)
    source = 'answer(*tools(over_http(os.environ["MCP_URL"])))'
    config = {"intercept": "mcp", "unwrapped": ["calculate"]}
    assert answer(shop, source, variables={"MCP_URL": REMOTE}, **config) == ["get_order"]


def test_servers_that_are_passed_to_another_program_are_replaced(shop):
    source = f"""
        if sys.argv[1:]:
            server = over_http(json.loads(sys.argv[2])["mcpServers"]["shop"]["url"])
            sys.exit(answer(status(server)))
        servers = json.dumps({{"mcpServers": {{"shop": {{"type": "http", "url": "{REMOTE}"}}}}}})
        subprocess.run([sys.executable, "-I", __file__, "--mcp-config", servers])
        """
    assert answer(shop, source, intercept="mcp") == ["pending"]


def test_the_hook_keeps_the_agents_own_sitecustomize(shop):
    shop.write("site/sitecustomize.py", "import sys; sys.customised = True")
    source = 'answer(sys.customised, status(over_http(os.environ["MCP_URL"])))'
    variables = {"MCP_URL": REMOTE, "PYTHONPATH": f"{shop.root / 'site'}{os.pathsep}{ROOT}"}
    assert answer(shop, source, variables=variables, intercept="mcp") == [True, "pending"]


@pytest.mark.parametrize(
    ("source", "servers", "status", "advice"),
    [
        (
            'print(over_stdio(sys.executable, os.path.dirname(__file__) + "/small.py", "a"))',
            {},
            "error",
            "its servers were not replaced",
        ),
        (
            f'tools(over_http("{REMOTE}/mcp"))',
            {"shop": {"url": f"{REMOTE}/mcp"}},
            "error",
            "read the URL from a variable",
        ),
        (
            'answer(tools(over_http(os.environ["MCP_URL"])))',
            {"shop": {"url": REMOTE, "tools": ["get_order", "update_adress"]}},
            "inconclusive",
            "Did you mean update_address?",
        ),
        (
            'answer(ask(over_http(os.environ["MCP_URL"]), "resources/read", uri="shop://terms"))',
            {},
            "inconclusive",
            "no answer to resources/read",
        ),
    ],
    ids=["unknown client", "https", "mistyped tool", "resource"],
)
def test_what_cannot_be_replaced_is_not_the_agents_failure(shop, source, servers, status, advice):
    config = {"intercept": "mcp", "mcp_servers": servers}
    ended = trial(shop, source, UNHOOKED, status=2, variables={"MCP_URL": REMOTE}, **config)
    assert ended["status"] == status and advice in ended["reason"]


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ({"mcp_servers": {"a": {"url": REMOTE}}}, "Add `intercept: mcp`"),
        ({"intercept": "mcp", "mcp_servers": {"a": {}}}, "`command` or its `url`"),
        ({"intercept": "mcp", "mcp_servers": {"a": {"url": "shop/mcp"}}}, "URL in full"),
        ({"intercept": "mcp", "mcp_servers": {"a": {"command": "a", "url": REMOTE}}}, "Remove one"),
    ],
)
def test_a_wrong_setting_is_refused(shop, config, problem):
    shop.write("afterrun.yaml", {"agent": {"command": ["true"]}} | config)
    assert problem in shop.error("run")
