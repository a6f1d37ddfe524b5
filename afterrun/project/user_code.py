"""Loads the Python files of a user's project, reloads them after edits, and limits their time."""

import asyncio
import importlib
import inspect
import linecache
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import closing, suppress
from importlib.util import cache_from_source, decode_source
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any

from afterrun.errors import AfterrunError, describe
from afterrun.project.settings import Project
from afterrun.project.yaml_files import short_path
from afterrun.sdk.trial import register_as_afterrun_sdk

_GRACE_SECONDS = 1

_Job = tuple[Future[Any], Callable[[], Any]]


def load_module(path: Path, source: bytes) -> ModuleType:
    """Run the source of a file in the project's evals folder, and return it as a fresh module."""
    register_as_afterrun_sdk()
    root = path.parent.parent
    # The file may import the project's code, and helpers beside it.
    sys.path += [str(folder) for folder in (root, path.parent) if str(folder) not in sys.path]
    name = f"afterrun_project_{path.stem}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        # A grader's version is a hash of its source, which `inspect` looks up here.
        linecache.cache[str(path)] = (0, None, decode_source(source).splitlines(True), str(path))
        # The file is not imported, since cached bytecode can miss an edit made in the same second.
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        cause = describe(error, str(root))
        raise AfterrunError(
            f"{short_path(path)} does not load: {cause}. Fix that first."
        ) from error
    return module


def imported_files(project: Project) -> list[Path]:
    """Return the files of the project's own modules that this process has imported."""
    return list(_imported_modules(project).values())


def forget_imports(project: Project) -> None:
    """Unload the project's own modules, so that the next load sees any edits to them."""
    for name, file in _imported_modules(project).items():
        sys.modules.pop(name, None)  # another thread may have removed it already
        # Cached bytecode can miss an edit made within the same second.
        with suppress(OSError):
            os.unlink(cache_from_source(file))
    importlib.invalidate_caches()


def _imported_modules(project: Project) -> dict[str, Path]:
    """Return the file of each imported module that is under the project's folder, by name."""
    root = f"{project.root}{os.sep}"
    named = [
        (name, getattr(m, "__dict__", {}).get("__file__")) for name, m in list(sys.modules.items())
    ]
    return {
        name: Path(file)
        for name, file in named
        if file
        and file.startswith(root)
        and "site-packages" not in file
        and name.partition(".")[0] not in ("afterrun", "__main__")
    }


class UserThread:
    """Runs a project's functions on one thread, as SQLite needs, and gives up on one that hangs.

    The limit is the project's `timeout`. A thread cannot be killed, so after a hang every call
    raises TimeoutError at once. It is a daemon, which does not keep the process from ending.
    """

    def __init__(self, root: str) -> None:
        self._root = root
        self._jobs: SimpleQueue[_Job | None] | None = None
        self._running: Future[Any] | None = None
        self._hang: str | None = None

    def run(self, function: Callable[[], Any]) -> Any:
        """Return the function's result, which is awaited if it is a coroutine."""
        if self._hang:
            raise TimeoutError(self._hang)
        if self._jobs is None:
            self._jobs = SimpleQueue()
            threading.Thread(target=_serve, args=[self._jobs], daemon=True).start()
            self._end = weakref.finalize(self, self._jobs.put, None)
        future = self._running = Future()
        self._jobs.put((future, function))
        # Most calls take microseconds, so the settings are read only for a slow one.
        if not wait([future], _GRACE_SECONDS).done:
            limit = Project(Path(self._root)).config().timeout
            self._give_up_after(limit - _GRACE_SECONDS, f"it ran for over {limit:g} s (`timeout`)")
        return future.result()

    def interrupt(self) -> None:
        """Give up on a call that another thread is still waiting for."""
        self._give_up_after(_GRACE_SECONDS, "it had not returned when the trial ended")

    def close(self) -> None:
        """End the thread, once it has returned from its last call."""
        self.interrupt()
        if self._jobs is not None:
            self._jobs = None
            self._end()

    def _give_up_after(self, seconds: float, reason: str) -> None:
        if self._running and not wait([self._running], seconds).done:
            with suppress(InvalidStateError):  # it has returned just now
                self._running.set_exception(TimeoutError(reason))
                self._hang = reason


def _serve(jobs: SimpleQueue[_Job | None]) -> None:
    with closing(asyncio.Runner()) as loop:
        while job := jobs.get():
            _carry_out(*job, loop)
            del job  # A job refers to its UserThread, which could then never be collected.


def _carry_out(future: Future[Any], function: Callable[[], Any], loop: asyncio.Runner) -> None:
    with suppress(InvalidStateError):  # the caller has given up
        try:
            result = function()
            if inspect.iscoroutine(result):
                result = loop.run(result)
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
