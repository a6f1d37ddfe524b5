"""After a trial: do the agent's own spans show a tool that ran outside the environment?"""

import re
from collections.abc import Collection

from afterrun.collector.pairing import is_answer_tool
from afterrun.collector.steps import AgentRun, ModelCall, Placed, ToolRun
from afterrun.collector.timeline import Timeline, read_timeline
from afterrun.errors import AfterrunError
from afterrun.replay.trials.attempt import Attempt

_HANDOFF = re.compile(r"(?:transfer|hand_?off)(?:_back)?_to_(.+)", re.IGNORECASE)
_GOES_TO_NODE = re.compile(r"\bgoto'?(: |=)\[?['A-Z]")  # in LangGraph's Command
_REJECTED = re.compile(
    r"valid|pars(e|ing)|json|unknown tool|no such tool|unavailable tool|tool \S* ?not found",
    re.IGNORECASE,
)


def check_no_tool_ran_outside(
    attempt: Attempt, unwrapped: Collection[str], wrapped: Collection[str] = ()
) -> None:
    """Raises AfterrunError, since each further trial would run that tool again.

    `unwrapped` is the list in afterrun.yaml. `wrapped` are tools that are known to be wrapped.
    """
    timeline = read_timeline(attempt.telemetry)
    answered = {call.name for call in attempt.calls}
    delegating = _delegating(timeline)
    outside = {
        run.name
        for placed, run in timeline.of_kind(ToolRun)
        if not (
            run.name in unwrapped
            or attempt.task.rules[run.name].real
            or _is_answered(run.name, answered, attempt)
            or _is_output_tool(placed, run)
            or placed in delegating
            or _is_handoff(run, timeline)
            or _may_not_have_started(placed, run, run.name in wrapped)
        )
    }
    if outside:
        raise AfterrunError(
            f"the run was stopped, since {', '.join(sorted(outside))} ran outside the environment "
            f"in a trial of {attempt.task.id}: check what that changed. Wrap each under the name "
            "that the model calls it (in Python, with @afterrun.tool), or if it is safe to run, "
            "list it under `unwrapped` in afterrun.yaml."
        )


def _is_answered(name: str, answered: set[str], attempt: Attempt) -> bool:
    """A framework may put its MCP server's name before the tool's."""
    may_have_prefix = name not in attempt.task.rules.tools
    endings = tuple(mark + tool for tool in answered for mark in "_-./:")
    return name in answered or (may_have_prefix and name.endswith(endings))


def _is_output_tool(placed: Placed, run: ToolRun) -> bool:
    """pydantic-ai's can have any name, and only its span's message tells them from others."""
    message = str(placed.span.attributes.get("logfire.msg"))
    return is_answer_tool(run.name) or message.startswith("running output function")


def _delegating(timeline: Timeline) -> set[Placed]:
    """The tools that are sub-agents."""
    return {
        placed.within_tool
        for placed in timeline.steps
        if placed.within_tool
        and (
            isinstance(placed.step, ModelCall)
            or (isinstance(placed.step, AgentRun) and placed.step.name)
        )
    }


def _is_handoff(run: ToolRun, timeline: Timeline) -> bool:
    """A name counts only if its target then appears: `transfer_to_savings` may move money."""
    if _GOES_TO_NODE.search(_what_came_of(run)):
        return True
    if not (handoff := _HANDOFF.fullmatch(run.name)):
        return False
    agents = {*(span.name for span in timeline.spans), *(p.agent for p in timeline.steps)}
    return _folded(handoff[1]) in {"agent", *(_folded(agent) for agent in agents if agent)}


def _folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _may_not_have_started(placed: Placed, run: ToolRun, is_wrapped: bool) -> bool:
    """Frameworks also make a span for a call that they reject, or hold back for approval."""
    failed = placed.failed or run.error is not None or bool(run.result and run.result.failed)
    if is_wrapped:
        return failed or run.result is None
    return failed and bool(_REJECTED.search(_what_came_of(run)))


def _what_came_of(run: ToolRun) -> str:
    return f"{run.error} {run.result and run.result.value}"
