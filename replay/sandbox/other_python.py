"""Runs `python_trial` in the agent's own virtual environment, which need not have Afterrun.

It is started by its path, with the folders of Afterrun and wrapt as arguments. Only those two
packages are borrowed, so that none of Afterrun's libraries takes the place of one of the agent's.
"""

import runpy
import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location


def _borrow(name: str, folder: str) -> None:
    spec = spec_from_file_location(name, f"{folder}/__init__.py")
    assert spec and spec.loader
    sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs in the agent's Python)
        sys.exit("a function needs Python 3.11 or later, so start this agent as a command")
    del sys.path[0]  # It is this file's folder.
    _borrow("afterrun", sys.argv[1])
    if not find_spec("wrapt"):
        _borrow("wrapt", sys.argv[2])
    del sys.argv[1:]
    runpy.run_module("afterrun.replay.sandbox.python_trial", run_name="__main__", alter_sys=True)
