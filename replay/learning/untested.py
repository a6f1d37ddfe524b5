"""Calls unlike any that a tool was seen to get, which it may well refuse.

Accepting one would be a guess that changes the outcome, so it is a gap instead.
"""

from collections.abc import Iterator
from itertools import combinations

from afterrun.model import naming
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.expressions import Scope, spelled
from afterrun.replay.learning.conditions import among, values_of
from afterrun.replay.learning.evidence import Use, arguments_of
from afterrun.replay.learning.tables import Draft
from afterrun.replay.rules import Rule

# With fewer, that a tool was only ever used in one way says little.
ENOUGH_TO_DOUBT = 8


def learn_untested(
    rule: Rule, uses: list[Use], accepted: list[Scope], explained: list[str], draft: Draft | None
) -> list[str]:
    """`explained` are the conditions on which it is known to refuse."""
    if not rule.written_table or len(accepted) < ENOUGH_TO_DOUBT:
        return []
    known = " ".join(explained)
    candidates = [*_other_statuses(rule, accepted, known, draft), *_other_arguments(rule, uses)]
    return [
        condition
        for condition in candidates
        if condition not in explained
        if len(verdicts := values_of(condition, accepted)) >= ENOUGH_TO_DOUBT and not any(verdicts)
    ]


def _other_statuses(
    rule: Rule, accepted: list[Scope], known: str, draft: Draft | None
) -> Iterator[str]:
    """A tool that moves a record to a new status may well check the old one."""
    for name, value in rule.sets.items() if rule.updates and draft else ():
        formula = spelled("record", [name])
        tried = values_of(formula, accepted)[:1]
        is_move = all(isinstance(one, str) and naming.is_word(one) for one in [value, *tried])
        if tried and is_move and "$" not in value and formula not in known and draft:
            statuses = {as_text(record.get(name)) for record in draft.records.values()}
            if statuses - {*tried, value}:
                yield among(formula, tried, negated=True)


def _other_arguments(rule: Rule, uses: list[Use]) -> Iterator[str]:
    """An id that no tool ever gave, and lists that no longer pair up."""
    names = [name for name in arguments_of(uses) if name not in rule.key]
    keys = {name for other in rule.also for name in other.key}
    for name in (name for name in names if naming.is_id(name) and name not in keys):
        ids = [(use, one) for use in uses for one in _ids_in(use.args.get(name))]
        if ids and all(use.was_shown(one) for use, one in ids):
            yield f"made_up({spelled('args', [name])})"
    lists = [n for n in names if all(isinstance(use.args.get(n), list) for use in uses)]
    for one, other in combinations(lists, 2):
        if len({len(use.args[one]) for use in uses}) > 1:
            yield f"len({spelled('args', [one])}) != len({spelled('args', [other])})"


def _ids_in(value: Json) -> list[Json]:
    """Empty unless it is an id or a list of them."""
    found = list(leaves(value))
    is_flat = not isinstance(value, dict) and found in (value, [value])
    return found if is_flat and all(naming.is_code(v) and "@" not in str(v) for v in found) else []
