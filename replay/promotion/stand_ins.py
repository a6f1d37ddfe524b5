"""Stand-ins that keep a value's format. Without the key, none can be traced to its value."""

import hashlib
import re
import string
from contextlib import suppress
from datetime import date, timedelta

_VOWELS = "aeiou"
_CONSONANTS = "bcdfghjklmnprstvz"
_PHONE_DIGITS = 7


class StandIns:
    def __init__(self, key: bytes) -> None:
        self._key = key

    def anything(self, text: str) -> str:
        """Word by word, so that a name gets the same stand-in alone, in full and inside an id."""
        with suppress(ValueError, OverflowError):
            if re.match(r"\d{4}-\d\d-\d\d", text):
                days = 30 + int.from_bytes(self._noise(text[:10], 2)) % 700
                return f"{date.fromisoformat(text[:10]) - timedelta(days)}{text[10:]}"
        return re.sub(r"[^\W\d_]+|\d+", lambda match: self._word(match[0]), text)

    def email(self, text: str) -> str:
        """At a domain that is reserved, so that no mail can reach anyone."""
        name, _, domain = text.rpartition("@")
        if not re.fullmatch(r"example\.(com|org|net)", domain, re.IGNORECASE):
            domain = f"{self._word(re.sub(r'[^a-z]', '', domain.lower()) or 'x')[:10]}.example.com"
        return f"{self.anything(name)}@{domain}"

    def phone(self, text: str) -> str:
        """Only its end changes, which is the same with and without a country code."""
        digits = re.sub(r"\D", "", text)
        return _with_digits(text, digits[:-_PHONE_DIGITS] + self._word(digits[-_PHONE_DIGITS:]))

    def card(self, text: str) -> str:
        """Of the same network, with a valid check digit."""
        digits = re.sub(r"\D", "", text)
        body = digits[:4] + self._word(digits)[4:-1]
        doubled = (sum(divmod(int(d) * (2 - at % 2), 10)) for at, d in enumerate(reversed(body)))
        return _with_digits(text, f"{body}{-sum(doubled) % 10}")

    def _word(self, word: str) -> str:
        noise = self._noise(word.lower(), len(word))
        made = [
            _other(char, byte, at == 0)
            for at, (char, byte) in enumerate(zip(word, noise, strict=True))
        ]
        return "".join(made)

    def _noise(self, text: str, size: int) -> bytes:
        return hashlib.shake_256(self._key + b" task " + text.encode()).digest(size)


def _other(char: str, byte: int, is_first: bool) -> str:
    if char.isdecimal():
        # A number keeps its size, and a code its leading zero.
        if is_first and char == "0":
            return char
        among = string.digits[is_first:]
    else:
        among = _VOWELS if char.lower() in _VOWELS else _CONSONANTS
    among = among.replace(char.lower(), "") if is_first else among
    made = among[byte % len(among)]
    return made.upper() if char.isupper() else made


def _with_digits(text: str, digits: str) -> str:
    remaining = iter(digits)
    return re.sub(r"\d", lambda _: next(remaining), text)
