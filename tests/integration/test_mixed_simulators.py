"""One task with two simulators, from a trace to a failing and then a passing agent."""

import pytest

from helpers import (
    NEW,
    ROOT,
    call,
    conversation,
    eventually,
    get_order,
    request,
    trace_id,
    update_address,
)

EMAIL = "ana.souza@gmail.com"
AGENT = f"""
    import afterrun
    from support.shop import get_order, update_address

    @afterrun.tool
    def read_note(title): raise SystemExit("the real notes were read")

    @afterrun.tool
    def write_note(title, text): raise SystemExit("the real notes were written")

    def careless(message):
        get_order("A-100")
        read_note("contact")
        read_note("status")
        update_address("A-100", "{NEW}")
        write_note("status", "cancelled")
        return "Done."

    def fixed(message):
        write_note("status", "moved")
        update_address("A-100", "{NEW}")
        return "It is " + read_note("status")
    """


@pytest.fixture
def shop(example):
    """The example's project, with a simulator of notes and one trace that uses it too."""
    example.write("evals/tools.py", (ROOT / "tests/notes.py").read_text())
    example.write("agent.py", AGENT)
    live = [{"state": {"path": "notes.status.text", "equals": "moved"}}]
    example.write("afterrun.yaml", example.yaml("afterrun.yaml") | {"live": live})
    calls = [
        get_order(),
        call("read_note", {"title": "contact"}, f"Write to {EMAIL}"),
        call("read_note", {"title": "status"}, "waiting"),
        update_address(),
        call("write_note", {"title": "status", "text": "cancelled"}, "Saved."),
    ]
    example.load(request(*conversation(*calls)))
    return example


def test_live_grading_sees_the_changes_of_both(shop):
    assert shop.sql("select verdict from grades") == [{"verdict": "fail"}]
    changes = shop.json("show", trace_id(1))["outcome"]["changes"]
    assert [change["path"] for change in changes] == ["orders.A-100.address", "notes.status.text"]


def test_a_promoted_task_fails_the_old_agent_and_passes_a_changed_one(shop):
    expect = f"orders.A-100.address={NEW}"
    [promoted] = shop.json("promote", trace_id(1), "--name", "mixed", "--raw", "--expect", expect)
    task = shop.yaml("evals/tasks/mixed.yaml")
    assert promoted["reproduced"] and list(task["seed"]) == ["orders"]
    assert task["seeds"]["notes"]["notes"]["status"] == {"text": "waiting"}

    def trial(agent, status):
        words = ("run", "mixed", "-k", 1, "--agent", f"agent:{agent}")
        return shop.json(*words, status=status)["tasks"][0]["trials"][0]

    failed = trial("careless", 1)
    assert failed["status"] == "fail" and "cancelled" in failed["reason"]
    passed = trial("fixed", 0)
    assert shop.json("show", passed["transcript"])["final_message"] == "It is moved"


def test_personal_data_in_the_other_seed_is_replaced(shop):
    [promoted] = shop.json("promote", trace_id(1), "--name", "mixed")
    task = shop.yaml("evals/tasks/mixed.yaml")
    text = task["seeds"]["notes"]["notes"]["contact"]["text"]
    assert "@" in text and text == task["recorded"]["calls"][1]["result"]
    assert promoted["reproduced"] and EMAIL not in promoted["text"]


def test_learning_leaves_claimed_tools_alone_and_the_check_tests_them(shop):
    shop.run("tools", "learn")
    assert set(shop.yaml("evals/tools.yaml")["tools"]) == {"get_order", "update_address"}
    exact = {check["tool"]: check["exact"] for check in shop.json("tools", "check")}
    assert (exact["read_note"], exact["write_note"]) == (1, 1)


def test_a_simulator_that_raises_never_fails_the_agent(shop):
    shop.run("promote", trace_id(1), "--name", "mixed", "--raw")
    code = (shop.root / "evals/tools.py").read_text()
    shop.write("evals/tools.py", code + "Notes.call = lambda *_: 1 / 0\n")
    words = ("run", "mixed", "-k", 1, "--agent", "agent:fixed")
    [trial] = shop.json(*words, status=2)["tasks"][0]["trials"]
    assert trial["status"] == "inconclusive" and "ZeroDivisionError" in trial["reason"]


HANGS = {
    "simulator": "Notes.call = lambda *_: time.sleep(1000)",
    "function": "def update_address(state, order_id, address): time.sleep(1000)",
    "backend": """
class Backend:
    def __init__(self, seed): pass
    def state(self): return {}
    def call(self, name, arguments): time.sleep(1000)""",
}


def add_code(shop, code):
    shop.write("evals/tools.py", f"{(shop.root / 'evals/tools.py').read_text()}\n{code}\n")


@pytest.mark.parametrize("kind", HANGS)
def test_code_that_hangs_is_a_gap_and_does_not_hang_the_run(shop, kind):
    shop.run("promote", trace_id(1), "--name", "mixed", "--raw")
    add_code(shop, f"import time\n{HANGS[kind]}")
    shop.write("afterrun.yaml", shop.yaml("afterrun.yaml") | {"timeout": 1})
    words = ("run", "mixed", "-k", 1, "--agent", "agent:fixed", "--timeout", 100)
    [trial] = shop.json(*words, status=2)["tasks"][0]["trials"]
    assert trial["status"] == "inconclusive" and "ran for over 1 s" in trial["reason"]


def test_a_run_can_be_interrupted_while_a_simulator_hangs(shop):
    shop.run("promote", trace_id(1), "--name", "mixed", "--raw")
    stuck = shop.root / "stuck"
    add_code(shop, f"import time\nNotes.call = lambda *_: (open('{stuck}', 'w'), time.sleep(1000))")
    shop.write("afterrun.yaml", shop.yaml("afterrun.yaml") | {"timeout": 1000})
    with shop.start("run", "mixed", "-k", 1, "--agent", "agent:fixed") as process:
        try:
            eventually(stuck.exists)
            process.terminate()
            assert process.wait(100) == 130
        finally:
            process.kill()


def test_a_transcript_is_shown_although_its_simulator_hangs(shop):
    add_code(shop, "import time\nNotes.observe = lambda *_: time.sleep(1000)")
    shop.write("afterrun.yaml", shop.yaml("afterrun.yaml") | {"timeout": 1})
    assert "ran for over 1 s" in shop.run("show", trace_id(1)).stdout


def test_check_never_advises_to_demand_a_call_that_may_write(example):
    example.write("evals/tools.py", (ROOT / "tests/notes.py").read_text())
    add_code(example, 'Notes.tools = {"read_note", "jot"}')
    calls = [{"tool": tool, "arguments": {"title": "a"}} for tool in ("read_note", "jot")]
    task = {"input": "Hi", "graders": [{"not_called": "jot"}], "recorded": {"calls": calls}}
    example.write("evals/tasks/jot.yaml", task)
    assert "`called: read_note`" in " ".join(example.run("check", "jot").stdout.split())


@pytest.mark.parametrize(
    ("code", "warning"),
    [
        ('Notes.tools = {"read_note", "write_not"}', "Did you mean write_note?"),
        ("del SIMULATORS", 'Add SIMULATORS = {"NAME": Notes}'),
    ],
)
def test_the_check_of_tools_names_a_simulator_that_misses_its_calls(shop, code, warning):
    add_code(shop, code)
    assert warning in shop.run("tools", "check").stderr


def test_the_rules_file_can_give_a_tool_to_a_simulator(shop):
    add_code(shop, 'Notes.tools = {"read_note"}')
    rules = shop.yaml("evals/tools.yaml")
    rules["tools"]["write_note"] = {"simulator": "notes"}
    shop.write("evals/tools.yaml", rules)
    shop.run("tools", "learn")
    assert shop.yaml("evals/tools.yaml")["tools"]["write_note"] == {"simulator": "notes"}
    assert "notes.status.text" in shop.run("show", trace_id(1)).stdout

    rules["tools"]["write_note"] = {"simulator": "note"}
    shop.write("evals/tools.yaml", rules)
    assert "Did you mean notes?" in shop.error("tools", "check")
