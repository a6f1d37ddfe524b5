"""Bank accounts and the numbers that states give to people: their labels, shapes and checksums."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module

from afterrun.replay.promote.lexicon import folded

LABEL = re.compile(
    r"(?<![a-z])(ssn|social.?security|nino|national.?(insurance|id)|tax.?(payer.?)?(id|number|no)"
    r"|i?tin|social.?insurance|cpf|rg|dni|nie|nif|curp|rut|codice.?fiscale|bsn|pesel|personnummer"
    r"|aadhaa?r|pass[ae]?porte?|reisepass|driv(er.{0,2}|ing).?licen[cs]e|steuer.?(id|nummer)"
    r"|(sozial)?versicherungsnummer|securite.?sociale|seguridad.?social|nss|nhs|mrn|medical.?record"
    r"|id.?card|iban|(account|acct).?(number|no|num)|bank.?account|kontonummer|clabe|снилс|паспорт"
    r"|snils|nric|tfn|tax.?file|medicare|emirates.?id|identity.?(card|number)|cedula|kimlik"
    r"|(id|licen[cs]e).?(number|no)|rekeningnummer"
    r")(?![a-z])|身份证号?码?|マイナンバー|주민등록번호"
)
VALUE = re.compile(r"(?=(?:[A-Za-z ./-]{0,8}\d){5})[A-Za-z0-9][A-Za-z0-9 ./-]{4,41}")

_LABELLED = re.compile(
    r"(?:[\W_]|number|numero|nummer|num|n[or]|is|es|e|est|ist|lautet|[是为]){1,12}?"
    r"(?P<value>[a-z]{0,6}\d[a-z0-9]*(?:[ ./-]\d+(?![a-z]{2})){0,7}(?:-[a-z]\b)?)"
)
_IBAN = re.compile(
    r"(?<![^\W_])[A-Z]{2}\d\d(?:[A-Z0-9]{11,30}|(?:[ -][A-Z0-9]{4}){2,7}(?:[ -][A-Z0-9]{1,4})?)"
    r"(?![^\W_])",
    re.IGNORECASE | re.ASCII,
)
# Each is distinct enough to need no label, if the checksum of the named scheme holds.
_SHAPES = {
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


def compact(text: str) -> str:
    return re.sub(r"[\W_]", "", text).upper()


def identifiers_in(text: str) -> Iterator[str]:
    if not re.search(r"\d\d", text):
        return
    for match in _IBAN.finditer(text):
        groups = re.split("[ -]", match[0])
        # A short word after it looks like its last group.
        starts = ("".join(groups[:size]).upper() for size in range(len(groups), 0, -1))
        if valid := next((one for one in starts if has_iban_checksum(one)), None):
            yield valid
        elif _resembles_an_iban(found := re.sub(r" \D+$", "", match[0])):
            yield found
    for shape, scheme in _SHAPES.items():
        yield from (m[0] for m in shape.finditer(text) if not scheme or _is_valid(scheme, m[0]))
    plain = folded(text)
    for label in LABEL.finditer(plain):
        labelled = _LABELLED.match(plain, label.end(), label.end() + 90)
        if (
            labelled
            and VALUE.fullmatch(labelled["value"])
            and not _IBAN.match(plain, labelled.start(1))
        ):
            yield labelled["value"]


def is_like_an_iban(value: str) -> bool:
    return _IBAN.fullmatch(value) is not None


def has_iban_checksum(value: str) -> bool:
    from stdnum import iban

    return bool(iban.is_valid(value, check_country=False))


def iban_check_digits(value: str) -> str:
    from stdnum import iban

    return str(iban.calc_check_digits(value))


def validity(value: str) -> Callable[[str], bool]:
    """The test for a compact value's stand-in: valid in the schemes that the value is valid in."""
    if is_like_an_iban(value):
        return lambda other: _is_valid("iban", other) == _is_valid("iban", value)
    schemes = [scheme for scheme in _SCHEMES if _is_valid(scheme, value)]
    return lambda other: all(_is_valid(scheme, other) for scheme in schemes)


def _resembles_an_iban(text: str) -> bool:
    """A mistyped one is as telling as the right one."""
    value = compact(text)
    is_long = 18 <= len(value) <= 34 and sum(map(str.isdecimal, value)) >= len(value) - 6
    return is_long and text[:2].isupper() and value[:2] in _countries()


@cache
def _countries() -> set[str]:
    from faker.providers.address import Provider

    return {*Provider.alpha_2_country_codes, "UK"}


def _is_valid(scheme: str, value: str) -> bool:
    if scheme == "gb.nino":
        return _NINO.fullmatch(value) is not None
    try:
        return bool(import_module(f"stdnum.{scheme}").is_valid(value))
    except KeyError:  # from a Chinese number whose region has no county
        return False
