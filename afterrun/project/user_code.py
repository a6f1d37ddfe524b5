"""Loads a Python file of the user's project."""

import linecache
import sys
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType

from afterrun.errors import AfterrunError, describe
from afterrun.project.yaml_files import shown
from afterrun.sdk.trial import answer_to_both_names


def load_module(path: Path, source: bytes) -> ModuleType:
    """A fresh module each time. `path` is in the project's evals folder."""
    answer_to_both_names()
    root = path.parent.parent
    # It may import the project's code, and helpers beside it.
    sys.path += [str(folder) for folder in (root, path.parent) if str(folder) not in sys.path]
    name = f"afterrun_project_{path.stem}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        # A grader's version is a hash of its source, which `inspect` looks up here.
        linecache.cache[str(path)] = (0, None, decode_source(source).splitlines(True), str(path))
        # Not imported: cached bytecode can miss an edit made within the same second.
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        cause = describe(error, str(root))
        raise AfterrunError(f"{shown(path)} does not load: {cause}. Fix that first.") from error
    return module
