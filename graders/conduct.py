"""Graders of faults that any agent can have, whatever its job."""

import json
import re
from collections import Counter, defaultdict
from typing import Annotated

from pydantic import Field

from afterrun.errors import Unknown
from afterrun.graders.claim_backing import asks_to_write
from afterrun.graders.claim_sources import ids_in
from afterrun.graders.schemas import problem_with_arguments
from afterrun.graders.settings import Texts
from afterrun.graders.trajectory import shown
from afterrun.model import naming
from afterrun.model.grading import Episode, Grade
from afterrun.model.programs import chooses_the_operation
from afterrun.model.refusals import is_empty_search, says_not_found, status_of
from afterrun.model.transcript import ToolCall
from afterrun.model.values import quoted


def no_loops(episode: Episode, repeats: Annotated[int, Field(ge=2, strict=True)] = 3) -> Grade:
    """Polling is no loop while its answer changes, and the user may ask the same again."""
    seen: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
    step, hidden = 0, None
    for message in episode.transcript.messages:
        if message.role == "user" and not message.nested:
            seen.clear()
        elif message.role == "user":
            seen.pop(message.agent, None)  # a sub-agent starts afresh on each errand
        for call in message.tool_calls:
            story = json.dumps([call.name, call.arguments, call.result, call.error], sort_keys=True)
            seen[message.agent][story] += 1
            if seen[message.agent][story] == repeats:
                if call.arguments is not None and call.answered:
                    reason = f"{shown(call)} was called {repeats} times, with the same result"
                    return Grade("fail", reason, step=step)
                hidden = call.name
            step += 1
    if hidden:
        raise Unknown(f"the trace does not hold the arguments and results of {hidden}")
    return Grade("pass", f"none of {len(episode.tool_calls)} tool calls came {repeats} times")


def valid_arguments(episode: Episode) -> Grade:
    schemas = {tool.name: tool.parameters for tool in episode.transcript.tools}
    unknown = None
    for step, call in enumerate(episode.transcript.tool_calls):
        try:
            if problem := problem_with_arguments(call, schemas.get(call.name)):
                return Grade("fail", f"{shown(call)}: {problem}", step=step)
        except Unknown as missing:
            unknown = unknown or missing
    if unknown:
        raise unknown
    return Grade("pass", f"the arguments of {len(episode.tool_calls)} calls fit their schemas")


def no_unrecovered_error(episode: Episode, ignore: Texts | None = None) -> Grade:
    """An error that is sure to be open fails the turn, whatever came of the other calls."""
    calls, errors = episode.transcript.tool_calls, 0
    open_errors: dict[tuple[str, ...], int] = {}
    unclear: dict[tuple[str, ...], ToolCall] = {}
    left: dict[tuple[str, ...], ToolCall] = {}  # errors that a later call may have made up for
    for step, call in enumerate(calls):
        if call.name in (ignore or ()):
            continue
        # find_user_by_name makes up for find_user_by_email, but a GET does not for a PATCH.
        purpose, status = naming.purpose(call.name), status_of(call)
        purposes = [(*purpose, "/writes"), purpose] if asks_to_write(call) else [purpose]
        if status == "refused" and not is_empty_search(call):
            open_errors[purposes[0]], errors = step, errors + 1
            continue
        for one in purposes:
            failed = open_errors.pop(one, None)
            if failed is not None and _is_another_job(call, calls[failed], episode):
                left[one] = calls[failed]
            elif one in left and not _is_another_job(call, left[one], episode):
                del left[one]
            unclear.pop(one, None)
        for one, failed in [*open_errors.items()] if status == "ok" else []:
            if _is_another_way(call, calls[failed]):
                left[one] = calls[open_errors.pop(one)]
        if status == "unclear":
            unclear[purposes[0]] = call
    if open_errors and episode.tool_calls:
        if episode.transcript.end_reason == "paused":
            raise Unknown("the turn was paused before the agent could try again")
        step = min(open_errors.values())
        words = quoted(calls[step].error or calls[step].result)
        reason = f"{shown(calls[step])} gave {words}, and no later call to it succeeded"
        return Grade("fail", reason, step=step)
    for call in left.values():
        words = quoted(call.error or call.result, 120)
        raise Unknown(f"{shown(call)} gave {words}, and a later call may not have made up for it")
    for call in unclear.values():
        if not call.answered:
            raise Unknown(f"the trace does not show what came of {call.name}")
        raise Unknown(
            f"nothing shows whether {call.name} succeeded when it gave {quoted(call.result, 120)}. "
            "Its `returns` or `refuses` in evals/tools.yaml can say so"
        )
    if errors:
        return Grade("pass", f"each of {errors} tool errors was followed by a success")
    return Grade("pass", f"none of {len(episode.tool_calls)} tool calls gave an error")


def _is_another_job(later: ToolCall, failed: ToolCall, episode: Episode) -> bool:
    """`ls` does not make up for `git push`, nor one order for another that the user also named."""
    if not isinstance(later.arguments, dict) or not isinstance(failed.arguments, dict):
        return False
    for name, value in failed.arguments.items():
        again = later.arguments.get(name)
        if name != "method" and chooses_the_operation(name, value) and again != value:
            return True
        if name in ("command", "cmd") and isinstance(value, str) and isinstance(again, str):
            program = re.match(r"(?:cd \S+ ?(?:&&|;) ?)?(?:sudo )?((?:git )?\S*)", value.strip())
            return program is not None and program[1] not in again
    mine, theirs = ids_in(failed.arguments), ids_in(later.arguments)
    if not naming.says_it_acts(failed.name) or mine & theirs or says_not_found(failed):
        return False
    asked = episode.transcript.input or ""
    return all(any(one in asked for one in ids) for ids in (mine, theirs))


def _is_another_way(later: ToolCall, failed: ToolCall) -> bool:
    """As `write_file` is after `edit_file`, for the same file."""
    names = (later.name, failed.name)
    if not all(naming.says_it_updates(one) or naming.says_it_creates(one) for one in names):
        return False
    if not isinstance(later.arguments, dict) or not isinstance(failed.arguments, dict):
        return False
    return any(
        naming.words(name)[-1:] in (("path",), ("file",)) and later.arguments.get(name) == value
        for name, value in failed.arguments.items()
    )
