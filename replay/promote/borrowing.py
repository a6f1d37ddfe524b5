"""Adds to a seed the records that its conversation links to, from the traces nearest in time."""

from collections.abc import Callable

from afterrun.model.outcome import Record, RecordId, may_be_same
from afterrun.model.tool_status import is_accepted
from afterrun.model.transcript import ToolCall, Transcript
from afterrun.model.values import as_text, dump_json, leaves, same
from afterrun.replay.promote.fields import is_about_people
from afterrun.replay.promote.gathered import Gathered
from afterrun.replay.promote.lenders import Lender, nearest_first
from afterrun.replay.promote.references import References
from afterrun.replay.simulators.records.following import has_unknown_effect, may_have_written
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.ranking import best_first
from afterrun.replay.simulators.records.recordings import PossibleWrite
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.scope import given, scope_of
from afterrun.replay.simulators.records.sightings import sightings
from afterrun.replay.simulators.records.state import Seed

LINKS_FOLLOWED = 3
MOST_RECORDS = 100
MOST_BYTES = 64 * 1024
_PASSAGES = 8

Nearby = Callable[[Transcript, list[str], list[str]], list[Transcript]]
"""The transcripts nearest to one that mention any of these values, or use any of these tools."""


class Borrower:
    """For the tasks of one command, which may share their lenders."""

    def __init__(self, rules: Rules, nearby: Nearby) -> None:
        self._rules = rules
        self._nearby = nearby
        self._lenders: dict[str, Lender] = {}

    def extend(self, gathered: Gathered, source: Transcript) -> None:
        loan = _Loan(gathered, source)
        needing_no_id = [
            name
            for name, rule in self._rules.tools.items()
            if rule.searches
            or rule.per_user
            or (rule.reads and self._rules.table(rule.reads).per_user)
        ]
        asked = set(loan.references.values)
        loan.meet(self._find(source, asked, needing_no_id))
        loan.take_named()
        for _ in range(LINKS_FOLLOWED):
            wanted = loan.references.linked_and_lacking()
            values = {key.split("/")[0] for _, key in wanted} - asked
            asked |= values
            loan.meet(self._find(source, values, []))
            loan.take(lambda found, record, wanted=wanted: found in wanted)
        loan.take_passages()

    def _find(self, source: Transcript, values: set[str], tools: list[str]) -> list[Lender]:
        found = self._nearby(source, sorted(values), tools) if values or tools else []
        return [self._lenders.setdefault(one.id, Lender(one, self._rules)) for one in found]


def borrow_recordings(gathered: Gathered, source: Transcript, lenders: list[Lender]) -> None:
    """Add the recordings that a task would borrow, had its conversation not made those calls."""
    loan = _Loan(gathered, source)
    loan.meet(lenders)
    loan.take_recordings(besides=[])


class _Loan:
    def __init__(self, gathered: Gathered, source: Transcript) -> None:
        self._gathered, self._source, self._rules = gathered, source, gathered.rules
        self._said = Conversation.of(source).said
        self._effects = gathered.effects()
        self._lenders: list[Lender] = []
        self._bytes = self._records = 0
        self.references = References(gathered, self._said)

    def meet(self, lenders: list[Lender]) -> None:
        once = {one.transcript.id: one for one in self._lenders + lenders}
        # What a later trace saw may be the doing of a call of ours whose effect is unknown.
        is_opaque = any(has_unknown_effect(call, self._rules) for call in self._gathered.calls)
        later = {name for name, one in once.items() if (one.seconds_after(self._source) or 0) > 0}
        usable = [one for name, one in once.items() if not (is_opaque and name in later)]
        self._lenders = nearest_first(usable, self._source)

    def take(self, is_wanted: Callable[..., bool]) -> None:
        gone = {found for found, effect in self._effects.items() if effect.before is None}
        for lender in self._lenders:
            seed, deleted = lender.as_seen_from(self._source)
            gone |= deleted
            for table, key in seed:
                if (table, key) not in gone and is_wanted((table, key), seed.tables[table][key]):
                    self._borrow((table, key), seed, lender)

    def take_named(self) -> None:
        self.take(self.references.names)
        self.take_recordings(besides=self._gathered.calls)

    def take_recordings(self, besides: list[ToolCall]) -> None:
        for lender in self._lenders:
            for call in lender.conversation.calls:
                if self._rules.may_write(call):
                    break  # what follows is of another state
                if self._fits_here(call, lender, besides + self._gathered.recordings):
                    self._borrow_recording(call, lender)

    def take_passages(self) -> None:
        """A fixed agent may look things up that the broken one never did."""
        rules = self._rules
        queries = [
            as_text(call.arguments) for call in self._gathered.calls if rules[call.name].searches
        ]
        searched = {
            rule.table for rule in rules.tools.values() if rule.searches and not rule.per_user
        }
        written = {rule.written_table for rule in rules.tools.values()}
        for table in sorted(filter(None, searched - written)):
            if rules.table(table).links or is_about_people(table, rules.table(table).fields):
                continue
            holders = {
                key: one
                for one in reversed(self._lenders)
                for key in one.at_its_start.tables.get(table, {})
            }
            texts = {
                key: as_text([*leaves(one.at_its_start.tables[table][key])])
                for key, one in holders.items()
            }
            for key in best_first(" ".join([self._said, *queries]), texts)[:_PASSAGES]:
                self._borrow((table, key), holders[key].at_its_start, holders[key])

    def _borrow(self, found: RecordId, seed: Seed, lender: Lender) -> bool:
        """Says whether the seed now has the record."""
        table, key = found
        if self._rules.table(table).per_user and not lender.has_user_of(self._source):
            return False
        record = self._not_our_doing(found, seed.tables[table][key], lender)
        whole = found not in seed.partial and len(record) == len(seed.tables[table][key])
        size = len(dump_json(record))
        is_full = self._records >= MOST_RECORDS or self._bytes + size > MOST_BYTES
        if is_full and found not in self._gathered.seed:
            self._gathered.left_out.add(found)
            return False
        if self._gathered.add(found, record, whole, lender.transcript.id):
            self._records, self._bytes = self._records + 1, self._bytes + size
        return True

    def _not_our_doing(self, found: RecordId, record: Record, lender: Lender) -> Record:
        """A later trace sees what this conversation wrote. One of unknown time that saw another
        value is taken to be earlier."""
        effect = self._effects.get(found)
        if effect is None or lender.is_before(self._source):
            return record
        written = {name for touch in effect.touches for name in touch.fields}
        is_timeless, after = lender.seconds_after(self._source) is None, effect.after or {}
        return {
            name: value
            for name, value in record.items()
            if name not in written or (is_timeless and not may_be_same(after.get(name), value))
        }

    def _fits_here(self, call: ToolCall, lender: Lender, known: list[ToolCall]) -> bool:
        """Whether it asks about this conversation's own ids or user, and no rule can answer it."""
        rule, values = self._rules[call.name], list(leaves(given(call.arguments)))
        if rule.reads or (rule.touches and rule.has_reply) or not is_accepted(call):
            return False
        is_for_anyone = bool(values) and not rule.per_user
        return (
            all(map(self.references.is_own_id, values))
            and (is_for_anyone or lender.has_user_of(self._source))
            and not any(same([c.name, c.arguments], [call.name, call.arguments]) for c in known)
        )

    def _borrow_recording(self, call: ToolCall, lender: Lender) -> None:
        """Unless whichever of the two came first wrote something."""
        first = (
            lender.conversation.calls if lender.is_before(self._source) else self._gathered.calls
        )
        table = self._rules[call.name].table
        writes = [
            PossibleWrite.of(c, self._rules) for c in first if may_have_written(c, self._rules)
        ]
        if any(table is None or {None, table} & {w.table, *w.other_tables} for w in writes):
            return
        seed, _ = lender.as_seen_from(self._source)
        shown = sightings(
            call, self._rules, scope_of(given(call.arguments), self._gathered.setting)
        )
        found = [(seen.table, seen.key) for seen in shown]
        if all(one in seed and self._borrow(one, seed, lender) for one in found):
            self._gathered.recordings.append(call)
