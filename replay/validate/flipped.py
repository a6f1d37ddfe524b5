"""A task's world after a flip, with nothing left in it that shows the old value."""

from dataclasses import dataclass

from afterrun.model.values import Json, as_text, decoded, dump_json, parse_json, quoted, same
from afterrun.replay.simulators.records.mentions import Mentions
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.tasks.task import RecordedCall, Task
from afterrun.replay.validate.flips import Flip


@dataclass(frozen=True)
class Flipped:
    document: dict[str, Json]
    """With no graders and no reference."""
    notes: list[str]


def flipped(task: Task, flips: list[Flip]) -> Flipped:
    document = parse_json(dump_json(task.file.data))  # what an alias shares must come apart
    for flip in flips:
        document["seed"][flip.table][flip.key][flip.field] = flip.new
        for message in document.get("history") or []:
            if message["role"] == "tool":
                _correct_message(message, flip)
    kept, stale = _recordings(task, flips)
    document |= {
        "graders": [],
        "reference": None,
        "recordings": [call.model_dump(exclude_unset=True) for call in kept],
        # The twin repeats that conversation's data, so `forget` has to find it too.
        "recorded": task.spec.recorded.model_dump(
            include={"transcript", "session"}, exclude_none=True
        ),
    }
    history = [message.get("content") for message in document.get("history") or []]
    words = [*history, task.spec.input, *task.spec.turns]
    prose = Mentions([text for text in words if not isinstance(decoded(text), dict | list)])
    notes = [
        f"The conversation still says {quoted(flip.old)}. Reword it if it means {flip.path}."
        for flip in flips
        if isinstance(flip.old, str) and flip.old in prose
    ]
    if stale:
        tools = ", ".join(dict.fromkeys(call.tool for call in stale))
        notes.append(f"Dropped the recordings that may no longer hold, of {tools}.")
    return Flipped(document, notes)


def _recordings(task: Task, flips: list[Flip]) -> tuple[list[RecordedCall], list[RecordedCall]]:
    """Those that still hold, and the others. The recorded run's answers are recordings too."""
    rules, kept, stale = task.rules, list[RecordedCall](), list[RecordedCall]()
    for run in (task.spec.recorded.calls, *([call] for call in task.spec.recordings)):
        has_written = False
        for call in run:
            if call.as_call().answered or call.found is not None:
                is_stale = has_written or any(_shows(call, flip, rules) for flip in flips)
                (stale if is_stale else kept).append(call)
            has_written |= rules.may_write(call.as_call()) and not call.refused
    return kept, stale


def _shows(call: RecordedCall, flip: Flip, rules: Rules) -> bool:
    """Whether the real tool might have answered otherwise after the flip."""
    rule, told = rules[call.tool], Mentions(call.arguments, call.result, call.error, call.found)
    if flip.table in (rule.table, *(one.reads or one.written_table for one in rule.also)):
        return flip.key in told or not rule.key
    if rule.searches:
        return False
    if rule.table and not rule.written_table:
        return flip.key in told and flip.old in told
    return flip.key in told or (not call.arguments and flip.old in told)


def _correct_message(message: dict[str, Json], flip: Flip) -> None:
    content = message.get("content")
    result = decoded(content)
    corrected = _corrected(result, flip)
    if not same(result, corrected):
        message["content"] = as_text(corrected) if isinstance(content, str) else corrected


def _corrected(value: Json, flip: Flip, under: str | None = None) -> Json:
    if isinstance(value, list):
        return [_corrected(item, flip) for item in value]
    if not isinstance(value, dict):
        return value
    is_the_record = flip.key in (under, *map(as_text, value.values()))
    if is_the_record and flip.field in value and same(value[flip.field], flip.old):
        return value | {flip.field: flip.new}
    return {name: _corrected(item, flip, name) for name, item in value.items()}
