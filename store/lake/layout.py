"""How each of the store's tables looks as a Delta table."""

from dataclasses import dataclass

import pyarrow

from afterrun.store.database import Cursor

DAY = "day"
# Files are skipped by these. No text is among them: the log would keep it after `forget`.
STATISTICS = ("batch", "received_at", "happened_at", "started_at", "ended_at")

_DELTA_TYPES = {"UBIGINT": "DECIMAL(20, 0)", "JSON": "VARCHAR"}
_FROM_NS = "make_timestamptz(nullif({} // 1000, 0)::BIGINT)"
_ADDED = {
    "spans": {
        "started_at": _FROM_NS.format("start_ns"),
        "ended_at": _FROM_NS.format("end_ns"),
        DAY: f"{_FROM_NS.format('start_ns')}::DATE",
    },
    "logs": {DAY: f"{_FROM_NS.format('time_ns')}::DATE"},
    "transcripts": {DAY: "started_at::DATE"},
    "grades": {DAY: "started_at::DATE"},
}
# Delta commits one table at a time. Whatever leads a reader or a rerun to other rows goes after
# them, so that work which was cut short is found and done again.
_TURN = {"past_grades": -1, "judge_queue": 1, "transcripts": 2, "arrivals": 3}
_BY_COLLECTORS = ("spans", "logs", "joins", "arrivals", "refusals")


@dataclass(frozen=True)
class Layout:
    name: str
    types: dict[str, str]
    """Of the columns, as the store's own queries know them."""
    stored: str
    """A select list from those columns to the Delta table's."""
    schema: pyarrow.Schema

    @property
    def partitions(self) -> list[str]:
        return [DAY] if DAY in _ADDED.get(self.name, {}) else []

    @property
    def statistics(self) -> list[str]:
        return [name for name in STATISTICS if name in self.schema.names]

    @property
    def is_busy(self) -> bool:
        """Rows are added all the time, by processes that read none."""
        return self.name in _BY_COLLECTORS

    def view(self, pending: str) -> str:
        """The table as the store's own queries know it, with what a transaction has added."""
        columns = ", ".join(f'"{name}"::{kind} AS "{name}"' for name, kind in self.types.items())
        rowid = ", 0 AS rowid" * (self.name == "transcripts")  # search.py's short cut in a file
        return (
            f"CREATE VIEW internal.{self.name} AS SELECT {columns}{rowid} FROM delta_{self.name}"
            f" UNION ALL SELECT *{rowid} FROM {pending}.{self.name};"
        )


def layouts(cursor: Cursor, schema: str) -> list[Layout]:
    """Of the tables that the migrations made in this schema, in the order of their commits."""
    columns = cursor.execute(
        "SELECT table_name, column_name, data_type FROM duckdb_columns()"
        " WHERE database_name || '.' || schema_name = ? ORDER BY table_name, column_index",
        [schema],
    )
    tables: dict[str, dict[str, str]] = {}
    for table, column, kind in columns.fetchall():
        tables.setdefault(table, {})[column] = kind
    found = []
    for name, types in sorted(tables.items(), key=lambda table: _TURN.get(table[0], 0)):
        own = {column: f'"{column}"::{_DELTA_TYPES.get(k, k)}' for column, k in types.items()}
        values = own | _ADDED.get(name, {})
        stored = ", ".join(f'{value} AS "{column}"' for column, value in values.items())
        empty = cursor.sql(f"SELECT {stored} FROM {schema}.{name}").to_arrow_table()
        found.append(Layout(name, types, stored, empty.schema))
    return found
