"""One call of a wrapped tool in a trial."""

import inspect
import json
from contextvars import ContextVar
from typing import Any

from afterrun.errors import ToolError
from afterrun.wrapping.arguments import as_the_model_sent
from afterrun.wrapping.functions import Tool
from afterrun.wrapping.refusals import refusal
from afterrun.wrapping.results import Misfit, as_declared
from afterrun.wrapping.trial import current, tell_runner

_running: ContextVar[str | None] = ContextVar("afterrun_running_for_real", default=None)


class Call:
    """As a context, it reports what came of a tool that ran for real."""

    def __init__(
        self, tool: Tool, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._tool, self._name = tool, name
        self._given = inspect.signature(tool.function).bind(*args, **kwargs)
        if tool.takes_json:
            arguments = json.loads(args[-1] or "{}")
        else:
            known = current.known_arguments.get(name)
            arguments = as_the_model_sent(tool.function, self._given, known)
        self._call = {"name": name, "arguments": arguments}
        self._is_wrapped_twice = _running.get() == name
        self.result: Any = None

    def may_run(self) -> bool:
        self._answer = tell_runner("call", self._call | {"can_run": True})
        return "run" in self._answer

    def answer(self) -> Any:
        result, error = self._answer["result"], self._answer["error"]
        if self._answer["source"] == "gap":
            raise ToolError(error)  # never the tool's own exception: the tool refused nothing
        if error is not None:
            raise refusal(self._tool, self._name, self._given.arguments, error)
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
