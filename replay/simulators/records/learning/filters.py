"""How the arguments of a tool that lists or finds choose its records."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from afterrun.model import naming
from afterrun.model.outcome import Record
from afterrun.model.values import Json
from afterrun.replay.simulators.records.expressions import (
    OmittedArgument,
    holds,
    path_expression,
    placeholder,
)
from afterrun.replay.simulators.records.learning.cases import places
from afterrun.replay.simulators.records.learning.conditions import among, once, values_of
from afterrun.replay.simulators.records.learning.evidence import Use, arguments_of, distinct, mostly
from afterrun.replay.simulators.records.learning.tries import Try

Found = list[tuple[Use, list[Record]]]
_UPPER = {"max", "to", "end", "until", "before", "under", "below", "latest"}
_LOWER = {"min", "from", "start", "since", "after", "over", "above", "earliest"}
_SIZE = {"limit", "max", "top", "k", "n", "size", "count", "results", "num"}


def learn_filters(found: Found, all_uses: list[Use], many: bool) -> dict[str, Json]:
    """The parts of a rule that say so."""
    parts: dict[str, Json] = {"where": [], "implied": {}}
    for name in arguments_of(all_uses):
        passed = [(use, records) for use, records in found if use.args.get(name, "") != ""]
        if many and _limits(name, passed):
            parts["limit_argument"] = name
        elif condition := next((c for c in _conditions(name, passed) if _holds(c, passed)), None):
            parts["where"].append(condition)
        elif passed and "searches" not in parts and _is_query(name, passed):
            parts["searches"] = name
        elif passed:
            parts["implied"][name] = placeholder(path_expression("args", [name]))
        elif found and name in found[0][1][0]:  # it only ever found nothing
            parts["where"].append(
                f"{path_expression('record', [name])} == {path_expression('args', [name])}"
            )
    parts["where"] += _by_asker(found, parts["where"])
    if many and "searches" not in parts:
        parts |= {"sorted_by": _order(found), "limit": _cap(found, parts.get("limit_argument"))}
    return parts


def hidden_records(tries: list[Try]) -> list[str]:
    """A list may leave out records that are still there, such as the archived ones."""
    left_out = [{"record": record} for one in tries for record in one.left_out]
    listed = [{"record": record} for one in tries for record in one.listed]
    fields = [p for p in places(left_out[0]) if p.is_plain] if left_out and listed else []
    for place in sorted(fields, key=lambda place: not place.is_status):
        hidden, shown = (once(values_of(place.formula, side)) for side in (left_out, listed))
        if shown and all(value not in shown for value in hidden):
            if shown in ([None], [False], [True]):
                return [among(place.formula, shown)]
            if place.is_status and all(map(naming.is_enum_value, hidden)):
                return [among(place.formula, hidden, negated=True)]
    return []


def _conditions(name: str, passed: Found) -> Iterator[str]:
    if not passed:
        return
    use, (record, *_) = passed[0]
    value, argument = use.args[name], path_expression("args", [name])
    fields = [p for p in places({"record": record}) if not any(type(s) is int for s in p.path)]
    fields.sort(key=lambda place: -len({*naming.words(place.name)} & {*naming.words(name)}))
    scalars = [place for place in fields if not isinstance(place.value, dict | list)]
    bound = {*naming.words(name)}
    signs = ["<="] * bool(bound & _UPPER) + [">="] * bool(bound & _LOWER)
    is_number = type(value) in (int, float)
    ranged = [
        place.formula
        if is_number or len(value) > 10 or len(place.value) == 10
        else f"day({place.formula})"
        for place in scalars
        if (is_number and type(place.value) in (int, float) and not naming.is_id_name(place.name))
        or (naming.is_date(value) and naming.is_date(place.value))
    ]
    yield from (f"{field} {sign} {argument}" for sign in signs for field in ranged)
    is_telling = not isinstance(value, bool) and value not in (0, 1)
    for place in scalars:
        if is_telling or naming.mentions(name, place.name):
            yield f"{place.formula} {'in' if isinstance(value, list) else '=='} {argument}"
    if isinstance(value, str):
        yield from (f"lower({place.formula}) == lower({argument})" for place in scalars)
        yield from (f"{field} == {argument}" for field in ranged)
        yield from (f"{argument} in {p.formula}" for p in fields if isinstance(p.value, list))
        has_prose = any(naming.is_prose(place.value) for place in scalars)
        if not (has_prose and _is_query(name, passed) and len(passed) < 5):
            texts = [place for place in scalars if isinstance(place.value, str)]
            yield from (f"contains({place.formula}, {argument})" for place in texts)
            yield f"contains(record, {argument})"
    if distinct(use.args[name] for use, _ in passed) > 2:
        yield from (f"{field} {sign} {argument}" for sign in ("<=", ">=") for field in ranged)


def _holds(condition: str, passed: Found) -> bool:
    with suppress(OmittedArgument):
        return mostly(
            all(holds(condition, use.scope | {"record": record}) for record in records)
            for use, records in passed[:50]
        )
    return False


def _limits(name: str, passed: Found) -> bool:
    if not passed or not all(
        type(u.args[name]) is int and len(r) <= u.args[name] for u, r in passed
    ):
        return False
    reached = distinct(use.args[name] for use, records in passed if len(records) == use.args[name])
    return reached > 1 or {*naming.words(name)} <= _SIZE | {"per", "page", "items"} != {
        *naming.words(name)
    } != {"page"}


def _is_query(name: str, passed: Found) -> bool:
    values = [use.args[name] for use, _ in passed]
    if not all(isinstance(value, str) for value in values):
        return False
    is_named = bool(
        {"query", "q", "question", "search", "keywords", "text", "topic"} & {*naming.words(name)}
    )
    has_prose = any(
        naming.is_prose(v) for _, records in passed[:5] for r in records for v in r.values()
    )
    return is_named or (has_prose and mostly((" " in value for value in values), 0.5))


def _by_asker(found: Found, conditions: list[str]) -> list[str]:
    """A tool that takes no id of a user's may still give only the asker's records."""
    if not found:
        return []
    use, (record, *_) = found[0]
    options = [
        f"{place.formula} == {path_expression('context', [name])}"
        for name, value in use.conversation.setting.caller.items()
        for place in places({"record": record})
        if place.value == value and not any(c.startswith(f"{place.formula} ") for c in conditions)
    ]
    return [
        c for c in options if not any("==" in other for other in conditions) and _holds(c, found)
    ][:1]


def _order(found: Found) -> str | None:
    pairs = [pair for _, records in found for pair in pairwise(records)]
    names = (
        [name for name, value in pairs[0][0].items() if type(value) in (str, int, float)]
        if pairs
        else []
    )
    for name in sorted(names, key=naming.is_id_name):
        with suppress(TypeError, KeyError):
            steps = {(one[name], other[name]) for one, other in pairs if one[name] != other[name]}
            rising = {one < other for one, other in steps}
            if len(steps) >= 6 and len(rising) == 1:
                return name if True in rising else f"-{name}"
    return None


def _cap(found: Found, argument: str | None) -> int | None:
    """The size that results often reach and never pass."""
    unlimited = [(use, len(records)) for use, records in found if argument not in use.args]
    most = max((size for _, size in unlimited), default=0)
    queries = distinct(use.args for use, _ in unlimited)
    reached = distinct(use.args for use, size in unlimited if size == most)
    return most if most >= 5 and reached >= max(3, queries / 10) else None
