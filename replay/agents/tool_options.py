"""Finds what an agent's framework would have done around a call that the gateway answered.

A framework can hold a call back for approval, or end the run with its result. Under `intercept:
model` it never sees the call, so it does neither. The evidence is the project's source.
"""

import re
from collections.abc import Collection
from pathlib import Path

from afterrun.replay.agents.tool_source import declarations, source_texts
from afterrun.replay.trials.attempt import Attempt

_IS_ON = r"""['"]?\s*[=:]\s*(?!\s|False|false|None|\[\]|['"]never)"""
# These are the words of the OpenAI Agents SDK, pydantic-ai, LangChain, LangGraph and the AI SDK.
_HOLDS_BACK = re.compile(
    r"\b((?:needs|requires?)_?approval|(?:tool_)?input_?guardrails|args_validator|interrupt_?on)"
    rf"(?={_IS_ON})|\b(interrupt|ApprovalRequired|CallDeferred)\b(?=\(|$)",
    re.IGNORECASE | re.MULTILINE,
)
_ENDS_THE_ROUND = re.compile(
    rf"\b(return_?direct|stop_?at_?tool_?names|goto)(?={_IS_ON})|\b(hasToolCall)\(", re.IGNORECASE
)
_HOLDS_ALL_BACK = re.compile(r"\b(interrupt_?before)\s*[=:]\s*\[[^\]]*tool", re.IGNORECASE)
_ENDS_EVERY_ROUND = re.compile(r"""['"](stop_on_first_tool)['"]""")
_WAY_OUT = "which has no effect under `intercept: model`. Mark its tools, and remove `intercept`"


def doubt_skipped_options(attempt: Attempt, root: Path, unwrapped: Collection[str]) -> None:
    """Cast doubt from the first call that the framework would not simply have run and sent on."""
    for name in dict.fromkeys(call.name for call in attempt.answered_calls):
        if name in {*attempt.context_kept, *attempt.marked, *unwrapped}:  # The agent saw its calls.
            continue
        own, everywhere = declarations(root, name), source_texts(root)
        call = next(call for call in attempt.calls if call.name == name)
        if word := _first(_HOLDS_BACK, own) or _first(_HOLDS_ALL_BACK, everywhere):
            reason = f"the agent may hold {name} back with `{word}`, {_WAY_OUT}"
            attempt.cast_doubt_before(call, reason)
        elif word := _first(_ENDS_THE_ROUND, own) or _first(_ENDS_EVERY_ROUND, everywhere):
            reason = f"the agent may stop asking its model after {name}, by `{word}`, {_WAY_OUT}"
            attempt.cast_doubt_after(call, reason)


def _first(pattern: re.Pattern[str], texts: list[str]) -> str | None:
    found = next(filter(None, map(pattern.search, texts)), None)
    return next(filter(None, found.groups())) if found else None
