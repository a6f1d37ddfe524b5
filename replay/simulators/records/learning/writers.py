"""Rules for the tools that change something."""

from dataclasses import dataclass
from functools import partial

from afterrun.model import naming
from afterrun.model.naming import chooses_the_operation
from afterrun.model.outcome import Record, is_known, resolve_estimates
from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.records.expressions import UNKNOWN, Partial, path_expression, render
from afterrun.replay.simulators.records.learning.cases import LOOKUP, Case
from afterrun.replay.simulators.records.learning.changes import learn_changes
from afterrun.replay.simulators.records.learning.conditions import among, once
from afterrun.replay.simulators.records.learning.creates import Creation, as_message, learn_create
from afterrun.replay.simulators.records.learning.evidence import (
    Parts,
    Use,
    arguments_of,
    distinct,
    mostly,
)
from afterrun.replay.simulators.records.learning.formulas import explain
from afterrun.replay.simulators.records.learning.replies import reply_of_write
from afterrun.replay.simulators.records.learning.shapes import (
    Shape,
    is_bare_acknowledgement,
    reports_an_act,
)
from afterrun.replay.simulators.records.learning.side_effects import SideEffects
from afterrun.replay.simulators.records.learning.tables import Draft, Tables
from afterrun.replay.simulators.records.learning.targets import Target, sampled, targets_of
from afterrun.replay.simulators.records.learning.witness import Witness
from afterrun.replay.simulators.records.rules import EVERY_FIELD, Writing, is_message
from afterrun.replay.simulators.records.state import merge_value

_VERBS = ("sets", "appends", "removes", "edits")


@dataclass
class WriterLearner:
    tool: str
    uses: list[Use]
    refused: list[Use]
    shape: Shape
    tables: Tables
    witness: Witness

    def learn(self) -> Parts | None:
        """Return None if the calls do not show what the tool does."""
        drafts = list(self.tables.drafts.values())
        targets = targets_of(self.tool, self.uses, drafts, self.witness)
        self._offer_named_records(targets)
        creation = learn_create(
            self.tool, self.uses, self.shape, targets, self.tables, self.witness
        )
        if creation:
            is_blank = all(template == UNKNOWN for template in creation.parts["sets"].values())
            return None if is_blank else self._creating(creation, targets)
        self._offer_named_records(targets[1:])
        target = targets[0] if targets else self._never_read()
        if target and (parts := self._changing(target)):
            made = self._after_each(target, parts)
            before = {sample.use: sample.before for sample in target.samples}
            parts["also"] = self._also(parts, targets[1:], target.draft, made)
            parts = self._finished(parts, target.draft, made, before)
            if any(_is_a_new_place(other, target, parts) for other in targets[1:]):
                return None
            if any(sample.born for sample in target.samples):  # it makes a record that is missing
                parts["untested"] += [
                    f"made_up({path_expression('args', [n])})" for n in target.arguments
                ]
            for owner in targets[1:]:  # naming the record's owner changes nothing
                if (other := owner.disowning(target)) and owner.arguments[0] in parts[
                    "unexplained"
                ]:
                    parts["unexplained"].remove(owner.arguments[0])
                    parts["ignores"] += owner.arguments
                    parts["untested"] += [
                        other,
                        f"made_up({path_expression('args', owner.arguments)})",
                    ]
            return parts
        if not all(is_message(use.call) for use in self.uses) or any(
            t.seen_changed for t in targets
        ):
            return None
        returns = explain([Case(use, use.scope, use.result) for use in self.uses])
        return as_message(self.tool, self.tables) | {"returns": returns}

    def _offer_named_records(self, targets: list[Target]) -> None:
        """To the formulas and conditions, as they were just before each call."""
        named = [
            t for t in targets if "key" in t.address and len(t.arguments) == len(t.draft.key) == 1
        ]
        for use in self.uses + self.refused:
            for root in [root for root in use.scope if root.startswith(LOOKUP)]:
                del use.scope[root]
            records: dict[tuple[str, str], Record] = {}
            for target in named:
                table, key = target.draft.name, as_text(use.args.get(target.arguments[0]))
                record = records[table, key] = self.witness.around(use, target.draft, key).before
                use.scope[f"{LOOKUP}{table!r}, {path_expression('args', target.arguments)})"] = (
                    record
                )
            use.scope["lookup"] = partial(_looked_up, records)

    def _creating(self, creation: Creation, targets: list[Target]) -> Parts:
        others = [
            target
            for target in targets
            if target.draft is not creation.draft or target.seen_changed
        ]
        also = self._also(creation.parts, others, creation.draft, creation.records)
        parts = creation.parts | {"also": also}
        return self._finished(parts, creation.draft, creation.records, {})

    def _changing(self, target: Target) -> Parts | None:
        tool, draft = self.tool, target.draft
        address = {"updates": draft.name} | target.address
        is_about_it = not naming.tool_subject(tool) or naming.mentions(
            draft.name, naming.tool_subject(tool)[-1]
        )
        still_there = any(
            sample.after and not sample.gone for sample in target.samples if len(sample.after) > 1
        )
        gone = [sample.gone for sample in target.samples if sample.gone or sample.after]
        is_only_marked = still_there and any(sample.changed for sample in target.samples)
        # With nothing seen to change, the name and the reply must both speak of an act.
        is_announced = naming.suggests_definite_action(tool, "_".join(target.arguments)) and mostly(
            reports_an_act(use) for use in self.uses
        )
        if not is_only_marked and (
            mostly(gone, 0.5) or (naming.suggests_delete(tool) and is_about_it and is_announced)
        ):
            if self._may_only_be_hidden(target):
                return address | {"sets": {EVERY_FIELD: UNKNOWN}}
            return {"deletes": draft.name} | target.address
        is_shown = any(sample.changed or sample.after for sample in target.samples)
        if not (is_shown or is_announced or self._takes_new_values()):
            return None
        # `refund(id, amount)` does not set the amount, whatever the argument is called.
        by_name = naming.suggests_update(tool) or not naming.suggests_action(
            tool, "_".join(target.arguments)
        )
        changes = learn_changes(target.samples, draft.fields, target.arguments, by_name)
        if any(changes.values()):
            return address | changes
        if target.seen_after or naming.suggests_send(tool) or not is_announced:
            return None
        named = [f for f in draft.fields if f not in draft.key and naming.mentions(tool, f)]
        return address | {"sets": dict.fromkeys(named or [EVERY_FIELD], UNKNOWN)}

    def _may_only_be_hidden(self, target: Target) -> bool:
        """Return whether a record that left a list may just have got another status or flag."""
        has_state = any(
            naming.is_status(name) or isinstance(value, bool)
            for sample in target.samples
            for name, value in sample.before.items()
        )
        is_proven = any(sample.not_found for sample in target.samples)
        return has_state and not (is_proven or naming.suggests_delete(self.tool))

    def _takes_new_values(self) -> bool:
        """Return whether it has nothing to tell, and so is called for what it does with them."""
        if naming.suggests_read(self.tool) or naming.suggests_action(self.tool):
            return naming.suggests_update(self.tool)
        return all(map(is_bare_acknowledgement, self.uses))

    def _never_read(self) -> Target | None:
        """A table that only this tool's arguments, or its replies, tell of."""
        keys = [
            name
            for name in arguments_of(self.uses)
            if naming.is_id_name(name)
            and all(type(u.args.get(name)) in (str, int) for u in self.uses)
        ]
        if not keys or naming.suggests_send(self.tool) or naming.suggests_create(self.tool):
            return None
        shape, key = self.shape, keys[0]
        is_record = key in shape.echoes and len(shape.fields) > len(arguments_of(self.uses)) + 2
        is_named = naming.suggests_update(self.tool) or naming.suggests_delete(self.tool)
        if not (is_record or (is_named and mostly(map(reports_an_act, self.uses)))):
            return None
        draft = self.tables.add(
            self.tool, [shape.echoes[key] if is_record else key], shape.fields if is_record else []
        )
        draft.key_names.add(key)
        return Target(draft, {"key": [key]}, [key], sampled(self.uses, draft, [key], self.witness))

    def _also(
        self, parts: Parts, targets: list[Target], main: Draft, made: dict[Use, Record]
    ) -> list[Parts]:
        drafts = list(self.tables.drafts.values())
        return SideEffects(self.uses, parts, main, drafts, self.witness).learn(targets, made)

    def _after_each(self, target: Target, parts: Parts) -> dict[Use, Record]:
        made: dict[Use, Record] = {}
        written = {name for verb in _VERBS for name in parts.get(verb, {})}
        for sample in target.samples:
            sets = {name: t for name, t in parts.get("sets", {}).items() if name != EVERY_FIELD}
            expected = merge_value(sets, render(sets, sample.scope), sample.before)
            known = (
                {n: resolve_estimates(v) for n, v in expected.items() if is_known(v)}
                if isinstance(expected, dict)
                else {}
            )
            kept = {name: value for name, value in sample.before.items() if name not in written}
            record = kept | known | sample.after
            made[sample.use] = Partial(record) if isinstance(sample.after, Partial) else record
        return made

    def _finished(
        self, parts: Parts, draft: Draft, made: dict[Use, Record], before: dict[Use, Record]
    ) -> Parts:
        cases = [
            Case(
                use,
                use.scope
                | {
                    "record": made.get(use, Partial()),
                    "before": before.get(use, Partial()),
                },
                use.result,
            )
            for use in self.uses
        ]
        parts["returns"] = reply_of_write(cases, draft, "")
        writings = [
            Writing.model_validate({k: v for k, v in one.items() if k in Writing.model_fields})
            for one in (parts, *parts["also"])
        ]
        shown = set().union(*(writing.arguments_shown() for writing in writings))
        parts["ignores"] = self._comments(shown)
        rest = [n for n in arguments_of(self.uses) if n not in shown and n not in parts["ignores"]]
        parts["unexplained"] = [] if "*" in shown else rest
        parts["untested"] = [
            f"{path_expression('args', [n])} != {self.uses[0].args[n]!r}"
            for n in parts["unexplained"]
            if self._may_choose(n, parts)
        ]
        parts["untested"] += self._other_operations(parts)
        return parts

    def _other_operations(self, parts: Parts) -> list[str]:
        """Another word for what to do may do anything."""
        conditions = []
        for name in arguments_of(self.uses):
            words = once([use.args[name] for use in self.uses if name in use.args])
            is_choice = f"], args[{name!r}])" in as_text(parts.get("sets"))
            is_switch = name in parts["unexplained"] and chooses_the_operation(name, words[0])
            if (is_choice or is_switch) and all(map(naming.is_enum_value, words)):
                conditions.append(among(path_expression("args", [name]), words, negated=True))
        return conditions

    def _may_choose(self, argument: str, parts: Parts) -> bool:
        """With one value seen, a constant may be what this very argument chose."""
        values = [use.args.get(argument) for use in self.uses]
        has_constant = any(
            isinstance(t, str | bool) and "$" not in str(t) for t in parts.get("sets", {}).values()
        )
        is_word = (
            isinstance(values[0], str) and naming.is_enum_value(values[0]) and values[0].islower()
        )
        return has_constant and is_word and distinct(values) == 1

    def _comments(self, shown: set[str]) -> list[str]:
        """A model words its reasons anew each time, and that must not make outcomes differ."""
        return [
            name
            for name in arguments_of(self.uses)
            if name not in shown
            and naming.is_comment(name)
            and not naming.mentions(self.tool, name)
            if all(isinstance(use.args.get(name, ""), str) for use in self.uses)
        ]


def _is_a_new_place(other: Target, own: Target, parts: Parts) -> bool:
    """Return whether the call names a record that need not exist yet, as a move does."""
    blind = {"updates": own.draft.name, **other.address, "sets": {EVERY_FIELD: UNKNOWN}}
    return blind in parts["also"] and not mostly((sample.before for sample in other.samples), 0.5)


def _looked_up(records: dict[tuple[str, str], Record], table: str, key: Json) -> Record:
    return records.get((table, as_text(key)), Partial())
