"""Gives the grader `command_passes` its results: from a trial's copy, or from its known files."""

import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial

from afterrun.errors import AfterrunError, Unknown
from afterrun.graders.grader import Grader
from afterrun.graders.outcome import command_passes
from afterrun.model.grading import CommandResult
from afterrun.model.outcome import Outcome
from afterrun.replay.copies.copy import Copy
from afterrun.replay.copies.environment import CopyEnvironment, policy_of
from afterrun.replay.copies.known_files import run_on_known_files
from afterrun.replay.copies.workspace import FILES
from afterrun.replay.sandbox.process import Launcher
from afterrun.replay.simulators.files.seed import tree_of
from afterrun.replay.tasks.task import Task

Results = dict[tuple[str | float, ...], CommandResult | str]
"""By a command's words and time limit, what came of it, or why that is not known."""


def run_commands(
    task: Task,
    copy: Copy | None,
    graders: Iterable[Grader],
    cancelled: threading.Event | None = None,
) -> Results:
    """Run the graders' commands in order. The copy is gone by the time that they are asked."""
    results: Results = {}
    for settings in (one.settings for one in graders if one.check is command_passes):
        command, seconds = settings["command"], settings["timeout"]
        if copy and _is_run_on_copy(task) and (key := (*command, seconds)) not in results:
            results[key] = _result_of(partial(copy.run, command, seconds, cancelled))
    return results


def result_of_command(
    task: Task, outcome: Outcome, results: Results, command: list[str], seconds: float
) -> CommandResult:
    """Return what a command does on an episode's files, or raise Unknown."""
    key: tuple[str | float, ...] = (*command, seconds)
    if key not in results and not _is_run_on_copy(task):
        launcher = Launcher(policy_of(task.project), seconds)
        run = partial(
            run_on_known_files, command, launcher, outcome, tree_of(task.spec.seeds.get(FILES))
        )
        results[key] = _result_of(run)
    elif key not in results and task.fixture:
        if any(task.fixture.holds(change.table) for change in outcome.changes):
            raise Unknown("the copy was not kept as it was at that point")
        with closing(task.environment()) as fresh:
            assert isinstance(fresh, CopyEnvironment) and fresh.copy
            results[key] = _result_of(partial(fresh.copy.run, command, seconds))
    if isinstance(result := results[key], str):
        raise Unknown(result)
    return result


def _is_run_on_copy(task: Task) -> bool:
    """Return false if there is no copy, or if it is only a database beside simulated files."""
    fixture = task.fixture
    return bool(fixture and (fixture.settings.workspace or FILES not in task.spec.seeds))


def _result_of(run: Callable[[], CommandResult]) -> CommandResult | str:
    try:
        return run()
    except Unknown as problem:
        return str(problem)
    except AfterrunError as problem:
        return CommandResult(None, "", str(problem))
