"""Works through the queue of live judges, apart from ingest and from the code graders."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from afterrun.graders.judging import judge
from afterrun.llm import Misconfigured, Unavailable
from afterrun.pipeline.judge_scheduler import Ask, Desk, JudgeBatch
from afterrun.project.settings import JudgeSettings

LONGEST_BACKOFF = 300
_MISCONFIGURED_WAIT = 30


class JudgeWorker:
    """It has the store only to take work and to hand it in, never while a model answers."""

    def __init__(
        self, desk: Callable[[], AbstractContextManager[Desk | None]], folder: Path
    ) -> None:
        self._desk = desk
        self._lock = FileLock(folder / "judging.lock")
        self._failures: dict[str, int] = {}
        self._resume_at: dict[str, float] = {}

    def work(self, stop: threading.Event) -> bool:
        """One batch. Says whether the queue got shorter."""
        resting = {model for model, at in self._resume_at.items() if time.time() < at}
        with suppress(Timeout), self._lock.acquire(blocking=False):
            with self._desk() as desk:
                if desk is None:
                    return False
                batch = desk.take(resting)
            if not batch.asks:
                return batch.settled > 0
            try:
                asyncio.run(_ask_all(batch.asks, batch.settings, stop))
            finally:  # also after Ctrl-C: these answers are paid for
                with self._desk() as desk:
                    if desk:
                        desk.hand_in(batch)
            self._back_off(batch)
            return any(ask.reply for ask in batch.asks)
        return False

    def _back_off(self, batch: JudgeBatch) -> None:
        answering = {ask.question.model for ask in batch.asks if ask.reply}
        for model, problem in batch.problems().items():
            earlier = 0 if model in answering else self._failures.get(model, 0)
            self._failures[model] = earlier + bool(problem)
            if isinstance(problem, Misconfigured):
                self._resume_at[model] = time.time() + _MISCONFIGURED_WAIT
            elif problem:
                wait = problem.retry_after or min(2**earlier, LONGEST_BACKOFF)
                self._resume_at[model] = time.time() + wait


async def _ask_all(asks: list[Ask], settings: JudgeSettings, stop: threading.Event) -> None:
    """Once a model has had trouble with one, no other of its questions is started."""
    waiting, models, troubled = iter(asks), {}, set()
    async with AsyncExitStack() as stack:
        for name, ask in {ask.question.model: ask for ask in asks}.items():
            try:
                client = judge.judge_endpoint(name, settings).opened()
                models[name] = await stack.enter_async_context(client)
            except Misconfigured as problem:
                ask.problem = problem
                troubled.add(name)

        async def work() -> None:
            for ask in waiting:
                if (name := ask.question.model) in troubled:
                    continue
                ask.sent = True
                try:
                    ask.reply = await judge.ask_judge(models[name], ask.question, settings.timeout)
                except Unavailable as problem:
                    ask.problem = problem
                    troubled.add(name)

        workers = {asyncio.create_task(work()) for _ in range(settings.concurrency)}
        while workers and not stop.is_set():
            _, workers = await asyncio.wait(workers, timeout=0.2)
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
