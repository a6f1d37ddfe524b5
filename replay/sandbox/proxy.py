"""The two servers that a supervisor runs for its trial: a filtering HTTP proxy, and DNS.

The proxy is the way out on macOS, behind the user's own proxy, and where the C library's resolver
cannot be served. Elsewhere the trial connects as usual, and `sockets` filters that.
"""

import asyncio
import base64
import socket
import socketserver
import struct
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from urllib.parse import SplitResult, unquote, urlsplit

from afterrun.replay.sandbox.hosts import LOOPBACK, Host, canonical
from afterrun.replay.sandbox.network import Address, Caller, Router, TrialEnded

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_PER_CONNECTION = (b"proxy-", b"connection:", b"keep-alive:")
_VERSION_OF_TYPE = {1: 4, 28: 6}  # the record types A and AAAA
_PASSED_ON = (15, 16, 33)  # MX, TXT and SRV
_SERVER_FAILURE, _NO_SUCH_NAME = 2, 3
_MAX_ADDRESSES = 8  # More might not fit in one datagram.


class HttpProxy:
    """Passes on the requests whose host is allowed, through the user's own proxy if there is one.

    `caller_at` tells who connected from a port.
    """

    def __init__(
        self, router: Router, proxies: dict[str, str], caller_at: Callable[[int], Caller]
    ) -> None:
        self._router, self._proxies, self._caller_at = router, proxies, caller_at

    def serve(self, listener: socket.socket) -> None:
        async def serve() -> None:
            await (await asyncio.start_server(self._handle, sock=listener)).serve_forever()

        asyncio.run(serve())

    async def _handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with ExitStack() as stack:
            stack.callback(writer.close)
            try:
                head = await reader.readuntil(b"\r\n\r\n")
                caller = self._caller_at(writer.get_extra_info("peername")[1])
                upstream = await self._open(head, caller, writer)
            except TrialEnded:
                await asyncio.Event().wait()
            except (OSError, ValueError, EOFError, asyncio.LimitOverrunError):
                writer.write(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")
                return
            stack.callback(upstream[1].close)
            await asyncio.gather(_relay(reader, upstream[1]), _relay(upstream[0], writer))

    async def _open(self, head: bytes, caller: Caller, client: asyncio.StreamWriter) -> _Streams:
        """Connect to where a request goes, and send what must come before the client's bytes."""
        first, *headers = head.removesuffix(b"\r\n\r\n").split(b"\r\n")
        method, target, version = first.decode("latin-1").split(" ")
        is_tunnel = method == "CONNECT"
        url = urlsplit(f"https://{target}" if is_tunnel else target)
        asked = url.hostname or "", Host.parse(url.geturl()).port or 80
        address = self._router.route(*asked, caller)
        headers = [line for line in headers if not line.lower().startswith(_PER_CONNECTION)]
        if not is_tunnel:
            # The next request on this connection could be for another host.
            headers.append(b"Connection: close")
        if parent := self._parent_for(url.scheme, address):
            port = Host.parse(parent.geturl()).port
            streams = await asyncio.open_connection(parent.hostname, port, ssl=_tls(parent))
            headers += _credentials(parent)
        else:
            uses_tls = None if is_tunnel or address != asked else _tls(url)
            streams = await asyncio.open_connection(*address, ssl=uses_tls)
            if is_tunnel:
                client.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
                return streams
            target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        first = f"{method} {target} {version}".encode("latin-1")
        streams[1].write(b"\r\n".join([first, *headers, b"", b""]))
        return streams

    def _parent_for(self, scheme: str, address: Address) -> SplitResult | None:
        from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

        proxy, host = self._proxies.get(scheme) or self._proxies.get("all"), Host(*address)
        if not proxy or canonical(host.name) == LOOPBACK:
            return None
        if proxy_bypass_environment(str(host), self._proxies):
            return None
        return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _tls(url: SplitResult) -> bool | None:
    return url.scheme == "https" or None


def _credentials(proxy: SplitResult) -> list[bytes]:
    pair = f"{unquote(proxy.username or '')}:{unquote(proxy.password or '')}".encode()
    return [b"Proxy-Authorization: Basic " + base64.b64encode(pair)] if proxy.username else []


async def _relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
        if writer.can_write_eof():
            writer.write_eof()
            return
    writer.close()


def start_dns(router: Router, kind: int) -> Address:
    """Answer DNS questions over datagrams or streams from now on, and return the address."""

    def answer(message: bytes) -> bytes:
        with suppress(TrialEnded):
            return answer_question(message, router.look_up, router.ask_name_server)
        return b""

    class Datagrams(socketserver.DatagramRequestHandler):
        def handle(self) -> None:
            self.wfile.write(answer(self.rfile.read()))

    class Stream(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            while size := int.from_bytes(self.rfile.read(2)):
                reply = answer(self.rfile.read(size))
                self.wfile.write(len(reply).to_bytes(2) + reply)

    server = (
        socketserver.ThreadingUDPServer(("127.0.0.1", 0), Datagrams)
        if kind == socket.SOCK_DGRAM
        else socketserver.ThreadingTCPServer(("127.0.0.1", 0), Stream)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return "127.0.0.1", server.server_address[1]


def answer_question(
    message: bytes, look_up: Callable[[str], list[str]], pass_on: Callable[[str, bytes], bytes]
) -> bytes:
    """Return the reply to a DNS message (RFC 1035).

    `look_up` gives a name's addresses, and `pass_on` a name server's reply about a service. Other
    kinds of question get no records.
    """
    labels, at = [], 12
    while at < len(message) and (size := message[at]):
        labels.append(message[at + 1 : at + 1 + size].decode("ascii", "replace"))
        at += 1 + size
    question, kind = message[12 : at + 5], int.from_bytes(message[at + 1 : at + 3])
    code, addresses = 0, []
    try:
        if kind in _PASSED_ON:
            return pass_on(".".join(labels), message)
        if kind in _VERSION_OF_TYPE:
            found = map(ip_address, look_up(".".join(labels)))
            addresses = [one.packed for one in found if one.version == _VERSION_OF_TYPE[kind]]
    except (OSError, ValueError) as error:
        is_unknown = getattr(error, "errno", None) == socket.EAI_NONAME
        code = _NO_SUCH_NAME if is_unknown else _SERVER_FAILURE
    records = [
        struct.pack("!HHHIH", 0xC00C, kind, 1, 60, len(packed)) + packed
        for packed in addresses[:_MAX_ADDRESSES]
    ]
    header = message[:2] + struct.pack("!5H", 0x8180 | code, 1, len(records), 0, 0)
    return header + question + b"".join(records)
