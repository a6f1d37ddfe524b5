"""Requests that arrive during one commit go into the next one together."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from afterrun.collector.otlp import Refused
from afterrun.store.database import STORAGE_FAULTS

Item = TypeVar("Item")
Answer = TypeVar("Answer")


@dataclass
class _Waiter(Generic[Item, Answer]):
    item: Item
    answer: Future[Answer] = field(default_factory=Future)
    woken: threading.Event = field(default_factory=threading.Event)
    """With its answer, or to commit for all who wait."""


class SharedCommits(Generic[Item, Answer]):
    def __init__(self, commit: Callable[[list[Item]], list[Answer]]) -> None:
        self._commit = commit
        self._queue: list[_Waiter[Item, Answer]] = []
        self._lock = threading.Lock()

    def submit(self, item: Item) -> Answer:
        """Returns once it is committed, by this thread or by another."""
        waiter = _Waiter[Item, Answer](item)
        with self._lock:
            self._queue.append(waiter)
            is_first = len(self._queue) == 1
        if not is_first:
            waiter.woken.wait()
        if not waiter.answer.done():
            self._lead()
        return waiter.answer.result()

    def _lead(self) -> None:
        with self._lock:
            group = list(self._queue)
        try:
            self._settle(group)
        finally:
            with self._lock:
                del self._queue[: len(group)]
                for waiter in group + self._queue[:1]:
                    waiter.woken.set()

    def _settle(self, group: list[_Waiter[Item, Answer]]) -> None:
        try:
            answers = self._commit([waiter.item for waiter in group])
        except Exception as error:
            may_be_ones_fault = len(group) > 1 and not isinstance(error, (Refused, *STORAGE_FAULTS))
            for waiter in group:
                self._settle([waiter]) if may_be_ones_fault else waiter.answer.set_exception(error)
        else:
            for waiter, answer in zip(group, answers, strict=True):
                waiter.answer.set_result(answer)
