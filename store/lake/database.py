"""DuckDB in memory, with the store's tables as views of Delta tables.

Raw records in a lake, and the list of the batches that have become graded transcripts.

Copies every row of a file into a lake. Done again, it adds only what is missing.
"""

import hmac
import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow
from deltalake.exceptions import TableNotFoundError
from pyarrow import compute

from afterrun.errors import AfterrunError
from afterrun.model.spans import Batch, LogRecord
from afterrun.store.database import (
    Cursor,
    Database,
    ListFilter,
    Row,
    StorageFault,
    Transaction,
    lock_down,
    migrations,
    start_duckdb,
    views_script,
)
from afterrun.store.file import FileDatabase
from afterrun.store.lake.table import (
    ONLY_IF_NEXT,
    LakeLocation,
    Layout,
    Table,
    TableScan,
    create_table,
    layouts,
    open_table,
    retry_commit,
)
from afterrun.store.metadata import (
    delete_metadata,
    read_metadata,
    refuse_newer_format,
    upgrade_rows,
    write_metadata,
)
from afterrun.store.retention import erase, erase_owners
from afterrun.store.rows import Columns
from afterrun.store.spans import Arrival, SpanStore

# The migrations' tables. They hold a transaction's new rows until it ends, and never any others.
_PENDING = "pending.internal"
# An empty table whose properties are the lake's. It is made last, and so shows that all are there.
_ABOUT = "private"
_FORMAT, _KEY = "afterrun.format", "afterrun.key"


class LakeTransaction(Transaction):
    _schema = _PENDING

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
            test = compute.field(column).isin(pyarrow.array(values, scan.schema.field(column).type))
            scan.doomed = test if scan.doomed is None else scan.doomed | test
        return bool(values)

    def commit(self) -> None:
        changes = [
            (table, self._scans[name].doomed, self._new_rows(table))
            for name, table in self._tables.items()
            if name in self._added or self._scans[name].doomed is not None
        ]
        for table, doomed, rows in changes:
            table.append([rows]) if doomed is None else table.replace(doomed, rows)

    def _new_rows(self, table: Table) -> pyarrow.Table:
        return self._table(f"SELECT {table.layout.stored} FROM {_PENDING}.{table.layout.name}", ())

    def _table(self, query: str, parameters: Sequence[object]) -> pyarrow.Table:
        try:
            return super()._table(query, parameters)
        except duckdb.Error as error:  # else a trace would be taken for unreadable
            raise self._location.fault(error) from error


class LakeDatabase(Database):
    # DuckDB pushes a list down to Arrow as a filter, but not a subquery.
    in_list = ListFilter("IN ?::VARCHAR[]", "IN ?::BIGINT[]")
    traces_per_write, traces_per_delete = 2000, 200_000  # each commit costs much, whatever its size
    remedy = "Try again, and check the lake if it goes on"  # `forget` takes files away at once

    def __init__(self, url: str, scratch: Path, first_key: Callable[[], bytes] | None) -> None:
        """With `first_key`, it makes the lake if there is none."""
        self.location = LakeLocation(url)
        self.lake_url = url
        self.folders = [Path(url)] if self.location.is_folder else []
        self._write_lock = threading.RLock()
        self._connection = start_duckdb(scratch / f"spill-{os.urandom(8).hex()}")
        self._connection.execute("ATTACH ':memory:' AS pending; CREATE SCHEMA pending.internal")
        self._connection.execute(f"USE pending; {' '.join(migrations())}; USE memory")
        lock_down(self._connection)
        found = layouts(self._connection, _PENDING)
        self.tables = {layout.name: Table(self.location, layout) for layout in found}
        """In the order of their commits."""
        with self.cursor() as cursor:
            own = "".join(layout.view(_PENDING) for layout in found)
            cursor.execute(f"CREATE SCHEMA internal; {own} {views_script('lake_views.sql')}")
        about = self._about(first_key)
        refuse_newer_format(found_format := int(about[_FORMAT]), f"the lake at {url}")
        if found_format < len(migrations()):
            self._migrate(found_format)
        self.key = about[_KEY].encode()
        """Of stand-ins, which have to be the same at every collector."""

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
    def writing(self) -> Iterator[Transaction]:
        with self._write_lock, self.reading() as tables:
            yield tables
            tables.commit()

    @contextmanager
    def purging(self) -> Iterator[None]:
        yield
        for table in self.tables.values():
            table.sweep(at_once=True)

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
            "`backup` copies one file, and this store is a lake. Stop what writes to it, and copy "
            "its whole folder or prefix, where private/ holds the key. To restore, name the copy "
            "under `lake`."
        )

    def compact(self) -> None:
        """Merges small files, and removes those that no query needs any more."""
        for table in self.tables.values():
            table.compact()
            table.sweep(at_once=False)

    def close(self) -> None:
        self._connection.close()

    def _migrate(self, found: int) -> None:
        """Each step can be repeated, and the format is raised last. So any number of processes
        may do this at once, and the next one finishes what an interrupted one began."""

        def raise_format() -> None:
            about, wanted = open_table(self.location, _ABOUT), len(migrations())
            if int(about.metadata().configuration[_FORMAT]) < wanted:
                about.alter.set_table_properties(
                    {_FORMAT: str(wanted)}, False, commit_properties=ONLY_IF_NEXT
                )

        try:
            with self.location.reached():
                for table in self.tables.values():
                    table.create_or_extend()
            with self.writing() as tables:
                upgrade_rows(tables, found)
            retry_commit(self.location, raise_format)
        except StorageFault as fault:
            raise StorageFault(
                f"{fault} It has an earlier format, so the first command needs to write to it."
            ) from fault

    def _about(self, first_key: Callable[[], bytes] | None) -> dict[str, str]:
        with self.location.reached():
            try:
                return dict(open_table(self.location, _ABOUT).metadata().configuration)
            except TableNotFoundError:
                if first_key is None:
                    raise StorageFault(f"there is no lake at {self.location.url}.") from None
            for table in self.tables.values():
                table.create_or_extend()
            about = {_FORMAT: str(len(migrations())), _KEY: first_key().decode()}
            create_table(
                self.location, _ABOUT, pyarrow.schema({"nothing": pyarrow.bool_()}), about, []
            )
        return self._about(None)


_UNSETTLED = "SELECT batch FROM internal.arrivals EXCEPT SELECT batch FROM internal.settled"


class LakeSpans(SpanStore):
    _latest = 0

    def unprocessed(self) -> list[int]:
        """Collectors commit in any order, so no one number could mark how far grading has got."""
        return [row["batch"] for row in self._database.rows(f"{_UNSETTLED} ORDER BY batch")]

    def arrivals(self, batches: list[int]) -> list[Arrival]:
        """One for each trace in each of them."""
        if not batches:
            return []
        rows = self._database.rows(
            "SELECT trace_id, batch AS first_batch, batch AS last_batch, received_at, records"
            f" FROM internal.arrivals WHERE batch {self._database.in_list.numbers} ORDER BY batch",
            batches,
        )
        return [Arrival(**row) for row in rows]

    def waiting(self) -> tuple[int, float | None]:
        """How many traces came in those batches, and when the first did."""
        [row] = self._database.rows(
            "SELECT count(DISTINCT key) AS count, min(received_at) AS since"
            f" FROM internal.arrivals WHERE batch IN ({_UNSETTLED})"
        )
        return row["count"], row["since"]

    def with_feedback(self) -> set[str]:
        """The traces of which some batch brought nothing but feedback."""
        query = "SELECT DISTINCT trace_id FROM internal.arrivals WHERE is_feedback"
        return {row["trace_id"] for row in self._database.rows(query)}

    def mark_processed(self, batches: list[int]) -> None:
        with self._database.writing() as tables:
            tables.insert_columns("settled", {"batch": list(batches)})

    def unlisted_traces(self, cutoff: float) -> list[str]:
        """The old traces of which a collector stored records, but died before it listed any."""
        found = self._database.rows(
            "SELECT trace_id FROM internal.spans WHERE received_at < $1"
            " UNION SELECT trace_id FROM internal.logs WHERE received_at < $1 AND trace_id <> ''"
            " EXCEPT SELECT trace_id FROM internal.arrivals",
            cutoff,
        )
        return [row["trace_id"] for row in found]

    def _unstored(self, tables: Transaction, batch: Batch, is_live: bool) -> tuple[Batch, set[str]]:
        """A search of the lake would hold exporters up. Their repeats are dropped on reading."""
        if not is_live:
            new, known = super()._unstored(tables, batch, is_live)
            return Batch(new.spans, _unlisted(tables, batch.logs, new.logs)), known
        spans = {(span.trace_id, span.span_id): span for span in batch.spans}
        return Batch([*spans.values()], [*{log.digest: log for log in batch.logs}.values()]), set()

    def _open_batch(self, tables: Transaction, is_live: bool) -> int:
        """In order of time, so that a number leads to few files, and unlike other collectors'."""
        self._latest = max(time.time_ns() + random.randrange(1000), self._latest + 1)
        if not is_live:  # `import` grades what it brings, and knows where its traces end
            tables.insert("settled", [{"batch": self._latest}])
        return self._latest


def _unlisted(tables: Transaction, logs: list[LogRecord], new: list[LogRecord]) -> list[LogRecord]:
    """The new ones, and those stored by a process that died before it listed their batch."""
    fresh, every = {log.digest for log in new}, {log.digest: log for log in logs}
    if not (stored := [key for key, log in every.items() if log.trace_id and key not in fresh]):
        return new
    query = (
        "SELECT digest FROM internal.logs SEMI JOIN internal.arrivals USING (trace_id, batch)"
        f" WHERE digest {tables.in_list.texts}"
    )
    fresh |= set(stored) - set(tables.columns(query, stored)["digest"])
    return [log for digest, log in every.items() if digest in fresh]


_PIECE_BYTES = 128 * 2**20
# What tells that the lake has a row already. In the other tables, all its columns do.
_KEYS = {
    "spans": ["trace_id", "span_id"],
    "logs": ["digest"],
    "arrivals": ["trace_id", "batch"],
    **{name: ["id"] for name in ("transcripts", "runs")},
    **{name: ["transcript_id"] for name in ("messages", "tool_calls", "grades", "trials")},
    "marks": ["name"],
}
# A file marks how far it has got, and a lake lists each batch.
_SOURCES = {"settled": "(SELECT DISTINCT batch FROM internal.arrivals)"}


def copy_to_lake(
    file: FileDatabase, lake: LakeDatabase, progress: Callable[[int, int], None]
) -> None:
    """The file must have no trace that waits to be graded."""
    sizes = [file.rows(f"SELECT count(*) AS n FROM {_source(t)}")[0]["n"] for t in lake.tables]
    done = 0

    def counted(pieces: Iterator[pyarrow.Table]) -> Iterator[pyarrow.Table]:
        nonlocal done
        for piece in pieces:
            yield piece
            progress(done := done + piece.num_rows, sum(sizes))

    for table in lake.tables.values():
        table.append(counted(_missing(file, lake, table.layout)))


def traces_in_both(file: FileDatabase, lake: LakeDatabase) -> list[str]:
    """Those of which collectors have sent the lake a part."""
    with file.reading() as tables:
        tables.cursor.register("lake", _distinct(lake, "arrivals", _KEYS["arrivals"]))
        query = (
            "SELECT trace_id FROM lake ANTI JOIN internal.arrivals USING (trace_id, batch)"
            " INTERSECT SELECT trace_id FROM internal.arrivals"
        )
        return tables.columns(query)["trace_id"]


def _missing(file: FileDatabase, lake: LakeDatabase, layout: Layout) -> Iterator[pyarrow.Table]:
    keys = _KEYS.get(layout.name, list(layout.types))
    same = " AND ".join(f'own."{key}" IS NOT DISTINCT FROM lake."{key}"' for key in keys)
    with file.cursor() as cursor:
        cursor.register("lake", _distinct(lake, layout.name, keys))
        query = f"SELECT {layout.stored} FROM {_source(layout.name)} own ANTI JOIN lake ON {same}"
        batches, size = [], 0
        for batch in (reader := cursor.sql(query).to_arrow_reader(2048)):
            batches.append(batch)
            if (size := size + batch.nbytes) >= _PIECE_BYTES:
                yield pyarrow.Table.from_batches(batches)
                batches, size = [], 0
        yield pyarrow.Table.from_batches(batches, reader.schema)


def _distinct(lake: LakeDatabase, table: str, columns: list[str]) -> pyarrow.Table:
    names = ", ".join(f'"{column}"' for column in columns)
    with lake.cursor() as cursor, lake.location.reached():
        return cursor.sql(f"SELECT DISTINCT {names} FROM internal.{table}").to_arrow_table()


def _source(table: str) -> str:
    return _SOURCES.get(table, f"internal.{table}")
