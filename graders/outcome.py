"""Graders of what happened to the state."""

from typing import Annotated

from pydantic import BeforeValidator

from afterrun.model.grading import Episode, Grade
from afterrun.model.outcome import FieldChange, Outcome, field_changes
from afterrun.model.values import Json, quoted, same, split_path


def _parts(path: Json) -> list[str]:
    if not isinstance(path, str | list) or not all(parts := split_path(path)):
        raise ValueError("write it as TABLE.KEY.FIELD, or as a list where keys hold dots.")
    return parts


Path = Annotated[list[str], BeforeValidator(_parts)]


def state(episode: Episode, path: Path, equals: Json) -> Grade:
    found = episode.outcome.value(path)
    seen = f"{'.'.join(path)} is {quoted(found)}"
    if same(found, equals):
        return Grade("pass", seen)
    blamed = _last_write(episode.outcome, path)
    return Grade("fail", f"{seen}, expected {quoted(equals)}", step=blamed)


def unchanged(episode: Episode, path: Path | None = None) -> Grade:
    scope = path or []
    for change in episode.outcome.changes:
        for name, difference in zip(change.fields, field_changes(change), strict=True):
            changed = [change.table, change.key, name]
            if _overlap(changed, scope) and _differs_at(difference, scope[3:]):
                blamed = _last_write(episode.outcome, changed)
                return Grade("fail", _describe(difference), step=blamed)
    if not scope:
        return Grade("pass", "nothing changed")
    episode.outcome.value(scope)  # a mistyped path must not pass for ever
    return Grade("pass", f"{'.'.join(scope)} did not change")


def _differs_at(change: FieldChange, inner: list[str]) -> bool:
    before, after = change.before, change.after
    for part in inner:
        if not isinstance(before, dict) or not isinstance(after, dict):
            break
        before, after = before.get(part), after.get(part)
    return not change.before_seen or not same(before, after)


def _describe(change: FieldChange) -> str:
    if not change.before_seen:
        return f"{change.path} was set to {quoted(change.after)}"
    return f"{change.path} changed from {quoted(change.before)} to {quoted(change.after)}"


def _last_write(outcome: Outcome, path: list[str]) -> int | None:
    steps = [
        write.step
        for write in outcome.writes
        if any(_overlap([write.table, write.key, name], path) for name in write.values)
    ]
    return max(steps, default=None)


def _overlap(one: list[str], other: list[str]) -> bool:
    return all(left == right for left, right in zip(one, other, strict=False))
