"""Remembers totals by the hour, so that a reader adds up only the hours that have changed.

An hour's totals count only while it has the version that they were made from. They are kept in
memory alone, and writing does nothing for them.
"""

import threading
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple
from weakref import WeakKeyDictionary

import pyarrow
from pyarrow import compute

from afterrun.store.database import Database, Transaction, Versions
from afterrun.store.hours import UNTIMED, covering, hour_of
from afterrun.store.rows import Row

_MAX_BYTES = 32 * 2**20
_MAX_QUERIES = 32


class Hourly(NamedTuple):
    """A query for totals that has a column `hour`, and in which no hour depends on another.

    It puts the condition `{hours}` on each table of transcripts or grades that it reads.
    """

    sql: str
    parameters: tuple[Hashable, ...] = ()


class _Totals(NamedTuple):
    made_from: dict[int, tuple[Hashable, datetime | None]]
    """Each hour's version, and the time up to which its rows were left out, if any were."""
    rows: pyarrow.Table

    def only(self, hours: Iterable[int]) -> "_Totals":
        kept = {hour: self.made_from[hour] for hour in hours}
        if len(kept) == len(self.made_from):
            return self
        is_kept = compute.is_in(self.rows["hour"], pyarrow.array(list(kept), pyarrow.int64()))
        return _Totals(kept, self.rows.filter(is_kept))


@dataclass
class _Memory:
    """One store's totals, those that were used last at the end."""

    totals: dict[Hourly, _Totals] = field(default_factory=dict)
    versions: Versions = field(default_factory=dict)

    def keep(self, hourly: Hourly, totals: _Totals) -> None:
        self.totals.pop(hourly, None)
        if totals.rows.nbytes <= _MAX_BYTES:
            self.totals[hourly] = totals
        while len(self.totals) > _MAX_QUERIES or self._size() > _MAX_BYTES:
            del self.totals[next(iter(self.totals))]

    def drop_changed(self, versions: Versions) -> None:
        if versions != self.versions:
            self.versions = versions
            for hourly, totals in self.totals.items():
                same = [h for h, (own, _) in totals.made_from.items() if versions.get(h) == own]
                self.totals[hourly] = totals.only(same)

    def _size(self) -> int:
        return sum(totals.rows.nbytes for totals in self.totals.values())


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
    with database.reading_hours() as (tables, versions):
        with _lock:
            memory = _memories.setdefault(database, _Memory())
            known = memory.totals.get(hourly)
        first = hour_of(since) if since else UNTIMED
        wanted = {
            hour: (version, since if hour == first else None)
            for hour, version in versions.items()
            if hour >= first or hour == UNTIMED
        }
        totals = _updated(tables, hourly, known, wanted, since)
        with _lock:
            memory.keep(hourly, totals)
            memory.drop_changed(versions)
        tables.cursor.register("hourly", totals.only(wanted).rows)
        return tables.rows(query, *parameters)


def drop_changed(database: Database) -> None:
    """Let go of the totals that deleted rows went into, without waiting for the next reader."""
    if memory := _memories.get(database):
        with database.reading_hours() as (_, versions), _lock:
            memory.drop_changed(versions)


def _updated(
    tables: Transaction,
    hourly: Hourly,
    known: _Totals | None,
    wanted: dict[int, tuple[Hashable, datetime | None]],
    since: datetime | None,
) -> _Totals:
    changed = {h for h, own in wanted.items() if not known or known.made_from.get(h) != own}
    if known and not changed:
        return known
    where, covered = covering(changed, wanted, since)
    new = tables.arrow(hourly.sql.replace("{hours}", where), *hourly.parameters)
    made_from = {hour: wanted[hour] for hour in covered}
    if not known:
        return _Totals(made_from, new.combine_chunks())
    old = known.only(known.made_from.keys() - made_from.keys())
    both = pyarrow.concat_tables([old.rows, new]).combine_chunks()
    return _Totals(old.made_from | made_from, both)
