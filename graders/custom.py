"""The user's own graders, from evals/graders.py."""

import importlib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path
from typing import TypeVar

from afterrun.model.grading import Grade
from afterrun.project.settings import Project
from afterrun.project.user_code import load_module

Check = Callable[..., bool | Grade]
CheckT = TypeVar("CheckT", bound=Check)

_MARK = "__afterrun_grader__"


def grader(function: CheckT) -> CheckT:
    """Marks a function in evals/graders.py as a grader, to be listed by its name."""
    setattr(function, _MARK, True)
    return function


def is_grader(value: object) -> bool:
    return getattr(value, _MARK, False) is True


def load_functions(project: Project, source: bytes | None = None) -> dict[str, Check]:
    """Every function of the file, marked or not."""
    path = project.graders_path
    if source is None:
        source = path.read_bytes() if path.exists() else b""
    if not source:
        return {}
    module = load_module(path, source)
    return {name: value for name, value in vars(module).items() if callable(value)}


def imported_files(project: Project) -> list[Path]:
    return list(_imported(project).values())


def forget_imports(project: Project) -> None:
    """So that the next load sees the edits to them."""
    for name, file in _imported(project).items():
        sys.modules.pop(name, None)  # another thread may have been first
        # Cached bytecode can miss an edit made within the same second.
        with suppress(OSError):
            os.unlink(cache_from_source(file))
    importlib.invalidate_caches()


def _imported(project: Project) -> dict[str, Path]:
    """The project's own modules that graders have imported."""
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
