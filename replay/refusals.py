"""Telling a tool's refusals from its answers. Many tools refuse with an ordinary result."""

import re

from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves, same

_ABOUT_THE_ERROR = {"error", "errors", "message", "detail", "details", "code", "reason", "type"}
_NOT_FOUND = re.compile(
    r"not.?found|no such|not exist|n't exist|^\W*(error\W*)?unknown|\b404\b|\bno \w+ (found|with)"
    r"|n[aã]?o encontrad|inexistente|n[aã]?o existe|introuvable|nicht gefunden",
    re.IGNORECASE,
)


def is_refusal(call: ToolCall) -> bool:
    result = call.result
    if call.error is not None:
        return True
    if isinstance(result, str):
        brief_not_found = len(result) < 200 and _NOT_FOUND.search(result)
        return bool(brief_not_found or re.match(r"\W*error\b", result, re.IGNORECASE))
    if not isinstance(result, dict):
        return False
    if result.get("ok") is False or result.get("success") is False:
        return True
    # A record may have a field called error, but then it has others too.
    passed = list(leaves(call.arguments))
    others = {
        name: value
        for name, value in result.items()
        if name not in _ABOUT_THE_ERROR and not any(same(value, given) for given in passed)
    }
    if others.keys() == {"status"}:
        return _is_error_status(others["status"])
    return not others and bool(result.get("error") or result.get("errors"))


def is_accepted(call: ToolCall) -> bool:
    return call.answered and not is_refusal(call)


def found_nothing(read: ToolCall) -> bool:
    """Whether a read said that there is no such record, as opposed to timing out, say."""
    if read.answered and read.error is None and read.result in (None, {}):
        return True
    return says_not_found(read)


def says_not_found(call: ToolCall) -> bool:
    return is_refusal(call) and bool(_NOT_FOUND.search(call.error or as_text(call.result)))


def _is_error_status(status: Json) -> bool:
    return status in ("error", "not_found") or (isinstance(status, int) and 400 <= status < 600)
