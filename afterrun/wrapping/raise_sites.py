"""Reads, without running it, which exceptions a tool's source can raise."""

import ast
import builtins
import inspect
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from afterrun.errors import is_library
from afterrun.wrapping.annotations import names_seen_by

UNKNOWN: Any = object()
_MOST_CALLS_DEEP = 5

Names = dict[str, Any]


@dataclass
class Site:
    """A `raise` statement. An argument that only running the tool would tell is UNKNOWN."""

    kind: type[Exception]
    args: list[Any]
    kwargs: dict[str, Any]
    words: list[str]
    """The text that is written out in it."""


def raise_sites(function: Any, arguments: Names, callers: tuple[object, ...] = ()) -> list[Site]:
    """Those in the function, and those that it lets out of the project's functions it calls."""
    if inspect.ismethod(function):
        arguments, function = {"self": function.__self__} | arguments, function.__func__
    code = getattr(function, "__code__", None)
    if code is None or (callers and is_library(code.co_filename)) or _is_our_wrapper(function):
        inner = getattr(function, "__wrapped__", None) or getattr(function, "func", None)
        return raise_sites(inner, arguments, callers) if inspect.isroutine(inner) else []
    if code in callers or len(callers) > _MOST_CALLS_DEEP:
        return []
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return []
    assigned = dict.fromkeys((*code.co_varnames, *code.co_cellvars), UNKNOWN)
    names = vars(builtins) | names_seen_by(function) | assigned | arguments
    body = getattr(tree.body[0], "body", tree.body)
    return list(_Reader(names, (*callers, code)).sites_in(body))


def _is_our_wrapper(function: Any) -> bool:
    return str(function.__globals__.get("__name__")).startswith("afterrun.wrapping.")


@dataclass
class _Reader:
    names: Names
    callers: tuple[object, ...]

    def sites_in(self, nodes: list[Any]) -> Iterator[Site]:
        for node in nodes:
            if isinstance(node, ast.Try):
                caught = tuple(kind for handler in node.handlers for kind in self._caught(handler))
                yield from (s for s in self.sites_in(node.body) if not issubclass(s.kind, caught))
                yield from self.sites_in([*node.handlers, *node.orelse, *node.finalbody])
                continue
            if isinstance(node, ast.Raise) and node.exc and (site := self._site(node.exc)):
                yield site
            elif isinstance(node, ast.Call):
                yield from self._sites_behind(node)
            yield from self.sites_in(list(ast.iter_child_nodes(node)))

    def _caught(self, handler: ast.ExceptHandler) -> list[type]:
        if any(isinstance(node, ast.Raise) and not node.exc for node in ast.walk(handler)):
            return []
        if handler.type is None:
            return [Exception]
        named = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
        return [kind for kind in map(self._value, named) if isinstance(kind, type)]

    def _site(self, raised: ast.expr) -> Site | None:
        call = raised if isinstance(raised, ast.Call) else ast.Call(raised, [], [])
        kind = self._value(call.func)
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            return None
        constants = [node.value for node in ast.walk(call) if isinstance(node, ast.Constant)]
        return Site(kind, *self._arguments(call), [c for c in constants if isinstance(c, str)])

    def _sites_behind(self, call: ast.Call) -> list[Site]:
        function = self._value(call.func)
        if not callable(function) or isinstance(function, type):
            return []
        args, kwargs = self._arguments(call)
        try:
            passed = inspect.signature(function).bind_partial(*args, **kwargs).arguments
        except (TypeError, ValueError):
            passed = {}
        if any(isinstance(argument, ast.Starred) for argument in call.args):
            # A decorator, which hands the tool's arguments on.
            passed = {name: self.names.get(name, UNKNOWN) for name in _parameters_of(function)}
        return raise_sites(function, passed, self.callers)

    def _arguments(self, call: ast.Call) -> tuple[list[Any], Names]:
        named = {word.arg: self._value(word.value) for word in call.keywords if word.arg}
        return list(map(self._value, call.args)), named

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.names.get(name, UNKNOWN)
            case ast.Attribute(owner, name):
                return _attribute(self._value(owner), name)
            case ast.FormattedValue(inner, conversion, None):
                value = self._value(inner)
                if isinstance(value, str | int | float):
                    return repr(value) if conversion == ord("r") else str(value)
            case ast.JoinedStr(parts):
                texts = list(map(self._value, parts))
                return UNKNOWN if UNKNOWN in texts else "".join(texts)
        return UNKNOWN


def _parameters_of(function: Any) -> tuple[str, ...]:
    code = getattr(function, "__code__", None)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()


def _attribute(owner: Any, name: str) -> Any:
    """Runs no property, since that could be the very code that a trial must not run."""
    found = inspect.getattr_static(owner, name, UNKNOWN)
    is_safe = inspect.isfunction(found) or inspect.ismemberdescriptor(found)
    if is_safe or isinstance(found, staticmethod | classmethod):
        return getattr(owner, name, UNKNOWN)
    return found
