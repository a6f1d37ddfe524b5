"""Starts any kind of agent on its trial's copy of the task's fixture."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace

from afterrun.collector.steps import ModelCall
from afterrun.collector.timeline import read_timeline
from afterrun.replay.agents.tool_source import knows_of_trials
from afterrun.replay.sandbox.process import Launcher, Overrides
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.runner import AgentAdapter


class OnCopies:
    """Wraps an adapter whose processes must find the copy of their own trial.

    Make the adapter with `launcher`, and then pass it to `around`.
    """

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = replace(launcher, overrides=[*launcher.overrides, self._opened])
        self._overrides: dict[str, Overrides] = {}

    def around(self, agent: AgentAdapter) -> AgentAdapter:
        self._agent, self.name = agent, agent.name
        return self

    def check(self, url: str, tasks: list[Task], known_tools: set[str]) -> None:
        fixtures = [task.fixture for task in tasks]
        to_mark = {t for t in known_tools if not all(one and one.covers(t) for one in fixtures)}
        with ExitStack() as stack:
            # An agent may open its files as it is imported, which the check does too.
            if first := next((task for task in tasks if task.fixture), None):
                attempt = Attempt(first)
                stack.enter_context(closing(attempt.environment))
                stack.enter_context(self._lending(attempt, url))
            self._agent.check(url, tasks, to_mark)

    def run_trial(self, attempt: Attempt, url: str) -> Ending:
        with self._lending(attempt, url):
            ending = self._agent.run_trial(attempt, url)
        if attempt.copy:
            attempt.sees_calls = self._shows_its_calls(attempt)
            if wanted := attempt.copy.refused_login:
                attempt.cast_doubt(
                    f"the agent asked PostgreSQL for {wanted}, and not for its copy. Have it "
                    "connect to {postgres}, from a variable under `environment.variables`",
                    at=0,
                )
        return ending

    def cancel(self) -> None:
        self._agent.cancel()

    def close(self) -> None:
        self._agent.close()

    def _shows_its_calls(self, attempt: Attempt) -> bool:
        """Return whether anything would have shown a call of a tool that runs as written."""
        return bool(
            attempt.gateway
            or attempt.calls
            or attempt.has_listed_tools
            or read_timeline(attempt.telemetry).of_kind(ModelCall)
            or knows_of_trials(self.launcher.root, self.name)
        )

    def _opened(self, url: str) -> AbstractContextManager[Overrides]:
        return nullcontext(self._overrides.get(url, Overrides()))

    @contextmanager
    def _lending(self, attempt: Attempt, url: str) -> Iterator[None]:
        self._overrides[url] = attempt.copy.overrides if attempt.copy else Overrides()
        try:
            yield
        finally:
            del self._overrides[url]
