"""Actors that stand in for each other.

Ray's own retries of an actor's work will not do: they are spent within seconds on a node that is
gone, and Ray can take a minute to see that and start the actor elsewhere.

Trials on Ray. Each actor is a stage like the local one, so a trial is isolated the same way.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from queue import Queue
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError

from afterrun.errors import AfterrunError
from afterrun.project.settings import Project
from afterrun.project.yaml_files import short_path
from afterrun.replay.agents import AgentChoice, choose_agent
from afterrun.replay.sandbox.process import PORTABLE_VARIABLES
from afterrun.replay.tasks.task import find_tasks
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.gate import PlannedTrial
from afterrun.replay.trials.runner import LocalExecutor, TrialResult
from afterrun.scale.cluster import (
    PATIENCE_SECONDS,
    RETRIES,
    ClusterFault,
    NodeConfig,
    Unreachable,
    WorkLost,
    join,
    leave,
    results,
)

# A trial mostly waits for its model, so grading on the same cluster keeps most of each CPU.
_CPU_SHARE = 0.01
_CLOSING_SECONDS = 10
_AFTERRUN_VARIABLES = ["AFTERRUN_*_KEY", "AFTERRUN_FORK"]

log = logging.getLogger(__name__)


@dataclass
class _ActorSetup:
    luggage: NodeConfig
    tasks: list[str]
    """Their paths in the project."""
    choice: AgentChoice
    known_tools: set[str]


class RayExecutor:
    def __init__(
        self,
        address: str,
        project: Project,
        local: LocalExecutor,
        choice: AgentChoice,
        at_once: int,
    ) -> None:
        self._address, self._project, self._local = address, project, local
        self._choice, self._at_once = choice, at_once
        self._cancelled = threading.Event()
        self._seats: Queue[int] = Queue()

    @contextmanager
    def opened(self, known_tools: set[str]) -> Iterator[None]:
        project, system = self._project, self._choice.system
        patterns = [*PORTABLE_VARIABLES, *_AFTERRUN_VARIABLES, *project.config().env]
        order = _ActorSetup(
            NodeConfig(project, patterns),
            [self._inside(task.file.path) for task in self._local.tasks.values()],
            replace(self._choice, system=system and self._inside(project.root / system)),
            known_tools,
        )
        with ExitStack() as stack:
            stack.callback(leave)
            count = min(join(self._address, project), self._at_once)
            actor = ray.remote(
                num_cpus=_CPU_SHARE,
                scheduling_strategy="SPREAD",
                max_concurrency=self._at_once + 1,
                max_restarts=-1,
            )(_TrialActor)
            actors = [actor.remote(order) for _ in range(count)]
            stack.callback(_close, actors)
            self._crew = ActorPool(actors, self._cancelled)
            said = self._crew.ask_all(lambda one: one.open.remote())
            for warning in dict.fromkeys(line for lines in said for line in lines):
                log.warning("%s", warning)
            for seat in range(self._at_once):
                self._seats.put(seat % count)
            yield

    def play(self, slot: PlannedTrial) -> Callable[[], TrialResult]:
        seat = self._seats.get()
        try:
            played: TrialResult = self._crew.ask(seat, lambda actor: actor.play.remote(slot))
            return lambda: played
        except ClusterFault as fault:  # it is not the agent's
            ending = Ending("broken", str(fault))
            return lambda: self._local.judged(slot, Attempt(self._local.tasks[slot.task]), ending)
        finally:
            self._seats.put(seat)

    def cancel(self) -> None:
        self._cancelled.set()

    def _inside(self, path: Path) -> str:
        if not (whole := Path(os.path.abspath(path))).is_relative_to(self._project.root):
            raise AfterrunError(
                f"--ray ships only the project's folder, and {short_path(path)} is outside. Move it in."
            )
        return str(whole.relative_to(self._project.root))


def _close(actors: list[ray.actor.ActorHandle]) -> None:
    """Ray would end them, but not their trials' processes and folders."""
    with suppress(RayError):
        closing = [actor.close.remote() for actor in actors]
        ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)


class _TrialActor:
    def __init__(self, order: _ActorSetup) -> None:
        self._order = order
        self._stage: LocalExecutor | None = None
        self._lock, self._open = threading.Lock(), ExitStack()
        self._idle = threading.Condition()
        self._playing = 0
        self._warnings = BufferingHandler(1000)
        logging.getLogger("afterrun").addHandler(self._warnings)

    def open(self) -> list[str]:
        """Gives what was warned of."""
        self._opened()
        return [record.getMessage() for record in self._warnings.buffer]

    def play(self, slot: PlannedTrial) -> TrialResult:
        with self._idle:
            self._playing += 1
        try:
            judge = self._opened().play(slot)
            with self._lock:  # graders run one at a time, as on one machine
                return judge()
        finally:
            with self._idle:
                self._playing -= 1
                self._idle.notify_all()

    def close(self) -> None:
        if self._stage:
            self._stage.cancel()
        with self._idle:
            self._idle.wait_for(lambda: not self._playing)
        self._open.close()

    def _opened(self) -> LocalExecutor:
        """Also after Ray has started the actor anew."""
        with self._lock:
            if self._stage is None:
                project = self._order.luggage.unpack()
                if missing := [path for path in self._order.tasks if not Path(path).exists()]:
                    raise AfterrunError(
                        f"Ray did not ship {missing[0]}. Take it out of .gitignore and .rayignore."
                    )
                tasks = find_tasks(project, [str(project.root / p) for p in self._order.tasks])
                agent = choose_agent(project, project.config(), self._order.choice)
                stage = LocalExecutor(project, tasks, agent)
                self._open.enter_context(stage.opened(self._order.known_tools))
                self._stage = stage
            return self._stage


class ActorPool:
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
