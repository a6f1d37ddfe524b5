"""From a stored failure to a task file."""

import re
import shutil

import pytest

import afterrun
from helpers import NEW, OLD, RULE, call, conversation, export, get_order, request, update_address

ORDER = {"order_id": "A-100", "status": "shipped", "address": OLD}
FIRST = f"{1:032x}"


def promote(project, run, *words, stack="pydantic-ai"):
    files, ids = export(run, stack)
    project.run("import", *files)
    [promotion] = project.json("promote", ids[-1][:8], *words)
    return promotion, project.yaml(promotion["path"])


@pytest.mark.parametrize(
    "stack", ["pydantic-ai", "otel-openai-v2-spans", "openinference-langgraph"]
)
def test_one_real_failure_becomes_a_task_that_runs_from_git_alone(support, stack):
    promotion, task = promote(support, "shipped", "--unchanged", "--name", "t", stack=stack)
    assert (promotion["task"], promotion["reproduced"], promotion["warnings"]) == ("t", True, [])
    assert promotion["transcript"] == export("shipped", stack)[1][0]
    address = task["seed"]["orders"]["A-100"]["address"]
    assert re.fullmatch(r"Rua das [A-Z][a-z]+, \d\d", address) and "Flores" not in address
    assert task["seed"] == {"orders": {"A-100": ORDER | {"address": address}}}
    assert task["graders"] == [*support.yaml("afterrun.yaml")["live"], "unchanged"]

    shutil.rmtree(support.root / ".afterrun")
    environment = afterrun.load_task(promotion["path"]).environment()
    environment.call("update_address", {"order_id": "A-100", "address": "never recorded"})
    answer = environment.call("get_order", {"order_id": "A-100"})
    assert (answer.result, answer.source) == (ORDER | {"address": "never recorded"}, "state")
    support.run("run", "-k", 1, "--agent", "support.agent:careless", status=1)
    support.run("run", "-k", 1)


def test_a_task_that_does_not_catch_the_failure_is_written_with_a_warning(support):
    files, [trace] = export("good")
    support.run("import", *files)
    warning = support.run("promote", trace, "--name", "t").stderr
    assert "does not fail this task" in warning
    assert "--name t --force and --unchanged or --expect orders.A-100.address=VALUE" in warning
    words = ("--name", "t", "--force", "--raw", "--expect", f"orders.A-100.address={OLD}")
    [promotion] = support.json("promote", trace, *words)
    assert promotion["reproduced"]
    assert support.yaml("evals/tasks/t.yaml")["graders"][-1] == {
        "state": {"path": "orders.A-100.address", "equals": OLD}
    }


def test_a_later_turn_keeps_its_history_and_what_that_showed(support):
    promotion, task = promote(support, "two-turns", "--unchanged", "--raw")
    assert task["input"] == f"Troque o endereço para {NEW}."
    assert [m["role"] for m in task["history"]] == ["user", "assistant", "tool", "assistant"]
    assert task["seed"] == {"orders": {"A-100": ORDER | {"status": "pending"}}}
    verdicts = {grade["grader"]: grade["verdict"] for grade in promotion["grades"]}
    assert verdicts == {
        "called_before": "pass",
        "max_calls": "pass",
        RULE: "pass",
        "unchanged": "fail",
    }


def test_a_write_never_seeds_what_it_set(support):
    support.load(request(*conversation(update_address(), get_order("shipped", NEW))))
    [promotion] = support.json("promote", FIRST, "--unchanged")
    task = support.yaml(promotion["path"])
    assert task["seed"] == {"orders": {"A-100": {"order_id": "A-100", "status": "shipped"}}}
    assert promotion["reproduced"] and "seen only in part" in promotion["warnings"][0]
    answer = (
        afterrun.load_task(promotion["path"]).environment().call("get_order", {"order_id": "A-100"})
    )
    assert answer.source == "gap" and '"A-100": {address: VALUE}' in answer.error


def test_values_keep_their_types_and_keys_may_hold_dots(project):
    record = {
        "email": "a.b@x.io",
        "zip": "01234",
        "news": "no",
        "at": "2026-01-02",
        "n": 5,
        "x": None,
    }
    record |= {"big": "1e3", "text": " two\nlines: #\x1b\u2028", "time": "12:30", "$": "$args.zip"}
    key = {"email": "a.b@x.io"}
    calls = call("getUser", key, record), call("setZip", key | {"zip": "999"}, "saved")
    project.load(request(*conversation(*calls)))
    [promotion] = project.json("promote", FIRST, "--expect", "users.a.b@x.io.zip=1234", "--raw")
    assert promotion["reproduced"]
    assert project.yaml(promotion["path"])["graders"] == [
        {"state": {"path": ["users", "a.b@x.io", "zip"], "equals": "1234"}}
    ]
    assert afterrun.load_task(promotion["path"]).environment().call("getUser", key).result == record


def test_an_expectation_that_no_tool_can_meet_is_refused(support):
    files, [trace] = export("good")
    support.run("import", *files)
    words = "promote", trace, "--expect", "orders.A-100.status=held"
    assert "no tool rule sets status in orders" in support.error(*words)


def test_promoting_again_never_replaces_a_task(support):
    first, _ = promote(support, "shipped")
    second, _ = promote(support, "shipped")
    assert second["task"] == f"{first['task']}-2"
    assert "exists" in support.error("promote", first["transcript"], "--name", first["task"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--expect", "orders.A-100.adress=x"], "Did you mean address?"),
        (["--expect", "order.A-100.address=x"], "Did you mean orders?"),
        (["--expect", "address"], "TABLE.KEY.FIELD=VALUE"),
        (["--expect", "orders.A-100.address=x", "--unchanged"], "no agent could pass"),
        (["--name", "../escape"], "--name escape"),
    ],
)
def test_a_bad_option_writes_no_task(support, words, message):
    support.load(request(*conversation(get_order(), update_address())))
    assert message in support.error("promote", FIRST, *words)
    assert not (support.root / "evals/tasks").exists()
