"""Describes how the store's tables are laid out as Delta tables."""

from dataclasses import dataclass

import pyarrow

from afterrun.store.database import Cursor

DAY = "day"
# Queries skip files by these columns. None holds text, which the log would keep after `forget`.
_STATISTICS = ("batch", "received_at", "happened_at", "started_at", "ended_at")

_DELTA_TYPES = {"UBIGINT": "DECIMAL(20, 0)", "JSON": "VARCHAR"}
_FROM_NS = "make_timestamptz(nullif({} // 1000, 0)::BIGINT)"
_ADDED_COLUMNS = {
    "spans": {
        "started_at": _FROM_NS.format("start_ns"),
        "ended_at": _FROM_NS.format("end_ns"),
        DAY: f"{_FROM_NS.format('start_ns')}::DATE",
    },
    "logs": {DAY: f"{_FROM_NS.format('time_ns')}::DATE"},
    "transcripts": {DAY: "started_at::DATE"},
    "grades": {DAY: "started_at::DATE"},
}
# Delta commits one table at a time. A table that leads a reader or a rerun to other rows is
# committed after those rows, so that interrupted work is found and done again.
_COMMIT_ORDER = {"past_grades": -1, "judge_queue": 1, "transcripts": 2, "arrivals": 3}
_COLLECTOR_TABLES = ("spans", "logs", "joins", "arrivals", "refusals")

# The columns that each table's index covers. The other tables stay small, and are read whole.
KEYS = {
    **{name: ["trace_id"] for name in ("spans", "logs", "arrivals")},
    "joins": ["trace_id", "key"],
    "transcripts": ["id", "session_id", "user_id", "response_ids"],
    "tool_calls": ["transcript_id", "name"],
    **{name: ["transcript_id"] for name in ("messages", "judge_queue")},
    **{name: ["transcript_id"] for name in ("scans", "suspicions", "rule_verdicts")},
    "trials": ["transcript_id", "origin"],
    "grades": ["transcript_id", "origin"],
    "past_grades": ["transcript_id", "origin", "graded_ns"],
    "feedback": ["target", "origin"],
    "judge_cache": ["digest", "transcript_id"],
}


@dataclass(frozen=True)
class Layout:
    """Describes how one of the store's tables is laid out as a Delta table."""

    name: str
    types: dict[str, str]
    """The type of each column, as the store's own queries see it."""
    stored: str
    """A select list that turns those columns into the Delta table's columns."""
    schema: pyarrow.Schema

    @property
    def partitions(self) -> list[str]:
        return [DAY] if DAY in _ADDED_COLUMNS.get(self.name, {}) else []

    @property
    def statistics(self) -> list[str]:
        return [name for name in _STATISTICS if name in self.schema.names]

    @property
    def keys(self) -> list[str]:
        return KEYS.get(self.name, [])

    @property
    def is_written_by_collectors(self) -> bool:
        """Return whether rows are added all the time, by processes that read none of them."""
        return self.name in _COLLECTOR_TABLES

    def view(self, pending: str) -> str:
        """Return the SQL for a view of the table that includes a transaction's pending rows."""
        columns = ", ".join(f'"{name}"::{kind} AS "{name}"' for name, kind in self.types.items())
        # search.py filters by rowid, which only a file has
        rowid = ", 0 AS rowid" * (self.name == "transcripts")
        return (
            f"CREATE VIEW internal.{self.name} AS SELECT {columns}{rowid} FROM delta_{self.name}"
            f" UNION ALL SELECT *{rowid} FROM {pending}.{self.name};"
        )


def layouts(cursor: Cursor, schema: str) -> list[Layout]:
    """Return the layouts of the tables that the migrations made in a schema, in commit order."""
    columns = cursor.execute(
        "SELECT table_name, column_name, data_type FROM duckdb_columns()"
        " WHERE database_name || '.' || schema_name = ? ORDER BY table_name, column_index",
        [schema],
    )
    tables: dict[str, dict[str, str]] = {}
    for table, column, kind in columns.fetchall():
        tables.setdefault(table, {})[column] = kind
    found = []
    for name, types in sorted(tables.items(), key=lambda table: _COMMIT_ORDER.get(table[0], 0)):
        own = {column: f'"{column}"::{_DELTA_TYPES.get(k, k)}' for column, k in types.items()}
        values = own | _ADDED_COLUMNS.get(name, {})
        stored = ", ".join(f'{value} AS "{column}"' for column, value in values.items())
        empty = cursor.sql(f"SELECT {stored} FROM {schema}.{name}").to_arrow_table()
        found.append(Layout(name, types, stored, empty.schema))
    return found
