"""Gives the grader `command_passes` its results: from a trial's copy, or from its known files."""

import threading
from collections.abc import Iterable
from contextlib import closing

from afterrun.errors import AfterrunError, Unknown
from afterrun.graders.grader import Grader
from afterrun.graders.outcome import command_passes
from afterrun.model.grading import CommandResult
from afterrun.model.outcome import Outcome
from afterrun.replay.copies.copy import Copy
from afterrun.replay.copies.environment import CopyEnvironment
from afterrun.replay.tasks.task import Task

Results = dict[tuple[str | float, ...], CommandResult | str]
"""By a command's words and time limit, what came of it, or why that is not known."""


def run_commands(
    copy: Copy | None, graders: Iterable[Grader], cancelled: threading.Event | None = None
) -> Results:
    """Run the graders' commands in order. The copy is gone by the time that they are asked."""
    wanted = (one.settings for one in graders if copy and one.check is command_passes)
    keys = dict.fromkeys((*settings["command"], settings["timeout"]) for settings in wanted)
    return {key: _run(copy, list(key[:-1]), key[-1], cancelled) for key in keys if copy}


def result_of_command(
    task: Task, outcome: Outcome, results: Results, command: list[str], seconds: float
) -> CommandResult:
    """Return what a command does on an episode's files, or raise Unknown."""
    key: tuple[str | float, ...] = (*command, seconds)
    if key not in results:
        if not task.fixture:
            raise Unknown("the task has no files to run it on: give it an `environment`")
        if any(task.fixture.holds(change.table) for change in outcome.changes):
            raise Unknown("the copy was not kept as it was at that point")
        with closing(task.environment()) as fresh:
            assert isinstance(fresh, CopyEnvironment) and fresh.copy
            results[key] = _run(fresh.copy, command, seconds)
    if isinstance(result := results[key], str):
        raise Unknown(result)
    return result


def _run(
    copy: Copy, command: list[str], seconds: float, cancelled: threading.Event | None = None
) -> CommandResult | str:
    try:
        return copy.run(command, seconds, cancelled or threading.Event())
    except Unknown as problem:
        return str(problem)
    except AfterrunError as problem:
        return CommandResult(None, "", str(problem))
