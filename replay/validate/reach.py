"""Whether the tool rules let any agent bring about the value that a `state` grader expects."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from afterrun.graders import outcome
from afterrun.graders.comparison import Comparison, holds_sequence
from afterrun.graders.grader import Grader
from afterrun.model.outcome import Record, may_be_same
from afterrun.model.values import Json, quoted
from afterrun.replay.simulators.records.expressions import (
    Arguments,
    NotThere,
    Partial,
    holds,
    look_up,
    names_under,
)
from afterrun.replay.simulators.records.rules import EVERY_FIELD, Rule, Writing
from afterrun.replay.simulators.records.templates import (
    EACH,
    GUESS,
    formulas_in,
    render,
    whole_formula,
)
from afterrun.replay.tasks.task import Task
from afterrun.replay.validate.findings import Finding
from afterrun.replay.validate.playing import Play
from afterrun.replay.validate.writers import path_in

Kind = Literal["unseen", "unset", "unknown", "other value", "other shape", "refused"]
_MOST_STATES = 200


@dataclass(frozen=True)
class Expected:
    """What one `state` grader wants."""

    grader: Grader
    path: list[str]

    @property
    def value(self) -> Json:
        return self.grader.settings["equals"]

    @property
    def place(self) -> str:
        return ".".join(self.path)

    def is_met_by(self, value: Json) -> bool:
        settings = self.grader.settings
        comparison = Comparison(settings["exact"], settings["synonyms"], any_order=True)
        return comparison.equal(value, self.value) or comparison.equal(value, [self.value])


@dataclass(frozen=True)
class Obstacle:
    kind: Kind
    cause: str
    next_step: str

    @property
    def finding(self) -> Finding:
        return Finding("unsound", "reference", f"no agent can pass: {self.cause}", self.next_step)


def expected_by(task: Task, graders: list[Grader]) -> list[Expected]:
    return [
        Expected(grader, path_in(task, grader))
        for grader in graders
        if grader.check is outcome.state and grader.options.gates
    ]


def still_wanted(
    task: Task, graders: list[Grader], plays: list[Play], recorded: Play | None
) -> Iterator[tuple[Expected, Obstacle | None]]:
    """Yield the expectations that no play shows how to meet, each with what stands in its way.

    A recording may give a value that no rule does, but only to an agent that repeats the run.
    """
    met = {grade.grader for play in plays for grade in play.graded("pass")}
    replayed = {grade.grader for grade in recorded.graded("pass")} if recorded else set()
    for expected in expected_by(task, graders):
        if expected.grader.name not in met:
            obstacle = _obstacle_to(expected, task)
            if expected.grader.name not in replayed or (obstacle and obstacle.kind == "unknown"):
                yield expected, obstacle


def _obstacle_to(expected: Expected, task: Task) -> Obstacle | None:
    """Return None wherever the rules leave room for doubt, as with tools written in Python."""
    if task.rules.code or len(expected.path) < 3:
        return None
    table, key, field, *_ = expected.path
    writings = [
        (tool, one) for tool, rule in task.rules.tools.items() for one in (rule, *rule.also)
    ]
    if any(
        one.creates == table and key not in task.spec.seed.get(table, {}) for _, one in writings
    ):
        return None
    if (record := task.spec.seed.get(table, {}).get(key)) is None:
        step = "Correct the path, or add the record to the seed."
        return Obstacle("unseen", f"the seed has no record {table}.{key}", step)
    if expected.value is None and any(one.deletes == table for _, one in writings):
        return None
    if key in task.spec.partial.get(table, []):
        record = Partial(record)
    updates = [(tool, one) for tool, one in writings if one.updates == table]
    setters = [(tool, one) for tool, one in updates if _writes(one, field)]
    if not setters:
        step = "Add it under a tool's `sets` in evals/tools.yaml, or expect another field."
        return Obstacle("unset", f"no tool rule sets {field} in {table}", step)
    may_shrink = any(field in one.removes for _, one in setters)
    found = [_in_writing(tool, one, expected, record, may_shrink) for tool, one in setters]
    able = [setter for setter, obstacle in zip(setters, found, strict=True) if not obstacle]
    if any(obstacle and obstacle.kind == "unknown" for obstacle in found):
        able = [(tool, one) for tool, one in able if _may_append(one, expected, record)]
    if able:
        return _if_all_refuse(able, [one for _, one in updates], record, f"{table}.{key}")
    obstacles = list(filter(None, found))
    if all(one.kind == "other value" for one in obstacles):
        causes = "; ".join(dict.fromkeys(one.cause for one in obstacles))
        return Obstacle("other value", causes, obstacles[0].next_step)
    return next(one for one in obstacles if one.kind != "other value")


def of_order(task: Task, graders: list[Grader]) -> Iterator[Finding]:
    """Find expected lists that a right agent may write in another order."""
    for expected in expected_by(task, graders):
        items, any_order = expected.value, expected.grader.settings["any_order"]
        if any_order or len(expected.path) != 3 or not isinstance(items, list) or len(items) < 2:
            continue
        step = "Give the grader `any_order: true`"
        if is_sorted_by_tools(task, expected.path):
            with suppress(TypeError):
                if items != sorted(items):
                    cause = f"the tools sort {expected.place}, and it is expected in another order"
                    yield Finding("unsound", "reference", cause, f"{step}.")
        elif any_order is None and not holds_sequence(expected.path[2], items):
            cause = f"an agent that gives {expected.place} in another order is inconclusive"
            yield Finding("unsound", "reference", cause, f"{step}, or `false` if order counts.")


def is_sorted_by_tools(task: Task, path: list[str]) -> bool:
    formulas = [
        whole_formula(one.sets.get(path[2])) or ""
        for rule in task.rules.tools.values()
        for one in (rule, *rule.also)
        if len(path) > 2 and one.updates == path[0] and _writes(one, path[2])
    ]
    return bool(formulas) and all(formula.startswith("sorted(") for formula in formulas)


def _writes(writing: Writing, field: str) -> bool:
    return any(name in (field, EVERY_FIELD) or "$" in name for name in writing.fields_written)


def _in_writing(
    tool: str, writing: Writing, expected: Expected, record: Record, may_shrink: bool
) -> Obstacle | None:
    _, _, field, *inner = expected.path
    items, whole = record.get(field), expected.value
    if field in writing.sets:
        return _in_template(tool, writing.sets[field], inner, expected)
    if field in writing.edits:
        sets = writing.edits[field].sets
        if len(inner) > 1 and inner[1] not in sets:
            return _other_value(f"{tool} does not set {inner[1]}")
        return _in_template(tool, sets, inner[1:], expected, is_part=len(inner) < 2)
    if field in writing.appends:
        if inner and isinstance(items, list) and inner[0] in map(str, range(len(items))):
            return None if may_shrink else _other_value(f"{tool} only adds to {field}")
        added = writing.appends[field]
        is_list = isinstance(added, list) or (isinstance(added, dict) and EACH in added)
        item = added if not is_list else added.get("as") if EACH in added else (added or [None])[0]
        if obstacle := _in_template(tool, item, inner[1:], expected, is_part=True):
            return obstacle
        if not inner and not may_shrink and not _holds_all(whole, items or []):
            step = "Expect the whole list, with the items that it starts with."
            return Obstacle("other shape", f"{tool} only adds to {field}: {quoted(items)}", step)
    elif field in writing.removes and not inner and items and not _holds_all(items, whole):
        return _other_value(f"{tool} only removes from {field}")
    return None


def _may_append(writing: Writing, expected: Expected, record: Record) -> bool:
    """Return whether the expected list ends as this tool would leave it, if it adds to the list."""
    if len(expected.path) > 3 or expected.path[2] not in writing.appends:
        return True
    added = render(writing.appends[expected.path[2]], {"record": record, "args": Partial()})
    added = added if isinstance(added, list) else [added]
    items = expected.value if isinstance(expected.value, list) else [expected.value]
    return may_be_same(added, items[-len(added) :])


def _holds_all(items: Json, some: Json) -> bool:
    items, some = (one if isinstance(one, list) else [one] for one in (items, some))
    return all(any(Comparison().equal(one, item) for item in items) for one in some)


def _in_template(
    tool: str, template: Json, inner: list[str], expected: Expected, is_part: bool = False
) -> Obstacle | None:
    """With `is_part`, the template gives only some of the value."""
    for part in inner:
        if isinstance(template, dict) and EACH in template:
            template = template.get("as")
        elif isinstance(template, dict) and GUESS not in template:
            if part not in template:
                return None
            template = template[part]
        elif isinstance(template, list):
            with suppress(NotThere, IndexError):
                template = look_up(template, [part])
    if _is_unknown(template):
        return Obstacle(
            "unknown",
            f"the rule of {tool} cannot work out {expected.place}",
            "Expect a field that it does work out, name a good run with --like, or complete the "
            "rule in evals/tools.yaml.",
        )
    if is_part:
        return None
    if not any(formulas_in(template)):
        value = render(template, {})
        if not expected.is_met_by(value):
            return _other_value(f"{tool} sets {expected.place} to {quoted(value)}")
    elif isinstance(template, dict) and EACH not in template:
        names = {*template}
        is_fixed = not any(name == EVERY_FIELD or "$" in name for name in names)
        if not isinstance(expected.value, dict) or (is_fixed and not expected.value.keys() & names):
            step = (
                f"Expect one of them, as {expected.place}.{next(iter(template))}, or all as JSON."
            )
            return Obstacle("other shape", f"{expected.place} has {', '.join(template)}", step)
    return None


def _other_value(cause: str) -> Obstacle:
    step = "Correct the expected value, or add the rule that gives it to evals/tools.yaml."
    return Obstacle("other value", cause, step)


def _is_unknown(template: Json) -> bool:
    if isinstance(template, dict):
        return GUESS in template or any(map(_is_unknown, template.values()))
    if isinstance(template, list):
        return any(map(_is_unknown, template))
    return any(
        any(names_under(formula, "unknown")) or re.search(r"\bnew_id\(", formula)
        for formula in formulas_in(template)
    )


def _if_all_refuse(
    able: Sequence[tuple[str, Writing]], updates: Sequence[Writing], record: Record, name: str
) -> Obstacle | None:
    """Try each state of the record that other writes lead to, for one that a tool accepts."""
    states = [record]
    for state in states:
        if len(states) > _MOST_STATES or not all(_refusal(one, state) for _, one in able):
            return None
        for writing in updates:
            after = _after(writing, state)
            if not _refusal(writing, state) and after not in states:
                states.append(after)
    tool, writing = able[0]
    return Obstacle(
        "refused",
        f"{tool} does not accept {name}, where {_refusal(writing, record)}",
        "Expect something else, change the seed with --set, or correct the rule in "
        "evals/tools.yaml.",
    )


def _refusal(writing: Writing, record: Record) -> str | None:
    """Return a condition that stops the tool on this record, whatever its arguments are."""
    if isinstance(writing, Rule):
        for condition in [*(refusal.when for refusal in writing.refuses), *writing.untested]:
            with suppress(NotThere):
                if "args" not in condition and holds(
                    condition, {"record": record, "args": Arguments()}
                ):
                    return condition
    return None


def _after(writing: Writing, record: Record) -> Record:
    """A field that depends on the arguments could then be anything."""
    kept = {name: value for name, value in record.items() if not _writes(writing, name)}
    fixed = {
        name: render(template, {})
        for name, template in writing.sets.items()
        if not any(formulas_in(template)) and not _is_unknown(template)
    }
    return Partial(kept | fixed)
