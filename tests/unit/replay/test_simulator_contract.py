"""What every simulator must do. To cover a new one, add it to KINDS.

Each kind simulates the same two tools, which read and write notes.
"""

from contextlib import ExitStack, closing
from copy import deepcopy

import pytest

from afterrun import Call, CallContext, Unknown
from afterrun.replay.simulators.registry import load_rules, make_simulators
from helpers import ROOT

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
# For each kind: its name among the simulators, its class, and the project's evals/tools.py.
KINDS = {
    "records": ("records", "RecordsSimulator", None),
    "backend": ("records", "BackendSimulator", BACKEND),
    "custom": ("notes", "CustomSimulator", (ROOT / "tests/notes.py").read_text()),
}
CONTEXT = CallContext()


def read(title="plan", result=None, step=0):
    happened = {} if result is None else {"result": result, "answered": True, "status": "ok"}
    return Call("read_note", {"title": title}, step=step, **happened)


def write(text, title="plan", step=0, **happened):
    arguments = {"title": title, "text": text}
    return Call("write_note", arguments, answered=bool(happened), step=step, **happened)


def unmodelled(**happened):
    arguments = {"title": "plan", "append": "and coffee"}
    return Call("write_note", arguments, answered=bool(happened), **happened)


@pytest.fixture(params=KINDS)
def make(request, tmp_path):
    """Return a function that makes a simulator of each kind, not yet started."""
    name, class_name, code = KINDS[request.param]
    (evals := tmp_path / "evals").mkdir()
    (evals / "tools.yaml").write_text(RULES)
    if code:
        (evals / "tools.py").write_text(code)
    rules = load_rules(evals / "tools.yaml")

    def make():
        simulator = make_simulators(rules, live=True)[name]
        assert type(simulator).__name__ == class_name
        return opened.enter_context(closing(simulator))

    with ExitStack() as opened:
        yield make


@pytest.fixture
def seed(make):
    return make().recover_seed([], [read("plan", "tea"), read("list", "milk")], CONTEXT)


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


def test_the_seed_is_the_state_before_the_calls_wrote(make, started):
    calls = [read("plan", "tea"), write("coffee", result="Saved."), read("plan", "coffee")]
    simulator = started(make().recover_seed([], calls, CONTEXT))
    assert simulator.call(read()).result == "tea"


def test_the_seed_is_the_state_that_earlier_turns_left(make, started):
    history = [read("plan", "tea"), write("coffee", result="Saved.")]
    simulator = started(make().recover_seed(history, [], CONTEXT))
    assert simulator.call(read()).result == "coffee"
    assert simulator.outcome().changes == []


def test_a_read_shows_an_earlier_write(started):
    simulator = started()
    answer = simulator.call(write("coffee"))
    assert (answer.result, answer.error, answer.refused) == ("Saved.", None, False)
    assert simulator.call(read(step=1)).result == "coffee"


def test_the_same_seed_and_calls_give_the_same_answers_and_outcome(started):
    calls = [read(), write("", step=1), write("coffee", step=2), read(step=3)]
    one, other = started(), started()
    assert list(map(one.call, calls)) == list(map(other.call, calls))
    assert one.outcome().same_as(other.outcome()) is True


def test_start_gives_fresh_state_and_leaves_the_seed_as_it_was(started, seed):
    before = deepcopy(seed)
    started().call(write("coffee"))
    assert seed == before
    assert started().call(read()).result == "tea"


def test_a_simulator_starts_without_a_seed(started):
    assert started(None).outcome().changes == []


def test_the_outcome_has_state_changes_and_writes_with_their_steps(started):
    simulator = started()
    for call in (write("water", step=2), read(step=3), write("coffee", step=7)):
        simulator.call(call)
    outcome = simulator.outcome()
    [change] = outcome.changes
    assert (change.table, change.key, change.fields) == ("notes", "plan", ["text"])
    assert (change.before["text"], change.after["text"]) == ("tea", "coffee")
    assert [(w.arguments["text"], w.step) for w in outcome.writes] == [("water", 2), ("coffee", 7)]
    assert outcome.last_write_to(["notes", "plan", "text"]) == 7
    assert outcome.value("notes.list.text") == "milk"
    with pytest.raises(Unknown):
        outcome.value("notes.other.text")


def test_outcomes_compare_by_where_they_end(started):
    def after(*texts):
        simulator = started()
        for step, text in enumerate(texts):
            simulator.call(write(text, step=step))
        return simulator.outcome()

    assert after("water", "coffee").same_as(after("coffee")) is True
    assert after("water", "tea").same_as(after()) is True
    assert after("water").same_as(after("coffee")) is False


def test_an_outcome_is_not_changed_by_later_calls(started):
    simulator = started()
    simulator.call(write("water"))
    outcome = simulator.outcome()
    simulator.call(write("coffee", step=1))
    assert (outcome.value("notes.plan.text"), len(outcome.writes)) == ("water", 1)


def test_a_refusal_writes_nothing(started):
    simulator = started()
    answer = simulator.call(write(""))
    assert (answer.error, answer.refused) == ("a note cannot be empty", True)
    assert answer.source != "gap" and simulator.outcome().writes == []


def test_what_was_mentioned_but_never_seen_is_a_gap_and_no_refusal(started):
    simulator = started()
    simulator.notice("Please read my diary.")
    answer = simulator.call(read("diary"))
    assert (answer.source, answer.refused) == ("gap", False)
    assert answer.error.startswith('no answer for read_note({"title": "diary"}): ')


def test_a_write_that_gets_a_gap_leaves_the_outcome_unknown(started):
    simulator = started()
    assert simulator.call(unmodelled()).source == "gap"
    simulator.call(write("eggs", "list", step=1))
    with pytest.raises(Unknown, match="no answer for write_note"):
        simulator.outcome().value("notes.plan.text")
    assert simulator.outcome().same_as(started().outcome()) is not True


def test_observing_a_call_has_the_effect_of_making_it(started):
    asked, observing = started(), started()
    asked.call(write("coffee"))
    observing.observe(write("coffee", result="Saved."))
    assert observing.outcome().changes == asked.outcome().changes != []
    assert observing.outcome().writes == asked.outcome().writes


def test_observe_believes_an_acceptance_that_the_simulator_would_refuse(started):
    simulator = started()
    simulator.observe(write("", result="Saved."))
    assert simulator.outcome().value("notes.plan.text") == ""


def test_observe_believes_a_refusal_that_the_simulator_would_accept(started):
    simulator = started()
    simulator.observe(write("coffee", error="the note is locked"))
    assert simulator.outcome().changes == []


@pytest.mark.parametrize(
    "call",
    [unmodelled(result="Saved."), write("coffee"), write("coffee", error="request timed out")],
    ids=["not modelled", "no result", "timed out"],
)
def test_an_observed_effect_that_is_not_known_is_unknown_and_never_empty(started, call):
    simulator = started()
    simulator.observe(call)
    assert_unknown(simulator.outcome(), started().outcome())


def test_the_outcome_can_be_read_after_closing_twice(started):
    simulator = started()
    simulator.call(write("coffee"))
    simulator.close()
    simulator.close()
    assert simulator.outcome().value("notes.plan.text") == "coffee"
