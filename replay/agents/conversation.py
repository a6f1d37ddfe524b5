"""Puts a user opposite an agent of any kind, and keeps our own faults off the agent's record."""

import threading

from afterrun.errors import AfterrunError
from afterrun.project.settings import Config
from afterrun.replay.agents.models import ModelClient
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.agent import Agent
from afterrun.replay.trials.attempt import Attempt, Ending

KEY = "AFTERRUN_USER_KEY"
_HARMLESS_SHARE_OF_TIME = 0.1


class Conversation:
    def __init__(
        self,
        agent: Agent,
        config: Config,
        timeout: float,
        *,
        always_simulated: bool,
        shares_clock: bool,
    ) -> None:
        self.name = agent.name
        self._agent = agent
        self._settings = config.simulated_user
        self._prices = config.prices
        self._timeout = timeout
        self._always_simulated = always_simulated
        self._shares_clock = shares_clock
        self._cancelled = threading.Event()

    def check(self, url: str, tasks: list[Task], known_tools: set[str]) -> None:
        simulated = list(filter(self._is_simulated, tasks))
        for task in simulated:
            if (turns := 1 + len(task.spec.turns)) > self._settings.max_turns:
                raise AfterrunError(
                    f"the user of the task {task.id} needed {turns} turns, and a simulated one "
                    "would get fewer. Raise `simulated_user.max_turns` in afterrun.yaml."
                )
        if simulated:
            self._client(simulated[0]).check()
        self._agent.check(url, tasks, known_tools)

    def play(self, attempt: Attempt, url: str) -> Ending:
        if not self._is_simulated(attempt.task):
            ending = self._agent.play(attempt, url)
            return attempt.fault or ending
        from afterrun.replay.agents.simulated_user import SimulatedUser  # needs the extra `llm`

        client, most = self._client(attempt.task), self._settings.max_turns
        user = attempt.user = SimulatedUser(attempt, client, most, self._timeout, self._prices)
        ending = self._agent.play(attempt, url)
        if user.misconfigured:
            raise user.misconfigured
        if user.is_thinking:
            attempt.user_cost_usd = None
        if ending.kind == "timed out" and self._shares_clock:
            share = sum(attempt.user_waits_ms) / 1000 / self._timeout
            if user.is_thinking or share > _HARMLESS_SHARE_OF_TIME:
                return Ending("broken", "the simulated user used up the time: raise --timeout")
        return attempt.fault or ending

    def cancel(self) -> None:
        self._cancelled.set()
        self._agent.cancel()

    def close(self) -> None:
        self._agent.close()

    def _is_simulated(self, task: Task) -> bool:
        return self._always_simulated or task.spec.user is not None

    def _client(self, task: Task) -> ModelClient:
        if not (model := self._settings.model):
            raise AfterrunError(
                f"the task {task.id} needs a model to play its user. "
                "Add `simulated_user: {model: openai:gpt-6-luna}` to afterrun.yaml."
            )
        base_url = self._settings.base_url
        return ModelClient(model, base_url, KEY, "the simulated user", self._cancelled)
