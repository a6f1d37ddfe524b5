"""Finds the tools whose values a later system prompt took in.

Such a tool probably sets something that the agent builds its prompt from. A trial answers in the
tool's place, so it must either set that too or not blame the agent for what follows.
"""

import re
from collections.abc import Iterator

from afterrun.collector.steps import ModelCall
from afterrun.collector.timeline import Timeline
from afterrun.model.transcript import ToolCall
from afterrun.model.values import leaves

_WORD = re.compile(r"\w(?:[\w@.-]*\w)?")
_LONGEST_VALUE = 80
_MOST_VALUES = 200


def prompt_sources(timeline: Timeline, calls: list[ToolCall]) -> list[str]:
    """Return the names of the tools with a value that a system prompt held only after the call."""
    steps = [
        (
            placed.span.start_ns,
            "\n".join(m.text for m in call.inputs if m.role == "system" and m.text),
        )
        for placed, call in timeline.of_kind(ModelCall)
        if placed.within_tool is None
    ]
    found: set[str] = set()
    earlier: list[str] = []
    for started_ns, prompt in steps:
        if not prompt or prompt in earlier:
            continue
        if earlier:
            at_ms = (started_ns - (timeline.start_ns or 0)) / 1e6
            is_refilled = any(_is_same_template(prompt, other) for other in earlier)
            found |= {
                call.name
                for call in calls
                if not (call.effort and (call.effort.start_ms or 0) > at_ms)
                for value in values_held(prompt, call, plain_words=is_refilled)
                if not any(holds(other, value) for other in earlier)
            }
        earlier = [*earlier[:1], *earlier[1:][-8:], prompt]
    return sorted(found)


def values_held(prompt: str, call: ToolCall, plain_words: bool = False) -> list[str]:
    """Return the values of a call's arguments and result that a prompt holds.

    Any prompt may hold a word such as `pending` by chance, so those count only if `plain_words`.
    """
    values = list(dict.fromkeys(_values_of(call)))[:_MOST_VALUES]
    telling = (
        v for v in values if plain_words or (len(v) > 2 and not re.fullmatch(r"\w?[a-z]*", v))
    )
    return [value for value in telling if holds(prompt, value)]


def holds(prompt: str, value: str) -> bool:
    return value in prompt and bool(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", prompt))


def _values_of(call: ToolCall) -> Iterator[str]:
    for leaf in leaves([call.arguments, call.result]):
        if isinstance(leaf, str | int | float) and not isinstance(leaf, bool):
            text = str(leaf).strip()
            if 0 < len(text) <= _LONGEST_VALUE:
                yield text
            if " " in text:  # In a sentence, the words with digits are its values.
                yield from (w for w in _WORD.findall(text[:2000]) if re.search(r"\d", w))


def _is_same_template(one: str, other: str) -> bool:
    words, others = set(_WORD.findall(one)), set(_WORD.findall(other))
    return len(words & others) >= 0.7 * min(len(words), len(others))
