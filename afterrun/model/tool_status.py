"""Decides whether a tool did what it was asked.

Many tools refuse with an ordinary result, so the lack of an error proves nothing. `assess_call`
reads one call by itself, through `result_shapes` and `result_texts`. `assign_statuses` then decides
doubtful calls by the same tool's other results.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from msgspec.json import encode

from afterrun.model import naming
from afterrun.model.repeats import Memo
from afterrun.model.result_shapes import is_an_envelope, status_of_result
from afterrun.model.result_texts import (
    CONFIRMING_WORDS,
    DOUBTING,
    EXIT_CODE,
    FOUND_NONE,
    NOT_FOUND,
    OK,
    REFUSED,
    REFUSING,
    SHELL_ERROR,
    SUCCEEDING,
    Finding,
    ToolRequest,
    ToolRole,
    head_and_tail,
    is_sentence,
    normalize_text,
    role_by_name,
)
from afterrun.model.transcript import CallStatus, ToolCall
from afterrun.model.values import Json, as_text, dump_json, leaves

_CUT_SHORT = re.compile(
    r"timed?.?out|deadline.exceeded|connection (?:was )?(?:reset|closed|aborted|lost)|econnreset"
    r"""|broken pipe|socket hang up|"(?:exit_?(?:code|status)|return_?code|rc|stderr)":"""
)

_MIN_USUAL_CALLS = 3
"""A wording is the tool's usual one once this many calls with different arguments got it."""
_MIN_FREE_TEXT_WORDINGS = 10
"""A look-up is taken to return free text once it has given this many wordings."""
_VALUE = re.compile(r"[a-z_#@.:/-]{0,40}\d[a-z\d_#@.:/-]*|_")

_MEMO_MEGABYTES = 1

T = TypeVar("T")
_Findings = dict[int, Finding]


def status_of(call: ToolCall) -> CallStatus:
    """Return whether the tool did what it was asked, or "unclear" if the evidence does not say."""
    if call.error is None and call.status:
        return call.status
    return assess_call(call).status


def assess_call(call: ToolCall, role: ToolRole | None = None) -> Finding:
    """Return the status that a call shows by itself.

    Without a `role`, the tool's name suggests one.
    """
    if call.error is not None:
        return REFUSED
    if not call.answered:
        return Finding("unclear", firm=True)
    return _by_result(call) if role is None else _by_result_as(call, role)


def _remembered(read: Callable[[ToolCall], T]) -> Callable[[ToolCall], T]:
    """Read equal calls once, since each later turn of a conversation has them in its history."""
    memo = Memo[bytes, T](_MEMO_MEGABYTES)

    def remembering(call: ToolCall) -> T:
        try:
            key = encode([call.name, call.arguments, call.result, call.error])
        except (TypeError, ValueError, RecursionError, OverflowError):  # It is not plain JSON.
            return read(call)
        return (
            known if (known := memo.get(key)) is not None else memo.add(key, read(call), len(key))
        )

    return remembering


def _by_result_as(call: ToolCall, role: ToolRole) -> Finding:
    return status_of_result(call.result, ToolRequest(call.name, call.arguments, role))


@_remembered
def _by_result(call: ToolCall) -> Finding:
    return _by_result_as(call, role_by_name(call.name))


def is_refusal(call: ToolCall) -> bool:
    return status_of(call) == "refused"


def is_accepted(call: ToolCall) -> bool:
    return status_of(call) == "ok"


def may_have_acted(call: ToolCall) -> bool:
    """Return whether a call may have changed something.

    Only a clean refusal rules that out: a timeout or a failed command can leave work half done.
    """
    if not is_refusal(call):
        return True
    words = normalize_text(head_and_tail(call.error or as_text(call.result)))
    return any(pattern.search(words) for pattern in (_CUT_SHORT, EXIT_CODE, SHELL_ERROR))


def found_nothing(read: ToolCall) -> bool:
    """Return whether a read said that there is no such record, as opposed to timing out, say."""
    if read.answered and read.error is None and read.result in (None, {}):
        return True
    return says_not_found(read)


def says_not_found(call: ToolCall) -> bool:
    if not is_refusal(call):
        return False
    words = normalized_reply(call)
    return bool(NOT_FOUND.search(words) or FOUND_NONE.match(words))


def is_empty_search(call: ToolCall) -> bool:
    """Return whether a reply such as "No emails found" comes from a search that worked."""
    if call.error is not None or role_by_name(call.name) == "acts":
        return False
    parts = call.result.values() if isinstance(call.result, dict) else [call.result]
    texts = [part for part in parts if isinstance(part, str)]
    is_worded = not assess_call(call).firm
    return is_worded and any(FOUND_NONE.match(normalize_text(text[:200])) for text in texts)


def normalized_reply(call: ToolCall) -> str:
    """Return the start of the reply, normalized and without the arguments that it repeats."""
    request = ToolRequest(call.name, call.arguments, "unknown")
    return normalize_text(request.own_words(call.error or as_text(call.result)))


# Judging calls by the same tool's other results


def assign_statuses(
    conversations: Iterable[list[ToolCall]], find: Callable[[ToolCall], Finding] = assess_call
) -> None:
    """Set the `status` of every call, using the other results of the same tool as evidence.

    `find` returns what is known of a call by itself.
    """
    everyone = list(conversations)
    findings = {id(call): find(call) for calls in everyone for call in calls}
    by_tool: dict[str, list[ToolCall]] = defaultdict(list)
    for calls in everyone:
        if not all(findings[id(call)].firm for call in calls):
            findings |= dict.fromkeys(map(id, _seen_to_work(calls, findings)), OK)
        for call in calls:
            call.status = findings[id(call)].status
            by_tool[call.name] += [call] if call.answered else []
    _accept_records([call for calls in everyone for call in calls], findings)
    for calls in by_tool.values():
        if len(calls) > 1 and not all(findings[id(call)].firm for call in calls):
            _compare(calls, findings)


def sounds_confirming(call: ToolCall) -> bool:
    """Return whether some part of an unclear reply speaks of work that was done or put off."""
    words = normalized_reply(call)
    is_put_off = re.search(r"\b(?:pending|approval|will be|background|shortly)\b", words)
    has_deed = not CONFIRMING_WORDS.isdisjoint(naming.words(words))
    return bool(is_put_off or has_deed or SUCCEEDING.search(words))


def _accept_records(calls: list[ToolCall], findings: _Findings) -> None:
    """Accept each unclear result that has exactly the fields of a record that was looked up."""
    objects = [call for call in calls if isinstance(call.result, dict) and len(call.result) > 2]
    if unclear := [call for call in objects if call.status == "unclear"]:
        read = (c for c in objects if c.status == "ok" and role_by_name(c.name) == "reads")
        records = {frozenset(call.result) for call in read if not is_an_envelope(call.result)}
        for call in unclear:
            if frozenset(call.result) in records:
                call.status, findings[id(call)] = "ok", OK


def _seen_to_work(calls: list[ToolCall], findings: _Findings) -> Iterable[ToolCall]:
    """Yield each call whose record was read just before and after it, and changed in between."""
    last_read: dict[str, tuple[ToolCall, int]] = {}
    others: list[ToolCall] = []
    for call in calls:
        if role_by_name(call.name) != "reads":
            others += [] if findings[id(call)] == REFUSED else [call]
        elif findings[id(call)].status == "ok" and isinstance(call.result, dict):
            key = dump_json([call.name, call.arguments])
            before, count = last_read.get(key, (call, len(others)))
            last_read[key] = call, len(others)
            is_alone = len(others) == count + 1 and not findings[id(others[-1])].firm
            if is_alone and _explains(others[-1], before, call):
                yield others[-1]


def _explains(write: ToolCall, before: ToolCall, after: ToolCall) -> bool:
    """Return whether a write accounts for the difference between two reads.

    Records also change by themselves, so the new value must be one that the write mentions.
    """
    given = _values(write.arguments)
    if given.isdisjoint(_values(after.arguments)):
        return False
    reply, stems = (
        normalized_reply(write),
        tuple(w[:5] for w in naming.words(write.name) if len(w) > 3),
    )
    return any(
        value in given or value.startswith(stems) or (len(value) > 3 and value in reply)
        for value in _values(after.result) - _values(before.result)
    )


def _values(value: Json) -> set[str]:
    return {as_text(leaf).lower() for leaf in leaves(value)}


@_remembered
def _wording(call: ToolCall) -> str:
    """Return a call's reply with the values in it replaced by `_`."""
    return _VALUE.sub("_", normalized_reply(call)).strip()


def _compare(calls: list[ToolCall], findings: _Findings) -> None:
    """Decide the statuses of one tool's answered calls by comparing their wordings."""
    proven: dict[str, set[CallStatus]] = defaultdict(set)
    worded: dict[str, list[ToolCall]] = defaultdict(list)
    for call in calls:
        if not findings[id(call)].firm:
            worded[_wording(call)].append(call)
        elif not isinstance(call.result, dict | list) or len(call.result) <= 3:
            proven[_wording(call)].add(findings[id(call)].status)
    accepted = [call.result for call in calls if call.status == "ok"]
    gives_records = bool(accepted) and all(isinstance(one, dict) and one for one in accepted)
    marks_refusals = any(findings[id(call)] == REFUSED for call in calls)
    usual_layouts = _usual_layouts(calls)
    gives_free_text = (
        role_by_name(calls[0].name) == "reads" and len(worded) >= _MIN_FREE_TEXT_WORDINGS
    )
    for wording, alike in worded.items():
        status = alike[0].status
        if len(proven.get(wording, ())) == 1:
            [status] = proven[wording]
        elif status != "unclear":
            continue
        elif gives_records and is_sentence(alike[0].result):
            status = "unclear" if sounds_confirming(alike[0]) else "refused"
        elif _sounds_doubtful(wording):
            continue
        elif marks_refusals and len(worded) == 1 and not accepted:
            # The tool marks its refusals, and this is the only other thing that it ever says.
            is_usual = len({dump_json(call.arguments) for call in alike}) >= _MIN_USUAL_CALLS
            status = "ok" if is_usual else status
        elif _layout(alike[0]) in usual_layouts or (gives_free_text and _is_one_of_a_kind(alike)):
            status = "ok"
        for call in alike:
            call.status = status


def _is_one_of_a_kind(alike: list[ToolCall]) -> bool:
    """Return whether a wording came for only one set of arguments, and does not repeat them.

    That suggests content, since a refusal comes again for other arguments or names what it refuses.
    """
    is_text = isinstance(alike[0].result, str) and "_" not in normalized_reply(alike[0])
    return is_text and len({dump_json(call.arguments) for call in alike}) == 1


def _sounds_doubtful(wording: str) -> bool:
    return bool(DOUBTING.search(wording) or REFUSING.search(wording))


def _layout(call: ToolCall) -> str:
    """Return the pattern of numbers and punctuation in a call's reply."""
    return re.sub(r"[^\W\d]+|\s", "", re.sub(r"\d+", "0", normalized_reply(call)))


def _usual_layouts(calls: list[ToolCall]) -> set[str]:
    """Return the layouts that a look-up fills with ever new words and numbers, unlike a refusal."""
    if role_by_name(calls[0].name) == "acts":
        return set()
    wordings: dict[str, set[str]] = defaultdict(set)
    for call in calls:
        if call.status != "refused" and isinstance(call.result, str):
            wordings[_layout(call)].add(_wording(call))
    return {
        layout
        for layout, seen in wordings.items()
        if "0" in layout and len(seen) >= _MIN_USUAL_CALLS
    }
