"""Finds the template of the reply to a call about several things, in terms of what became of each.

Settings go into git, so a template keeps none of the names and numbers in a customer's data.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from afterrun.model import naming
from afterrun.model.outcome import Estimated, Record, may_be_same
from afterrun.model.values import Json, as_text, leaves, same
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

        for root in sorted(self.scope, key=lambda root: root == "args"):
            add(root, [], self.scope[root])
        lists = {formula: v for formula, v in found.items() if isinstance(v, list)}
        sizes: Record = {f"len({formula})": len(items) for formula, items in lists.items()}
        for formula, held in found.items():
            if isinstance(held, Estimated) and isinstance(held.guess, list) and not held.varies:
                sizes[f"len({formula})"] = Estimated()
        return found | sizes

    def gives(self, formula: str, name: str = "") -> bool:
        if formula not in self.places:
            return False
        held = self.places[formula]
        if isinstance(held, Estimated):  # such as the id of a new edge
            is_named = naming.same_field(name, formula.rpartition(".")[2])
            return is_named or (formula.startswith("len(") and as_text(self.value).isdecimal())
        return may_be_same(held, self.value) or (type(held) is int and str(held) == self.value)


class ReplyLearner:
    """Learns templates. `private` holds the values and proper nouns of customers' data."""

    def __init__(self, private: set[str]) -> None:
        self._private = private

    def learn(self, cases: list[Case], name: str = "") -> Json:
        values = [case.value for case in cases]
        is_trivial = all(
            value in ([], {}, "") or isinstance(value, bool | None) for value in values
        )
        if is_trivial and all(same(value, values[0]) for value in values):
            is_list = values[0] == [] and "item" not in cases[0].scope
            return self._always_empty(name) if is_list else values[0]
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

    def _always_empty(self, name: str) -> Json:
        """Return the template for a list of this name that was empty in every reply."""
        return []

    def _chosen(self, formulas: list[str], name: str) -> str | None:
        """Choose among formulas that all fit. Return None if the choice would be a guess."""
        return formulas[0]

    def _mapping(self, cases: list[Case]) -> Json:
        names = usual_keys([case.value for case in cases])
        if len(names) > MAX_FIELDS or any(is_data_key(n) or n in self._private for n in names):
            return UNKNOWN
        return {
            literal(name): self.learn(
                [Case(case.value[name], case.scope) for case in cases if name in case.value], name
            )
            for name in names
        }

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
        # A list with one entry for each of the call's is likelier than one for each change.
        return min(
            found, key=lambda t: (doubts_in(t), not t[EACH].endswith(".items")), default=UNKNOWN
        )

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


def private_words(data: Json, keys: Collection[str]) -> set[str]:
    """Return the keys, and the words in the data that are not all in lower case."""
    texts = {leaf for leaf in leaves(data) if isinstance(leaf, str)}
    # The first word of a sentence is capitalised anyway.
    words = (word for text in texts for word in re.findall(r"\w+", text[:1000])[text not in keys :])
    return {*keys, *(word for word in words if not word.islower())}
