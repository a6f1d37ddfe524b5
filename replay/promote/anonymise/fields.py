"""Finds the fields in data, and tells from their names and records which ones are personal.

Fields are also found inside text: YAML, Markdown, tables, SQL, XML, query strings and reprs.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple

from afterrun.model import naming
from afterrun.model.values import Json, as_text, decoded
from afterrun.replay.promote.anonymise import formats
from afterrun.replay.promote.anonymise.names import (
    PERSON_NOUNS,
    WORD,
    can_only_be_a_name,
    folded,
    is_shaped_like_a_name,
    is_unspaced,
    lexicon,
    reads_as_a_name,
)

KeyPath = tuple[str, ...]
"""The keys that lead to a value."""
Kind = Literal["name", "address", "short", "postcode", "birthday", "identifier", "thing"]
"""A `thing` is the name of a product or a place, which stays. A `short` value, such as a
house's number, cannot be found by its text alone."""

_Pairs = list[tuple[str, str]]
"""The names and values of one record."""

_PHONE = naming.word_set(
    "phone phones mobile telephone tel cell fax whatsapp telefone celular telefono telefon handy "
    "telefonnummer phonenumber телефон 电话 電話番号"
)
_EMAIL = naming.word_set("email emails mail")
_NAME = naming.word_set("name names nm nome nombre nom naam namn navn 名前 名字 이름")
_NAME_PART = re.compile(
    r"(^|_)((first|last|middle|given|family|maiden|sur|fore|full|nick|[fl])_?names?|(vor|nach|zu"
    r"|familien|geburts)name|prenoms?|nom_(de_famille|complet)|sobrenome|apellidos?(_\w+)?|cognome"
    r"|(nome|nombre)_completo|(voor|achter)naam|imie|nazwisko|(for|efter|etter)na[mv]n|soyad"
    r"|имя|фамилия|отчество|фио|姓名?|名|氏名|성명|고객명|name_(first|last|middle|given|family|full))$"
)
_STREET = re.compile(
    r"(^|_)(street(_?name|_?address)?|addr(ess(es)?)?(_?lines?|_full|_formatted)?|stra(ss|ß)e"
    r"|\w*anschrift|\w*adresse|rua|logradouro|endereco(_\w+)?|morada|direccion|calle|domicilio|rue"
    r"|indirizzo|straat|adres|ulica|адрес|улица|住所|地址|주소)$"
)
_NO_STREET = naming.word_set("ip mac email mail wallet server host web memory contract remote bind")
_HOUSE = naming.word_set("number numero no nr hausnummer huisnummer apt apartment unit suite flat")
_NUMBER_SUFFIXES = {
    "",
    "num",
    "id",
    "value",
    "code",
    "full",
    "c",
    *_HOUSE,
}  # Salesforce appends `__c`
_BANK = naming.word_set("bank sort routing bsb bic swift")
_POSTCODE = re.compile(
    r"(^|_)(zip(_?code)?|post(al)?_?code|postal|plz|postleitzahl|cep|邮编|郵便番号|индекс)$"
)
_PRIVATE = naming.word_set(
    "surname firstname lastname fullname address street endereco direccion zip zipcode postcode "
    "postal cep birth birthday birthdate dob ssn cpf cnpj nif passport iban ip license licence "
    "tax salary diagnosis username"
)
_PEOPLE = naming.word_set(
    "customer user client patient member employee contact person people guest passenger student "
    "candidate lead sender recipient requester cliente usuario paciente"
)
_ROLES = naming.word_set(
    "cust holder cardholder owner author assignee reporter manager buyer payee payer beneficiary "
    "applicant driver traveller attendee participant subscriber guardian dependent parent child "
    "doctor physician insured policyholder profile staff titular kunde kunden mitarbeiter inhaber "
    "kontoinhaber empfanger empfaenger utilisateur passageiro pasajero klant destinatario клиент "
    "客户"
).union(_PEOPLE, PERSON_NOUNS)
# These roles can also belong to a program or a company.
_AMBIGUOUS_ROLES = naming.word_set(
    "parent child driver tenant profile client user manager owner partner"
)
_THINGS = naming.word_set(
    "product item sku variant article catalog inventory plan brand store shop hotel restaurant "
    "warehouse branch venue office airport company business merchant organization organisation "
    "medication drug model dish dishes menu recipe book track song album movie course "
    "produto producto produit produkt artikel loja tienda catalogo plano abonnement"
)
_FOR_SALE = naming.word_set("price sku stock brand preco precio prix preis cuisine rating")
_PLACE_WORDS = naming.word_set(
    "city town state province country cidade ciudad ville stadt ort brand"
)
_WRAPPERS = naming.word_set(
    "data body result results row rows record records response content value values node nodes "
    "edge edges attributes fields properties payload json details info entities"
)
_NAME_QUALIFIERS = naming.word_set(
    "display new old real legal preferred billing shipping on card kana kanji local native en"
)
_BARE_NAME_PARTS = naming.word_set("first last middle given family ad")
_LABELS = ("label", "name", "key", "field", "question", "system", "type")
_PUBLIC_SOURCES = naming.word_set(
    "kb knowledge wiki web faq help doc documentation manual article paper"
)
_CATEGORY_WORDS = naming.word_set("color colour cor status type kind category material size style")

_MAX_PAIRS = 60

_QUOTED_PAIR = re.compile(
    r"""(?<!\w)(\w{1,64})\\{0,8}['"`]?\s?(?:[:=]|\b(?i:i?like))\s?\\{0,8}(['"])%?(.{1,500}?)%?\\{0,8}\2"""
)
_LINE_PAIR = re.compile(
    r"[ \t>*•-]{0,20}([^\W\d][\w '/().-]{0,40}?)\*{0,2} ?[:\uff1a]\*{0,2}[ \t]*(.{0,300})"
)
_INLINE_PAIR = re.compile(
    r"(?<![\w/])([^\W\d][\w.]{0,40})(?:=|: )([^\s&,;|'\"(){}][^&,;|=:\n\"(){}]{0,100})"
    r"(?![^&,;|\n\"(){}])"
)
_XML_TAG = re.compile(r"<(/?)(?:\w{1,20}:)?(\w{1,64})[^<>]{0,200}(?<!/)>([^<>]{0,300})")
_SQL_INSERT = re.compile(r"(?i)\binto\s+\W?([\w.]{1,80})\W?\s*\(([^()]{1,2000})\)\s*values")
_SQL_TUPLE = re.compile(r"\s*,?\s*\(((?:'[^']*'|[^()'])*+)\)")
_TABLE_BORDER = re.compile(r"[\s|:+=-]*")


@dataclass(frozen=True)
class Sourced:
    """Data, with the name of the table or tool that it comes from."""

    source: str
    data: Json


class Field(NamedTuple):
    """One value as text, with the keys that lead to it and the record that holds it."""

    place: KeyPath
    text: str
    record: dict[str, Json]
    source: str
    is_in_text: bool = False


class NamedFields:
    """The fields that the user lists as personal."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = [words for words in map(naming.words, names) if words]
        self._known: dict[KeyPath, bool] = {}

    def __contains__(self, place: KeyPath) -> bool:
        """Return whether a listed name covers the field at this path.

        `address` also covers `new_address`, `shippingAddresses` and everything inside them.
        """
        if place and place not in self._known:
            # A listed name may have two parts, as `address.zip` does.
            own = naming.words(" ".join(place[-2:]))
            self._known[place] = place[:-1] in self or any(
                "_".join(own[-len(name) :]) in ("_".join(name) + end for end in ("", "s", "es"))
                for name in self._names
            )
        return bool(place) and self._known[place]


def fields_in(
    data: Json, place: KeyPath = (), record: dict[str, Json] | None = None, source: str = ""
) -> Iterator[Field]:
    """Yield every value in the data, including those in JSON text and named ones in other text."""
    data = unpacked(data)
    if isinstance(data, Sourced):
        yield from fields_in(data.data, place, None, data.source)
    elif isinstance(data, dict):
        for name, value in data.items():
            yield from fields_in(value, (*place, name), data, source)
            if re.search(r"[ @]|\d\d", name):  # The key may be a person or an account.
                yield Field((), name, {}, source)
        if day := birthday_in_parts(data, place):
            yield Field(place, str(day), data, source)
        for row in [*_column_records(data), *_labelled_records(data)]:
            yield from fields_in(row, place, None, source)
    elif isinstance(data, list):
        for item in data:
            yield from fields_in(item, place, record, source)
    elif day := birthday_in_parts(data, place):
        yield Field(place, str(day), record or {}, source)
    elif not isinstance(data, bool | None) and (text := as_text(data)):
        yield Field(place, text, record or {}, source)
        for heading, pairs in _records_in_text(text) if len(text) > 5 else ():
            inner = dict(pairs[:_MAX_PAIRS])
            for name, value in pairs:
                value = as_text(decoded(f'"{value}"')).strip('"')
                yield Field((*place, *filter(None, [heading]), name), value, inner, source, True)


def birthday_in_parts(value: Json, place: KeyPath) -> date | None:
    """Return the date of birth in a field that does not hold it as text, or None.

    The value is a mapping of `year`, `month` and `day`, or seconds or milliseconds since 1970.
    """
    if place and formats.BIRTH_LABEL.search("_".join(_words(place[-1]))):
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            if isinstance(value, dict):
                return date(value["year"], value["month"], value["day"])
            if type(value) is int and not 19_000_000 < value < 21_000_000 and abs(value) > 9999:
                return date(1970, 1, 1) + timedelta(seconds=value // units_in_a_second(value))
    return None


def units_in_a_second(time: int) -> int:
    return 1000 if abs(time) > 3e9 else 1


def unpacked(value: Json) -> Json:
    """Return the object or list that a JSON text holds, or else the value itself."""
    return decoded(value) if isinstance(value, str) and value[:1] in ("{", "[") else value


def _column_records(table: dict[str, Json]) -> Iterator[dict[str, Json]]:
    """Yield the records of a query result that lists its columns once."""
    columns, rows = table.get("columns"), table.get("rows") or table.get("data")
    if isinstance(columns, list) and isinstance(rows, list):
        names = [as_text(one.get("name") if isinstance(one, dict) else one) for one in columns]
        yield from (dict(zip(names, row, strict=False)) for row in rows if isinstance(row, list))


def _labelled_records(entry: dict[str, Json]) -> Iterator[dict[str, Json]]:
    """Yield `{name: value}` for an entry that holds both, as a form's answer does."""
    for value in (entry[key] for key in ("value", "answer") if key in entry):
        labels = (entry.get(key) for key in _LABELS)
        yield from ({one: value} for one in labels if isinstance(one, str) and len(one) < 80)


def _records_in_text(text: str) -> Iterator[tuple[str, _Pairs]]:
    """Yield each record in a text, with its heading, tag or table if the text gives one."""
    if "'" in text or '"' in text:
        for piece in re.split(r"[{}]|\),", text):
            yield "", [(name, value) for name, _, value in _QUOTED_PAIR.findall(piece)]
    if ":" in text or "=" in text or "\uff1a" in text:
        yield from _line_records(text)
        for line in text.splitlines():
            yield "", [(k, v.replace("+", " ").strip()) for k, v in _INLINE_PAIR.findall(line)]
    if "</" in text:
        yield from _xml_records(text)
    for insert in _SQL_INSERT.finditer(text):
        names, position = re.findall(r"\w+", insert[2]), insert.end()
        while row := _SQL_TUPLE.match(text, position):
            cells = next(
                csv.reader(
                    [" ".join(row[1][:10_000].split())], quotechar="'", skipinitialspace=True
                )
            )
            yield insert[1], list(zip(names, cells, strict=False))
            position = row.end()
    if "\n" in text:
        for separator in "|\t,;":
            yield from (
                (("", row) for row in _table_records(text, separator)) if separator in text else ()
            )
        if "  " in text:  # The columns may be lined up with spaces.
            lined_up = "\n".join("\t".join(re.split("  +", s.strip())) for s in text.splitlines())
            yield from (("", row) for row in _table_records(lined_up, "\t"))


def _line_records(text: str) -> Iterator[tuple[str, _Pairs]]:
    """Yield records of `name: value` lines. One ends at a blank line, or where a name repeats."""
    heading, pairs = "", dict[str, str]()
    for line in text.splitlines():
        match = _LINE_PAIR.match(line)
        name, value = (match[1], match[2].strip(" *`'\",")) if match else ("", "")
        is_heading = line.startswith("#") or (name and not value)
        if not line.strip() or is_heading or name in pairs:
            yield heading, list(pairs.items())
            pairs = {}
        if is_heading:
            heading = name or "".join(re.findall(r"[^\W\d_]+", line)[:1])
        elif name:
            pairs[name] = value
    yield heading, list(pairs.items())


def _xml_records(text: str) -> Iterator[tuple[str, _Pairs]]:
    """Yield the children of each XML element as a record."""
    inside: list[tuple[str, str, _Pairs]] = [("", "", [])]
    for is_end, name, content in _XML_TAG.findall(text):
        if not is_end:
            inside.append((name, content.strip(), []))
        elif len(inside) > 1:
            name, content, children = inside.pop()
            if children:
                yield name, children
            elif content:
                inside[-1][2].append((name, content))
    yield from ((name, children) for name, _, children in inside)


def _table_records(text: str, separator: str) -> Iterator[_Pairs]:
    """Yield the rows of a table, with the names from its header."""
    names: list[str] = []
    for line in text.splitlines():
        if line.strip() and _TABLE_BORDER.fullmatch(line):
            continue
        row = next(csv.reader([line[:10_000].strip(" |")], delimiter=separator), [])
        cells = [cell.strip(" *`") for cell in row]
        # The table may show one record, with a field in each row.
        if len(cells) == 2 and separator in "|\t":
            yield [(cells[0], cells[1])]
        if len(cells) == len(names) > 1:
            yield list(zip(names, cells, strict=True))
        else:
            names = cells if all(0 < len(cell) <= 40 for cell in cells) else []


def kind_of(field: Field) -> Kind | None:
    """Return the kind of value that a field holds, or None if it is of no known kind."""
    place, text = field.place, field.text.strip()
    if not place or not text or len(text) > 300:
        return None
    own, both = _words(place[-1]), "_".join(_words(*place[-2:]))
    name = "_".join(own)
    if formats.BIRTH_LABEL.search(name) and any(formats.dates_in(text)):
        return "birthday"
    if (
        "last" in own and formats.IDENTIFIER_LABEL.search(name) and text.isdecimal()
    ):  # as in `ssn_last4`
        return "short"
    if formats.IDENTIFIER_VALUE.fullmatch(text) and not naming.is_date(text):
        label = formats.IDENTIFIER_LABEL.search(both)
        # `passport.number` counts, and `passport_expiry` does not.
        is_number = label and set(both[label.end() :].split("_")) <= _NUMBER_SUFFIXES
        at_a_bank = name == "account" and not _BANK.isdisjoint(_words(*place, *field.record))
        if is_number or at_a_bank or name in ("sin", "nir"):
            return "identifier"
    if not _PLACE_WORDS.isdisjoint(own[-1:]):
        return "thing"
    if kind := _address_kind(field, own, text):
        return "thing" if _record_noun(field, skipping_addresses=True) in _THINGS else kind
    return _name_kind(field, own, text)


def _address_kind(field: Field, own: tuple[str, ...], text: str) -> Kind | None:
    name, has_digit = "_".join(own), any(map(str.isdecimal, text))
    if _POSTCODE.search(name) and has_digit and re.fullmatch(r"[A-Za-z0-9 -]{3,10}", text):
        return "postcode"
    if name in ("line", "lines", "formatted") or not _HOUSE.isdisjoint(own[-1:]):
        keys = [*field.place[-2:-1], *field.record]
        if not any(_STREET.search("_".join(_words(key))) or _POSTCODE.search(key) for key in keys):
            return None
        if own[-1] in _HOUSE:
            is_own = len(own) == 1 or own[0] in ("house", "street", "building", "apartment")
            return "short" if is_own and has_digit and len(text) < 7 else None
    elif not _STREET.search(name) or not _NO_STREET.isdisjoint(own):
        return None
    is_street = WORD.search(text) and not re.search(r"@|://|[{}<>]", text)
    if field.is_in_text:  # In text, `address: please confirm it` is not an address.
        return "address" if is_street and has_digit and len(text.split()) in range(2, 14) else None
    has_words = " " in text or text.isalpha() or is_unspaced(text)
    return "address" if is_street and has_words and (has_digit or not text.islower()) else None


def _name_kind(field: Field, own: tuple[str, ...], text: str) -> Kind | None:
    """Return `name` if the field holds a person's name, and `thing` for a product's or place's."""
    is_name_like = is_shaped_like_a_name(text) and not (field.is_in_text and _is_code(text))
    if len(own) == 1 and own[0] in _BARE_NAME_PARTS and _has_personal_fields(field):
        return "name" if is_name_like and not _is_ordinary_phrase(text) else None
    if _NAME_PART.search("_".join(own)) or _NAME_PART.search("_".join(_words(*field.place[-2:]))):
        return "name" if is_name_like else None
    rest = [_singular(word) for word in own if word not in _NAME | _NAME_QUALIFIERS]
    if _NAME.isdisjoint(own):
        if rest[-1:] == ["title"] or not _THINGS.isdisjoint(rest[-1:]):
            is_thing = rest[-1] != "title" or _is_for_sale(field) or _record_noun(field) in _THINGS
            return "thing" if is_thing else None
        is_role = not _ROLES.isdisjoint(rest[-1:]) or rest[-1:] in (["by"], ["assigned", "to"])
        return "name" if is_role and is_name_like and _may_be_a_person(text) else None
    noun = _record_noun(field)
    if not _THINGS.isdisjoint(rest):
        return "thing"
    is_persons_name = is_name_like and (reads_as_a_name(text) or can_only_be_a_name(text))
    if not rest and _is_for_sale(field):  # An order may have both a price and its buyer's name.
        has_address = any(_STREET.search("_".join(_words(key))) for key in field.record)
        return "name" if is_persons_name and has_address and noun not in _THINGS else "thing"
    if not is_name_like:
        return None
    is_person = not _ROLES.isdisjoint(rest) or (not rest and _has_personal_fields(field))
    is_person = is_person and noun not in _THINGS
    if own in (("user", "name"), ("username",)) and text.islower():  # This is a login.
        return None
    if is_person or (not rest and noun in _ROLES):
        if not _AMBIGUOUS_ROLES.isdisjoint(rest or [noun]) and not _has_personal_fields(field):
            return "name" if _may_be_a_person(text) else None
        is_sure = any(map(_is_person_only_key, field.record))
        return "name" if is_sure or not _is_ordinary_phrase(text) else None
    if noun in _THINGS - {"item"}:
        return "thing"
    is_likely = not rest or reads_as_a_name(text) or _has_personal_fields(field)
    return "name" if is_persons_name and is_likely else None


def _is_code(text: str) -> bool:
    """Return whether a value is a type, variable or attribute, as after `last_name:` in code."""
    if text.islower():
        return not lexicon().is_name(text) or text in lexicon().words
    is_identifier = " " not in text and (text[0].islower() or re.search(r"\w\w\.\w|Name", text))
    return bool(is_identifier) or _is_ordinary_phrase(text)


def _may_be_a_person(text: str) -> bool:
    """Return whether the text is a person's name and not a login, a team or a company.

    A field such as `owner` may hold any of them.
    """
    words = WORD.findall(folded(text))
    if len(words) == 1:
        return text.istitle() and lexicon().is_only_a_first_name(words[0])
    known = lexicon()
    is_unusual = known.words.isdisjoint(words) and not known.is_only_a_word(words[0])
    return text[0].isupper() and " " in text and (reads_as_a_name(text) or is_unusual)


def _is_ordinary_phrase(text: str) -> bool:
    return all(map(lexicon().is_only_a_word, WORD.findall(folded(text))))


def _is_address_key(name: str) -> bool:
    return bool(_STREET.fullmatch(name) or _POSTCODE.fullmatch(name))


def _is_person_only_key(key: str) -> bool:
    name = "_".join(_words(key))
    return bool(formats.BIRTH_LABEL.search(name) or formats.IDENTIFIER_LABEL.search(name))


def _record_noun(field: Field, skipping_addresses: bool = False) -> str:
    """Return the noun for the record that holds the field, such as `customer`."""
    for key in reversed(field.place[:-1]):
        words = _words(key)
        is_address = skipping_addresses and _STREET.search("_".join(words))
        if (
            words
            and words[-1] not in _WRAPPERS
            and not naming.looks_like_id(key)
            and not is_address
        ):
            return _singular(words[-1])
    own = [word for word in _words(field.place[-1])[:1] if skipping_addresses and word in _THINGS]
    return "".join(own or naming.tool_subject(field.source)[-1:])


def _is_for_sale(field: Field) -> bool:
    keys = {word for key in field.record for word in _words(key)}
    return not _has_personal_fields(field) and bool(keys & (_FOR_SALE | {"product"}))


def _has_personal_fields(field: Field) -> bool:
    for key, value in field.record.items():
        words = _words(key)
        name = "_".join(words)
        if _is_person_only_key(key) or (_NAME_PART.fullmatch(name) and "full" not in name):
            return True
        if _STREET.fullmatch(name) and re.fullmatch(r"[!-~]*[\d/][!-~]*", as_text(value)):
            continue  # This is the address of a server or a wallet.
        if name in {"email", "e_mail", "email_address", *_PHONE} or _is_address_key(name):
            return _FOR_SALE.isdisjoint(word for key in field.record for word in _words(key))
        if words[-1:] in (("type",), ("kind",)) and as_text(value).lower() in _PEOPLE - {"user"}:
            return True
    return False


def is_phone(place: KeyPath, text: str) -> bool:
    has_shape = re.fullmatch(r"\+?[\d ()./-]{7,22}", text) and sum(map(str.isdecimal, text)) > 6
    if not has_shape or naming.is_date(text):
        return False
    # `phone.home` counts, and `phone_id` does not.
    return any(not _PHONE.isdisjoint(_last_noun(key)) for key in place[-2:])


def is_email(place: KeyPath, text: str) -> bool:
    """Return whether the field holds an email address, even a mistyped one."""
    return bool(re.fullmatch(r"\S+@\S+", text)) and not _EMAIL.isdisjoint(_words(*place[-1:]))


def is_name(place: KeyPath) -> bool:
    return not _NAME.isdisjoint(words := _words(*place[-2:])) or bool(
        _NAME_PART.search("_".join(words))
    )


def is_person_id(place: KeyPath) -> bool:
    words = _words(*place[-1:])
    return words[-1:] in (("id",), ("username",), ("login",)) and not {
        *_ROLES,
        "username",
    }.isdisjoint(words)


def is_ordinary(place: KeyPath, text: str) -> bool:
    """Return whether the value is a category or a code, even if it equals someone's name.

    A customer called Mia Brown makes neither `color: brown` nor `origin: MIA` personal.
    """
    is_kind = text.islower() and not _CATEGORY_WORDS.isdisjoint(_words(*place[-1:]))
    return is_kind or bool(place and re.fullmatch("[A-Z]{2,3}", text) and not is_name(place))


def is_from_an_encyclopedia(field: Field) -> bool:
    return any(word.rstrip("s").endswith("pedia") for word in _words(field.source))


def is_from_a_public_source(field: Field) -> bool:
    """Return whether the field comes from a manual, a wiki or the web, and not from records."""
    words = [word.removesuffix("s") for word in _words(field.source)]
    return not _PUBLIC_SOURCES.isdisjoint(words) and not is_about_people(
        field.source, [*field.record]
    )


def looks_personal(field: str) -> bool:
    return not _PRIVATE.isdisjoint(_words(field))


def is_about_people(table: str, fields: Sequence[str]) -> bool:
    words = {*_words(table, *fields)}
    words |= {word.removesuffix("s") for word in words}
    return not words.isdisjoint(_PEOPLE | _PRIVATE | _PHONE | _EMAIL)


@lru_cache(maxsize=8192)
def _words(*keys: str) -> tuple[str, ...]:
    """Return the folded words of the keys, without digits."""
    found = (re.sub(r"\d", "", folded(word)) for key in keys for word in naming.words(key))
    return tuple(filter(None, found))


def _singular(word: str) -> str:
    return word[:-1] if word[-1] == "s" and word[:-1] in _ROLES | _THINGS else word


def _last_noun(key: str) -> list[str]:
    return [word for word in _words(key) if word not in ("number", "numbers", "no")][-1:]
