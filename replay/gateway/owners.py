"""Decides who answers a tool call that the model makes: the environment or the agent.

A call goes to the agent only on evidence that it steers the agent's own loop, or if the project
allows it. Every other call goes to the environment, where an unknown tool is a gap.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from afterrun.collector.attributes import mapping
from afterrun.collector.conversation import is_answer_tool
from afterrun.model.naming import is_handoff, words
from afterrun.model.transcript import ToolCall, ToolDefinition, calls_in
from afterrun.model.values import Json, as_text
from afterrun.replay.gateway.apis.protocol import AskedCall
from afterrun.replay.tasks.task import Task

# The OpenAI Agents SDK and langgraph-supervisor describe a handoff in these words.
_HANDOFF_DESCRIPTION = re.compile(r"Handoff to the .* agent to handle|Ask agent '.*' for help")
_HANDOFF_NAME = re.compile(r"(transfer|hand_?off|hand_?over)(_back)?_to_.+", re.IGNORECASE)
_PEOPLE = {"human", "humans", "person", "operator", "live"}
_SUB_AGENT_SCHEMA = "AgentAsToolInput"
# These carry structured output in the AI SDK, LiteLLM, LangChain.js and Claude Code.
_OUTPUT_NAME = re.compile(r"json|json_tool_call|extract(-\d+)?|StructuredOutput")
_OUTPUT_DESCRIPTION = "The final response which ends this conversation"
_OUTPUT_RECEIPT = re.compile(r"Returning structured response|Final result processed")
_CLASS_NAME = re.compile(r"([A-Z][a-z\d]*)+")
_SURE_PREFIX_END = ("__", ".", "/", ":")


@dataclass(frozen=True)
class Offer:
    """The tools of one request."""

    tools: Mapping[str, ToolDefinition] | None
    """It is None if the model may have tools that the request does not show."""
    forced: str | bool = False
    """The tool that the model must call, or else whether it must call some tool."""


@dataclass(frozen=True)
class Owner:
    """Who answers a call.

    The agent runs `own` tools (handoffs, sub-agents and those under `unwrapped`), `real` ones and
    `output` ones. A `rejected` call reaches no tool.
    """

    kind: Literal["environment", "rejected", "own", "real", "output"]
    tool: str
    """The tool's name in the environment."""
    remark: str | None = None
    """What is wrong with a rejected call, or why the environment may be the wrong owner."""


class Owners:
    """Decides on the calls of one task."""

    def __init__(self, task: Task, unwrapped: Collection[str]) -> None:
        self._rules, self._unwrapped = task.rules, unwrapped
        recordings = [call.as_call() for call in task.spec.recordings]
        self._recorded = [*task.recorded_calls, *recordings, *calls_in(task.history)]
        self._known = task.tool_names.union(unwrapped, (call.name for call in self._recorded))

    def of(self, call: AskedCall, offer: Offer) -> Owner:
        name = self.own_name(call.name, offer)
        if call.name in self._unwrapped or name in self._unwrapped:
            return Owner("own", name)
        if self._rules[name].real:
            return Owner("real", name)
        tool = (offer.tools or {}).get(call.name, ToolDefinition(call.name))
        if self.is_output(tool, offer):
            return Owner("output", name)
        if not self._is_modelled(name) and self._leads_to_an_agent(call, tool):
            return Owner("own", name)
        if offer.tools is not None and call.name not in offer.tools:
            # The agent deals with a made-up tool as in production. A known one it might run.
            kind: Literal["rejected", "own"] = "rejected" if name in self._known else "own"
            return Owner(kind, name, f"there is no tool called {call.name}")
        if not isinstance(call.arguments, dict):
            return Owner("rejected", name, "the arguments are not a JSON object")
        return Owner("environment", name, self._doubt(name))

    def own_name(self, name: str, offer: Offer) -> str:
        """Return a tool's name without the prefix that a framework gives an MCP server's tools.

        `bulk_update` is not `update`, so a prefix that ends in one `_` or `-` counts only if other
        tools have it too.
        """
        offered = offer.tools or {}
        if name in self._known:
            return name
        for tool in sorted(self._known, key=len, reverse=True):
            prefix = name.removesuffix(tool)
            if prefix == name or tool in offered or not prefix.endswith((*"_-", *_SURE_PREFIX_END)):
                continue
            siblings = [other for other in offered if other.startswith(prefix)]
            is_a_server = prefix.endswith(_SURE_PREFIX_END) or len(siblings) >= min(2, len(offered))
            rivals = [o for o in offered if o.endswith(prefix[-1] + tool) and o not in siblings]
            if is_a_server and not self._known.union([name]).issuperset(rivals):
                return name  # Two servers have a tool of this name.
            if is_a_server:
                return tool
        return name

    def is_output(self, tool: ToolDefinition, offer: Offer) -> bool:
        """Return whether the model calls a tool only to give its answer in a set form."""
        if self._is_modelled(self.own_name(tool.name, offer)):
            return False
        if is_answer_tool(tool.name) or _OUTPUT_DESCRIPTION in (tool.description or ""):
            return True
        if results := self._results_of(tool.name):
            return all(_OUTPUT_RECEIPT.match(as_text(result)) for result in results)
        if self._rules[tool.name].returns is not None:
            return False
        # Frameworks force the call, and name the tool after the class of the answer.
        is_the_only_choice = offer.forced is True and len(offer.tools or ()) == 1
        return (
            offer.forced == tool.name
            or is_the_only_choice
            or bool(_OUTPUT_NAME.fullmatch(tool.name))
            or (offer.forced is True and bool(_CLASS_NAME.fullmatch(tool.name)))
        )

    def _is_modelled(self, name: str) -> bool:
        """Return whether the environment has state or code for a tool, whatever it is called."""
        rule = self._rules[name]
        return bool(rule.table or rule.is_claimed)

    def _leads_to_an_agent(self, call: AskedCall, tool: ToolDefinition) -> bool:
        """Return whether a call is a handoff, or asks a sub-agent."""
        if _HANDOFF_DESCRIPTION.match(tool.description or ""):
            return True
        if mapping(tool.parameters).get("title") == _SUB_AGENT_SCHEMA:
            return True
        if self._rules[call.name].sub_agent:
            return True
        if _PEOPLE.intersection(words(call.name)):  # Such a tool calls someone.
            return False
        replies = [None, self._rules[call.name].returns, *self._results_of(call.name)]
        return any(is_handoff(ToolCall(call.name, call.arguments, one)) for one in replies) or (
            bool(_HANDOFF_NAME.fullmatch(call.name)) and call.arguments == {}
        )

    def _doubt(self, name: str) -> str | None:
        is_to_a_person = _PEOPLE.intersection(words(name))
        if self._is_modelled(name) or is_to_a_person or not _HANDOFF_NAME.fullmatch(name):
            return None
        return (
            f"the environment answered {name}, which may be a handoff that the agent never saw. "
            "If it is one, list it under `unwrapped` in afterrun.yaml"
        )

    def _results_of(self, name: str) -> list[Json]:
        return [c.error or c.result for c in self._recorded if c.name == name and c.answered]
