"""Token counts under their many names, with cache and reasoning each counted once."""

from afterrun.collector.attributes import count, mapping, snake_case
from afterrun.collector.steps import Usage
from afterrun.model.values import Json

_INPUT = ("input_tokens", "prompt_tokens", "prompt", "input", "prompt_token_count")
_OUTPUT = ("output_tokens", "completion_tokens", "completion", "output", "candidates_token_count")
_TOTAL = ("total_tokens", "total", "total_token_count")
_CACHE_READ = (
    *("cache_read.input_tokens", "cache_read_input_tokens", "cache_read_tokens"),
    *("input_cached_tokens", "input_cache_read", "cached_input_tokens", "cached_tokens"),
    *("prompt_details.cache_read", "prompt_tokens_details.cached_tokens"),
    *("input_tokens_details.cached_tokens", "input_token_details.cache_read"),
    *("input_token_details.cache_read_tokens", "cached_content_token_count"),
    *("details.cache_read_tokens", "details.cache_read_input_tokens", "details.cached_tokens"),
)
_CACHE_WRITE = (
    *("cache_write.input_tokens", "cache_creation.input_tokens", "cache_creation_input_tokens"),
    *("cache_write_input_tokens", "cache_write_tokens", "cache_creation_tokens"),
    *("input_cache_creation", "prompt_details.cache_write", "input_token_details.cache_creation"),
    *("input_token_details.cache_write_tokens", "details.cache_write_tokens"),
    "details.cache_creation_input_tokens",
)
_REASONING = (
    *("reasoning.output_tokens", "reasoning_tokens", "output_reasoning_tokens", "output_reasoning"),
    *("completion_details.reasoning", "completion_tokens_details.reasoning_tokens"),
    *("output_tokens_details.reasoning_tokens", "output_token_details.reasoning"),
    *("output_token_details.reasoning_tokens", "details.reasoning_tokens"),
    *("details.thoughts_tokens", "thoughts_token_count"),
)


def read_usage(
    counts: Json, cache_apart: bool = False, reasoning_apart: bool = False
) -> Usage | None:
    """The flags say what this sender usually means. A reported total overrules them."""
    flat = _flattened(mapping(counts))
    input, output = count(flat, *_INPUT), count(flat, *_OUTPUT)
    if input is None or output is None or len(flat) == 2:
        return None if input is None and output is None else Usage(input, output)
    total = count(flat, *_TOTAL)
    read, write, thought = (count(flat, *n) for n in (_CACHE_READ, _CACHE_WRITE, _REASONING))
    cached, reasoning = (read or 0) + (write or 0), thought or 0

    usual = (cache_apart, reasoning_apart or "thoughts_token_count" in flat)
    readings = [usual, (False, False), (True, False), (False, True), (True, True)]
    fitting = [(c, r) for c, r in readings if input + output + c * cached + r * reasoning == total]
    cache_apart, reasoning_apart = fitting[0] if fitting else usual
    # A part cannot be larger than the whole that includes it.
    input += cached * (cache_apart or cached > input)
    output += reasoning * (reasoning_apart or reasoning > output)
    return Usage(input, output, read, write, thought)


def _flattened(counts: dict[str, Json]) -> dict[str, Json]:
    flat: dict[str, Json] = {}
    for key, value in counts.items():
        if isinstance(value, dict):
            flat |= {snake_case(f"{key}.{name}"): item for name, item in value.items()}
        else:
            flat[snake_case(key)] = value
    return flat
