"""The fork server, which loads a Python agent's libraries once and then forks for each trial.

It never imports the user's modules, runs no trial itself and has one thread. Its job comes as JSON
on standard input. Each request on its socket names a trial's folder and brings a channel, on which
the server answers with the trial's process id and later with its exit status. `process.ForkClient`
is the other end.
"""

import atexit
import ctypes
import gc
import io
import json
import os
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import psutil

from afterrun.replay.sandbox import python_trial
from afterrun.replay.sandbox.preloading import ImportWatch, preload
from afterrun.replay.sandbox.python_trial import ImportSurvey

_REAP_SECONDS = 0.01
_MAX_REQUEST_BYTES = 2**16
_MAX_SKIPPED_REPORTED = 100  # The skipped modules must fit in one message.
_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def main() -> None:
    job = json.loads(sys.stdin.buffer.read())
    requests = socket.socket(fileno=job["requests"])
    requests.set_inheritable(False)
    if shadowed := sys.modules.keys() & job["libraries"]["own"]:
        sys.exit(f"the agent has its own {min(shadowed)}, and their parent needs Python's")
    mark = _InitialMark(job["mark"])
    watch = ImportWatch(job["libraries"], ImportSurvey(job["agent"]), job["per_trial"])
    guard = python_trial.prepare(job)
    skipped = preload(job["libraries"]["files"], watch)
    sys.stdout.flush()
    sys.stderr.flush()
    gc.freeze()  # A collection would write to, and so copy, every page that the forks share.
    requests.send(json.dumps(dict(islice(skipped.items(), _MAX_SKIPPED_REPORTED))).encode())
    parent = os.getpid()
    request = _serve(requests)
    status = 1
    try:
        _enter_trial(Path(request["scratch"]), request["variables"])
        mark.replace(os.environ[job["mark"]])
        _reseed(watch)
        python_trial.run_job(json.loads(sys.stdin.buffer.read()), guard, parent)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        _exit(status)


class _InitialMark:
    """The process tree's mark, in the environment that this process started with.

    The system shows only the variables that a process started with, and a fork has its parent's.
    Overwriting the mark in that memory lets the runner find the forks that leave a trial.
    """

    def __init__(self, variable: str) -> None:
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_void_p
        self._address, self._size = getenv(variable.encode()), len(os.environ[variable])
        self.replace(probe := "0" * self._size)
        if psutil.Process().environ().get(variable) != probe:
            sys.exit("this system does not show a fork's own variables")
        self.replace(os.environ[variable])

    def replace(self, mark: str) -> None:
        ctypes.memmove(self._address, mark.encode(), min(len(mark), self._size))


def _serve(requests: socket.socket) -> dict[str, Any]:
    """Fork for each request, and report exit statuses.

    The call returns only in a trial's process, with that trial's request.
    """
    channels: dict[int, socket.socket] = {}
    poller = select.poll()
    poller.register(requests, select.POLLIN)
    while True:
        if poller.poll(_REAP_SECONDS * 1000 if channels else None):
            request, descriptors, _, _ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, 1)
            if not request:
                _kill_trials(list(channels))
            channel = socket.socket(fileno=descriptors[0])
            try:
                child = os.fork()
            except OSError:  # The running trials must not end because one fork failed.
                channel.close()
                continue
            if not child:
                for inherited in (requests, channel, *channels.values()):
                    inherited.close()
                return dict(json.loads(request))
            channels[child] = channel
            _send_number(channel, child)
        while channels and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with channels.pop(ended[0]) as channel:
                _send_number(channel, os.waitstatus_to_exitcode(ended[1]))


def _send_number(channel: socket.socket, number: int) -> None:
    with suppress(OSError):
        os.write(channel.fileno(), b"%d" % number)


def _kill_trials(trials: list[int]) -> NoReturn:
    """Kill the running trials and exit, since the runner has gone."""
    for trial in trials:
        with suppress(OSError):
            os.killpg(trial, signal.SIGKILL)
    os._exit(0)


def _enter_trial(scratch: Path, variables: dict[str, str]) -> None:
    """Give this fork the session, streams, folder and variables of a freshly spawned trial."""
    os.setsid()
    for number, name in enumerate(("job", "out", "log")):
        opened = os.open(scratch / name, os.O_WRONLY if number else os.O_RDONLY)
        os.dup2(opened, number)
        os.close(opened)
    os.chdir(scratch / "work")
    os.environ.update(variables)


def _reseed(watch: ImportWatch) -> None:
    """Reseed the libraries' random generators. `random` reseeds its own after a fork."""
    for generator in watch.generators:
        generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _exit(status: int) -> NoReturn:
    """Exit as Python would, but skip tearing down modules, which can outlast a short trial."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        files = [found for found in gc.get_objects() if type(found) in _BUFFERED]
        for file in (*files, sys.stdout, sys.stderr):
            with suppress(Exception):
                file.flush()
    finally:
        os._exit(status)


if __name__ == "__main__":
    main()
