"""Replaces personal data in a task with stand-ins of the same format, the same everywhere."""

import re
from collections.abc import Iterator, Sequence

from afterrun.collector import sensitive
from afterrun.model import naming
from afterrun.model.values import Json, as_text, decoded, leaves
from afterrun.replay.promotion.stand_ins import StandIns

_PHONE_FIELDS = ("phone", "phone_number", "mobile", "telephone", "tel", "telefone", "celular")
_LOOKS_PERSONAL = naming.word_set(
    "name surname nome address street endereco direccion zip zipcode postcode postal cep birth "
    "birthday birthdate dob ssn cpf cnpj nif passport iban ip license licence tax salary "
    "diagnosis username"
)
_SHORTEST = 3


class Anonymiser:
    def __init__(
        self, key: bytes, fields: Sequence[str], patterns: Sequence[str], data: Json
    ) -> None:
        """`data` is all that will be replaced: a named field's value also stands in its prose."""
        self._stand_ins = StandIns(key)
        self._fields = [naming.words(name) for name in [*fields, *_PHONE_FIELDS]]
        self.replaced = 0
        values = {
            text
            for name, value in _named_values(data)
            if self._names(name)
            for text in _texts(value)
        }
        values = {value for value in values if sensitive.STAND_IN_START not in value}
        phones = {digits for text in _texts(data) for _, _, digits in sensitive.PHONES.find(text)}
        phones |= {re.sub(r"\D", "", value) for value in values if _is_phone(value)}
        whole = sorted(
            (v for v in values if len(v) >= _SHORTEST + v.isdecimal()), key=len, reverse=True
        )
        nouns = {
            word
            for value in values
            for word in re.findall(r"[^\W\d_]{3,}", value)
            if word.istitle() and "@" not in value
        }
        tails = [r"[ .-]?".join(digits[-8:]) for digits in phones]
        self._tails = re.compile(rf"(?:{'|'.join(tails)})(?!\d)") if tails else None
        spellings = [rf"(?i:{re.escape(value)})" for value in whole]
        # A name on its own, or in lower case inside an id.
        spellings += [
            rf"{noun}|{noun.upper()}|(?<=[_.]){noun.lower()}|{noun.lower()}(?=_|\.\w|\d)"
            for noun in sorted(nouns)
        ]
        self._patterns = [re.compile(pattern) for pattern in patterns]
        if spellings:
            self._patterns.append(
                re.compile(rf"(?<![^\W_])(?:{'|'.join(spellings)})(?![^\W\d_])(?!(?<=\d)\d)")
            )

    def value(self, value: Json, named: bool = False) -> Json:
        if isinstance(value, dict):
            return {self._key(k): self.value(v, named or self._names(k)) for k, v in value.items()}
        if isinstance(value, list):
            return [self.value(item, named) for item in value]
        if type(value) in (int, float) and (named or abs(value) > 1e8):
            replaced = self.text(as_text(value), named)
            return decoded(replaced)
        return self.text(value, named) if isinstance(value, str) else value

    def text(self, text: str, named: bool = False) -> str:
        if text[:1] in ("{", "[") and isinstance(inner := decoded(text), dict | list):
            replaced = self.value(inner, named)
            return text if replaced == inner else as_text(replaced)
        spans = self._spans(text, named)
        self.replaced += len(spans)
        for start, end, stand_in in sorted(spans, reverse=True):
            text = text[:start] + stand_in + text[end:]
        return text

    def _key(self, key: str) -> str:
        """Fields keep their names; a mapping may also be keyed by a customer's value."""
        return key if re.fullmatch(r"[a-z_]+|[a-z][a-zA-Z]*", key) else self.text(key)

    def _spans(self, text: str, named: bool) -> list[tuple[int, int, str]]:
        made = self._stand_ins
        found = [
            (m.start(), m.end(), m[0])
            for m in re.finditer(rf"{sensitive.STAND_IN_START}[\w@.-]+", text)
        ]
        untouched = len(found)

        def add(start: int, end: int, stand_in: str) -> None:
            if end > start and all(end <= other[0] or start >= other[1] for other in found):
                found.append((start, end, stand_in))

        for finder, make in (
            (sensitive.EMAILS, made.email),
            (sensitive.CARDS, made.card),
            (sensitive.PHONES, made.phone),
        ):
            for start, end, _ in finder.find(text):
                add(start, end, make(text[start:end]))
        for match in self._tails.finditer(text) if self._tails else ():
            add(*match.span(), made.phone(match[0]))
        if named and not found:
            add(0, len(text), made.anything(text))
        for pattern in self._patterns:
            for match in pattern.finditer(text):
                span = match.span("value" if "value" in pattern.groupindex else 0)
                add(*span, made.anything(text[slice(*span)]))
        return found[untouched:]

    def _names(self, key: str) -> bool:
        """`address` also names `new_address` and `shippingAddress`."""
        own = naming.words(key)
        return any(field and own[-len(field) :] == field for field in self._fields)

    def suspects(self, data: Json) -> list[str]:
        """The fields that still look personal."""
        found = {
            name: None
            for name, value in _named_values(data, skip=self._names)
            if not _LOOKS_PERSONAL.isdisjoint(
                re.sub(r"\d", "", word) for word in naming.words(name)
            )
            and any(sensitive.STAND_IN_START not in text for text in _texts(value))
        }
        return list(found)


def _named_values(data: Json, skip: Json = None) -> Iterator[tuple[str, Json]]:
    data = decoded(data) if isinstance(data, str) and data[:1] in ("{", "[") else data
    if isinstance(data, dict):
        for name, value in data.items():
            if not (skip and skip(name)):
                yield name, value
                yield from _named_values(value, skip)
    elif isinstance(data, list):
        for item in data:
            yield from _named_values(item, skip)


def _texts(value: Json) -> Iterator[str]:
    return (
        as_text(leaf) for leaf in leaves(value) if not isinstance(leaf, bool | None) and leaf != ""
    )


def _is_phone(value: str) -> bool:
    return bool(re.fullmatch(r"\+?[\d ().-]{9,22}", value)) and sum(map(str.isdecimal, value)) > 8
