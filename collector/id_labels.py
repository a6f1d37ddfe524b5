"""Tells an id from a card or a key of the same shape, by the words that label it.

A field's name, a URL's path, a column in SQL and a noun in prose all stand just before their
value, so one reading of that text serves them all. A table's heading is read as a field's name.
"""

import re
from itertools import takewhile
from typing import Literal

from afterrun.model.naming import word_set, words

Label = Literal["secret", "id", "near secret"]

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
# Such a number is often the card's own.
_MAY_HOLD_A_CARD = word_set("method instrument source wallet funding")
_MAY_NUMBER_A_CARD = word_set("account acct payment billing primary full long new my the your")
_ESCAPE = re.compile(r"\\+(?:u([0-9a-f]{4})|([nrt]))?|%[0-7][0-9A-F]")
_TOKEN = re.compile(r"[^\W\d_]+|\d+|[.!?;}\]](?!\w)|,|(?<=[^\W\d])\n")
_COLUMNS = re.compile(r'columns\\*": ?\[([^\[\]{}\n]{1,2000})\], ?\\*"(?:rows|data)')
_PREFIX = re.compile(r"\b[A-Z]{2,5}-$")
_CARD_DETAILS = re.compile(r"(?i)cv[vc]|exp(iry|iration|_?month|\W)|(?<![\d/])[01]\d/\d\d(?![\d/])")


def label_of(text: str, start: int, end: int, kind: str) -> Label | None:
    """`kind` is what the value between `start` and `end` looks like: `card` or `key`."""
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
    """The heading above a value that is a cell of a table."""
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
    """The last words before a value, past the earlier items of a list of such values."""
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
