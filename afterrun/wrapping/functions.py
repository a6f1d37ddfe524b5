"""A function that runs as written in production, and asks the environment in a trial."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from afterrun.wrapping.trial import current, in_trial

Raises = Callable[..., Exception]


class Tool(NamedTuple):
    function: Callable[..., Any]
    name: str | None = None
    raises: Raises | None = None
    takes_json: bool = False
    """Its last argument holds all of the model's, as JSON text."""
    returns_artifact: bool = False
    """It returns a pair, of which the model and the trace see only the first."""


def wrap(tool: Tool) -> Callable[..., Any]:
    tool = _without_earlier_wrapper(tool)
    function, name = tool.function, tool.name or innermost(tool.function).__name__
    if in_trial():
        current.wrapped.setdefault(name, []).append(inspect.unwrap(function))

    def call(*args: Any, **kwargs: Any) -> Any:
        if not in_trial():
            return function(*args, **kwargs)
        from afterrun.wrapping.calls import Call

        asked = Call(tool, name, args, kwargs)
        if not asked.may_run():
            return asked.answer()
        with asked:
            asked.result = function(*args, **kwargs)
        return asked.result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if not in_trial():
            return await function(*args, **kwargs)
        import asyncio

        from afterrun.wrapping.calls import Call

        asked = Call(tool, name, args, kwargs)
        if not await asyncio.to_thread(asked.may_run):
            return asked.answer()
        with asked:
            asked.result = await function(*args, **kwargs)
        return asked.result

    is_async = tool.takes_json or any(
        map(inspect.iscoroutinefunction, (function, type(function).__call__))
    )
    wrapper: Any = call_async if is_async else call
    if isinstance(function, functools.partial):  # it has no name or annotations of its own
        functools.update_wrapper(wrapper, function.func)
    functools.update_wrapper(wrapper, function, _copied_from(function))
    wrapper._afterrun_tool = tool
    return wrapper  # type: ignore[no-any-return]


def innermost(function: Any) -> Any:
    """The `def` under any decorators and partials."""
    function = inspect.unwrap(function)
    return innermost(function.func) if isinstance(function, functools.partial) else function


def _copied_from(function: object) -> tuple[str, ...]:
    return () if isinstance(function, functools.partial) else functools.WRAPPER_ASSIGNMENTS


def _without_earlier_wrapper(tool: Tool) -> Tool:
    """Tools that are wrapped again for each request would otherwise grow a layer each time."""
    function: Any = tool.function
    earlier: Tool | None = getattr(function, "_afterrun_tool", None)
    if earlier is None:
        return tool
    # Other decorators copy the mark, and bound methods show it.
    if inspect.isfunction(function) and function.__wrapped__ is earlier.function:  # type: ignore[attr-defined]
        tool = tool._replace(function=earlier.function)
    return tool._replace(name=tool.name or earlier.name, raises=tool.raises or earlier.raises)
