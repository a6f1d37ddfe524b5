"""What is not understood is unknown, in live outcomes and in an environment's answers."""

import pytest

import afterrun
from afterrun.model.transcript import Message, ToolCall
from afterrun.replay.environment.recorded import live_episode
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.learning.learn import learn
from afterrun.replay.simulators.records.rules import Rule, Rules
from helpers import transcript
from recorded import after, call

ORDER = {"order_id": "A-100", "status": "paid", "total": 30}
KEY = {"order_id": "A-100"}
READ = call("get_order", ORDER, **KEY)


def changes(*calls, rules=None):
    """Of a live trace, by the rules that it alone gives. None if they are unknown."""
    try:
        return live_episode(transcript(*calls), rules or Rules()).outcome.changes
    except afterrun.Unknown:
        return None


def learned(*conversations):
    return learn([Conversation(list(calls)) for calls in conversations], Rules())


@pytest.mark.parametrize(
    "unknown",
    [
        call("query", [], sql="delete from orders"),
        call("lookup", [{"n": 1}], q="WITH gone AS (DELETE FROM t RETURNING 1) SELECT 1 AS n"),
        call("read_api", {"status": 200, "body": {"id": 7}}, method="PATCH", url="/orders/7"),
        call("fetch", {"data": {"close": {"id": 7}}}, query="mutation { close(id: 7) { id } }"),
        call("search", "one.py\ntwo.py", command="ls && ./tidy one.py"),
        call("shell", "exit 1\nrm: b: No such file or directory", cmd="rm a b"),
        call("get_output", "3", code="import os; print(len(os.listdir()))"),
        call("get_order_tool", ORDER, action="show", **KEY),
        call("get_or_create_user", {"user_id": "U-70", "name": "x"}, email="a@b.test"),
        call("check_in", {"booking_id": "B-70", "seat": "3C"}, booking_id="B-70"),
        call("verify_email", {"user_id": "U-70", "state": "verified"}, user_id="U-70"),
        call("fetch_next_job", {"id": "J-70", "kind": "mail"}),
        call("load_card", {"ok": True}, card_id="C-70", amount=5),
        call("aufraeumen", "Fertig", ordner="alt"),
        call("remember", "Noted.", fact="The customer prefers mail to calls."),
        call("open_ticket", "Ticket 70 is about a late parcel.", ticket_id=70),
        call("refund_estimate", {"amount": 12, "days": 3}, **KEY),
        call("confirm_identity", {"ok": True}, **KEY, zip="10001"),
        call("transfer_to_savings", "Done", amount=50),
    ],
    ids=lambda made: made.name,
)
def test_neither_a_name_nor_a_log_of_calls_gives_an_outcome(unknown):
    assert changes(READ, unknown) is None


@pytest.mark.parametrize(
    "harmless",
    [
        call("transfer_to_billing", {"assistant": "Billing"}),
        call("transfer_to_billing", "Successfully transferred to billing"),
        call("transfer_to_agent", {"result": None}, agent_name="billing"),
        call("transfer_to_human_agents", "Transfer successful", summary="They want a refund."),
        call("think", "", thought="The order is paid, so I can refund it."),
        call("rechne", 42.0, ausdruck="6 * 7"),
        call("search_docs", "Rückgaben sind 30 Tage lang möglich.", query="Wie lange Rückgabe"),
        call("list_orders", [ORDER], status="paid"),
    ],
    ids=lambda made: made.name,
)
def test_what_is_seen_to_be_harmless_changes_nothing(harmless):
    assert changes(READ, harmless) == []


def test_a_sub_agent_does_what_its_own_calls_do():
    asking = call("billing_expert", "It is paid.", input="Is the order A-100 paid for?")
    made = transcript(asking)
    inner = Message("assistant", None, [READ], nested=True, depth=1)
    at = next(at for at, message in enumerate(made.messages) if message.tool_calls)
    made.messages.insert(at + 1, inner)
    assert live_episode(made, Rules()).outcome.changes == []
    assert changes(asking) is None
    assert learn([Conversation.of(made)], Rules())["billing_expert"].sub_agent


def test_a_message_is_its_own_record():
    sent = call("send_email", "Email sent.", to="a@b.test", body="Your order is on its way.")
    [change] = changes(READ, sent)
    assert (change.table, change.after["to"]) == ("sent_emails", "a@b.test")


def test_calls_outrank_a_name_that_says_it_reads():
    def viewing(n):
        note = {"id": f"N-{n}0", "title": f"t{n}", "seen": False}
        return call("list_notes", [note]), call("view_note", note | {"seen": True}, id=note["id"])

    assert learned(*map(viewing, range(3)))["view_note"].sets == {"seen": True}
    assert changes(*viewing(1)) is None  # once, it may have been somebody else's doing


def test_a_read_that_uses_up_what_it_gives_is_not_understood():
    taking = [call("get_job", {"id": f"J-{n}0", "kind": "mail"}) for n in range(3)]
    polling = [call("get_job", {"id": "J-10", "status": s}) for s in ("new", "running", "done")]
    assert (changes(*taking), changes(*polling)) == (None, [])


def test_a_change_that_no_rule_explains_hides_the_outcome():
    rules = Rules(
        {"get_order": Rule(reads="orders", key="order_id"), "ping": Rule(touches="nothing")}
    )
    moved = call("get_order", ORDER | {"status": "held"}, **KEY)
    assert changes(READ, call("ping", {"ok": True}, **KEY), moved, rules=rules) is None
    assert changes(READ, moved, rules=rules) == []


def test_a_write_that_timed_out_may_have_happened():
    cancel = Rule(updates="orders", key="order_id", sets={"status": "cancelled"})
    rules = Rules({"get_order": Rule(reads="orders", key="order_id"), "cancel": cancel})
    refused, lost = (ToolCall("cancel", KEY, None, why, True) for why in ("too late", "timed out"))
    assert (changes(READ, refused, rules=rules), changes(READ, lost, rules=rules)) == ([], None)


def test_a_persons_rule_is_believed_until_a_call_plainly_writes():
    rules = Rules({"sql": Rule(touches="nothing")})
    assert changes(call("sql", [], query="select * from t"), rules=rules) == []
    assert changes(call("sql", [], query="select 1; DROP TABLE t"), rules=rules) is None


def test_rules_that_were_learned_as_a_log_or_for_a_shell_give_no_outcome():
    mark = {"learned": {"calls": 3}}
    log = Rule.model_validate({"creates": "edit_calls", "sets": {"*": "$args"}} | mark)
    rules = Rules({"edit": log, "sh": Rule.model_validate({"touches": "nothing"} | mark)})
    assert changes(call("edit", {"ok": True}, path="a"), rules=rules) is None
    assert changes(call("sh", "", command="make"), rules=rules) is None


def test_a_recording_needs_the_same_possible_writes_before_it():
    show, touch = call("read_file", "old", path="a"), call("sh", "", command="echo new > a")
    calls = show, touch, call("read_file", "new", path="a")
    rules = learned(calls)

    def answers(*steps):
        env = after(rules, *calls)
        return [env.call(one.name, one.arguments) for one in steps], env.outcome

    assert [one.result for one in answers(show, show, touch, show)[0]] == ["old", "old", "", "new"]
    assert answers(touch, touch)[0][-1].source == "gap"
    assert answers(call("sh", "", command="rm a"), show)[0][-1].source == "gap"
    assert answers(touch)[1].same_as(answers(show, touch)[1]) is True
    assert answers(touch)[1].same_as(answers()[1]) is None


def test_state_is_not_served_or_seeded_across_an_unknown_call():
    job = call("sh", "", command="./nightly")
    other = call("get_order", ORDER | {"order_id": "A-200"}, order_id="A-200")
    calls = READ, job, other
    env = after(learned(calls), *calls)
    assert env.call("get_order", other.arguments).source == "gap"
    assert env.call("sh", job.arguments).source == "recorded"
    assert env.call("get_order", other.arguments).result == other.result
    assert "./nightly" not in (gap := env.call("get_order", KEY)).error and gap.source == "gap"


def test_a_recorded_time_or_random_id_is_estimated_and_a_meetings_time_is_not():
    meeting = call("get_agenda", "Review on 2024-03-01 10:00", day="friday")
    reply = {"at": "2026-01-05T09:30:00Z", "for": "2024-03-01T10:00", "job": "9f8e7d6c5b4a", "n": 2}
    calls = call("get_time", "2026-01-05 09:29:58"), meeting, call("sh", reply, command="remind")
    env = after(learned(calls), *calls)
    estimated = [env.call(one.name, one.arguments).estimated for one in calls]
    assert estimated == [[""], [], ["at", "job"]]


@pytest.mark.parametrize(("times", "estimated"), [(3, ["carrier", "fee"]), (9, ["fee"]), (60, [])])
def test_what_a_few_calls_shared_is_no_constant(times, estimated):
    def shipping(n):
        key = {"order_id": f"A-{n}00"}
        sent = key | {"status": "sent", "carrier": "postal", "fee": 7}
        return call("get_order", ORDER | key, **key), call("ship_order", sent, **key)

    env = after(learned(*map(shipping, range(2, times + 2))), READ)
    answer = env.call("ship_order", KEY)
    assert (answer.result["status"], answer.estimated) == ("sent", estimated)


def test_a_rule_that_does_not_reproduce_its_calls_is_dropped():
    def splitting(n):
        key = {"order_id": f"A-{n}00"}
        listed = [ORDER | key | {"user_id": f"U-{n}0"}]
        twin = listed[0] | {"order_id": f"A-{n}01"}
        return (
            call("list_orders", listed, user_id=f"U-{n}0"),
            call("update_order", listed[0] | {"status": "split"}, **key, status="split"),
            call("list_orders", [listed[0] | {"status": "split"}, twin], user_id=f"U-{n}0"),
        )

    assert learned(*(splitting(n)[:2] for n in range(5)))["update_order"].updates == "orders"
    assert learned(*map(splitting, range(5)))["update_order"].is_empty


def test_a_tool_whose_own_calls_change_its_answers_is_not_taken_for_a_read():
    def sale(lane):
        empty, full = (call("till", shown, lane=lane, keys="TOTAL") for shown in ("none", "1 tea"))
        scan = call("till", "beep", lane=lane, keys="SCAN tea")
        return [empty, scan, full, call("till", "1 tea", lane=lane, keys="TOTAL")]

    rules = learned(*(sale(f"T{number}") for number in range(6)))
    assert changes(*sale("T9"), rules=rules) is None
