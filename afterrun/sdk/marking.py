"""Marks functions and frameworks' tool objects, so that a trial's environment answers for them.

A framework's object is recognised by its class's name, so that no framework has to be imported.
Only the function inside it is replaced, so the framework still checks arguments and handles
errors. That is done in place, so that no other reference to the tool can reach production.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, overload

from .functions import Raises, Tool, innermost, lineage
from .trial import current, in_trial

Target = TypeVar("Target")
_WrapInPlace = Callable[[Any, str, Raises | None], None]

_NOTHING: Any = object()


@overload
def tool(target: Target, /, *, name: str | None = None, raises: Raises | None = None) -> Target: ...


@overload
def tool(
    *, name: str | None = None, raises: Raises | None = None
) -> Callable[[Target], Target]: ...


def tool(
    target: Any = _NOTHING, /, *, name: str | None = None, raises: Raises | None = None
) -> Any:
    """Mark a tool. In production it runs as written; in a trial the environment answers.

    It takes a function, a framework's tool object, or a list of them. `name` is what the model
    calls the tool, where that is not its own name. `raises` is the exception class of the tool's
    refusals, or a function from a refusal's words to an exception, where its source does not tell.
    """
    if raises is not None and not _makes_exceptions(raises):
        raise TypeError(
            f"afterrun.tool cannot raise {raises!r}: give `raises` one exception class, "
            "or a function from a refusal's words to an exception"
        )
    if target is _NOTHING:
        return functools.partial(tool, name=name, raises=raises)
    if isinstance(target, list | tuple):
        if name is not None:
            raise TypeError("afterrun.tool cannot give a list one name: wrap that tool by itself")
        tools = [tool(item, raises=raises) for item in target]
        return tools if isinstance(target, list) else tuple(tools)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(tool(target.__func__, name=name, raises=raises))
    if wrap_in_place := _wrapper_for(target):
        if in_trial():
            wrap_in_place(target, name or target.name, raises)
        return target
    _check_is_function(target)
    return _wrap(Tool(target, name, raises))


def _makes_exceptions(raises: object) -> bool:
    return issubclass(raises, Exception) if isinstance(raises, type) else callable(raises)


def _check_is_function(target: Any) -> None:
    if isinstance(target, str):
        raise TypeError(f"afterrun.tool takes a name by keyword: write name={target!r}")
    if not inspect.isroutine(target) and not isinstance(target, functools.partial):
        raise TypeError(
            "afterrun.tool takes a function, a tool of LangChain, pydantic-ai or the OpenAI Agents "
            f"SDK, or a list of them, not {type(target).__name__}: leave it out, or put "
            "@afterrun.tool directly above the def, below the framework's decorator"
        )
    if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
        raise TypeError(
            "afterrun.tool cannot answer for a generator: wrap the function that gets its data"
        )


def _wrap(tool: Tool) -> Callable[..., Any]:
    """Return a function that calls the tool in production, and asks the runner in a trial."""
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


def _wrapper_for(target: object) -> _WrapInPlace | None:
    """Return the function that wraps a framework's tool object, or None for any other target."""
    return next((_WRAPPERS[kind] for kind in lineage(type(target)) if kind in _WRAPPERS), None)


def _wrap_langchain(tool: Any, name: str, raises: Raises | None) -> None:
    parts = [part for part in ("func", "coroutine") if getattr(tool, part, None)]
    if not parts or not type(tool)._run.__module__.startswith("langchain_core."):
        # The inherited `_arun` only calls `_run`.
        has_own = type(tool)._arun.__qualname__ != "BaseTool._arun"
        parts = ["_run", "_arun"] if has_own else ["_run"]
    paired = tool.response_format == "content_and_artifact"
    for part in parts:
        vars(tool)[part] = _wrap(Tool(getattr(tool, part), name, raises, returns_artifact=paired))


def _wrap_pydantic_ai(tool: Any, name: str, raises: Raises | None) -> None:
    schema = tool.function_schema
    tool.function = schema.function = _wrap(Tool(schema.function, name, raises))


def _wrap_openai_agents(tool: Any, name: str, raises: Raises | None) -> None:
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
            cell.cell_contents = _wrap(Tool(cell.cell_contents, name, raises))
            return
    setattr(holder, part, _wrap(Tool(invoke, name, raises, takes_json=True)))


_WRAPPERS: dict[tuple[str, str], _WrapInPlace] = {
    ("langchain_core", "BaseTool"): _wrap_langchain,
    ("pydantic_ai", "Tool"): _wrap_pydantic_ai,
    ("agents", "FunctionTool"): _wrap_openai_agents,
}
