"""Gives the tools of a graph their settings, by replaying the recorded calls under each candidate.

The role and the behaviours with the fewest misses win. Behaviours that tie all stay open.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import get_args

from afterrun.errors import AfterrunError
from afterrun.model.outcome import may_be_same
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.simulators.graph.calls import content_of, spelled
from afterrun.replay.simulators.graph.learning.replies import GraphReplies
from afterrun.replay.simulators.graph.learning.roles import (
    Roles,
    Values,
    intent_of,
    sample_of,
    says_edges_go,
)
from afterrun.replay.simulators.graph.learning.shapes import Sample, find_shape
from afterrun.replay.simulators.graph.learning.trimming import trimmed
from afterrun.replay.simulators.graph.settings import (
    READS,
    GraphTool,
    Reply,
    Shape,
    Spacing,
    behaviours,
    presumed,
    shape_of,
)
from afterrun.replay.simulators.graph.simulator import Example, GraphSimulator
from afterrun.replay.simulators.protocol import Call
from afterrun.replay.simulators.records.expressions import MissingValue, Partial, render
from afterrun.replay.simulators.records.learning.evidence import Conversation, Evidence, ToolUse
from afterrun.replay.simulators.records.results import given_arguments
from afterrun.replay.simulators.records.simulator import fidelity
from afterrun.replay.simulators.reply_templates import Case, doubts_in, private_words
from afterrun.replay.simulators.text.blocks import wrapper_key

_MAX_SAMPLES = 200
_MAX_CONVERSATIONS = 40
_MAX_CHARACTERS = 300_000
"""How many conversations, and how much of their results, one candidate is tried on."""
_MAX_MISSED = 0.1
_ROUNDS = 3
_UNKNOWN = GraphTool(does="unknown")


def propose(
    conversations: list[Conversation], open_tools: list[str], kept: dict[str, GraphTool]
) -> dict[str, GraphTool]:
    """Return settings for those of the open tools that work on a graph."""
    evidence = Evidence(conversations)
    declared = {tool.name: tool for one in conversations for tool in one.tools}
    wrappers, samples = {}, {}
    for name in [*open_tools, *kept]:
        uses = [use for use in evidence.uses.get(name, []) if not use.refused][:_MAX_SAMPLES]
        wrappers[name] = _wrapper(uses)
        samples[name] = [Sample(name, u.args, content_of(u.call, wrappers[name])) for u in uses]
    real = [sample for own in samples.values() for sample in own]
    blank = [sample_of(declared[n]) for n in open_tools if n in declared and not samples[n]]
    shape = shape_of(kept) or find_shape([*real, *filter(None, blank)])
    if shape is None:
        return {}
    values = Values.of(real, shape)
    roles = {n: Roles(n, samples[n], declared.get(n), shape, values) for n in open_tools}
    data = [values.nodes, values.edges, [sample.arguments for sample in real]]
    learner = _Learner(evidence, shape, kept, private_words(data, values.keys))
    learned = learner.learn(roles, wrappers)
    called = [tool for name, tool in (kept | learned).items() if samples[name]]
    explained = [tool for tool in called if tool.does not in ("unknown", "read_other")]
    if 2 * len(explained) <= len(called) - 1 or not any(t.does in READS for t in explained):
        return {}
    if shape_of(kept) is None:
        first = min(learned, key=lambda name: (not samples[name], name))
        learned[first] = learned[first].model_copy(update={"graph": shape})
    return learned


def _wrapper(uses: list[ToolUse]) -> str:
    """Return the key under which MCP wraps the results, if they are texts."""
    key = wrapper_key(use.result for use in uses)
    texts = (use.result[key] for use in uses if key and isinstance(use.result, dict))
    return key if all(isinstance(text, str) for text in texts) else ""


class _Learner:
    def __init__(
        self, evidence: Evidence, shape: Shape, kept: dict[str, GraphTool], private: set[str]
    ) -> None:
        self._evidence, self._shape, self._tools = evidence, shape, dict(kept)
        self._replies = GraphReplies(shape, private)
        self._trials: dict[str, list[Conversation]] = {}
        self._trimmed: dict[Conversation, list[ToolCall]] = {}
        self._wrappers: dict[str, str] = {}

    def learn(self, roles: dict[str, Roles], wrappers: dict[str, str]) -> dict[str, GraphTool]:
        self._wrappers = wrappers
        candidates = {
            name: [one.model_copy(update={"wrapped_in": wrappers[name]}) for one in r.candidates()]
            for name, r in roles.items()
        }
        called = [name for name in roles if any(not u.refused for u in self._evidence.uses[name])]
        for name in called:
            if candidates[name]:
                self._tools[name] = candidates[name][0]
            elif roles[name].is_about_the_graph:
                self._tools[name] = self._unexplained(name, roles[name], wrappers[name])
        trying = [name for name in called if candidates[name]]
        tried: dict[str, GraphTool] = {}
        trying.sort(key=lambda name: self._tools[name].does not in READS)
        for name in trying:
            self._tools[name] = self._with_replies(name, self._tools[name])
        for round_ in range(_ROUNDS):
            for name in trying:
                is_wrong = round_ and self._misses(name, self._tools[name])
                self._tools[name] = self._best(name, candidates[name] if is_wrong else [])
            if not any(self._misses(name, self._tools[name]) for name in trying):
                break
            trying_again = {name: self._tools[name] for name in trying}
            if round_ and trying_again == tried:
                break
            tried = trying_again
        for name in trying[::-1]:
            if not self._is_shown(name, candidates[name], roles[name]):
                self._tools[name] = self._unexplained(name, roles[name], wrappers[name])
                if not roles[name].is_about_the_graph:
                    del self._tools[name]
        while (name_ := self._worst(trying)) is not None:
            self._tools[name_] = self._unexplained(name_, roles[name_], wrappers[name_])
        for name in (name for name in roles if name not in called):
            verbs = {one.does for one in candidates[name]}
            if len(verbs) == 1:
                self._tools[name] = self._like_others(name, candidates[name][0])
        for name, tool in self._tools.items():
            if name in roles and tool.does == "remove_nodes":
                self._tools[name] = self._with_cascade(name, tool, roles[name].description)
        return {name: tool for name, tool in self._tools.items() if name in roles}

    def _with_cascade(self, name: str, tool: GraphTool, description: str) -> GraphTool:
        """Say what becomes of a removed node's edges, where no read has shown it."""
        if "remove" in tool.may("edges") and says_edges_go(description):
            return tool.model_copy(update={"edges": "remove"})
        refusing = tool.model_copy(update={"edges": "refuse"})
        if tool.edges is None and self._misses(name, refusing) <= self._misses(name, tool):
            # It never removed a node that had edges, which may be because it refuses to.
            return tool.model_copy(update={"edges": behaviours(tool.does)["edges"]})
        return tool

    def _unexplained(self, name: str, roles: Roles, wrapper: str) -> GraphTool:
        """Return settings that keep a tool with the graph, so that no other table copies it."""
        if intent_of(name, None) == "read":
            return GraphTool(does="read_other", wrapped_in=wrapper)
        return _UNKNOWN

    def _like_others(self, name: str, tool: GraphTool) -> GraphTool:
        """Return the settings of a tool that no call was accepted by. Its replies are estimated."""
        if not self._evidence.uses[name]:
            return tool
        self._tools[name] = tool
        return self._with_behaviours(name, tool)

    # Choosing

    def _best(self, name: str, candidates: list[GraphTool]) -> GraphTool:
        """Return the first candidate with the fewest misses, or else refine the present one."""
        best: tuple[int, GraphTool] | None = None
        for one in candidates or [self._tools[name]]:
            tool = self._with_behaviours(name, self._with_replies(name, one))
            misses = self._misses(name, tool)
            best = best if best and best[0] <= misses else (misses, tool)
            if not misses:
                break
        assert best
        return best[1]

    def _is_shown(self, name: str, candidates: list[GraphTool], roles: Roles) -> bool:
        """Return whether the calls bear a tool's settings out, or fit them and the name agrees."""
        tool = self._tools[name]
        misses = self._misses(name, tool)
        calls = sum(use.call.name == name for one in self._tried_on(name) for use in one.uses)
        unexplained = GraphTool(does="read_other") if tool.does in READS else _UNKNOWN
        if misses - self._misses(name, unexplained) > _MAX_MISSED * calls:
            return False
        if tool.does in READS:
            return tool.returns is not None and (tool.gives_nodes or tool.gives_edges)
        if misses < self._misses(name, None):
            return True
        others = [one for one in candidates if one.does != tool.does]
        is_only = bool(others) and all(misses < self._misses(name, one) for one in others)
        return is_only or (roles.is_hinted(tool) and roles.is_about_the_graph)

    def _with_behaviours(self, name: str, tool: GraphTool) -> GraphTool:
        """Narrow each option of a tool to the values that fit its calls best."""
        is_read = tool.does in READS
        has_refused = any(use.refused for use in self._evidence.uses[name])

        def fitting(variants: dict[str, GraphTool]) -> list[str]:
            misses = {value: self._misses(name, one) for value, one in variants.items()}
            if not is_read and (any(misses.values()) or doubts_in(tool.returns)):
                # Under another behaviour, the replies may fit another template.
                anew = {value: self._with_replies(name, one) for value, one in variants.items()}
                misses = {v: self._misses(name, t) + doubts_in(t.returns) for v, t in anew.items()}
            return [value for value in misses if misses[value] == min(misses.values())]

        for option, values in behaviours(tool.does).items():
            is_idle = option == "on_refusal" and not has_refused
            is_idle |= is_read and option in ("edges", "edge_order") and not tool.gives_edges
            if is_idle or (option == "order" and not tool.gives_nodes):
                continue
            variants = {v: tool.model_copy(update={option: v}) for v in values if v != "any"}
            left, usual = fitting(variants), presumed(tool.does, option)
            is_cascade_open = {"remove", "keep"} <= {*left}
            if "any" in values:
                free = self._misses(name, tool.model_copy(update={option: "any"}))
                left = ["any"] if free < self._misses(name, variants[left[0]]) else left
            if len(left) < len(variants) or left == ["any"]:
                left = [value for value in left if value in usual + tool.may(option)] or left
                chosen = left[0] if len(left) == 1 else None if left == usual else left
                if option == "edges" and not is_read and is_cascade_open:
                    chosen = left if isinstance(tool.edges, list) else tool.edges
                tool = tool.model_copy(update={option: chosen})
        if tool.does == "search":
            tool = self._with_fields(tool, fitting)
        return self._with_replies(name, tool)

    def _with_fields(
        self, tool: GraphTool, fitting: Callable[[dict[str, GraphTool]], list[str]]
    ) -> GraphTool:
        """Find out which fields a search looks at."""
        for field in tool.searches + tool.may_search:
            sure, unsure = (
                [n for n in own if n != field] for own in (tool.searches, tool.may_search)
            )
            variants = {
                "yes": tool.model_copy(update={"searches": [*sure, field], "may_search": unsure}),
                "no": tool.model_copy(update={"searches": sure, "may_search": unsure}),
            }
            left = fitting(variants)
            tool = variants[left[0]] if len(left) == 1 else tool
        return tool

    # Replaying

    def _tried_on(self, name: str) -> list[Conversation]:
        """Return the conversations to try a tool on. Refusals are rare, so those come first."""
        if name not in self._trials:
            uses = sorted(self._evidence.uses[name], key=lambda use: not use.refused)
            chosen, size = self._trials.setdefault(name, []), 0
            for one in dict.fromkeys(use.conversation for use in uses):
                if len(chosen) == _MAX_CONVERSATIONS or size > _MAX_CHARACTERS:
                    break
                chosen.append(one)
                size += sum(len(as_text(use.result)) for use in one.uses)
        return self._trials[name]

    def _worst(self, names: list[str]) -> str | None:
        """Return the tool that is most often wrong in a trial, if that is too often to keep it."""
        simulator = self._simulator(self._tools)
        wrong, calls = Counter[str](), Counter[str]()
        for one in self._evidence.conversations:
            own = [use.call for use in one.uses if use.call.name in self._tools]
            calls.update(call.name for call in own)
            if own:
                simulator.start(simulator.recover_seed([], own, one.context), one.context)
            for call in own:
                if fidelity(simulator.call(Call(call.name, call.arguments)), call) == "wrong":
                    wrong[call.name] += 1
                    break
        failing = [name for name in names if wrong[name] > _MAX_MISSED * calls[name]]
        return max(failing, key=lambda name: wrong[name] / calls[name], default=None)

    def _simulator(self, tools: dict[str, GraphTool]) -> GraphSimulator:
        return GraphSimulator({"": GraphTool(does="unknown", graph=self._shape)} | tools)

    def _calls_of(self, conversation: Conversation) -> list[ToolCall]:
        if conversation not in self._trimmed:
            calls = [use.call for use in conversation.uses]
            self._trimmed[conversation] = trimmed(calls, self._shape, self._wrappers)
        return self._trimmed[conversation]

    def _replay(
        self, name: str, tool: GraphTool | None, alone: bool = False
    ) -> tuple[int, list[Example]]:
        """Return the misses and the tool's replies. With no `tool`, its calls do nothing.

        With `alone`, it replays only this tool's calls, and on the whole graph.
        """
        tools = {n: one for n, one in (self._tools | {name: tool}).items() if one}
        simulator, misses = self._simulator(tools), 0
        examples: list[Example] = []
        simulator.examples = examples
        for conversation in self._tried_on(name):
            try:
                simulator.start(None, conversation.context)
            except AfterrunError:
                return _MAX_CHARACTERS, []
            calls = [use.call for use in conversation.uses if use.call.name == name]
            for step, call in enumerate(calls if alone else self._calls_of(conversation)):
                if call.name in tools:
                    simulator.observe(Call.of(call, step))
            misses += simulator.state.misses
        return misses, [example for example in examples if example.call.name == name]

    def _misses(self, name: str, tool: GraphTool | None) -> int:
        misses, examples = self._replay(name, tool)
        if tool and tool.returns is not None and tool.does not in READS:
            misses += sum(not _fits(tool, one) for one in examples if not one.reply)
        return misses

    def _with_replies(self, name: str, tool: GraphTool) -> GraphTool:
        by_reply: dict[str | None, list[Example]] = defaultdict(list)
        for example in self._replay(name, tool, alone=tool.does in READS)[1]:
            by_reply[example.reply].append(example)
        returns = self._template(tool, by_reply.pop(None)) if None in by_reply else None
        replies = {}
        for reply, examples in by_reply.items():
            is_raised = examples[0].call.error is not None
            alike = [one for one in examples if (one.call.error is not None) == is_raised]
            template = self._template(tool, alike)
            replies[reply] = Reply(error=template) if is_raised else Reply(result=template)
        update = {"returns": returns, "replies": replies, "spacing": self._spacing(name, tool)}
        return tool.model_copy(update=update)

    def _spacing(self, name: str, tool: GraphTool) -> str | None:
        """Return how a tool spaces the JSON that it gives as text."""
        uses = self._evidence.uses[name] if tool.wrapped_in else []
        texts = [
            (use.result[tool.wrapped_in], content)
            for use in uses[:_MAX_CONVERSATIONS]
            if (content := content_of(use.call, tool.wrapped_in)) is not use.result
            and isinstance(content, dict | list)
        ]
        ways = [w for w in get_args(Spacing) if all(spelled(v, w) == text for text, v in texts)]
        return ways[0] if len(ways) == 1 else None

    def _template(self, tool: GraphTool, examples: list[Example]) -> Json:
        """Learn from all examples, or from those in which it is clear what the call changed."""

        def repeats_the_call(one: Example) -> bool:
            said = {*map(as_text, leaves(_reply_of(tool, one.call)))}
            return said >= {*map(as_text, leaves(one.call.arguments))}

        subsets = [examples]
        if tool.does not in READS:
            subsets += [[one for one in examples if one.is_certain]]
            subsets += [[one for one in examples if one.is_certain or repeats_the_call(one)]]
        templates = [
            self._replies.learn([Case(_reply_of(tool, one.call), _scope(one)) for one in subset])
            for at, subset in enumerate(subsets)
            if subset and (at == 0 or len(subset) < len(examples))
        ]
        return min(templates, key=doubts_in)


def _reply_of(tool: GraphTool, call: ToolCall) -> Json:
    return call.error if call.error is not None else content_of(call, tool.wrapped_in)


def _scope(example: Example) -> dict[str, Json]:
    return {"args": given_arguments(example.call.arguments), "graph": Partial(example.parts)}


def _fits(tool: GraphTool, example: Example) -> bool:
    with suppress(MissingValue):
        made = render(tool.returns, _scope(example))
        return tool.returns != "$unknown" and may_be_same(made, _reply_of(tool, example.call))
    return False
