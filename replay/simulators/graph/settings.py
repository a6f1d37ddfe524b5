"""The settings of the graph simulator: the form of the graph, and what each tool does to it."""

from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Literal, Self

from pydantic import model_validator

from afterrun.model.outcome import Record, resolve_estimates
from afterrun.model.values import Json, as_text, dump_json, parse_json
from afterrun.project.yaml_files import Section
from afterrun.replay.simulators.records.expressions import compile_formula, formulas_in, referenced

Verb = Literal[
    "read_all",
    "read_nodes",
    "read_neighbours",
    "search",
    "read_other",
    "add_nodes",
    "update_nodes",
    "remove_nodes",
    "add_edges",
    "remove_edges",
    "add_facts",
    "remove_facts",
    "unknown",
]
Spacing = Literal["line", "tight", "two", "four"]
READS = ("read_all", "read_nodes", "read_neighbours", "search", "read_other")
NODES, EDGES = "nodes", "edges"

_ORDERS = {"order": "stored sorted | any", "edge_order": "stored sorted | any"}
_SUBGRAPH = _ORDERS | {"edges": "touching joining outgoing incoming"}
_BY_KEY = _SUBGRAPH | {"order": "stored asked sorted | any", "if_missing": "skip refuse"}
_BATCH = {"on_refusal": "undo stop"}
_OPTIONS: dict[str, dict[str, str]] = {
    "read_all": _ORDERS,
    "read_nodes": _BY_KEY,
    "read_neighbours": _BY_KEY | {"follows": "touching outgoing incoming"},
    "search": _SUBGRAPH | {"match": "part all_words any_word whole", "case": "ignored exact"},
    "add_nodes": _BATCH | {"if_exists": "skip refuse replace merge"},
    "update_nodes": _BATCH | {"if_missing": "refuse skip"},
    "remove_nodes": _BATCH | {"if_absent": "skip refuse", "edges": "remove | keep refuse"},
    "add_edges": _BATCH | {"if_exists": "skip refuse | repeat", "if_missing": "accept refuse skip"},
    "remove_edges": _BATCH | {"if_absent": "skip refuse"},
    "add_facts": _BATCH | {"if_exists": "skip repeat refuse", "if_missing": "refuse skip"},
    "remove_facts": _BATCH | {"if_absent": "skip refuse", "if_missing": "skip refuse"},
}
"""The ways in which each kind of tool can behave, the commonest first.

Those after a bar are considered only once calls have ruled out the ones before it.
"""

Choice = str | list[str] | None
"""One behaviour, or those that the calls have not ruled out. None leaves the usual ones open."""


class Shape(Section):
    """The names of the two tables, and the fields of their records."""

    nodes: str = NODES
    key: str
    fields: list[str]
    edges: str = EDGES
    source: str
    target: str
    type: str | None = None
    edge_fields: list[str]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.key not in self.fields:
            raise ValueError(f"the key {self.key} is not among `fields`. Add it there.")
        if lacking := [name for name in self.identity if name not in self.edge_fields]:
            raise ValueError(f"{lacking[0]} is not among `edge_fields`. Add it there.")
        if self.nodes == self.edges or self.source == self.target:
            raise ValueError("the two tables, and the two ends of an edge, need different names.")
        return self

    @cached_property
    def identity(self) -> list[str]:
        """The fields that tell edges apart."""
        return [self.source, *filter(None, [self.type]), self.target]

    def table(self, kind: str) -> str:
        return self.nodes if kind == NODES else self.edges

    def key_of(self, node: Record) -> str:
        return as_text(resolve_estimates(node[self.key]))

    def edge_key(self, edge: Record) -> str:
        parts = (as_text(resolve_estimates(edge.get(name))) for name in self.identity)
        return "/".join(part.replace("\\", "\\\\").replace("/", "\\/") for part in parts)

    def ends(self, edge: Record) -> tuple[str, str]:
        return as_text(edge[self.source]), as_text(edge[self.target])


class Reply(Section):
    """The `error` that a tool raises, or the `result` that it returns."""

    error: Json = None
    result: Json = None


class GraphTool(Section):
    """What one tool does. docs/reference/graphs.md explains the keys."""

    does: Verb
    graph: Shape | None = None
    each: str | None = None
    takes: dict[str, str] = {}
    query: str | None = None
    limit: str | None = None
    only_with: dict[str, list[Json]] = {}
    ignores: list[str] = []
    searches: list[str] = []
    may_search: list[str] = []
    shows: list[str] = []
    with_start: bool = False
    match: Choice = None
    case: Choice = None
    follows: Choice = None
    edges: Choice = None
    order: Choice = None
    edge_order: Choice = None
    if_exists: Choice = None
    if_missing: Choice = None
    if_absent: Choice = None
    on_refusal: Choice = None
    sets: dict[str, Json] = {}
    wrapped_in: str = ""
    spacing: Spacing | None = None
    returns: Json = None
    replies: dict[Literal["exists", "missing", "absent", "linked", "empty"], Reply] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        for option in {name for options in _OPTIONS.values() for name in options}:
            if getattr(self, option) is None:
                continue
            if not (allowed := behaviours(self.does).get(option)):
                raise ValueError(f"a tool that does {self.does} has no `{option}`. Remove it.")
            if not self.may(option) or not {*self.may(option)} <= {*allowed}:
                raise ValueError(f"`{option}` must be one or more of {', '.join(allowed)}.")
        if self.does == "search" and not self.query:
            raise ValueError("a search needs `query`, the argument that holds its text.")
        if self.does not in ("read_all", "search", "read_other", "unknown") and not self.takes:
            raise ValueError(f"{self.does} needs `takes`, as in `takes: {{FIELD: ARGUMENT}}`.")
        replies = [[reply.error, reply.result] for reply in self.replies.values()]
        for formula in formulas_in([self.sets, self.returns, replies]):
            compile_formula(formula)
        return self

    def may(self, option: str) -> list[str]:
        """Return the behaviours that are still possible, the likeliest first."""
        chosen: Choice = getattr(self, option)
        if chosen is None:
            return presumed(self.does, option)
        return [chosen] if isinstance(chosen, str) else chosen

    def gives(self, *parts: str) -> bool:
        """Return whether the reply holds any of these parts of `$graph`."""
        return self.returns is None or not _parts_in(dump_json(self.returns)).isdisjoint(parts)

    @property
    def gives_nodes(self) -> bool:
        return self.gives("nodes", "node", "neighbours")

    @property
    def gives_edges(self) -> bool:
        return self.gives("edges", "outgoing", "incoming")


Tools = Mapping[str, GraphTool]


@lru_cache(maxsize=1024)
def _parts_in(template: str) -> frozenset[str]:
    return frozenset(referenced(parse_json(template), "graph"))


def behaviours(verb: str) -> dict[str, list[str]]:
    """Return every value of each option of a kind of tool."""
    return {name: text.replace("|", "").split() for name, text in _OPTIONS.get(verb, {}).items()}


def presumed(verb: str, option: str) -> list[str]:
    """Return the values that an option may have while no call has tested it."""
    return _OPTIONS.get(verb, {}).get(option, "").partition("|")[0].split()


def shape_of(tools: Tools) -> Shape | None:
    return next((tool.graph for tool in tools.values() if tool.graph), None)
