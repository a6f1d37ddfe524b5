"""Makes and checks backups of a database file.

A backup is a copy of the file with one more table, which holds the project's key.
"""

from contextlib import closing
from pathlib import Path

import duckdb

from afterrun.errors import AfterrunError
from afterrun.store.database import Cursor, Database, StorageFault, lock_down, start_duckdb
from afterrun.store.file import BLOCK_BYTES, DISK_FULL, ROW_GROUP, sql_literal
from afterrun.store.metadata import refuse_newer_format

_HAS_TABLE = "FROM duckdb_tables() WHERE schema_name = 'internal' AND table_name = ?"
_BOOKKEEPING_TABLES = {"format", "marks", "refusals", "settled", "sign_outs", "unswept"}


def add_backup_key(path: Path, key: bytes) -> None:
    """Add the project's key to a copy of the file. Nothing else may have the copy open."""
    with closing(start_duckdb(path.with_name("spill"))) as connection:
        try:
            connection.execute(f"ATTACH {sql_literal(path)} AS copy")
            connection.execute("CREATE TABLE copy.internal.backup AS SELECT ?::BLOB AS key", [key])
            connection.execute("CHECKPOINT copy")
        except duckdb.Error as error:
            raise StorageFault(
                f"cannot finish the copy: {_short_cause(error)}. Check the disk."
            ) from None


def read_backup_key(database: Database) -> bytes | None:
    """Return the project's key if this file came from a backup and still holds it."""
    if not database.rows(_HAS_TABLE, "backup"):
        return None
    return bytes(database.rows("SELECT key FROM internal.backup")[0]["key"])


def drop_backup_key(database: Database) -> None:
    """Remove the key from a restored file, so that users who may query cannot read it."""
    with database.writing() as tables:
        tables.cursor.execute("DROP TABLE internal.backup")


def copy_backup(backup: Path, target: Path) -> None:
    """Copy a backup to a new file, and fail if it is damaged.

    It is copied row by row, so that DuckDB verifies the checksum of every block in use.
    """
    with closing(
        start_duckdb(target.with_name("spill"), default_block_size=BLOCK_BYTES)
    ) as connection:
        try:
            _attach_read_only(connection, backup)
            if not connection.execute(_HAS_TABLE, ["format"]).fetchall():
                raise AfterrunError(
                    f"{backup} is not a backup. Name a file that `afterrun backup` wrote."
                )
            [(version,)] = connection.execute("SELECT version FROM old.internal.format").fetchall()
            refuse_newer_format(version, str(backup))
            connection.execute(f"ATTACH {sql_literal(target)} AS new (ROW_GROUP_SIZE {ROW_GROUP})")
            lock_down(connection)
            connection.execute("COPY FROM DATABASE old TO new; CHECKPOINT new")
        except duckdb.Error as error:
            if DISK_FULL in str(error):
                problem = f"the disk has no room for {backup}. Free some"
            else:
                problem = (
                    f"{backup} is damaged, or is no backup: {_short_cause(error)}. Try another copy"
                )
            raise AfterrunError(f"{problem}; nothing was changed.") from None


def holds_data(path: Path) -> bool:
    """Return whether a file has more than bookkeeping in it.

    An unreadable one may, so it counts.
    """
    with closing(start_duckdb(path.with_name("spill"))) as connection:
        try:
            _attach_read_only(connection, path)
            query = "SELECT table_name FROM duckdb_tables() WHERE schema_name = 'internal'"
            names = {name for (name,) in connection.execute(query).fetchall()}
            return "format" not in names or any(
                connection.table(f"old.internal.{name}").limit(1).fetchall()
                for name in names - _BOOKKEEPING_TABLES
            )
        except duckdb.Error:
            return True


def _attach_read_only(connection: Cursor, path: Path) -> None:
    connection.execute(f"ATTACH {sql_literal(path.absolute())} AS old (TYPE duckdb, READ_ONLY)")


def _short_cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")
