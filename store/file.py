"""Keeps DuckDB's memory flat in a process that runs for long.

The store in one DuckDB file: opening it, bringing it up to date, and writing to it.

Raw records in a file, and the mark up to which they have become graded transcripts.

A backup is a copy of the database file with one more table, which holds the project's key.
"""

import errno
import hashlib
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import duckdb

from afterrun.errors import AfterrunError
from afterrun.store.database import (
    MEMORY_LIMIT,
    STORAGE_FAULTS,
    Cursor,
    Database,
    ListFilter,
    StorageFault,
    Transaction,
    lock_down,
    migrations,
    start_duckdb,
    views_script,
)
from afterrun.store.metadata import refuse_newer_format, upgrade_rows
from afterrun.store.retention import erase, erase_owners
from afterrun.store.spans import Arrival, SpanStore

RESTING_MEMORY = "96MB"
_EVERY_SECONDS = 1
_BUSY_COMMITS_A_SECOND = 4


class MemoryLimiter:
    def __init__(self) -> None:
        self.commits = 0
        self._since = time.monotonic()

    def between_statements(self, connection: duckdb.DuckDBPyConnection) -> None:
        """DuckDB keeps the blocks that it has touched until it reaches its limit. While nothing
        runs, the limit can be lowered for a moment at no risk."""
        if (seconds := time.monotonic() - self._since) < _EVERY_SECONDS:
            return
        # Merging small row groups takes over 100 MB, and can wait for a checkpoint in a lull.
        merges = 0 if self.commits / seconds > _BUSY_COMMITS_A_SECOND else 4
        self.commits, self._since = 0, time.monotonic()
        for setting in (
            f"max_vacuum_tasks = {merges}",
            f"memory_limit = '{RESTING_MEMORY}'",
            f"memory_limit = '{MEMORY_LIMIT}'",
        ):
            with suppress(duckdb.Error):
                connection.execute(f"SET {setting}")


# Small row groups keep checkpoints short. The file does not remember the size.
ROW_GROUP = 8192
# In DuckDB's usual blocks, such groups would waste a fifth of the file.
BLOCK_BYTES = 65536
# Each checkpoint compresses the last row group of every table again.
_LOG_SIZE = "64MB"
_REOPEN_WAIT_SECONDS = 3
DISK_FULL = os.strerror(errno.ENOSPC)


class FileDatabase(Database):
    in_list = ListFilter("IN (SELECT unnest(?::VARCHAR[]))", "IN (SELECT unnest(?::BIGINT[]))")

    def __init__(self, path: Path) -> None:
        self.path = path
        self.copies = path.with_name("copies")
        """The one folder where DuckDB may open other files."""
        self._pending = path.with_name("rewrite-pending")
        self._write_lock = threading.RLock()
        self._in_use = threading.Condition()
        self._cursors = 0
        self._replacing = False
        self._closed = False
        self._thrift = MemoryLimiter()
        shutil.rmtree(self.copies, ignore_errors=True)  # left by a copy that was cut short
        self._connection = _connect(path, self.copies)
        try:
            self._migrate()
        except BaseException:
            self._connection.close()
            raise

    def close(self) -> None:
        with self._write_lock:
            self._closed = True
            self._connection.close()

    @contextmanager
    def cursor(self) -> Iterator[Cursor]:
        with self._in_use:
            self._in_use.wait_for(lambda: not self._replacing)
            cursor = self._working_cursor()
            self._cursors += 1
        try:
            with cursor:
                yield cursor
        finally:
            with self._in_use:
                self._cursors -= 1
                if not self._cursors:
                    self._thrift.between_statements(self._connection)
                self._in_use.notify_all()

    @contextmanager
    def writing(self) -> Iterator[Transaction]:
        """One transaction at a time, so that none can conflict. It is on disk when this exits."""
        with self._write_lock, self.cursor() as cursor:  # closing the cursor rolls back
            try:
                cursor.begin()
                yield Transaction(cursor, self.in_list)
                cursor.commit()
                self._thrift.commits += 1
            except STORAGE_FAULTS as error:
                # Then only the checkpoint after it failed. A caller that took the write for
                # lost would find its records stored when it tried again, and never grade them.
                if "COMMIT succeeded" not in str(error):
                    raise self._fault(error) from error

    @contextmanager
    def purging(self) -> Iterator[None]:
        # If it is cut short, asking again deletes nothing more, and must still rewrite.
        self._pending.touch()
        yield
        self._rewrite()
        self._pending.unlink()

    def forget(
        self, ids: set[str], log_digests: set[str], request: str, dry_run: bool
    ) -> list[str]:
        erased = sorted(ids)
        if not dry_run and (ids or log_digests or self.needs_purging):
            with self.purging():
                erase(self, erased, sorted(log_digests))
                erase_owners(self, erased)
        return erased

    @property
    def needs_purging(self) -> bool:
        return self._pending.exists()

    def checkpoint(self) -> None:
        """Puts all that is committed into the file itself. Closing tries that too, but silently."""
        with self.cursor() as cursor:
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
            cursor.execute(f"ATTACH {literal(target)} AS {name} (ROW_GROUP_SIZE {ROW_GROUP})")
            try:
                cursor.execute(f"BEGIN; COPY FROM DATABASE afterrun TO {name}; COMMIT")
            finally:
                with (
                    self._connection.cursor() as other
                ):  # a failure leaves this one mid-transaction
                    other.execute(f"DETACH {name}")
        return target

    def _rewrite(self) -> None:
        """DELETE leaves the bytes in the file. A copy holds only what is still there."""
        with self._write_lock:
            fresh = self.copy()
            with self._holding_cursors_back():
                self._in_use.wait_for(lambda: not self._cursors)
                # The old file's log must be empty: it would be replayed into the new one.
                self._connection.execute("FORCE CHECKPOINT afterrun")
                self._connection.close()
                try:
                    fresh.replace(self.path)
                finally:
                    self._connection = _connect(self.path, self.copies)

    @contextmanager
    def _holding_cursors_back(self) -> Iterator[None]:
        with self._in_use:
            self._in_use.wait_for(lambda: not self._replacing)
            self._replacing = True
            try:
                yield
            finally:
                self._replacing = False
                self._in_use.notify_all()

    def _working_cursor(self) -> Cursor:
        """After a failed checkpoint, DuckDB refuses even reads until the file is opened again."""
        try:
            return self._connection.cursor().execute("USE afterrun")
        except duckdb.Error as error:
            if self._closed:
                raise
            with self._holding_cursors_back():
                # Not for ever: this very thread may hold another cursor.
                if not self._in_use.wait_for(lambda: not self._cursors, _REOPEN_WAIT_SECONDS):
                    raise self._fault(error) from error
                self._connection.close()
                self._connection = _connect(self.path, self.copies)
        return self._connection.cursor().execute("USE afterrun")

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
        connection.execute(f"ATTACH {literal(path)} AS afterrun (ROW_GROUP_SIZE {ROW_GROUP})")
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
    connection.execute(f"SET allowed_directories = [{literal(copies)}]")
    lock_down(connection)
    return connection


def literal(path: Path) -> str:
    return "'" + str(path).replace("'", "''") + "'"


class FileSpans(SpanStore):
    def __init__(self, database: Database) -> None:
        super().__init__(database)
        [marks] = database.rows(
            "SELECT (SELECT coalesce(max(batch), 0) FROM internal.arrivals) AS latest,"
            "       (SELECT coalesce(max(batch), 0) FROM internal.settled) AS settled"
        )
        self._settled: int = marks["settled"]
        self._latest: int = max(marks["latest"], self._settled)

    def unprocessed(self) -> list[Arrival]:
        rows = self._database.rows(
            "SELECT trace_id, min(batch) AS first_batch, max(batch) AS last_batch,"
            " max(received_at) AS received_at, sum(records)::BIGINT AS records"
            " FROM internal.arrivals WHERE batch > ? GROUP BY ALL ORDER BY first_batch",
            self._settled,
        )
        return [Arrival(**row) for row in rows]

    def mark_processed(self, oldest_open: int | None) -> None:
        batch = self._latest if oldest_open is None else oldest_open - 1
        if batch > self._settled:
            with self._database.writing() as tables:
                tables.insert("settled", [{"batch": batch}])
            self._settled = batch

    def _open_batch(self, tables: Transaction, is_live: bool) -> int:
        self._latest += 1
        return self._latest


_HAS_TABLE = "FROM duckdb_tables() WHERE schema_name = 'internal' AND table_name = ?"
_BOOKKEEPING = {"format", "marks", "refusals", "settled", "sign_outs"}


def add_backup_key(path: Path, key: bytes) -> None:
    """To a copy that nothing has open."""
    with closing(start_duckdb(path.with_name("spill"))) as connection:
        try:
            connection.execute(f"ATTACH {literal(path)} AS copy")
            connection.execute("CREATE TABLE copy.internal.backup AS SELECT ?::BLOB AS key", [key])
            connection.execute("CHECKPOINT copy")
        except duckdb.Error as error:
            raise StorageFault(
                f"cannot finish the copy: {_cause(error)}. Check the disk."
            ) from None


def read_backup_key(database: Database) -> bytes | None:
    """The key of a file that was put in place from a backup."""
    if not database.rows(_HAS_TABLE, "backup"):
        return None
    return bytes(database.rows("SELECT key FROM internal.backup")[0]["key"])


def drop_backup_key(database: Database) -> None:
    """Whoever may query must not read it."""
    with database.writing() as tables:
        tables.cursor.execute("DROP TABLE internal.backup")


def copy_backup(backup: Path, target: Path) -> None:
    """Copies row by row, so that DuckDB tests the checksum of every block that is in use."""
    with closing(
        start_duckdb(target.with_name("spill"), default_block_size=BLOCK_BYTES)
    ) as connection:
        try:
            _attach(connection, backup)
            if not connection.execute(_HAS_TABLE, ["format"]).fetchall():
                raise AfterrunError(
                    f"{backup} is not a backup. Name a file that `afterrun backup` wrote."
                )
            [(version,)] = connection.execute("SELECT version FROM old.internal.format").fetchall()
            refuse_newer_format(version, str(backup))
            connection.execute(f"ATTACH {literal(target)} AS new (ROW_GROUP_SIZE {ROW_GROUP})")
            lock_down(connection)
            connection.execute("COPY FROM DATABASE old TO new; CHECKPOINT new")
        except duckdb.Error as error:
            if DISK_FULL in str(error):
                problem = f"the disk has no room for {backup}. Free some"
            else:
                problem = f"{backup} is damaged, or is no backup: {_cause(error)}. Try another copy"
            raise AfterrunError(f"{problem}; nothing was changed.") from None


def holds_data(path: Path) -> bool:
    """A file that cannot be read may."""
    with closing(start_duckdb(path.with_name("spill"))) as connection:
        try:
            _attach(connection, path)
            query = "SELECT table_name FROM duckdb_tables() WHERE schema_name = 'internal'"
            names = {name for (name,) in connection.execute(query).fetchall()}
            return "format" not in names or any(
                connection.table(f"old.internal.{name}").limit(1).fetchall()
                for name in names - _BOOKKEEPING
            )
        except duckdb.Error:
            return True


def _attach(connection: Cursor, path: Path) -> None:
    connection.execute(f"ATTACH {literal(path.absolute())} AS old (TYPE duckdb, READ_ONLY)")


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")
