"""Tells whether this process is a trial, and talks to the trial's runner if so."""

import math
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn, cast

TRIAL_URL = "AFTERRUN_TRIAL_URL"


class ToolError(Exception):
    """Raised by a wrapped tool in a trial when the environment refuses or cannot answer.

    A refusal is also an instance of the exception that the real tool raises.
    """


def _report_and_raise(reason: str) -> NoReturn:
    tell_runner("give-up", {"reason": reason})
    raise ToolError(reason)


class _Trial:
    """What this process knows about the trial that it runs."""

    def __init__(self) -> None:
        # The marked functions, by tool name. This stays empty in production, where tools that are
        # made for each request would pile up.
        self.wrapped: dict[str, list[object]] = {}
        # Whether a whole agent was marked, so that each of its tools is wrapped as it is used.
        self.marks_every_tool = False
        # The names of the parts of the run's context that tools have set.
        self.context_parts: set[str] = set()
        # Ends the trial for a shortcoming of Afterrun's, which must not count against the agent.
        self.give_up: Callable[[str], NoReturn] = _report_and_raise


current = _Trial()


def in_trial() -> bool:
    """Return whether this process is a trial, so that code which must not run in one can skip."""
    return TRIAL_URL in os.environ


def register_as_afterrun_sdk() -> None:
    """Make `import afterrun_sdk` give this copy, so that user code shares its state and errors."""
    sys.modules["afterrun_sdk"] = sys.modules[str(__package__)]


def tell_runner(route: str, message: dict[str, Any]) -> dict[str, Any]:
    """POST a message to a route of the trial's runner, past any proxy, and return its reply."""
    import json
    from urllib import request

    url, body = f"{os.environ[TRIAL_URL]}/{route}", json.dumps(as_json(message)).encode()
    # `build_opener` is avoided, since from Python 3.12 it loads every certificate each time.
    opener = request.OpenerDirector()
    for handler in (
        request.HTTPHandler,
        request.HTTPErrorProcessor,
        request.HTTPDefaultErrorHandler,
    ):
        opener.add_handler(handler())
    with opener.open(request.Request(url, body, {"Content-Type": "application/json"})) as reply:
        return cast(dict[str, Any], json.load(reply))


def as_json(value: Any, exclude_unset: bool = False) -> Any:
    """Return a value as JSON's types. Only one that has other types needs pydantic."""
    if _is_json(value):
        return value
    adapter = import_pydantic().TypeAdapter(Any)
    return adapter.dump_python(
        value, mode="json", by_alias=True, exclude_unset=exclude_unset, fallback=str
    )


def import_pydantic() -> Any:
    """Return pydantic, or give the trial up if it is not installed."""
    try:
        import pydantic
    except ImportError:
        current.give_up(
            "a tool takes or returns a type that is not JSON's, and converting it needs pydantic. "
            "Install pydantic where the agent's trials run."
        )
    return pydantic


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    return is_number or value is None or type(value) in (str, bool)
