"""A trace holds results as JSON, and the agent's code expects what the function returns."""

import inspect
import json
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError

from afterrun.wrapping.annotations import resolved
from afterrun.wrapping.functions import Tool
from afterrun.wrapping.objects import lineage

_JSON_TYPES = (
    *(dict, list, str, int, float, bool, NoneType, Mapping, Sequence),
    *(Any, object, Union, UnionType, inspect.Signature.empty),
)
_WRAP_FURTHER_IN = (
    "Wrap the function that gets its data instead, or return a pydantic model or a dataclass."
)


class Misfit(Exception):
    """Completes "the answer ...", and gives the next step."""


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
    try:
        # As JSON, since a strict model takes a date from JSON text but not from a Python string.
        return TypeAdapter(declared).validate_json(json.dumps(result), by_alias=True, by_name=True)
    except (PydanticUserError, PydanticUndefinedAnnotation):
        raise Misfit(f"cannot be made into {name}. {_WRAP_FURTHER_IN}") from None
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
        raise Misfit(
            f"does not fit {name} ({problem}). Complete the task's seed, or correct the tool's "
            "rule in evals/tools.yaml."
        ) from None
