"""Works out which nodes and edges a read selects, and how sure that is."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from afterrun.model.outcome import Record, resolve_estimates
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.graph.calls import asked_keys, items_of
from afterrun.replay.simulators.graph.knowledge import Graph, completed
from afterrun.replay.simulators.graph.matching import matches
from afterrun.replay.simulators.graph.settings import EDGES, NODES, GraphTool


@dataclass
class Selection:
    """The keys that a read selects from one table, in the likeliest order."""

    keys: list[str] = field(default_factory=list)
    is_exact: bool = True
    is_ordered: bool = True


class Read:
    """One call of a tool that reads, put to a graph. Raises Gap for arguments not covered."""

    def __init__(self, call: ToolCall, graph: Graph) -> None:
        self.name, self.graph, self.shape = call.name, graph, graph.shape
        self.tool = tool = graph.tools[call.name]
        self.asked = asked_keys(items_of(tool, self.shape, call.arguments), self.shape)
        self.query: str = call.arguments[tool.query] if tool.query else ""
        limit = call.arguments.get(tool.limit) if tool.limit else None
        self.limit: int | None = limit if type(limit) is int and limit >= 0 else None

    # Each of the next two gives an answer for each way that the tool may work, the likeliest first.

    def selects_node(self, key: str, node: Record) -> list[bool]:
        tool = self.tool
        if tool.does == "search":
            found = matches(tool, self.query, node)
            is_whole = self.graph.is_whole(node, tool.searches + tool.may_search)
            return found if is_whole or all(found) else [*found, True]
        if tool.does != "read_neighbours":
            return [tool.does == "read_all" or key in self.asked]
        if key in self.asked:
            return [tool.with_start]
        return [key in reached for reached in self._neighbours]

    @cached_property
    def _neighbours(self) -> list[set[str]]:
        ends = list(map(self.shape.ends, self.graph.edges.values()))
        ways = self.tool.may("follows")
        return [{end for e in ends if _fits(way, e, self.asked) for end in e} for way in ways]

    def selects_edge(self, edge: Record, nodes: Collection[str]) -> list[bool]:
        if self.tool.does == "read_all":
            return [True]
        ends = self.shape.ends(edge)
        return [_fits(way, ends, self.anchors(way, nodes)) for way in self.tool.may("edges")]

    def anchors(self, way: str, nodes: Collection[str]) -> Collection[str]:
        """Return the nodes whose edges the read gives, if it selected `nodes`."""
        if self.tool.does == "read_neighbours":
            return {*self.asked, *nodes} if way == "joining" else self.asked
        return nodes if self.tool.gives_nodes or self.tool.does == "search" else self.asked

    def nodes(self, new: Collection[str]) -> Selection:
        """Return the selected nodes. The `new` ones were added after all others."""
        graph, tool = self.graph, self.tool
        verdicts = {key: self.selects_node(key, node) for key, node in graph.nodes.items()}
        found = _selection(verdicts)
        if tool.does == "read_all":
            found.is_exact &= graph.all_nodes
        elif tool.does == "search":
            found.is_exact &= graph.knows_matches(self.name, self.query)
        else:
            wanted = self.asked
            if tool.does == "read_neighbours":
                found.is_exact &= all(self._knows_edges(way, wanted) for way in tool.may("follows"))
                wanted = self._by_edges()
            known = (key in graph.nodes or graph.lacks_node(key) for key in wanted)
            found.is_exact &= all(known) or not tool.gives_nodes
        self._arrange(found, NODES, new)
        if self.limit is not None and len(found.keys) > self.limit:
            found.keys, found.is_exact = found.keys[: self.limit], False
        return found

    def edges(self, nodes: Collection[str], new: Collection[str], loose: list[Record]) -> Selection:
        """Return the selected edges. The `loose` ones may have outlived one of their nodes."""
        if not self.tool.gives_edges:
            return Selection()
        chosen = set(nodes)
        found = _selection({k: self.selects_edge(e, chosen) for k, e in self.graph.edges.items()})
        if self.tool.does == "read_all":
            found.is_exact &= self.graph.all_edges
        else:
            ways = self.tool.may("edges")
            found.is_exact &= all(self._knows_edges(w, self.anchors(w, chosen)) for w in ways)
        found.is_exact &= not any(any(self.selects_edge(edge, chosen)) for edge in loose)
        self._arrange(found, EDGES, new)
        return found

    def arranged(self, way: str, kind: str, records: dict[str, Record]) -> list[str]:
        """Return the keys of some records, in the order that one behaviour gives them."""
        if way == "sorted":
            shape = self.shape
            names = [shape.key] if kind == NODES else [shape.source, shape.target, shape.type or ""]
            return sorted(records, key=lambda k: [_sortable(records[k].get(n)) for n in names])
        if way == "asked":
            wanted = self._by_edges() if self.tool.does == "read_neighbours" else self.asked
            return list(dict.fromkeys(key for key in [*wanted, *records] if key in records))
        return list(records)

    def shown(self, node: Record) -> Record:
        """Return a node as the tool shows it, with an estimate for each field that is not known."""
        whole = completed(node, self.tool.shows or self.shape.fields)
        return {name: whole[name] for name in self.tool.shows or whole}

    def _arrange(self, found: Selection, kind: str, new: Collection[str]) -> None:
        ways = self.tool.may("order" if kind == NODES else "edge_order")
        records = {key: self.graph.rows(kind)[key] for key in found.keys}
        orders = [self.arranged(way, kind, records) for way in ways]
        found.keys = orders[0]
        if len(records) > 1:
            found.is_ordered = "any" not in ways and all(order == orders[0] for order in orders)
            if "stored" in ways or self.tool.does == "read_neighbours":
                found.is_ordered &= _is_order_known(self.graph, kind, records.keys() - {*new})

    def _by_edges(self) -> list[str]:
        way, ends = self.tool.may("follows")[0], map(self.shape.ends, self.graph.edges.values())
        return [*self.asked, *(end for e in ends if _fits(way, e, self.asked) for end in e)]

    def _knows_edges(self, way: str, anchors: Collection[str]) -> bool:
        knows = self.graph.knows_edges
        if way == "joining":
            open_ = [key for key in anchors if not knows(key, None)]
            return all(knows(one, other) for one in open_ for other in anchors)
        return all(
            (way == "incoming" or knows(key, None)) and (way == "outgoing" or knows(None, key))
            for key in anchors
        )


def _fits(way: str, ends: tuple[str, str], anchors: Collection[str]) -> bool:
    out, into = ends[0] in anchors, ends[1] in anchors
    return {"touching": out or into, "joining": out and into, "outgoing": out}.get(way, into)


def _selection(verdicts: dict[str, list[bool]]) -> Selection:
    keys = [key for key, found in verdicts.items() if found[0]]
    return Selection(keys, all(len(set(found)) == 1 for found in verdicts.values()))


def _sortable(value: Json) -> tuple[int, str]:
    value = resolve_estimates(value)
    return (value, "") if type(value) is int else (0, as_text(value))


def keeps_order(tool: GraphTool, kind: str) -> bool:
    """Return whether a tool's results tell in which order the records are stored."""
    if kind == EDGES:
        return tool.may("edge_order")[:1] == ["stored"]
    return tool.does in ("read_all", "search") and tool.may("order")[0] == "stored"


def _is_order_known(graph: Graph, kind: str, keys: set[str]) -> bool:
    """Return whether one read that the graph holds in full showed all of these records."""
    if len(keys) < 2:
        return True
    if kind in graph.unordered:
        return False
    if graph.all_nodes if kind == NODES else graph.all_edges:
        return all(keeps_order(t, kind) for t in graph.tools.values() if t.does == "read_all")
    groups: list[Iterable[str]] = [
        [key for key, node in graph.nodes.items() if matches(graph.tools[tool], query, node)[0]]
        for tool, query in graph.searches
        if keeps_order(graph.tools[tool], kind)
    ]
    if kind == NODES:
        return any(keys <= {*group} for group in groups)
    groups += [[key] for key in graph.edges_from | graph.edges_to]
    ends = [{*graph.shape.ends(graph.edges[key])} for key in keys]
    return any(all(not pair.isdisjoint(group) for pair in ends) for group in groups) or any(
        all(pair <= group for pair in ends) for group in graph.edges_among
    )
