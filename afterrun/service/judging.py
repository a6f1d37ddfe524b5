"""Works through the queue of live judges, apart from ingest and from the code graders."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from afterrun.graders.judging import provider
from afterrun.graders.judging.provider import Misconfigured, Unavailable
from afterrun.project import JudgeSettings
from afterrun.service.judge_desk import Ask, Desk

LONGEST_BACKOFF = 300
_MISCONFIGURED_WAIT = 30


class JudgeWorker:
    """It has the store only to take work and to hand it in, never while a model answers."""

    def __init__(
        self, desk: Callable[[], AbstractContextManager[Desk | None]], folder: Path
    ) -> None:
        self._desk = desk
        self._lock = FileLock(folder / "judging.lock")
        self._failures = 0
        self.resume_at = 0.0

    def work(self, stop: threading.Event) -> bool:
        """One batch. Says whether the queue got shorter."""
        if time.time() < self.resume_at:
            return False
        with suppress(Timeout), self._lock.acquire(blocking=False):
            with self._desk() as desk:
                if desk is None:
                    return False
                batch = desk.take()
            if not batch.asks:
                return batch.settled > 0
            try:
                asyncio.run(_ask_all(batch.asks, batch.settings, stop))
            finally:  # also after Ctrl-C: these answers are paid for
                with self._desk() as desk:
                    if desk:
                        desk.hand_in(batch)
            self._back_off(batch.asks)
            return any(ask.reply for ask in batch.asks)
        return False

    def _back_off(self, asks: list[Ask]) -> None:
        problems = [ask.problem for ask in asks if ask.problem]
        has_answered = any(ask.reply for ask in asks)
        self._failures = bool(problems) + (0 if has_answered else self._failures)
        if any(isinstance(problem, Misconfigured) for problem in problems):
            self.resume_at = time.time() + _MISCONFIGURED_WAIT
        elif problems:
            asked = max(problem.retry_after or 0 for problem in problems)
            wait = min(2 ** min(self._failures - 1, 20), LONGEST_BACKOFF)
            self.resume_at = time.time() + (asked or wait)


async def _ask_all(asks: list[Ask], settings: JudgeSettings, stop: threading.Event) -> None:
    """Once the provider has had trouble with one, no other is started."""
    waiting = asks[::-1]
    async with AsyncExitStack() as stack:
        try:
            models = {
                name: await stack.enter_async_context(provider.opened(name, settings))
                for name in {ask.question.model for ask in asks}
            }
        except Misconfigured as problem:
            asks[0].problem = problem
            return

        async def work() -> None:
            while waiting:
                ask = waiting.pop()
                ask.sent = True
                try:
                    model = models[ask.question.model]
                    ask.reply = await provider.ask(model, ask.question, settings.timeout)
                except Unavailable as problem:
                    ask.problem = problem
                    waiting.clear()

        workers = {asyncio.create_task(work()) for _ in range(settings.concurrency)}
        while workers and not stop.is_set():
            _, workers = await asyncio.wait(workers, timeout=0.2)
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
