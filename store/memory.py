"""Keeps DuckDB's memory flat in a long-running process, however high its limit is.

DuckDB keeps every block that it has read or written until it reaches its limit, and has no separate
limit for that cache. Lowering the limit for a moment is the only way to make it free them. They are
quick to read again, since the operating system caches the file too.
"""

import time
from contextlib import suppress

import duckdb

from afterrun.store.database import Cursor, memory_limit

TRIM_EVERY_SECONDS = 0.1
_RELEASE_EVERY_SECONDS = 1
_RESTING_BYTES = 32_000_000
_LOAD_SECONDS, _BUSY_SHARE, _LULL_SECONDS = 1, 0.1, 10
"""A store is busy from a second of which it spends this share on writing, until a lull."""

_USAGE = (
    "SELECT sum(memory_usage_bytes), sum(memory_usage_bytes) FILTER (tag = 'BASE_TABLE')"
    " FROM duckdb_memory()"
)


class MemoryLimiter:
    """Frees the cached blocks of one DuckDB."""

    def __init__(self) -> None:
        self.seconds_writing = 0.0
        self._since = self._released = self._trimmed = time.monotonic()
        self._busy_until = 0.0

    @property
    def _is_busy(self) -> bool:
        return time.monotonic() < self._busy_until

    def release(self, connection: Cursor) -> None:
        """Free nearly everything, at most once a second. No statement may be running.

        Under load that would only move the newest rows to disk and back. The limit is then set to
        what it was, which still makes DuckDB return its freed memory to the system.
        """
        if time.monotonic() - self._released >= _RELEASE_EVERY_SECONDS:
            self._released = time.monotonic()
            self._note_load(connection)
            _shrink(connection, memory_limit() if self._is_busy else _RESTING_BYTES)

    @property
    def is_trim_due(self) -> bool:
        return time.monotonic() - self._trimmed >= TRIM_EVERY_SECONDS

    def trim(self, cursor: Cursor) -> None:
        """Free part of the cache while queries run. No statement that writes may be running.

        The queries keep what they hold, and can take the place of the cache that is left.
        """
        self._trimmed = time.monotonic()
        self._note_load(cursor)
        [(total, cached)] = cursor.execute(_USAGE).fetchall()
        if cached > _RESTING_BYTES:
            _shrink(cursor, min(total - cached + _RESTING_BYTES, memory_limit()))

    def _note_load(self, connection: Cursor) -> None:
        """Leave the merging of half-empty row groups for a lull, since it takes over 100 MB."""
        if (seconds := time.monotonic() - self._since) >= _LOAD_SECONDS:
            if self.seconds_writing / seconds > _BUSY_SHARE:
                self._busy_until = time.monotonic() + _LULL_SECONDS
            self.seconds_writing, self._since = 0, time.monotonic()
            with suppress(duckdb.Error):
                connection.execute(f"SET max_vacuum_tasks = {0 if self._is_busy else 4}")


def _shrink(connection: Cursor, size: int) -> None:
    for limit in (size, memory_limit()):
        with suppress(duckdb.Error):  # DuckDB refuses a limit below what is in use.
            connection.execute(f"SET memory_limit = '{limit}B'")
