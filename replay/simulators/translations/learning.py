"""Learns which tools need which translations, one kind after another.

A tool keeps a translation only if its results come back the same from their plain form.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.built_in import TranslationKind
from afterrun.replay.simulators.protocol import Answer
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.results import mark_statuses
from afterrun.replay.simulators.records.rules import Rules, Translations, is_edited, signature
from afterrun.replay.simulators.records.simulator import fidelity
from afterrun.replay.simulators.records.translation import Translation, Untranslatable

_MAX_MISSED = 0.1


def learn_translations(
    kinds: Mapping[str, TranslationKind], conversations: list[Conversation], kept: Rules
) -> tuple[dict[str, Translations], list[Conversation]]:
    """Return the kept and the new translations, and the conversations with plain calls.

    Only a tool with no rule and no translation gets one. A person's entry is never changed.
    """
    entries = dict(kept.translations)
    for at, (name, kind) in enumerate(kinds.items()):
        calls: dict[str, list[ToolCall]] = defaultdict(list)
        for use in (use for conversation in conversations for use in conversation.uses):
            calls[use.call.name].append(use.call)
        known = {tool: one._steps[at] for tool, one in entries.items() if at in one._steps}
        open_tools = [
            tool
            for tool in sorted(calls)
            if kept[tool].is_empty and not is_edited(kept[tool]) and tool not in kept.translations
        ]
        growing = {tool for tool in known if tool in calls and not is_edited(entries[tool])}
        proposed = kind.propose(conversations, open_tools, known) if open_tools or growing else {}
        for tool, step in proposed.items():
            is_new = (tool in open_tools or tool in growing) and step != known.get(tool)
            if is_new and _reproduces(step, calls[tool]):
                known[tool] = step
                entries[tool] = _with_step(entries.get(tool), at, name, step)
        known = {tool: step for tool, step in known.items() if not kept[tool].is_claimed}
        if known.keys() & calls.keys():
            conversations = [_translated(one, known) for one in conversations]
            mark_statuses([one.calls for one in conversations], replace(kept, translations={}))
    return entries, conversations


def _reproduces(step: Translation, calls: list[ToolCall]) -> bool:
    wrong = 0
    for call in calls:
        with suppress(Untranslatable):
            answers = [
                Answer(one.result, one.error, refused=is_refusal(one))
                for one in step.plain_calls(call)
            ]
            answer = step.real_answer(ToolCall(call.name, call.arguments), answers)
            wrong += fidelity(answer, call) == "wrong"
    return wrong <= _MAX_MISSED * len(calls)


def _with_step(entry: Translations | None, at: int, name: str, step: Translation) -> Translations:
    settings = step.model_dump(mode="json", exclude_defaults=True, by_alias=True)
    made = Translations.model_validate(((entry and entry.model_extra) or {}) | {name: settings})
    made._steps = (entry._steps if entry else {}) | {at: step}
    made.learned = signature(made)
    return made


def _translated(conversation: Conversation, steps: dict[str, Translation]) -> Conversation:
    calls: list[ToolCall] = []
    for call in conversation.calls:
        if call.name not in steps or not isinstance(call.arguments, dict):
            calls.append(call)
            continue
        try:
            calls += map(replace, steps[call.name].plain_calls(call))
        except Untranslatable as problem:
            # A call with no result is no evidence for a rule, and its effect is unknown.
            calls += [] if problem.only_reads else [ToolCall(f"{call.name}?", call.arguments)]
    return replace(conversation, calls=calls)
