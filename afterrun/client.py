"""The service's methods over HTTP. Both ends are this same release, so the route is private.

Reaching a project's store. DuckDB lets one process hold the file, so the others ask that one.
"""

import inspect
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from http.client import HTTPException
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, get_type_hints
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from afterrun.api.operations import Api, FileService
from afterrun.errors import AfterrunError, describe
from afterrun.project.settings import Project, make_data_dir, owner_only
from afterrun.store.file import FileDatabase

READ_TOKEN = "AFTERRUN_TOKEN"


ROUTE = "/api/internal"
OPERATIONS = frozenset(name for name in dir(Api) if not name.startswith("_"))
_JSON = "application/json"


class Unreachable(AfterrunError):
    pass


@cache
def _adapters(operation: str) -> dict[str, TypeAdapter[Any]]:
    hints = get_type_hints(getattr(Api, operation))
    return {name: TypeAdapter(hint) for name, hint in hints.items()}


def perform(service: Api, operation: str, body: bytes) -> bytes:
    """The server's half."""
    try:
        adapters = _adapters(operation) if operation in OPERATIONS else {}
        arguments = {k: adapters[k].validate_python(v) for k, v in json.loads(body).items()}
        inspect.signature(getattr(service, operation)).bind(**arguments)
        answer = adapters["return"]
    except (KeyError, TypeError, AttributeError, ValueError):
        raise AfterrunError("the server runs another release of Afterrun. Match them.") from None
    try:
        return answer.dump_json(getattr(service, operation)(**arguments))
    except AfterrunError:
        raise
    except Exception as error:
        raise AfterrunError(f"unexpected {describe(error)}, in the server.") from error


class HttpApi:
    """The command's half: stands in for the Service of a running server."""

    def __init__(self, url: str, token: str) -> None:
        self.url = url
        self._token = token
        is_local = urlsplit(url).hostname in ("127.0.0.1", "::1", "localhost")
        self._opener = build_opener(ProxyHandler({} if is_local else None))

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        adapters = _adapters(operation)
        signature = inspect.signature(getattr(Api, operation))

        def call(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(self, *args, **kwargs).arguments
            del given["self"]
            body = {k: adapters[k].dump_python(v, mode="json") for k, v in given.items()}
            try:
                return adapters["return"].validate_json(self._post(operation, body))
            except ValidationError:
                raise AfterrunError(
                    f"{self.url} does not answer as this release of Afterrun does. Check the URL."
                ) from None

        return call

    def _post(self, operation: str, body: dict[str, Any]) -> bytes:
        timeout = 10 if operation == "ping" else None
        return self.request(f"{ROUTE}/{operation}", json.dumps(body).encode(), timeout)

    def request(
        self, path: str, body: bytes | None, timeout: float | None, accept: str = _JSON
    ) -> bytes:
        """With no body, a GET."""
        request = Request(f"{self.url}{path}", body, {"Content-Type": _JSON, "Accept": accept})
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            with self._opener.open(request, timeout=timeout) as reply:
                return bytes(reply.read())
        except HTTPError as refusal:
            try:
                message = json.load(refusal)["error"]
            except (ValueError, KeyError, TypeError):
                message = f"{self.url} answered {refusal.code}. Is `afterrun serve` there?"
            raise AfterrunError(message) from None
        except (OSError, HTTPException, UnicodeError) as error:
            cause = getattr(error, "reason", error)
            raise Unreachable(
                f"no answer from {self.url}: {cause}. Is `afterrun serve` there?"
            ) from None


if TYPE_CHECKING:
    from afterrun.api.lake_service import LakeService

SERVER_URL = "AFTERRUN_URL"
WAIT_SECONDS = 600

log = logging.getLogger(__name__)
_connected: set[Project] = set()


@contextmanager
def connect(project: Project, warn: bool = True) -> Iterator[Api]:
    """The lake's service, or the running server's if there is one, or else the file's.

    With `warn`, a process says once if an upgrade has left the user something to do.
    """
    with _connect(project) as service:
        if project not in _connected:
            _connected.add(project)
            if warn and (step := service.upgrade_step()):
                log.warning("%s", step)
        yield service


@contextmanager
def _connect(project: Project) -> Iterator[Api]:
    if url := os.environ.get(SERVER_URL):
        server = server_at(url, SERVER_URL)
        server.ping()
        yield cast(Api, server)
        return
    with open_or_find(project) as found:
        if isinstance(found, FileService):
            grade_leftovers(found)
        yield cast(Api, found)


def grade_leftovers(service: Api) -> None:
    """A server that was killed may have left traces ungraded."""
    try:
        service.pipeline.settle_due(time.time())
    except AfterrunError as error:
        log.warning("the newest traces are not graded yet, because %s", error)


@contextmanager
def open_or_find(project: Project) -> Iterator[Api | HttpApi]:
    with open_lake(project) if project.lake() else open_file(project) as found:
        yield found


@contextmanager
def open_lake(project: Project) -> Iterator["LakeService"]:
    url = require_lake(project, "this")
    from afterrun.api.lake_service import LakeService

    make_data_dir(project)
    service = LakeService(project, url)
    with closing(service.database), closing(service.setup):
        yield service


def require_lake(project: Project, what: str) -> str:
    if not (url := project.lake()):
        raise AfterrunError(
            f"{what} needs a lake. Add `lake: s3://BUCKET/PREFIX`, or a shared folder, to "
            "afterrun.yaml."
        )
    require_scale("`lake`", "deltalake")
    return url


@contextmanager
def without_lake(project: Project, loss: str) -> Iterator[None]:
    """For work that can do with no store. A lake is named in git, and so also in CI."""
    try:
        yield
    except AfterrunError as problem:
        if not project.lake():
            raise
        log.warning("%s, because %s", loss, problem)


def require_scale(what: str, module: str) -> None:
    if not find_spec(module):
        raise AfterrunError(f"{what} needs the extra `scale`. Run `pip install 'afterrun[scale]'`.")


@contextmanager
def open_file(project: Project) -> Iterator[FileService | HttpApi]:
    with hold_file(project) as server:
        if server:
            yield server
            return
        with closing(FileDatabase(project.database_path)) as database:
            service = FileService(project, database)
            with closing(service.setup):
                yield service


@contextmanager
def hold_file(project: Project) -> Iterator[HttpApi | None]:
    """Keeps other processes from the database file, or else gives the server that holds it."""
    make_data_dir(project)
    lock = FileLock(project.data_dir / "lock")
    # Held by whoever is next, or a notebook that queries in a loop would keep `serve` out.
    turn = FileLock(project.data_dir / "next")
    try:
        server = _lock_or_find_server(project, lock, turn)
    finally:
        turn.release(force=True)
    if server:
        yield server
        return
    try:
        _server_file(project).unlink(missing_ok=True)
        yield None
    finally:
        lock.release()


@contextmanager
def announce_server(project: Project, url: str, token: str) -> Iterator[None]:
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
    return bool(os.environ.get(SERVER_URL) or project.lake()) or project.database_path.exists()


def is_project(project: Project) -> bool:
    """False for a folder where Afterrun was never set up or run."""
    return project.config_path.exists() or project.database_path.exists()


def server_at(url: str, given_as: str, token: str | None = None) -> HttpApi:
    """Errors say `given_as` and not the URL, which may hold a password."""
    url = url.strip().rstrip("/")
    if not re.fullmatch(r"https?://(\[[\da-fA-F:.]+\]|[\w.-]+)(:\d{1,5})?(/[!-~]*)?", url):
        raise AfterrunError(f"{given_as} is not a URL. Write it like https://afterrun.example.com.")
    named = READ_TOKEN if token is None else "the token"
    token = (os.environ.get(READ_TOKEN, "") if token is None else token).strip()
    if not (token.isascii() and token.isprintable()):
        raise AfterrunError(f"{named} holds characters that no token has. Copy it again.")
    return HttpApi(url, token)


def _server_file(project: Project) -> Path:
    return project.data_dir / "server.json"


def _lock_or_find_server(project: Project, lock: FileLock, turn: FileLock) -> HttpApi | None:
    started, told = time.monotonic(), False
    while (waited := time.monotonic() - started) < WAIT_SECONDS:
        with suppress(Timeout):
            turn.acquire(blocking=False)
            lock.acquire(blocking=False)
            return None
        # The holder may be a command, or a server that is starting or stopping.
        with suppress(FileNotFoundError, ValueError, Unreachable):
            server = HttpApi(**json.loads(_server_file(project).read_text()))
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
