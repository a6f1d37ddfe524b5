"""Starts a web app for one trial, and sends requests to that app and to no other."""

import errno
import os
import re
import shlex
import shutil
import socket
import ssl
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2
from filelock import FileLock, Timeout

from afterrun.project.app_settings import PORT, AppSettings
from afterrun.replay.agents.http.errors import Log
from afterrun.replay.agents.http.replies import Reply, SettingFault, has_ended
from afterrun.replay.sandbox.process import Launcher, TrialProcess

_START_SECONDS = 60
_OTHER_PORT_SECONDS = 10
_POLL_SECONDS = 0.02
_MAX_REPLY_BYTES = 32 * 2**20
_LOOPBACK = ("127.0.0.1", "::1", "localhost", "0.0.0.0", "::")
_SHELL_SYNTAX = re.compile(r"[$`|&;<>(*~\n]|^\w+=|^(exec|cd|source|\.) ")
_ANNOUNCED_PORT = re.compile(
    r"\b(?:listening|running|serving|started|ready|local:).{0,60}?(?:[\w\]]:|port:? )(\d{4,5})\b",
    re.IGNORECASE,
)
# The server itself refuses this, so no code of the app runs. That it answers shows more than an
# open port does, since servers such as gunicorn listen before they load the app.
_NOT_A_REQUEST = b"PING\r\n\r\n"
_VARIABLES = {
    "OTEL_BSP_SCHEDULE_DELAY": "50",
    "OTEL_BLRP_SCHEDULE_DELAY": "50",
    "PYTHONUNBUFFERED": "1",
    # These tools would go online as they start, which a trial may not.
    "npm_config_update_notifier": "false",
    "NEXT_TELEMETRY_DISABLED": "1",
    "UV_NO_SYNC": "1",
}

_ports_in_use: set[int] = set()
_ports_lock = threading.Lock()


class Interrupted(Exception):
    """The time ran out, or the run was cancelled."""


class NoReply(Exception):
    """The connection broke. `partial` is what had arrived by then."""

    def __init__(self, problem: str, partial: Reply | None) -> None:
        super().__init__(problem)
        self.partial = partial


def command_for(start: str | list[str], root: Path, port: int) -> list[str]:
    """Return the command that starts the app, or raise SettingFault if its program is missing."""
    if isinstance(start, str):
        start = PORT.sub(str(port), start)
        if _SHELL_SYNTAX.search(start):
            return ["cmd", "/c", start] if sys.platform == "win32" else ["/bin/sh", "-c", start]
        start = shlex.split(start, posix=sys.platform != "win32")
    program, *arguments = (PORT.sub(str(port), word) for word in start)
    on_path = None if os.path.dirname(program) else shutil.which(program, path=_search_path(root))
    if found := on_path or shutil.which(root / program):
        # Links are not resolved, or a virtual environment would be lost.
        return [os.path.abspath(found), *arguments]
    if os.path.exists(root / program):
        raise SettingFault("start", f"{program} is not executable. Name the program that runs it.")
    advice = "Write it without the brackets" if " " in program else "Install it, or give its path"
    raise SettingFault("start", f"{program} is not in the project or on PATH. {advice}.")


def _search_path(root: Path) -> str:
    """Return a PATH that starts with the programs of the project's own packages."""
    own = (root / folder for folder in (".venv/bin", ".venv/Scripts", "node_modules/.bin"))
    return os.pathsep.join([*map(str, filter(Path.is_dir, own)), *os.get_exec_path()])


@contextmanager
def started_app(settings: AppSettings, launcher: Launcher, trial_url: str) -> Iterator["App"]:
    """Start the app, and end it with the block. It may not be listening yet."""
    with ExitStack() as stack:
        port = settings.fixed_port or stack.enter_context(_free_port())
        # On Linux the sandbox gives each trial a port of its own, whichever one it asks for.
        if settings.fixed_port and not launcher.can_redirect:
            stack.enter_context(_turn_at(port, launcher.cancelled))
        command = command_for(settings.start, launcher.root, port)
        variables = _VARIABLES | {"PORT": str(port), "PATH": _search_path(launcher.root)}
        process = stack.enter_context(
            launcher.start(command, trial_url, in_project=True, variables=variables)
        )
        app = App(process, port, launcher.cancelled)
        stack.callback(app.close)
        yield app


@contextmanager
def _free_port() -> Iterator[int]:
    """Yield a free port that no other trial gets meanwhile."""
    with _ports_lock:
        port = 0
        while not port or port in _ports_in_use:
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                port = probe.getsockname()[1]
        _ports_in_use.add(port)
    try:
        yield port
    finally:
        _ports_in_use.discard(port)


@contextmanager
def _turn_at(port: int, cancelled: threading.Event) -> Iterator[None]:
    """Wait until no other trial on this machine uses a fixed port, and check that it is free."""
    lock = FileLock(Path(tempfile.gettempdir(), f"afterrun-{Path.home().name}-{port}.lock"))
    while not lock.is_locked:
        if cancelled.is_set():
            raise Interrupted
        with suppress(Timeout):
            lock.acquire(timeout=0.2)
    try:
        if _is_taken(port):
            raise SettingFault(
                "url",
                f"another program listens on port {port}, and a trial talks only to its own app. "
                "Stop that program, or write {port} in `start` and `url`.",
            )
        yield
    finally:
        lock.release()


def _is_taken(port: int) -> bool:
    """Return whether a program listens on a port, without connecting to it."""
    for host in ("127.0.0.1", "0.0.0.0", "::1"):
        try:
            with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
                if sys.platform != "win32":  # Connections that have just closed do not count.
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((host, port))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                return True
    return False


class App:
    """A trial's app, and a client for it that keeps its cookies."""

    def __init__(self, process: TrialProcess, port: int, cancelled: threading.Event) -> None:
        self.process, self.port = process, port
        self._cancelled = cancelled
        self._transport = _ToApp(port)
        self._client = httpx2.Client(
            transport=self._transport, timeout=None, follow_redirects=True, trust_env=False
        )

    def log(self) -> Log:
        result = self.process.result()
        return Log(result.stdout, result.stderr)

    def close(self) -> None:
        self._client.close()

    def wait_until_ready(self, ready_url: str | None, seconds: float | None, slack: int) -> None:
        """Wait until the app takes requests, or raise SettingFault.

        With no `seconds`, the usual limit is multiplied by `slack`, and an app that says that it
        listens on another port is given up on early.
        """
        started, limit = time.monotonic(), seconds or _START_SECONDS * slack
        other_port, other_since = None, 0.0
        while not self._is_ready(ready_url, started + limit):
            if (status := self.process.wait(_POLL_SECONDS)) is not None:
                raise SettingFault(
                    "start",
                    f"the app ended with status {status} before it listened: "
                    f"{self.log().cause.rstrip('.')}. Correct the command, or list a variable "
                    "that the app needs under `env`.",
                )
            if self._cancelled.is_set():
                raise Interrupted
            now = time.monotonic()
            if not other_port and (other_port := self._other_port()):
                other_since = now
            is_elsewhere = other_port and not self._transport.address
            is_given_up = not seconds and slack == 1 and now > other_since + _OTHER_PORT_SECONDS
            if is_elsewhere and (is_given_up or now > started + limit):
                raise SettingFault(
                    "url",
                    f"the app says that it listens on port {other_port}, and `url` names another. "
                    f"Write {other_port} there, or pass {{port}} to the app in `start`. If it "
                    "opens both, set `start_timeout` to wait longer.",
                )
            if now > started + limit:
                raise SettingFault(
                    "ready" if self._transport.address else "start",
                    f"the app was not ready on port {self.port} in {limit:g} seconds: "
                    f"{self.log().cause.rstrip('.')}. Pass it {{port}}, or raise `start_timeout`.",
                )

    def _other_port(self) -> int | None:
        ports = {int(port) for port in _ANNOUNCED_PORT.findall(self.log().text)}
        return None if self.port in ports else min(ports, default=None)

    def _is_ready(self, ready_url: str | None, deadline: float) -> bool:
        if not self._transport.address and (address := self.process.address(self.port)):
            # An app that listens on `localhost` may have taken only the IPv6 address.
            tried = [address, ("::1", self.port)] if address[1] == self.port else [address]
            self._transport.address = next((a for a in tried if self._answers(a, deadline)), None)
        if not self._transport.address or not ready_url:
            return bool(self._transport.address)
        with suppress(NoReply, Interrupted):
            return self.send({"method": "GET", "url": ready_url}, deadline).status < 300
        return False

    def _answers(self, address: tuple[str, int], deadline: float) -> bool:
        with suppress(OSError), socket.create_connection(address, timeout=1) as connection:
            if connection.getsockname() == connection.getpeername():
                return False  # A connection to a free port can reach itself.
            connection.sendall(_NOT_A_REQUEST)
            connection.settimeout(0.2)
            while time.monotonic() < deadline and not self._cancelled.is_set():
                with suppress(TimeoutError):
                    while connection.recv(4096) and time.monotonic() < deadline:
                        connection.shutdown(socket.SHUT_WR)
                    return True
        return False

    def send(self, request: dict[str, Any], deadline: float) -> Reply:
        """Send a request, and return the whole reply. Raise NoReply or Interrupted if none comes.

        The request runs in a thread, which ends with the app if it is left behind.
        """
        reply: Future[Reply] = Future()

        def exchange() -> None:
            try:
                reply.set_result(self._exchange(request))
            except Exception as error:
                reply.set_exception(error)

        threading.Thread(target=exchange, name="app request", daemon=True).start()
        while not wait([reply], min(0.1, max(0, deadline - time.monotonic()))).done:
            if self._cancelled.is_set() or time.monotonic() >= deadline:
                raise Interrupted
        return reply.result()

    def _exchange(self, request: dict[str, Any]) -> Reply:
        body, response = bytearray(), None
        try:
            with self._client.stream(**request) as response:
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > _MAX_REPLY_BYTES:
                        raise NoReply(f"its reply passed {_MAX_REPLY_BYTES >> 20} MB", None)
                    if has_ended(bytes(body[-32:])):
                        break
        except (httpx2.InvalidURL, httpx2.LocalProtocolError, httpx2.TooManyRedirects) as error:
            raise SettingFault("url", f"the request cannot be sent: {error}. Check it.") from None
        except httpx2.RequestError as error:
            raise NoReply(str(error), _reply_of(response, body) if response else None) from None
        for cookie in self._client.cookies.jar:
            cookie.secure = False  # A deployed app is behind HTTPS, and this one is not.
        return _reply_of(response, body)


def _reply_of(response: httpx2.Response, body: bytearray) -> Reply:
    try:
        text = body.decode(response.charset_encoding or "utf-8", "replace")
    except LookupError:
        text = body.decode(errors="replace")
    kind = response.headers.get("content-type", "").lower()
    return Reply(response.status_code, kind, text.removeprefix("\ufeff"))


class _ToApp(httpx2.HTTPTransport):
    """Sends every request to the address at which the trial's app really listens."""

    def __init__(self, port: int) -> None:
        # A connection that is kept between turns may be closed just as it is used again.
        super().__init__(
            verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=False,
            limits=httpx2.Limits(max_keepalive_connections=0),
        )
        self.address: tuple[str, int] | None = None
        self._port = port

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        url, (host, port) = request.url, self.address or ("", 0)
        is_own = url.host in _LOOPBACK and (url.port or 80) in (self._port, port)
        if not is_own or url.scheme != "http":
            raise SettingFault(
                "url",
                f"the app redirects to {str(url)[:200]}, and a trial talks only to its own app. "
                "Name the route that answers, or send what it needs under `headers`.",
            )
        moved = url.copy_with(host=host, port=port)
        return super().handle_request(
            httpx2.Request(request.method, moved, headers=request.headers, stream=request.stream)
        )
