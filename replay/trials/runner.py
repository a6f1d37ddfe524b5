"""Plays trials in parallel, within a budget."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass

from afterrun.model.results import Trial
from afterrun.replay.trials.attempt import Ending
from afterrun.replay.trials.budget import Budget
from afterrun.replay.trials.executor import TrialExecutor, TrialResult
from afterrun.replay.trials.gate import PlannedTrial

_TICK_SECONDS = 1

log = logging.getLogger(__name__)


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
