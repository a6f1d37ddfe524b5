"""An agent with no code: a model in a tool loop, with the prompt, tools and settings of a trace."""

import re
import threading
from pathlib import Path

from afterrun.errors import AfterrunError
from afterrun.project.settings import RebuiltSettings
from afterrun.replay.agents.models import ModelClient
from afterrun.replay.tasks.harness_file import Harness, filled_in, read_prompt
from afterrun.replay.tasks.offered_tools import offered_tools
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending

KEY = "AFTERRUN_REBUILT_KEY"
# A trace names its model without a provider, or with the one whose client happened to be used.
_MAKERS = {"openai": r"gpt-(?!oss)|o\d", "anthropic": "claude-", "google": "gemini-"}


class RebuiltAgent:
    def __init__(self, settings: RebuiltSettings, root: Path, timeout: float) -> None:
        system = root / settings.system if settings.system else None
        changes = [settings.model, system and system.name]
        self.name = ", ".join(["rebuilt", *(change for change in changes if change)])
        self._prompt = read_prompt(system) if system else None
        self._settings = settings
        self._timeout = timeout
        self._cancelled = threading.Event()

    def check(self, url: str, tasks: list[Task], known_tools: set[str]) -> None:
        for task in tasks:
            self._harness(task)
        for client in dict.fromkeys(map(self._client, tasks)):
            client.check()

    def play(self, attempt: Attempt, url: str) -> Ending:
        from afterrun.replay.agents.tool_loop import ToolLoop  # it imports the extra `llm`

        client, harness = self._client(attempt.task), self._harness(attempt.task)
        return ToolLoop(attempt, client, harness, self._timeout).play(self._settings.max_steps)

    def close(self) -> None:
        pass

    def cancel(self) -> None:
        self._cancelled.set()

    def _harness(self, task: Task) -> Harness:
        if task.harness is None and self._prompt is None:
            raise AfterrunError(
                f"the task {task.id} has no `harness` to rebuild an agent from. Give it one of "
                "those in evals/harnesses, or pass a prompt with --system FILE."
            )
        traced = task.harness or Harness(None, [], {})
        prompt = traced.system_prompt if self._prompt is None else self._prompt
        prompt = filled_in(prompt, task.spec.prompt_values) if prompt else None
        return Harness(prompt, offered_tools(task), traced.settings)

    def _client(self, task: Task) -> ModelClient:
        model = self._settings.model or self._recorded_model(task)
        base_url = self._settings.base_url
        return ModelClient(model, base_url, KEY, "the rebuilt agent", self._cancelled)

    def _recorded_model(self, task: Task) -> str:
        if not (model := task.spec.recorded.model):
            raise AfterrunError(f"the task {task.id} names no model. Pass one with --model.")
        if self._settings.base_url:
            return model
        for provider, names in _MAKERS.items():
            if re.match(names, model):
                return f"{provider}:{model}"
        raise AfterrunError(
            f"the task {task.id} does not say who serves its model {model}. "
            f"Pass --model PROVIDER:{model}, or --base-url."
        )
