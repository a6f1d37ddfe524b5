"""Graders of the calls that the agent made."""

from difflib import get_close_matches
from typing import Annotated

from pydantic import Field

from afterrun.errors import Unknown
from afterrun.model.grading import Episode, Grade


def called_before(episode: Episode, first: str, then: str) -> Grade:
    names = [call.name for call in episode.tool_calls]
    if typo := _mistyped(first, episode) or _mistyped(then, episode):
        return Grade("error", typo)
    if then not in names:
        return Grade("pass", f"{then} was not called")
    step = names.index(then)
    if first in names[:step]:
        return Grade("pass", f"{first} was called before {then}")
    if any(call.name == first for call in episode.history_calls):
        return Grade("pass", f"{first} was called in an earlier turn")
    if not episode.transcript.history_known:
        raise Unknown(f"{first} may have been called in a turn that the trace does not show")
    return Grade("fail", f"{then} was called with no {first} before it", step=step)


def _mistyped(name: str, episode: Episode) -> str | None:
    """A name far from all of this agent's tools may be another service's, and is left alone."""
    known = episode.transcript.tool_names
    if name in known or not episode.transcript.tools:
        return None
    close = get_close_matches(name, known, n=1, cutoff=0.9)
    return f"the agent has no tool {name}. Did you mean {close[0]}?" if close else None


def max_calls(episode: Episode, limit: Annotated[int, Field(ge=0, strict=True)]) -> Grade:
    # Too many calls is a failure even when the trace may hide more.
    count = len(episode.transcript.tool_calls)
    if count > limit:
        return Grade("fail", f"{count} tool calls, over the limit of {limit}", step=limit)
    return Grade("pass", f"{len(episode.tool_calls)} of {limit} allowed tool calls")
