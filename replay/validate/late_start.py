"""Whether a task starts after the mistake that it is meant to catch."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from afterrun.errors import Unknown
from afterrun.graders.claims import no_false_claim
from afterrun.graders.comparison import Comparison
from afterrun.model.grading import Episode
from afterrun.model.outcome import Outcome, RecordId, RecordWrite
from afterrun.model.transcript import Message, ToolCall, Transcript
from afterrun.model.values import as_text, leaves
from afterrun.replay.promote.gathered import Gathered
from afterrun.replay.simulators.records.scope import Setting
from afterrun.replay.simulators.records.state import Seed
from afterrun.replay.tasks.task import Task
from afterrun.replay.validate.findings import Finding
from afterrun.replay.validate.reach import Expected, Obstacle


@dataclass(frozen=True)
class Mistake:
    turn: int
    """The user's message that it followed, counted from 1."""
    what: str

    @property
    def finding(self) -> Finding:
        cause = f"it starts after the mistake: in turn {self.turn}, {self.what}"
        return Finding("unsound", "reference", cause, f"Promote it with --turn {self.turn}.")


def mistake_in_history(task: Task, expected: Expected, obstacle: Obstacle | None) -> Mistake | None:
    """Return where the history went wrong, for an expectation that the seed does not meet.

    A task may well ask the agent to mend a mistake, if the tools can and its user asks for that.
    """
    if not task.spec.history or len(expected.path) < 3:
        return None
    table, key, field, *_ = expected.path
    touches = [(turn, one) for turn, found, one in _touches(task) if found == (table, key)]
    if not obstacle:
        is_tried = any(turn is None and field in one.fields for turn, one in touches)
        if is_tried or _is_asked_for(task, expected) or not task.spec.recorded.transcript:
            return None
    is_blocked = obstacle is not None and obstacle.kind == "refused"
    for turn, touch in reversed(touches):
        if turn and (is_blocked or field in touch.fields):
            return Mistake(turn, f"{touch.write.tool} wrote to {table}.{key}")
    return None if obstacle or task.recorded_calls else _false_claim(task.history)


def last_change(task: Task) -> Mistake | None:
    """Return the history's last write."""
    earlier = [(turn, found, one) for turn, found, one in _touches(task) if turn]
    for turn, (table, key), touch in earlier[-1:]:
        return Mistake(turn, f"{touch.write.tool} wrote to {table}.{key}")
    return None


def turns_of_calls(messages: list[Message]) -> Iterator[tuple[int, ToolCall]]:
    """A call from before the user's first message is in turn 0, where no task can start."""
    turn = 0
    for message in messages:
        turn += message.role == "user" and bool(message.content) and not message.nested
        yield from ((turn, call) for call in message.tool_calls)


def _touches(task: Task) -> list[tuple[int | None, RecordId, RecordWrite]]:
    """Return the conversation's writes in order, each with its turn if it is in the history."""
    earlier = list(turns_of_calls(task.history))
    own = [
        ToolCall(call.tool, call.arguments, call.result, call.error, answered=True)
        for call in task.spec.recorded.calls
    ]
    setting = Setting(task.spec.context, task.spec.now)
    effects = Gathered(Seed(), task.rules, setting, [call for _, call in earlier] + own).effects()
    steps = [(t.write.step or 0, found, t) for found, e in effects.items() for t in e.touches]
    return [
        (earlier[step][0] if step < len(earlier) else None, found, touch)
        for step, found, touch in sorted(steps, key=lambda one: one[0])
        if touch.made
    ]


def _is_asked_for(task: Task, expected: Expected) -> bool:
    said = "\n".join([task.spec.input, *task.spec.turns])
    texts = [as_text(leaf) for leaf in leaves(expected.value) if leaf not in ("", None)]
    return any(Comparison().occurs(text, said) is not False for text in texts)


def _false_claim(history: list[Message]) -> Mistake | None:
    """An agent that has said it is done gets no reason from a later turn to do the job."""
    starts = [at for at, message in enumerate(history) if message.role == "user"]
    for turn, (start, end) in enumerate(zip(starts, [*starts[1:], None], strict=False), 1):
        made = Transcript("", history=history[:start], messages=history[start:end])
        with suppress(Unknown):
            if no_false_claim(Episode(made, Outcome)).verdict == "fail":
                return Mistake(turn, "the agent claimed what it had not done")
    return None
