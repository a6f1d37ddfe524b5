"""Plays trials in parallel, within a budget."""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass

from afterrun.collector.prices import Prices
from afterrun.graders.grader import Grader
from afterrun.model.trials import Trial
from afterrun.replay.agents.agent import Agent
from afterrun.replay.attempt import Attempt, Ending
from afterrun.replay.budget import Budget
from afterrun.replay.gate import Slot
from afterrun.replay.task import Task
from afterrun.replay.trial_server import TrialServer
from afterrun.replay.verdict import judge


@dataclass
class Runner:
    tasks: dict[str, Task]
    graders: dict[str, list[Grader]]
    agent: Agent
    prices: Prices
    budget: Budget
    concurrency: int

    @contextmanager
    def started(self, known_tools: set[str]) -> Iterator[None]:
        """Leaving it ends the trials that are still running."""
        with (
            TrialServer.start() as self._server,
            ThreadPoolExecutor(self.concurrency, "trial") as self._pool,
        ):
            self._too_slow: set[str] = set()
            try:
                self.agent.check(self._server.url, list(self.tasks.values()), known_tools)
                yield
            finally:
                self.agent.cancel()

    def play(self, slots: list[Slot]) -> Iterator[Trial]:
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
            for _, ending, again in self._play([slot], 1):
                self._too_slow.update([slot.task] * (ending.kind == "timed out"))
                yield again

    def _play(self, slots: list[Slot], at_once: int) -> Iterator[tuple[Slot, Ending, Trial]]:
        waiting = slots[::-1]
        running: dict[Future[tuple[Attempt, Ending]], Slot] = {}
        while True:
            while waiting and len(running) < at_once and self.budget.allows(len(running)):
                slot = waiting.pop()
                running[self._pool.submit(self._attempt, self.tasks[slot.task])] = slot
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                slot, (attempt, ending) = running.pop(future), future.result()
                trial = judge(attempt, ending, self.graders[slot.task], slot.number)
                trial.extra = slot.extra
                self.budget.add([trial.transcript.cost_usd], ending.kind == "answered")
                yield slot, ending, trial

    def _attempt(self, task: Task) -> tuple[Attempt, Ending]:
        attempt, started = Attempt(task, self.prices), time.monotonic()
        with closing(attempt.environment), self._server.hosting(attempt) as url:
            ending = self.agent.play(attempt, url)
        attempt.duration_ms = (time.monotonic() - started) * 1000
        return attempt, ending
