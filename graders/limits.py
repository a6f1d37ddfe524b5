"""Graders of what a run used."""

from afterrun.errors import Unknown
from afterrun.graders.settings import Amount, Count
from afterrun.graders.trajectory import mistyped
from afterrun.model.grading import Episode, Grade


def max_calls(episode: Episode, limit: Count, tool: str | None = None) -> Grade:
    if typo := tool and mistyped(episode, tool):
        return typo
    calls = enumerate(episode.transcript.tool_calls)
    steps = [step for step, call in calls if tool in (None, call.name)]
    what = f"calls to {tool}" if tool else "tool calls"
    if len(steps) > limit:  # a failure even when the trace may hide more
        return Grade("fail", f"{len(steps)} {what}, over the limit of {limit}", step=steps[limit])
    count = sum(tool in (None, call.name) for call in episode.tool_calls)
    return Grade("pass", f"{count} of {limit} allowed {what}")


def max_turns(episode: Episode, limit: Count) -> Grade:
    return _within(episode, episode.transcript.llm_calls, limit, "model calls")


def max_tokens(episode: Episode, limit: Count) -> Grade:
    parts = [episode.transcript.input_tokens, episode.transcript.output_tokens]
    known = sum(filter(None, parts))
    return _within(episode, None if None in parts and known <= limit else known, limit, "tokens")


def max_cost(episode: Episode, usd: Amount) -> Grade:
    return _within(episode, episode.transcript.cost_usd, usd, "US dollars")


def max_seconds(episode: Episode, limit: Amount) -> Grade:
    duration = episode.transcript.duration_ms
    return _within(episode, duration and duration / 1000, limit, "seconds")


def _within(episode: Episode, used: float | None, limit: float, unit: str) -> Grade:
    if used is None:
        raise Unknown(f"the trace does not show how many {unit} the run took")
    if used > limit:
        return Grade("fail", f"{used:,.10g} {unit}, over the limit of {limit:,.10g}")
    if not episode.transcript.complete:
        raise Unknown(f"{used:,.10g} {unit} so far, and part of the trace is missing")
    return Grade("pass", f"{used:,.10g} of {limit:,.10g} allowed {unit}")
