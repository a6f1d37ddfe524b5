"""Requests that arrive during one commit go into the next one together."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from afterrun.collector.receiver import Refused
from afterrun.store.database import STORAGE_FAULTS

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class SharedCommits(Generic[Item, Answer]):
    def __init__(self, commit: Callable[[list[Item]], list[Answer]]) -> None:
        self._commit = commit
        self._waiting: list[tuple[Item, Future[Answer]]] = []
        self._is_committing = False
        self._turn = threading.Condition()

    def submit(self, item: Item) -> Answer:
        """Returns once it is committed, by this thread or by another."""
        answer = Future[Answer]()
        with self._turn:
            self._waiting.append((item, answer))
            self._turn.wait_for(lambda: answer.done() or not self._is_committing)
            if answer.done():
                return answer.result()
            group, self._waiting, self._is_committing = self._waiting, [], True
        try:
            self._settle(group)
        finally:
            with self._turn:
                self._is_committing = False
                self._turn.notify_all()
        return answer.result()

    def _settle(self, group: list[tuple[Item, Future[Answer]]]) -> None:
        try:
            answers = self._commit([item for item, _ in group])
        except Exception as error:
            may_be_ones_fault = len(group) > 1 and not isinstance(error, (Refused, *STORAGE_FAULTS))
            for member in group:
                self._settle([member]) if may_be_ones_fault else member[1].set_exception(error)
        else:
            for (_, future), answer in zip(group, answers, strict=True):
                future.set_result(answer)
