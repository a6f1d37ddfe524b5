"""Answers the tool calls in a model's replies during one trial. It knows nothing of HTTP.

An *exchange* is one request of the agent. It takes as many rounds with the model as there are
replies whose calls are all hidden, and one more.
"""

import hashlib
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from afterrun.collector.attributes import error_text
from afterrun.model.transcript import ToolCall
from afterrun.model.values import as_text, leaves
from afterrun.replay.gateway.apis.protocol import Api, AskedCall, Body, Result, Round
from afterrun.replay.gateway.memory import Delivery, Item, Memory, read_items
from afterrun.replay.gateway.owners import Offer, Owner, Owners
from afterrun.replay.gateway.recording import Period, Recording
from afterrun.replay.gateway.text_calls import TextCalls
from afterrun.replay.trials.attempt import Attempt, Ending

MAX_REPEATS = 25
"""How often a model may get the same answer to the same call in one exchange."""
MAX_ROUNDS = 100

_MARK_INSTEAD = "Mark its tools instead of using `intercept`"
_PROMPT_KEYS = ("system", "instructions", "prompt", "tools")


class Stopped(Exception):
    """The exchange may not go on. The message says why."""


@dataclass(eq=False)
class Exchange:
    """One request of the agent, which its retries continue."""

    api: Api
    asked: Body
    """The request as the agent sent it."""
    request: Body
    """The request with the hidden calls of earlier exchanges put back."""
    state: Literal["open", "broken off", "delivered"] = "open"
    tries: int = 1
    hidden: list[Round] = field(default_factory=list)
    last: Round | None = None
    """The round whose reply goes to the agent."""
    last_content: bytes = b""
    """That reply as the provider sent it."""
    first_call_at: float | None = None
    """The Unix time just before its first hidden call."""
    failed_at: float | None = None
    """When the provider last answered it with an error."""
    has_written: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def rounds(self) -> list[Round]:
        return self.hidden + ([self.last] if self.last else [])


@dataclass(frozen=True)
class _Handed:
    """A call that the agent is running."""

    owner: Owner
    call: ToolCall
    period: Period
    calls_before: int


class Gateway:
    """The hidden calls of one trial. Several threads may use it, each with its own exchange.

    `sets_context` says whether a tool does nothing but set the run's context. The environment
    answers such a tool, and the agent then runs it too.
    """

    def __init__(
        self, attempt: Attempt, unwrapped: Collection[str], sets_context: Callable[[str], bool]
    ) -> None:
        self.attempt, self.unwrapped = attempt, unwrapped
        self.recording = Recording(attempt.id)
        self.memory = Memory(attempt.cast_doubt)
        self._sets_context = sets_context
        self._owners = Owners(attempt.task, unwrapped, attempt.marked)
        may_run = {*unwrapped, *filter(attempt.task.runs_for_real, attempt.task.tool_names)}
        self._text_calls = TextCalls(attempt.task.tool_names - may_run)
        self._exchanges: dict[str, list[Exchange]] = {}
        self._handed: dict[str, _Handed] = {}
        self._lock = threading.Lock()
        self._forced_at: float | None = None
        self._stop: Ending | None = None
        self._is_closed = False

    def open(self, api: Api, asked: Body, is_retry: bool) -> Exchange:
        """Start an exchange, or go on with the one that this request repeats.

        A retry must not start again, or the model would repeat the writes of the hidden rounds.
        """
        request = api.prepared(asked, self.unwrapped)
        with self._lock:
            self._take_results(items := read_items(api.items(asked)))
            if not self.attempt.model_got_input:
                self.attempt.model_got_input = _has_words(
                    self.attempt.task.spec.input, asked, items
                )
            alike = self._exchanges.setdefault(self._key(api, asked), [])
            exchange = Exchange(api, asked, request)
            earlier = next((one for one in alike if one.state == "broken off"), None)
            if earlier is None and is_retry and len(alike) == 1:
                earlier = alike[0]
            if earlier:
                earlier.asked, earlier.state, earlier.tries = asked, "open", earlier.tries + 1
                earlier.request = request | _restored_part(api, earlier.request)
                return earlier
            if any(one.has_written and one.state == "delivered" for one in alike):
                self.attempt.cast_doubt(
                    "the agent repeated a request, so its model may repeat calls that the agent "
                    f"never saw. {_MARK_INSTEAD}"
                )
            exchange.request = self.memory.restored(api, request)
            alike.append(exchange)
            return exchange

    def restored(self, api: Api, request: Body) -> Body:
        """Return a request that asks for no reply, with its hidden calls put back."""
        with self._lock:
            return self.memory.restored(api, request)

    def next_request(self, exchange: Exchange) -> Body | None:
        """Return what to ask the model next, or None if the reply for the agent is there."""
        with exchange.lock:
            if exchange.last or self._is_closed:
                return None
            api, request = exchange.api, exchange.request
            if not exchange.hidden:
                return request
            self._check_for_a_loop(exchange)
            offer = _offer(api, request)
            ways_out = (
                self._owners.is_output(tool, offer) for tool in (offer.tools or {}).values()
            )
            # Frameworks stop forcing a tool after its call, unless the answer is a call too.
            if offer.forced and (offer.forced is not True or not any(ways_out)):
                self._forced_at = self._forced_at or exchange.first_call_at
                request = api.unforced(request)
            return api.continued(request, exchange.hidden)

    def take_reply(self, exchange: Exchange, one: Round, content: bytes, period: Period) -> None:
        """Answer the hidden calls of a reply. If it has other calls or none, it is the last."""
        api, offer = exchange.api, _offer(exchange.api, one.request)
        with exchange.lock:
            if self._is_closed or exchange.last:
                return
            api.check(one.reply, self.unwrapped)
            own_name = partial(self._owners.own_name, offer=offer)
            self.recording.add_model_call(period, api, one, own_name)
            self._text_calls.add(one, list(map(own_name, offer.tools or ())))
            owners = [self._owners.of(call, offer) for call in one.calls]
            results = [
                self._answer(exchange, *pair) for pair in zip(one.calls, owners, strict=True)
            ]
            one = replace(one, results=[result for result in results if result])
            if one.calls and not one.shown_calls:
                exchange.hidden.append(one)
                return
            exchange.last, exchange.last_content = one, content
            for call, owner in zip(one.calls, owners, strict=True):
                if call.id not in one.hidden_ids:
                    self._hand_over(call, owner)
            prompts = [
                i for i in read_items(api.items(exchange.asked)) if i.message.role != "system"
            ]
            with self._lock:
                self.memory.add(
                    Delivery(api, prompts[-1] if prompts else None, exchange.hidden, one)
                )

    def withdraws_option(self, exchange: Exchange, refusal: str) -> bool:
        """Take out of a request what the gateway added and the provider refuses, if anything."""
        added = [key for key in exchange.request if key not in exchange.asked and key in refusal]
        exchange.request = {k: v for k, v in exchange.request.items() if k not in added}
        return bool(added)

    def note_failure(self, exchange: Exchange, refusal: str | None) -> None:
        """Note an error of the provider. A `refusal` blames the request, which the gateway made."""
        exchange.failed_at = time.time()
        if refusal and (exchange.hidden or exchange.request != exchange.asked):
            self.attempt.cast_doubt(f"the provider refused a request that Afterrun made: {refusal}")

    @property
    def is_mid_exchange(self) -> bool:
        """Whether the agent still lacks the reply to a request that has had hidden rounds."""
        return any(one.hidden and one.state != "delivered" for one in self._all_exchanges())

    def _all_exchanges(self) -> list[Exchange]:
        with self._lock:
            return [one for alike in self._exchanges.values() for one in alike]

    def close(self, ending: Ending) -> Ending:
        """Answer no more calls, note what the agent missed, and return how the trial ended."""
        self._is_closed = True
        if self._stop:
            return self._stop
        if problem := self._text_calls.problem({call.name for call in self.attempt.calls}):
            self.attempt.fault = self.attempt.fault or Ending("broken", problem, at=0)
        if ending.kind == "crashed" and self._forced_at:
            self.attempt.cast_doubt(
                f"the agent forced a tool call, never saw it, and crashed. {_MARK_INSTEAD}",
                self._forced_at,
            )
        for one in self._all_exchanges() if ending.kind != "timed out" else ():
            # An agent that cancels a request, as at a guardrail, would have run none of its calls.
            if one.state != "delivered" and one.first_call_at:
                self.attempt.cast_doubt(
                    "a request to the model broke off after calls that the agent never saw. "
                    f"{_MARK_INSTEAD}",
                    one.failed_at or one.first_call_at,
                )
        return ending

    def _key(self, api: Api, asked: Body) -> str:
        """Return what a request has in common with its retries, which may name another model."""
        turn = sum(message.role == "user" for message in self.attempt.messages)
        said = [api.items(asked), api.thread(asked), *map(asked.get, _PROMPT_KEYS)]
        return hashlib.sha256(ascii([turn, api.path, said]).encode()).hexdigest()

    def _answer(self, exchange: Exchange, call: AskedCall, owner: Owner) -> Result | None:
        """Answer a call and return its result, or return None if the agent is to run it."""
        if owner.kind not in ("environment", "rejected"):
            return None
        period, made = Period.from_now(), ToolCall(owner.tool, call.arguments, answered=True)
        exchange.first_call_at = exchange.first_call_at or time.time()
        if owner.kind == "rejected":
            self.attempt.record_other_call(made := replace(made, error=owner.remark))
            result = Result(call, f"Error: {owner.remark}", True)
        else:
            answer = self.attempt.call(owner.tool, call.arguments, self._owners.advice(owner.tool))
            made.result, made.error = answer.result, answer.error
            exchange.has_written |= self.attempt.task.rules.may_write(made)
            if owner.remark:
                self.attempt.cast_doubt(owner.remark)
            result = Result(call, _worded(made, answer.source == "gap"), made.error is not None)
            is_accepted = made.error is None and not answer.refused
            if is_accepted and self._sets_context(owner.tool):
                self.attempt.context_kept.add(owner.tool)
                result = None
        period.close()
        self.recording.add_tool_run(period, replace(made, id=call.id))
        return result

    def _hand_over(self, asked: AskedCall, owner: Owner) -> None:
        self.attempt.left_to_agent.add(asked.name)
        if owner.kind in ("output", "environment"):  # One has no result, and the other has its own.
            return
        call, period = ToolCall(owner.tool, asked.arguments), Period.from_now()
        with self._lock:
            self._handed[asked.id] = _Handed(owner, call, period, len(self.attempt.calls))

    def _take_results(self, items: list[Item]) -> None:
        """Record the results that a request has for the calls that the agent was handed."""
        calls = list(self.attempt.calls)
        for result in (r for item in items[_last_reply(items) :] for r in item.message.results):
            if not (handed := self._handed.pop(result.call_id or result.name or "", None)):
                continue
            call = replace(handed.call, answered=True)
            if result.failed:
                call.error = error_text(result.value)
            else:
                call.result = result.value
            handed.period.close()
            self.recording.add_tool_run(handed.period, replace(call, id=result.call_id), True)
            if any(one.name == call.name for one in calls[handed.calls_before :]):
                continue  # The tool is marked, and has told the environment itself.
            if handed.owner.kind == "real":
                self.attempt.record_real_call(call)
            else:
                self.attempt.record_other_call(call)

    def _check_for_a_loop(self, exchange: Exchange) -> None:
        """Stop a model that does not stop by itself, as the agent's own limit on steps would."""
        answers = (result for one in exchange.hidden for result in one.results)
        repeats = Counter((r.call.name, as_text(r.call.arguments), r.text) for r in answers)
        [((tool, _, _), times)] = repeats.most_common(1)
        if times >= MAX_REPEATS and len(exchange.hidden) >= MAX_REPEATS:
            words = f"its model made the same call of {tool} {times} times, and was stopped"
        elif len(exchange.hidden) >= MAX_ROUNDS:
            words = f"its model called tools for {MAX_ROUNDS} rounds, and was stopped"
            self.attempt.cast_doubt(f"{words}. If it needs more, mark the agent's tools instead")
        else:
            return
        self._stop = Ending("crashed", words)
        raise Stopped(words)


def _has_words(said: str, request: Body, items: list[Item]) -> bool:
    """Return whether a request holds a message, or a word of it as the user's."""
    heard = " ".join(item.message.text or "" for item in items if item.is_the_users).casefold()
    return any(word in heard for word in re.findall(r"\w{3,}", said.casefold())) or any(
        said.strip() in leaf for leaf in leaves(request) if isinstance(leaf, str)
    )


def _last_reply(items: list[Item]) -> int:
    """Return the place of the model's last call. Results before it are old, whatever their ids."""
    return max((at for at, item in enumerate(items) if item.message.calls), default=0)


def _offer(api: Api, request: Body) -> Offer:
    return Offer(api.offered(request), api.forced(request))


def _restored_part(api: Api, request: Body) -> Body:
    return {key: value for key, value in request.items() if key == api.items_key}


def _worded(call: ToolCall, is_gap: bool) -> str:
    """Return what the model reads as a call's result.

    A gap's own message is advice for the task's author, and may show other recordings.
    """
    if is_gap:
        return f"Error: {call.name} could not answer this call."
    if call.error is None:
        return as_text(call.result)
    # A recorded refusal often has the framework's words around it already.
    return call.error if "error" in call.error.casefold() else f"Error: {call.error}"
