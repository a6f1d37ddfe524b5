"""Where trials are played and judged."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import Protocol

from afterrun.collector.steps import Prices
from afterrun.errors import AfterrunError
from afterrun.graders.catalog import Catalog
from afterrun.graders.grader import Grader
from afterrun.graders.judging.judge import Judge
from afterrun.model.results import Trial
from afterrun.project.settings import Project
from afterrun.replay.agents import AgentChoice, choose_agent
from afterrun.replay.simulators.records.rules import rules_version
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.agent import AgentAdapter
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.gate import PlannedTrial
from afterrun.replay.trials.server import TrialServer
from afterrun.replay.trials.verdict import judge


@dataclass
class TrialResult:
    trial: Trial
    ending: Ending
    user_cost_usd: float | None


class TrialExecutor(Protocol):
    def opened(self, known_tools: set[str]) -> AbstractContextManager[None]:
        """Raises AfterrunError if the agent is not fit for trials."""

    def play(self, slot: PlannedTrial) -> Callable[[], TrialResult]:
        """In a thread of its own. What it gives is called in the runner's, one at a time."""

    def cancel(self) -> None:
        """Ends the trials that are running."""


@dataclass
class LocalExecutor:
    tasks: dict[str, Task]
    graders: dict[str, list[Grader]]
    agent: AgentAdapter
    prices: Prices

    @contextmanager
    def opened(self, known_tools: set[str]) -> Iterator[None]:
        with TrialServer.start() as self._server, closing(self.agent):
            self.agent.check(self._server.url, list(self.tasks.values()), known_tools)
            yield

    def play(self, slot: PlannedTrial) -> Callable[[], TrialResult]:
        attempt, started = Attempt(self.tasks[slot.task], self.prices), time.monotonic()
        with closing(attempt.environment), self._server.hosting(attempt) as url:
            ending = self.agent.play(attempt, url)
        attempt.duration_ms = (time.monotonic() - started) * 1000
        return lambda: self.judged(slot, attempt, ending)

    def judged(self, slot: PlannedTrial, attempt: Attempt, ending: Ending) -> TrialResult:
        trial = judge(attempt, ending, self.graders[slot.task], slot.number)
        for grader in self.graders[slot.task]:
            if isinstance(grader.check, Judge) and (problem := grader.check.misconfigured):
                raise AfterrunError(f"the run was stopped, since {problem}.")
        trial.extra = slot.extra
        return TrialResult(trial, ending, attempt.user_cost_usd)

    def cancel(self) -> None:
        self.agent.cancel()


def stage_for(project: Project, tasks: list[Task], choice: AgentChoice) -> LocalExecutor:
    config = project.config()
    agent = choose_agent(project, config, choice)
    catalog = Catalog(project, rules_version(tasks[0].rules), config)
    graders = {task.id: catalog.build(task.file, "graders") for task in tasks}
    return LocalExecutor({task.id: task for task in tasks}, graders, agent, config.prices)
