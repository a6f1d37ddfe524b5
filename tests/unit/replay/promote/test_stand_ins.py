"""What `promote` replaces with no settings, and what it puts in its place."""

import json
import random
import re
from datetime import date

import pytest
from stdnum import iban
from stdnum.br import cpf
from stdnum.es import dni
from stdnum.it import codicefiscale
from stdnum.us import ssn

from afterrun.replay.promote.anonymise.anonymiser import Anonymiser, stand_ins_of_id
from afterrun.replay.promote.anonymise.fields import Sourced
from afterrun.replay.promote.anonymise.names import lexicon

TODAY = date(2026, 6, 15)


def anonymised(data, key=b"key"):
    return Anonymiser(key, [], [], data, today=TODAY).value(data)


@pytest.mark.parametrize(
    ("data", "personal"),
    [
        ({"Kunde": {"Name": "Zorbek Quill", "Straße": "Lindenweg 14"}}, "Zorbek Quill Linden 14"),
        ({"name": "Zorbek Quill", "email": "z@x.io", "zipCode": 40213}, "Zorbek Quill 40213"),
        ({"patient": {"name": {"given": ["Zorbek"], "family": "Quill"}}}, "Zorbek Quill"),
        ({"accountHolder": "Zorbek Quill", "taxId": 536904399}, "Zorbek Quill 536904399"),
        ({"to": {"address": {"line1": "Kestrel Row", "number": 71}}}, "Kestrel 71"),
        ({"фамилия": "Петров", "姓名": "王小明", "地址": "建国路88号"}, "Петров 王小明 建国路"),
        ({"columns": ["surname", "dob"], "rows": [["Quill", "1970-01-31"]]}, "Quill 01-31"),
        ("| Name | Born |\n|---|---|\n| Zorbek Quill | 31.01.1970 |", "Zorbek Quill 31.01"),
        ("## Patient\n- **Name:** Zorbek Quill\n- **Address:** 9 Kestrel", "Zorbek Quill Kestrel"),
        ("- email: z@x.io\n  name: Zorbek Quill\n", "Zorbek Quill"),
        ("id,last_name\n1,Quill\n", "Quill"),
        ("INSERT INTO users (id, name) VALUES (1, 'Zorbek Quill')", "Zorbek Quill"),
        ("select 1 from t where last_name like '%Quill%'", "Quill"),
        ("[(1, 'Maria Garcia', '12 Oak Avenue', '536-90-4399')]", "Maria Garcia Oak 4399"),
        ("GET /people?first_name=Jo%C3%A3o&last_name=Quill", "Jo%C3%A3o Quill"),
        ("<FirstName>Zorbek</FirstName><BirthDate>19700131</BirthDate>", "Zorbek 19700131"),
        ('body: "Plans\\nEmma Johnson\'s trip"', "Emma Johnson"),
        ("my name is zorbek quill and i live at 12 elm street", "zorbek quill elm"),
        ("Tell my brother Zorbek Quill, or Dr. Okonkwo, or Sarah.", "Zorbek Quill Okonkwo Sarah"),
        ("I was born on 3 March 1985, and my SSN is 536 90 4399.", "3_March 4399"),
        ("I live at 763 Kestrel, Suite 135, Dover, DE 19901.", "763 Kestrel 135 19901"),
        ("Ich heiße Jörn Quill, geboren am 3. Mai 1985, Hauptstraße 12", "Jörn Quill 3._Mai Haupt"),
        ("Me chamo Zuleide, CPF 123.456.789-09, Rua das Acácias, 10", "Zuleide 456.789 Acácias"),
        ("Je m'appelle Zoé Quill, 12 rue de la Paix, 75002 Paris", "Zoé Quill Paix 75002"),
        ("pay nl91 abna 0417 1643 00 or UK12345678901234567890", "1643 5678901234"),
        ({"id": 7, "name": "Zorbek Vantol", "tier": "gold"}, "Zorbek Vantol"),
        ({"name": "Zorbek Vantol", "shipping_address": "9 Kestrel Row", "price": 3}, "Zorbek"),
        ({"dob": {"year": 1984, "month": 3, "day": 27}, "born": 447465600}, "27 447465600"),
        ("User(name='Zorbek Vantol', dob=datetime.date(1984, 3, 27))", "Zorbek Vantol 27"),
        (" id  name          dob\n 1   Zorbek Quill  1984-03-27", "Zorbek Quill 03-27"),
        (["Your name and date of birth?", "Zorbek Vantol, 27 March 1984"], "Zorbek Vantol 27"),
        ("Send 50 to Zorbek Vantol and Nguyen Van Minh.", "Zorbek Vantol Nguyen Minh"),
        ({"user_id": "mia_li_3668", "said": "Thank you, Mia."}, "mia_ _li_ Mia"),
        ({"balances": {"John Smith": 4, "536-90-4399": 2}}, "John Smith 4399"),
        (
            [{"label": "Date of birth", "value": "1977-08-25"}, {"SSN__c": "536904399"}],
            "08-25 4399",
        ),
        ({"telecom": [{"system": "phone", "value": "6175550188"}]}, "5550188"),
        ({"passenger": {"name": "QUILL/ZORBEK MR", "dob": "27MAR82"}}, "QUILL ZORBEK 27MAR"),
        ({"given": "Zorbek", "surname": "Quill", "next": "Vantol Quill"}, "Zorbek Vantol"),
        ({"landlord": "Zorbek Vantol", "bank": {"account": "43918265"}}, "Zorbek 43918265"),
        ({"from": "Zorbek Vantol <zv@x.io>", "body": "Hi Ruaridh, see"}, "Zorbek Vantol Ruaridh"),
        (["Your full name? And your SSN?", "Zorbek Vantol", "536904399"], "Zorbek Vantol 4399"),
        ("hi its dana whitlock, my husband greg pays", "dana whitlock greg"),
        ({"last_name": "Кузнецова", "said": "для Кузнецовой"}, "Кузнецов"),
        ({"full_name": "山田太郎", "said": "山田様"}, "山田"),
        ({"full_name": "राजेश शर्मा", "said": "धन्यवाद राजेश जी"}, "राजेश शर्मा"),
        ("Via dei Condotti 22, C/ Gran Vía 45, ABCPS1234K", "Condotti Gran ABCPS"),
    ],
)
def test_a_personal_value_is_found(data, personal):
    before, after = (json.dumps(one, ensure_ascii=False) for one in (data, anonymised(data)))
    words = [word if word in before else word.replace("_", " ") for word in personal.split()]
    assert all(word in before for word in words)
    assert [word for word in words if word in after] == []


@pytest.mark.parametrize(
    "data",
    [
        {"name": "Ralph Lauren Polo", "price": 80, "said": "I want the Ralph Lauren one"},
        [{"name": "Desk Lamp"}, {"name": "Morgan Sofa"}, {"name": "Wireless Earbuds"}],
        "This is Amazon Prime. Ship it with Federal Express to Buenos Aires.",
        {"parent": {"name": "src"}, "driver": {"name": "Postgres"}, "user": {"name": "root"}},
        {"product": {"name": "Emma Mattress"}},
        {"name": "Cedar Foods", "entityType": "company"},
        {"hotel": {"name": "Le Marais", "address": "12 Rue de Rivoli"}},
        {"ip_address": "10.0.0.1", "full_name": "octo/hello", "owner": "platform team"},
        {"passport_expiry": "2031-04-02", "birth_place": "Lyon", "created": "1985-03-03"},
        {"order_id": 4539148803436467, "said": "It is 4539148803436467."},
        "Fly from Austin to Los Angeles via Charlotte on May 20, 2024.",
        "Mark as read. Max Retries, 2 Hard Drive, Customer Service, Guest List. Hi Team.",
        "- name: build\n  run: make\n\nAddress: please confirm it",
        "interface U {\n  firstName: string;\n}\nu = { firstName: form.firstName, a: 1 }",
        'labels = { firstName: "First name", lastName: "Last Name" }; last_name = Column',
        "git clone git@github.com:acme/api.git; cp logo@2x.png out",
        {"name": "apollo", "address": "10.0.4.17:8443"},
        "<Insured><Dob>?</Dob></Insured><Product><Name>Home Secure</Name></Product>",
        {"books": [{"title": "Jane Eyre"}], "dishes": [{"name": "Bloody Mary"}]},
    ],
)
def test_what_is_not_personal_stays(data):
    assert anonymised(data) == data


def test_a_name_that_is_also_a_word_is_replaced_only_as_a_name():
    person = {"first_name": "Will", "last_name": "Brown", "street": "Apple Street 1"}
    bought = {"name": "Brown Leather Wallet", "price": 9, "color": "brown"}
    said = "Will you send the Brown Leather Wallet to the Apple Store? I will pay. {} {}, {}_{}_7"
    made = anonymised([person, bought, said.format("Will", "BROWN", "will", "brown")])
    first, last = made[0]["first_name"], made[0]["last_name"]
    assert made[1:] == [bought, said.format(first, last.upper(), first.lower(), last.lower())]
    assert lexicon().is_name(first.lower()) and lexicon().is_name(last.lower())
    assert {first, last}.isdisjoint(["Will", "Brown"]) and "Apple" not in made[0]["street"]


def test_a_birthday_is_one_other_day_in_every_spelling_and_keeps_the_age():
    forms = ["{0}", "{0.day} {0:%B %Y}", "{0:%b} {0.day}, {0.year}", "{0:%d/%m/%Y}", "{0:%m/%d/%y}"]
    draw = random.Random(0)
    for _ in range(40):
        born = date(draw.randrange(1940, 2020), draw.choice([3, 4, 10, 11]), draw.randrange(1, 29))
        made = anonymised({"dob": str(born), "said": [form.format(born) for form in forms]})
        other = date.fromisoformat(made["dob"])
        assert other != born and made["said"] == [form.format(other) for form in forms]
        ages = [TODAY.year - d.year - ((d.month, d.day) > (6, 15)) for d in (born, other)]
        assert ages[0] == ages[1]


@pytest.mark.parametrize(
    ("field", "value", "scheme"),
    [
        *(("to", value, iban) for value in ("NL91ABNA0417164300", "ES9121000418450200051332")),
        ("iban", "FR14 2004 1010 0505 0001 3M02 606", iban),
        ("ssn", "536-90-4399", ssn),
        ("cpf", "390.533.447-05", cpf),
        ("dni", "54362315K", dni),
        ("codice_fiscale", "RCCMNL83S18D969H", codicefiscale),
    ],
)
def test_a_number_keeps_its_shape_and_a_right_checksum(field, value, scheme):
    def shape(text):
        return re.sub("[A-Z]", "A", re.sub(r"\d", "0", text))

    bare = re.sub(r"\W", "", value)
    for key in (b"a", b"b", b"c"):
        made = anonymised({field: value, "said": f"it is {bare.lower()}"}, key)
        assert made[field] != value and shape(made[field]) == shape(value)
        assert scheme.is_valid(made[field])
        assert made["said"] == "it is " + re.sub(r"\W", "", made[field]).lower()


@pytest.mark.parametrize("whole", [{}, {"ssn": "536-90-4399"}])
def test_the_last_four_digits_agree_everywhere(whole):
    said = ["The last four of my social are {}.", "{}", "***-**-{}"]
    made = anonymised([whole | {"ssn_last4": "4399"}, *(one.format(4399) for one in said)])
    end = made[0]["ssn_last4"]
    assert end != "4399" and made[1:] == [one.format(end) for one in said]
    assert made[0].get("ssn", end).endswith(end)


def test_a_birthday_that_was_misread_is_misread_in_the_same_way():
    made = anonymised([{"dob": "1988-11-02"}, {"dob": "1988-02-11"}, "I was born 11/02/1988."])
    right, wrong = (date.fromisoformat(one["dob"]) for one in made[:2])
    assert right != wrong and "11/02" not in made[2]
    assert made[2] == f"I was born {right:%m/%d/%Y}." == f"I was born {wrong:%d/%m/%Y}."


@pytest.mark.parametrize(
    ("tool", "more", "stays"),
    [
        ("search_docs", "", True),
        ("search_docs", " Call her on +1 415 555 0132.", False),
        ("search_tickets", "", False),
        ("wikipedia", " She was born on 7 November 1967.", True),
    ],
)
def test_a_name_in_a_public_passage_stays(tool, more, stays):
    passage, answer = f"Radium was first found by Marie Curie in 1898.{more}", "Marie Curie did."
    anonymiser = Anonymiser(b"key", [], [], [Sourced(tool, passage), answer])
    assert (anonymiser.value([passage, answer]) == [passage, answer]) is stays
    assert ("Curie" in anonymiser.value(answer)) is stays


def test_a_mistyped_iban_stays_invalid():
    made = anonymised({"iban": "NL92ABNA0417164300"})["iban"]
    assert "7164" not in made and not iban.is_valid(made)


def test_no_two_people_merge_and_none_gets_a_real_name_of_the_task():
    names = sorted(name.title() for name in lexicon().pools["LATIN", "female"][:250])
    made = [one["first_name"] for one in anonymised([{"first_name": name} for name in names])]
    assert len(set(made)) == len(names) and set(made).isdisjoint(names)


def test_stand_ins_depend_on_the_key():
    person = {"last_name": "Quill", "dob": "1970-01-31", "ssn": 536904399}
    made = [anonymised(person, bytes([key])) for key in range(8)]
    assert all(len({one[field] for one in made}) > 4 for field in person)
    assert {type(one["ssn"]) for one in made} == {int}


@pytest.mark.parametrize("user", ["zorbek_quill_17", "zorbek.quill@gmail.com", "+1 415 555 0132"])
def test_the_stand_in_of_a_users_id_can_be_listed_from_the_id_alone(user):
    made = anonymised({"user_id": user, "first_name": "Zorbek", "last_name": "Quill"})
    assert made["user_id"] != user and made["user_id"] in stand_ins_of_id(b"key", user)


@pytest.mark.parametrize("user", ["u-17", "4711", "customer_17"])
def test_an_id_with_only_other_digits_is_not_listed_as_a_stand_in(user):
    shape = re.sub(r"\d+", r"\\d+", user)
    assert {one for one in stand_ins_of_id(b"key", user) if re.fullmatch(shape, one)} == {user}
