"""Recognises personal values by their format: addresses, dates of birth and id numbers.

It also knows what a stand-in must keep: a word such as `Street`, the way that a date is written,
and a valid checksum.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cache
from importlib import import_module
from itertools import groupby
from typing import NamedTuple

from afterrun.model.naming import word_set
from afterrun.replay.promote.anonymise.names import PARTICLES, TOKEN, folded, is_unspaced

# Street addresses. A "type" is a word such as `Street`, which languages put in different places.
_TYPES_AFTER_NAME = (
    "street st avenue ave road rd boulevard blvd lane ln drive dr court ct way place pl terrace "
    "close crescent circle parkway pkwy highway hwy trail square gardens grove mews row alley "
    "loop bend"
)
_TYPES_BEFORE_NAME = (
    "rua avenida av avda alameda travessa praça estrada calle paseo plaza carrera camino rue "
    "avenue boulevard allée chemin impasse quai via viale piazza corso ul ulica улица ул проспект"
)
_TYPES_JOINED = (
    "straße strasse str weg platz allee gasse damm ufer straat laan gracht plein gatan vägen gade "
    "vej veien gata katu"
)
_TYPES_BEFORE_NUMBER = f"street avenue road lane {_TYPES_JOINED}"
_UNIT = "suite ste apt apartment apto apartamento unit flat floor box piso wohnung кв"
_STREET_TYPES = word_set(folded(f"{_TYPES_AFTER_NAME} {_TYPES_BEFORE_NAME} {_TYPES_JOINED}"))
_UNITS = word_set(_UNIT)
_FILLER = PARTICLES | word_set("no nº nr th nd north south east west ne nw se sw po of the bis")
_COMPOUND = re.compile(rf"(.{{3,}}?)({'|'.join(folded(_TYPES_JOINED).split())})")


def _one_of(words: str) -> str:
    return f"(?i:{'|'.join(sorted(words.split(), key=len, reverse=True))})"


_CAPITAL = r"[A-ZÀ-ÖØ-ÞĀ-ŽА-Я]"
_SECOND_PART_OR_DOT = r"(?:['-][^\W\d_]{1,20}+|(?<![^\W\d]{4})\.)?"
_NAME_WORD = rf"(?:{_CAPITAL}[^\W\d_]{{0,30}}+{_SECOND_PART_OR_DOT}|\d{{1,3}}(?:st|nd|rd|th))"
_STREET_NAME = rf"(?:(?:{_one_of(' '.join(PARTICLES))} |[ld]'){{0,2}}{_NAME_WORD} ?){{1,4}}"
_NUMBER = r"\d{1,5}[A-Za-z]?(?![\w%]|[.:]\d)"
_NUMBER_SIGN = r"n[º°o.]{1,2} ?|д\. ?"
_STARTS = r"(?<![\w$€£#.,:/-])"
_STREET = re.compile(
    "|".join(
        (
            rf"{_STARTS}{_NUMBER},? (?:{_NAME_WORD} ){{1,4}}{_one_of(_TYPES_AFTER_NAME)}\b",
            rf"{_STARTS}{_NUMBER} (?:[a-z]{{3,20}} ){{1,2}}(?:street|avenue|road|lane|st|ave|rd)\b",
            rf"\b(?:{_NAME_WORD} ){{1,2}}(?=[A-Z]){_one_of(_TYPES_BEFORE_NUMBER)}\.? {_NUMBER}",
            rf"\b{_CAPITAL}[\w-]{{2,40}}{_one_of(_TYPES_JOINED)}\.? ?{_NUMBER}",
            rf"\b(?!via ){_one_of(_TYPES_BEFORE_NAME)}\.? {_STREET_NAME}"
            rf",? ?(?:{_NUMBER_SIGN})?{_NUMBER}",
            rf"(?<![\w/])[Cc]/ ?{_STREET_NAME},? ?{_NUMBER}",
            rf"{_STARTS}{_NUMBER},? (?!via ){_one_of(_TYPES_BEFORE_NAME)} {_STREET_NAME}",
            rf"{_STARTS}{_NUMBER} {_STREET_NAME}(?=,? {_one_of(_UNIT)}\b)",
            r"(?i:\bP\.? ?O\.? Box \d{1,6})",
            r"(?i:\b(?:li[vf]es? (?:at|on)|living at|address(?: is| to|:)|mov(?:ed|ing) to) )"
            rf"(?P<cued>{_NUMBER},? {_STREET_NAME}"
            rf"|(?:{_NAME_WORD} ){{1,3}}{_one_of(_TYPES_AFTER_NAME)}\b)",
        )
    )
)
_NOT_A_STREET = re.compile(
    r"(?i)\b(hard|flash|usb|google|test|ssd|disk|wheel|one|two|round|first|second|third) "
    r"(drive|way|place)|\d (on|the|for|and|per|off|miles?|minutes?|days?|hours?) "
)
_UNIT_AFTER = re.compile(rf"\.?,?\s{{1,3}}(?:{_one_of(_UNIT)}\.? ?#?|#)\w{{1,5}}\b")
_POSTCODE = (
    r"(?:\d{5}(?:-\d{3,4})?|[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}|[A-Z]\d[A-Z] \d[A-Z]\d|\d{4} ?[A-Z]{2})"
)
_POSTCODE_AFTER = re.compile(rf"(?:[^\W\d]|[ ,.\n-]){{1,60}}?(?<![\w#])({_POSTCODE})(?![\w-]|\.\d)")
_LABELLED_POSTCODE = re.compile(
    r"(?i:\b(?:zip|post(?:al)?|cep|plz|c[oó]d(?:e|igo) postal)(?:[ _]?code)?(?: is| é| es| ist)?)"
    rf"\W{{1,6}}({_POSTCODE}|\d{{4}})\b"
)

# Dates, as patterns for folded text.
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
_MONTH_NAMES = {language: names.split() for language, names in _MONTHS.items()}
_MONTH_NAMES["short"] = [name[:3] for name in _MONTH_NAMES["en"]]
_MONTH_NUMBERS = {
    folded(name): at for names in _MONTH_NAMES.values() for at, name in enumerate(names, 1)
}
_MONTH_NUMBERS["sept"] = 9
_MONTH = (
    rf"(?<![^\W\d])(?P<m>{'|'.join(sorted(_MONTH_NUMBERS, key=len, reverse=True))})(?![^\W\d])\.?"
)
_DAY = r"(?P<d>\d\d?)(?P<th>st|nd|rd|th)?"
_YEAR = r"(?P<y>(?:19|20)\d\d)"
_DATE_FORMS = [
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
BIRTH_LABEL = re.compile(
    r"(?<![a-z])(born|birth|bday|d\.?o\.?b\b|nasc[ie]|naci[dmo]|naci\b|naissance|nee? le|nat[oa] il"
    r"|gebor|gebur|geb[._]|geboorte|urodz|dogum|fodd|fodsel|fodelse|рожд|родил)|出生|生日|生年月日|생년월일"
)

# Bank accounts, and the numbers that states give to people.
IDENTIFIER_LABEL = re.compile(
    r"(?<![a-z])(ssn|social.?security|nino|national.?(insurance|id)|tax.?(payer.?)?(id|number|no)"
    r"|i?tin|social.?insurance|cpf|rg|dni|nie|nif|curp|rut|codice.?fiscale|bsn|pesel|personnummer"
    r"|aadhaa?r|pass[ae]?porte?|reisepass|driv(er.{0,2}|ing).?licen[cs]e|steuer.?(id|nummer)"
    r"|(sozial)?versicherungsnummer|securite.?sociale|seguridad.?social|nss|nhs|mrn|medical.?record"
    r"|id.?card|iban|(account|acct).?(number|no|num)|bank.?account|kontonummer|clabe|снилс|паспорт"
    r"|snils|nric|tfn|tax.?file|medicare|emirates.?id|identity.?(card|number)|cedula|kimlik"
    r"|(id|licen[cs]e).?(number|no)|rekeningnummer"
    r")(?![a-z])|身份证号?码?|マイナンバー|주민등록번호"
)
IDENTIFIER_VALUE = re.compile(r"(?=(?:[A-Za-z ./-]{0,8}\d){5})[A-Za-z0-9][A-Za-z0-9 ./-]{4,41}")

_VALUE_AFTER_LABEL = re.compile(
    r"(?:[\W_]|number|numero|nummer|num|n[or]|is|es|e|est|ist|lautet|[是为]){1,12}?"
    r"(?P<value>[a-z]{0,6}\d[a-z0-9]*(?:[ ./-]\d+(?![a-z]{2})){0,7}(?:-[a-z]\b)?)"
)
_IBAN = re.compile(
    r"(?<![^\W_])[A-Z]{2}\d\d(?:[A-Z0-9]{11,30}|(?:[ -][A-Z0-9]{4}){2,7}(?:[ -][A-Z0-9]{1,4})?)"
    r"(?![^\W_])",
    re.IGNORECASE | re.ASCII,
)
# These shapes need no label, provided that the checksum of the named stdnum scheme holds.
_IDENTIFIER_SHAPES = {
    re.compile(rf"(?<![\w.-]){shape}(?![\w-]|\.\d)", re.ASCII): scheme
    for shape, scheme in (
        (r"\d{3}-\d\d-\d{4}", ""),
        (r"\d{3}\.\d{3}\.\d{3}-\d\d", ""),
        (r"[A-Z]{2} \d\d \d\d \d\d [A-D]", ""),
        (r"756\.\d{4}\.\d{4}\.\d\d", "ch.ssn"),
        (r"\d{8}-?[A-Z]", "es.dni"),
        (r"[A-Z]{6}\d\d[A-Z]\d\d[A-Z]\d{3}[A-Z]", "it.codicefiscale"),
        (r"[A-Z]{4}\d{6}[HM][A-Z]{5}\w\d", "mx.curp"),
        (r"[12] \d\d \d\d \d\d \d{3} \d{3} \d\d", "fr.nir"),
        (r"[A-Z]{3}P[A-Z]\d{4}[A-Z]", ""),  # an Indian person's tax number
        (r"\d{6}(\d\d)?-\d{4}", "se.personnummer"),
        (r"\d{6}[-A]\d{3}[\dA-Y]", "fi.hetu"),
        (r"\d{6}-\d{7}", "kr.rrn"),
        (r"\d{6}(19|20)\d{9}[\dX]", "cn.ric"),
    )
}
_SCHEMES = (
    *("us.ssn", "us.itin", "br.cpf", "es.dni", "es.nie", "ca.sin", "nl.bsn", "fr.nir", "ch.ssn"),
    *("it.codicefiscale", "se.personnummer", "pl.pesel", "in_.aadhaar", "de.idnr", "mx.curp"),
    *("cn.ric", "be.nn", "pt.nif", "fi.hetu", "no.fodselsnummer", "gb.nhs", "cl.rut"),
    *("gb.nino", "kr.rrn", "za.idnr", "tr.tckimlik", "au.tfn"),
)
_NINO = re.compile(r"[A-CEGHJ-PR-TW-Z][A-CEGHJ-NPR-TW-Z]\d{6}[A-D]")


class _AddressToken(NamedTuple):
    start: int
    end: int
    """The end of the part that is replaced, which is `Haupt` in `Hauptstraße`."""
    word: str
    kind: str
    """`name`, `number`, `type`, `unit` or `filler`."""


def streets_in(text: str) -> Iterator[tuple[str, str]]:
    """Yield the parts of addresses in prose, each as `street` or `postcode` and its text."""
    for match in _STREET.finditer(text) if " " in text else ():
        if not _NOT_A_STREET.search(match[0]):
            yield "street", match["cued"] or match[0]
            if unit := _UNIT_AFTER.match(text, match.start() + len(match[0].rstrip())):
                yield "street", unit[0]
            if postcode := _POSTCODE_AFTER.match(text, (unit or match).end()):
                yield "postcode", postcode[1]
    yield from (("postcode", match[1]) for match in _LABELLED_POSTCODE.finditer(text))


def address_parts(address: str) -> Iterator[tuple[str, str]]:
    """Yield the streets and postcodes of a field that holds an address, as `streets_in` does.

    The town and the country are left out.
    """
    lines = [
        line for line in re.split(r"\n|[,;](?! ?\d{1,4}\w?\b(?! \w))", address) if line.strip()
    ]
    kinds = [{token.kind for token in _address_tokens(line)} for line in lines]
    is_street = [bool(one & {"type", "unit"}) for one in kinds]
    # The first line is the street if it has a number, or if no line has a word such as `Street`.
    if lines and ("number" in kinds[0] or not any(is_street)):
        is_street[0] = True
    for line, found in zip(lines, is_street, strict=True):
        if found:
            yield "street", line
        else:
            yield from (
                ("postcode", code) for code in re.findall(rf"\b(?:{_POSTCODE}|\d{{4,6}})\b", line)
            )


def _address_tokens(text: str) -> Iterator[_AddressToken]:
    for match in TOKEN.finditer(folded(text)):
        word, (start, end) = match[0], match.span()
        if word in _STREET_TYPES:
            yield _AddressToken(start, end, "", "type")
        elif word in _UNITS:
            yield _AddressToken(start, end, "#", "unit")
        elif word.isdecimal():
            yield _AddressToken(start, end, word, "number")
        elif word in _FILLER or (len(word) == 1 and not is_unspaced(word)):
            yield _AddressToken(start, end, word, "filler")
        elif compound := _COMPOUND.fullmatch(word):
            yield _AddressToken(start, start + len(compound[1]), compound[1], "name")
            yield _AddressToken(start + len(compound[1]), end, "", "type")
        else:
            yield _AddressToken(start, end, word, "name")


class StreetMatcher:
    """Finds known streets in text. `Apple Street` does not make every `Apple` personal."""

    def __init__(self, streets: Iterable[str], house_numbers: Iterable[str]) -> None:
        numbers = {token.word for text in house_numbers for token in _address_tokens(text)}
        self._by_word: dict[str, set[frozenset[str]]] = {}
        self.names: set[str] = set()
        for street in streets:
            tokens = [token for token in _address_tokens(street) if token.kind != "filler"]
            names = {token.word for token in tokens if token.kind == "name"}
            words = frozenset(token.word for token in tokens) | (numbers if names else set())
            for word in names or {token.word for token in tokens if token.kind == "number"}:
                self._by_word.setdefault(word, set()).add(words)
            self.names |= names

    def spans_in(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each name and number that belongs to a known street."""
        if not self._by_word:
            return
        tokens = [token for token in _address_tokens(text) if token.kind != "filler"]
        for words in {one for token in tokens for one in self._by_word.get(token.word, ())}:
            for is_own, group in groupby(tokens, lambda token: token.word in words):  # noqa: B023
                for run in _adjacent_runs(list(group), text) if is_own else ():
                    seen = {token.word for token in run}
                    is_street = len(seen) > 1 and any(word in self._by_word for word in seen)
                    if is_street or (seen == words and run[0].kind == "name"):
                        yield from (t[:2] for t in run if t.kind in ("name", "number"))


def _adjacent_runs(tokens: list[_AddressToken], text: str) -> Iterator[list[_AddressToken]]:
    """Split the tokens wherever more than a few characters stand between two of them."""
    run = tokens[:1]
    for token in tokens[1:]:
        if len(text[run[-1].end : token.start].strip()) > 8:
            yield run
            run = []
        run.append(token)
    yield run


@dataclass(frozen=True)
class WrittenDate:
    """One reading of a date in a text. `03/04/1985` has two readings."""

    match: re.Match[str]
    year: int | None
    month: int
    day: int

    def matches(self, day: date) -> bool:
        return (self.month, self.day) == (day.month, day.day) and self.year in (day.year, None)

    def as_date(self) -> date:
        """Return the date. A missing year becomes a leap year, which has every day."""
        return date(self.year or 1904, self.month, self.day)

    def rewritten(self, text: str, day: date) -> str:
        """Return `day`, written the way that this date is written in `text`."""
        match, parts = self.match, self.match.groupdict()
        is_numeric = parts["m"].isdecimal()
        is_padded = len(parts["d"]) == len(parts["m"]) == 2 if is_numeric else parts["d"][0] == "0"
        width = 2 if is_padded and ", " not in match[0][: 6 * is_numeric] else 1
        month = f"{day.month:0{width}}" if is_numeric else self._month_name(day.month)
        new = {"d": f"{day.day:0{width}}", "m": month, "th": _ordinal_suffix(day.day)}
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
        fitting = [
            k for k, names in _MONTH_NAMES.items() if folded(names[self.month - 1]) == written
        ]
        # Only German writes a full stop after the day.
        is_german = "de" in fitting and re.match(r"\d+\.", self.match[0])
        others = [language for language in fitting if language != "de"] or fitting or ["short"]
        return _MONTH_NAMES["de" if is_german else others[0]][month - 1]


def dates_in(text: str) -> Iterator[WrittenDate]:
    """Yield every valid reading of every date in the text."""
    if not any(map(str.isdecimal, text)):
        return
    plain = folded(text)
    for form in _DATE_FORMS:
        for match in form.finditer(plain):
            month, year = match["m"], match["y"]
            number = int(month) if month.isdecimal() else _MONTH_NUMBERS[month]
            is_short = year and len(year) == 2
            century = (2000 if int(year) <= date.today().year % 100 else 1900) if is_short else 0
            with suppress(ValueError):
                found = WrittenDate(
                    match, century + int(year) if year else None, number, int(match["d"])
                )
                found.as_date()
                yield found


def is_labelled_as_birth(written: WrittenDate) -> bool:
    """Return whether the words beside a date call it a date of birth, with no number between."""
    plain, start = written.match.string, written.match.start()
    before = re.split(r"\d|[.!?]\s+(?=\w{3})", plain[max(start - 40, 0) : start])[-1]
    after = plain[written.match.end() : written.match.end() + 12]
    return bool(BIRTH_LABEL.search(before) or re.match(r"\s?(geboren|出生|日生)", after))


def _ordinal_suffix(day: int) -> str:
    return "th" if 10 < day < 14 else {1: "st", 2: "nd", 3: "rd"}.get(day % 10, "th")


def compact_identifier(text: str) -> str:
    """Return the letters and digits of an identifier, in upper case."""
    return re.sub(r"[\W_]", "", text).upper()


def identifiers_in(text: str) -> Iterator[str]:
    """Yield the IBANs in the text, and the id numbers that a shape or a label gives away."""
    if not re.search(r"\d\d", text):
        return
    for match in _IBAN.finditer(text):
        groups = re.split("[ -]", match[0])
        # A short word after an IBAN looks like its last group, so shorter readings are tried too.
        starts = ("".join(groups[:size]).upper() for size in range(len(groups), 0, -1))
        if valid := next((one for one in starts if _has_iban_checksum(one)), None):
            yield valid
        elif _is_mistyped_iban(found := re.sub(r" \D+$", "", match[0])):
            yield found
    for shape, scheme in _IDENTIFIER_SHAPES.items():
        yield from (m[0] for m in shape.finditer(text) if not scheme or _is_valid(scheme, m[0]))
    plain = folded(text)
    for label in IDENTIFIER_LABEL.finditer(plain):
        labelled = _VALUE_AFTER_LABEL.match(plain, label.end(), label.end() + 90)
        if (
            labelled
            and IDENTIFIER_VALUE.fullmatch(labelled["value"])
            and not _IBAN.match(plain, labelled.start(1))
        ):
            yield labelled["value"]


def is_like_an_iban(value: str) -> bool:
    return _IBAN.fullmatch(value) is not None


def _has_iban_checksum(value: str) -> bool:
    from stdnum import iban

    return bool(iban.is_valid(value, check_country=False))


def iban_check_digits(value: str) -> str:
    from stdnum import iban

    return str(iban.calc_check_digits(value))


def validator_for(value: str) -> Callable[[str], bool]:
    """Return a test of whether a stand-in is valid in the same schemes as this compact value."""
    if is_like_an_iban(value):
        return lambda other: _is_valid("iban", other) == _is_valid("iban", value)
    schemes = [scheme for scheme in _SCHEMES if _is_valid(scheme, value)]
    return lambda other: all(_is_valid(scheme, other) for scheme in schemes)


def _is_mistyped_iban(text: str) -> bool:
    """Return whether the text is an IBAN but for its checksum.

    It is as revealing as a valid one.
    """
    value = compact_identifier(text)
    is_long = 18 <= len(value) <= 34 and sum(map(str.isdecimal, value)) >= len(value) - 6
    return is_long and text[:2].isupper() and value[:2] in _country_codes()


@cache
def _country_codes() -> set[str]:
    from faker.providers.address import Provider

    return {*Provider.alpha_2_country_codes, "UK"}


def _is_valid(scheme: str, value: str) -> bool:
    if scheme == "gb.nino":
        return _NINO.fullmatch(value) is not None
    try:
        return bool(import_module(f"stdnum.{scheme}").is_valid(value))
    except KeyError:  # stdnum raises this for a Chinese number whose region has no county.
        return False
