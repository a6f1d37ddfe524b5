"""The supervisor: the parent of one trial's process, which confines it and outlives it.

It sets up the trial's files, starts the process under the system's restrictions, and answers its
system calls. It is outside the sandbox and in a session of its own, so it still ends the trial and
removes its folder when the runner is killed.
"""

import errno
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from afterrun.errors import describe
from afterrun.replay.sandbox import linux, seatbelt, seccomp
from afterrun.replay.sandbox.files import SHARED_MEMORY, FileView
from afterrun.replay.sandbox.network import Caller, Router, TrialEnded
from afterrun.replay.sandbox.plan import (
    CALLERS,
    JOB,
    LOG,
    NOTES,
    OUTPUT,
    PLAN,
    PROJECT_VARIABLE,
    TERMINATE,
    WORK,
    Events,
    Plan,
    remove_folder,
)
from afterrun.replay.sandbox.proxy import HttpProxy
from afterrun.replay.sandbox.sockets import SocketCalls
from afterrun.replay.sandbox.tree import SIGNAL_CALLS, ProcessTree
from afterrun.replay.sandbox.writes import WriteCalls

_POLL_SECONDS = 0.1
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


class Supervisor:
    """Runs the plan in a trial's folder. `commands` and `events` are its pipes to the runner.

    With `run`, the trial's process calls that function instead of starting the plan's command.
    """

    def __init__(
        self, folder: Path, commands: int, events: int, run: Callable[[], NoReturn] | None = None
    ) -> None:
        self._folder, self._commands, self._run = folder, commands, run
        self._events = Events(events)
        self._plan: Plan = json.loads((folder / PLAN).read_bytes())
        self._restrictions = self._plan["restrictions"]
        self._mechanisms = self._restrictions["mechanisms"] if self._restrictions else []
        self._tree = ProcessTree(self._events)
        self._released = threading.Event()
        self._proxy: socket.socket | None = None
        self._writes: WriteCalls | None = None
        # Once the mounts are read-only, the real files can only be reached through this.
        self._outside = os.open("/", os.O_RDONLY) if sys.platform == "linux" else None

    def supervise(self) -> NoReturn:
        """Run the trial, report how it ended, and remove its folder once the runner is done."""
        status = None
        try:
            self._start()
        except Exception as error:
            self._events.end_trial(f"the sandbox could not be set up: {describe(error)}")
        self._in_thread(self._read_commands)
        try:
            status = self._watch()
        finally:
            self._tree.kill()
            self._events.send("ended", status)
            self._released.wait()
            if self._writes:
                self._writes.remove_shared_memory()
            remove_folder(self._folder, self._outside)
            os._exit(0)

    def _start(self) -> None:
        for number, name in enumerate((JOB, OUTPUT, LOG)):
            opened = os.open(
                self._folder / name, os.O_WRONLY | os.O_APPEND if number else os.O_RDONLY
            )
            os.dup2(opened, number)
            os.close(opened)
        self._view = view = FileView(self._plan, self._folder)
        command = list(map(view.moved, self._plan["command"]))
        variables = view.variables(self._plan["variables"]) | self._tree.variables()
        variables[PROJECT_VARIABLE] = view.project
        if self._restrictions:
            self._router = Router(self._restrictions, self._events)
            if self._restrictions["proxies"] is not None:
                variables |= self._open_proxy()
            if self._proxy and "Seatbelt" in self._mechanisms:
                trials, port = str(self._folder.parent), self._proxy.getsockname()[1]
                command = seatbelt.confined(
                    command, self._restrictions, trials, view.writable, port
                )
        folder = view.project if self._plan["in_project"] else str(self._folder / WORK)
        folder = self._plan["start_in"] or folder
        if sys.platform == "win32":
            started = subprocess.Popen(
                command, stdin=0, stdout=1, stderr=2, cwd=folder, env=variables
            )
            self._tree.adopt(started, self._on_exit)
            return
        ours, theirs = socket.socketpair()
        if not (child := os.fork()):
            self._become_trial(command, variables, folder, theirs)
        theirs.close()
        self._tree.adopt(child, self._on_exit)
        self._events.send("started", child)
        # The project's modules must never run here, outside the sandbox.
        sys.path[:] = [path for path in sys.path if path != self._plan["project"]]
        socket.setdefaulttimeout(None)
        problem, listeners, _, _ = socket.recv_fds(ours, 2000, 1)
        if problem and not listeners:
            self._events.end_trial(f"the sandbox could not be set up: {problem.decode()}")
        caller_at = self._answer_calls(listeners[0]) if listeners else lambda _: Caller()
        if self._restrictions and self._proxy:
            proxy = HttpProxy(self._router, self._restrictions["proxies"] or {}, caller_at)
            self._in_thread(proxy.serve, self._proxy)

    def _open_proxy(self) -> dict[str, str]:
        self._proxy = socket.create_server(("127.0.0.1", 0))
        self._router.add_server(port := self._proxy.getsockname()[1], ("127.0.0.1", port))
        variables = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{port}")
        variables["no_proxy"] = "127.0.0.1,localhost,::1"
        upper = {name.upper(): value for name, value in variables.items()}
        return variables | upper | {"NODE_USE_ENV_PROXY": "1"}

    def _become_trial(
        self, command: list[str], variables: dict[str, str], folder: str, parent: socket.socket
    ) -> NoReturn:
        """Confine this fork, and run the agent in it."""
        try:
            os.setsid()
            os.chdir(folder)
            if sys.platform == "linux":
                linux.signal_on_parent_death(signal.SIGKILL)
            if "seccomp" in self._mechanisms:
                self._confine(parent)
        except BaseException as error:
            parent.send(describe(error).encode())
            os._exit(1)
        if self._proxy:
            self._proxy.close()
        parent.close()
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        if self._run:
            os.environ.clear()
            os.environ.update(variables)
            self._run()
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
            signal.signal(ignored, signal.SIG_DFL)
        try:
            os.execvpe(command[0], command, variables)
        except OSError as error:
            os.write(2, f"{error.strerror}, for {command[0]} or for its #! line\n".encode())
            os._exit(_NOT_FOUND if error.errno == errno.ENOENT else _NOT_EXECUTABLE)

    def _confine(self, parent: socket.socket) -> None:
        linux.drop_privileges()
        view, watched = self._view, {*SocketCalls.NAMES, *WriteCalls.NAMES, "kill"}
        if "Landlock" in self._mechanisms:
            writable = [*view.writable, *view.devices, SHARED_MEMORY]
            linux.landlock(view.readable(), writable, view.write_only())
        if linux.landlock_version() < linux.SIGNAL_SCOPE_VERSION:
            watched.update(SIGNAL_CALLS)
        # The filter would pause the very call that hands its listener over. So that call is made
        # by a thread that starts before the filter, and is not under it.
        listeners: list[int] = []
        is_installed = threading.Event()

        def hand_over() -> None:
            is_installed.wait()
            if listeners:
                socket.send_fds(parent, [b"listener"], listeners)

        sender = self._in_thread(hand_over)
        try:
            listeners.append(seccomp.install(watched))
        finally:
            is_installed.set()
            sender.join()

    def _answer_calls(self, listener: int) -> Callable[[int], Caller]:
        """Answer the trial's system calls from now on. Return a way to tell who connected."""
        assert self._outside is not None
        callers = self._folder / NOTES / CALLERS
        sockets = SocketCalls(self._router, callers, self._outside, self._tree.members)
        self._writes = WriteCalls(self._view, self._events, self._outside)
        answers: dict[str, Callable[[seccomp.SystemCall], None]] = {
            **{name: getattr(sockets, name) for name in SocketCalls.NAMES},
            **dict.fromkeys(WriteCalls.NAMES, self._writes.answer),
            **dict.fromkeys(SIGNAL_CALLS, self._tree.answer_signal),
        }

        def answer_each() -> None:
            for call in seccomp.paused_calls(listener):
                try:
                    answers[call.name](call)
                except TrialEnded:
                    continue
                except OSError as error:
                    call.fail(error.errno if error.errno and error.errno > 0 else errno.EINVAL)
                except (ValueError, OverflowError, IndexError):  # The arguments make no sense.
                    call.fail(errno.EINVAL)

        self._in_thread(answer_each)
        return sockets.caller_at

    def _watch(self) -> int | None:
        """Wait until the trial must end, and return its exit status if it ended by itself."""
        while not self._events.must_end.wait(_POLL_SECONDS):
            if not self._restrictions:
                continue
            if self._router.has_waited_too_long():
                break
            self._check_limits()
        self._check_limits()
        return self._tree.status

    def _check_limits(self) -> None:
        if self._restrictions and hasattr(self, "_view"):
            limits, view = self._restrictions["limits"], self._view
            if reason := self._tree.limit_passed(limits, self._folder, view.lent, view.layers):
                self._events.refuse("limit", reason)
                self._events.must_end.set()

    def _on_exit(self) -> None:
        self._events.must_end.set()

    def _read_commands(self) -> None:
        with suppress(OSError):
            while command := os.read(self._commands, 1):
                if command == TERMINATE:
                    self._tree.terminate()
                else:
                    self._events.must_end.set()
        self._events.must_end.set()
        self._released.set()

    def _in_thread(self, work: Callable[..., object], *arguments: object) -> threading.Thread:
        def run() -> None:
            try:
                work(*arguments)
            except Exception as error:
                traceback.print_exc()
                self._events.end_trial(f"the sandbox's supervisor broke: {describe(error)}")

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread


if __name__ == "__main__":
    Supervisor(Path(sys.argv[1]), os.dup(0), os.dup(1)).supervise()
