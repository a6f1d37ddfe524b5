"""Finds the records that a write may be aimed at, and how they looked before and after it."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import permutations

from afterrun.model import naming
from afterrun.model.naming import holds_a_program
from afterrun.model.outcome import Record, RecordId
from afterrun.model.tool_status import found_nothing
from afterrun.model.values import Json, as_text, same
from afterrun.replay.simulators.records.expressions import MissingValue, Partial, path_expression
from afterrun.replay.simulators.records.learning.evidence import (
    Conversation,
    Evidence,
    ToolUse,
    arguments_of,
    evaluate_each,
    mostly,
)
from afterrun.replay.simulators.records.learning.tables import (
    ResultShape,
    TableDraft,
    is_acknowledgement,
)
from afterrun.replay.simulators.records.results import (
    USER_KEY,
    ObservedRecord,
    joined_key,
    keys_of,
    observed_records,
)
from afterrun.replay.simulators.records.rules import Rules, Writing


@dataclass
class WriteSample:
    """What was seen of one record just before a write and just after it."""

    use: ToolUse
    key: str
    before: Record
    """Like `after`, this is a Partial unless the whole record was seen."""
    after: Record
    gone: bool = False
    created: bool = False
    """Whether the record was seen to be missing before the call, and present after it."""
    not_found: bool = False
    """Whether a later read by key failed, which proves more than absence from a list."""

    @property
    def changed(self) -> list[str]:
        """Return the fields that are known to have changed."""
        both_whole = not isinstance(self.before, Partial) and not isinstance(self.after, Partial)
        return [
            name
            for name, value in self.after.items()
            if (not same(self.before[name], value) if name in self.before else both_whole)
        ]

    @property
    def scope(self) -> dict[str, Json]:
        return self.use.scope | {"record": self.before}


class WriteHistory:
    """Indexes every write and every observation of a record, by conversation."""

    def __init__(
        self, evidence: Evidence, readers: Rules, shapes: dict[str, ResultShape], writers: set[str]
    ) -> None:
        self._shapes = shapes
        self._seen: dict[tuple[Conversation, RecordId], dict[int, ObservedRecord | None]] = (
            defaultdict(dict)
        )
        self._writes: dict[tuple[Conversation, str | None], list[ToolUse]] = defaultdict(list)
        """Writes, indexed by each value that may start a key. None indexes all of them."""
        self._appeared: dict[tuple[Conversation, RecordId], list[tuple[int, int]]] = defaultdict(
            list
        )
        """The positions of two equal list calls, of which only the second showed the record."""
        self._untargeted: dict[Conversation, list[ToolUse]] = defaultdict(list)
        """The writes that may concern any record, because their arguments name none."""
        self.observations: dict[Conversation, list[tuple[int, ObservedRecord]]] = defaultdict(list)
        for conversation in evidence.conversations:
            for use in conversation.uses:
                rule = readers[use.call.name]
                if not use.refused and (use.call.name in writers or rule.is_empty):
                    self._add_write(use)
                for seen in observed_records(use.call, readers, use.scope):
                    own = readers.table(seen.table).fields
                    fields = {
                        n: v for n, v in seen.fields.items() if n in own or n not in rule.implied
                    }
                    self._seen[conversation, (seen.table, seen.key)][use.at] = replace(
                        seen, fields=fields
                    )
                    self.observations[conversation].append((use.at, seen))
                if rule.lists and not use.refused:
                    self._compare_lists(use, readers)
                if (
                    rule.reads
                    and found_nothing(use.call)
                    and all(name in use.args for name in rule.key)
                ):
                    key = joined_key([use.args[name] for name in rule.key])
                    self._seen[conversation, (rule.reads, key)][use.at] = None

    def _add_write(self, use: ToolUse) -> None:
        shown = [v for record in self._shapes[use.call.name].records(use) for v in record.values()]
        values = use.values | {as_text(v) for v in shown if type(v) in (str, int)}
        for start in {None, *(value.split("/")[0] for value in values)}:
            self._writes[use.conversation, start].append(use)
        if not use.args or holds_a_program(use.args):
            self._untargeted[use.conversation].append(use)

    def _compare_lists(self, use: ToolUse, readers: Rules) -> None:
        """Note the records that left or joined a list since the same call was last made.

        This applies only to a list that selects by ids alone, because such a list loses a record
        when it is deleted, not when it changes.
        """
        rule, conversation = readers[use.call.name], use.conversation
        by_ids = all(
            naming.is_id_name(name) or naming.looks_like_id(v) for name, v in use.args.items()
        )
        if rule.limit or rule.searches or not by_ids:
            return
        asked_before = {
            other.at
            for other in conversation.uses[: use.at]
            if (other.call.name, other.args) == (use.call.name, use.args)
        }
        for at, seen in self.observations[conversation] if asked_before else ():
            if at in asked_before:
                self._seen[conversation, (seen.table, seen.key)].setdefault(use.at, None)
            elif (
                at == use.at
                and max(asked_before) not in self._seen[conversation, (seen.table, seen.key)]
            ):
                self._appeared[conversation, (seen.table, seen.key)].append((max(asked_before), at))

    def around(
        self, use: ToolUse, draft: TableDraft, key: str, linked: bool = False
    ) -> WriteSample:
        """Return what was seen of a record between this write and its neighbouring writes.

        With `linked`, the record is only linked to the call's own, so the reply says nothing of it.
        """
        seen = self._seen.get((use.conversation, (draft.name, key)), {})
        is_addressed = {*key.split("/")} <= use.values or key in use.values
        writes = self._writes[use.conversation, key.split("/")[0] if is_addressed else None]
        if untargeted := self._untargeted[use.conversation]:
            writes = sorted({*writes, *untargeted}, key=lambda other: other.at)

        def is_about_it(other: ToolUse) -> bool:
            is_named = (
                {*key.split("/")} <= other.values or key in other.values or other in untargeted
            )
            return not is_addressed or is_named or bool(self._reply(other, draft, key))

        at = bisect_left(writes, use.at, key=lambda other: other.at)
        last = next(filter(is_about_it, reversed(writes[:at])), None)
        following = (other.at for other in writes[at:] if other is not use and is_about_it(other))
        end = next(following, len(use.conversation.uses))
        views = [self._reply(last, draft, key)] if last else []
        views += [
            _observed_fields(s)
            for at, s in seen.items()
            if s and (last.at if last else -1) < at < use.at
        ]
        before = _merged([view for view in views if view])
        later = [observed for at, observed in seen.items() if use.at < at < end]
        reply = None if linked else self._reply(use, draft, key, before)
        after = _merged([reply or Partial(), *(_observed_fields(s) for s in reversed(later) if s)])
        if (
            reply
            and not isinstance(reply, Partial)
            and not any(map(is_acknowledgement, reply.values()))
        ):
            after = reply
        earlier = [observed for at, observed in seen.items() if at < use.at]
        appeared = self._appeared.get((use.conversation, (draft.name, key)), [])
        created = earlier[-1:] == [None] or any(one < use.at < other for one, other in appeared)
        gone = bool(later) and not any(later)
        asked = [use.conversation.uses[at] for at in seen if use.at < at < end]
        not_found = gone and any(key in read.values and found_nothing(read.call) for read in asked)
        return WriteSample(use, key, before, after, gone, created and not before, not_found)

    def _reply(
        self, use: ToolUse, draft: TableDraft, key: str, before: Record | None = None
    ) -> Record | None:
        """Return what a write's own reply shows of a record, or None if it shows nothing."""
        shape = self._shapes[use.call.name]
        for record in shape.records(use):
            shown_key = [record[name] for name in draft.key if name in record]
            whole_key = [record.get(name, use.args.get(name)) for name in draft.key]
            if shown_key and None not in whole_key and joined_key(whole_key) != key:
                continue
            if (
                draft.fields
                and record.keys() >= {*draft.fields}
                and not _is_status_reply(record, before)
            ):
                return record
            if before is None or _has_its_own_id(record, use, draft):
                continue
            if "id" in record.keys() & before.keys() and not same(record["id"], before["id"]):
                continue  # a record of another kind, such as a new comment on this one
            if not shown_key and _is_of_another_argument(record, use, draft, key):
                continue
            named = {
                f: v
                for name, v in record.items()
                for f in draft.fields
                if naming.same_field(name, f)
            }
            if len(record) > len(named) + 6:  # a record of another kind
                continue
            return Partial(
                {f: v for f, v in named.items() if not is_acknowledgement(v) or type(v) is int}
            )
        return None


def _is_status_reply(record: Record, before: Record | None) -> bool:
    """Return whether a reply reports on the call, as `{"status": "updated"}` does.

    That holds even if the record has a field `status` too.
    """
    return (
        any(
            isinstance(value, str)
            and is_acknowledgement(value)
            and not same(value, (before or {}).get(name))
            for name, value in record.items()
        )
        and before is not None
    )


def _has_its_own_id(record: Record, use: ToolUse, draft: TableDraft) -> bool:
    """Return whether a reply is a receipt, whose `status` or `amount` is not the record's."""
    return any(
        naming.is_id_name(name)
        and name not in draft.fields
        and "request" not in name.lower()
        and use.introduces(as_text(value))
        for name, value in record.items()
    ) and any(naming.is_status(name) for name in record)


def _is_of_another_argument(record: Record, use: ToolUse, draft: TableDraft, key: str) -> bool:
    """Return whether a reply shows a record that another argument names.

    For example, the reply to `suspend_line(customer_id, line_id)` shows the line, not the customer.
    """
    name, value = next(iter(record.items()), ("", None))
    is_other = naming.is_id_name(name) and name not in draft.fields and as_text(value) != key
    return is_other and as_text(value) in use.values and len(record) > len(use.args) + 1


def _observed_fields(observed: ObservedRecord) -> Record:
    return observed.fields if observed.whole else Partial(observed.fields)


def _merged(views: list[Record]) -> Record:
    merged = {name: value for view in views for name, value in view.items()}
    return Partial(merged) if all(isinstance(view, Partial) for view in views) else merged


@dataclass
class Target:
    """A table that a tool may write to, and how its calls select the records."""

    draft: TableDraft
    address: dict[str, Json]
    """The rule's `key`, or its `where`."""
    arguments: list[str]
    """The arguments that select the record."""
    samples: list[WriteSample]

    @property
    def seen_changed(self) -> int:
        """Count the samples in which the record changed or was gone."""
        return sum(bool(sample.changed or sample.gone) for sample in self.samples)

    @property
    def seen_after(self) -> int:
        """Count the samples in which the record was seen before the call, and most of it after."""
        most = 0.7 * len(self.draft.fields) or math.inf
        return sum(
            bool(s.before) and (not isinstance(s.after, Partial) or len(s.after) > max(most, 3))
            for s in self.samples
        )

    def owns(self, other: "Target") -> bool:
        return self.ownership_check(other) is not None

    def ownership_check(self, other: "Target") -> str | None:
        """Return the condition under which the other record does not belong to this one.

        It belongs if it names this record or is listed in it, as a bill does with its customer. The
        result is None unless it belonged in every call.
        """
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
        scopes = [
            s.scope | {"lookup": _constant_lookup(seen.get(s.use, Partial()))}
            for s in other.samples
        ]
        return next((c for c in conditions if {*evaluate_each(c, scopes)} == {False}), None)


def _constant_lookup(record: Record) -> Callable[[str, Json], Record]:
    return lambda table, key: record


def targets_of(
    tool: str, uses: list[ToolUse], drafts: list[TableDraft], history: WriteHistory
) -> list[Target]:
    """Return the records that a tool may write to, the likeliest first."""
    found = []
    for draft in drafts:
        for key in _candidate_keys(tool, uses, draft):
            samples = write_samples(uses, draft, key, history)
            found.append(Target(draft, {"key": key}, [n for n in key if n != USER_KEY], samples))
        if not any(target.draft is draft and target.arguments for target in found):
            found += _targets_by_other_field(uses, draft, history)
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


def write_samples(
    uses: list[ToolUse],
    draft: TableDraft,
    key: list[str],
    history: WriteHistory,
    scopes: dict[ToolUse, Json] | None = None,
) -> list[WriteSample]:
    """Return a sample for each record that each call names with this key."""
    samples = []
    for use in uses:
        with suppress(MissingValue):
            keys = keys_of(
                Writing.model_construct(key=key), use.scope | (scopes or {}).get(use, {})
            )
            samples += [history.around(use, draft, one, linked=scopes is not None) for one in keys]
    return samples


def _candidate_keys(tool: str, uses: list[ToolUse], draft: TableDraft) -> Iterator[list[str]]:
    """Yield the lists of arguments that may give a key of this table."""
    if draft.is_keyed_by_user or (
        len(draft.key) == 1
        and mostly(u.conversation.context.caller.get("user_id") in draft.records for u in uses)
    ):
        yield [USER_KEY]
    if draft.is_keyed_by_user or not draft.key:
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
        # Different tables can share ids, so equal small numbers do not outweigh a name.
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


def _targets_by_other_field(
    uses: list[ToolUse], draft: TableDraft, history: WriteHistory
) -> Iterator[Target]:
    """Yield targets selected by a field that is not the key.

    For example, a customer may be read by id and updated by email.
    """
    for name in arguments_of(uses):
        if not all(naming.looks_like_id(use.args.get(name)) for use in uses):
            continue
        for field in (f for f in draft.fields if naming.is_id_name(f) and f not in draft.key):
            samples = []
            for use in uses:
                keys = {
                    seen.key
                    for at, seen in history.observations[use.conversation]
                    if seen.table == draft.name
                    and at < use.at
                    and as_text(seen.fields.get(field)) == as_text(use.args[name])
                }
                samples += [history.around(use, draft, key) for key in keys if len(keys) == 1]
            values = [record.get(field) for record in draft.records.values()]
            is_unique = len(set(map(as_text, values))) == len(values)
            if is_unique and 2 * len(samples) >= len(uses):
                condition = (
                    f"{path_expression('record', [field])} == {path_expression('args', [name])}"
                )
                yield Target(draft, {"where": [condition]}, [name], samples)
