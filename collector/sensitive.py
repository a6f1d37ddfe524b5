"""Finds API keys, card numbers, emails and phone numbers in text.

An id can have the same shape as a card or a key, so a doubtful value is decided by the words that
label it.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from afterrun.model.naming import word_set, words
from afterrun.model.patterns import hint_matcher
from afterrun.model.transcript import MARK_PREFIX, with_check_digit
from afterrun.model.values import encodable

Odds = Literal["sure", "likely", "unlikely"]
"""How likely a value is to be a secret, going by its shape alone."""
Label = Literal["secret", "id", "near secret"]
"""What the words around a value call it."""

# How many characters are searched for a table's heading, a label, a nearby word and card details.
_TABLE, _BEFORE, _NEAR, _AFTER = 20_000, 400, 60, 40
_SECRETS = {
    "card": word_set(
        "card cards cardnumber cardno cardnum creditcard debitcard cc ccn ccnum ccnumber pan "
        "credit debit visa mastercard amex maestro discover unionpay jcb diners cartão cartao "
        "tarjeta carte carta karte kreditkarte kartennummer kreditkartennummer kaart kaartnummer "
        "karta karty kart kort карта карты карту картой"
    ),
    "key": word_set(
        "key keys apikey token secret password credential credentials bearer auth authorization "
        "chave clave clé schlüssel"
    ),
}
_CJK_CARD = re.compile("卡|カード|카드")
_CJK_ID = re.compile(r"(订单|訂單|单号|编号|注文|주문)\w{0,3}\W{0,3}$")
_IDS = word_set(
    "id ids uid uuid guid identifier ref refs reference references sku skus imei iccid ean gtin "
    "upc barcode serial timestamp ts nonce cursor seq referência referencia référence referenz"
)
_THINGS = word_set(
    "order orders ticket tickets invoice invoices tracking shipment shipments parcel package "
    "booking bookings reservation reservations confirmation transaction transactions txn case "
    "claim policy product products item items variant article listing tweet "
    "receipt subscription voucher coupon pedido pedidos "
    "encomenda fatura factura orden rastreio produto producto commande facture colis bestellung "
    "auftrag rechnung artikel ordine bestelling zamówienie заказ заказа"
)
_NUMBERED = word_set("number numbers no nr num code numero número numéro nummer código codigo")
_FILLER = word_set("is was s my the of de do da del du é es est ist lautet n nº o meu mi")
# The number of a thing with one of these names is often a card's.
_MAY_HOLD_A_CARD = word_set("method instrument source wallet funding")
_MAY_NUMBER_A_CARD = word_set("account acct payment billing primary full long new my the your")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-f]{4})|([nrt]))?|%[0-7][0-9A-F]")
_TOKEN = re.compile(r"[^\W\d_]+|\d+|[.!?;}\]](?!\w)|,|(?<=[^\W\d])\n")
_COLUMNS = re.compile(r'columns\\*": ?\[([^\[\]{}\n]{1,2000})\], ?\\*"(?:rows|data)')
_PREFIX = re.compile(r"\b[A-Z]{2,5}-$")
_CARD_DETAILS = re.compile(r"(?i)cv[vc]|exp(iry|iration|_?month|\W)|(?<![\d/])[01]\d/\d\d(?![\d/])")

# Visa's old 13 digits are left out, since a tenth of the barcodes that start with 4 would pass.
_ANY_NETWORK = re.compile(
    r"4\d{15}(\d{3})?|(5[1-5]|2[2-7])\d{14}|3[47]\d{13}|3[0689]\d{12}(\d{2})?|35\d{14,17}"
    r"|(5[0678]|6\d)\d{14,17}"
)
# The ranges and lengths in common use: Visa, Mastercard, Mir, American Express, Diners, JCB,
# Discover with RuPay, UnionPay, and Maestro with Elo and Verve.
_ISSUED = re.compile(
    r"4\d{15}(\d{3})?|(5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720|220[0-4])\d{12}"
    r"|3[47]\d{13}|3[0689]\d{12}|35(2[89]|[3-8]\d)\d{12}|(60\d|64[4-9]|65\d)\d{13}"
    r"|62\d{14}(\d{3})?|(50(18|19|20|38|41|6[167]|78|8\d|9\d)|5893|63(04|6[23])|67(59|6[1-3]))\d{12}"
)
_VENDORS_SK = re.compile(
    r"sk-(proj|svcacct|admin|ant|or-v1|None)-[\w-]{20}|sk-lf-[0-9a-f]{8}-|sk_(live|test)_[^\W_]{10}"
)
_DOUBTFUL = re.compile(r"[2-6](?<![0-9].)[0-9]{13,18}(?![0-9])|sk[-_][\w-]{16,}", re.ASCII)
_DOUBTFUL_HINT = "[2-6][0-9]{13}|sk[-_]"
# A run of digits that is no part of an id in hex or of a fraction. An escape may stand before it.
_BARE_DIGITS_HINT = (
    r"(?-i:(?:(?:^|\\[bfnrt]|\\u[0-9a-fA-F]{4}|%..)\.?|[^0-9A-Za-z.]|[^0-9]\.|[g-zG-Z][a-fA-F]*)"
    r"[2-6][0-9]{13,18}(?:[^0-9A-Za-z_]|$))"
)
_STRETCH = 1000
_KEY_SHAPES = [
    r"(sk|gsk|xai|pplx|tvly|glpat|lsv2|xox[abprs])[-_][\w-]{16,}",
    r"(rk_live|rk_test|whsec|gh[pousr]|github_pat|hf)_\w{16,}",
    r"(AKIA|ASIA)[A-Z0-9]{16}\b",
    r"AIza[\w-]{30,}",
    r"ya29\.[\w.-]{20,}[\w-]",
    r"(npm|r8)_[A-Za-z0-9]{30,}",
    r"SG\.[\w-]{16,}\.[\w-]{16,}",
    r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+",
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[A-Za-z0-9+/=\s\\]+(-----END [A-Z ]{0,20}KEY-----)?",
]
KEY_NAME = (
    r"(api[-_ ]?key|secret[-_]?(access[-_]?)?key|client[-_]?secret|(access|auth|refresh)[-_]?token)"
)
_AFTER_KEY_NAME = r"""\\*['"]?\s{0,3}(?:[:=]|%3[ad])\s{0,3}\[?\\*['"]?"""
# An escape such as \n or %3D, in text that was not parsed, is no part of the next word.
_AFTER_ESCAPE = r"(?<=\\[nrt])|(?<=%[0-7][0-9a-fA-F])"
_START = rf"(?:(?<![\w-])|{_AFTER_ESCAPE})"
_CARD_GROUPS = "|".join(
    rf"[2-6]\d{{3}}{gap}(?:\d{{4}}{gap}\d{{4}}{gap}\d{{4}}|\d{{6}}{gap}\d{{4,5}})"
    for gap in (r"[ \xa0\u2009\u202f]{1,2}", r"\.", r" ?[\u2010-\u2015-] ?")
)


@dataclass(frozen=True)
class Finder:
    """Finds one kind of sensitive value."""

    kind: str
    pattern: re.Pattern[str]
    """Matches a value. If it has a group `value`, only that part is replaced."""
    hint: str
    """A quick pattern that is in any text that `pattern` could match, even if escaped as JSON."""
    canonical: Callable[[str], str | None] = str
    """Gives one spelling for all ways of writing a value, or None if the match is not one."""
    odds: Callable[[str], Odds] = lambda _: "sure"

    def find(
        self, text: str, label_elsewhere: Callable[[str], Label | None] = lambda value: None
    ) -> Iterator[tuple[int, int, str]]:
        """Yield the start, end and canonical spelling of each value that should be hidden.

        `label_elsewhere` gives what other texts call a value that may be an id.
        """
        for start, end, value in self.candidates(text):
            odds = self.odds(text[start:end])
            if odds != "sure":
                here = _label_of(text, start, end, self.kind)
                label = strongest_label(here, label_elsewhere(value))
                if label == "id" or (label is None and odds == "unlikely"):
                    continue
            yield start, end, value

    def candidates(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Yield each value of the right shape, whatever it is called."""
        position = 0
        while match := self.pattern.search(text, position):
            start, end = match.span("value" if "value" in self.pattern.groupindex else 0)
            found = text[start:end]
            value = self.canonical(found) if found and MARK_PREFIX not in found else None
            if value:
                yield start, end, value
            position = end if value else match.start() + 1


def _card_digits(text: str) -> str | None:
    digits = re.sub(r"\D", "", text)
    is_card = _ANY_NETWORK.fullmatch(digits) and with_check_digit(digits[:-1]) == digits
    return digits if is_card else None


def _card_odds(text: str) -> Odds:
    """Rate a card number. People group a card's digits, and systems seldom group an id's."""
    return "sure" if not text.isdecimal() else "likely" if _ISSUED.fullmatch(text) else "unlikely"


def _key_odds(text: str) -> Odds:
    """Rate a key. Shops also begin their SKUs with `sk-`."""
    longest = max(map(len, re.findall("[A-Za-z0-9]+", text)))
    if not text.startswith(("sk-", "sk_")) or longest >= 32:
        return "sure"
    if _VENDORS_SK.match(text):  # but `sk-ant-killer-spray-500ML` is words
        return "sure" if longest >= 10 else "likely"
    is_mixed = len(re.findall(r"[a-z]\d*[A-Z]", text)) > 1
    return "likely" if is_mixed or (longest >= 20 and not text[3:].isdecimal()) else "unlikely"


def _phone_digits(text: str) -> str | None:
    digits = re.sub(r"\D", "", text)
    return digits if 9 <= len(digits) <= 15 else None


def names_a_key(text: str) -> bool:
    """Return whether a text only refers to a key, as `ANTHROPIC_API_KEY` in code does."""
    return re.fullmatch(r"[a-z_.]*(key|token|secret)", text, re.IGNORECASE) is not None


def _if_random(text: str) -> str | None:
    looks_random = re.search(r"\d|[a-z][A-Z]|[A-Z]{8}", text)
    return text if looks_random and not names_a_key(text) else None


def _unless_slug(text: str) -> str | None:
    """Return a key, or None for a name of words and numbers, like `sk-2024-blue-large-0001`."""
    pieces = re.split("[-_]", text)
    is_slug = all(re.fullmatch(r"[a-z]{1,12}|v?\d{1,6}", piece) for piece in pieces)
    return None if is_slug else _if_random(text)


API_KEYS = [
    Finder(
        "key",
        re.compile(rf"{_START}(?:{'|'.join(_KEY_SHAPES)})", re.ASCII),
        r"[rs]k[-_][a-z0-9_-]{16}|(xai|pplx|tvly|glpat|lsv2|xox.)[-_]|whsec_|gh[pousr]_|github_pat|hf_"
        r"|(?-i:AKIA|ASIA|AIza|eyJ|SG\.)|private key|ya29\.|npm_|r8_",
        _unless_slug,
        _key_odds,
    ),
    Finder(
        "key",
        re.compile(
            rf"(?:(?:\b|{_AFTER_ESCAPE})bearer(?: |%20)|{KEY_NAME}{_AFTER_KEY_NAME}"
            rf"|authorization{_AFTER_KEY_NAME}basic )"
            r"(?P<value>[\w~+/=-][\w.~+/=-]{14,}[\w~+/=-])",
            re.IGNORECASE | re.ASCII,
        ),
        f"bearer|authorization|{KEY_NAME}",
        _if_random,
    ),
]


CARDS = Finder(
    "card",
    re.compile(
        # A word may label it, as in `card-4111…`. After a number or hex it is part of an id.
        rf"(?:(?<!\w)(?<!\d\.)(?<![0-9a-f]-)|(?<![A-Za-z0-9])[A-Za-z]+[-_]|{_AFTER_ESCAPE})"
        rf"(?P<value>[2-6]\d{{13,18}}|{_CARD_GROUPS})(?!\w|\.\d)",
        re.ASCII,
    ),
    _BARE_DIGITS_HINT + r"|[2-6][0-9]{3}(?:(?:[^0-9a-z]|u[0-9a-f]{4}){1,12}[0-9]{4,6}){2}",
    _card_digits,
    _card_odds,
)


EMAILS = Finder(
    "email",
    re.compile(
        # This skips a repository such as `git@github.com`, and an image such as `logo@2x.png`.
        r"(?<![\w.+%-])(?!git@)[\w.+%-]{1,64}@(?!\dx\.)[\w-]{1,63}(?:\.[\w-]{1,63}){0,5}"
        r"\.[^\W\d_]{2,24}"
    ),
    "@|u0040",
    str.lower,
)


PHONES = Finder(
    "phone",
    # A bare run of digits is far more often an id, so it needs a +, brackets or the usual groups.
    re.compile(
        r"(?<![\w+.-])(?:\+\d{1,3}[ .-]?(?:\(\d{1,4}\)[ .-]?)?\d{1,12}(?:[ .-]\d{2,8}){0,4}"
        r"|\(\d{2,4}\) ?\d{3,5}[ .-]?\d{4}|\d{2,3}[ .-]\d{3,5}[ .-]\d{4})(?![\w-])",
        re.ASCII,
    ),
    "[0-9]{2}",
    _phone_digits,
)


# Labels


def labels_in(text: str) -> Iterator[tuple[str, Label]]:
    """Yield each value in a text whose shape leaves doubt, with what the text calls it."""
    for match in _doubtful_values(text):
        is_number = match[0].isdecimal()
        if is_number and not _card_digits(match[0]):
            continue
        if label := _label_of(text, *match.span(), "card" if is_number else "key"):
            yield match[0], label


def _doubtful_values(text: str) -> Iterator[re.Match[str]]:
    """Search only the stretches that the quick hint allows. No such value holds a quote."""
    start, may_hold_one = 0, hint_matcher(_DOUBTFUL_HINT)
    if not may_hold_one(encodable(text)):
        return
    while start < len(text):
        end = text.find('"', start + _STRETCH) + 1 or len(text)
        if may_hold_one(encodable(text[start:end])):
            yield from _DOUBTFUL.finditer(text, start, end)
        start = end


def strongest_label(*labels: Label | None) -> Label | None:
    """Return the label that wins. A value that is called a secret anywhere is one."""
    order: tuple[Label, ...] = ("secret", "id", "near secret")
    return next((label for label in order if label in labels), None)


def _label_of(text: str, start: int, end: int, kind: str) -> Label | None:
    """Return what the surrounding words call the value between `start` and `end`.

    `kind` is what the value looks like: `card` or `key`. A field's name, a URL's path, a column in
    SQL and a noun in prose all stand just before their value, so one reading serves them all. A
    table's heading is read as a field's name.
    """
    before = _ESCAPE.sub(_unescaped, text[max(start - _BEFORE, 0) : start])
    if column := _column_of(text, start, end):
        before = f'"{column}": '
    label = [word for word in _label_in(before, end - start) if word not in _FILLER]
    noun = next((word for word in reversed(label) if word not in _IDS | _NUMBERED), "")
    secrets = _SECRETS[kind]
    if noun in secrets or (kind == "card" and _CJK_CARD.search(noun[-6:])):
        return "secret"
    is_field = bool(re.search(r"""(["']\s?:|=)[\s\["']*$""", before))
    near = re.split(r"\d{4}", before[-_NEAR:])[-1]
    details = _CARD_DETAILS.search(text, end, end + _AFTER) if kind == "card" else None
    is_near = not secrets.isdisjoint(words(near)) or details is not None
    if (
        _names_an_id(label, noun, is_field)
        or _CJK_ID.search(before[-12:])
        or _PREFIX.search(before[-7:])
    ):
        # A bare `id` beside a card's details is the card's, as is "the card on my order is …".
        is_specific = noun and (is_field or noun in _THINGS)
        is_the_cards = re.search(r"\b(is|was)\W*$|\b(for|on|of) \w+ \w+: $", near) or (
            details and not is_field and not text[end : details.start()].strip(" ,")
        )
        if not is_near or (is_specific and not is_the_cards):
            return "id"
    return "near secret" if is_near else None


def _column_of(text: str, start: int, end: int) -> str | None:
    """Return the heading above a value, if the value is a cell of a table."""
    before, after = text[max(start - _TABLE, 0) : start], text[end : end + _BEFORE]
    if columns := _COLUMNS.findall(before):  # JSON that names its columns once, above its rows
        before = f"{columns[-1]}\n{before.rpartition('[')[2]}".replace("\\", "")
        after = after.partition("]")[0].replace("\\", "")
    *above, left = before.split("\n")
    right = after.partition("\n")[0]
    for separator in "|\t,;":
        cells = f"{left}\0{right}".split(separator)
        place = left.count(separator)
        if (len(cells) > 1 or columns) and cells[place].strip(' "\r') == "\0":
            rows = (line.split(separator) for line in reversed(above))
            for row in takewhile(lambda row: len(row) == len(cells), rows):  # noqa: B023
                if heading := re.fullmatch(r'[ "]*([^\W\d][^\d"]{1,40}?)[ "\r]*', row[place]):
                    return heading[1]
    return None


def _names_an_id(label: list[str], noun: str, is_field: bool) -> bool:
    if not label or noun in _MAY_HOLD_A_CARD or (noun in ("for", "your") and not is_field):
        return False
    if label[-1] in _IDS or noun in _THINGS or (is_field and label[-2:-1] == ["id"]):
        return True
    if re.fullmatch(r"(bestell|auftrags|rechnungs|sendungs|artikel|order)(nummer|nr|id)", noun):
        return True
    return is_field and label[-1] in _NUMBERED and noun not in {"", *_MAY_NUMBER_A_CARD}


def _label_in(before: str, size: int) -> list[str]:
    """Return the last words before a value, skipping earlier items in a list of such values."""
    tokens = _TOKEN.findall(before)
    while tokens[-1:] == [","] or (tokens and tokens[-1].isdecimal() and len(tokens[-1]) == size):
        if tokens.pop() == "," and not (tokens and tokens[-1].isdecimal()):
            return []
    label: list[str] = []
    while tokens and tokens[-1].isalpha() and len(label) < 6:
        label[:0] = words(tokens.pop())
    return label


def _unescaped(match: re.Match[str]) -> str:
    if match[1]:
        return chr(int(match[1], 16))
    return "\n" if match[2] == "n" else " " * (match[0][-1] != "\\")
