"""What the rest of the store asks of its tables, whether one file holds them or a lake."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.resources import files
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow

from afterrun.errors import AfterrunError
from afterrun.store.rows import Columns
from afterrun.store.rows import Row as Row

MEMORY_LIMIT = "1GB"


Cursor = duckdb.DuckDBPyConnection


class StorageFault(AfterrunError):
    """The fault is the machine's and not the data's, so the same call may succeed later."""


STORAGE_FAULTS = (
    StorageFault,
    OSError,
    duckdb.IOException,
    duckdb.OutOfMemoryException,
    duckdb.TransactionException,
    duckdb.FatalException,
)
SPILL_LIMIT = "2GB"


class ListFilter(NamedTuple):
    """SQL that follows a column and tests it against a list, which is the query's next parameter.

    Each kind of store has its own, because each is fast with a different form.
    """

    texts: str
    numbers: str


class Transaction:
    """It sees each table as it first found it, with its own changes."""

    _schema = "internal"

    def __init__(self, cursor: Cursor, in_list: ListFilter) -> None:
        self.cursor = cursor
        self.in_list = in_list

    def rows(self, query: str, *parameters: object) -> list[Row]:
        rows: list[Row] = self._table(query, parameters).to_pylist()
        return rows

    def columns(self, query: str, *parameters: object) -> Columns:
        found: Columns = self._table(query, parameters).to_pydict()
        return found

    def insert(self, table: str, rows: Sequence[Row]) -> None:
        if rows:
            self.insert_columns(table, {key: list(map(itemgetter(key), rows)) for key in rows[0]})

    def insert_columns(self, table: str, values: Columns, same: Row | None = None) -> None:
        """`same` has the columns whose value is that of every row."""
        if size := len(next(iter(values.values()))):
            values = values | {name: [value] * size for name, value in (same or {}).items()}
            arrays = {name: pyarrow.array(own, _type(name, own[0])) for name, own in values.items()}
            self.cursor.register("incoming", pyarrow.table(arrays))
            self.cursor.execute(f"INSERT INTO {self._schema}.{table} BY NAME FROM incoming")
            self.cursor.unregister("incoming")

    def delete(self, table: str, column: str, values: list[str] | list[int] | list[float]) -> bool:
        """The rows that have one of these values. False if there surely was none."""
        query = f"DELETE FROM internal.{table} WHERE {column} IN (SELECT unnest(?))"
        return bool(values) and self.cursor.execute(query, [values]).fetchone() != (0,)

    def _table(self, query: str, parameters: Sequence[object]) -> pyarrow.Table:
        return self.cursor.sql(query, params=parameters).to_arrow_table()


class Database(ABC):
    """Its tables are in the schema `internal`, with the users' views over them."""

    in_list: ListFilter
    # How many conversations one transaction should write, and delete.
    traces_per_write, traces_per_delete = 200, 20_000
    remedy = "Check the disk"
    """The advice to give when a read fails."""
    lake_url: str | None = None
    """Where the lake is, or None if the store is a file."""
    folders: Sequence[Path] = ()
    """The store's folders outside the project, whose disks must have room."""

    @abstractmethod
    def cursor(self) -> AbstractContextManager[Cursor]: ...

    @abstractmethod
    def writing(self) -> AbstractContextManager[Transaction]:
        """What it changes is stored when this exits."""

    @abstractmethod
    def purging(self) -> AbstractContextManager[None]:
        """What is deleted within it leaves no bytes behind."""

    @abstractmethod
    def forget(
        self, ids: set[str], log_digests: set[str], request: str, dry_run: bool
    ) -> list[str]:
        """Purge these traces, transcripts and log records, and return the ids that it covers.

        `request` names whose data this is, so that asking again can finish an interrupted purge.
        """

    @abstractmethod
    def copy(self) -> Path:
        """Copy everything that is committed to a new file, while writes go on."""

    @abstractmethod
    def close(self) -> None: ...

    @contextmanager
    def reading(self) -> Iterator[Transaction]:
        with self.cursor() as cursor:
            cursor.begin()
            yield Transaction(cursor, self.in_list)

    def rows(self, query: str, *parameters: object) -> list[Row]:
        with self.reading() as snapshot:
            return snapshot.rows(query, *parameters)


def start_duckdb(spill: Path, **settings: str | int) -> Cursor:
    return duckdb.connect(
        config={
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": str(spill),
            "max_temp_directory_size": SPILL_LIMIT,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            **settings,
        }
    )


def lock_down(connection: Cursor) -> None:
    """From here on, no query can open a file or change a setting that matters."""
    connection.execute(
        "SET GLOBAL TimeZone = 'UTC';"
        "SET allowed_configs = ['operator_memory_limit', 'memory_limit', 'max_vacuum_tasks'];"
        "SET enable_external_access = false; SET lock_configuration = true"
    )


def migrations() -> list[str]:
    steps = (files("afterrun.store") / "migrations").iterdir()
    return [step.read_text("utf-8") for step in sorted(steps, key=lambda step: step.name)]


def views_script(own: str) -> str:
    """`own` names the file with those that differ between a file and a lake."""
    package = files("afterrun.store")
    return "\n".join((package / name).read_text("utf-8") for name in (own, "views.sql"))


def _type(column: str, first: object) -> pyarrow.DataType | None:
    if column.endswith("_ns"):  # Arrow would guess a signed type, too small for the largest
        return pyarrow.uint64()
    return pyarrow.string() if isinstance(first, (bytes, str)) else None
