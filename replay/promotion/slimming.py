"""Leaves out of a task the recorded results that its seed and the rules give anyway.

The file is then smaller, and an edit to its seed is not overruled by a stale recording.
"""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

from afterrun.model.refusals import is_refusal
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, same
from afterrun.replay.rules import Rules
from afterrun.replay.task import Task
from afterrun.replay.world.scope import Setting, given, scope_of
from afterrun.replay.world.sightings import sightings
from afterrun.yaml_files import YamlFile

_ROUNDS = 5


def in_full(call: ToolCall) -> dict[str, Json]:
    entry = {"tool": call.name, "arguments": call.arguments}
    if call.error is not None:
        return entry | {"error": call.error}
    return entry | {"result": call.result} if call.answered else entry


def slim_calls(
    document: dict[str, Json], calls: list[ToolCall], rules: Rules, setting: Setting
) -> list[Json]:
    """The entries for `recorded.calls`."""
    rules = replace(rules, code=None)  # the task should outlast the user's code
    entries = [_in_short(call, rules, setting) for call in calls]
    for _ in range(_ROUNDS):  # putting one result back can change the answers after it
        task = Task.of(YamlFile(Path(), document | {"recorded": {"calls": entries}}), rules)
        earlier = list(entries)
        with closing(task.environment()) as environment:
            for at, call in enumerate(calls):
                if isinstance(call.arguments, dict):
                    answer = environment.call(call.name, call.arguments)
                    if (
                        answer.estimated
                        or answer.error != call.error
                        or not same(answer.result, call.result)
                    ):
                        entries[at] = in_full(call)
        if entries == earlier:
            return entries
    return list(map(in_full, calls))


def _in_short(call: ToolCall, rules: Rules, setting: Setting) -> dict[str, Json]:
    entry, rule = {"tool": call.name, "arguments": call.arguments}, rules[call.name]
    if not call.answered or not isinstance(call.arguments, dict):
        return in_full(call)
    if is_refusal(call):
        return entry | {"refused": True}
    if rule.lists or rule.finds:
        seen = sightings(call, rules, scope_of(given(call.arguments), setting))
        return entry | {"found": [sighting.key for sighting in seen]}
    return entry
