"""An outcome's changes as plain data, and as diffs for the page, the terminal and CI reports."""

from dataclasses import dataclass
from difflib import unified_diff
from itertools import takewhile
from operator import eq
from typing import Literal

from pydantic_core import to_json

from afterrun.errors import Unknown
from afterrun.model.outcome import Change, Outcome
from afterrun.model.values import Json, escape_controls, pluralize, quoted

_CONTEXT = 2
# Matching lines can take quadratic time, so a larger change is shown as one replacement.
_MAX_MATCHED_LINES = 2000
_MAX_WIDTH = 200


@dataclass(frozen=True)
class Difference:
    """A change to one field, or a whole record that was created or deleted."""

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
        before, after, place = self.before, self.after, ""
        if isinstance(before, str) and isinstance(after, str) and "\n" in before + after:
            old, new = before.split("\n"), after.split("\n")
            start, end = _shared_ends(old, new)
            before, after = ("\n".join(lines[start : len(lines) - end]) for lines in (old, new))
            place = f" at line {start + 1}"
        return f"{self.path} changed{place} from {quoted(before)} to {quoted(after)}"


def _shared_ends(old: list[str], new: list[str]) -> tuple[int, int]:
    """Return how many lines two texts share at their start, and how many more at their end."""
    start = sum(takewhile(bool, map(eq, old, new)))
    return start, sum(takewhile(bool, map(eq, old[start:][::-1], new[start:][::-1])))


@dataclass(frozen=True)
class OutcomeSummary:
    """An outcome as plain data, to be stored and shown.

    If the outcome is unknown, `changes` is None and `unknown` says why.
    """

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
    """Split a change into one difference for each field, or one for a whole record."""
    path = f"{change.table}.{change.key}"
    before, after = dict(change.before or {}), dict(change.after or {})
    if change.before is None:
        return [Difference(path, None, after, kind="created")]
    if change.after is None:
        return [Difference(path, before, None, kind="deleted")]
    return [
        Difference(
            f"{path}.{f}", before.get(f), after.get(f), f in before, _is_field_known(change, f)
        )
        for f in change.fields
    ]


def _is_field_known(change: Change, name: str) -> bool:
    try:
        assert change.after
        change.after.get(name)
    except Unknown:
        return False
    return True


def diff_lines(change: Difference) -> list[str]:
    """Return a change as a unified diff with no file names. Text is compared line by line."""
    old = _lines(change.before) if change.before_seen else ["(never seen)"]
    new = _lines(change.after) if change.after_known else ["(written; the result is not known)"]
    if change.kind == "created":
        old = []
    elif change.kind == "deleted":
        new = []
    start, end = (max(0, count - _CONTEXT) for count in _shared_ends(old, new))
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    if max(len(old), len(new)) > _MAX_MATCHED_LINES:
        return ["@@", *(f"-{line}" for line in old), *(f"+{line}" for line in new)]
    return list(unified_diff(old, new, n=_CONTEXT, lineterm=""))[2:]


def diff_text(outcome: OutcomeSummary, max_lines: int) -> str:
    """Return all changes as one diff of plain text, or "" if none is known."""
    lines: list[str] = []
    changes = outcome.changes or []
    for at, change in enumerate(changes):
        if len(lines) >= max_lines:
            lines.append(f"@@ {pluralize(len(changes) - at, 'more change')}")
            break
        lines.append(f"@@ {change.path}" + f" ({change.kind})" * (change.kind != "changed"))
        body = [" …" if line[0] == "@" else line for line in diff_lines(change)[1:]]
        room = max(max_lines - len(lines), _CONTEXT + 2)
        lines += body[:room]
        lines += [f" … {pluralize(len(body) - room, 'more line')}"] * (len(body) > room)
    return "\n".join(escape_controls(line[:_MAX_WIDTH]).replace("\n", " ") for line in lines)


def _lines(value: Json) -> list[str]:
    """Return a value as lines. A record that only holds a text, such as a file, is that text."""
    only = next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else value
    if not (isinstance(only, str) and "\n" in only):
        return to_json(value, indent=1).decode().split("\n")
    *lines, last = only.split("\n")
    return [*lines, f"{last} (no line break at the end)"] if last else lines
