"""Learns the rules of tools that create, update or delete records, or that send messages."""

import re
from dataclasses import dataclass, replace
from functools import partial

from afterrun.model import naming
from afterrun.model.naming import chooses_the_operation
from afterrun.model.outcome import Record, is_known, resolve_estimates
from afterrun.model.values import Json, as_text, dump_json, leaves, same
from afterrun.replay.simulators.records.expressions import (
    RECORD,
    UNKNOWN,
    Partial,
    literal,
    path_expression,
    placeholder,
    referenced,
    render,
)
from afterrun.replay.simulators.records.learning.changes import SideEffects, learn_changes
from afterrun.replay.simulators.records.learning.evidence import (
    LOOKUP,
    Case,
    RuleParts,
    ToolUse,
    arguments_of,
    count_distinct,
    mostly,
    one_of_condition,
    places,
    unique,
    usual_keys,
)
from afterrun.replay.simulators.records.learning.history import (
    Target,
    WriteHistory,
    targets_of,
    write_samples,
)
from afterrun.replay.simulators.records.learning.products import learn_product
from afterrun.replay.simulators.records.learning.tables import (
    ResultShape,
    TableDraft,
    Tables,
    is_acknowledgement,
    is_bare_acknowledgement,
    reports_action,
)
from afterrun.replay.simulators.records.learning.templates import (
    is_contact_field,
    learn_template,
    may_be_sorted,
    new_id_formula,
)
from afterrun.replay.simulators.records.results import USER_KEY, joined_key
from afterrun.replay.simulators.records.rules import EVERY_FIELD, Writing, is_message
from afterrun.replay.simulators.records.state import merge_value

_TRACING = naming.word_set("request trace correlation status")

_MAX_RECEIPT_FIELDS = 5
"""A reply with more fields is a record, and a `status: succeeded` in it is the record's own."""

_VERBS = ("sets", "appends", "removes", "edits")


@dataclass
class _Creation:
    parts: dict[str, Json]
    draft: TableDraft
    records: dict[ToolUse, Record]
    """The record that each call made."""


@dataclass
class WriterLearner:
    """Learns one tool's rule from its accepted calls, which are in `uses`."""

    tool: str
    uses: list[ToolUse]
    refused: list[ToolUse]
    shape: ResultShape
    tables: Tables
    history: WriteHistory

    def learn(self) -> RuleParts | None:
        """Return the parts of the rule, or None if the calls do not show what the tool does."""
        drafts = list(self.tables.drafts.values())
        for draft in drafts:
            named = (n for n in self.shape.echoes if naming.is_id_name(n) and naming.subject(n))
            draft.key_names.update(n for n in named if draft.is_shown_whole(self.shape, n))
        targets = targets_of(self.tool, self.uses, drafts, self.history)
        if not targets and (product := learn_product(self.tool, self.uses, self.tables)):
            return product
        self._add_named_records_to_scopes(targets)
        creation = _learn_create(
            self.tool, self.uses, self.shape, targets, self.tables, self.history
        )
        if creation:
            is_blank = all(template == UNKNOWN for template in creation.parts["sets"].values())
            return None if is_blank else self._create_rule(creation, targets)
        self._add_named_records_to_scopes(targets[1:])
        target = targets[0] if targets else self._target_in_new_table()
        if target and (parts := self._change_rule(target)):
            made = self._records_after(target, parts)
            before = {sample.use: sample.before for sample in target.samples}
            parts["also"] = self._side_effects(parts, targets[1:], target.draft, made)
            parts = self._complete(parts, target.draft, made, before)
            if any(_may_be_destination(other, target, parts) for other in targets[1:]):
                return None
            if any(
                sample.created for sample in target.samples
            ):  # it makes a record that is missing
                parts["untested"] += [
                    f"made_up({path_expression('args', [n])})" for n in target.arguments
                ]
            for owner in targets[1:]:
                _explain_owner_argument(owner, target, parts)
            return parts
        if any(target.seen_changed for target in targets):
            return None
        if not all(is_message(use.call) for use in self.uses):
            return None if targets else self._unseen_create() or self._own_setting()
        returns = learn_template([Case(use, use.scope, use.result) for use in self.uses])
        return _message_rule(self.tool, self.tables) | {"returns": returns}

    def _unseen_create(self) -> RuleParts | None:
        """Learn an action whose arguments are most of a table's fields, but not its key.

        `send_money(recipient, amount, subject)` adds a transaction, though no list showed it.
        """
        arguments = arguments_of(self.uses)
        adds = naming.suggests_create(self.tool) or naming.suggests_send(self.tool)
        fitting = [
            draft
            for draft in self.tables.drafts.values()
            if len(draft.key) == 1 and not draft.is_keyed_by_user and draft.records
            if {*arguments} <= {*draft.fields} - {*draft.key}
            if len(arguments) >= max(3, len(draft.fields) / 2)
        ]
        if len(fitting) != 1 or not (adds and mostly(map(reports_action, self.uses))):
            return None
        [draft] = fitting
        ids = [record.get(draft.key[0]) for record in draft.records.values()][:20]
        creation = _creation_in(self.uses, draft, {}, ids)
        also = [
            {"updates": own.name, "key": [USER_KEY], "sets": dict.fromkeys(amounts, UNKNOWN)}
            for own in self.tables.drafts.values()
            if own.is_keyed_by_user and (amounts := [*filter(naming.is_balance, own.fields)])
        ]
        return self._complete(creation.parts | {"also": also}, draft, {}, {})

    def _own_setting(self) -> RuleParts | None:
        """Learn a tool like `update_password(password)`, which sets what no record shows."""
        arguments = arguments_of(self.uses)
        fields = [name.removeprefix("new_") for name in arguments]
        shown = " ".join(name for draft in self.tables.drafts.values() for name in draft.fields)
        is_own = bool(arguments) and all(
            naming.subject(name) == naming.tool_subject(self.tool)
            and not (naming.is_id_name(name) or naming.mentions(shown, name))
            for name in fields
        )
        if not (is_own and naming.suggests_update(self.tool)):
            return None
        if not mostly(map(reports_action, self.uses)):
            return None
        draft = self.tables.add(self.tool, [USER_KEY], fields)
        sets = {
            name: placeholder(path_expression("args", [argument]))
            for name, argument in zip(fields, arguments, strict=True)
        }
        parts = {"updates": draft.name, "key": [USER_KEY], "sets": sets, "also": []}
        return self._complete(parts, draft, {}, {})

    def _add_named_records_to_scopes(self, targets: list[Target]) -> None:
        """Let formulas look up the records that each call names, as they were just before it."""
        named = [
            t for t in targets if "key" in t.address and len(t.arguments) == len(t.draft.key) == 1
        ]
        for use in self.uses + self.refused:
            for root in [root for root in use.scope if root.startswith(LOOKUP)]:
                del use.scope[root]
            records: dict[tuple[str, str], Record] = {}
            for target in named:
                table, key = target.draft.name, as_text(use.args.get(target.arguments[0]))
                record = records[table, key] = self.history.around(use, target.draft, key).before
                use.scope[f"{LOOKUP}{table!r}, {path_expression('args', target.arguments)})"] = (
                    record
                )
            use.scope["lookup"] = partial(_looked_up, records)

    def _create_rule(self, creation: _Creation, targets: list[Target]) -> RuleParts:
        others = [
            target
            for target in targets
            if target.draft is not creation.draft or target.seen_changed
        ]
        also = self._side_effects(creation.parts, others, creation.draft, creation.records)
        parts = creation.parts | {"also": also}
        parts = self._complete(parts, creation.draft, creation.records, {})
        # A refund with no amount still changes its charge, by a default that no call showed.
        parts["untested"] += [
            f"default({path_expression('args', [name])}, null) == null"
            for name in sorted(referenced([one.get("sets") for one in also], "args"))
            if all(type(use.args.get(name)) in (int, float) for use in self.uses)
            if not naming.is_id_name(name)
        ]
        return parts

    def _change_rule(self, target: Target) -> RuleParts | None:
        """Learn how the tool updates or deletes its target, or return None if that is unclear."""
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
        # If nothing was seen to change, both the name and the reply must indicate an action.
        is_announced = naming.suggests_definite_action(tool, "_".join(target.arguments)) and mostly(
            reports_action(use) for use in self.uses
        )
        # Many a delete answers with the record as it was.
        is_handed_back = self._hands_back_unchanged(target)
        if not is_only_marked and (
            mostly(gone, 0.5)
            or (naming.suggests_delete(tool) and is_about_it and (is_announced or is_handed_back))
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
        if not (naming.suggests_update(tool) or naming.suggests_create(tool)):
            named = []  # `cancel_flight` may change any field of a booking, not just its flight
        return address | {"sets": dict.fromkeys(named or [EVERY_FIELD], UNKNOWN)}

    def _hands_back_unchanged(self, target: Target) -> bool:
        """Return whether each call gave only a key, got its record as before, and left no trace."""
        return arguments_of(self.uses) == target.arguments and all(
            sample.before
            and target.draft.is_shown_whole(self.shape, target.arguments[0])
            and not sample.changed
            and not any(
                at > sample.use.at and (seen.table, seen.key) == (target.draft.name, sample.key)
                for at, seen in self.history.observations[sample.use.conversation]
            )
            for sample in target.samples
        )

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
        """Return whether the tool seems to be called only to store its arguments."""
        if naming.suggests_read(self.tool) or naming.suggests_action(self.tool):
            return naming.suggests_update(self.tool)
        return all(map(is_bare_acknowledgement, self.uses))

    def _target_in_new_table(self) -> Target | None:
        """Add a table that no tool reads, and that only this tool's arguments or replies reveal."""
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
        if not (is_record or (is_named and mostly(map(reports_action, self.uses)))):
            return None
        draft = self.tables.add(
            self.tool, [shape.echoes[key] if is_record else key], shape.fields if is_record else []
        )
        draft.key_names.add(key)
        return Target(
            draft, {"key": [key]}, [key], write_samples(self.uses, draft, [key], self.history)
        )

    def _side_effects(
        self, parts: RuleParts, targets: list[Target], main: TableDraft, made: dict[ToolUse, Record]
    ) -> list[RuleParts]:
        drafts = list(self.tables.drafts.values())
        return SideEffects(self.uses, parts, main, drafts, self.history).learn(targets, made)

    def _records_after(self, target: Target, parts: RuleParts) -> dict[ToolUse, Record]:
        """Return each call's record as it was afterwards, from what was seen and from the rule."""
        made: dict[ToolUse, Record] = {}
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

    def _complete(
        self,
        parts: RuleParts,
        draft: TableDraft,
        made: dict[ToolUse, Record],
        before: dict[ToolUse, Record],
    ) -> RuleParts:
        """Add the reply, and the arguments that the rule ignores, cannot explain or doubts."""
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
        parts["returns"] = returns = _reply_template(cases, draft, "")
        if "updates" in parts and isinstance(returns, dict):
            # A reply shows a field's old value when a call leaves its argument out.
            for name, template in parts.get("sets", {}).items():
                if name in draft.fields and returns.get(name) == template == f"$args.{name}":
                    returns[name] = f"$record.{name}"
        writings = [
            Writing.model_validate({k: v for k, v in one.items() if k in Writing.model_fields})
            for one in (parts, *parts["also"])
        ]
        shown = set().union(*(writing.arguments_shown() for writing in writings))
        parts["ignores"] = self._comment_arguments(shown)
        rest = [n for n in arguments_of(self.uses) if n not in shown and n not in parts["ignores"]]
        parts["unexplained"] = [] if "*" in shown else rest
        parts["untested"] = [
            f"{path_expression('args', [n])} != {self.uses[0].args[n]!r}"
            for n in parts["unexplained"]
            if self._may_choose(n, parts)
        ]
        parts["untested"] += self._other_operations(parts)
        if fields := [f for f, t in parts.get("sets", {}).items() if may_be_sorted(t, self.uses)]:
            parts["unsure"] = {"order": fields}
        return parts

    def _other_operations(self, parts: RuleParts) -> list[str]:
        """Return conditions for new values of an argument that selects the operation.

        An operation that was never seen may do anything.
        """
        conditions = []
        for name in arguments_of(self.uses):
            words = unique([use.args[name] for use in self.uses if name in use.args])
            is_choice = f"], args[{name!r}])" in as_text(parts.get("sets"))
            is_switch = name in parts["unexplained"] and chooses_the_operation(name, words[0])
            if (is_choice or is_switch) and all(map(naming.is_enum_value, words)):
                conditions.append(
                    one_of_condition(path_expression("args", [name]), words, negated=True)
                )
        return conditions

    def _may_choose(self, argument: str, parts: RuleParts) -> bool:
        """Return whether an argument that only ever had one value may have selected a constant."""
        values = [use.args.get(argument) for use in self.uses]
        has_constant = any(
            isinstance(t, str | bool) and "$" not in str(t) for t in parts.get("sets", {}).values()
        )
        is_word = (
            isinstance(values[0], str) and naming.is_enum_value(values[0]) and values[0].islower()
        )
        return has_constant and is_word and count_distinct(values) == 1

    def _comment_arguments(self, shown: set[str]) -> list[str]:
        """Return the free-text arguments, such as a reason, that the rule should ignore.

        A model words these differently each time, and that must not make outcomes differ.
        """
        return [
            name
            for name in arguments_of(self.uses)
            if name not in shown
            and naming.is_comment(name)
            and not naming.mentions(self.tool, name)
            if all(isinstance(use.args.get(name, ""), str) for use in self.uses)
        ]


def _explain_owner_argument(owner: Target, own: Target, parts: RuleParts) -> None:
    """Ignore an argument that only names the record's owner, but mark other owners as untested."""
    if (check := owner.ownership_check(own)) and owner.arguments[0] in parts["unexplained"]:
        parts["unexplained"].remove(owner.arguments[0])
        parts["ignores"] += owner.arguments
        parts["untested"] += [check, f"made_up({path_expression('args', owner.arguments)})"]


def _may_be_destination(other: Target, own: Target, parts: RuleParts) -> bool:
    """Return whether the call names a record that need not exist yet, as a move does."""
    blind = {"updates": own.draft.name, **other.address, "sets": {EVERY_FIELD: UNKNOWN}}
    return blind in parts["also"] and not mostly((sample.before for sample in other.samples), 0.5)


def _looked_up(records: dict[tuple[str, str], Record], table: str, key: Json) -> Record:
    return records.get((table, as_text(key)), Partial())


def _learn_create(
    tool: str,
    uses: list[ToolUse],
    shape: ResultShape,
    targets: list[Target],
    tables: Tables,
    history: WriteHistory,
) -> _Creation | None:
    """Learn a tool that creates records, or return None if it does not."""
    fresh = {use: _fresh_ids(use) for use in uses}
    has_fresh = mostly(fresh.values())
    for target in targets:  # the caller chooses the key
        is_new = not any(sample.before for sample in target.samples)
        is_named = _is_named_for_creating(tool, target.draft)
        if is_new and is_named and target.arguments and "key" in target.address and not has_fresh:
            made = {sample.use: sample.after for sample in target.samples}
            creation = _creation_in(uses, target.draft, made, None)
            creation.parts["key"] = target.address["key"]
            return creation
    if any(_is_handed_back(target, shape) for target in targets):
        return None
    for draft in (d for d in tables.drafts.values() if d.key and not d.is_keyed_by_user):
        keys = {use: _created_key(use, shape, draft, fresh[use], history) for use in uses}
        is_named = _is_named_for_creating(tool, draft)
        if mostly(keys.values(), 0.3) or (is_named and not any(t.draft is draft for t in targets)):
            made = {u: history.around(u, draft, key).after for u in uses if (key := keys[u])}
            ids = [
                made.get(u, {}).get(draft.key[0], next(iter(fresh[u].values()), None)) for u in uses
            ]
            if has_fresh and len(draft.key) == 1:
                made = {
                    u: type(r := made.get(u, Partial()))(r | {draft.key[0]: one})
                    for u, one in zip(uses, ids, strict=True)
                }
            known = [record.get(draft.key[0]) for record in draft.records.values()]
            return _creation_in(
                uses, draft, made, [one for one in ids if one is not None] or known[:20]
            )
    # A new id inside the changed record belongs to a part of that record, not to a new one.
    changed = [
        sample for target in targets for sample in target.samples if sample.changed or sample.gone
    ]
    is_a_part = any(v in fresh[s.use].values() for s in changed for v in leaves(s.after))
    is_shown = mostly(not fresh[use].keys().isdisjoint(record) for use, record in shape.shown)
    if naming.suggests_delete(tool) or not (changed or _makes_what_it_shows(uses, fresh)):
        return None
    if has_fresh and (not changed or (naming.suggests_create(tool) and is_shown and not is_a_part)):
        return _creation_in_new_table(tool, uses, shape, fresh, tables)
    return None


def _is_handed_back(target: Target, shape: ResultShape) -> bool:
    """Return whether the replies are the very records that the calls named, as after an update."""
    draft = target.draft
    return (
        len(draft.fields) > 2
        and {*shape.fields} == {*draft.fields}
        and [*map(shape.echoes.get, target.arguments)] == draft.key
        and any(sample.before for sample in target.samples)
    )


def _is_named_for_creating(tool: str, draft: TableDraft) -> bool:
    is_about_it = naming.tool_subject(tool)[-1:] == naming.subject(draft.name)[-1:]
    return naming.suggests_create(tool) and is_about_it


def _message_rule(tool: str, tables: Tables) -> dict[str, Json]:
    """Return the rule of a tool that sends a text. Each message becomes a record."""
    about = naming.tool_subject(tool) if naming.mentions(tool, "send") else []
    draft = tables.add(tool, [], [], preferred=naming.table_name(["sent", *(about or ["message"])]))
    return {"creates": draft.name, "sets": {EVERY_FIELD: "$args"}}


def _makes_what_it_shows(uses: list[ToolUse], fresh: dict[ToolUse, dict[str, Json]]) -> bool:
    """Return whether the ids in the replies are of new records.

    A lookup also returns an id, but it returns the same one again, or much that it was not told.
    """
    ids = [dump_json([use.args, fresh[use]]) for use in uses if fresh[use]]

    def is_receipt(use: ToolUse) -> bool:
        told = [
            v for v in leaves(use.result) if v not in (None, True, "") and not naming.is_date(v)
        ]
        echoed = sum(as_text(value) in use.values for value in told)
        is_text = isinstance(use.result, str) and " " in use.result
        return reports_action(use) or (not is_text and len(told) - echoed <= max(echoed, 2) + 1)

    return len({*ids}) > len(ids) / 2 and mostly(map(is_receipt, uses))


def _fresh_ids(use: ToolUse) -> dict[str, Json]:
    """Return the new ids in a call's result, by the name of the field that holds each."""
    result, tool = _without_tracing(use.result), use.call.name
    if isinstance(result, dict):
        ids: dict[str, Json] = {}
        for place in places({"record": result}):
            name, value = place.name, place.value
            is_near = len(place.path) < 4 and all(isinstance(step, str) for step in place.path)
            is_id = naming.is_id_name(name) and type(value) in (str, int)
            if is_near and is_id and not (is_contact_field(name) or is_acknowledgement(value)):
                ids.setdefault(name, value)
        fresh = {
            n: v
            for n, v in ids.items()
            if use.introduces(v)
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
        if naming.looks_like_id(t) and use.introduces(t) and not use.was_shown(t)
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
    """Remove the ids of the request itself, which are also new on every call."""
    if not isinstance(value, dict):
        return value
    return {
        name: _without_tracing(part)
        for name, part in value.items()
        if not (naming.is_id_name(name) and not _TRACING.isdisjoint(naming.words(name)))
    }


def _created_key(
    use: ToolUse,
    shape: ResultShape,
    draft: TableDraft,
    fresh: dict[str, Json],
    history: WriteHistory,
) -> str | None:
    """Return the key of the record that a call added to this table, if it added one."""
    seen = [
        (at, s.key) for at, s in history.observations[use.conversation] if s.table == draft.name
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


def _creation_in(
    uses: list[ToolUse], draft: TableDraft, made: dict[ToolUse, Record], ids: list[Json] | None
) -> _Creation:
    """Learn the template of each field of the records that the calls added to a table."""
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
        template = learn_template(cases, name) if cases else next(iter(named), UNKNOWN)
        if ids and name == draft.key[0] and "args" not in as_text(template):
            template = placeholder(new_id_formula(ids) or "unknown")
        sets[literal(name)] = template
    return _Creation({"creates": draft.name, "sets": sets}, draft, made)


def _creation_in_new_table(
    tool: str,
    uses: list[ToolUse],
    shape: ResultShape,
    fresh: dict[ToolUse, dict[str, Json]],
    tables: Tables,
) -> _Creation:
    """Learn a create whose records no tool reads.

    Each is its arguments plus what the reply adds.
    """
    key = next(name for found in fresh.values() for name in found)
    made = {}
    for use in uses:
        shown = next((r for r in shape.records(use) if key in r), {})
        own = {
            name: value
            for name, value in shown.items()
            if (name == "status" and len(shown) > _MAX_RECEIPT_FIELDS)
            or (value is not True and not is_acknowledgement(value) and name != "message")
        }
        made[use] = {key: fresh[use].get(key)} | use.args | own
    draft = tables.add(tool, [key], usual_keys(list(made.values()), 1))
    draft.records |= {as_text(record[key]): record for record in made.values()}
    creation = _creation_in(
        uses, draft, made, [r[key] for r in made.values() if r[key] is not None]
    )
    creation.parts["sets"] = {EVERY_FIELD: "$args"} | {
        name: template
        for name, template in creation.parts["sets"].items()
        if template != f"$args.{name}" or not all(name in use.args for use in uses)
    }
    return creation


def _reply_template(cases: list[Case], draft: TableDraft, name: str) -> Json:
    """Learn the template of a write's reply, with `$record` wherever it holds the record itself."""
    if not mostly(isinstance(case.value, dict) for case in cases):
        return learn_template(cases, name)
    cases = [case for case in cases if isinstance(case.value, dict)]
    if mostly(_is_the_record(case, draft) for case in cases):
        return RECORD
    if not draft.fields or not any(isinstance(value, dict) for value in cases[0].value.values()):
        return learn_template(cases, name)
    return {
        literal(part): _reply_template(
            [replace(c, value=c.value[part]) for c in cases if part in c.value], draft, part
        )
        for part in usual_keys([case.value for case in cases])
    }


def _is_the_record(case: Case, draft: TableDraft) -> bool:
    record = case.scope["record"]
    return (
        bool(draft.fields)
        and {*draft.fields} <= case.value.keys() <= {*draft.fields, *record}
        and not any(
            isinstance(v, str) and is_acknowledgement(v) and not same(v, record.get(n))
            for n, v in case.value.items()
        )
        and not any(
            value is True and name not in draft.fields for name, value in case.value.items()
        )
    )
