"""What counts as the same value, the same words and the same number."""

from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterrun.graders.comparison import Comparison
from afterrun.graders.tokens import numbers_in, possible_numbers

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
        (".5", 0.5),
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
        ("return a+b", "return a + b"),
        ("print( 'hi' )\r\n", 'print("hi")'),
        ("def f():\n    return 1\n", "  def f():  \n\n      return 1"),
        ("select * from users where id=1", "SELECT *\nFROM users WHERE id = 1;"),
        ("git  status ", "git status"),
        ('{"a": 1, "b": [2]}', '{"b":[2],"a":1}'),
        ("HTTPS://Example.com/", "https://example.com"),
        ("See docs/setup.md.", "see docs/setup.md"),
        ("Rua A, 200 - apto 5, Campinas/SP", "rua a 200 / apto. 5 - campinas - sp"),
        ("c/o Ana, Apt #4B, 12 Main St.", "C/O ana apt 4b 12 main st"),
        ("Hauptstr. 5, 80331 München", "hauptstr 5 80331 munchen"),
        ("Av.Brasil, s/n", "Av. Brasil S/N"),
        ("Smith & Sons (UK)", "smith & sons UK"),
        ("No longer needed.", "no longer needed"),
        ("Select a seat from the map", "select a seat from the map."),
        ("Your item(s) will ship today; thanks!", "your items will ship today, thanks"),
        ("in_progress", "In progress"),
        ("iPhone15 Pro", "iphone 15 pro"),
        ("2026/3/1 9:30", "2026-03-01 09:30"),
        ("01.03.2026", "1/3/2026"),
        ("123.456.789-09", "12345678909"),
        ("5 EUR", "€5"),
        ("USD 5", "5 dollars"),
        ("-$5", "-5 USD"),
        ("12.50 kg", "12.5 KG"),
        ("10 mb", "10 MB"),
        ("19.90", 19.9),
        ("10%", 10),
        ("1,234", 1234),
        ("R$ 1.234", 1234),
        ("n ≥ 5", "n >= 5"),
        ('"Room 5"', "room 5"),
        ({"price": "19.90"}, {"price": "19.9"}),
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
        (".5", "5"),
        ("-created_at", "created_at"),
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
        ("price - tax", "price / tax"),
        ("price * qty", "price qty"),
        ("count - 1", "count + 1"),
        ("i++", "i--"),
        ("x = 1", "x == 1"),
        ("a && b", "a || b"),
        ("(a + b) * c", "a + b * c"),
        ("f(a, b)", "f(ab)"),
        ("items[0]", "items(0)"),
        ("!ready", "ready"),
        ("n ≠ 5", "n = 5"),
        ("total = Total()", "total = total()"),
        ("print('a b')", "print('a  b')"),
        ("if x:\n    a()\n    b()", "if x:\n    a()\nb()"),
        ("a:\n  b: 1\n  c: 2", "a:\n  b: 1\nc: 2"),
        ("select * from t where n = 'Ana'", "select * from t where n = 'ana'"),
        ("rm -r out/tmp", "rm -r out /tmp"),
        ("rm *.log", "rm * .log"),
        ("ls -r", "ls -R"),
        ("git branch -d x", "git branch -D x"),
        ("tee > out", "tee >> out"),
        ("0 * * * *", "* 0 * * *"),
        (r"^\d+$", r"^\D+$"),
        ("../data", "./data"),
        ("/etc/hosts", "etc/hosts"),
        (".env", "env"),
        ("README.md", "readme.md"),
        ("a_b.py", "a/b.py"),
        ("feature/login", "feature-login"),
        (r"C:\tmp\a", r"C:\tmpa"),
        ("Please delete ./out when you are done.", "Please delete /out when you are done."),
        ("https://x.io/a?b=1", "https://x.io/a/b/1"),
        ("https://x.io/Ab", "https://x.io/ab"),
        ("my-bank.com", "mybank.com"),
        ("getUser", "getuser"),
        ("_id", "id"),
        ("aB3xK9q", "ab3xk9q"),
        ("#general", "@general"),
        ("3.10", "3.1"),
        ("Node 18.20", "Node 18.2"),
        ("v2.10", "v2.1"),
        ("10.1.1.1", "10.11.1"),
        ("1.2.3", "1-2-3"),
        ("1/2", "1-2"),
        ("10-20", "1020"),
        ("1/1/2026", "11/2026"),
        ("03/04/2026", "2026-03-04"),
        ("A-007", "A-7"),
        (2**63, 2**63 + 1),
        (str(2**63 + 1), float(2**63)),
        ("1.234", 1234),
        ("1,500", 1.5),
        ("1,234", "1.234"),
        ("€1.234", "€1,234"),
        ("R$ 5", "$5"),
        ("$5", "5 EUR"),
        ("$5 CAD", "$5 USD"),
        ("₩500", "₽500"),
        ("50 cents", "50"),
        ("10%", "10"),
        ("($5.00)", "$5.00"),
        ("5 mW", "5 MW"),
        ("100 Mb", "100 MB"),
        ("6'", '6"'),
        ("O-", "O"),
        ("C", "C++"),
        ({"version": "3.10"}, {"version": 3.1}),
        ({"password": "Secret1"}, {"password": "secret1"}),
        ({"path": "src/App"}, {"path": "src/app"}),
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
        ("서울", "수도는 서울입니다", True),
        ("paid", "It is unpaid.", False),
        ("refundable", "It is non-refundable.", False),
        ("20", "Av. Brasil, 200", False),
        ("5", "It costs 5.99", False),
        ("50", "It costs $50.", True),
        ("R$", "Custa R$ 50.", True),
        ("$50", "It costs €50.", False),
        ("50%", "You get $50.", False),
        ("you can", "You can't return it.", False),
        ("ana@x.io", "Write to Ana@x.io.", True),
        ("ana@x.io", "Write to jo.ana@x.io.", False),
        ("3.1", "You need Python 3.10.", False),
        ("2.10", "Actualiza a la versión 2.1.", False),
        ("1.2.3", "It is 1.2.3.4", False),
        ("12.5", "The total is 12.50.", True),
        ("12.5", "That makes 12.50 euros.", True),
        ("12.5", "That makes 12.50.", None),
        ("1234", "The parcel weighs 1.234 kg.", False),
        ("1234", "São 1.234 pedidos.", True),
        ("50", "You get 50% off.", True),
        ("$50", "We have 50 items.", False),
        ("$50", "It costs 50 EUR.", False),
        ("$50", "Total: 50.00", True),
        ("EUR", "It costs 50 EUR.", True),
        ("total 5", "| **Total** | 5 |", True),
        ("C", "Write it in C++.", False),
        ("C#", "Write it in c#.", True),
        ("a + b", "Use `a+b` here.", True),
        ("a + b", "Use `a - b` here.", False),
        ("price - tax", "It is price / tax.", False),
        ("rm -rf", "Run `rm -rf out`.", True),
        ("./build", "Look in ../build.", False),
        ("./build", "Look in **./build**.", True),
        ("config.yaml", "Edit app/config.yaml.", True),
        ("config.yaml", "Edit config.yaml.bak", False),
        ("example.com", "See [this](https://www.Example.com/a).", True),
        ("example.com", "See example.com.evil.io", False),
        ("password", "Use password=abc", True),
        ("if x:\n  go()", "```\ndef f():\n  if x:\n    go()\n```", True),
        ("if x:\n  go()", "```\nif x:\ngo()\n```", False),
    ],
)
def test_words_are_found_whole(wanted, text, found):
    assert FORGIVING.occurs(wanted, text) is found


def test_ids_and_dates_hold_no_amounts():
    text = "Order A-100 (#W23) of 2026-03-01, at 10:30, costs $1,234.50, or -3 and 7%."
    assert list(dict(numbers_in(text))) == ["1,234.50", "-3", "7"]


@pytest.mark.parametrize("text", ["Total:100", "总共100元", "USD100", "It is _100_."])
def test_an_amount_needs_no_space_before_it(text):
    assert list(dict(numbers_in(text))) == ["100"]


@given(st.integers(-(10**12), 10**12), st.sampled_from([",.", ".,", " ,", "'.", "\u00a0,"]))
def test_an_amount_is_read_in_any_locale(cents, marks):
    amount = Decimal(cents) / 100
    written = f"{amount:,.2f}".translate(str.maketrans(",.", marks))
    assert possible_numbers(written) == {amount}
    assert list(numbers_in(f"It comes to {written}.")) == [(written, {amount})]


VALUES = st.text("aÁb 10,.-+$@é") | st.text() | st.integers() | st.floats(-1e30, 1e30)


@given(VALUES, VALUES)
def test_equality_is_reflexive_and_symmetric(one, other):
    assert FORGIVING.equal(one, one) and FORGIVING.is_near(one, one)
    assert FORGIVING.equal(one, other) == FORGIVING.equal(other, one)


NAMES = st.sampled_from(["a", "n", "price", "total_due", "row.count"])
OPERATORS = st.sampled_from(["+", "-", "*", "/", "%", "<", ">", "<=", "==", "!=", "&", "|", "**"])


@given(NAMES, OPERATORS, OPERATORS, NAMES, st.sampled_from(["{}", "return {}", "y = {}", "f({})"]))
def test_an_operator_always_counts(left, one, other, right, around):
    texts = [around.format(f"{left} {sign} {right}") for sign in (one, other)]
    assert FORGIVING.equal(*texts) == (one == other)
    assert FORGIVING.occurs(texts[0], f"I wrote `{texts[1]}` there.") == (one == other)


VERSIONS = st.lists(st.sampled_from("1 2 10 11 20 100".split()), min_size=2, max_size=4).map(
    ".".join
)


@given(VERSIONS, VERSIONS)
def test_a_version_is_only_itself(one, other):
    assert FORGIVING.equal(one, other) == (one == other)
    assert FORGIVING.occurs(one, f"You need version {other} for it.") == (one == other)


PATHS = st.builds(
    lambda start, parts: start + "/".join(parts),
    st.sampled_from(["/", "./", "../", "~/"]),
    st.lists(st.sampled_from(["a", "A", "b", "ab", "a.b", "a-b", "a_b"]), min_size=1, max_size=3),
)


@given(PATHS, PATHS)
def test_a_path_is_only_itself(one, other):
    assert FORGIVING.equal(f"Saved to {one}.", f"saved to {other}") == (one == other)


@given(
    st.lists(st.sampled_from(["Rua", "São", "João", "200", "Apto", "Straße", "7"]), min_size=1),
    st.randoms(use_true_random=False),
)
def test_an_address_may_be_written_in_any_case_and_punctuation(parts, random):
    def written():
        case = random.choice([str.upper, str.lower, str.title])
        return random.choice([", ", "  ", " - ", ". ", "\n"]).join(map(case, parts))

    assert FORGIVING.equal(written(), written())


@given(st.lists(VALUES, max_size=5), st.randoms(use_true_random=False))
def test_any_order_forgives_the_order_and_nothing_else(items, random):
    unordered, shuffled = Comparison(exact=True, any_order=True), random.sample(items, len(items))
    assert unordered.equal(items, shuffled)
    assert not unordered.equal([*items, "one", "one", None], [*shuffled, "one", None, None])
