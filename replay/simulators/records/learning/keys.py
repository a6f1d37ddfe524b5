"""Which fields, or arguments, tell the records of a tool apart."""

from collections import defaultdict
from itertools import combinations

from afterrun.model import naming
from afterrun.model.outcome import Record
from afterrun.model.values import Json, as_text, same
from afterrun.replay.simulators.records.learning.evidence import (
    Evidence,
    distinct,
    mostly,
    required,
)
from afterrun.replay.simulators.records.learning.shapes import Shape
from afterrun.replay.simulators.records.results import USER_KEY, joined_key

PLAIN_IDS = ("id", "uuid", "guid", "key", "pk")


def learn_key(tool: str, shape: Shape, evidence: Evidence) -> list[str] | None:
    """None if its results are not records that have one."""
    arguments = [] if shape.many else required(shape.uses)
    asked = [shape.echoes.get(name, name) for name in arguments]
    own = [f for f in shape.fields if _may_identify(f, shape)]
    best = max(own, key=lambda name: _key_score(tool, shape, name), default=None)
    if shape.many:
        return _list_key(shape, best, own)
    if not arguments:
        return [USER_KEY]
    by_its_arguments = _are_ids(tool, shape, arguments, evidence)
    if best and (
        not by_its_arguments or (best not in asked and _key_score(tool, shape, best) >= 5)
    ):
        return [best]
    if (
        best in asked
        and len(asked) > 1
        and _key_score(tool, shape, best) >= 7
        and _is_functional([best], shape)
    ):
        return [best]
    return asked if by_its_arguments else None


def _key_score(tool: str, shape: Shape, name: str) -> int:
    about = naming.subject(name)
    is_its_own = name.lower().strip("_") in PLAIN_IDS or (
        bool(about)
        and about[-1] in [*naming.tool_subject(tool)[-1:], *naming.subject("_".join(shape.path))]
    )
    is_asked = name in shape.echoes.values()
    return 3 * is_its_own + 2 * is_asked + (name == shape.fields[0]) + naming.is_id_name(name)


def _are_ids(tool: str, shape: Shape, arguments: list[str], evidence: Evidence) -> bool:
    """As opposed to a query, for which a new value must not mean "not found"."""
    elsewhere = {
        (name, as_text(value))
        for other, uses in evidence.uses.items()
        if other != tool and not naming.suggests_read(other)
        for use in uses
        for name, value in use.args.items()
    }
    return any(
        naming.is_id_name(name)
        or naming.is_id_name(shape.echoes.get(name, ""))
        or mostly(naming.looks_like_id(use.args[name]) for use in shape.uses)
        or (
            name in shape.echoes
            and any((name, as_text(u.args[name])) in elsewhere for u in shape.uses)
        )
        for name in arguments
    ) and not any(naming.is_prose(shape.uses[0].args[name]) for name in arguments)


def _list_key(shape: Shape, best: str | None, own: list[str]) -> list[str]:
    """Empty for passages and the like, which have none."""
    if best is None:
        coded = [
            f
            for f in shape.fields
            if naming.is_id_name(f) or naming.is_date(shape.shown[0][1].get(f))
        ]
        pairs = (list(pair) for pair in combinations(coded[:6], 2))
        return next(
            (pair for pair in pairs if _is_unique(pair, shape) and _is_functional(pair, shape)),
            [],
        )
    if _is_functional([best], shape):
        return [best]
    # The same id stands for another record under another date, say.
    scalars = [
        f
        for f in shape.fields
        if f != best and (naming.is_id_name(f) or naming.is_date(shape.shown[0][1].get(f)))
    ]
    options = [[best, other] for other in [*required(shape.uses), *scalars]] + [[f] for f in own]
    return next((key for key in options if _is_functional(key, shape)), [best])


def _may_identify(name: str, shape: Shape) -> bool:
    values = [record.get(name) for _, record in shape.shown]
    if not mostly(type(value) in (str, int) and not naming.is_prose(value) for value in values):
        return False
    is_first = name == shape.fields[0]
    if not (naming.is_id_name(name) or (is_first and mostly(map(naming.looks_like_id, values)))):
        return False
    if shape.many:
        return _is_unique([name], shape)
    return name in shape.echoes.values() or distinct(values) >= 0.7 * distinct(
        u.args for u in shape.uses
    )


def _is_unique(key: list[str], shape: Shape) -> bool:
    results = map(shape.records, shape.uses)
    return mostly(
        distinct([r.get(name) for name in key] for r in found) == len(found) for found in results
    )


def _is_functional(key: list[str], shape: Shape) -> bool:
    """Whether a key means one record, whatever the call that showed it."""
    seen: dict[str, list[tuple[Json, Record]]] = defaultdict(list)
    for use, record in shape.shown:
        seen[joined_key([record.get(n, use.args.get(n)) for n in key])].append((use.args, record))
    verdicts = [
        sum(
            not same(first.get(f), record.get(f)) and not isinstance(record.get(f), float)
            for f in record
        )
        <= 1
        for (arguments, first), *others in seen.values()
        for other_arguments, record in others
        if other_arguments != arguments
    ]
    return not verdicts or mostly(verdicts, 0.7)
