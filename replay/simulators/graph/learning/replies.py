"""Finds the template of a graph tool's reply, in terms of what each call selected or changed.

Settings go into git, so a template keeps no word that the graph or the arguments hold.
"""

import re
from dataclasses import dataclass
from functools import cached_property

from afterrun.model import naming
from afterrun.model.outcome import Estimated, Record, may_be_same
from afterrun.model.values import Json, as_text, same
from afterrun.replay.simulators.graph.settings import Shape
from afterrun.replay.simulators.records.expressions import (
    EACH,
    GUESS,
    UNKNOWN,
    literal,
    path_expression,
    placeholder,
)
from afterrun.replay.simulators.records.learning.evidence import (
    MAX_FIELDS,
    commonest,
    mostly,
    usual_keys,
)
from afterrun.replay.simulators.records.learning.tables import is_acknowledgement
from afterrun.replay.simulators.records.learning.templates import is_data_key, looks_personal

_MAX_TEXT_LENGTH = 500
_ABOUT_EDGES = naming.word_set("edge relation relationship link connection")


@dataclass
class Case:
    """A part of a real reply, and the values that a template could name at the time."""

    value: Json
    scope: Record

    @cached_property
    def places(self) -> Record:
        """Each value by its formula, in the order of preference."""
        found: Record = {}

        def add(root: str, path: list[str], value: Json) -> None:
            if path or root == "item":
                is_seen = isinstance(value, Estimated) and value.seen
                found[path_expression(root, path)] = value.guess if is_seen else value
            if isinstance(value, dict) and len(path) < 2:
                for name in list(value)[:MAX_FIELDS]:
                    add(root, [*path, name], value[name])

        for root in ("item", "graph", "args"):
            if root in self.scope:
                add(root, [], self.scope[root])
        lists = {formula: v for formula, v in found.items() if isinstance(v, list)}
        sizes: Record = {f"len({formula})": len(items) for formula, items in lists.items()}
        if isinstance(found.get("graph.edges"), Estimated):
            sizes["len(graph.edges)"] = Estimated()
        return found | sizes

    def gives(self, formula: str, name: str = "") -> bool:
        if formula not in self.places:
            return False
        held = self.places[formula]
        if isinstance(held, Estimated):  # such as the id of a new edge
            is_id = held.varies and naming.same_field(name, formula.rpartition(".")[2])
            return is_id or (formula.startswith("len(") and as_text(self.value).isdecimal())
        return may_be_same(held, self.value) or (type(held) is int and str(held) == self.value)


class ReplyLearner:
    """Learns templates. `private` holds the values and proper nouns of customers' data."""

    def __init__(self, shape: Shape, private: set[str]) -> None:
        self._shape, self._private = shape, private

    def learn(self, cases: list[Case], name: str = "") -> Json:
        values = [case.value for case in cases]
        is_trivial = all(
            value in ([], {}, "") or isinstance(value, bool | None) for value in values
        )
        if is_trivial and all(same(value, values[0]) for value in values):
            tables = {self._shape.nodes: "$graph.nodes", self._shape.edges: "$graph.edges"}
            is_table = values[0] == [] and name in tables and "item" not in cases[0].scope
            return tables[name] if is_table else values[0]
        if formulas := self._formulas(cases, name):
            chosen = self._chosen(formulas, name)
            return placeholder(chosen) if chosen else {GUESS: placeholder(formulas[0])}
        for kind, learn in ((dict, self._mapping), (list, self._list), (str, self._text)):
            if mostly(isinstance(value, kind) for value in values):
                return learn([case for case in cases if isinstance(case.value, kind)])
        usual = commonest(values)
        is_fixed = is_acknowledgement(usual) and all(same(usual, value) for value in values)
        return usual if is_fixed else {GUESS: usual} if isinstance(usual, bool) else UNKNOWN

    def _formulas(self, cases: list[Case], name: str) -> list[str]:
        telling = max(cases, key=lambda case: bool(case.value))
        given = [formula for formula in telling.places if telling.gives(formula, name)]
        given = [
            f for f in given if type(telling.places[f]) is not int or type(telling.value) is int
        ]
        exact = [formula for formula in given if all(case.gives(formula, name) for case in cases)]
        return exact or [f for f in given if mostly(case.gives(f, name) for case in cases)]

    def _chosen(self, formulas: list[str], name: str) -> str | None:
        """Choose among formulas that all fit. Return None if the choice would be a guess."""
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

    def _mapping(self, cases: list[Case]) -> Json:
        names = usual_keys([case.value for case in cases])
        if len(names) > MAX_FIELDS or any(map(self._is_data_key, names)):
            return UNKNOWN
        return {
            literal(name): self.learn(
                [Case(case.value[name], case.scope) for case in cases if name in case.value], name
            )
            for name in names
        }

    def _is_data_key(self, name: str) -> bool:
        is_field = name in self._shape.fields + self._shape.edge_fields
        return is_data_key(name) or (not is_field and name in self._private)

    def _list(self, cases: list[Case]) -> Json:
        found = []
        for formula, held in cases[0].places.items():
            lists = [case.places.get(formula) for case in cases]
            if isinstance(held, list) and all(
                isinstance(items, list) and len(items) == len(case.value)
                for items, case in zip(lists, cases, strict=True)
            ):
                inner = [
                    Case(value, {"item": item, "args": case.scope["args"]})
                    for items, case in zip(lists, cases, strict=True)
                    for item, value in zip(items or [], case.value, strict=True)
                ]
                found += [{EACH: formula, "as": self.learn(inner)}] if inner else []
        # A list with one entry for each of the call's is likelier than one for each changed node.
        return min(found, key=lambda t: (doubts_in(t), t[EACH] != "graph.items"), default=UNKNOWN)

    def _text(self, cases: list[Case]) -> Json:
        split = [self._split(case) for case in cases]
        wording = commonest([pieces[::2] for pieces in split])
        alike = [
            (c, pieces) for c, pieces in zip(cases, split, strict=True) if pieces[::2] == wording
        ]
        if len("".join(wording)) > _MAX_TEXT_LENGTH or looks_personal("".join(wording)):
            return UNKNOWN
        text, is_sure = self._masked(wording[0]), len(alike) == len(cases)
        for at, after in enumerate(wording[1:]):
            spelled = [Case(pieces[2 * at + 1], case.scope) for case, pieces in alike]
            formulas = [f for f in spelled[0].places if all(one.gives(f) for one in spelled)]
            noun = "".join(naming.words(after)[:1])
            chosen = self._chosen(formulas, noun) if formulas else None
            is_code = not formulas and all(re.fullmatch(r"[45]\d\d", one.value) for one in spelled)
            if chosen and chosen.startswith("len(") and all(one.value == "1" for one in spelled):
                is_sure &= not re.match(
                    r" [a-z]*[a-rt-z]\b(?!\()", after
                )  # its plural is not known
            slot = spelled[0].value if is_code else placeholder(chosen or "unknown", True)
            text += slot + self._masked(after)
        return text if is_sure else {GUESS: text}

    def _split(self, case: Case) -> list[str]:
        """Split a text into its wording and the values between, which are at the odd positions."""
        held = {v for v in case.places.values() if isinstance(v, str) and v and v in case.value}
        spellings = [*map(re.escape, sorted(held, key=len, reverse=True)), r"[\w:.-]{0,40}\d[\w-]*"]
        pattern = rf"(?<!\w)({'|'.join(spellings)})(?!\w)"
        return re.split(pattern, case.value[: 2 * _MAX_TEXT_LENGTH])

    def _masked(self, wording: str) -> str:
        pieces = re.split(r"(\w+)", wording)
        unknown = placeholder("unknown", True)
        return "".join(unknown if piece in self._private else literal(piece) for piece in pieces)


def doubts_in(template: Json) -> int:
    """Count the parts of a template that are guesses."""
    text = as_text(template)
    return 2 * text.count("unknown") + text.count(GUESS)
