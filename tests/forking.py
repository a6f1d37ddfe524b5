"""Runs the command in a fork of a process that has already imported it.

Imports take most of a short command's time, and the tests run many hundreds.
"""

import atexit
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
import threading
import traceback
from functools import cache
from importlib import import_module
from pathlib import Path


def run_command(words, folder, variables):
    """Its exit status, standard output and standard error."""
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [Path(scratch, name) for name in ("out", "err")]
        order = [words, str(folder), variables, list(map(str, outputs))]
        print(json.dumps(order), file=_parent().stdin, flush=True)
        return int(_parent().stdout.readline()), *(path.read_text("utf-8") for path in outputs)


@cache
def _parent():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-P", __file__], text=True, **pipes)


def _serve():
    import gc

    import genai_prices  # noqa: F401
    import jsonschema  # noqa: F401
    import pydantic_ai.direct
    import pydantic_ai.models.openai  # noqa: F401

    from afterrun.cli.main import main

    # Commands import these only when they run.
    for package in ("afterrun.cli", "afterrun.workflows"):
        for module in pkgutil.iter_modules(import_module(package).__path__, f"{package}."):
            import_module(module.name)
    gc.freeze()
    with open(os.dup(0)) as orders:
        for line in orders:
            if not (child := os.fork()):
                _become(main, *json.loads(line))
            os.write(1, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _become(main, words, folder, variables, outputs):
    import faulthandler

    for number, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), number)
    faulthandler.dump_traceback_later(300, exit=True)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.argv, status = ["afterrun", *words], 1
    try:
        main()
    except SystemExit as ending:
        status = ending.code
    except BaseException:
        traceback.print_exc()
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.__stdout__.flush()
    os._exit(status)


if __name__ == "__main__":
    _serve()
