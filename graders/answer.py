"""Graders of the agent's final message."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from afterrun.errors import Unknown
from afterrun.graders.comparison import NEAR_MISS, Comparison, Synonyms
from afterrun.graders.numbers import is_within, numbers_in, readings, rounds_to
from afterrun.graders.schemas import checked_schema, problem_with
from afterrun.graders.settings import Amount, Texts
from afterrun.model.grading import Episode, Grade
from afterrun.model.values import Json, parse_json, quoted, unfenced


def contains(episode: Episode, text: Texts, exact: bool = False, synonyms: Synonyms = ()) -> Grade:
    answer, comparison = episode.final_message, Comparison(exact, synonyms)
    if (wanted := _first(text, False, answer, comparison)) is not None:
        near = comparison.nearest_in(answer, wanted)
        seen = f"has {quoted(near)}. {NEAR_MISS}" if near else f"is {quoted(answer)}"
        return Grade("fail", f"{quoted(wanted)} is not in the answer, which {seen}")
    return Grade("pass", f"the answer contains {', '.join(map(quoted, text))}")


def not_contains(
    episode: Episode, text: Texts, exact: bool = False, synonyms: Synonyms = ()
) -> Grade:
    answer, comparison = episode.final_message, Comparison(exact, synonyms)
    if (banned := _first(text, True, answer, comparison)) is not None:
        return Grade("fail", f"{quoted(banned)} is in the answer {quoted(answer)}")
    return Grade("pass", f"the answer does not contain {', '.join(map(quoted, text))}")


def _first(texts: list[str], occurs: bool, answer: str, comparison: Comparison) -> str | None:
    """Return the first text that surely does, or surely does not, occur in the answer."""
    verdicts = [comparison.occurs(text, answer) for text in texts]
    if occurs in verdicts:
        return texts[verdicts.index(occurs)]
    if None in verdicts:
        raise Unknown(
            f"the answer spells {quoted(texts[verdicts.index(None)])} with other decimals, and "
            "does not show whether that is an amount or a version. Use `number` for an amount, "
            "and `exact: true` for a version"
        )
    return None


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError) as error:
        raise ValueError(f"{text} is not a regular expression: {error}. Correct it.") from None
    return text


def matches(
    episode: Episode, pattern: Annotated[str, AfterValidator(_pattern)], exact: bool = False
) -> Grade:
    answer = episode.final_message
    found = re.search(pattern, answer, 0 if exact else re.IGNORECASE)
    if found:
        return Grade("pass", f"the answer has {quoted(found[0])}")
    doubt = f". {NEAR_MISS}" * bool(exact and re.search(pattern, answer, re.IGNORECASE))
    return Grade("fail", f"nothing matches {pattern} in the answer {quoted(answer)}{doubt}")


def _one_number(value: Json) -> Decimal:
    if len(found := readings(value)) != 1:
        raise ValueError(f"write {value} as a plain number, such as 1234.5.")
    return found.pop()


def number(
    episode: Episode,
    equals: Annotated[Decimal, BeforeValidator(_one_number)],
    tolerance: Amount | None = None,
    exact: bool = False,
) -> Grade:
    def fits(value: Decimal) -> bool:
        if tolerance is not None:
            return abs(value - equals) <= Decimal(str(tolerance))
        return value == equals if exact else rounds_to(value, equals)

    written = dict(numbers_in(episode.final_message))
    if found := next((one for one in written if any(map(fits, written[one]))), None):
        return Grade("pass", f"the answer has {found}")
    for one in written:
        if any(is_within(abs(value), abs(equals), Decimal("0.01")) for value in written[one]):
            return Grade("fail", f"the answer has {one}, expected {equals}. {NEAR_MISS}")
    seen = ", ".join([*written][:9]) or f"no number: {quoted(episode.final_message)}"
    return Grade("fail", f"expected {equals}, and the answer has {seen}")


def json_schema(
    episode: Episode, schema: Annotated[dict[str, Json], AfterValidator(checked_schema)]
) -> Grade:
    answer = episode.final_message
    try:
        value = parse_json(unfenced(answer))
    except ValueError:
        return Grade("fail", f"the answer is not JSON: {quoted(answer)}")
    if problem := problem_with(value, schema):
        return Grade("fail", f"the answer does not fit the schema: {problem}")
    return Grade("pass", f"the answer fits the schema: {quoted(value)}")
