"""The types of columns, and a cell's way between a tool's reply and the plain value that is held.

A held value is JSON: an exact number is a float, and a date or a time is text.
"""

import datetime as dt
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from afterrun.model.values import Json, decoded, dump_json, encodable
from afterrun.replay.simulators.sql.settings import Cells
from afterrun.replay.simulators.text.reprs import Wrapped

Kind = Literal["integer", "real", "decimal", "text", "boolean", "date", "time", "json", "uuid", ""]

UNKNOWN: Json = object()
"""Stands for a cell whose value the reply does not show."""

_KINDS: dict[Kind, str] = {
    "boolean": "BOOL",
    "integer": r"\b(?:U?(?:TINY|SMALL|MEDIUM|BIG)?(?:INT(?:EGER|\d)?|SERIAL))\b",
    "text": "CHAR|CLOB|TEXT|STRING|ENUM",
    "real": "REAL|FLOA|DOUB",
    "decimal": "DECIMAL|NUMERIC|NUMBER",
    "time": "TIMESTAMP|DATETIME",
    "date": "DATE",
    "json": "JSON",
    "uuid": "UUID",
}
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")
_FRACTION = re.compile(r"-?(?:0|[1-9]\d{0,14})\.\d{1,20}")
_DIGITS = re.compile(r"-?\d{1,60}(?:\.\d{1,60})?(?:E-\d\d?)?")
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d[\d:.]*(?:Z|[-+][\d:]+)?)?")
_TRUTHS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_MIN_CUT_LENGTH = 80


@dataclass(frozen=True)
class Type:
    kind: Kind = ""
    places: int | None = None
    """How many digits an exact number has after its point, if that is known."""
    is_big: bool = False
    """Whether it is a 64-bit integer, which some drivers give as text."""

    @property
    def is_number(self) -> bool:
        return self.kind in ("integer", "real", "decimal")


def type_of(declared: str) -> Type:
    name = declared.upper()
    if "[" in name or "ARRAY" in name:
        return Type("json")
    kind: Kind = next((kind for kind, words in _KINDS.items() if re.search(words, name)), "")
    places = re.search(r"\(\d+(?:, *(\d\d?))?\)", name) if kind == "decimal" else None
    return Type(kind, int(places[1] or 0) if places else None, "BIG" in name)


def declared_for(shown: Any, form: str, dialect: str) -> str:
    """Return the type that a cell of a reply suggests. Only Python's values tell their types."""
    is_text = form == "text"
    if isinstance(shown, str) and form != "python":
        if is_text and _INTEGER.fullmatch(shown):
            return "INTEGER"
        if _FRACTION.fullmatch(shown) and (is_text or dialect != "sqlite"):
            is_real = dialect == "sqlite" and repr(float(shown)) == shown
            return "REAL" if is_real else declared_for(Decimal(shown), form, dialect)
        if dialect != "sqlite" and (found := _MOMENT.fullmatch(shown)):
            return "TIMESTAMP" if found[1] else "DATE"
        return "TEXT"
    if isinstance(shown, Decimal):
        return f"DECIMAL(38, {len(str(shown).partition('.')[2])})"
    if isinstance(shown, Wrapped):
        return "UUID" * (shown.name == "UUID")
    names = {bool: "BOOLEAN", int: "INTEGER", float: "REAL", dict: "JSON", list: "JSON"}
    return (names | {str: "TEXT", dt.date: "DATE", dt.datetime: "TIMESTAMP"}).get(type(shown), "")


def held(shown: Any, type_: Type, cells: Cells, is_text: bool) -> Json:
    """Return the value that a cell of a reply stands for, or UNKNOWN."""
    if isinstance(shown, str):
        return _from_text(shown, type_, cells, is_text)
    if isinstance(shown, Decimal | float):
        is_plain = math.isfinite(shown) and Decimal(repr(float(shown))) == Decimal(str(shown))
        return float(shown) if is_plain else UNKNOWN
    if isinstance(shown, dt.date):
        return str(shown)
    if isinstance(shown, Wrapped):
        return shown.value if shown.name == "UUID" and isinstance(shown.value, str) else UNKNOWN
    if isinstance(shown, dict | list):
        with suppress(TypeError, ValueError):
            return decoded(dump_json(shown))
    if isinstance(shown, int):
        return shown if abs(shown) < 2**63 else UNKNOWN
    return None if shown is None else UNKNOWN


def _from_text(shown: str, type_: Type, cells: Cells, is_text: bool) -> Json:
    if is_text and shown == cells.none:
        return None
    if len(shown) >= _MIN_CUT_LENGTH and shown.endswith(("...", "…")):
        return UNKNOWN
    if type_.is_number or (is_text and not type_.kind):
        if _INTEGER.fullmatch(shown):
            return int(shown)
        if _FRACTION.fullmatch(shown):
            return float(shown)
        if is_text and type_.is_number:
            return UNKNOWN
    if is_text and type_.kind == "boolean":
        return _TRUTHS.get(shown.lower(), UNKNOWN)
    return encodable(shown)


def shown_as(value: Json, type_: Type, cells: Cells, form: str) -> Any:
    """Return a held value as a reply shows it. `form` is `json`, `python` or `text`."""
    if value is None:
        return ("NULL" if cells.none is None else cells.none) if form == "text" else None
    if isinstance(value, int | float) and type_.kind == "decimal":
        digits = repr(value) if type_.places is None else f"{value:.{type_.places}f}"
        if form == "python":
            return Decimal(digits)
        return digits if form == "text" or cells.quoted.get("decimal") else float(digits)
    if form == "text":
        if isinstance(value, bool):
            return (cells.booleans or ("True", "False"))[not value]
        return dump_json(value) if isinstance(value, dict | list) else str(value)
    if form == "json":
        return str(value) if type_.is_big and cells.quoted.get("bigint") else value
    if isinstance(value, str) and type_.kind == "decimal" and _DIGITS.fullmatch(value):
        return Decimal(value)
    if isinstance(value, str) and type_.kind in ("date", "time"):
        with suppress(ValueError):
            return (dt.date if type_.kind == "date" else dt.datetime).fromisoformat(value)
    return Wrapped("UUID", value) if type_.kind == "uuid" else value


def moment(text: str) -> dt.datetime | None:
    """Return the time in UTC that a text spells. One with no zone is taken to be in UTC."""
    with suppress(ValueError, OverflowError):
        found = dt.datetime.fromisoformat(text)
        return found.astimezone(dt.UTC).replace(tzinfo=None) if found.tzinfo else found
    return None


def comparable(value: Json) -> Json:
    """Return a hashable value that is equal for values which a database would call equal."""
    if isinstance(value, float):
        return float(f"{value:.13g}")
    return dump_json(value) if isinstance(value, dict | list) else value
