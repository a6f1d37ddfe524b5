"""Builds a task's seed, which is the state of the records before the agent acted.

The seed starts with what the conversation itself saw. It then borrows the records that the
conversation refers to from the traces nearest in time, and takes what a person adds with
`--seed-from`, with `--set` or by answering questions.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from afterrun.errors import AfterrunError, suggest
from afterrun.model import naming
from afterrun.model.outcome import Effects, Record, RecordId, may_be_same
from afterrun.model.tool_status import is_accepted
from afterrun.model.transcript import ToolCall, Transcript
from afterrun.model.values import Json, as_text, dump_json, leaves, same
from afterrun.project.yaml_files import Location, YamlFile
from afterrun.replay.promote.anonymise.fields import is_about_people
from afterrun.replay.promote.searches import SearchChooser
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.expressions import MissingValue
from afterrun.replay.simulators.records.gaps import bare_key
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.queries import rank_passages
from afterrun.replay.simulators.records.recordings import (
    PossibleWrite,
    final_records,
    has_unknown_effect,
    may_have_written,
    recover_seed,
)
from afterrun.replay.simulators.records.results import (
    given_arguments,
    key_of_record,
    mark_statuses,
    observed_records,
    scope_of,
)
from afterrun.replay.simulators.records.rules import Rules, Table
from afterrun.replay.simulators.records.series import Stretch
from afterrun.replay.simulators.records.state import Seed
from afterrun.replay.simulators.records.translation import real_of
from afterrun.replay.validate.expectations import parse_assignment, settable_fields, typed_like
from afterrun.replay.validate.playback import effects_of

_LINK_DEPTH = 3
MAX_BORROWED_RECORDS = 100
MAX_BORROWED_BYTES = 64 * 1024
_MAX_PASSAGES = 8
_MAX_SEARCHES = 30
_MAX_TOKENS = 200
# A shorter number, such as a house number, too often equals the key of an unrelated record.
_MIN_ID_DIGITS = 6
_NUMBER_AFTER_A_NOUN = re.compile(r"([^\W\d]+)\W{1,3}(?:(?:id|no|number|is)\W{1,3}){0,2}(\d+)\b")
_MANUAL_SOURCE = "promote --set"

FindNearby = Callable[[Transcript, list[str], list[str]], list[Transcript]]
"""Finds the transcripts nearest in time that mention any of the values or use any of the tools."""
Ask = Callable[[str], str]
"""Asks a person for the value at a path. An empty answer leaves it unknown."""


@dataclass
class SeedBuilder:
    """A seed that is being built, with a note of where each added record came from."""

    seed: Seed
    rules: Rules
    context: CallContext
    calls: list[ToolCall]
    """The calls that the promoted conversation made after the task's start, as plain calls."""
    other_seeds: dict[str, Json] = field(default_factory=dict)
    """The seeds of the simulators other than records, which are neither borrowed nor edited."""
    borrowed: dict[str, list[str]] = field(default_factory=dict)
    """The paths of the added records, by the transcript, file or flag that supplied them."""
    recordings: list[ToolCall] = field(default_factory=list)
    by_hand: list[RecordId] = field(default_factory=list)
    """The records that a person added to."""
    left_out: set[RecordId] = field(default_factory=set)
    """The records that were wanted, but exceeded the limits on borrowing."""

    def __post_init__(self) -> None:
        self.calls = self.rules.plain(self.calls)

    @property
    def real_recordings(self) -> list[ToolCall]:
        return list({id(real): real for real in map(real_of, self.recordings)}.values())

    def add(self, found: RecordId, record: Record, whole: bool, source: str) -> bool:
        """Add a record, or complete a partial one, and return whether the seed grew.

        Values that the seed already holds are kept. `whole` says that the record lacks no field.
        """
        table, key = found
        is_new = found not in self.seed
        if not is_new and found not in self.seed.partial:
            return False
        known = self.seed.tables.setdefault(table, {}).get(key, {})
        merged = self.seed.tables[table][key] = record | known
        expected = self.rules.table(table).fields
        is_whole = whole or (bool(expected) and merged.keys() >= {*expected})
        (self.seed.partial.discard if is_whole else self.seed.partial.add)(found)
        has_grown = is_new or len(merged) > len(known)
        if has_grown and f"{table}.{key}" not in self.borrowed.setdefault(source, []):
            self.borrowed[source].append(f"{table}.{key}")
        return has_grown

    def add_all(self, seed: Seed, source: str) -> None:
        for table, key in seed:
            self.add(
                (table, key), seed.tables[table][key], (table, key) not in seed.partial, source
            )

    def effects(self) -> Effects:
        """Return what the conversation did to each record."""
        return effects_of(self.calls, self.seed, self.rules, self.context)


@dataclass
class RecordSource:
    """Another transcript, from which a task can borrow records and recordings."""

    transcript: Transcript
    rules: Rules

    @cached_property
    def conversation(self) -> Conversation:
        conversation = Conversation.of(self.transcript)
        mark_statuses([conversation.calls], self.rules)
        return replace(conversation, calls=self.rules.plain(conversation.calls))

    @cached_property
    def seed_at_start(self) -> Seed:
        return recover_seed([], self.conversation.calls, self.rules, self.conversation.context)

    @cached_property
    def writes(self) -> list[ToolCall]:
        return [call for call in self.conversation.calls if may_have_written(call, self.rules)]

    @cached_property
    def searches(self) -> list[tuple[ToolCall, dict[str, Record]]]:
        """The calls of `shared` tools before any write, each with the records that it found."""
        found = []
        for call in self.conversation.calls:
            if self.rules.may_write(real_of(call)):
                break
            if self.rules[call.name].shared:
                scope = scope_of(given_arguments(call.arguments), self.conversation.context)
                shown = observed_records(call, self.rules, scope)
                found.append((call, {seen.key: seen.fields for seen in shown}))
        return found

    @cached_property
    def _records_at_end(self) -> tuple[Seed, set[RecordId]]:
        return final_records(self.conversation.calls, self.rules, self.conversation.context)

    def records_nearest_to(self, promoted: Transcript) -> tuple[Seed, set[RecordId]]:
        """Return the records as they were nearest in time to `promoted`, and the deleted ones.

        That is the final state of an earlier transcript, and the first state of any other.
        """
        return self._records_at_end if self.is_before(promoted) else (self.seed_at_start, set())

    def seconds_after(self, promoted: Transcript) -> float | None:
        """Return how much later than `promoted` this one began, or None if a time is unknown."""
        own, other = self.transcript.started_at, promoted.started_at
        return (own - other).total_seconds() if own and other else None

    def is_before(self, promoted: Transcript) -> bool:
        return (self.seconds_after(promoted) or 0) < 0

    def has_same_user(self, promoted: Transcript) -> bool:
        return bool(promoted.user_id) and self.transcript.user_id == promoted.user_id


class Borrower:
    """Borrows records for the tasks of one command, and reads each source only once."""

    def __init__(self, rules: Rules, nearby: FindNearby) -> None:
        self._rules = rules
        self._nearby = nearby
        self._sources: dict[str, RecordSource] = {}

    def extend(self, builder: SeedBuilder, promoted: Transcript) -> None:
        """Add the records that the conversation refers to, and those that they link to."""
        borrowing = _Borrowing(builder, promoted)
        needing_no_id = [
            self._rules.real_tool(name)
            for name, rule in self._rules.tools.items()
            if rule.searches
            or rule.shared
            or rule.per_user
            or (rule.reads and self._rules.table(rule.reads).per_user)
        ]
        asked = set(borrowing.references.values)
        borrowing.add_sources(self._find(promoted, asked, needing_no_id))
        borrowing.borrow_named()
        for _ in range(_LINK_DEPTH):
            wanted = borrowing.references.missing_links()
            values = {key.split("/")[0] for _, key in wanted} - asked
            asked |= values
            borrowing.add_sources(self._find(promoted, values, []))
            borrowing.borrow_records(lambda found, record, wanted=wanted: found in wanted)
        borrowing.borrow_passages()
        borrowing.borrow_searches(borrowing.sources, besides=builder.calls)

    def _find(self, promoted: Transcript, values: set[str], tools: list[str]) -> list[RecordSource]:
        found = self._nearby(promoted, sorted(values), tools) if values or tools else []
        return [self._sources.setdefault(one.id, RecordSource(one, self._rules)) for one in found]


def borrow_recordings(
    builder: SeedBuilder,
    promoted: Transcript,
    sources: list[RecordSource],
    searching: list[RecordSource],
) -> None:
    """Add the recordings that a task would borrow, had its conversation not made those calls.

    `searching` are the nearest transcripts that call a `shared` tool.
    """
    borrowing = _Borrowing(builder, promoted)
    borrowing.add_sources(sources)
    borrowing.borrow_recordings(besides=[])
    borrowing.borrow_searches(_nearest_first(searching, promoted), besides=[])


class _Borrowing:
    """The borrowing for one task, which keeps to the limits on records and bytes."""

    def __init__(self, builder: SeedBuilder, promoted: Transcript) -> None:
        self._builder, self._promoted, self._rules = builder, promoted, builder.rules
        self._said = Conversation.of(promoted).user_text
        self._effects = builder.effects()
        self.sources: list[RecordSource] = []
        self._bytes = self._records = self._searches = 0
        self.references = _References(builder, self._said)

    def add_sources(self, sources: list[RecordSource]) -> None:
        once = {one.transcript.id: one for one in self.sources + sources}
        # A later trace may show the effect of one of our calls that no rule explains.
        has_unknown_write = any(
            has_unknown_effect(call, self._rules) for call in self._builder.calls
        )
        later = {name for name, one in once.items() if (one.seconds_after(self._promoted) or 0) > 0}
        usable = [one for name, one in once.items() if not (has_unknown_write and name in later)]
        self.sources = _nearest_first(usable, self._promoted)

    def borrow_records(self, is_wanted: Callable[..., bool]) -> None:
        """Borrow each wanted record from the nearest source that shows it.

        Records that the conversation created, or that a nearer source deleted, are skipped.
        """
        gone = {found for found, effect in self._effects.items() if effect.before is None}
        for source in self.sources:
            seed, deleted = source.records_nearest_to(self._promoted)
            gone |= deleted
            for table, key in seed:
                if (table, key) not in gone and is_wanted((table, key), seed.tables[table][key]):
                    self._borrow((table, key), seed, source)

    def borrow_named(self) -> None:
        self.borrow_records(self.references.refers_to)
        self.borrow_recordings(besides=self._builder.calls)

    def borrow_recordings(self, besides: list[ToolCall]) -> None:
        for source in self.sources:
            for call in source.conversation.calls:
                if self._rules.may_write(call):
                    break  # Later calls saw a changed state.
                if self._is_usable_recording(call, source, besides + self._builder.recordings):
                    self._borrow_recording(call, source)

    def borrow_searches(self, sources: list[RecordSource], besides: list[ToolCall]) -> None:
        """Borrow the likeliest searches of shared data, with their records, while there is room."""
        builder = self._builder
        chooser = SearchChooser(self._rules, self._said, builder.calls)
        seen_by: dict[RecordId, set[str]] = defaultdict(set)
        for source in sources:
            for record in source.seed_at_start:
                seen_by[record].add(source.conversation.user)
        # A record that only one other user saw may be private, even in a shared table.
        own = Conversation.of(self._promoted).user
        private = {
            record
            for record, users in seen_by.items()
            if len(users) == 1 and own not in users
            if record not in builder.seed
        }
        ranked = [
            (rank, call, found, source)
            for source in sources
            for call, found in source.searches
            if (rank := chooser.rank(call, found)) and not self._is_outdated(call, source)
        ]
        for _, call, found, source in sorted(ranked, key=lambda one: one[0]):
            table = self._rules[call.name].table or ""
            new = [record for key, record in found.items() if (table, key) not in builder.seed]
            size = len(dump_json([call.arguments, call.result]))
            if (
                self._records + len(new) <= MAX_BORROWED_RECORDS
                and self._bytes + size + len(dump_json(new)) <= MAX_BORROWED_BYTES
                and self._searches < _MAX_SEARCHES
                and private.isdisjoint((table, key) for key in found)
                and chooser.adds_to(call, besides + builder.recordings)
                and chooser.fits_seed(call, found, builder.seed, self._effects)
                and self._borrow_shown([(table, key) for key in found], source)
            ):
                builder.recordings.append(call)
                self._bytes, self._searches = self._bytes + size, self._searches + 1

    def _is_outdated(self, call: ToolCall, source: RecordSource) -> bool:
        """Return whether a search's answer has plainly changed between its trace and this one."""
        rule = self._rules[call.name]
        if rule.series:  # the values of a day are not final until it is over
            days = {str(one.started_at)[:10] for one in (source.transcript, self._promoted)}
            asked = Stretch.read(call, rule.series)
            return asked is None or (len(days) > 1 and asked.stop > min(days))
        writes = (PossibleWrite.of(c, self._rules) for c in source.writes)
        return source.is_before(self._promoted) and any(
            {None, rule.table} & {one.table, *one.other_tables} for one in writes
        )

    def _borrow_shown(self, found: list[RecordId], source: RecordSource) -> bool:
        seed, _ = source.records_nearest_to(self._promoted)
        return all(one in seed and self._borrow(one, seed, source) for one in found)

    def borrow_passages(self) -> None:
        """Borrow the passages of searchable, read-only tables that best match the conversation.

        A fixed agent may look things up that the broken one never did.
        """
        rules = self._rules
        queries = [
            as_text(call.arguments) for call in self._builder.calls if rules[call.name].searches
        ]
        searched = {
            rule.table for rule in rules.tools.values() if rule.searches and not rule.per_user
        }
        written = {rule.written_table for rule in rules.tools.values()}
        for table in sorted(filter(None, searched - written)):
            if rules.table(table).links or is_about_people(table, rules.table(table).fields):
                continue
            source_by_key = {
                key: one
                for one in reversed(self.sources)
                for key in one.seed_at_start.tables.get(table, {})
            }
            texts = {
                key: as_text([*leaves(one.seed_at_start.tables[table][key])])
                for key, one in source_by_key.items()
            }
            for key in rank_passages(" ".join([self._said, *queries]), texts)[:_MAX_PASSAGES]:
                self._borrow((table, key), source_by_key[key].seed_at_start, source_by_key[key])

    def _borrow(self, found: RecordId, seed: Seed, source: RecordSource) -> bool:
        """Borrow one record if the limits allow it, and return whether the seed has it."""
        table, key = found
        if self._rules.table(table).per_user and not source.has_same_user(self._promoted):
            return False
        record = self._without_own_writes(found, seed.tables[table][key], source)
        whole = found not in seed.partial and len(record) == len(seed.tables[table][key])
        size = len(dump_json(record))
        is_full = self._records >= MAX_BORROWED_RECORDS or self._bytes + size > MAX_BORROWED_BYTES
        if is_full and found not in self._builder.seed:
            self._builder.left_out.add(found)
            return False
        if self._builder.add(found, record, whole, source.transcript.id):
            self._records, self._bytes = self._records + 1, self._bytes + size
        return True

    def _without_own_writes(self, found: RecordId, record: Record, source: RecordSource) -> Record:
        """Return the record without the fields that may show this conversation's writes.

        A later trace sees those writes. An undated trace that saw another value counts as earlier.
        """
        effect = self._effects.get(found)
        if effect is None or source.is_before(self._promoted):
            return record
        written = {name for touch in effect.touches for name in touch.fields}
        is_undated, after = source.seconds_after(self._promoted) is None, effect.after or {}
        return {
            name: value
            for name, value in record.items()
            if name not in written or (is_undated and not may_be_same(after.get(name), value))
        }

    def _is_usable_recording(
        self, call: ToolCall, source: RecordSource, known: list[ToolCall]
    ) -> bool:
        """Return whether nothing simulates the call, and it is about the task's ids or user."""
        rule, values = self._rules[call.name], list(leaves(given_arguments(call.arguments)))
        is_simulated = rule.is_claimed or rule.reads or (rule.touches and rule.has_reply)
        if is_simulated or self._rules.may_write(real_of(call)) or not is_accepted(call):
            return False
        is_for_anyone = bool(values) and not rule.per_user
        return (
            all(map(self.references.is_own_id, values))
            and (is_for_anyone or source.has_same_user(self._promoted))
            and not any(same([c.name, c.arguments], [call.name, call.arguments]) for c in known)
        )

    def _borrow_recording(self, call: ToolCall, source: RecordSource) -> None:
        """Borrow a call and the records that it shows.

        The call is skipped if the earlier of the two conversations may have changed its answer.
        """
        first = (
            source.conversation.calls if source.is_before(self._promoted) else self._builder.calls
        )
        table = self._rules[call.name].table
        writes = [
            PossibleWrite.of(c, self._rules) for c in first if may_have_written(c, self._rules)
        ]
        if any(table is None or {None, table} & {w.table, *w.other_tables} for w in writes):
            return
        shown = observed_records(
            call, self._rules, scope_of(given_arguments(call.arguments), self._builder.context)
        )
        if self._borrow_shown([(seen.table, seen.key) for seen in shown], source):
            self._builder.recordings.append(call)


def _nearest_first(sources: Iterable[RecordSource], promoted: Transcript) -> list[RecordSource]:
    """Return the sources of the same tenant, sorted by their distance in time."""

    def distance(source: RecordSource) -> tuple[float, str]:
        seconds = source.seconds_after(promoted)
        return math.inf if seconds is None else abs(seconds), source.transcript.id

    tenant = _tenant(CallContext.of(promoted))
    return sorted(
        (one for one in sources if _tenant(one.conversation.context) == tenant), key=distance
    )


def _tenant(context: CallContext) -> dict[str, Json]:
    return {name: value for name, value in context.caller.items() if name != "user_id"}


class _References:
    """The records that a conversation refers to, by naming them or through links in its seed."""

    def __init__(self, builder: SeedBuilder, said: str) -> None:
        self._builder, self._rules, self._said = builder, builder.rules, said
        tokens = [t for t in re.findall(r"\w(?:[\w.@+/-]*\w)?", said) if naming.looks_like_id(t)]
        labelled = [
            (name, as_text(leaf))
            for call in builder.calls
            for name, value in given_arguments(call.arguments).items()
            for leaf in leaves(value)
            if naming.looks_like_id(leaf) or (naming.is_id_name(name) and type(leaf) in (str, int))
        ]
        labelled += _NUMBER_AFTER_A_NOUN.findall(said)[:_MAX_TOKENS]
        self._labelled = labelled
        user = list(filter(None, [builder.context.caller.get("user_id")]))
        texts = [*tokens[:_MAX_TOKENS], *(text for _, text in labelled)]
        codes = [
            t
            for t in texts
            if naming.looks_like_id(t) and not (t.isdecimal() and len(t) < _MIN_ID_DIGITS)
        ]
        self._codes = set(map(bare_key, codes + user))
        self._own = {*builder.seed} | {
            (naming.table_name(naming.subject(n)), text) for n, text in labelled
        }
        keys = [key for table, key in self._own if self._rules.table(table).key]
        self.values: set[str] = {*codes, *user, *(key.split("/")[0] for key in keys)}
        """The values to look for in other transcripts."""

    def is_own_id(self, value: Json) -> bool:
        return bare_key(as_text(value)) in self._codes

    def refers_to(self, found: RecordId, record: Record) -> bool:
        """Return whether the conversation names the record by its key or by a lookup field."""
        table, key = found
        spec = self._rules.table(table)
        if not spec.key and not spec.per_user:
            return False
        first, *rest = key.split("/")
        if found in self._own or (
            self.is_own_id(first)
            and not self._is_for_another_table(first, spec.key)
            and all(part in self._said for part in rest)
        ):
            return True
        lookups = [
            {*re.findall(r"record\.(\w+)\)? == ", " ".join(rule.where)), *rule.implied}
            for rule in self._rules.tools.values()
            if rule.table == table
        ]
        return any(
            (spec.links.get(name), as_text(record[name])) in self._own
            or (
                self.is_own_id(record[name])
                and self._identifies_customer(table, record, name, fields)
            )
            for fields in lookups
            for name in fields & record.keys()
        )

    def _is_for_another_table(self, value: str, key: list[str]) -> bool:
        """Return whether the value was only ever used as the key of another table.

        Tables often number their records alike, but event 62 has nothing to do with email 62.
        """
        names = {name for name, text in self._labelled if bare_key(text) == bare_key(value)}
        keys = {name for spec in self._rules.tables.values() for name in spec.key}
        return bool(names) and names <= keys - {*key} and value not in self._said

    def _identifies_customer(self, table: str, record: Record, name: str, fields: set[str]) -> bool:
        """Return whether a match on this field shows that the record is the customer's.

        Strangers may share a postcode or a coupon with the customer, but not an email address.
        """
        if naming.is_id_name(name) and naming.words(name)[-1] != "code":
            return True
        own = self._builder.seed.tables.get(table, {}).values()
        others = [as_text(record[other]) for other in (fields & record.keys()) - {name}]
        return not any(row.get(name) == record[name] for row in own) and all(
            self.is_own_id(value) or value.casefold() in self._said.casefold() for value in others
        )

    def missing_links(self) -> set[RecordId]:
        """Return the records that the seed links to, and that it lacks in whole or in part."""
        seed, linked = self._builder.seed, set()
        for table, key in seed:
            for path, other in self._rules.table(table).links.items():
                for value in _values_at(seed.tables[table][key], path.split(".")):
                    with suppress(MissingValue):
                        is_whole_key = isinstance(value, dict)
                        spec = self._rules.table(other)
                        linked.add(
                            (other, key_of_record(value, spec) if is_whole_key else as_text(value))
                        )
        return {found for found in linked if found not in seed or found in seed.partial}


def _values_at(value: Json, path: list[str]) -> Iterator[Json]:
    if isinstance(value, list):
        for item in value:
            yield from _values_at(item, path)
    elif not path and value is not None:
        yield value
    elif isinstance(value, dict) and path:
        for item in value.values() if path[0] == "*" else [value.get(path[0])]:
            yield from _values_at(item, path[1:])


def add_file(builder: SeedBuilder, path: Path) -> None:
    """Add the records of a `--seed-from` file.

    The file is another task, or holds tables whose records are given by key or in a list.
    """
    file, rules = YamlFile.read(path), builder.rules
    is_task = isinstance(file.data, dict) and "seed" in file.data
    place, tables = (["seed"], file.data["seed"]) if is_task else ([], file.data)
    if not isinstance(tables, dict):
        raise file.error(
            place, "expected tables of records, as in `orders: {A-100: {status: new}}`."
        )
    partial = (file.data.get("partial") or {}) if is_task else {}
    if not isinstance(partial, dict) or not all(isinstance(v, list) for v in partial.values()):
        raise file.error(["partial"], "expected keys by table, as in `orders: [A-100]`.")
    for table, rows in tables.items():
        known = rules.table_names
        if known and table not in known and not rules.code:
            raise file.error([*place, table], f"no tool uses this table. {suggest(table, known)}")
        entries = (
            rows.items()
            if isinstance(rows, dict)
            else enumerate(rows if isinstance(rows, list) else [rows])
        )
        for name, record in entries:
            if not isinstance(record, dict):
                raise file.error(
                    [*place, table], "expected records, each with `field: value` lines."
                )
            key = _key_in_file(file, [*place, table, name], record, rules.table(table))
            is_partial = key in map(as_text, partial.get(table, []))
            whole = not rules.table(table).fields and not is_partial
            builder.add((table, key), record, whole, path.name)
            builder.by_hand += [] if is_partial else [(table, key)]


def _key_in_file(file: YamlFile, place: Location, record: Record, table: Table) -> str:
    """Return the key of a record in a file.

    `place` ends with the key that the record stands under, or with its position in a list.
    """
    name = place[-1]
    try:
        own = key_of_record(record, table)
    except MissingValue:
        if isinstance(name, str):
            return name
        raise file.error(place, f"add {' and '.join(table.key)} to this record.") from None
    if isinstance(name, str) and table.key and own != name:
        raise file.error(place, f"its {' and '.join(table.key)} is {own}. Make the two the same.")
    return name if isinstance(name, str) else own


def set_value(builder: SeedBuilder, text: str) -> None:
    """Apply one `--set TABLE.KEY.FIELD=VALUE`."""
    (table, key, field, *inner), value = parse_assignment("--set", text, builder.seed)
    if table not in (known := {*builder.seed.tables, *builder.rules.table_names}):
        raise AfterrunError(f"--set: there is no table {table}. {suggest(table, known)}")
    if inner:
        raise AfterrunError(f"--set takes a whole field. Give {table}.{key}.{field} as JSON.")
    rows, listed = builder.seed.tables.get(table, {}), builder.rules.table(table).fields
    fields = {*listed, *settable_fields(builder.rules, table)}.union(*rows.values())
    if listed and fields.isdisjoint([field, "*"]):
        raise AfterrunError(f"--set: {table} has no field {field}. {suggest(field, fields)}")
    _set_field(builder, (table, key), field, value)
    builder.by_hand.append((table, key))


def incomplete_record_warnings(builder: SeedBuilder, needs: list[str]) -> Iterator[str]:
    """Yield a warning for each record added by hand that is too incomplete to be read.

    The usual cause is a mistyped key or field. Paths in `needs` are reported elsewhere.
    """
    for table, key in dict.fromkeys(builder.by_hand):
        record = builder.seed.tables[table][key]
        lacking = [
            name
            for name in builder.rules.table(table).fields
            if name not in record and f"{table}.{key}.{name}" not in needs
        ]
        if lacking and (table, key) in builder.seed.partial:
            yield (
                f"{table}.{key} lacks {', '.join(lacking)}, so an agent that reads it will be "
                "inconclusive: check its key, and complete it"
            )


def ask_for_missing(builder: SeedBuilder, ask: Ask | None) -> list[str]:
    """Ask a person for the missing values, and return the paths that stay unknown."""
    unknown = []
    for (table, key), name in list(_missing_fields(builder)):
        path = f"{table}.{key}.{name}"
        if ask and (answer := ask(path).strip()):
            _set_field(builder, (table, key), name, answer)
        else:
            unknown.append(path)
    return unknown


def _missing_fields(builder: SeedBuilder) -> Iterator[tuple[RecordId, str]]:
    """Yield the fields that no trace showed, of the records that the conversation wrote to."""
    for (table, key), effect in builder.effects().items():
        if (table, key) in builder.seed.partial and effect.after is not None:
            written = sorted({name for touch in effect.touches for name in touch.fields} - {"*"})
            for name in builder.rules.table(table).fields or written:
                if name not in builder.seed.tables[table][key]:
                    yield (table, key), name


def _set_field(builder: SeedBuilder, found: RecordId, field: str, text: str) -> None:
    table, key = found
    rows, spec = builder.seed.tables.get(table, {}), builder.rules.table(table)
    examples = [row[field] for row in [rows.get(key, {}), *rows.values()] if field in row]
    value = {field: typed_like(text, examples[0] if examples else None)}
    own_key = {spec.key[0]: key} if len(spec.key) == 1 and spec.key[0] in spec.fields else {}
    if key in rows:
        rows[key] = rows[key] | value
    builder.add(found, own_key | value, False, _MANUAL_SOURCE)
