"""`tools learn` and `tools check`, and rules from very few calls."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import afterrun
from afterrun.replay.simulators.records.expressions import literal, render
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.learning.learn import learn
from afterrun.replay.simulators.records.rules import Rules, as_data
from helpers import (
    NEW,
    OLD,
    call,
    conversation,
    get_order,
    labelled,
    request,
    trace_id,
    transcript,
    update_address,
)
from worlds import ARTICLES, Helpdesk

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


def changes(project):
    return {entry["tool"]: entry["change"] for entry in project.json("tools", "learn")}


def test_learning_again_keeps_edits_and_improves_the_rest(support):
    declared = [{"name": "refund"}]
    support.load(request(*conversation(get_order(), update_address(), tool__definitions=declared)))
    assert set(changes(support).values()) == {"added"}
    path = support.root / "evals/tools.yaml"
    assert support.yaml(path)["tools"]["get_order"]["learned"]["calls"] == 1

    edit = "    updates: orders  # checked with the shop\n    ignores: [note]\n"
    path.write_text(path.read_text().replace("    updates: orders\n", edit))
    missing = call("get_order", {"order_id": "A-9"}, error="no such order")
    support.load(request(*conversation(missing, get_order(), update_address("x"), trace=2)))
    assert changes(support) == {
        "get_order": "changed",
        "update_address": "kept as edited",
        "refund": "same",
    }
    assert edit in path.read_text()
    assert support.yaml(path)["tools"]["get_order"]["not_found"] == {"error": "no such order"}


def test_check_never_tests_a_rule_on_the_conversation_that_it_came_from(support):
    support.load(request(*conversation(get_order(), update_address())))
    assert "tools learn" in support.error("tools", "check")
    support.run("tools", "learn")
    alone = support.json("tools", "check")
    assert [tool["gap"] for tool in alone] == [1, 1]
    assert all("one conversation" in tool["usual_gap"] for tool in alone)

    moved = update_address(key="A-2")
    moved.result["address"] = NEW.upper()
    support.load(request(*conversation(get_order(key="A-2"), moved, text="A-2", trace=2)))
    reads, writes = support.json("tools", "check")
    assert (reads["exact"], writes["wrong"]) == (0.5, 0.5)
    assert writes["examples"][0]["transcript"] == trace_id(2)
    assert f'address was "{NEW}", really "{NEW.upper()}"' in support.run("tools", "check").stdout


def promoted(project, traces):
    project.load(request(*(span for trace in traces for span in trace)))
    return afterrun.load_task(project.json("promote", trace_id(1))[0]["path"]).environment()


def test_a_reworded_query_gets_the_best_recorded_passages(project):
    queries = ["when is a refund paid", "reset a forgotten password", "where are invoices sent"]
    calls = [Helpdesk().call("search_articles", {"query": query}) for query in queries]
    text = "A refund, and I lost my password."
    environment = promoted(
        project, [conversation(made, text=text, trace=n) for n, made in enumerate(calls, 1)]
    )
    assert environment.call("search_articles", {"query": queries[0]}).estimated == []
    answer = environment.call("search_articles", {"query": "Passwords: how to reset?"})
    assert answer.result["hits"][0]["text"] == ARTICLES["Passwords"] and answer.estimated


def test_one_users_answer_is_never_anothers(project):
    def visit(trace, user, *calls):
        return labelled(conversation(*calls, trace=trace), user__id=user)

    def plan(name):
        return call("my_plan", {}, {"plan": name, "seats": len(name)})

    others = [visit(2, "u2", plan("enterprise")), visit(3, "u3", plan("team"))]
    assert promoted(project, [visit(1, "u1", get_order()), *others]).call("my_plan").source == "gap"
    environment = promoted(project, [visit(9, "u1", plan("free"))])
    assert environment.call("my_plan").result == {"plan": "free", "seats": 4}
