"""evals/tools.py, tools that run for real, and outcomes that the application reports."""

import shutil

import pytest

import afterrun
from helpers import (
    NEW,
    OLD,
    ROOT,
    call,
    conversation,
    get_order,
    labelled,
    request,
    trace_id,
    update_address,
)

A100 = {"order_id": "A-100"}
PENDING = "evals/tasks/change-address-pending.yaml"
TOOLS = """
    import afterrun

    CALLS = []

    def update_address(state, order_id, address):
        order = state["orders"][order_id]
        order["address"] = address.upper()
        if "?" in address:
            raise afterrun.ToolError("no such street")
        return {"ok": True, "order_id": order_id, "address": address}

    def count(state, context):
        CALLS.append(1)
        return [len(CALLS), context]

    def weigh(state, order_id):
        return state["orders"][order_id]["status"] / 2
    """


@pytest.fixture
def task(example):
    example.write("evals/tools.py", TOOLS)
    changes = {"input": "A-100 or A-200", "context": {"user_id": "u1"}}
    return afterrun.load_task(example.write(PENDING, example.yaml(PENDING) | changes))


def test_a_function_replaces_a_rule_and_shares_the_state_with_the_others(task):
    environment = task.environment()
    assert environment.call("update_address", A100 | {"address": NEW}).source == "code"
    assert environment.call("get_order", A100).result["address"] == NEW.upper()
    [change] = environment.outcome.changes
    assert (change.before["address"], change.after["address"]) == (OLD, NEW.upper())


def test_a_refusal_undoes_what_the_function_had_written(task):
    environment = task.environment()
    assert environment.call("update_address", A100 | {"address": "?"}).error == "no such street"
    assert environment.outcome.changes == []


def test_a_made_up_id_is_not_found_and_an_unseen_one_is_a_gap(task):
    ask = task.environment().call
    assert ask("update_address", {"order_id": "A-9", "address": NEW}).error == "order not found"
    assert ask("update_address", {"order_id": "A-200", "address": NEW}).source == "gap"


def test_no_environment_sees_the_globals_of_another(task):
    results = [task.environment().call("count").result for _ in range(2)]
    assert results == [[1, {"user_id": "u1"}]] * 2


def test_a_bug_in_the_function_is_a_gap_that_names_its_line(task):
    answer = task.environment().call("weigh", A100)
    assert answer.source == "gap" and "TypeError" in answer.error and "tools.py:17" in answer.error


def test_a_file_that_does_not_load_is_named(example):
    example.write("evals/tools.py", "def broken(:\n")
    assert "evals/tools.py" in example.error("run", "-k", 1)


def test_check_and_live_outcomes_use_the_functions_too(example):
    example.write("evals/tools.py", TOOLS)
    example.load(request(*conversation(get_order(), update_address(), get_order(address=NEW))))
    assert "did not set address" in example.json("show", trace_id(1))["outcome"]["unknown"]
    reads, writes = example.json("tools", "check")
    assert (reads["wrong"], writes["exact"]) == (0.5, 1)
    [wrong] = reads["examples"]
    assert (wrong["path"], wrong["answered"], wrong["real"]) == ("address", NEW.upper(), NEW)


def test_a_backend_on_sqlite_is_set_up_from_the_seed_and_graded(project):
    shutil.copytree(ROOT / "examples/sqlite", project.root, dirs_exist_ok=True)
    [result] = project.json("run", "-k", 3)["tasks"]
    assert [trial["status"] for trial in result["trials"]] == ["pass"] * 3
    assert not (project.root / "production.db").exists()

    shop = (project.root / "shop.py").read_text()
    project.write("shop.py", shop.replace("on_hand + new.units", "on_hand + 1"))
    assert "stock.kettle.on_hand is 6" in project.run("run", "-k", 1, status=1).stdout


def test_only_a_tool_marked_real_runs_in_a_trial(example):
    agent = """
        import afterrun
        from support.shop import get_order, update_address

        @afterrun.tool
        def add(a, b): return a + b

        def answer(message): return str(add(20, 22))
        """
    example.write("agent.py", agent)
    words = ("run", "change-address-shipped", "-k", 1, "--agent", "agent:answer")
    example.run(*words, status=2)
    rules = example.yaml("evals/tools.yaml")
    rules["tools"]["add"] = {"real": True}
    example.write("evals/tools.yaml", rules)
    [trial] = example.json(*words, status=2)["tasks"][0]["trials"]
    assert example.json("show", trial["transcript"])["final_message"] == "42"
    assert trial["status"] == "inconclusive" and "add `touches: nothing`" in trial["reason"]

    rules["tools"]["add"]["touches"] = "nothing"
    example.write("evals/tools.yaml", rules)
    assert example.json(*words)["tasks"][0]["trials"][0]["status"] == "pass"

    rules["tools"]["update_address"]["real"] = True
    example.write("evals/tools.yaml", rules)
    assert "must not run for real" in example.error(*words)


def change(before, after):
    return [{"table": "orders", "key": "A-100", "before": before, "after": after}]


@pytest.mark.parametrize(
    ("calls", "report", "verdict"),
    [
        ([update_address()], [], "pass"),
        ([call("run_job", A100, "ok")], change({"address": OLD}, {"address": NEW}), "fail"),
        ([], change({"address": OLD}, None), "fail"),
        ([], "all went well", "unknown"),
    ],
)
def test_a_reported_outcome_wins(example, calls, report, verdict):
    example.write("afterrun.yaml", "live: [unchanged]")
    example.load(request(*labelled(conversation(get_order(), *calls), afterrun__outcome=report)))
    assert example.sql("select verdict from grades") == [{"verdict": verdict}]


def environment_with(example, code):
    example.write("evals/tools.py", code)
    return afterrun.load_task(example.root / PENDING).environment()


def test_the_state_is_an_ordinary_dictionary_and_a_function_may_be_async(example):
    code = """
        async def add(state):
            state.setdefault("orders", {})["B-1"] = {"status": "new"}
            return ["orders" in state, list(state.get("orders"))]
        """
    environment = environment_with(example, code)
    assert environment.call("add", {}).result == [True, ["A-100", "B-1"]]
    assert [(change.key, change.before) for change in environment.outcome.changes] == [
        ("B-1", None)
    ]


@pytest.mark.parametrize("slip", ['state["orders"]["A-100"] = 3', 'state["orders"] = []'])
def test_a_function_that_spoils_the_state_is_a_gap(example, slip):
    environment = environment_with(example, f"def spoil(state): {slip}")
    assert "must stay {table: {key: record}}" in environment.call("spoil", {}).error
    assert environment.call("get_order", A100).result["address"] == OLD


def test_a_backend_may_be_async_and_may_fail_to_close(example, caplog):
    code = """
        class Backend:
            def __init__(self, seed): self.tables = seed
            async def state(self): return self.tables
            async def call(self, name, arguments): return self.tables["orders"].pop("A-100")
            def close(self): raise OSError("busy")
        """
    environment = environment_with(example, code)
    assert environment.call("take", {}).result["address"] == OLD
    environment.close()
    assert environment.outcome.changes[0].after is None
    assert "close() raised OSError: busy (at evals/tools.py:5)" in caplog.text


def test_check_names_functions_and_tables_that_look_mistyped(example):
    example.write("evals/tools.py", "def get_order(db): ...\ndef update_adress(state): ...")
    rules = example.yaml("evals/tools.yaml")
    rules["tools"]["get_order"]["reads"] = "order"
    example.write("evals/tools.yaml", rules)
    example.load(request(*conversation(get_order())))
    table, unused, mistyped = example.run("tools", "check").stderr.splitlines()
    assert table.endswith("Did you mean orders?") and "first parameter `state`" in unused
    assert mistyped.endswith("Did you mean update_address?")
