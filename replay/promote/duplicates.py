"""Whether two tasks would test the same thing, with other ids and slightly other words."""

import re
from dataclasses import dataclass

from afterrun.model import naming
from afterrun.model.tool_status import is_refusal
from afterrun.model.values import as_text, leaves
from afterrun.replay.tasks.task import TaskFile

_SHARED_WORDS = 0.6


@dataclass(frozen=True)
class Likeness:
    story: tuple[object, ...]
    """What failed, the calls that were made, and the statuses of the records that they named."""
    words: frozenset[str]

    @classmethod
    def of(cls, task: TaskFile) -> "Likeness":
        calls = task.recorded.calls
        values = {as_text(value) for call in calls for value in leaves(call.arguments)}
        statuses = {
            (table, name, as_text(value))
            for table, rows in task.seed.items()
            for key, record in rows.items()
            for name, value in record.items()
            if key.split("/")[0] in values and (naming.is_status(name) or isinstance(value, bool))
        }
        steps = tuple((call.tool, call.refused or is_refusal(call.as_call())) for call in calls)
        said = " ".join([task.input, *task.turns])
        for value in sorted(values, key=len, reverse=True):
            said = said.replace(value, " ") if len(value) > 2 else said
        words = frozenset(word for word in re.findall(r"\w+", said.lower()) if word.isalpha())
        return cls((frozenset(task.recorded.failed), steps, frozenset(statuses)), words)

    def is_near(self, other: "Likeness") -> bool:
        # Where no grader says what went wrong, only the words can show that it is the same.
        wanted = _SHARED_WORDS if self.story[0] else 0.9
        shared = len(self.words & other.words)
        return self.story == other.story and shared >= wanted * len(self.words | other.words)
