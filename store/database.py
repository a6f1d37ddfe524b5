"""Opening the file, bringing it up to date, and the one way to write to it."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

import duckdb
import pyarrow

from afterrun.errors import AfterrunError

Cursor = duckdb.DuckDBPyConnection
Row = dict[str, Any]

MEMORY_LIMIT = "1GB"


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._write_lock = threading.RLock()
        self._connection = duckdb.connect(
            config={
                "memory_limit": MEMORY_LIMIT,
                "temp_directory": str(path.with_name("spill")),
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
            }
        )
        try:
            self._attach()
            self._migrate()
        except BaseException:
            self._connection.close()
            raise

    def close(self) -> None:
        with self._write_lock:
            self._connection.close()

    @contextmanager
    def cursor(self) -> Iterator[Cursor]:
        with self._connection.cursor() as cursor:
            cursor.execute("USE afterrun")
            yield cursor

    @contextmanager
    def writing(self) -> Iterator[Cursor]:
        """One transaction at a time, so that none can conflict. It is on disk when this exits."""
        with self._write_lock, self.cursor() as cursor:  # closing the cursor rolls back
            cursor.begin()
            yield cursor
            cursor.commit()

    def rows(self, query: str, *parameters: object) -> list[Row]:
        with self.cursor() as cursor:
            return fetch(cursor, query, *parameters)

    def _attach(self) -> None:
        literal = str(self.path).replace("'", "''")
        try:
            # Small row groups keep checkpoints short. The file does not remember the size.
            self._connection.execute(f"ATTACH '{literal}' AS afterrun (ROW_GROUP_SIZE 8192)")
        except duckdb.Error as error:
            cause = " ".join(str(error).split())
            advice = (
                "Close the other program that has it open"
                if "lock" in cause.lower().split()
                else "Restore it from a backup, or move it away to start afresh"
            )
            raise AfterrunError(f"cannot open the database: {cause}. {advice}.") from None
        self._connection.execute(
            "SET GLOBAL TimeZone = 'UTC'; SET enable_external_access = false;"
            "SET lock_configuration = true"
        )

    def _migrate(self) -> None:
        package = files("afterrun.store")
        steps = sorted((package / "migrations").iterdir(), key=lambda step: step.name)
        views = (package / "views.sql").read_text("utf-8")
        wanted = {"version": len(steps), "views": hashlib.sha256(views.encode()).hexdigest()}
        is_new = not self.rows("FROM duckdb_tables() WHERE table_name = 'format'")
        [found] = [{"version": 0}] if is_new else self.rows("FROM internal.format")
        if found["version"] > len(steps):
            raise AfterrunError(
                f"{self.path} has format {found['version']}, and this Afterrun reads up to "
                f"{len(steps)}. Upgrade Afterrun; the file was not touched."
            )
        if found == wanted:
            return
        with self.writing() as cursor:
            cursor.execute("CREATE SCHEMA IF NOT EXISTS internal")
            for step in steps[found["version"] :]:
                cursor.execute(step.read_text("utf-8"))
            cursor.execute(views)
            cursor.execute(
                "CREATE OR REPLACE TABLE internal.format AS"
                " SELECT $version AS version, $views AS views",
                wanted,
            )


def fetch(cursor: Cursor, query: str, *parameters: object) -> list[Row]:
    rows: list[Row] = cursor.sql(query, params=parameters).to_arrow_table().to_pylist()
    return rows


def insert(cursor: Cursor, table: str, rows: Sequence[Row]) -> None:
    if not rows:
        return
    # Arrow would guess a signed type, which the largest nanosecond times do not fit.
    columns = {
        name: pyarrow.array(
            [row[name] for row in rows], pyarrow.uint64() if name.endswith("_ns") else None
        )
        for name in rows[0]
    }
    cursor.register("incoming", pyarrow.table(columns))
    cursor.execute(f"INSERT INTO internal.{table} BY NAME FROM incoming")
    cursor.unregister("incoming")


# Follows a column in a query, and takes a list as its parameter.
ANY_OF = "IN (SELECT unnest(?::VARCHAR[]))"
