"""Finds the template of a graph tool's reply, in terms of what each call selected or changed."""

from afterrun.model import naming
from afterrun.model.values import Json
from afterrun.replay.simulators.graph.settings import Shape
from afterrun.replay.simulators.records.expressions import GUESS
from afterrun.replay.simulators.reply_templates import ReplyLearner

_ABOUT_EDGES = naming.word_set("edge relation relationship link connection")
_ABOUT_MISSING = naming.word_set("missing skipped not unknown duplicates existing ignored")


def _is_about_missing(name: str) -> bool:
    return not _ABOUT_MISSING.isdisjoint(naming.words(name))


class GraphReplies(ReplyLearner):
    """Goes by a field's name where the values fit both the nodes and the edges."""

    def __init__(self, shape: Shape, private: set[str]) -> None:
        super().__init__(private - {*shape.fields, *shape.edge_fields})
        self._shape = shape

    def _always_empty(self, name: str) -> Json:
        parts = {self._shape.nodes: "nodes", self._shape.edges: "edges"}
        parts |= {name: "missing"} if _is_about_missing(name) else {}
        if ways := {"outgoing", "incoming"} & {*naming.words(name)}:
            parts[name] = min(ways)
        return f"$graph.{parts[name]}" if name in parts else {GUESS: []}

    def _chosen(self, formulas: list[str], name: str) -> str | None:
        if not _is_about_missing(name):  # that count fits by chance too often
            formulas = [formula for formula in formulas if formula != "len(graph.missing)"]
        elif "len(graph.missing)" in formulas:
            return "len(graph.missing)"
        if not formulas:
            return None
        counts = [formula for formula in formulas if formula.startswith("len(graph.")]
        if not counts:
            if "graph.edges" in formulas:  # they may all point one way by chance
                named = [
                    f"graph.{w}" for w in ("outgoing", "incoming") if w[:2] == name[:2].lower()
                ]
                return next((one for one in named if one in formulas), "graph.edges")
            return formulas[0]
        edges = [formula for formula in counts if formula == "len(graph.edges)"]
        facts = [formula for formula in counts if formula == "len(graph.facts)"]
        nodes = [formula for formula in counts if formula == "len(graph.nodes)"]
        about = {*naming.subject(name)}
        if edges and about & {*_ABOUT_EDGES, *naming.subject(self._shape.edges)}:
            return edges[0]
        if nodes and about & {"node", "entity", *naming.subject(self._shape.nodes)}:
            return nodes[0]
        return None if edges and nodes else (facts + edges + counts)[0]
