"""Copies a SQLite file, and shows its rows as tables."""

import hashlib
import math
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from afterrun.errors import AfterrunError, Unknown
from afterrun.model.outcome import Record, Tables
from afterrun.model.values import Json, dump_json
from afterrun.replay.copies.parts import (
    MAX_BYTES,
    MAX_ROWS,
    Changes,
    cannot_write,
    check_row_count,
    keyed,
    row_to_write,
)
from afterrun.replay.sandbox.folders import without_following

_MAX_READ_BYTES = 4 * MAX_BYTES


def copy_database(source: Path, target: Path, named: str) -> None:
    """Make a database from a fixture. The fixture is not opened, as that may write beside it."""
    try:
        if source.stat().st_size > MAX_BYTES:
            raise AfterrunError(
                f"the database {named} is too large to copy for each trial: it has more than "
                f"{MAX_BYTES >> 20} MB. Keep only the rows that the task needs."
            )
        if source.suffix.lower() != ".sql":
            return _copy_with_logs(source, target)
        with closing(sqlite3.connect(target)) as database:
            database.execute("PRAGMA synchronous = OFF")
            database.executescript(source.read_text("utf-8-sig"))
            database.commit()
    except (OSError, UnicodeError, sqlite3.Error) as error:
        cause = getattr(error, "strerror", error)
        raise AfterrunError(f"the database {named} cannot be made: {cause}. Correct it.") from None


def _copy_with_logs(source: Path, target: Path) -> None:
    """Copy a database with its logs, which may hold commits or the undoing of a broken one."""
    for suffix in ("", "-wal", "-journal"):
        if not suffix or os.path.lexists(f"{source}{suffix}"):
            with (
                open(f"{source}{suffix}", "rb", opener=without_following) as reading,
                open(f"{target}{suffix}", "wb") as writing,
            ):
                if os.fstat(reading.fileno()).st_size > _MAX_READ_BYTES:
                    raise OSError(0, f"it has more than {_MAX_READ_BYTES >> 20:,} MB")
                shutil.copyfileobj(reading, writing)


class SqliteCopy:
    """The copy at `path`, which is inside the lent folder `top`."""

    def __init__(self, path: Path, top: Path) -> None:
        self.path, self.address, self._top = path, str(path), top

    def table_names(self) -> list[str]:
        with self._opened() as database:
            return _table_names(database)

    def structure(self) -> str:
        with self._opened() as database:
            return str(database.execute("SELECT sql FROM sqlite_master ORDER BY name").fetchall())

    def read(self) -> Tables:
        tables: Tables = {}
        with self._opened() as database:
            for table in _table_names(database):
                found = database.execute(f"SELECT * FROM {_quoted(table)} LIMIT {MAX_ROWS + 1}")
                names = [column[0] for column in found.description]
                rows = [dict(zip(names, map(_as_json, row), strict=True)) for row in found]
                tables[table] = keyed(rows, _columns(database, table)[1])
                check_row_count(tables)
        return tables

    def write(self, changes: Changes, is_strict: bool) -> None:
        with closing(sqlite3.connect(self.path)) as database, database:
            for table, records in changes.items():
                columns, key = _columns(database, table)
                for name, record in records.items():
                    row, known_by = row_to_write(table, name, record or {}, columns, key, is_strict)
                    try:
                        if known_by:
                            _write_row(database, table, known_by, row, is_removed=record is None)
                    except (sqlite3.Error, OverflowError) as error:
                        raise cannot_write(table, name, error) from None

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """Open a copy of the copy, so that SQLite follows no link and disturbs no running trial."""
        try:
            if not self.path.parent.resolve().is_relative_to(self._top):
                raise OSError(0, "its folder is a link")
            with tempfile.TemporaryDirectory(dir=self._top.parent) as folder:
                _copy_with_logs(self.path, own := Path(folder, "database"))
                with closing(sqlite3.connect(own)) as database:
                    database.text_factory = lambda text: text.decode(errors="replace")
                    database.execute("PRAGMA trusted_schema = OFF")
                    yield database
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", error)
            raise Unknown(f"the SQLite database cannot be read: {cause}") from None


def _table_names(database: sqlite3.Connection) -> list[str]:
    """Return the user's tables, without those in which a search index keeps its data."""
    inner = {row[1] for row in database.execute("PRAGMA table_list") if row[2] == "shadow"}
    names = []
    for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
        if name not in inner and not name.startswith("sqlite_"):
            with suppress(sqlite3.OperationalError):  # A virtual table may need an extension.
                database.execute(f"SELECT 1 FROM {_quoted(name)} LIMIT 0")
                names.append(name)
    return sorted(names)


def _columns(database: sqlite3.Connection, table: str) -> tuple[list[str], list[str]]:
    """Return the columns that can be written, and those of the primary key."""
    found = database.execute("SELECT pk, name FROM pragma_table_info(?)", [table]).fetchall()
    return [name for _, name in found], [name for place, name in sorted(found) if place]


def _write_row(
    database: sqlite3.Connection, table: str, known_by: list[str], row: Record, is_removed: bool
) -> None:
    values = {c: dump_json(v) if isinstance(v, dict | list) else v for c, v in row.items()}
    table, wanted = _quoted(table), [values[column] for column in known_by]
    where = " AND ".join(f"{_quoted(column)} IS ?" for column in known_by)
    selected = ", ".join(f"{_quoted(column)} IS ?" for column in values)
    query = f"SELECT {selected} FROM {table} WHERE {where}"
    is_same = database.execute(query, [*values.values(), *wanted]).fetchone()
    if is_removed:
        database.execute(f"DELETE FROM {table} WHERE {where}", wanted)
    elif is_same is None:
        names, marks = ", ".join(map(_quoted, values)), ", ".join("?" * len(values))
        database.execute(f"INSERT INTO {table} ({names}) VALUES ({marks})", [*values.values()])
    # Writing a value that is there already would set off the table's triggers.
    elif changed := [column for column, same in zip(values, is_same, strict=True) if not same]:
        sets = ", ".join(f"{_quoted(column)} = ?" for column in changed)
        query = f"UPDATE {table} SET {sets} WHERE {where}"
        database.execute(query, [*(values[column] for column in changed), *wanted])


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _as_json(value: Json) -> Json:
    if isinstance(value, bytes):
        return {"sha256": hashlib.sha256(value).hexdigest(), "size": len(value)}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
