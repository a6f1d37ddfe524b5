"""An agent that is a Python function."""

import json
import sys
import tempfile
from pathlib import Path

from afterrun.model.values import Json, parse_json
from afterrun.project import Config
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
        check_report(self._launch(url, {}), self.name, self._launcher.root, known_tools)

    def play(self, attempt: Attempt, url: str) -> Ending:
        return Ending(**self._launch(url, {"task": attempt.briefing()}))

    def cancel(self) -> None:
        self._launcher.cancelled.set()

    def _launch(self, url: str, job: dict[str, Json]) -> dict[str, Json]:
        """With no task, the process only imports the agent and describes it."""
        with tempfile.TemporaryDirectory(prefix="afterrun-") as scratch:
            report = Path(scratch, "report")
            job |= {"root": str(self._launcher.root), "agent": self.name, "report": str(report)}
            ended = self._launcher.launch(_COMMAND, json.dumps(job), url, is_done=report.exists)
            if report.exists():
                return dict(parse_json(report.read_text()))
        return vars(ended.as_failure())
