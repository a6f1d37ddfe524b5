"""Reaches a project's API, in this process or over HTTP.

DuckDB lets only one process open the store's file. So `connect` opens the file if it is free, and
otherwise sends each operation to the server that holds it. Any number of processes can open a lake.
"""

import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow
from filelock import FileLock, Timeout
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from afterrun.api.backups import adopt_key
from afterrun.api.forgetting import ForgetScope, Subject
from afterrun.api.labels import Calibration, Label, Labelled
from afterrun.api.monitoring import Status, Trend
from afterrun.api.operations import Api, Explanation, Forgotten
from afterrun.api.results import from_arrow
from afterrun.errors import AfterrunError, install_advice
from afterrun.model.findings import Coverage, Decision, Finding, RunFindings
from afterrun.model.grading import Grade, GradedTranscript
from afterrun.model.readings import Allowance, Checklist, Readings
from afterrun.model.results import Run, RunRecord, Trial
from afterrun.model.spans import Batch
from afterrun.model.topics import TaskInput, TopicReport
from afterrun.model.transcript import Transcript
from afterrun.pipeline.ingest import Ingested
from afterrun.pipeline.judge_scheduler import JudgeStatus
from afterrun.project.settings import Project, make_data_dir, owner_only, secret_key
from afterrun.replay.trials.comparison import RunComparison
from afterrun.store.file import FileDatabase
from afterrun.store.file_spans import FileSpans
from afterrun.store.grades import Spending
from afterrun.store.retention import ResultCounts
from afterrun.store.runs import RunListing
from afterrun.store.search import FailureGroup
from afterrun.store.summaries import TrendQuery
from afterrun.store.user_sql import Params
from afterrun.webclient import transport_for

if TYPE_CHECKING:
    import httpx2

    from afterrun.store.lake.database import LakeDatabase

SERVER_URL = "AFTERRUN_URL"
READ_TOKEN = "AFTERRUN_TOKEN"
INTERNAL_ROUTES = "/api/internal"

_NEWEST_PYTHON_FOR_RAY = (3, 14)  # pyproject.toml has the same limit.
_LOCK_WAIT_SECONDS = 600
_PING_SECONDS = 10
_MAX_REDIRECTS = 10
_JSON = "application/json"

T = TypeVar("T")

log = logging.getLogger(__name__)
_connected: set[Project] = set()
_adapters: dict[object, TypeAdapter[Any]] = {}


class Unreachable(AfterrunError):
    """The server gave no answer."""


class HttpApi:
    """The `Api` of a running server, reached through the routes of `server/internal.py`.

    `Api` documents the methods. No connection stays open between calls.
    """

    def __init__(self, url: str, token: str) -> None:
        self.url = url
        self._token = token

    def ping(self) -> None:
        """Raise unless an Afterrun server answers soon and accepts the token."""
        self.request(f"{INTERNAL_ROUTES}/ping", _parser(NoneType), {}, _PING_SECONDS)

    def check_setup(self) -> list[str]:
        return self._call("check_setup", list[str])

    def upgrade_step(self) -> str | None:
        step: str | None = self._post("upgrade_step", _parser(str | None))
        return step

    def note_all_graded(self) -> None:
        self._call("note_all_graded", NoneType)

    def status(self) -> Status:
        return self._call("status", Status)

    def ingest(self, batch: Batch) -> Ingested:
        return self._call("ingest", Ingested, batch=batch)

    def finish(self, trace_ids: list[str], again: bool = False) -> None:
        self._call("finish", NoneType, trace_ids=trace_ids, again=again)

    def grade_with(self, grader: str, ids: list[str]) -> dict[str, str]:
        return self._call("grade_with", dict[str, str], grader=grader, ids=ids)

    def trace_ids(self) -> list[str]:
        return self._call("trace_ids", list[str])

    def imported_responses(self) -> dict[str, str]:
        return self._call("imported_responses", dict[str, str])

    def counts(self, trace_ids: list[str] | None = None) -> dict[str, int]:
        return self._call("counts", dict[str, int], trace_ids=trace_ids)

    def judging(self, until_ns: int | None = None) -> JudgeStatus:
        return self._call("judging", JudgeStatus, until_ns=until_ns)

    def query(self, sql: str, params: Params = None) -> pyarrow.Table:
        return self._post("query", from_arrow, sql=sql, params=params)

    def find(self, prefix: str) -> GradedTranscript:
        return self._call("find", GradedTranscript, prefix=prefix)

    def explain(self, prefix: str) -> Explanation:
        return self._call("explain", Explanation, prefix=prefix)

    def conversation(self, name: str) -> list[str]:
        return self._call("conversation", list[str], name=name)

    def transcripts(self, ids: list[str]) -> list[Transcript]:
        return self._call("transcripts", list[Transcript], ids=ids)

    def failures(
        self,
        limit: int,
        tasks: dict[str, list[str]] | None = None,
        service: str | None = None,
        since: datetime | None = None,
    ) -> list[FailureGroup]:
        return self._call(
            "failures", list[FailureGroup], limit=limit, tasks=tasks, service=service, since=since
        )

    def trends(self, chosen: TrendQuery) -> list[Trend]:
        return self._call("trends", list[Trend], chosen=chosen)

    def tools_by_service(self, recent: bool = False) -> list[tuple[str | None, list[str]]]:
        return self._call("tools_by_service", list[tuple[str | None, list[str]]], recent=recent)

    def evidence(self, service: str | None, tools: list[str] | None = None) -> list[Transcript]:
        return self._call("evidence", list[Transcript], service=service, tools=tools)

    def nearby(self, source: str, values: list[str], tools: list[str]) -> list[str]:
        return self._call("nearby", list[str], source=source, values=values, tools=tools)

    def label(self, given: list[Label]) -> Labelled:
        return self._call("label", Labelled, given=given)

    def next_to_label(self, grader: str | None, count: int) -> list[str]:
        return self._call("next_to_label", list[str], grader=grader, count=count)

    def mine_patterns(self, service: str | None, asked: bool) -> bool:
        return self._call("mine_patterns", bool, service=service, asked=asked)

    def scan_runs(self, service: str | None) -> int:
        return self._call("scan_runs", int, service=service)

    def rank_runs(self, service: str | None = None) -> None:
        self._call("rank_runs", NoneType, service=service)

    def discovery(self) -> list[Coverage]:
        return self._call("discovery", list[Coverage])

    def findings(self, examples: int, service: str | None = None) -> list[Finding]:
        return self._call("findings", list[Finding], examples=examples, service=service)

    def finding(self, prefix: str, limit: int, offset: int = 0) -> Finding:
        return self._call("finding", Finding, prefix=prefix, limit=limit, offset=offset)

    def topics(self, tasks: list[TaskInput], service: str | None = None) -> TopicReport:
        return self._call("topics", TopicReport, tasks=tasks, service=service)

    def findings_in(self, transcript_id: str) -> RunFindings:
        return self._call("findings_in", RunFindings, transcript_id=transcript_id)

    def checklists(self) -> list[Checklist]:
        return self._call("checklists", list[Checklist])

    def save_readings(self, answers: Readings) -> None:
        self._call("save_readings", NoneType, answers=answers)

    def judge_answers(self, digests: list[str]) -> dict[str, Grade]:
        return self._call("judge_answers", dict[str, Grade], digests=digests)

    def book_judging(self, wanted: Spending) -> Allowance:
        return self._call("book_judging", Allowance, wanted=wanted)

    def refund_judging(self, unspent: Allowance) -> None:
        self._call("refund_judging", NoneType, unspent=unspent)

    def decide(self, prefix: str, decision: Decision) -> Finding:
        return self._call("decide", Finding, prefix=prefix, decision=decision)

    def calibrate(
        self, grader: str, against: str | None, by_verdict: bool | None = None
    ) -> Calibration:
        return self._call(
            "calibrate", Calibration, grader=grader, against=against, by_verdict=by_verdict
        )

    def save_trials(self, run: RunRecord, trials: list[Trial]) -> None:
        self._call("save_trials", NoneType, run=run, trials=trials)

    def runs(self, limit: int) -> list[RunListing]:
        return self._call("runs", list[RunListing], limit=limit)

    def run(self, name: str) -> Run:
        return self._call("run", Run, name=name)

    def compare(self, names: list[str]) -> RunComparison:
        return self._call("compare", RunComparison, names=names)

    def forget(
        self, subject: Subject, name: str, dry_run: bool, scope: ForgetScope | None = None
    ) -> Forgotten:
        return self._call(
            "forget", Forgotten, subject=subject, name=name, dry_run=dry_run, scope=scope
        )

    def expire(self, days: float, dry_run: bool = False, everything: bool = False) -> int:
        return self._call("expire", int, days=days, dry_run=dry_run, everything=everything)

    def old_results(self, days: float, everything: bool) -> tuple[ResultCounts, ResultCounts]:
        return self._call(
            "old_results", tuple[ResultCounts, ResultCounts], days=days, everything=everything
        )

    def start_backup(self) -> tuple[str, int]:
        return self._call("start_backup", tuple[str, int])

    def backup_piece(self, name: str, offset: int) -> bytes:
        return self._post("backup_piece", bytes, name=name, offset=offset)

    def request(
        self,
        path: str,
        decode: Callable[[bytes], T],
        body: dict[str, Any] | None,
        timeout: float | None,
        accept: str = _JSON,
    ) -> T:
        """POST `body` as JSON, or GET if it is None, and return the decoded answer.

        An error that the server reports is raised as an AfterrunError with the same message.
        """
        reply = self._send(path, body, timeout, accept)
        if not reply.is_success:
            try:
                message = json.loads(reply.content)["error"]
            except (ValueError, KeyError, TypeError):
                message = f"{self.url} answered {reply.status_code}. Is `afterrun serve` there?"
            raise AfterrunError(message)
        try:
            return decode(reply.content)
        except (ValueError, TypeError, OSError, pyarrow.ArrowException):
            raise AfterrunError(
                f"{self.url} does not answer as this release of Afterrun does. Check the URL."
            ) from None

    def _call(self, route: str, result: type[T], /, **arguments: object) -> T:
        parse: Callable[[bytes], T] = _parser(result)
        return self._post(route, parse, **arguments)

    def _post(self, route: str, decode: Callable[[bytes], T], /, **arguments: object) -> T:
        # There is no time limit, because `forget` and `backup` can take very long.
        body = to_jsonable_python(arguments)
        return self.request(f"{INTERNAL_ROUTES}/{route}", decode, body, timeout=None)

    def _send(
        self, path: str, body: dict[str, Any] | None, timeout: float | None, accept: str
    ) -> "httpx2.Response":
        """Send one request, with no retry. A redirect is followed, but without token or body."""
        import httpx2

        headers = {"Content-Type": _JSON, "Accept": accept}
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        token = {"Authorization": f"Bearer {self._token}".strip()}
        try:
            request = httpx2.Request(
                method, self.url + path, headers=headers | token, content=content
            )
            for _ in range(1 + _MAX_REDIRECTS):
                with httpx2.Client(transport=transport_for(request.url), timeout=timeout) as client:
                    reply = client.send(request)
                if not reply.next_request or reply.next_request.method != "GET":
                    break
                request = httpx2.Request("GET", reply.next_request.url, headers={"Accept": accept})
        # The last three exceptions come from a port or a proxy setting that cannot be used.
        except (
            httpx2.HTTPError,
            httpx2.InvalidURL,
            OSError,
            OverflowError,
            ValueError,
            ImportError,
        ) as error:
            raise Unreachable(
                f"no answer from {self.url}: {str(error).rstrip('.')}. Is `afterrun serve` there?"
            ) from None
        return reply


AnyApi = Api | HttpApi


@contextmanager
def connect(project: Project, warn: bool = True) -> Iterator[AnyApi]:
    """Yield the API of the server at AFTERRUN_URL if that is set, or else of the project's store.

    With `warn`, a process logs once if an upgrade has left the user something to do.
    """
    with ExitStack() as stack:
        api: AnyApi
        if url := os.environ.get(SERVER_URL):
            api = server_at(url, SERVER_URL)
            api.ping()
        elif isinstance(api := stack.enter_context(open_or_find(project)), Api):
            grade_leftovers(api)
        if project not in _connected:
            _connected.add(project)
            if warn and (step := api.upgrade_step()):
                log.warning("%s", step)
        yield api


@contextmanager
def open_or_find(project: Project) -> Iterator[AnyApi]:
    """Open the project's lake or file, or find the server on this machine that holds the file."""
    with ExitStack() as stack:
        if project.lake():
            yield stack.enter_context(open_lake(project))[0]
        elif server := stack.enter_context(hold_file(project)):
            yield server
        else:
            yield stack.enter_context(open_file(project))[0]


@contextmanager
def open_file(project: Project) -> Iterator[tuple[Api, FileDatabase]]:
    """Open the project's file, which the caller must hold with `hold_file`."""
    with closing(FileDatabase(project.database_path)) as database:
        adopt_key(project, database)
        api = Api(project, database, FileSpans(database), lambda: secret_key(project))
        with closing(api.setup):
            yield api, database


@contextmanager
def open_lake(project: Project) -> Iterator[tuple[Api, "LakeDatabase"]]:
    """Open the project's lake, and create it if it does not exist."""
    url = require_lake(project, "this")
    from afterrun.store.lake.database import LakeDatabase
    from afterrun.store.lake.spans import LakeSpans

    make_data_dir(project)
    _make_lake_folder(url)
    with closing(LakeDatabase(url, project.data_dir, lambda: secret_key(project))) as lake:
        api = Api(project, lake, LakeSpans(lake), lambda: lake.key)
        with closing(api.setup):
            yield api, lake


def grade_leftovers(api: Api) -> None:
    """Grade the traces that a killed server left in the file. A lake leaves them to `grade`."""
    if api.database.lake_url:
        return
    try:
        api.pipeline.scheduler.process_due(time.time())
    except AfterrunError as error:
        log.warning("the newest traces are not graded yet, because %s", error)


@contextmanager
def hold_file(project: Project) -> Iterator[HttpApi | None]:
    """Lock the database file and yield None, or yield the server that has locked it.

    While another command holds the lock, this waits for up to ten minutes.
    """
    make_data_dir(project)
    lock = FileLock(project.data_dir / "lock")
    # The process that is next in line holds this second lock. Without it, a notebook that queries
    # in a loop would keep `serve` out.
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
    """Publish the server's address and token to commands, in a file private to this user."""
    path = _server_file(project)
    try:
        with open(path, "w", encoding="utf-8", opener=owner_only) as file:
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
    """Return whether there is a store to read, without creating one."""
    return bool(os.environ.get(SERVER_URL) or project.lake()) or project.database_path.exists()


def is_project(project: Project) -> bool:
    """Return whether Afterrun was ever set up or run in the project's folder."""
    return project.config_path.exists() or project.database_path.exists()


def server_at(url: str, given_as: str, token: str | None = None) -> HttpApi:
    """Return a client for this URL, with `token` or else AFTERRUN_TOKEN. It sends nothing yet.

    Errors name `given_as` and not the URL, which may hold a password.
    """
    url = url.strip().rstrip("/")
    if not re.fullmatch(r"https?://(\[[\da-fA-F:.]+\]|[\w.-]+)(:\d{1,5})?(/[!-~]*)?", url):
        raise AfterrunError(f"{given_as} is not a URL. Write it like https://afterrun.example.com.")
    named = READ_TOKEN if token is None else "the token"
    token = (os.environ.get(READ_TOKEN, "") if token is None else token).strip()
    if not (token.isascii() and token.isprintable()):
        raise AfterrunError(f"{named} holds characters that no token has. Copy it again.")
    return HttpApi(url, token)


def require_lake(project: Project, what: str) -> str:
    """Return the lake's URL, or raise an error which says that `what` needs a lake."""
    if not (url := project.lake()):
        raise AfterrunError(
            f"{what} needs a lake. Add `lake: s3://BUCKET/PREFIX`, or a shared folder, to "
            "afterrun.yaml."
        )
    require_scale("`lake`", "deltalake")
    return url


@contextmanager
def without_lake(project: Project, loss: str) -> Iterator[None]:
    """Turn an error into a warning about `loss` if the project has a lake.

    This is for work that can go on without a store. The lake is named in git, so CI sees the
    setting even where it cannot reach the lake.
    """
    try:
        yield
    except AfterrunError as problem:
        if not project.lake():
            raise
        log.warning("%s, because %s", loss, problem)


def require_scale(what: str, module: str) -> None:
    """Raise if `module`, which comes with the extra `scale`, is not installed."""
    if find_spec(module):
        return
    if module == "ray" and sys.version_info[:2] > _NEWEST_PYTHON_FOR_RAY:
        newest = "{}.{}".format(*_NEWEST_PYTHON_FOR_RAY)
        raise AfterrunError(
            f"{what} needs Ray, which the extra `scale` installs only on Python 3.11 to {newest}. "
            f"Install Afterrun in an environment with Python {newest}."
        )
    raise AfterrunError(f"{what} needs the extra `scale`. {install_advice('scale')}")


def _server_file(project: Project) -> Path:
    return project.data_dir / "server.json"


def _lock_or_find_server(project: Project, lock: FileLock, turn: FileLock) -> HttpApi | None:
    started, told = time.monotonic(), False
    while (waited := time.monotonic() - started) < _LOCK_WAIT_SECONDS:
        with suppress(Timeout):
            turn.acquire(blocking=False)
            lock.acquire(blocking=False)
            return None
        # The holder may be a command, or a server that is starting or stopping.
        with suppress(FileNotFoundError, ValueError, Unreachable):
            server = HttpApi(**json.loads(_server_file(project).read_bytes()))
            server.ping()
            return server
        if waited > 3 and not told:
            log.warning("waiting for another afterrun command to finish with the database")
            told = True
        time.sleep(0.05)
    raise AfterrunError(
        f"another afterrun command has held the database for {_LOCK_WAIT_SECONDS // 60} minutes. "
        "Stop it, or start `afterrun serve` first so that commands run side by side."
    )


def _make_lake_folder(url: str) -> None:
    """Create a lake's folder, but never its parent, which may be a share that is not mounted."""
    if "://" in url or (folder := Path(url)).is_dir():
        return
    if not folder.parent.is_dir():
        raise AfterrunError(f"there is no folder {folder.parent} for the lake. Mount or make it.")
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / ".gitignore").write_bytes(b"*\n")


def _parser(kind: Any) -> Callable[[bytes], Any]:
    if kind not in _adapters:  # adapters are slow to build
        _adapters[kind] = TypeAdapter(kind)
    return _adapters[kind].validate_json
