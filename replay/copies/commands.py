"""Runs the command of the grader `command_passes` in the sandbox, and tells whose fault it is."""

import os
import re
import sys
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from afterrun.errors import Unknown
from afterrun.model.grading import CommandResult
from afterrun.replay.sandbox.folders import run_with
from afterrun.replay.sandbox.process import Launcher, Overrides, ProcessResult

_NOT_STARTED_STATUSES = (126, 127)
_MAX_OUTPUT = 2000


def run_command(
    command: list[str], launcher: Launcher, given: Overrides, at_start: Collection[str]
) -> CommandResult:
    """Run a command in a lent folder. `at_start` are the files that were there before the agent."""
    given = replace(given, variables={"PATH": _search_path(launcher)} | given.variables)
    result = run_with(launcher, given, command)
    if launcher.cancelled.is_set():
        raise Unknown("the run was stopped")
    streams = (text.strip()[-_MAX_OUTPUT:] for text in (result.stdout, result.stderr))
    output = "\n".join(filter(None, streams))
    if given.start_in:  # The folder's name differs from one trial to the next.
        output = output.replace(f"{given.start_in}{os.sep}", "")
    if result.refusal:
        return CommandResult(result.status, output, result.refusal.reason)
    if result.status != 0 and result.refusals:
        raise Unknown(f"the command failed, but {result.refusals[0].reason}")
    problem = None
    if _lacks_its_program(command, result, given.start_in, at_start):
        problem = f"{result.last_error_line.rstrip('.')}. Install it, or correct the command."
    return CommandResult(result.status, output, problem)


def _search_path(launcher: Launcher) -> str:
    """Return a PATH with the agent's own Python first, and Afterrun's as the last resort."""
    folders = [*os.get_exec_path(), os.path.dirname(sys.executable)]
    if python := launcher.policy.config.python:
        named = launcher.root / os.path.expanduser(python)
        folders.insert(0, str(named / "bin" if named.is_dir() else named.parent))
    return os.pathsep.join(folders)


def _lacks_its_program(
    command: list[str], result: ProcessResult, folder: Path | None, at_start: Collection[str]
) -> bool:
    """Return whether a program or a Python module was missing that the agent had not removed."""
    if result.status in _NOT_STARTED_STATUSES:
        is_own = "/" in command[0] and os.path.normpath(command[0]) in at_start
        return not (is_own and folder and not os.path.lexists(folder / command[0]))
    found = re.search(r"python[\w.]*: No module named (\w+)$", result.last_error_line)
    if not (result.status and found):
        return False
    return not any(name == f"{found[1]}.py" or name.startswith(f"{found[1]}/") for name in at_start)
