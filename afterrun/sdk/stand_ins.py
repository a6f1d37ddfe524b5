"""What stands in for objects, classes and plain functions while a tool's body has a dry run."""

import inspect
from contextlib import suppress
from typing import Any

from .trial import as_json
from .unknowns import SAME_DATA, TOKEN, Key, Record, Stuck, Unknown, Way, derived

MISSING: Any = object()
_CLOCKS = ("now", "utcnow", "today")


class NotKnown(Exception):
    """A value holds something that only running the real tool would show."""


class Shadow:
    """Stands in for an object or a module. It notes assignments, and does not make them."""

    def __init__(self, run: Any, copy: Any) -> None:
        vars(self).update(_run=run, _copy=copy, _assigned={})

    def __getattr__(self, name: str) -> Any:
        if name in self._assigned:
            return self._assigned[name]
        if name in ("model_dump", "dict") and not isinstance(self._copy.real, type):
            return lambda **_: {field: getattr(self, field) for field in fields_of(self._copy.real)}
        return self._run.attribute(self._copy, self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        found = inspect.getattr_static(type(self._copy.real), name, None)
        if isinstance(found, property):
            self._run.see(found.fset, (*self._copy.key, name))(self, value)
        else:
            self._assigned[name] = value

    def __getitem__(self, item: Any) -> Any:
        return self.__getattr__("__getitem__")(item)

    def __setitem__(self, item: Any, value: Any) -> None:
        self.__getattr__("__setitem__")(item, value)

    def __iter__(self) -> Any:
        return iter(self.__getattr__("__iter__")())

    def __deepcopy__(self, memo: object) -> Any:
        raise Stuck

    def __repr__(self) -> str:
        return str(self._run.way.value((*self._copy.key, "(text)"), "harmless"))


class Maker(Shadow):
    """Stands in for a dataclass or a pydantic model, whose arguments may still be unknown."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kind = self._copy.real
        if args:
            names = list(inspect.signature(kind.__init__).parameters)[1:]
            kwargs = dict(zip(names, args, strict=False)) | kwargs
        return Made(kind, kwargs, self._run)

    def __getitem__(self, item: Any) -> Any:
        return self

    def __getattr__(self, name: str) -> Any:
        if name != "model_validate":
            return super().__getattr__(name)
        return lambda data: derived(data, SAME_DATA) if type(data) is Unknown else self(**data)


class Made:
    """An object that the body made, as its class and its fields."""

    def __init__(self, kind: type, fields: dict[str, Any], run: Any) -> None:
        vars(self).update(_kind=kind, _fields=fields, _run=run)

    def __getattr__(self, name: str) -> Any:
        if name in self._fields:
            return self._fields[name]
        if name in ("model_dump", "dict"):
            return lambda **_: dict(self._fields)
        for table in ("__dataclass_fields__", "__pydantic_fields__"):
            default = getattr(getattr(self._kind, table, {}).get(name), "default", MISSING)
            if isinstance(default, str | int | float | None):
                return default
        return self._run.way.value(self._run.way.numbered(("made", name)), "outside")

    def __setattr__(self, name: str, value: Any) -> None:
        self._fields[name] = value

    def __repr__(self) -> str:
        return str(self.__getattr__("(text)"))


class Pure:
    """Stands in for a function or a class of Python's that only computes, such as `int`."""

    def __init__(self, way: Way, real: Any, key: Key) -> None:
        self._way, self._real, self._key = way, real, key

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._way.step()
        name = self._real.__name__
        unknown = next((arg for arg in args if type(arg) is Unknown), None)
        if unknown is None:
            return self._real(*args, **kwargs)
        return derived(unknown, SAME_DATA if name in ("str", "dict", "dumps") else f"({name})")

    def __getattr__(self, name: str) -> Any:
        found, key = getattr(self._real, name), (*self._key, name)
        if name in _CLOCKS:
            return self._way.value(key, "chance", found)
        return Pure(self._way, found, key) if callable(found) else found

    def __getitem__(self, item: Any) -> "Pure":
        return self

    def __or__(self, other: Any) -> Any:
        return _Either((self, other))


class _Either(tuple[Any, ...]):
    def __or__(self, other: Any) -> Any:
        return _Either((*self, other))


async def _gather(*awaitables: Any, **_: Any) -> list[Any]:
    return [await one for one in awaitables]


async def _to_thread(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


SUBSTITUTES: dict[tuple[str, Any], Any] = {
    ("dataclasses", "asdict"): lambda data: data.model_dump(),
    ("typing", "cast"): lambda _, value: value,
    ("asyncio", "gather"): _gather,
    ("asyncio", "to_thread"): _to_thread,
    ("asyncio", "wait_for"): lambda awaitable, timeout: awaitable,
}
"""Functions of Python's that only pass values on, by package and name."""


def is_instance(value: Any, kinds: Any) -> Any:
    """Do what `isinstance` does, for stand-ins."""
    if type(value) is Unknown:
        return derived(value, f"(is a {_name_of(kinds)})")
    if isinstance(kinds, tuple):
        return any(is_instance(value, kind) for kind in kinds)
    if type(kinds) is Unknown:
        return derived(kinds, f"(has {type(value).__name__})")
    kind = type(value)
    kind = value._kind if kind is Made else type(value._copy.real) if kind is Shadow else kind
    return issubclass(kind, _real_class(kinds))


def _real_class(kind: Any) -> Any:
    return kind._real if type(kind) is Pure else kind._copy.real if type(kind) is Maker else kind


def _name_of(kinds: Any) -> str:
    return " ".join(map(_name_of, kinds)) if isinstance(kinds, tuple) else str(_real_class(kinds))


def fields_of(value: Any) -> dict[str, Any]:
    """Return an object's own attributes, without running any of its code."""
    found = {}
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items():
            if inspect.ismemberdescriptor(slot):
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    found |= (found.get("__pydantic_extra__") or {}) | (found.get("__pydantic_private__") or {})
    return {name: field for name, field in found.items() if not name.startswith("__")}


def as_real(value: Any, originals: dict[int, Any]) -> Any:
    """Return the real value for one from a dry run, or raise NotKnown.

    `originals` holds the real containers, by the id of their copies.
    """
    kind = type(value)
    if id(value) in originals:
        return originals[id(value)]
    if kind is Shadow:
        return value._copy.real
    if kind is Made:
        fields = as_real(value._fields, originals)
        try:
            return value._kind(**fields)
        except Exception as error:
            raise NotKnown from error
    if isinstance(value, str):
        if kind is Unknown or TOKEN.search(value):
            raise NotKnown
        return value
    if isinstance(value, dict):
        items = {as_real(k, originals): as_real(v, originals) for k, v in value.items()}
        return Record(items) if kind is Record else items
    if kind in (list, tuple, set, frozenset):
        return kind(as_real(item, originals) for item in value)
    if isinstance(value, Pure | Maker) or callable(value):
        raise NotKnown
    return value


def as_pattern(value: Any, depth: int = 0) -> Any:
    """Return a value from a dry run as JSON, with a token for each part that is unknown."""
    kind = type(value)
    if depth > 20 or isinstance(value, Pure | Maker):
        return None
    if kind is Unknown:
        return str(value)
    if kind in (Made, Shadow):
        value = value.model_dump()
    if isinstance(value, dict):
        return {str(name): as_pattern(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_pattern(item, depth + 1) for item in value]
    return as_json(value)
