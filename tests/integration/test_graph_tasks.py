"""Graphs and calls that carry a list, through the real commands."""

from batches import Tickets
from graphs import Memory, played

import afterrun
from backends import play
from recorded import load

NODES = {
    "Marta Lind": ("person", ["Lives in Turin"]),
    "Cedar Foods": ("company", ["Sells jam"]),
    "Elm Freight": ("company", ["Ships things"]),
}
EDGES = [("Marta Lind", "Cedar Foods", "works_at")]


def steps(*intents):
    backend = Memory(NODES, EDGES)
    calls = played(backend, [backend.spell(*intent) for intent in intents])
    return [(call.name, call.arguments, call.result) for call in calls]


def test_a_good_run_on_a_graph_becomes_the_reference_of_a_task_without_real_names(project):
    look = "search", "Marta Lind"
    joins = "link", "Marta Lind", ("Elm Freight", "works_at")
    leaves = "unlink", "Marta Lind", ("Cedar Foods", "works_at")
    load(project, {1: steps(look, joins, look), 2: steps(("all",), leaves, joins, look)})
    [promoted] = project.json("promote", "run-1.", "--like", "run-2.", "--name", "new-job")
    for name in ("tools.yaml", "tasks/new-job.yaml"):
        assert "Marta" not in (project.root / "evals" / name).read_text()
    assert "1 sound" in project.run("check").stdout

    task = afterrun.load_task(promoted["path"])
    listed = project.yaml(promoted["path"])["reference"]["calls"]
    reference = [call for entry in listed for call in entry.items()]
    recorded = [(call.name, call.arguments) for call in task.recorded_calls]
    outcomes = []
    for calls in (reference, reference[::-1], recorded):
        environment = task.environment()
        assert "gap" not in [environment.call(*call).source for call in calls]
        outcomes.append(environment.outcome)
    assert [outcomes[0].same_as(other) for other in outcomes[1:]] == [True, False]


def test_a_task_with_list_calls_answers_its_own_calls_and_others(project):
    load(project, {number: play(Tickets, number, 0)[0] for number in range(10, 30)})
    [promoted] = project.json("promote", "run-10.", "--unchanged")
    task, backend = afterrun.load_task(promoted["path"]), Tickets(10)
    environment = task.environment()
    for call in task.recorded_calls:
        assert environment.call(call.name, call.arguments).source != "gap"
    environment, ids = task.environment(), ["T-10300", "X-5000", "T-10100"]
    for call in (("delete_tickets", {"ids": ids}), ("get_tickets", {"ids": ["T-10200", *ids]})):
        assert environment.call(*call).result == backend.call(*call)
    assert {change.key for change in environment.outcome.changes} == {"T-10300", "T-10100"}
