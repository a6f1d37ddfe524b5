"""The rebuilt agent's spans, so that the collector makes its transcript like any other."""

import time
from dataclasses import asdict

from pydantic_ai.messages import ModelResponse

from afterrun.collector.steps import Usage
from afterrun.model.spans import STATUS_ERROR, Attributes, Batch, Span
from afterrun.model.transcript import Message, ToolCall
from afterrun.model.values import dump_json
from afterrun.replay.agents.models import usage_of
from afterrun.replay.tasks.chat import as_chat
from afterrun.replay.tasks.harness_file import Harness
from afterrun.replay.trials.attempt import Attempt

_ROOT = f"{1:016x}"


class LoopSpans:
    def __init__(self, attempt: Attempt, model: str, harness: Harness) -> None:
        self._attempt = attempt
        self._model = model
        self._harness = harness
        self._started = time.time_ns()
        self._count = 1

    def model_call(
        self, started: int, inputs: list[Message], reply: Message, response: ModelResponse
    ) -> None:
        parts: list[Attributes] = [
            {"type": kind, "content": content}
            for kind, content in (("reasoning", reply.reasoning), ("text", reply.content))
            if content
        ]
        parts += [
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
            for call in reply.tool_calls
        ]
        used = usage_of(response) or Usage()
        answered = {
            "output.messages": dump_json([{"role": "assistant", "parts": parts}]),
            "response.model": response.model_name,
            "response.finish_reasons": response.finish_reason and [response.finish_reason],
            "provider.name": response.provider_name,
            "usage.input_tokens": used.input,
            "usage.output_tokens": used.output,
            "usage.cache_read.input_tokens": used.cache_read,
            "usage.cache_write.input_tokens": used.cache_write,
            "usage.reasoning.output_tokens": used.reasoning,
        }
        self._add("chat", started, self._request(inputs) | answered)

    def failed_call(self, started: int, inputs: list[Message], error: str) -> None:
        self._add("chat", started, self._request(inputs), error)

    def tool_run(self, started: int, call: ToolCall) -> None:
        attributes = {
            "tool.name": call.name,
            "tool.call.id": call.id,
            "tool.call.arguments": call.arguments,
            "tool.call.result": dump_json(call.result) if call.error is None else None,
        }
        self._add("execute_tool", started, attributes, call.error)

    def finish(self) -> None:
        root = Span(self._attempt.id, _ROOT, None, "rebuilt", self._started, time.time_ns())
        self._attempt.take_telemetry(Batch([root]))

    def _request(self, inputs: list[Message]) -> Attributes:
        prompt = self._harness.system_prompt
        system = [{"role": "system", "content": prompt}] if prompt else []
        return {
            "request.model": self._model,
            "input.messages": dump_json(system + as_chat(inputs)),
            "tool.definitions": dump_json(list(map(asdict, self._harness.tools))),
        } | {f"request.{name}": value for name, value in self._harness.settings.items()}

    def _add(
        self, operation: str, started: int, told: Attributes, error: str | None = None
    ) -> None:
        self._count += 1
        told = told | {"operation.name": operation}
        attributes = {f"gen_ai.{key}": value for key, value in told.items() if value is not None}
        span_id, ended = f"{self._count:016x}", time.time_ns()
        span = Span(self._attempt.id, span_id, _ROOT, operation, started, ended, attributes)
        if error is not None:
            span.status_code, span.status_message = STATUS_ERROR, error
        self._attempt.take_telemetry(Batch([span]))
