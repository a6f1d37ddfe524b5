"""Makes recorded tool calls, for the tests of learning and of environments."""

import json

from afterrun.model.transcript import ToolCall
from afterrun.replay.environment.environment import Environment
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.recordings import Recording, recover_seed
from afterrun.replay.simulators.registry import make_simulators


def call(tool, result, /, **arguments):
    return ToolCall(tool, arguments, result, answered=True)


def after(rules, *calls):
    """Return a started environment whose seed and recordings come from these calls."""
    seed = recover_seed([], list(calls), rules, CallContext())
    environment = Environment(make_simulators(rules, runs=[list(map(Recording, calls))]))
    environment.start({"records": seed}, CallContext())
    return environment


def load(project, conversations):
    """Import conversations, which map a number to a list of (tool, arguments, result).

    Each gets the id `run-NUMBER.`.
    """
    lines = []
    for number, calls in conversations.items():
        messages = [{"role": "user", "content": "Please help."}]
        for tool, arguments, result in calls:
            asked = {"id": "c", "function": {"name": tool, "arguments": json.dumps(arguments)}}
            messages.append({"role": "assistant", "tool_calls": [asked]})
            messages.append({"role": "tool", "tool_call_id": "c", "content": json.dumps(result)})
        lines.append(json.dumps({"id": f"run-{number}.", "messages": messages}))
    project.run("import", project.write("runs.jsonl", "\n".join(lines)))
