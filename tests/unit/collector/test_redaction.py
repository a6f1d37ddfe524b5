"""Redaction keeps ids, hides cards and keys, and changes no verdict."""

import json
import random
import re

import pytest
from stdnum import luhn

from afterrun.collector.redaction import Redactor
from afterrun.project.settings import Redaction

VISA, MAESTRO = "4539148803436467", "560182736450918273"
LETTERS = "Zq8LmT3vXa9KpW2nRb7YcD4fHs6JgE1uNo5ViBtMwQxCkPyA"


def redacted(value):
    return Redactor(Redaction(), b"key").value(value)


def card_like(size, count=60):
    """Random numbers that all end in a card's check digit."""
    draw = random.Random(size)
    starts = (str(draw.randrange(2 * 10 ** (size - 2), 7 * 10 ** (size - 2))) for _ in range(count))
    return [start + luhn.calc_check_digit(start) for start in starts]


@pytest.mark.parametrize(
    "written",
    [
        *('{"order_id": N}', '{"id": "N"}', '{"parcelNumber": "N"}', '{"ids": [N, N, "N"]}'),
        *('{"paid_with": "card", "customer_id": N}', "{'imei': 'N'}", "GET /v2/invoices/N"),
        *("select * from t where ref = N", "- **Tracking number:** N", "tweet_ids:\n- N\n- N"),
        *("Refund order #N to my card.", "O número do pedido é N", "Bestellnummer N", "订单号N"),
        *(
            "status,order_id\nlate,7\nsent,N",
            "| Ticket | State |\n|--|--|\n| N | open |",
            "inv. AB-N",
        ),
        '{"columns": ["total", "order_id"], "rows": [[3, 7], [4, N]]}',
    ],
)
@pytest.mark.parametrize("size", [15, 16, 18, 19])
def test_a_number_that_is_called_an_id_is_kept(written, size):
    for number in card_like(size):
        text = re.sub("N(?![a-z])", number, written)
        assert redacted(text) == text and redacted(json.dumps([text])) == json.dumps([text])


@pytest.mark.parametrize(
    "written",
    [
        *("N", '{"message": "N"}', '{"number": N}', '{"account_number": "N"}', '{"note": "N"}'),
        *('{"card": {"id": "N"}}', '{"id": "N", "cvv": "123"}', '{"payment_method_id": "N"}'),
        *("Pay the order with N", "The card on my order is N", "Thanks for the order. N"),
        *("About my order\nN", "order 1234, N", "For your reference: N", "meu cartão é N"),
        *("card for this order: N", "order N 12/28 cvv 123", "order_id,card\n7,N", "CC-N"),
    ],
)
def test_a_card_is_hidden_unless_it_is_called_an_id(written):
    text = written.replace("N", VISA)
    assert VISA not in redacted(text) + redacted(json.dumps([text]))


def test_a_number_outside_the_usual_ranges_is_a_card_only_where_it_is_called_one():
    assert luhn.is_valid(MAESTRO) and redacted(f"It is {MAESTRO}") == f"It is {MAESTRO}"
    for text in (f"My Maestro: {MAESTRO}", f"{MAESTRO} exp 04/29", f'{{"pan": {MAESTRO}}}'):
        assert MAESTRO not in redacted(text)


def test_a_label_holds_for_the_bare_number_elsewhere():
    redactor, bare = Redactor(Redaction(), b"key"), f"It is {VISA}."
    assert redactor.value([bare, {"order_id": VISA}])[0] == bare == redactor.value(bare)
    assert VISA not in str(redactor.value([bare, {"order_id": VISA, "card": VISA}]))


@pytest.mark.parametrize(
    "sku",
    [
        *("sk-TSHIRT-RED-XL-2024", "sk-8f3a9c2e1b7d4f60", "sk-12345678901234567890"),
        *("sk-airmax90-blk-eu42-w", "sk_A1B2C3D4E5F6G7H8", "sk-test-kit-covid19-25pk"),
        *({"sku": "sk-9F8E7D6C5B4A39281706F5E4"}, {"product_id": "sk-BlueWidgetXL-2024a"}),
        {"sku": "sk-ant-killer-spray-500ML-3pack"},
    ],
)
def test_a_sku_is_no_key(sku):
    assert redacted(sku) == sku


@pytest.mark.parametrize(
    "key",
    [
        *(f"sk-{LETTERS}", f"sk-proj-{LETTERS[:9]}_{LETTERS[:20]}", f"sk_live_{LETTERS[:24]}"),
        *("sk-" + "0f3a" * 8, "sk-or-v1-" + "9c1e" * 16, f"sk-{LETTERS[:10]}-{LETTERS[10:21]}"),
        "sk-lf-1b2c3d4e-5f60-4a7b-8c9d-0e1f2a3b4c5d",
    ],
)
def test_a_key_in_a_providers_format_is_hidden(key):
    assert redacted(f"use {key}").startswith("use redacted-key-")


def test_a_short_key_is_hidden_where_it_is_called_one():
    assert "A1B2" not in str(redacted(["my key is sk-A1B2C3D4E5F6G7H8", "sk-A1B2C3D4E5F6G7H8"]))


def test_an_id_that_was_taken_for_a_card_can_still_be_asked_for():
    redactor = Redactor(Redaction(), b"key")
    assert redactor.value(f"card {MAESTRO}").removeprefix("card ") in redactor.spellings(MAESTRO)
