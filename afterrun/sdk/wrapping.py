"""Wraps functions and frameworks' tool objects, so that a trial's environment answers for them.

A framework's object is recognised by its class's name, so that no framework has to be imported.
Only the function inside it is replaced, so the framework still checks arguments and handles
errors. That is done in place, so that no other reference to the tool can reach production.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from .functions import Tool, innermost, lineage
from .trial import current, in_trial

_WrapInPlace = Callable[[Any, Callable[..., Tool]], None]


def wrap(tool: Tool) -> Callable[..., Any]:
    """Return a function that calls the tool in production, and asks the runner in a trial."""
    earlier: Tool | None = getattr(tool.function, "_afterrun_tool", None)
    if tool.is_unmarked and earlier and (earlier.name == tool.name or not earlier.is_unmarked):
        return tool.function
    tool = _without_earlier_wrapper(tool)
    function, name = tool.function, tool.name or innermost(tool.function).__name__
    if in_trial():
        current.wrapped.setdefault(name, []).append(inspect.unwrap(function))

    def call(*args: Any, **kwargs: Any) -> Any:
        if not in_trial():
            return function(*args, **kwargs)
        from .calls import Call

        trial_call = Call(tool, name, args, kwargs)
        if not trial_call.may_run():
            return trial_call.answer()
        with trial_call:
            trial_call.result = function(*args, **kwargs)
        return trial_call.result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if not in_trial():
            return await function(*args, **kwargs)
        import asyncio

        from .calls import Call

        trial_call = Call(tool, name, args, kwargs)
        if not await asyncio.to_thread(trial_call.may_run):
            return trial_call.answer()
        with trial_call:
            trial_call.result = await function(*args, **kwargs)
        return trial_call.result

    is_async = tool.takes_json or any(
        map(inspect.iscoroutinefunction, (function, type(function).__call__))
    )
    wrapper: Any = call_async if is_async else call
    if isinstance(function, functools.partial):  # it has no name or annotations of its own
        functools.update_wrapper(wrapper, function.func)
    functools.update_wrapper(wrapper, function, _copied_from(function))
    wrapper._afterrun_tool = tool
    return wrapper  # type: ignore[no-any-return]


def _copied_from(function: object) -> tuple[str, ...]:
    return () if isinstance(function, functools.partial) else functools.WRAPPER_ASSIGNMENTS


def _without_earlier_wrapper(tool: Tool) -> Tool:
    """Remove an earlier mark's wrapper, keeping its options.

    A tool that is marked again for each request would otherwise grow a layer each time.
    """
    function: Any = tool.function
    earlier: Tool | None = getattr(function, "_afterrun_tool", None)
    if earlier is None:
        return tool
    # Other decorators copy the mark, and bound methods show it.
    if inspect.isfunction(function) and function.__wrapped__ is earlier.function:  # type: ignore[attr-defined]
        tool = tool._replace(function=earlier.function)
    return tool._replace(name=tool.name or earlier.name, raises=tool.raises or earlier.raises)


def wrapper_for(target: object) -> _WrapInPlace | None:
    """Return the function that wraps a framework's tool object, or None for any other target."""
    return next((_WRAPPERS[kind] for kind in lineage(type(target)) if kind in _WRAPPERS), None)


def wrap_tool_object(target: Any, **options: Any) -> None:
    """Replace the function inside a framework's tool object. `options` are fields of `Tool`."""
    if wrap_in_place := wrapper_for(target):
        wrap_in_place(target, functools.partial(Tool, **options))


def _wrap_langchain(tool: Any, described: Callable[..., Tool]) -> None:
    parts = [part for part in ("func", "coroutine") if getattr(tool, part, None)]
    if not parts or not type(tool)._run.__module__.startswith("langchain_core."):
        # The inherited `_arun` only calls `_run`.
        has_own = type(tool)._arun.__qualname__ != "BaseTool._arun"
        parts = ["_run", "_arun"] if has_own else ["_run"]
    paired = tool.response_format == "content_and_artifact"
    for part in parts:
        vars(tool)[part] = wrap(described(getattr(tool, part), returns_artifact=paired))


def _wrap_pydantic_ai(tool: Any, described: Callable[..., Tool]) -> None:
    schema = tool.function_schema
    tool.function = schema.function = wrap(described(schema.function))


def _wrap_openai_agents(tool: Any, described: Callable[..., Tool]) -> None:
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
            cell.cell_contents = wrap(described(cell.cell_contents))
            return
    setattr(holder, part, wrap(described(invoke, takes_json=True)))


_WRAPPERS: dict[tuple[str, str], _WrapInPlace] = {
    ("langchain_core", "BaseTool"): _wrap_langchain,
    ("pydantic_ai", "Tool"): _wrap_pydantic_ai,
    ("agents", "FunctionTool"): _wrap_openai_agents,
}
