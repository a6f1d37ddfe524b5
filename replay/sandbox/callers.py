"""Notes, inside a Python agent's trial, which code makes each connection.

The supervisor sees only a system call. With this note it can name the line in the user's code, and
can tell an exporter of telemetry, whose refusal need not end the trial.
"""

import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from functools import wraps
from traceback import walk_stack
from typing import Any

from afterrun.sdk.functions import is_library

_TELEMETRY = (
    *("opentelemetry.exporter.", "langsmith._internal._background_thread"),
    *("sentry_sdk.transport", "posthog.consumer", "ddtrace.internal."),
)


def note_callers(path: str, root: str) -> None:
    """Append a line to a file before each connection, for the rest of this process's life."""
    file = open(path, "ab", buffering=0)  # noqa: SIM115 (open until exit)

    def noting(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def noted(*args: Any) -> Any:
            thread = threading.get_native_id()
            file.write(json.dumps([thread, *_caller(root)]).encode() + b"\n")
            try:
                return method(*args)
            finally:  # The thread's next connection may come from native code.
                file.write(b"[%d]\n" % thread)

        return noted

    for name in ("connect", "connect_ex", "sendto"):
        setattr(socket.socket, name, noting(getattr(socket.socket, name)))


def _caller(root: str) -> tuple[str, bool]:
    """Return the innermost place in the user's code, and whether an exporter is calling."""
    frames = list(walk_stack(sys._getframe()))
    places = (
        f" (at {os.path.relpath(file, root)}:{line})"
        for frame, line in frames
        if (file := frame.f_code.co_filename).startswith(root) and not is_library(file)
    )
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    return next(places, ""), any(module.startswith(_TELEMETRY) for module in modules)
