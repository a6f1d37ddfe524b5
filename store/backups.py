"""A backup is a copy of the database file with one more table, which holds the project's key."""

from contextlib import closing
from pathlib import Path

import duckdb

from afterrun.errors import AfterrunError
from afterrun.store.database import Cursor, Database, StorageFault, engine, shut_in
from afterrun.store.file import BLOCK_BYTES, DISK_FULL, ROW_GROUP, literal
from afterrun.store.upgrades import refuse_newer

_HAS_TABLE = "FROM duckdb_tables() WHERE schema_name = 'internal' AND table_name = ?"
_BOOKKEEPING = {"format", "marks", "refusals", "settled", "sign_outs"}


def add_key(path: Path, key: bytes) -> None:
    """To a copy that nothing has open."""
    with closing(engine(path.with_name("spill"))) as connection:
        try:
            connection.execute(f"ATTACH {literal(path)} AS copy")
            connection.execute("CREATE TABLE copy.internal.backup AS SELECT ?::BLOB AS key", [key])
            connection.execute("CHECKPOINT copy")
        except duckdb.Error as error:
            raise StorageFault(
                f"cannot finish the copy: {_cause(error)}. Check the disk."
            ) from None


def key_in(database: Database) -> bytes | None:
    """The key of a file that was put in place from a backup."""
    if not database.rows(_HAS_TABLE, "backup"):
        return None
    return bytes(database.rows("SELECT key FROM internal.backup")[0]["key"])


def drop_key(database: Database) -> None:
    """Whoever may query must not read it."""
    with database.writing() as tables:
        tables.cursor.execute("DROP TABLE internal.backup")


def copy_checked(backup: Path, target: Path) -> None:
    """Copies row by row, so that DuckDB tests the checksum of every block that is in use."""
    with closing(engine(target.with_name("spill"), default_block_size=BLOCK_BYTES)) as connection:
        try:
            _attach(connection, backup)
            if not connection.execute(_HAS_TABLE, ["format"]).fetchall():
                raise AfterrunError(
                    f"{backup} is not a backup. Name a file that `afterrun backup` wrote."
                )
            [(version,)] = connection.execute("SELECT version FROM old.internal.format").fetchall()
            refuse_newer(version, str(backup))
            connection.execute(f"ATTACH {literal(target)} AS new (ROW_GROUP_SIZE {ROW_GROUP})")
            shut_in(connection)
            connection.execute("COPY FROM DATABASE old TO new; CHECKPOINT new")
        except duckdb.Error as error:
            if DISK_FULL in str(error):
                problem = f"the disk has no room for {backup}. Free some"
            else:
                problem = f"{backup} is damaged, or is no backup: {_cause(error)}. Try another copy"
            raise AfterrunError(f"{problem}; nothing was changed.") from None


def holds_data(path: Path) -> bool:
    """A file that cannot be read may."""
    with closing(engine(path.with_name("spill"))) as connection:
        try:
            _attach(connection, path)
            query = "SELECT table_name FROM duckdb_tables() WHERE schema_name = 'internal'"
            names = {name for (name,) in connection.execute(query).fetchall()}
            return "format" not in names or any(
                connection.table(f"old.internal.{name}").limit(1).fetchall()
                for name in names - _BOOKKEEPING
            )
        except duckdb.Error:
            return True


def _attach(connection: Cursor, path: Path) -> None:
    connection.execute(f"ATTACH {literal(path.absolute())} AS old (TYPE duckdb, READ_ONLY)")


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")
