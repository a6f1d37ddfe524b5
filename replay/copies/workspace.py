"""Copies a folder, and shows its files as the table `files`."""

import os
import shutil
import stat
from collections.abc import Collection
from contextlib import suppress
from glob import escape
from pathlib import Path

from afterrun.errors import AfterrunError
from afterrun.model.outcome import Tables
from afterrun.replay.copies.parts import MAX_BYTES, Changes
from afterrun.replay.sandbox.folders import entries_in, read_files, write_files

FILES = "files"
_MAX_FILES = 50_000
_BYTECODE = "__pycache__"


class Workspace:
    """A copy of the folder `source`, which it makes at `path`."""

    def __init__(self, source: Path, path: Path, named: str, ignored: Collection[str]) -> None:
        self.source, self.path, self.address = source, path, str(path)
        self._ignored = list(ignored)
        if not source.is_dir():
            raise AfterrunError(f"the workspace {named} is not a folder. Name the one around it.")
        try:
            self._copy(self._entries(named))
        except OSError as error:
            raise AfterrunError(
                f"the workspace {named} cannot be copied: {error.strerror}, for {error.filename}. "
                "Correct that."
            ) from None

    def table_names(self) -> list[str]:
        return [FILES]

    def structure(self) -> str:
        return ""

    def read(self) -> Tables:
        # A folder's own order differs between disks, and would change the task's version.
        return {FILES: dict(sorted(read_files(self.path, self._ignored).items()))}

    def write(self, changes: Changes, is_strict: bool) -> None:
        texts: dict[str, str | None] = {}
        for name, record in changes.get(FILES, {}).items():
            if record is None or isinstance(record.get("text"), str):
                texts[name] = None if record is None else record["text"]
            elif is_strict:
                raise AfterrunError(f"the file {name} has no `text`. Give it one, in quotes.")
        write_files(self.path, texts)

    def leave_out(self, database: Path) -> None:
        """Keep a SQLite file out of the table, since its rows stand for it."""
        name = escape(database.relative_to(self.path).as_posix())
        self._ignored += [name + suffix for suffix in ("", "-wal", "-shm", "-journal")]

    def forget_bytecode(self) -> None:
        """Remove Python's caches, which miss an edit of the same length in the same second."""
        with suppress(OSError):
            for folder, inner, _ in os.walk(self.path) if not self.path.is_symlink() else ():
                if _BYTECODE in inner:
                    shutil.rmtree(os.path.join(folder, _BYTECODE), ignore_errors=True)

    def _entries(self, named: str) -> list[tuple[str, os.DirEntry[str]]]:
        entries, size = [], 0
        for name, entry in entries_in(self.source, [_BYTECODE]):
            entries.append((name, entry))
            size += entry.stat(follow_symlinks=False).st_size
            if len(entries) > _MAX_FILES or size > MAX_BYTES:
                raise AfterrunError(
                    f"the workspace {named} is too large to copy for each trial: it has more than "
                    f"{_MAX_FILES:,} files or {MAX_BYTES >> 20} MB. Keep only what the task needs."
                )
        return entries

    def _copy(self, entries: list[tuple[str, os.DirEntry[str]]]) -> None:
        self.path.mkdir()
        for name, entry in entries:
            copy = self.path / name
            if entry.is_symlink():
                copy.symlink_to(self._link_target(Path(entry)))
            elif entry.is_dir():
                copy.mkdir()
            # A file of this name would lead Git to the real repository.
            elif entry.is_file() and entry.name != ".git":
                shutil.copy2(entry, copy)
                copy.chmod(entry.stat().st_mode & 0o777 | stat.S_IWUSR)

    def _link_target(self, link: Path) -> str:
        """Return where a link's copy leads. None may lead back into the fixture."""
        target = Path(os.path.realpath(link))
        if target.is_relative_to(self.source):
            return os.path.relpath(target, link.parent)
        return str(target)
