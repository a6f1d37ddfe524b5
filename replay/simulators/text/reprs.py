"""Reads the `repr` of a Python value without running anything.

`read_repr` gives a value whose own `repr` is the same text. `as_plain` and `as_typed` go between
such values and JSON.
"""

import ast
import datetime as dt
import math
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from afterrun.model.values import Json, encodable

MAX_LENGTH = 1_000_000
MAX_NESTING = 40

_TOKEN = re.compile(
    r"""\s*+(b?'(?:[^'\\\n]++|\\.)*+'|b?"(?:[^"\\\n]++|\\.)*+"|"""
    r"-?\d++(?:\.\d*+)?(?:e[-+]?\d++)?|[^\W\d][\w.]*+|\S)"
)
_CONSTANTS = {"None": None, "True": True, "False": False}
_CLOCKS: dict[str, Any] = {"datetime": dt.datetime, "date": dt.date, "time": dt.time}
_MAKERS: dict[str, Callable[..., Any]] = {f"datetime.{name}": one for name, one in _CLOCKS.items()}
_MAKERS |= {"datetime.timedelta": dt.timedelta, "datetime.timezone": dt.timezone}


@dataclass(frozen=True)
class Instance:
    """A dataclass, a model or a named tuple. With no name, it is the `str` of a pydantic model."""

    name: str
    fields: dict[str, Any]

    def __repr__(self) -> str:
        pairs = [f"{name}={value!r}" for name, value in self.fields.items()]
        return f"{self.name}({', '.join(pairs)})" if self.name else " ".join(pairs)


@dataclass(frozen=True)
class Wrapped:
    """One value in a constructor's call, such as `UUID('...')`."""

    name: str
    value: Any

    def __repr__(self) -> str:
        return f"{self.name}({self.value!r})"


@dataclass(frozen=True)
class Member:
    """A member of an enumeration, such as `<Status.OPEN: 'open'>`."""

    name: str
    value: Any

    def __repr__(self) -> str:
        return f"<{self.name}: {self.value!r}>"


class _Utc(dt.tzinfo):
    """UTC, as one library or another spells it."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def utcoffset(self, _: dt.datetime | None) -> dt.timedelta:
        return dt.timedelta()

    def dst(self, _: dt.datetime | None) -> None:
        return None

    def tzname(self, _: dt.datetime | None) -> str:
        return "UTC"

    def __repr__(self) -> str:
        return self._spelling


_ZONES = ("TzInfo(UTC)", "TzInfo(0)", "tzutc()", "<UTC>", "zoneinfo.ZoneInfo(key='UTC')")


def read_repr(text: str) -> Any:
    """Return the value that a text is the `repr` of, or raise ValueError."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it is longer than {MAX_LENGTH:,} characters")
    try:
        return _Reader(text).whole()
    except (TypeError, SyntaxError, ArithmeticError) as error:
        raise ValueError(f"it is not a Python value: {error}") from None


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self._at = text.rstrip(), 0

    def whole(self) -> Any:
        if re.match(r"\w++=", self._text):
            fields = {}
            while self._at < len(self._text):
                name = self._next()
                self._expect("=")
                fields[name] = self._value(1)
            return Instance("", fields)
        value = self._value(0)
        self._expect("")
        return value

    def _next(self) -> str:
        found = _TOKEN.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[1] if found else ""

    def _takes(self, text: str) -> bool:
        at = self._at
        if self._next() != text:
            self._at = at
            return False
        return True

    def _expect(self, text: str) -> None:
        if not self._takes(text):
            raise ValueError(f"it is not a Python value from character {self._at} on")

    def _items(self, end: str, read: Callable[[], Any]) -> list[Any]:
        items = []
        while not self._takes(end):
            items.append(read())
            if not self._takes(","):
                self._expect(end)
                break
        return items

    def _value(self, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ValueError(f"it is nested deeper than {MAX_NESTING} levels")
        for zone in _ZONES:
            if self._text.startswith(zone, self._at):
                self._at += len(zone)
                return _Utc(zone)
        token = self._next()
        if token in ("[", "("):
            items = self._items("]" if token == "[" else ")", lambda: self._value(depth + 1))
            return items if token == "[" else tuple(items)
        if token == "{":
            return dict(self._items("}", lambda: self._entry(depth + 1)))
        if token == "<":
            name = self._next()
            self._expect(":")
            member = Member(name, self._value(depth + 1))
            self._expect(">")
            return member
        if len(token) > 1 and token[-1] in "'\"":
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(token) if "\\" in token or token[0] == "b" else token[1:-1]
        if token.lstrip("-")[:1].isdigit():
            return int(token) if token.lstrip("-").isdigit() else float(token)
        if token in _CONSTANTS:
            return _CONSTANTS[token]
        return dt.UTC if token == "datetime.timezone.utc" else self._call(token, depth + 1)

    def _entry(self, depth: int) -> tuple[Any, Any]:
        key = self._value(depth)
        self._expect(":")
        return key, self._value(depth)

    def _argument(self, depth: int) -> tuple[str, Any]:
        at, name = self._at, self._next()
        if not (name.isidentifier() and self._takes("=")):
            self._at, name = at, ""
        return name, self._value(depth)

    def _call(self, name: str, depth: int) -> Any:
        if not name.replace(".", "").isidentifier():
            raise ValueError(f"it is not a Python value from character {self._at} on")
        self._expect("(")
        given = self._items(")", lambda: self._argument(depth))
        plain, named = [v for k, v in given if not k], {k: v for k, v in given if k}
        if name in _MAKERS:
            return _MAKERS[name](*plain, **named)
        if not plain:
            return Instance(name, named)
        if len(plain) > 1 or named:
            raise ValueError(f"the arguments of {name} have no names")
        is_decimal = name == "Decimal" and isinstance(plain[0], str)
        return Decimal(plain[0]) if is_decimal else Wrapped(name, plain[0])


def as_plain(value: Any, note: Callable[[str, str], object] | None = None, path: str = "") -> Json:
    """Return a value as JSON, or raise ValueError. `note` gets each path whose type JSON lacks.

    In a path, `*` stands for any item of a list.
    """

    def inner(item: Any, step: str) -> Json:
        return as_plain(item, note, _joined(path, step))

    kind, plain = "", value
    if isinstance(value, Instance):
        kind, plain = (
            f"{value.name or 'str'}(**)",
            {k: inner(v, k) for k, v in value.fields.items()},
        )
    elif isinstance(value, Wrapped):
        kind, plain = f"{value.name}(*)", as_plain(value.value)
    elif isinstance(value, Member):
        kind, plain = f"<{value.name.rpartition('.')[0]}>", as_plain(value.value)
        if value.name.rpartition(".")[2] == plain != str(plain).upper():
            kind += " lower"
    elif isinstance(value, dict):
        plain = {str(k): inner(v, str(k)) for k, v in value.items()}
        kind = "numbered" if value and all(type(key) is int for key in value) else ""
    elif isinstance(value, list | tuple):
        kind, plain = "tuple" * isinstance(value, tuple), [inner(item, "*") for item in value]
    elif isinstance(value, dt.date | dt.time):
        zone = getattr(value, "tzinfo", None)
        kind = type(value).__name__ + (f" {zone!r}" if isinstance(zone, _Utc) else "")
        plain = value.isoformat()
    elif isinstance(value, Decimal):
        places = len(str(value).partition(".")[2])
        kind, plain = f"Decimal {places}", float(value)
    elif isinstance(value, str):
        plain = encodable(value)
    elif not isinstance(value, int | float | None):
        raise ValueError(f"JSON has no form for {type(value).__name__}")
    if isinstance(plain, float) and not math.isfinite(plain):
        raise ValueError("JSON has no form for a number that is not finite")
    if kind and note:
        note(path, kind)
    return plain


def as_typed(value: Json, types: Mapping[str, str], path: str = "") -> Any:
    """Undo `as_plain`. A value that does not fit the type of its path stays as it is."""
    kind = types.get(path, "")
    if isinstance(value, list):
        items = [as_typed(item, types, _joined(path, "*")) for item in value]
        return tuple(items) if kind == "tuple" else items
    if isinstance(value, dict):
        fields = {k: as_typed(v, types, _joined(path, k)) for k, v in value.items()}
        if kind.endswith("(**)"):
            return Instance("" if kind == "str(**)" else kind.removesuffix("(**)"), fields)
        is_numbered = kind == "numbered" and all(key.isdecimal() for key in fields)
        return {int(key): item for key, item in fields.items()} if is_numbered else fields
    if kind and value is not None:
        with suppress(ValueError, TypeError, ArithmeticError):
            return _scalar(value, kind)
    return value


def _scalar(value: Json, kind: str) -> Any:
    name, _, detail = kind.partition(" ")
    if name.endswith("(*)"):
        return Wrapped(name.removesuffix("(*)"), value)
    if name.startswith("<"):
        label = re.sub(r"\W", "_", str(value))
        return Member(f"{name[1:-1]}.{label if detail else label.upper()}", value)
    if name == "Decimal":
        return Decimal(f"{float(value):.{int(detail[:2])}f}" if detail else str(value))
    if name == "float" and type(value) is int:
        return float(value)
    if name in _CLOCKS:
        moment = _CLOCKS[name].fromisoformat(value)
        return moment.replace(tzinfo=_Utc(detail)) if detail else moment
    return value


def _joined(path: str, step: str) -> str:
    return f"{path}.{step}" if path else step
