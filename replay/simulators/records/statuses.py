"""Settles the status of calls by their tools' rules, which carry what other traces showed."""

from collections import defaultdict, deque
from collections.abc import Iterable

from afterrun.model.result_texts import LIKELY_REFUSED, OK, REFUSED, Finding, ToolRole, is_sentence
from afterrun.model.tool_status import (
    assess_call,
    assign_statuses,
    normalized_reply,
    sounds_confirming,
)
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, dump_json, same
from afterrun.replay.simulators.records.rules import NO_RULE, Rule, Rules
from afterrun.replay.simulators.records.rules_file import is_edited
from afterrun.replay.simulators.records.templates import (
    EACH,
    GUESS,
    RECORD,
    Hole,
    pieces,
    whole_formula,
)


def mark_statuses(conversations: Iterable[list[ToolCall]], rules: Rules) -> None:
    """Sets each call's `status` afresh, from its result, its rule and its tool's other results."""
    assign_statuses(conversations, lambda call: _by_rule(call, rules[call.name]))


def copy_statuses(known: list[ToolCall], copies: list[ToolCall]) -> None:
    """Gives the calls in an agent's own spans the statuses that the environment gave them."""
    waiting: dict[str, deque[ToolCall]] = defaultdict(deque)
    for call in known:
        waiting[call.name + dump_json(call.arguments)].append(call)
    for copy in copies:
        if queue := waiting[copy.name + dump_json(copy.arguments)]:
            copy.status = queue.popleft().status


def _by_rule(call: ToolCall, rule: Rule) -> Finding:
    own = assess_call(call)
    if rule is NO_RULE or call.error is not None or not call.answered:
        return own
    worded, letters = _by_wording(call.result, rule)
    if worded and worded.status != own.status:
        # A person's wording corrects any status. A learned one only settles what is unclear, and
        # only if no sentence can hide in its placeholders.
        is_close = own.status == "unclear" and letters >= 0.8 * _letters(normalized_reply(call))
        if is_close or rule.learned is None or is_edited(rule):
            return worded
    if own.status != "unclear":
        return own
    gives_records = rule.reply == RECORD or (
        isinstance(rule.reply, dict) and rule.reply and not rule.reply.keys() & {EACH, GUESS}
    )
    if gives_records and is_sentence(call.result) and not sounds_confirming(call):
        return LIKELY_REFUSED
    role: ToolRole | None = "acts" if rule.written_table else "reads" if rule.table else None
    return assess_call(call, role) if role else own


def _by_wording(result: Json, rule: Rule) -> tuple[Finding | None, int]:
    """By the wording that spells out most of the result, with how many letters that is."""
    replies = [*rule.refuses, *filter(None, [rule.not_found])]
    refusing = max(
        (_fit(template, result) or 0 for one in replies for template in (one.result, one.error)),
        default=0,
    )
    accepting = _fit(rule.returns, result) or 0
    if refusing == accepting:
        return None, 0
    return (REFUSED, refusing) if refusing > accepting else (OK, accepting)


def _fit(template: Json, value: Json) -> int | None:
    """How much of the value the template spells out, or None if it does not fit."""
    if template is None or whole_formula(template):
        return 0
    if isinstance(template, dict):
        if template.keys() & {EACH, GUESS}:
            return _fit(template.get(GUESS), value)
        if not isinstance(value, dict) or not template.keys() <= value.keys():
            return None
        parts = [_fit(item, value[name]) for name, item in template.items()]
        if None in parts:
            return None
        spelled = sum(filter(None, parts))
        return spelled and spelled + _letters("".join(template))
    if isinstance(template, list):
        return 0 if isinstance(value, list) else None
    if isinstance(template, str):
        return _fit_text(template, value.strip()) if isinstance(value, str) else None
    return len(as_text(template)) if same(template, value) else None


def _fit_text(template: str, text: str) -> int | None:
    """A placeholder stands for any text. The search never goes back, so it takes linear time."""
    parts, at, is_open = pieces(template.strip()), 0, False
    for number, part in enumerate(parts, 1):
        if isinstance(part, Hole):
            is_open = True
            continue
        if number == len(parts) and is_open:
            found = len(text) - len(part) if text.endswith(part) else -1
        else:
            found = text.find(part, at) if is_open else at if text.startswith(part, at) else -1
        if found < at:
            return None
        at, is_open = found + len(part), False
    if at < len(text) and not is_open:
        return None
    return _letters("".join(part for part in parts if not isinstance(part, Hole)))


def _letters(text: str) -> int:
    return sum(map(str.isalpha, text))
