"""Works out what a write may do to one node, edge or fact.

Where the tool's behaviour or the graph is not known, there are several possibilities, and each is
tried. The simulator then sees whether they agree, or which of them a real reply leaves.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from afterrun.model import naming
from afterrun.model.outcome import Estimated, Record, RecordId, is_known, resolve_estimates
from afterrun.model.values import Json, as_text, same
from afterrun.replay.simulators.graph.knowledge import Graph, free_key
from afterrun.replay.simulators.graph.settings import EDGES, NODES, GraphTool, Shape

_T = TypeVar("_T")
_STAMPS = naming.word_set("updated modified changed edited")


@dataclass
class Possibility:
    """One thing that a write may do for one item."""

    edits: dict[RecordId, Record | None] = field(default_factory=dict)
    refusal: str | None = None
    """The key of the reply under `replies`, if the tool refuses."""
    about: Json = None
    """The key of the node that the refusal is about."""
    assumes: dict[RecordId, bool] = field(default_factory=dict)
    """Whether each record exists, for those of which the graph does not say."""
    options: dict[str, str] = field(default_factory=dict)
    """The behaviour that it takes for each option which is still open."""
    is_counted: bool = False
    """Whether the tool writes the node, and so reports it, even if that changes nothing."""
    is_blind: bool = False
    """Whether it changes a list or removes edges that were never seen."""

    @property
    def is_done(self) -> bool:
        return bool(self.edits) or self.is_counted


def target_of(tool: GraphTool, shape: Shape, values: Record) -> RecordId:
    """Return the record that an item is about."""
    if not tool.does.endswith("_edges"):
        return NODES, shape.key_of(values)
    return EDGES, shape.edge_key(values) if shape.source in values else as_text(values)


def fact_of(shape: Shape, values: Record) -> tuple[str, Json]:
    """Return the list field and the fact of an item."""
    return next((name, value) for name, value in values.items() if name != shape.key)


def possibilities(tool: GraphTool, graph: Graph, values: Record, own: Record) -> list[Possibility]:
    """Return all that a write may do, the likeliest first.

    `own` holds the values that the tool adds to a new record by itself.
    """
    found = []
    scripts: list[list[int]] = [[]]
    while scripts:
        attempt = _Attempt(tool, graph, values, own, scripts.pop())
        found.append(attempt.run())
        scripts += attempt.untried
    return found


class _Refusal(Exception):
    pass


class _Attempt:
    """Carries out a write once. At each open question, it answers as the script says."""

    def __init__(
        self, tool: GraphTool, graph: Graph, values: Record, own: Record, script: list[int]
    ) -> None:
        self._tool, self._graph, self._shape = tool, graph, graph.shape
        self._values, self._own, self._script = values, own, script
        self._target = target_of(tool, graph.shape, own | values)
        self._taken: list[int] = []
        self._result = Possibility()
        self.untried: list[list[int]] = []

    def run(self) -> Possibility:
        try:
            getattr(self, f"_{self._tool.does}")()
        except _Refusal:
            self._result.edits = {}
        return self._result

    def _pick(self, among: Sequence[_T]) -> _T:
        at = len(self._taken)
        if at >= len(self._script):
            self.untried += [[*self._taken, other] for other in range(len(among) - 1, 0, -1)]
        self._taken.append(self._script[at] if at < len(self._script) else 0)
        return among[self._taken[-1]]

    def _option(self, name: str, reply: str, about: Json = None) -> str:
        """Return the tool's behaviour in a situation, or raise if that is to refuse."""
        open_, result = self._tool.may(name), self._result
        chosen = result.options.get(name) or self._pick(open_)
        if len(open_) > 1:
            result.options[name] = chosen
        if chosen == "refuse":
            result.refusal = reply
            result.about = about if about is not None else self._values.get(self._shape.key)
            raise _Refusal
        return chosen

    def _exists(self, found: RecordId, known: bool | None, likely: bool = True) -> bool:
        if known is None and found not in self._result.assumes:
            self._result.assumes[found] = self._pick([likely, not likely])
        return self._result.assumes[found] if known is None else known

    def _node(self, key: Json, likely: bool = True) -> Record | None:
        """Return a node as far as it is known, or None if it does not exist."""
        if not self._exists((NODES, as_text(key)), self._graph.has_node(as_text(key)), likely):
            return None
        return self._graph.nodes.get(as_text(key), {self._shape.key: key})

    def _own_node(self, option: str, reply: str) -> Record | None:
        node = self._node(self._values[self._shape.key])
        if node is None:
            self._option(option, reply)
        return node

    def _change(self, node: Record, values: Record) -> None:
        if not all(name in node and _is_same(node[name], values[name]) for name in values):
            fields = self._shape.fields
            stamps = [name for name in fields if not _STAMPS.isdisjoint(naming.words(name))]
            varying = {n: Estimated(resolve_estimates(node.get(n)), varies=True) for n in stamps}
            self._result.edits[self._target] = node | varying | values

    def _new(self, fields: list[str]) -> Record:
        given = self._own | self._values
        return {name: given.get(name, Estimated()) for name in [*fields, *given]}

    def _add_nodes(self) -> None:
        key = self._values.get(self._shape.key)
        node = None if key is None else self._node(key, likely=False)
        if node is None:
            self._result.edits[self._target] = self._new(self._shape.fields)
            return
        way = self._option("if_exists", "exists")
        self._result.is_counted = way != "skip"
        if way == "replace":
            empty = {name: value for name, value in self._own.items() if value in ([], {})}
            self._change(node, empty | self._values)
        elif way == "merge":
            self._change(node, {n: _merged(node.get(n), v) for n, v in self._values.items()})

    def _update_nodes(self) -> None:
        if (node := self._own_node("if_missing", "missing")) is None:
            return
        values, self._result.is_counted = {}, True
        for name, value in self._values.items():
            # A tool may replace an object or add to it, which differs only if keys are left out.
            held = node.get(name)
            is_clear = isinstance(held, dict) and isinstance(value, dict) and {*held} <= {*value}
            is_open = isinstance(value, dict) and not is_clear
            values[name] = Estimated(_merged(held or {}, value)) if is_open else value
        self._change(node, values | {self._shape.key: node[self._shape.key]})

    def _remove_nodes(self) -> None:
        key, graph = self._target[1], self._graph
        edges: dict[RecordId, Record | None] = {(EDGES, name): None for name in graph.edges_at(key)}
        if self._own_node("if_absent", "absent") is None:
            # Edges that were left without their node may go all the same.
            if edges and "remove" in self._tool.may("edges") and self._pick([True, False]):
                self._result.edits = edges
            return
        is_blind = not (graph.knows_edges(key, None) and graph.knows_edges(None, key))
        self._result.edits[self._target] = None
        has_edges = bool(edges) or (is_blind and self._pick([True, False]))
        if has_edges and self._option("edges", "linked") == "remove":
            self._result.edits |= edges
        self._result.is_blind = is_blind

    def _add_edges(self) -> None:
        shape, graph = self._shape, self._graph
        if self._tool.may("if_missing") != ["accept"]:
            for end in (self._values[shape.source], self._values[shape.target]):
                if not self._node(end) and self._option("if_missing", "missing", end) == "skip":
                    return
        key = self._target[1]
        repeats = self._tool.may("if_exists") == ["repeat"]
        exists = not repeats and self._exists(self._target, graph.has_edge(self._values), False)
        if exists and self._option("if_exists", "exists") == "skip":
            return
        self._result.edits[EDGES, free_key(key, graph.edges)] = self._new(shape.edge_fields)

    def _remove_edges(self) -> None:
        shape, graph, values = self._shape, self._graph, self._values
        found = [
            key
            for key, edge in graph.edges.items()
            if all(as_text(resolve_estimates(edge.get(n))) == as_text(values[n]) for n in values)
        ]
        if values.keys() >= {*shape.identity}:
            is_known_all = graph.has_edge(values) is not None
        elif shape.source in values and shape.target in values:
            is_known_all = graph.knows_edges(*shape.ends(values))
        else:
            has_guessed_ids = any(
                _is_guessed(e.get(n)) for e in graph.edges.values() for n in values
            )
            is_known_all = bool(found) or (graph.all_edges and not has_guessed_ids)
        if not is_known_all and self._exists(self._target, None):
            found.append(self._target[1])
        if not found:
            self._option("if_absent", "absent")
        self._result.edits = {(EDGES, key): None for key in found}

    def _add_facts(self) -> None:
        name, fact = fact_of(self._shape, self._values)
        if (node := self._own_node("if_missing", "missing")) is None:
            return
        facts = node.get(name)
        if not isinstance(facts, list):
            self._change_unseen(node, name, [*(resolve_estimates(facts) or []), fact], "if_exists")
        elif fact not in facts or self._option("if_exists", "exists") == "repeat":
            self._change(node, {name: [*facts, fact]})

    def _remove_facts(self) -> None:
        name, fact = fact_of(self._shape, self._values)
        if (node := self._own_node("if_missing", "missing")) is None:
            return
        facts = node.get(name)
        kept = [one for one in resolve_estimates(facts) or [] if one != fact]
        if not isinstance(facts, list):
            self._change_unseen(node, name, kept, "if_absent")
        elif fact in facts:
            self._change(node, {name: kept})
        else:
            self._option("if_absent", "absent")

    def _change_unseen(self, node: Record, name: str, guess: list[Json], option: str) -> None:
        if self._tool.may(option) == ["refuse"] and self._pick([False, True]):
            self._option(option, option.removeprefix("if_"))
        self._change(node, {name: Estimated(guess)})
        self._result.is_blind = True


def _is_same(held: Json, value: Json) -> bool:
    return is_known(held) and is_known(value) and same(resolve_estimates(held), value)


def _is_guessed(value: Json) -> bool:
    return isinstance(value, Estimated) and not value.seen


def _merged(held: Json, value: Json) -> Json:
    if isinstance(held, list) and isinstance(value, list):
        return held + [one for one in value if one not in held]
    if isinstance(held, dict) and isinstance(value, dict):
        return held | value
    return Estimated(value) if isinstance(value, list | dict) else value
