"""Replaces personal data with stand-ins of the same type and shape, the same everywhere."""

import re
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from datetime import date
from itertools import islice, product

from afterrun.collector import sensitive
from afterrun.collector.id_labels import Label
from afterrun.model import naming
from afterrun.model.transcript import MARK
from afterrun.model.values import Json, as_text, decoded
from afterrun.replay.promote import birthdays, fields, identifiers, spellings
from afterrun.replay.promote.addresses import Streets
from afterrun.replay.promote.fields import Field, Named, Place
from afterrun.replay.promote.findings import findings_in
from afterrun.replay.promote.lexicon import TOKEN, WORD, folded, is_unspaced
from afterrun.replay.promote.spellings import Names, Unescaped, Values, digits_of, is_findable
from afterrun.replay.promote.stand_ins import StandIns, day_in

Edit = tuple[int, int, str]
"""The start and end of a piece of text, and what replaces it."""

_LAST_FOUR = re.compile(
    r"(?:end(?:s|ing)(?: in| with)?|last.?(?:four|4)\D{0,50}|final|suffix|[*•x]{2})"
    r"\W{0,3}(\d{4})(?!\d)"
)


class Anonymiser:
    def __init__(
        self,
        key: bytes,
        named: Sequence[str],
        patterns: Sequence[str],
        data: Json,
        record_keys: Collection[str] = (),
        field_names: Container[str] = (),
        today: date | None = None,
    ) -> None:
        """`data` is all that will be replaced: a field's value also stands in its prose."""
        self._named, self._field_names, self._record_keys = Named(named), field_names, record_keys
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._fields = [one for one in fields.fields_in(data) if not MARK.fullmatch(one.text)]
        # What refers to such a key cannot be told from other text, so it could not follow.
        self._kept = {key for key in record_keys if not is_findable(key)}
        texts = {Unescaped(one.text).text for one in self._fields}
        present = {word for text in [*texts, *record_keys] for word in TOKEN.findall(folded(text))}
        self._made = StandIns(key, present, today)
        self._found = findings_in(self._fields)
        own = [one for one in self._fields if self._is_named(one.place, one.text)]
        self._own_values = {one.text for one in own}
        self._know_numbers(texts)
        self._know_words(own, texts)
        self._done: dict[tuple[str, bool, bool], str] = {}

    def _know_numbers(self, texts: set[str]) -> None:
        found, made = self._found, self._made
        self._labels: dict[str, Label] = {}
        for one in self._fields:
            for value, label in sensitive.labels_in(f'{"_".join(one.place[-2:])}="{one.text}'):
                self._labels[value] = sensitive.strongest(label, self._labels.get(value)) or label
        self._in_phone_fields = {f.text for f in self._fields if fields.is_phone(f.place, f.text)}
        phones = {digits for text in texts for _, _, digits in sensitive.PHONES.find(text)}
        phones |= set(map(digits_of, self._in_phone_fields))
        self._phones = spellings.with_any_prefix(phones)
        numbers = filter(spellings.is_long_number, self._own_values - self._in_phone_fields)
        self._numbers = spellings.in_any_grouping(map(digits_of, numbers))
        accounts = sorted(set(map(identifiers.compact, found.identifiers)))
        self._identifiers = spellings.in_any_grouping(accounts)
        cards = {card for text in texts for *_, card in sensitive.CARDS.find(text, self._labels)}
        ends = sorted(text for name, text in found.fields if _is_last_four(name, text))
        self._asks_for_last_four = any(re.search(r"(?i)last (four|4)", text) for text in texts)
        self._last_fours = {one: made.anything(one) for one in ends}
        self._last_fours |= {one[-4:]: made.phone(one)[-4:] for one in sorted(phones)}
        self._last_fours |= {one[-4:]: made.identifier(one)[-4:] for one in accounts}
        self._last_fours |= {card[-4:]: made.card(card)[-4:] for card in sorted(cards)}
        days = found.birthdays | set(filter(None, map(day_in, self._own_values)))
        self._days = {day: made.day(day) for day in sorted(days) if 2 < day.year < 9998}

    def _know_words(self, own: list[Field], texts: set[str]) -> None:
        found, made = self._found, self._made
        names = found.names | {one.text for one in own if fields.is_name(one.place)}
        ordinary = {one.text for one in self._fields if fields.is_ordinary(one.place, one.text)}
        self._names = Names(names, ordinary | found.things)
        self._streets = Streets(found.streets, found.houses)
        unspaced = {word for name in names for word in WORD.findall(name) if is_unspaced(word)}
        for word in sorted(self._names.words | self._streets.names | unspaced):
            made.add_name(word)
        for word, parts in self._names.joined.items():
            made.add_joined(word, parts)
        emails = {one.text for one in self._fields if fields.is_email(one.place, one.text)}
        values = self._own_values - self._in_phone_fields - names
        whole = values | emails | found.postcodes | set(filter(is_unspaced, found.streets))
        self._values = Values(whole, values, ordinary)
        domains = {m.partition("@")[2] for text in texts for *_, m in sensitive.EMAILS.find(text)}
        self._domains = spellings.any_of(map(re.escape, domains))
        # A person's whole name is replaced even where it is part of a thing's.
        people = spellings.any_of(re.escape(folded(n)) for n in names if " " in n.strip())
        things = {folded(thing) for thing in found.things - self._own_values if " " in thing}
        self._things = spellings.any_of(
            re.escape(t)
            for t in things
            if not people.search(t) and t not in map(folded, found.streets)
        )

    def value(self, value: Json, place: Place = ()) -> Json:
        if (day := fields.birthday_in_parts(value, place)) in self._days:
            return _moved(value, day, self._days[day])
        if isinstance(value, dict):
            return {self.key(k): self.value(v, (*place, k)) for k, v in value.items()}
        if isinstance(value, list):
            return [self.value(item, place) for item in value]
        if isinstance(value, bool | None):
            return value
        if isinstance(inner := fields.unpacked(value), dict | list):
            if (replaced := self.value(inner, place)) == inner:
                return value
            # Its layout stays, if replacing in the text itself gives the same.
            return text if decoded(text := self.text(value)) == replaced else as_text(replaced)
        text = as_text(value)
        is_named = self._is_named(place, text)
        if text in self._last_fours and (
            _is_last_four("_".join(place[-2:]), text) if place else self._asks_for_last_four
        ):
            new = self._last_fours[text]
            return new if isinstance(value, str) else int(new)
        # A value too short or too ordinary to be found by its text is found by its field.
        is_found = (
            bool(place) and (place[-1], text) in self._found.fields and text not in self._kept
        )
        is_named = is_named or (is_found and self.text(text) == text)
        if isinstance(value, str):
            return self.text(text, is_named)
        # An amount may equal a postcode by chance.
        is_id = text in self._record_keys or any(map(naming.is_id_name, place[-1:]))
        is_long = isinstance(value, int) and spellings.is_long_number(text)
        is_personal = is_named or is_found or is_id or is_long
        return decoded(self.text(text, is_named)) if is_personal else value

    def text(self, text: str, is_named: bool = False, is_shared: bool = False) -> str:
        """Text that `is_shared` by all customers holds a first name only as an example."""
        if (text, is_named, is_shared) not in self._done:
            rest = self._made.anything if is_named else str
            pieces, position = [], 0
            for start, end, stand_in in self._edits(text, is_shared):
                pieces += [rest(text[position:start]), stand_in]
                position = end
            self._done[text, is_named, is_shared] = "".join([*pieces, rest(text[position:])])
        return self._done[text, is_named, is_shared]

    def shared(self, text: str) -> str:
        return self.text(text, is_shared=True)

    def key(self, key: str) -> str:
        """Fields keep their names; a mapping may also be keyed by a customer's value."""
        if key in self._field_names:
            return key
        is_word = re.fullmatch(r"[a-z_]+|[a-z][a-zA-Z]*", key) and key not in self._own_values
        return self.text(key, is_shared=bool(is_word) and key not in self._record_keys)

    def suspects(self) -> list[str]:
        """The fields that still look personal."""
        found = {
            place[-1]: None
            for place, text, _, _, is_in_text in self._fields
            if place and not is_in_text and text not in self._found.things
            if fields.looks_personal(place[-1]) or place in self._named
            if self.value(text, place) == text
        }
        return list(found)

    def unused(self, names: Sequence[str]) -> list[str]:
        """Those that name no field."""
        places = {one.place for one in self._fields}
        return [name for name in names if not any(map(Named([name]).__contains__, places))]

    def _is_named(self, place: Place, text: str) -> bool:
        return place in self._named and text not in self._kept

    def _edits(self, text: str, is_shared: bool) -> list[Edit]:
        """Of two that overlap, the surer one counts."""
        plain, candidates = Unescaped(text), list[Edit]()
        if plain.text != text:
            candidates += [plain.in_raw(*one) for one in self._candidates(plain.text, is_shared)]
        found, taken = [], bytearray(len(text))
        for start, end, stand_in in [*candidates, *self._candidates(text, is_shared)]:
            if end > start and not any(taken[start:end]):
                found.append((start, end, stand_in))
                taken[start:end] = b"\1" * (end - start)
        return sorted(found)

    def _candidates(self, text: str, is_shared: bool) -> Iterator[Edit]:
        made, plain = self._made, folded(text)
        yield from ((*match.span(), match[0]) for match in MARK.finditer(text))
        make: Callable[[str], str]
        emails = sensitive.EMAILS.find(text) if "@" in text else ()
        for spans, make in (
            ((one[:2] for one in emails), made.email),
            (
                (m.span() for m in self._domains.finditer(plain) if plain[m.start() - 1] == "@"),
                made.domain,
            ),
            (_spans(self._identifiers, plain), made.identifier),
            ((one[:2] for one in sensitive.CARDS.find(text, self._labels)), made.card),
        ):
            yield from ((start, end, make(text[start:end])) for start, end in spans)
        yield from self._birthdays_in(text)
        for match in _LAST_FOUR.finditer(plain) if self._last_fours else ():
            if match[1] in self._last_fours:
                yield *match.span(1), self._last_fours[match[1]]
        own = (
            m.span("value" if "value" in p.groupindex else 0)
            for p in self._patterns
            for m in p.finditer(text)
        )
        for spans, make in (
            # A tax number may be grouped like a phone's, of which only the end would change.
            (_spans(self._numbers, plain), made.number),
            ((one[:2] for one in sensitive.PHONES.find(text)), made.phone),
            (_spans(self._phones, plain), made.phone),
            (own, self._matching_still),
            (_spans(self._things, plain), str),
            (self._values.spans_in(text), self._in_any_spacing),
            (self._streets.spans_in(text), made.anything),
            (self._names.spans_in(text, alone=not is_shared), made.anything),
        ):
            yield from ((start, end, make(text[start:end])) for start, end in spans)

    def _matching_still(self, text: str) -> str:
        """The letters of `ACC-\\d{8}` are the pattern's, and a tool may need them."""
        whole = self._made.anything(text)
        digits = re.sub(r"\d+", lambda match: self._made.anything(match[0]), text)
        fitting = (one for one in (whole, digits) for p in self._patterns if p.fullmatch(one))
        return next((one for one in fitting if one != text), whole)

    def _in_any_spacing(self, text: str) -> str:
        is_grouped = re.fullmatch(r"\d{5}-\d{3}", text)
        return self._made.number(text) if is_grouped else self._made.anything(text)

    def _birthdays_in(self, text: str) -> Iterator[Edit]:
        for written in birthdays.dates_in(text) if self._days else ():
            # Without its year, it is as likely to be the day of a flight.
            if written.year or birthdays.follows_birth(written):
                for day in filter(written.is_, self._days):
                    yield *written.match.span(), written.rewritten(text, self._days[day])


def holds_personal_data(data: Json) -> bool:
    """Whether it holds a name, an address, a date of birth, or an account's or id's number."""
    return bool(findings_in(list(fields.fields_in(data))))


def stand_ins_of_id(key: bytes, text: str) -> list[str]:
    """What tasks may hold for a user's id. Which of its words are names depends on the task."""
    made = StandIns(key)
    name, at, domain = text.rpartition("@") if "@" in text else (text, "", "")
    choices = [
        [piece, made.anything(piece)]
        + [
            one.title() if piece.istitle() else one
            for one in islice(made.names_for(folded(piece)), 3)
        ]
        if TOKEN.fullmatch(piece)
        else [piece]
        for piece in re.split(f"({TOKEN.pattern})", name)
    ]
    ending = at + made.domain(domain) if at else ""
    spelled = ("".join(one) + ending for one in islice(product(*choices), 5000))
    return [Anonymiser(key, [], [], text).text(text), *spelled]


def _is_last_four(field: str, text: str) -> bool:
    return any(match[1] == text for match in _LAST_FOUR.finditer(f"{field.lower()} {text}"))


def _moved(birthday: Json, old: date, new: date) -> Json:
    if isinstance(birthday, dict):
        return birthday | {"year": new.year, "month": new.month, "day": new.day}
    return birthday + (new - old).days * 86_400 * fields.units_in_a_second(birthday)


def _spans(pattern: re.Pattern[str], text: str) -> Iterator[tuple[int, int]]:
    return (match.span() for match in pattern.finditer(text))
