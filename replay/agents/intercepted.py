"""Runs an agent of any kind behind the gateway, for `intercept: model`."""

import json
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

from starlette.types import Receive, Scope, Send

from afterrun import sdk, webserver
from afterrun.collector.steps import ModelCall
from afterrun.collector.timeline import read_timeline
from afterrun.project.settings import Config
from afterrun.replay.agents.context_tools import only_sets_context, tools_to_mark
from afterrun.replay.agents.diagnosis import with_provider_trouble
from afterrun.replay.agents.hook_folder import python_path_with_hook
from afterrun.replay.agents.tool_options import doubt_skipped_options
from afterrun.replay.gateway.addresses import Providers
from afterrun.replay.gateway.gateway import Gateway
from afterrun.replay.gateway.relay import Relay
from afterrun.replay.sandbox.process import Launcher, Overrides
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.runner import AgentAdapter

# The OpenAI Agents SDK would upload its traces to api.openai.com, whatever its base URL is.
_NO_UPLOADS = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}
_BYPASSED = (
    "no request of the agent's reached Afterrun, so it may have asked its model directly and run "
    "its real tools. With `intercept: model`, it must take its base URL from OPENAI_BASE_URL or "
    "ANTHROPIC_BASE_URL. Remove the address from its code, and set that variable "
    "where you start `run`"
)


class Interception:
    """Wraps an adapter whose processes must reach their model through the gateway.

    Make the adapter with `launcher`, and then pass it to `around`.
    """

    def __init__(self, launcher: Launcher, config: Config) -> None:
        self.launcher = replace(
            launcher, overrides=[*launcher.overrides, self._overrides], reaches_providers=False
        )
        self._config = config
        self._providers = Providers(launcher.shared_variables())
        self._relays: dict[str, Relay] = {}
        self._check_url: str | None = None
        self._marking: dict[str, str] = {}
        self._cleanup = ExitStack()

    def around(self, agent: AgentAdapter) -> AgentAdapter:
        self._agent, self.name = agent, agent.name
        return self

    def check(self, url: str, tasks: list[Task], known_tools: set[str]) -> None:
        names = known_tools.union(*(task.tool_names for task in tasks))
        if to_mark := tools_to_mark(self.launcher.root, names - {*self._config.unwrapped}):
            others = self.launcher.shared_variables().get("PYTHONPATH")
            self._marking = {
                "AFTERRUN_CONTEXT_TOOLS": json.dumps({"names": to_mark, "sdk": sdk.__path__[0]}),
                "PYTHONPATH": python_path_with_hook(self._cleanup, others),
            }
        # An agent may ask its provider something as it is imported, which the check does too.
        self._check_url, attempt = url, Attempt(tasks[0])
        self._relays[url] = self._new_relay(attempt)
        with closing(attempt.environment):
            self._agent.check(url, tasks, set())  # No tool needs a mark.

    def run_trial(self, attempt: Attempt, url: str) -> Ending:
        relay = self._relays[url] = self._new_relay(attempt)
        attempt.gateway, started = relay.serve, time.monotonic()
        try:
            ending = self._agent.run_trial(attempt, url)
        finally:
            del self._relays[url]
        gateway, timeout = relay.gateway, self.launcher.timeout
        trouble = relay.watch.trouble(ending, timeout)
        # From inside the agent, many quick rounds look like one request that has no answer.
        is_late = time.monotonic() - started >= timeout
        if ending.kind == "outage" and is_late and gateway.is_mid_exchange and not trouble:
            ending = Ending("timed out", f"no answer in {timeout:g} seconds")
        ending = gateway.close(ending)
        doubt_skipped_options(attempt, self.launcher.root, self._config.unwrapped)
        if (
            not relay.watch.periods
            and not attempt.fault
            and self._may_have_bypassed(attempt, ending)
        ):
            attempt.fault = Ending("broken", _BYPASSED)
        if not relay.watch.periods:
            ending = _with_address_advice(ending)
            attempt.fault = attempt.fault and _with_address_advice(attempt.fault)
        attempt.telemetry = gateway.recording.merged_with(attempt.telemetry, relay.watch.periods)
        return with_provider_trouble(ending, attempt, trouble) if trouble else ending

    def cancel(self) -> None:
        self._agent.cancel()

    def close(self) -> None:
        with self._cleanup:
            self._agent.close()

    def _new_relay(self, attempt: Attempt) -> Relay:
        sets_context = partial(only_sets_context, self.launcher.root)
        return Relay(Gateway(attempt, self._config.unwrapped, sets_context), self._providers)

    def _may_have_bypassed(self, attempt: Attempt, ending: Ending) -> bool:
        """Return whether an agent that did not use the gateway may have used a model all the same.

        An agent can also answer by itself. Only the sandbox can tell, and only if it lets the agent
        reach nothing else.
        """
        if ending.kind != "answered":
            return False
        is_enclosed = self._config.sandbox != "off" and not self._config.hosts
        return not is_enclosed or bool(read_timeline(attempt.telemetry).of_kind(ModelCall))

    @contextmanager
    def _overrides(self, url: str) -> Iterator[Overrides]:
        """Point a process at the gateway, also if its code has a provider's plain HTTP address."""
        relay, gateway_url = self._relays[url], f"{url}/model"
        with ExitStack() as stack:
            redirects = {
                address: stack.enter_context(_own_port(relay, f"{number}/"))
                for address, number in self._providers.plain_addresses().items()
                if self.launcher.can_redirect
            }
            if url == self._check_url:  # The trial server serves only trials.
                port = stack.enter_context(_own_port(relay, ""))
                gateway_url, redirects[f"127.0.0.1:{port}"] = f"http://127.0.0.1:{port}", port
            variables = self._providers.variables(gateway_url) | _NO_UPLOADS | self._marking
            yield Overrides(variables, redirects=redirects)


def _with_address_advice(ending: Ending) -> Ending:
    """Say that a connection which was refused before any request came may be the model's."""
    text = ending.text or ""
    if ending.kind != "broken" or "add `hosts: " not in text:
        return ending
    advice = "But if it is the model's address, give it to OPENAI_BASE_URL or ANTHROPIC_BASE_URL."
    return replace(ending, text=f"{text} {advice}")


def _own_port(relay: Relay, prefix: str) -> AbstractContextManager[int]:
    """Serve a relay on a free port, and put `prefix` before each request's path."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await relay.serve(prefix + scope["raw_path"].decode()[1:], scope, receive, send)

    return webserver.serving_on_free_port(app)
