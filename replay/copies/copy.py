"""One trial's copy of a fixture: its folder, its databases and its server, and how they changed."""

import hashlib
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from afterrun.errors import AfterrunError, Unknown, install_advice, suggest
from afterrun.model.grading import CommandResult
from afterrun.model.outcome import Effect, Estimated, Outcome, Record, RecordWrite, Tables, Write
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, dump_json, leaves, same
from afterrun.project.copy_settings import PLACEHOLDER, CopySettings, PostgresSettings
from afterrun.replay.copies.commands import run_command
from afterrun.replay.copies.mcp_server import RealServer, ServerCommand
from afterrun.replay.copies.parts import Changes, Part, fixture_path
from afterrun.replay.copies.workspace import FILES, Workspace
from afterrun.replay.sandbox.folders import lent_folder
from afterrun.replay.sandbox.hosts import Host
from afterrun.replay.sandbox.policy import Policy
from afterrun.replay.sandbox.process import Launcher, Overrides, with_absolute_path
from afterrun.replay.simulators.protocol import Answer, Call, CallContext, unknown_outcome

if TYPE_CHECKING:
    from afterrun.replay.copies.postgres import PostgresCopy

_UNSEEN_WRITE = Write("the real tools", {})
_UUID = re.compile(r"[\da-f]{8}(-?[\da-f]{4}){3}-?[\da-f]{12}", re.IGNORECASE)
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\S*")
_CLOCK_SLACK_SECONDS = 2


class Snapshot:
    """A copy's outcome at one moment. To an environment it is a simulator that claims no tool."""

    tools: frozenset[str] = frozenset()

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def recover_seed(
        self, history: list[ToolCall], calls: list[ToolCall], context: CallContext
    ) -> Json:
        return None

    def start(self, seed: Json, context: CallContext) -> None:
        pass

    def call(self, call: Call) -> Answer:
        raise AssertionError("a copy claims no tool")

    def observe(self, call: Call) -> None:
        pass

    def notice(self, event: Call | str) -> None:
        pass

    def outcome(self) -> Outcome:
        return self._outcome

    def close(self) -> None:
        pass


class Copy(Snapshot):
    """A fresh copy of all that the settings name. Call `begin` once it holds the starting state.

    Nothing sees the tools at work, so its outcome is the difference between two readings.
    """

    def __init__(self, settings: CopySettings, policy: Policy) -> None:
        self.server: RealServer | None = None
        self.calls: list[Call] = []
        """The calls that are known to have run on it."""
        self.lost: str | None = None
        """Why it may lack the effect of one of the agent's calls."""
        self._settings, self._policy, self._project = settings, policy, policy.project
        self._stack, self._server_stack = ExitStack(), ExitStack()
        self._parts: dict[str, Part] = {}
        self._servers: dict[ServerCommand, RealServer] = {}
        self._links: dict[Path, Path] = {}
        self._workspace: Workspace | None = None
        self._postgres: PostgresCopy | None = None
        self._start: Tables | None = None
        self._final: Outcome | None = None
        self._lock = threading.RLock()
        with self.closed_on_failure():
            self._folder = self._stack.enter_context(lent_folder())
            self._make_parts()
            self._owners = self._table_owners()

    @contextmanager
    def closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as problem:
            self.close()
            if isinstance(problem, Unknown):
                raise AfterrunError(f"the fixture is of no use: {problem}. Correct it.") from None
            raise

    @property
    def table_names(self) -> list[str]:
        return list(self._owners)

    @property
    def addresses(self) -> list[str]:
        return [part.address for part in self._parts.values()]

    @property
    def overrides(self) -> Overrides:
        """What a process needs to find the copy, and to be let in."""
        postgres = self._postgres
        variables = {name: self._filled(value) for name, value in self._settings.variables.items()}
        if self._workspace:
            variables = {"PWD": self._workspace.address} | variables
        return Overrides(
            (postgres.variables if postgres else {}) | variables,
            hosts=[f"127.0.0.1:{postgres.relay.port}"] if postgres else [],
            folder=self._folder,
            start_in=self._workspace.path if self._workspace else None,
            links=self._links,
        )

    @property
    def refused_login(self) -> str | None:
        return self._postgres.relay.refusal if self._postgres else None

    def digest(self) -> str:
        """Return a hash of all that it holds."""
        held = [[part.structure(), part.read()] for part in self._parts.values()]
        return hashlib.sha256(dump_json(held).encode()).hexdigest()

    def write(self, changes: Changes, is_strict: bool = False) -> None:
        """Write records onto the copy. Unless `is_strict`, what has no place in it is skipped."""
        spelled = {table.casefold(): table for table in self._owners}
        own = {spelled[t.casefold()]: r for t, r in changes.items() if t.casefold() in spelled}
        if is_strict and (stray := [t for t in changes if t.casefold() not in spelled]):
            hint = suggest(stray[0], self._owners)
            raise AfterrunError(f"the copy has no table {stray[0]}. {hint}")
        for part in self._parts.values():
            if its := {table: rows for table, rows in own.items() if self._owners[table] is part}:
                part.write(its, is_strict)

    def begin(self) -> None:
        """Start the MCP server, and take the state as the one that the agent starts from."""
        if words := self._settings.mcp:
            command = [with_absolute_path(self._filled(word), self._project.root) for word in words]
            self.server = self.started(ServerCommand(tuple(command)))
        self._began = time.time()
        self._start = self._read()

    def started(self, command: ServerCommand) -> RealServer:
        """Return an MCP server that runs on the copy, and start it if it does not yet."""
        with self._lock:
            if command not in self._servers:
                launcher = Launcher(self._policy, self._policy.config.timeout)
                server = RealServer(command, launcher, self.overrides, self._server_stack)
                self._servers[command] = server
            return self._servers[command]

    def outcome(self) -> Outcome:
        return unknown_outcome(self.lost) if self.lost else self.difference()

    @property
    def untouched(self) -> Outcome:
        """The outcome of an agent that changes nothing."""
        return Outcome(start := self._start or {}, _whole=frozenset(start))

    def difference(self) -> Outcome:
        """Return how the copy has changed so far."""
        with self._lock:
            if self._final:
                return self._final
            try:
                return self._compared(self._start or {}, self._read())
            except Unknown as problem:
                return unknown_outcome(str(problem))

    def finish(self) -> None:
        """End the MCP servers and fix the outcome, so that what graders do is no part of it."""
        with self._lock:
            self._server_stack.close()
            if self._start is not None:
                self._final = self.difference()

    def run(
        self, command: list[str], seconds: float, cancelled: threading.Event | None = None
    ) -> CommandResult:
        """Run a grader's command on the finished copy."""
        if self.lost:
            raise Unknown(self.lost)
        self.finish()
        if self._workspace:
            self._workspace.forget_bytecode()
        launcher = Launcher(self._policy, seconds, cancelled=cancelled or threading.Event())
        at_start = (self._start or {}).get(FILES, {}) if self._workspace else {}
        return run_command(list(map(self._filled, command)), launcher, self.overrides, at_start)

    def close(self) -> None:
        with self._stack:
            self.finish()

    def _make_parts(self) -> None:
        settings, project = self._settings, self._project
        if named := settings.workspace:
            source = fixture_path(project, "workspace", named)
            self._workspace = Workspace(source, self._folder / source.name, named, settings.ignore)
            self._parts["workspace"] = self._workspace
        if sqlite := settings.sqlite:
            self._parts["sqlite"] = self._copy_sqlite(sqlite.fixture, sqlite.at)
        if settings.postgres:
            self._parts["postgres"] = self._postgres = self._copy_postgres(settings.postgres)

    def _copy_sqlite(self, named: str, at: str | None) -> Part:
        from afterrun.replay.copies.sqlite import SqliteCopy, copy_database

        source, workspace = fixture_path(self._project, "database", named), self._workspace
        is_script = source.suffix.lower() == ".sql"
        usual = Path(os.path.abspath(self._project.root / (at or named)))
        usual = usual.with_suffix(".db") if is_script and not at else usual
        if not usual.is_relative_to(self._project.root) or usual.is_dir():
            raise AfterrunError(
                f"`sqlite.at` is {at}, which is no file of the project. Give its path from "
                f"{self._project.root}, or lead the agent to {{sqlite}} by `variables`."
            )
        if workspace and usual.is_relative_to(workspace.source):
            path = workspace.path / usual.relative_to(workspace.source)
            if not path.parent.resolve().is_relative_to(workspace.path):
                raise AfterrunError(f"{at or named} is behind a link. Name the file itself.")
            path.unlink(missing_ok=True)
            workspace.leave_out(path)
        else:
            path = self._folder / ".database" / usual.name
        path.parent.mkdir(parents=True, exist_ok=True)
        copy_database(source, path, named)
        self._links[usual] = path
        return SqliteCopy(path, self._folder)

    def _copy_postgres(self, settings: PostgresSettings) -> "PostgresCopy":
        try:
            from afterrun.replay.copies.postgres import PostgresCopy
        except ImportError:
            advice = install_advice("postgres")
            raise AfterrunError(f"`environment.postgres` needs psycopg. {advice}") from None
        if not (url := self._policy.known_variables.get(settings.server)):
            raise AfterrunError(
                f"{settings.server} is not set. Set it, here or in .env, to the URL of the "
                f"PostgreSQL server that has {settings.template}."
            )
        copy = PostgresCopy(settings, url, self._stack)
        host, port = copy.server
        is_file = host.startswith("/")
        address = os.path.realpath(f"{host}/.s.PGSQL.{port}") if is_file else host
        server = Host(Host.parse(address).name, None if is_file else port)
        if self._policy.may_reach(server):
            raise AfterrunError(
                f"`hosts` in afterrun.yaml lets trials reach {server}, and so the template. Remove "
                "it there, since each trial has its own way to its copy."
            )
        return copy

    def _table_owners(self) -> dict[str, Part]:
        owners: dict[str, Part] = {}
        for part in self._parts.values():
            for table in part.table_names():
                if owners.setdefault(table, part) is not part:
                    raise AfterrunError(
                        f"two fixtures have the table {table}, so graders could not tell them "
                        "apart. Rename it, or leave one fixture out."
                    )
        return owners

    def _filled(self, text: str) -> str:
        def address(found: re.Match[str]) -> str:
            return self._parts[found[1]].address if found[1] in self._parts else found[0]

        return PLACEHOLDER.sub(address, text)

    def _read(self) -> Tables:
        tables: Tables = {}
        for part in self._parts.values():
            if clash := tables.keys() & (own := part.read()).keys():
                raise Unknown(f"two parts of the copy have the table {min(clash)}")
            tables |= own
        return tables

    def _compared(self, start: Tables, now: Tables) -> Outcome:
        effects, writes = {}, [Write(c.name, c.arguments or {}, c.step) for c in self.calls]
        texts = [" ".join(map(as_text, leaves(write.arguments))) for write in writes]
        for table in start | now:
            old, new = start.get(table, {}), now.get(table, {})
            for key in old | new:
                if same(before := old.get(key), after := new.get(key)):
                    continue
                # The last call that names a record is the likeliest to have written it.
                naming = re.compile(rf"(?<![\w-]){re.escape(key)}(?![\w-])").search
                named = (
                    w for w, text in zip(writes[::-1], texts[::-1], strict=True) if naming(text)
                )
                touch = RecordWrite(
                    next(named, _UNSEEN_WRITE), frozenset(Effect(before, after).changed_fields)
                )
                is_fresh = before is None and bool(_UUID.fullmatch(key))
                if after and not (self._workspace and table == FILES):
                    after = self._with_chance_marked(before or {}, after, key if is_fresh else None)
                effects[table, key] = Effect(before, after, (touch,), fresh_key=is_fresh)
        tables = {table: start.get(table, {}) for table in start | now}
        return Outcome(tables, effects, _whole=frozenset(tables))

    def _with_chance_marked(self, before: Record, after: Record, fresh_key: str | None) -> Record:
        """Mark a new random key and the time of writing, in which two right runs differ."""
        changed = {name for name, value in after.items() if not same(before.get(name), value)}
        varying = {name for name in changed if self._is_now(after[name])}
        varying |= {name for name in changed if fresh_key and after[name] == fresh_key}
        if varying == changed:  # The change would vanish.
            return after
        return after | {name: Estimated(after[name], varies=True, seen=True) for name in varying}

    def _is_now(self, value: Json) -> bool:
        """Return whether a value is a time in the trial: ISO text, or Unix time in s or ms."""
        readings: list[float] = []
        with suppress(ValueError, OverflowError, OSError):
            if isinstance(value, int | float):
                readings = [value, value / 1000]
            elif isinstance(value, str) and _TIME.fullmatch(value):
                moment = datetime.fromisoformat(value)
                in_utc = moment.replace(tzinfo=moment.tzinfo or UTC)
                readings = [moment.timestamp(), in_utc.timestamp()]
        first, last = self._began - _CLOCK_SLACK_SECONDS, time.time() + _CLOCK_SLACK_SECONDS
        return any(first <= one <= last for one in readings)
