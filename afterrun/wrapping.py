"""`@afterrun.tool`. This runs in production, so it imports next to nothing until a trial."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

from afterrun.errors import ToolError

TRIAL_URL = "AFTERRUN_TRIAL_URL"
_MODEL_MARKS = ("__dataclass_fields__", "model_fields")

Function = TypeVar("Function", bound=Callable[..., Any])

# Filled only in a trial: in production, tools made for each request would pile up here.
wrapped: dict[str, list[object]] = {}


def in_trial() -> bool:
    """Whether this process is a trial, so that code which must not run in one can stand aside."""
    return TRIAL_URL in os.environ


def tool(function: Function) -> Function:
    """Marks a tool. In production it runs as written; in a trial the environment answers."""
    if not inspect.isroutine(function):
        raise TypeError(
            f"@afterrun.tool takes a function, not {type(function).__name__}: "
            "put it directly above the def, below the framework's decorator"
        )
    if in_trial():
        wrapped.setdefault(function.__name__, []).append(inspect.unwrap(function))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not in_trial():
            return function(*args, **kwargs)
        asked = _Call(function, args, kwargs)
        if not asked.may_run():
            return asked.answer()
        with asked:
            asked.result = function(*args, **kwargs)
        return asked.result

    @functools.wraps(function)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        if not in_trial():
            return await function(*args, **kwargs)
        import asyncio

        asked = _Call(function, args, kwargs)
        if not await asyncio.to_thread(asked.may_run):
            return asked.answer()
        with asked:
            asked.result = await function(*args, **kwargs)
        return asked.result

    return cast(Function, call_async if inspect.iscoroutinefunction(function) else call)


def tell_runner(route: str, message: dict[str, Any]) -> dict[str, Any]:
    import json
    from urllib.request import ProxyHandler, Request, build_opener

    from pydantic_core import to_json

    body, url = to_json(message, fallback=str), f"{os.environ[TRIAL_URL]}/{route}"
    request = Request(url, body, {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request) as reply:
        return cast(dict[str, Any], json.load(reply))


class _Call:
    """One call in a trial. As a context, it reports what came of a tool that ran for real."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._function = function
        self._call = {"name": function.__name__, "arguments": _arguments(function, args, kwargs)}
        self.result: Any = None

    def may_run(self) -> bool:
        self._answer = tell_runner("call", self._call | {"can_run": True})
        return "run" in self._answer

    def answer(self) -> Any:
        if self._answer["error"] is not None:
            raise ToolError(self._answer["error"])
        return _as_declared(self._function, self._answer["result"])

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        ran = {"error": str(error) or repr(error)} if error else {"result": self.result}
        tell_runner("call", self._call | {"ran": ran})


def _arguments(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments as a model would have sent them."""
    signature = inspect.signature(function)
    arguments: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        parameter = signature.parameters[name]
        left_out = value is None and parameter.default is None
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments.update(value)
        elif name not in ("self", "cls") and not left_out:
            arguments[name] = value
    return arguments


def _as_declared(function: Callable[..., Any], result: Any) -> Any:
    """A trace holds results as JSON; the agent's code expects what the function returns."""
    import json
    from typing import get_args, get_type_hints

    try:
        declared: Any = get_type_hints(function).get("return")
    except NameError:  # an annotation that only a type checker can resolve
        return result
    if declared is str and not isinstance(result, str):
        return json.dumps(result, ensure_ascii=False)
    if isinstance(result, dict | list) and any(
        hasattr(kind, mark) for kind in (declared, *get_args(declared)) for mark in _MODEL_MARKS
    ):
        from pydantic import TypeAdapter

        return TypeAdapter(declared).validate_python(result)
    return result
