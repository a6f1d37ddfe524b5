"""Formulas that might give a number. The more of them there are, the more examples each needs."""

from collections.abc import Iterable, Iterator
from itertools import permutations, product

from afterrun.model import naming
from afterrun.model.values import Json
from afterrun.replay.simulators.records.learning.cases import Case, Place, places
from afterrun.replay.simulators.records.learning.evidence import distinct

_MOST_TERMS = 10


def likely(cases: list[Case], name: str) -> Iterator[str]:
    """The field's own earlier value with an argument, or the size of a list."""
    if not all(_is_number(case.value) for case in cases):
        return
    terms = _terms(cases)
    given = [place.formula for place in terms if place.root == "args"]
    own = [p.formula for p in terms if p.root != "args" and naming.same_field(name, p.name)]
    formulas = [f"{a} {sign} {b}" for a, b, sign in product(own, given, "+-")]
    formulas += [
        f"-{formula}"
        for formula in own + given
        if distinct(c.value for c in cases) > 1 or cases[0].value
    ]
    if "records" in cases[0].scope:
        formulas.insert(0, "len(records)")
    yield from _rounded(formulas, cases)


def less_likely(cases: list[Case]) -> Iterator[str]:
    if not all(_is_number(case.value) for case in cases):
        return
    terms, value = _terms(cases), cases[0].value
    examples = distinct(case.value for case in cases)
    formulas = []
    for place in terms:
        is_own = place.root != "args" and place.value == cases[0].earlier
        step = round(value - place.value, 6)
        if step and ((is_own and abs(step) == 1) or (examples > 1 + (not is_own))):
            formulas.append(f"{place.formula} {'+' if step > 0 else '-'} {abs(step)}")
        if place.value and value and examples > 2:
            formulas.append(f"{place.formula} * {round(value / place.value, 4):g}")
    if examples > 1:
        lists = [p for p in places(cases[0].scope) if isinstance(p.value, list) and p.value]
        formulas += [f"sum({p.formula})" for p in lists if all(map(_is_number, p.value))]
        formulas += [f"len({p.formula})" for p in lists if examples > 2 and not p.is_column]
        pairs = [(a.formula, b.formula) for a, b in permutations(terms, 2)]
        formulas += [f"{a} {sign} {b}" for sign in "*+-" for a, b in pairs]
        own = [p.formula for p in terms if p.root != "args" and p.value == cases[0].earlier]
        formulas += [f"{mine} {sign} {a} * {b}" for mine in own for sign in "+-" for a, b in pairs]
    texts = [p.formula for p in places(cases[0].scope, "args") if isinstance(p.value, str)]
    formulas += [f"arithmetic({formula})" for formula in texts]
    yield from _rounded(formulas, cases)


def _terms(cases: list[Case]) -> list[Place]:
    scope = max((case.scope for case in cases[:5]), key=len)
    numbers = [place for place in places(scope) if _is_number(place.value)]
    return [place for place in numbers if not naming.is_id_name(place.name)][:_MOST_TERMS]


def _rounded(formulas: Iterable[str], cases: list[Case]) -> Iterator[str]:
    """Amounts of money are rounded far more often than not."""
    has_cents = any(isinstance(case.value, float) for case in cases)
    for formula in formulas:
        if has_cents and not formula.startswith("-"):
            yield f"round({formula}, 2)"
        yield formula


def _is_number(value: Json) -> bool:
    return type(value) in (int, float)
