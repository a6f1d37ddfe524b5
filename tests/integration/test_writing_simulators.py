"""`afterrun tools write` with a scripted model, and the same loop over MCP."""

import asyncio
import json
import os
import sys

import pytest
from mcp import Client, StdioServerParameters

import afterrun
from helpers import listening
from recorded import load
from scripted_model import says, sent

RIGHT = """
from __future__ import annotations

from typing import Any

import afterrun


class Stacks:
    tools: set[str] = {"calc"}

    def recover_seed(self, history, calls, context) -> Any:
        seed, used = {}, set()
        for call in calls:
            name = call.arguments["stack"]
            if call.arguments["code"] == "show" and name not in used:
                seed[name] = {"items": [int(word) for word in call.result.strip("<>").split()]}
            used.add(name)
        return {"stacks": seed}

    def start(self, seed, context):
        self.tables = afterrun.TrackedTables(seed)

    def call(self, call):
        name, code = call.arguments["stack"], call.arguments["code"]
        stack = self.tables.get("stacks", name)
        if stack is None:
            raise afterrun.Unknown("that stack was never shown")
        items = stack["items"]
        if code != "show":
            items = [*items[:-2], items[-2] - items[-1]] if code == "sub" else [*items, int(code)]
            self.tables.put(call, "stacks", name, {"items": items})
        return afterrun.Answer("<" + " ".join(map(str, items)) + ">")

    def observe(self, call):
        self.call(call)

    def outcome(self):
        return self.tables.outcome()
"""
BACKWARDS = RIGHT.replace("items[-2] - items[-1]", "items[-1] - items[-2]")
PARROT = """
import afterrun

class Parrot:
    tools = {"calc"}
    def recover_seed(self, history, calls, context):
        return [call.result for call in calls]
    def start(self, seed, context):
        self.results = seed
    def call(self, call):
        return afterrun.Answer(self.results[call.step])
    def observe(self, call):
        pass
    def outcome(self):
        return afterrun.TrackedTables().outcome()
"""
FORGETFUL = RIGHT.replace("self.tables.outcome()", "afterrun.TrackedTables().outcome()")


def conversation(number):
    stack, first = f"stack-{number}-", 100 + number
    steps = [("show", f"<{first}>"), ("7", f"<{first} 7>"), ("sub", f"<{first - 7}>")]
    return [("calc", {"stack": stack, "code": code}, shown) for code, shown in steps]


@pytest.fixture
def stacks(project):
    project.write("afterrun.yaml", {})
    load(project, {number: conversation(number) for number in range(9)})
    return project


def write(project, *codes, status=0):
    """Run `tools write` with a model that gives these replies, and return what it was sent too."""
    replies = iter(codes)
    with listening(lambda post: says(f"Here:\n```python\n{next(replies)}\n```")) as model:
        project.write("afterrun.yaml", {"judges": {"model": "scripted", "base_url": model.url}})
        written = project.json("tools", "write", "--rounds", len(codes), status=status)
    return written, [json.dumps(sent(post)["messages"]) for post in model.posts]


def test_misses_are_fed_back_and_the_right_simulator_serves_tasks_made_before_it(stacks):
    [promoted] = stacks.json("promote", "run-0.", "--unchanged")
    stacks.write("evals/tools.py", "# Mine.\nSIMULATORS = {}\n")
    written, prompts = write(stacks, BACKWARDS, RIGHT, RIGHT)
    assert (written["kept"], written["rounds"], written["calls"], written["wrong"]) == (
        True,
        2,
        9,
        0,
    )
    seen = [sum(f"stack-{number}-" in prompt for number in range(9)) for prompt in prompts]
    assert seen == [3, 6] and "and really" in prompts[1]
    assert (stacks.root / "evals/tools.py").read_text().startswith("# Mine.\n")
    environment = afterrun.load_task(promoted["path"]).environment()
    assert environment.call("calc", {"stack": "stack-0-", "code": "5"}).result == "<100 5>"
    assert environment.outcome.value("stacks.stack-0-.items") == [100, 5]
    assert "under `seeds.stacks`" in stacks.error("twin", promoted["task"])
    assert "already answers calc" in stacks.error("tools", "write", "calc")


def test_a_recorded_run_still_replays_where_the_simulator_cannot_tell(project):
    load(project, {0: conversation(0)[1:]})
    project.write("evals/tools.py", RIGHT + 'SIMULATORS = {"stacks": Stacks}')
    [promoted] = project.json("promote", "run-0.", "--unchanged")
    environment = afterrun.load_task(promoted["path"]).environment()
    pushed, again = (environment.call("calc", {"stack": "stack-0-", "code": "7"}) for _ in "12")
    assert (pushed.result, pushed.source, again.source) == ("<100 7>", "recorded", "gap")
    with pytest.raises(afterrun.Unknown, match="never shown"):
        environment.outcome.value("stacks")


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (BACKWARDS, "and really"),
        (PARROT, "may only repeat recordings"),
        (FORGETFUL, "Keep all state in TrackedTables"),
        (RIGHT + "\nimport os\nopen('x')", "`open` is not defined"),
        (RIGHT + "\nwhile True: pass", "it ran for over"),
    ],
    ids=["wrong", "parrot", "hidden state", "import", "endless"],
)
def test_a_simulator_that_falls_short_is_not_kept(stacks, code, reason):
    with listening(lambda post: says(code)) as model:
        limit = {"timeout": 3} if "while True" in code else {}
        stacks.write("afterrun.yaml", limit | {"judges": {"base_url": model.url}})
        said = stacks.run("tools", "write", "calc", "--model", "m", "--rounds", 1, status=1).stdout
    assert reason in said and not (stacks.root / "evals/tools.py").exists()


def test_a_coding_agent_gets_the_same_loop_and_cannot_fit_the_held_out_calls(stacks):
    async def session():
        words = ["-m", "afterrun", "mcp"]
        started = StdioServerParameters(
            command=sys.executable, args=words, cwd=stacks.root, env=dict(os.environ)
        )
        async with Client(started) as client:

            async def ask(tool, **arguments):
                result = await client.call_tool(tool, {"tools": ["calc"], **arguments})
                return json.loads(result.content[0].text)

            brief, tried = await ask("simulator_brief"), await ask("try_simulator", code=BACKWARDS)
            assert "TrackedTables" in brief["instructions"] and not tried["ready"]
            told = json.dumps([brief, tried])
            seen = [f"stack-{number}-" for number in range(9) if f"stack-{number}-" in told]
            fitted = RIGHT.replace('if code == "sub"', f'if code == "sub" and name in {seen}')
            fitted = fitted.replace("[*items, int(code)]", "[*items, 7]")
            assert (await ask("try_simulator", code=fitted))["ready"]
            refused = await ask("keep_simulator", code=fitted)
            assert not refused["kept"] and "held out" in refused["reason"]
            assert "stack-" not in refused["reason"]
            assert (await ask("keep_simulator", code=RIGHT))["kept"]

    asyncio.run(session())
    [check] = stacks.json("tools", "check")
    assert (check["exact"], check["calls"]) == (1, 27)


def test_it_says_what_is_missing(project):
    project.write("afterrun.yaml", {})
    load(project, {number: conversation(number) for number in range(2)})
    assert "tools learn" in project.error("tools", "write")
    assert "Did you mean calc?" in project.error("tools", "write", "calk")
    assert "only 2 different conversations" in project.error("tools", "write", "calc")
    load(project, {2: conversation(2)})
    assert "no model is set" in project.error("tools", "write", "calc")
