"""From a Python call back to the arguments that the model sent, which is what rules know."""

import re
from collections.abc import Callable
from inspect import BoundArguments, Parameter
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from afterrun.wrapping.annotations import resolved
from afterrun.wrapping.objects import lineage

_FRAMEWORKS = {
    *("pydantic_ai", "agents", "langchain", "langchain_core", "langgraph"),
    *("google", "strands", "mcp", "fastmcp"),
}
_CONTEXTS = {
    *("RunContext", "RunContextWrapper", "ToolContext", "Context"),
    *("RunnableConfig", "ToolRuntime", "InjectedToolArg", "BaseCallbackManager", "BaseRunManager"),
}
_CONTEXT_IN_TEXT = re.compile(r"\b(RunnableConfig|ToolRuntime|Injected[A-Z]\w*)\b")
_ANYTHING: TypeAdapter[Any] = TypeAdapter(Any)


def as_the_model_sent(
    function: Callable[..., Any], given: BoundArguments, known: list[str] | None
) -> dict[str, Any]:
    """`known` names the arguments that the tool was seen to get, if it was seen at all."""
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
    return _flattened(_as_json(arguments), known or [])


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
    default = default.default if isinstance(default, FieldInfo) else default
    return type(value) is type(default) and _as_json(value) == _as_json(default)


def _as_json(value: Any) -> Any:
    return _ANYTHING.dump_python(
        value, mode="json", by_alias=True, exclude_unset=True, fallback=str
    )


def _flattened(arguments: dict[str, Any], known: list[str]) -> dict[str, Any]:
    """pydantic-ai shows the model the fields of a lone object as the tool's own arguments."""
    if len(arguments) == 1:
        [(name, fields)] = arguments.items()
        if isinstance(fields, dict) and name not in known and fields.keys() & known:
            return fields
    return arguments
