"""SQL, failures and one transcript: what the HTTP API, `connect` and `afterrun mcp` all offer."""

import json
import sys
from collections.abc import Callable
from typing import Protocol, TypeVar
from urllib.parse import quote

import pyarrow
from pydantic_core import to_json

from afterrun.client import catch_up, open_or_find
from afterrun.errors import AfterrunError, describe
from afterrun.model.values import Json
from afterrun.project.settings import Project
from afterrun.replay.tasks.task import tasks_by_cause
from afterrun.service.operations import Service
from afterrun.service.remote import RemoteService, Unreachable
from afterrun.store.database import STORAGE_FAULTS, StorageFault
from afterrun.store.user_sql import Params, run_query

ARROW = "application/vnd.apache.arrow.stream"
DEFAULT_IDS = 5
MAX_IDS = 100_000
_TIMEOUT_SECONDS = 600

T = TypeVar("T")


class NotFound(AfterrunError):
    """No id starts this way, or several do."""


class BrokenProject(AfterrunError):
    """The fault is in the project's files, and not in the request."""


class Reader(Protocol):
    def sql(self, query: str, params: Params) -> pyarrow.Table: ...

    def failures(self, limit: int) -> list[dict[str, Json]]: ...

    def show(self, prefix: str) -> dict[str, Json]: ...


class StoreReader:
    """For the process that holds the file."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def sql(self, query: str, params: Params) -> pyarrow.Table:
        return run_query(self._service.database, query, params)

    def failures(self, limit: int) -> list[dict[str, Json]]:
        groups = self._service.failures(limit, tasks_by_cause(self._service.project))
        return list(json.loads(to_json(groups)))

    def show(self, prefix: str) -> dict[str, Json]:
        problem: type[AfterrunError] = NotFound
        try:
            whole = self._service.find(prefix).transcript.id
            problem = BrokenProject  # what is left to fail is the loading of the tool rules
            return dict(json.loads(to_json(self._service.explain(whole).as_data())))
        except StorageFault:
            raise
        except AfterrunError as error:
            raise problem(str(error)) from None


class ServerReader:
    """Uses the documented routes, which unlike those of commands need no token on loopback."""

    def __init__(self, server: RemoteService) -> None:
        self._server = server

    def sql(self, query: str, params: Params) -> pyarrow.Table:
        body = json.dumps({"query": query, "params": params}).encode()
        return self._ask("/api/sql", lambda data: pyarrow.ipc.open_stream(data).read_all(), body)

    def failures(self, limit: int) -> list[dict[str, Json]]:
        return self._ask(f"/api/failures?limit={limit}", lambda data: list(json.loads(data)))

    def show(self, prefix: str) -> dict[str, Json]:
        path = f"/api/transcripts/{quote(prefix, safe='')}"
        return self._ask(path, lambda data: dict(json.loads(data)))

    def _ask(self, path: str, decode: Callable[[bytes], T], body: bytes | None = None) -> T:
        answer = self._server.request(path, body, _TIMEOUT_SECONDS, ARROW if body else "*/*")
        try:
            return decode(answer)
        except (ValueError, TypeError, OSError, pyarrow.ArrowException):
            raise AfterrunError(
                f"{self._server.url} does not answer as this release of Afterrun does. "
                "Check the URL."
            ) from None


class ProjectReader:
    """Looks anew for the server or the file at each call, and holds neither afterwards."""

    def __init__(self, project: Project) -> None:
        self._project = project

    def sql(self, query: str, params: Params) -> pyarrow.Table:
        return self._read(lambda reader: reader.sql(query, params))

    def failures(self, limit: int) -> list[dict[str, Json]]:
        return self._read(lambda reader: reader.failures(limit))

    def show(self, prefix: str) -> dict[str, Json]:
        return self._read(lambda reader: reader.show(prefix))

    def _read(self, ask: Callable[[Reader], T]) -> T:
        try:
            try:
                return self._once(ask)
            except Unreachable:  # the server stopped just after it was found
                return self._once(ask)
        except StorageFault:
            raise
        except STORAGE_FAULTS as error:
            raise StorageFault(
                f"cannot read the store in {self._project.root}: {describe(error)}. "
                "Check the path, its permissions and the disk."
            ) from error

    def _once(self, ask: Callable[[Reader], T]) -> T:
        with open_or_find(self._project) as found:
            if isinstance(found, RemoteService):
                return ask(ServerReader(found))
            # Loading graders makes Python forget the project's modules, which a notebook may use.
            modules = sys.modules.copy()
            try:
                catch_up(found)
            finally:
                sys.modules.update(modules)
            return ask(StoreReader(found))


def checked_limit(limit: object) -> int:
    if isinstance(limit, bool) or not isinstance(limit, int) or not 1 <= limit <= MAX_IDS:
        raise AfterrunError(
            f"`limit` is how many ids each group lists. Give a whole number from 1 to {MAX_IDS:,}."
        )
    return limit
