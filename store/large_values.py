"""Refuses the parts of a query that turn a few characters into a value of any size.

DuckDB makes a single value outside its memory limit, and cannot be interrupted meanwhile.
"""

import math
import re

from afterrun.errors import AfterrunError
from afterrun.model.values import Json

MAX_WIDTH = 999
MAX_ARRAY = 4096

_REFUSED = {
    **dict.fromkeys(("range", "generate_series"), "Use it after FROM"),
    "repeat": "Use bar() or lpad()",
    **dict.fromkeys(("list_resize", "array_resize"), "Use a slice"),
    **dict.fromkeys(("bitstring", "bitstring_agg"), "Use a list"),
}
# A width or a precision that has four digits, or that comes from an argument.
_WIDE_FIELD = re.compile(r"%[-+ #,_'$.\d]*?(\*|\d{4})|\{[^{}]*(\{|\d{4})")


def check_expression(node: dict[str, Json]) -> None:
    """For a node of the tree that json_serialize_sql gives."""
    name = node.get("function_name", "").lower()
    arguments = [argument["expression"] for argument in node.get("arguments") or []]
    if name in _REFUSED:
        raise _too_large(f"{name}()", _REFUSED[name])
    if name in ("lpad", "rpad") and len(arguments) > 1 and _number(arguments[-2]) > MAX_WIDTH:
        raise _too_large(f"{name}()", f"Write its width as a number up to {MAX_WIDTH}")
    if name in ("printf", "format") and arguments:
        # In `column.printf(...)` the column is the format.
        template = None if node.get("schema") else _literal(arguments[0])
        if template is None or _WIDE_FIELD.search(template):
            raise _too_large(f"{name}()", f"Write its format out, with widths up to {MAX_WIDTH}")
    if node.get("class") == "TYPE" and _elements(node) > MAX_ARRAY:
        raise _too_large("an array type", f"Use a list, or up to {MAX_ARRAY:,} elements")


def _elements(kind: dict[str, Json]) -> float:
    children = kind.get("children") or []
    if kind.get("type_name", "").lower() == "array" and len(children) == 2:
        return _elements(children[0]) * _number(children[1])
    return max(map(_elements, children), default=1)


def _literal(node: dict[str, Json]) -> str | None:
    text: str | None = node.get("literal", {}).get("text")
    return text


def _number(node: dict[str, Json]) -> float:
    text = _literal(node) or ""
    return float(text) if text.isascii() and text.isdecimal() else math.inf


def _too_large(what: str, advice: str) -> AfterrunError:
    return AfterrunError(f"{what} could make a value too large for the store's memory. {advice}.")
