"""Numbers as people write them."""

import re
from collections.abc import Iterator
from decimal import Decimal

from afterrun.model.values import Json

_GROUPING = " '\u00a0\u202f\u2019"
_GROUPED = "|".join(
    rf"[1-9]\d{{0,2}}(?:{re.escape(mark)}\d{{3}}){{1,9}}(?:[{points}]\d{{1,30}})?"
    for mark, points in [(",", "."), (".", ","), *((mark, ".,") for mark in _GROUPING)]
)
_IN_LAKHS = r"[1-9]\d?(?:,\d\d){1,9},\d{3}(?:\.\d{1,30})?"
# With no point and no sign, 12e3 is far more often part of an id than a power of ten.
_PLAIN = r"\d{1,60}(?:[.,]\d{1,60}(?:[eE][-+]?\d{1,2})?|[eE][-+]\d{1,2})?|\.\d{1,60}"
_SIGN = "[-\u2212\u2013]"
SYMBOL = "[$€£¥₹]"
_CURRENCY = rf"(?:[A-Z]{{0,2}}{SYMBOL})"
_UNIT = re.compile(rf"{_CURRENCY}|%")
NUMBER = (
    rf"(?:(?<![\w.,])(?:{_SIGN}{_CURRENCY}?)|(?<![\d.,]))"
    rf"(?:{_IN_LAKHS}|{_GROUPED}|{_PLAIN})(?![.,]?\d)"
)
_AMOUNT = re.compile(rf"\s*\+?(?:{_CURRENCY}\s?)?({NUMBER})\s?(?:{_CURRENCY}|%)?\s*")
# The 100 in A-100, and the parts of a date or a time, are no amounts.
_IN_PROSE = re.compile(
    rf"(?:(?<![A-Za-z#])|(?<=USD|EUR|GBP|BRL))(?<!\w[-/_])(?<!\d:){NUMBER}(?![-/:]\d)"
)


def readings(value: Json) -> set[Decimal]:
    """What a value may mean as a number: 1,234 has two readings, and a code such as 007 none."""
    if type(value) in (int, float):
        return {Decimal(repr(value))}
    found = _AMOUNT.fullmatch(value) if isinstance(value, str) and len(value) < 200 else None
    if not found:
        return set()
    sign = "-" if re.match(_SIGN, found[1]) else ""
    digits = re.sub(rf"^\D*?(?=\.?\d)|[{_GROUPING}]", "", found[1])
    if re.match(r"0\d", digits):
        return set()
    spellings = [digits.replace(",", ".")] if re.fullmatch(_PLAIN, digits) else []
    if re.fullmatch(f"{_IN_LAKHS}|{_GROUPED}", digits) and (mark := re.search("[.,]", digits)):
        spellings.append(digits.replace(mark[0], "").replace(",", "."))
    return {Decimal(sign + spelling) for spelling in spellings}


def same_amount(one: Json, other: Json) -> bool:
    """A unit may be left out, as in 5 for $5 and $5 for US$5, but it may not differ."""
    if not any(rounds_to(a, b) for a in readings(one) for b in readings(other)):
        return False
    mine, theirs = ("".join(_UNIT.findall(str(value))) for value in (one, other))
    return mine.endswith(theirs) or theirs.endswith(mine)


def numbers_in(text: str) -> Iterator[str]:
    return (match[0] for match in _IN_PROSE.finditer(text))


def rounds_to(one: Decimal, other: Decimal, fewest_places: int = 2) -> bool:
    """Whether the shorter is the longer one rounded. 96 counts as 96.00, so cents never vanish."""
    places = max(fewest_places, min(-int(number.as_tuple().exponent) for number in (one, other)))
    apart = abs(one - other)
    return apart * 2 <= Decimal(10) ** -places and is_within(one, other, Decimal("0.01"))


def is_within(one: Decimal, other: Decimal, share: Decimal) -> bool:
    return abs(one - other) <= share * max(abs(one), abs(other))
