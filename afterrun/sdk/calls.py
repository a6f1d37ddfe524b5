"""Carries out one call of a marked tool in a trial.

Rules know the arguments that the model sent, and traces hold results as JSON. So the Python call
is turned back into those arguments, and the answer into the type that the function declares.
"""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from inspect import BoundArguments, Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from .functions import Tool, lineage, resolved
from .refusals import refusal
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


class Call:
    """One call of a tool. As a context, it reports what came of running the tool for real."""

    def __init__(
        self, tool: Tool, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._tool, self._name = tool, name
        self._given = inspect.signature(tool.function).bind(*args, **kwargs)
        if tool.takes_json:
            arguments = json.loads(args[-1] or "{}")
        else:
            known = current.known_arguments.get(name)
            arguments = as_the_model_sent(tool.function, self._given, known)
        self._call = {"name": name, "arguments": arguments}
        self._is_wrapped_twice = _running.get() == name
        self.result: Any = None

    def may_run(self) -> bool:
        self._answer = tell_runner("call", self._call | {"can_run": True})
        return "run" in self._answer

    def answer(self) -> Any:
        result, error = self._answer["result"], self._answer["error"]
        if self._answer["source"] == "gap":
            raise ToolError(error)  # never the tool's own exception: the tool refused nothing
        if error is not None:
            raise refusal(self._tool, self._name, self._given.arguments, error)
        try:
            return as_declared(self._tool, result)
        except Misfit as misfit:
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


def as_the_model_sent(
    function: Callable[..., Any], given: BoundArguments, known: list[str] | None
) -> dict[str, Any]:
    """Return the model's arguments. `known` names those that the tool was ever seen to get."""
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
    """pydantic-ai shows the model the fields of a lone object as the tool's own arguments."""
    if len(arguments) == 1:
        [(name, fields)] = arguments.items()
        if isinstance(fields, dict) and name not in known and fields.keys() & known:
            return fields
    return arguments


class Misfit(Exception):
    """An answer cannot take its declared type. The message completes "the answer ..."."""


def as_declared(tool: Tool, result: Any) -> Any:
    if tool.returns_artifact:
        return (result if isinstance(result, list) else _as_text(result)), None
    if tool.takes_json:
        return _as_text(result)
    declared = resolved(tool.function, inspect.signature(tool.function).return_annotation)
    options = _options(declared)
    if result is None:
        return None
    if set(map(id, options)) - {id(NoneType)} == {id(str)}:
        return _as_text(result)
    if _is_json(declared):
        return result  # Python does not hold the real tool to its annotation either
    if envelope := _among(options, "pydantic_ai", "ToolReturn"):
        return envelope(result)
    if _among(options, "langgraph", "Command"):  # any object would pass for an empty one
        raise Misfit(f"cannot be made into a Command. {_WRAP_FURTHER_IN}")
    return _built(declared, result)


def _as_text(result: Any) -> str:
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)


def _options(declared: Any) -> list[Any]:
    if get_origin(declared) is Annotated:
        return _options(get_args(declared)[0])
    if get_origin(declared) in (Union, UnionType):
        return [option for member in get_args(declared) for option in _options(member)]
    return [declared]


def _among(options: list[Any], package: str, name: str) -> Any:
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


def _built(declared: Any, result: Any) -> Any:
    name = declared.__name__ if isinstance(declared, type) else str(declared)
    pydantic = import_pydantic()
    try:
        # As JSON, since a strict model takes a date from JSON text but not from a Python string.
        adapter = pydantic.TypeAdapter(declared)
        return adapter.validate_json(json.dumps(result), by_alias=True, by_name=True)
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation):
        raise Misfit(f"cannot be made into {name}. {_WRAP_FURTHER_IN}") from None
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
        raise Misfit(
            f"does not fit {name} ({problem}). Complete the task's seed, or correct the tool's "
            "rule in evals/tools.yaml."
        ) from None
