"""Copies the store for a backup, and looks after the key of stand-ins after a restore.

The key normally lives in a file beside the store. A backup carries it in a table, so that redacted
values keep their stand-ins after a restore.
"""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from afterrun.errors import AfterrunError
from afterrun.model.transcript import MARK_PREFIX
from afterrun.project.settings import Project, owner_only
from afterrun.store.database import Database
from afterrun.store.file_backups import add_backup_key, drop_backup_key, read_backup_key
from afterrun.store.metadata import read_metadata, write_metadata

REPLACED_PREFIX = "replaced-"
"""The start of the name of a folder with a store that `restore` set aside."""

_PIECE_BYTES = 16 * 2**20
_RESTORED_WITHOUT_KEY = "restored without key"


@dataclass
class Restored:
    """What `restore` put in place."""

    rows: dict[str, int]
    """The number of rows in each of the main views."""
    has_key: bool
    needs_grading: bool
    replaced: str | None = None
    """The place to which the earlier store was moved, if there was one."""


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
    """Move the key from a restored backup's table to the key file, if there is such a table.

    This also serves a backup that was put in place by hand. A different earlier key is kept under
    another name.
    """
    if not (key := read_backup_key(database)):
        return
    path = project.data_dir / "key"
    if path.is_file() and (earlier := path.read_bytes().strip()) not in (key, b""):
        # Task files may hold stand-ins that were made with the earlier key.
        write_key(path.with_name(f"key-{_digest(earlier)[:8]}"), earlier)
    write_key(path, key)
    drop_backup_key(database)


def write_key(path: Path, key: bytes) -> None:
    """Replace the key file in one step, with a file that only this user can read."""
    draft = path.with_name(f"{path.name}.new")
    with open(draft, "wb", opener=owner_only) as file:
        file.write(key)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def record_key_missing(database: Database, key_in_use: bytes) -> None:
    """Record a restore without the key, if any stored user or session id is a stand-in."""
    query = (
        "SELECT id FROM internal.transcripts"
        " WHERE contains(user_id, $1) OR contains(session_id, $1) LIMIT 1"
    )
    if database.rows(query, MARK_PREFIX):
        write_metadata(database, _RESTORED_WITHOUT_KEY, _digest(key_in_use))


def may_lack_key(database: Database, key_in_use: bytes) -> bool:
    """Return whether the store was restored without its key, and none was supplied since."""
    return bool(read_metadata(database, _RESTORED_WITHOUT_KEY) == _digest(key_in_use))


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
