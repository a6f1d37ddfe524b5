"""The inside of the trials' parent: loads the agent's libraries, then forks once for each trial.

It never imports the user's modules, runs no trial and has one thread. Its job comes as JSON on
standard input. Each order on its socket names a trial's folder and brings a channel, on which it
answers with the trial's process id and later with its exit status.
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
from afterrun.replay.sandbox.process import _MARK
from afterrun.replay.sandbox.python_trial import ImportSurvey

_REAP_SECONDS = 0.01
_MAX_REQUEST_BYTES = 2**16
_MAX_SKIPPED_REPORTED = 100  # they must fit in one message
_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def main() -> None:
    job = json.loads(sys.stdin.buffer.read())
    orders = socket.socket(fileno=job["orders"])
    orders.set_inheritable(False)
    if shadowed := sys.modules.keys() & job["libraries"]["own"]:
        sys.exit(f"the agent has its own {min(shadowed)}, and their parent needs Python's")
    mark = _InitialMark()
    watch = ImportWatch(job["libraries"], ImportSurvey(job["agent"]), job["per_trial"])
    guard = python_trial.prepare(job)
    left_out = preload(job["libraries"]["files"], watch)
    sys.stdout.flush()
    sys.stderr.flush()
    gc.freeze()  # a collection would write to, and so copy, every page that the forks share
    orders.send(json.dumps(dict(islice(left_out.items(), _MAX_SKIPPED_REPORTED))).encode())
    parent = os.getpid()
    order = _serve(orders)
    status = 1
    try:
        _enter_trial(Path(order["scratch"]), order["variables"])
        mark.replace(os.environ[_MARK])
        _reseed(watch)
        python_trial.run_job(json.loads(sys.stdin.buffer.read()), guard, parent)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        _exit(status)


class _InitialMark:
    """The system shows the variables that a process began with, and a fork has its parent's.

    Writing over the mark there lets the runner find the forks of a trial that leave it.
    """

    def __init__(self) -> None:
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_void_p
        self._address, self._size = getenv(_MARK.encode()), len(os.environ[_MARK])
        self.replace(probe := "0" * self._size)
        if psutil.Process().environ().get(_MARK) != probe:
            sys.exit("this system does not show a fork's own variables")
        self.replace(os.environ[_MARK])

    def replace(self, mark: str) -> None:
        ctypes.memmove(self._address, mark.encode(), min(len(mark), self._size))


def _serve(orders: socket.socket) -> dict[str, Any]:
    """Returns only in a trial's process, with its order."""
    channels: dict[int, socket.socket] = {}
    poller = select.poll()
    poller.register(orders, select.POLLIN)
    while True:
        if poller.poll(_REAP_SECONDS * 1000 if channels else None):
            order, descriptors, _, _ = socket.recv_fds(orders, _MAX_REQUEST_BYTES, 1)
            if not order:
                _kill_trials(list(channels))
            channel = socket.socket(fileno=descriptors[0])
            try:
                child = os.fork()
            except OSError:  # the running trials must not end with it
                channel.close()
                continue
            if not child:
                for inherited in (orders, channel, *channels.values()):
                    inherited.close()
                return dict(json.loads(order))
            channels[child] = channel
            _send_number(channel, child)
        while channels and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with channels.pop(ended[0]) as channel:
                _send_number(channel, os.waitstatus_to_exitcode(ended[1]))


def _send_number(channel: socket.socket, number: int) -> None:
    with suppress(OSError):
        os.write(channel.fileno(), b"%d" % number)


def _kill_trials(trials: list[int]) -> NoReturn:
    """The runner has gone."""
    for trial in trials:
        with suppress(OSError):
            os.killpg(trial, signal.SIGKILL)
    os._exit(0)


def _enter_trial(scratch: Path, variables: dict[str, str]) -> None:
    os.setsid()
    for number, name in enumerate(("job", "out", "log")):
        opened = os.open(scratch / name, os.O_WRONLY if number else os.O_RDONLY)
        os.dup2(opened, number)
        os.close(opened)
    os.chdir(scratch / "work")
    os.environ.update(variables)


def _reseed(watch: ImportWatch) -> None:
    """`random` does so itself for its own generator."""
    for generator in watch.generators:
        generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _exit(status: int) -> NoReturn:
    """As Python would, but for taking the libraries apart, which costs more than a short trial."""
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
