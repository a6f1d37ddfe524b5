"""Why a model stopped writing, in each provider's words."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

from afterrun.collector.attributes import first, mapping, sequence, snake_case
from afterrun.model.values import Json

Finish = Literal["stop", "calls", "length", "filtered"]

_KEYS = (
    *("gen_ai.response.finish_reasons", "gen_ai.response.finish_reason", "llm.finish_reason"),
    *("ai.response.finishReason", "gen_ai.completion.0.finish_reason", "llm.response.stop_reason"),
    *("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason"),
)
_WORDS: dict[Finish, str] = {
    "stop": "stop end_turn stop_sequence complete completed",
    "calls": "tool_calls tool_call tool_use function_call pause_turn",
    "length": "length max_tokens max_output_tokens model_length model_context_window_exceeded",
    "filtered": "content_filter content_filtered guardrail_intervened refusal safety recitation "
    "blocklist prohibited_content spii image_safety",
}
_MEANINGS = {word: meaning for meaning, words in _WORDS.items() for word in words.split()}


def finish_in(fields: Mapping[str, Json]) -> Finish | None:
    """From a span's attributes, a message or a choice. Later reasons are of other choices."""
    if fields.keys().isdisjoint(_KEYS):
        return None
    stated = first(fields, *_KEYS)
    word = stated[0] if stated and isinstance(stated, list) else stated
    return _meaning(word[:100]) if type(word) is str else None


@lru_cache(maxsize=256)
def _meaning(stated: str) -> Finish | None:
    """It may be a list in JSON, or an enum's name such as `FinishReason.MAX_TOKENS`."""
    word = str((sequence(stated) or [stated])[0])
    return _MEANINGS.get(snake_case(word).rpartition(".")[2])


def finish_in_response(body: dict[str, Json]) -> Finish | None:
    if not body:
        return None
    if incomplete := mapping(body.get("incomplete_details")):
        return finish_in({"finish_reason": incomplete.get("reason")})
    choice = first_choice(body) or body
    notes = mapping(first(choice, "generation_info", "generationInfo", "response_metadata"))
    return finish_in(choice) or finish_in(notes)


def first_choice(body: dict[str, Json]) -> dict[str, Json] | None:
    """Further choices, candidates or generations are alternatives to the first."""
    for choice in sequence(first(body, "choices", "candidates", "generations"))[:1]:
        return mapping(choice[0] if isinstance(choice, list) and choice else choice)
    return None
