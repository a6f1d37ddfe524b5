"""Carries out one call of a marked tool in a trial. Production never imports this module.

Rules know the arguments that the model sent, and traces hold results as JSON. So the Python call is
turned back into those arguments, and the answer into the type that the function declares.

A refusal becomes the exception that the real tool raises, since that is what the agent's code
catches. Its class is read from the tool's source, without running it, and is made a `ToolError`
too.
"""

import ast
import builtins
import inspect
import json
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from difflib import SequenceMatcher
from inspect import BoundArguments, Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from .functions import Tool, is_library, lineage, names_seen_by, resolved
from .trial import ToolError, as_json, current, import_pydantic, tell_runner

_FRAMEWORKS = {
    *("pydantic_ai", "agents", "langchain", "langchain_core", "langgraph"),
    *("google", "strands", "mcp", "fastmcp"),
}
_CONTEXTS = {
    *("RunContext", "RunContextWrapper", "ToolContext", "Context"),
    *("RunnableConfig", "ToolRuntime", "InjectedToolArg", "BaseCallbackManager", "BaseRunManager"),
}
_CONTEXT_IN_TEXT = re.compile(r"\b(RunnableConfig|ToolRuntime|Injected[A-Z]\w*)\b")
_JSON_TYPES = (
    *(dict, list, str, int, float, bool, NoneType, Mapping, Sequence),
    *(Any, object, Union, UnionType, inspect.Signature.empty),
)
_WRAP_FURTHER_IN = (
    "Wrap the function that gets its data instead, or return a pydantic model or a dataclass."
)
_running: ContextVar[str | None] = ContextVar("afterrun_running_for_real", default=None)
_UNKNOWN: Any = object()
_MOST_CALLS_DEEP = 5

_Names = dict[str, Any]


class Call:
    """One call of a marked tool.

    If the real tool may run, run it inside this context and set `result`. Leaving the context
    reports the result or the error to the runner.
    """

    def __init__(
        self, tool: Tool, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._tool, self._name = tool, name
        self._given = inspect.signature(tool.function).bind(*args, **kwargs)
        if tool.takes_json:
            arguments = json.loads(args[-1] or "{}")
        else:
            known = current.known_arguments.get(name)
            arguments = _model_arguments(tool.function, self._given, known)
        self._call = {"name": name, "arguments": arguments}
        self._is_wrapped_twice = _running.get() == name
        self.result: Any = None

    def may_run(self) -> bool:
        """Send the call to the runner, and return whether the real tool should run."""
        self._answer = tell_runner("call", self._call | {"can_run": True})
        return "run" in self._answer

    def answer(self) -> Any:
        """Return the runner's answer as the tool's declared type, or raise its refusal."""
        result, error = self._answer["result"], self._answer["error"]
        if self._answer["source"] == "gap":
            # A gap is not the tool's refusal, so it never gets the tool's own exception.
            raise ToolError(error)
        if error is not None:
            raise _exception_for(self._tool, self._name, self._given.arguments, error)
        try:
            return _as_declared(self._tool, result)
        except _Misfit as misfit:
            current.give_up(f"the environment's answer for {self._name} {misfit}")

    def __enter__(self) -> None:
        self._entered = _running.set(self._name)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        _running.reset(self._entered)
        if self._is_wrapped_twice:
            return
        if error:
            ran = {"error": str(error) or repr(error)}
        else:
            ran = {"result": self.result[0] if self._tool.returns_artifact else self.result}
        tell_runner("call", self._call | {"ran": ran})


def _model_arguments(
    function: Callable[..., Any], given: BoundArguments, known: list[str] | None
) -> dict[str, Any]:
    """Return the arguments that the model sent, without those that a framework added.

    `known` names the arguments that the tool was ever seen to get.
    """
    arguments: dict[str, Any] = {}
    for name, value in given.arguments.items():
        parameter = given.signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= {k: v for k, v in value.items() if not _is_context(type(v))}
        elif not _is_from_framework(function, parameter, value):
            # Frameworks fill defaults in, and an argument that its rule never saw would be a gap.
            may_be_unsent = value is None or (known is not None and name not in known)
            if not (may_be_unsent and _is_default(parameter, value)):
                arguments[name] = value
    return _flattened(as_json(arguments, exclude_unset=True), known or [])


def _is_from_framework(function: Callable[..., Any], parameter: Parameter, value: Any) -> bool:
    return (
        parameter.name in ("self", "cls")
        or _is_context(type(value))
        or _is_context(resolved(function, parameter.annotation))
    )


def _is_context(annotation: Any) -> bool:
    """Return whether a type or an annotation is one of the context objects of a framework."""
    if isinstance(annotation, str):
        return bool(_CONTEXT_IN_TEXT.search(annotation))
    origin = get_origin(annotation)
    if origin in (Annotated, Union, UnionType):
        return any(_is_context(p) for p in get_args(annotation) if not isinstance(p, str))
    kind = origin or annotation
    kinds = lineage(kind if isinstance(kind, type) else type(kind))
    return any(package in _FRAMEWORKS and name in _CONTEXTS for package, name in kinds)


def _is_default(parameter: Parameter, value: Any) -> bool:
    default = parameter.default
    default = default.default if ("pydantic", "FieldInfo") in lineage(type(default)) else default
    return type(value) is type(default) and as_json(value, True) == as_json(default, True)


def _flattened(arguments: dict[str, Any], known: list[str]) -> dict[str, Any]:
    """Unwrap a lone object, whose fields pydantic-ai shows the model as the tool's arguments."""
    if len(arguments) == 1:
        [(name, fields)] = arguments.items()
        if isinstance(fields, dict) and name not in known and fields.keys() & known:
            return fields
    return arguments


class _Misfit(Exception):
    """An answer cannot take its declared type. The message completes "the answer ..."."""


def _as_declared(tool: Tool, result: Any) -> Any:
    """Convert a JSON result to the type that the tool's function declares, or raise _Misfit."""
    if tool.returns_artifact:
        return (result if isinstance(result, list) else _as_text(result)), None
    if tool.takes_json:
        return _as_text(result)
    declared = resolved(tool.function, inspect.signature(tool.function).return_annotation)
    options = _union_members(declared)
    if result is None:
        return None
    if set(map(id, options)) - {id(NoneType)} == {id(str)}:
        return _as_text(result)
    if _is_json(declared):
        return result  # Python does not hold the real tool to its annotation either
    if envelope := _find_class(options, "pydantic_ai", "ToolReturn"):
        return envelope(result)
    # Pydantic would accept any object as an empty Command.
    if _find_class(options, "langgraph", "Command"):
        raise _Misfit(f"cannot be made into a Command. {_WRAP_FURTHER_IN}")
    return _validated_as(declared, result)


def _as_text(result: Any) -> str:
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)


def _union_members(declared: Any) -> list[Any]:
    if get_origin(declared) is Annotated:
        return _union_members(get_args(declared)[0])
    if get_origin(declared) in (Union, UnionType):
        return [option for member in get_args(declared) for option in _union_members(member)]
    return [declared]


def _find_class(options: list[Any], package: str, name: str) -> Any:
    kinds = (get_origin(option) or option for option in options)
    return next((k for k in kinds if isinstance(k, type) and (package, name) in lineage(k)), None)


def _is_json(declared: Any) -> bool:
    kind = get_origin(declared) or declared
    if kind is Annotated:
        return _is_json(get_args(declared)[0])
    is_typed_dict = hasattr(kind, "__required_keys__")
    if kind is Literal or is_typed_dict or isinstance(kind, str | TypeVar):
        return True
    return kind in _JSON_TYPES and all(map(_is_json, get_args(declared)))


def _validated_as(declared: Any, result: Any) -> Any:
    name = declared.__name__ if isinstance(declared, type) else str(declared)
    pydantic = import_pydantic()
    try:
        # Validate it as JSON, since a strict model takes a date from JSON but not from a string.
        adapter = pydantic.TypeAdapter(declared)
        return adapter.validate_json(json.dumps(result), by_alias=True, by_name=True)
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation):
        raise _Misfit(f"cannot be made into {name}. {_WRAP_FURTHER_IN}") from None
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
        raise _Misfit(
            f"does not fit {name} ({problem}). Complete the task's seed, or correct the tool's "
            "rule in evals/tools.yaml."
        ) from None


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


def _exception_for(tool: Tool, name: str, arguments: dict[str, Any], words: str) -> Exception:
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
