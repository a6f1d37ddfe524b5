"""Stands between a trial and a PostgreSQL server, and lets through only logins to its own copy.

The server cannot be relied on for that: every role may connect to every database by default, and a
server for tests often trusts anyone who claims to be its superuser.
"""

import socket
import struct
import sys
import threading
from contextlib import suppress

Address = tuple[str, int]

_CANCEL, _ASK_FOR_TLS, _ASK_FOR_GSS = 80877102, 80877103, 80877104
_MAX_GREETING_BYTES = 10_000


class Relay:
    """Listens on loopback. `name` is both the one role and the one database that it admits."""

    def __init__(self, server: Address, name: str) -> None:
        self.refusal: str | None = None
        """What the first login that was turned away asked for."""
        self._server, self._name = server, name.encode()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, suppress(OSError, ValueError, struct.error):
            if greeting := self._admitted(client):
                with self._connect() as server:
                    server.sendall(struct.pack("!I", len(greeting) + 4) + greeting)
                    threading.Thread(target=_pump, args=[server, client], daemon=True).start()
                    _pump(client, server)

    def _admitted(self, client: socket.socket) -> bytes | None:
        """Read a client's first message, and return the one to pass on if it may log in."""
        while True:
            [size] = struct.unpack("!I", _exactly(client, 4))
            if not 8 <= size <= _MAX_GREETING_BYTES:
                return None
            message = _exactly(client, size - 4)
            [code] = struct.unpack_from("!I", message)
            if code not in (_ASK_FOR_TLS, _ASK_FOR_GSS):
                break
            client.sendall(b"N")
        if code >> 16 != 3:
            return message if code == _CANCEL else None
        words = message[4:].split(b"\0")
        asked = {key: value for key, value in zip(words[::2], words[1::2], strict=False) if key}
        user = asked.get(b"user", b"")
        database = asked.get(b"database") or user
        if user == database == self._name:
            # The message is written anew, so that the server cannot read it in another way.
            pairs = b"".join(key + b"\0" + value + b"\0" for key, value in asked.items())
            return message[:4] + pairs + b"\0"
        wanted = b"the database %b as the user %b" % (database[:63], user[:63])
        self.refusal = self.refusal or wanted.decode(errors="replace")
        error = b"SFATAL\0VFATAL\0C28000\0Ma trial may log in only to its own copy\0\0"
        client.sendall(b"E" + struct.pack("!I", len(error) + 4) + error)
        return None

    def _connect(self) -> socket.socket:
        host, port = self._server
        if sys.platform == "win32" or not host.startswith("/"):
            return socket.create_connection((host, port))
        server = socket.socket(socket.AF_UNIX)
        try:
            server.connect(f"{host}/.s.PGSQL.{port}")
        except OSError:
            server.close()
            raise
        return server


def _exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError
        data += more
    return data


def _pump(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):  # A Unix socket has no such option.
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
