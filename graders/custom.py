"""The user's own graders, from evals/graders.py."""

import linecache
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

from afterrun.errors import AfterrunError, describe
from afterrun.model.grading import Grade
from afterrun.project import Project
from afterrun.yaml_files import shown

Check = Callable[..., bool | Grade]
CheckT = TypeVar("CheckT", bound=Check)

_MARK = "__afterrun_grader__"


def grader(function: CheckT) -> CheckT:
    """Marks a function in evals/graders.py as a grader, to be listed by its name."""
    setattr(function, _MARK, True)
    return function


def is_grader(value: object) -> bool:
    return getattr(value, _MARK, False) is True


def load_functions(project: Project) -> dict[str, Check]:
    """Every function of the file as it is now, marked or not."""
    path = project.graders_path
    if not path.exists():
        return {}
    # Graders may import the project's code, and helpers beside them.
    sys.path += [str(f) for f in (project.root, path.parent) if str(f) not in sys.path]
    module = sys.modules["afterrun_project_graders"] = ModuleType("afterrun_project_graders")
    module.__file__ = str(path)
    linecache.cache.pop(str(path), None)
    try:
        # Not imported: cached bytecode can miss an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        cause = describe(error, str(project.root))
        raise AfterrunError(f"{shown(path)} does not load: {cause}. Fix that first.") from error
    return {name: value for name, value in vars(module).items() if callable(value)}
