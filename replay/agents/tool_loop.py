"""One trial of the rebuilt agent: asks the model and answers its calls until it replies."""

import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count

from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.tools import ToolDefinition

from afterrun.llm import cut_by
from afterrun.model.transcript import Message, ToolCall, calls_in
from afterrun.model.values import Json, as_text, decoded
from afterrun.replay.agents.loop_spans import LoopSpans
from afterrun.replay.agents.models import ModelClient, NoReply
from afterrun.replay.tasks.harness_file import Harness
from afterrun.replay.trials.attempt import Attempt, Ending

_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "reasoning_effort": "thinking",
}
# What OpenAI, Anthropic, Google and Bedrock all accept.
_LONGEST_NAME = 64
_VALID_NAME = re.compile(rf"[A-Za-z_][A-Za-z0-9_-]{{0,{_LONGEST_NAME - 1}}}")


class ToolLoop:
    def __init__(
        self, attempt: Attempt, client: ModelClient, harness: Harness, timeout: float
    ) -> None:
        self._attempt = attempt
        self._client = client
        self._harness = harness
        self._time_left = timeout
        self._spans = LoopSpans(attempt, client.bare_name, harness)
        self._said = attempt.task.history
        names = [tool.name for tool in harness.tools] + [c.name for c in calls_in(self._said)]
        self._sent_as = _valid_names(names)
        self._own_name = {sent: name for name, sent in self._sent_as.items()}
        # The model's replies go back as they came, since providers sign their reasoning.
        self._sent: list[ai.ModelMessage] = list(
            _opening(harness.system_prompt, self._said, self._sent_as)
        )

    def play(self, max_steps: int) -> Ending:
        asked = self._attempt.task.spec.input
        try:
            while (ending := self._answer(asked, max_steps)).kind == "answered":
                if (asked := self._attempt.next_turn(ending.text)["input"]) is None:
                    break
            return ending
        except NoReply as trouble:
            return trouble.ending
        finally:
            self._spans.finish()

    def _answer(self, asked: str, max_steps: int) -> Ending:
        self._said.append(Message("user", asked))
        self._sent.append(ai.ModelRequest([ai.UserPromptPart(asked)]))
        for _ in range(max_steps):
            reply = self._ask_model()
            if not reply.tool_calls:
                return Ending("answered", reply.content)
            reply.tool_calls = [self._run(call) for call in reply.tool_calls]
            results = [_returned(call, self._sent_as) for call in reply.tool_calls]
            self._sent.append(ai.ModelRequest(results))
        return Ending("crashed", f"no answer after {max_steps} model calls, the step limit")

    def _ask_model(self) -> Message:
        tools = [
            # Left open, `strict` is turned on where it can be, and the schema rewritten for it.
            ToolDefinition(
                name=self._sent_as[tool.name],
                description=tool.description,
                parameters_json_schema=tool.parameters,
                strict=False,
            )
            for tool in self._harness.tools
        ]
        parameters = ModelRequestParameters(function_tools=tools)
        settings = _model_settings(self._harness.settings)
        started, seconds = time.time_ns(), self._time_left
        try:
            response = self._client.ask(
                lambda client: client.request(self._sent, parameters, settings, seconds), seconds
            )
        except NoReply as trouble:
            self._spans.failed_call(started, self._said, trouble.ending.text or "")
            raise
        self._time_left -= (time.time_ns() - started) / 1e9
        calls = []
        for part in response.tool_calls:
            name = self._own_name.get(part.tool_name, part.tool_name)
            # The model may use the name that the prompt gives, or make one up.
            self._sent_as = _valid_names([name], self._sent_as)
            part.tool_name = self._sent_as[name]
            calls.append(ToolCall(name, decoded(part.args or {}), id=part.tool_call_id))
        reply = Message("assistant", response.text, calls, response.thinking)
        self._spans.model_call(started, self._said, reply, response)
        # Only a limit that the traced agent set is its own doing, and is graded as in production.
        is_own_limit = response.finish_reason == "length" and settings.get("max_tokens")
        if (limit := cut_by(response)) and not is_own_limit:
            raise NoReply(Ending("broken", f"the rebuilt agent's reply was cut by {limit}"), True)
        self._sent.append(response)
        self._said.append(reply)
        return reply

    def _run(self, call: ToolCall) -> ToolCall:
        started = time.time_ns()
        if mistake := self._mistake_in(call):
            call = replace(call, error=mistake, answered=True)
            self._attempt.turned_down(call)
        else:
            answer = self._attempt.call(call.name, call.arguments)
            call = replace(call, result=answer.result, error=answer.error, answered=True)
        self._spans.tool_run(started, call)
        return call

    def _mistake_in(self, call: ToolCall) -> str | None:
        """The environment would take it for a gap, and the model would not be held to it."""
        if all(call.name != tool.name for tool in self._harness.tools):
            return f"there is no tool called {call.name}"
        return None if isinstance(call.arguments, dict) else "the arguments are not a JSON object"


def _valid_names(names: Iterable[str], known: dict[str, str] | None = None) -> dict[str, str]:
    """By each tool's own name, one that providers accept and that no other tool has."""
    sent_as = dict(known or {})
    for name in sorted(
        set(names) - sent_as.keys(), key=lambda n: (not _VALID_NAME.fullmatch(n), n)
    ):
        stem = re.sub(r"[^A-Za-z0-9_-]", "_", name)
        stem = stem if _VALID_NAME.match(stem) else f"_{stem}"
        endings = (f"_{number}" if number > 1 else "" for number in count(1))
        choices = (stem[: _LONGEST_NAME - len(ending)] + ending for ending in endings)
        sent_as[name] = next(choice for choice in choices if choice not in sent_as.values())
    return sent_as


def _opening(
    system_prompt: str | None, history: list[Message], sent_as: dict[str, str]
) -> Iterator[ai.ModelMessage]:
    if system_prompt:
        yield ai.ModelRequest([ai.SystemPromptPart(system_prompt)])
    for at, message in enumerate(history):
        if message.role != "assistant":
            yield ai.ModelRequest([ai.UserPromptPart(message.content or "")])
            continue
        # Recorded ids may be missing, repeated, or in a form that another provider refuses.
        calls = [replace(c, id=f"call_{at}_{n}") for n, c in enumerate(message.tool_calls)]
        text = [ai.TextPart(message.content)] if message.content else []
        asked = [
            ai.ToolCallPart(sent_as[c.name], as_text(c.arguments or {}), c.id or "") for c in calls
        ]
        yield ai.ModelResponse([*text, *asked])
        if calls:
            yield ai.ModelRequest([_returned(call, sent_as) for call in calls])


def _returned(call: ToolCall, sent_as: dict[str, str]) -> ai.ToolReturnPart:
    if call.error is not None:
        return ai.ToolReturnPart(sent_as[call.name], call.error, call.id or "", outcome="failed")
    return ai.ToolReturnPart(sent_as[call.name], as_text(call.result), call.id or "")


def _model_settings(traced: dict[str, Json]) -> dict[str, Json]:
    settings = {_RENAMED.get(name, name): decoded(value) for name, value in traced.items()}
    return settings | ({"thinking": False} if settings.get("thinking") == "none" else {})
