"""Carries out one call of a marked tool in a trial. Production never imports this module.

Rules know the arguments that the model sent, and traces hold results as JSON. So the Python call is
turned back into those arguments, and the answer into the type that the function declares.
"""

import inspect
import json
import re
from collections.abc import Callable
from contextvars import ContextVar
from inspect import BoundArguments, Parameter
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from .context import Body
from .functions import FRAMEWORKS, Tool, lineage, resolved
from .refusals import exception_for
from .results import Misfit, as_declared
from .trial import ToolError, as_json, current, tell_runner

_CONTEXTS = {
    *("RunContext", "RunContextWrapper", "ToolContext", "Context"),
    *("RunnableConfig", "ToolRuntime", "InjectedToolArg", "BaseCallbackManager", "BaseRunManager"),
}
_CONTEXT_IN_TEXT = re.compile(r"\b(RunnableConfig|ToolRuntime|Injected[A-Z]\w*)\b")
_running: ContextVar[str | None] = ContextVar("afterrun_running_for_real", default=None)


class Call:
    """One call of a marked tool.

    If the real tool may run, run it inside this context and set `result`. Leaving the context
    reports the result or the error to the runner.
    """

    def __init__(
        self, tool: Tool, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._tool, self._name = tool, name
        given = self._given = inspect.signature(tool.function).bind(*args, **kwargs)
        if tool.takes_json:
            arguments = json.loads(args[-1] or "{}")
        else:
            known = tell_runner("arguments", {"name": name})["known"]
            arguments = model_arguments(tool.function, given, known)
        contexts = {
            key
            for key, value in given.arguments.items()
            if is_from_framework(tool.function, given.signature.parameters[key], value)
        }
        self._body = Body(tool, name, given, contexts)
        self._call = {
            "name": name,
            "arguments": arguments,
            "unmarked": tool.is_unmarked,
            "only": self._body.does_only(),
        }
        self._is_wrapped_twice = _running.get() == name
        self.result: Any = None

    def may_run(self) -> bool:
        """Send the call to the runner, and return whether the real tool should run."""
        self._answer = tell_runner("call", self._call | {"can_run": True})
        return "run" in self._answer

    def answer(self) -> Any:
        """Return the runner's answer as the tool's declared type, or raise its refusal.

        The run's context is first changed as the tool's body would have changed it.
        """
        result, error = self._answer["result"], self._answer["error"]
        if self._answer["source"] == "gap":
            # A gap is not the tool's refusal, so it never gets the tool's own exception.
            raise ToolError(error)
        command = self._body.carry_out(self._answer)
        if command is not None:
            return command
        if error is not None:
            raise exception_for(self._tool, self._name, self._given.arguments, error)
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


def model_arguments(
    function: Callable[..., Any], given: BoundArguments, known: list[str] | None
) -> dict[str, Any]:
    """Return the arguments that the model sent, without those that a framework added.

    `known` names the arguments that the tool was ever seen to get.
    """
    arguments: dict[str, Any] = {}
    for name, value in given.arguments.items():
        parameter = given.signature.parameters[name]
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= {k: v for k, v in value.items() if not _is_context(type(v))}
        elif name not in ("self", "cls") and not is_from_framework(function, parameter, value):
            # Frameworks fill defaults in, and an argument that its rule never saw would be a gap.
            may_be_unsent = value is None or (known is not None and name not in known)
            if not (may_be_unsent and _is_default(parameter, value)):
                arguments[name] = value
    return _flattened(as_json(arguments, exclude_unset=True), known or [])


def is_from_framework(function: Callable[..., Any], parameter: Parameter, value: Any) -> bool:
    """Return whether a framework passed this argument, and not the model."""
    return _is_context(type(value)) or _is_context(resolved(function, parameter.annotation))


def _is_context(annotation: Any) -> bool:
    """Return whether a type or an annotation is one of the context objects of a framework."""
    if isinstance(annotation, str):
        return bool(_CONTEXT_IN_TEXT.search(annotation))
    origin = get_origin(annotation)
    if origin in (Annotated, Union, UnionType):
        return any(_is_context(p) for p in get_args(annotation) if not isinstance(p, str))
    kind = origin or annotation
    kinds = lineage(kind if isinstance(kind, type) else type(kind))
    return any(package in FRAMEWORKS and name in _CONTEXTS for package, name in kinds)


def _is_default(parameter: Parameter, value: Any) -> bool:
    default = parameter.default
    default = default.default if ("pydantic", "FieldInfo") in lineage(type(default)) else default
    return type(value) is type(default) and as_json(value, True) == as_json(default, True)


def _flattened(arguments: dict[str, Any], known: list[str]) -> dict[str, Any]:
    """Unwrap a lone object, whose fields pydantic-ai shows the model as the tool's arguments."""
    if len(arguments) == 1:
        [(name, fields)] = arguments.items()
        if isinstance(fields, dict) and name not in known and fields.keys() & known:
            return fields
    return arguments
