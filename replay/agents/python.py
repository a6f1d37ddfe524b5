"""The adapter for an agent that is a Python function, and its check before the first trial.

The check imports the agent in a process of its own, and makes sure that every known tool is
marked.
"""

import json
import os
import re
import shutil
import sys
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

from afterrun.errors import AfterrunError
from afterrun.model.values import Json, parse_json
from afterrun.project.settings import Config
from afterrun.replay.agents.diagnosis import (
    check_no_tool_ran_outside,
    failure_ending,
    note_refusals,
    warn_of_cut_replies,
    with_provider_trouble,
)
from afterrun.replay.agents.marks import check_marks
from afterrun.replay.sandbox import other_python
from afterrun.replay.sandbox.plan import MODEL_NOTE, MODEL_WAIT, REPORT
from afterrun.replay.sandbox.process import ForkClient, Launcher, ProcessResult
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending

_BORROWED = ("afterrun", "wrapt")
_COMMAND = [sys.executable, "-P", "-m", "afterrun.replay.sandbox.python_trial"]


class PythonAgent:
    """Runs each trial in one process of `sandbox.python_trial`, which is a fork where possible."""

    def __init__(self, name: str, launcher: Launcher, config: Config) -> None:
        self._config = config
        self.name = name
        self._launcher = launcher
        self._job: dict[str, Json] = {
            "root": str(launcher.root),
            "agent": name,
        }
        self._command = _command_in(config.python, launcher.root) if config.python else _COMMAND
        self._fork_client: ForkClient | None = None
        self._cleanup = ExitStack()

    def check(self, url: str, tasks: list[Task], known_tools: set[str]) -> None:
        _check_name(self.name)
        report, result = self._launch(url, {})
        if result.refusal or (report["kind"] != "inspected" and result.refusals):
            refusal = result.refusal or result.refusals[0]
            raise AfterrunError(f"cannot load the agent {self.name}: {refusal.reason}")
        _check_report(report, self.name, self._launcher.root)
        check_marks(report, self._launcher.root, known_tools)
        if self._command == _COMMAND:
            job = self._job | {"libraries": report["libraries"]}
            self._fork_client = self._cleanup.enter_context(self._launcher.preloaded(job, url))

    def run_trial(self, attempt: Attempt, url: str) -> Ending:
        report, result = self._launch(url, {"task": attempt.agent_input()})
        note_refusals(result, attempt)
        if result.refusal:
            return Ending("broken", result.refusal.reason, result.refusal.at)
        wrapped = None if report.get("marks_every_tool") else report.get("wrapped", ())
        check_no_tool_ran_outside(attempt, self._config.unwrapped, wrapped)
        warn_of_cut_replies(attempt, report.get("finishes", []))
        ending = Ending(report["kind"], report["text"])
        return with_provider_trouble(ending, attempt, report.get("trouble"))

    def cancel(self) -> None:
        self._launcher.cancelled.set()

    def close(self) -> None:
        self._cleanup.close()

    def _launch(self, url: str, job: dict[str, Json]) -> tuple[dict[str, Json], ProcessResult]:
        """Run a job in a new process. Return its report with its model note, and its result.

        With no task in the job, the process only imports the agent and describes it.
        """
        launcher, stdin = self._launcher, json.dumps(job | self._job)
        with launcher.start(
            self._command, url, stdin=stdin, fork_client=self._fork_client
        ) as process:
            report, note = process.notes / REPORT, process.notes / MODEL_NOTE
            result = launcher.finish(process, report.exists)
            model = parse_json(note.read_text("utf-8")) if note.exists() else {}
            if report.exists():
                reported = parse_json(report.read_text("utf-8"))
                kind, text = reported["kind"], reported.get("text")
                is_late = kind == "crashed" and text.startswith("TimeoutError")
                if is_late and (waited := model.get("abandoned_after")):
                    model["trouble"] = _silent_provider(waited)
                return {**model, **reported}, process.result(text if kind != "answered" else None)
            waited = _seconds_waited(process.notes / MODEL_WAIT)
        if result.status is None and waited > launcher.timeout / 2:
            model["trouble"] = _silent_provider(waited)
        return {**model, **vars(failure_ending(result, launcher.timeout))}, result


def _command_in(python: str, root: Path) -> list[str]:
    """Return the command that runs a trial in another Python, which is named by `python`."""
    named = root / os.path.expanduser(python)
    candidates = map(str, [named / "bin" / "python", named / "Scripts" / "python", named, python])
    if not (found := next(filter(None, map(shutil.which, candidates)), None)):
        raise AfterrunError(
            f"`python` in afterrun.yaml names {python}, where there is no Python. Name the agent's "
            "virtual environment, such as .venv."
        )
    folders = (os.path.dirname(str(spec and spec.origin)) for spec in map(find_spec, _BORROWED))
    return [os.path.abspath(found), other_python.__file__, *folders]


def _seconds_waited(wait_file: Path) -> float:
    """Return how long the agent had been waiting for its provider when its process ended."""
    # The file is missing or empty if the agent never called its model.
    with suppress(OSError, ValueError):
        if since := float(wait_file.read_text("utf-8").partition("\n")[0]):
            return time.time() - since
    return 0


def _silent_provider(seconds: float) -> list[str]:
    return ["outage", f"one request had no answer for {seconds:.0f} seconds"]


def _check_name(agent: str) -> None:
    if not re.fullmatch(r"[\w.]+:[\w.]+", agent) or ".py:" in agent:
        raise AfterrunError(
            f"the agent {agent!r} is not of the form MODULE:FUNCTION. "
            "Write it like support.agent:answer."
        )


def _check_report(report: dict[str, Json], agent: str, root: Path) -> None:
    """Raise AfterrunError if the agent did not load."""
    if report.get("gave_up"):
        raise AfterrunError(f"cannot load the agent {agent}: {report['text']}")
    if report["kind"] != "inspected":
        elsewhere = " If it has a virtual environment of its own, name that under `python`." * (
            report["text"].startswith("ModuleNotFoundError")
        )
        raise AfterrunError(
            f"cannot load the agent {agent}: {report['text'].rstrip('.')}. It is imported "
            f"from {root}, with only the variables under `env` in "
            f"afterrun.yaml and the model's keys.{elsewhere}"
        )
