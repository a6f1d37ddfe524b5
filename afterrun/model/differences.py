"""An outcome as plain data, to be stored and shown."""

from dataclasses import dataclass
from typing import Literal

from afterrun.errors import Unknown
from afterrun.model.outcome import Change, Outcome
from afterrun.model.values import Json, quoted


@dataclass(frozen=True)
class Difference:
    """In one field, or in a whole record that was created or deleted."""

    path: str
    before: Json
    after: Json
    before_seen: bool = True
    after_known: bool = True
    kind: Literal["changed", "created", "deleted"] = "changed"

    def __str__(self) -> str:
        if self.kind != "changed":
            return f"{self.path} was {self.kind}: {quoted(self.before or self.after)}"
        if not self.after_known:
            return f"{self.path} was written, with a result that is not known"
        if not self.before_seen:
            return f"{self.path} was set to {quoted(self.after)}"
        return f"{self.path} changed from {quoted(self.before)} to {quoted(self.after)}"


@dataclass(frozen=True)
class OutcomeSummary:
    """`changes` is None when the outcome is unknown."""

    changes: list[Difference] | None
    unknown: str | None = None

    @classmethod
    def of(cls, outcome: Outcome) -> "OutcomeSummary":
        try:
            changes = outcome.changes
        except Unknown as reason:
            return cls(None, str(reason))
        return cls([found for change in changes for found in differences(change)])


def differences(change: Change) -> list[Difference]:
    path = f"{change.table}.{change.key}"
    before, after = dict(change.before or {}), dict(change.after or {})
    if change.before is None:
        return [Difference(path, None, after, kind="created")]
    if change.after is None:
        return [Difference(path, before, None, kind="deleted")]
    return [
        Difference(f"{path}.{f}", before.get(f), after.get(f), f in before, _is_known(change, f))
        for f in change.fields
    ]


def _is_known(change: Change, name: str) -> bool:
    try:
        assert change.after
        change.after.get(name)
    except Unknown:
        return False
    return True
