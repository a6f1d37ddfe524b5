"""Plays a scripted agent against a task, in this process."""

from contextlib import contextmanager

from afterrun import load_task
from afterrun.graders.catalog import Catalog
from afterrun.project.settings import Project
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.server import TrialServer
from afterrun.replay.trials.verdict import decide_trial
from afterrun.sdk.trial import current
from helpers import NEW, OLD

SEED = {"orders": {"A-100": {"order_id": "A-100", "status": "pending", "address": OLD}}}
MOVED = {"state": {"path": "orders.A-100.address", "equals": NEW}}
LOOK = ("get_order", {"order_id": "A-100"})


def write(address):
    return "update_address", {"order_id": "A-100", "address": address}


def judged(project, task, *steps):
    """Play the steps against a task, and return the graded trial.

    `task` is a file's path or its content. A step is a call or a reply, and the last may be an
    Ending.
    """
    if isinstance(task, dict):
        task = project.write("evals/tasks/t.yaml", {"input": "Hi", "seed": SEED} | task)
    task = load_task(task)
    attempt, ending = Attempt(task), Ending("answered", "Done.")
    for step in steps:
        if isinstance(step, tuple):
            attempt.call(*step)
        elif isinstance(step, str):
            ending = Ending("answered", step)
            attempt.next_turn(step)
        else:
            ending = step
    return decide_trial(
        attempt, ending, Catalog(Project(project.root)).build(task.file, "graders"), 0
    )


@contextmanager
def as_a_trial(project, monkeypatch, rules, task):
    """Make this process a trial of a task, and yield its attempt."""
    project.write("evals/tools.yaml", rules)
    attempt = Attempt(load_task(project.write("evals/tasks/t.yaml", {"input": "Hi"} | task)))
    monkeypatch.setattr(current, "context_parts", set())
    with TrialServer.start() as server, server.hosting(attempt) as url:
        monkeypatch.setenv("AFTERRUN_TRIAL_URL", url)
        yield attempt
