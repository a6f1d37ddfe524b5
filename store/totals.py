"""Remembers totals for each part of the store, so that a reader adds up only what has changed.

A part's totals count only while it has the version that they were made from. They are kept in
memory alone, and writing does nothing for them.
"""

import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple
from weakref import WeakKeyDictionary

import pyarrow
from pyarrow import compute

from afterrun.store.database import Database, Part, Transaction, Version, Versions
from afterrun.store.hours import UNTIMED, covering, hour_of
from afterrun.store.rows import Row

_MAX_BYTES = 32 * 2**20
_MAX_QUERIES = 32


class Hourly(NamedTuple):
    """A query for totals that has a column `hour`, and in which no hour depends on another.

    It puts the condition `{hours}` on each table of transcripts or grades that it reads. It is run
    for each range of `saved_in`, so an hour may have several rows to add up. A transcript's grades
    are all in one range, and the transcript is in that one or else meets the condition `{earlier}`.
    """

    sql: str
    parameters: tuple[Hashable, ...] = ()
    over: "Hourly | None" = None
    """Totals that it reads as the table `hourly`. It is then run for whole hours."""


_Sources = dict[Part, tuple[Version, datetime | None]]
"""Each part's version, and the time up to which its rows are left out, if any are."""


class _Totals(NamedTuple):
    made_from: _Sources
    ranges: dict[int, pyarrow.Table]

    def only(self, parts: Iterable[Part]) -> "_Totals":
        kept = {part: self.made_from[part] for part in parts}
        ranges = dict(self.ranges)
        for start, hours in _by_range(self.made_from.keys() - kept.keys()).items():
            is_dropped = compute.is_in(ranges[start]["hour"], pyarrow.array(hours, pyarrow.int64()))
            ranges[start] = ranges[start].filter(compute.invert(is_dropped))
        return _Totals(kept, {start: ranges[start] for start in {part.range for part in kept}})

    @property
    def size(self) -> int:
        return sum(table.get_total_buffer_size() for table in self.ranges.values())


@dataclass
class _Memory:
    """One store's totals, those that were used last at the end."""

    totals: dict[Hourly, _Totals] = field(default_factory=dict)
    versions: Versions = field(default_factory=dict)

    def keep(self, hourly: Hourly, totals: _Totals) -> None:
        self.totals.pop(hourly, None)
        if totals.size <= _MAX_BYTES:
            self.totals[hourly] = totals
        while len(self.totals) > _MAX_QUERIES or self._size() > _MAX_BYTES:
            del self.totals[next(iter(self.totals))]

    def drop_changed(self, versions: Versions) -> None:
        if versions != self.versions:
            self.versions, whole = versions, _whole_hours(versions)
            for hourly, totals in self.totals.items():
                now = whole if hourly.over else versions
                same = [part for part, (own, _) in totals.made_from.items() if now.get(part) == own]
                self.totals[hourly] = totals.only(same)

    def _size(self) -> int:
        return sum(totals.size for totals in self.totals.values())


_lock = threading.Lock()
_memories: WeakKeyDictionary[Database, _Memory] = WeakKeyDictionary()


def rows(
    database: Database,
    hourly: Hourly,
    query: str,
    *parameters: object,
    since: datetime | None = None,
) -> list[Row]:
    """Run a query on the table `hourly`.

    That has the totals of the transcripts that started after `since`, and of those with no time.
    """
    with _lock:
        memory = _memories.setdefault(database, _Memory())
    with database.reading_parts() as (tables, versions):
        _register(tables, memory, hourly, versions, since)
        with _lock:
            memory.drop_changed(versions)
        return tables.rows(query, *parameters)


def drop_changed(database: Database) -> None:
    """Let go of the totals that deleted rows went into, without waiting for the next reader."""
    if memory := _memories.get(database):
        with database.reading_parts() as (_, versions), _lock:
            memory.drop_changed(versions)


def _register(
    tables: Transaction, memory: _Memory, hourly: Hourly, versions: Versions, since: datetime | None
) -> None:
    """Bring these totals up to date, and give them to the transaction as the table `hourly`."""
    if hourly.over:
        _register(tables, memory, hourly.over, versions, since)
        versions = _whole_hours(versions)
    with _lock:
        known = memory.totals.get(hourly, _Totals({}, {}))
    wanted = _after(since, versions)
    totals = _updated(tables, hourly, known, wanted, since)
    with _lock:
        memory.keep(hourly, totals)
    found = list(totals.only(wanted).ranges.values()) or [_read(tables, hourly, "false", "false")]
    tables.cursor.register("hourly", pyarrow.concat_tables(found).combine_chunks())


def _whole_hours(versions: Versions) -> Versions:
    hours = defaultdict(set)
    for part, version in versions.items():
        hours[part.hour].add((part.range, version.contents, version.rows, version.last_saved))
    return {Part(hour): Version(frozenset(own)) for hour, own in hours.items()}


def _after(since: datetime | None, versions: Versions) -> _Sources:
    """Choose the parts that have rows after this time, or with none."""
    if since is None:
        return {part: (version, None) for part, version in versions.items()}
    first = hour_of(since)
    wanted: _Sources = {}
    for part, version in versions.items():
        times = version.times
        if part.hour > first or part.hour == UNTIMED or (times and times[0] > since):
            wanted[part] = version, None
        elif part.hour == first and (not times or times[1] > since):
            wanted[part] = version, since
    return wanted


def _updated(
    tables: Transaction, hourly: Hourly, known: _Totals, wanted: _Sources, since: datetime | None
) -> _Totals:
    changed = [part for part, own in wanted.items() if known.made_from.get(part) != own]
    present = _by_range(wanted)
    read: _Sources = {}
    new = {}
    for start, hours in _by_range(changed).items():
        where, covered = covering(set(hours), present[start], since)
        read |= (own := {Part(hour, start): wanted[Part(hour, start)] for hour in covered})
        ends = [version.last_saved for version, _ in own.values() if version.last_saved is not None]
        saved = f" AND saved_in BETWEEN {start} AND {max(ends)}" if ends else ""
        earlier = f"{where} AND saved_in < {start}" if start else "false"
        new[start] = _read(tables, hourly, where + saved, earlier)
    old = known.only(known.made_from.keys() - read.keys())
    for start in new.keys() & old.ranges.keys():
        new[start] = pyarrow.concat_tables([old.ranges[start], new[start]]).combine_chunks()
    return _Totals(old.made_from | read, old.ranges | new)


def _read(tables: Transaction, hourly: Hourly, hours: str, earlier: str) -> pyarrow.Table:
    query = hourly.sql.replace("{hours}", hours).replace("{earlier}", earlier)
    return tables.arrow(query, *hourly.parameters)


def _by_range(parts: Iterable[Part]) -> dict[int, list[int]]:
    hours = defaultdict(list)
    for part in parts:
        hours[part.range].append(part.hour)
    return hours
