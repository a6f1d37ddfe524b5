"""The records that a writing tool may be pointed at."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations

from afterrun.model import naming
from afterrun.model.outcome import Record
from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.records.expressions import MissingValue, Partial, path_expression
from afterrun.replay.simulators.records.learning.conditions import values_of
from afterrun.replay.simulators.records.learning.evidence import Use, arguments_of, mostly
from afterrun.replay.simulators.records.learning.tables import Draft
from afterrun.replay.simulators.records.learning.witness import Sample, Witness
from afterrun.replay.simulators.records.results import USER_KEY, keys_of
from afterrun.replay.simulators.records.rules import Writing


@dataclass
class Target:
    draft: Draft
    address: dict[str, Json]
    """The rule's `key`, or its `where`."""
    arguments: list[str]
    samples: list[Sample]

    @property
    def seen_changed(self) -> int:
        return sum(bool(sample.changed or sample.gone) for sample in self.samples)

    @property
    def seen_after(self) -> int:
        most = 0.7 * len(self.draft.fields) or math.inf
        return sum(
            bool(s.before) and (not isinstance(s.after, Partial) or len(s.after) > max(most, 3))
            for s in self.samples
        )

    def owns(self, other: "Target") -> bool:
        return self.disowning(other) is not None

    def disowning(self, other: "Target") -> str | None:
        """If the other record always named this one or was listed in it, as a bill is with its
        customer: the condition under which it does not."""
        if other.draft is self.draft or not len(self.arguments) == len(other.arguments) == 1:
            return None
        mine, theirs = (
            path_expression("args", self.arguments),
            path_expression("args", other.arguments),
        )
        seen = {s.use: Partial(self.draft.records.get(s.key, {}) | s.before) for s in self.samples}
        lookup = f"lookup({self.draft.name!r}, {mine})"
        conditions = [
            f"{path_expression('record', [name])} != {mine}"
            for name in other.draft.fields
            if self.draft.is_named_by(name)
        ] + [
            f"{theirs} not in {path_expression(lookup, [name])}"
            for name, value in max(seen.values(), key=len, default=Partial()).items()
            if isinstance(value, list)
        ]
        scopes = [s.scope | {"lookup": _giving(seen.get(s.use, Partial()))} for s in other.samples]
        return next((c for c in conditions if {*values_of(c, scopes)} == {False}), None)


def _giving(record: Record) -> Callable[[str, Json], Record]:
    return lambda table, key: record


def targets_of(tool: str, uses: list[Use], drafts: list[Draft], witness: Witness) -> list[Target]:
    """The likeliest first."""
    found = []
    for draft in drafts:
        for key in _keys(tool, uses, draft):
            samples = sampled(uses, draft, key, witness)
            found.append(Target(draft, {"key": key}, [n for n in key if n != USER_KEY], samples))
        if not any(target.draft is draft and target.arguments for target in found):
            found += _by_another_field(uses, draft, witness)
    order = arguments_of(uses)

    def rank(target: Target) -> tuple[int, ...]:
        is_shown = mostly(bool(sample.after) for sample in target.samples)
        position = min(map(order.index, target.arguments), default=len(order))
        return (
            not target.seen_changed,
            not naming.mentions(tool, target.draft.name) and any(map(target.owns, found)),
            not is_shown,
            not naming.mentions(tool, target.draft.name),
            position,
        )

    return [
        target
        for target in sorted(found, key=rank)
        if ("key" in target.address and target.arguments)
        or target.seen_changed
        or naming.mentions(tool, target.draft.name)
    ]


def sampled(
    uses: list[Use],
    draft: Draft,
    key: list[str],
    witness: Witness,
    scopes: dict[Use, Json] | None = None,
) -> list[Sample]:
    samples = []
    for use in uses:
        with suppress(MissingValue):
            keys = keys_of(
                Writing.model_construct(key=key), use.scope | (scopes or {}).get(use, {})
            )
            samples += [witness.around(use, draft, one, linked=scopes is not None) for one in keys]
    return samples


def _keys(tool: str, uses: list[Use], draft: Draft) -> Iterator[list[str]]:
    if draft.by_asker or (
        len(draft.key) == 1
        and mostly(u.conversation.setting.caller.get("user_id") in draft.records for u in uses)
    ):
        yield [USER_KEY]
    if draft.by_asker or not draft.key:
        return
    always = [name for name in arguments_of(uses) if all(name in use.args for use in uses)]
    names = [name for name in always if all(_may_be_keys(use.args[name]) for use in uses)][:8]
    for key in map(list, permutations(names, len(draft.key))):
        hits = [
            k in draft.records
            for use in uses
            for k in keys_of(Writing.model_construct(key=key), use.scope)
        ]
        if len(key) > 1:
            if all(map(naming.same_field, key, draft.key)) or mostly(hits, 0.5):
                yield key
            continue
        about = naming.subject(key[0]) if naming.is_id_name(key[0]) else []
        is_its_own = naming.is_id_name(key[0]) and not about and naming.mentions(tool, draft.name)
        # Ids of different tables can be equal, so small numbers prove little against a name.
        is_coded = all(
            naming.looks_like_id(use.args[key[0]]) or isinstance(use.args[key[0]], list)
            for use in uses
        )
        may_be_chance = not is_coded and (
            about or (not naming.is_id_name(key[0]) and type(uses[0].args[key[0]]) is int)
        )
        if draft.is_named_by(key[0]) or is_its_own or (mostly(hits, 0.3) and not may_be_chance):
            yield key


def _may_be_keys(value: Json) -> bool:
    values = value if isinstance(value, list) else [value]
    return bool(values) and all(
        type(one) in (str, int) and not naming.is_prose(one) for one in values
    )


def _by_another_field(uses: list[Use], draft: Draft, witness: Witness) -> Iterator[Target]:
    """As when a customer is read by id and updated by email."""
    for name in arguments_of(uses):
        if not all(naming.looks_like_id(use.args.get(name)) for use in uses):
            continue
        for field in (f for f in draft.fields if naming.is_id_name(f) and f not in draft.key):
            samples = []
            for use in uses:
                keys = {
                    seen.key
                    for at, seen in witness.in_conversation[use.conversation]
                    if seen.table == draft.name
                    and at < use.at
                    and as_text(seen.fields.get(field)) == as_text(use.args[name])
                }
                samples += [witness.around(use, draft, key) for key in keys if len(keys) == 1]
            values = [record.get(field) for record in draft.records.values()]
            is_unique = len(set(map(as_text, values))) == len(values)
            if is_unique and 2 * len(samples) >= len(uses):
                condition = (
                    f"{path_expression('record', [field])} == {path_expression('args', [name])}"
                )
                yield Target(draft, {"where": [condition]}, [name], samples)
