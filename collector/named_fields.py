"""The fields that the user wants redacted, told apart from messages' own keys of the same name."""

import re
from collections.abc import Iterator, Sequence

from afterrun.collector.attributes import snake_case
from afterrun.collector.dialects import DIALECTS
from afterrun.collector.parts import unwrapped
from afterrun.model.spans import Attributes
from afterrun.model.values import Json, as_text, leaves

# Redacting a customer's `name` must not rename the tools.
_PROTOCOL_KEYS = {"name", "id", "type", "role", "content", "text", "description", "title", "input"}
_PROTOCOL_MARKS = {
    *("arguments", "args", "parameters", "input_schema", "inputSchema", "parameters_json_schema"),
    *("parts", "tool_calls", "tool_call_id", "toolUseId", "response", "answered"),
}
_PROTOCOL_TYPES = ("text", "function", "tool_call", "tool_call_response", "tool_use", "tool_result")
_PROTOCOL_ROLES = ("system", "user", "assistant", "tool")
_CONVENTIONS = (
    *(prefix for dialect in DIALECTS for prefix in dialect.prefixes),
    *("service.", "telemetry.", "otel.", "event.", "exception.", "error."),
)
_METADATA = tuple(key for dialect in DIALECTS for key in dialect.metadata)
_QUOTED_PAIR = re.compile(r"""(\w{1,64})\\*['"]?\s?[:=]\s?\\*(['"])(.{1,500}?)\\*\2""")


class NamedFields:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = set(map(snake_case, names))

    def __bool__(self) -> bool:
        return bool(self._names)

    def names_attribute(self, key: str) -> bool:
        is_own = not key.startswith(_CONVENTIONS) or key.startswith(_METADATA)
        by_last_part = is_own and snake_case(key.rpartition(".")[2]) in self._names
        return by_last_part or snake_case(key) in self._names

    def keys_in(self, fields: dict[str, Json]) -> set[str]:
        keys = {key for key in fields if snake_case(key) in self._names} if self._names else set()
        if keys and _is_protocol(fields):
            keys -= _PROTOCOL_KEYS
        return {key for key in keys if not _is_schema(fields[key])}

    def values_in_attributes(self, attributes: Attributes) -> Iterator[str]:
        for key, value in attributes.items():
            yield from _texts(value) if self.names_attribute(key) else self.values_in(value)

    def values_in(self, value: Json) -> Iterator[str]:
        parsed = unwrapped(value) if self._names else None
        if isinstance(parsed, dict):
            named = self.keys_in(parsed)
            for key, item in parsed.items():
                yield from _texts(item) if key in named else self.values_in(item)
        elif isinstance(parsed, list):
            for item in parsed:
                yield from self.values_in(item)
        elif isinstance(parsed, str):  # cut JSON, or a repr inside prose
            for name, _, found in _QUOTED_PAIR.findall(parsed):
                if snake_case(name) in self._names - _PROTOCOL_KEYS:
                    yield found


def _texts(value: Json) -> Iterator[str]:
    return (as_text(leaf) for leaf in leaves(value) if not isinstance(leaf, bool | None))


def _is_protocol(fields: dict[str, Json]) -> bool:
    is_message = fields.get("role") in _PROTOCOL_ROLES and "content" in fields
    return (
        is_message
        or fields.get("type") in _PROTOCOL_TYPES
        or not _PROTOCOL_MARKS.isdisjoint(fields)
    )


def _is_schema(value: Json) -> bool:
    """A tool's definition describes its `address`, and holds none."""
    types = ("string", "integer", "number", "boolean", "object", "array")
    return isinstance(value, dict) and (
        value.get("type") in types or "anyOf" in value or "$ref" in value
    )
