"""Runs trials on a Ray cluster.

Each actor holds a `LocalExecutor`, so a trial is isolated and graded as it is on one machine.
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
from afterrun.replay.copies.environment import Fixture
from afterrun.replay.sandbox.policy import Policy
from afterrun.replay.tasks.task import Task, find_tasks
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
_ANSWER_SECONDS, _LONGEST_SILENCE_SECONDS = 15, 300
_AFTERRUN_VARIABLES = ["AFTERRUN_*_KEY", "AFTERRUN_FORK"]

log = logging.getLogger(__name__)


@dataclass
class _ActorSetup:
    """What an actor needs to build the same executor as the driver has."""

    node_config: NodeConfig
    tasks: list[str]
    """The paths of the task files, relative to the project."""
    choice: AgentChoice
    known_tools: set[str]
    fixtures: dict[str, str]
    """The hash of each task's fixture, which a node's copy of the project must match."""


class RayExecutor:
    """A `TrialExecutor` that spreads trials over Ray actors, at most one for each CPU."""

    def __init__(
        self,
        address: str,
        project: Project,
        local: LocalExecutor,
        choice: AgentChoice,
        concurrency: int,
    ) -> None:
        self._address, self._project, self._local = address, project, local
        self._choice, self._concurrency = choice, concurrency
        self._cancelled = threading.Event()
        self._free_actors: Queue[int] = Queue()

    @contextmanager
    def opened(self, known_tools: set[str]) -> Iterator[None]:
        project, system = self._project, self._choice.system
        policy = Policy(project, project.config())
        fixtures = [task.fixture for task in self._local.tasks.values() if task.fixture]
        _refuse_unshipped(fixtures)
        servers = {one.settings.postgres.server for one in fixtures if one.settings.postgres}
        variables = policy.portable_variables | {n: policy.known_variables[n] for n in servers}
        setup = _ActorSetup(
            NodeConfig(project, _AFTERRUN_VARIABLES, variables),
            [self._relative_path(task.file.path) for task in self._local.tasks.values()],
            replace(self._choice, system=system and self._relative_path(project.root / system)),
            known_tools,
            {one.task: one.survey.digest for one in fixtures},
        )
        with ExitStack() as stack:
            stack.callback(leave)
            count = min(join(self._address, project), self._concurrency)
            actor = ray.remote(
                num_cpus=_CPU_SHARE,
                scheduling_strategy="SPREAD",
                max_concurrency=self._concurrency + 1,
                max_restarts=-1,
            )(_TrialActor)
            actors = [actor.remote(setup) for _ in range(count)]
            stack.callback(_close, actors)
            self._pool = ActorPool(actors, self._cancelled)
            warnings = self._pool.call_all(lambda one: one.open.remote())
            for warning in dict.fromkeys(line for lines in warnings for line in lines):
                log.warning("%s", warning)
            for index in range(self._concurrency):
                self._free_actors.put(index % count)
            yield

    def run_trial(self, planned: PlannedTrial) -> Callable[[], TrialResult]:
        index = self._free_actors.get()
        try:
            result: TrialResult = self._pool.call(
                index, lambda actor: actor.run_trial.remote(planned)
            )
            return lambda: result
        except ClusterFault as fault:  # The agent is not to blame.
            attempt, ending = Attempt(self._local.tasks[planned.task]), Ending("broken", str(fault))
            attempt.environment.close()
            return lambda: self._local.grade(planned, attempt, ending)
        finally:
            self._free_actors.put(index)

    def cancel(self) -> None:
        self._cancelled.set()

    def _relative_path(self, path: Path) -> str:
        """Return a path relative to the project, or raise AfterrunError if it lies outside."""
        if not (whole := Path(os.path.abspath(path))).is_relative_to(self._project.root):
            raise AfterrunError(
                f"--ray ships only the project's folder, and {short_path(path)} is outside. "
                "Move it in."
            )
        return str(whole.relative_to(self._project.root))


def _refuse_unshipped(fixtures: list[Fixture]) -> None:
    """Raise AfterrunError for a workspace that needs a folder which is never shipped."""
    for fixture in fixtures:
        named = fixture.settings.workspace
        for folder in (".git", ".venv", "venv") if named else ():
            if (fixture.project.root / f"{named}/{folder}").is_dir():
                raise AfterrunError(f"--ray does not ship {named}/{folder}. Run without --ray.")


def _check_shipped(tasks: list[Task], digests: dict[str, str]) -> None:
    advice = "Take the fixture's files out of .gitignore and .rayignore."
    for fixture in (task.fixture for task in tasks if task.fixture):
        try:
            digest = fixture.survey.digest
        except AfterrunError as problem:
            is_missing = "does not exist" in str(problem)
            raise AfterrunError(f"on a Ray node, {problem}" + f" {advice}" * is_missing) from None
        if digest != digests.get(fixture.task):
            raise AfterrunError(f"the fixture of {fixture.task} differs on a Ray node. {advice}")


def _close(actors: list[ray.actor.ActorHandle]) -> None:
    """Ask the actors to clean up.

    Ray would end them, but not their trials' processes and folders.
    """
    with suppress(RayError):
        closing = [actor.close.remote() for actor in actors]
        ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)


class _TrialActor:
    """Runs trials on one node, several at once."""

    def __init__(self, setup: _ActorSetup) -> None:
        self._setup = setup
        self._executor: LocalExecutor | None = None
        self._lock, self._cleanup = threading.Lock(), ExitStack()
        self._idle = threading.Condition()
        self._running = 0
        self._warnings = BufferingHandler(1000)
        logging.getLogger("afterrun").addHandler(self._warnings)

    def open(self) -> list[str]:
        """Check the agent, and return the warnings that were logged."""
        self._open_executor()
        return [record.getMessage() for record in self._warnings.buffer]

    def run_trial(self, planned: PlannedTrial) -> TrialResult:
        with self._idle:
            self._running += 1
        try:
            grade = self._open_executor().run_trial(planned)
            with self._lock:  # Graders run one at a time, as on one machine.
                return grade()
        finally:
            with self._idle:
                self._running -= 1
                self._idle.notify_all()

    def close(self) -> None:
        if self._executor:
            self._executor.cancel()
        with self._idle:
            self._idle.wait_for(lambda: not self._running)
        self._cleanup.close()

    def _open_executor(self) -> LocalExecutor:
        """Return the executor, and open it first if this actor is new or was restarted."""
        with self._lock:
            if self._executor is None:
                project = self._setup.node_config.unpack()
                if missing := [path for path in self._setup.tasks if not Path(path).exists()]:
                    raise AfterrunError(
                        f"Ray did not ship {missing[0]}. Take it out of .gitignore and .rayignore."
                    )
                tasks = find_tasks(project, [str(project.root / p) for p in self._setup.tasks])
                _check_shipped(tasks, self._setup.fixtures)
                agent = choose_agent(project, project.config(), self._setup.choice, tasks)
                executor = LocalExecutor(project, tasks, agent)
                self._cleanup.enter_context(executor.opened(self._setup.known_tools))
                self._executor = executor
            return self._executor


class ActorPool:
    """Sends work to an actor, and to another one if that actor is lost or does not answer.

    Ray's own retries will not do: they are spent within seconds on a node that is gone. Until Ray
    notices that, it also places new actors there, and their calls neither return nor fail.
    """

    def __init__(self, actors: list[ActorHandle], stop: threading.Event) -> None:
        self._actors, self._stop = actors, stop
        self._pings = {actor: _ping(actor) for actor in actors}
        """The pings that are not answered yet, each with the time after which nobody waits."""
        self._silent_since: float | None = None
        self._has_warned = False

    def call(self, index: int, send: Callable[[ActorHandle], Any]) -> Any:
        """Have the actor at `index` do the work, or else the next one that is reachable."""
        for _ in range(RETRIES):
            with suppress(WorkLost):
                return self._result(send(self._first_reachable(index)))
        return self._result(send(self._first_reachable(index)))

    def call_all(self, send: Callable[[ActorHandle], Any]) -> list[Any]:
        """Have every actor that answers do the work, which must be safe to repeat."""
        first = self._first_reachable(0)
        if late := [ping for ping, _ in self._pings.values()]:  # They started with the first.
            ray.wait(late, num_returns=len(late), timeout=_ANSWER_SECONDS)
        ready = [actor for actor in self._actors if actor is first or self._answers(actor)]
        if missing := len(self._actors) - len(ready):
            log.warning("going on without %s of Ray's workers, until they answer", missing)
        with suppress(WorkLost):
            return results(list(map(send, ready)), self._stop)
        return [self.call(self._actors.index(actor), send) for actor in ready]

    def _first_reachable(self, first: int) -> ActorHandle:
        while True:
            for actor in self._actors[first:] + self._actors[:first]:
                if self._answers(actor):
                    self._silent_since = None
                    return actor
            # All trials share this time, so that they do not each wait in turn.
            since = self._silent_since = self._silent_since or time.monotonic()
            if (waited := time.monotonic() - since) > _LONGEST_SILENCE_SECONDS:
                raise ClusterFault(
                    f"no worker on the Ray cluster has answered for {waited / 60:.0f} minutes. "
                    "Check with `ray status` that its nodes are up and have a CPU free."
                )
            if waited > PATIENCE_SECONDS and not self._has_warned:
                self._has_warned = True
                log.warning("still waiting for the Ray cluster to start or replace a worker")
            if self._stop.wait(0.5):
                raise ClusterFault("it was stopped.")

    def _answers(self, actor: ActorHandle) -> bool:
        ping, deadline = self._pings.get(actor) or self._pings.setdefault(actor, _ping(actor))
        if not ray.wait([ping], timeout=max(0, deadline - time.monotonic()))[0]:
            return False
        self._pings.pop(actor, None)
        with suppress(Unreachable):
            self._result(ping)
            return True
        return False

    def _result(self, job: Any) -> Any:
        return results([job], self._stop)[0]


def _ping(actor: ActorHandle) -> tuple[Any, float]:
    return actor.__ray_ready__.remote(), time.monotonic() + _ANSWER_SECONDS
