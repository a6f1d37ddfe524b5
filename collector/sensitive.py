"""Finds API keys, card numbers, emails and phone numbers in text."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from pydantic_core import SchemaValidator, core_schema

from afterrun.collector.id_labels import Label, label_of
from afterrun.model.transcript import MARK_PREFIX, with_check_digit

STAND_IN_START = MARK_PREFIX

Odds = Literal["sure", "likely", "unlikely"]
"""Whether a value is a secret, going by its shape alone."""


@dataclass(frozen=True)
class Finder:
    kind: str
    pattern: re.Pattern[str]
    """Its group `value`, if it has one, is the part to replace."""
    hint: str
    """A simple pattern in any text that it could match, even while that is escaped as JSON."""
    canonical: Callable[[str], str | None] = str
    """One spelling for all the ways of writing a value; None if the match is no such value."""
    odds: Callable[[str], Odds] = lambda _: "sure"

    def find(
        self, text: str, labels: Mapping[str, Label] | None = None
    ) -> Iterator[tuple[int, int, str]]:
        """`labels` holds what other texts call the values that may be ids."""
        for start, end, value in self.candidates(text):
            odds = self.odds(text[start:end])
            if odds != "sure":
                here = label_of(text, start, end, self.kind)
                label = strongest(here, labels.get(value) if labels else None)
                if label == "id" or (label is None and odds == "unlikely"):
                    continue
            yield start, end, value

    def candidates(self, text: str) -> Iterator[tuple[int, int, str]]:
        position = 0
        while match := self.pattern.search(text, position):
            start, end = match.span("value" if "value" in self.pattern.groupindex else 0)
            found = text[start:end]
            value = self.canonical(found) if found and STAND_IN_START not in found else None
            if value:
                yield start, end, value
            position = end if value else match.start() + 1


def strongest(*labels: Label | None) -> Label | None:
    """A value that is called a card anywhere is one, whatever else it is called."""
    order: tuple[Label, ...] = ("secret", "id", "near secret")
    return next((label for label in order if label in labels), None)


def labels_in(text: str) -> Iterator[tuple[str, Label]]:
    """What a text calls the values in it whose shape leaves doubt."""
    for match in _DOUBTFUL.finditer(text):
        is_number = match[0].isdecimal()
        if is_number and not _card_digits(match[0]):
            continue
        if label := label_of(text, *match.span(), "card" if is_number else "key"):
            yield match[0], label


def _card_digits(text: str) -> str | None:
    digits = re.sub(r"\D", "", text)
    is_card = _ANY_NETWORK.fullmatch(digits) and with_check_digit(digits[:-1]) == digits
    return digits if is_card else None


def _card_odds(text: str) -> Odds:
    """People group the digits of a card, and systems seldom group those of an id."""
    return "sure" if not text.isdecimal() else "likely" if _ISSUED.fullmatch(text) else "unlikely"


def _key_odds(text: str) -> Odds:
    """Shops also begin their SKUs with `sk-`."""
    longest = max(map(len, re.findall("[A-Za-z0-9]+", text)))
    if not text.startswith(("sk-", "sk_")) or longest >= 32:
        return "sure"
    if _VENDORS_SK.match(text):  # but `sk-ant-killer-spray-500ML` is words
        return "sure" if longest >= 10 else "likely"
    is_mixed = len(re.findall(r"[a-z]\d*[A-Z]", text)) > 1
    return "likely" if is_mixed or (longest >= 20 and not text[3:].isdecimal()) else "unlikely"


def _phone_digits(text: str) -> str | None:
    digits = re.sub(r"\D", "", text)
    return digits if 9 <= len(digits) <= 15 else None


def names_a_key(text: str) -> bool:
    """As `ANTHROPIC_API_KEY` and `settings.openaiApiKey` do: code that refers to a key."""
    return re.fullmatch(r"[a-z_.]*(key|token|secret)", text, re.IGNORECASE) is not None


def _random(text: str) -> str | None:
    looks_random = re.search(r"\d|[a-z][A-Z]|[A-Z]{8}", text)
    return text if looks_random and not names_a_key(text) else None


def _not_a_slug(text: str) -> str | None:
    """Names such as `sk-2024-blue-large-0001` begin as keys do, but are all words and numbers."""
    pieces = re.split("[-_]", text)
    is_slug = all(re.fullmatch(r"[a-z]{1,12}|v?\d{1,6}", piece) for piece in pieces)
    return None if is_slug else _random(text)


@lru_cache(maxsize=64)
def hinted(*hints: str) -> Callable[[str | bytes], bool]:
    """All trace text passes this test, and pydantic's engine is many times faster at it than re."""
    schema = core_schema.str_schema(pattern=f"(?i){'|'.join(hints)}", regex_engine="rust-regex")
    return SchemaValidator(schema).isinstance_python


# Visa's old 13 digits are left out, since a tenth of the barcodes that start with 4 would pass.
_ANY_NETWORK = re.compile(
    r"4\d{15}(\d{3})?|(5[1-5]|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}(\d{2})?|35\d{14,17}"
    r"|(5[0678]|6\d)\d{14,17}"
)
# The ranges and lengths in common use: Visa, Mastercard, Mir, American Express, Diners, JCB,
# Discover with RuPay, UnionPay, and Maestro with Elo and Verve.
_ISSUED = re.compile(
    r"4\d{15}(\d{3})?|(5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720|220[0-4])\d{12}"
    r"|3[47]\d{13}|3[0689]\d{12}|35(2[89]|[3-8]\d)\d{12}|(60\d|64[4-9]|65\d)\d{13}"
    r"|62\d{14}(\d{3})?|(50(18|19|20|38|41|6[167]|78|8\d|9\d)|5893|63(04|6[23])|67(59|6[1-3]))\d{12}"
)
_VENDORS_SK = re.compile(
    r"sk-(proj|svcacct|admin|ant|or-v1|None)-[\w-]{20}|sk-lf-[0-9a-f]{8}-|sk_(live|test)_[^\W_]{10}"
)
_DOUBTFUL = re.compile(r"[2-6](?<![0-9].)[0-9]{13,18}(?![0-9])|sk[-_][\w-]{16,}", re.ASCII)
_KEY_SHAPES = [
    r"(sk|gsk|xai|pplx|tvly|glpat|lsv2|xox[abprs])[-_][\w-]{16,}",
    r"(rk_live|rk_test|whsec|gh[pousr]|github_pat|hf)_\w{16,}",
    r"(AKIA|ASIA)[A-Z0-9]{16}\b",
    r"AIza[\w-]{30,}",
    r"ya29\.[\w.-]{20,}[\w-]",
    r"(npm|r8)_[A-Za-z0-9]{30,}",
    r"SG\.[\w-]{16,}\.[\w-]{16,}",
    r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+",
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[A-Za-z0-9+/=\s\\]+(-----END [A-Z ]{0,20}KEY-----)?",
]
KEY_NAME = (
    r"(api[-_ ]?key|secret[-_]?(access[-_]?)?key|client[-_]?secret|(access|auth|refresh)[-_]?token)"
)
_AFTER_KEY_NAME = r"""\\*['"]?\s{0,3}(?:[:=]|%3[ad])\s{0,3}\[?\\*['"]?"""
# An escape such as \n or %3D, in text that was not parsed, is no part of the next word.
_AFTER_ESCAPE = r"(?<=\\[nrt])|(?<=%[0-7][0-9a-fA-F])"
_START = rf"(?:(?<![\w-])|{_AFTER_ESCAPE})"
_CARD_GROUPS = "|".join(
    rf"[2-6]\d{{3}}{gap}(?:\d{{4}}{gap}\d{{4}}{gap}\d{{4}}|\d{{6}}{gap}\d{{4,5}})"
    for gap in (r"[ \xa0\u2009\u202f]{1,2}", r"\.", r" ?[\u2010-\u2015-] ?")
)

API_KEYS = [
    Finder(
        "key",
        re.compile(rf"{_START}(?:{'|'.join(_KEY_SHAPES)})", re.ASCII),
        r"[rs]k[-_][a-z0-9_-]{16}|(xai|pplx|tvly|glpat|lsv2|xox.)[-_]|whsec_|gh[pousr]_|github_pat|hf_"
        r"|(?-i:AKIA|ASIA|AIza|eyJ|SG\.)|private key|ya29\.|npm_|r8_",
        _not_a_slug,
        _key_odds,
    ),
    Finder(
        "key",
        re.compile(
            rf"(?:(?:\b|{_AFTER_ESCAPE})bearer(?: |%20)|{KEY_NAME}{_AFTER_KEY_NAME}"
            rf"|authorization{_AFTER_KEY_NAME}basic )"
            r"(?P<value>[\w~+/=-][\w.~+/=-]{14,}[\w~+/=-])",
            re.IGNORECASE | re.ASCII,
        ),
        f"bearer|authorization|{KEY_NAME}",
        _random,
    ),
]
CARDS = Finder(
    "card",
    re.compile(
        # A word may label it, as in `card-4111…`. After a number or hex it is part of an id.
        rf"(?:(?<!\w)(?<!\d\.)(?<![0-9a-f]-)|(?<![A-Za-z0-9])[A-Za-z]+[-_]|{_AFTER_ESCAPE})"
        rf"(?P<value>[2-6]\d{{13,18}}|{_CARD_GROUPS})(?!\w|\.\d)",
        re.ASCII,
    ),
    r"[2-6][0-9]{13}|[2-6][0-9]{3}(?:(?:[^0-9a-z]|u[0-9a-f]{4}){1,12}[0-9]{4,6}){2}",
    _card_digits,
    _card_odds,
)
EMAILS = Finder(
    "email",
    re.compile(
        # Neither a repository, as `git@github.com` is, nor an image such as `logo@2x.png`.
        r"(?<![\w.+%-])(?!git@)[\w.+%-]{1,64}@(?!\dx\.)[\w-]{1,63}(?:\.[\w-]{1,63}){0,5}"
        r"\.[^\W\d_]{2,24}"
    ),
    "@|u0040",
    str.lower,
)
PHONES = Finder(
    "phone",
    # A bare run of digits is far more often an id, so it needs a +, brackets or the usual groups.
    re.compile(
        r"(?<![\w+.-])(?:\+\d{1,3}[ .-]?(?:\(\d{1,4}\)[ .-]?)?\d{1,12}(?:[ .-]\d{2,8}){0,4}"
        r"|\(\d{2,4}\) ?\d{3,5}[ .-]?\d{4}|\d{2,3}[ .-]\d{3,5}[ .-]\d{4})(?![\w-])",
        re.ASCII,
    ),
    "[0-9]{2}",
    _phone_digits,
)
