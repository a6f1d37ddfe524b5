"""Tools that answer in text, from import to a graded run."""

import re

import yaml
from text_backends import Bullets, Yaml, play

import afterrun
from recorded import load

AGENT = """
import afterrun

@afterrun.tool
def list_orders(customer_id): ...

@afterrun.tool
def cancel_order(order_id): ...

@afterrun.tool
def create_order(customer_id, product, quantity, recipient): ...

@afterrun.tool
def update_order(order_id, quantity=None, recipient=None): ...

@afterrun.tool
def get_order(order_id): ...

def cancelling(at):
    lines = list_orders("C-310").splitlines()
    cancel_order(int(lines[at].partition("(#")[2][:4]))
    assert "[cancelled]" in list_orders("C-310").splitlines()[at]
    return "Cancelled."

def wrong(message):
    return cancelling(2)

def fixed(message):
    return cancelling(3)
"""


def test_a_changed_agent_runs_against_markdown(project):
    shop, mine = Bullets(0), {"customer_id": "C-310"}
    steps = [("list_orders", mine), ("cancel_order", {"order_id": 7001})]
    runs = {number: play(Bullets, number, 0)[0] for number in range(1, 10)}
    load(project, runs | {0: [(*step, shop.call(*step)) for step in steps]})
    project.write("agent.py", AGENT)
    project.run("tools", "learn")
    assert all(not tool["wrong"] for tool in project.json("tools", "check"))
    project.run("grade")
    [change] = project.json("show", "run-0.")["outcome"]["changes"]
    assert (change["path"], change["after"]) == ("orders.7001.status", "cancelled")
    project.run("promote", "run-0.", "--expect", "orders.7002.status=cancelled")
    project.run("check")
    project.run("run", "-k", 1, "--agent", "agent:wrong", status=1)
    project.run("run", "-k", 1, "--agent", "agent:fixed")


def test_stand_ins_are_laid_out_as_the_tool_would(project):
    name = "Henrietta Okonkwo-Abernathy"

    class Folded(Yaml):
        def one(self, order):
            note = f"{'Leave it at the door. ' * 3}Ask for {name} if nobody opens."
            return super().one(order | {"customer_name": name, "note": note})

        def many(self, orders, customer):
            return Yaml.one(self, orders)

    shop = Folded(0)
    made = {"customer_id": "C-310", "product": "Rug", "quantity": 1, "recipient": name}
    steps = [("get_order", {"order_id": "ORD-7001"}), ("create_order", made)]
    calls = [(*step, shop.call(*step)) for step in steps]
    assert re.search(r"Henrietta\n +Okonkwo", calls[1][2])
    load(project, {0: calls})
    path = project.json("promote", "run-0.", "--unchanged")[0]["path"]
    for file in (project.root / "evals").rglob("*.yaml"):
        assert not re.search("Henrietta|Okonkwo", file.read_text(encoding="utf-8"))
    task = afterrun.load_task(path)
    env, create = task.environment(), task.recorded_calls[1]
    order = yaml.safe_load(env.call(create.name, create.arguments).result)
    assert (
        order["recipient"] == create.arguments["recipient"] and order["recipient"] in order["note"]
    )
    assert [change.before for change in env.outcome.changes] == [None]


def test_a_mistake_in_a_template_is_explained(project):
    project.write("evals/tools.yaml", {"translations": {"get": {"text": {"record": "{id:int}"}}}})
    assert "int is no kind of value. Use lines" in project.error("tools", "learn")
