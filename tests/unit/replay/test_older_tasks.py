"""Tasks that were promoted before their tools had a simulator, and so have no seed for it."""

import pytest

import afterrun
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.assignment import learn_rules
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.rules import Rules, save_rules

LOOK = {"query": "SELECT * FROM pets WHERE id = 7"}
MOVE = {"query": "UPDATE pets SET home = 'Oslo' WHERE id = 7"}
ROWS = [{"id": 7, "home": "Cork"}]
RECORDED = [
    {"tool": "db", "arguments": {"query": "SELECT count(*) FROM pets"}},
    {"tool": "db", "arguments": LOOK, "result": ROWS},
]


@pytest.fixture
def outcome(project):
    calls = [ToolCall("db", LOOK, ROWS, None, True), ToolCall("db", MOVE, {"rows": 1}, None, True)]
    save_rules(project.root / "evals/tools.yaml", learn_rules([Conversation(calls)], Rules()))

    def outcome(task, *calls):
        path = project.write("evals/tasks/t.yaml", {"input": "Hi"} | task)
        environment = afterrun.load_task(path).environment()
        for arguments in calls:
            environment.call("db", arguments)
        return environment.outcome

    return outcome


def test_the_seed_is_recovered_from_the_results_that_the_task_kept(outcome):
    [change] = outcome({"recorded": {"calls": RECORDED}}, MOVE).changes
    assert (change.before["home"], change.after["home"]) == ("Cork", "Oslo")


def test_a_run_that_a_recording_showed_more_is_not_taken_to_have_done_more(outcome):
    task = {"recordings": RECORDED[1:]}
    assert outcome(task, LOOK, MOVE).same_as(outcome(task, MOVE)) is not False
