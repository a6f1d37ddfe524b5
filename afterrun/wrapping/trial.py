"""The trial that this process is, if it is one."""

import os
from collections.abc import Callable
from typing import Any, NoReturn, cast

from afterrun.errors import ToolError

TRIAL_URL = "AFTERRUN_TRIAL_URL"


def _raise(reason: str) -> NoReturn:
    raise ToolError(reason)


class _Trial:
    def __init__(self) -> None:
        # Stays empty in production, where tools made for each request would pile up.
        self.wrapped: dict[str, list[object]] = {}
        # By tool, the arguments that its rule or its recordings name.
        self.known_arguments: dict[str, list[str]] = {}
        # For a shortcoming of ours, which must not count against the agent.
        self.give_up: Callable[[str], NoReturn] = _raise


current = _Trial()


def in_trial() -> bool:
    """Whether this process is a trial, so that code which must not run in one can stand aside."""
    return TRIAL_URL in os.environ


def tell_runner(route: str, message: dict[str, Any]) -> dict[str, Any]:
    import json
    from urllib import request

    from pydantic_core import to_json

    body, url = to_json(message, fallback=str), f"{os.environ[TRIAL_URL]}/{route}"
    # Not `build_opener`, which since Python 3.12 loads every certificate each time.
    opener = request.OpenerDirector()
    for handler in (
        request.HTTPHandler,
        request.HTTPErrorProcessor,
        request.HTTPDefaultErrorHandler,
    ):
        opener.add_handler(handler())
    with opener.open(request.Request(url, body, {"Content-Type": "application/json"})) as reply:
        return cast(dict[str, Any], json.load(reply))
