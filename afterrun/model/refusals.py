"""Telling a tool's refusals from its answers. Many tools refuse with an ordinary result."""

import re
from functools import lru_cache

from afterrun.model import naming
from afterrun.model.transcript import CallStatus, ToolCall
from afterrun.model.values import Json, as_text, leaves, same

_ERROR = naming.word_set("error errors err exception fault erro erros")
_ABOUT_THE_ERROR = _ERROR | naming.word_set(
    "message msg detail details code reason type status title hint retryable request trace "
    "timestamp meta extensions instance"
)
_ERROR_FIELD = re.compile(
    rf"(is|has|user|validation)?({'|'.join(_ERROR)})(messages?|msg|code|description|text)?"
)
_VERDICT_KEYS = ("ok", "success", "succeeded", "issuccess", "successful", "sucesso")
_EFFECT_KEYS = ("updated", "changed", "modified", "saved", "applied", "accepted", "allowed")
_STATUS_KEYS = ("status", "statuscode", "httpstatus")
_FAILURES = ("error", "fail", "not_found")
_BAD_STATUSES = (*_FAILURES, "failed", "failure", "rejected", "refused", "denied")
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


def status_of(call: ToolCall) -> CallStatus:
    """Whether the tool did what it was asked. It is unclear where the evidence does not say."""
    return "refused" if is_refusal(call) else "ok" if call.answered else "unclear"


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
    named = call.arguments if isinstance(call.arguments, dict) else {}
    for depth in range(3):  # GraphQL puts the verdict under `data` and the operation's name
        if _says_no(result, named, call.name) and (depth == 0 or _is_only_a_verdict(result)):
            return True
        if len(result) != 1 or not isinstance(result := next(iter(result.values())), dict):
            break
    return False


def _says_no(result: dict[str, Json], arguments: dict[str, Json], tool: str) -> bool:
    reads = naming.says_it_reads(tool)
    flags = _VERDICT_KEYS if reads else _VERDICT_KEYS + _EFFECT_KEYS
    may_say_no = False
    for name, value in result.items():
        if value is False and _plain(name) in flags and name not in arguments:
            return True
        may_say_no = may_say_no or (_may_tell(name) and _may_say_no(name, value))
    if not may_say_no:
        return False
    passed = list(leaves(arguments))
    own = {n: v for n, v in result.items() if v and not any(same(v, given) for given in passed)}
    if reads and not _is_only_a_verdict(own):
        return False
    statuses = [value for name, value in own.items() if _plain(name) in _STATUS_KEYS]
    if reads and statuses:
        return any(as_text(s).lower() in _FAILURES or _is_http_error(s) for s in statuses)
    has_error = any(
        _names_an_error(name) and as_text(value).lower() not in ("0", "ok", "none")
        for name, value in own.items()
    )
    return has_error or any(_is_bad_status(status, tool) for status in statuses)


def _is_only_a_verdict(result: dict[str, Json]) -> bool:
    told = (name for name, value in result.items() if value)
    return all(
        _names_an_error(name) or {*naming.words(name)} - {"id"} <= _ABOUT_THE_ERROR for name in told
    ) and not result.get("id")


@lru_cache(maxsize=4096)
def _may_tell(name: str) -> bool:
    return _plain(name) in _STATUS_KEYS or _names_an_error(name)


def _may_say_no(name: str, value: Json) -> bool:
    """Most results have no field that names an error, and no bad status."""
    return _names_an_error(name) or _is_bad_status(value, "")


@lru_cache(maxsize=4096)
def _names_an_error(name: str) -> bool:
    return _ERROR_FIELD.fullmatch(_plain(name)) is not None


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return "".join(naming.words(name))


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
