"""Wraps every tool that a framework runs in a trial. Production never imports this module.

An agent's tools cannot be listed beforehand: handoffs, sub-agents, MCP servers and middleware bring
more as it runs. So each tool is wrapped at the public method through which its framework lists or
runs all of them. A trial's process holds only the agent under test, so nothing else is affected.
"""

import functools
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from .functions import Tool, lineage
from .trial import as_json, current, tell_runner
from .wrapping import wrap, wrap_tool_object

# These toolsets only pass a call on to another, or give it back to the application.
_PASSING_TOOLSETS = {
    ("pydantic_ai", name)
    for name in (
        *("WrapperToolset", "CombinedToolset", "DynamicToolset"),
        *("OutputToolset", "ExternalToolset"),
    )
}

_Method = Callable[..., Any]


@dataclass
class _Execution:
    """A call on its way through pydantic-ai's toolsets."""

    call: Any
    reached_a_tool: bool = False


_execution: ContextVar[_Execution | None] = ContextVar("afterrun_execution", default=None)


def hook_frameworks(agent: object = None) -> None:
    """Hook each framework that is loaded, since a sub-agent may be written in another one."""
    if "langchain_core" in sys.modules:
        base = import_module("langchain_core.tools.base")  # The package loads its parts late.
        _hook(base.BaseTool, "run", _langchain_run)
        _hook(base.BaseTool, "arun", _langchain_arun)
    if kind := getattr(sys.modules.get("agents.agent"), "AgentBase", None):
        _hook(kind, "get_all_tools", _openai_agents_tools)
    if combined := sys.modules.get("pydantic_ai.capabilities.combined"):
        _hook(combined.CombinedCapability, "wrap_tool_execute", _pydantic_ai_execute)
    elif ("pydantic_ai", "AbstractAgent") in lineage(type(agent)):
        current.give_up(
            "this version of pydantic-ai has no capabilities, through which a whole agent is "
            "marked. Upgrade it, or mark each tool."
        )
    current.marks_every_tool = True


def take_from_gateway(tool: Any) -> None:
    """Mark a tool that uses the run's context, and have the gateway leave its calls to the mark."""
    wrap_tool_object(tool, name=tool.name, is_unmarked=True)
    with suppress(OSError):  # No trial is running while the agent is only checked.
        tell_runner("marked", {"name": tool.name})


def _hook(kind: type, name: str, around: _Method) -> None:
    """Have `around` get each call of a method, with the method as its first argument."""
    method = getattr(kind, name)
    if getattr(method, "_afterrun_hook", None) is around:
        return

    # More frameworks may have loaded since the agent was marked.
    def hooked(*args: Any, **kwargs: Any) -> Any:
        hook_frameworks()
        return around(method, *args, **kwargs)

    async def hooked_async(*args: Any, **kwargs: Any) -> Any:
        hook_frameworks()
        return await around(method, *args, **kwargs)

    wrapper: Any = hooked if around is _langchain_run else hooked_async
    functools.update_wrapper(wrapper, method)
    wrapper._afterrun_hook = around
    setattr(kind, name, wrapper)


def _langchain_run(run: _Method, tool: Any, *args: Any, **kwargs: Any) -> Any:
    _wrap_langchain(tool)
    return run(tool, *args, **kwargs)


async def _langchain_arun(run: _Method, tool: Any, *args: Any, **kwargs: Any) -> Any:
    _wrap_langchain(tool)
    return await run(tool, *args, **kwargs)


def _wrap_langchain(tool: Any) -> None:
    # AgentExecutor tells the model of its own mistakes through these two.
    if type(tool).__name__ not in ("ExceptionTool", "InvalidTool"):
        wrap_tool_object(tool, name=tool.name, is_unmarked=True)


async def _openai_agents_tools(get_all_tools: _Method, *args: Any, **kwargs: Any) -> Any:
    tools = await get_all_tools(*args, **kwargs)
    for tool in tools:
        if ("agents", "FunctionTool") in lineage(type(tool)):
            wrap_tool_object(tool, name=tool.name, is_unmarked=True)
    return tools


async def _pydantic_ai_execute(execute: _Method, *args: Any, call: Any, **kwargs: Any) -> Any:
    """Execute a call, and keep the model's name for its tool, which toolsets change on the way."""
    # Each kind of toolset has its own method, and more kinds may have loaded since the last call.
    for kind in _subclasses(sys.modules["pydantic_ai.toolsets"].AbstractToolset):
        if "call_tool" in vars(kind) and not lineage(kind) & _PASSING_TOOLSETS:
            _hook(kind, "call_tool", _pydantic_ai_call)
    if (outer := _execution.get()) and outer.call is call:  # Capabilities can be nested.
        return await execute(*args, call=call, **kwargs)
    execution = _Execution(call)
    entered = _execution.set(execution)
    try:
        result = await execute(*args, call=call, **kwargs)
    finally:
        _execution.reset(entered)
    if not execution.reached_a_tool:  # The framework answered, as it does a search for tools.
        own = {"name": call.tool_name, "arguments": call.args_as_dict(), "only": "delegate"}
        tell_runner("call", own | {"ran": {"result": result}})
    return result


async def _pydantic_ai_call(
    call_tool: _Method, toolset: Any, name: str, tool_args: Any, ctx: Any, tool: Any
) -> Any:
    called_as = name
    if (execution := _execution.get()) and not execution.reached_a_tool:
        called_as, execution.reached_a_tool = execution.call.tool_name, True
    # A function is wrapped itself, so that its types, its exceptions and its context are known.
    schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    if hasattr(schema, "function") and schema is not None:
        schema.function = wrap(Tool(schema.function, called_as, is_unmarked=True))
        return await call_tool(toolset, name, tool_args, ctx, tool)

    async def run(arguments: str) -> Any:
        return await call_tool(toolset, name, tool_args, ctx, tool)

    retry = sys.modules["pydantic_ai"].ModelRetry
    answered = wrap(Tool(run, called_as, retry, takes_json=True, is_unmarked=True))
    return await answered(json.dumps(as_json(tool_args)))


def _subclasses(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
