"""Notices an agent whose model calls tools in plain text, where the gateway cannot answer them."""

import re
from collections.abc import Collection

from afterrun.collector.messages import read_response
from afterrun.model.values import dump_json
from afterrun.replay.gateway.apis.protocol import Round


class TextCalls:
    """Finds known tools that a prompt describes and a reply calls, but that no request offers.

    A planner may name a tool that another request then offers, so only a whole trial can tell.
    """

    def __init__(self, known: Collection[str]) -> None:
        names = "|".join(map(re.escape, known)) or "(?!)"
        # These are the forms of ReAct, of JSON and XML, and of code.
        self._call = re.compile(
            rf"""(?:Action\W{{1,5}}|: ?["']|[<>])({names})\b(?! \w)|\b({names})\("""
        )
        self._written: set[str] = set()
        self._offered: set[str] = set()

    def add(self, one: Round, offered: Collection[str]) -> None:
        self._offered.update(offered)
        if one.calls or not (reply := read_response(one.reply).reply):
            return
        names = {"".join(found) for found in self._call.findall(reply.text or "")}
        self._written.update(name for name in names if name in dump_json(one.request))

    def problem(self, answered: set[str]) -> str | None:
        """Return why the trial is void, if it is. Marks may have `answered` some of the tools."""
        if not (tools := sorted(self._written - self._offered - answered)):
            return None
        return (
            f"the model called {tools[0]} in its text and not through the API's tool calls, so the "
            "agent may have run it for real. Mark the agent's tools, and remove `intercept`"
        )
