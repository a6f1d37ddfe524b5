"""`afterrun serve`: holds the store, takes OTLP and grades in the background."""

import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from afterrun import webserver
from afterrun.collector import grpc
from afterrun.collector.receiver import Receiver
from afterrun.errors import AfterrunError, describe
from afterrun.project import Project
from afterrun.service.access import announcing, open_or_find
from afterrun.service.api import make_app
from afterrun.service.guard import Guard
from afterrun.service.operations import Service
from afterrun.store.database import StorageFault

RETENTION_SECONDS = 3600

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
        guard = Guard(ipaddress.ip_address(listener.getsockname()[0]).is_loopback)
        # gRPC reports a busy port in a page of its own logging, so try the port first.
        with _listen(host, grpc_port, "--grpc-port") as probe:
            grpc_address = webserver.address_of(probe)
        receiver = Receiver(service.intake.from_exporter, guard.check_sender, service.refusals.note)
        stack.enter_context(_upkeep(service))
        stack.enter_context(grpc.serving(grpc_address, receiver))
        url = service.url = f"http://{webserver.address_of(listener)}"
        stack.enter_context(webserver.serving(make_app(service, receiver, guard), listener))
        local_url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        stack.enter_context(announcing(project, local_url, guard.local_token))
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
def _upkeep(service: Service) -> Iterator[None]:
    stop = threading.Event()

    def note_refusals() -> None:
        service.refusals.write(service.setup.redactor().value)

    def expire() -> None:
        if days := service.setup.config().retention_days:
            service.expire(days)

    def repeat(name: str, chore: Callable[[], None], seconds: float) -> None:
        while True:
            try:
                chore()
            except Exception as error:  # what was acknowledged is safe, and stays in the backlog
                log.warning("%s failed and will be tried again: %s", name, describe(error))
                stop.wait(5)
            if stop.wait(seconds):
                return

    chores = [
        ("grading", lambda: service.pipeline.settle_due(time.time(), stop), 0.2),
        ("noting refusals", note_refusals, 10),
        ("retention", expire, RETENTION_SECONDS),
    ]
    threads = [threading.Thread(target=repeat, args=chore, name=chore[0]) for chore in chores]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
        with suppress(StorageFault):  # a full disk is no reason for stopping to fail
            note_refusals()
