"""The state of the environment after the agent acted."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NoReturn

from afterrun.errors import Unknown
from afterrun.model.values import Json, same, split_path

Tables = dict[str, dict[str, dict[str, Json]]]
RecordId = tuple[str, str]


class Known(dict[str, Json]):
    """A record, a table or the state, as far as it was seen.

    Reading what was never seen raises Unknown. `get` and `in` do too, unless it was seen whole.
    """

    def __init__(self, values: Mapping[str, Json], path: str = "", whole: bool = False) -> None:
        super().__init__(values)
        self._path = path
        self._whole = whole

    def __missing__(self, key: str) -> NoReturn:
        raise Unknown(f"{self._path}.{key} was never seen".lstrip("."))

    def __contains__(self, key: object) -> bool:
        if not super().__contains__(key) and not self._whole:
            self.__missing__(str(key))
        return super().__contains__(key)

    def get(self, key: str, default: Json = None, /) -> Json:
        return self[key] if self.__contains__(key) else default

    def __bool__(self) -> bool:
        return True  # `if change.before` asks whether the record existed


@dataclass(frozen=True)
class Change:
    """`before` is None only for a record that was created, `after` for one that was deleted."""

    table: str
    key: str
    before: Known | None
    after: Known | None

    @property
    def fields(self) -> list[str]:
        """The fields that differ, or were set with their earlier value never seen."""
        before, after = dict(self.before or {}), dict(self.after or {})
        return [
            name
            for name in {**before, **after}
            if name not in before or name not in after or not same(before[name], after[name])
        ]


@dataclass(frozen=True)
class Write:
    """A call that a tool accepted. `step` counts the transcript's tool calls from 0."""

    tool: str
    arguments: dict[str, Json]
    table: str
    key: str
    values: dict[str, Json]
    step: int


@dataclass(frozen=True)
class Outcome:
    """Every accessor raises Unknown when a call with an unknown effect hides the answer."""

    _seed: Tables = field(default_factory=dict)
    _writes: Sequence[Write] = ()
    _partial: frozenset[RecordId] = frozenset()
    _settable: frozenset[tuple[str, str]] = frozenset()
    _hidden_by: str | None = None

    @property
    def writes(self) -> list[Write]:
        if self._hidden_by:
            raise Unknown(self._hidden_by)
        return deepcopy(list(self._writes))

    @property
    def state(self) -> Known:
        written = self._written()
        return Known(
            {
                table: Known(
                    {key: self._record(table, key, written.get((table, key), {})) for key in rows},
                    table,
                )
                for table, rows in self._seed.items()
            }
        )

    @property
    def changes(self) -> list[Change]:
        candidates = [
            Change(table, key, self._record(table, key, {}), self._record(table, key, values))
            for (table, key), values in self._written().items()
        ]
        return [change for change in candidates if change.fields]

    def value(self, path: str | Sequence[str | int]) -> Json:
        """The final value at a path. None where a tool could have set it and did not."""
        parts = split_path(path)
        found: Json = self.state
        for depth, part in enumerate(parts):
            if depth == 2 and (parts[0], part) in self._settable:
                found = found.get(part)
            elif isinstance(found, Known):
                found = found[part]
            elif isinstance(found, list) and part.isdecimal() and int(part) < len(found):
                found = found[int(part)]
            elif isinstance(found, dict) and part in found:
                found = found[part]
            elif (parts[0], parts[2]) in self._settable:
                return None
            else:
                raise Unknown(f"{'.'.join(parts[: depth + 1])} was never seen")
        return found

    def same_as(self, other: "Outcome") -> bool | None:
        """Whether both changed the same fields to the same values; None if a gap hides that."""
        try:
            mine, theirs = self._changed_values(), other._changed_values()
        except Unknown:
            return None
        return same(mine, theirs)

    def _changed_values(self) -> dict[RecordId, dict[str, Json]]:
        return {
            (change.table, change.key): {name: change.after[name] for name in change.fields}
            for change in self.changes
            if change.after
        }

    def _written(self) -> dict[RecordId, dict[str, Json]]:
        written: dict[RecordId, dict[str, Json]] = {}
        for write in self.writes:
            written.setdefault((write.table, write.key), {}).update(write.values)
        return written

    def _record(self, table: str, key: str, written: dict[str, Json]) -> Known:
        values = deepcopy(self._seed[table][key]) | written
        return Known(values, f"{table}.{key}", whole=(table, key) not in self._partial)


@dataclass(frozen=True)
class FieldChange:
    path: str
    before: Json
    after: Json
    before_seen: bool


@dataclass(frozen=True)
class OutcomeSummary:
    """An outcome as plain data, to be stored and shown. `changes` is None when it is unknown."""

    changes: list[FieldChange] | None
    unknown: str | None = None

    @classmethod
    def of(cls, outcome: Outcome) -> "OutcomeSummary":
        try:
            changes = outcome.changes
        except Unknown as reason:
            return cls(None, str(reason))
        return cls([item for change in changes for item in field_changes(change)])


def field_changes(change: Change) -> list[FieldChange]:
    before, after = dict(change.before or {}), dict(change.after or {})
    return [
        FieldChange(
            f"{change.table}.{change.key}.{name}", before.get(name), after.get(name), name in before
        )
        for name in change.fields
    ]
