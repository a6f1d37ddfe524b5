"""SQL, failures and one transcript: what the HTTP API, `connect` and `afterrun mcp` all offer.

A query's result with the types that an analysis expects, in Arrow and in pandas.

`afterrun.connect`: the store, for notebooks and scripts.
"""

import json
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from datetime import date, time
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar
from urllib.parse import quote

import pyarrow
from pyarrow import types
from pydantic_core import to_json

from afterrun.api.operations import Api
from afterrun.api.results import column_names
from afterrun.client import (
    SERVER_URL,
    HttpApi,
    Unreachable,
    grade_leftovers,
    is_project,
    open_or_find,
    server_at,
)
from afterrun.errors import AfterrunError, describe
from afterrun.model.values import Json, encodable, parse_json
from afterrun.project.settings import CONFIG_NAME, Project
from afterrun.replay.tasks.task import tasks_by_cause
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

    def __init__(self, service: Api) -> None:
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

    def __init__(self, server: HttpApi) -> None:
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
            if isinstance(found, HttpApi):
                return ask(ServerReader(found))
            # Loading graders makes Python forget the project's modules, which a notebook may use.
            modules = sys.modules.copy()
            try:
                grade_leftovers(found)
            finally:
                sys.modules.update(modules)
            return ask(StoreReader(found))


def checked_limit(limit: object) -> int:
    if isinstance(limit, bool) or not isinstance(limit, int) or not 1 <= limit <= MAX_IDS:
        raise AfterrunError(
            f"`limit` is how many ids each group lists. Give a whole number from 1 to {MAX_IDS:,}."
        )
    return limit


_MICROSECONDS_A_DAY = 86_400 * 10**6


def for_analysis(table: pyarrow.Table) -> pyarrow.Table:
    return pyarrow.Table.from_arrays(list(map(_usual, table.columns)), column_names(table))


def as_frame(table: pyarrow.Table, pandas: Any) -> Any:
    """Left to itself, Arrow would give objects for decimals, dates and booleans with NULLs."""
    columns = [c.cast(pyarrow.float64()) if types.is_decimal(c.type) else c for c in table.columns]
    nullable = {pyarrow.bool_(): pandas.BooleanDtype()} | dict.fromkeys(
        [pyarrow.int8(), pyarrow.int16(), pyarrow.int32(), pyarrow.int64()], pandas.Int64Dtype()
    )
    return pyarrow.Table.from_arrays(columns, table.column_names).to_pandas(
        date_as_object=False, types_mapper=nullable.get
    )


def _usual(column: pyarrow.ChunkedArray) -> pyarrow.ChunkedArray:
    with suppress(pyarrow.ArrowInvalid, OverflowError):  # what does not fit stays exact
        if column.type == pyarrow.decimal128(38, 0):  # HUGEINT, which any sum of integers is
            return column.cast(pyarrow.int64())
        if column.type == pyarrow.month_day_nano_interval():
            spans = column.to_pylist()
            if not any(span and span.months for span in spans):  # a month has no fixed length
                lengths = [
                    s and s.days * _MICROSECONDS_A_DAY + s.nanoseconds // 1000 for s in spans
                ]
                return pyarrow.chunked_array([lengths], pyarrow.duration("us"))
    return column


Values = Sequence[object] | Mapping[str, object] | None

log = logging.getLogger(__name__)


class Connection:
    """Read-only. It holds nothing between calls, so it suits threads and needs no closing."""

    def __init__(self, reader: Reader, place: str) -> None:
        self._reader = reader
        self._place = place

    def sql(self, query: str, params: Values = None) -> pyarrow.Table:
        """Runs one query. `params` has the value of each `?`, or by name of each `$name`.

        db.sql("select id, input from transcripts where user_id = ?", [user])
        """
        return for_analysis(self._reader.sql(checked_text("query", query), checked_params(params)))

    def df(self, query: str, params: Values = None) -> Any:
        """As `sql`, but gives a pandas DataFrame."""
        try:
            pandas = import_module("pandas")
        except ImportError:
            raise AfterrunError(
                "df() needs pandas. Run `pip install pandas`, or use sql() for an Arrow table."
            ) from None
        return as_frame(self.sql(query, params), pandas)

    def failures(self, *, limit: int = DEFAULT_IDS) -> list[dict[str, Json]]:
        """Live failures by cause, the largest group first. Each lists its latest `limit` ids."""
        return self._reader.failures(checked_limit(limit))

    def show(self, id: str) -> dict[str, Json]:
        """One transcript with its outcome and grades. Any unique start of its id works."""
        return self._reader.show(checked_text("id", id))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<afterrun connection to {self._place}>"


def connect(
    source: str | os.PathLike[str] | None = None, *, token: str | None = None
) -> Connection:
    """Reads a project's traces and grades, whether or not `afterrun serve` is running.

    `source` is a folder of the project, or a server's URL. By default it is AFTERRUN_URL if that
    is set, and otherwise the working directory. `token` is by default AFTERRUN_TOKEN.
    """
    if not isinstance(source, str | os.PathLike | None) or not isinstance(token, str | None):
        raise AfterrunError("connect() takes a folder or a URL, and a token. Give each as text.")
    given_as = SERVER_URL if source is None else "the address"
    url = os.environ.get(SERVER_URL) if source is None else source
    if isinstance(url, str) and url and (source is None or "://" in url):
        server = server_at(url, given_as, token)
        return Connection(ServerReader(server), server.url)
    folder = os.path.expanduser(source or ".")
    if not os.path.isdir(folder):
        raise AfterrunError(
            f"there is no folder {folder}. Give the project's folder, or a URL with its http://."
        )
    if token is not None:
        raise AfterrunError("a token is for a server. Give its URL too, or leave the token out.")
    project = Project.find(Path(folder))
    if not is_project(project):
        log.warning("%s has no %s and no traces. Is it the project?", project.root, CONFIG_NAME)
    return Connection(ProjectReader(project), str(project.root))


def checked_text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise AfterrunError(f"`{name}` is empty or is not text. Give it as a string.")
    return encodable(value)


def checked_params(params: object) -> Params:
    """Made JSON even with no server to send them to, so that both ways give the same result."""
    if isinstance(params, str | bytes) or not isinstance(params, Sequence | Mapping | None):
        raise AfterrunError("`params` is one value. Give a list for ?, or a dict for $name.")
    try:
        plain: Params = parse_json(json.dumps(params, default=_plain, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise AfterrunError(
            f"`params` cannot be sent: {error}. Use text, finite numbers, booleans, None, times, "
            "or lists and dicts of them."
        ) from None
    return plain


def _plain(value: object) -> object:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set | range):
        return list(value)
    for method in ("to_pylist", "as_py", "tolist"):  # cells and columns of Arrow, NumPy and pandas
        if convert := getattr(value, method, None):
            return convert()
    raise TypeError(f"it holds a value of type {type(value).__name__}")
