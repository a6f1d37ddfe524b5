"""Finds the template that gives each of several values from what was known at the time."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from afterrun.model import naming
from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay.simulators.records.expressions import (
    EACH,
    GUESS,
    UNKNOWN,
    formulas_in,
    literal,
    path_expression,
    placeholder,
    whole_formula,
)
from afterrun.replay.simulators.records.learning.arithmetic import less_likely, likely
from afterrun.replay.simulators.records.learning.cases import (
    ABSENT,
    WIDEST,
    Case,
    Place,
    misses,
    places,
)
from afterrun.replay.simulators.records.learning.evidence import commonest, distinct, usual_keys
from afterrun.replay.simulators.records.learning.volatile import volatile_template
from afterrun.replay.simulators.records.learning.wording import constant_of, hedged, text_template

_EXAMPLES = 3
_LONGEST_COMPUTED = 200


def explain(cases: list[Case], name: str = "") -> Json:
    """`name` is the field where the values stood. Gives `$unknown` for what nothing explains."""
    cases = [case for case in cases if case.value is not ABSENT]
    if not cases:
        return UNKNOWN
    nearly = []
    for template in _candidates(cases, name):
        if (wrong := misses(template, cases)) == 0:
            return hedged(template, cases, name)
        nearly += [(wrong, template)] if wrong else []
    if nearly:
        wrong, template = min(nearly, key=lambda found: found[0])
        # A fixed value that some calls did not give is a guess, however many others did.
        return template if any(formulas_in(template)) else {GUESS: template}
    values = [case.value for case in cases]
    if all(isinstance(value, dict) for value in values):
        return _mapping(cases)
    if all(isinstance(value, list) for value in values):
        return explain_list(cases, name)
    if varying := volatile_template(cases, name):
        return varying
    if all(isinstance(value, str) for value in values):
        return text_template(cases)
    return {GUESS: commonest(values)} if all(isinstance(v, bool) for v in values) else UNKNOWN


def is_computed(cases: list[Case]) -> bool:
    """Return whether the values are a calculator's or a clock's."""
    if any(len(as_text(case.value)) > _LONGEST_COMPUTED for case in cases):
        return False
    template = explain(cases)
    formulas = " ".join(formulas_in(template))
    if "unknown" in formulas or "new_id" in formulas or GUESS in as_text(template):
        return False
    is_clock = formulas.startswith("now(") and not cases[0].use.args
    return "arithmetic(" in formulas or (is_clock and len([*leaves(template)]) == 1)


def _mapping(cases: list[Case]) -> Json:
    values = [case.value for case in cases]
    names = usual_keys(values)
    is_data = any(
        naming.is_date(n) or (naming.looks_like_id(n) and not n.isidentifier()) for n in names
    )
    is_data = is_data or any(isinstance(v, dict) and n in v.values() for n, v in values[0].items())
    if is_data or len(names) > WIDEST or len(names) < len(usual_keys(values, 0)) / 2:
        return UNKNOWN
    return {literal(name): explain([case.part(name) for case in cases], name) for name in names}


def explain_list(cases: list[Case], name: str) -> Json:
    """As one item for each of another list's, or as so many items of its own."""
    sizes = {len(case.value) for case in cases}
    options = [
        {EACH: place.formula, "as": explain(items, name)}
        for place in places(cases[0].scope, "args", "record")
        if isinstance(place.value, list) and not place.is_column
        if (items := _item_by_item(cases, place))
    ]
    if len(sizes) == 1 and max(sizes) <= 4:
        fixed: Json = [
            explain([replace(c, value=c.value[at], earlier=ABSENT) for c in cases], name)
            for at in range(max(sizes))
        ]
        if any(re.fullmatch(r"(?!args).*\[-?\d\]", whole_formula(item) or "") for item in fixed):
            fixed = UNKNOWN  # it copies another list, which can have any length
        options = [o for o in options if "$item" in as_text(o) or "item." in as_text(o)]
        # One item from a list of one is the same thing, until the list is longer.
        return min([*options, fixed], key=lambda option: as_text(option).count("unknown"))
    return min(options, key=lambda option: as_text(option).count("unknown"), default=UNKNOWN)


def _item_by_item(cases: list[Case], source: Place) -> list[Case]:
    items = []
    for case in cases:
        found = [p.value for p in places(case.scope, source.root) if p.formula == source.formula]
        if found and (not isinstance(found[0], list) or len(found[0]) != len(case.value)):
            return []
        for item, value in zip(found[0] if found else [], case.value, strict=False):
            items.append(Case(case.use, {**case.scope, "item": item}, value))
    return items


def _candidates(cases: list[Case], name: str) -> Iterator[Json]:
    """The likeliest first."""
    values = [case.value for case in cases]
    is_varied = distinct(values) > 1
    changed = [case for case in cases if not same(case.earlier, case.value)] or cases
    examples = sorted(changed, key=lambda case: -len(case.scope))[:_EXAMPLES]
    equal = {p.formula: p for c in examples for p in places(c.scope) if same(p.value, c.value)}
    named = [p for p in equal.values() if naming.same_field(p.name, name)]
    # True, 0 and the like equal something by chance too often to count without the same name.
    is_telling = is_varied or not (
        isinstance(values[0], bool) or values[0] in (None, "", 0, 1, [], {})
    )
    others = [p for p in equal.values() if is_telling and p not in named]
    given = [
        p
        for p in others
        if is_varied or naming.looks_like_id(p.value) or p.root in ("args", "item")
    ]
    is_kept = all(same(case.earlier, case.value) for case in cases)
    for place in sorted(
        named + given,
        key=lambda p: (
            p.root not in ("args", "item"),
            p not in named,
            is_kept and p.root == "main",
        ),
    ):
        yield from _with_default(place, cases)
    if is_telling:
        yield from map(placeholder, _reshaped(examples[0]))
    yield from map(placeholder, likely(cases, name))
    if (constant := constant_of(cases, name)) is not ABSENT:
        yield constant
    is_round = type(values[0]) in (int, float) and values[0] in range(101)
    for place in others:  # one round number equals some other by chance
        if not is_round or not {*naming.words(name)}.isdisjoint(naming.words(place.name)):
            yield placeholder(place.formula)
    yield from map(placeholder, less_likely(cases))
    yield from map(placeholder, _by_choice(cases, name))


def _with_default(place: Place, cases: list[Case]) -> Iterator[str]:
    if place.root == "args" and len(place.path) == 1:
        skipped = [c for c in cases if place.name not in c.scope["args"] and c.earlier is ABSENT]
        is_plain = all(type(c.value) is int and c.value in (0, 1) for c in skipped)
        if skipped and (is_plain or constant_of(skipped, place.name) is not ABSENT):
            yield placeholder(f"default({place.formula}, {skipped[0].value!r})")
    yield placeholder(place.formula)


def _reshaped(case: Case) -> Iterator[str]:
    given = [place for place in places(case.scope, "args") if len(place.path) == 1]
    lists = [place for place in given if isinstance(place.value, list)]
    for place in given:
        if isinstance(place.value, str) and isinstance(case.value, str):
            yield from (f"{change}({place.formula})" for change in ("lower", "upper"))
    if isinstance(case.value, list):
        yield from (f"sorted({place.formula})" for place in lists)
    if isinstance(case.value, list) and isinstance(case.earlier, list):
        own = [p.formula for p in places(case.scope, "record") if p.value is case.earlier]
        for mine, place in product(own[:1], given):
            items = place.formula if isinstance(place.value, list) else f"[{place.formula}]"
            yield from (f"{way}({mine}, {items})" for way in ("joined", "union", "without"))
    for item in places(case.scope, "item"):
        for keys in (place for place in lists if item.value in place.value):
            paired = (other for other in lists if other is not keys)
            yield from (
                f"paired({keys.formula}, {other.formula}, {item.formula})" for other in paired
            )


def _by_choice(cases: list[Case], field: str) -> Iterator[str]:
    """An argument that is one of a few words may choose one of a few others."""
    for name in cases[0].scope["args"]:
        pairs = [(case.scope["args"].get(name), case.value) for case in cases]
        if not all(isinstance(w, str) and naming.is_enum_value(w) for pair in pairs for w in pair):
            continue
        chosen = {}
        for word in dict.fromkeys(word for word, _ in pairs):
            own = [case for case in cases if case.scope["args"][name] == word]
            if not all(same(case.earlier, case.value) for case in own):
                chosen[word] = repr(own[-1].value)
            elif distinct(case.value for case in own) > 1:  # one value may be kept or set again
                chosen[word] = path_expression("record", [field])
        if 1 < len(chosen) <= min(8, len(cases) / 2):
            yield f"paired({list(chosen)!r}, [{', '.join(chosen.values())}], args[{name!r}])"
