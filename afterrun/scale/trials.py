"""Trials on Ray. Each actor is a stage like the local one, so a trial is isolated the same way."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from queue import Queue

import ray
from ray.exceptions import RayError

from afterrun.errors import AfterrunError
from afterrun.project.settings import Project
from afterrun.project.yaml_files import shown
from afterrun.replay.agents.choice import AgentChoice
from afterrun.replay.sandbox.process import PORTABLE_VARIABLES
from afterrun.replay.tasks.task import find_tasks
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.executor import LocalStage, Played, stage_for
from afterrun.replay.trials.gate import Slot
from afterrun.scale.actor_pool import Crew
from afterrun.scale.joining import ClusterFault, Luggage, join, leave

# A trial mostly waits for its model, so grading on the same cluster keeps most of each CPU.
_CPU_SHARE = 0.01
_CLOSING_SECONDS = 10
_OWN_VARIABLES = ["AFTERRUN_*_KEY", "AFTERRUN_FORK"]

log = logging.getLogger(__name__)


@dataclass
class _Order:
    luggage: Luggage
    tasks: list[str]
    """Their paths in the project."""
    choice: AgentChoice
    known_tools: set[str]


class ClusterStage:
    def __init__(
        self, address: str, project: Project, local: LocalStage, choice: AgentChoice, at_once: int
    ) -> None:
        self._address, self._project, self._local = address, project, local
        self._choice, self._at_once = choice, at_once
        self._cancelled = threading.Event()
        self._seats: Queue[int] = Queue()

    @contextmanager
    def opened(self, known_tools: set[str]) -> Iterator[None]:
        project, system = self._project, self._choice.system
        patterns = [*PORTABLE_VARIABLES, *_OWN_VARIABLES, *project.config().env]
        order = _Order(
            Luggage(project, patterns),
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
            )(_Actor)
            actors = [actor.remote(order) for _ in range(count)]
            stack.callback(_close, actors)
            self._crew = Crew(actors, self._cancelled)
            said = self._crew.ask_all(lambda one: one.open.remote())
            for warning in dict.fromkeys(line for lines in said for line in lines):
                log.warning("%s", warning)
            for seat in range(self._at_once):
                self._seats.put(seat % count)
            yield

    def play(self, slot: Slot) -> Callable[[], Played]:
        seat = self._seats.get()
        try:
            played: Played = self._crew.ask(seat, lambda actor: actor.play.remote(slot))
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
                f"--ray ships only the project's folder, and {shown(path)} is outside. Move it in."
            )
        return str(whole.relative_to(self._project.root))


class _Actor:
    def __init__(self, order: _Order) -> None:
        self._order = order
        self._stage: LocalStage | None = None
        self._lock, self._open = threading.Lock(), ExitStack()
        self._idle = threading.Condition()
        self._playing = 0
        self._warnings = BufferingHandler(1000)
        logging.getLogger("afterrun").addHandler(self._warnings)

    def open(self) -> list[str]:
        """Gives what was warned of."""
        self._opened()
        return [record.getMessage() for record in self._warnings.buffer]

    def play(self, slot: Slot) -> Played:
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

    def _opened(self) -> LocalStage:
        """Also after Ray has started the actor anew."""
        with self._lock:
            if self._stage is None:
                project = self._order.luggage.unpack()
                if missing := [path for path in self._order.tasks if not Path(path).exists()]:
                    raise AfterrunError(
                        f"Ray did not ship {missing[0]}. Take it out of .gitignore and .rayignore."
                    )
                tasks = find_tasks(project, [str(project.root / p) for p in self._order.tasks])
                stage = stage_for(project, tasks, self._order.choice)
                self._open.enter_context(stage.opened(self._order.known_tools))
                self._stage = stage
            return self._stage


def _close(actors: list[ray.actor.ActorHandle]) -> None:
    """Ray would end them, but not their trials' processes and folders."""
    with suppress(RayError):
        closing = [actor.close.remote() for actor in actors]
        ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
