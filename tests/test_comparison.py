"""What counts as the same value, the same words and the same number."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterrun.graders.comparison import Comparison
from afterrun.graders.numbers import numbers_in, readings

FORGIVING = Comparison(synonyms=[["Av.", "Avenida"], ["NYC", "New York City"]])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Av. Brasil, 200", "  AVENIDA   brasil 200."),
        ("São João", "Sao Joa\u0303o"),
        ("Straße", "STRASSE"),
        ("O'Brien-Smith", "OBrien Smith"),
        ("New York City!", "nyc"),
        ("A-100", "a100"),
        ("Łódź", "Lodz"),
        ("don't", "dont"),
        ("(11) 91234-5678", "11 912345678"),
        ("US$ 5", "$5.00"),
        ("pay 5 €", "Pay €5"),
        ("1e-7", 0.0000001),
        ("01310-100", "01310100"),
        ("96.12", 96.124991),
        ("$1,234.50", 1234.5),
        ("1.234,50 €", "1234.5"),
        ("1 234", 1234),
        ("1,00,000", 100000),
        ("\u22125", -5),
        (0.1 + 0.2, 0.3),
        ("Total: 1,500.00", "total 1500"),
        ("True", True),
        ("Ana@X.io", "ana@x.io"),
        ({"city": "FARO", "n": ["7"]}, {"n": [7], "city": "Faro"}),
    ],
)
def test_valid_variation_is_forgiven_unless_exact(one, other):
    assert FORGIVING.equal(one, other) and FORGIVING.equal(other, one)
    assert not Comparison(exact=True).equal(one, other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Av. Brasil, 200", "Av. Brasil, 2000"),
        ("Rua 1, 23", "Rua 123"),
        ("Rua 12, 3", "Rua 1, 23"),
        ("1.5", "15"),
        ("-5", 5),
        ("balance -5", "balance 5"),
        ("96", 96.12),
        ("96.13", 96.124991),
        (0.004, 0),
        ("1000001", 1000000),
        ("12345678901234567890123456789012", "12345678901234567890123456789013"),
        ("$5", "€5"),
        ("R$ 5", "US$ 5"),
        ("10% off", "$10 off"),
        ("\u20135", 5),
        ("a1e2", "a100"),
        ("10²", "102"),
        ("10.10.10.110", "10.10.101.10"),
        ("100.50", "100-50"),
        ("2026-01-01T10:00-03:00", "2026-01-01T10:00+03:00"),
        ("n >= 5", "n > 5"),
        ("Send to a.b@x.io", "Send to ab@x.io"),
        ("01234", 1234),
        ("1/11/2026", "11/1/2026"),
        ("1.10.2", "1.1.02"),
        ("a.b@x.io", "ab@x.io"),
        ("A+", "A-"),
        ("C++", "C#"),
        ("< 5", "> 5"),
        ("काम", "कम"),
        ("が", "か"),
        ("", None),
        ("null", None),
        ("?", "!"),
        (1, True),
        (["a", "b"], ["b", "a"]),
    ],
)
def test_a_different_value_stays_different(one, other):
    assert not FORGIVING.equal(one, other) and not FORGIVING.equal(other, one)


@pytest.mark.parametrize(
    ("wanted", "text", "found"),
    [
        ("av brasil 200", "Vai para a Avenida Brasil, 200.", True),
        ("96.124991", "That is $96.12.", True),
        ("e-mail", "Check your Email", True),
        ("配送", "明日配送します", True),
        ("paid", "It is unpaid.", False),
        ("20", "Av. Brasil, 200", False),
        ("5", "It costs 5.99", False),
        ("50", "It costs $50.", True),
        ("R$", "Custa R$ 50.", True),
        ("$50", "It costs €50.", False),
        ("50%", "You get $50.", False),
        ("you can", "You can't return it.", False),
        ("ana@x.io", "Write to Ana@x.io.", True),
        ("ana@x.io", "Write to jo.ana@x.io.", False),
    ],
)
def test_words_are_found_whole(wanted, text, found):
    assert FORGIVING.occurs(wanted, text) is found


def test_ids_and_dates_hold_no_amounts():
    text = "Order A-100 (#W23) of 2026-03-01, at 10:30, costs $1,234.50, or -3 and 7%."
    assert list(numbers_in(text)) == ["1,234.50", "-3", "7"]


@pytest.mark.parametrize("text", ["Total:100", "总共100元", "USD100", "It is _100_."])
def test_an_amount_needs_no_space_before_it(text):
    assert list(numbers_in(text)) == ["100"]


@given(st.integers(-(10**12), 10**12), st.sampled_from([",.", ".,", " ,", "'.", "\u00a0,"]))
def test_an_amount_is_read_in_any_locale(cents, marks):
    amount = Decimal(cents) / 100
    written = f"{amount:,.2f}".translate(str.maketrans(",.", marks))
    assert readings(written) == {amount}
    assert list(numbers_in(f"It comes to {written}.")) == [written]


VALUES = st.text("aÁb 10,.-+$@é") | st.text() | st.integers() | st.floats(-1e30, 1e30)


@given(VALUES, VALUES)
def test_equality_is_reflexive_and_symmetric(one, other):
    assert FORGIVING.equal(one, one) and FORGIVING.is_near(one, one)
    assert FORGIVING.equal(one, other) == FORGIVING.equal(other, one)
