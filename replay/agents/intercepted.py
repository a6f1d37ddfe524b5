"""Runs an agent of any kind behind the gateway, for `intercept: model`."""

import queue
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from starlette.types import Receive, Scope, Send

from afterrun import webserver
from afterrun.project.settings import Config
from afterrun.replay.agents.diagnosis import with_provider_trouble
from afterrun.replay.gateway.addresses import Providers
from afterrun.replay.gateway.gateway import Gateway
from afterrun.replay.gateway.relay import Relay
from afterrun.replay.sandbox.process import Launcher, Overrides
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.runner import AgentAdapter

# The OpenAI Agents SDK would upload its traces to api.openai.com, whatever its base URL is.
_NO_UPLOADS = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}


@dataclass
class _StandIns:
    """A port for each provider that uses plain HTTP, for an agent with that address in its code."""

    ports: dict[str, int] = field(default_factory=dict)
    relay: Relay | None = None

    async def serve(self, number: int, scope: Scope, receive: Receive, send: Send) -> None:
        if self.relay:
            await self.relay.serve(f"{number}{scope['raw_path'].decode()}", scope, receive, send)


class Interception:
    """Gives a launcher the gateway's addresses, and then wraps the adapter that uses it."""

    def __init__(self, launcher: Launcher, config: Config) -> None:
        self.launcher = replace(
            launcher, overrides=[*launcher.overrides, self._overrides], reaches_providers=False
        )
        self._config = config
        self._providers = Providers(launcher.shared_variables())
        self._relays: dict[str, Relay] = {}
        # A server takes a moment to stop, so trials take turns on them.
        self._idle: queue.SimpleQueue[_StandIns] = queue.SimpleQueue()
        self._servers = ExitStack()

    def around(self, agent: AgentAdapter) -> AgentAdapter:
        self._agent, self.name = agent, agent.name
        return self

    def check(self, url: str, tasks: list[Task], known_tools: set[str]) -> None:
        self._agent.check(url, tasks, set())  # No tool needs a mark.

    def run_trial(self, attempt: Attempt, url: str) -> Ending:
        gateway = Gateway(attempt, self._config.unwrapped, lambda tool: False)
        relay = self._relays[url] = Relay(gateway, self._providers)
        attempt.gateway, started = relay.serve, time.monotonic()
        try:
            ending = self._agent.run_trial(attempt, url)
        finally:
            del self._relays[url]
        timeout = self.launcher.timeout
        trouble = relay.watch.trouble(ending, timeout)
        # From inside the agent, many quick rounds look like one request that has no answer.
        is_late = time.monotonic() - started >= timeout
        if ending.kind == "outage" and is_late and gateway.is_mid_exchange and not trouble:
            ending = Ending("timed out", f"no answer in {timeout:g} seconds")
        ending = gateway.close(ending)
        attempt.telemetry = gateway.recording.merged_with(attempt.telemetry, relay.watch.periods)
        return with_provider_trouble(ending, attempt, trouble) if trouble else ending

    def cancel(self) -> None:
        self._agent.cancel()

    def close(self) -> None:
        with self._servers:
            self._agent.close()

    @contextmanager
    def _overrides(self, trial_url: str) -> Iterator[Overrides]:
        try:
            stand_ins = self._idle.get_nowait()
        except queue.Empty:
            stand_ins = self._new_stand_ins()
        stand_ins.relay = self._relays.get(trial_url)
        try:
            variables = self._providers.variables(f"{trial_url}/model") | _NO_UPLOADS
            yield Overrides(variables, redirects=stand_ins.ports)
        finally:
            stand_ins.relay = None
            self._idle.put(stand_ins)

    def _new_stand_ins(self) -> _StandIns:
        stand_ins = _StandIns()
        for address, number in self._providers.plain_addresses().items():
            listener = self._servers.enter_context(webserver.listen("127.0.0.1", 0))
            self._servers.enter_context(
                webserver.serving(partial(stand_ins.serve, number), listener)
            )
            stand_ins.ports[address] = listener.getsockname()[1]
        return stand_ins
