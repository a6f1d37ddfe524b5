"""Puts hidden calls back into the agent's later requests.

The agent's copy of the conversation lacks the calls that it never saw. Each reply that it did see
is found again in that copy, and gets back the rounds that led to it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from afterrun.collector.attributes import mapping, text
from afterrun.collector.messages import read_message
from afterrun.collector.steps import RawMessage
from afterrun.model.values import Json, dump_json, same
from afterrun.replay.gateway.apis.protocol import Api, Body, Round


@dataclass(frozen=True)
class Item:
    """What one entry of a conversation says, in any API."""

    fields: Body

    @cached_property
    def message(self) -> RawMessage:
        kind = text(self.fields, "type") or ""
        as_function = {"type": kind.replace("custom_tool_call", "function_call")} if kind else {}
        return read_message(self.fields | as_function, "user")

    @property
    def is_result(self) -> bool:
        if self.fields.get("role") == "assistant":  # It may hold a server tool's result.
            return False
        return bool(self.message.results) or str(self.fields.get("type")).endswith("_output")

    @property
    def is_the_models(self) -> bool:
        role = self.fields.get("role")
        return role == "assistant" or (role is None and not self.is_result)

    @property
    def is_the_users(self) -> bool:
        return self.fields.get("role") == "user" and not self.is_result

    @cached_property
    def ids(self) -> set[str]:
        """The ids of the item and of its calls, if the model wrote it."""
        found = [self.fields.get("id"), *(call.id for call in self.message.calls)]
        return {one for one in found if isinstance(one, str)} if self.is_the_models else set()

    @cached_property
    def words(self) -> str:
        """Its text without white space, which frameworks trim and join in different ways."""
        is_message = "role" in self.fields
        return "".join((self.message.text or "").split()) if is_message else ""

    @property
    def gist(self) -> tuple[str, list[str | None]]:
        return self.words, [result.call_id for result in self.message.results]


def read_items(items: list[Json]) -> list[Item]:
    return [Item(mapping(item)) for item in items]


@dataclass(frozen=True, eq=False)
class Delivery:
    """A reply that the agent got, with the hidden rounds before it."""

    api: Api
    prompt: Item | None
    """The last item of the agent's request."""
    hidden: list[Round]
    last: Round

    @property
    def hides_calls(self) -> bool:
        return bool(self.hidden or self.last.results)

    @cached_property
    def items(self) -> list[Item]:
        return read_items(self.api.said(self.last))

    @cached_property
    def ids(self) -> set[str]:
        return {one for item in self.items for one in item.ids} - self.last.hidden_ids

    @cached_property
    def words(self) -> set[str]:
        """The forms in which the agent may keep the text of a reply that has no calls for it."""
        parts = [] if self.last.shown_calls else [item.words for item in self.items]
        return {*parts, "".join(parts)} - {""}

    @property
    def hidden_calls(self) -> Iterator[tuple[str, Json]]:
        for one in (*self.hidden, self.last):
            yield from ((result.call.name, result.call.arguments) for result in one.results)


class Memory:
    """The replies of one trial, for all of its conversations, turns and processes."""

    def __init__(self, doubt: Callable[[str], None]) -> None:
        self._doubt = doubt
        self._deliveries: list[Delivery] = []
        self._threads: dict[str, Delivery] = {}

    def add(self, delivery: Delivery) -> None:
        self._deliveries.append(delivery)
        self._threads |= dict.fromkeys(delivery.api.threads_after(delivery.last), delivery)

    def stored(self, reply_id: str) -> Delivery | None:
        """Return the delivery of a reply that the provider keeps under this id."""
        return self._threads.get(reply_id)

    def restored(self, api: Api, request: Body) -> Body:
        """Return a request with the hidden calls of its conversation put back."""
        sent = api.items(request)
        items, restored = read_items(sent), list(sent)
        found = _Search(items, list(self._deliveries), set(api.offered(request) or ())).run()
        # Later places come first, so that the earlier ones do not move.
        for delivery, place in sorted(found.items(), key=lambda pair: -pair[1].start):
            if not delivery.hides_calls or self._has_its_calls(delivery, items, place.start):
                continue
            if delivery.api is not api:
                self._doubt("the agent changed to another model API, which lacks its earlier calls")
                continue
            start = place.start
            if delivery.last.results:
                end = _end_of_results(items, place.stop)
                restored[start:end] = api.completed(restored[start:end], delivery.last)
            restored[start:start] = [item for one in delivery.hidden for item in api.items_of(one)]
        self._check_summaries(items, set(found))
        # The provider keeps the hidden calls of a mixed reply, and waits for their results.
        if (earlier := self._threads.get(api.thread(request) or "")) and earlier.last.results:
            restored = api.resumed(restored, earlier.last)
        return request if restored == sent else request | {api.items_key: restored}

    def _has_its_calls(self, delivery: Delivery, items: list[Item], at: int) -> bool:
        """Return whether the turn shows the hidden calls already, as a trial's `history` does."""
        users = [n for n, item in enumerate(items) if item.is_the_users]
        start = max((n for n in users if n < at), default=0)
        end = min((n for n in users if n > at), default=len(items))
        given = {call.id for one in self._deliveries for call in one.last.shown_calls}
        return any(
            name.endswith(call.name) and same(call.arguments, arguments)
            for item in items[start:end]
            for call in item.message.calls
            if call.id not in given
            for name, arguments in delivery.hidden_calls
        )

    def _check_summaries(self, items: list[Item], found: set[Delivery]) -> None:
        """Doubt a request that retells the conversation as text, since that lacks hidden calls.

        The OpenAI Agents SDK can do so at a handoff.
        """
        told = dump_json([item.words for item in items])
        for delivery in self._deliveries:
            ids = (call.id for call in delivery.last.shown_calls if len(call.id) > 5)
            if delivery.hides_calls and delivery not in found and any(one in told for one in ids):
                self._doubt(
                    "the agent gave its model a summary of the conversation, which lacks the calls "
                    "that the agent never saw. Mark its tools instead of using `intercept`"
                )


class _Search:
    """Finds the agent's copy of each reply among a request's items.

    Ids are the best evidence, then the text with what came before it, and then either of the two.
    Texts repeat, so the newest reply takes the last copy that no other has.
    """

    def __init__(self, items: list[Item], deliveries: list[Delivery], offered: set[str]) -> None:
        self._items, self._deliveries, self._offered = items, deliveries, offered

    def run(self) -> dict[Delivery, range]:
        """Return the places of the items of each reply that was found."""
        found: dict[Delivery, range] = {}
        free = [at for at, item in enumerate(self._items) if item.is_the_models][::-1]
        for fits in (self._by_id, self._by_both, self._by_words, self._by_prompt):
            for delivery in reversed(self._deliveries):
                if delivery in found:
                    continue
                if (at := next((n for n in free if fits(delivery, n)), None)) is not None:
                    own = found[delivery] = self._run_of(delivery, at, free)
                    free = [n for n in free if n not in own]
        return found

    def _run_of(self, delivery: Delivery, last: int, free: list[int]) -> range:
        """Return the places of all the items of one reply, which ends at `last`."""
        start = last
        while start - 1 in free:
            before = self._items[start - 1]
            if before.words and all(before.words != own.words for own in delivery.items):
                break
            start -= 1
        return range(start, last + 1)

    def _by_id(self, delivery: Delivery, at: int) -> bool:
        item = self._items[at]
        # Some local servers give every call the same id.
        shown = [(call.id, call.name) for call in delivery.last.shown_calls]
        calls = [(call.id, call.name) for call in item.message.calls]
        return bool(item.ids & delivery.ids) and (
            not (calls and shown) or any(c in shown for c in calls)
        )

    def _by_both(self, delivery: Delivery, at: int) -> bool:
        return self._items[at].words in delivery.words and self._follows_prompt(delivery, at)

    def _by_words(self, delivery: Delivery, at: int) -> bool:
        return self._items[at].words in delivery.words and self._may_be_its_agent(delivery)

    def _by_prompt(self, delivery: Delivery, at: int) -> bool:
        """Find a reply whose text the agent changed before it kept it."""
        item = self._items[at]
        is_text = bool(delivery.words and item.words and not item.message.calls)
        return is_text and self._follows_prompt(delivery, at) and self._may_be_its_agent(delivery)

    def _follows_prompt(self, delivery: Delivery, at: int) -> bool:
        before = (item for item in reversed(self._items[:at]) if not item.is_the_models)
        prompt = next((item for item in before if item.message.role != "system"), None)
        return bool(prompt and delivery.prompt and prompt.gist == delivery.prompt.gist)

    def _may_be_its_agent(self, delivery: Delivery) -> bool:
        names = {name for name, _ in delivery.hidden_calls}
        return not names or bool(names & self._offered)


def _end_of_results(items: list[Item], end: int) -> int:
    """Return the place after the agent's results for the reply whose items end here."""
    while end < len(items) and items[end].is_the_models:
        end += 1
    while end < len(items) and items[end].is_result:
        end += 1
    return end
