"""Gathers the personal values of a task, from its fields and from its prose."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import date
from itertools import chain

from afterrun.collector import sensitive
from afterrun.model.transcript import MARK
from afterrun.replay.promote import addresses, birthdays, fields, identifiers, prose
from afterrun.replay.promote.fields import Field
from afterrun.replay.promote.lexicon import WORD, folded, is_unspaced, lexicon
from afterrun.replay.promote.spellings import Unescaped, is_long_number

_YEARS_AGO = 15
_IN_PROSE = re.compile(r"(?<= )[^\W\d_]+(?=[ ,.?!] ?)(?!\.\w)")


@dataclass
class Findings:
    names: set[str] = field(default_factory=set)
    streets: set[str] = field(default_factory=set)
    houses: set[str] = field(default_factory=set)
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


def findings_in(values: list[Field]) -> Findings:
    found, born = Findings(), list[list[birthdays.Written]]()
    values = [one for one in values if not MARK.fullmatch(one.text)]
    for one in values:
        kind, text = fields.kind_of(one), one.text.strip()
        if kind == "thing":
            found.things.add(text)
        elif kind == "address":
            found.add_address(addresses.parts_of(text))
        elif kind == "birthday":
            born += _by_place(birthdays.dates_in(text))[:1]
        elif kind:
            own = {"name": found.names, "short": found.houses, "postcode": found.postcodes}
            own.get(kind, found.identifiers).add(text)
            found.fields.add((one.place[-1], one.text))
        elif fields.is_persons_id(one.place):
            found.names.update(_names_in_a_handle(text))
    passages = {one.text for one in values if _is_a_passage(one)}
    texts = {one.text for one in values if not one.is_in_text} - passages
    texts = {MARK.sub("", Unescaped(text).text) for text in texts}
    in_lower_case = {folded(w) for text in texts for w in _IN_PROSE.findall(text) if w.islower()}
    in_prose, listed = Findings(), set[str]()
    for text in texts - found.things:
        for name, is_shown in prose.names_in(text, in_lower_case):
            (in_prose.names if is_shown else listed).add(name)
        in_prose.add_address(addresses.streets_in(text))
        found.identifiers.update(identifiers.identifiers_in(text))
        if birthdays.BIRTH.search(folded(text)):
            born += _by_place(filter(birthdays.follows_birth, birthdays.dates_in(text)))
        for _, _, email in sensitive.EMAILS.find(text) if "@" in text else ():
            found.names.update(_names_in_a_handle(email.partition("@")[0]))
    said = [one.text for one in values if not one.place and one.text not in passages]
    born += _answered_birthdays(said)
    _add_answers(said, found)
    # A name that a manual or an encyclopedia gives is a subject, wherever else it stands.
    public = "\n".join(map(folded, passages))
    in_prose.names |= {name for name in listed if not _is_in(name, public)}
    # `Ralph Lauren` in prose is the product that a field names, and `Lincoln` the street.
    others = "\n".join(map(folded, [*found.things, *found.streets, *in_prose.streets]))
    found.names |= {name for name in in_prose.names if not _is_in(name, others)}
    things = "\n".join(map(folded, found.things))
    found.streets |= {
        text for text in in_prose.streets if not _is_in(text.lstrip("0123456789 "), things)
    }
    found.postcodes |= in_prose.postcodes - found.things
    # A date that can be read in two ways is the one that is also written plainly.
    for readings in sorted(born, key=lambda r: (r[0].year is None, len(r), r[0].as_date())):
        if not any(one.is_(day) for one in readings for day in found.birthdays):
            found.birthdays.add(readings[0].as_date())
    found.names |= {*prose.kin_of(found.names, texts - found.things, in_lower_case)}
    found.names |= _joined(found.names)
    return found


def _is_a_passage(one: Field) -> bool:
    """Text that is written for everyone, and holds no sign of a private person."""
    text = one.text
    if text.count(" ") < 6 or one.is_in_text:
        return False
    if fields.is_from_an_encyclopedia(one):
        return True
    if not fields.is_for_everyone(one):
        return False
    signs = chain(
        sensitive.EMAILS.find(text),
        sensitive.PHONES.find(text),
        identifiers.identifiers_in(text),
        addresses.streets_in(text),
        (date for date in birthdays.dates_in(text) if birthdays.follows_birth(date)),
        (name for name, is_shown in prose.names_in(text, ()) if is_shown),
    )
    return not any(signs)


def _answered_birthdays(said: list[str]) -> Iterator[list[birthdays.Written]]:
    """An answer such as `7 March 1984` stands in another message than its question."""
    if any(birthdays.BIRTH.search(folded(text)) for text in said):
        long_ago = date.today().year - _YEARS_AGO
        for text in (text for text in said if len(text) < 300):
            dates = birthdays.dates_in(text)
            yield from _by_place(one for one in dates if (one.year or long_ago) < long_ago)


def _add_answers(said: list[str], found: Findings) -> None:
    """So does a bare name or number."""
    everything = folded("\n".join(said))
    short = (text for text in said if len(text) < 100)
    answers = {piece.strip(" .") for text in short for piece in re.split(r"[,;\n]", text)}
    if re.search(r"\byour (\w+ )?name\b", everything):
        found.names.update(filter(prose.could_be_nothing_else, answers - found.things))
    if identifiers.LABEL.search(everything):
        numbers = (one for one in answers if one in said and is_long_number(one))
        found.identifiers.update(one for one in numbers if not any(birthdays.dates_in(one)))


def _by_place(dates: Iterable[birthdays.Written]) -> list[list[birthdays.Written]]:
    readings: dict[int, list[birthdays.Written]] = {}
    for one in dates:
        readings.setdefault(one.match.start(), []).append(one)
    return list(readings.values())


def _is_in(phrase: str, lines: str) -> bool:
    return re.search(rf"\b{re.escape(folded(phrase))}\b", lines) is not None


def _names_in_a_handle(handle: str) -> list[str]:
    """As in `yuki.tanaka` and `mia_li_3668`, but not in `customer.service`."""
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


def _joined(names: set[str]) -> set[str]:
    """A Chinese surname is one character, and so is found only beside its given name."""
    short = [name for name in names if is_unspaced(name) and len(name) == 1]
    return {last + first for last in short for first in names if is_unspaced(first)}
