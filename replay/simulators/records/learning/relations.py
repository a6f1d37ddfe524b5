"""Relations between a write's arguments and its record that all of its accepted calls kept.

A backend often insists on one: the version must match, the member must be new, the end must come
after the start. Production seldom breaks it, so no refusal shows that.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import permutations

from afterrun.model import naming
from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.records.expressions import (
    EACH,
    formulas_in,
    path_expression,
    referenced,
    whole_formula,
)
from afterrun.replay.simulators.records.learning.cases import Place, places
from afterrun.replay.simulators.records.learning.conditions import among, never_held
from afterrun.replay.simulators.records.learning.evidence import Conversation, arguments_of
from afterrun.replay.simulators.records.learning.tries import Try
from afterrun.replay.simulators.records.learning.wording import looks_personal
from afterrun.replay.simulators.records.rules import Rule

_MOST_CHOICES = 8
_SHARED_BY = 3


def broken_relations(rule: Rule, accepted: list[Try]) -> Iterator[str]:
    """Yield conditions that could be told for some accepted call, and held for none."""
    scopes = [one.scope for one in accepted]
    given = {
        name: next(one.use.args[name] for one in accepted if name in one.use.args)
        for name in arguments_of([one.use for one in accepted])
        if name not in rule.key and name not in rule.ignores
    }
    record = list(places({"record": max((scope["record"] for scope in scopes), key=len)}))
    for condition in (
        *_mismatches(rule, given, record),
        *_memberships(rule, given, record),
        *_disorders(rule, given, record),
        *_bounds(rule, given),
    ):
        if never_held(condition, scopes):
            yield condition
    yield from _other_choices(rule, accepted)


def _mismatches(rule: Rule, given: dict[str, Json], record: list[Place]) -> Iterator[str]:
    """An argument repeats what the record has, as a version or an owner does."""
    written = set(map(whole_formula, rule.sets.values()))
    for name in given:
        argument = path_expression("args", [name])
        for place in record if argument not in written else ():
            is_alike = naming.subject(name)[-1:] == naming.subject(place.name)[-1:] != []
            if len(place.path) == 1 and is_alike:
                yield f"{argument} != {place.formula}"


def _memberships(rule: Rule, given: dict[str, Json], record: list[Place]) -> Iterator[str]:
    """What is added to a list was never in it already, or what is taken out always was."""
    for place in (one for one in record if isinstance(one.value, list)):
        if place.path[0] not in rule.fields_written or len(place.path) > 1 + place.is_column:
            continue
        for name, value in given.items():
            is_item = isinstance(value, str) and not naming.is_prose(value)
            is_flat = not any(isinstance(item, dict) for item in place.value)
            fits = naming.same_field(name, place.name) if place.is_column else is_flat
            if fits and (is_item or (type(value) is int and naming.is_id_name(name))):
                argument = path_expression("args", [name])
                yield from (f"{argument} {sign} {place.formula}" for sign in ("in", "not in"))


def _disorders(rule: Rule, given: dict[str, Json], record: list[Place]) -> Iterator[str]:
    """Two dates that the record gets were always in one order."""
    dates = [
        path_expression("args", [name]) for name, value in given.items() if naming.is_date(value)
    ]
    held = [
        place.formula
        for place in record
        if len(place.path) == 1 and naming.is_date(place.value)
        if place.name not in rule.fields_written
    ]
    yield from (f"{one} <= {other}" for one, other in permutations(dates, 2))
    yield from (f"{one} <= {other}" for one in dates for other in held)


def _bounds(rule: Rule, given: dict[str, Json]) -> Iterator[str]:
    """No amount was nil, no count ran out, and no list had more than one item."""
    for name, value in given.items():
        if type(value) in (int, float) and not naming.is_id_name(name):
            yield f"{path_expression('args', [name])} <= 0"
    for formula in formulas_in(rule.sets):
        if counted := re.fullmatch(r"(record[\w.]+) - \d+", formula):
            yield f"{counted[1]} <= 0"
    for template in (*rule.sets.values(), *rule.appends.values()):
        source = template.get(EACH, "") if isinstance(template, dict) else ""
        if source.startswith("record"):
            yield f"len({source}) != 1"


def _other_choices(rule: Rule, accepted: list[Try]) -> Iterator[str]:
    """A field holds one of a few words, and the call gives one that nobody has used."""
    for field, template in rule.sets.items():
        for name in referenced(template, "args") - {"*"} if isinstance(template, str) else ():
            callers: dict[str, set[Conversation]] = defaultdict(set)
            for one in accepted:
                held = [row.get(field) for row in one.listed]
                for value in (v for v in (one.use.args.get(name), *held) if v is not None):
                    callers[as_text(value) if _is_choice(value) else ""].add(one.use.conversation)
            usual = [value for value, found in callers.items() if len(found) >= _SHARED_BY]
            is_closed = "" not in callers and len(callers) <= min(_MOST_CHOICES, 2 * len(usual))
            if usual and is_closed and not naming.is_about_a_person(field):
                argument = path_expression("args", [name])
                yield f"{among(argument, list(usual), negated=True)} and made_up({argument})"


def _is_choice(value: Json) -> bool:
    is_token = isinstance(value, str) and re.fullmatch(r"[^\W\d][\w-]{0,30}", value)
    return bool(is_token) and not looks_personal(value)
