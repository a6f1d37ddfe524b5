"""Helpers for reading span attributes, whose types cannot be trusted."""

from collections.abc import Mapping

from afterrun.collector.steps import Usage
from afterrun.model.spans import STATUS_ERROR, Span
from afterrun.model.values import MAX_DEPTH, Json, as_text, decoded

_SETTINGS = (
    "temperature",
    "top_p",
    "top_k",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "frequency_penalty",
    "presence_penalty",
    "reasoning_effort",
)


def first(values: Mapping[str, Json], *keys: str) -> Json:
    return next((values[key] for key in keys if values.get(key) is not None), None)


def text(values: Mapping[str, Json], *keys: str) -> str | None:
    value = first(values, *keys)
    return None if value in (None, "") else as_text(value)


def number(values: Mapping[str, Json], *keys: str) -> float | None:
    value = decoded(first(values, *keys))
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return value if is_number and 0 <= value < 1e12 else None


def count(values: Mapping[str, Json], *keys: str) -> int | None:
    value = number(values, *keys)
    return None if value is None else int(value)


def mapping(value: Json) -> dict[str, Json]:
    value = decoded(value)
    return value if isinstance(value, dict) else {}


def sequence(value: Json) -> list[Json]:
    value = decoded(value)
    return value if isinstance(value, list) else []


def settings(values: Mapping[str, Json], prefix: str = "") -> dict[str, Json]:
    """The model's settings that belong to the harness."""
    return {name: value for name in _SETTINGS if (value := values.get(prefix + name)) is not None}


def usage(
    input: int | None,
    output: int | None,
    cache_read: int | None = None,
    cache_write: int | None = None,
    reasoning: int | None = None,
    total: int | None = None,
) -> Usage | None:
    """Some senders count cache and reasoning tokens inside input and output, others apart."""
    if input is None or output is None:
        return None if input is None and output is None else Usage(input, output)
    cached, reasoning = (cache_read or 0) + (cache_write or 0), reasoning or 0
    beyond = None if total is None else total - input - output
    both_apart = beyond == cached + reasoning
    if cached > input or both_apart or beyond == cached:
        input += cached
    if reasoning > output or both_apart or (beyond == reasoning != cached):
        output += reasoning
    return Usage(input, output, cache_read, cache_write)


def unflattened(attributes: Mapping[str, Json], prefix: str) -> list[Json]:
    """The list that keys such as `prefix.0.role` spell, in the order of their numbers."""
    tree: dict[str, Json] = {}
    for key, value in attributes.items():
        if key.startswith(f"{prefix}."):
            *path, last = key[len(prefix) + 1 :].split(".", MAX_DEPTH // 2)
            node = tree
            for part in path:
                if not isinstance(node.get(part), dict):
                    node[part] = {}
                node = node[part]
            node.setdefault(last, value)
    return sequence(_with_lists({key: item for key, item in tree.items() if _is_index(key)}))


def _with_lists(node: Json) -> Json:
    if not isinstance(node, dict):
        return node
    if node and all(map(_is_index, node)):
        return [_with_lists(node[key]) for key in sorted(node, key=int)]
    return {key: _with_lists(item) for key, item in node.items()}


def _is_index(key: str) -> bool:
    return key.isdecimal() and len(key) < 10


def error_of(span: Span, shown_to_model: Json = None) -> str | None:
    """Why a span failed, in the words closest to the tool's own."""
    if span.status_code != STATUS_ERROR and "error.type" not in span.attributes:
        return None
    raised = [event.attributes for event in span.events if event.name == "exception"]
    message = text(raised[-1], "exception.message") if raised else None
    message = message or span.status_message
    message = message.partition("Traceback (most recent call last)")[0].strip()
    if not message and shown_to_model is not None:
        return as_text(shown_to_model)
    return message or text(span.attributes, "error.type") or "error"
