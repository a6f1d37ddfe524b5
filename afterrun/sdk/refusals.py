"""Turns an environment's refusal into the exception that the real tool raises.

That is what the agent's code catches. Its class is read from the tool's source, without running it,
and is made a `ToolError` too.
"""

import ast
import builtins
import inspect
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from .functions import Tool, is_library, names_seen_by
from .trial import ToolError

_UNKNOWN: Any = object()
_MOST_CALLS_DEEP = 5

_Names = dict[str, Any]


@dataclass
class _RaiseSite:
    """A `raise` statement. An argument that only running the tool would show is _UNKNOWN."""

    kind: type[Exception]
    args: list[Any]
    kwargs: dict[str, Any]
    words: list[str]
    """The string literals in the statement."""


class UntypedRefusal(ToolError):
    """A refusal from a tool whose exception class is not known.

    The agent cannot be expected to catch it.
    """

    tool: str

    @property
    def advice(self) -> str:
        return (
            f"{self.tool} refused ({self}), and its source does not tell which exception that is. "
            "Name it with @afterrun.tool(raises=...)."
        )


def exception_for(tool: Tool, name: str, arguments: dict[str, Any], words: str) -> Exception:
    """Return the exception that the real tool would raise to refuse with these words."""
    if isinstance(tool.raises, type):
        sites = [
            s for s in _raise_sites(tool.function, arguments) if issubclass(s.kind, tool.raises)
        ]
        sites = sites or [_RaiseSite(tool.raises, [_UNKNOWN], {}, [])]
    elif tool.raises:
        return _as_tool_error(tool.raises(words))
    else:
        sites = _raise_sites(tool.function, arguments)
    if not sites:
        untyped = UntypedRefusal(words)
        untyped.tool = name
        return untyped
    site = max(sites, key=lambda site: _match_score(site, words))
    if (exact := _as_written(site, words)) is not None:
        return _as_tool_error(exact)
    return _as_tool_error(_with_message(site, words), words)


def _match_score(site: _RaiseSite, words: str) -> tuple[int, float]:
    """Score how well a site fits a refusal's words.

    The best fit is its exact message, then its class's name, then all of its literals, and last the
    similarity of the texts.
    """
    if (exact := _as_written(site, words)) is not None:
        return 3, len(str(exact))
    if site.kind.__name__ in words:
        return 2, len(site.kind.__name__)
    written = "".join(site.words)
    if all(piece in words for piece in site.words):
        return 1, len(written)
    return 0, SequenceMatcher(None, written, words).ratio()


def _as_written(site: _RaiseSite, words: str) -> Exception | None:
    """Return the exception exactly as this site makes it, if the refusal repeats its message.

    A trace may hold the message inside a framework's own words, which the framework will add again.
    """
    if any(value is _UNKNOWN for value in (*site.args, *site.kwargs.values())):
        return None
    with suppress(Exception):  # the user's constructor may raise
        error = site.kind(*site.args, **site.kwargs)
        if str(error) == words or (" " in str(error) and str(error) in words):
            return error
    return None


def _with_message(site: _RaiseSite, words: str) -> Exception:
    """Return the site's exception, with the refusal's words in place of its texts and unknowns."""

    def filled(value: Any) -> Any:
        return words if value is _UNKNOWN or (type(value) is str and value in site.words) else value

    with suppress(Exception):
        return site.kind(*map(filled, site.args), **{k: filled(v) for k, v in site.kwargs.items()})
    error = site.kind.__new__(site.kind)
    error.args = (words,)
    return error


def _as_tool_error(error: Exception, words: str | None = None) -> Exception:
    """Return a copy of the exception that is also a ToolError, and whose text is `words`."""
    try:
        kind = _with_tool_error(type(error))
        both = kind.__new__(kind, *error.args)
    except TypeError:  # a class that cannot be subclassed
        return error
    both.args = error.args
    vars(both).update(vars(error), _afterrun_words=words or str(error))
    return both


def _with_tool_error(kind: type[Exception]) -> type[Exception]:
    if issubclass(ToolError, kind):
        kind = ToolError
    bases = (kind,) if issubclass(kind, ToolError) else (kind, ToolError)
    members = {"__module__": kind.__module__, "__str__": lambda self: self._afterrun_words}
    return type(kind.__name__, bases, members)


def _raise_sites(
    function: Any, arguments: _Names, callers: tuple[object, ...] = ()
) -> list[_RaiseSite]:
    """Return where a function raises, including inside the project's functions that it calls."""
    if inspect.ismethod(function):
        arguments, function = {"self": function.__self__} | arguments, function.__func__
    code = getattr(function, "__code__", None)
    if code is None or (callers and is_library(code.co_filename)) or _is_our_wrapper(function):
        inner = getattr(function, "__wrapped__", None) or getattr(function, "func", None)
        return _raise_sites(inner, arguments, callers) if inspect.isroutine(inner) else []
    if code in callers or len(callers) > _MOST_CALLS_DEEP:
        return []
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return []
    assigned = dict.fromkeys((*code.co_varnames, *code.co_cellvars), _UNKNOWN)
    names = vars(builtins) | names_seen_by(function) | assigned | arguments
    body = getattr(tree.body[0], "body", tree.body)
    return list(_RaiseFinder(names, (*callers, code)).sites_in(body))


def _is_our_wrapper(function: Any) -> bool:
    return str(function.__globals__.get("__name__")).startswith(f"{__package__}.")


@dataclass
class _RaiseFinder:
    """Finds the `raise` statements in a function's syntax tree whose exceptions escape it."""

    names: _Names
    callers: tuple[object, ...]

    def sites_in(self, nodes: list[Any]) -> Iterator[_RaiseSite]:
        for node in nodes:
            if isinstance(node, ast.Try):
                caught = tuple(kind for handler in node.handlers for kind in self._caught(handler))
                yield from (s for s in self.sites_in(node.body) if not issubclass(s.kind, caught))
                yield from self.sites_in([*node.handlers, *node.orelse, *node.finalbody])
                continue
            if isinstance(node, ast.Raise) and node.exc and (site := self._site(node.exc)):
                yield site
            elif isinstance(node, ast.Call):
                yield from self._sites_in_callee(node)
            yield from self.sites_in(list(ast.iter_child_nodes(node)))

    def _caught(self, handler: ast.ExceptHandler) -> list[type]:
        if any(isinstance(node, ast.Raise) and not node.exc for node in ast.walk(handler)):
            return []
        if handler.type is None:
            return [Exception]
        named = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
        return [kind for kind in map(self._value, named) if isinstance(kind, type)]

    def _site(self, raised: ast.expr) -> _RaiseSite | None:
        call = raised if isinstance(raised, ast.Call) else ast.Call(raised, [], [])
        kind = self._value(call.func)
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            return None
        constants = [node.value for node in ast.walk(call) if isinstance(node, ast.Constant)]
        return _RaiseSite(
            kind, *self._arguments(call), [c for c in constants if isinstance(c, str)]
        )

    def _sites_in_callee(self, call: ast.Call) -> list[_RaiseSite]:
        function = self._value(call.func)
        if not callable(function) or isinstance(function, type):
            return []
        args, kwargs = self._arguments(call)
        try:
            passed = inspect.signature(function).bind_partial(*args, **kwargs).arguments
        except (TypeError, ValueError):
            passed = {}
        if any(isinstance(argument, ast.Starred) for argument in call.args):
            # The caller is a decorator, which passes the tool's arguments on.
            passed = {name: self.names.get(name, _UNKNOWN) for name in _parameters_of(function)}
        return _raise_sites(function, passed, self.callers)

    def _arguments(self, call: ast.Call) -> tuple[list[Any], _Names]:
        named = {word.arg: self._value(word.value) for word in call.keywords if word.arg}
        return list(map(self._value, call.args)), named

    def _value(self, node: ast.expr) -> Any:
        """Return an expression's value if it is known without running code, or else _UNKNOWN."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.names.get(name, _UNKNOWN)
            case ast.Attribute(owner, name):
                return _attribute(self._value(owner), name)
            case ast.FormattedValue(inner, conversion, None):
                value = self._value(inner)
                if isinstance(value, str | int | float):
                    return repr(value) if conversion == ord("r") else str(value)
            case ast.JoinedStr(parts):
                texts = list(map(self._value, parts))
                return _UNKNOWN if _UNKNOWN in texts else "".join(texts)
        return _UNKNOWN


def _parameters_of(function: Any) -> tuple[str, ...]:
    code = getattr(function, "__code__", None)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()


def _attribute(owner: Any, name: str) -> Any:
    """Return an attribute, but run no property: that could be code that a trial must not run."""
    found = inspect.getattr_static(owner, name, _UNKNOWN)
    is_safe = inspect.isfunction(found) or inspect.ismemberdescriptor(found)
    if is_safe or isinstance(found, staticmethod | classmethod):
        return getattr(owner, name, _UNKNOWN)
    return found
