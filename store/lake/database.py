"""DuckDB in memory, with the store's tables as views of Delta tables."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow
from deltalake.exceptions import TableNotFoundError
from pyarrow import compute

from afterrun.store.database import (
    ANY_NUMBER,
    ANY_OF,
    Cursor,
    Database,
    Row,
    StorageFault,
    Transaction,
    engine,
    migrations,
    shut_in,
    views,
)
from afterrun.store.lake.layout import layouts
from afterrun.store.lake.place import Place
from afterrun.store.lake.scan import Scan
from afterrun.store.lake.table import ONLY_IF_NEXT, Table, create, open_table, persist
from afterrun.store.span_rows import Columns
from afterrun.store.upgrades import refuse_newer, upgrade_rows

# The migrations' tables. They hold a transaction's new rows until it ends, and never any others.
_PENDING = "pending.internal"
# An empty table whose properties are the lake's. It is made last, and so shows that all are there.
_ABOUT = "private"
_FORMAT, _KEY = "afterrun.format", "afterrun.key"


class LakeTransaction(Transaction):
    _schema = _PENDING

    def __init__(self, cursor: Cursor, tables: dict[str, Table], location: Place) -> None:
        super().__init__(cursor)
        self._tables, self._location = tables, location
        self._scans = {name: Scan(table) for name, table in tables.items()}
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
        # DuckDB hands Arrow a list to filter by, but not a subquery.
        query = query.replace(ANY_OF, "IN ?::VARCHAR[]").replace(ANY_NUMBER, "IN ?::BIGINT[]")
        try:
            return super()._table(query, parameters)
        except duckdb.Error as error:  # else a trace would be taken for unreadable
            raise self._location.fault(error) from error


class LakeDatabase(Database):
    traces_per_write, traces_per_delete = 2000, 200_000  # each commit costs much, whatever its size
    remedy = "Try again, and check the lake if it goes on"  # `forget` takes files away at once

    def __init__(self, url: str, scratch: Path, first_key: Callable[[], bytes] | None) -> None:
        """With `first_key`, it makes the lake if there is none."""
        self.location = Place(url)
        self._write_lock = threading.RLock()
        self._connection = engine(scratch / f"spill-{os.urandom(8).hex()}")
        self._connection.execute("ATTACH ':memory:' AS pending; CREATE SCHEMA pending.internal")
        self._connection.execute(f"USE pending; {' '.join(migrations())}; USE memory")
        shut_in(self._connection)
        found = layouts(self._connection, _PENDING)
        self.tables = {layout.name: Table(self.location, layout) for layout in found}
        """In the order of their commits."""
        with self.cursor() as cursor:
            own = "".join(layout.view(_PENDING) for layout in found)
            cursor.execute(f"CREATE SCHEMA internal; {own} {views('lake_views.sql')}")
        about = self._about(first_key)
        refuse_newer(found_format := int(about[_FORMAT]), f"the lake at {url}")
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
            persist(self.location, raise_format)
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
            create(self.location, _ABOUT, pyarrow.schema({"nothing": pyarrow.bool_()}), about, [])
        return self._about(None)
