"""What every simulator must do. To cover a new one, add a Kind for it to KINDS."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import dataclass, replace

import pytest

from afterrun import Call, CallContext, Unknown
from afterrun.replay.simulators.registry import BUILT_IN, load_rules, make_simulators
from flags import FLAGS
from helpers import ROOT


@dataclass
class Kind:
    """A simulator, and calls of its own that read and overwrite a value which has a key.

    The tests pass plain words as keys and values, and each call is a tool with its arguments.
    """

    name: str
    """Its name among a project's simulators."""
    class_name: str
    rules: str
    """The project's evals/tools.yaml."""
    read: Callable
    write: Callable
    unmodelled: tuple
    """A call that may write to the key `plan`, and that the simulator does not understand."""
    refused_value: str
    refusal: str
    written: object
    """The result of an accepted write."""
    table: str
    field: str
    """The field of the outcome's records that holds the value."""
    shown: Callable = lambda value: value
    """Makes a read's result from the value."""
    code: str = ""
    """The project's evals/tools.py."""

    def reading(self, key="plan", value=None, step=0):
        happened = {"result": self.shown(value), "answered": True, "status": "ok"} if value else {}
        return Call(*self.read(key), step=step, **happened)

    def writing(self, value, key="plan", step=0, **happened):
        return Call(*self.write(key, value), answered=bool(happened), step=step, **happened)

    def wrote(self, value):
        return self.writing(value, result=self.written)

    def path(self, key="plan"):
        return [self.table, key, self.field]


RULES = """
tables:
  notes: {key: title, fields: [text]}
tools:
  read_note: {reads: notes, key: title, returns: $record.text}
  write_note:
    updates: notes
    key: title
    sets: {text: $args.text}
    refuses: {when: "args.text == ''", error: a note cannot be empty}
    returns: Saved.
"""
BACKEND = """
import afterrun

class Backend:
    def __init__(self, seed):
        self.notes = seed.get("notes", {})

    def call(self, name, arguments):
        if name == "read_note":
            return self.notes[arguments["title"]]["text"]
        if not arguments["text"]:
            raise afterrun.ToolError("a note cannot be empty")
        self.notes[arguments["title"]]["text"] = arguments["text"]
        return "Saved."

    def observe(self, call):
        if call.name == "write_note" and call.error is None:
            self.notes[call.arguments["title"]] = {"text": call.arguments["text"]}

    def state(self):
        return {"notes": self.notes}
"""
RECORDS = Kind(
    "records",
    "RecordsSimulator",
    RULES,
    read=lambda key: ("read_note", {"title": key}),
    write=lambda key, value: ("write_note", {"title": key, "text": value}),
    unmodelled=("write_note", {"title": "plan", "append": "and coffee"}),
    refused_value="",
    refusal="a note cannot be empty",
    written="Saved.",
    table="notes",
    field="text",
)
SQL_RULES = """
tools:
  ask:
    simulator: sql
    settings:
      argument: sql
      dialect: sqlite
      writes: true
      replies: {rows: $objects, update: {changes: $count}}
      errors: {check: {$error: $message}}
      tables: [create: "CREATE TABLE notes (title TEXT PRIMARY KEY, text TEXT CHECK (text <> ''))"]
"""
NOTES = (ROOT / "tests/notes.py").read_text()
GRAPH = """
tools:
  get_node:
    simulator: graph
    settings:
      does: read_nodes
      graph: {key: id, fields: [id, text], source: a, target: b, edge_fields: [a, b]}
      takes: {id: id}
      returns: $graph.node
  set_node:
    simulator: graph
    settings: {does: update_nodes, takes: {id: id, text: text}, returns: Saved.}
  add_node:
    simulator: graph
    settings:
      does: add_nodes
      takes: {id: id, text: text}
      if_exists: refuse
      returns: Saved.
      replies: {exists: {error: there is such a node}}
"""
FILES = """
tools:
  show:
    simulator: files
    settings: {does: read, arguments: {path: path}, replies: {ok: "{text}"}}
  save:
    simulator: files
    settings:
      {does: write, arguments: {path: path, text: text}, overwrites: true, replies: {ok: Saved.}}
  create:
    simulator: files
    settings:
      does: write
      arguments: {path: path, text: text}
      overwrites: false
      replies: {ok: Saved.}
      errors: {exists: the file exists}
"""
KINDS = {
    "records": RECORDS,
    "backend": replace(RECORDS, class_name="BackendSimulator", code=BACKEND),
    "custom": replace(RECORDS, name="notes", class_name="CustomSimulator", code=NOTES),
    "built-in": Kind(
        "flags",
        "WithRecordings",
        "tools: {get_flag: {simulator: flags}, set_flag: {simulator: flags}}",
        read=lambda key: ("get_flag", {"name": key}),
        write=lambda key, value: ("set_flag", {"name": key, "value": value}),
        unmodelled=("set_flag", {"name": "plan", "percent": 50}),
        refused_value="maybe",
        refusal="a flag cannot be maybe",
        written={"ok": True},
        table="flags",
        field="value",
    ),
    "sql": Kind(
        "sql",
        "WithRecordings",
        SQL_RULES,
        read=lambda key: ("ask", {"sql": f"SELECT text FROM notes WHERE title = '{key}'"}),
        write=lambda k, v: ("ask", {"sql": f"UPDATE notes SET text = '{v}' WHERE title = '{k}'"}),
        unmodelled=("ask", {"sql": "DROP TABLE notes"}),
        refused_value="",
        refusal="CHECK constraint failed: text <> ''",
        written={"changes": 1},
        table="notes",
        field="text",
        shown=lambda value: [{"text": value}],
    ),
    "files": Kind(
        "files",
        "WithRecordings",
        FILES,
        read=lambda key: ("show", {"path": key}),
        write=lambda key, value: (
            "create" if value == "again" else "save",
            {"path": key, "text": value},
        ),
        unmodelled=("save", {"path": "plan", "owner": "root"}),
        refused_value="again",
        refusal="the file exists",
        written="Saved.",
        table="files",
        field="text",
    ),
    "graph": Kind(
        "graph",
        "WithRecordings",
        GRAPH,
        read=lambda key: ("get_node", {"id": key}),
        write=lambda key, value: (
            "add_node" if value == "again" else "set_node",
            {"id": key, "text": value},
        ),
        unmodelled=("set_node", {"id": "plan", "append": "and coffee"}),
        refused_value="again",
        refusal="there is such a node",
        written="Saved.",
        table="nodes",
        field="text",
        shown=lambda value: {"id": "list" if value == "milk" else "plan", "text": value},
    ),
}
CONTEXT = CallContext()


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture
def make(kind, tmp_path, monkeypatch):
    """Return a function that makes a simulator of this kind, not yet started."""
    monkeypatch.setitem(BUILT_IN, "flags", FLAGS)
    (evals := tmp_path / "evals").mkdir()
    (evals / "tools.yaml").write_text(kind.rules)
    if kind.code:
        (evals / "tools.py").write_text(kind.code)
    rules = load_rules(evals / "tools.yaml")

    def make():
        simulator = make_simulators(rules, live=True)[kind.name]
        assert type(simulator).__name__ == kind.class_name
        return opened.enter_context(closing(simulator))

    with ExitStack() as opened:
        yield make


@pytest.fixture
def seed(kind, make):
    calls = [kind.reading("plan", "tea"), kind.reading("list", "milk")]
    return make().recover_seed([], calls, CONTEXT)


@pytest.fixture
def started(make, seed):
    def started(seed=seed):
        simulator = make()
        simulator.start(seed, CONTEXT)
        return simulator

    return started


def assert_unknown(outcome, idle):
    for part in ("changes", "writes", "state"):
        with pytest.raises(Unknown):
            getattr(outcome, part)
    assert outcome.same_as(idle) is None


def test_every_built_in_simulator_is_covered():
    assert {kind.name for kind in KINDS.values()} >= BUILT_IN.keys()


def test_the_seed_is_the_state_before_the_calls_wrote(kind, make, started):
    calls = [kind.reading("plan", "tea"), kind.wrote("coffee"), kind.reading("plan", "coffee")]
    simulator = started(make().recover_seed([], calls, CONTEXT))
    assert simulator.call(kind.reading()).result == kind.shown("tea")


def test_the_seed_is_the_state_that_earlier_turns_left(kind, make, started):
    history = [kind.reading("plan", "tea"), kind.wrote("coffee")]
    simulator = started(make().recover_seed(history, [], CONTEXT))
    assert simulator.call(kind.reading()).result == kind.shown("coffee")
    assert simulator.outcome().changes == []


def test_a_read_shows_an_earlier_write(kind, started):
    simulator = started()
    answer = simulator.call(kind.writing("coffee"))
    assert (answer.result, answer.error, answer.refused) == (kind.written, None, False)
    assert simulator.call(kind.reading(step=1)).result == kind.shown("coffee")


def test_the_same_seed_and_calls_give_the_same_answers_and_outcome(kind, started):
    calls = [
        kind.reading(),
        kind.writing(kind.refused_value, step=1),
        kind.writing("coffee", step=2),
        kind.reading(step=3),
    ]
    one, other = started(), started()
    assert list(map(one.call, calls)) == list(map(other.call, calls))
    assert one.outcome().same_as(other.outcome()) is True


def test_start_gives_fresh_state_and_leaves_the_seed_as_it_was(kind, started, seed):
    before = deepcopy(seed)
    started().call(kind.writing("coffee"))
    assert seed == before
    assert started().call(kind.reading()).result == kind.shown("tea")


def test_a_simulator_starts_without_a_seed(started):
    assert started(None).outcome().changes == []


def test_the_outcome_has_state_changes_and_writes_with_their_steps(kind, started):
    simulator = started()
    for call in (
        kind.writing("water", step=2),
        kind.reading(step=3),
        kind.writing("coffee", step=7),
    ):
        simulator.call(call)
    outcome = simulator.outcome()
    [change] = outcome.changes
    assert (change.table, change.key, change.fields) == (kind.table, "plan", [kind.field])
    assert (change.before[kind.field], change.after[kind.field]) == ("tea", "coffee")
    assert [(w.tool, w.arguments, w.step) for w in outcome.writes] == [
        (*kind.write("plan", "water"), 2),
        (*kind.write("plan", "coffee"), 7),
    ]
    assert outcome.last_write_to(kind.path()) == 7
    assert outcome.value(kind.path("list")) == "milk"
    with pytest.raises(Unknown):
        outcome.value(kind.path("other"))


def test_outcomes_compare_by_where_they_end(kind, started):
    def after(*texts):
        simulator = started()
        for step, text in enumerate(texts):
            simulator.call(kind.writing(text, step=step))
        return simulator.outcome()

    assert after("water", "coffee").same_as(after("coffee")) is True
    assert after("water", "tea").same_as(after()) is True
    assert after("water").same_as(after("coffee")) is False


def test_an_outcome_is_not_changed_by_later_calls(kind, started):
    simulator = started()
    simulator.call(kind.writing("water"))
    outcome = simulator.outcome()
    simulator.call(kind.writing("coffee", step=1))
    assert (outcome.value(kind.path()), len(outcome.writes)) == ("water", 1)


def test_a_refusal_writes_nothing(kind, started):
    simulator = started()
    answer = simulator.call(kind.writing(kind.refused_value))
    assert (answer.error, answer.refused) == (kind.refusal, True)
    assert answer.source != "gap" and simulator.outcome().writes == []


def test_what_was_mentioned_but_never_seen_is_a_gap_and_no_refusal(kind, started):
    simulator = started()
    simulator.notice("Please read my diary.")
    answer = simulator.call(kind.reading("diary"))
    assert (answer.source, answer.refused) == ("gap", False)
    assert (
        answer.error.startswith(f"no answer for {kind.read('diary')[0]}(")
        and "diary" in answer.error
    )


def test_a_write_that_gets_a_gap_leaves_the_outcome_unknown(kind, started):
    simulator = started()
    assert simulator.call(Call(*kind.unmodelled)).source == "gap"
    simulator.call(kind.writing("eggs", "list", step=1))
    with pytest.raises(Unknown, match=f"no answer for {kind.unmodelled[0]}"):
        simulator.outcome().value(kind.path())
    assert simulator.outcome().same_as(started().outcome()) is not True


def test_observing_a_call_has_the_effect_of_making_it(kind, started):
    asked, observing = started(), started()
    asked.call(kind.writing("coffee"))
    observing.observe(kind.wrote("coffee"))
    assert observing.outcome().changes == asked.outcome().changes != []
    assert observing.outcome().writes == asked.outcome().writes


def test_observe_believes_an_acceptance_that_the_simulator_would_refuse(kind, started):
    simulator = started()
    simulator.observe(kind.wrote(kind.refused_value))
    assert simulator.outcome().value(kind.path()) == kind.refused_value


def test_observe_believes_a_refusal_that_the_simulator_would_accept(kind, started):
    simulator = started()
    simulator.observe(kind.writing("coffee", error="the note is locked"))
    assert simulator.outcome().changes == []


@pytest.mark.parametrize("case", ["not modelled", "no result", "timed out"])
def test_an_observed_effect_that_is_not_known_is_unknown_and_never_empty(kind, started, case):
    calls = {
        "not modelled": Call(*kind.unmodelled, result=kind.written, answered=True),
        "no result": kind.writing("coffee"),
        "timed out": kind.writing("coffee", error="request timed out"),
    }
    simulator = started()
    simulator.observe(calls[case])
    assert_unknown(simulator.outcome(), started().outcome())


def test_the_outcome_can_be_read_after_closing_twice(kind, started):
    simulator = started()
    simulator.call(kind.writing("coffee"))
    simulator.close()
    simulator.close()
    assert simulator.outcome().value(kind.path()) == "coffee"
