"""An environment with a project's own simulator beside the records one."""

import pickle
from contextlib import ExitStack, closing
from runpy import run_path
from textwrap import dedent

import pytest

import afterrun
from afterrun import AfterrunError, ToolCall, Unknown
from afterrun.model.transcript import Message, Transcript
from afterrun.project.yaml_files import Section
from afterrun.replay.environment.recorded import live_outcome
from afterrun.replay.simulators import built_in, registry
from helpers import NEW, ROOT

NOTES = ROOT / "tests/notes.py"
PENDING = "evals/tasks/change-address-pending.yaml"
SEEDS = {"notes": {"notes": {"plan": {"text": "Next is B-7700."}}}}
MOVE = ("update_address", {"order_id": "A-100", "address": NEW})
NOTE = ("write_note", {"title": "plan", "text": "done"})


@pytest.fixture
def task(example):
    """Return a function that loads the example's task, with more code after the notes."""

    def task(more="", **changes):
        example.write("evals/tools.py", NOTES.read_text() + dedent(more))
        document = example.yaml(PENDING) | {"seeds": SEEDS} | changes
        return afterrun.load_task(example.write(PENDING, document))

    return task


@pytest.fixture
def environment(task):
    with ExitStack() as opened:
        yield lambda *more, **changes: opened.enter_context(
            closing(task(*more, **changes).environment())
        )


def trace(*calls):
    messages = [Message("assistant", tool_calls=[ToolCall(*c, answered=True)]) for c in calls]
    return Transcript("t", messages=messages, calls_known=True)


def test_changes_and_writes_are_merged_in_the_order_of_the_calls(environment):
    env = environment()
    calls = [("read_note", {"title": "plan"}), NOTE, MOVE, (NOTE[0], {"title": "b", "text": "c"})]
    assert [env.call(*call).source for call in calls] == ["code", "code", "state", "code"]
    assert [(c.table, c.key) for c in env.outcome.changes] == [
        ("notes", "plan"),
        ("orders", "A-100"),
        ("notes", "b"),
    ]
    assert [(write.tool, write.step) for write in env.outcome.writes] == [
        ("write_note", 1),
        ("update_address", 2),
        ("write_note", 3),
    ]


def test_outcomes_are_the_same_only_if_they_are_in_every_simulator(environment):
    def after(*calls):
        env = environment()
        for call in calls:
            env.call(*call)
        return env.outcome

    assert after(NOTE, MOVE).same_as(after(MOVE, NOTE)) is True
    assert after(NOTE, MOVE).same_as(after(MOVE)) is False
    assert after(NOTE, MOVE).same_as(after(NOTE)) is False
    unruled = ("refund", {})
    assert after(unruled, NOTE).same_as(after(unruled, NOTE)) is True
    assert after(unruled, NOTE).same_as(after(unruled)) is None


def test_an_id_that_another_simulator_showed_is_not_taken_for_made_up(environment):
    env = environment()
    assert env.call("get_order", {"order_id": "B-7700"}).error == "order not found"
    env.call("read_note", {"title": "plan"})
    assert env.call("get_order", {"order_id": "B-7700"}).source == "gap"


def test_a_claimed_tool_never_leaves_the_records_in_doubt(environment):
    env = environment()
    env.call("write_note", {"title": "query", "text": "DELETE FROM orders"})
    answer = env.call("get_order", {"order_id": "A-100"})
    assert (answer.source, answer.estimated, len(env.outcome.changes)) == ("state", [], 1)


def test_a_backend_gets_every_tool_that_no_simulator_claims(environment):
    env = environment(
        """
        class Backend:
            def __init__(self, seed): self.tables = seed
            def call(self, name, arguments): return name
            def state(self): return self.tables
        """
    )
    assert [env.call(*call).result for call in (MOVE, NOTE)] == ["update_address", "Saved."]


def test_a_built_in_simulator_is_used_once_a_project_gives_it_tools(example, monkeypatch):
    class BuiltIn(run_path(NOTES)["Notes"], afterrun.Simulator):
        pass

    kind = built_in.BuiltIn(Section, lambda tools: BuiltIn(), lambda *evidence: {})
    monkeypatch.setitem(registry.BUILT_IN, "notes", kind)
    assert afterrun.load_task(example.root / PENDING).rules.claimed == {}
    rules = example.yaml("evals/tools.yaml")
    rules["tools"] |= {tool: {"simulator": "notes"} for tool in BuiltIn.tools}
    example.write("evals/tools.yaml", rules)
    task = afterrun.load_task(example.write(PENDING, example.yaml(PENDING) | {"seeds": SEEDS}))
    assert task.environment().call("read_note", {"title": "plan"}).result == "Next is B-7700."
    assert live_outcome(trace((*NOTE, "Saved.")), task.rules).value("notes.plan.text") == "done"


def test_a_task_finds_the_code_of_a_project_that_has_no_rules_file(example, environment):
    (example.root / "evals/tools.yaml").unlink()
    assert environment().call(*NOTE).result == "Saved."


def test_a_task_with_claimed_tools_can_be_sent_to_another_process(task):
    rules = pickle.loads(pickle.dumps(task())).rules
    assert rules.claimed == {"read_note": "notes", "write_note": "notes"}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ('SIMULATORS["memos"] = Notes', "notes and memos both claim the tool read_note"),
        ('SIMULATORS["records"] = Notes', "records is the name of a built-in simulator"),
        ("SIMULATORS = [Notes]", "not a dictionary of classes by name"),
        ('SIMULATORS["notes"] = Notes()', "notes in evals/tools.py is not a class"),
        ('Notes.tools = "read_note"', "claims no tools"),
        ("del Notes.outcome", "has no method outcome"),
        ("Notes.start = lambda *_: 1 / 0", r"did not start: ZeroDivisionError.*tools\.py:\d+"),
        ("Notes.start = lambda *_: afterrun.TrackedTables({'a': 'b'})", "must be {table: {key"),
        ('SIMULATORS = {"memos": Notes}', "pending.yaml.*there is no simulator notes"),
    ],
)
def test_a_mistake_in_the_setup_is_an_error_that_names_it(environment, more, message):
    with pytest.raises(AfterrunError, match=message):
        environment(more)


def test_two_simulators_cannot_have_one_table(environment):
    message = "records and notes both have the table orders"
    with pytest.raises(AfterrunError, match=message):
        environment(seeds={"notes": {"orders": {"B-1": {}}}})
    env = environment('Notes.observe = lambda s, call: s.tables.put(call, "orders", "B-1", {})')
    env.call(*NOTE)
    with pytest.raises(Unknown, match=message):
        env.outcome.value("orders.A-100.status")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("Notes.call = lambda *_: 1 / 0", r"call\(\) of the simulator notes raised Zero.*py:\d+"),
        ('Notes.call = lambda *_: "Saved."', r"must return an afterrun\.Answer"),
    ],
)
def test_a_fault_in_call_is_a_gap_and_hides_the_outcome(environment, more, message):
    env = environment(more)
    assert [env.call(*call).source for call in (NOTE, MOVE)] == ["gap", "state"]
    with pytest.raises(Unknown, match=message):
        env.outcome.value("orders.A-100.address")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("del Notes.observe", "has no observe"),
        ("Notes.observe = lambda *_: 1 / 0", r"observe\(\) of the simulator notes raised"),
        ("Notes.recover_seed = lambda *_: 1 / 0", r"recover_seed\(\) of the simulator notes"),
        ("Notes.start = lambda *_: 1 / 0", "did not start"),
        ("Notes.outcome = lambda *_: 1 / 0", r"outcome\(\) of the simulator notes raised"),
        ("Notes.outcome = lambda *_: {}", r"must return the outcome\(\) of"),
    ],
)
def test_a_fault_in_live_grading_makes_the_outcome_unknown(task, more, message):
    outcome = live_outcome(trace((*NOTE, "Saved.")), task(more).rules)
    with pytest.raises(Unknown, match=message):
        outcome.value("notes.plan.text")


def test_a_backend_serves_live_grading_only_if_it_has_observe(task):
    backend = """
        class Backend:
            def __init__(self, seed): self.tables = seed
            def state(self): return self.tables
        """
    observe = """    def observe(self, call): self.tables["log"] = {call.name: {"seen": True}}"""
    moved = trace((*MOVE, {"ok": True} | MOVE[1]))
    assert [c.table for c in live_outcome(moved, task(backend).rules).changes] == ["orders"]
    assert [c.table for c in live_outcome(moved, task(backend + observe).rules).changes] == ["log"]


def test_tracked_tables_list_a_call_once_and_hand_out_copies():
    tables = afterrun.TrackedTables({"files": {"a": {"text": "x"}}})
    move = afterrun.Call("move", {"from": "a", "to": "b"})
    tables.put(move, "files", "b", tables.get("files", "a"))
    tables.delete(move, "files", "a")
    tables.rows("files")["b"]["text"] = "tampered"
    outcome = tables.outcome()
    assert [(c.key, c.before, c.after) for c in outcome.changes] == [
        ("b", None, {"text": "x"}),
        ("a", {"text": "x"}, None),
    ]
    assert [write.tool for write in outcome.writes] == ["move"]
