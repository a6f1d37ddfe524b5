"""What `promote` replaces, and what it leaves alone."""

import re

import pytest

from afterrun.project.settings import Project
from afterrun.replay.promote.anonymise.anonymiser import Anonymiser
from afterrun.replay.promote.privacy import anonymise_task
from afterrun.replay.simulators.records.rules import Rules


def anonymised(data, *fields, keys=()):
    return Anonymiser(b"key", fields, [], data, {*keys}, {"Street"}).value(data)


@pytest.mark.parametrize(
    ("field", "value", "said"),
    [
        ("last_name", "Li", "Li"),
        ("last_name", "Li", "li_"),
        ("name", "João McDonald", "JOAO"),
        ("name", "João McDonald", "mcdonald"),
        ("name", "ana lima", "Ana"),
        ("address", "12 Market Street", "market street"),
        ("cpf", "123.456.789-09", "12345678909"),
        ("dob", "1990-04-12", "12/04/1990"),
        ("dob", "1990-04-12", "April 12, 1990"),
        ("phones", ["4155550199"], "555 0199"),
        ("phone", 4155550199, "14155550199"),
        ("email", "ana@gmail", "ana@gmail"),
        ("email", "ana@gmail.com", "?to=ana%40gmail.com"),
    ],
)
def test_a_value_is_replaced_in_its_other_spellings(field, value, said):
    made = anonymised({field: value, "text": f"it is {said} now"}, "name", "address", "cpf", "dob")
    [spelled] = re.fullmatch("it is (.*) now", made["text"]).groups()
    assert made[field] != value and spelled != said


def test_spellings_of_one_value_get_spellings_of_one_stand_in():
    data = {"name": "Maria Li", "cpf": "123.456.789-09", "text": "MARIA, maria_li_7, 12345678909"}
    made = anonymised(data, "name", "cpf")
    first, last = made["name"].split()
    digits = re.sub(r"\D", "", made["cpf"])
    assert made["text"] == f"{first.upper()}, {first.lower()}_{last.lower()}_7, {digits}"
    assert not digits.startswith("123")


def test_a_name_is_found_where_no_space_sets_it_apart():
    made = anonymised({"name": "王小明", "text": "我是王小明。"}, "name")
    assert made["text"] == f"我是{made['name']}。" and re.fullmatch("[^王小明a-z]{3}", made["name"])


def test_a_named_field_is_found_in_a_repr_and_by_its_parent():
    made = anonymised(["User(name='Ana Reis')", {"home": {"zip": "19122"}}], "name", "home.zip")
    assert not re.search("Ana|Reis|19122", str(made))


def test_all_of_a_named_text_goes_even_beside_an_email():
    note = anonymised({"note": "diabetic, tell ana@gmail.com today"}, "note")["note"]
    assert re.fullmatch(r"\w{8}, \w{4} \w+@\w+\.example\.com \w{5}", note)
    assert not re.search("diabetic|tell|today", note)


def test_what_only_resembles_a_personal_value_stays():
    person = {
        "first_name": "Mia",
        "pet_name": "Ada",
        "last_name": "Brown",
        "zip": 1310,
        "phone": "(415) 555-2671",
    }
    person |= {"address": "1 Market Street", "note": "The customer is unwell today"}
    others = {
        "color": "brown",
        "origin": "MIA",
        "quantity": 1310,
        "created": 1755552671,
        "is_mobile": "yes",
        "Street": None,
        "trace": "00ada1f0-1310-4000-8000-00000000ada0",
        "text": "The brown one costs 1310.50 on the market.",
    }
    made = anonymised([person, others], "name", "zip", "address", "note")
    assert made[1] == others
    assert all(made[0][field] != value for field, value in person.items())


def test_no_two_values_share_a_stand_in():
    made = anonymised([{"pin": pin} for pin in range(100, 400)], "pin")
    assert len({record["pin"] for record in made}) == 300


def test_a_number_that_refers_to_a_record_follows_its_key():
    made = anonymised({"member": 4711, "owner": 4711}, "member", keys=["4711"])
    assert made["owner"] == made["member"] != 4711


def test_a_table_that_is_named_after_a_customer_is_renamed_in_paths_too(tmp_path):
    document = {
        "seeds": {"mail": {"ana@gmail.com": {"1": {"read": False}}}},
        "graders": [{"state": {"path": ["ana@gmail.com", "1", "read"], "equals": True}}],
        "recorded": {},
        "harness": {"tools": []},
    }
    made = anonymise_task(document, Project(tmp_path), Rules(), []).document
    assert "gmail" not in str(made)
    assert made["graders"][0]["state"]["path"] == [*made["seeds"]["mail"], "1", "read"]
