"""A toy built-in simulator of feature flags. It is the smallest complete one to copy from."""

import json

from afterrun.project.yaml_files import Section
from afterrun.replay.simulators.built_in import BuiltIn
from afterrun.replay.simulators.protocol import Answer, TrackedTables, unknown_outcome


class Flags:
    """Simulates `get_flag(name)` and `set_flag(name, value)`."""

    def __init__(self, tools):
        self.tools = frozenset(tools)

    def recover_seed(self, history, calls, context):
        flags, written = {}, set()
        for call in history:
            if call.error is None:
                flags[call.arguments["name"]] = {"value": call.arguments.get("value", call.result)}
        for call in calls:
            if "value" in call.arguments:
                written.add(call.arguments["name"])
            elif call.error is None and call.arguments["name"] not in written:
                flags[call.arguments["name"]] = {"value": call.result}
        return {"flags": flags}

    def start(self, seed, context):
        self._tables, self._unknown = TrackedTables(seed), None

    def call(self, call):
        flag = self._tables.get("flags", call.arguments.get("name"))
        if flag is None or not self._understands(call):
            self._unknown = f"no answer for {call.name}({json.dumps(call.arguments)}): never seen"
            return Answer(error=self._unknown, source="gap")
        if "value" not in call.arguments:
            return Answer(flag["value"])
        if call.arguments["value"] == "maybe":
            return Answer(error="a flag cannot be maybe", refused=True)
        self._write(call)
        return Answer({"ok": True})

    def observe(self, call):
        if not call.answered or "timed out" in (call.error or "") or not self._understands(call):
            self._unknown = f"the effect of {call.name} is not known"
        elif call.error is None and "value" in call.arguments:
            self._write(call)

    def notice(self, event):
        pass

    def outcome(self):
        return unknown_outcome(self._unknown) if self._unknown else self._tables.outcome()

    def close(self):
        pass

    def _understands(self, call):
        return call.arguments.keys() in ({"name"}, {"name", "value"})

    def _write(self, call):
        self._tables.put(call, "flags", call.arguments["name"], {"value": call.arguments["value"]})


FLAGS = BuiltIn(Section, Flags, propose=lambda conversations, tools, kept: {})
