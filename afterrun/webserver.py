"""Runs an HTTP server on a background thread, for `afterrun serve` and for trials."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import uvicorn
from starlette.types import ASGIApp

from afterrun.errors import AfterrunError


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket. Raise OSError if the address is taken or is not this machine's."""
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server((str(address[0]), port), family=family, backlog=2048)
    # Accepted sockets inherit this. Without it each reply on a kept-alive one waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    """Return the socket's HOST:PORT, as it is written in a URL."""
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextmanager
def serving(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    """Serve the app on the socket for as long as the context lasts."""
    config = uvicorn.Config(
        app,
        http="h11",  # uvicorn would prefer an installed httptools, which does not limit headers.
        log_level="warning",
        lifespan="off",
        proxy_headers=False,
        timeout_graceful_shutdown=5,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise AfterrunError("the HTTP server did not start. See the lines above.")
            time.sleep(0.005)
        yield
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def serving_on_free_port(app: ASGIApp) -> Iterator[int]:
    """Serve the app on loopback until the context ends, and yield its port.

    A server takes a fifth of a second to stop, and the caller does not wait for that.
    """
    server = ExitStack()
    try:
        listener = server.enter_context(listen("127.0.0.1", 0))
        server.enter_context(serving(app, listener))
        yield listener.getsockname()[1]
    finally:
        threading.Thread(target=server.close, daemon=True).start()
