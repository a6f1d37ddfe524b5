"""Graders of what happened to the state."""

from typing import Annotated

from pydantic import BeforeValidator

from afterrun.errors import Unknown
from afterrun.model.differences import Difference, OutcomeSummary, differences
from afterrun.model.grading import Episode, Grade
from afterrun.model.outcome import overlap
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
    blamed = episode.outcome.last_write_to(path)
    return Grade("fail", f"{seen}, expected {quoted(equals)}", step=blamed)


def unchanged(episode: Episode, path: Path | None = None) -> Grade:
    scope, outcome = path or [], episode.outcome
    for change in outcome.changes:
        whole = change.before is None or change.after is None
        for name, found in zip([""] if whole else change.fields, differences(change), strict=True):
            changed = [change.table, change.key, *([] if whole else [name])]
            if not overlap(changed, scope):
                continue
            if len(scope) > 2 and not found.after_known:
                raise Unknown(str(found))  # the record was written, but perhaps not this part
            if whole or _differs_at(found, scope[3:]):
                return Grade("fail", str(found), step=outcome.last_write_to(changed))
    if not scope:
        return Grade("pass", "nothing changed")
    outcome.value(scope)  # a mistyped path must not pass for ever
    return Grade("pass", f"{'.'.join(scope)} did not change")


def same_outcome(episode: Episode) -> Grade:
    verdict = episode.outcome.same_as(episode.reference_outcome)
    if verdict:
        return Grade("pass", "the outcome is the reference's")
    mine, wanted = (OutcomeSummary.of(o) for o in (episode.outcome, episode.reference_outcome))
    if verdict is None:
        reason = "the same writes came in another order, and their effect is only partly known"
        raise Unknown(mine.unknown or wanted.unknown or reason)
    made, expected = mine.changes or [], wanted.changes or []
    extra = [str(found) for found in made if found not in expected]
    lacking = [f"not so in this run: {found}" for found in expected if found not in made]
    other_calls = "a write had other arguments than the reference's"
    return Grade("fail", "; ".join(extra[:2] + lacking[:2]) or other_calls)


def _differs_at(change: Difference, inner: list[str]) -> bool:
    before, after = change.before, change.after
    for part in inner:
        if not isinstance(before, dict) or not isinstance(after, dict):
            break
        before, after = before.get(part), after.get(part)
    return not (change.before_seen and change.after_known and same(before, after))
