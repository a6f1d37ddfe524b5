"""`afterrun serve`: holds the store, takes OTLP and grades in the background."""

import ipaddress
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from afterrun import webserver
from afterrun.collector import grpc
from afterrun.errors import AfterrunError, describe
from afterrun.project import Project
from afterrun.service.access import announcing, open_or_find
from afterrun.service.api import make_app
from afterrun.service.operations import Service
from afterrun.service.pipeline import Pipeline

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Running:
    url: str
    grpc_address: str
    graders: list[str]


@contextmanager
def serving(project: Project, host: str, port: int, grpc_port: int) -> Iterator[Running]:
    with ExitStack() as stack:
        service = stack.enter_context(open_or_find(project))
        if not isinstance(service, Service):
            raise AfterrunError(
                f"this project is already served at {service.url}. Use that, or stop it first."
            )
        graders = service.check_setup()
        listener = stack.enter_context(_listen(host, port, "--port"))
        if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            raise AfterrunError(
                f"--host {host} would open your traces to the network with no password. "
                "Listen on 127.0.0.1, behind a proxy that checks who is asking."
            )
        # gRPC reports a busy port in a page of its own logging, so try the port first.
        with _listen(host, grpc_port, "--grpc-port") as probe:
            grpc_address = webserver.address_of(probe)
        stack.enter_context(_grading(service.pipeline))
        stack.enter_context(grpc.serving(grpc_address, service.ingest))
        url, token = f"http://{webserver.address_of(listener)}", secrets.token_hex(24)
        stack.enter_context(webserver.serving(make_app(service, token), listener))
        stack.enter_context(announcing(project, url, token))
        yield Running(url, grpc_address, graders)


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        return webserver.listen(host, port)
    except (socket.gaierror, UnicodeError):
        raise AfterrunError(f"--host {host} is not a known address. Try 127.0.0.1.") from None
    except OSError as error:
        raise AfterrunError(
            f"cannot listen on {host} port {port}: {os.strerror(error.errno or 0).lower()}. "
            f"Stop what is using it, or choose another with {flag}."
        ) from None


@contextmanager
def _grading(pipeline: Pipeline) -> Iterator[None]:
    stop = threading.Event()

    def keep_up() -> None:
        while not stop.wait(0.2):
            try:
                pipeline.settle_due(time.time(), stop)
            except Exception as error:  # the spans are safe, and stay in the backlog
                log.warning("grading failed and will be tried again: %s", describe(error))
                stop.wait(5)

    thread = threading.Thread(target=keep_up, name="grading")
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
