"""Rules learned from very few calls."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterrun.replay.simulators.records.expressions import literal, render
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.learning.learn import learn
from afterrun.replay.simulators.records.rules import Rules, as_data
from helpers import (
    NEW,
    OLD,
    call,
    get_order,
    transcript,
    update_address,
)

TICKET = {"id": 7, "state": "open", "owner": "ana"}
READ_TICKET = call("fetchTicket", {"ticketId": 7}, TICKET)


def rules(*calls):
    learned = learn([Conversation.of(transcript(*calls))], Rules())
    return {name: as_data(rule) for name, rule in learned.tools.items()}


@pytest.mark.parametrize(
    ("arguments", "result", "sets"),
    [
        ({"id": 7, "newOwner": "bo"}, "done", {"owner": "$args.newOwner"}),
        ({"ticketId": 7, "to": "bo"}, TICKET | {"owner": "bo"}, {"owner": "$args.to"}),
        ({"ticketId": 7}, TICKET | {"state": "closed"}, {"state": "closed"}),
        ({"ticketId": 7, "why": "dup"}, {"id": 7, "state": "closed"}, {"state": "closed"}),
        ({"ticketId": 7, "owner": "bo"}, {"state": "updated"}, {"owner": "$args.owner"}),
    ],
)
def test_what_a_write_sets(arguments, result, sets):
    rule = rules(READ_TICKET, call("op_2", arguments, result))["op_2"]
    assert (rule["updates"], rule["sets"]) == ("tickets", sets)


def test_equal_ids_in_two_tables_do_not_mix_them_up():
    customer = call("fetchCustomer", {"customerId": 7}, {"id": 7, "state": "active"})
    write = call("updateTicket", {"ticketId": 7, "state": "closed"}, "done")
    assert rules(customer, READ_TICKET, write)["updateTicket"]["updates"] == "tickets"


def test_a_later_read_shows_what_a_silent_write_did():
    after = call("fetchTicket", {"ticketId": 7}, TICKET | {"owner": "bo"})
    learned = rules(READ_TICKET, call("handOver", {"ticketId": 7, "who": "bo"}), after)
    assert learned["handOver"]["sets"] == {"owner": "$args.who"}


def test_rules_hold_no_value_of_the_customers():
    write = call("update_address", update_address().arguments, f"Order A-100 now goes to {NEW}.")
    text = str(rules(get_order(), write))
    assert "now goes to" in text and not any(value in text for value in ("A-100", OLD, NEW))


def test_a_timeout_is_not_taken_for_not_found():
    slow = call("get_order", {"order_id": "A-9"}, error="timed out")
    missing = call("get_order", {"order_id": "A-9"}, error="order A-9 not found")
    assert "not_found" not in rules(slow, get_order())["get_order"]
    assert rules(missing, get_order())["get_order"]["not_found"] == {
        "error": "order ${args.order_id} not found"
    }


TEXT = st.lists(st.sampled_from(["$", "args", ".", "a", "{", "}", "record", "each", " "])).map(
    "".join
)


@given(TEXT, TEXT, TEXT)
def test_text_stays_text_in_a_template_and_in_what_fills_it(before, value, after):
    template = literal(before) + "${args.a}" + literal(after)
    assert render(template, {"args": {"a": value}}) == before + value + after
