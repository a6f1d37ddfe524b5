"""Built-in graders of the outcome: the state after the turn, and the changes that led to it."""

import posixpath
import shlex
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from afterrun.errors import Unknown
from afterrun.graders.comparison import (
    NEAR_MISS,
    Comparison,
    Synonyms,
    holds_sequence,
    unknown_order,
)
from afterrun.graders.grader import Command, Path, Paths, Seconds, built_in
from afterrun.model.diffs import Difference, OutcomeSummary, differences
from afterrun.model.grading import Episode, Grade
from afterrun.model.outcome import Outcome, paths_overlap
from afterrun.model.values import Json, escape_controls, one_line, quoted, resolve_path, same


@built_in("outcome", revision="2", reads_state=True)
def state(
    episode: Episode,
    path: Path,
    equals: Json,
    exact: bool = False,
    synonyms: Synonyms = (),
    any_order: bool | None = None,
) -> Grade:
    """Pass if the value at `path` equals the expected one after the turn.

    If only the order of a list differs and `any_order` is not set, the verdict is `unknown`, unless
    the episode or the field's name shows whether order matters.
    """
    outcome, comparison = episode.outcome, Comparison(exact, synonyms, bool(any_order))
    [path] = _resolved(outcome, [path])
    found, field = outcome.value(path), field_name(path)
    seen = f"{'.'.join(path)} is {quoted(found)}"
    if isinstance(found, list) and not isinstance(equals, list | None) and not exact:
        equals = [equals]
    if comparison.equal(found, equals, field):
        return Grade("pass", seen)
    write_step, unordered = outcome.last_write_to(path), replace(comparison, any_order=True)
    if any_order is None and not exact and unordered.equal(found, equals, field):
        passed = [v for w in outcome.writes if w.step == write_step for v in w.arguments.values()]
        if any(unordered.equal(v, found) and not comparison.equal(v, found) for v in passed):
            return Grade("pass", f"{seen}, which the tool put in that order")
        # If the items were there from the start, the task can only be about their order.
        was_there = write_step is None or any(
            paths_overlap(changed, path) and unordered.equal(change.before, change.after)
            for changed, change in _changed_paths(outcome)
        )
        if not was_there and not holds_sequence(field, equals):
            raise unknown_order(f"{'.'.join(path)} is", found)
    # A value that the agent never wrote is no near miss, however alike it looks.
    hint = f". {NEAR_MISS}" * (write_step is not None and comparison.is_near(found, equals))
    return Grade("fail", f"{seen}, expected {quoted(equals)}{hint}", step=write_step)


def field_name(path: list[str]) -> str:
    """Return the name of the field that a path leads to. A list's item has the name of its list."""
    return next((part for part in reversed(path[2:]) if not part.isdecimal()), "")


@built_in("outcome", revision="2", reads_state=True)
def unchanged(episode: Episode, path: Path | None = None) -> Grade:
    """Pass if nothing changed under `path`, or nothing at all if there is no path."""
    outcome = episode.outcome
    scope = _resolved(outcome, [path])[0] if path else []
    for changed, found in _changed_paths(outcome):
        if _takes_in_file(scope, changed):
            return Grade("fail", str(found), step=outcome.last_write_to(changed))
        if not paths_overlap(changed, scope):
            continue
        if len(scope) > 2 and not found.after_known:
            raise Unknown(str(found))  # the record was written, but perhaps not this part
        if len(changed) == 2 or _differs_at(found, scope[3:]):
            return Grade("fail", str(found), step=outcome.last_write_to(changed))
    outcome._require_certain(scope)
    if not scope:
        return Grade("pass", "nothing changed")
    if reason := outcome._side_effects.get(scope[0]):
        raise Unknown(reason)
    if any(_takes_in_file(scope, [scope[0], key]) for key in outcome._seed.get(scope[0], ())):
        outcome._require_certain(scope[:1])
        return Grade("pass", f"{'.'.join(scope)} did not change")
    outcome.value(scope)  # this raises for a mistyped path, which would otherwise always pass
    if scope[0] in outcome._whole and scope[1:] and scope[1] not in outcome._seed[scope[0]]:
        raise Unknown(f"the fixture has no {'.'.join(scope)}")
    if any(lacks(scope) for lacks in outcome._lacks):
        raise Unknown(f"the seed has no {'.'.join(scope)}")
    return Grade("pass", f"{'.'.join(scope)} did not change")


@built_in("outcome", revision="2", reads_state=True)
def only_changed(episode: Episode, paths: Paths) -> Grade:
    """Pass if every change lies under one of `paths`."""
    outcome, allowed = episode.outcome, []
    paths = _resolved(outcome, paths)
    for changed, found in _changed_paths(outcome):
        fitting = [p for p in paths if all(a in ("*", b) for a, b in zip(p, changed, strict=False))]
        fitting += [changed for path in paths if _takes_in_file(path, changed)]
        if not any(len(path) <= len(changed) for path in fitting):
            if fitting and not (found.before_seen and found.after_known):
                raise Unknown(str(found))
            inner = [path[3:] for path in fitting if len(changed) == 3]
            if not inner or not same(_without(found.before, inner), _without(found.after, inner)):
                reason = f"{found}, which is not among the allowed changes"
                return Grade("fail", reason, step=outcome.last_write_to(changed))
        allowed.append(".".join(changed))
    outcome._require_certain()
    return Grade("pass", f"only {', '.join(allowed[:9])} changed" if allowed else "nothing changed")


@built_in("outcome", revision="2", reads_state=True)
def same_outcome(
    episode: Episode, exact: bool = False, synonyms: Synonyms = (), any_order: bool | None = None
) -> Grade:
    """Pass if the outcome equals that of the task's reference solution."""
    comparison, reference = Comparison(exact, synonyms, bool(any_order)), episode.reference_outcome
    verdict = episode.outcome.same_as(reference)
    if verdict is not True:
        verdict = episode.outcome._spelled_as(reference, comparison.equal).same_as(reference)
    if verdict:
        return Grade("pass", "the outcome is the reference's")
    mine, wanted = (OutcomeSummary.of(outcome) for outcome in (episode.outcome, reference))
    if verdict is None:
        reason = "its writes differ from the reference's, and their effect is only partly known"
        raise Unknown(mine.unknown or wanted.unknown or reason)
    made, expected = mine.changes or [], wanted.changes or []
    extra = [found for found in made if found not in expected]
    lacking = [found for found in expected if found not in made]
    unordered = replace(comparison, any_order=True)
    if (
        any_order is None
        and not exact
        and not any(order_matters(found) for found in lacking)
        and episode.outcome._spelled_as(reference, unordered.equal).same_as(reference) is not False
    ):
        raise unknown_order("the run wrote", [found.after for found in extra[:2]])
    shown = [*map(str, extra[:2]), *(f"not so in this run: {found}" for found in lacking[:2])]
    is_near = 0 < len(extra) == len(lacking) and all(
        any(a.path == b.path and comparison.is_near(a.after, b.after) for b in lacking)
        for a in extra
    )
    reason = "; ".join(shown) or "a write had other arguments than the reference's"
    return Grade("fail", reason + f". {NEAR_MISS}" * is_near)


@built_in("outcome", revision="1", reads_state=True)
def command_passes(episode: Episode, command: Command, timeout: Seconds = 120) -> Grade:
    """Pass if the command succeeds in the sandbox, on the files as the agent left them."""
    if episode._run_command is None:
        raise Unknown("a command is run only after a trial")
    result, shown = episode._run_command(command, timeout), f"`{one_line(shlex.join(command))}`"
    if result.problem:
        return Grade("error", f"{shown} could not be run: {result.problem}")
    lines = [escape_controls(line.expandtabs()) for line in result.output.splitlines()]
    if result.status == 0:
        return Grade("pass", ": ".join([f"{shown} passed", *lines[-1:]]))
    ending = f"ended with status {result.status}"
    ending = f"did not end in {timeout:g} seconds" if result.status is None else ending
    headline = ": ".join([f"{shown} {ending}", *map(one_line, lines[-1:])])
    return Grade(
        "fail", "\n".join([headline, *(lines if lines != [one_line(result.output)] else ())])
    )


def order_matters(change: Difference) -> bool:
    """Return whether the order of the items that a change writes seems to have a meaning."""
    is_reordering = Comparison(any_order=True).equal(change.before, change.after)
    return is_reordering or holds_sequence(change.path.rpartition(".")[2], change.after)


def _resolved(outcome: Outcome, paths: list[list[str]]) -> list[list[str]]:
    """Resolve each path against the state, including the records that were deleted from it."""
    if all(len(path) < 2 for path in paths):
        return paths
    earlier = [{one.table: {one.key: one.before}} for one in outcome._certain_changes]
    trees = [outcome.state, *earlier]
    return [resolve_path(path, *trees) for path in paths]


def _takes_in_file(path: list[str], record: list[str]) -> bool:
    """Return whether a path names a file by its folder, or by a pattern such as `*.lock`."""
    if len(path) < 2 or not path[0] == record[0] == "files":
        return False
    pattern = posixpath.normpath(".".join(path[1:])).replace("[", "[[]")
    return fnmatchcase(f"{record[1]}/", f"{pattern}/*")


def _changed_paths(outcome: Outcome) -> Iterator[tuple[list[str], Difference]]:
    """Yield the path and the difference of each change.

    The path is the record's if it was created or deleted, and otherwise that of each changed field.
    """
    for change in outcome._certain_changes:
        whole = change.before is None or change.after is None
        fields = [[]] if whole else [[name] for name in change.fields]
        for field, found in zip(fields, differences(change), strict=True):
            yield [change.table, change.key, *field], found


def _differs_at(change: Difference, inner: list[str]) -> bool:
    """Return whether a changed field may differ at the path `inner` inside it."""
    before, after = change.before, change.after
    for part in inner:
        if not isinstance(before, dict) or not isinstance(after, dict):
            break
        before, after = before.get(part), after.get(part)
    return not (change.before_seen and change.after_known and same(before, after))


def _without(value: Json, paths: list[list[str]]) -> Json:
    """Return the value without what lies under the paths, so that the rest can be compared."""
    if not isinstance(value, dict | list):
        return value
    items = value.items() if isinstance(value, dict) else enumerate(value)
    inner = [(k, v, [p[1:] for p in paths if p[0] in ("*", str(k))]) for k, v in items]
    return {key: _without(item, rest) for key, item, rest in inner if [] not in rest}
