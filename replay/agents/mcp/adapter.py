"""Gives any kind of agent the replaced MCP servers, and doubts a trial in which they differed."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from afterrun import webserver
from afterrun.collector.steps import ModelCall
from afterrun.collector.timeline import read_timeline
from afterrun.errors import AfterrunError
from afterrun.project.settings import Config
from afterrun.replay.agents.hook_folder import python_path_with_hook
from afterrun.replay.agents.mcp.catalog import Catalog
from afterrun.replay.agents.mcp.project_files import read_project
from afterrun.replay.agents.mcp.redirection import Redirection, server_variables
from afterrun.replay.agents.mcp.servers import RealServers
from afterrun.replay.agents.mcp.session import Session
from afterrun.replay.sandbox.process import Launcher, Overrides
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.runner import AgentAdapter

_NAME_CLASH = re.compile(r"(?=.*tool).*(duplicate|unique|conflict|already)", re.I | re.S)
_LIST_THE_TOOLS = "List each server's `tools` under `mcp_servers` in afterrun.yaml"
_NOT_REACHED = (
    "no MCP client of the agent reached Afterrun, so its servers were not replaced. Give each "
    "server's `command` or `url` under `mcp_servers` in afterrun.yaml"
)


class McpReplacement:
    """Wraps an adapter whose processes must find the environment in place of their MCP servers.

    Make the adapter with `launcher`, and then pass it to `around`.
    """

    def __init__(self, launcher: Launcher, config: Config) -> None:
        self.launcher = replace(launcher, overrides=[*launcher.overrides, self._opened])
        self._config = config
        self._overrides: dict[str, Overrides] = {}
        self._was_reached = False
        self._cleanup = ExitStack()

    def around(self, agent: AgentAdapter) -> AgentAdapter:
        self._agent, self.name = agent, agent.name
        return self

    def check(self, url: str, tasks: list[Task], known_tools: set[str]) -> None:
        self._evidence = read_project(self.launcher.root, self._config)
        self._named = self._evidence.servers[: len(self._config.mcp_servers)]
        self._real = RealServers(self.launcher.sealed(), url)
        self._variables = (
            server_variables(self.launcher.policy.known_variables, self._named)
            | self.launcher.shared_variables()
        )
        self._python_path = python_path_with_hook(self._cleanup, self._variables.get("PYTHONPATH"))
        # An agent may connect to its servers as it is imported, which the check does too.
        attempt, own_tools = Attempt(tasks[0]), known_tools & self._evidence.own_tools
        with closing(attempt.environment), self._serving(attempt, url) as session:
            try:
                self._agent.check(url, tasks, own_tools)
            except AfterrunError:
                if not self._client_gave_up(session):
                    raise
                self._agent.check(url, tasks, own_tools)

    def run_trial(self, attempt: Attempt, url: str) -> Ending:
        with self._serving(attempt, url) as session:
            try:
                ending = self._agent.run_trial(attempt, url)
            except AfterrunError:
                if not self._client_gave_up(session):
                    raise
                return _try_again(attempt)
            if self._client_gave_up(session):
                return _try_again(attempt)
        ending = attempt.fault or ending
        self._was_reached |= session.was_reached
        if undefined := session.catalog.undefined_tools():
            attempt.warnings.append(
                f"the task has no definition of {', '.join(undefined)}, so the MCP server listed "
                "only the arguments that the task shows. Add each under the task's `tools`."
            )
        if problem := self._problem(session, ending):
            attempt.fault = Ending("broken", problem)
        elif doubt := _doubt(session, attempt, ending, self._was_reached):
            attempt.cast_doubt(doubt, at=0)
        return attempt.fault or ending

    def cancel(self) -> None:
        self._agent.cancel()

    def close(self) -> None:
        with self._cleanup:
            self._agent.close()

    def _client_gave_up(self, session: Session) -> bool:
        """Return whether a client left while a real server was asked, and wait for that server."""
        waiting = list(session.kept_waiting)
        for server in waiting:
            self._real.description(server)
        return bool(waiting)

    def _opened(self, url: str) -> AbstractContextManager[Overrides]:
        return nullcontext(self._overrides[url])

    @contextmanager
    def _serving(self, attempt: Attempt, url: str) -> Iterator[Session]:
        """Stand in for the servers of the processes that are started for this URL.

        Each trial has a port of its own, since a redirected request cannot carry a secret path.
        """
        session = Session(attempt, self._evidence, self._real, self._config.unwrapped)
        with ExitStack() as stack:
            port = stack.enter_context(webserver.serving_on_free_port(session.app()))
            own_url = f"http://127.0.0.1:{port}/{session.secret}"
            programs = _temporary_folder(stack)
            session.redirection = Redirection(own_url, self._evidence, self._named, programs)
            self._overrides[url] = session.redirection.overrides(
                self.launcher.root, self._python_path, self._variables, port
            )
            stack.callback(self._overrides.pop, url)
            yield session

    def _problem(self, session: Session, ending: Ending) -> str | None:
        """Return why the agent did not get the replaced servers, if it did not."""
        said = ending.text or ""
        for server in self._named if ending.kind == "broken" else ():
            if server.url.startswith("https:") and server.host in said:
                return (
                    f"the agent went to its MCP server {server.label} by an https URL that "
                    "Afterrun cannot replace in this client. Have the agent read the URL from a "
                    "variable with MCP in its name, or from an mcp.json file"
                )
        if self._was_reached:
            return None
        if ending.kind == "broken" and said.startswith("a connection to "):
            return f"{_NOT_REACHED}. Instead, {said}"
        # Behind the gateway, the environment answers the calls whatever the servers are.
        is_unanswered = ending.kind == "answered" and "model" not in self._config.intercept
        return _NOT_REACHED if is_unanswered else None


def _try_again(attempt: Attempt) -> Ending:
    """End a trial as timed out, since the runner repeats those, and then nothing has to wait."""
    reason = "its MCP client gave up while Afterrun asked the real server for its tools"
    attempt.cast_doubt(reason, at=0)
    attempt.fault = None
    return Ending("timed out", reason)


def _temporary_folder(stack: ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="afterrun-mcp-")))


def _doubt(session: Session, attempt: Attempt, ending: Ending, was_reached: bool) -> str | None:
    """Return how the replaced servers may have differed from the real ones, if they may have."""
    has_crashed = ending.kind in ("crashed", "timed out")
    if has_crashed and not was_reached:
        return f"the agent {ending.kind} before it reached an MCP server: {ending.text}"
    if mistake := session.catalog.mistake_in_settings():
        return mistake
    if not any(listing.is_guessed for listing in session.catalog.listings.values()):
        return None
    if has_crashed and not attempt.calls and _NAME_CLASH.match(ending.text or ""):
        return f"an MCP server may have listed one of the agent's own tools. {_LIST_THE_TOOLS}"
    calls = read_timeline(attempt.telemetry).of_kind(ModelCall)
    offers = [[tool.name for tool in call.tools] for _, call in calls if call.tools]
    return _doubt_in_offers(session.catalog, offers)


def _doubt_in_offers(catalog: Catalog, offers: list[list[str]]) -> str | None:
    """Compare the tools that the model was offered in each call with those that were guessed."""
    guessed = {n for one in catalog.listings.values() if one.is_guessed for n in one.names.items()}
    offered = {name for offer in offers for name in offer}
    strange = offered - {name for one in catalog.listings.values() for name in one.names.values()}
    for short, name in sorted(guessed):
        if any(offer.count(name) > 1 for offer in offers):
            return f"the model was offered {name} twice. {_LIST_THE_TOOLS}"
        if name not in offered and (now := [one for one in strange if one.endswith(short)]):
            return f"the model was offered {min(now)} in place of {name}. {_LIST_THE_TOOLS}"
    saw_all = bool(offers) and all(name in offer for offer in offers for _, name in guessed)
    if catalog.is_split_by_guess and guessed and not saw_all:
        return f"it is not known which MCP server has which tool. {_LIST_THE_TOOLS}"
    return None
