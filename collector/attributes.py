"""Helpers for reading span attributes, whose types cannot be trusted."""

import re
from collections.abc import Mapping
from functools import lru_cache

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
    for key in keys:
        if (value := values.get(key)) is not None:
            return value
    return None


def text(values: Mapping[str, Json], *keys: str) -> str | None:
    for key in keys:
        if (value := values.get(key)) is not None:
            return (value or None) if type(value) is str else as_text(value)
    return None


def number(values: Mapping[str, Json], *keys: str) -> float | None:
    if values.keys().isdisjoint(keys):
        return None
    value = decoded(first(values, *keys))  # some senders write numbers as text
    return value if type(value) in (int, float) and 0 <= value < 1e12 else None


def count(values: Mapping[str, Json], *keys: str) -> int | None:
    value = number(values, *keys)
    return None if value is None else int(value)


def mapping(value: Json) -> dict[str, Json]:
    value = decoded(value) if isinstance(value, str) else value
    return value if isinstance(value, dict) else {}


def sequence(value: Json) -> list[Json]:
    value = decoded(value) if isinstance(value, str) else value
    return value if isinstance(value, list) else []


def settings(values: Mapping[str, Json], prefix: str = "") -> dict[str, Json]:
    """The model's settings that belong to the harness."""
    keys = _setting_keys(prefix)
    if values.keys().isdisjoint(keys):
        return {}
    return {name: value for key, name in keys.items() if (value := values.get(key)) is not None}


@lru_cache
def _setting_keys(prefix: str) -> dict[str, str]:
    return {prefix + name: name for name in _SETTINGS}


def mentions(attributes: Mapping[str, Json], word: str) -> bool:
    """Whether any key holds it: a quick way to pass over the spans of other senders."""
    return word in " ".join(attributes)


def under(attributes: Mapping[str, Json], *prefixes: str) -> dict[str, Json]:
    """The attributes that start with one of the prefixes, without it."""
    return {
        key.removeprefix(prefix): value
        for key, value in attributes.items()
        if key.startswith(prefixes)
        for prefix in prefixes
        if key.startswith(prefix)
    }


def unflattened(attributes: Mapping[str, Json], prefix: str) -> list[Json]:
    """The list that keys such as `prefix.0.role` spell, in the order of their numbers."""
    if not mentions(attributes, f"{prefix}."):
        return []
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
    kind = text(span.attributes, "error.type")
    if span.status_code != STATUS_ERROR and not kind:
        return None
    raised = [event.attributes for event in span.events if event.name == "exception"]
    message = (text(raised[-1], "exception.message") if raised else None) or span.status_message
    message = message.partition("Traceback (most recent call last)")[0].strip()
    if inside_repr := re.fullmatch(r"\w+\((['\"])(.*)\1\)", message):
        message = inside_repr[2]
    if message in ("", kind) and shown_to_model not in (None, "", {}):
        return error_text(shown_to_model)
    return message or kind or "error"


def error_text(result: Json) -> str:
    only_error = isinstance(result, dict) and result.keys() == {"error"}
    return as_text(result["error"] if only_error else result)


@lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower()
