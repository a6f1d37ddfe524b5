"""Stand-ins that keep a value's type and shape. Without the key, none can be traced back."""

import hashlib
import re
import string
import unicodedata
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from datetime import date, timedelta
from itertools import chain
from random import Random

from afterrun.model.transcript import with_check_digit
from afterrun.replay.promote import identifiers
from afterrun.replay.promote.lexicon import TOKEN, folded, is_unspaced, lexicon
from afterrun.replay.promote.spellings import digits_of

_VOWELS = "aeiou"
_CONSONANTS = "bcdfghjklmnprstvz"
_PHONE_DIGITS = 7
_TRIES = 100
_FEWEST_NAMES = 40


class StandIns:
    def __init__(self, key: bytes, present: Container[str] = (), today: date | None = None) -> None:
        """No stand-in is one of the folded words that are `present` in the task."""
        self._key, self._present, self._today = key, present, today or date.today()
        self._made: dict[str, str] = {}
        self._days: dict[date, date] = {}
        self._taken: set[str] = set()

    def add_name(self, word: str) -> None:
        """From now on this folded word is replaced with a name, where others get any letters."""
        for one in word if is_unspaced(word) else [word]:
            self._choose(one, chain(self.names_for(one), self._draws(one)))

    def add_joined(self, word: str, parts: tuple[str, ...]) -> None:
        self._made.setdefault(word, "".join(map(self._word, parts)))

    def names_for(self, word: str) -> Iterator[str]:
        """The names that may stand for a word, best first. Most have its length."""
        pool = lexicon().pool_for(word)
        if is_unspaced(word):
            pool = sorted({char for name in pool for char in name})
        by_fit = sorted(pool, key=lambda name: abs(len(name) - len(word)))
        size = max(sum(len(name) == len(word) for name in pool), _FEWEST_NAMES)
        best = sorted(by_fit[:size], key=lambda name: self._noise(f"{word} as {name}", 8))
        return chain(best, by_fit[size:])

    def anything(self, text: str) -> str:
        """Word by word, so that a name gets the same stand-in alone, in full and inside an id."""
        with suppress(OverflowError):
            if day := day_in(text):
                return f"{self.day(day)}{text[10:]}"
        return TOKEN.sub(lambda match: self._word(match[0]), text)

    def day(self, day: date) -> date:
        """One of the same age, and year if it can be: a rule or a fare may depend on those."""
        # An agent that took `03/04` for the other date has made the same mistake in the task.
        if day.day <= 12 and (twin := self._days.get(_swapped(day))) and twin.day <= 12:
            self._days.setdefault(day, _swapped(twin))
        if day not in self._days:
            shifts = (int.from_bytes(self._noise(f"{day} {n}", 2)) % 729 - 364 for n in range(999))
            others = [day + timedelta(shift) for shift in shifts if abs(shift) > 2]
            # `03/04` stays a date in both of its readings, and `03/03` the same one.
            fitting = (
                other
                for other in sorted(others, key=lambda other: other.year != day.year)
                if self._age(other) == self._age(day)
                and (other.day <= 12 or day.day > 12)
                and other not in self._days.values()
                and (other.day == other.month) == (day.day == day.month)
                and other.day != day.day
            )
            self._days[day] = next(fitting, others[0])
        return self._days[day]

    def number(self, text: str) -> str:
        """The same however its digits are grouped."""
        return _with_digits(text, self._word(digits_of(text)))

    def identifier(self, text: str) -> str:
        """With a right checksum if the value has one, and the same however it is grouped."""
        value = identifiers.compact(text)
        if f"#{value}" not in self._made:
            self._choose(f"#{value}", self._identifiers_for(value))
        made = iter(self._made[f"#{value}"])
        return re.sub(r"[^\W_]", lambda m: _spelled_like(m[0], next(made)), text)

    def email(self, text: str) -> str:
        name, _, domain = text.rpartition("@")
        return f"{self.anything(name)}@{self.domain(domain)}"

    def domain(self, text: str) -> str:
        """One that is reserved, so that no mail can reach anyone."""
        if re.fullmatch(r"example\.(com|org|net)", text, re.IGNORECASE):
            return text
        return f"{self._word(re.sub(r'[^a-z]', '', text.lower()) or 'x')[:10]}.example.com"

    def phone(self, text: str) -> str:
        """Only its end changes, which is the same with and without a country code."""
        digits = digits_of(text)
        return _with_digits(text, digits[:-_PHONE_DIGITS] + self._word(digits[-_PHONE_DIGITS:]))

    def card(self, text: str) -> str:
        """Of the same network, with a valid check digit."""
        digits = digits_of(text)
        return _with_digits(text, with_check_digit(digits[:4] + self._word(digits)[4:-1]))

    def _age(self, born: date) -> int:
        today = self._today
        return today.year - born.year - ((today.month, today.day) < (born.month, born.day))

    def _identifiers_for(self, value: str) -> Iterator[str]:
        is_valid, draw = identifiers.validity(value), Random(self._noise(value, 32))
        is_iban = identifiers.is_like_an_iban(value)
        # An IBAN keeps its country and the start of its bank's code, as validators look them up.
        places = range(8 if is_iban else 0, len(value))

        def changed(text: str, among: Container[int]) -> str:
            new = "".join(
                _any_like(char, draw, at == 0) if at in among else char
                for at, char in enumerate(text)
            )
            has_right_sum = is_iban and identifiers.iban_check_digits(value) == value[2:4]
            return new[:2] + identifiers.iban_check_digits(new) + new[4:] if has_right_sum else new

        draws = (changed(value, places) for _ in range(2000))
        yield from (one.lower() for one in draws if is_valid(one))
        yield _walked(value, places, changed, is_valid).lower()

    def _word(self, word: str) -> str:
        """Letter case and accents carry over, so spellings that differed still do."""
        plain = folded(word)
        if len(word) > 1 and is_unspaced(word) and all(char in self._made for char in plain):
            return "".join(self._made[char] for char in plain)
        made = self._choose(plain, self._draws(plain))
        if len(made) == len(word) and (word.isascii() or made == self._drawn(plain, 0)):
            return "".join(map(_spelled_like, word, made))
        if word.lower() != plain:
            made = re.sub("[aeiou]", lambda m: _spelled_like("é", m[0]), made, count=1)
        return made.upper() if word.isupper() else made if word.islower() else made.title()

    def _choose(self, value: str, options: Iterator[str]) -> str:
        if value not in self._made:
            # Two short ids with one stand-in would merge their records.
            made = value.removeprefix("#").lower()
            for made in options:
                is_present = made in self._present and (len(made) > 2 or not made.isdecimal())
                if made not in self._taken and not is_present and made != value:
                    break
            self._made[value] = made
            self._taken.add(made)
        return self._made[value]

    def _draws(self, word: str) -> Iterator[str]:
        return (self._drawn(word, attempt) for attempt in range(_TRIES))

    def _drawn(self, word: str, attempt: int) -> str:
        noise = self._noise(word + " " * attempt, len(word))
        return "".join(_other(char, noise[at], at == 0) for at, char in enumerate(word))

    def _noise(self, text: str, size: int) -> bytes:
        return hashlib.shake_256(self._key + b" task " + text.encode()).digest(size)


def day_in(text: str) -> date | None:
    with suppress(ValueError):
        if re.fullmatch(r"\d{4}-\d\d-\d\d([T ]\d[\d.:+Z-]*)?", text):
            return date.fromisoformat(text[:10])
    return None


def _swapped(day: date) -> date:
    return date(day.year, day.day, day.month)


def _walked(
    value: str,
    places: range,
    changed: Callable[[str, Container[int]], str],
    is_valid: Callable[[str], bool],
) -> str:
    """For a number with a date or a region in it, which few draws fit: a character at a time."""
    for at in [*places, *places]:
        tries = (changed(value, (at, *places[-2:])) for _ in range(300))
        value = next(filter(is_valid, tries), value)
    return value


def _any_like(char: str, draw: Random, is_first: bool) -> str:
    if not char.isdecimal():
        return draw.choice(string.ascii_uppercase)
    return char if is_first and char == "0" else draw.choice(string.digits[is_first:])


def _spelled_like(char: str, made: str) -> str:
    parts = unicodedata.normalize("NFD", char)
    made = made.upper() if char.isupper() else made
    return unicodedata.normalize("NFC", made + parts[1:])[0] if parts[0].isascii() else made


def _other(char: str, byte: int, is_first: bool) -> str:
    if char.isdecimal():
        # A number keeps its size, and a code its leading zero.
        if is_first and char == "0":
            return char
        among = string.digits[is_first:]
    else:
        among = _VOWELS if char in _VOWELS else _CONSONANTS
    among = among.replace(char, "") if is_first else among
    return among[byte % len(among)]


def _with_digits(text: str, digits: str) -> str:
    remaining = iter(digits)
    return re.sub(r"\d", lambda _: next(remaining), text)
