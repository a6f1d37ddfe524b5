"""Converts an environment's JSON answer to the type that a tool's function declares."""

import ast
import inspect
import json
from collections import abc
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, ForwardRef, Literal, TypeVar, Union, get_args, get_origin

from .functions import Tool, innermost, lineage, resolved
from .trial import import_pydantic

_JSON_TYPES = (
    *(dict, list, str, int, float, bool, NoneType, Any, object, Union, UnionType),
    *(abc.Mapping, abc.MutableMapping, abc.Sequence, abc.MutableSequence),
    *(abc.Collection, abc.Iterable, inspect.Signature.empty),
)
_WRAP_FURTHER_IN = (
    "Wrap the function that gets its data instead, or return a pydantic model or a dataclass."
)


class Misfit(Exception):
    """An answer cannot take its declared type. The message completes "the answer ..."."""


def declared_result(tool: Tool) -> Any:
    """Return a tool's return annotation, with Any for each name that cannot be resolved."""
    annotation = inspect.signature(tool.function).return_annotation
    declared = resolved(tool.function, annotation)
    if not isinstance(declared, str):
        return declared

    class Resolvable(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            if not isinstance(node, ast.Name | ast.Attribute):
                return self.generic_visit(node)
            is_missing = isinstance(resolved(tool.function, ast.unparse(node)), str)
            return ast.Name("object") if is_missing else node

    with suppress(SyntaxError):
        return resolved(tool.function, ast.unparse(Resolvable().visit(ast.parse(declared))))
    return declared


def as_declared(tool: Tool, result: Any) -> Any:
    """Convert a JSON result to the type that the tool's function declares, or raise Misfit."""
    if tool.returns_artifact:
        return (result if _is_content_blocks(result) else as_text(result)), None
    if tool.takes_json:
        return as_text(result)
    try:
        return converted(declared_result(tool), result)
    except _Unbuildable:
        # A library's tool goes straight to its framework, which only shows the result to the model.
        home = getattr(innermost(tool.function), "__module__", None) or ""
        if tool.is_unmarked or home.startswith("langchain"):
            return result
        raise


def converted(declared: Any, value: Any) -> Any:
    """Convert a JSON value to a type, or raise Misfit.

    A union takes the first of its members that fits, and classes come before JSON's own types.
    """
    options = [option for option in _union_members(declared) if option is not NoneType]
    if value is None or not options:
        return value
    plain = [option for option in options if _is_json(option)]
    if isinstance(value, str) and str in plain:
        return value
    if envelope := find_class(declared, "pydantic_ai", "ToolReturn"):
        return envelope(value)
    if classes := [option for option in options if not _is_json(option)]:
        try:
            return _validated_as(classes, value)
        except Misfit:
            if not plain:
                raise
    # Python does not hold the real tool to its annotation either, so JSON is not checked.
    return as_text(value) if plain == [str] else value


def as_text(result: Any) -> str:
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)


def find_class(declared: Any, package: str, name: str) -> Any:
    """Return the member of a union that is a framework's class, or None."""
    kinds = (get_origin(option) or option for option in _union_members(declared))
    return next((k for k in kinds if isinstance(k, type) and (package, name) in lineage(k)), None)


class _Unbuildable(Misfit):
    """No JSON value could take the declared type."""


def _is_content_blocks(result: Any) -> bool:
    return isinstance(result, list) and all(
        isinstance(block, dict) and block.get("type") in ("text", "image", "file")
        for block in result
    )


def _union_members(declared: Any) -> list[Any]:
    if get_origin(declared) is Annotated:
        return _union_members(get_args(declared)[0])
    if get_origin(declared) in (Union, UnionType):
        return [option for member in get_args(declared) for option in _union_members(member)]
    if type(declared).__name__ == "TypeAliasType":
        with suppress(NameError):
            return _union_members(declared.__value__)
        return [Any]
    return [NoneType if declared is None else declared]


def _is_json(declared: Any) -> bool:
    kind = get_origin(declared) or declared
    if kind is Annotated:
        return _is_json(get_args(declared)[0])
    is_typed_dict = hasattr(kind, "__required_keys__")
    if kind is Literal or is_typed_dict or isinstance(kind, str | TypeVar | ForwardRef):
        return True
    return kind in _JSON_TYPES and all(map(_is_json, get_args(declared)))


def _validated_as(options: list[Any], value: Any) -> Any:
    name = " or ".join(o.__name__ if isinstance(o, type) else str(o) for o in options)
    # Pydantic would accept any object as an empty Command.
    options = [o for o in options if not find_class(o, "langgraph", "Command")]
    if not options:
        raise Misfit(f"cannot be made into a Command. {_WRAP_FURTHER_IN}")
    pydantic, usable = import_pydantic(), []
    for option in options:
        with suppress(pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation):
            pydantic.TypeAdapter(option).rebuild()
            usable.append(option)
    if not usable:
        raise _Unbuildable(f"cannot be made into {name}. {_WRAP_FURTHER_IN}")
    try:
        # Validate it as JSON, since a strict model takes a date from JSON but not from a string.
        adapter = pydantic.TypeAdapter(Union[tuple(usable)])  # noqa: UP007
        return adapter.validate_json(json.dumps(value), by_alias=True, by_name=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
        raise Misfit(
            f"does not fit {name} ({problem}). Complete the task's seed, or correct the tool's "
            "rule in evals/tools.yaml."
        ) from None
