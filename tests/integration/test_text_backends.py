"""Formats are learned from text results, and then serve the records simulator."""

import random
from collections import Counter
from functools import cache
from itertools import combinations

import pytest
from text_backends import GOODS, SHOPS, Airline, Bullets, Shop, play

import afterrun
from afterrun.collector.messages import decode_nested, read_result
from afterrun.model.transcript import ToolCall
from afterrun.replay.agents.mcp.catalog import Listing
from afterrun.replay.environment.recorded import live_episode
from afterrun.replay.simulators.assignment import learn_rules
from afterrun.replay.simulators.protocol import Answer
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.simulator import fidelity
from afterrun.replay.simulators.text.formats import TextFormat
from afterrun.replay.simulators.text.templates import template
from helpers import transcript
from recorded import after, call
from worlds import PEOPLE


def learned(*conversations):
    return learn_rules([Conversation(list(calls)) for calls in conversations], Rules())


def settings(rules):
    return {tool: entry.model_extra for tool, entry in rules.translations.items()}


def run(kind, number, trial):
    calls, state = play(kind, number, trial)
    return [ToolCall(*one[:2], decode_nested(one[2]), answered=True) for one in calls], state


@cache
def scores(kind, stored):
    """Return the counts of verdicts and of answers for changed runs, and the learned formats."""
    rules = learned(*(run(kind, number, 0)[0] for number in range(stored)))
    verdicts, answers = Counter(), Counter()
    for number in range(min(stored, 5)):
        ends = []
        for trial in (1, 2, 3):
            env, (calls, state) = after(rules, *run(kind, number, 0)[0]), run(kind, number, trial)
            answers.update(fidelity(env.call(one.name, one.arguments), one) for one in calls)
            rows = state if isinstance(state, list) else [state]
            ends.append((env.outcome, sorted(str(row | {"order_id": 0}) for row in rows)))
        for (one, state), (other, other_state) in combinations(ends, 2):
            verdict = one.same_as(other)
            verdicts[None if verdict is None else verdict == (state == other_state)] += 1
    return verdicts, answers, settings(rules)


@pytest.mark.parametrize("stored", [1, 10])
@pytest.mark.parametrize("kind", SHOPS, ids=lambda kind: kind.__name__)
def test_every_wording_gives_the_verdicts_of_json_and_holds_no_value(kind, stored):
    verdicts, answers, formats = scores(kind, stored)
    assert verdicts == scores(Shop, stored)[0]
    assert not verdicts[False] and not answers["wrong"]
    assert answers["exact"] >= 0.75 * scores(Shop, stored)[1]["exact"]
    assert "list_orders" in formats
    private = [word for text in PEOPLE + GOODS for word in text.split() if len(word) > 3]
    assert [w for w in [*private, "700", "C-31", "pending", "2026"] if w in str(formats)] == []


def test_the_json_shop_that_they_are_held_against_is_mostly_decided():
    verdicts = scores(Shop, 10)[0]
    assert verdicts[True] >= 0.7 * verdicts.total()


def test_an_airlines_sentences_keep_their_state():
    verdicts, answers, formats = scores(Airline, 1)
    assert (set(verdicts), answers["wrong"]) == ({True}, 0)
    assert set(formats) == {"get_booking", "flight_status_tool"}
    calls, real = run(Airline, 0, 0)[0], Airline(0)
    env, key = after(learned(calls), *calls), {"confirmation_number": real.code}
    for step in [("update_seat", key | {"new_seat": "9B"}), ("get_booking", key)]:
        assert env.call(*step) == Answer(real.call(*step))


ISSUES = "Found 2 issues:\n- #4000 Billing crashes (open)\n- #4001 Login is slow (closed)"


@pytest.mark.parametrize("key", [4000, "4000"])
def test_a_slot_gets_its_name_and_type_from_other_calls(key):
    calls = [
        call("list_issues", ISSUES),
        call("get_issue", "Ref: 4000\nSummary: Billing crashes\nPhase: open", ref=key),
    ]
    [listed] = learned(calls).plain(calls[:1])
    assert listed.result[0] == {"ref": key, "summary": "Billing crashes", "phase": "open"}


def test_a_whole_number_is_written_like_the_other_values_of_its_field():
    calls = [
        call("get_bill", "id: 7001\namount: 5.0\npaid: false", bill_id=7001),
        call("update_bill", "Updated.", bill_id=7001, amount=6.5),
    ]
    env = after(learned(calls), *calls)
    env.call("update_bill", {"bill_id": 7001, "amount": 12})
    assert env.call("get_bill", {"bill_id": 7001}).result == "id: 7001\namount: 12.0\npaid: false"


def test_what_no_recording_spelled_is_estimated():
    key = {"issue_id": 4000}
    calls = [
        call("list_issues", ISSUES),
        call("delete_issue", "Deleted issue #4001.", issue_id=4001),
        call("get_issue", "Issue ID: 4000\nTitle: Billing crashes\nStatus: open", **key),
    ]
    env = after(learned(calls), *calls)
    assert env.call("list_issues", {}).estimated == []
    for gone, count in ((4001, 1), (4000, 0)):
        env.call("delete_issue", {"issue_id": gone})
        answer = env.call("list_issues", {})
        assert answer.result.startswith(f"Found {count} issue") and answer.estimated == [""]


@pytest.mark.parametrize("header", ["", "Found 1 issue:\n"])
def test_a_list_that_only_had_one_item_is_a_guess_with_two(header):
    calls = [
        call("list_issues", f"{header}ID: 4000\nTitle: Billing crashes"),
        call("create_issue", "Created issue #4001: Slow", title="Slow"),
    ]
    env = after(learned(calls), *calls)
    env.call("create_issue", {"title": "Slow"})
    answer = env.call("list_issues", {})
    assert answer.result.count("Title:") == 2 and answer.estimated == [""]


def test_a_result_that_does_not_fit_is_not_guessed_at():
    rules = learned(*(run(Bullets, number, 0)[0] for number in range(10)))
    odd = call("list_orders", "Archive of C-1:\n* 7001 Kettle\n* 7002 Rug", customer_id="C-1")
    env = after(rules, odd)
    assert env.call(odd.name, odd.arguments).result == odd.result
    assert env.call(odd.name, odd.arguments | {"status": "pending"}).source == "gap"
    assert live_episode(transcript(odd), rules).outcome.changes == []
    given = {"customer_id": "C-1", "product": "Rug", "quantity": 1, "recipient": "Bo"}
    made = call("create_order", "Created the orders 7 and 8", **given)
    with pytest.raises(afterrun.Unknown):
        _ = live_episode(transcript(made), rules).outcome.changes


@pytest.mark.parametrize(
    "made",
    [
        call("list_contacts", "- Ana Lima: 555-1234\n- Bo Chen: 555-9999"),
        call("list_people", "Ana Lima,admin\nBo Chen,user"),
        call("search_docs", "- Returns take 30 days (see 4.2).\n- Ask us, we help.", query="a b"),
        call("read_file", "name: app\nport: 80", path="app.yaml"),
        call("run", "id,name\n1,Ana", command="cat people.csv"),
        call("update_seat", "Updated seat to 12A for booking LL0EZ6", code="LL0EZ6", seat="12A"),
    ],
    ids=lambda made: made.name,
)
def test_other_text_gets_no_format(made):
    assert settings(learned([made])) == {}


@pytest.mark.parametrize(
    ("text", "record"),
    [
        (
            "| Field | Value |\n|---|---|\n| ID | U-100 |\n| Name | Ana Lima |\n| Age | 31 |",
            {"id": "U-100", "name": "Ana Lima", "age": 31},
        ),
        (
            "From: ana@a.test\nSubject: Hello\n\nDear Bo,\nsee you.",
            {"from": "ana@a.test", "subject": "Hello", "body": "Dear Bo,\nsee you."},
        ),
        (
            "Pedido: U-100\nSituação: enviado\nZip: 02134",
            {"pedido": "U-100", "situação": "enviado", "zip": "02134"},
        ),
        (
            "#11 [ ] buy milk\n#12 [x] call mum",
            [
                {"id": 11, "done": False, "title": "buy milk"},
                {"id": 12, "done": True, "title": "call mum"},
            ],
        ),
    ],
)
def test_one_result_is_enough(text, record):
    made = call("get_it", text, code="U-100")
    assert learned([made]).plain([made])[0].result == record


def test_a_line_is_read_only_if_one_split_is_best():
    line = template("- {title} ({status}, {owner})[[ #{rank:d}]]")
    assert line.read("- Crash (again) (open, bo)") == {
        "title": "Crash (again)",
        "status": "open",
        "owner": "bo",
        "rank": None,
    }
    assert line.read("- Crash (open, bo, cy)") is None
    assert line.read("- Crash (open, bo) #007") is None
    assert template("{a},{b},{c},{d}.").read("," * 200_000) is None


def test_what_a_template_reads_is_what_it_wrote():
    line = template("{{{id:d}}} {title}, {paid:Yes/No}, {sum:,.2f|-}[[ ({tags:list})]]")
    chance, read = random.Random(1), 0
    assert str(line) == "{{{id:d}}} {title}, {paid:Yes/No}, {sum:,.2f|-}[[ ({tags:list})]]"
    for _ in range(300):
        record = {
            "id": chance.randint(-5, 10**6),
            "title": "".join(chance.choices(["a", " ", ", ", "(", ")", "Yes", "}"], k=5)),
            "paid": chance.random() < 0.5,
            "sum": chance.choice([None, chance.randint(0, 10**7) / 100]),
            "tags": chance.choice([None, ["x"], ["x", "y z"]]),
        }
        found = line.read(line.write(record)[0])
        assert found in (record, None)
        read += found is not None
    assert read > 280


@pytest.mark.parametrize(
    "text",
    [
        "a: &x [1, 2]\nb: *x",
        "a: !!python/name:os.getcwd ''\nb: 1",
        "a: 1\nb: " + "[" * 5000 + "]" * 5000,
        "a: 1\nb: " + "1:" * 5000 + "1",
        "Note: nothing to do",
        "a:    1\nb: 2",
    ],
    ids=["alias", "tag", "deep", "long number", "sentence", "other layout"],
)
def test_odd_yaml_is_not_read(text):
    with pytest.raises(ValueError, match=r"^its? "):
        TextFormat(yaml={}).read(text, {})


def test_an_mcp_client_gets_text_and_structured_content_as_the_server_gives_them():
    for key in ("result", "content"):
        schema = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
        real = {"content": [{"type": "text", "text": "a: 1"}], "isError": False}
        real["structuredContent"] = {key: "a: 1"}
        for traced in (real, real["content"], real["content"][0] | {"annotations": None}):
            answer = Answer(read_result(traced).value)
            assert Listing(output_schemas={"t": schema}).result_of("t", answer) == real


def chores(number):
    """Return the calls of a Markdown server, whose table and cards spell the same task apart."""
    first, second = f"7{number}01", f"7{number}02"

    def card(key, title, priority, due="No due date"):
        return f"### {title}\n- **ID**: `{key}`\n- **Priority**: P{priority}\n- **Due**: {due}"

    rows = f"| {first} | Mend gate {number} | P2 | - |\n| {second} | Pay rent | P3 | 2026-05-01 |"
    changed = f"Task updated!\n\n{card(first, f'Mend gate {number}', 1)}"
    rent = card(second, "Pay rent", 3, "2026-05-01") + "\n\nAsk first.\nThen pay."
    return [
        call("list_tasks", f"| ID | Task | Priority | Due |\n|---|---|---|---|\n{rows}"),
        call("get_task", card(first, f"Mend gate {number}", 2), task_id=first),
        call("get_task", rent, task_id=second),
        call("update_task", changed, task_id=first, priority=1),
    ]


def test_a_table_and_cards_in_markdown_show_the_same_records():
    env = after(learned(*map(chores, range(4))), *chores(0))
    env.call("update_task", {"task_id": "7002", "priority": 4})
    assert env.call("list_tasks", {}).result == chores(0)[0].result.replace("P3", "P4")
    card = env.call("get_task", {"task_id": "7002"})
    assert (card.result, card.estimated) == (chores(0)[2].result.replace("P3", "P4"), [])
    [change] = env.outcome.changes
    assert (change.fields, change.after["due"]) == (["priority"], "2026-05-01")


def booking(number, bags=1):
    text = f"Booking QX{number}71 is confirmed: seat {number + 3}A, {bags} bag{'s' * (bags != 1)}."
    return call("get_booking", text, booking_id=f"QX{number}71")


def test_a_noun_follows_its_number():
    rules = learned(*([booking(number, number % 3)] for number in range(4)))
    form = TextFormat.model_validate(settings(rules)["get_booking"]["text"])
    record = form.read(booking(9).result, {})
    assert form.write(record | {"bags": 2}, {}) == (booking(9, 2).result, True)


def test_learning_again_keeps_the_names_that_tasks_use():
    def sentence(number):
        text = f"Parcel PX{number}71 for Ana Lima has reached {GOODS[number]}."
        return call("get_parcel", text, parcel_id=f"PX{number}71")

    def fields(rules):
        form = TextFormat.model_validate(settings(rules)["get_parcel"]["text"])
        return form.read(sentence(0).result, {})

    first = learned(*([sentence(number)] for number in range(3)))
    moves = [
        Conversation([sentence(n), call("send_label", "Sent.", addressee="Ana Lima")])
        for n in range(3)
    ]
    assert "addressee" in fields(learn_rules(moves, Rules()))
    assert fields(learn_rules(moves, Rules(), first)) == fields(first)


def test_an_airline_that_answers_in_sentences():
    def trip(n):
        code, flight = f"QX{n}71", f"FLT-{n}23"

        def shown(status, seat):
            text = f"Booking {code} is {status}: flight {flight}, seat {seat}."
            return call("get_booking", text, booking_id=code)

        moved = f"Updated seat to 2{n}C for booking {code}"
        status = f"Flight {flight} is on time and scheduled to depart at gate A1{n}."
        return [
            shown("confirmed", f"1{n}A"),
            call("update_seat", moved, booking_id=code, new_seat=f"2{n}C"),
            shown("confirmed", f"2{n}C"),
            call("cancel_flight", f"Flight {flight} successfully cancelled", booking_id=code),
            call("flight_status_tool", status, flight_number=flight),
            shown("cancelled", f"2{n}C"),
        ]

    env = after(learned(*map(trip, range(4))), *trip(0))
    _, move, _, cancel, status, _ = trip(0)
    assert env.call(status.name, status.arguments).result == status.result
    assert env.outcome.changes == []
    env.call(cancel.name, cancel.arguments)
    assert env.call(move.name, move.arguments).source == "gap"  # no trace moved a cancelled one
