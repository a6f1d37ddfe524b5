"""Decides which addresses a Python agent may connect to, and refuses the others.

The guard patches the `socket` module inside the trial's process. It does not see connections that
native code or child programs make.
"""

import os
import re
import socket
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import wraps
from ipaddress import ip_address
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from weakref import WeakSet

from afterrun.errors import AfterrunError
from afterrun.replay.sandbox.providers import model_hosts, supporting_hosts
from afterrun.sdk import trial
from afterrun.sdk.functions import is_library

# Nothing that the agent does depends on these, so refusing them need not end the trial.
_TELEMETRY = (
    *("opentelemetry.exporter.", "langsmith._internal._background_thread"),
    *("sentry_sdk.transport", "posthog.consumer", "ddtrace.internal."),
)
_LOOPBACK = "localhost"
_USUAL_PORTS = {"http": 80, "https": 443}
_PROXY_REQUEST = re.compile(rb"(?:CONNECT |[A-Z]+ (?=https?://))(\S+) HTTP/1")


class _Host(NamedTuple):
    """An address, or a pattern for addresses. With no port it stands for every port."""

    name: str
    """It may hold `*`. For a Unix socket it is the path, or @ and the abstract name."""
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "_Host":
        """Read NAME, NAME:PORT, a URL or a socket's path, or raise ValueError."""
        if text.startswith(("/", "@")) or _is_ip(text):
            return cls(_canonical(text))
        url = urlsplit(text if "://" in text else f"//{text}")
        if not url.hostname or any(mark in url.hostname for mark in " ,"):
            raise ValueError(text)
        return cls(_canonical(url.hostname), url.port or _USUAL_PORTS.get(url.scheme))

    def covers(self, other: "_Host") -> bool:
        same_port = None in (self.port, other.port) or self.port == other.port
        return same_port and fnmatchcase(other.name, self.name)

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name and self.port else self.name
        return f"{name}:{self.port}" if self.port else name


def check_hosts(entries: list[str]) -> None:
    """Raise AfterrunError if an entry under `hosts` in afterrun.yaml is not a host."""
    for entry in entries:
        try:
            _Host.parse(entry)
        except ValueError:
            raise AfterrunError(
                f"{entry!r} under `hosts` in afterrun.yaml is not a host. "
                "Write it like api.example.com, *.example.com or localhost:8080."
            ) from None


class SocketGuard:
    """Ends the trial when Python's `socket` module is asked for an address that is not allowed.

    A trial may reach the listed hosts, model providers, proxies, its runner and its own servers.
    """

    def __init__(self, hosts: list[str], root: str) -> None:
        self._root = root
        self._listed = list(map(_Host.parse, hosts))
        self._names_of: dict[str, set[str]] = defaultdict(set)
        self._to_proxy: WeakSet[socket.socket] = WeakSet()

    def allow_own_trial(self) -> None:
        """Allow the trial's server, and Unix sockets in the trial's temporary folder."""
        own_folder = f"{os.environ.get('TMPDIR') or os.getcwd()}/*"
        self._listed += map(_Host.parse, [os.environ[trial.TRIAL_URL], own_folder])

    def install(self) -> None:
        """Patch the `socket` module for the rest of this process's life."""
        for lookup in ("getaddrinfo", "gethostbyname"):
            setattr(socket, lookup, self._wrap_lookup(getattr(socket, lookup)))
        checks: dict[str, Callable[..., None]] = {
            **dict.fromkeys(("connect", "connect_ex", "sendto"), self._check_last_argument),
            **dict.fromkeys(("send", "sendall"), self._check_proxy_request),
            "sendmsg": self._check_message,
            "listen": self._allow_own_server,
        }
        for method, check in checks.items():
            if hasattr(socket.socket, method):
                setattr(socket.socket, method, _with_check(check, getattr(socket.socket, method)))

    def _wrap_lookup(self, lookup: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a DNS lookup to check the name, and to note the addresses that it has.

        Clients connect by number, so this is the only place where a host's name is seen.
        """

        @wraps(lookup)
        def look_up(host: Any, *args: Any, **kwargs: Any) -> Any:
            name = _canonical(os.fsdecode(host or ""))
            port = str(args[0] if args else kwargs.get("port"))
            if not _is_ip(name) and name not in (_LOOPBACK, _canonical(socket.gethostname())):
                self._check(_Host(name, (int(port) or None) if port.isdigit() else None))
            found = lookup(host, *args, **kwargs)
            for address in [found] if isinstance(found, str) else [each[4][0] for each in found]:
                self._names_of[_canonical(address)].add(name)
            return found

        return look_up

    def _check_last_argument(self, sock: socket.socket, *args: Any) -> None:
        address = args[-1]
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            host = _Host(_canonical(os.fsdecode(address[0])), address[1])
        elif isinstance(address, tuple):  # Another family, such as netlink, only asks the kernel.
            return
        else:
            path = os.fsdecode(address)
            host = _Host(f"@{path[1:]}" if path.startswith("\0") else os.path.abspath(path))
        self._check(host)
        if self._is_among(host, list(_proxies())):
            self._to_proxy.add(sock)

    def _check_message(self, sock: socket.socket, *args: Any) -> None:
        if len(args) == 4 and args[3] is not None:
            self._check_last_argument(sock, *args)

    def _check_proxy_request(self, sock: socket.socket, data: Any, *_: Any) -> None:
        if sock in self._to_proxy and (request := _PROXY_REQUEST.match(data)):
            self._check(_Host.parse(request[1].decode()))

    def _allow_own_server(self, sock: socket.socket, *_: Any) -> None:
        if isinstance(address := sock.getsockname(), tuple) and address[1]:
            self._listed.append(_Host(_LOOPBACK, address[1]))

    def _is_among(self, host: _Host, allowed: list[_Host]) -> bool:
        names = {host.name, *self._names_of.get(host.name, ())}
        return any(one.covers(_Host(name, host.port)) for one in allowed for name in names)

    def _check(self, host: _Host) -> None:
        if self._is_among(host, self._listed):
            return
        if self._is_among(host, [*_provider_hosts(), *_proxies()]):
            return
        frames = list(traceback.walk_stack(None))
        places = [
            f" (at {os.path.relpath(file, self._root)}:{line})"
            for frame, line in frames
            if (file := frame.f_code.co_filename).startswith(self._root) and not is_library(file)
        ]
        is_web = host.port in _USUAL_PORTS.values() and host.name != _LOOPBACK
        entry = host.name if is_web else host
        reason = (
            f"a connection to {host} was refused{''.join(places[:1])}. If a tool made it, wrap "
            f'that with @afterrun.tool. If it is safe in a trial, add `hosts: ["{entry}"]` to '
            "afterrun.yaml."
        )
        if any(str(frame.f_globals.get("__name__")).startswith(_TELEMETRY) for frame, _ in frames):
            raise PermissionError(reason)
        trial.current.give_up(reason)


def _with_check(check: Callable[..., None], method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def checked(*args: Any) -> Any:
        check(*args)
        return method(*args)

    return checked


def _provider_hosts() -> Iterator[_Host]:
    """Yield the hosts of the usual model providers, and those that their variables name.

    The variables are read each time, since an agent may load its settings after it starts.
    """
    for entry in (*model_hosts(os.environ), *supporting_hosts(os.environ)):
        with suppress(ValueError):
            if (host := _Host.parse(entry)) != _Host(_LOOPBACK):
                yield host


def _proxies() -> Iterator[_Host]:
    return _hosts_in_variables(["HTTP*", "ALL_*"], ("_PROXY",))


def _hosts_in_variables(patterns: list[str], endings: tuple[str, ...]) -> Iterator[_Host]:
    for variable, value in list(os.environ.items()):
        name = variable.upper()
        if name.endswith(endings) and any(fnmatchcase(name, pattern) for pattern in patterns):
            with suppress(ValueError):
                # OLLAMA_HOST=0.0.0.0 must not open every port of this machine.
                if (host := _Host.parse(value)) != _Host(_LOOPBACK):
                    yield host


def _is_ip(name: str) -> bool:
    with suppress(ValueError):
        return bool(ip_address(name))
    return False


def _canonical(name: str) -> str:
    if name.startswith(("/", "@")):
        return name
    if name in ("", "0.0.0.0", "127.0.0.1", "::", "::1"):
        return _LOOPBACK
    return name.lower().removesuffix(".")
