"""Inside the trials' parent: notices a library that does, as it loads, what forks cannot share."""

import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from importlib import import_module
from typing import Any, NoReturn

import psutil

from afterrun.replay.sandbox.libraries import ImportSurvey, Libraries, namespace

# Their native code is known not to survive a fork, even where no thread shows at first.
_NOT_FORK_SAFE = {"grpc", "jax", "tensorflow", "torch", "polars", "lancedb", "gevent", "eventlet"}
# They note the folder only to make the paths of source files absolute.
_MAY_READ_FOLDER = {"rich", "multiprocessing.process", "inspect"}


class ImportWatch:
    def __init__(self, libraries: Libraries, survey: ImportSurvey, per_trial: list[str]) -> None:
        self.generators: list[random.Random] = []
        """Those that libraries seeded from the system, and that each trial must seed again."""
        self._files, self._own = libraries["files"], set(libraries["own"])
        self._survey = survey
        self._agent_sets_variables = bool(libraries["variables"])
        self._variables = {*libraries["variables"], *per_trial}
        self._refuse: Callable[[str], None] = _ignore

    @contextmanager
    def watching(self, refuse: Callable[[str], NoReturn]) -> Iterator[None]:
        """`refuse` ends the process, since a library could catch an exception."""
        with ExitStack() as undo:
            for owner, name, notice in (
                (type(os.environ), "__getitem__", self._read_variable),
                (type(os.environ), "__iter__", self._listed_variables),
                (os, "getcwd", self._read_folder),
                (random.Random, "seed", self._seeded),
            ):
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, _noticed(notice, getattr(owner, name)))
            sys.meta_path.insert(0, self)
            undo.callback(sys.meta_path.remove, self)
            self._refuse, self._held = refuse, _held()
            yield
            self._refuse = _ignore  # a library may have kept one of the replacements

    def load(self, name: str) -> None:
        before = set(sys.modules)
        try:
            import_module(name)
        except (Exception, SystemExit) as error:
            # A module that is missing has run no code. Some are only made by their package.
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if not f"{name}.".startswith(f"{missing}."):
                self._refuse(f"it raised {type(error).__name__}")
        for new in sys.modules.keys() - before:
            file = namespace(sys.modules[new]).get("__file__")
            if not isinstance(file, str) or sys.modules[new] is sys.modules["__main__"]:
                continue
            if file != self._files.get(new, file) or not self._survey.is_library(new, file):
                self._refuse(f"{new} is the agent's own")
        if _held() != self._held:
            _stop_thread_pools()
            if _held() != self._held:
                self._refuse("it left a thread, a process, a connection or a file")

    def leave_out(self, name: str) -> None:
        """So that whatever imports it fails at once."""
        self._own.add(name)

    def find_spec(self, name: str, *_: Any) -> None:
        if name in self._own or name in _NOT_FORK_SAFE:
            self._refuse(f"it imports {name}")

    def _read_variable(self, _: object, name: str | bytes) -> None:
        if os.fsdecode(name) in self._variables:
            self._refuse(f"it reads {os.fsdecode(name)}")

    def _listed_variables(self, _: object) -> None:
        if self._agent_sets_variables:
            self._refuse("it lists the environment variables, which the agent changes")

    def _read_folder(self) -> None:
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") == "posixpath":
            frame = frame.f_back
        if frame.f_globals.get("__name__") not in _MAY_READ_FOLDER:
            self._refuse("it reads the working folder")

    def _seeded(self, generator: random.Random, a: object = None, *_: Any, **__: Any) -> None:
        self.generators = [known for known in self.generators if known is not generator]
        if a is None:
            self.generators.append(generator)


def _ignore(_: str) -> None:
    pass


def _noticed(notice: Callable[..., None], function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def noticed(*args: Any, **kwargs: Any) -> Any:
        notice(*args, **kwargs)
        return function(*args, **kwargs)

    return noticed


def _held() -> tuple[object, ...]:
    process, has_children = psutil.Process(), False
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        has_children = True
    return process.num_threads(), process.num_fds(), has_children, set(os.listdir())


def _stop_thread_pools() -> None:
    """One that is made for forking, such as NumPy's, stops at a fork and starts again on demand."""
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
