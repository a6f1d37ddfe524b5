"""Runs trials."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import Protocol

from afterrun.errors import AfterrunError
from afterrun.graders.catalog import Catalog
from afterrun.graders.judging.judge import Judge
from afterrun.model.results import Run, Trial
from afterrun.project.settings import Project
from afterrun.replay.simulators.records.rules import rules_version
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.gate import PlannedTrial
from afterrun.replay.trials.server import TrialServer
from afterrun.replay.trials.verdict import decide_trial

_TICK_SECONDS = 1

log = logging.getLogger(__name__)


class AgentAdapter(Protocol):
    name: str
    """As a run's record and its report show it."""

    def check(self, url: str, tasks: list[Task], known_tools: set[str]) -> None:
        """Before the first trial. Raises AfterrunError. No trial is running at `url`."""

    def play(self, attempt: Attempt, url: str) -> Ending:
        """One trial, in a thread of its own. An AfterrunError stops the whole run."""

    def cancel(self) -> None:
        """Ends the trials that are running."""

    def close(self) -> None:
        """Once no trial is running."""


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


class LocalExecutor:
    def __init__(self, project: Project, tasks: list[Task], agent: AgentAdapter) -> None:
        config = project.config()
        catalog = Catalog(project, rules_version(tasks[0].rules), config)
        self.tasks = {task.id: task for task in tasks}
        self.graders = {task.id: catalog.build(task.file, "graders") for task in tasks}
        self.agent = agent
        self._prices = config.prices

    @contextmanager
    def opened(self, known_tools: set[str]) -> Iterator[None]:
        with TrialServer.start() as self._server, closing(self.agent):
            self.agent.check(self._server.url, list(self.tasks.values()), known_tools)
            yield

    def play(self, slot: PlannedTrial) -> Callable[[], TrialResult]:
        attempt, started = Attempt(self.tasks[slot.task], self._prices), time.monotonic()
        with closing(attempt.environment), self._server.hosting(attempt) as url:
            ending = self.agent.play(attempt, url)
        attempt.duration_ms = (time.monotonic() - started) * 1000
        return lambda: self.judged(slot, attempt, ending)

    def judged(self, slot: PlannedTrial, attempt: Attempt, ending: Ending) -> TrialResult:
        trial = decide_trial(attempt, ending, self.graders[slot.task], slot.number)
        for grader in self.graders[slot.task]:
            if isinstance(grader.check, Judge) and (problem := grader.check.misconfigured):
                raise AfterrunError(f"the run was stopped, since {problem}.")
        trial.extra = slot.extra
        return TrialResult(trial, ending, attempt.user_cost_usd)

    def cancel(self) -> None:
        self.agent.cancel()


@dataclass
class Budget:
    cap: float | None
    spent: float | None = 0
    """None once a trial has answered without showing what it cost."""
    unpriced: int = 0
    """Attempts that broke off without showing it. They may have made no model call."""
    _dearest: float | None = None

    def add(self, costs: list[float | None], is_whole: bool) -> None:
        known = sum(cost for cost in costs if cost is not None)
        if None not in costs:
            self._dearest = max(self._dearest or 0, known)
        elif is_whole:
            self.spent = None
        else:
            self.unpriced += 1
        if self.spent is not None:
            self.spent += known

    def carry_over(self, run: Run) -> None:
        self.spent, self.unpriced = run.record.cost_usd, run.record.unpriced
        self._dearest = max(
            (t.cost_usd for t in run.trials if t.cost_usd is not None), default=None
        )

    def allows(self, running: int) -> bool:
        """Each trial is expected to cost as much as the dearest so far, so the first runs alone."""
        if self.cap is None:
            return True
        if self.spent is None:
            return False
        if self._dearest is None:
            return self.spent < self.cap and not running
        return self.spent + (self.unpriced + running + 1) * self._dearest <= self.cap

    @property
    def cost(self) -> float | None:
        """Attempts that all broke off are not known to have been free."""
        return None if self.unpriced and not self.spent else self.spent

    @property
    def refusal(self) -> str:
        if self.spent is None:
            return (
                "--max-cost cannot be kept, since a trial's cost is not known. Have the agent "
                "send spans with its token counts, and add its model under `prices`."
            )
        spent = "at least " * bool(self.unpriced) + f"${self.spent:.4f} is spent"
        return f"{spent}, and another trial could pass --max-cost {self.cap:g}. Raise it."


@dataclass
class Runner:
    stage: TrialExecutor
    budget: Budget
    concurrency: int

    @contextmanager
    def started(self, known_tools: set[str], tick: Callable[[], None]) -> Iterator[None]:
        """`tick` is called often while trials run. Leaving ends those that are still running."""
        self._tick = tick
        self._too_slow: set[str] = set()
        self._running: dict[Future[Callable[[], TrialResult]], PlannedTrial] = {}
        with (
            self.stage.opened(known_tools),
            ThreadPoolExecutor(self.concurrency, "trial") as self._pool,
        ):
            try:
                yield
            finally:
                self.stage.cancel()
                self.budget.unpriced += len(self._running)

    def play(self, slots: list[PlannedTrial]) -> Iterator[Trial]:
        """As they finish. Fewer than were asked for, if the budget runs out."""
        late = []
        for slot, ending, trial in self._play(slots, self.concurrency):
            if ending.kind == "timed out":
                late.append((slot, trial))
            else:
                yield trial
        # A crowded machine is not the agent's fault. One timeout alone settles that for its task.
        for slot, trial in late:
            if slot.task in self._too_slow:
                yield trial
                continue
            log.warning("a trial of %s timed out, and is tried again alone", slot.task)
            for _, ending, again in self._play([slot], 1):
                if ending.kind == "timed out":
                    self._too_slow.add(slot.task)
                yield again

    def _play(
        self, slots: list[PlannedTrial], at_once: int
    ) -> Iterator[tuple[PlannedTrial, Ending, Trial]]:
        waiting, running = slots[::-1], self._running
        while True:
            while waiting and len(running) < at_once and self.budget.allows(len(running)):
                slot = waiting.pop()
                running[self._pool.submit(self.stage.play, slot)] = slot
            if not running:
                return
            self._tick()
            for future in wait(running, _TICK_SECONDS, FIRST_COMPLETED).done:
                slot, played = running.pop(future), future.result()()
                costs = [played.trial.transcript.cost_usd, played.user_cost_usd]
                self.budget.add(costs, is_whole=played.ending.kind == "answered")
                yield slot, played.ending, played.trial
