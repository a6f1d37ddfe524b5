"""`backup` and `restore`."""

import os
import re
import shutil
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from afterrun.api import backups
from afterrun.api.backups import REPLACED_PREFIX
from afterrun.client import SERVER_URL, connect, hold_file
from afterrun.errors import AfterrunError
from afterrun.project.settings import Project, owner_only, secret_key
from afterrun.project.yaml_files import short_path
from afterrun.store.file import (
    FileDatabase,
    add_backup_key,
    copy_backup,
    holds_data,
    read_backup_key,
)
from afterrun.store.metadata import TICKET_SECONDS, needs_grading, record_sign_out
from afterrun.store.summaries import row_counts
from afterrun.workflows.common import Progress


@dataclass
class Restored:
    rows: dict[str, int]
    """Of the main views."""
    has_key: bool
    needs_grading: bool
    replaced: str | None = None
    """The folder that now holds the store that was there."""


def back_up(project: Project, target: Path, progress: Progress) -> int:
    """Gives the size. The file appears only once it is whole."""
    if target.exists():
        raise AfterrunError(f"{target} exists. Name a new file, such as backup-2.duckdb.")
    if not target.absolute().parent.is_dir():
        raise AfterrunError(f"there is no folder {target.parent}. Make it first.")
    draft = target.with_name(f".{target.name}.new")
    try:
        with (
            open(draft, "wb", opener=owner_only) as file,
            connect(project) as service,
        ):
            name, size = service.start_backup()
            while piece := service.backup_piece(name, file.tell()):
                file.write(piece)
                progress(file.tell(), size)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    return size


def restore(project: Project, backup: Path, key_file: Path | None, replace: bool) -> Restored:
    """The store is touched only once a copy of the backup is checked and migrated. The copy
    carries the key, so one rename puts both in place."""
    _refuse_other_stores(project)
    if not backup.is_file():
        raise AfterrunError(f"there is no file {backup}. Name one that `afterrun backup` wrote.")
    key, path = _key_from(key_file) if key_file else None, project.database_path
    with hold_file(project) as server:
        if server:
            raise AfterrunError(f"the server at {server.url} has the store open. Stop it first.")
        is_occupied = path.exists() and holds_data(path)
        if is_occupied and not replace:
            raise AfterrunError(
                f"{short_path(path)} already holds data. Add --replace to set it aside, or "
                "restore in another folder."
            )
        staging = project.data_dir / "restoring"
        shutil.rmtree(staging, ignore_errors=True)  # left by a restore that was killed
        staging.mkdir(mode=0o700)
        try:
            restored = _prepare(project, backup, copy := staging / path.name, key)
            restored.replaced = short_path(_set_aside(project)) if is_occupied else None
            _log_of(path).unlink(missing_ok=True)  # DuckDB would replay it into the new file
            copy.replace(path)
        finally:
            shutil.rmtree(staging)
        with closing(FileDatabase(path)) as database:
            backups.adopt_key(project, database)
    return restored


def _refuse_other_stores(project: Project) -> None:
    if os.environ.get(SERVER_URL):
        raise AfterrunError(
            f"{SERVER_URL} names a server, and `restore` works on this machine. Stop the server "
            f"and run it in the server's folder, or unset {SERVER_URL}."
        )
    if project.lake():
        raise AfterrunError(
            "`restore` writes one file, and this store is a lake. Take `lake` out of "
            "afterrun.yaml, restore, put it back, and run `afterrun migrate`. To restore a copy "
            "of a lake, name the copy under `lake`."
        )


def _key_from(path: Path) -> bytes:
    with path.open("rb") as file:
        if not re.fullmatch(rb"[0-9a-f]{64}", key := file.read(1000).strip()):
            raise AfterrunError(f"{path} is not a key. Name a copy of .afterrun/key.")
    return key


def _prepare(project: Project, backup: Path, copy: Path, key: bytes | None) -> Restored:
    copy_backup(backup, copy)
    with closing(FileDatabase(copy)) as database:
        own_key = read_backup_key(database)
        if own_key and key not in (None, own_key):
            raise AfterrunError(f"{backup} holds its own key, which is another. Leave --key out.")
        if not (own_key or key):
            backups.record_key_missing(database, secret_key(project))
        # The backup does not know who has signed out since it was made.
        record_sign_out(database, None, time.time() + TICKET_SECONDS)
        rows = row_counts(database)
        restored = Restored(rows, bool(own_key or key), needs_grading(database))
        database.checkpoint()
    if key and not own_key:
        add_backup_key(copy, key)
    return restored


def _set_aside(project: Project) -> Path:
    prefix = f"{REPLACED_PREFIX}{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-"
    folder, path = (
        Path(tempfile.mkdtemp(prefix=prefix, dir=project.data_dir)),
        project.database_path,
    )
    backups.write_key(folder / "key", secret_key(project))
    for file in filter(Path.exists, (_log_of(path), path)):
        file.rename(folder / file.name)
    return folder


def _log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.wal")
