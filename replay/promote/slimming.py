"""Leaves out of a task the recorded results that its seed and the rules give anyway.

The file is then smaller, and an edit to its seed is not overruled by a stale recording.
"""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json
from afterrun.project.yaml_files import YamlFile
from afterrun.replay.environment.environment import Answer
from afterrun.replay.environment.fidelity import is_equal
from afterrun.replay.simulators.records.following import has_unknown_effect
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.scope import Setting, given, scope_of
from afterrun.replay.simulators.records.sightings import sightings
from afterrun.replay.tasks.task import Task

_ROUNDS = 8


def in_full(call: ToolCall) -> dict[str, Json]:
    entry = {"tool": call.name, "arguments": call.arguments}
    if call.error is not None:
        return entry | {"error": call.error}
    return entry | {"result": call.result} if call.answered else entry


def slim_calls(
    document: dict[str, Json], calls: list[ToolCall], rules: Rules, setting: Setting
) -> list[Json]:
    """Return the entries for `recorded.calls`, such that each call gets its real answer again."""
    rules = replace(rules, code=None)  # the task should outlast the user's code
    entries = [_in_short(call, rules, setting) for call in calls]
    for _ in range(_ROUNDS):  # putting one result back can change the answers after it
        earlier = list(entries)
        for at, answer in _answers(document, entries, calls, rules):
            call, is_kept = calls[at], entries[at].keys() & {"result", "error"}
            if is_kept and answer.source != "recorded" and not is_equal(answer, call):
                entries[at] = in_full(call) | {"overrides_rule": True}
            elif not is_kept and (answer.estimated or not is_equal(answer, call)):
                entries[at] = in_full(call)
        if entries == earlier:
            return entries
    return [in_full(call) | {"overrides_rule": True} for call in calls]


def _answers(
    document: dict[str, Json], entries: list[Json], calls: list[ToolCall], rules: Rules
) -> list[tuple[int, Answer]]:
    task = Task.of(YamlFile(Path(), document | {"recorded": {"calls": entries}}), rules)
    with closing(task.environment()) as environment:
        return [
            (at, environment.call(call.name, call.arguments))
            for at, call in enumerate(calls)
            if isinstance(call.arguments, dict)
        ]


def _in_short(call: ToolCall, rules: Rules, setting: Setting) -> dict[str, Json]:
    entry, rule = {"tool": call.name, "arguments": call.arguments}, rules[call.name]
    if not call.answered or has_unknown_effect(call, rules) or not isinstance(call.arguments, dict):
        return in_full(call)
    if is_refusal(call):
        return entry | {"refused": True}
    if rule.lists or rule.finds:
        seen = sightings(call, rules, scope_of(given(call.arguments), setting))
        return entry | {"found": [sighting.key for sighting in seen]}
    return entry
