"""JSON values: reading them from untrusted text, comparing them and addressing their parts.

Dotted paths whose keys may hold dots themselves, as file names and email addresses do.

Values as a person reads them, in a terminal or on a page.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

Json = Any
MAX_DEPTH = 150

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_JSON_STARTS = frozenset('{["-0123456789tfnNI \t\r\n')
_decode_strictly = msgspec.json.Decoder().decode
_encode = json.JSONEncoder(ensure_ascii=False).encode
_encode_tightly = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def parse_json(text: str, any_depth: bool = False) -> Json:
    """Raises ValueError. What comes back can be written again as valid JSON and UTF-8."""
    try:
        try:
            value = _decode_strictly(text)
        except ValueError:
            value = _decode_leniently(text)
    except RecursionError:
        raise ValueError(f"nested deeper than {MAX_DEPTH} levels") from None
    may_be_deep = len(text) > 2 * MAX_DEPTH and text.count("[") + text.count("{") > MAX_DEPTH
    if may_be_deep and not any_depth and is_too_deep(value):
        raise ValueError(f"nested deeper than {MAX_DEPTH} levels")
    return value


def _decode_leniently(text: str) -> Json:
    """Senders also write NaN, raw line breaks and half surrogate pairs."""
    value = _DECODER.decode(text)
    return _DECODER.decode(encodable(dump_json(value))) if _SURROGATE_ESCAPE.search(text) else value


def decoded(value: Json) -> Json:
    """The value that a string spells in JSON; anything else as it is."""
    if not isinstance(value, str) or value[:1] not in _JSON_STARTS:
        return value
    try:
        return parse_json(value)
    except ValueError:
        return value


def unfenced(text: str) -> str:
    """Without the Markdown fence that models put around JSON."""
    fenced = re.fullmatch(r"```\w*\n(.*)```", text.strip(), re.DOTALL)
    return (fenced[1] if fenced else text).strip()


def dump_json(value: Json) -> str:
    return _encode_tightly(value)


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else _encode(value)


def quoted(value: Json, width: int = 200) -> str:
    """A value as it appears inside a one-line message."""
    text = _encode(value)
    return text if len(text) <= width else f"{text[: width - 1]}…"


def encodable(text: str) -> str:
    """Replaces half surrogate pairs, which UTF-8 cannot hold."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def same(left: Json, right: Json) -> bool:
    """JSON equality: 1 equals 1.0, but unlike in Python it does not equal true."""
    if type(left) is str:
        return bool(left == right)
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(same, left, right))
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


def leaves(value: Json) -> Iterator[Json]:
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def named_leaves(value: Json, name: str = "") -> Iterator[tuple[str, Json]]:
    """Each leaf, with the nearest key that it stands under."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from named_leaves(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from named_leaves(item, name)
    else:
        yield name, value


def split_path(path: str | Sequence[str | int]) -> list[str]:
    """A path is dotted, or a list where keys hold dots."""
    return path.split(".") if isinstance(path, str) else [str(part) for part in path]


def _finite(literal: str) -> float | str:
    number = float(literal)
    return number if math.isfinite(number) else literal


def is_too_deep(value: Json) -> bool:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, (dict, list))]:
        depth += 1
        level = [kid for item in level for kid in (item.values() if type(item) is dict else item)]
    return depth > MAX_DEPTH


_DECODER = json.JSONDecoder(parse_constant=str, parse_float=_finite, strict=False)


_LONGEST_KEY = 40  # in parts


def resolve_path(parts: Sequence[str], *trees: Json) -> list[str]:
    """Join the parts that spell one key of these trees. The longest key wins.

    `*` stands for any key. Parts that name nothing stay as they are.
    """
    resolved, level, at = [], list(trees), 0
    while at < len(parts):
        # A plain dict, since the state's own mappings raise for a key that was never seen.
        nodes = [
            dict(node) if isinstance(node, dict) else {str(n): v for n, v in enumerate(node)}
            for node in level
            if isinstance(node, dict | list)
        ]
        ends = range(min(len(parts), at + _LONGEST_KEY), at + 1, -1)
        end = next((e for e in ends if any(".".join(parts[at:e]) in n for n in nodes)), at + 1)
        key, at = ".".join(parts[at:end]), end
        resolved.append(key)
        if key == "*":
            level = [value for node in nodes for value in node.values()]
        else:
            level = [node[key] for node in nodes if key in node]
    return resolved


# Control codes, and the marks that reorder text on screen.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def one_line(text: str, width: int = 10_000) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else f"{text[: width - 1]}…"


def short_id(whole: str) -> str:
    """Only a random id can be told by its start: not a name, nor 64 bits padded with zeros."""
    return whole[:12] if re.fullmatch("(?!0000)[0-9a-f]{32}", whole) else one_line(whole)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
