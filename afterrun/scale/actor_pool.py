"""Actors that stand in for each other.

Ray's own retries of an actor's work will not do: they are spent within seconds on a node that is
gone, and Ray can take a minute to see that and start the actor elsewhere.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray.actor import ActorHandle

from afterrun.scale.joining import PATIENCE_SECONDS, RETRIES, Unreachable, WorkLost, results

log = logging.getLogger(__name__)


class Crew:
    def __init__(self, actors: list[ActorHandle], stop: threading.Event) -> None:
        self._actors, self._stop = actors, stop
        self._has_warned = False

    def ask(self, number: int, send: Callable[[ActorHandle], Any]) -> Any:
        """Has that actor do the work, or the next one that answers."""
        for _ in range(RETRIES):
            with suppress(WorkLost):
                return self._result(send(self._answering(number)))
        return self._result(send(self._answering(number)))

    def ask_all(self, send: Callable[[ActorHandle], Any]) -> list[Any]:
        """For work that can be done twice."""
        with suppress(WorkLost):
            return results(list(map(send, self._actors)), self._stop)
        return [self.ask(number, send) for number in range(len(self._actors))]

    def _answering(self, first: int) -> ActorHandle:
        began = time.monotonic()
        while True:
            for actor in self._actors[first:] + self._actors[:first]:
                with suppress(Unreachable):
                    self._result(actor.__ray_ready__.remote())
                    return actor
            if time.monotonic() - began > PATIENCE_SECONDS and not self._has_warned:
                self._has_warned = True
                log.warning("still waiting for the Ray cluster to replace a worker that died")
            self._stop.wait(0.5)

    def _result(self, job: Any) -> Any:
        return results([job], self._stop)[0]
