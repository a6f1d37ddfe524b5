"""Finds API keys, card numbers, emails and phone numbers in text."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

STAND_IN_START = "redacted-"


@dataclass(frozen=True)
class Finder:
    kind: str
    pattern: re.Pattern[str]
    """Its group `value`, if it has one, is the part to replace."""
    may_be_in: Callable[[str], object]
    """A quick test, which must also work on text that is still escaped as JSON."""
    canonical: Callable[[str], str | None] = str
    """One spelling for all the ways of writing a value; None if the match is no such value."""

    def find(self, text: str) -> Iterator[tuple[int, int, str]]:
        position = 0
        while match := self.pattern.search(text, position):
            start, end = match.span("value" if "value" in self.pattern.groupindex else 0)
            found = text[start:end]
            value = self.canonical(found) if found and STAND_IN_START not in found else None
            if value:
                yield start, end, value
            position = end if value else match.start() + 1


def _card_digits(text: str) -> str | None:
    digits = re.sub(r"\D", "", text)
    doubled = (sum(divmod(int(d) * (1 + at % 2), 10)) for at, d in enumerate(reversed(digits)))
    return digits if _ISSUED.fullmatch(digits) and sum(doubled) % 10 == 0 else None


def _phone_digits(text: str) -> str | None:
    digits = re.sub(r"\D", "", text)
    return digits if 9 <= len(digits) <= 15 else None


def _with_a_digit(text: str) -> str | None:
    """Keys are random, unlike words such as `sk-learn-compatible-estimators`."""
    return text if re.search(r"\d|[a-z][A-Z]|[A-Z]{8}", text) else None


def _has_any(*hints: str) -> Callable[[str], bool]:
    return lambda text: any(map(text.lower().__contains__, hints))


# The networks' prefixes and lengths keep timestamps and most other long numbers out.
_ISSUED = re.compile(
    r"4\d{12}(\d{3}){0,2}|(5[0-8]|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}(\d{2})?|35\d{14}|6\d{15,18}"
)
_KEY_SHAPES = [
    r"(sk|gsk|xai|pplx|tvly|glpat|lsv2|xox[abprs])[-_][\w-]{16,}",
    r"(rk_live|rk_test|whsec|gh[pousr]|github_pat|hf)_\w{16,}",
    r"(AKIA|ASIA)[A-Z0-9]{16}\b",
    r"AIza[\w-]{30,}",
    r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+",
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[A-Za-z0-9+/=\s\\]+(-----END [A-Z ]{0,20}KEY-----)?",
]
KEY_NAME = (
    r"(api[-_ ]?key|secret[-_]?(access[-_]?)?key|client[-_]?secret|(access|auth|refresh)[-_]?token)"
)
_AFTER_KEY_NAME = r"""['"]?\s{0,3}[:=]\s{0,3}['"]?"""
# A backslash escape such as \n, in text that was not parsed, is no part of the next word.
_START = r"(?:(?<![\w-])|(?<=\\[nrt]))"

API_KEYS = [
    Finder(
        "key",
        re.compile(rf"{_START}(?:{'|'.join(_KEY_SHAPES)})", re.ASCII),
        _has_any(
            *("sk-", "sk_", "xai-", "pplx-", "tvly-", "glpat-", "lsv2_", "xox", "rk_", "whsec_"),
            *("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat", "hf_", "akia", "asia", "aiza"),
            *("eyj", "private key"),
        ),
        _with_a_digit,
    ),
    Finder(
        "key",
        re.compile(
            rf"(?:\bbearer |{KEY_NAME}{_AFTER_KEY_NAME}|authorization{_AFTER_KEY_NAME}basic )"
            r"(?P<value>[\w~+/=-][\w.~+/=-]{14,}[\w~+/=-])",
            re.IGNORECASE | re.ASCII,
        ),
        _has_any(
            "bearer",
            "basic ",
            "apikey",
            "api_key",
            "api-key",
            "api key",
            "secret",
            "access_token",
            "accesstoken",
            "access-token",
            "auth_token",
            "authtoken",
            "auth-token",
            "refresh",
        ),
        _with_a_digit,
    ),
]
CARDS = Finder(
    "card",
    re.compile(
        r"(?:(?<![\w])|(?<=\\[nrt]))(?<!\d\.)(?<![0-9a-f]-)"
        r"(?:[2-6]\d{12,18}|[2-6]\d{3}(?P<gap>[ .\xa0-])"
        r"(?:\d{4}(?P=gap)\d{4}(?P=gap)\d{4}|\d{6}(?P=gap)\d{4,5}))(?!\w|\.\d)",
        re.ASCII,
    ),
    re.compile(r"\d{4}(?:[ .\xa0-]|\\u00a0)?\d{4}").search,
    _card_digits,
)
EMAILS = Finder(
    "email",
    re.compile(r"(?<![\w.+%-])[\w.+%-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){0,5}\.[^\W\d_]{2,24}"),
    _has_any("@", "u0040"),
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
    re.compile(r"\d\d").search,
    _phone_digits,
)
