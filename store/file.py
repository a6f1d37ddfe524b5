"""Keeps the store in one DuckDB file."""

import errno
import hashlib
import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, repeat
from pathlib import Path

import duckdb
import pyarrow
from duckdb.func import FunctionNullHandling, PythonUDFType

from afterrun.errors import AfterrunError
from afterrun.model.spans import Span
from afterrun.store.database import (
    NUMBERED_TABLES,
    STORAGE_FAULTS,
    Cursor,
    Database,
    ListFilter,
    StorageFault,
    Transaction,
    Versions,
    lock_down,
    memory_limit,
    migrations,
    start_duckdb,
    views_script,
)
from afterrun.store.hours import FileParts
from afterrun.store.memory import TRIM_EVERY_SECONDS, MemoryLimiter
from afterrun.store.metadata import refuse_newer_format, upgrade_rows
from afterrun.store.retention import erase, erase_owners
from afterrun.store.rows import Columns, Row, span_columns, unpacked
from afterrun.store.texts import PACKED_COLUMNS, Packer, load_texts, sweep
from afterrun.store.totals import drop_changed

# Small row groups keep checkpoints short. The file does not remember the size.
ROW_GROUP = 8192
# With DuckDB's default block size, such small groups would waste a fifth of the file.
BLOCK_BYTES = 65536
# A large log makes checkpoints rare, and each compresses every table's last row group again. But
# the rows in it take twice its size in memory.
_LOG_SIZE = "32MB"
_CURSOR_WAIT_SECONDS = 3
DISK_FULL = os.strerror(errno.ENOSPC)

# The file's own macro works in any DuckDB, but holds all of its rows in memory at once. This one
# comes first, and streams.
_CURSOR_SETUP = (
    "USE afterrun; CREATE TEMP MACRO unpacked(packed) AS"
    " CASE WHEN contains(packed, chr(1)) THEN unpack_texts(packed) ELSE packed END"
)
_LAST_NUMBER = (
    "SELECT greatest(0, (SELECT max(saved_in) FROM internal.transcripts),"
    " (SELECT max(saved_in) FROM internal.grades)) AS number"
)


class _FileTransaction(Transaction):
    """Packs the long text of the rows that it inserts, and notes where deleting leaves some."""

    def __init__(
        self, cursor: Cursor, packer: Packer, number: int, trim: Callable[[], None]
    ) -> None:
        super().__init__(cursor, FileDatabase.in_list)
        self._packer, self._number, self._trim = packer, number, trim

    def insert_spans(self, spans: list[Span], constants: Row) -> None:
        self.insert_columns("spans", span_columns(spans, self._packer.attributes), constants)

    def insert_transcripts(self, rows: list[Row]) -> None:
        pack = self._packer.document
        self.insert("transcripts", [row | {"document": pack(row["document"])} for row in rows])

    def insert_columns(self, table: str, values: Columns, constants: Row | None = None) -> None:
        if table in PACKED_COLUMNS:
            self._packer.save(self, rows=len(values[PACKED_COLUMNS[table][0]]))
            constants = (constants or {}) | {"generation": self._packer.generation}
        if table in NUMBERED_TABLES:
            constants = (constants or {}) | {"saved_in": self._number}
        super().insert_columns(table, values, constants)

    def delete(self, table: str, column: str, values: list[str] | list[int] | list[float]) -> bool:
        self._trim()  # Each delete scans a table, and nobody else may trim during a transaction.
        if table not in PACKED_COLUMNS or not values:
            return super().delete(table, column, values)
        query = (
            f"SELECT DISTINCT generation FROM internal.{table} WHERE {column} IN (SELECT unnest(?))"
        )
        if not (found := self.columns(query, values)["generation"]):
            return False
        self.cursor.execute(
            "INSERT INTO internal.unswept SELECT unnest(?::BIGINT[]) EXCEPT FROM internal.unswept",
            [[generation for generation in found if generation is not None]],
        )
        return super().delete(table, column, values)


class FileDatabase(Database):
    """Holds the store's DuckDB file open, after creating or migrating it if need be."""

    in_list = ListFilter("IN (SELECT unnest(?::VARCHAR[]))", "IN (SELECT unnest(?::BIGINT[]))")
    saved_with = "saved_in IN (SELECT saved_in FROM internal.transcripts WHERE {})"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.copies = path.with_name("copies")
        """The only folder in which DuckDB may open other files."""
        self._purge_marker = path.with_name("rewrite-pending")
        self._write_lock = threading.RLock()
        self._in_use = threading.Condition()
        self._cursors: list[Cursor] = []
        self._replacing = False
        self._closed = threading.Event()
        self._memory = MemoryLimiter()
        self._parts = FileParts()
        shutil.rmtree(self.copies, ignore_errors=True)  # an interrupted copy may have left some
        self._connection = _connect(path, self.copies)
        self._packer = Packer(0)  # A file that needs migrating has no texts yet.
        self._numbers: Iterator[int] = repeat(0)  # Its rows keep the number that they start with.
        try:
            self._migrate()
            [last] = self.rows("SELECT coalesce(max(id), 0) AS id FROM internal.texts")
            self._packer = Packer(last["id"])
            self._numbers = count(self.rows(_LAST_NUMBER)[0]["number"] + 1)
        except BaseException:
            self._connection.close()
            raise
        threading.Thread(target=self._trim_while_open, name="trimming", daemon=True).start()

    def close(self) -> None:
        """Close the file, after stopping the queries that other threads still run.

        DuckDB refuses to close during one, and one that calls Python during its exit aborts it.
        """
        with self._write_lock, self._blocking_new_cursors():
            self._closed.set()
            deadline = time.monotonic() + _CURSOR_WAIT_SECONDS
            while self._cursors and time.monotonic() < deadline:
                for cursor in self._cursors:
                    with suppress(duckdb.Error):  # It has just been closed.
                        cursor.interrupt()
                self._in_use.wait(0.05)
            self._connection.close()

    @contextmanager
    def cursor(self) -> Iterator[Cursor]:
        with self._in_use:
            self._in_use.wait_for(lambda: not self._replacing)
            cursor = self._working_cursor()
            self._cursors.append(cursor)
        try:
            with cursor:
                yield cursor
        finally:
            with self._in_use:
                self._cursors.remove(cursor)
                if not self._cursors:
                    self._memory.release(self._connection)
                self._in_use.notify_all()

    @contextmanager
    def writing(self) -> Iterator[Transaction]:
        """Open a transaction that is on disk when the block ends.

        Only one runs at a time, so that none can conflict.
        """
        with self._write_lock, self.cursor() as cursor:  # closing the cursor rolls back
            is_committed, began = False, time.monotonic()
            try:
                cursor.begin()
                yield _FileTransaction(cursor, self._packer, next(self._numbers), self._trim)
                cursor.commit()
                is_committed = True
            except STORAGE_FAULTS as error:
                # "COMMIT succeeded" means that only the checkpoint after it failed. That must not
                # raise: a caller that retried would find its records already stored, and would
                # never grade them.
                if "COMMIT succeeded" not in str(error):
                    raise self._fault(error) from error
            finally:
                self._memory.seconds_writing += time.monotonic() - began
                if self._packer.is_full or not is_committed:
                    self._packer.start_generation()

    @contextmanager
    def reading_parts(self) -> Iterator[tuple[Transaction, Versions]]:
        with self.reading() as tables:
            yield tables, self._parts.versions(tables)

    def sweep(self) -> None:
        for row in self.rows("FROM internal.unswept"):
            with self.writing() as tables:
                if row["generation"] == self._packer.generation:
                    self._packer.start_generation()
                sweep(tables, row["generation"])

    @contextmanager
    def purging(self) -> Iterator[None]:
        # The marker survives an interruption. A second attempt finds nothing left to delete, but
        # must still rewrite the file.
        self._purge_marker.touch()
        yield
        self._rewrite()
        drop_changed(self)  # A reader that began before the deletion has ended by now.
        self._purge_marker.unlink()

    def forget(
        self, ids: set[str], log_digests: set[str], request: str, dry_run: bool
    ) -> list[str]:
        erased = sorted(ids)
        if not dry_run and (ids or log_digests or self._purge_marker.exists()):
            with self.purging():
                erase(self, erased, sorted(log_digests))
                erase_owners(self, erased)
        return erased

    def checkpoint(self) -> None:
        """Move everything that is committed from the log into the file itself.

        Closing also tries this, but does not report a failure.
        """
        with self._write_lock, self.cursor() as cursor:
            try:
                cursor.execute("CHECKPOINT")
            except STORAGE_FAULTS as error:
                raise self._fault(error) from error

    def copy(self) -> Path:
        self.copies.mkdir(exist_ok=True)
        name = f"copy_{os.urandom(8).hex()}"
        target = self.copies / name
        if shutil.disk_usage(self.copies).free < 1.2 * self.path.stat().st_size:
            raise AfterrunError(f"the disk has no room for a copy of {self.path}. Free some.")
        with self.cursor() as cursor:
            cursor.execute(f"ATTACH {sql_literal(target)} AS {name} (ROW_GROUP_SIZE {ROW_GROUP})")
            try:
                cursor.execute(f"BEGIN; COPY FROM DATABASE afterrun TO {name}; COMMIT")
            finally:
                # A failure leaves the first cursor inside its transaction, so use another.
                with self._connection.cursor() as other:
                    other.execute(f"DETACH {name}")
        return target

    def _trim_while_open(self) -> None:
        """Keep the cache small during a long query, and under a load that never pauses."""
        while not self._closed.wait(TRIM_EVERY_SECONDS):
            if self._cursors:
                with suppress(duckdb.Error, StorageFault), self._write_lock, self.cursor():
                    self._trim()

    def _trim(self) -> None:
        """Free part of the cache. The caller holds the write lock and an idle cursor."""
        if self._memory.is_trim_due:
            with suppress(duckdb.Error), self._connection.cursor() as own:
                self._memory.trim(own)

    def _rewrite(self) -> None:
        """Replace the file with a copy of itself, because DELETE leaves the bytes in the file."""
        with self._write_lock:
            fresh = self.copy()
            with self._blocking_new_cursors():
                self._in_use.wait_for(lambda: not self._cursors)
                # The old file's log must be empty: it would be replayed into the new one.
                self._connection.execute("FORCE CHECKPOINT afterrun")
                self._connection.close()
                try:
                    fresh.replace(self.path)
                finally:
                    self._connection = _connect(self.path, self.copies)

    @contextmanager
    def _blocking_new_cursors(self) -> Iterator[None]:
        with self._in_use:
            self._in_use.wait_for(lambda: not self._replacing)
            self._replacing = True
            try:
                yield
            finally:
                self._replacing = False
                self._in_use.notify_all()

    def _working_cursor(self) -> Cursor:
        """Return a new cursor, reopening the file if necessary.

        After a failed checkpoint, DuckDB refuses even reads until the file is opened again.
        """
        try:
            return self._connection.cursor().execute(_CURSOR_SETUP)
        except duckdb.Error as error:
            if self._closed.is_set():
                raise
            with self._blocking_new_cursors():
                # The wait is limited, because this same thread may hold another cursor.
                if not self._in_use.wait_for(lambda: not self._cursors, _CURSOR_WAIT_SECONDS):
                    raise self._fault(error) from error
                self._connection.close()
                self._connection = _connect(self.path, self.copies)
        return self._connection.cursor().execute(_CURSOR_SETUP)

    def _fault(self, error: Exception) -> StorageFault:
        if DISK_FULL in str(error):
            return StorageFault(f"the disk that holds {self.path} is full. Free some of it.")
        cause = " ".join(str(error).split()).rstrip(".")
        return StorageFault(f"cannot write to the database: {cause}. Check the disk and memory.")

    def _migrate(self) -> None:
        steps, script = migrations(), views_script("file_views.sql")
        wanted = {"version": len(steps), "views": hashlib.sha256(script.encode()).hexdigest()}
        is_new = not self.rows("FROM duckdb_tables() WHERE table_name = 'format'")
        [found] = [{"version": 0}] if is_new else self.rows("FROM internal.format")
        refuse_newer_format(found["version"], str(self.path))
        if found == wanted:
            return
        with self.writing() as change:
            change.cursor.execute("CREATE SCHEMA IF NOT EXISTS internal")
            for step in [*steps[found["version"] :], script]:
                change.cursor.execute(step)
            upgrade_rows(change, found["version"])
            change.cursor.execute(
                "CREATE OR REPLACE TABLE internal.format AS"
                " SELECT $version AS version, $views AS views",
                wanted,
            )


def _connect(path: Path, copies: Path) -> Cursor:
    spill = path.with_name("spill")
    connection = start_duckdb(spill, default_block_size=BLOCK_BYTES, checkpoint_threshold=_LOG_SIZE)
    try:
        connection.execute(f"ATTACH {sql_literal(path)} AS afterrun (ROW_GROUP_SIZE {ROW_GROUP})")
    except duckdb.Error as error:
        connection.close()
        cause = " ".join(str(error).split())
        advice = "Run `afterrun restore --replace BACKUP`, or move it away to start afresh"
        if "lock" in cause.lower().split():
            advice = "Close the other program that has it open"
        elif DISK_FULL in cause:
            advice = "Free some of the disk"
        elif "newer version" in cause:
            advice = "Upgrade Afterrun and DuckDB; the file was not touched"
        raise StorageFault(f"cannot open the database: {cause}. {advice}.") from None
    connection.create_function(
        "unpack_texts",
        partial(_unpack_texts, weakref.proxy(connection)),
        ["VARCHAR"],
        "VARCHAR",
        type=PythonUDFType.ARROW,
        null_handling=FunctionNullHandling.SPECIAL,
    )
    connection.execute(f"SET allowed_directories = [{sql_literal(copies)}]")
    lock_down(connection)
    return connection


def _unpack_texts(connection: Cursor, packed: pyarrow.ChunkedArray) -> pyarrow.Array:
    """Unpack a column for a query. A row that was deleted after the query began gives NULL."""
    values: list[str] = packed.fill_null("").to_pylist()
    with connection.cursor() as cursor:
        texts = load_texts(
            Transaction(cursor.execute("USE afterrun"), FileDatabase.in_list), values
        )
    # DuckDB's limit does not cover this memory, and a few shared texts can fill any amount.
    room = memory_limit() // 2

    def whole(value: str) -> str | None:
        nonlocal room
        with suppress(KeyError):
            if (room := room - len(text := unpacked(value, texts))) < 0:
                raise MemoryError("Out of Memory: the text of these rows is too long")
            return text
        return None

    return pyarrow.array(map(whole, values), pyarrow.string(), size=len(values))


def sql_literal(path: Path) -> str:
    return "'" + str(path).replace("'", "''") + "'"
