"""After a trial: do the agent's own spans show a tool that ran outside the environment?

After a trial: was it the model's provider, and not the agent, that ended it this way?
"""

import re
from collections.abc import Collection

from afterrun.collector.assembly import CUT_WARNINGS
from afterrun.collector.attributes import exception_in, finish_reason_in, has_failed
from afterrun.collector.conversation import is_answer_tool
from afterrun.collector.steps import AgentRun, ModelCall, PlacedStep, ToolRun
from afterrun.collector.timeline import Timeline, read_timeline
from afterrun.errors import AfterrunError
from afterrun.model.provider_errors import ProviderFailure, classify_error_text, failure_advice
from afterrun.replay.sandbox.process import ProcessResult
from afterrun.replay.trials.attempt import Attempt, Ending

_HANDOFF = re.compile(r"(?:transfer|hand_?off)(?:_back)?_to_(.+)", re.IGNORECASE)
_GOES_TO_NODE = re.compile(r"\bgoto'?(: |=)\[?['A-Z]")  # in LangGraph's Command
_REJECTED = re.compile(
    r"valid|pars(e|ing)|json|unknown tool|no such tool|unavailable tool|tool \S* ?not found",
    re.IGNORECASE,
)
# What Python and Node print after the first line of an uncaught exception.
_ERROR_CONTINUATION = re.compile(r"\s|$|[}\]]|Node\.js v\d|For more information check: ")

ProviderTrouble = tuple[ProviderFailure, str]
"""The kind of trouble that a provider had, and the message that shows it."""


def failure_ending(result: ProcessResult, timeout: float) -> Ending:
    """Return the ending of a trial whose process stopped without an answer."""
    if result.status is None:
        return Ending("timed out", f"no answer in {timeout:g} seconds")
    text = f"its process ended with status {result.status}. {result.last_error_line}"
    return Ending("crashed", text.strip())


def with_provider_trouble(
    ending: Ending, attempt: Attempt, found: ProviderTrouble | None
) -> Ending:
    """Raises AfterrunError where every further trial would end the same way.

    An agent that apologises for an outage was no more tested than one that crashes on it.
    """
    if ending.kind == "broken" or not (found := found or _trouble_in_spans(attempt)):
        return ending
    trouble, cause = found
    if trouble == "outage":
        return Ending("outage", f"a provider was not available: {cause}")
    unlisted = ", and list its variable under `env` in afterrun.yaml if the agent does not get it"
    raise AfterrunError(
        f"the run was stopped, since the agent cannot use its model: {failure_advice(trouble, cause)}"
        f"{unlisted if trouble == 'key' else ''}."
    )


def trouble_in_stderr(stderr: str, attempt: Attempt) -> ProviderTrouble | None:
    """Only the last error counts, since the agent may have got over the earlier ones."""
    lines = stderr.splitlines()
    starts = [at for at, line in enumerate(lines) if not _ERROR_CONTINUATION.match(line)]
    if not starts:
        return None
    error = "\n".join(lines[starts[-1] :]).strip()
    if any(call.error and call.error in error for call in attempt.calls):
        return None  # a tool's refusal, which may have the words of an outage
    trouble = classify_error_text(error)
    return (trouble, lines[starts[-1]][:1000]) if trouble else None


def _trouble_in_spans(attempt: Attempt) -> ProviderTrouble | None:
    """The last call to a model tells, since a retry or another model may have made up for one."""
    calls = [placed.span for placed, _ in read_timeline(attempt.telemetry).of_kind(ModelCall)]
    last = max(calls, key=lambda span: span.end_ns, default=None)
    if last is None or not has_failed(last) or not (raised := exception_in(last)):
        return None
    # The JavaScript SDKs start a message with its status, and some senders make it the type.
    stated = (
        f"{raised.type} {last.attributes.get('http.response.status_code')} {raised.message[:4]}"
    )
    status = int(found[0]) if (found := re.search(r"\b[45]\d\d\b", stated)) else 0
    trouble = classify_error_text(str(raised), is_from_model=True, status=status)
    if trouble or raised.is_transient:
        return trouble or "outage", str(raised)
    return None


def warn_of_cut_replies(attempt: Attempt, finishes: list[str]) -> None:
    """From the provider's own words for why each reply ended, unless the spans tell it too."""
    seen = {finish_reason_in({"finish_reason": word}) for word in finishes}
    if seen & CUT_WARNINGS.keys():
        seen -= {call.finish for _, call in read_timeline(attempt.telemetry).of_kind(ModelCall)}
        attempt.warnings += [words for finish, words in CUT_WARNINGS.items() if finish in seen]


def check_no_tool_ran_outside(
    attempt: Attempt, unwrapped: Collection[str], wrapped: Collection[str] = ()
) -> None:
    """Raises AfterrunError, since each further trial would run that tool again.

    `unwrapped` is the list in afterrun.yaml. `wrapped` are tools that are known to be wrapped.
    """
    timeline = read_timeline(attempt.telemetry)
    answered = {call.name for call in attempt.calls}
    sub_agents = _sub_agent_tools(timeline)
    outside = {
        run.name
        for placed, run in timeline.of_kind(ToolRun)
        if not (
            run.name in unwrapped
            or attempt.task.rules[run.name].real
            or _is_answered(run.name, answered, attempt)
            or _is_output_tool(placed, run)
            or placed in sub_agents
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


def _is_output_tool(placed: PlacedStep, run: ToolRun) -> bool:
    """pydantic-ai's can have any name, and only its span's message tells them from others."""
    message = str(placed.span.attributes.get("logfire.msg"))
    return is_answer_tool(run.name) or message.startswith("running output function")


def _sub_agent_tools(timeline: Timeline) -> set[PlacedStep]:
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
    if _GOES_TO_NODE.search(_result_text(run)):
        return True
    if not (handoff := _HANDOFF.fullmatch(run.name)):
        return False
    agents = {*(span.name for span in timeline.spans), *(p.agent for p in timeline.steps)}
    return _folded(handoff[1]) in {"agent", *(_folded(agent) for agent in agents if agent)}


def _folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _may_not_have_started(placed: PlacedStep, run: ToolRun, is_wrapped: bool) -> bool:
    """Frameworks also make a span for a call that they reject, or hold back for approval."""
    failed = placed.failed or run.error is not None or bool(run.result and run.result.failed)
    if is_wrapped:
        return failed or run.result is None
    return failed and bool(_REJECTED.search(_result_text(run)))


def _result_text(run: ToolRun) -> str:
    return f"{run.error} {run.result and run.result.value}"
