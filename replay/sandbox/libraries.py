"""Inside the process that checks the agent: what a parent could load on behalf of every trial."""

import os
import sys
from types import FunctionType, ModuleType
from typing import Any, TypedDict

from afterrun.sdk.functions import is_library

# They change the standard library, and must do so before anything else has seen it.
_PATCHERS = ("gevent", "eventlet")


class Libraries(TypedDict):
    files: dict[str, str]
    """By module, in the order in which they finished loading."""
    own: list[str]
    """The modules that each trial must import itself."""
    variables: list[str]
    """Those that changed as the agent loaded, such as from a .env file."""


class ImportSurvey:
    """Made before the agent is imported, and before its project is on the path."""

    def __init__(self, agent: str) -> None:
        self._package = agent.partition(":")[0].partition(".")[0]
        self._folders = tuple(
            folder + os.sep
            for folder in sys.path
            if is_library(folder) or folder.endswith("dist-packages")
        )
        self._variables = dict(os.environ)
        self._at_start = set(sys.modules)

    def is_library(self, name: str, file: str) -> bool:
        package = name.partition(".")[0]
        return package != self._package and (
            package == "afterrun" or file.startswith(self._folders)
        )

    def result(self) -> Libraries:
        changed = {name for name, _ in self._variables.items() ^ os.environ.items()}
        found = Libraries(files={}, own=[], variables=sorted(changed))
        for name, module in list(sys.modules.items()):
            if name in self._at_start:
                continue
            names = namespace(module)
            if not isinstance(file := names.get("__file__"), str):
                if not names.get("__spec__"):  # perhaps the agent's stand-in for a library
                    found["own"].append(name)
            elif self.is_library(name, file) and not self._is_patched(names):
                found["files"][name] = file
            else:
                found["own"].append(name)
        if any(name in sys.modules for name in _PATCHERS):
            found["files"] = {}
        return found

    def _is_patched(self, names: dict[str, Any]) -> bool:
        """It holds one of the user's functions, which it would lack had it been loaded earlier."""
        values = list(names.values())  # a thread of the agent may be adding to them
        homes = (value.__globals__ for value in values if type(value) is FunctionType)
        return any(
            not self.is_library(str(home.get("__name__")), file)
            for home in homes
            if home is not names and isinstance(file := home.get("__file__"), str)
        )


def namespace(module: object) -> dict[str, Any]:
    """Without waking a lazy module, as asking it for any attribute would."""
    if not issubclass(type(module), ModuleType):
        return {}
    names: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return names
