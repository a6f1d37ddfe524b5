"""Finds personal values in text, in the other ways that people write them."""

import re
from collections.abc import Iterable, Iterator
from datetime import date

from afterrun.model import naming
from afterrun.replay.promotion.stand_ins import StandIns, day_in, digits_of, folded

Span = tuple[int, int, str]
"""The start and end of a piece of text, and what replaces it."""

_WORD = re.compile(r"[^\W\d_]+")
# Chinese, Japanese and Korean put no space beside a name.
_UNSPACED = r"\u3040-\u9fff\uac00-\ud7af"
_LETTER = rf"[^\W\d_{_UNSPACED}]"
_STARTS = rf"(?:(?<!{_LETTER})(?!(?<=\d)\d)(?!(?<=\d\.)\d)|(?=[{_UNSPACED}])|(?<=\\[nrt]))"
_ENDS = rf"(?:(?!{_LETTER})(?!(?<=\d)\.?\d)|(?<=[{_UNSPACED}]))"
# Such an id holds `ada` or `1310` by chance.
_RANDOM_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}")
_BETWEEN_DIGITS = r"[ ().\xa0/-]{0,2}"
_LONG_NUMBER = 7
_DAYS = (
    *("{0:%Y-%m-%d}", "{0:%Y/%m/%d}", "{0:%d/%m/%Y}", "{0:%m/%d/%Y}", "{0:%d.%m.%Y}"),
    *("{0:%d-%m-%Y}", "{0:%m-%d-%Y}", "{0.day}/{0.month}/{0:%Y}", "{0.month}/{0.day}/{0:%Y}"),
    *("{0:%B} {0.day}, {0:%Y}", "{0:%b} {0.day}, {0:%Y}", "{0.day} {0:%B %Y}", "{0.day} {0:%b %Y}"),
)


def is_long_number(value: str) -> bool:
    is_grouped = re.fullmatch(r"\d[\d ./-]*", value) and not day_in(value)
    return bool(is_grouped) and len(digits_of(value)) >= _LONG_NUMBER


def is_findable(value: str) -> bool:
    """A shorter one stands in text for other reasons too."""
    return len(value) >= (4 if value.isdecimal() else 3 if value.isascii() else 2)


class Spellings:
    def __init__(
        self,
        made: StandIns,
        values: set[str],
        names: set[str],
        phones: set[str],
        ordinary: set[str],
    ) -> None:
        """`names` are those of the `values` that name someone. `ordinary` words are left alone."""
        self._made = made
        values = set(filter(None, (value.strip() for value in values)))
        self._ordinary = ordinary - values
        # People type their names in lower case too.
        names = {name.title() if name.islower() else name for name in names}
        self._nouns = {word for text in values | names if "@" not in text for word in _nouns(text)}
        self._folded_nouns = set(map(folded, self._nouns))
        self._names = {folded(word) for name in names for word in _nouns(name)}
        self._whole = _any_of(re.escape(folded(v)) for v in values if is_findable(v))
        self._days = {
            folded(form.format(day)): form.format(made.day(day))
            for day in sorted(filter(None, map(day_in, values)))
            for form in reversed(_DAYS)
            if day.year > date.min.year + 2
        }
        self._any_day = _any_of(map(re.escape, self._days))
        self._numbers = _any_of(
            _BETWEEN_DIGITS.join(digits_of(value)) for value in values if is_long_number(value)
        )
        # With or without the codes of its country and area.
        self._phones = _any_of(
            ("0?" if start else r"\d{0,3}") + _BETWEEN_DIGITS.join(digits[start:])
            for digits in phones
            for start in range(len(digits) - _LONG_NUMBER + 1)
        )

    def phones_in(self, text: str) -> Iterator[Span]:
        return ((*m.span(), self._made.phone(m[0])) for m in self._phones.finditer(text))

    def numbers_in(self, text: str) -> Iterator[Span]:
        return ((*m.span(), self._made.number(m[0])) for m in self._numbers.finditer(text))

    def values_in(self, text: str) -> Iterator[Span]:
        plain = folded(text)
        yield from ((*m.span(), self._days[m[0]]) for m in self._any_day.finditer(plain))
        random = [match.span() for match in _RANDOM_ID.finditer(plain)]
        for start, end in [*(m.span() for m in self._whole.finditer(plain)), *self._words(text)]:
            if any(a <= start and end <= b and end - start < b - a for a, b in random):
                continue
            if text[start:end] not in self._ordinary or _is_in_an_id(text, start, end):
                yield start, end, self._made.anything(text[start:end])

    def _words(self, text: str) -> Iterator[tuple[int, int]]:
        found = [m for m in _WORD.finditer(text) if folded(m[0]) in self._folded_nouns]
        starts, ends = {m.start() for m in found}, {m.end() for m in found}
        for match in found:
            word, (start, end) = match[0], match.span()
            is_beside_another = start - 1 in ends or end + 1 in starts
            is_name = folded(word) in self._names or not word.islower()
            if (
                word in self._nouns
                or is_beside_another
                or (is_name and len(word) > 2)
                or _is_in_an_id(text, start, end)
            ):
                yield start, end


def _is_in_an_id(text: str, start: int, end: int) -> bool:
    before, after = text[max(start - 2, 0) : start], text[end : end + 2]
    return bool(re.search(r"(_|\w\.)$", before) or re.match(r"[_\d]|\.\w", after))


def _nouns(value: str) -> list[str]:
    """Its capitalised words, but for those that only begin a sentence."""
    words = list(_WORD.finditer(value))
    capitalised = [m for m in words if m[0][0].isupper() and (len(m[0]) > 2 or m[0].istitle())]
    if naming.is_prose(value) and 2 * len(capitalised) < len(words):
        capitalised = [m for m in capitalised if value[: m.start()].rstrip()[-1:] not in ".!?"]
    return [m[0] for m in capitalised if len(m[0]) > 1]


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted({*patterns}, key=lambda pattern: (-len(pattern), pattern))
    return re.compile(f"{_STARTS}(?:{'|'.join(longest_first)}){_ENDS}" if longest_first else "(?!)")
