"""Works out whether any agent could pass a task, from its tool rules, seed and history.

A task cannot be passed if no tool brings about an expected value, if it starts after the mistake,
or if it expects a value that the agent has no way to know.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from afterrun.errors import Unknown
from afterrun.graders import answer, outcome, trajectory
from afterrun.graders.claims import no_false_claim
from afterrun.graders.comparison import Comparison, holds_sequence
from afterrun.graders.grader import Grader
from afterrun.model import naming
from afterrun.model.grading import Episode
from afterrun.model.outcome import Outcome, Record, RecordId, RecordWrite, may_be_same
from afterrun.model.transcript import Message, ToolCall, Transcript
from afterrun.model.values import Json, as_text, decoded, leaves, quoted
from afterrun.replay.environment.recorded import tables_of_other_seeds
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.expressions import (
    EACH,
    GUESS,
    Arguments,
    MissingValue,
    Partial,
    formulas_in,
    holds,
    look_up,
    names_under,
    render,
    whole_formula,
)
from afterrun.replay.simulators.records.rules import EVERY_FIELD, Rule, Writing
from afterrun.replay.simulators.records.state import Seed
from afterrun.replay.tasks.task import Task
from afterrun.replay.validate.playback import (
    Playback,
    copied_argument,
    effects_of,
    grader_path,
    keys_in,
    writers_of,
)

Level = Literal["unsound", "warning"]
Topic = Literal["file", "grader", "reference", "recorded", "idle", "value", "trials", "suite"]

_ObstacleKind = Literal["unseen", "unset", "unknown", "other value", "other shape", "refused"]
_MAX_STATES = 200


@dataclass(frozen=True)
class Finding:
    """One problem with a task or a suite, and what to do about it."""

    level: Level
    check: Topic
    cause: str
    next_step: str


@dataclass(frozen=True)
class Expectation:
    """The value that one `state` grader expects at a path."""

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
    """The reason why the tool rules cannot bring about an expected value."""

    kind: _ObstacleKind
    cause: str
    next_step: str

    @property
    def finding(self) -> Finding:
        return Finding("unsound", "reference", f"no agent can pass: {self.cause}", self.next_step)


def _expectations(task: Task, graders: list[Grader]) -> list[Expectation]:
    return [
        Expectation(grader, grader_path(task, grader))
        for grader in graders
        if grader.check is outcome.state and grader.options.gates
    ]


def unmet_expectations(
    task: Task, graders: list[Grader], plays: list[Playback], recorded: Playback | None
) -> Iterator[tuple[Expectation, Obstacle | None]]:
    """Yield the expectations that no playback meets, each with its obstacle if it has one.

    The recorded run does not count where no rule can work out the value, because its recording
    serves only an agent that repeats that run.
    """
    met = {grade.grader for play in plays for grade in play.graded("pass")}
    replayed = {grade.grader for grade in recorded.graded("pass")} if recorded else set()
    for expected in _expectations(task, graders):
        if expected.grader.name not in met:
            obstacle = _obstacle_to(expected, task)
            if expected.grader.name not in replayed or (obstacle and obstacle.kind == "unknown"):
                yield expected, obstacle


def _obstacle_to(expected: Expectation, task: Task) -> Obstacle | None:
    """Return what keeps every agent from meeting the expectation.

    Return None if the rules leave room for doubt, as tools written in Python do.
    """
    if task.rules.code or len(expected.path) < 3:
        return None
    table, key, field, *_ = expected.path
    if task.fixture and task.fixture.holds(table):
        return None
    context = CallContext(task.spec.context, task.spec.now)
    if table in tables_of_other_seeds(task.spec.seeds, task.rules, context):
        return None  # no rule says what another simulator's tools can write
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
    found = [_obstacle_in_writing(tool, one, expected, record, may_shrink) for tool, one in setters]
    able = [setter for setter, obstacle in zip(setters, found, strict=True) if not obstacle]
    if any(obstacle and obstacle.kind == "unknown" for obstacle in found):
        able = [(tool, one) for tool, one in able if _may_append(one, expected, record)]
    if able:
        return _obstacle_if_all_refuse(able, [one for _, one in updates], record, f"{table}.{key}")
    obstacles = list(filter(None, found))
    if all(one.kind == "other value" for one in obstacles):
        causes = "; ".join(dict.fromkeys(one.cause for one in obstacles))
        return Obstacle("other value", causes, obstacles[0].next_step)
    return next(one for one in obstacles if one.kind != "other value")


def list_order_findings(task: Task, graders: list[Grader]) -> Iterator[Finding]:
    """Yield a finding for each expected list that a correct agent may write in another order."""
    for expected in _expectations(task, graders):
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
    """Return whether every tool that writes the list at this path sorts it."""
    formulas = [
        whole_formula(one.sets.get(path[2])) or ""
        for rule in task.rules.tools.values()
        for one in (rule, *rule.also)
        if len(path) > 2 and one.updates == path[0] and _writes(one, path[2])
    ]
    return bool(formulas) and all(formula.startswith("sorted(") for formula in formulas)


def _writes(writing: Writing, field: str) -> bool:
    return any(name in (field, EVERY_FIELD) or "$" in name for name in writing.fields_written)


def _obstacle_in_writing(
    tool: str, writing: Writing, expected: Expectation, record: Record, may_shrink: bool
) -> Obstacle | None:
    """Return why this write cannot give the expected value, or None if it may."""
    _, _, field, *inner = expected.path
    items, whole = record.get(field), expected.value
    if field in writing.sets:
        return _obstacle_in_template(tool, writing.sets[field], inner, expected)
    if field in writing.edits:
        sets = writing.edits[field].sets
        if len(inner) > 1 and inner[1] not in sets:
            return _other_value(f"{tool} does not set {inner[1]}")
        return _obstacle_in_template(tool, sets, inner[1:], expected, is_part=len(inner) < 2)
    if field in writing.appends:
        if inner and isinstance(items, list) and inner[0] in map(str, range(len(items))):
            return None if may_shrink else _other_value(f"{tool} only adds to {field}")
        added = writing.appends[field]
        is_list = isinstance(added, list) or (isinstance(added, dict) and EACH in added)
        item = added if not is_list else added.get("as") if EACH in added else (added or [None])[0]
        if obstacle := _obstacle_in_template(tool, item, inner[1:], expected, is_part=True):
            return obstacle
        if not inner and not may_shrink and not _contains_all(whole, items or []):
            step = "Expect the whole list, with the items that it starts with."
            return Obstacle("other shape", f"{tool} only adds to {field}: {quoted(items)}", step)
    elif field in writing.removes and not inner and items and not _contains_all(items, whole):
        return _other_value(f"{tool} only removes from {field}")
    return None


def _may_append(writing: Writing, expected: Expectation, record: Record) -> bool:
    """Return whether the expected list ends as this tool would leave it, if it adds to the list."""
    if len(expected.path) > 3 or expected.path[2] not in writing.appends:
        return True
    added = render(writing.appends[expected.path[2]], {"record": record, "args": Partial()})
    added = added if isinstance(added, list) else [added]
    items = expected.value if isinstance(expected.value, list) else [expected.value]
    return may_be_same(added, items[-len(added) :])


def _contains_all(items: Json, some: Json) -> bool:
    items, some = (one if isinstance(one, list) else [one] for one in (items, some))
    return all(any(Comparison().equal(one, item) for item in items) for one in some)


def _obstacle_in_template(
    tool: str, template: Json, inner: list[str], expected: Expectation, is_part: bool = False
) -> Obstacle | None:
    """Return why a template cannot give the expected value, or None if it may.

    `inner` is the path within the template. With `is_part`, it gives only part of the value.
    """
    for part in inner:
        if isinstance(template, dict) and EACH in template:
            template = template.get("as")
        elif isinstance(template, dict) and GUESS not in template:
            if part not in template:
                return None
            template = template[part]
        elif isinstance(template, list):
            with suppress(MissingValue, IndexError):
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


def _obstacle_if_all_refuse(
    able: Sequence[tuple[str, Writing]], updates: Sequence[Writing], record: Record, name: str
) -> Obstacle | None:
    """Return an obstacle if the tools refuse the record in every state that writes can reach."""
    states = [record]
    for state in states:
        if len(states) > _MAX_STATES or not all(_refusing_condition(one, state) for _, one in able):
            return None
        for writing in updates:
            after = _record_after(writing, state)
            if not _refusing_condition(writing, state) and after not in states:
                states.append(after)
    tool, writing = able[0]
    return Obstacle(
        "refused",
        f"{tool} does not accept {name}, where {_refusing_condition(writing, record)}",
        "Expect something else, change the seed with --set, or correct the rule in "
        "evals/tools.yaml.",
    )


def _refusing_condition(writing: Writing, record: Record) -> str | None:
    """Return a condition that stops the tool on this record, whatever its arguments are."""
    if isinstance(writing, Rule):
        for condition in [*(refusal.when for refusal in writing.refuses), *writing.untested]:
            with suppress(MissingValue):
                if "args" not in condition and holds(
                    condition, {"record": record, "args": Arguments()}
                ):
                    return condition
    return None


def _record_after(writing: Writing, record: Record) -> Record:
    """Return the record after a write. Fields that depend on the arguments become unknown."""
    kept = {name: value for name, value in record.items() if not _writes(writing, name)}
    fixed = {
        name: render(template, {})
        for name, template in writing.sets.items()
        if not any(formulas_in(template)) and not _is_unknown(template)
    }
    return Partial(kept | fixed)


@dataclass(frozen=True)
class Mistake:
    """Something that the agent did wrong in a task's history."""

    turn: int
    """The number of the user's message that it followed, counted from 1."""
    what: str

    @property
    def finding(self) -> Finding:
        cause = f"it starts after the mistake: in turn {self.turn}, {self.what}"
        return Finding("unsound", "reference", cause, f"Promote it with --turn {self.turn}.")


def mistake_in_history(
    task: Task, expected: Expectation, obstacle: Obstacle | None
) -> Mistake | None:
    """Return where the history went wrong, for an expectation that the seed does not meet.

    Return None if the tools can mend the mistake and the user asks for that, which is a fair task.
    """
    if not task.spec.history or len(expected.path) < 3:
        return None
    table, key, field, *_ = expected.path
    touches = [
        (turn, one) for turn, found, one in _conversation_writes(task) if found == (table, key)
    ]
    if not obstacle:
        is_tried = any(turn is None and field in one.fields for turn, one in touches)
        if is_tried or _is_asked_for(task, expected) or not task.spec.recorded.transcript:
            return None
    is_blocked = obstacle is not None and obstacle.kind == "refused"
    for turn, touch in reversed(touches):
        if turn and (is_blocked or field in touch.fields):
            return Mistake(turn, f"{touch.write.tool} wrote to {table}.{key}")
    return None if obstacle or task.recorded_calls else _false_claim(task.history)


def last_write_in_history(task: Task) -> Mistake | None:
    earlier = [(turn, found, one) for turn, found, one in _conversation_writes(task) if turn]
    for turn, (table, key), touch in earlier[-1:]:
        return Mistake(turn, f"{touch.write.tool} wrote to {table}.{key}")
    return None


def turns_of_calls(messages: list[Message]) -> Iterator[tuple[int, ToolCall]]:
    """Yield each call with the number of the user's message that it follows.

    A call before the first message is in turn 0, where no task can start.
    """
    turn = 0
    for message in messages:
        turn += message.role == "user" and bool(message.content) and not message.nested
        yield from ((turn, call) for call in message.tool_calls)


def _conversation_writes(task: Task) -> list[tuple[int | None, RecordId, RecordWrite]]:
    """Return the conversation's writes in order, each with its turn if it is in the history."""
    earlier = list(turns_of_calls(task.history))
    own = [
        ToolCall(call.tool, call.arguments, call.result, call.error, answered=True)
        for call in task.spec.recorded.calls
    ]
    context = CallContext(task.spec.context, task.spec.now)
    effects = effects_of([call for _, call in earlier] + own, Seed(), task.rules, context)
    steps = [(t.write.step or 0, found, t) for found, e in effects.items() for t in e.touches]
    return [
        (earlier[step][0] if step < len(earlier) else None, found, touch)
        for step, found, touch in sorted(steps, key=lambda one: one[0])
        if touch.made
    ]


def _is_asked_for(task: Task, expected: Expectation) -> bool:
    said = "\n".join([task.spec.input, *task.spec.turns])
    texts = [as_text(leaf) for leaf in leaves(expected.value) if leaf not in ("", None)]
    return any(Comparison().occurs(text, said) is not False for text in texts)


def _false_claim(history: list[Message]) -> Mistake | None:
    """Return the first turn in which the agent claimed something that it had not done.

    An agent that has said it is done gets no reason from a later turn to do the job.
    """
    starts = [at for at, message in enumerate(history) if message.role == "user"]
    for turn, (start, end) in enumerate(zip(starts, [*starts[1:], None], strict=False), 1):
        made = Transcript("", history=history[:start], messages=history[start:end])
        with suppress(Unknown):
            if no_false_claim(Episode(made, Outcome)).verdict == "fail":
                return Mistake(turn, "the agent claimed what it had not done")
    return None


def unknowable_values(
    task: Task, graders: list[Grader], reference: Playback | None, plays: list[Playback]
) -> Iterator[Finding]:
    """Yield a finding for each expected value that the task never shows to the agent."""
    known = "\n".join(dict.fromkeys(_visible_texts(task, plays)))
    for grader in graders:
        comparison = Comparison(synonyms=grader.settings.get("synonyms", ()))
        for value in dict.fromkeys(_scalars(_values_to_supply(task, grader, reference))):
            if not comparison.occurs(as_text(value), known):
                is_hopeless = grader.options.gates and _cannot_be_worked_out(value, known)
                yield Finding(
                    "unsound" if is_hopeless else "warning",
                    "value",
                    f"{grader.name} expects {quoted(value)}, which is not in the input, the "
                    "history or a tool's answer",
                    "Correct the value, or put it where the agent can find it"
                    + ("." if is_hopeless else ", unless the agent can work it out."),
                )


def _values_to_supply(task: Task, grader: Grader, reference: Playback | None) -> Json:
    """Return the expected values that the agent has to supply, and that no tool sets by itself."""
    settings = grader.settings
    passed = [*leaves([call.arguments for call in reference.calls])] if reference else []
    match grader.check:
        case trajectory.called:
            return settings["arguments"]
        case answer.contains:
            return settings["text"]
        case answer.number if settings["tolerance"] is None:
            return decoded(str(settings["equals"]))
        case outcome.state if _is_copied_from_an_argument(task, grader_path(task, grader)):
            return settings["equals"]
        case outcome.state:
            return [value for value in leaves(settings["equals"]) if value in passed]
        case outcome.same_outcome if reference:
            written = [change.after for change in reference.trial.outcome.changes or []]
            return [value for value in leaves(written) if value in passed]
    return None


def _is_copied_from_an_argument(task: Task, path: list[str]) -> bool:
    writings = writers_of(task.rules, path).values() if len(path) > 2 else []
    templates = [writing.sets.get(path[2]) for writing in writings]
    return bool(templates) and all(map(copied_argument, templates))


def _visible_texts(task: Task, plays: list[Playback]) -> Iterator[str]:
    """Yield every text that an agent can see in this task."""
    spec, rules = task.spec, task.rules
    said = [spec.input, spec.turns, spec.history, spec.context, spec.now and str(spec.now)]
    declared = [[tool.description, tool.parameters] for tool in spec.tools]
    shown = {
        one.table for rule in rules.tools.values() for one in rule.by_table if not one.written_table
    }
    seeded = [rows for table, rows in spec.seed.items() if rules.code or table in shown]
    recorded = [[call.result, call.error] for call in spec.recordings]
    yield from _texts([said, declared, seeded, [list(rows) for rows in seeded], recorded])
    # Nothing says which parts of another simulator's seed its tools show, so all of it counts.
    yield from _texts([spec.seeds, [*keys_in([*spec.seeds.values()])]])
    copied = task.copied_tables()
    yield from _texts([copied, [*keys_in(copied)]])
    for play in plays:
        # An answer that repeats what the agent passed has told it nothing.
        passed: set[str] = set()
        for call in play.calls:
            passed.update(_texts(call.arguments))
            yield from (text for text in _texts(call.result) if not _repeats(text, passed))


def _repeats(text: str, passed: set[str]) -> bool:
    return text in passed or any(len(value) > 3 and value in text for value in passed)


def _texts(value: Json) -> Iterator[str]:
    """Yield the values as text, also from inside JSON text, as a history holds tools' answers."""
    for leaf in _scalars(value):
        inner = decoded(leaf)
        yield from _texts(inner) if isinstance(inner, dict | list) else [as_text(leaf)]


def _scalars(value: Json) -> Iterator[Json]:
    return (leaf for leaf in leaves(value) if leaf != "" and not isinstance(leaf, bool | None))


def _cannot_be_worked_out(value: Json, known: str) -> bool:
    """Return whether the value is like an id, which an agent has to be shown.

    Amounts and dates can be computed, and words may be in the system prompt.
    """
    if not isinstance(value, str) or naming.is_date(value) or naming.is_time(value):
        return False
    is_named = re.search(r"[^\W\d]", value) and not re.match(r"\W*\d[\d.,:]*\W*\w*$", value)
    return bool(is_named) and not {*re.findall(r"\d{2,}", value)} <= {*re.findall(r"\d+", known)}
