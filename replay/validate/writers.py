"""What the tool rules say of who writes a field, and from what."""

import re
from collections.abc import Sequence

from afterrun.graders.grader import Grader
from afterrun.model.values import Json, resolve_path, same
from afterrun.replay.simulators.records.rules import Rules, Writing
from afterrun.replay.tasks.task import Task


def path_in(task: Task, grader: Grader) -> list[str]:
    """Return a grader's path as the task's seed resolves it, or nothing if it has none."""
    path = grader.settings.get("path")
    is_parts = isinstance(path, list) and all(isinstance(part, str) for part in path)
    return resolve_path(path or [], task.spec.seed) if is_parts else []


def writers_of(rules: Rules, path: Sequence[str]) -> dict[str, Writing]:
    """By tool, the part of its rule that may write at or under this path."""
    return {
        tool: writing
        for tool, rule in rules.tools.items()
        for writing in (rule, *rule.also)
        if writing.written_table == path[0]
        and (len(path) < 3 or not writing.updates or path[2] in writing.fields_written)
    }


def argument_copied(template: Json) -> str | None:
    found = isinstance(template, str) and re.fullmatch(r"\$args\.(\w+)", template)
    return found[1] if found else None


def may_set(writing: Writing, field: str, value: Json) -> bool:
    template = writing.sets.get(field)
    return not isinstance(template, str) or "$" in template or same(template, value)
