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
SYMBOL = "[$¢-¥֏؋৳฿៛\u20a0-\u20c0]"
_CURRENCY = rf"(?:[A-Z]{{0,2}}{SYMBOL})"
NUMBER = (
    rf"(?:(?<![\w.,])(?:{_SIGN}(?:{_CURRENCY} ?)?)|(?<![\d.,]))"
    rf"(?:{_IN_LAKHS}|{_GROUPED}|{_PLAIN})(?![.,]?\d)"
)
_AMOUNT = re.compile(rf"\s*\+?(?:{_CURRENCY}\s?)?({NUMBER})\s?(?:{_CURRENCY}|%)?\s*")
_SCALES = {
    word: 10**power
    for power, words in {
        3: "k thousand mil tausend mille 千",
        4: "万 萬",
        5: "lakh lakhs",
        6: "million millions millionen mio milhão milhões millón millones milione milioni",
        7: "crore crores",
        8: "億 亿",
        9: "billion billions bn bilhão bilhões milliard milliards milliarde milliarden mrd",
    }.items()
    for word in words.split()
}
# The 100 in A-100, a version, and the parts of a date or a time are no amounts.
_IN_PROSE = re.compile(
    r"(?:(?<![A-Za-z#])|(?<=USD|EUR|GBP|BRL))(?<!\w[-/_])(?<!\d:)(?<![Vv]ersi[oó]n )"
    rf"(?<![Vv]ersão )({NUMBER})(?![-/:]\d)(?: ?((?i:{'|'.join(_SCALES)}))(?![a-zA-Zà-ÿ]))?"
)
_SHOWS_POINT = re.compile(
    rf"\d,\d{{3}}[.,]\d|{SYMBOL} ?\d+\.\d\d(?!\d)|[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"
    r"|(?i:\b(?:the|and|your|you|with|this|that|it|are|there|costs|weighs)\b)"
)
_SHOWS_COMMA = re.compile(r"\d\.\d{3},\d|\d,\d\d(?![\d,])")
_HAS_WORDS = re.compile(rf"[^\W\d_]{{2}}|{SYMBOL}")


def decimal_marks(text: str) -> str:
    """Return the marks that may start the decimals in a text, which settles what 1.234 means.

    Other numbers and the language are the evidence. A bare number is read as programs write it.
    """
    shown = "." * bool(_SHOWS_POINT.search(text)) + "," * bool(_SHOWS_COMMA.search(text))
    return shown or (".," if _HAS_WORDS.search(text) else ".")


def readings(value: Json, marks: str = ".,") -> set[Decimal]:
    """What a value may mean as a number: 1,234 has a reading for each decimal mark, and a code
    such as 007 has none."""
    if type(value) in (int, float):
        return {number for number in [Decimal(repr(value))] if number.is_finite()}
    found = _AMOUNT.fullmatch(value) if isinstance(value, str) and len(value) < 200 else None
    if not found:
        return set()
    sign = "-" if re.match(_SIGN, found[1]) else ""
    digits = re.sub(rf"^[^\d.]+|[{_GROUPING}]", "", found[1])
    if re.match(r"0\d", digits):
        return set()
    as_decimal = digits.replace(",", ".") if re.fullmatch(_PLAIN, digits) else None
    as_grouped = None
    if re.fullmatch(f"{_IN_LAKHS}|{_GROUPED}", digits) and (mark := re.search("[.,]", digits)):
        as_grouped = digits.replace(mark[0], "").replace(",", ".")
        if as_decimal and any(map(_GROUPING.__contains__, found[1].strip())):
            as_grouped = None
        elif as_decimal and len(marks) == 1:
            as_decimal, as_grouped = (as_decimal, None) if mark[0] == marks else (None, as_grouped)
    return {Decimal(sign + spelling) for spelling in (as_decimal, as_grouped) if spelling}


def numbers_in(text: str) -> Iterator[tuple[str, set[Decimal]]]:
    """Yield each amount in prose as it is written, with what it may mean."""
    marks = decimal_marks(text)
    for match in _IN_PROSE.finditer(text):
        scale = _SCALES.get((match[2] or "").lower(), 1)
        values = readings(match[1], marks)
        yield match[0], values if scale == 1 else {value * scale for value in values}


def rounds_to(one: Decimal, other: Decimal, fewest_places: int = 2) -> bool:
    """Whether the shorter is the longer one rounded. 96 counts as 96.00, so cents never vanish."""
    places = max(fewest_places, min(-int(number.as_tuple().exponent) for number in (one, other)))
    apart = abs(one - other)
    return apart * 2 <= Decimal(10) ** -places and is_within(one, other, Decimal("0.01"))


def is_within(one: Decimal, other: Decimal, share: Decimal) -> bool:
    return abs(one - other) <= share * max(abs(one), abs(other))
