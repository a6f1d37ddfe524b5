"""Reads dates as people write them, and writes another date in the same way."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

from afterrun.replay.promote.lexicon import folded

_MONTHS = {
    "en": "january february march april may june july august september october november december",
    "de": "januar februar märz april mai juni juli august september oktober november dezember",
    "es": "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre "
    "diciembre",
    "pt": "janeiro fevereiro março abril maio junho julho agosto setembro outubro novembro "
    "dezembro",
    "fr": "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
    "it": "gennaio febbraio marzo aprile maggio giugno luglio agosto settembre ottobre novembre "
    "dicembre",
    "nl": "januari februari maart april mei juni juli augustus september oktober november december",
    "pl": "stycznia lutego marca kwietnia maja czerwca lipca sierpnia września października "
    "listopada grudnia",
    "sv": "januari februari mars april maj juni juli augusti september oktober november december",
    "ru": "января февраля марта апреля мая июня июля августа сентября октября ноября декабря",
}
_NAMES = {language: names.split() for language, names in _MONTHS.items()}
_NAMES["short"] = [name[:3] for name in _NAMES["en"]]
_NUMBERS = {folded(name): at for names in _NAMES.values() for at, name in enumerate(names, 1)}
_NUMBERS["sept"] = 9
_MONTH = rf"(?<![^\W\d])(?P<m>{'|'.join(sorted(_NUMBERS, key=len, reverse=True))})(?![^\W\d])\.?"
_DAY = r"(?P<d>\d\d?)(?P<th>st|nd|rd|th)?"
_YEAR = r"(?P<y>(?:19|20)\d\d)"
_FORMS = [
    re.compile(rf"(?<!\d){form}(?!\d)")
    for form in (
        rf"{_YEAR}[-/.年년] ?(?P<m>\d\d?)[-/.月월] ?(?P<d>\d\d?)",
        rf"(?<=\(){_YEAR}, (?P<m>\d\d?), (?P<d>\d\d?)",  # Python's repr
        rf"{_YEAR}(?P<m>\d\d)(?P<d>\d\d)",
        r"(?P<d>\d\d?)[-/.](?P<m>\d\d?)[-/.](?P<y>(?:19|20)?\d\d)",
        r"(?P<m>\d\d?)[-/](?P<d>\d\d?)[-/](?P<y>(?:19|20)?\d\d)",
        rf"{_DAY}(?P<gap>[-/]?){_MONTH}(?P=gap)(?P<y>(?:19|20)?\d\d)",  # as on a ticket
        rf"{_DAY}(?:er|º|\.)?[ -]?(?:of |de )?{_MONTH}(?:,?[ -]?(?:de |del |of )?{_YEAR})?",
        rf"{_MONTH} (?:the )?{_DAY}(?:,? (?:of )?{_YEAR})?",
    )
]
BIRTH = re.compile(
    r"(?<![a-z])(born|birth|bday|d\.?o\.?b\b|nasc[ie]|naci[dmo]|naci\b|naissance|nee? le|nat[oa] il"
    r"|gebor|gebur|geb[._]|geboorte|urodz|dogum|fodd|fodsel|fodelse|рожд|родил)|出生|生日|生年月日|생년월일"
)


@dataclass(frozen=True)
class Written:
    """One reading of a date in a text. `03/04/1985` has two."""

    match: re.Match[str]
    year: int | None
    month: int
    day: int

    def is_(self, day: date) -> bool:
        return (self.month, self.day) == (day.month, day.day) and self.year in (day.year, None)

    def as_date(self) -> date:
        """With no year, in one that has every day."""
        return date(self.year or 1904, self.month, self.day)

    def rewritten(self, text: str, day: date) -> str:
        """`text` is the one that it was found in."""
        match, parts = self.match, self.match.groupdict()
        is_numeric = parts["m"].isdecimal()
        is_padded = len(parts["d"]) == len(parts["m"]) == 2 if is_numeric else parts["d"][0] == "0"
        width = 2 if is_padded and ", " not in match[0][: 6 * is_numeric] else 1
        month = f"{day.month:0{width}}" if is_numeric else self._month_name(day.month)
        new = {"d": f"{day.day:0{width}}", "m": month, "th": _ordinal(day.day)}
        new["y"] = str(day.year)[-len(parts["y"] or "") :]
        pieces, done = [], match.start()
        for name in sorted((name for name in new if parts.get(name)), key=match.start):
            old = text[match.start(name) : match.end(name)]
            case = str.upper if old.isupper() else str.title if old.istitle() else str
            pieces += [text[done : match.start(name)], case(new[name])]
            done = match.end(name)
        return "".join([*pieces, text[done : match.end()]])

    def _month_name(self, month: int) -> str:
        written = self.match["m"]
        fitting = [k for k, names in _NAMES.items() if folded(names[self.month - 1]) == written]
        # German alone writes a full stop after the day.
        is_german = "de" in fitting and re.match(r"\d+\.", self.match[0])
        others = [language for language in fitting if language != "de"] or fitting or ["short"]
        return _NAMES["de" if is_german else others[0]][month - 1]


def dates_in(text: str) -> Iterator[Written]:
    if not any(map(str.isdecimal, text)):
        return
    plain = folded(text)
    for form in _FORMS:
        for match in form.finditer(plain):
            month, year = match["m"], match["y"]
            number = int(month) if month.isdecimal() else _NUMBERS[month]
            is_short = year and len(year) == 2
            century = (2000 if int(year) <= date.today().year % 100 else 1900) if is_short else 0
            with suppress(ValueError):
                found = Written(
                    match, century + int(year) if year else None, number, int(match["d"])
                )
                found.as_date()
                yield found


def follows_birth(written: Written) -> bool:
    """Whether the words before it call it a date of birth, with no other number between."""
    plain, start = written.match.string, written.match.start()
    before = re.split(r"\d|[.!?]\s+(?=\w{3})", plain[max(start - 40, 0) : start])[-1]
    after = plain[written.match.end() : written.match.end() + 12]
    return bool(BIRTH.search(before) or re.match(r"\s?(geboren|出生|日生)", after))


def _ordinal(day: int) -> str:
    return "th" if 10 < day < 14 else {1: "st", 2: "nd", 3: "rd"}.get(day % 10, "th")
