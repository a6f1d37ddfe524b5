"""Decides where each of a trial's connections goes, and reports those that are refused.

It runs in the supervisor. `sockets` asks it about system calls, and `proxy` about HTTP requests
and DNS questions. A name that is not allowed is never looked up. It gets a made-up address, so that
the connection that follows shows both the name and the port.
"""

import errno
import re
import socket
import threading
import time
from collections import defaultdict
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path
from typing import NamedTuple, NoReturn

from afterrun.replay.sandbox.hosts import LOOPBACK, Host, bypass_of, canonical, refusal_of
from afterrun.replay.sandbox.plan import Events, Restrictions

Address = tuple[str, int]

_FIRST_MADE_UP = IPv4Address("198.18.0.1")  # This range is reserved, and is not routed.
_MAX_NAMES = 10_000
_PATIENCE_SECONDS = 20


class Caller(NamedTuple):
    """What a Python agent has said about the code that makes a connection."""

    place: str = ""
    is_telemetry: bool = False


class TrialEnded(Exception):
    """The trial is being killed, so the call that caused it must get no answer."""


class Router:
    """Lets a trial reach the allowed hosts and its own servers, and nothing else."""

    def __init__(self, restrictions: Restrictions, events: Events) -> None:
        self._allowed = list(map(Host._make, restrictions["hosts"]))
        self._dropped = list(map(Host._make, restrictions["dropped"]))
        self._models = list(map(Host._make, restrictions["models"]))
        self._redirects = {Host.parse(h): port for h, port in restrictions["redirects"].items()}
        self._events = events
        self._lock = threading.RLock()
        self._servers: dict[int, list[Address]] = defaultdict(list)
        self._names_of: dict[str, list[str]] = defaultdict(list, _hosts_file())
        self._made_up: dict[str, str] = {}
        self._local = {LOOPBACK, canonical(socket.gethostname())}
        self._awaited: dict[int, float] = {}

    def add_server(self, port: int, address: Address) -> None:
        """Record that the trial listens at `address`, after it asked for `port`."""
        with self._lock:
            for known_as in {port, address[1]}:
                self._servers[known_as] = sorted({*self._servers[known_as], address}, key=_is_ipv6)
                if self._awaited.pop(known_as, None):
                    self._events.send("withdrawn", str(known_as))
            self._events.send("listening", port, *self._servers[port][0])

    def server_at(self, port: int) -> Address | None:
        """Return the address of the trial's own server for a port, if it has one."""
        return next(iter(self._servers.get(port, ())), None)

    def look_up(self, name: str) -> list[str]:
        """Return the addresses that the trial gets for a name, or raise socket.gaierror."""
        names = [name := canonical(name), *_without_search_domain(name)]
        if self._local.intersection(names):
            return ["127.0.0.1"]
        is_redirected = any(Host(one).is_among(self._redirects) for one in names)
        allowed = [one for one in names if Host(one).is_among(self._allowed)]
        if is_redirected or not allowed:
            return [self._made_up_address(names)]
        found = socket.getaddrinfo(allowed[0], None, type=socket.SOCK_STREAM)
        addresses = list(dict.fromkeys(str(one[4][0]) for one in found))
        with self._lock:
            for known in (self._names_of[canonical(address)] for address in addresses):
                known[:] = dict.fromkeys([allowed[0], *known])
        return addresses

    def find(self, name: str, port: int) -> Address | None:
        """Return where a connection goes if it is allowed, and otherwise None."""
        hosts = self._spellings(name, port)
        if self._is_local(hosts) and (server := self.server_at(port)):
            return server
        for pattern, to_port in self._redirects.items():
            if any(map(pattern.covers, hosts)):
                return "127.0.0.1", to_port
        is_allowed = any(host.is_among(self._allowed) for host in hosts)
        if not is_allowed or name in self._made_up.values():
            return None
        if any(host.is_among(self._models) for host in hosts):
            self._events.send("reached a provider")
        return name, port

    def route(self, name: str, port: int, caller: Caller) -> Address:
        """Return where a connection goes, or refuse it with OSError or TrialEnded."""
        hosts = self._spellings(name, port)
        if name in self._made_up.values():
            self._events.send("withdrawn", hosts[0].name)
        with self._lock:
            if address := self.find(name, port):
                return address
            if self._is_local(hosts) and not self._is_dropped(hosts, caller):
                # The trial may be waiting for a server of its own that has not started yet.
                if port not in self._awaited:
                    self._awaited[port] = time.monotonic()
                    self._events.refuse(str(port), self._reason(hosts[0], caller))
                raise OSError(errno.ECONNREFUSED, "refused")
        return self._refuse(hosts, caller)

    def check_socket_file(self, name: str, caller: Caller) -> None:
        """Refuse a Unix socket that is not the trial's own, unless it is listed."""
        if not Host(name).is_among(self._allowed):
            self._refuse([Host(name)], caller)

    def ask_name_server(self, name: str, question: bytes) -> bytes:
        """Pass on a DNS question for a service's or a text record, if its name is allowed."""
        # A service's name, such as _mongodb._tcp.db.example.com, starts with its protocols.
        host = Host(canonical(re.sub(r"^(_[^.]*\.)+", "", name)))
        if not host.is_among(self._allowed):
            self._refuse([host], Caller())
        servers = [line[1] for line in _lines_of("/etc/resolv.conf") if line[0] == "nameserver"]
        server = next(iter(servers), "127.0.0.1")
        family = socket.AF_INET6 if ":" in server else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as asking:
            asking.settimeout(5)
            asking.connect((server, 53))
            asking.send(question)
            return asking.recv(2**16)

    def note(self, reason: str) -> None:
        """Report a refusal that leaves the trial running, but puts a later failure in doubt."""
        self._events.refuse(reason, reason, is_error=False)

    def has_waited_too_long(self) -> bool:
        """Return whether a port on loopback was refused long ago, and is still not the trial's."""
        with self._lock:
            first = min(self._awaited.values(), default=None)
        return first is not None and time.monotonic() - first > _PATIENCE_SECONDS

    def _refuse(self, hosts: list[Host], caller: Caller) -> NoReturn:
        if self._is_dropped(hosts, caller):
            raise OSError(errno.ECONNREFUSED, "refused")
        self._events.end_trial(self._reason(hosts[0], caller))
        raise TrialEnded

    def _reason(self, host: Host, caller: Caller) -> str:
        return (bypass_of if host.is_among(self._models) else refusal_of)(host, caller.place)

    def _is_dropped(self, hosts: list[Host], caller: Caller) -> bool:
        # A host whose port is not known must not match a pattern such as *:4317.
        patterns = [one for one in self._dropped if hosts[0].port or not one.port]
        return caller.is_telemetry or any(host.is_among(patterns) for host in hosts)

    def _is_local(self, hosts: list[Host]) -> bool:
        return any(host.name in self._local or host.name.startswith("127.") for host in hosts)

    def _spellings(self, name: str, port: int) -> list[Host]:
        """Return the names that an address is known by, with the best one to show first."""
        names = self._names_of.get(name := canonical(name), [])
        return [Host(one, port) for one in ([name, *names] if name == LOOPBACK else [*names, name])]

    def _made_up_address(self, names: list[str]) -> str:
        # The resolver may have added the search domain, so the shorter name is the likelier one.
        shown = next((name for name in names[1:] if "." in name), names[0])
        with self._lock:
            if shown not in self._made_up:
                if len(self._made_up) >= _MAX_NAMES:
                    raise socket.gaierror(socket.EAI_FAIL, "too many names")
                address = self._made_up[shown] = str(_FIRST_MADE_UP + len(self._made_up))
                self._names_of[address] = [shown, *names]
                # A program may give up on the address without connecting to it.
                self._events.refuse(shown, self._reason(Host(shown), Caller()), is_error=False)
            return self._made_up[shown]


def _is_ipv6(address: Address) -> bool:
    return ":" in address[0]


def _hosts_file() -> dict[str, list[str]]:
    """Return the names of each address in /etc/hosts, which programs find without DNS."""
    names: dict[str, list[str]] = {}
    for address, *aliases in _lines_of("/etc/hosts"):
        names.setdefault(canonical(address), []).extend(map(canonical, aliases))
    return names


def _without_search_domain(name: str) -> list[str]:
    lines = _lines_of("/etc/resolv.conf")
    domains = [word for line in lines if line[0] in ("search", "domain") for word in line[1:]]
    endings = [f".{canonical(domain)}" for domain in domains]
    return [name.removesuffix(ending) for ending in endings if name.endswith(ending)]


def _lines_of(path: str) -> list[list[str]]:
    with suppress(OSError):
        lines = Path(path).read_text(errors="replace").splitlines()
        return [words for line in lines if (words := line.partition("#")[0].split())]
    return []
