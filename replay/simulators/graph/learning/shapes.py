"""Finds the form of a graph in recorded calls: which records are nodes, and which are edges.

An edge is a record with two fields that hold the keys of one other kind of record. So is a bank
transfer, so the calls must also treat the two kinds as a graph.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations

from afterrun.model import naming
from afterrun.model.outcome import Record
from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.graph.settings import EDGES, NODES, Shape

GRAPH_WORDS = naming.word_set(
    "graph subgraph node edge entity relation relationship vertex vertice neighbor neighbour triple"
)
STARTS = naming.word_set("from source src start subject head parent origin origem")
ENDS = naming.word_set("to target dst dest destination end object tail child destino")
_TYPES = naming.word_set("type kind label relation relationship rel predicate role verb")
_SCORES = naming.word_set("score distance similarity relevance rank")
_MAX_DEPTH = 4
_MAX_RECORDS = 500
_MAX_GROUPS = 100
_MAX_EDGE_FIELDS = 8
_MIN_SHARE_OF_KEYS = 0.3


@dataclass
class Sample:
    """The arguments and the result of a call, or made-up arguments for a tool never called."""

    tool: str
    arguments: Record
    result: Json = None
    is_real: bool = True


@dataclass(eq=False)
class _Group:
    """The records at one place in one tool's results or arguments."""

    tool: str
    path: tuple[str, ...]
    in_result: bool
    in_list: bool
    records: list[Record] = field(default_factory=list)

    @cached_property
    def fields(self) -> list[str]:
        return [name for name in self.records[0] if all(name in one for one in self.records)]

    @cached_property
    def scalars(self) -> dict[str, set[str]]:
        """The values of each field that could be a key."""
        return {
            name: {as_text(record[name]) for record in self.records}
            for name in self.fields
            if all(type(record[name]) in (str, int) for record in self.records)
        }


def speaks_of_graphs(*names: str) -> bool:
    return any(not GRAPH_WORDS.isdisjoint(naming.subject(name)) for name in names)


def end_named(name: str) -> int | None:
    """Return 0 if a name suggests the start of an edge, 1 if its end, and otherwise None."""
    words = {*naming.words(name)}
    return 0 if words & STARTS else 1 if words & ENDS else None


def find_shape(samples: list[Sample]) -> Shape | None:
    groups = _groups(samples)
    edges = [group for group in groups if _may_be_edges(group)][:_MAX_GROUPS]
    called = {sample.tool for sample in samples if sample.is_real}
    found = []
    for nodes in [group for group in groups if group.in_result][: _MAX_GROUPS * bool(edges)]:
        for group in edges:
            if {*group.fields} <= {*nodes.fields} or not _are_a_graph(nodes, group):
                continue
            for key in nodes.scalars:
                keys = _keys(groups, nodes, key, group)
                ends, strength = _ends(group, key, keys, group.tool in called)
                if ends and not {*ends} <= {*nodes.fields}:
                    is_named = key == nodes.fields[0] or naming.is_id_name(key)
                    rank = (group.in_result, strength, nodes.in_list, is_named, len(nodes.fields))
                    found.append((rank, nodes, key, group, ends))
    if not found:
        return None
    _, nodes, key, group, ends = max(found, key=lambda one: one[0])
    return _shape(samples, groups, nodes, key, group, ends)


def _groups(samples: list[Sample]) -> list[_Group]:
    groups: dict[tuple[object, ...], _Group] = {}
    for sample in samples:
        for in_result, value in ((True, sample.result), (False, sample.arguments)):
            for path, in_list, record in _objects(value, ()):
                place = (sample.tool, path, in_result, in_list)
                group = groups.setdefault(place, _Group(*place))
                if len(group.records) < _MAX_RECORDS:
                    group.records.append(record)
    return [group for group in groups.values() if group.scalars]


def _objects(value: Json, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], bool, Record]]:
    for item in value[:_MAX_RECORDS] if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            yield path, item is not value, item
            if item is value and len(path) < _MAX_DEPTH:
                for name, inner in item.items():
                    if isinstance(inner, dict | list) and not naming.looks_like_id(name):
                        yield from _objects(inner, (*path, name))


def _may_be_edges(group: _Group) -> bool:
    """Return whether names speak of a graph, or a result lists records that only join things."""
    if len(group.scalars) < 2 or len(group.fields) > _MAX_EDGE_FIELDS:
        return False
    first = group.records[0]
    rest = [name for name in group.fields if not (naming.is_id_name(name) or name == "weight")]
    is_bare = len(rest) <= 3 and all(
        end_named(name) is not None
        or (isinstance(value := first[name], str) and naming.is_enum_value(value))
        or (name in group.scalars and naming.looks_like_id(first[name]))
        for name in rest
    )
    return speaks_of_graphs(group.tool, *group.path) or (
        group.in_result and group.in_list and is_bare
    )


def _are_a_graph(nodes: _Group, edges: _Group) -> bool:
    """Return whether one result holds both, or the names of both speak of a graph."""
    is_named = all(speaks_of_graphs(group.tool, *group.path) for group in (nodes, edges))
    return is_named or (edges.in_result and edges.in_list and edges.tool == nodes.tool)


def _keys(groups: list[_Group], nodes: _Group, key: str, edges: _Group) -> set[str]:
    alike = (g for g in groups if g.in_result and {*g.fields} >= {*nodes.fields} and g is not edges)
    return {value for group in alike for value in group.scalars.get(key, ())}


def _ends(edges: _Group, key: str, keys: set[str], is_called: bool) -> tuple[list[str], float]:
    """Return the two fields that hold keys of nodes, and how strong the evidence for them is."""
    shares = {
        n: len(values & keys) / len(values) for n, values in edges.scalars.items() if n != key
    }
    best: tuple[list[str], float] = ([], 0.0)
    for pair in combinations(shares, 2):
        low, high = sorted(shares[name] for name in pair)
        is_named = {*map(end_named, pair)} == {0, 1}
        differ = any(record[pair[0]] != record[pair[1]] for record in edges.records)
        if (is_named and (high or not is_called)) or (low >= _MIN_SHARE_OF_KEYS and differ):
            ends = sorted(pair, key=lambda name: end_named(name) or 0)
            best = max(best, (ends, low + high + is_named), key=lambda one: one[1])
    return best


def _shape(
    samples: list[Sample], groups: list[_Group], nodes: _Group, key: str, edges: _Group, ends: Json
) -> Shape:
    def own_fields(group: _Group) -> list[str]:
        return [
            name
            for name in group.fields
            if not any(map(_holds_records, (record[name] for record in group.records)))
            and not (isinstance(group.records[0][name], float) and _SCORES & {*naming.words(name)})
            and not (name == edge_list and group.records[0][name] == [])
            and not (group.records[0][name] == [] and speaks_of_graphs(name))
        ]

    shown = [g for g in groups if g.in_result and {*g.fields} >= {*ends}]
    edge_list = next((g.path[-1] for g in shown if g.path and g.in_list and _is_noun(g)), None)
    edge_list = edge_list or _empty_list_beside(samples, nodes)
    narrow = {*own_fields(nodes)}
    alike = [g for g in groups if g.in_result and g not in shown and {*g.fields} >= narrow]
    reads = [g for g in alike if not naming.suggests_definite_action(g.tool)] or [nodes]
    widest = max(reads, key=lambda group: len(own_fields(group)))
    node_list = next((g.path[-1] for g in alike if g.path and g.in_list and _is_noun(g)), NODES)
    edges = max(shown, key=lambda group: len(group.fields), default=edges)
    types = [
        name
        for name in edges.scalars
        if name not in ends and not naming.is_id_name(name)
        if isinstance(edges.records[0][name], str) and not naming.is_date(edges.records[0][name])
    ]
    named = [name for name in types if _TYPES & {*naming.words(name)}]
    return Shape(
        nodes=node_list if node_list != (edge_list or EDGES) else NODES,
        key=key,
        fields=own_fields(widest),
        edges=edge_list or EDGES,
        source=ends[0],
        target=ends[1],
        type=next(iter(named + types), None),
        edge_fields=edges.fields,
    )


def _is_noun(group: _Group) -> bool:
    """Return whether the name of a list says what is in it, and so can name a table."""
    name = group.path[-1]
    is_generic = name.lower() in ("result", "results", "items", "matches", "hits", "data", "rows")
    is_part = bool({"neighbors", "neighbours", "outgoing", "incoming"} & {*naming.words(name)})
    return name.isidentifier() and not (is_generic or is_part or name.endswith("ed"))


def _holds_records(value: Json) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _empty_list_beside(samples: list[Sample], nodes: _Group) -> str | None:
    """Return the name of the one list that comes with the nodes, and was always empty."""
    lists: dict[str, list[Json]] = defaultdict(list)
    for sample in samples:
        result = sample.result if isinstance(sample.result, dict) else {}
        is_subgraph = any(speaks_of_graphs(name) or (name,) == nodes.path for name in result)
        if is_subgraph and not naming.suggests_definite_action(sample.tool):
            for name, value in result.items():
                if isinstance(value, list):
                    lists[name] += value
    empty = [name for name, held in lists.items() if not held]
    named = [name for name in empty if {"edge", "relation", "link"} & {*naming.subject(name)}]
    return named[0] if named else empty[0] if len(empty) == 1 else None
