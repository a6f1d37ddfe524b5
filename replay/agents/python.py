"""An agent that is a Python function."""

import json
import sys
import tempfile
from pathlib import Path

from afterrun.model.values import Json, parse_json
from afterrun.project import Config
from afterrun.replay.agents.hosts import check_hosts
from afterrun.replay.agents.outside_tools import check_no_tool_ran_outside
from afterrun.replay.agents.preflight import check_name, check_report
from afterrun.replay.agents.process import Launcher
from afterrun.replay.attempt import Attempt, Ending
from afterrun.replay.task import Task

_COMMAND = [sys.executable, "-P", "-m", "afterrun.replay.agents.inside_python"]


class PythonAgent:
    def __init__(self, name: str, launcher: Launcher, config: Config) -> None:
        self._config = config
        self.name = name
        self._launcher = launcher

    def check(self, url: str, tasks: list[Task], known_tools: set[str]) -> None:
        check_name(self.name)
        check_hosts(self._config.hosts)
        check_report(self._launch(url, {}), self.name, self._launcher.root, known_tools)

    def play(self, attempt: Attempt, url: str) -> Ending:
        job = {"task": attempt.briefing(), "known_arguments": _known_arguments(attempt.task)}
        report = self._launch(url, job)
        check_no_tool_ran_outside(attempt, self._config.unwrapped, report.get("wrapped", ()))
        return Ending(report["kind"], report["text"])

    def cancel(self) -> None:
        self._launcher.cancelled.set()

    def _launch(self, url: str, job: dict[str, Json]) -> dict[str, Json]:
        """With no task, the process only imports the agent and describes it."""
        with tempfile.TemporaryDirectory(prefix="afterrun-") as scratch:
            report = Path(scratch, "report")
            job |= {"root": str(self._launcher.root), "agent": self.name, "report": str(report)}
            job["hosts"] = self._config.hosts
            ended = self._launcher.launch(_COMMAND, json.dumps(job), url, is_done=report.exists)
            if report.exists():
                return dict(parse_json(report.read_text()))
        return vars(ended.as_failure())


def _known_arguments(task: Task) -> dict[str, list[str]]:
    """By tool, those that its rule or its recordings name."""
    rules = task.rules.tools.items()
    known = {name: rule.arguments_known for name, rule in rules if not rule.is_empty}
    for call in (*task.spec.recorded.calls, *task.spec.recordings):
        if isinstance(call.arguments, dict):
            known[call.tool] = known.get(call.tool, set()) | call.arguments.keys()
    return {name: sorted(arguments) for name, arguments in known.items()}
