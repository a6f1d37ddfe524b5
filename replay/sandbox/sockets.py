"""Answers a trial's system calls on sockets, on Linux.

The supervisor makes each socket and keeps a copy until it is connected. So it can connect the
socket itself, to the address that it has checked, and the trial cannot change that address after
the check. Data then flows without the supervisor.
"""

import errno
import json
import os
import select
import socket
import stat
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from afterrun.replay.sandbox import linux
from afterrun.replay.sandbox.hosts import LOOPBACK, canonical
from afterrun.replay.sandbox.network import Address, Caller, Router, TrialEnded
from afterrun.replay.sandbox.proxy import start_dns
from afterrun.replay.sandbox.seccomp import SystemCall

_DNS_PORT, _DNS_MILLISECONDS = 53, 10_000
_PRUNE_ABOVE = 128
_RECENT_CALLERS_BYTES = 2**13
_TYPE_MASK, _MESSAGE_SIZE, _MAX_MESSAGES, _MAX_ADDRESS_SIZE = 0xF, 64, 1024, 128
_INTERNET = (socket.AF_INET, socket.AF_INET6)
_PING = (1, 58)
_PROTOCOLS: dict[int, int] = {
    socket.SOCK_STREAM: socket.IPPROTO_TCP,
    socket.SOCK_DGRAM: socket.IPPROTO_UDP,
}


@dataclass
class _Held:
    """The supervisor's copy of one of the trial's sockets."""

    socket: socket.socket
    bound_to: int | str | None = None
    """The port that the trial asked for, or the name of a Unix socket."""
    name_server: bytes | None = None
    """The address that the trial's resolver believes it is talking to."""

    @property
    def is_datagram(self) -> bool:
        return self.socket.type == socket.SOCK_DGRAM


class SocketCalls:
    """Has one method for each system call in `NAMES`. It answers the call or raises OSError.

    `outside` is a descriptor of the root folder as it is outside the sandbox.
    """

    NAMES = ("socket", "bind", "listen", "connect", "sendto", "sendmsg", "sendmmsg", "recvfrom")

    def __init__(
        self, router: Router, callers: Path, outside: int, processes: Callable[[], list[int]]
    ) -> None:
        self._router, self._callers, self._outside = router, callers, outside
        self._processes = processes
        self._held: dict[str, _Held] = {}
        self._prune_at = _PRUNE_ABOVE
        self._own_names: set[str] = set()
        self._origins: dict[int, tuple[Caller, Address]] = {}
        """For each local port, who connected from it and to which address."""
        self._dns = cache(partial(start_dns, router))
        self._sink = cache(self._start_sink)

    def caller_at(self, port: int) -> Caller:
        """Return who made the connection that comes from this port."""
        return self._origins[port][0] if port in self._origins else Caller()

    def socket(self, call: SystemCall) -> None:
        family, flags, protocol = map(call.integer, range(3))
        kind = flags & _TYPE_MASK
        if family == socket.AF_NETLINK and protocol == socket.NETLINK_ROUTE:
            return call.let_run()  # It only asks the kernel for this machine's addresses.
        if family not in (*_INTERNET, socket.AF_UNIX):
            raise OSError(errno.EAFNOSUPPORT, "another family")
        if family in _INTERNET and (
            kind not in _PROTOCOLS or protocol not in (0, _PROTOCOLS[kind])
        ):
            if kind == socket.SOCK_RAW or protocol in _PING:
                self._router.note("a trial may use only TCP, UDP and Unix sockets, and not ping.")
            raise OSError(errno.EPROTONOSUPPORT, "another protocol")
        self._prune()
        made = socket.socket(family, flags, protocol)
        self._held[os.readlink(f"/proc/self/fd/{made.fileno()}")] = _Held(made)
        return call.give(made.fileno(), flags & socket.SOCK_CLOEXEC)

    def bind(self, call: SystemCall) -> None:
        """Give the trial a free port in place of a fixed one, so that trials do not clash."""
        address, held = _address_in(call, *call.arguments[1:3]), self._held_in(call)
        if isinstance(address, str) and held:
            held.bound_to = _socket_name(call, address)
            if held.is_datagram and not os.path.lexists(held.bound_to):
                self._own_names.add(held.bound_to)
        if not isinstance(address, tuple) or not held or held.is_datagram:
            return call.let_run()
        host, port = address
        if port and canonical(host) != LOOPBACK:
            host = _in_family(held.socket, ("127.0.0.1", 0))[0]
        server = self._router.server_at(port)
        held.socket.bind((host, server[1] if server else 0))
        held.bound_to = port
        return call.succeed()

    def listen(self, call: SystemCall) -> None:
        if not (held := self._held_in(call)):
            return call.let_run()
        own = held.socket
        if own.family == socket.AF_UNIX:
            if own.getsockname() and isinstance(held.bound_to, str):
                self._own_names.add(held.bound_to)
            own.listen(call.integer(1))
        else:
            if canonical(own.getsockname()[0]) == LOOPBACK:  # No other machine may call a trial.
                own.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            own.listen(call.integer(1))
            address = _reachable_address(own)
            self._router.add_server(int(held.bound_to or address[1]), address)
        self._release(held)
        return call.succeed()

    def connect(self, call: SystemCall) -> None:
        address, held = _address_in(call, *call.arguments[1:3]), self._held_in(call)
        if not held:
            raise OSError(errno.EISCONN, "it was connected before")
        if address is None:  # It undoes a connection, as the C library does between two tries.
            linux.call("connect", held.socket.fileno(), bytes(16), 16)
            return call.succeed()
        target: Address | str
        if isinstance(address, str):
            target = self._unix_target(call, address)
        else:
            target = _in_family(held.socket, self._internet_target(call, held, address))
        if held.is_datagram or not os.get_blocking(held.socket.fileno()):
            return self._connect(call, held, target, address)
        # A blocking connection can take minutes, and other calls must not wait for it.
        arguments = call, held, target, address
        return threading.Thread(target=self._connect, args=arguments, daemon=True).start()

    def sendto(self, call: SystemCall) -> None:
        address, held = _address_in(call, *call.arguments[4:6]), self._held_in(call)
        if not (
            held and held.is_datagram and isinstance(address, tuple) and address[1] == _DNS_PORT
        ):
            return self._send(call, [call.arguments[4:6]], call.integer(3))
        held.name_server = call.read(call.arguments[4], call.integer(5))
        question = call.read(call.arguments[1], min(call.arguments[2], 2**16))
        server = _in_family(held.socket, self._dns(socket.SOCK_DGRAM))
        return call.succeed(held.socket.sendto(question, server))

    def sendmsg(self, call: SystemCall) -> None:
        self._send(call, [struct.unpack("QI", call.read(call.arguments[1], 12))], call.integer(2))

    def sendmmsg(self, call: SystemCall) -> None:
        count = min(max(call.integer(2), 0), _MAX_MESSAGES)
        messages = call.read(call.arguments[1], count * _MESSAGE_SIZE)
        starts = range(0, len(messages), _MESSAGE_SIZE)
        self._send(call, [struct.unpack_from("QI", messages, at) for at in starts], call.integer(3))

    def recvfrom(self, call: SystemCall) -> None:
        """Make the supervisor's DNS replies seem to come from the server that was asked."""
        if not (held := self._held_in(call)) or not held.name_server:
            return call.let_run()
        _, buffer, size, _, address, address_size = call.arguments
        if os.get_blocking(held.socket.fileno()):
            poller = select.poll()
            poller.register(held.socket, select.POLLIN)
            poller.poll(_DNS_MILLISECONDS)
        reply = held.socket.recv(min(size, 2**16), socket.MSG_DONTWAIT)
        [room] = struct.unpack("I", call.read(address_size, 4))
        call.write(buffer, reply, self._outside)
        call.write(address, held.name_server[:room], self._outside)
        call.write(address_size, struct.pack("I", len(held.name_server)), self._outside)
        return call.succeed(len(reply))

    def _internet_target(self, call: SystemCall, held: _Held, address: Address) -> Address:
        if address[1] == _DNS_PORT:
            if held.is_datagram:
                held.name_server = call.read(call.arguments[1], call.integer(2))
            return self._dns(held.socket.type)
        if not held.is_datagram:
            return self._router.find(*address) or self._refused(call.thread, address)
        # Connecting sends no datagram, and programs do it just to learn their own address.
        return address if self._may_send(address) else self._sink()

    def _connect(
        self, call: SystemCall, held: _Held, target: Address | str, asked: Address | str
    ) -> None:
        try:
            number = held.socket.connect_ex(target)
        except OSError as error:
            number = error.errno or errno.EINVAL
        if isinstance(asked, tuple):  # It is noted before the trial can send anything.
            self._origins[held.socket.getsockname()[1]] = self._caller(call.thread), asked
        if number in (0, errno.EINPROGRESS) and not held.is_datagram:
            self._release(held)
        return call.fail(number) if number else call.succeed()

    def _send(self, call: SystemCall, names: list[tuple[int, ...]], flags: int) -> None:
        if flags & socket.MSG_FASTOPEN:  # It would connect.
            raise OSError(errno.EOPNOTSUPP, "fast open")
        for address in (_address_in(call, *name) for name in names):
            if isinstance(address, str):
                self._unix_target(call, address)
            elif address and not self._may_send(address):
                if address[1] == _DNS_PORT:
                    self._router.note(
                        "a program sent a DNS question that the sandbox cannot answer."
                    )
                else:
                    self._refused(call.thread, address)
                raise OSError(errno.ENETUNREACH, "a datagram cannot be redirected")
        call.let_run()

    def _may_send(self, address: Address) -> bool:
        if address[1] != _DNS_PORT and self._router.find(*address) == address:
            return True
        own = (held.socket for held in list(self._held.values()) if held.is_datagram)
        ports = {one.getsockname()[1] for one in own if one.family in _INTERNET}
        return canonical(address[0]) == LOOPBACK and address[1] in ports - {0}

    def _refused(self, thread: int, address: Address) -> Address:
        return self._router.route(*address, self._caller(thread))

    def _unix_target(self, call: SystemCall, address: str) -> str:
        """Return the path by which the supervisor reaches a Unix socket, or refuse it."""
        name = _socket_name(call, address)
        is_own = name in self._own_names
        if address.startswith("\0"):
            path = address
        elif not stat.S_ISSOCK(os.stat(name).st_mode):
            raise OSError(errno.ECONNREFUSED, "it is no socket")
        else:
            # An overlay shows another program's socket, but does not connect to it. A descriptor
            # of its folder also keeps the path short enough.
            folder, base = os.path.split(name)
            path = f"/proc/self/fd/{self._folder(folder, is_own)}/{base}"
        if not is_own:
            self._router.check_socket_file(name, self._caller(call.thread))
        return path

    @cache  # noqa: B019 (there is one instance, for as long as the process lives)
    def _folder(self, path: str, is_own: bool) -> int:
        return os.open(path if is_own else f".{path}", os.O_PATH, dir_fd=self._outside)

    def _start_sink(self) -> Address:
        """Open the socket that gets the datagrams for addresses that are not allowed."""
        sink = socket.socket(type=socket.SOCK_DGRAM)
        sink.bind(("127.0.0.1", 0))

        def refuse_each() -> None:
            while port := sink.recvfrom(1)[1][1]:
                with suppress(OSError, KeyError, TrialEnded):
                    caller, address = self._origins[port]
                    self._router.route(*address, caller)

        threading.Thread(target=refuse_each, daemon=True).start()
        return "127.0.0.1", sink.getsockname()[1]

    def _caller(self, thread: int) -> Caller:
        with suppress(OSError, ValueError, TypeError), self._callers.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _RECENT_CALLERS_BYTES))
            for line in reversed(file.read().splitlines()):
                if line.startswith((b"[%d," % thread, b"[%d]" % thread)):
                    return Caller(*json.loads(line)[1:])
        return Caller()

    def _held_in(self, call: SystemCall) -> _Held | None:
        return self._held.get(call.target_of(call.integer(0)))

    def _release(self, held: _Held) -> None:
        self._held.pop(os.readlink(f"/proc/self/fd/{held.socket.fileno()}"), None)
        held.socket.close()

    def _prune(self) -> None:
        """Close the copies of sockets that the trial has closed without connecting them."""
        if len(self._held) < self._prune_at:
            return
        still_open = set()
        for process in self._processes():
            for link in Path(f"/proc/{process}/fd").glob("*"):
                with suppress(OSError):
                    still_open.add(os.readlink(link))
        for name in self._held.keys() - still_open:
            self._held.pop(name, None)
        self._prune_at = max(_PRUNE_ABOVE, 2 * len(self._held))


def _address_in(call: SystemCall, pointer: int, size: int) -> Address | str | None:
    """Return an internet address or a Unix socket's name, and None for any other or none."""
    size &= 0xFFFFFFFF
    data = call.read(pointer, min(size, _MAX_ADDRESS_SIZE)) if pointer and size else b""
    family, port = int.from_bytes(data[:2], "little"), int.from_bytes(data[2:4])
    if family == socket.AF_UNIX:
        is_abstract = data[2:3] == b"\0"
        return os.fsdecode(data[2:] if is_abstract else data[2:].partition(b"\0")[0]) or None
    if family == socket.AF_INET6:
        return socket.inet_ntop(family, data[8:24]), port
    # Linux sends a datagram to an address without a family as if it were IPv4.
    if family == socket.AF_INET or (family == socket.AF_UNSPEC and port):
        return socket.inet_ntop(socket.AF_INET, data[4:8]), port
    return None


def _socket_name(call: SystemCall, address: str) -> str:
    if address.startswith("\0"):
        return "@" + address[1:].rstrip("\0")
    return os.path.realpath(os.path.join(call.target_of(linux.AT_CWD), address))


def _reachable_address(server: socket.socket) -> Address:
    host, port = server.getsockname()[:2]
    if host == "::" and server.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY):
        return "::1", port
    return ("127.0.0.1" if host in ("::", "0.0.0.0") else host.removeprefix("::ffff:")), port


def _in_family(own: socket.socket, address: Address) -> Address:
    """Return an address as a socket of this family must write it."""
    if own.family == socket.AF_INET6 and ":" not in address[0]:
        return f"::ffff:{address[0]}", address[1]
    if own.family != socket.AF_INET6 and ":" in address[0]:
        raise OSError(errno.ECONNREFUSED, "the server has only IPv6")
    return address
