"""Finds street addresses, and tells the words that identify one from those that all have."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from afterrun.model.naming import word_set
from afterrun.replay.promote.lexicon import PARTICLES, TOKEN, folded, is_unspaced

_AFTER_NAME = (
    "street st avenue ave road rd boulevard blvd lane ln drive dr court ct way place pl terrace "
    "close crescent circle parkway pkwy highway hwy trail square gardens grove mews row alley "
    "loop bend"
)
_BEFORE_NAME = (
    "rua avenida av avda alameda travessa praça estrada calle paseo plaza carrera camino rue "
    "avenue boulevard allée chemin impasse quai via viale piazza corso ul ulica улица ул проспект"
)
_JOINED = (
    "straße strasse str weg platz allee gasse damm ufer straat laan gracht plein gatan vägen gade "
    "vej veien gata katu"
)
_BEFORE_NUMBER = f"street avenue road lane {_JOINED}"
_UNIT = "suite ste apt apartment apto apartamento unit flat floor box piso wohnung кв"
_TYPES = word_set(folded(f"{_AFTER_NAME} {_BEFORE_NAME} {_JOINED}"))
_UNITS = word_set(_UNIT)
_FILLER = PARTICLES | word_set("no nº nr th nd north south east west ne nw se sw po of the bis")
_COMPOUND = re.compile(rf"(.{{3,}}?)({'|'.join(folded(_JOINED).split())})")


def _one_of(words: str) -> str:
    return f"(?i:{'|'.join(sorted(words.split(), key=len, reverse=True))})"


_CAPITAL = r"[A-ZÀ-ÖØ-ÞĀ-ŽА-Я]"
_SECOND_PART_OR_DOT = r"(?:['-][^\W\d_]{1,20}+|(?<![^\W\d]{4})\.)?"
_NAME = rf"(?:{_CAPITAL}[^\W\d_]{{0,30}}+{_SECOND_PART_OR_DOT}|\d{{1,3}}(?:st|nd|rd|th))"
_NAMES = rf"(?:(?:{_one_of(' '.join(PARTICLES))} |[ld]'){{0,2}}{_NAME} ?){{1,4}}"
_NUMBER = r"\d{1,5}[A-Za-z]?(?![\w%]|[.:]\d)"
_NUMBER_SIGN = r"n[º°o.]{1,2} ?|д\. ?"
_STARTS = r"(?<![\w$€£#.,:/-])"
_STREET = re.compile(
    "|".join(
        (
            rf"{_STARTS}{_NUMBER},? (?:{_NAME} ){{1,4}}{_one_of(_AFTER_NAME)}\b",
            rf"{_STARTS}{_NUMBER} (?:[a-z]{{3,20}} ){{1,2}}(?:street|avenue|road|lane|st|ave|rd)\b",
            rf"\b(?:{_NAME} ){{1,2}}(?=[A-Z]){_one_of(_BEFORE_NUMBER)}\.? {_NUMBER}",
            rf"\b{_CAPITAL}[\w-]{{2,40}}{_one_of(_JOINED)}\.? ?{_NUMBER}",
            rf"\b(?!via ){_one_of(_BEFORE_NAME)}\.? {_NAMES},? ?(?:{_NUMBER_SIGN})?{_NUMBER}",
            rf"(?<![\w/])[Cc]/ ?{_NAMES},? ?{_NUMBER}",
            rf"{_STARTS}{_NUMBER},? (?!via ){_one_of(_BEFORE_NAME)} {_NAMES}",
            rf"{_STARTS}{_NUMBER} {_NAMES}(?=,? {_one_of(_UNIT)}\b)",
            r"(?i:\bP\.? ?O\.? Box \d{1,6})",
            r"(?i:\b(?:li[vf]es? (?:at|on)|living at|address(?: is| to|:)|mov(?:ed|ing) to) )"
            rf"(?P<cued>{_NUMBER},? {_NAMES}|(?:{_NAME} ){{1,3}}{_one_of(_AFTER_NAME)}\b)",
        )
    )
)
_NOT_A_STREET = re.compile(
    r"(?i)\b(hard|flash|usb|google|test|ssd|disk|wheel|one|two|round|first|second|third) "
    r"(drive|way|place)|\d (on|the|for|and|per|off|miles?|minutes?|days?|hours?) "
)
_THEN_UNIT = re.compile(rf"\.?,?\s{{1,3}}(?:{_one_of(_UNIT)}\.? ?#?|#)\w{{1,5}}\b")
_POSTCODE = (
    r"(?:\d{5}(?:-\d{3,4})?|[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}|[A-Z]\d[A-Z] \d[A-Z]\d|\d{4} ?[A-Z]{2})"
)
_THEN_POSTCODE = re.compile(rf"(?:[^\W\d]|[ ,.\n-]){{1,60}}?(?<![\w#])({_POSTCODE})(?![\w-]|\.\d)")
_LABELLED_POSTCODE = re.compile(
    r"(?i:\b(?:zip|post(?:al)?|cep|plz|c[oó]d(?:e|igo) postal)(?:[ _]?code)?(?: is| é| es| ist)?)"
    rf"\W{{1,6}}({_POSTCODE}|\d{{4}})\b"
)


class Token(NamedTuple):
    start: int
    end: int
    """Of the part that is replaced, which is `Haupt` in `Hauptstraße`."""
    word: str
    kind: str
    """`name`, `number`, `type`, `unit` or `filler`."""


def streets_in(text: str) -> Iterator[tuple[str, str]]:
    """Each `street` and `postcode` in prose."""
    for match in _STREET.finditer(text) if " " in text else ():
        if not _NOT_A_STREET.search(match[0]):
            yield "street", match["cued"] or match[0]
            if unit := _THEN_UNIT.match(text, match.start() + len(match[0].rstrip())):
                yield "street", unit[0]
            if postcode := _THEN_POSTCODE.match(text, (unit or match).end()):
                yield "postcode", postcode[1]
    yield from (("postcode", match[1]) for match in _LABELLED_POSTCODE.finditer(text))


def parts_of(address: str) -> Iterator[tuple[str, str]]:
    """The same of a field that holds an address. Its town and country are neither."""
    lines = [
        line for line in re.split(r"\n|[,;](?! ?\d{1,4}\w?\b(?! \w))", address) if line.strip()
    ]
    kinds = [{token.kind for token in tokens_in(line)} for line in lines]
    is_street = [bool(one & {"type", "unit"}) for one in kinds]
    # With no word such as `Street`, it is the first line, unless that is just a town.
    if lines and ("number" in kinds[0] or not any(is_street)):
        is_street[0] = True
    for line, found in zip(lines, is_street, strict=True):
        if found:
            yield "street", line
        else:
            yield from (
                ("postcode", code) for code in re.findall(rf"\b(?:{_POSTCODE}|\d{{4,6}})\b", line)
            )


def tokens_in(text: str) -> Iterator[Token]:
    for match in TOKEN.finditer(folded(text)):
        word, (start, end) = match[0], match.span()
        if word in _TYPES:
            yield Token(start, end, "", "type")
        elif word in _UNITS:
            yield Token(start, end, "#", "unit")
        elif word.isdecimal():
            yield Token(start, end, word, "number")
        elif word in _FILLER or (len(word) == 1 and not is_unspaced(word)):
            yield Token(start, end, word, "filler")
        elif compound := _COMPOUND.fullmatch(word):
            yield Token(start, start + len(compound[1]), compound[1], "name")
            yield Token(start + len(compound[1]), end, "", "type")
        else:
            yield Token(start, end, word, "name")


class Streets:
    """Finds known streets in text. `Apple Street` makes no other `Apple` personal."""

    def __init__(self, streets: Iterable[str], house_numbers: Iterable[str]) -> None:
        numbers = {token.word for text in house_numbers for token in tokens_in(text)}
        self._by_word: dict[str, set[frozenset[str]]] = {}
        self.names: set[str] = set()
        for street in streets:
            tokens = [token for token in tokens_in(street) if token.kind != "filler"]
            names = {token.word for token in tokens if token.kind == "name"}
            words = frozenset(token.word for token in tokens) | (numbers if names else set())
            for word in names or {token.word for token in tokens if token.kind == "number"}:
                self._by_word.setdefault(word, set()).add(words)
            self.names |= names

    def spans_in(self, text: str) -> Iterator[tuple[int, int]]:
        if not self._by_word:
            return
        tokens = [token for token in tokens_in(text) if token.kind != "filler"]
        for words in {one for token in tokens for one in self._by_word.get(token.word, ())}:
            for is_own, group in groupby(tokens, lambda token: token.word in words):  # noqa: B023
                for run in _unbroken(list(group), text) if is_own else ():
                    seen = {token.word for token in run}
                    is_street = len(seen) > 1 and any(word in self._by_word for word in seen)
                    if is_street or (seen == words and run[0].kind == "name"):
                        yield from (t[:2] for t in run if t.kind in ("name", "number"))


def _unbroken(tokens: list[Token], text: str) -> Iterator[list[Token]]:
    run = tokens[:1]
    for token in tokens[1:]:
        if len(text[run[-1].end : token.start].strip()) > 8:
            yield run
            run = []
        run.append(token)
    yield run
