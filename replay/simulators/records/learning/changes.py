"""Learns what a write does to the fields of its record, and to other records."""

import operator
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations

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
    """Learn which fields a write sets, appends to, removes from or edits.

    With `by_name`, an argument that is named like a field is taken to set it, unless the calls show
    otherwise. `extra` adds to each sample's scope.
    """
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
        asked = referenced(named.get(name), "args")
        is_untried = not changed and not any(asked & case.use.args.keys() for case in cases)
        if name in named and (not cases or is_untried or fits(named[name], cases)):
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


@dataclass
class SideEffects:
    """Learns what a write does to records other than its main one.

    A record that was never read after the write may still have changed. The fields that such a
    write usually affects become unknown.
    """

    uses: list[ToolUse]
    parts: RuleParts
    """The rule for the write's main record."""
    main: TableDraft
    """The table of the main record."""
    drafts: list[TableDraft]
    history: WriteHistory

    def learn(self, named: list[Target], made: dict[ToolUse, Record]) -> list[RuleParts]:
        """Return the entries of `also`, for the records that the call or its main record names."""
        scopes = {use: {"main": record} for use, record in made.items()}
        linked = [
            Target(
                draft, {"key": key}, [], write_samples(self.uses, draft, key, self.history, scopes)
            )
            for draft in self.drafts
            for name in self.main.fields
            if draft is not self.main
            and draft.is_named_by(name)
            and not any(t.draft is draft for t in named)
            for key in [[placeholder(path_expression("main", [name]))]]
        ]
        found = (
            self._observed_effect(one, scopes) or self._possible_effect(one)
            for one in named + linked
        )
        return [*filter(None, found), *self._dependents()]

    def _observed_effect(self, target: Target, scopes: dict[ToolUse, Json]) -> RuleParts | None:
        """Return the change or deletion that was seen in a record, if it was seen consistently."""
        if not target.seen_changed or target.seen_changed < 0.8 * target.seen_after:
            return None
        gone = [sample.gone for sample in target.samples if sample.gone or sample.after]
        if target.arguments and mostly(gone):
            return {"deletes": target.draft.name} | target.address
        changes = learn_changes(
            target.samples, target.draft.fields, target.arguments, False, scopes
        )
        is_significant = (
            target.arguments or target.seen_changed > 1 or "unknown" not in as_text(changes)
        )
        if any(changes.values()) and is_significant:
            return {"updates": target.draft.name} | target.address | changes
        return None

    def _possible_effect(self, target: Target) -> RuleParts | None:
        """Return a rule that makes unknown the fields which may have changed unseen."""
        if target.seen_after and not target.seen_changed:
            return None
        fields = [name for name in target.draft.fields if self._may_change(name, target)]
        is_seen = any({*fields} <= one.before.keys() & one.after.keys() for one in target.samples)
        if fields and is_seen and not target.seen_changed:
            return None
        if target.draft is self.main:
            # The second record of `merge(keep, drop)` may change. One that is only pointed to, such
            # as a parent, does not.
            is_pointed_to = referenced(list(self.parts.values()), "args") >= {*target.arguments}
            fields = [] if is_pointed_to else [EVERY_FIELD]
        sets = dict.fromkeys(fields, UNKNOWN)
        return {"updates": target.draft.name, **target.address, "sets": sets} if sets else None

    def _may_change(self, field: str, target: Target) -> bool:
        """Return whether a write like this one may affect a field of another record.

        A note may appear in its ticket's notes, an order in a count, or a member in a list.
        """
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
        """Return whether the write is an update that leaves its link to the target as it is."""
        links = referenced(target.address.get("key"), "main")
        written = {*self.parts.get("sets", {})}
        return "updates" in self.parts and bool(links) and written.isdisjoint({*links, EVERY_FIELD})

    def _is_key(self, value: Json) -> bool:
        return as_text(value) in self.main.records

    def _points_here(self, field: str, draft: TableDraft) -> bool:
        """Return whether a field holds keys of the main table."""
        if draft is not self.main:
            return self.main.is_named_by(field)
        values = [record[field] for record in draft.records.values() if record.get(field)]
        return (
            naming.is_id_name(field)
            and field not in draft.key
            and mostly(map(self._is_key, values), 0.5)
        )

    def _dependents(self) -> Iterator[RuleParts]:
        """Yield unknown effects on the records that point to a deleted one.

        They may be deleted with it, or lose the pointer.
        """
        key = self.parts.get("key", [])
        if "deletes" not in self.parts or len(key) != 1 or key[0].startswith("$"):
            return
        for draft in self.drafts:
            for field in (name for name in draft.fields if self._points_here(name, draft)):
                if not any(self._survives_delete(use, key[0], draft, field) for use in self.uses):
                    where = (
                        f"{path_expression('record', [field])} == {path_expression('args', key)}"
                    )
                    yield {"updates": draft.name, "where": [where], "sets": {EVERY_FIELD: UNKNOWN}}

    def _survives_delete(self, use: ToolUse, argument: str, draft: TableDraft, field: str) -> bool:
        return any(
            at > use.at
            and seen.table == draft.name
            and seen.fields.get(field) == use.args[argument]
            for at, seen in self.history.observations[use.conversation]
        )


def _was_changed(cases: list[Case], changed: int) -> bool:
    """Return whether the tool changed a field.

    A single change among many calls more likely had another cause.
    """
    differs = any(not same(case.earlier, case.value) for case in cases)
    return differs and changed > 0 and (changed > 1 or len(cases) <= 5)


def _sort_alike(sets: RuleParts, samples: list[WriteSample]) -> None:
    """Mark the lists that were always in order as sorted, if the tool is known to sort another."""
    if any("sorted(" in as_text(template) for template in sets.values()):
        for name, template in sets.items():
            cases = [Case(s.use, s.scope, s.after[name]) for s in samples if name in s.after]
            formula = whole_formula(template)
            if formula and cases and isinstance(cases[0].value, list):
                in_order = placeholder(f"sorted({formula})")
                if not formula.startswith("sorted(") and count_misses(in_order, cases) == 0:
                    sets[name] = in_order


def _named_like_fields(arguments: list[str], fields: list[str]) -> RuleParts:
    """Map fields to the arguments that are named like them.

    If no record was ever read, each argument is taken for a field.
    """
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
    """Learn `sets` for tools like `update(id, field, value)` and `update(id, {field: value})`."""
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
    """Return whether a value is a patch like `[{"path": "/title", "value": "x"}]`.

    No rule can follow one.
    """
    is_batch = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    return is_batch and any(as_text(leaf).strip("/") in fields for leaf in leaves(value))


def _inner_names(sample: WriteSample) -> set[str]:
    return {name for value in sample.use.args.values() if isinstance(value, dict) for name in value}


def _merged_into(cases: list[Case]) -> RuleParts | None:
    """Learn a write like `update(id, attributes)`, which changes the named parts of a field."""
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


def _entry_put(cases: list[Case]) -> RuleParts | None:
    """Learn a write like `share(id, email, role)`, which sets one entry of a mapping."""
    if not all(isinstance(case.value, dict) for case in cases):
        return None
    for key, value in permutations(arguments_of([case.use for case in cases])[:8], 2):
        if all(
            isinstance(name := case.use.args.get(key), str)
            and isinstance(earlier := case.value if case.earlier is ABSENT else case.earlier, dict)
            and same(case.value, earlier | {name: case.use.args.get(value)})
            for case in cases
        ):
            name, given = (placeholder(path_expression("args", [one])) for one in (key, value))
            return {EVERY_FIELD: {}, name: given}
    return None


def _change_of(name: str, cases: list[Case]) -> tuple[str, Json]:
    """Return the verb and the template or condition that explain how a field changed."""
    if merged := _merged_into(cases) or _entry_put(cases):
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
    # `appends` or `removes` says this better
    is_own_list = bool(re.match(r"\$\{(joined|without)\(", str(template)))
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
    """Shorten a mapping's template, with one `*` for all the parts that stay as they are."""
    if not isinstance(template, dict):
        return template
    changed = {n: t for n, t in template.items() if whole_formula(t) != path_expression(own, [n])}
    return template if changed == template else {EVERY_FIELD: placeholder(own)} | changed


def _removed(cases: list[Case]) -> str | None:
    """Return the condition for the items that left a list, if nothing else happened to it."""
    if not all(item in case.earlier for case in cases for item in case.value):
        return None
    return _selecting_condition(
        cases, [[item not in case.value for item in case.earlier] for case in cases]
    )


def _appended(name: str, cases: list[Case]) -> tuple[str, Json] | None:
    """Return the verb and template for a list that only grew at its end."""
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
    """Learn which items of a collection changed in place, and how."""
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
    """Return a condition that holds for the chosen items and no others."""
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
    """Yield the conditions that match a part of an item with an argument."""
    for own in places({"item": Partial(item) if isinstance(item, dict) else item}):
        for argument in places(case.scope, "args") if type(own.value) in (str, int) else ():
            if same(argument.value, own.value) and all(
                isinstance(step, str) for step in argument.path
            ):
                yield f"{own.formula} == {argument.formula}"
            elif isinstance(argument.value, list) and own.value in argument.value:
                yield f"{own.formula} in {argument.formula}"
