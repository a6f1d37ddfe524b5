"""Joins each tool call that a model asked for with what came of it."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import replace

from msgspec.json import encode

from afterrun.collector.attributes import error_text
from afterrun.collector.messages import is_cut
from afterrun.collector.parts import if_whole
from afterrun.collector.steps import ModelCall, Said, ToolResult, ToolRun
from afterrun.model.transcript import Message, ToolCall
from afterrun.model.values import Json, as_text


def settle(call: ToolCall, result: ToolResult) -> None:
    """Whatever text the model was shown for it, a failed call has no result."""
    if result.failed:
        words = "error" if result.hidden else error_text(result.value)
        call.result, call.error, call.answered = None, words, True
    elif not result.hidden:
        call.result, call.answered = result.value, not is_cut(result.value)


def settle_from_run(call: ToolCall, run: ToolRun) -> None:
    if not isinstance(call.arguments, dict) and (
        call.arguments is None or isinstance(run.arguments, dict)
    ):
        call.arguments = if_whole(run.arguments)
    if run.error is not None:
        settle(call, ToolResult(run.error, failed=True))
    elif run.result is not None:
        settle(call, run.result)


def pairs(conversation: list[Said]) -> Iterator[tuple[ToolCall | None, ToolResult]]:
    """Each result with its call. Ids can repeat or be missing, so order decides among equals."""
    waiting = OpenCalls()
    for said in conversation:
        if said.calls:
            waiting.add(said.calls)
        for result in said.results:
            yield waiting.take(result.call_id, result.name), result


def adopt_calls(model_calls: list[ModelCall]) -> None:
    """A streamed reply may be recorded with only some of its calls. The next input has them all."""
    made: dict[str | None, tuple[ToolCall, list[ToolCall]]] = {}
    for model_call in model_calls:
        shown = next((said.calls for said in reversed(model_call.inputs) if said.calls), [])
        places = {copy.id: at for at, copy in enumerate(shown) if copy.id}
        known = [c for c in shown if c.id and c.id in made and may_be(c, made[c.id][0])]
        missing = [replace(copy) for copy in shown if copy.id and copy.id not in made]
        if known and missing:
            _, reply = made[known[0].id]
            reply[:] = sorted(reply + missing, key=lambda call: places.get(call.id or "", 0))
            made |= {call.id: (call, reply) for call in missing}
        if model_call.reply:
            made |= {call.id: (call, model_call.reply.calls) for call in model_call.reply.calls}


def may_be(copy: ToolCall, call: ToolCall) -> bool:
    both_known = isinstance(copy.arguments, dict) and isinstance(call.arguments, dict)
    return copy.name == call.name and (not both_known or copy.arguments == call.arguments)


def as_messages(conversation: list[Said]) -> list[Message]:
    """With the results moved into their calls, and the system prompt left out."""
    copies = [
        replace(said, calls=[replace(call) for call in said.calls]) if said.calls else said
        for said in conversation
    ]
    for call, result in pairs(copies):
        if call:
            settle(call, result)
    messages = [as_message(said) for said in copies if said.role != "system"]
    return [m for m in messages if m.content or m.tool_calls or m.reasoning]


def as_message(said: Said) -> Message:
    answers = [_answer_in(call) for call in said.calls if is_answer_tool(call.name)]
    calls = [call for call in said.calls if not is_answer_tool(call.name)]
    return Message(said.role, answers[0] if answers else said.text, calls, said.reasoning)


def is_answer_tool(name: str) -> bool:
    """pydantic-ai and smolagents have the model give its answer by calling a tool."""
    return name == "final_answer" or name.startswith("final_result")


def _answer_in(call: ToolCall) -> str | None:
    arguments = call.arguments
    if isinstance(arguments, dict) and arguments.keys() in ({"answer"}, {"response"}):
        [arguments] = arguments.values()
    return None if arguments is None else as_text(arguments)


class OpenCalls:
    """Calls that wait for an answer. The latest reply's go first, in the order it made them."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[ToolCall]] = defaultdict(deque)
        self._taken: set[int] = set()
        self._latest: list[ToolCall] = []

    def add(self, calls: list[ToolCall]) -> None:
        self._queue_latest()
        self._latest = list(calls)
        self._taken.difference_update(map(id, calls))

    def _queue_latest(self) -> None:
        """Most calls are answered by their id right after their reply, and need no queues."""
        calls, self._latest = self._latest, []
        for call in reversed(calls):
            by_arguments = (call.name, _canonical(call.arguments))
            for key in (("id", call.id), by_arguments, ("name", call.name), None):
                self._queues[key].appendleft(call)
            if isinstance(call.arguments, dict) and len(call.arguments) == 1:
                # Some tool spans hold a lone argument's bare value.
                [bare] = call.arguments.values()
                self._queues[call.name, _canonical(bare)].appendleft(call)

    def take(
        self, call_id: str | None, name: str | None, arguments: Json = None
    ) -> ToolCall | None:
        if call_id and self._latest and self._latest[0].id == call_id:
            return self._latest.pop(0)
        self._queue_latest()
        keys: list[Hashable] = [("id", call_id)] if call_id else []
        if name:
            keys += [(name, _canonical(arguments))] if arguments is not None else []
            keys.append(("name", name))
        for key in keys or [None]:
            queue = self._queues[key]
            while queue and id(queue[0]) in self._taken:
                queue.popleft()
            if queue:
                self._taken.add(id(queue[0]))
                return queue[0]
        return None


def identity(call: ToolCall) -> Hashable:
    """The same for a call and for its copies in the model's later inputs."""
    return call.id, call.name, _canonical(call.arguments)


def _canonical(arguments: Json) -> str:
    if isinstance(arguments, (dict, list)):
        return encode(arguments, order="sorted").decode()
    return as_text(arguments)
