"""Tells which MCP server an agent's client meant, and asks a real server to describe itself."""

import json
import logging
import os
import re
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from afterrun.collector.attributes import mapping, sequence
from afterrun.model.values import Json, escape_controls, one_line
from afterrun.replay.sandbox.hosts import Host
from afterrun.replay.sandbox.plan import PROJECT_VARIABLE
from afterrun.replay.sandbox.process import Launcher
from afterrun.replay.trials.mcp_tools import LISTS

_ASKING_COMMAND = [sys.executable, "-I", "-S", str(Path(__file__).with_name("ask_server.py"))]
_ASKING_SECONDS = 30
_ALL_LISTS: dict[str, Json] = {method: {} for method in LISTS}
_OWN_FOLDERS = (PROJECT_VARIABLE, "TMPDIR", "HOME")
"""The variables whose folders may differ from one sandbox to the next."""
_TRIAL_VARIABLE = re.compile(r"(AFTERRUN|OTEL)_.*|HOME|TMPDIR|TE?MP|(OLD)?PWD|PORT|.*_(?i:proxy)")
_TRIAL_URL = re.compile(r"http://127\.0\.0\.1:\d+/[\da-f]{32}")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Server:
    """An MCP server, as the agent's client or one of the project's files names it."""

    name: str = ""
    command: tuple[str, ...] = ()
    url: str = ""
    tools: tuple[str, ...] | None = None
    """The tools that afterrun.yaml says it has."""
    folder: str | None = None
    variables: tuple[tuple[str, str], ...] = ()

    @property
    def label(self) -> str:
        """What messages call it. Its other arguments and its URL's path may hold a secret."""
        words = (*self.command[:1], *_operands(self.command)[:1])
        said = self.name or " ".join(map(os.path.basename, words)) or self.host
        return escape_controls(one_line(said, 80))

    @property
    def host(self) -> str:
        """The HOST:PORT of its URL."""
        with suppress(ValueError):
            return str(Host.parse(self.url)) if "://" in self.url else ""
        return ""

    def is_called(self, prefix: str) -> bool:
        """Return whether a tool's prefix is this server's name, or a part of its address."""
        words = [self.url, *map(os.path.basename, self.command[1:] or self.command)]
        return folded(prefix) in folded(" ".join([self.name, *words]))

    def is_started_by(self, command: Sequence[str]) -> bool:
        """Return whether a command starts this server.

        Options, folders and the interpreter's name are passed over, as they differ by machine.
        """
        wanted = _operands(self.command)
        pairs = zip(wanted, _operands(command), strict=False)
        if not wanted:
            pairs = zip(self.command[:1], command, strict=False)
        matches = [_ends_alike(*pair) for pair in pairs]
        return len(matches) == max(len(wanted), 1) and all(matches)

    def is_at(self, other: "Server") -> bool:
        if other.command:
            return self.is_started_by(other.command)
        return "" != self.host == other.host and _path(self.url) == _path(other.url)


def folded(name: str) -> str:
    """Return a name in a form that a framework's changes of case and punctuation leave alone."""
    return f"_{'_'.join(re.findall(r'[^_ -/:-@]+', name.casefold()))}_"


def _operands(command: Sequence[str]) -> list[str]:
    return [word for word in command[1:] if not word.startswith("-")]


def _ends_alike(one: str, other: str) -> bool:
    shorter, longer = sorted((Path(one).parts, Path(other).parts), key=len)
    return shorter == longer[len(longer) - len(shorter) :] and bool(shorter or not longer)


def _path(url: str) -> str:
    return urlsplit(url).path.rstrip("/")


def identified(server: Server, known: Iterable[Server]) -> Server:
    """Return a server with the name and the tools that the project's files give it."""
    known = list(known)
    name = server.name or next((one.name for one in known if one.is_at(server)), "")
    same = (one for one in known if one.is_at(server) or one.name == name)
    tools = next((one.tools for one in same if one.tools is not None), None)
    return replace(server, name=name, tools=tools)


def started_in_trial(command: Sequence[str], folder: str, variables: dict[str, str]) -> Server:
    """Return a server that a trial meant to start, in a form that is the same in every trial."""
    folders = {variables[name]: name for name in _OWN_FOLDERS if len(variables.get(name, "")) > 1}
    pattern = "|".join(map(re.escape, sorted(folders, key=len, reverse=True))) or "(?!)"

    def anywhere(text: str) -> str:
        return re.sub(rf"(?:{pattern})(?![\w.-])", lambda found: f"<<{folders[found[0]]}>>", text)

    # A client that passes no variables leaves the trial's own folders without a name.
    folder = f"<<{PROJECT_VARIABLE}>>" if "afterrun-trials-" in anywhere(folder) else folder
    kept = tuple(
        (name, anywhere(value))
        for name, value in sorted(variables.items())
        if not (_TRIAL_VARIABLE.fullmatch(name) or _TRIAL_URL.match(value))
    )
    return Server(command=tuple(map(anywhere, command)), folder=anywhere(folder), variables=kept)


class RealServers:
    """Asks the agent's own stdio servers what they offer, once in a run.

    Each runs in a sandbox of its own with no network, and no tool is called. `launcher` is None
    where the sandbox is off, and then no server is started.
    """

    def __init__(self, launcher: Launcher | None, url: str) -> None:
        self._launcher = launcher and replace(launcher, timeout=_ASKING_SECONDS)
        self._url = url
        self._results: dict[str, dict[str, Json]] = {}
        self._locks: dict[str, threading.Lock] = {}

    def description(self, server: Server) -> dict[str, Json]:
        """Return the server's greeting and lists by their methods, or {} if it did not tell."""
        results = self._ask(server, _ALL_LISTS)
        return results if _tools_in(results) is not None else {}

    def has_described(self, server: Server) -> bool:
        """Return whether `description` would return at once."""
        return not (server.command and self._launcher) or _key(server, _ALL_LISTS) in self._results

    def read(self, server: Server, method: str, params: dict[str, Json]) -> dict[str, Json] | None:
        """Return the server's result for a prompt or a resource, or None if it gave none."""
        wanted = {key: value for key, value in params.items() if key != "_meta"}
        return self._ask(server, {method: wanted}).get(method)

    @property
    def tool_names(self) -> set[str]:
        """The tools that the servers have listed so far."""
        lists = map(_tools_in, list(self._results.values()))
        return {tool["name"] for tools in lists for tool in tools or ()}

    def _ask(self, server: Server, requests: dict[str, Json]) -> dict[str, Json]:
        if not (server.command and self._launcher):
            return {}
        key = _key(server, requests)
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._results:
                self._results[key] = self._run(self._launcher, server, requests)
            return self._results[key]

    def _run(
        self, launcher: Launcher, server: Server, requests: dict[str, Json]
    ) -> dict[str, Json]:
        job = {
            "command": server.command,
            "folder": server.folder,
            "variables": dict(server.variables),
            "folders": dict.fromkeys(_OWN_FOLDERS, str(launcher.root)),
            "requests": requests,
        }
        with launcher.start(_ASKING_COMMAND, self._url, stdin=json.dumps(job)) as process:
            ended = launcher.finish(process)
        results = mapping(ended.stdout)
        is_silent = "tools/list" in requests and _tools_in(results) is None
        if is_silent and server.tools is None and not launcher.cancelled.is_set():
            # npm ends every error with the path of its log.
            lines = [line for line in ended.stderr.splitlines() if line and "/_logs/" not in line]
            log.warning(
                "the MCP server %s did not list its tools in a sandbox with no network (%s), so "
                "trials offer those that the tasks recorded",
                server.label,
                escape_controls(one_line(lines[-1], 200)) if lines else "it gave no reason",
            )
        return results


def _key(server: Server, requests: dict[str, Json]) -> str:
    return json.dumps([server.command, server.folder, server.variables, requests], sort_keys=True)


def _tools_in(results: dict[str, Json]) -> list[dict[str, Json]] | None:
    """Return the tools that a server listed, or None if it has not said which it has.

    An empty list is not believed of a server that claims to have tools and nothing else, since it
    may have needed the network to find them.
    """
    tools = sequence(mapping(results.get("tools/list")).get("tools"))
    if not all(isinstance(mapping(tool).get("name"), str) for tool in tools):
        return None
    has_others = any(mapping(results.get(method)).get(key) for method, key in LISTS.items())
    return tools if has_others else None
