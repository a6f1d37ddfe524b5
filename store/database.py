"""Defines the interface to the store's tables, which a file and a lake both implement."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from importlib.resources import files
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow

from afterrun import machine
from afterrun.errors import AfterrunError
from afterrun.model.spans import Span
from afterrun.store.rows import Columns, Row, span_columns

_ROWS_IN_RANGE = 8192
_SPILL_LIMIT = "2GB"

Cursor = duckdb.DuckDBPyConnection
Among = Collection[str] | None
"""A promise that each row which a query needs has one of these values as a key.

A lake then reads only the files that have them. `KEYS` in lake/layout.py lists each table's keys.
"""
ID_START = 8
"""The first so many characters of a transcript's id are a key too."""
NUMBERED_TABLES = ("transcripts", "messages", "tool_calls", "grades", "past_grades")
"""In a file, their column `saved_in` has the number of the transaction that saved the row."""


class Part(NamedTuple):
    """The transcripts and grades that started in one hour, and were saved in one range."""

    hour: int
    range: int = 0
    """The lowest `saved_in` of the range. A lake has one range."""


class Version(NamedTuple):
    """The state of a part, which changes with its rows or with `outlived`."""

    contents: Hashable
    rows: int = 0
    """How many rows it has, if that is known."""
    last_saved: int | None = None
    """The highest `saved_in` of its rows, or None if it has the whole hour."""
    times: tuple[datetime, datetime] | None = None
    """When its first and its last row started, if that is known."""


Versions = Mapping[Part, Version]


@dataclass
class Above:
    """A promise like `Among`, for a query of one table: each row that it needs exceeds a value."""

    column: str
    value: int


class StorageFault(AfterrunError):
    """Storage failed because of the machine and not the data, so a retry may succeed."""


STORAGE_FAULTS = (
    StorageFault,
    OSError,
    duckdb.IOException,
    duckdb.OutOfMemoryException,
    duckdb.TransactionException,
    duckdb.FatalException,
)


class ListFilter(NamedTuple):
    """SQL that follows a column and tests it against a list, which is the query's next parameter.

    Each kind of store has its own, because each is fast with a different form.
    """

    texts: str
    numbers: str


class Transaction:
    """Reads and changes the tables.

    It sees each table as it was when first read, plus the transaction's own changes.
    """

    _schema = "internal"
    _has_row_ids = True

    def __init__(self, cursor: Cursor, in_list: ListFilter) -> None:
        self.cursor = cursor
        self.in_list = in_list

    def rows(self, query: str, *parameters: object, among: Among | Above = None) -> list[Row]:
        rows: list[Row] = self._table(query, parameters, among).to_pylist()
        return rows

    def columns(self, query: str, *parameters: object, among: Among = None) -> Columns:
        found: Columns = self._table(query, parameters, among).to_pydict()
        return found

    def arrow(self, query: str, *parameters: object) -> pyarrow.Table:
        return self._table(query, parameters, None)

    def fetch(
        self, columns: str, table: str, key: str, keys: list[str], where: str = "true"
    ) -> pyarrow.Table:
        """Return columns of long text, from the rows whose column `key` has one of these values.

        DuckDB tests a list of keys only after it has decompressed the columns of every row. So this
        first finds where the rows are. A condition `where` that they all meet can shorten that.
        """
        chosen = f"FROM internal.{table} WHERE {where} AND {key} {self.in_list.texts}"
        if self._has_row_ids:
            ranges = self.rows(
                "SELECT printf('rowid BETWEEN %d AND %d', min(rowid), max(rowid)) AS test,"
                f" count(*) AS rows {chosen} GROUP BY rowid // {_ROWS_IN_RANGE}",
                keys,
            )
            within = " OR ".join(one["test"] for one in ranges) or "false"
            found = self._table(f"SELECT {columns} {chosen} AND ({within})", [keys], keys)
            # A checkpoint can renumber the rows, even during this transaction.
            if len(found) == sum(one["rows"] for one in ranges):
                return found
        return self._table(f"SELECT {columns} {chosen}", [keys], keys)

    def insert(self, table: str, rows: Sequence[Row]) -> None:
        if rows:
            self.insert_columns(table, {key: list(map(itemgetter(key), rows)) for key in rows[0]})

    def insert_columns(self, table: str, values: Columns, constants: Row | None = None) -> None:
        """Insert rows that are given by column.

        `constants` holds the columns that have the same value in every row.
        """
        if size := len(next(iter(values.values()))):
            values = values | {name: [value] * size for name, value in (constants or {}).items()}
            arrays = {name: pyarrow.array(c, _arrow_type(name, c[0])) for name, c in values.items()}
            self.cursor.register("incoming", pyarrow.table(arrays))
            self.cursor.execute(f"INSERT INTO {self._schema}.{table} BY NAME FROM incoming")
            self.cursor.unregister("incoming")

    def insert_spans(self, spans: list[Span], constants: Row) -> None:
        self.insert_columns("spans", span_columns(spans, lambda attributes: attributes), constants)

    def insert_transcripts(self, rows: list[Row]) -> None:
        self.insert("transcripts", [row | {"document": b"".join(row["document"])} for row in rows])

    def delete(self, table: str, column: str, values: list[str] | list[int] | list[float]) -> bool:
        """Delete the rows whose column has one of these values.

        Return False if it is certain that there were none.
        """
        query = f"DELETE FROM {self._schema}.{table} WHERE {column} IN (SELECT unnest(?))"
        return bool(values) and self.cursor.execute(query, [values]).fetchone() != (0,)

    def _table(
        self, query: str, parameters: Sequence[object], among: Among | Above
    ) -> pyarrow.Table:
        return self.cursor.sql(query, params=parameters).to_arrow_table()


class Database(ABC):
    """Gives access to the tables in the schema `internal`, and to the users' views over them."""

    in_list: ListFilter
    traces_per_delete = 20_000
    """How many traces one transaction should delete."""
    remedy = "Check the disk"
    """The advice to give when a read fails."""
    lake_url: str | None = None
    """Where the lake is, or None if the store is a file."""
    folders: Sequence[Path] = ()
    """The store's folders outside the project, whose disks must have room."""
    saved_with = "true"
    """A quick test of messages and tool calls, true if their transcript meets the condition {}."""

    @abstractmethod
    def cursor(self) -> AbstractContextManager[Cursor]: ...

    @abstractmethod
    def writing(self) -> AbstractContextManager[Transaction]:
        """Open a transaction that is committed when the block ends."""

    @abstractmethod
    def reading_parts(self) -> AbstractContextManager[tuple[Transaction, Versions]]:
        """Open a transaction for reading, with the version of each part as that sees it."""

    @abstractmethod
    def purging(self) -> AbstractContextManager[None]:
        """Open a block whose deletions leave none of the deleted bytes in storage."""

    @abstractmethod
    def forget(
        self, ids: set[str], log_digests: set[str], request: str, dry_run: bool
    ) -> list[str]:
        """Purge these traces, transcripts and log records, and return the ids that it covers.

        `request` names whose data this is, so that asking again can finish an interrupted purge.
        """

    def sweep(self) -> None:  # noqa: B027
        """Delete the shared texts that only deleted rows used. A lake shares none."""

    @abstractmethod
    def copy(self) -> Path:
        """Copy everything that is committed to a new file, while writes go on."""

    @abstractmethod
    def close(self) -> None: ...

    def checkpoint(self) -> None:  # noqa: B027 (a lake keeps no changes in memory)
        """Write out the committed changes that are also held in memory."""

    @contextmanager
    def reading(self) -> Iterator[Transaction]:
        """Open a transaction for reading, so that several queries see the same data."""
        with self.cursor() as cursor:
            cursor.begin()
            yield Transaction(cursor, self.in_list)

    def rows(self, query: str, *parameters: object, among: Among = None) -> list[Row]:
        with self.reading() as snapshot:
            return snapshot.rows(query, *parameters, among=among)


@cache
def memory_limit() -> int:
    """Return the bytes that DuckDB may use. The other half is for Python and the workers."""
    return machine.memory() // 2


def start_duckdb(spill: Path, **settings: str | int) -> Cursor:
    """Start an in-memory DuckDB with limited memory, which spills to this folder."""
    return duckdb.connect(
        config={
            "memory_limit": f"{memory_limit()}B",
            "threads": machine.cores(),
            "temp_directory": str(spill),
            "max_temp_directory_size": _SPILL_LIMIT,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            **settings,
        }
    )


def lock_down(connection: Cursor) -> None:
    """Stop later queries from opening files, or from changing any setting but those for memory."""
    connection.execute(
        "SET GLOBAL TimeZone = 'UTC';"
        "SET allowed_configs = ['operator_memory_limit', 'memory_limit', 'max_vacuum_tasks'];"
        "SET enable_external_access = false; SET lock_configuration = true"
    )


def migrations() -> list[str]:
    """Return the migration scripts in order. Their number is the store's current format."""
    steps = (files("afterrun.store") / "migrations").iterdir()
    return [step.read_text("utf-8") for step in sorted(steps, key=lambda step: step.name)]


def views_script(base_views: str) -> str:
    """Return the SQL that creates all views.

    `base_views` names the script with the views that differ between a file and a lake.
    """
    package = files("afterrun.store")
    return "\n".join((package / name).read_text("utf-8") for name in (base_views, "views.sql"))


def _arrow_type(column: str, first: object) -> pyarrow.DataType | None:
    if column.endswith("_ns"):  # Arrow would guess a signed type, too small for the largest
        return pyarrow.uint64()
    return pyarrow.string() if isinstance(first, (bytes, str)) else None
