"""Tool rules from a single conversation, in other domains and naming styles."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterrun.replay.learn import learn
from afterrun.replay.templates import generalise, render
from helpers import NEW, OLD, call, get_order, update_address

TICKET = {"id": 7, "state": "open", "owner": "ana"}
READ_TICKET = call("fetchTicket", {"ticketId": 7}, TICKET)


def rules(*calls):
    return {
        name: r.model_dump(exclude_defaults=True) for name, r in learn([list(calls)], {}).items()
    }


def test_the_plain_case():
    missing = call("get_order", {"order_id": "A-9"}, error="order A-9 not found")
    assert rules(get_order(), missing, update_address()) == {
        "get_order": {
            "reads": "orders",
            "key": "order_id",
            "fields": ["order_id", "status", "address"],
            "not_found": {"error": "order ${args.order_id} not found"},
            "learned_from": 2,
        },
        "update_address": {
            "updates": "orders",
            "key": "order_id",
            "sets": {"address": "$args.address"},
            "returns": {"ok": True, "order_id": "$args.order_id", "address": "$args.address"},
            "learned_from": 1,
        },
    }


@pytest.mark.parametrize(
    ("arguments", "result", "sets"),
    [
        ({"id": 7, "newOwner": "bo"}, "done", {"owner": "$args.newOwner"}),
        ({"ticketId": 7, "to": "bo"}, TICKET | {"owner": "bo"}, {"owner": "$args.to"}),
        ({"ticketId": 7}, TICKET | {"state": "closed"}, {"state": "closed"}),
        ({"ticketId": 7, "why": "dup"}, {"id": 7, "state": "closed"}, {"state": "closed"}),
        ({"ticketId": 7, "owner": "bo"}, {"state": "updated"}, {"owner": "$args.owner"}),
        (
            {"ticketId": 7, "owner": "bo"},
            TICKET | {"owner": "bo", "state": "ok"},
            {"owner": "$args.owner"},
        ),
    ],
)
def test_what_a_write_sets(arguments, result, sets):
    rule = rules(READ_TICKET, call("op_2", arguments, result))["op_2"]
    assert (rule["updates"], rule["sets"]) == ("tickets", sets)


def test_equal_ids_in_two_tables_do_not_mix_them_up():
    customer = call("fetchCustomer", {"customerId": 7}, {"id": 7, "state": "active"})
    write = call("updateTicket", {"ticketId": 7, "state": "closed"}, "done")
    assert rules(customer, READ_TICKET, write)["updateTicket"]["updates"] == "tickets"
    assert rules(customer, write)["updateTicket"]["updates"] == "tickets"


def test_skipped_arguments_and_switches_make_no_difference():
    read = call("fetchTicket", {"ticketId": 7, "verbose": True}, TICKET)
    learned = rules(read, call("edit", {"ticketId": 7, "state": None, "owner": "bo"}, "done"))
    assert learned["fetchTicket"]["ignores"] == ["verbose"]
    assert learned["edit"]["sets"] == {"owner": "$args.owner"}


def test_a_later_read_shows_what_a_silent_write_did():
    after = call("fetchTicket", {"ticketId": 7}, TICKET | {"owner": "bo"})
    learned = rules(READ_TICKET, call("handOver", {"ticketId": 7, "who": "bo"}), after)
    assert learned["handOver"]["sets"] == {"owner": "$args.who"}


def test_values_that_will_differ_next_time_are_estimated():
    write = update_address()
    write.result["at"] = "2026-03-01T10:00:00"
    assert rules(get_order(), write)["update_address"]["estimated"] == ["at"]


def test_rules_hold_no_value_of_the_customers():
    write = call("update_address", update_address().arguments, f"Order A-100 now goes to {NEW}.")
    text = str(rules(get_order(), write))
    assert "update_address" in text and not any(value in text for value in ("A-100", OLD, NEW))


def test_a_timeout_is_not_taken_for_not_found():
    slow = call("get_order", {"order_id": "A-9"}, error="timed out")
    assert "not_found" not in rules(slow, get_order())["get_order"]


@pytest.mark.parametrize(
    "calls",
    [
        [call("cancel_order", {"order_id": "A-1"}, {"order_id": "A-1", "status": "cancelled"})],
        [call("get_weather", {"city": "Porto"}, {"city": "Porto", "sky": "clear"})],
        [call("get_order", {"order_id": "A-1"}, {"order": {"order_id": "A-1", "status": "x"}})],
        [call("ping", {"order_id": "A-1"}, {"ok": True, "order_id": "A-1"})],
        [get_order(), call("check_address", update_address().arguments, {"valid": True})],
        [get_order(), call("send_label", update_address().arguments, {"ok": True})],
        [call("void_invoice", {"invoice_id": "I-1"}, {"invoice_id": "I-1", "voided": True})],
        [READ_TICKET, call("edit", {"id": 7, "fields": {"owner": "bo"}}, TICKET | {"owner": "bo"})],
        [READ_TICKET, call("edit", {"id": 7, "who": "bo"}, TICKET | {"owner": "BO"})],
        [
            READ_TICKET,
            call("edit", {"id": 7, "field": "owner", "to": "bo"}, TICKET | {"owner": "bo"}),
        ],
        [READ_TICKET, call("edit", {"id": 7, "owner": "bo", "queue": "vip"}, "done")],
        [
            call("get_user", {"id": 1}, {"id": 1, "home": {"street": "Main", "city": "Porto"}}),
            call(
                "move",
                {"id": 1, "city": "Faro"},
                {"id": 1, "home": {"street": "Main", "city": "Faro"}},
            ),
        ],
        [
            call("get_account", {"id": "c1"}, {"id": "c1", "balance": 100}),
            call("withdraw", {"id": "c1", "amount": 30}, {"id": "c1", "balance": 70}),
        ],
    ],
    ids=lambda calls: calls[-1].name,
)
def test_a_tool_that_does_not_fit_gets_no_rule(calls):
    assert calls[-1].name not in rules(*calls)


TEXT = st.lists(st.sampled_from(["$", "args", ".", "a", "{", "}", "record", " ", "xy"])).map(
    "".join
)


@given(TEXT | st.dictionaries(TEXT, TEXT), st.dictionaries(st.sampled_from(["a", "b c"]), TEXT))
def test_a_template_gives_back_the_value_that_it_was_made_from(value, arguments):
    assert render(generalise(value, arguments), arguments, {}) == value
