"""Plays trials in parallel, within a budget."""

import logging
import time
from collections.abc import Callable, Iterator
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

_TICK_SECONDS = 1

log = logging.getLogger(__name__)


@dataclass
class Runner:
    tasks: dict[str, Task]
    graders: dict[str, list[Grader]]
    agent: Agent
    prices: Prices
    budget: Budget
    concurrency: int

    @contextmanager
    def started(self, known_tools: set[str], tick: Callable[[], None]) -> Iterator[None]:
        """`tick` is called often while trials run. Leaving ends those that are still running."""
        self._tick = tick
        self._too_slow: set[str] = set()
        self._running: dict[Future[tuple[Attempt, Ending]], Slot] = {}
        with (
            TrialServer.start() as self._server,
            closing(self.agent),
            ThreadPoolExecutor(self.concurrency, "trial") as self._pool,
        ):
            try:
                self.agent.check(self._server.url, list(self.tasks.values()), known_tools)
                yield
            finally:
                self.agent.cancel()
                self.budget.unpriced += len(self._running)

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
            log.warning("a trial of %s timed out, and is tried again alone", slot.task)
            for _, ending, again in self._play([slot], 1):
                if ending.kind == "timed out":
                    self._too_slow.add(slot.task)
                yield again

    def _play(self, slots: list[Slot], at_once: int) -> Iterator[tuple[Slot, Ending, Trial]]:
        waiting, running = slots[::-1], self._running
        while True:
            while waiting and len(running) < at_once and self.budget.allows(len(running)):
                slot = waiting.pop()
                running[self._pool.submit(self._attempt, self.tasks[slot.task])] = slot
            if not running:
                return
            self._tick()
            for future in wait(running, _TICK_SECONDS, FIRST_COMPLETED).done:
                slot, (attempt, ending) = running.pop(future), future.result()
                trial = judge(attempt, ending, self.graders[slot.task], slot.number)
                trial.extra = slot.extra
                costs = [trial.transcript.cost_usd, attempt.user_cost_usd]
                self.budget.add(costs, is_whole=ending.kind == "answered")
                yield slot, ending, trial

    def _attempt(self, task: Task) -> tuple[Attempt, Ending]:
        attempt, started = Attempt(task, self.prices), time.monotonic()
        with closing(attempt.environment), self._server.hosting(attempt) as url:
            ending = self.agent.play(attempt, url)
        attempt.duration_ms = (time.monotonic() - started) * 1000
        return attempt, ending
