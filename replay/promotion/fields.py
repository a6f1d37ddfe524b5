"""Which fields hold personal data, going by their names."""

import re
from collections.abc import Iterator, Sequence

from afterrun.model import naming
from afterrun.model.values import Json, as_text, decoded

Place = tuple[str, ...]
"""The keys that lead to a value."""

_PHONE = naming.word_set("phone phones mobile telephone tel cell fax whatsapp telefone celular")
_EMAIL = naming.word_set("email emails mail")
_NAME = naming.word_set("name names surname firstname lastname fullname nome sobrenome nombre")
_PRIVATE = naming.word_set(
    "surname firstname lastname fullname address street endereco direccion zip zipcode postcode "
    "postal cep birth birthday birthdate dob ssn cpf cnpj nif passport iban ip license licence "
    "tax salary diagnosis username"
)
_PEOPLE = naming.word_set(
    "customer user client patient member employee contact person people guest passenger student "
    "candidate lead sender recipient requester cliente usuario paciente"
)
_KIND = naming.word_set("color colour cor status type kind category material size style")
_QUOTED_PAIR = re.compile(r"""(\w{1,64})\\*['"]?\s?[:=]\s?\\*(['"])(.{1,500}?)\\*\2""")


class Named:
    """The fields that the user names."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = [words for words in map(naming.words, names) if words]
        self._known: dict[Place, bool] = {}

    def __contains__(self, place: Place) -> bool:
        """`address` also names `new_address`, `shippingAddresses` and all that they hold."""
        if place and place not in self._known:
            own = naming.words(" ".join(place[-2:]))  # for a name such as `address.zip`
            self._known[place] = place[:-1] in self or any(
                "_".join(own[-len(name) :]) in ("_".join(name) + end for end in ("", "s", "es"))
                for name in self._names
            )
        return bool(place) and self._known[place]


def values_in(data: Json, place: Place = ()) -> Iterator[tuple[Place, str]]:
    """Also those inside JSON text, and the quoted ones of a `repr` or of JSON that was cut."""
    data = unpacked(data)
    if isinstance(data, dict):
        for name, value in data.items():
            yield from values_in(value, (*place, name))
    elif isinstance(data, list):
        for item in data:
            yield from values_in(item, place)
    elif not isinstance(data, bool | None) and (text := as_text(data)):
        yield place, text
        for name, _, value in _QUOTED_PAIR.findall(text) if "'" in text or '"' in text else ():
            yield (*place, name), as_text(decoded(f'"{value}"')).strip('"')


def unpacked(value: Json) -> Json:
    return decoded(value) if isinstance(value, str) and value[:1] in ("{", "[") else value


def is_phone(place: Place, text: str) -> bool:
    has_shape = re.fullmatch(r"\+?[\d ()./-]{7,22}", text) and sum(map(str.isdecimal, text)) > 6
    if not has_shape or naming.is_date(text):
        return False
    # Not `phone_id`, but `phone.home`.
    return any(not _PHONE.isdisjoint(_last_noun(key)) for key in place[-2:])


def is_email(place: Place, text: str) -> bool:
    """Even one that is mistyped."""
    return bool(re.fullmatch(r"\S+@\S+", text)) and not _EMAIL.isdisjoint(_words(*place[-1:]))


def is_name(place: Place) -> bool:
    return not _NAME.isdisjoint(_words(*place[-2:]))


def is_ordinary(place: Place, text: str) -> bool:
    """A customer called Brown does not make `color: brown` personal, nor Mia `origin: MIA`."""
    is_kind = text.islower() and not _KIND.isdisjoint(_words(*place[-1:]))
    return is_kind or bool(place and re.fullmatch("[A-Z]{2,3}", text))


def looks_personal(field: str) -> bool:
    return not (_PRIVATE | _NAME).isdisjoint(_words(field))


def is_about_people(table: str, fields: Sequence[str]) -> bool:
    words = {*_words(table, *fields)}
    words |= {word.removesuffix("s") for word in words}
    return not words.isdisjoint(_PEOPLE | _PRIVATE | _PHONE | _EMAIL)


def _words(*keys: str) -> list[str]:
    return [re.sub(r"\d", "", word) for key in keys for word in naming.words(key)]


def _last_noun(key: str) -> list[str]:
    return [word for word in _words(key) if word not in ("", "number", "numbers", "no")][-1:]
