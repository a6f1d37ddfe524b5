"""Runs `afterrun` in a fork of a process that has already imported it.

Imports take most of a short command's time, and the tests run many hundreds of commands.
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
    """Run the command, and return its exit status, standard output and standard error."""
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [Path(scratch, name) for name in ("out", "err")]
        request = [words, str(folder), variables, list(map(str, outputs))]
        print(json.dumps(request), file=_fork_server().stdin, flush=True)
        return int(_fork_server().stdout.readline()), *(path.read_text("utf-8") for path in outputs)


@cache
def _fork_server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-P", __file__], text=True, **pipes)


def _serve():
    """Import everything slow, then fork once for each request on standard input."""
    import gc

    import genai_prices  # noqa: F401
    import jsonschema  # noqa: F401
    import pydantic_ai.direct
    import pydantic_ai.models.openai  # noqa: F401

    from afterrun import workflows
    from afterrun.cli.main import main

    # Commands import these only when they run.
    for module in pkgutil.iter_modules(workflows.__path__, "afterrun.workflows."):
        import_module(module.name)
    gc.freeze()
    with open(os.dup(0)) as requests:
        for line in requests:
            if not (child := os.fork()):
                _run_child(main, *json.loads(line))
            os.write(1, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _run_child(main, words, folder, variables, outputs):
    """Run the command in this fork, and end it as the interpreter would, without returning."""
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
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    _serve()
