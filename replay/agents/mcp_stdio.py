"""The process that an agent's MCP client starts. It passes calls on to the trial's runner."""

import json
import os
import sys
from contextlib import suppress
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from afterrun.model.transcript import ToolDefinition
from afterrun.model.values import Json
from afterrun.sdk.trial import TRIAL_URL, in_trial, tell_runner


def main() -> None:
    if not in_trial():
        sys.exit(f"{TRIAL_URL} is not set. Start this with the `env` of the task's `mcp.stdio`.")
    try:
        from afterrun.replay.agents.mcp_tools import over_stdio
    except ImportError:
        with suppress(HTTPError):
            _get("mcp")  # the runner lacks it too, and so learns that the agent is not at fault
        sys.exit("MCP is not installed. Install afterrun[mcp].")
    over_stdio([ToolDefinition(**tool) for tool in _get("tools")], _call)


def _get(route: str) -> Json:
    with build_opener(ProxyHandler({})).open(f"{os.environ[TRIAL_URL]}/{route}") as reply:
        return json.load(reply)


def _call(name: str, arguments: dict[str, Json]) -> dict[str, Json]:
    return tell_runner("call", {"name": name, "arguments": arguments})


if __name__ == "__main__":
    main()
