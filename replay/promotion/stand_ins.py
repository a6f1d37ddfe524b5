"""Stand-ins that keep a value's format. Without the key, none can be traced to its value."""

import hashlib
import re
import string
import unicodedata
from contextlib import suppress
from datetime import date, timedelta
from functools import lru_cache

_VOWELS = "aeiou"
_CONSONANTS = "bcdfghjklmnprstvz"
_PHONE_DIGITS = 7
_TRIES = 100


class StandIns:
    def __init__(self, key: bytes) -> None:
        self._key = key
        self._made: dict[str, str] = {}
        self._taken: set[str] = set()

    def anything(self, text: str) -> str:
        """Word by word, so that a name gets the same stand-in alone, in full and inside an id."""
        with suppress(OverflowError):
            if day := day_in(text):
                return f"{self.day(day)}{text[10:]}"
        return re.sub(r"[^\W\d_]+|\d+", lambda match: self._word(match[0]), text)

    def day(self, day: date) -> date:
        return day - timedelta(30 + int.from_bytes(self._noise(day.isoformat(), 2)) % 700)

    def number(self, text: str) -> str:
        """The same however its digits are grouped."""
        return _with_digits(text, self._word(digits_of(text)))

    def email(self, text: str) -> str:
        """At a domain that is reserved, so that no mail can reach anyone."""
        name, _, domain = text.rpartition("@")
        if not re.fullmatch(r"example\.(com|org|net)", domain, re.IGNORECASE):
            domain = f"{self._word(re.sub(r'[^a-z]', '', domain.lower()) or 'x')[:10]}.example.com"
        return f"{self.anything(name)}@{domain}"

    def phone(self, text: str) -> str:
        """Only its end changes, which is the same with and without a country code."""
        digits = digits_of(text)
        return _with_digits(text, digits[:-_PHONE_DIGITS] + self._word(digits[-_PHONE_DIGITS:]))

    def card(self, text: str) -> str:
        """Of the same network, with a valid check digit."""
        digits = digits_of(text)
        body = digits[:4] + self._word(digits)[4:-1]
        doubled = (sum(divmod(int(d) * (2 - at % 2), 10)) for at, d in enumerate(reversed(body)))
        return _with_digits(text, f"{body}{-sum(doubled) % 10}")

    def _word(self, word: str) -> str:
        """Letter case and accents carry over, so spellings that differed still do."""
        plain = folded(word)
        if plain not in self._made:
            tries = (self._drawn(plain, attempt) for attempt in range(_TRIES))
            # Two short ids with one stand-in would merge their records.
            made = next((one for one in tries if one not in self._taken), self._drawn(plain, 0))
            self._made[plain] = made
            self._taken.add(made)
        return "".join(map(_spelled_like, word, self._made[plain]))

    def _drawn(self, word: str, attempt: int) -> str:
        noise = self._noise(word + " " * attempt, len(word))
        return "".join(_other(char, noise[at], at == 0) for at, char in enumerate(word))

    def _noise(self, text: str, size: int) -> bytes:
        return hashlib.shake_256(self._key + b" task " + text.encode()).digest(size)


def folded(text: str) -> str:
    """In lower case and without accents. Each character stays at its place."""
    return text.lower() if text.isascii() else "".join(map(_base, text))


def digits_of(text: str) -> str:
    return re.sub(r"\D", "", text)


def day_in(text: str) -> date | None:
    with suppress(ValueError):
        if re.fullmatch(r"\d{4}-\d\d-\d\d([T ]\d[\d.:+Z-]*)?", text):
            return date.fromisoformat(text[:10])
    return None


@lru_cache(maxsize=4096)
def _base(char: str) -> str:
    first = unicodedata.normalize("NFD", char)[0]
    return (first if first.isascii() else char).lower()[0]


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
