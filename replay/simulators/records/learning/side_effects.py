"""What a write does to records besides its own.

One that was never read after the write is not thereby unchanged. The parts of it that such a
write usually moves are unknown.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from afterrun.model import naming
from afterrun.model.outcome import Record
from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.records.expressions import (
    UNKNOWN,
    path_expression,
    placeholder,
    referenced,
)
from afterrun.replay.simulators.records.learning.changes import learn_changes
from afterrun.replay.simulators.records.learning.evidence import Parts, Use, mostly
from afterrun.replay.simulators.records.learning.tables import Draft
from afterrun.replay.simulators.records.learning.targets import Target, sampled
from afterrun.replay.simulators.records.learning.witness import Witness
from afterrun.replay.simulators.records.rules import EVERY_FIELD


@dataclass
class SideEffects:
    uses: list[Use]
    parts: Parts
    """Of the rule for the write's own record."""
    main: Draft
    drafts: list[Draft]
    witness: Witness

    def learn(self, named: list[Target], made: dict[Use, Record]) -> list[Parts]:
        """Return the entries of `also`, for the records that the call names or its record does."""
        scopes = {use: {"main": record} for use, record in made.items()}
        linked = [
            Target(draft, {"key": key}, [], sampled(self.uses, draft, key, self.witness, scopes))
            for draft in self.drafts
            for name in self.main.fields
            if draft is not self.main
            and draft.is_named_by(name)
            and not any(t.draft is draft for t in named)
            for key in [[placeholder(path_expression("main", [name]))]]
        ]
        found = (self._seen(one, scopes) or self._unseen(one) for one in named + linked)
        return [*filter(None, found), *self._dependents()]

    def _seen(self, target: Target, scopes: dict[Use, Json]) -> Parts | None:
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

    def _unseen(self, target: Target) -> Parts | None:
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

    def _points_here(self, field: str, draft: Draft) -> bool:
        if draft is not self.main:
            return self.main.is_named_by(field)
        values = [record[field] for record in draft.records.values() if record.get(field)]
        return (
            naming.is_id_name(field)
            and field not in draft.key
            and mostly(map(self._is_key, values), 0.5)
        )

    def _dependents(self) -> Iterator[Parts]:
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

    def _outlives(self, use: Use, argument: str, draft: Draft, field: str) -> bool:
        return any(
            at > use.at
            and seen.table == draft.name
            and seen.fields.get(field) == use.args[argument]
            for at, seen in self.witness.in_conversation[use.conversation]
        )
