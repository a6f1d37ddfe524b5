"""Copies the whole store: to a backup, back from one, or from its file to a lake.

These are the commands `backup`, `restore` and `migrate`.
"""

import logging
import os
import re
import shutil
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from afterrun.api import backups
from afterrun.api.backups import REPLACED_PREFIX, Restored
from afterrun.client import SERVER_URL, connect, hold_file, open_file, open_lake, require_lake
from afterrun.errors import AfterrunError
from afterrun.project.settings import Project, owner_only, secret_key
from afterrun.project.yaml_files import short_path
from afterrun.store.file import FileDatabase
from afterrun.store.file_backups import add_backup_key, copy_backup, holds_data, read_backup_key
from afterrun.store.metadata import TICKET_SECONDS, needs_grading, record_sign_out
from afterrun.store.summaries import row_counts
from afterrun.workflows import Progress

log = logging.getLogger(__name__)


@dataclass
class Migrated:
    """What `migrate` copied, and where to."""

    file: str
    lake: str
    rows: dict[str, int]
    """The number of rows in each of the file's main views, all of which the lake now has."""


def back_up(project: Project, place: str, progress: Progress) -> int:
    """Write a backup to `target`, and return its size.

    The file appears only once it is complete.
    """
    if project.lake() and not os.environ.get(SERVER_URL):
        require_lake(project, "`backup`")
        from afterrun.workflows import lake_backup

        return lake_backup.back_up(project, place, progress)
    if (target := Path(place)).exists():
        raise AfterrunError(f"{target} exists. Name a new file, such as backup-2.duckdb.")
    if not target.absolute().parent.is_dir():
        raise AfterrunError(f"there is no folder {target.parent}. Make it first.")
    partial = target.with_name(f".{target.name}.new")
    try:
        with (
            open(partial, "wb", opener=owner_only) as file,
            connect(project) as api,
        ):
            name, size = api.start_backup()
            while piece := api.backup_piece(name, file.tell()):
                file.write(piece)
                progress(file.tell(), size)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return size


def restore(
    project: Project,
    place: str,
    key_file: Path | None,
    replace: bool,
    progress: Progress = lambda *_: None,
) -> Restored:
    """Make a backup the project's store. With `replace`, a store that holds data is set aside.

    The store is touched only after a copy of the backup has been checked and migrated. The copy
    carries the key, so one rename puts both in place.
    """
    _refuse_other_store(project, backup := Path(place))
    if project.lake():
        if key_file:
            raise AfterrunError("the backup of a lake holds its own key. Leave --key out.")
        require_lake(project, "`restore`")
        from afterrun.workflows import lake_backup

        return lake_backup.restore(project, place, replace, progress)
    if not backup.is_file():
        raise AfterrunError(f"there is no file {backup}. Name one that `afterrun backup` wrote.")
    key, path = _read_key(key_file) if key_file else None, project.database_path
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
        shutil.rmtree(staging, ignore_errors=True)  # A killed restore may have left it.
        staging.mkdir(mode=0o700)
        try:
            restored = _prepare_copy(project, backup, copy := staging / path.name, key)
            restored.replaced = short_path(_set_aside(project)) if is_occupied else None
            # DuckDB would replay an old log into the new file.
            _wal_path(path).unlink(missing_ok=True)
            copy.replace(path)
        finally:
            shutil.rmtree(staging)
        with closing(FileDatabase(path)) as database:
            backups.adopt_key(project, database)
    return restored


def _refuse_other_store(project: Project, backup: Path) -> None:
    if os.environ.get(SERVER_URL):
        raise AfterrunError(
            f"{SERVER_URL} names a server, and `restore` works on this machine. Stop the server "
            f"and run it in the server's folder, or unset {SERVER_URL}."
        )
    if project.lake() and backup.is_file():
        raise AfterrunError(
            f"{backup} is the backup of a file, and this store is a lake. Take `lake` out of "
            "afterrun.yaml, restore, put it back, and run `afterrun migrate`."
        )
    if not project.lake() and ((backup / "private").is_dir() or backup.parts[:1] == ("s3:",)):
        raise AfterrunError(
            "that is the backup of a lake. Say under `lake` in afterrun.yaml where to restore it."
        )


def _read_key(path: Path) -> bytes:
    with path.open("rb") as file:
        if not re.fullmatch(rb"[0-9a-f]{64}", key := file.read(1000).strip()):
            raise AfterrunError(f"{path} is not a key. Name a copy of .afterrun/key.")
    return key


def _prepare_copy(project: Project, backup: Path, copy: Path, key: bytes | None) -> Restored:
    """Copy the backup, migrate the copy, and add the given key if it has none."""
    copy_backup(backup, copy)
    with closing(FileDatabase(copy)) as database:
        own_key = read_backup_key(database)
        if own_key and key not in (None, own_key):
            raise AfterrunError(f"{backup} holds its own key, which is another. Leave --key out.")
        if not (own_key or key):
            backups.record_key_missing(database, secret_key(project))
        # The backup does not know who has signed out since it was made, so sign everyone out.
        record_sign_out(database, None, time.time() + TICKET_SECONDS)
        rows = row_counts(database)
        restored = Restored(rows, bool(own_key or key), needs_grading(database))
        database.checkpoint()
    if key and not own_key:
        add_backup_key(copy, key)
    return restored


def _set_aside(project: Project) -> Path:
    """Move the store to a new folder, with a copy of its key, and return that folder."""
    prefix = f"{REPLACED_PREFIX}{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-"
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=project.data_dir))
    path = project.database_path
    backups.write_key(folder / "key", secret_key(project))
    for file in filter(Path.exists, (_wal_path(path), path)):
        file.rename(folder / file.name)
    return folder


def _wal_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.wal")


def migrate(project: Project, progress: Progress) -> Migrated:
    """Copy the project's file to its lake, and leave the file in place.

    Traces that still wait in the file are graded first. Those that the lake also has a part of are
    graded again afterwards.
    """
    # A lake needs the extra `scale`, which backups do without.
    from afterrun.store.lake.copying import copy_to_lake, traces_in_both

    if not (path := project.database_path).exists():
        raise AfterrunError(f"there is no {short_path(path)} to copy. Run this where `serve` ran.")
    with hold_file(project) as server:
        if server:
            raise AfterrunError(
                f"the server at {server.url} still writes to the file. Stop it first."
            )
        with open_file(project) as (file_api, file), open_lake(project) as (lake_api, lake):
            file_api.pipeline.scheduler.finish_all()
            copy_to_lake(file, lake, progress)
            lake_api.finish(traces_in_both(file, lake))
            if lake.key != secret_key(project):
                log.warning(
                    "another project made this lake, so a redacted value has one stand-in in the "
                    "copied traces and another in new ones. To `forget` a person, give both."
                )
            rows = row_counts(file)
    return Migrated(short_path(path), lake.location.url, rows)
