"""What the gateway needs to know of a model's API, and the types and helpers that all APIs share.

Requests and replies stay in the provider's own form, so that fields which Afterrun does not know,
such as signatures, pass through unchanged. An *item* is one entry of a request's conversation.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from afterrun.collector.attributes import mapping, sequence
from afterrun.collector.messages import read_definitions
from afterrun.model.transcript import ToolDefinition
from afterrun.model.values import Json, decoded

Body = dict[str, Json]

DONE = "[DONE]"
"""The word that ends some streams. It is read as an event with this one key."""


class Unsupported(Exception):
    """The gateway cannot keep a request or a reply away from real tools. The message says why."""


@dataclass(frozen=True)
class AskedCall:
    """A tool call in a model's reply, which the agent would have to run."""

    id: str
    name: str
    arguments: Json
    """An object, or else the malformed value."""
    entry: Body
    """The call as the provider wrote it."""


@dataclass(frozen=True)
class Result:
    """What the model is told about a hidden call."""

    call: AskedCall
    text: str
    failed: bool = False


@dataclass(frozen=True)
class Round:
    """One reply of the model, with the results of its hidden calls."""

    request: Body
    reply: Body
    calls: list[AskedCall]
    results: list[Result] = field(default_factory=list)

    @property
    def hidden_ids(self) -> set[str]:
        return {result.call.id for result in self.results}

    @property
    def shown_calls(self) -> list[AskedCall]:
        return [call for call in self.calls if call.id not in self.hidden_ids]


class Api(ABC):
    """Reads and rewrites the requests and replies of one API. It keeps no state."""

    path: str
    """How the paths of its requests end."""
    items_key = "messages"
    names_events = True
    """Whether each streamed event has an `event:` line."""

    # Requests

    def items(self, request: Body) -> list[Json]:
        return list(sequence(request.get(self.items_key)))

    def prepared(self, request: Body, allowed: Collection[str]) -> Body:
        """Return the request to send in place of the agent's, or raise Unsupported.

        `allowed` names the tools and MCP servers that may run for real.
        """
        return request

    def offered(self, request: Body) -> dict[str, ToolDefinition] | None:
        """Return the tools that the model may call, or None if the request does not show all."""
        tools = read_definitions(request.get("tools") or request.get("functions"))
        return {tool.name: tool for tool in tools}

    def forced(self, request: Body) -> str | bool:
        """Return the tool that the model must call, or else whether it must call some tool."""
        choice = request.get("tool_choice") or request.get("function_call")
        fields = mapping(choice)
        named = mapping(fields.get("function") or fields.get("custom")) or fields
        mode = (mapping(fields.get("allowed_tools")) or fields).get("mode")
        return named.get("name") or any(
            word in ("required", "any") for word in (choice, mode, fields.get("type"))
        )

    def unforced(self, request: Body) -> Body:
        """Return the request with the choice of tools left to the model."""
        return {k: v for k, v in request.items() if k not in ("tool_choice", "function_call")}

    def continued(self, request: Body, rounds: list[Round]) -> Body:
        """Return the request that asks the model to go on after these hidden rounds."""
        added = [item for one in rounds for item in self.items_of(one)]
        return request | {self.items_key: self.items(request) + added}

    def thread(self, request: Body) -> str | None:
        """Return the id under which the provider keeps the conversation before this request."""
        return None

    def threads_after(self, last: Round) -> list[str]:
        """Return the ids by which a later request can go on from this reply."""
        return []

    def resumed(self, items: list[Json], last: Round) -> list[Json]:
        """Return the items that go on from a stored reply, with its hidden calls' results."""
        order = [call.id for call in last.calls]
        return in_order(items, self.result_items(last), order, lambda one: one.get("call_id"))

    # Replies

    @abstractmethod
    def joined(self, events: list[Body]) -> Body | None:
        """Return the reply that a stream's events add up to, or None if the stream broke off."""

    @abstractmethod
    def calls(self, reply: Body) -> list[AskedCall]:
        """Return the calls of a reply that the provider did not run itself."""

    def check(self, reply: Body, allowed: Collection[str]) -> None:
        """Raise Unsupported if a reply would make the agent act in a way that is not a call."""
        return

    @abstractmethod
    def without(self, reply: Body, ids: Collection[str]) -> Body:
        """Return a reply without these calls."""

    @abstractmethod
    def shown_events(self, events: list[Body], last: Round, usage: Json, asked: Body) -> list[Body]:
        """Return a stream without its hidden calls, and with `usage` in place of its own.

        `asked` is the request as the agent sent it.
        """

    def error_event(self, error: Body) -> Body:
        """Return the event that reports an error inside a stream."""
        return {"type": "error", "error": error}

    # Putting hidden calls back

    @abstractmethod
    def said(self, one: Round) -> list[Json]:
        """Return a reply as the items that repeat it in a later request."""

    @abstractmethod
    def result_items(self, one: Round) -> list[Json]:
        """Return the items that give the model the results of a reply's hidden calls."""

    def items_of(self, one: Round) -> list[Json]:
        return self.said(one) + self.result_items(one)

    @abstractmethod
    def completed(self, items: list[Json], last: Round) -> list[Json]:
        """Return items with the hidden calls of a mixed reply, and their results, put back.

        `items` starts with the agent's copy of that reply, and ends with the agent's results.
        """


def arguments_in(text: Json) -> Json:
    """Read a call's arguments. Some providers send none for a tool that takes none."""
    return {} if text in (None, "") else decoded(text.strip() if isinstance(text, str) else text)


def in_order(
    shown: list[Json], hidden: list[Json], order: list[str], id_of: Callable[[Body], Json]
) -> list[Json]:
    """Insert hidden entries among those that the agent sent, in the order of the calls' ids."""
    merged, rank = list(shown), {call_id: at for at, call_id in enumerate(order)}

    def rank_of(entry: Json) -> int | None:
        return rank.get(str(id_of(mapping(entry))))

    for entry in hidden:
        ranked = [(at, own) for at, one in enumerate(merged) if (own := rank_of(one)) is not None]
        later = (at for at, own in ranked if own > (rank_of(entry) or 0))
        merged.insert(next(later, ranked[-1][0] + 1 if ranked else 0), entry)
    return merged


def summed(usages: list[Json]) -> Json:
    """Add up token counts, however they are nested. Of other values, the last one stays."""
    given = [usage for usage in usages if usage is not None]
    if given and all(isinstance(usage, dict) for usage in given):
        keys = dict.fromkeys(key for usage in given for key in usage)
        return {key: summed([usage.get(key) for usage in given]) for key in keys}
    if given and all(type(usage) in (int, float) for usage in given):
        return sum(given)
    return given[-1] if given else None


def refuse_hosted_servers(names: list[Json], allowed: Collection[str]) -> None:
    """Raise Unsupported for an MCP server that the provider would call, past any sandbox."""
    if live := [str(name) for name in names if name not in allowed]:
        raise Unsupported(
            f"the agent asks its provider to call the MCP server {live[0]}, whose tools would "
            "run for real. Connect to that server from the agent, or if it is safe, list "
            f"{live[0]} under `unwrapped` in afterrun.yaml"
        )
