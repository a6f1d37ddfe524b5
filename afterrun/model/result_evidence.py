"""Settles the status of calls by what the same tool's other results look like."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from afterrun.model import naming
from afterrun.model import result_words as vocabulary
from afterrun.model.refusals import own_finding, own_words
from afterrun.model.result_shapes import is_an_envelope
from afterrun.model.result_texts import OK, REFUSED, Finding, is_sentence, role_by_name
from afterrun.model.transcript import CallStatus, ToolCall
from afterrun.model.values import Json, as_text, dump_json, leaves

_ENOUGH = 3
"""This many calls with different arguments make a wording the tool's usual one."""
_MANY = 10
"""With this many wordings, a look-up gives free text."""
_VALUE = re.compile(r"[a-z_#@.:/-]{0,40}\d[a-z\d_#@.:/-]*|_")

Findings = dict[int, Finding]


def mark_from_each_other(
    conversations: Iterable[list[ToolCall]], find: Callable[[ToolCall], Finding] = own_finding
) -> None:
    """Sets each call's `status` afresh. `find` gives what is known of a call by itself."""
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


def _accept_records(calls: list[ToolCall], findings: Findings) -> None:
    """An object with the very fields of a record that was looked up is that record."""
    objects = [call for call in calls if isinstance(call.result, dict) and len(call.result) > 2]
    if unclear := [call for call in objects if call.status == "unclear"]:
        read = (c for c in objects if c.status == "ok" and role_by_name(c.name) == "reads")
        records = {frozenset(call.result) for call in read if not is_an_envelope(call.result)}
        for call in unclear:
            if frozenset(call.result) in records:
                call.status, findings[id(call)] = "ok", OK


def _seen_to_work(calls: list[ToolCall], findings: Findings) -> Iterable[ToolCall]:
    """A record was read before and after one call that named it, and it changed in between."""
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
    """Records also change by themselves, so the new value must be one that the call speaks of."""
    given = _values(write.arguments)
    if given.isdisjoint(_values(after.arguments)):
        return False
    reply, stems = own_words(write), tuple(w[:5] for w in naming.words(write.name) if len(w) > 3)
    return any(
        value in given or value.startswith(stems) or (len(value) > 3 and value in reply)
        for value in _values(after.result) - _values(before.result)
    )


def _values(value: Json) -> set[str]:
    return {as_text(leaf).lower() for leaf in leaves(value)}


def _wording(call: ToolCall) -> str:
    """The reply without the values in it."""
    return _VALUE.sub("_", own_words(call)).strip()


def _compare(calls: list[ToolCall], findings: Findings) -> None:
    """For the answered calls of one tool."""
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
    gives_free_text = role_by_name(calls[0].name) == "reads" and len(worded) >= _MANY
    for wording, alike in worded.items():
        status = alike[0].status
        if len(proven.get(wording, ())) == 1:
            [status] = proven[wording]
        elif status != "unclear":
            continue
        elif gives_records and is_sentence(alike[0].result):
            status = "unclear" if sounds_confirming(alike[0]) else "refused"
        elif _has_doubt(wording):
            continue
        elif marks_refusals and len(worded) == 1 and not accepted:
            # The tool has its way to refuse, and this is all that it ever says otherwise.
            is_usual = len({dump_json(call.arguments) for call in alike}) >= _ENOUGH
            status = "ok" if is_usual else status
        elif _layout(alike[0]) in usual_layouts or (gives_free_text and _is_one_of_a_kind(alike)):
            status = "ok"
        for call in alike:
            call.status = status


def _is_one_of_a_kind(alike: list[ToolCall]) -> bool:
    """A refusal comes again for other arguments, or names what it refuses. Content does not."""
    is_text = isinstance(alike[0].result, str) and "_" not in own_words(alike[0])
    return is_text and len({dump_json(call.arguments) for call in alike}) == 1


def sounds_confirming(call: ToolCall) -> bool:
    """Whether some part of an unclear reply speaks of work that was done or put off."""
    words = own_words(call)
    is_put_off = re.search(r"\b(?:pending|approval|will be|background|shortly)\b", words)
    has_deed = not vocabulary.WRITTEN.isdisjoint(naming.words(words))
    return bool(is_put_off or has_deed or vocabulary.SUCCEEDING.search(words))


def _has_doubt(wording: str) -> bool:
    return bool(vocabulary.DOUBTING.search(wording) or vocabulary.REFUSING.search(wording))


def _layout(call: ToolCall) -> str:
    """Where a text has its numbers and its punctuation."""
    return re.sub(r"[^\W\d]+|\s", "", re.sub(r"\d+", "0", own_words(call)))


def _usual_layouts(calls: list[ToolCall]) -> set[str]:
    """A look-up fills one layout with ever new words and numbers, while a refusal repeats."""
    if role_by_name(calls[0].name) == "acts":
        return set()
    wordings: dict[str, set[str]] = defaultdict(set)
    for call in calls:
        if call.status != "refused" and isinstance(call.result, str):
            wordings[_layout(call)].add(_wording(call))
    return {layout for layout, seen in wordings.items() if "0" in layout and len(seen) >= _ENOUGH}
