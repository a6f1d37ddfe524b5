"""A graph that is known in part, and its form as a task's seed.

Besides nodes and edges, it keeps what is known *not* to be there. Anything else is unknown.
"""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic import ValidationError

from afterrun.errors import AfterrunError
from afterrun.model.outcome import (
    Estimated,
    Record,
    RecordId,
    is_known,
    known_part,
)
from afterrun.model.values import Json, as_text, leaves
from afterrun.project.yaml_files import Section, explain
from afterrun.replay.simulators.graph.matching import covers, matches
from afterrun.replay.simulators.graph.settings import EDGES, NODES, Shape, Tools

Key = str | int


class _Known(Section):
    all_nodes: bool = False
    all_edges: bool = False
    searches: dict[str, list[str]] = {}
    absent: list[Key] = []
    absent_edges: list[Record] = []
    edges_of: list[Key] = []
    edges_from: list[Key] = []
    edges_to: list[Key] = []
    edges_among: list[list[Key]] = []
    unordered: list[Literal["nodes", "edges"]] = []


class _Seed(Section):
    nodes: dict[Key, Record] = {}
    edges: list[Record] = []
    known: _Known = _Known()


@dataclass
class Graph:
    """What is known of a graph at one moment. Records are replaced, never changed in place."""

    shape: Shape
    tools: Tools
    nodes: dict[str, Record] = field(default_factory=dict)
    """The nodes that exist. One that lacks some of the shape's fields is known in part."""
    edges: dict[str, Record] = field(default_factory=dict)
    absent: dict[RecordId, Record] = field(default_factory=dict)
    all_nodes: bool = False
    all_edges: bool = False
    searches: list[tuple[str, str]] = field(default_factory=list)
    """The tools and queries whose every match is in `nodes`."""
    edges_from: set[str] = field(default_factory=set)
    edges_to: set[str] = field(default_factory=set)
    edges_among: list[frozenset[str]] = field(default_factory=list)
    unordered: set[str] = field(default_factory=set)
    """The tables whose records may be stored in another order, even where one read showed them."""
    has_guessed_keys: bool = False
    """Whether a new node got a made-up key, so that its real key could be any unknown one."""

    def copy(self) -> "Graph":
        held: Record = {name: copy(v) for name, v in vars(self).items() if name != "shape"}
        return replace(self, **held)

    def rows(self, kind: str) -> dict[str, Record]:
        return self.nodes if kind == NODES else self.edges

    def get(self, found: RecordId) -> Record | None:
        return self.rows(found[0]).get(found[1])

    def put(self, found: RecordId, record: Record) -> None:
        self.rows(found[0])[found[1]] = record
        self.absent.pop(found, None)

    def remove(self, found: RecordId, like: Record | None = None) -> None:
        """Note that there is no such record. For an edge, `like` holds its identifying fields."""
        record = self.rows(found[0]).pop(found[1], None) or like or {}
        self.absent[found] = {n: record[n] for n in self.shape.identity if n in record}

    def forget(self, records: Iterable[RecordId], kinds: Iterable[str]) -> None:
        """Make these records unknown, and with them whether each of the `kinds` is complete."""
        for found in records:
            self.rows(found[0]).pop(found[1], None)
            self.absent.pop(found, None)
        for kind in kinds:
            if kind == NODES:
                self.all_nodes, self.searches = False, []
            else:
                self.all_edges, self.edges_among = False, []
                self.edges_from, self.edges_to = set(), set()

    # What is known

    def is_whole(self, node: Record, fields: Iterable[str] = ()) -> bool:
        return all(name in node and is_known(node[name]) for name in fields or self.shape.fields)

    def has_node(self, key: str) -> bool | None:
        """Return whether a node exists, or None if that is not known."""
        if key in self.nodes:
            return True
        if self.lacks_node(key):
            return False
        return True if not self.allows_loose_edges and self.edges_at(key) else None

    def lacks_node(self, key: str) -> bool:
        if (NODES, key) in self.absent:
            return True
        if key in self.nodes or self.has_guessed_keys:
            return False
        bare = {self.shape.key: key}
        return self.all_nodes or any(
            all(matches(self.tools[tool], query, bare)) for tool, query in self.searches
        )

    def has_edge(self, edge: Record) -> bool | None:
        key = self.shape.edge_key(edge)
        if key in self.edges:
            return True
        is_absent = (EDGES, key) in self.absent or self.knows_edges(*self.shape.ends(edge))
        return False if is_absent else None

    def knows_edges(self, source: str | None, target: str | None) -> bool:
        """Return whether every edge from `source` to `target` is known. None is any node."""
        if self.all_edges or source in self.edges_from or target in self.edges_to:
            return True
        if any({source, target} <= group for group in self.edges_among):
            return True
        ends = (end for end in (source, target) if end is not None)
        return not self.allows_loose_edges and any(map(self.lacks_node, ends))

    def knows_matches(self, tool: str, query: str) -> bool:
        """Return whether every node that a search can find is in `nodes`."""
        asked = (known for name, known in self.searches if name == tool)
        return self.all_nodes or any(covers(self.tools[tool], known, query) for known in asked)

    def edges_at(self, key: str) -> dict[str, Record]:
        return {name: edge for name, edge in self.edges.items() if key in self.shape.ends(edge)}

    @property
    def allows_loose_edges(self) -> bool:
        """Whether a tool was seen to leave an edge whose end is no node."""
        return any(
            tool.edges == "keep" or tool.if_missing == "accept" for tool in self.tools.values()
        )

    # The seed

    def as_seed(self) -> Json:
        searches: dict[str, list[str]] = {}
        for tool, query in [] if self.all_nodes else dict.fromkeys(self.searches):
            searches.setdefault(tool, []).append(query)
        known = _Known(all_nodes=self.all_nodes, all_edges=self.all_edges, searches=searches)
        if not self.all_nodes:
            known.absent = [key for kind, key in self.absent if kind == NODES]
        if not self.all_edges:
            both = self.edges_from & self.edges_to
            known.edges_of = [*sorted(both)]
            known.edges_from = [*sorted(self.edges_from - both)]
            known.edges_to = [*sorted(self.edges_to - both)]
            groups = (group for group in dict.fromkeys(self.edges_among) if group - both)
            known.edges_among = [[*sorted(group)] for group in groups]
            known.absent_edges = [
                edge
                for (kind, _), edge in self.absent.items()
                if kind == EDGES and not self.knows_edges(*self.shape.ends(edge))
            ]
        known.unordered = [kind for kind in ("nodes", "edges") if kind in self.unordered]
        seed = {
            NODES: {key: known_part(node) for key, node in self.nodes.items()},
            EDGES: list(map(known_part, self.edges.values())),
            "known": known.model_dump(exclude_defaults=True),
        }
        return {name: part for name, part in seed.items() if part}

    @classmethod
    def of_seed(cls, data: Json, shape: Shape, tools: Tools) -> "Graph":
        """Return the graph that a seed describes, or raise AfterrunError."""
        seed = _parsed(data)
        known, graph = seed.known, cls(shape, tools)
        for key, node in seed.nodes.items():
            own = node.get(shape.key, key)
            if as_text(own) != str(key):
                raise _bad_seed(f"nodes.{key}", f"its {shape.key} is {own}. Make the two the same.")
            graph.nodes[str(key)] = {shape.key: own} | node if shape.key not in node else node
        for place, edges in ((EDGES, seed.edges), ("known.absent_edges", known.absent_edges)):
            for at, edge in enumerate(edges):
                if lacking := [name for name in shape.identity if name not in edge]:
                    raise _bad_seed(f"{place}.{at}", f"add {lacking[0]} to this edge.")
        graph.edges = keyed_edges(seed.edges, shape)
        absent: list[tuple[RecordId, Record]] = [((NODES, str(key)), {}) for key in known.absent]
        absent += [((EDGES, shape.edge_key(edge)), edge) for edge in known.absent_edges]
        graph.absent = {found: like for found, like in absent if graph.get(found) is None}
        graph.all_nodes, graph.all_edges = known.all_nodes, known.all_edges
        graph.searches = [
            (tool, query)
            for tool, queries in known.searches.items()
            if tool in tools and tools[tool].does == "search"
            for query in queries
        ]
        graph.edges_from = set(map(str, known.edges_of + known.edges_from))
        graph.edges_to = set(map(str, known.edges_of + known.edges_to))
        graph.edges_among = [frozenset(map(str, group)) for group in known.edges_among]
        graph.unordered = {*known.unordered}
        return graph


def completed(record: Record, fields: list[str]) -> Record:
    """Return a record with an estimate for each of these fields that is not known."""
    return {name: record.get(name, Estimated()) for name in fields} | record


def keyed_edges(edges: Iterable[Record], shape: Shape) -> dict[str, Record]:
    keyed: dict[str, Record] = {}
    for edge in edges:
        keyed[free_key(shape.edge_key(edge), keyed)] = edge
    return keyed


def free_key(key: str, edges: dict[str, Record]) -> str:
    """Return the key for one more edge with the same ends and type."""
    numbered, count = key, 1
    while numbered in edges:
        count += 1
        numbered = f"{key}/{count}"
    return numbered


def _parsed(data: Json) -> _Seed:
    try:
        return _Seed.model_validate(data or {})
    except ValidationError as error:
        location, problem = explain(error, _Seed)
        raise _bad_seed(".".join(map(str, location)), problem) from None


def _bad_seed(place: str, problem: str) -> AfterrunError:
    return AfterrunError(f"{f'seeds.graph.{place}'.rstrip('.')}: {problem}")


def merge_seeds(own: Json, other: Json) -> Json:
    """Add to a seed what another shows, except what the first one knows not to be there."""
    first, second = _parsed(own), _parsed(other)
    known = first.known
    queries = [query.casefold() for asked in known.searches.values() for query in asked]
    closed = set(map(str, known.edges_of + known.edges_from + known.edges_to))
    groups = [set(map(str, group)) for group in known.edges_among]

    def is_new_node(key: Key, node: Record) -> bool:
        text = " ".join(map(as_text, leaves(node))).casefold()
        is_ruled_out = key in known.absent or any(query in text for query in queries)
        return not known.all_nodes and not is_ruled_out

    def is_new_edge(edge: Record) -> bool:
        values = set(map(as_text, edge.values()))
        return not (
            known.all_edges
            or edge in first.edges
            or values & closed
            or any(len(values & group) > 1 for group in groups)
            or any(absent.items() <= edge.items() for absent in known.absent_edges)
        )

    added = {k: n for k, n in second.nodes.items() if k in first.nodes or is_new_node(k, n)}
    nodes = {key: added.get(key, {}) | first.nodes.get(key, {}) for key in first.nodes | added}
    edges = first.edges + list(filter(is_new_edge, second.edges))
    # A whole read gives the order of all records, which the first seed knows only in part.
    if second.known.all_nodes and not known.all_nodes:
        nodes = {key: nodes[key] for key in [*second.nodes, *nodes] if key in nodes}
    if second.known.all_edges and not known.all_edges:
        edges = [e for e in second.edges if e in edges] + [
            e for e in edges if e not in second.edges
        ]
    mine, theirs = (seed.known.model_dump(exclude_defaults=True) for seed in (first, second))
    if len(added) < len(second.nodes):  # what it calls complete may include those left out
        theirs = {name: part for name, part in theirs.items() if "edges" in name}
    if any(edge not in edges for edge in second.edges):
        theirs = {name: part for name, part in theirs.items() if "edges" not in name}
    seed = {NODES: nodes, EDGES: edges, "known": _united(mine, theirs)}
    return {name: part for name, part in seed.items() if part}


def _united(one: Json, other: Json) -> Json:
    if isinstance(one, dict) and isinstance(other, dict):
        return {name: _united(one.get(name), other.get(name)) for name in one | other}
    if isinstance(one, list) and isinstance(other, list):
        return one + [item for item in other if item not in one]
    return one or other
