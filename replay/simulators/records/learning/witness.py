"""What was seen of a record just before a write and just after it."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, replace

from afterrun.model import naming
from afterrun.model.naming import holds_a_program
from afterrun.model.outcome import Record, RecordId
from afterrun.model.tool_status import found_nothing
from afterrun.model.values import Json, as_text, same
from afterrun.replay.simulators.records.expressions import Partial
from afterrun.replay.simulators.records.learning.evidence import Conversation, Evidence, Use
from afterrun.replay.simulators.records.learning.shapes import Shape, is_acknowledgement
from afterrun.replay.simulators.records.learning.tables import Draft
from afterrun.replay.simulators.records.results import ObservedRecord, joined_key, observed_records
from afterrun.replay.simulators.records.rules import Rules


@dataclass
class Sample:
    use: Use
    key: str
    before: Record
    """Partial unless it was seen whole. So is `after`."""
    after: Record
    gone: bool = False
    born: bool = False
    """The record was seen to be missing before the call, and to be there after it."""
    not_found: bool = False
    """It was asked for by its key afterwards, and was not just missing from a list."""

    @property
    def changed(self) -> list[str]:
        both_whole = not isinstance(self.before, Partial) and not isinstance(self.after, Partial)
        return [
            name
            for name, value in self.after.items()
            if (not same(self.before[name], value) if name in self.before else both_whole)
        ]

    @property
    def scope(self) -> dict[str, Json]:
        return self.use.scope | {"record": self.before}


class Witness:
    def __init__(
        self, evidence: Evidence, readers: Rules, shapes: dict[str, Shape], writers: set[str]
    ) -> None:
        self._shapes = shapes
        self._seen: dict[tuple[Conversation, RecordId], dict[int, ObservedRecord | None]] = (
            defaultdict(dict)
        )
        self._writes: dict[tuple[Conversation, str | None], list[Use]] = defaultdict(list)
        """Under each value that may be the start of a key, and all of them under None."""
        self._lacked: dict[tuple[Conversation, RecordId], list[tuple[int, int]]] = defaultdict(list)
        """The places of two equal lists, of which only the second had the record."""
        self._unaimed: dict[Conversation, list[Use]] = defaultdict(list)
        """The writes that can be about any record, since their arguments name none."""
        self.in_conversation: dict[Conversation, list[tuple[int, ObservedRecord]]] = defaultdict(
            list
        )
        for conversation in evidence.conversations:
            for use in conversation.uses:
                rule = readers[use.call.name]
                if not use.refused and (use.call.name in writers or rule.is_empty):
                    self._note_write(use)
                for seen in observed_records(use.call, readers, use.scope):
                    own = readers.table(seen.table).fields
                    fields = {
                        n: v for n, v in seen.fields.items() if n in own or n not in rule.implied
                    }
                    self._seen[conversation, (seen.table, seen.key)][use.at] = replace(
                        seen, fields=fields
                    )
                    self.in_conversation[conversation].append((use.at, seen))
                if rule.lists and not use.refused:
                    self._note_those_gone(use, readers)
                if (
                    rule.reads
                    and found_nothing(use.call)
                    and all(name in use.args for name in rule.key)
                ):
                    key = joined_key([use.args[name] for name in rule.key])
                    self._seen[conversation, (rule.reads, key)][use.at] = None

    def _note_write(self, use: Use) -> None:
        shown = [v for record in self._shapes[use.call.name].records(use) for v in record.values()]
        values = use.values | {as_text(v) for v in shown if type(v) in (str, int)}
        for start in {None, *(value.split("/")[0] for value in values)}:
            self._writes[use.conversation, start].append(use)
        if not use.args or holds_a_program(use.args):
            self._unaimed[use.conversation].append(use)

    def _note_those_gone(self, use: Use, readers: Rules) -> None:
        """A list that asks only by ids loses a record when it is deleted, not when it changes."""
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
        for at, seen in self.in_conversation[conversation] if asked_before else ():
            if at in asked_before:
                self._seen[conversation, (seen.table, seen.key)].setdefault(use.at, None)
            elif (
                at == use.at
                and max(asked_before) not in self._seen[conversation, (seen.table, seen.key)]
            ):
                self._lacked[conversation, (seen.table, seen.key)].append((max(asked_before), at))

    def around(self, use: Use, draft: Draft, key: str, linked: bool = False) -> Sample:
        """A reply tells nothing of a record that is only `linked` to the call's own."""
        seen = self._seen.get((use.conversation, (draft.name, key)), {})
        is_addressed = {*key.split("/")} <= use.values or key in use.values
        writes = self._writes[use.conversation, key.split("/")[0] if is_addressed else None]
        if unaimed := self._unaimed[use.conversation]:
            writes = sorted({*writes, *unaimed}, key=lambda other: other.at)

        def is_about_it(other: Use) -> bool:
            is_named = {*key.split("/")} <= other.values or key in other.values or other in unaimed
            return not is_addressed or is_named or bool(self._reply(other, draft, key))

        at = bisect_left(writes, use.at, key=lambda other: other.at)
        last = next(filter(is_about_it, reversed(writes[:at])), None)
        following = (other.at for other in writes[at:] if other is not use and is_about_it(other))
        end = next(following, len(use.conversation.uses))
        views = [self._reply(last, draft, key)] if last else []
        views += [
            _view(s) for at, s in seen.items() if s and (last.at if last else -1) < at < use.at
        ]
        before = _merged([view for view in views if view])
        later = [sighting for at, sighting in seen.items() if use.at < at < end]
        reply = None if linked else self._reply(use, draft, key, before)
        after = _merged([reply or Partial(), *(_view(s) for s in reversed(later) if s)])
        if (
            reply
            and not isinstance(reply, Partial)
            and not any(map(is_acknowledgement, reply.values()))
        ):
            after = reply
        earlier = [sighting for at, sighting in seen.items() if at < use.at]
        lacked = self._lacked.get((use.conversation, (draft.name, key)), [])
        born = earlier[-1:] == [None] or any(one < use.at < other for one, other in lacked)
        gone = bool(later) and not any(later)
        asked = [use.conversation.uses[at] for at in seen if use.at < at < end]
        not_found = gone and any(key in read.values and found_nothing(read.call) for read in asked)
        return Sample(use, key, before, after, gone, born and not before, not_found)

    def _reply(
        self, use: Use, draft: Draft, key: str, before: Record | None = None
    ) -> Record | None:
        """What a write's own reply shows of a record."""
        shape = self._shapes[use.call.name]
        for record in shape.records(use):
            shown_key = [record[name] for name in draft.key if name in record]
            if shown_key and len(shown_key) == len(draft.key) and joined_key(shown_key) != key:
                continue
            if (
                draft.fields
                and record.keys() >= {*draft.fields}
                and not _speaks_of_the_call(record, before)
            ):
                return record
            if before is None or _has_its_own_id(record, use, draft):
                continue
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


def _speaks_of_the_call(record: Record, before: Record | None) -> bool:
    """`{"status": "updated"}` does, even if the record has a status too."""
    return (
        any(
            isinstance(value, str)
            and is_acknowledgement(value)
            and not same(value, (before or {}).get(name))
            for name, value in record.items()
        )
        and before is not None
    )


def _has_its_own_id(record: Record, use: Use, draft: Draft) -> bool:
    """Then it is a receipt, and its `status` or `amount` is not the record's."""
    return any(
        naming.is_id_name(name)
        and name not in draft.fields
        and "request" not in name.lower()
        and use.brings(as_text(value))
        for name, value in record.items()
    ) and any(naming.is_status(name) for name in record)


def _is_of_another_argument(record: Record, use: Use, draft: Draft, key: str) -> bool:
    """As the line is, in the reply to `suspend_line(customer_id, line_id)`."""
    name, value = next(iter(record.items()), ("", None))
    is_other = naming.is_id_name(name) and name not in draft.fields and as_text(value) != key
    return is_other and as_text(value) in use.values and len(record) > len(use.args) + 1


def _view(sighting: ObservedRecord) -> Record:
    return sighting.fields if sighting.whole else Partial(sighting.fields)


def _merged(views: list[Record]) -> Record:
    merged = {name: value for view in views for name, value in view.items()}
    return Partial(merged) if all(isinstance(view, Partial) for view in views) else merged
