"""Conditions that may be why a tool refused some calls and accepted the others."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, product

from afterrun.model import naming
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.simulators.records.expressions import (
    MissingValue,
    Scope,
    evaluate,
    names_under,
    path_expression,
)
from afterrun.replay.simulators.records.learning.cases import Place, places
from afterrun.replay.simulators.records.learning.evidence import mostly


@dataclass
class Contrast:
    refused: list[Scope]
    accepted: list[Scope]
    words: str
    """One of the refusals."""
    written: set[str]

    def condition(self) -> str | None:
        """The first that tells them apart. They come in order of how much speaks for them."""
        kinds = (
            self._by_word,
            self._by_amount,
            self._by_shape,
            self._by_membership,
            self._by_threshold,
        )
        covering = [condition for kind in kinds for condition in kind() if self._covers(condition)]
        # The world also moves by itself, so a rare exception is forgiven if nothing fits better.
        for forgiven in (0, len(self.accepted) // 30):
            for condition in covering:
                if sum(map(bool, values_of(condition, self.accepted))) <= forgiven:
                    return condition
        return None

    def unsettled(self, condition: str) -> list[str]:
        """A threshold lies somewhere between the largest accepted and the smallest refused."""
        if not (threshold := re.fullmatch(r"(\S+) >= [\d.]+", condition)):
            return []
        taken = [v for v in values_of(threshold[1], self.accepted) if type(v) in (int, float)]
        return [f"{threshold[1]} > {max(taken)}"] if taken else []

    def _covers(self, condition: str) -> bool:
        """An argument that no accepted call had tells nothing apart."""
        needed = {*names_under(condition, "args")}
        is_tested = not self.accepted or any(needed <= s["args"].keys() for s in self.accepted)
        return is_tested and mostly(values_of(condition, self.refused), 0.8)

    def _places(self, root: str) -> list[Place]:
        scope = max(self.refused, key=lambda scope: len(scope.get("record", ())))
        found = [p for p in places(scope, root) if not any(step == -1 for step in p.path)]
        return sorted(
            found,
            key=lambda place: (
                not self._names(place),
                not place.is_status,
                place.name not in self.written,
            ),
        )

    def _names(self, place: Place) -> bool:
        return naming.mentions(self.words, place.name)

    def _by_word(self) -> Iterator[str]:
        for place in self._places("record") + self._places("args"):
            if not place.is_plain:
                continue
            bad, good = (
                once(values_of(place.formula, side)) for side in (self.refused, self.accepted)
            )
            said = [
                v for v in bad + good if isinstance(v, str) and v and naming.mentions(self.words, v)
            ]
            is_state = (
                place.root != "args"
                and (place.is_status or (isinstance(place.value, bool) and bool(good)))
                and (len(place.path) == 1 or (bool(good) and not isinstance(place.value, bool)))
            )
            recurs = len(self.refused) >= 3 * len(bad) and len(self.accepted) >= 3
            if not (is_state or recurs or ((said or self._names(place)) and good)):
                continue
            if all(map(naming.is_enum_value, bad + good)) and (
                is_state or all(not str(v).istitle() or not isinstance(v, str) for v in bad + good)
            ):
                # Whether a third value is refused: the words tell, or else the numbers do.
                only_good = bool(good) and (
                    any(v in good for v in said)
                    or (place.root == "args" and len(self.accepted) >= 4 * len(good) > 4)
                    or (not said and len(good) == 1 and (len(bad) > 1 or len(self.accepted) >= 5))
                )
                yield (
                    among(place.formula, good, negated=True)
                    if only_good
                    else among(place.formula, bad)
                )
                if is_state and place.name in self.written and len(place.path) == 1:
                    # A closed record may take only the call that opens it again.
                    new = f"default({path_expression('args', place.path)}, {place.formula})"
                    yield f"{among(place.formula, bad)} and {among(new, bad)}"
            elif good == [None] and self._names(place):
                yield f"{place.formula} != null"

    def _by_amount(self) -> Iterator[str]:
        given, held = (
            [p for p in self._places(root) if _is_ordered(p)] for root in ("args", "record")
        )
        numbers = re.findall(r"(?<![\w.-])\d+(?:\.\d+)?(?![\w-])", self.words.replace(",", ""))
        for place in (place for place in given if not isinstance(place.value, str)):
            limits = [number for number in numbers if float(number) != place.value]
            limits = [n for n in limits if all(float(n) != other.value for other in held)]
            yield from (f"{place.formula} > {limit}" for limit in limits)
            yield f"{place.formula} <= 0"
        for one, other in [*product(given, held), *combinations(given, 2)] if self.accepted else ():
            if isinstance(one.value, str) == isinstance(other.value, str):
                is_likely = other.name in self.written or self._names(other) or self._names(one)
                if is_likely or len(self.refused) > 1 or len(self.accepted) > 4:
                    yield f"{one.formula} > {other.formula}"
                if len(self.refused) > 1 and is_likely:
                    yield f"{one.formula} < {other.formula}"
        yield from (
            f"{p.formula} <= 0" for p in held if not isinstance(p.value, str) and self.accepted
        )

    def _by_membership(self) -> Iterator[str]:
        given = [place for place in self._places("args") if len(place.path) == 1]
        for one, other in product(given, self._places("record")):
            if isinstance(one.value, dict) or any(isinstance(step, int) for step in other.path):
                continue
            if not isinstance(other.value, list | dict):
                if naming.same_field(one.name, other.name) and self.accepted:
                    yield from (f"{one.formula} {sign} {other.formula}" for sign in ("==", "!="))
                continue
            is_list = isinstance(one.value, list)
            inside = (
                f"subset({one.formula}, {other.formula})"
                if is_list
                else f"{one.formula} in {other.formula}"
            )
            outside = f"not {inside}" if is_list else f"{one.formula} not in {other.formula}"
            if any(values_of(inside, self.accepted)):
                yield outside
                yield from self._with_exception(outside, one)
            elif self.accepted:
                yield inside

    def _with_exception(self, condition: str, argument: Place) -> Iterator[str]:
        """Ids of one kind may be exempt, and their kind is how they start."""
        exempt = [scope for scope in self.accepted if any(values_of(condition, [scope]))]
        kinds = {
            re.split(r"\d", as_text(value))[0] for value in values_of(argument.formula, exempt)
        }
        if len(kinds) == 1 and len(self.refused) > 2 and (kind := kinds.pop()):
            yield f"{condition} and not starts_with({argument.formula}, {kind!r})"

    def _by_shape(self) -> Iterator[str]:
        given = [place for place in self._places("args") if len(place.path) == 1]
        lists = [place.formula for place in given if isinstance(place.value, list)]
        yield from (f"len({formula}) == 0" for formula in lists)
        for one, other in combinations(lists, 2) if self.accepted else ():
            yield from (f"len({one}) != len({other})", f"overlap({one}, {other})")
        ids = [place.formula for place in given if naming.looks_like_id(place.value)]
        coded = [p for p in given if p.value and all(map(naming.looks_like_id, leaves(p.value)))]
        if len(self.accepted) > 2:
            yield from (f"made_up({p.formula})" for p in coded if "@" not in as_text(p.value))
        yield from (f"{one} == {other}" for one, other in combinations(ids, 2))

    def _by_threshold(self) -> Iterator[str]:
        for place in self._places("args"):
            if _is_ordered(place) and not isinstance(place.value, str) and len(self.accepted) > 2:
                with suppress(TypeError, ValueError):
                    if len(self.refused) > 2 or self._names(place):
                        yield f"{place.formula} >= {min(values_of(place.formula, self.refused))}"


def values_of(formula: str, scopes: Iterable[Scope]) -> list[Json]:
    """Where it can be worked out."""
    found = []
    for scope in scopes:
        with suppress(MissingValue):
            found.append(evaluate(formula, scope))
    return found


def never_held(condition: str, scopes: Iterable[Scope], at_least: int = 1) -> bool:
    """Return whether it could be worked out that often, and was false each time."""
    verdicts = values_of(condition, scopes)
    return len(verdicts) >= at_least and not any(verdicts)


def among(formula: str, values: list[Json], negated: bool = False) -> str:
    spelled = [repr(value) if isinstance(value, str) else as_text(value) for value in values]
    if len(values) == 1:
        return f"{formula} {'!=' if negated else '=='} {spelled[0]}"
    return f"{formula} {'not in' if negated else 'in'} [{', '.join(sorted(spelled))}]"


def once(values: list[Json]) -> list[Json]:
    return list({repr(value): value for value in values}.values())


def _is_ordered(place: Place) -> bool:
    is_number = type(place.value) in (int, float) and not naming.is_id_name(place.name)
    return (is_number or naming.is_date(place.value)) and all(
        isinstance(s, str) for s in place.path
    )
