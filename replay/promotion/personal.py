"""Replaces personal data with stand-ins of the same format, the same everywhere."""

import re
from collections.abc import Collection, Container, Iterator, Sequence
from urllib.parse import quote, unquote

from afterrun.collector import sensitive
from afterrun.model import naming
from afterrun.model.values import Json, as_text, decoded
from afterrun.replay.promotion import fields
from afterrun.replay.promotion.fields import Named, Place
from afterrun.replay.promotion.spellings import Span, Spellings, is_findable, is_long_number
from afterrun.replay.promotion.stand_ins import StandIns, digits_of

_REDACTED = re.compile(rf"{sensitive.STAND_IN_START}[\w@.-]+")
_EMAIL_IN_A_URL = re.compile(r"(?<![\w.%-])[\w.%-]{1,200}%40[\w-]{1,63}(?:\.[\w-]{1,63})+")


class Anonymiser:
    def __init__(
        self,
        key: bytes,
        named: Sequence[str],
        patterns: Sequence[str],
        data: Json,
        record_keys: Collection[str] = (),
        field_names: Container[str] = (),
    ) -> None:
        """`data` is all that will be replaced: a named field's value also stands in its prose."""
        self._made, self._named, self._field_names = StandIns(key), Named(named), field_names
        self._patterns = [re.compile(pattern) for pattern in patterns]
        self._found = [one for one in fields.values_in(data) if not _REDACTED.fullmatch(one[1])]
        # What refers to such a key cannot be told from other text, so it could not follow.
        self._kept = {key for key in record_keys if not is_findable(key)}
        self._record_keys = record_keys
        own = [(place, text) for place, text in self._found if self._is_named(place, text)]
        texts = {text for _, text in self._found}
        self._values = {text for _, text in own}
        emails = {text for place, text in self._found if fields.is_email(place, text)}
        phones = {digits for text in texts for _, _, digits in sensitive.PHONES.find(text)}
        in_phone_fields = {text for place, text in self._found if fields.is_phone(place, text)}
        phones |= set(map(digits_of, in_phone_fields))
        names = {text for place, text in own if fields.is_name(place)}
        values = (self._values - in_phone_fields) | emails
        ordinary = {text for place, text in self._found if fields.is_ordinary(place, text)}
        self._spellings = Spellings(self._made, values, names, phones, ordinary)
        self._done: dict[tuple[str, bool], str] = {}

    def value(self, value: Json, place: Place = ()) -> Json:
        if isinstance(value, dict):
            return {self.key(k): self.value(v, (*place, k)) for k, v in value.items()}
        if isinstance(value, list):
            return [self.value(item, place) for item in value]
        if isinstance(value, bool | None):
            return value
        if isinstance(inner := fields.unpacked(value), dict | list):
            replaced = self.value(inner, place)
            return value if replaced == inner else as_text(replaced)
        text = as_text(value)
        is_named = self._is_named(place, text)
        if isinstance(value, str):
            return self.text(text, is_named)
        # An amount may equal a postcode by chance.
        is_id = text in self._record_keys or any(map(naming.is_id, place[-1:]))
        is_long = isinstance(value, int) and is_long_number(text)
        return decoded(self.text(text, is_named)) if is_named or is_id or is_long else value

    def text(self, text: str, is_named: bool = False) -> str:
        if (text, is_named) not in self._done:
            rest = self._made.anything if is_named else str
            pieces, position = [], 0
            for start, end, stand_in in self._spans(text):
                pieces += [rest(text[position:start]), stand_in]
                position = end
            self._done[text, is_named] = "".join([*pieces, rest(text[position:])])
        return self._done[text, is_named]

    def suspects(self) -> list[str]:
        """The fields that still look personal."""
        found = {
            name: None
            for place, text in self._found
            if not self._is_named(place, text) and not fields.is_email(place, text)
            for name in place
            if fields.looks_personal(name) or (name == place[-1] and place in self._named)
        }
        return list(found)

    def _is_named(self, place: Place, text: str) -> bool:
        return place in self._named and text not in self._kept

    def key(self, key: str) -> str:
        """Fields keep their names; a mapping may also be keyed by a customer's value."""
        is_word = re.fullmatch(r"[a-z_]+|[a-z][a-zA-Z]*", key) and key not in self._values
        return key if is_word or key in self._field_names else self.text(key)

    def _spans(self, text: str) -> list[Span]:
        """Of two that overlap, the surer one counts."""
        found, taken = [], bytearray(len(text))
        for start, end, stand_in in self._candidates(text):
            if end > start and not any(taken[start:end]):
                found.append((start, end, stand_in))
                taken[start:end] = b"\1" * (end - start)
        return sorted(found)

    def _candidates(self, text: str) -> Iterator[Span]:
        made = self._made
        yield from ((*match.span(), match[0]) for match in _REDACTED.finditer(text))
        for match in _EMAIL_IN_A_URL.finditer(text) if "%40" in text else ():
            yield *match.span(), quote(self.text(unquote(match[0])))
        for finder, make in ((sensitive.EMAILS, made.email), (sensitive.CARDS, made.card)):
            yield from ((start, end, make(text[start:end])) for start, end, _ in finder.find(text))
        # A tax number may be grouped like a phone's, of which only the end would change.
        yield from self._spellings.numbers_in(text)
        for start, end, _ in sensitive.PHONES.find(text):
            yield start, end, made.phone(text[start:end])
        yield from self._spellings.phones_in(text)
        for pattern in self._patterns:
            for match in pattern.finditer(text):
                start, end = match.span("value" if "value" in pattern.groupindex else 0)
                yield start, end, made.anything(text[start:end])
        yield from self._spellings.values_in(text)
