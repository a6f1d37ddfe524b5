"""Loads the Python files of a user's project, and reloads them after edits."""

import importlib
import linecache
import os
import sys
from contextlib import suppress
from importlib.util import cache_from_source, decode_source
from pathlib import Path
from types import ModuleType

from afterrun.errors import AfterrunError, describe
from afterrun.project.settings import Project
from afterrun.project.yaml_files import short_path
from afterrun.sdk.trial import answer_to_both_names


def load_module(path: Path, source: bytes) -> ModuleType:
    """Run the source of a file in the project's evals folder, and return it as a fresh module."""
    answer_to_both_names()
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
        sys.modules.pop(name, None)  # another thread may have been first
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
