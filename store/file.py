"""The store in one DuckDB file: opening it, bringing it up to date, and writing to it."""

import errno
import hashlib
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from afterrun.errors import AfterrunError
from afterrun.store.database import (
    STORAGE_FAULTS,
    Cursor,
    Database,
    StorageFault,
    Transaction,
    engine,
    migrations,
    shut_in,
    views,
)
from afterrun.store.thrift import Thrift
from afterrun.store.upgrades import refuse_newer, upgrade_rows

# Small row groups keep checkpoints short. The file does not remember the size.
ROW_GROUP = 8192
# In DuckDB's usual blocks, such groups would waste a fifth of the file.
BLOCK_BYTES = 65536
# Each checkpoint compresses the last row group of every table again.
_LOG_SIZE = "64MB"
_REOPEN_WAIT_SECONDS = 3
DISK_FULL = os.strerror(errno.ENOSPC)


class FileDatabase(Database):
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
        self._thrift = Thrift()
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
                yield Transaction(cursor)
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

    @property
    def needs_purging(self) -> bool:
        """A purge was cut short."""
        return self._pending.exists()

    def checkpoint(self) -> None:
        """Puts all that is committed into the file itself. Closing tries that too, but silently."""
        with self.cursor() as cursor:
            try:
                cursor.execute("CHECKPOINT")
            except STORAGE_FAULTS as error:
                raise self._fault(error) from error

    def copy(self) -> Path:
        """A new file with all that is committed now. Writes go on meanwhile."""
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
        steps, script = migrations(), views("file_views.sql")
        wanted = {"version": len(steps), "views": hashlib.sha256(script.encode()).hexdigest()}
        is_new = not self.rows("FROM duckdb_tables() WHERE table_name = 'format'")
        [found] = [{"version": 0}] if is_new else self.rows("FROM internal.format")
        refuse_newer(found["version"], str(self.path))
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
    connection = engine(spill, default_block_size=BLOCK_BYTES, checkpoint_threshold=_LOG_SIZE)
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
    shut_in(connection)
    return connection


def literal(path: Path) -> str:
    return "'" + str(path).replace("'", "''") + "'"
