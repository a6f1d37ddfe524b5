"""`afterrun.connect`: the store, for notebooks and scripts."""

import json
import logging
import os
from collections.abc import Mapping, Sequence, Set
from datetime import date, time
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import pyarrow

from afterrun.client import SERVER_URL, is_project, named_server
from afterrun.errors import AfterrunError
from afterrun.model.values import Json, encodable, parse_json
from afterrun.project.settings import CONFIG_NAME, Project
from afterrun.service.frames import as_frame, for_analysis
from afterrun.service.readers import (
    DEFAULT_IDS,
    ProjectReader,
    Reader,
    ServerReader,
    checked_limit,
)
from afterrun.store.user_sql import Params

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
        server = named_server(url, given_as, token)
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
