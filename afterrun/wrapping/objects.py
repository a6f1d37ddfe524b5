"""Frameworks' ready-made tools, told by their classes' names so that none has to be imported.

Only the function inside is replaced, so the framework still checks arguments and handles errors.
It is done in place, so that no other reference to the tool can reach production.
"""

from collections.abc import Callable
from typing import Any

from afterrun.wrapping.functions import Raises, Tool, wrap

WrapInPlace = Callable[[Any, str, Raises | None], None]


def lineage(kind: type) -> set[tuple[str, str]]:
    """The package and name of a class and of each of its bases."""
    return {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}


def wrapper_for(target: object) -> WrapInPlace | None:
    return next((_WRAPPERS[kind] for kind in lineage(type(target)) if kind in _WRAPPERS), None)


def _langchain(tool: Any, name: str, raises: Raises | None) -> None:
    parts = [part for part in ("func", "coroutine") if getattr(tool, part, None)]
    if not parts or not type(tool)._run.__module__.startswith("langchain_core."):
        # The inherited `_arun` only calls `_run`.
        has_own = type(tool)._arun.__qualname__ != "BaseTool._arun"
        parts = ["_run", "_arun"] if has_own else ["_run"]
    paired = tool.response_format == "content_and_artifact"
    for part in parts:
        vars(tool)[part] = wrap(Tool(getattr(tool, part), name, raises, returns_artifact=paired))


def _pydantic_ai(tool: Any, name: str, raises: Raises | None) -> None:
    schema = tool.function_schema
    tool.function = schema.function = wrap(Tool(schema.function, name, raises))


def _openai_agents(tool: Any, name: str, raises: Raises | None) -> None:
    if getattr(tool, "_is_agent_tool", False):
        return  # a sub-agent runs in the trial, and its own tools are wrapped
    holder, part = tool, "on_invoke_tool"
    if hasattr(tool.on_invoke_tool, "_invoke_tool_impl"):  # inside the SDK's handling of errors
        holder, part = tool.on_invoke_tool, "_invoke_tool_impl"
    invoke = getattr(holder, part)
    # `function_tool` keeps the user's function only in a closure.
    if cells := getattr(invoke, "__closure__", None):
        cell = dict(zip(invoke.__code__.co_freevars, cells, strict=True)).get("the_func")
        if cell is not None:
            cell.cell_contents = wrap(Tool(cell.cell_contents, name, raises))
            return
    setattr(holder, part, wrap(Tool(invoke, name, raises, takes_json=True)))


_WRAPPERS: dict[tuple[str, str], WrapInPlace] = {
    ("langchain_core", "BaseTool"): _langchain,
    ("pydantic_ai", "Tool"): _pydantic_ai,
    ("agents", "FunctionTool"): _openai_agents,
}
