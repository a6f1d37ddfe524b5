"""Telling a tool's refusals from its answers. Many tools refuse with an ordinary result."""

import re

from afterrun.model import naming
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves, same

_ABOUT_THE_ERROR = {"error", "errors", "message", "detail", "details", "code", "reason", "type"}
_VERDICT_KEYS = ("ok", "success", "succeeded")
_EFFECT_KEYS = ("updated", "changed", "modified", "saved", "applied", "accepted", "allowed")
_BAD_STATUSES = ("error", "failed", "failure", "rejected", "refused", "denied", "not_found")
_NOT_FOUND = re.compile(
    r"not.?found|no such|not exist|n't exist|^\W*(error\W*)?unknown|\b404\b|\bno \w+ (found|with)"
    r"|n[aã]?o encontrad|inexistente|n[aã]?o existe|introuvable|nicht gefunden",
    re.IGNORECASE,
)
_REFUSING = re.compile(
    r"\b(cannot|can't|could ?n[o']t|unable|failed|denied|invalid|not (allowed|permitted|possible)"
    r"|not (valid|available|eligible)|must|is required|insufficient|already|exceeds|^missing|^only"
    r"|n[aã]o (pode|[eé] poss[ií]vel|foi)|no se (puede|pudo))\b",
    re.IGNORECASE,
)


def is_refusal(call: ToolCall) -> bool:
    result = call.result
    if call.error is not None:
        return True
    # What a read returns may speak of errors and failures without being one.
    reads = naming.says_it_reads(call.name)
    if isinstance(result, str):
        if re.match(r"\W*erro?r?\b", result, re.IGNORECASE):
            return True
        words = _own_words(call) if len(result) < 300 else ""
        may_refuse = not reads and not re.search(r"\bsuccess", words, re.IGNORECASE)
        return bool(_NOT_FOUND.search(words) or (may_refuse and _REFUSING.search(words)))
    if not isinstance(result, dict):
        return result is False and not reads
    passed = list(leaves(call.arguments))
    named = call.arguments if isinstance(call.arguments, dict) else {}
    own = {name: v for name, v in result.items() if not any(same(v, given) for given in passed)}
    flags = _VERDICT_KEYS if reads else _VERDICT_KEYS + _EFFECT_KEYS
    if any(result.get(flag) is False and flag not in named for flag in flags):
        return True
    if reads and not own.keys() <= {*_ABOUT_THE_ERROR, "status"}:
        return False
    if reads and "status" in own:
        return own["status"] in ("error", "not_found") or _is_http_error(own["status"])
    has_error = any(own.get(name) for name in ("error", "errors", "isError", "is_error"))
    return has_error or _is_bad_status(own.get("status"), call.name)


def is_accepted(call: ToolCall) -> bool:
    return call.answered and not is_refusal(call)


def found_nothing(read: ToolCall) -> bool:
    """Whether a read said that there is no such record, as opposed to timing out, say."""
    if read.answered and read.error is None and read.result in (None, {}):
        return True
    return says_not_found(read)


def says_not_found(call: ToolCall) -> bool:
    return is_refusal(call) and bool(_NOT_FOUND.search(_own_words(call)))


def _own_words(call: ToolCall) -> str:
    """Without the arguments that the reply repeats, which can hold any words."""
    words = call.error or as_text(call.result)
    for given in leaves(call.arguments):
        if isinstance(given, str) and len(given) > 2:
            words = words.replace(given, "x")
    return words


def _is_bad_status(status: Json, tool: str) -> bool:
    """`reject_claim` has done its job when the status is `rejected`."""
    word = status.lower() if isinstance(status, str) else ""
    return _is_http_error(status) or (word in _BAD_STATUSES and word[:3] not in tool.lower())


def _is_http_error(status: Json) -> bool:
    return isinstance(status, int) and 400 <= status < 600
