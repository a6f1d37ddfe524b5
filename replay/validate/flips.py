"""The change to the seed that makes a task's counter-case: as given, or as it can be inferred."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from afterrun.errors import AfterrunError, suggest
from afterrun.graders.grader import Grader
from afterrun.model import naming
from afterrun.model.values import Json, as_text, leaves, quoted, same
from afterrun.replay.promote.expectations import assignment, typed_like
from afterrun.replay.simulators.records.state import Seed
from afterrun.replay.tasks.task import Task
from afterrun.replay.validate.playing import acts, reference_calls
from afterrun.replay.validate.writers import path_in

RecordsSeen = Callable[[str], list[Json]]
"""Gives a table's records from outside the task."""

_CHOICES_SHOWN = 6


@dataclass(frozen=True)
class Flip:
    table: str
    key: str
    field: str
    old: Json
    new: Json

    @property
    def path(self) -> str:
        return f"{self.table}.{self.key}.{self.field}"

    def __str__(self) -> str:
        return f"{self.path} is {quoted(self.new)} instead of {quoted(self.old)}"


def given_flips(task: Task, assignments: Sequence[str]) -> list[Flip]:
    flips: dict[str, Flip] = {}
    for text in assignments:
        parts, value = assignment("--set", text, Seed(task.spec.seed))
        found: Json = task.spec.seed
        for depth, part in enumerate(parts[:3], 1):
            if part not in found:
                hint = suggest(part, found) or "Add it to the task's `seed`."
                raise AfterrunError(f"--set: the seed has no {'.'.join(parts[:depth])}. {hint}")
            found = found[part]
        table, key, field, *inner = parts
        flip = Flip(table, key, field, found, typed_like(value, found))
        if inner:
            raise AfterrunError(f"--set takes a whole field. Give {flip.path} as JSON.")
        if same(flip.old, flip.new):
            raise AfterrunError(
                f"--set: {flip.path} is {quoted(found)} already. Give another value."
            )
        if flips.setdefault(flip.path, flip) != flip:
            raise AfterrunError(f"--set gives {flip.path} two values. Drop one of them.")
    return list(flips.values())


def inferred_flip(task: Task, graders: list[Grader], seen: RecordsSeen) -> Flip:
    """Only where one status of the record at stake has exactly one other known value."""
    flips: list[Flip] = []
    example = "TABLE.KEY.FIELD"
    for table, key in _at_stake(task, graders):
        others = [*task.spec.seed[table].values(), *seen(table)]
        for field, old in task.spec.seed[table][key].items():
            if isinstance(old, bool):
                flips.append(Flip(table, key, field, old, not old))
            elif naming.is_status(field) and isinstance(old, str):
                example = f"{table}.{key}.{field}"
                values = {
                    value for value in _values_of(field, others) if naming.is_enum_value(value)
                }
                flips += [Flip(table, key, field, old, new) for new in sorted(values - {old})]
    if len(flips) == 1:
        return flips[0]
    choices = [f'--set "{flip.path}={as_text(flip.new)}"' for flip in flips[:_CHOICES_SHOWN]]
    flags = " or ".join(choices) or f'--set "{example}=VALUE"'
    raise AfterrunError(
        f"cannot tell which value would reverse what the agent should do in {task.id}. "
        f"Name it, as in {flags}."
    )


def _at_stake(task: Task, graders: list[Grader]) -> list[tuple[str, str]]:
    """The records that are written or graded; with none, the one that the user names."""
    records = [(table, key) for table, rows in task.spec.seed.items() for key in rows]
    writes = [c for c in reference_calls(task) + task.recorded_calls if acts(task.rules, c.name)]
    paths = [path_in(task, grader) for grader in graders]
    at_stake = [
        (table, key)
        for table, key in records
        if any(path[:2] == [table, key] for path in paths)
        or any(
            task.rules[call.name].table in (table, None)
            and key in map(as_text, leaves(call.arguments))
            for call in writes
        )
    ]
    return at_stake or [(table, key) for table, key in records if key in task.spec.input]


def _values_of(field: str, records: list[Json]) -> Iterator[str]:
    for record in records:
        if isinstance(record, dict) and isinstance(record.get(field), str):
            yield record[field]
