"""Lends a temporary folder to programs in the sandbox, and reads back what they left in it.

What they left is untrusted, so a link is reported as a link and is never followed.
"""

import hashlib
import os
import stat
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath, PureWindowsPath

from filelock import FileLock, Timeout

from afterrun.errors import AfterrunError, Unknown
from afterrun.model.outcome import Record
from afterrun.model.values import encodable
from afterrun.project.settings import Project
from afterrun.replay.sandbox.mechanisms import find_mechanisms
from afterrun.replay.sandbox.plan import remove_folder
from afterrun.replay.sandbox.policy import Policy
from afterrun.replay.sandbox.process import Launcher, Overrides, ProcessResult, trial_folder

CACHES = frozenset(
    {
        *(".git", ".hg", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"),
        *(".hypothesis", ".tox", ".nox", ".venv", "node_modules", ".coverage", ".DS_Store"),
    }
)
"""Programs write files and folders of these names as they run, which is no change to a folder."""
MAX_TEXT_BYTES = 2**20
_MAX_FILES, _MAX_BYTES = 100_000, 2**30
_PREFIX, _LOCK = "lent-", "lock"
_GRACE_SECONDS = 60


@contextmanager
def lent_folder() -> Iterator[Path]:
    """Make an empty folder that no trial sees unless it is lent to it, and remove it afterwards."""
    with trial_folder(_PREFIX) as outer, FileLock(outer / _LOCK, thread_local=False):
        _remove_abandoned(outer.parent)
        (folder := outer / "own").mkdir()
        yield folder


def _remove_abandoned(parent: Path) -> None:
    """Remove the folders of runs that were killed. One that is in use is locked, or is new."""
    for outer in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError, Timeout):
            if time.time() - outer.stat().st_mtime > _GRACE_SECONDS:
                with FileLock(outer / _LOCK, timeout=0):
                    remove_folder(outer)


def run_sealed(
    command: list[str],
    folder: Path,
    seconds: float,
    *,
    start_in: Path | None = None,
    stdin: str = "",
    variables: dict[str, str] | None = None,
) -> ProcessResult:
    """Run an untrusted program on a `lent_folder`, with no network and none of the user's keys.

    It raises Unknown where there is no sandbox. The status is None if the time ran out.
    """
    policy = _sealed_policy(Project.find())
    if not policy.settings or find_mechanisms().problem:
        raise Unknown("programs are run only in the sandbox, which is not enforced here")
    given = Overrides(variables or {}, folder=folder, start_in=start_in or folder)
    return run_with(Launcher(policy, seconds), given, command, stdin)


def run_with(
    launcher: Launcher, given: Overrides, command: list[str], stdin: str = ""
) -> ProcessResult:
    """Run a program that is no agent, and so has no runner to talk to, until it ends.

    With no folder to start in, it starts in its own view of the project's.
    """
    own = Launcher(launcher.policy, launcher.timeout, [lambda _: nullcontext(given)])
    with own.start(command, "", stdin=stdin, in_project=not given.start_in) as process:
        return launcher.finish(process)


@lru_cache(8)
def _sealed_policy(project: Project) -> Policy:
    return Policy(project, project.config(), is_sealed=True, passes_variables=False)


def entries_in(
    folder: Path, skipped: Collection[str] = CACHES, patterns: Collection[str] = ()
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield all that is in a folder with its relative path, each folder before what is in it.

    Names in `skipped` are left out, and so are the names and paths that match one of `patterns`.
    """
    waiting = [("", str(folder))]
    for above, path in waiting:
        with os.scandir(path) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        for entry in entries:
            name = above + entry.name
            if entry.name in skipped or any(
                fnmatchcase(one, pattern.strip("/"))
                for pattern in patterns
                for one in (name, entry.name)
            ):
                continue
            yield name, entry
            if entry.is_dir(follow_symlinks=False):
                waiting.append((f"{name}/", entry.path))


def read_files(folder: Path, ignored: Collection[str] = ()) -> dict[str, Record]:
    """Return a folder's files by relative path, without caches, or raise Unknown.

    A record has `text`, or `size` and `sha256` for a binary or large file, or `link`.
    """
    if folder.is_symlink() or not folder.is_dir():
        return {}
    files, size = dict[str, Record](), 0
    try:
        for count, (name, entry) in enumerate(entries_in(folder, CACHES, ignored)):
            size += entry.stat(follow_symlinks=False).st_size
            if count >= _MAX_FILES or size > _MAX_BYTES:
                raise Unknown(
                    f"the folder has more than {_MAX_FILES:,} files or {_MAX_BYTES >> 20:,} MB"
                )
            if entry.is_symlink():
                files[encodable(name)] = {"link": encodable(os.readlink(entry))}
            elif entry.is_file(follow_symlinks=False):
                files[encodable(name)] = _record_of(entry.path)
    except OSError as error:
        raise Unknown(f"the folder's files cannot be read: {error.strerror}") from None
    return files


def without_following(path: str, flags: int) -> int:
    """Open only a plain file, and never through a link. Pass this to `open` as its `opener`."""
    opened = os.open(path, flags | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0))
    if not stat.S_ISREG(os.fstat(opened).st_mode):
        os.close(opened)
        raise OSError(0, "it is not a plain file")
    return opened


def _record_of(path: str) -> Record:
    with open(path, "rb", opener=without_following) as file:
        start = file.read(MAX_TEXT_BYTES + 1)
        if len(start) <= MAX_TEXT_BYTES and b"\0" not in start:
            with suppress(UnicodeError):
                return {"text": start.decode()}
        file.seek(0)
        return {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "size": file.tell()}


def write_files(folder: Path, texts: Mapping[str, str | None]) -> None:
    """Write each text at its relative path, or with None remove the file.

    It raises AfterrunError for a path that would lead out of the folder.
    """
    for name, text in texts.items():
        parts = PurePosixPath(name).parts
        path = folder.joinpath(*parts)
        above = [folder.joinpath(*parts[:depth]) for depth in range(len(parts))]
        is_outside = (
            not parts or PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts
        )
        try:
            if is_outside or any(map(os.path.islink, above)):
                raise AfterrunError(f"{name} is not inside the folder. Give a relative path.")
            if text is None or path.is_symlink():
                path.unlink(missing_ok=True)
            if text is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(encodable(text).encode())
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise AfterrunError(f"cannot write {name}: {cause}. Correct the path.") from None
