"""Rules for the tools that make a record."""

import re
from dataclasses import dataclass

from afterrun.model import naming
from afterrun.model.outcome import Record
from afterrun.model.values import Json, as_text, dump_json, leaves
from afterrun.replay.simulators.records.expressions import (
    UNKNOWN,
    Partial,
    literal,
    path_expression,
    placeholder,
)
from afterrun.replay.simulators.records.learning.cases import Case, places
from afterrun.replay.simulators.records.learning.evidence import (
    Use,
    arguments_of,
    mostly,
    usual_keys,
)
from afterrun.replay.simulators.records.learning.formulas import explain
from afterrun.replay.simulators.records.learning.shapes import (
    Shape,
    is_acknowledgement,
    reports_an_act,
)
from afterrun.replay.simulators.records.learning.tables import Draft, Tables
from afterrun.replay.simulators.records.learning.targets import Target
from afterrun.replay.simulators.records.learning.volatile import is_personal, new_id
from afterrun.replay.simulators.records.learning.witness import Witness
from afterrun.replay.simulators.records.results import joined_key
from afterrun.replay.simulators.records.rules import EVERY_FIELD

_TRACING = naming.word_set("request trace correlation status")


@dataclass
class Creation:
    parts: dict[str, Json]
    draft: Draft
    records: dict[Use, Record]
    """What each call made."""


def learn_create(
    tool: str,
    uses: list[Use],
    shape: Shape,
    targets: list[Target],
    tables: Tables,
    witness: Witness,
) -> Creation | None:
    fresh = {use: _fresh_ids(use) for use in uses}
    has_fresh = mostly(fresh.values())
    for target in targets:  # the caller chooses the key
        is_new = not any(sample.before for sample in target.samples)
        is_named = (
            naming.suggests_create(tool)
            and naming.tool_subject(tool)[-1:] == naming.subject(target.draft.name)[-1:]
        )
        if is_new and is_named and target.arguments and "key" in target.address and not has_fresh:
            made = {sample.use: sample.after for sample in target.samples}
            creation = _creation(uses, target.draft, made, None)
            creation.parts["key"] = target.address["key"]
            return creation
    for draft in (d for d in tables.drafts.values() if d.key and not d.by_asker):
        keys = {use: _key_made(use, shape, draft, fresh[use], witness) for use in uses}
        is_named = (
            naming.suggests_create(tool)
            and naming.tool_subject(tool)[-1:] == naming.subject(draft.name)[-1:]
        )
        if mostly(keys.values(), 0.3) or (is_named and not any(t.draft is draft for t in targets)):
            made = {u: witness.around(u, draft, key).after for u in uses if (key := keys[u])}
            ids = [
                made.get(u, {}).get(draft.key[0], next(iter(fresh[u].values()), None)) for u in uses
            ]
            if has_fresh and len(draft.key) == 1:
                made = {
                    u: type(r := made.get(u, Partial()))(r | {draft.key[0]: one})
                    for u, one in zip(uses, ids, strict=True)
                }
            known = [record.get(draft.key[0]) for record in draft.records.values()]
            return _creation(
                uses, draft, made, [one for one in ids if one is not None] or known[:20]
            )
    # An id that shows up in the changed record is of a part of that record, not of one of its own.
    changed = [
        sample for target in targets for sample in target.samples if sample.changed or sample.gone
    ]
    is_a_part = any(v in fresh[s.use].values() for s in changed for v in leaves(s.after))
    is_shown = mostly(not fresh[use].keys().isdisjoint(record) for use, record in shape.shown)
    if naming.suggests_delete(tool) or not (changed or _makes_what_it_shows(uses, fresh)):
        return None
    if has_fresh and (not changed or (naming.suggests_create(tool) and is_shown and not is_a_part)):
        return _first_of_its_kind(tool, uses, shape, fresh, tables)
    return None


def as_message(tool: str, tables: Tables) -> dict[str, Json]:
    """Return the rule of a tool that sends a text. The message is its record."""
    about = naming.tool_subject(tool) if naming.mentions(tool, "send") else []
    draft = tables.add(tool, [], [], preferred=naming.table_name(["sent", *(about or ["message"])]))
    return {"creates": draft.name, "sets": {EVERY_FIELD: "$args"}}


def _makes_what_it_shows(uses: list[Use], fresh: dict[Use, dict[str, Json]]) -> bool:
    """A lookup gives an id too, but the same one again, or with much that it was not told."""
    ids = [dump_json([use.args, fresh[use]]) for use in uses if fresh[use]]

    def is_receipt(use: Use) -> bool:
        told = [
            v for v in leaves(use.result) if v not in (None, True, "") and not naming.is_date(v)
        ]
        echoed = sum(as_text(value) in use.values for value in told)
        is_text = isinstance(use.result, str) and " " in use.result
        return reports_an_act(use) or (not is_text and len(told) - echoed <= max(echoed, 2) + 1)

    return len({*ids}) > len(ids) / 2 and mostly(map(is_receipt, uses))


def _fresh_ids(use: Use) -> dict[str, Json]:
    """By the name of the field that holds each."""
    result, tool = _without_tracing(use.result), use.call.name
    if isinstance(result, dict):
        ids: dict[str, Json] = {}
        for place in places({"record": result}):
            name, value = place.name, place.value
            is_near = len(place.path) < 4 and all(isinstance(step, str) for step in place.path)
            is_id = naming.is_id_name(name) and type(value) in (str, int)
            if is_near and is_id and not (is_personal(name) or is_acknowledgement(value)):
                ids.setdefault(name, value)
        fresh = {
            n: v
            for n, v in ids.items()
            if use.brings(v)
            or (type(v) is int and as_text(v) not in use.values and not naming.subject(n))
        }
        if fresh:
            return fresh
        if ids and not (naming.suggests_create(tool) or naming.suggests_definite_action(tool)):
            return {}  # it tells of a known record, such as a booking's seat
    texts = [
        leaf
        for leaf in leaves(result)
        if type(leaf) in (str, int) and not isinstance(result, list) and not naming.is_date(leaf)
    ]
    tokens = [
        t
        for text in texts
        for t in (re.findall(r"#?\w(?:[\w-]*\w)?", text) if isinstance(text, str) else [])
    ]
    said = " ".join(use.values)
    codes = [
        t
        for t in tokens
        if naming.looks_like_id(t) and use.brings(t) and not use.was_shown(t)
        if t not in said and not re.match(r"\d{4}-\d\d-", t)
    ]
    if type(use.result) is int:
        codes = [use.result]
    return (
        {"id": codes[0]}
        if codes
        and (len(tokens) == 1 or not as_text(codes[0]).isdecimal() or naming.suggests_create(tool))
        else {}
    )


def _without_tracing(value: Json) -> Json:
    """An id of the request is new each time too."""
    if not isinstance(value, dict):
        return value
    return {
        name: _without_tracing(part)
        for name, part in value.items()
        if not (naming.is_id_name(name) and not _TRACING.isdisjoint(naming.words(name)))
    }


def _key_made(
    use: Use, shape: Shape, draft: Draft, fresh: dict[str, Json], witness: Witness
) -> str | None:
    seen = [
        (at, s.key) for at, s in witness.in_conversation[use.conversation] if s.table == draft.name
    ]
    earlier, later = (
        {key for at, key in seen if (at > use.at) == after} for after in (False, True)
    )
    for record in shape.records(use):
        parts = [record.get(name) for name in draft.key]
        is_alike = len(record.keys() & {*draft.fields}) >= max(0.7 * len(draft.fields), 2)
        if (
            is_alike
            and None not in parts
            and joined_key(parts) not in earlier
            and not {*map(as_text, parts)} <= use.values
        ):
            return joined_key(parts)
    for name, value in fresh.items():
        if as_text(value) not in earlier and (
            (as_text(value) in later and naming.looks_like_id(value)) or draft.is_named_by(name)
        ):
            return as_text(value)
    return None


def _creation(
    uses: list[Use], draft: Draft, made: dict[Use, Record], ids: list[Json] | None
) -> Creation:
    arguments = arguments_of(uses)
    sets: dict[str, Json] = {}
    seen = [record for record in made.values() if record]
    for name in dict.fromkeys([*draft.key, *draft.fields, *(usual_keys(seen) if seen else [])]):
        cases = [Case(use, use.scope, made[use][name]) for use in uses if name in made.get(use, {})]
        named = [
            placeholder(path_expression("args", [one]))
            for one in arguments
            if naming.same_field(one, name)
        ]
        template = explain(cases, name) if cases else next(iter(named), UNKNOWN)
        if ids and name == draft.key[0] and "args" not in as_text(template):
            template = placeholder(new_id(ids) or "unknown")
        sets[literal(name)] = template
    return Creation({"creates": draft.name, "sets": sets}, draft, made)


def _first_of_its_kind(
    tool: str, uses: list[Use], shape: Shape, fresh: dict[Use, dict[str, Json]], tables: Tables
) -> Creation:
    """No tool reads what it makes, so the record is its arguments and whatever its reply adds."""
    key = next(name for found in fresh.values() for name in found)
    made = {}
    for use in uses:
        shown = next((r for r in shape.records(use) if key in r), {})
        own = {
            name: value
            for name, value in shown.items()
            if value is not True and not is_acknowledgement(value) and name != "message"
        }
        made[use] = {key: fresh[use].get(key)} | use.args | own
    draft = tables.add(tool, [key], usual_keys(list(made.values()), 1))
    draft.records |= {as_text(record[key]): record for record in made.values()}
    creation = _creation(uses, draft, made, [r[key] for r in made.values() if r[key] is not None])
    creation.parts["sets"] = {EVERY_FIELD: "$args"} | {
        name: template
        for name, template in creation.parts["sets"].items()
        if template != f"$args.{name}"
    }
    return creation
