"""What a write does to the fields of its record.

What a write does to records besides its own.

One that was never read after the write is not thereby unchanged. The parts of it that such a
write usually moves are unknown.
"""

import operator
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from afterrun.model import naming
from afterrun.model.outcome import Record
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
from afterrun.replay.simulators.records.learning.evidence import (
    ABSENT,
    MAX_FIELDS,
    Case,
    RuleParts,
    ToolUse,
    arguments_of,
    count_distinct,
    count_misses,
    fits,
    mostly,
    places,
)
from afterrun.replay.simulators.records.learning.history import (
    Target,
    WriteHistory,
    WriteSample,
    write_samples,
)
from afterrun.replay.simulators.records.learning.tables import TableDraft
from afterrun.replay.simulators.records.learning.templates import learn_template
from afterrun.replay.simulators.records.rules import EVERY_FIELD


def learn_changes(
    samples: list[WriteSample],
    fields: list[str],
    key: list[str],
    by_name: bool,
    extra: dict[ToolUse, Json] | None = None,
) -> RuleParts:
    """With `by_name`, an argument that is named like a field is taken to set it, unless the calls
    show otherwise. `extra` adds to each sample's scope."""
    parts: RuleParts = {
        "sets": _fields_chosen_by_arguments(samples, fields, key),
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


def _sort_alike(sets: RuleParts, samples: list[WriteSample]) -> None:
    """A tool that sorts one list likely sorts another, if that only ever came sorted."""
    if any("sorted(" in as_text(template) for template in sets.values()):
        for name, template in sets.items():
            cases = [Case(s.use, s.scope, s.after[name]) for s in samples if name in s.after]
            formula = whole_formula(template)
            if formula and cases and isinstance(cases[0].value, list):
                in_order = placeholder(f"sorted({formula})")
                if not formula.startswith("sorted(") and count_misses(in_order, cases) == 0:
                    sets[name] = in_order


def _named_like_fields(arguments: list[str], fields: list[str]) -> RuleParts:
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


def _fields_chosen_by_arguments(
    samples: list[WriteSample], fields: list[str], key: list[str]
) -> RuleParts:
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


def _inner_names(sample: WriteSample) -> set[str]:
    return {name for value in sample.use.args.values() if isinstance(value, dict) for name in value}


def _merged_into(cases: list[Case]) -> RuleParts | None:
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
        if len(others) > MAX_FIELDS:
            return None
        return {EVERY_FIELD: placeholder(path_expression("args", [name]))} | {
            literal(part): learn_template([case.part(part) for case in cases], part)
            for part in others
        }
    return None


def _change_of(name: str, cases: list[Case]) -> tuple[str, Json]:
    if merged := _merged_into(cases):
        return "sets", merged
    flips = f"${{not {path_expression('record', [name])}}}"
    may_flip = (
        naming.suggests_toggle(cases[0].use.call.name) or count_distinct(c.value for c in cases) > 1
    )
    template = learn_template(cases, name)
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
    return _selecting_condition(
        cases, [[item not in case.value for item in case.earlier] for case in cases]
    )


def _appended(name: str, cases: list[Case]) -> tuple[str, Json] | None:
    if not all(same(case.value[: len(case.earlier)], case.earlier) for case in cases):
        return None
    tails = [Case(case.use, case.scope, case.value[len(case.earlier) :]) for case in cases]
    own = path_expression("record", [name])
    for place in places(cases[0].scope, "args"):
        more = place.formula if isinstance(place.value, list) else f"[{place.formula}]"
        if not fits(f"${{{more}}}", tails) and fits(union := f"${{union({own}, {more})}}", cases):
            return "sets", union
    return "appends", learn_template(tails, name)


def _items(collection: Json) -> list[Json]:
    return list(collection.values()) if isinstance(collection, dict) else collection


def _edited(cases: list[Case]) -> RuleParts | None:
    """Some items changed in place."""
    if not all(len(case.earlier) == len(case.value) for case in cases):
        return None
    pairs = [list(zip(_items(case.earlier), _items(case.value), strict=True)) for case in cases]
    if not all(isinstance(item, dict) for found in pairs for pair in found for item in pair):
        return None
    chosen = [[not same(old, new) for old, new in found] for found in pairs]
    if (condition := _selecting_condition(cases, chosen)) is None:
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
    sets = {name: learn_template([item.part(name) for item in items], name) for name in names}
    return {
        "where": condition,
        "sets": {literal(n): UNKNOWN if GUESS in as_text(t) else t for n, t in sets.items()},
    }


def _selecting_condition(cases: list[Case], chosen: list[list[bool]]) -> str | None:
    """The condition that holds for just these items."""
    examples = [
        (case, item)
        for case, marks in zip(cases, chosen, strict=True)
        for item, mark in zip(_items(case.earlier), marks, strict=True)
        if mark
    ]
    for condition in _item_conditions(*examples[0]) if examples else ():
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


def _item_conditions(case: Case, item: Json) -> Iterator[str]:
    for own in places({"item": Partial(item) if isinstance(item, dict) else item}):
        for argument in places(case.scope, "args") if type(own.value) in (str, int) else ():
            if same(argument.value, own.value) and all(
                isinstance(step, str) for step in argument.path
            ):
                yield f"{own.formula} == {argument.formula}"
            elif isinstance(argument.value, list) and own.value in argument.value:
                yield f"{own.formula} in {argument.formula}"


@dataclass
class SideEffects:
    uses: list[ToolUse]
    parts: RuleParts
    """Of the rule for the write's own record."""
    main: TableDraft
    drafts: list[TableDraft]
    witness: WriteHistory

    def learn(self, named: list[Target], made: dict[ToolUse, Record]) -> list[RuleParts]:
        """Return the entries of `also`, for the records that the call names or its record does."""
        scopes = {use: {"main": record} for use, record in made.items()}
        linked = [
            Target(
                draft, {"key": key}, [], write_samples(self.uses, draft, key, self.witness, scopes)
            )
            for draft in self.drafts
            for name in self.main.fields
            if draft is not self.main
            and draft.is_named_by(name)
            and not any(t.draft is draft for t in named)
            for key in [[placeholder(path_expression("main", [name]))]]
        ]
        found = (self._seen(one, scopes) or self._unseen(one) for one in named + linked)
        return [*filter(None, found), *self._dependents()]

    def _seen(self, target: Target, scopes: dict[ToolUse, Json]) -> RuleParts | None:
        if not target.seen_changed or target.seen_changed < 0.8 * target.seen_after:
            return None
        gone = [sample.gone for sample in target.samples if sample.gone or sample.after]
        if target.arguments and mostly(gone):
            return {"deletes": target.draft.name} | target.address
        changes = learn_changes(
            target.samples, target.draft.fields, target.arguments, False, scopes
        )
        is_telling = (
            target.arguments or target.seen_changed > 1 or "unknown" not in as_text(changes)
        )
        if any(changes.values()) and is_telling:
            return {"updates": target.draft.name} | target.address | changes
        return None

    def _unseen(self, target: Target) -> RuleParts | None:
        if target.seen_after and not target.seen_changed:
            return None
        fields = [name for name in target.draft.fields if self._may_move(name, target)]
        is_seen = any({*fields} <= one.before.keys() & one.after.keys() for one in target.samples)
        if fields and is_seen and not target.seen_changed:
            return None
        if target.draft is self.main:
            # As in `merge(keep, drop)`. One that is only pointed to, as a parent is, stays.
            is_pointed_to = referenced(list(self.parts.values()), "args") >= {*target.arguments}
            fields = [] if is_pointed_to else [EVERY_FIELD]
        sets = dict.fromkeys(fields, UNKNOWN)
        return {"updates": target.draft.name, **target.address, "sets": sets} if sets else None

    def _may_move(self, field: str, target: Target) -> bool:
        """A note may show up in its ticket's notes, an order in a count, a member in a list."""
        draft = target.draft
        if naming.is_id_name(field) or field in draft.key:
            return False
        values = [record[field] for record in draft.records.values() if field in record]
        is_number = any(type(v) in (int, float) and not naming.is_epoch(field, v) for v in values)
        is_named = naming.subject(field) == naming.subject(self.main.name)
        if any(self._is_key(item) for v in values if isinstance(v, list) for item in v):
            # An order stays in its user's `orders`, though it may leave `open_orders`.
            return not is_named or not self._keeps_link(target)
        return is_number or naming.is_balance(field) or (is_named and "updates" not in self.parts)

    def _keeps_link(self, target: Target) -> bool:
        links = referenced(target.address.get("key"), "main")
        written = {*self.parts.get("sets", {})}
        return "updates" in self.parts and bool(links) and written.isdisjoint({*links, EVERY_FIELD})

    def _is_key(self, value: Json) -> bool:
        return as_text(value) in self.main.records

    def _points_here(self, field: str, draft: TableDraft) -> bool:
        if draft is not self.main:
            return self.main.is_named_by(field)
        values = [record[field] for record in draft.records.values() if record.get(field)]
        return (
            naming.is_id_name(field)
            and field not in draft.key
            and mostly(map(self._is_key, values), 0.5)
        )

    def _dependents(self) -> Iterator[RuleParts]:
        """Records that point to a deleted one may go with it, or lose the pointer."""
        key = self.parts.get("key", [])
        if "deletes" not in self.parts or len(key) != 1 or key[0].startswith("$"):
            return
        for draft in self.drafts:
            for field in (name for name in draft.fields if self._points_here(name, draft)):
                if not any(self._outlives(use, key[0], draft, field) for use in self.uses):
                    where = (
                        f"{path_expression('record', [field])} == {path_expression('args', key)}"
                    )
                    yield {"updates": draft.name, "where": [where], "sets": {EVERY_FIELD: UNKNOWN}}

    def _outlives(self, use: ToolUse, argument: str, draft: TableDraft, field: str) -> bool:
        return any(
            at > use.at
            and seen.table == draft.name
            and seen.fields.get(field) == use.args[argument]
            for at, seen in self.witness.in_conversation[use.conversation]
        )
