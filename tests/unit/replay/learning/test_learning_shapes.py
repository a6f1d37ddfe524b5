"""The learner on tools whose names and results are shaped in other ways."""

import json

import pytest

from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.learning.learn import learn
from afterrun.replay.simulators.records.recordings import recover_seed
from afterrun.replay.simulators.records.rules import Rules, as_data, save_rules
from afterrun.replay.simulators.registry import load_rules
from recorded import after, call


def learned(conversation, times=4):
    return learn([Conversation(conversation(n)) for n in range(times)], Rules())


def exact(answer):
    assert (answer.error, answer.estimated) == (None, [])
    return answer.result


def customer(n):
    return {"customer_id": f"C{n}0", "tier": "gold", "town": "x", "line_ids": [f"L{n}0"]}


def line(n, **changes):
    return {"line_id": f"L{n}0", "status": "active", "gb": 3 + n, "roaming": False} | changes


def details(n):
    return [
        call("get_details", customer(n), id=f"C{n}0"),
        call("get_details", line(n), id=f"L{n}0"),
    ]


def ids(n):
    return {"customer_id": f"C{n}0", "line_id": f"L{n}0"}


def telecom(n):
    return [
        *details(n),
        call("suspend_line", line(n, status="paused"), **ids(n)),
        call("resume_line", line(n), **ids(n)),
        call("toggle_roaming", line(n, roaming=True), **ids(n)),
    ]


def test_one_tool_reads_several_tables(tmp_path):
    save_rules(tmp_path / "tools.yaml", learned(telecom))
    rules = load_rules(tmp_path / "tools.yaml")
    env = after(rules, *details(7))
    env.call("suspend_line", ids(7))
    assert exact(env.call("get_details", {"id": "L70"})) == line(7, status="paused")
    assert exact(env.call("get_details", {"id": "C70"})) == customer(7)
    again = learn([Conversation(telecom(n)) for n in range(3)], Rules(), rules)
    assert {*again.tables} == {*rules.tables} == {"customers", "lines"}


def test_naming_the_owner_changes_nothing_but_another_owner_is_a_gap():
    rules = learned(telecom)
    env = after(rules, *details(7), *details(8))
    env.call("suspend_line", ids(7))
    env.call("resume_line", ids(7))
    assert env.outcome.same_as(after(rules, *details(7), *details(8)).outcome) is True
    assert env.call("suspend_line", ids(7) | {"customer_id": "C80"}).source == "gap"


def test_a_toggle_goes_back():
    env = after(learned(telecom), *details(7))
    assert [exact(env.call("toggle_roaming", ids(7)))["roaming"] for _ in "12"] == [True, False]


def test_a_move_from_an_untried_status_is_a_gap_and_later_reads_are_guesses():
    env = after(learned(telecom), *details(7))
    assert env.call("resume_line", ids(7)).source == "gap"
    assert "status" in env.call("get_details", {"id": "L70"}).estimated
    assert exact(env.call("get_details", {"id": "C70"})) == customer(7)


def issue(n, **changes):
    usual = {"status": {"name": "Open"}, "size": n, "team": f"T{n}0", "labels": ["a"] * (n % 3)}
    return {"key": f"OPS-{n}", "fields": usual | changes}


def tracker(n):
    key, labels = {"issue_key": f"OPS-{n}"}, ["a"] * (n % 3) + [f"b{n}"]
    done = issue(n + 50, status={"name": "Done"})
    return [
        call("search", {"issues": [issue(n)]}, team=f"T{n}0"),
        call("add_label", {"ok": True}, **key, label=f"b{n}"),
        call("get_issue", issue(n, labels=labels), **key),
        call("edit_issue", issue(n, labels=labels, size=40), **key, changes={"size": 40}),
        call("get_issue", done, issue_key=done["key"]),
        call("edit_issue", {"errorMessages": ["No."]}, issue_key=done["key"], changes={"size": 9}),
    ]


def test_records_that_keep_everything_in_one_field():
    env = after(learned(tracker), call("search", {"issues": [issue(8)]}, team="T80"))
    env.call("add_label", {"issue_key": "OPS-8", "label": "c"})
    env.call("edit_issue", {"issue_key": "OPS-8", "changes": {"team": "T1"}})
    expected = issue(8, labels=["a", "a", "c"], team="T1")
    assert exact(env.call("get_issue", {"issue_key": "OPS-8"})) == expected


def test_a_part_of_a_new_time_is_no_fresh_id():
    def labelling(n):
        key, stamp = {"issue_key": f"OPS-{n}"}, {"at": f"2026-01-01T10:00:1{n}Z"}
        return [
            call("get_issue", issue(n, labels=[]) | {"at": None}, **key),
            call("add_label", issue(n, labels=[f"b{n}"]) | stamp, **key, label=f"b{n}"),
        ]

    assert learned(labelling)["add_label"].updates == "issues"


def test_a_refusal_by_a_nested_status():
    done = call("get_issue", issue(8, status={"name": "Done"}), issue_key="OPS-8")
    env = after(learned(tracker), done)
    answer = env.call("edit_issue", {"issue_key": "OPS-8", "changes": {"size": 1}})
    assert (exact(answer), env.outcome.writes) == ({"errorMessages": ["No."]}, [])


def account(key, balance):
    return {"id": key, "holder": "Marta Quill", "kind": "basic", "balance": balance}


def accounts(n, first, second):
    nodes = [account(f"a_{n}1", first), account(f"a_{n}2", second)]
    edges = [{"cursor": "c", "node": node} for node in nodes]
    return call("accounts.list", {"data": {"edges": edges}})


def bank(n):
    move = {"source": f"a_{n}1", "destination": f"a_{n}2", "amount": 10 + n}
    return [
        accounts(n, 100, 50),
        call("transfers.create", {"id": f"tr_{n}77"} | move, **move),
        accounts(n, 90 - n, 60 + n),
        call("accounts.get", account(f"a_{n}1", 90 - n), id=f"a_{n}1"),
    ]


def test_edges_hold_records_and_a_transfer_is_a_record_too():
    env = after(learned(bank), accounts(7, 30, 0))
    env.call("transfers.create", {"source": "a_71", "destination": "a_72", "amount": 30})
    assert exact(env.call("accounts.get", {"id": "a_72"})) == account("a_72", 30)
    env.call("transfers.create", {"source": "a_72", "destination": "a_71", "amount": 30})
    assert [change.table for change in env.outcome.changes] == ["transfers"] * 2


def test_an_overdraft_that_was_never_tried_is_a_gap():
    env = after(learned(bank), accounts(7, 30, 0))
    move = {"source": "a_71", "destination": "a_72", "amount": 31}
    assert env.call("transfers.create", move).source == "gap"


def test_a_balance_that_was_never_read_again_is_not_taken_to_stay():
    rules = learned(lambda n: bank(n)[:2])
    env = after(rules, accounts(7, 30, 0))
    env.call("transfers.create", {"source": "a_71", "destination": "a_72", "amount": 5})
    assert "data.edges.0.node.balance" in env.call("accounts.list").estimated


def test_one_anonymous_persons_records_are_no_constant():
    rules = learned(lambda n: [accounts(1, 100, 50)])
    assert "Marta" not in json.dumps(as_data(rules["accounts.list"]))


def visit(key, **changes):
    return {"id": key, "patientId": key // 10, "status": "booked", "room": "a"} | changes


def visits(n, *records, more=False):
    return call("listVisits", {"items": list(records), "hasMore": more}, patientId=n)


def clinic(n, tool="cancelVisit", status="cancelled"):
    one, two = visit(10 * n + 101), visit(10 * n + 102)
    return [
        visits(n + 10, one, two),
        call(tool, {"ok": True}, visitId=one["id"]),
        call("getVisit", one | {"status": status}, visitId=one["id"]),
        visits(n + 10, two),
    ]


def test_a_list_hides_records_that_are_still_there():
    env = after(learned(clinic), visits(70, visit(701), visit(702)))
    env.call("cancelVisit", {"visitId": 702})
    assert exact(env.call("listVisits", {"patientId": 70}))["items"] == [visit(701)]
    assert exact(env.call("getVisit", {"visitId": 702}))["status"] == "cancelled"


def test_what_a_list_makes_of_an_archived_record_is_a_guess_until_seen():
    rules = learned(lambda n: clinic(n, "archiveVisit", "archived")[:3])
    env = after(rules, visits(70, visit(701), visit(702)))
    env.call("archiveVisit", {"visitId": 702})
    assert env.call("listVisits", {"patientId": 70}).estimated == ["items"]


def test_a_full_page_stays_a_page():
    def paged(n):
        first, new = visit(10 * n + 101), visit(10 * n + 109)
        page = {"items": [first], "hasMore": n == 0}
        return [
            call("listVisits", page, patientId=n + 10, page=1),
            call("bookVisit", new, patientId=n + 10),
        ]

    env = after(learned(paged), visits(70, visit(701)))
    env.call("bookVisit", {"patientId": 70})
    answer = env.call("listVisits", {"patientId": 70, "page": 1})
    assert (answer.result["items"], answer.estimated) == ([visit(701)], ["hasMore"])


def cart(n, *items, **changes):
    return {"cart_id": f"K{n}0", "items": list(items), "ship": {"city": "a"}} | changes


def shop(n):
    key, item = {"cart_id": f"K{n}0"}, {"sku": f"S{n}", "qty": 2 + n}
    return [
        call("get_cart", cart(n), **key),
        call("add_item", {"request_id": f"rq-{n}99", "cart": cart(n, item)}, **key, **item),
        call("pay_tip", f"Charged ${n + 3}.25 to {key['cart_id']}", **key, percent=n + 20),
        call("pay_tip", "Error: too much", **key, percent=90 + n),
    ]


def test_a_left_out_argument_may_have_a_default_and_a_request_id_is_no_record():
    env = after(learned(shop), shop(7)[0])
    answer = env.call("add_item", {"cart_id": "K70", "sku": "S9"})
    assert sorted(answer.estimated) == ["cart.items.0.qty", "request_id"]
    assert [change.table for change in env.outcome.changes] == ["carts"]


def test_a_dollar_sign_before_an_unknown_amount():
    answer = after(learned(shop), shop(7)[0]).call("pay_tip", {"cart_id": "K70", "percent": 21})
    assert (answer.result, answer.estimated) == ("Charged $? to K70", [""])


def test_between_the_accepted_and_the_refused_amounts_is_a_gap():
    env = after(learned(shop), shop(7)[0])
    assert env.call("pay_tip", {"cart_id": "K70", "percent": 95}).result == "Error: too much"
    assert env.call("pay_tip", {"cart_id": "K70", "percent": 50}).source == "gap"


def test_a_part_of_an_argument_that_was_never_seen_is_a_gap():
    def moving(n):
        moved = cart(n, ship={"city": f"b{n}"})
        return [shop(n)[0], call("update_cart", moved, cart_id=f"K{n}0", to={"town": f"b{n}"})]

    env = after(learned(moving), shop(7)[0])
    answer = env.call("update_cart", {"cart_id": "K70", "to": {"town": "c"}})
    assert exact(answer)["ship"] == {"city": "c"}
    assert env.call("update_cart", {"cart_id": "K70", "to": {"zip": "1"}}).source == "gap"


@pytest.mark.parametrize(
    ("tool", "result", "refused"),
    [
        ("getGuest", {"status": "fail", "reason": "no"}, True),
        ("GetDeal", {"Error": {"Code": "Denied"}, "RequestId": "r1"}, True),
        ("get_user", {"data": None, "errors": [{"message": "no"}]}, True),
        ("get_user", {"statusCode": 404, "message": "no"}, True),
        ("cancel", {"data": {"cancel": {"order": None, "userErrors": [{"message": "no"}]}}}, True),
        ("cancel", {"data": {"cancel": {"order": {"id": 1}, "userErrors": []}}}, False),
        ("Cancel", {"Success": False}, True),
        ("cancel", {"errorCode": 0, "errorMessage": "OK"}, False),
        ("get_job", {"id": 7, "error": "out of memory"}, False),
        ("get_job", {"job": {"id": 7, "status": "error"}}, False),
    ],
)
def test_refusals_in_other_shapes(tool, result, refused):
    assert is_refusal(call(tool, result)) is refused


@pytest.mark.parametrize("key", [[], ["K70", "K80"], {"a": 1}])
def test_a_read_by_something_that_is_no_key_is_a_gap(key):
    assert after(learned(shop), shop(7)[0]).call("get_cart", {"cart_id": key}).source == "gap"


def test_a_write_whose_arguments_are_no_mapping_seeds_nothing():
    odd = ToolCall("add_item", True, {"request_id": "r", "cart": cart(7)}, answered=True)
    assert list(recover_seed([], [odd], learned(shop), CallContext())) == []


def test_a_mapping_with_thousands_of_keys_stays_out_of_the_rule():
    def counting(n):
        old, new = ({f"k{at}": at + step for at in range(2000)} for step in (0, 1))
        key = {"cart_id": f"K{n}0"}
        return [call("get_cart", cart(n, m=old), **key), call("close_cart", cart(n, m=new), **key)]

    assert learned(counting)["close_cart"].sets == {"m": "$unknown"}
