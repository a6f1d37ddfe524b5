"""`afterrun.tool`, which marks a function, a tool object, a list of them or a whole agent."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, overload

from .functions import AGENTS, Raises, Tool, lineage
from .trial import in_trial
from .wrapping import wrap, wrap_tool_object, wrapper_for

Target = TypeVar("Target")

_NOTHING: Any = object()
# A graph is a Runnable, as is what `with_config` or `with_retry` makes of it.
_HOLDERS_OF_TOOLS = AGENTS | {("langchain_core", "Runnable"), ("langgraph", "StateGraph")}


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

    It takes a function, a framework's tool object, a list of them, or a framework's agent, which
    marks all the tools that the agent comes to use. `name` is what the model calls the tool, where
    that is not its own name. `raises` is the exception class of the tool's refusals, or a function
    from a refusal's words to an exception, where its source does not tell.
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
    if wrapper_for(target):
        if in_trial():
            wrap_tool_object(target, name=name or target.name, raises=raises)
        return target
    if lineage(type(target)) & _HOLDERS_OF_TOOLS:
        if name is not None or raises is not None:
            raise TypeError(
                "afterrun.tool takes `name` and `raises` for one tool, not for an agent: mark that "
                "tool by itself too"
            )
        if in_trial():
            from .hooks import hook_frameworks

            hook_frameworks(target)
        return target
    _check_is_function(target)
    return wrap(Tool(target, name, raises))


def _makes_exceptions(raises: object) -> bool:
    return issubclass(raises, Exception) if isinstance(raises, type) else callable(raises)


def _check_is_function(target: Any) -> None:
    if isinstance(target, str):
        raise TypeError(f"afterrun.tool takes a name by keyword: write name={target!r}")
    if not inspect.isroutine(target) and not isinstance(target, functools.partial):
        raise TypeError(
            "afterrun.tool takes a function, an agent or a tool of LangChain, pydantic-ai or the "
            f"OpenAI Agents SDK, or a list of them, not {type(target).__name__}: leave it out, "
            "or put @afterrun.tool directly above the def, below the framework's decorator"
        )
    if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
        raise TypeError(
            "afterrun.tool cannot answer for a generator: wrap the function that gets its data"
        )
