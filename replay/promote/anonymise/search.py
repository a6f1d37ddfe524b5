"""Collects the personal values in a task, and finds them again in their other spellings.

A name in one field may also stand in prose, in upper case, inside an id or escaped in a URL.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import date
from itertools import chain, pairwise
from urllib.parse import quote, unquote

from afterrun.collector import sensitive
from afterrun.model import naming
from afterrun.model.transcript import MARK
from afterrun.replay.promote.anonymise import fields, formats
from afterrun.replay.promote.anonymise.fields import Field
from afterrun.replay.promote.anonymise.names import (
    PARTICLES,
    TITLES,
    UNSPACED,
    VOWEL_MARKS,
    WORD,
    can_only_be_a_name,
    folded,
    is_unspaced,
    lexicon,
    names_in,
    related_names,
)

Span = tuple[int, int]

_LETTER = rf"(?:[^\W\d_{UNSPACED}]|[{VOWEL_MARKS}])"
_STARTS = rf"(?:(?<!{_LETTER})(?!(?<=\d)\d)(?!(?<=\d\.)\d)|(?=[{UNSPACED}]))"
_ENDS = rf"(?:(?!{_LETTER})(?!(?<=\d)\.?\d)|(?<=[{UNSPACED}]))"
_SPACED_WORD = re.compile(rf"{_LETTER}+")
# A random id can contain `ada` or `1310` by chance.
_RANDOM_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}")
_BETWEEN_DIGITS = r"[ ().\xa0/-]{0,2}"
_MIN_LONG_DIGITS = 7
_ESCAPE = re.compile(
    r"\\{1,8}(?:u(?![dD][89a-fA-F])([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|[nrt])"
    r"|%[2-7][0-9A-F]|%[CD][0-9A-F]%[89AB][0-9A-F]|%E[0-9A-F](?:%[89AB][0-9A-F]){2}"
)
_BETWEEN_NAMES = re.compile(r"[\s\\]*|[._+-]|, | \w\.? ")
_ORDINARY_WORD_AFTER = re.compile(
    r" (i|you|we|he|she|it|they|the|a|an|this|that|these|my|your|all|as|me|do|be|\d\d?)\b"
)

_MIN_AGE = 15
_MID_SENTENCE_WORD = re.compile(r"(?<= )[^\W\d_]+(?=[ ,.?!] ?)(?!\.\w)")


@dataclass
class PersonalValues:
    """The personal values that were found, by kind."""

    names: set[str] = field(default_factory=set)
    streets: set[str] = field(default_factory=set)
    house_numbers: set[str] = field(default_factory=set)
    """Also other values that are too short to search for, such as the last digits of an id."""
    postcodes: set[str] = field(default_factory=set)
    birthdays: set[date] = field(default_factory=set)
    identifiers: set[str] = field(default_factory=set)
    things: set[str] = field(default_factory=set)
    """The names of products and places."""
    fields: set[tuple[str, str]] = field(default_factory=set)
    """The name and the text of each field that is personal as a whole."""

    def __bool__(self) -> bool:
        return any([self.names, self.streets, self.postcodes, self.birthdays, self.identifiers])

    def add_address(self, parts: Iterable[tuple[str, str]]) -> None:
        for kind, text in parts:
            (self.streets if kind == "street" else self.postcodes).add(text.strip())


def find_personal_values(values: list[Field]) -> PersonalValues:
    """Return the personal values in these fields, and in the prose that they hold."""
    found, born = PersonalValues(), list[list[formats.WrittenDate]]()
    values = [one for one in values if not MARK.fullmatch(one.text)]
    for one in values:
        kind, text = fields.kind_of(one), one.text.strip()
        if kind == "thing":
            found.things.add(text)
        elif kind == "address":
            found.add_address(formats.address_parts(text))
        elif kind == "birthday":
            born += _group_readings(formats.dates_in(text))[:1]
        elif kind:
            own = {"name": found.names, "short": found.house_numbers, "postcode": found.postcodes}
            own.get(kind, found.identifiers).add(text)
            found.fields.add((one.place[-1], one.text))
        elif fields.is_person_id(one.place):
            found.names.update(_names_in_a_handle(text))
    passages = {one.text for one in values if _is_public_text(one)}
    texts = {one.text for one in values if not one.is_in_text} - passages
    texts = {MARK.sub("", Unescaped(text).text) for text in texts}
    in_lower_case = {
        folded(w) for text in texts for w in _MID_SENTENCE_WORD.findall(text) if w.islower()
    }
    in_prose, listed = PersonalValues(), set[str]()
    for text in texts - found.things:
        for name, is_shown in names_in(text, in_lower_case):
            (in_prose.names if is_shown else listed).add(name)
        in_prose.add_address(formats.streets_in(text))
        found.identifiers.update(formats.identifiers_in(text))
        if formats.BIRTH_LABEL.search(folded(text)):
            born += _group_readings(filter(formats.is_labelled_as_birth, formats.dates_in(text)))
        for _, _, email in sensitive.EMAILS.find(text) if "@" in text else ():
            found.names.update(_names_in_a_handle(email.partition("@")[0]))
    said = [one.text for one in values if not one.place and one.text not in passages]
    born += _answered_birthdays(said)
    _add_bare_answers(said, found)
    # A name that a manual or an encyclopedia mentions is a topic, wherever else it appears.
    public = "\n".join(map(folded, passages))
    in_prose.names |= {name for name in listed if not _occurs_in(name, public)}
    # In prose, `Ralph Lauren` may be a product that a field names, and `Lincoln` a street.
    others = "\n".join(map(folded, [*found.things, *found.streets, *in_prose.streets]))
    found.names |= {name for name in in_prose.names if not _occurs_in(name, others)}
    things = "\n".join(map(folded, found.things))
    found.streets |= {
        text for text in in_prose.streets if not _occurs_in(text.lstrip("0123456789 "), things)
    }
    found.postcodes |= in_prose.postcodes - found.things
    # An ambiguous date takes the reading that is also written unambiguously somewhere.
    for readings in sorted(born, key=lambda r: (r[0].year is None, len(r), r[0].as_date())):
        if not any(one.matches(day) for one in readings for day in found.birthdays):
            found.birthdays.add(readings[0].as_date())
    found.names |= {*related_names(found.names, texts - found.things, in_lower_case)}
    found.names |= _joined_unspaced_names(found.names)
    return found


def _is_public_text(one: Field) -> bool:
    """Return whether the text was written for everyone, and shows no sign of a private person."""
    text = one.text
    if text.count(" ") < 6 or one.is_in_text:
        return False
    if fields.is_from_an_encyclopedia(one):
        return True
    if not fields.is_from_a_public_source(one):
        return False
    signs = chain(
        sensitive.EMAILS.find(text),
        sensitive.PHONES.find(text),
        formats.identifiers_in(text),
        formats.streets_in(text),
        (date for date in formats.dates_in(text) if formats.is_labelled_as_birth(date)),
        (name for name, is_shown in names_in(text, ()) if is_shown),
    )
    return not any(signs)


def _answered_birthdays(said: list[str]) -> Iterator[list[formats.WrittenDate]]:
    """Yield the old dates in short messages, if any message speaks of a date of birth.

    An answer such as `7 March 1984` is in another message than its question.
    """
    if any(formats.BIRTH_LABEL.search(folded(text)) for text in said):
        long_ago = date.today().year - _MIN_AGE
        for text in (text for text in said if len(text) < 300):
            dates = formats.dates_in(text)
            yield from _group_readings(one for one in dates if (one.year or long_ago) < long_ago)


def _add_bare_answers(said: list[str], found: PersonalValues) -> None:
    """Add the names and id numbers that answer a question in another message."""
    everything = folded("\n".join(said))
    short = (text for text in said if len(text) < 100)
    answers = {piece.strip(" .") for text in short for piece in re.split(r"[,;\n]", text)}
    if re.search(r"\byour (\w+ )?name\b", everything):
        found.names.update(filter(can_only_be_a_name, answers - found.things))
    if formats.IDENTIFIER_LABEL.search(everything):
        numbers = (one for one in answers if one in said and is_long_number(one))
        found.identifiers.update(one for one in numbers if not any(formats.dates_in(one)))


def _group_readings(dates: Iterable[formats.WrittenDate]) -> list[list[formats.WrittenDate]]:
    """Group the readings that belong to the same date in a text."""
    readings: dict[int, list[formats.WrittenDate]] = {}
    for one in dates:
        readings.setdefault(one.match.start(), []).append(one)
    return list(readings.values())


def _occurs_in(phrase: str, lines: str) -> bool:
    return re.search(rf"\b{re.escape(folded(phrase))}\b", lines) is not None


def _names_in_a_handle(handle: str) -> list[str]:
    """Return the name in a handle such as `yuki.tanaka` or `mia_li_3668`.

    `customer.service` holds none.
    """
    known, words = lexicon(), WORD.findall(folded(handle))
    if len(words) > 3 or not words or len(words[0]) < 3:
        return []
    is_full = len(words) > 1 and (words[0] in known.usual_first or words[0] not in known.words)
    if (
        is_full
        and words[1] in known.last
        and (words[0] in known.first or words[1] not in known.words)
    ):
        return [" ".join(words[:2])]
    if not known.is_only_a_first_name(words[0]) or (
        len(words) == 1 and words[0] not in known.usual_first
    ):
        return []
    return [" ".join(word for word in words[:2] if word not in known.words)]


def _joined_unspaced_names(names: set[str]) -> set[str]:
    """Return each surname of one character, joined with each unspaced name.

    A Chinese surname is too short to be searched for without its given name.
    """
    short = [name for name in names if is_unspaced(name) and len(name) == 1]
    return {last + first for last in short for first in names if is_unspaced(first)}


class Unescaped:
    """Text without the escapes of URLs, and of JSON or YAML that could not be parsed."""

    def __init__(self, raw: str) -> None:
        self._raw, self._places = raw, list[int]()
        pieces, done = [], 0
        for match in _ESCAPE.finditer(raw):
            code = match[1] or match[2]
            char = chr(int(code, 16)) if code else unquote(match[0])[0].replace("\\", "\n")
            pieces += [raw[done : match.start()], char]
            self._places += range(done, match.start() + 1)
            done = match.end()
        self._places += range(done, len(raw) + 1) if pieces else ()
        self.text = "".join([*pieces, raw[done:]])

    def in_raw(self, start: int, end: int, new: str) -> tuple[int, int, str]:
        """Return where a piece of `text` is in the raw text, and `new` escaped in the same way."""
        old = self.text[start:end]
        start, end = self._places[start], self._places[end]
        raw = self._raw[start:end]
        if new == old or raw == old:
            return start, end, raw if new == old else new
        return start, end, json.dumps(new)[1:-1] if "\\" in raw else quote(new)


def digits_of(text: str) -> str:
    return re.sub(r"\D", "", text)


def is_long_number(value: str) -> bool:
    is_grouped = re.fullmatch(r"\d[\d ./-]*", value) and not naming.is_date(value)
    return bool(is_grouped) and len(digits_of(value)) >= _MIN_LONG_DIGITS


def is_findable(value: str) -> bool:
    """Return whether a value is long enough to search for. A shorter one also occurs by chance."""
    return len(value) >= (4 if value.isdecimal() else 3 if value.isascii() else 2)


def any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for folded text that matches any of these, as a whole word or number."""
    longest_first = sorted({*patterns}, key=lambda pattern: (-len(pattern), pattern))
    return re.compile(f"{_STARTS}(?:{'|'.join(longest_first)}){_ENDS}" if longest_first else "(?!)")


def in_any_grouping(values: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for these values, with any separators between their characters."""
    return any_of(_BETWEEN_DIGITS.join(value.lower()) for value in values)


def with_any_prefix(phones: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for these phone numbers, with or without their country and area codes."""
    return any_of(
        ("0?" if start else r"\d{0,3}") + _BETWEEN_DIGITS.join(digits[start:])
        for digits in phones
        for start in range(len(digits) - _MIN_LONG_DIGITS + 1)
    )


class ValueMatcher:
    """Finds known values in text, as a whole or by their capitalised words."""

    def __init__(self, whole: set[str], by_words: set[str], ordinary: set[str]) -> None:
        """Search for the values in `whole` and the words of `by_words`, but not for `ordinary`."""
        whole = set(filter(None, (value.strip() for value in whole)))
        self._ordinary = ordinary - whole
        self._nouns = {word for text in by_words if "@" not in text for word in _proper_nouns(text)}
        self._folded_nouns = set(map(folded, self._nouns))
        spelled = (re.escape(folded(value)) for value in whole if is_findable(value))
        self._whole = any_of(re.sub(r"(?<=\d)\\[ -]|\\ (?=\d)", "[ -]?", one) for one in spelled)

    def spans_in(self, text: str) -> Iterator[Span]:
        whole = (match.span() for match in self._whole.finditer(folded(text)))
        for start, end in _outside_random_ids(text, [*whole, *self._words(text)]):
            if _is_a_year_or_an_amount(text, start, end):
                continue
            if text[start:end] not in self._ordinary or _is_in_an_id(text, start, end):
                yield start, end

    def _words(self, text: str) -> Iterator[Span]:
        found = [m for m in WORD.finditer(text) if folded(m[0]) in self._folded_nouns]
        starts, ends = {m.start() for m in found}, {m.end() for m in found}
        for match in found:
            word, (start, end) = match[0], match.span()
            if (
                word in self._nouns
                or start - 1 in ends
                or end + 1 in starts
                or (not word.islower() and len(word) > 2)
                or _is_in_an_id(text, start, end)
            ):
                yield start, end


class NameMatcher:
    """Finds known names in text by each of their words, in any letter case and inside ids."""

    def __init__(self, names: set[str], ordinary: set[str]) -> None:
        """Search for `names`. An `ordinary` word counts only beside another word of a name."""
        self._ordinary = ordinary
        self._unspaced = any_of(
            word for name in names for word in WORD.findall(name) if is_unspaced(word[1:])
        )
        split = [_name_words(name) for name in names]
        self.words = {word for words in split for word in words}
        # A first and a last name may come from two fields.
        singles = sorted(words[0] for words in split if len(words) == 1)[:50]
        pairs = {(words[0], words[-1]) for words in split if len(words) > 1}
        pairs |= {(first, last) for first in singles for last in singles if first != last}
        self.joined = {
            joined: parts
            for first, last in sorted(pairs)
            for joined, parts in (
                (first + last, (first, last)),
                (last + first, (last, first)),
                (first[0] + last, (first[0], last)),
            )
            if len(joined) > 4 and joined not in self.words and joined not in lexicon().words
        }

    def spans_in(self, text: str, alone: bool = True) -> Iterator[Span]:
        """Yield the start and end of each word of a name.

        Unless `alone` is set, a word counts only beside another word of a name.
        """
        yield from (match.span() for match in self._unspaced.finditer(text))
        found = [
            word for word in _words_in(text) if word[2] in self.words or word[2] in self.joined
        ]
        pairs = [(a, b) for a, b in pairwise(found) if _BETWEEN_NAMES.fullmatch(text, a[1], b[0])]
        beside_another = {word for pair in pairs for word in pair}
        spans = [
            word[:2]
            for word in found
            if word in beside_another or (alone and self._is_a_name_here(text, *word))
        ]
        yield from _outside_random_ids(text, spans)

    def _is_a_name_here(self, text: str, start: int, end: int, word: str) -> bool:
        written, is_in_an_id = text[start:end], _is_in_an_id(text, start, end)
        if word not in lexicon().words:
            if is_in_an_id:  # A code such as `NO6LI3` spells a short name by chance.
                return len(word) > 3 or not re.search(
                    r"[A-Z]\d|\d[A-Z]", text[max(start - 1, 0) : end + 1]
                )
            return written not in self._ordinary and (len(word) > 2 or written.istitle())
        # Will, Mark, May and Brown are ordinary words too.
        if written in self._ordinary:
            return False
        if written == text:
            return True
        if is_in_an_id:
            return re.match(r"[._]?\d", text[end : end + 2]) is not None
        is_a_date = re.search(r"(\d(th)?|\bin) $", text[max(start - 4, 0) : start])
        is_ordinary = _ORDINARY_WORD_AFTER.match(folded(text[end : end + 8])) or is_a_date
        return not written.islower() and not is_ordinary


def _name_words(name: str) -> list[str]:
    words = _SPACED_WORD.findall(folded(name))
    own = [word for word in words if len(word) > 1 and word not in PARTICLES | TITLES]
    return own or [word for word in words if len(word) > 1]


def _words_in(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield each folded word with its start and end, and also each part of `yusufRossi`."""
    for match in _SPACED_WORD.finditer(text):
        yield *match.span(), folded(match[0])
        if re.search("[a-z][A-Z]", match[0]):
            for part in re.finditer(r".[^A-Z]*", match[0]):
                yield match.start() + part.start(), match.start() + part.end(), folded(part[0])


def _outside_random_ids(text: str, spans: list[Span]) -> Iterator[Span]:
    inside = bytearray(len(text) + 1)
    for match in _RANDOM_ID.finditer(folded(text)) if spans else ():
        inside[match.start() + 1 : match.end()] = b"\1" * (len(match[0]) - 1)
    return ((start, end) for start, end in spans if not inside[start] and not inside[end])


def _is_a_year_or_an_amount(text: str, start: int, end: int) -> bool:
    if not text[start:end].isdecimal():
        return False
    is_year = end - start == 4 and re.match(r"[-/]\d\d[-/]", text[end : end + 4])
    return bool(is_year) or text[start - 1 : start] in ("$", "€", "£")


def _is_in_an_id(text: str, start: int, end: int) -> bool:
    before, after = text[max(start - 2, 0) : start], text[end : end + 2]
    return bool(re.search(r"(_|\w\.)$", before) or re.match(r"[_\d]|\.\w", after))


def _proper_nouns(value: str) -> list[str]:
    """Return a value's capitalised words, except those that merely begin a sentence."""
    words = list(WORD.finditer(value))
    capitalised = [m for m in words if m[0][0].isupper() and (len(m[0]) > 2 or m[0].istitle())]
    if naming.is_prose(value) and 2 * len(capitalised) < len(words):
        capitalised = [m for m in capitalised if value[: m.start()].rstrip()[-1:] not in ".!?"]
    return [m[0] for m in capitalised if len(m[0]) > 1]
