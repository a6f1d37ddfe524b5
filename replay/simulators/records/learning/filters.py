"""Learns how a list's arguments select, order and limit records, from the records it gave."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from afterrun.model import naming
from afterrun.model.outcome import Record
from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.records.expressions import (
    OmittedArgument,
    holds,
    path_expression,
    placeholder,
)
from afterrun.replay.simulators.records.learning.evidence import (
    Place,
    ToolUse,
    arguments_of,
    count_distinct,
    evaluate_each,
    mostly,
    one_of_condition,
    places,
    unique,
)
from afterrun.replay.simulators.records.learning.refusals import CallWithState

Results = list[tuple[ToolUse, list[Record]]]
"""Calls, each with the records that it returned."""
_UPPER_BOUND_WORDS = naming.word_set("max to end until before under below latest lte lt")
_LOWER_BOUND_WORDS = naming.word_set("min from start since after over above earliest gte gt")
_SIZE_WORDS = naming.word_set("limit max top k n size count results num per page items")


def learn_filters(found: Results, all_uses: list[ToolUse], many: bool) -> dict[str, Json]:
    """Learn how the arguments of a tool that lists or finds select, order and limit its records."""
    parts: dict[str, Json] = {"where": [], "implied": {}}
    for name in arguments_of(all_uses):
        passed = [(use, records) for use, records in found if filters_by(name, use)]
        if many and _is_limit(name, passed):
            parts["limit_argument"] = name
        elif condition := next(
            (c for c in candidate_conditions(name, passed) if holds_for_results(c, passed)), None
        ):
            parts["where"].append(condition)
        elif passed and "searches" not in parts and _is_query(name, passed):
            parts["searches"] = name
        elif passed:
            parts["implied"][name] = placeholder(path_expression("args", [name]))
        elif found and name in found[0][1][0]:  # it only ever found nothing
            parts["where"].append(
                f"{path_expression('record', [name])} == {path_expression('args', [name])}"
            )
    parts["where"] += _caller_conditions(found, parts["where"])
    if many and "searches" not in parts:
        parts |= {
            "sorted_by": _sort_order(found),
            "limit": _size_cap(found, parts.get("limit_argument")),
        }
    return parts


def filters_by(name: str, use: ToolUse) -> bool:
    """Return whether a call gives an argument a value that can leave records out."""
    return use.args.get(name, "") != "" and not naming.is_any_status(name, use.args[name])


def learn_hidden_records(calls: list[CallWithState]) -> list[str]:
    """Learn a condition for a list that leaves out existing records, such as archived ones."""
    left_out = [{"record": record} for one in calls for record in one.left_out]
    listed = [{"record": record} for one in calls for record in one.listed]
    fields = [p for p in places(left_out[0]) if p.is_plain] if left_out and listed else []
    for place in sorted(fields, key=lambda place: not place.is_status):
        hidden, shown = (unique(evaluate_each(place.formula, side)) for side in (left_out, listed))
        if shown and all(value not in shown for value in hidden):
            if shown in ([None], [False], [True]):
                return [one_of_condition(place.formula, shown)]
            if place.is_status and all(map(naming.is_enum_value, hidden)):
                return [one_of_condition(place.formula, hidden, negated=True)]
    return []


def candidate_conditions(name: str, passed: Results) -> Iterator[str]:
    """Yield the conditions by which an argument might filter records, the likeliest first."""
    if not passed:
        return
    use, (record, *_) = passed[0]
    value, argument = use.args[name], path_expression("args", [name])
    fields = [p for p in places({"record": record}) if not any(type(s) is int for s in p.path)]
    fields.sort(key=lambda place: -len({*naming.words(place.name)} & {*naming.words(name)}))
    scalars = [place for place in fields if not isinstance(place.value, dict | list)]
    bound = {*naming.words(name)}
    signs = ["<="] * bool(bound & _UPPER_BOUND_WORDS) + [">="] * bool(bound & _LOWER_BOUND_WORDS)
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
    yield from (f"{field} {sign[0]} {argument}" for sign in signs for field in ranged)
    is_significant = not isinstance(value, bool) and value not in (0, 1)
    for place in scalars:
        if is_significant or naming.mentions(name, place.name):
            yield f"{place.formula} {'in' if isinstance(value, list) else '=='} {argument}"
    if isinstance(value, str):
        yield from (f"lower({place.formula}) == lower({argument})" for place in scalars)
        yield from (f"{field} == {argument}" for field in ranged)
        yield from (f"{argument} in {p.formula}" for p in fields if isinstance(p.value, list))
        has_prose = any(naming.is_prose(place.value) for place in scalars)
        if not (has_prose and _is_query(name, passed) and len(passed) < 5):
            texts = [place for place in scalars if isinstance(place.value, str)]
            for within in (*(p.formula for p in texts), *_searched(name, passed, texts), "record"):
                yield from (f"{way}({within}, {argument})" for way in ("contains", "has_phrase"))
    if count_distinct(use.args[name] for use, _ in passed) > 2:
        yield from (f"{field} {sign} {argument}" for sign in ("<=", ">=") for field in ranged)


def _searched(name: str, passed: Results, texts: list[Place]) -> list[str]:
    """Return a formula for the fields that held a search's words, if there are several."""
    asked = [(as_text(use.args[name]).casefold().split(), r) for use, r in passed[:50]]
    hit = [
        place.formula
        for place in texts
        if any(
            word in as_text(value).casefold()
            for words, records in asked
            for value in evaluate_each(place.formula, ({"record": one} for one in records))
            for word in words
            if len(word) > 2
        )
    ]
    return [f"[{', '.join(hit)}]"] if 1 < len(hit) < len(texts) else []


def holds_for_results(condition: str, passed: Results) -> bool:
    with suppress(OmittedArgument):
        return mostly(
            all(holds(condition, use.scope | {"record": record}) for record in records)
            for use, records in passed[:50]
        )
    return False


def _is_limit(name: str, passed: Results) -> bool:
    """Return whether an argument sets how many records are returned."""
    if not passed or not all(
        type(u.args[name]) is int and len(r) <= u.args[name] for u, r in passed
    ):
        return False
    reached = count_distinct(
        use.args[name] for use, records in passed if len(records) == use.args[name]
    )
    words = {*naming.words(name)}
    return reached > 1 or (words < _SIZE_WORDS and words != {"page"})


def _is_query(name: str, passed: Results) -> bool:
    """Return whether an argument is a text to search for."""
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


def _caller_conditions(found: Results, conditions: list[str]) -> list[str]:
    """Learn that a tool returns only the caller's records, though it takes no user id."""
    if not found:
        return []
    use, (record, *_) = found[0]
    options = [
        f"{place.formula} == {path_expression('context', [name])}"
        for name, value in use.conversation.context.caller.items()
        for place in places({"record": record})
        if place.value == value and not any(c.startswith(f"{place.formula} ") for c in conditions)
    ]
    return [
        c
        for c in options
        if not any("==" in other for other in conditions) and holds_for_results(c, found)
    ][:1]


def _sort_order(found: Results) -> str | None:
    """Return the field by which results are sorted, with a leading `-` if they descend."""
    pairs = [pair for _, records in found for pair in pairwise(records)]
    names = (
        [name for name, value in pairs[0][0].items() if type(value) in (str, int, float)]
        if pairs
        else []
    )
    # A URL that ends in an id sorts like it only while the ids have as many digits.
    for name in sorted(names, key=lambda n: ("://" in str(pairs[0][0][n]), naming.is_id_name(n))):
        with suppress(TypeError, KeyError):
            steps = {(one[name], other[name]) for one, other in pairs if one[name] != other[name]}
            rising = {one < other for one, other in steps}
            if len(steps) >= 6 and len(rising) == 1:
                return name if True in rising else f"-{name}"
    return None


def _size_cap(found: Results, argument: str | None) -> int | None:
    """Return the size that results often reach and never exceed, if there is one."""
    unlimited = [(use, len(records)) for use, records in found if argument not in use.args]
    most = max((size for _, size in unlimited), default=0)
    queries = count_distinct(use.args for use, _ in unlimited)
    reached = count_distinct(use.args for use, size in unlimited if size == most)
    return most if most >= 5 and reached >= max(3, queries / 10) else None
