"""Decides who answers a tool call that the model makes: the environment or the agent.

A call goes to the agent only on evidence that it steers the agent's own loop, or if the project
allows it. Every other call goes to the environment, where an unknown tool is a gap.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from afterrun.collector.attributes import mapping
from afterrun.collector.conversation import is_answer_tool
from afterrun.model.naming import is_handoff, suggests_action, words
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
_CLASS_NAME = re.compile(r"[A-Z][A-Za-z\d]*")
_ANSWER_WORDS = {"answer", "result", "response", "output", "summary", "verdict"}
_LIST_IT = "list it under `unwrapped` in afterrun.yaml"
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
    """Decides on the calls of one task. `marked` grows as the agent makes its tools."""

    def __init__(
        self, task: Task, unwrapped: Collection[str], marked: Collection[str] = ()
    ) -> None:
        self._rules, self._unwrapped, self._marked = task.rules, unwrapped, marked
        recordings = [call.as_call() for call in task.spec.recordings]
        self._run, self._task = task.recorded_calls, task
        self._recorded = [*self._run, *recordings, *calls_in(task.history)]
        self._known = task.tool_names.union(unwrapped, (call.name for call in self._recorded))

    def of(self, call: AskedCall, offer: Offer) -> Owner:
        name = self.own_name(call.name, offer)
        if call.name in self._unwrapped or name in self._unwrapped:
            return Owner("own", name)
        if self._rules[name].real:
            return Owner("real", name)
        if call.name in self._marked:  # Its mark asks the environment.
            return Owner("own", name)
        tool = (offer.tools or {}).get(call.name, ToolDefinition(call.name))
        if self.is_output(tool, offer):
            return Owner("output", name)
        if not self._is_modelled(name) and self._leads_to_an_agent(call, tool):
            return Owner("own", name)
        if offer.tools is not None and call.name not in offer.tools:
            # The agent deals with a made-up tool as in production. A known one it might run.
            kind: Literal["rejected", "own"] = "rejected" if name in self._known else "own"
            return Owner(kind, name, f"there is no tool called {call.name}")
        if self._task.runs_for_real(name):
            return Owner("real", name)
        if not isinstance(call.arguments, dict):
            return Owner("rejected", name, "the arguments are not a JSON object")
        return Owner("environment", name, self._doubt(name, offer))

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
        rule, is_class = self._rules[tool.name], bool(_CLASS_NAME.fullmatch(tool.name))
        if not rule.is_empty:
            return False
        # Frameworks force the call, and name the tool after the class of the answer.
        if _OUTPUT_NAME.fullmatch(tool.name) or (is_class and offer.forced in (True, tool.name)):
            return True
        is_the_only_choice = offer.forced is True and len(offer.tools or ()) == 1
        may_act = suggests_action(tool.name) and _ANSWER_WORDS.isdisjoint(words(tool.name))
        was_run = rule.learned is not None
        return (offer.forced == tool.name or is_the_only_choice) and not (may_act or was_run)

    def advice(self, name: str) -> str | None:
        """Return what to add to the message of a gap, if the tool may be the agent's own."""
        return None if self._is_modelled(name) else f"If {name} is safe to run, {_LIST_IT}."

    def _is_modelled(self, name: str) -> bool:
        """Return whether the environment has state or code for a tool, whatever it is called."""
        rule = self._rules[name]
        return bool(rule.table or rule.is_claimed or name in self._rules.translations)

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

    def _doubt(self, name: str, offer: Offer) -> str | None:
        """Return why a tool that the environment answers may lead to another agent after all.

        It may if its name says so, or if the recorded agent had other tools after calling it.
        """
        if self._is_modelled(name) or _PEOPLE.intersection(words(name)):
            return None
        offered = {self.own_name(tool, offer) for tool in offer.tools or ()}
        opens_tools = offer.tools is not None and any(
            one.name == name and following.name not in offered
            for one, following in pairwise(self._run)
        )
        if not (opens_tools or _HANDOFF_NAME.fullmatch(name)):
            return None
        return (
            f"the environment answered {name}, which may be a handoff or a sub-agent that never "
            f"ran. If it is one, {_LIST_IT}"
        )

    def _results_of(self, name: str) -> list[Json]:
        return [c.error or c.result for c in self._recorded if c.name == name and c.answered]
