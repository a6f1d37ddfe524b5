"""Implements the store on a lake.

Queries run in an in-memory DuckDB, in which the store's tables are views of Delta tables.
"""

import hmac
import os
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import pyarrow
from deltalake.transaction import AddAction
from pyarrow import compute

from afterrun.errors import AfterrunError
from afterrun.store.database import (
    NUMBERED_TABLES,
    Above,
    Among,
    Cursor,
    Database,
    ListFilter,
    Part,
    StorageFault,
    Transaction,
    Version,
    Versions,
    lock_down,
    migrations,
    start_duckdb,
    views_script,
)
from afterrun.store.hours import hours_in
from afterrun.store.lake.files import File, worth_merging
from afterrun.store.lake.index import LARGEST_SEGMENT
from afterrun.store.lake.layout import layouts
from afterrun.store.lake.location import LakeLocation
from afterrun.store.lake.properties import (
    FORMAT,
    KEY,
    create_properties,
    raise_format,
    read_properties,
)
from afterrun.store.lake.table import Deleted, Job, Table, TableScan, prefix_of
from afterrun.store.metadata import (
    delete_metadata,
    read_metadata,
    refuse_newer_format,
    upgrade_rows,
    write_metadata,
)
from afterrun.store.retention import erase, erase_owners
from afterrun.store.rows import Columns, Row
from afterrun.store.texts import PACKED_COLUMNS

# The schema with the tables that the migrations make. They hold only a transaction's new rows,
# until it ends.
_PENDING = "pending.internal"
# The start of the name of a file of `arrivals` whose batches are all settled.
_SETTLED = "settled"
_WORTH_SENDING = 2**20  # Jobs that read fewer bytes than this are quicker in this process.
# Before a round, an index is updated if it lacks more files or rows than these.
_FEW_FILES, _FEW_ROWS = 8, 2000
_QUICK_SEGMENT = 2**18  # Larger segments are left to compaction, which no round waits for.

# Each row of a lake is whole, so that other engines can read it. Parquet compresses the repeats.
_NO_TEXTS = "DROP TABLE internal.texts; DROP TABLE internal.unswept" + "".join(
    f"; ALTER TABLE internal.{table} DROP COLUMN generation" for table in PACKED_COLUMNS
)
# Its log tells what has changed, and its index where a transcript's rows are.
_NO_NUMBERS = "".join(f"; ALTER TABLE internal.{t} DROP COLUMN saved_in" for t in NUMBERED_TABLES)


class Change(NamedTuple):
    """A change to one table, whose new files are written but not committed."""

    deleted: Deleted
    added: list[AddAction]


Changes = dict[str, Change]


class LakeTransaction(Transaction):
    """Holds back its inserts and deletes, which are then committed one table at a time."""

    _schema = _PENDING
    _has_row_ids = False

    def __init__(self, cursor: Cursor, tables: dict[str, Table], location: LakeLocation) -> None:
        super().__init__(cursor, LakeDatabase.in_list)
        self._tables, self._location = tables, location
        self._scans = {name: TableScan(table) for name, table in tables.items()}
        self._added: set[str] = set()
        for name, scan in self._scans.items():
            cursor.register(f"delta_{name}", scan)

    def insert_columns(self, table: str, values: Columns, same: Row | None = None) -> None:
        super().insert_columns(table, values, same)
        self._added.add(table)

    def delete(self, table: str, column: str, values: list[str] | list[int] | list[float]) -> bool:
        if values:
            scan = self._scans[table]
            scan.deleted = scan.deleted | {column: {*scan.deleted.get(column, ()), *values}}
            if table in self._added:
                super().delete(table, column, values)
        return bool(values)

    @contextmanager
    def step(self) -> Iterator["LakeTransaction"]:
        """Open a block whose changes are undone if it raises."""
        before = {scan: scan.deleted for scan in self._scans.values()}
        self.cursor.begin()
        try:
            yield self
        except BaseException:
            self.cursor.rollback()
            for scan, deleted in before.items():
                scan.deleted = deleted
            raise
        self.cursor.commit()

    def write(self) -> Changes:
        """Write the new rows to files, and return what there is to commit."""
        return {
            name: Change(scan.deleted, self._write(name) if name in self._added else [])
            for name, scan in self._scans.items()
            if name in self._added or scan.deleted
        }

    def versions(self) -> Versions:
        """Give each hour its day's files as a version, since a file never changes."""
        paths = defaultdict(list)
        for name in ("transcripts", "grades"):
            for file in self._scans[name].snapshot.files.values():
                paths[file.day].append(file.path)
        outlived = self._scans["outlived"].snapshot.version
        days = {day: hash((frozenset(own), outlived)) for day, own in paths.items()}
        return {Part(hour): Version(own) for day, own in days.items() for hour in hours_in(day)}

    def discard(self) -> None:
        for name in self._added:
            self.cursor.execute(f"TRUNCATE {_PENDING}.{name}")

    def _write(self, name: str) -> list[AddAction]:
        table = self._tables[name]
        query = f"SELECT {table.layout.stored} FROM {_PENDING}.{name}"
        return table.write(self._table(query, (), None))

    def _table(
        self, query: str, parameters: Sequence[object], among: Among | Above
    ) -> pyarrow.Table:
        self._narrow(among)
        try:
            return super()._table(query, parameters, among)
        except duckdb.Error as error:  # otherwise the trace would be taken for unreadable
            raise self._location.fault(error) from error
        finally:
            self._narrow(None)

    def _narrow(self, among: Among | Above) -> None:
        for scan in self._scans.values():
            scan.among = among


class LakeDatabase(Database):
    """Gives access to a lake, after creating or migrating it if need be."""

    # DuckDB pushes a list down to Arrow as a filter, but not a subquery.
    in_list = ListFilter("IN ?::VARCHAR[]", "IN ?::BIGINT[]")
    traces_per_delete = 200_000  # each commit costs much, whatever its size
    remedy = "Try again, and check the lake if it goes on"  # `forget` takes files away at once

    def __init__(self, url: str, scratch: Path, first_key: Callable[[], bytes] | None) -> None:
        """Open a lake. If there is none, create it with `first_key`, or fail if that is None."""
        self.location = LakeLocation(url)
        self.lake_url = url
        self.folders = [Path(url)] if self.location.is_folder else []
        self.write_lock = threading.RLock()
        """Held from a transaction's first read to its commit."""
        self.send: Callable[[list[Job]], list[Any]] | None = None
        """Has other processes `do` jobs, if there are any such processes."""
        self._connection = start_duckdb(scratch / f"spill-{os.urandom(8).hex()}")
        self._connection.execute("ATTACH ':memory:' AS pending; CREATE SCHEMA pending.internal")
        script = f"{' '.join(migrations())} {_NO_TEXTS}{_NO_NUMBERS}"
        self._connection.execute(f"USE pending; {script}; USE memory")
        lock_down(self._connection)
        found = layouts(self._connection, _PENDING)
        self.tables = {
            layout.name: Table(self.location, layout, scratch, self._run) for layout in found
        }
        """The tables by name, in the order in which a transaction commits them."""
        with self.cursor() as cursor:
            own = "".join(layout.view(_PENDING) for layout in found)
            cursor.execute(f"CREATE SCHEMA internal; {own} {views_script('lake_views.sql')}")
        properties = self._properties(first_key)
        refuse_newer_format(found_format := int(properties[FORMAT]), f"the lake at {url}")
        if found_format < len(migrations()):
            self._migrate(found_format)
        self.key = properties[KEY].encode()
        """The key from which stand-ins are made. They must be the same at every collector."""

    @contextmanager
    def cursor(self) -> Iterator[Cursor]:
        with self._connection.cursor() as cursor:
            yield LakeTransaction(cursor, self.tables, self.location).cursor

    @contextmanager
    def reading(self) -> Iterator[LakeTransaction]:
        with self._connection.cursor() as cursor:  # closing it drops the pending rows
            tables = LakeTransaction(cursor, self.tables, self.location)
            cursor.begin()
            yield tables

    @contextmanager
    def reading_parts(self) -> Iterator[tuple[Transaction, Versions]]:
        with self.reading() as tables:
            yield tables, tables.versions()

    @contextmanager
    def writing(self) -> Iterator[Transaction]:
        with self.write_lock, self.reading() as tables:
            yield tables
            self.commit([tables.write()])

    @contextmanager
    def purging(self) -> Iterator[None]:
        yield
        for table in self.tables.values():
            table.vacuum(immediately=True)
            table.update_index(LARGEST_SEGMENT, purge=True)

    def forget(
        self, ids: set[str], log_digests: set[str], request: str, dry_run: bool
    ) -> list[str]:
        # Tables change one at a time, so the rows that led to an id may go before the id's own
        # rows. The ids are therefore saved first, where a second attempt will find them.
        name = "forgetting " + hmac.digest(self.key, request.encode(), "sha256").hex()
        erased = sorted(ids.union(read_metadata(self, name) or []))
        if not dry_run:
            write_metadata(self, name, erased)
            with self.purging():
                erase(self, erased, sorted(log_digests))
                erase_owners(self, erased)
            with self.purging():  # a grader may have stored one of them meanwhile
                erase(self, erased)
                delete_metadata(self, name)
        return erased

    def copy(self) -> Path:
        raise AfterrunError(
            "this server's store is a lake, which `backup` copies by itself. Unset AFTERRUN_URL, "
            "and run it in a project that names the lake."
        )

    def commit(self, several: list[Changes]) -> None:
        """Commit the changes of several transactions together, one table at a time."""
        for name, table in self.tables.items():
            deleted: Deleted = {}
            added = []
            for change in (changes[name] for changes in several if name in changes):
                added += change.added
                for column, values in change.deleted.items():
                    deleted.setdefault(column, set()).update(values)
            if deleted:
                table.replace(deleted, added)
            else:
                table.append(added)

    def do(self, job: Job) -> Any:
        return job.method(self.tables[job.table], *job.arguments)

    def unsettled(self) -> dict[File, set[int]]:
        """Return the unsettled batches in each file of `arrivals` that is not named as settled."""
        arrivals, batches = self.tables["arrivals"], {}
        with self.location.reporting_faults():
            for file in arrivals.snapshot().files.values():
                if prefix_of(file) == _SETTLED:
                    continue
                if file.first is not None and file.first == file.last:  # as a collector's file
                    batches[file] = {file.first}
                else:
                    column = arrivals.dataset_of({file: None}).to_table(["batch"])["batch"]
                    batches[file] = set(column.unique().to_pylist())
            found = self._in_batches("settled", ["batch"], set().union(*batches.values()))
        settled = set(found["batch"].to_pylist())
        return {file: own - settled for file, own in batches.items()}

    def arrivals(self, batches: list[int]) -> pyarrow.Table:
        """Return the rows of `arrivals` for these batches."""
        return self._in_batches(
            "arrivals", ["trace_id", "batch", "received_at", "records"], batches
        )

    def update_indexes(self) -> None:
        """Bring up to date the indexes that lack enough files to slow a round down."""
        jobs = []
        for name, table in self.tables.items():
            if table.index and (files := table.snapshot().files):
                with self.location.reporting_faults():
                    new = table.index.uncovered(files)
                if len(new) > _FEW_FILES or sum(file.rows or 0 for file in new) > _FEW_ROWS:
                    jobs.append(Job(name, Table.update_index, (_QUICK_SEGMENT,), _size(new)))
        self._run(jobs)

    def compact(self) -> None:
        """Merge small files, index the new ones, and remove those that no query needs any more."""
        jobs, sources = [], []
        for name, table in self.tables.items():
            files, prefix = list(table.snapshot().files.values()), "part"
            if name == "arrivals":
                # Settled files are named so, and are then never searched for new batches again.
                done = {file for file, batches in self.unsettled().items() if not batches}
                files = [file for file in files if file in done or prefix_of(file) == _SETTLED]
                prefix = _SETTLED
            for group in worth_merging(files):
                if len(group) > 1 or prefix_of(group[0]) != prefix:
                    jobs.append(Job(name, Table.rewrite, (group, {}, prefix), _size(group)))
                    sources.append((name, group))
        merges = defaultdict(list)
        for (name, group), merged in zip(sources, self._run(jobs), strict=True):
            if merged is not None:
                merges[name].append((group, merged))
        for name, own in merges.items():
            self.tables[name].swap(own)
        size = sum(job.size for job in jobs)
        self._run([Job(name, _tidy, (), size) for name in self.tables])

    def close(self) -> None:
        self._connection.close()

    def _run(self, jobs: list[Job]) -> list[Any]:
        if self.send and sum(job.size for job in jobs) >= _WORTH_SENDING:
            return self.send(jobs)
        return list(map(self.do, jobs))

    def _in_batches(self, name: str, columns: list[str], batches: Collection[int]) -> pyarrow.Table:
        """Read these batches' rows, from the files whose statistics allow for one of them."""
        table, numbers, batch = self.tables[name], sorted(batches), compute.field("batch")
        if not numbers:
            return table.layout.schema.empty_table().select(columns)
        files = [
            file
            for file in table.snapshot().files.values()
            if file.first is None
            or (
                file.first <= numbers[-1] and numbers[bisect_left(numbers, file.first)] <= file.last
            )
        ]
        test = (batch >= numbers[0]) & (batch <= numbers[-1]) & batch.isin(numbers)
        with self.location.reporting_faults():
            return table.dataset_of(dict.fromkeys(files)).to_table(columns, test)

    def _migrate(self, found: int) -> None:
        """Bring a lake of an earlier format up to date.

        Each step can be repeated, and the format is raised last. So any number of processes may do
        this at once, and the next one finishes what an interrupted one began.
        """
        try:
            with self.location.reporting_faults():
                for table in self.tables.values():
                    table.create_or_extend()
            with self.writing() as tables:
                upgrade_rows(tables, found)
            raise_format(self.location)
        except StorageFault as fault:
            raise StorageFault(
                f"{fault} It has an earlier format, so the first command needs to write to it."
            ) from fault

    def _properties(self, first_key: Callable[[], bytes] | None) -> dict[str, str]:
        """Read the lake's format and key, after creating the lake if there is none."""
        if properties := read_properties(self.location):
            return properties
        if first_key is None:
            raise StorageFault(f"there is no lake at {self.location.url}.")
        with self.location.reporting_faults():
            for table in self.tables.values():
                table.create_or_extend()
        new = {FORMAT: str(len(migrations())), KEY: first_key().decode()}
        create_properties(self.location, new)
        return self._properties(None)


class StagingLake(LakeDatabase):
    """A lake for a process that writes files, and leaves it to another to commit them."""

    _staged: LakeTransaction | None = None

    @contextmanager
    def staging(self) -> Iterator[LakeTransaction]:
        """Make all transactions in the block part of one. Only one thread may use the lake."""
        with self._connection.cursor() as cursor:
            self._staged = tables = LakeTransaction(cursor, self.tables, self.location)
            try:
                yield tables
            finally:
                self._staged = None
                tables.discard()

    def reading(self) -> AbstractContextManager[LakeTransaction]:  # type: ignore[override]
        return nullcontext(self._staged) if self._staged else super().reading()

    def writing(self) -> AbstractContextManager[Transaction]:  # type: ignore[override]
        return self._staged.step() if self._staged else super().writing()


def _tidy(table: Table) -> None:
    table.update_index(LARGEST_SEGMENT)
    table.vacuum(immediately=False)


def _size(files: Iterable[File]) -> int:
    return sum(file.size for file in files)
