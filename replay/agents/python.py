"""An agent that is a Python function."""

import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from afterrun.model.values import Json, parse_json
from afterrun.project.settings import Config
from afterrun.replay.agents.outside_tools import check_no_tool_ran_outside
from afterrun.replay.agents.preflight import check_name, check_report
from afterrun.replay.agents.provider_trouble import ending_after, warn_of_cuts
from afterrun.replay.sandbox.hosts import check_hosts
from afterrun.replay.sandbox.parent import LOST, Parent, parent_for
from afterrun.replay.sandbox.process import Launcher
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending

_COMMAND = [sys.executable, "-P", "-m", "afterrun.replay.sandbox.inside_python"]


class PythonAgent:
    def __init__(self, name: str, launcher: Launcher, config: Config) -> None:
        self._config = config
        self.name = name
        self._launcher = launcher
        self._job: dict[str, Json] = {
            "root": str(launcher.root),
            "agent": name,
            "hosts": config.hosts,
        }
        self._parent: Parent | None = None
        self._open = ExitStack()

    def check(self, url: str, tasks: list[Task], known_tools: set[str]) -> None:
        check_name(self.name)
        check_hosts(self._config.hosts)
        report = self._launch(url, {})
        check_report(report, self.name, self._launcher.root, known_tools)
        job = self._job | {"libraries": report["libraries"]}
        self._parent = self._open.enter_context(parent_for(job, self._launcher, url))

    def play(self, attempt: Attempt, url: str) -> Ending:
        job = {"task": attempt.briefing(), "known_arguments": _known_arguments(attempt.task)}
        report = self._launch(url, job)
        check_no_tool_ran_outside(attempt, self._config.unwrapped, report.get("wrapped", ()))
        warn_of_cuts(attempt, report.get("finishes", []))
        return ending_after(Ending(report["kind"], report["text"]), attempt, report.get("trouble"))

    def cancel(self) -> None:
        self._launcher.cancelled.set()

    def close(self) -> None:
        self._open.close()

    def _launch(self, url: str, job: dict[str, Json]) -> dict[str, Json]:
        """With no task, the process only imports the agent and describes it."""
        with tempfile.TemporaryDirectory(prefix="afterrun-") as scratch:
            report, note = Path(scratch, "report"), Path(scratch, "model")
            stdin = json.dumps(job | self._job | {"report": str(report), "model_note": str(note)})
            fork = self._parent.fork if self._parent else None
            ended = self._launcher.launch(_COMMAND, stdin, url, report.exists, fork)
            model = parse_json(note.read_text()) if note.exists() else {}
            if report.exists():
                told = parse_json(report.read_text())
                is_late = told["kind"] == "crashed" and told["text"].startswith("TimeoutError")
                if is_late and (waited := model.get("abandoned_after")):
                    model["trouble"] = _unanswered(waited)
                return {**model, **told}
        if ended.status == LOST:
            return {"kind": "broken", "text": "the process that it was forked from ended"}
        waited = time.time() - (model.get("asked_at") or time.time())
        if ended.status is None and waited > ended.timeout / 2:
            model["trouble"] = _unanswered(waited)
        return {**model, **vars(ended.as_failure())}


def _unanswered(seconds: float) -> list[str]:
    return ["outage", f"one request had no answer for {seconds:.0f} seconds"]


def _known_arguments(task: Task) -> dict[str, list[str]]:
    """By tool, those that its rule or its recordings name."""
    rules = task.rules.tools.items()
    known = {name: rule.arguments_known for name, rule in rules if not rule.is_empty}
    for call in (*task.spec.recorded.calls, *task.spec.recordings):
        if isinstance(call.arguments, dict):
            known[call.tool] = known.get(call.tool, set()) | call.arguments.keys()
    return {name: sorted(arguments) for name, arguments in known.items()}
