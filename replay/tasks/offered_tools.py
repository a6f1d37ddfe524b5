"""The tool definitions for an agent that has none of its own: the rebuilt one, or an MCP client."""

import re

from afterrun.model.transcript import ToolCall, ToolDefinition, calls_in
from afterrun.model.values import Json, dump_json
from afterrun.replay.simulators.records.rules_file import as_data
from afterrun.replay.tasks.task import Task

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object"}


def offered_tools(task: Task) -> list[ToolDefinition]:
    """Those that were declared. Where none was, all that the task and the rules know."""
    shared = {tool.name: tool for tool in task.harness.tools} if task.harness else {}
    own = {tool.name: tool for tool in task.spec.tools}
    names = [*shared, *own] if shared else [*own, *sorted(task.tool_names)]
    offered = []
    for name in dict.fromkeys(names):
        known = [tools[name] for tools in (own, shared) if name in tools]
        description = next((tool.description for tool in known if tool.description), None)
        schemas = (tool.parameters for tool in known if isinstance(tool.parameters, dict))
        schema = next(schemas, None) or _worked_out(name, task)
        offered.append(ToolDefinition(name, description, {"type": "object"} | schema))
    return offered


def _worked_out(name: str, task: Task) -> dict[str, Json]:
    """The arguments that its rule reads and its calls passed: names and types, never values."""
    rule = task.rules[name]
    read = rule.arguments_shown() | {rule.searches, rule.limit_argument}
    read |= set(re.findall(r"\bargs\.(\w+)", dump_json(as_data(rule))))
    properties: dict[str, Json] = {argument: {} for argument in sorted(filter(None, read))}
    reference = task.spec.reference.calls if task.spec.reference else []
    solved = [ToolCall(*step) for entry in reference for step in entry.items()]
    for call in [*calls_in(task.history), *task.recorded_calls, *solved]:
        if call.name == name and isinstance(call.arguments, dict):
            properties |= {key: _schema_of(value) for key, value in call.arguments.items()}
    return {"properties": properties}


def _schema_of(value: Json) -> dict[str, Json]:
    if isinstance(value, list):
        return {"type": "array", "items": _schema_of(value[0]) if value else {}}
    return {"type": _TYPES[type(value)]} if type(value) in _TYPES else {}
