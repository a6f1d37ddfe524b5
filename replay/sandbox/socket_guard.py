"""Inside a trial's process: refuses the connections that Python's `socket` module would make."""

import os
import re
import socket
import traceback
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakSet

from afterrun.replay.sandbox.hosts import LOOPBACK, Host, canonical, is_ip, provider_hosts, proxies
from afterrun.sdk import trial
from afterrun.sdk.functions import is_library

# Nothing that the agent does depends on these, so refusing them need not end the trial.
_TELEMETRY = (
    *("opentelemetry.exporter.", "langsmith._internal._background_thread"),
    *("sentry_sdk.transport", "posthog.consumer", "ddtrace.internal."),
)
_WEB_PORTS = (80, 443)
_PROXY_REQUEST = re.compile(rb"(?:CONNECT |[A-Z]+ (?=https?://))(\S+) HTTP/1")


class SocketGuard:
    def __init__(self, hosts: list[str], root: str) -> None:
        self._root = root
        self._listed = list(map(Host.parse, hosts))
        self._names_of: dict[str, set[str]] = defaultdict(set)
        self._to_proxy: WeakSet[socket.socket] = WeakSet()

    def allow_own_trial(self) -> None:
        own_folder = f"{os.environ.get('TMPDIR') or os.getcwd()}/*"
        self._listed += map(Host.parse, [os.environ[trial.TRIAL_URL], own_folder])

    def install(self) -> None:
        for lookup in ("getaddrinfo", "gethostbyname"):
            setattr(socket, lookup, self._looking_up(getattr(socket, lookup)))
        checks: dict[str, Callable[..., None]] = {
            **dict.fromkeys(("connect", "connect_ex", "sendto"), self._check_last_argument),
            **dict.fromkeys(("send", "sendall"), self._check_proxy_request),
            "sendmsg": self._check_message,
            "listen": self._allow_own_server,
        }
        for method, check in checks.items():
            if hasattr(socket.socket, method):
                setattr(socket.socket, method, _after(check, getattr(socket.socket, method)))

    def _looking_up(self, lookup: Callable[..., Any]) -> Callable[..., Any]:
        """Clients connect by number, so this is where a host's name is seen."""

        @wraps(lookup)
        def look_up(host: Any, *args: Any, **kwargs: Any) -> Any:
            name = canonical(os.fsdecode(host or ""))
            port = str(args[0] if args else kwargs.get("port"))
            if not is_ip(name) and name not in (LOOPBACK, canonical(socket.gethostname())):
                self._check(Host(name, (int(port) or None) if port.isdigit() else None))
            found = lookup(host, *args, **kwargs)
            for address in [found] if isinstance(found, str) else [each[4][0] for each in found]:
                self._names_of[canonical(address)].add(name)
            return found

        return look_up

    def _check_last_argument(self, sock: socket.socket, *args: Any) -> None:
        address = args[-1]
        if sock.family in (socket.AF_INET, socket.AF_INET6):
            host = Host(canonical(os.fsdecode(address[0])), address[1])
        elif isinstance(address, tuple):  # such as netlink, which only asks the kernel
            return
        else:
            path = os.fsdecode(address)
            host = Host(f"@{path[1:]}" if path.startswith("\0") else os.path.abspath(path))
        self._check(host)
        if self._is_among(host, list(proxies())):
            self._to_proxy.add(sock)

    def _check_message(self, sock: socket.socket, *args: Any) -> None:
        if len(args) == 4 and args[3] is not None:
            self._check_last_argument(sock, *args)

    def _check_proxy_request(self, sock: socket.socket, data: Any, *_: Any) -> None:
        if sock in self._to_proxy and (request := _PROXY_REQUEST.match(data)):
            self._check(Host.parse(request[1].decode()))

    def _allow_own_server(self, sock: socket.socket, *_: Any) -> None:
        if isinstance(address := sock.getsockname(), tuple) and address[1]:
            self._listed.append(Host(LOOPBACK, address[1]))

    def _is_among(self, host: Host, allowed: list[Host]) -> bool:
        names = {host.name, *self._names_of.get(host.name, ())}
        return any(one.covers(Host(name, host.port)) for one in allowed for name in names)

    def _check(self, host: Host) -> None:
        if self._is_among(host, self._listed):
            return
        if self._is_among(host, [*provider_hosts(), *proxies()]):
            return
        frames = list(traceback.walk_stack(None))
        places = [
            f" (at {os.path.relpath(file, self._root)}:{line})"
            for frame, line in frames
            if (file := frame.f_code.co_filename).startswith(self._root) and not is_library(file)
        ]
        entry = host.name if host.port in _WEB_PORTS and host.name != LOOPBACK else host
        reason = (
            f"a connection to {host} was refused{''.join(places[:1])}. If a tool made it, wrap "
            f'that with @afterrun.tool. If it is safe in a trial, add `hosts: ["{entry}"]` to '
            "afterrun.yaml."
        )
        if any(str(frame.f_globals.get("__name__")).startswith(_TELEMETRY) for frame, _ in frames):
            raise PermissionError(reason)
        trial.current.give_up(reason)


def _after(check: Callable[..., None], method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def checked(*args: Any) -> Any:
        check(*args)
        return method(*args)

    return checked
