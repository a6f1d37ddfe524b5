"""The translation of a tool whose results are the `repr` of MCP's content blocks.

An agent that passes `str(result)` to its model gives such results. The collector has unwrapped
every other form of content blocks already.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.protocol import Answer
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.translation import Translation, Untranslatable
from afterrun.replay.simulators.text.reprs import read_repr

_TEXT = "{text}"
_START = re.compile(r"[\w =(\[,]{0,60}TextContent\(type='text', text=")
_STRING = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\"""")
# All that may stand beside the text. Anything else could be somebody's data.
_FIXED = re.compile(r"(?:\w++=|None|False|'text'|'result': |\{text\}|\w++\(|[\[\](){}, ])*+")


class ContentBlocks(Translation):
    wording: Annotated[str, Field(pattern=r"\{text\}")]
    """The whole result, with `{text}` wherever the quoted text stands."""

    def plain_calls(self, call: ToolCall) -> list[ToolCall]:
        wording, text = _split(call.result)
        if wording == self.wording:
            return [replace(call, result=text)]
        if not call.answered or is_refusal(call):
            return [call]
        raise Untranslatable("its result does not fit its `blocks` in evals/tools.yaml")

    def real_answer(self, call: ToolCall, answers: list[Answer]) -> Answer:
        [answer] = answers
        if answer.error is not None or (answer.refused and _START.match(as_text(answer.result))):
            return answer
        result = self.wording.replace(_TEXT, repr(as_text(answer.result)))
        return replace(answer, result=result, estimated=[""] * bool(answer.estimated))


def _split(result: Json) -> tuple[str, str]:
    """Return a result's wording and the text of its first block, or two empty texts."""
    start = _START.match(result) if isinstance(result, str) else None
    if start and (quoted := _STRING.match(result, start.end())):
        with suppress(ValueError):
            return result.replace(quoted[0], _TEXT), read_repr(quoted[0])
    return "", ""


def propose_blocks(
    conversations: list[Conversation], tools: list[str], kept: Mapping[str, ContentBlocks]
) -> dict[str, ContentBlocks]:
    """Return the wording for each of these tools whose results are nearly all one block of text."""
    wordings: dict[str, Counter[str]] = defaultdict(Counter)
    for use in (use for conversation in conversations for use in conversation.uses):
        if use.call.name in tools and not use.refused:
            wordings[use.call.name][_split(use.result)[0]] += 1
    return {
        tool: ContentBlocks(wording=wording)
        for tool, counts in wordings.items()
        for wording, count in counts.most_common(1)
        if wording and count >= 0.9 * counts.total() and _FIXED.fullmatch(wording)
    }
