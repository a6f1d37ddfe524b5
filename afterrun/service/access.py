"""Reaching a project's store. DuckDB lets one process hold the file, so the others ask that one."""

import json
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import cast

from filelock import FileLock, Timeout

from afterrun.errors import AfterrunError
from afterrun.project import Project, make_data_dir, owner_only
from afterrun.service.guard import READ_TOKEN
from afterrun.service.operations import Service
from afterrun.service.remote import RemoteService, Unreachable
from afterrun.store.database import Database

SERVER_URL = "AFTERRUN_URL"
WAIT_SECONDS = 600

log = logging.getLogger(__name__)


@contextmanager
def connect(project: Project) -> Iterator[Service]:
    """The running server's service if there is one, and otherwise the file's."""
    if url := os.environ.get(SERVER_URL):
        yield cast(Service, _named_server(url.strip().rstrip("/")))
        return
    with open_or_find(project) as found:
        if isinstance(found, Service):
            try:  # a server that was killed may have left traces ungraded
                found.pipeline.settle_due(time.time())
            except AfterrunError as error:
                log.warning("the newest traces are not graded yet, because %s", error)
        yield cast(Service, found)


@contextmanager
def open_or_find(project: Project) -> Iterator[Service | RemoteService]:
    make_data_dir(project)
    lock = FileLock(project.data_dir / "lock")
    if server := _lock_or_find_server(project, lock):
        yield server
        return
    try:
        _server_file(project).unlink(missing_ok=True)
        database = Database(_database_path(project))
        try:
            service = Service(project, database)
            with closing(service.setup):
                yield service
        finally:
            database.close()
    finally:
        lock.release()


@contextmanager
def announcing(project: Project, url: str, token: str) -> Iterator[None]:
    """Tells commands where the server is. Only this user can read the token."""
    path = _server_file(project)
    try:
        with open(path, "w", opener=owner_only) as file:
            json.dump({"url": url, "token": token}, file)
    except OSError as error:
        raise AfterrunError(
            f"cannot write {path}: {error.strerror}. Free some of the disk, and start again."
        ) from None
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def has_store(project: Project) -> bool:
    return bool(os.environ.get(SERVER_URL)) or _database_path(project).exists()


def _named_server(url: str) -> RemoteService:
    if not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", url):
        raise AfterrunError(
            f"{SERVER_URL} is not a URL. Write it like https://afterrun.example.com."
        )
    token = os.environ.get(READ_TOKEN, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise AfterrunError(f"{READ_TOKEN} holds characters that no token has. Copy it again.")
    server = RemoteService(url, token)
    server.ping()
    return server


def _database_path(project: Project) -> Path:
    return project.data_dir / "afterrun.duckdb"


def _server_file(project: Project) -> Path:
    return project.data_dir / "server.json"


def _lock_or_find_server(project: Project, lock: FileLock) -> RemoteService | None:
    started, told = time.monotonic(), False
    while (waited := time.monotonic() - started) < WAIT_SECONDS:
        with suppress(Timeout):
            lock.acquire(blocking=False)
            return None
        # The holder may be a command, or a server that is starting or stopping.
        with suppress(FileNotFoundError, ValueError, Unreachable):
            server = RemoteService(**json.loads(_server_file(project).read_text()))
            server.ping()
            return server
        if waited > 3 and not told:
            log.warning("waiting for another afterrun command to finish with the database")
            told = True
        time.sleep(0.05)
    raise AfterrunError(
        f"another afterrun command has held the database for {WAIT_SECONDS // 60} minutes. "
        "Stop it, or start `afterrun serve` first so that commands run side by side."
    )
