"""Gives a task usable values in place of redaction's marks.

No agent can pass `redacted-card-…` to a tool that wants an integer or sixteen digits.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, timedelta
from random import Random

from afterrun.collector import sensitive
from afterrun.collector.redaction import Redactor
from afterrun.graders.redacted import replace_marks
from afterrun.model.transcript import MARK, WAS_NUMBER, Transcript, mark_kind, with_check_digit
from afterrun.model.values import Json, as_text, decoded, dump_json
from afterrun.project.settings import Project, secret_key


def without_marks(
    document: dict[str, Json], transcript: Transcript, project: Project
) -> dict[str, Json]:
    """A mark that does as well as its value stays."""
    text = dump_json(document)
    if not (marks := dict.fromkeys(match[0] for match in MARK.finditer(text))):
        return document
    redactor = Redactor(project.config().redact, secret_key(project))

    def as_stored(value: Json) -> Json:
        if isinstance(value, dict):
            return {key: as_stored(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(as_stored, value))
        return next((one for one in redactor.spellings(as_text(value)) if one in marks), value)

    # Graders and flags name the real values.
    document = document | {"graders": as_stored(document["graders"])}
    schemas = dict(_schemas_of_arguments(transcript))
    values = {
        mark: _value_for(mark, schemas.get(mark, []), WAS_NUMBER + mark in transcript.attributes)
        for mark in marks
    }
    # An id may have been taken for a card in one place, and kept by its label in another.
    for *_, number in sensitive.CARDS.candidates(dump_json(document)):
        if (mark := as_stored(number)) in marks:
            values[mark] = type(values[mark])(number)
    values = {mark: value for mark, value in values.items() if value != mark}
    numbers = {mark: value for mark, value in values.items() if isinstance(value, int)}
    made: dict[str, Json] = replace_marks(
        _with_numbers(document, numbers), {mark: str(value) for mark, value in values.items()}
    )
    return made


def _with_numbers(value: Json, numbers: dict[str, int], is_data: bool = False) -> Json:
    """Only where a tool's data stands. A message that is just such a number is still text."""
    if isinstance(value, dict):
        is_message = value.get("role") == "tool"
        return {
            key: _with_numbers(item, numbers, is_data or key in _DATA or is_message)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_with_numbers(item, numbers, is_data) for item in value]
    if not is_data or not isinstance(value, str) or not any(mark in value for mark in numbers):
        return value
    if isinstance(inner := decoded(value), dict | list):
        return as_text(_with_numbers(inner, numbers, True))
    return numbers.get(value, value)


_DATA = ("seed", "calls", "arguments", "result", "equals")


def _schemas_of_arguments(transcript: Transcript) -> Iterator[tuple[str, list[Json]]]:
    """For each mark that was passed to a tool, the schemas that its value had to fit one of."""

    def within(value: Json, schema: Json) -> Iterator[tuple[str, list[Json]]]:
        if not isinstance(schema, dict):
            return
        branches = [schema, *(b for b in schema.get("anyOf") or [] if isinstance(b, dict))]
        if isinstance(value, str) and MARK.fullmatch(value):
            yield value, branches
        for branch in branches:
            if isinstance(value, dict) and isinstance(branch.get("properties"), dict):
                for name, item in value.items():
                    yield from within(item, branch["properties"].get(name))
            for item in value if isinstance(value, list) else ():
                yield from within(item, branch.get("items"))

    parameters = {tool.name: tool.parameters for tool in transcript.tools}
    for call in transcript.history_calls + transcript.tool_calls:
        yield from within(call.arguments, parameters.get(call.name))


def _value_for(mark: str, schemas: list[Json], was_number: bool) -> str | int:
    """Drawn from the mark alone, which tells nothing of the value without the key."""
    draw, kind = Random(mark), mark_kind(mark)
    types = as_text([schema.get("type") for schema in schemas]).lower()
    is_number = bool(re.search("integer|number", types)) or was_number
    card = with_check_digit(f"4{draw.randrange(10**14):014}")
    if is_number and "string" not in types:
        return int(card) if kind == "card" else draw.randrange(10**5, 10**6)
    for schema in schemas:
        if isinstance(pattern := schema.get("pattern"), str) and (text := _matching(pattern, draw)):
            return card if kind == "card" and _allows_sixteen_digits(pattern) else text
        if schema.get("format") == "date":
            return str(date(1960, 1, 1) + timedelta(draw.randrange(14_000)))
    if kind == "phone":
        return f"+1 {draw.randrange(201, 990)} 555 01{draw.randrange(100):02}"
    return card if kind == "card" else mark


def _allows_sixteen_digits(pattern: str) -> bool:
    with suppress(Exception):
        return sensitive.hinted(pattern)("4" + "1" * 15)
    return False


def _matching(pattern: str, draw: Random) -> str | None:
    """The pattern is from a trace, so one that could spell out a huge text is passed over."""
    from rstr.xeger import Xeger

    if len(re.findall(r"\)[*+{]", pattern)) <= 2 and not re.search(r"\d{3}\}", pattern):
        with suppress(re.error, ValueError, LookupError, RecursionError):
            return Xeger(draw).xeger(pattern)
    return None
