"""Keeps a command or a web app from being judged on what Afterrun could not see.

Without `intercept` and without spans, nothing shows its requests to its model. Without marks too,
nothing shows its tool calls.
"""

import re
import time
from collections.abc import Collection

from afterrun.collector.steps import ModelCall
from afterrun.collector.timeline import read_timeline
from afterrun.replay.agents.tool_source import knows_of_trials
from afterrun.replay.sandbox.process import Launcher
from afterrun.replay.sandbox.providers import provider_variables
from afterrun.replay.trials.attempt import Attempt, Ending

_NAMES_A_PROVIDER = re.compile(r"_(KEY|KEY_ID|TOKEN|URL|BASE|ENDPOINT|HOST)$")
_MAX_NAMES = 3


def doubt_unseen_provider(
    attempt: Attempt, ending: Ending, launcher: Launcher, is_unexplained: bool
) -> None:
    """Cast doubt on an ending that a provider's outage would have caused just as well.

    That is a long silence before the time ran out, or an error that `is_unexplained`.
    """
    variables = provider_variables(launcher.shared_variables())
    has_provider = any(map(_NAMES_A_PROVIDER.search, variables))
    if attempt.gateway or not has_provider or not attempt.may_have_asked_model:
        return
    if ending.kind == "timed out":
        # A request that hangs has no span, so spans do not help here.
        since = time.time() - launcher.timeout / 2
        if attempt.messages_before(since) < len(attempt.messages):
            return
    elif ending.kind != "crashed" or not is_unexplained or _has_model_spans(attempt):
        return
    attempt.cast_doubt(
        f"the agent {ending.kind} ({ending.text}), and nothing shows whether its model's provider "
        "was the cause. Add `intercept: model` to afterrun.yaml, so that Afterrun sees the requests"
    )


def doubt_unseen_tools(
    attempt: Attempt, ending: Ending, launcher: Launcher, command: str, unwrapped: Collection[str]
) -> None:
    """Note a handicap if the agent has no way to ask the environment, so its own tools ran."""
    task = attempt.task
    tools = sorted(t for t in task.tool_names if t not in unwrapped and not task.runs_for_real(t))
    is_connected = launcher.overrides or attempt.calls or attempt.has_listed_tools
    if ending.kind != "answered" or is_connected or not tools or _has_model_spans(attempt):
        return
    if not knows_of_trials(launcher.root, command):
        named = ", ".join(tools[:_MAX_NAMES]) + " or another" * (len(tools) > _MAX_NAMES)
        attempt.note_handicap(
            None,
            f"no tool call reached Afterrun, and the agent has no marks. If it called {named}, the "
            "real tool ran in the sandbox. Add `intercept: model` to afterrun.yaml, or mark its "
            "tools",
        )


def _has_model_spans(attempt: Attempt) -> bool:
    return bool(read_timeline(attempt.telemetry).of_kind(ModelCall))
