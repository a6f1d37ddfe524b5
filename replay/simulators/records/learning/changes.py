"""What a write does to the fields of its record."""

import operator
import re
from collections.abc import Iterator
from contextlib import suppress

from afterrun.model import naming
from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay.simulators.records.expressions import (
    GUESS,
    UNKNOWN,
    OmittedArgument,
    Partial,
    holds,
    literal,
    path_expression,
    placeholder,
    referenced,
    whole_formula,
)
from afterrun.replay.simulators.records.learning.cases import (
    ABSENT,
    WIDEST,
    Case,
    fits,
    misses,
    places,
)
from afterrun.replay.simulators.records.learning.evidence import (
    Parts,
    Use,
    arguments_of,
    distinct,
    mostly,
)
from afterrun.replay.simulators.records.learning.formulas import explain
from afterrun.replay.simulators.records.learning.witness import Sample
from afterrun.replay.simulators.records.rules import EVERY_FIELD


def learn_changes(
    samples: list[Sample],
    fields: list[str],
    key: list[str],
    by_name: bool,
    extra: dict[Use, Json] | None = None,
) -> Parts:
    """With `by_name`, an argument that is named like a field is taken to set it, unless the calls
    show otherwise. `extra` adds to each sample's scope."""
    parts: Parts = {
        "sets": _chosen_by_the_call(samples, fields, key),
        "appends": {},
        "removes": {},
        "edits": {},
    }
    if parts["sets"] == {EVERY_FIELD: UNKNOWN}:
        return parts
    open_ended = bool(parts["sets"])
    arguments = [name for name in arguments_of([s.use for s in samples]) if name not in key]
    named = _named_like_fields(arguments, fields) if by_name and not open_ended else {}
    for name in dict.fromkeys([*(f for sample in samples for f in sample.changed), *named]):
        cases = [
            Case(
                s.use,
                s.scope | (extra or {}).get(s.use, {}),
                s.after[name],
                s.before.get(name, ABSENT),
            )
            for s in samples
            if name in s.after and not (open_ended and name in s.use.values | _inner_names(s))
        ]
        changed = sum(name in sample.changed for sample in samples if sample.after)
        if name in named and (not cases or fits(named[name], cases)):
            parts["sets"][name] = named[name]
        elif _was_changed(cases, changed):
            verb, what = _change_of(name, cases)
            parts[verb][literal(name)] = what
    used = referenced([t for f, t in parts["sets"].items() if named.get(f) is not t], "args")
    for name, template in named.items():  # the calls showed that this argument goes elsewhere
        is_guess = parts["sets"].get(name) is template and not any(name in s.after for s in samples)
        if is_guess and referenced(template, "args") & used:
            del parts["sets"][name]
    _sort_alike(parts["sets"], samples)
    return parts


def _was_changed(cases: list[Case], changed: int) -> bool:
    """One change among many calls is more likely the world's doing than the tool's."""
    differs = any(not same(case.earlier, case.value) for case in cases)
    return differs and changed > 0 and (changed > 1 or len(cases) <= 5)


def _sort_alike(sets: Parts, samples: list[Sample]) -> None:
    """A tool that sorts one list likely sorts another, if that only ever came sorted."""
    if any("sorted(" in as_text(template) for template in sets.values()):
        for name, template in sets.items():
            cases = [Case(s.use, s.scope, s.after[name]) for s in samples if name in s.after]
            formula = whole_formula(template)
            if formula and cases and isinstance(cases[0].value, list):
                in_order = placeholder(f"sorted({formula})")
                if not formula.startswith("sorted(") and misses(in_order, cases) == 0:
                    sets[name] = in_order


def _named_like_fields(arguments: list[str], fields: list[str]) -> Parts:
    """With no record ever read, each argument is taken for a field."""
    sets = {}
    for name in arguments:
        named = [f for f in fields or [name.removeprefix("new_")] if naming.same_field(name, f)]
        # `address` may be the record's `delivery_address`, if it has no other.
        ending = [f for f in fields if naming.words(f)[-1:] == naming.words(name)[-1:]]
        matches = named or ([] if naming.is_id_name(name) else ending)
        if len(matches) == 1 and (fields or not naming.is_comment(name)):
            sets[matches[0]] = placeholder(path_expression("args", [name]))
    return sets


def _chosen_by_the_call(samples: list[Sample], fields: list[str], key: list[str]) -> Parts:
    """As in `update(id, field, value)` and `update(id, {field: value})`."""
    uses = [sample.use for sample in samples]
    arguments = [name for name in arguments_of(uses) if name not in key]
    for name in (name for name in arguments if name not in fields):
        given = [use.args[name] for use in uses if name in use.args]
        argument = placeholder(path_expression("args", [name]))
        if all(isinstance(value, dict) and value and value.keys() <= {*fields} for value in given):
            return {EVERY_FIELD: argument}
        if len(arguments) == 2 and mostly(value in fields for value in given):
            [other] = (one for one in arguments if one != name)
            return {argument: placeholder(path_expression("args", [other]))}
        if mostly(_lists_fields(value, fields) for value in given):
            return {EVERY_FIELD: UNKNOWN}
    return {}


def _lists_fields(value: Json, fields: list[str]) -> bool:
    """As in `[{"path": "/title", "value": "x"}]`, which no rule can follow."""
    is_batch = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    return is_batch and any(as_text(leaf).strip("/") in fields for leaf in leaves(value))


def _inner_names(sample: Sample) -> set[str]:
    return {name for value in sample.use.args.values() if isinstance(value, dict) for name in value}


def _merged_into(cases: list[Case]) -> Parts | None:
    """As `update(id, attributes)` changes some parts of a field, whichever the call names."""
    if not all(isinstance(one, dict) for case in cases for one in (case.earlier, case.value)):
        return None
    for name in arguments_of([case.use for case in cases]):
        given = [(case, case.use.args.get(name, {})) for case in cases]
        if not all(
            isinstance(parts, dict)
            and all(same(case.value.get(part), v) for part, v in parts.items() if v is not None)
            for case, parts in given
        ) or all(case.value.keys() <= parts.keys() for case, parts in given):
            continue
        others = dict.fromkeys(
            part
            for case, parts in given
            for part, value in case.value.items()
            if part not in parts and not same(value, case.earlier.get(part))
        )
        if len(others) > WIDEST:
            return None
        return {EVERY_FIELD: placeholder(path_expression("args", [name]))} | {
            literal(part): explain([case.part(part) for case in cases], part) for part in others
        }
    return None


def _change_of(name: str, cases: list[Case]) -> tuple[str, Json]:
    if merged := _merged_into(cases):
        return "sets", merged
    flips = f"${{not {path_expression('record', [name])}}}"
    may_flip = (
        naming.suggests_toggle(cases[0].use.call.name) or distinct(c.value for c in cases) > 1
    )
    template = explain(cases, name)
    if may_flip and "args" not in as_text(template) and fits(flips, cases):
        return "sets", flips
    if isinstance(template, dict) and GUESS in template:
        template = UNKNOWN
    seen = [
        case
        for case in cases
        if isinstance(case.earlier, list | dict) and type(case.earlier) is type(case.value)
    ]
    is_own_list = bool(re.match(r"\$\{(joined|without)\(", str(template)))  # has a verb of its own
    if not seen or (isinstance(template, str) and "args" in template and not is_own_list):
        return "sets", template
    if isinstance(seen[0].value, list):
        if added := _appended(name, seen):
            return added
        if condition := _removed(seen):
            return "removes", condition
    is_unexplained = "unknown" in as_text(template) or isinstance(template, list)
    if is_unexplained and (edit := _edited(seen)):
        return "edits", edit
    return "sets", _only_the_changes(template, path_expression("record", [name]))


def _only_the_changes(template: Json, own: str) -> Json:
    """With one `*` for all the parts that stay as they are."""
    if not isinstance(template, dict):
        return template
    changed = {n: t for n, t in template.items() if whole_formula(t) != path_expression(own, [n])}
    return template if changed == template else {EVERY_FIELD: placeholder(own)} | changed


def _removed(cases: list[Case]) -> str | None:
    if not all(item in case.earlier for case in cases for item in case.value):
        return None
    return _selecting(cases, [[item not in case.value for item in case.earlier] for case in cases])


def _appended(name: str, cases: list[Case]) -> tuple[str, Json] | None:
    if not all(same(case.value[: len(case.earlier)], case.earlier) for case in cases):
        return None
    tails = [Case(case.use, case.scope, case.value[len(case.earlier) :]) for case in cases]
    own = path_expression("record", [name])
    for place in places(cases[0].scope, "args"):
        more = place.formula if isinstance(place.value, list) else f"[{place.formula}]"
        if not fits(f"${{{more}}}", tails) and fits(union := f"${{union({own}, {more})}}", cases):
            return "sets", union
    return "appends", explain(tails, name)


def _items(collection: Json) -> list[Json]:
    return list(collection.values()) if isinstance(collection, dict) else collection


def _edited(cases: list[Case]) -> Parts | None:
    """Some items changed in place."""
    if not all(len(case.earlier) == len(case.value) for case in cases):
        return None
    pairs = [list(zip(_items(case.earlier), _items(case.value), strict=True)) for case in cases]
    if not all(isinstance(item, dict) for found in pairs for pair in found for item in pair):
        return None
    chosen = [[not same(old, new) for old, new in found] for found in pairs]
    if (condition := _selecting(cases, chosen)) is None:
        return None
    items = [
        Case(case.use, {**case.scope, "item": old}, new, old)
        for case, found in zip(cases, pairs, strict=True)
        for old, new in found
        if not same(old, new)
    ]
    names = dict.fromkeys(
        n for item in items for n in item.value if not same(item.earlier.get(n), item.value[n])
    )
    sets = {name: explain([item.part(name) for item in items], name) for name in names}
    return {
        "where": condition,
        "sets": {literal(n): UNKNOWN if GUESS in as_text(t) else t for n, t in sets.items()},
    }


def _selecting(cases: list[Case], chosen: list[list[bool]]) -> str | None:
    """The condition that holds for just these items."""
    examples = [
        (case, item)
        for case, marks in zip(cases, chosen, strict=True)
        for item, mark in zip(_items(case.earlier), marks, strict=True)
        if mark
    ]
    for condition in _ties(*examples[0]) if examples else ():
        with suppress(OmittedArgument):
            verdicts = [
                [
                    bool(holds(condition, {**case.scope, "item": one}))
                    for one in _items(case.earlier)
                ]
                for case in cases
            ]
            if mostly(map(operator.eq, verdicts, chosen), 0.8):
                return condition
    return None


def _ties(case: Case, item: Json) -> Iterator[str]:
    for own in places({"item": Partial(item) if isinstance(item, dict) else item}):
        for argument in places(case.scope, "args") if type(own.value) in (str, int) else ():
            if same(argument.value, own.value) and all(
                isinstance(step, str) for step in argument.path
            ):
                yield f"{own.formula} == {argument.formula}"
            elif isinstance(argument.value, list) and own.value in argument.value:
                yield f"{own.formula} in {argument.formula}"
