"""Whether a tool did what it was asked. Many tools refuse with an ordinary result."""

import re

from afterrun.model import result_words as vocabulary
from afterrun.model.result_shapes import status_of_result
from afterrun.model.result_texts import (
    EXIT_CODE,
    REFUSED,
    SHELL_ERROR,
    Finding,
    Request,
    Role,
    ends,
    plain,
    role_by_name,
)
from afterrun.model.transcript import CallStatus, ToolCall
from afterrun.model.values import as_text

_CUT_SHORT = re.compile(
    r"timed?.?out|deadline.exceeded|connection (?:was )?(?:reset|closed|aborted|lost)|econnreset"
    r"""|broken pipe|socket hang up|"(?:exit_?(?:code|status)|return_?code|rc|stderr)":"""
)


def status_of(call: ToolCall) -> CallStatus:
    """Whether the tool did what it was asked. It is unclear where the evidence does not say."""
    if call.error is None and call.status:
        return call.status
    return own_finding(call).status


def own_finding(call: ToolCall, role: Role | None = None) -> Finding:
    """What the call shows by itself. Without a role, the tool's name hints at one."""
    if call.error is not None:
        return REFUSED
    if not call.answered:
        return Finding("unclear", firm=True)
    request = Request(call.name, call.arguments, role or role_by_name(call.name))
    return status_of_result(call.result, request)


def is_refusal(call: ToolCall) -> bool:
    return status_of(call) == "refused"


def is_accepted(call: ToolCall) -> bool:
    return status_of(call) == "ok"


def may_have_acted(call: ToolCall) -> bool:
    """False only after a clean refusal. A timeout or a failed command can leave work half done."""
    if not is_refusal(call):
        return True
    words = plain(ends(call.error or as_text(call.result)))
    return any(pattern.search(words) for pattern in (_CUT_SHORT, EXIT_CODE, SHELL_ERROR))


def found_nothing(read: ToolCall) -> bool:
    """Whether a read said that there is no such record, as opposed to timing out, say."""
    if read.answered and read.error is None and read.result in (None, {}):
        return True
    return says_not_found(read)


def says_not_found(call: ToolCall) -> bool:
    if not is_refusal(call):
        return False
    words = own_words(call)
    return bool(vocabulary.NOT_FOUND.search(words) or vocabulary.FOUND_NONE.match(words))


def is_empty_search(call: ToolCall) -> bool:
    """A reply such as "No emails found" gives no record, and yet nothing went wrong."""
    if call.error is not None or role_by_name(call.name) == "acts":
        return False
    parts = call.result.values() if isinstance(call.result, dict) else [call.result]
    texts = [part for part in parts if isinstance(part, str)]
    is_worded = not own_finding(call).firm
    return is_worded and any(vocabulary.FOUND_NONE.match(plain(text[:200])) for text in texts)


def own_words(call: ToolCall) -> str:
    """The start of the reply in plain letters, without the arguments that it repeats."""
    request = Request(call.name, call.arguments, "unknown")
    return plain(request.own_words(call.error or as_text(call.result)))
