"""Runs k trials of each task, in parallel."""

import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

from afterrun.collector.prices import Prices
from afterrun.graders.catalog import Catalog
from afterrun.model.trials import Trial
from afterrun.replay.agents.agent import Agent
from afterrun.replay.attempt import Attempt, Ending
from afterrun.replay.task import Task
from afterrun.replay.trial_server import TrialServer
from afterrun.replay.verdict import judge


def run_trials(
    tasks: list[Task],
    catalog: Catalog,
    agent: Agent,
    *,
    known_tools: set[str],
    prices: Prices,
    k: int,
    concurrency: int,
) -> Generator[Trial, None, None]:
    """Yields trials as they finish. Closing the iterator ends those that are still running."""
    graders = {task.id: catalog.build(task.file, "graders") for task in tasks}
    with TrialServer.start() as server, ThreadPoolExecutor(concurrency, "trial") as pool:
        agent.check(server.url, tasks, known_tools)
        try:
            numbers = {
                pool.submit(_attempt, task, prices, server, agent): number
                for task in tasks
                for number in range(k)
            }
            for future in as_completed(numbers):
                attempt, ending = future.result()
                yield judge(attempt, ending, graders[attempt.task.id], numbers.pop(future))
        finally:
            agent.cancel()
            pool.shutdown(cancel_futures=True)


def _attempt(
    task: Task, prices: Prices, server: TrialServer, agent: Agent
) -> tuple[Attempt, Ending]:
    attempt = Attempt(task, prices)
    started = time.monotonic()
    with closing(attempt.environment), server.hosting(attempt) as url:
        ending = agent.play(attempt, url)
    attempt.duration_ms = (time.monotonic() - started) * 1000
    return attempt, ending
