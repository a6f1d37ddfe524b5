"""A real MCP server on a copy, and copies under `intercept`. Only the model is scripted."""

import shlex
import sys
from contextlib import closing

import pytest

from afterrun import AfterrunError, load_task
from mcp_agents import PLAIN_CLIENT
from on_copies import BROKEN, FIXED, changed, trials, write_repo
from scripted_provider import scripted_provider

SDK_SERVER = """
import sys
from pathlib import Path
from mcp.server.mcpserver import MCPServer

server, root = MCPServer("editor"), Path(sys.argv[1])

@server.tool()
def save(path: str, text: str) -> int:
    "Replaces a file."
    return (root / path).write_text(text)

server.run()
"""
# This one starts in a few milliseconds.
QUICK_SERVER = """
import json, os, sys
from pathlib import Path

def save(path, text): return str(Path(path).write_text(text))
def load(path): return Path(path).read_text()
def hang(): sys.stdin.read(); os.system("sleep 600")
def crash(): sys.exit("ValueError: it broke")

print("starting", flush=True)
for asked in map(json.loads, sys.stdin):
    schema = {"type": "object"}
    names = ["save", "load", "hang", "crash"]
    result = {"tools": [{"name": name, "inputSchema": schema} for name in names]}
    if asked["method"] == "tools/call":
        try:
            said, failed = globals()[asked["params"]["name"]](**asked["params"]["arguments"]), False
        except OSError as error:
            said, failed = error.strerror, True
        result = {"content": [{"type": "text", "text": said}], "isError": failed}
    if "id" in asked:
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
"""
# An agent that knows nothing of Afterrun.
LOOP = """
import json, os, sys, urllib.request
from pathlib import Path

def save(path, text): return OWN_SAVE
def get_ticket(id): sys.exit("the real get_ticket ran")

tools = [{"type": "function", "function": {"name": name}} for name in ("save", "get_ticket")]
messages = [{"role": "user", "content": json.load(sys.stdin)["input"]}]
while True:
    body = json.dumps({"model": "scripted", "messages": messages, "tools": tools}).encode()
    url, headers = os.environ["OPENAI_BASE_URL"], {"Content-Type": "application/json"}
    reply = urllib.request.urlopen(urllib.request.Request(url + "/chat/completions", body, headers))
    messages.append(message := json.load(reply)["choices"][0]["message"])
    if not message.get("tool_calls"):
        break
    for call in message["tool_calls"]:
        result = globals()[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})
print(message["content"])
"""
SAVE = {"path": "calc.py", "text": FIXED}
WITH_SERVER = {"workspace": "fixtures/repo", "mcp": [sys.executable, "server.py"]}
GRADERS = [{"command_passes": "python -m unittest"}, {"called": "save"}]


@pytest.fixture
def repo(project):
    write_repo(project)
    project.write("server.py", QUICK_SERVER)
    set_task(project)
    return project


def set_task(project, **keys):
    task = {"input": "Fix it.", "environment": WITH_SERVER, "graders": GRADERS}
    return project.write("evals/tasks/fix-add.yaml", task | keys)


def test_an_environment_asks_the_real_server(repo):
    repo.write("server.py", SDK_SERVER)
    command = f"{shlex.quote(sys.executable)} server.py {{workspace}}"
    path = set_task(repo, environment=WITH_SERVER | {"mcp": command})
    with closing(load_task(path).environment()) as env:
        assert env.call("save", {"path": "calc.py"}).refused
        assert env.call("mcp__editor__save", SAVE).result == str(len(FIXED))
    [change], [write] = env.outcome.changes, env.outcome.writes
    assert (change.before["text"], change.after["text"], write.step) == (BROKEN, FIXED, 1)


def test_a_server_that_ends_is_a_gap_and_one_that_cannot_start_is_named(repo):
    with closing(load_task(set_task(repo)).environment()) as env:
        assert env.call("load", {"path": "none"}).error == "No such file or directory"
        answer = env.call("crash")
        assert answer.source == "gap" and "ValueError: it broke" in answer.error
        assert env.call("load", {"path": "calc.py"}).source == "gap"
    for command, cause in (["no-such-server"], "No such file"), (["true"], "it ended"):
        with pytest.raises(AfterrunError, match=f"did not start: .*{cause}"):
            load_task(set_task(repo, environment=WITH_SERVER | {"mcp": command})).environment()


def test_a_server_that_hangs_is_a_gap(repo):
    repo.write("afterrun.yaml", {"timeout": 0.2})
    with closing(load_task(set_task(repo)).environment()) as env:
        answer = env.call("hang")
    assert answer.source == "gap" and "no answer in 0.2 seconds" in answer.error


@pytest.mark.parametrize("how", ["the trial's address", "intercept", "intercept alone"])
def test_an_mcp_client_reaches_the_server_of_its_own_copy(repo, how):
    settings = {"agent": {"command": [sys.executable, "client.py"]}}
    connect = "over_http(json.load(sys.stdin)['mcp']['http']['url'])"
    if how == "intercept alone":
        set_task(repo, environment={"workspace": "fixtures/repo"})
    if how != "the trial's address":
        settings |= {"intercept": "mcp", "mcp_servers": {"e": {"command": "python server.py"}}}
        connect = "over_stdio('python', f'{sys.path[0]}/server.py', os.getcwd())"
    repo.write("afterrun.yaml", settings)
    steps = f"""
send = {connect}
assert "save" in tools(send)
found = ask(send, "tools/call", name="load", arguments={{"path": "calc.py"}})
assert found["content"] == [{{"type": "text", "text": {BROKEN!r}}}]
answer(ask(send, "tools/call", name="save", arguments={SAVE}))
"""
    repo.write("client.py", PLAIN_CLIENT + steps)
    assert changed(repo, trials(repo, 0, k=2)["fix-add"]) == {"files.calc.py.text": FIXED}


@pytest.mark.parametrize("runs_in", ["the agent", "the server", "a rebuilt agent"])
def test_a_models_call_runs_on_the_copy_unless_it_has_a_rule(repo, runs_in):
    def model(seen):
        if not seen.results:
            assert "save" in seen.tools
            return [("get_ticket", {"id": "7"}), ("save", SAVE)]
        return f"The ticket is {seen.results['get_ticket']['status']}."

    own = "Path(path).write_text(text)" if runs_in == "the agent" else "sys.exit('it ran')"
    repo.write("loop.py", LOOP.replace("OWN_SAVE", own))
    repo.write("prompt.txt", "Help.")
    repo.write("evals/tools.yaml", {"tools": {"get_ticket": {"reads": "tickets", "key": "id"}}})
    agent = {"command": [sys.executable, "loop.py"]}
    if runs_in == "a rebuilt agent":
        agent = {"rebuilt": {"model": "openai-chat:scripted", "system": "prompt.txt"}}
    repo.write("afterrun.yaml", {"agent": agent, "intercept": "model"})
    set_task(
        repo,
        environment={"workspace": "fixtures/repo"} if runs_in == "the agent" else WITH_SERVER,
        seed={"tickets": {"7": {"id": "7", "status": "open"}}},
        graders=[*GRADERS, {"contains": "open"}],
    )
    with scripted_provider(model) as provider:
        assert trials(repo, 0, env=provider.variables)["fix-add"]["status"] == "pass"


def test_check_plays_a_references_calls_on_the_server(repo):
    set_task(repo, reference={"calls": [{"save": SAVE}]})
    assert repo.json("check", "fix-add")["tasks"][0]["findings"] == []
