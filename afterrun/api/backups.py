"""The key of stand-ins after a restore. It travels in a backup, and lives outside the store."""

import hashlib
import os
from pathlib import Path

from afterrun.collector.sensitive import STAND_IN_START
from afterrun.errors import AfterrunError
from afterrun.project.settings import Project, owner_only
from afterrun.store.database import Database
from afterrun.store.file import add_backup_key, drop_backup_key, read_backup_key
from afterrun.store.metadata import read_metadata, write_metadata

REPLACED_PREFIX = "replaced-"
"""The start of the name of a folder with a store that `restore` set aside."""

_PIECE_BYTES = 16 * 2**20
_MISSING = "restored without key"


class BackupCopies:
    """The copies of the store that commands are reading, piece by piece."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._copies: dict[str, Path] = {}

    def start(self, key: bytes) -> tuple[str, int]:
        """Make a copy that holds the key, and return its name and size."""
        copy = self._database.copy()
        add_backup_key(copy, key)
        self._copies[copy.name] = copy
        return copy.name, copy.stat().st_size

    def read(self, name: str, offset: int) -> bytes:
        """Return the piece that starts at `offset`. An empty one ends the copy, and removes it."""
        if not (copy := self._copies.get(name)) or not copy.exists():
            raise AfterrunError("the server no longer has this backup. Start it again.")
        with copy.open("rb") as file:
            file.seek(offset)
            piece = file.read(_PIECE_BYTES)
        if not piece:
            self._copies.pop(name).unlink()
        return piece


def adopt_key(project: Project, database: Database) -> None:
    """Moves the key out of a file that came from a backup, by `restore` or by hand."""
    if not (key := read_backup_key(database)):
        return
    path = project.data_dir / "key"
    if path.is_file() and (earlier := path.read_bytes().strip()) not in (key, b""):
        write_key(path.with_name(f"key-{_digest(earlier)[:8]}"), earlier)  # tasks may be under it
    write_key(path, key)
    drop_backup_key(database)


def write_key(path: Path, key: bytes) -> None:
    draft = path.with_name(f"{path.name}.new")
    with open(draft, "wb", opener=owner_only) as file:
        file.write(key)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def record_key_missing(database: Database, key_in_use: bytes) -> None:
    """Notes it only if people or sessions are stored under stand-ins."""
    query = (
        "SELECT id FROM internal.transcripts"
        " WHERE contains(user_id, $1) OR contains(session_id, $1) LIMIT 1"
    )
    if database.rows(query, STAND_IN_START):
        write_metadata(database, _MISSING, _digest(key_in_use))


def may_lack_key(database: Database, key_in_use: bytes) -> bool:
    """It is false again once the user has put another key in place."""
    return bool(read_metadata(database, _MISSING) == _digest(key_in_use))


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
