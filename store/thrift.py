"""Keeps DuckDB's memory flat in a process that runs for long."""

import time
from contextlib import suppress

import duckdb

MEMORY_LIMIT = "1GB"
RESTING_MEMORY = "96MB"
_EVERY_SECONDS = 1
_BUSY_COMMITS_A_SECOND = 4


class Thrift:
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
