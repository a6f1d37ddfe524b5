"""Grades an episode with redacted values, so that redaction never changes a verdict.

Redaction replaces each secret with a mark, such as redacted-card-kqzhwmbdxrta. An episode with
marks is graded once for each of several guesses at what they replaced: values of the typical
shapes, and the values that the grader itself names. A verdict stands only if every guess gives it.
This works for the user's graders too, which know nothing of marks.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import fields, is_dataclass, replace
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from random import Random
from types import CodeType, FunctionType
from typing import Any

from msgspec.json import Encoder

from afterrun.model.grading import Episode, Grade
from afterrun.model.transcript import (
    MARK,
    MARK_PREFIX,
    WAS_NUMBER,
    holds_mark,
    mark_kind,
    with_check_digit,
)
from afterrun.model.values import Json, decoded

Guess = dict[str, Json]
"""Maps each mark to a value that it may have replaced."""

_MOST_GUESSES = 200

_SHAPES = {
    "card": ("4###############", "51## #### #### ####", "6011-####-####-####", "37#############"),
    "key": ("sk-proj-Qx" + "#" * 46, "AKIA" + "#" * 16, "zQ" + "#" * 30),
    "email": ("a########@example.com",),
    "phone": ("+1415#######", "(415) ###-####", "+44 20 #### ####"),
}
_MAY_BE_PART_OF = {
    "card": re.compile(r"\d[\d .-]{2,21}\d"),
    "key": re.compile(r"(sk|gh.|xox.)[-_]\S*|AKIA\w*|eyJ\S*|(?=\S*\d)\S{16,}"),
    "email": re.compile(r"\S*@\S*|[\w-]+(\.[a-z]{2,})+"),
    "phone": re.compile(r"[+(]\d[\d ().-]*|\d[\d ().-]{3,}"),
    "value": re.compile(r".+", re.DOTALL),
}
_LOOKS_LIKE_A_PATTERN = re.compile(r"\\[dwsb.]|\[.+\]|\{\d|\||\.[*+]")
_encode = Encoder(enc_hook=repr).encode


@lru_cache(maxsize=1)  # each grader asks about the same episode in turn
def marks_in(episode: Episode) -> list[str]:
    """Return the distinct marks in the episode's transcript, in order."""
    text = _text_of(episode)
    if MARK_PREFIX.encode() not in text:
        return []
    return list(dict.fromkeys(match[0] for match in MARK.finditer(text.decode())))


def _text_of(episode: Episode) -> bytes:
    t = episode.transcript
    parts = [t.messages, t.history, t.input, t.final_message, t.user_id, t.attributes]
    try:
        return _encode(parts)
    except (UnicodeError, TypeError):
        return ascii(parts).encode()


def grade_with_guesses(
    episode: Episode,
    run: Callable[[Episode, dict[str, Json]], Grade],
    settings: dict[str, Json],
    code: FunctionType | None,
) -> Grade:
    """Call `run` for each guess, and return the grade if they all agree, or else `unknown`.

    `code` is the grader's function if the user wrote it. Its constants are then guessed too, as the
    settings are.
    """
    marks = marks_in(episode)

    def graded(guess: Guess) -> Grade:
        return run(_episode_with(episode, guess), replace_marks(settings, guess))

    usual = _typical_values(marks, 0)
    first = graded(usual)
    for mark, value in usual.items():
        first = replace(first, reason=str(first.reason).replace(value, mark))
    if first.verdict == "unknown":
        return first
    guesses = list(islice(_guesses(episode, first, settings, code), _MOST_GUESSES + 1))
    # A guess that makes the grader raise has a type that the real value never has, and is ignored.
    verdicts = (graded(usual | guess).verdict for guess in guesses)
    if (
        len(guesses) > _MOST_GUESSES
        or (first.verdict == "error" and holds_mark(first.reason))
        or any(verdict not in (first.verdict, "error") for verdict in verdicts)
    ):
        kinds = " or ".join(sorted(set(map(mark_kind, marks))))
        return Grade("unknown", f"the verdict depends on a {kinds} that was redacted")
    return first


def _guesses(
    episode: Episode, first: Grade, settings: dict[str, Json], code: FunctionType | None
) -> Iterator[Guess]:
    """Yield the other guesses to try, after the typical values gave the grade `first`."""
    marks, transcript = marks_in(episode), episode.transcript
    shapes = max(len(_SHAPES.get(mark_kind(mark), ())) for mark in marks)
    yield from (_typical_values(marks, shape) for shape in range(1, shapes))
    # Earlier releases did not record which redacted values were numbers, so a failure is also tried
    # with a number for each.
    for is_noted in (True, False)[: 1 + (first.verdict != "pass")]:
        numbers = {
            mark: int(_typical_value("card", 0, mark))
            for mark in marks
            if mark_kind(mark) in ("card", "value")
            and (not is_noted or WAS_NUMBER + mark in transcript.attributes)
        }
        yield from ({mark: number} for mark, number in islice(numbers.items(), 8))
        yield from [numbers, {m: n for n, m in enumerate(numbers)}] if numbers else ()
    # A trial's task holds these marks themselves, also for values given in flags to `promote`.
    if transcript.source == "trial":
        marks = [mark for mark in marks if mark_kind(mark) != "value"]
    named = [*_values_in_settings(settings, code is not None), *(_constants(code) if code else ())]
    named = [value for value in named if value not in transcript.tool_names]
    yield from _guesses_from_values(marks, named)
    yield from _guesses_by_field(episode, marks, settings)
    if cards := [mark for mark in marks if mark_kind(mark) == "card"]:
        # An answer may name a card by its last digits. A card-like number may also have escaped
        # redaction where it was labelled as an id.
        ends = re.findall(r"(?<![\d.,-])\d{4}(?![\d-])", transcript.final_message or "")[:3]
        kept = re.findall(r"(?<![\d.])[2-6]\d{13,18}\b", _text_of(episode).decode())
        kept = [number for number in kept if with_check_digit(number[:-1]) == number]
        yield from _guesses_from_values(cards, [*ends, *kept[:20]])


def _typical_values(marks: list[str], shape: int) -> Guess:
    """Return a value of the given shape for each mark whose kind has typical shapes."""
    return {m: _typical_value(mark_kind(m), shape, m) for m in marks if mark_kind(m) in _SHAPES}


def _typical_value(kind: str, shape: int, mark: str) -> str:
    """Return a value of the given kind and shape, which is always the same for one mark."""
    digits, shapes = Random(mark), _SHAPES[kind]
    text = re.sub("#", lambda _: str(digits.randrange(10)), shapes[shape % len(shapes)])
    if kind != "card":
        return text
    return text[:-1] + with_check_digit(re.sub(r"\D", "", text)[:-1])[-1]


def _guesses_from_values(marks: list[str], named: list[Json]) -> Iterator[Guess]:
    """Yield guesses that give each mark each of the named values that its kind allows.

    Two marks never get the same value in one guess, since their real values differed.
    """
    for kind in dict.fromkeys(map(mark_kind, marks)):
        own = [mark for mark in marks if mark_kind(mark) == kind]
        pattern = _MAY_BE_PART_OF.get(kind, _MAY_BE_PART_OF["value"])
        values = [v for v in dict.fromkeys(named) if pattern.fullmatch(str(v))]
        values = [value for value in values if not holds_mark(value)]
        size = max(len(own), len(values)) if values else 0
        for turn in range(size):
            places = ((mark, (at + turn) % size) for at, mark in enumerate(own))
            yield {mark: _completed(mark, values[at]) for mark, at in places if at < len(values)}
        if len(values) > 1:
            yield {mark: " ".join(map(str, [*values, mark])) for mark in own}


def _completed(mark: str, part: Json) -> Json:
    """Return a whole value for the mark, where a grader names only a card's end or a domain."""
    kind = mark_kind(mark)
    if kind == "card" and len(str(part)) < 14:
        return _typical_value(kind, 1, mark)[: -len(str(part))] + str(part)
    if kind == "email" and not re.match(r"[^@]+@", part):
        return f"{_typical_value(kind, 0, mark).partition('@')[0]}@{part.lstrip('@')}"
    return part


def _guesses_by_field(
    episode: Episode, marks: list[str], settings: dict[str, Json]
) -> Iterator[Guess]:
    """Yield, for each call, a guess that gives it all the arguments that the settings expect."""
    wanted = dict(_named_leaves(settings))
    for call in episode.transcript.tool_calls if wanted else ():
        guess = {
            v: wanted[k] for k, v in _named_leaves(call.arguments) if v in marks and k in wanted
        }
        if len(guess) > 1:
            yield guess


def _named_leaves(value: Json, key: object = None) -> Iterator[tuple[object, Json]]:
    """Yield each text and number inside a value, with the nearest key above it."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _named_leaves(item, name)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _named_leaves(item, key)
    elif is_dataclass(value) or hasattr(type(value), "model_fields"):
        yield from _named_leaves(getattr(value, "__dict__", {}))
    elif isinstance(value, re.Pattern):
        yield key, value.pattern
    elif type(value) in (str, int, float, Decimal):
        yield key, decoded(str(value)) if isinstance(value, Decimal) else value


def _values_in_settings(settings: dict[str, Json], is_own: bool) -> Iterator[Json]:
    """Yield the values that the settings name, except synonyms and a built-in grader's limits."""
    for name, setting in settings.items():
        is_limit = type(setting) in (int, float) and name != "equals" and not is_own
        if not is_limit and name != "synonyms":
            for _, value in _named_leaves(setting):
                yield from _with_examples(value, name == "pattern")


@lru_cache(maxsize=256)
def _constants(function: FunctionType) -> list[Json]:
    """Return the constants in a function's code, and in whatever it uses from its own file."""
    found: list[Json] = []
    codes, seen = [function.__code__], {function.__name__}
    for code in codes:
        used = [function.__globals__.get(name) for name in code.co_names if name not in seen]
        seen.update(code.co_names)
        for value in [*code.co_consts, *used]:
            if isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
                codes.append(value.__code__)
            elif isinstance(value, CodeType):
                codes.append(value)
            elif value is not function.__doc__:
                with suppress(RecursionError):  # a structure that holds itself
                    found += [
                        one
                        for _, leaf in _named_leaves(value)
                        for one in _with_examples(leaf, False)
                    ]
    return found


@lru_cache(maxsize=4096, typed=True)
def _with_examples(value: Json, is_pattern: bool) -> list[Json]:
    """Return the value, followed by some texts that match it if it is a regular expression."""
    if isinstance(value, str) and (is_pattern or _LOOKS_LIKE_A_PATTERN.search(value)):
        from rstr.xeger import Xeger

        with suppress(re.error, ValueError, LookupError):
            return [value, *(Xeger(Random(seed)).xeger(value) for seed in range(3))]
    return [value]


def _episode_with(episode: Episode, guess: Guess) -> Episode:
    if not guess:
        return episode
    return Episode(
        replace_marks(episode.transcript, guess),
        lambda: replace_marks(episode.outcome, guess),
        lambda: replace_marks(episode.reference_outcome, guess),
        episode._run_command,
    )


def replace_marks(value: Any, guess: Guess, is_data: bool = False) -> Any:
    """Return a copy of a value with the guesses in place of their marks.

    A guess keeps its type only inside JSON data (`is_data`). Elsewhere it becomes text.
    """
    if isinstance(value, str):
        if MARK_PREFIX not in value:
            return value
        if is_data and value in guess:
            return guess[value]
        return MARK.sub(lambda match: str(guess.get(match[0], match[0])), value)
    if isinstance(value, dict):
        made = copy(value)
        made.clear()
        made.update(
            {replace_marks(k, guess): replace_marks(item, guess, True) for k, item in value.items()}
        )
        return made
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(replace_marks(item, guess, is_data) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        parts = {
            f.name: replace_marks(getattr(value, f.name), guess) for f in fields(value) if f.init
        }
        return replace(value, **parts)
    return value
