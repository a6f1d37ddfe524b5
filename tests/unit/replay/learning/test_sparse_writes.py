"""Writes that are learned though the calls show little of what they did."""

import pytest

from afterrun.errors import Unknown
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.learning.learn import learn
from afterrun.replay.simulators.records.rules import Rule, Rules, Table, as_data
from recorded import after, call

NOTE = {"id": "3", "text": "Milk", "size": 4, "remind_at": "2026-05-01T09:00:00", "roles": {}}
LISTED = call("list_notes", [NOTE, NOTE | {"id": "4", "text": "Rent"}])


def started(*calls):
    return after(learn([Conversation(list(calls))], Rules()), *calls)


def test_a_time_is_respelled_and_not_taken_for_the_clock():
    moved = NOTE | {"remind_at": "2026-05-02T10:30:00"}
    env = started(LISTED, call("move_reminder", moved, memo_id="3", to="2026-05-02 10:30"))
    answer = env.call("move_reminder", {"memo_id": "4", "to": "2026-06-07 08:00"})
    assert (answer.result["remind_at"], answer.estimated) == ("2026-06-07T08:00:00", [])


def test_text_is_appended_and_counted():
    longer = NOTE | {"text": "Milk and eggs", "size": 13}
    env = started(LISTED, call("append_to_note", longer, note_id="3", more=" and eggs"))
    note = env.call("append_to_note", {"note_id": "4", "more": " is due"}).result
    assert (note["text"], note["size"]) == ("Rent is due", 11)


def test_one_entry_of_a_mapping_is_set():
    shared = NOTE | {"roles": {"bo@a.test": "edit"}}
    env = started(LISTED, call("share_note", shared, note_id="3", email="bo@a.test", role="edit"))
    for name in ("cy", "di"):
        env.call("share_note", {"note_id": "4", "email": f"{name}@a.test", "role": "view"})
    assert env.outcome.value("notes.4.roles") == {"cy@a.test": "view", "di@a.test": "view"}


def test_a_delete_may_answer_with_its_record():
    env = started(LISTED, call("delete_note", NOTE, note_id="3"))
    env.call("delete_note", {"note_id": "4"})
    assert env.call("list_notes", {}).result == [NOTE]


def test_an_action_with_a_tables_fields_adds_to_it_and_may_change_a_balance():
    paid = {"payee": "Ana", "amount": 5, "memo": "Lunch"}
    env = started(
        call("get_my_account", {"name": "Bo", "balance": 70}),
        call("list_payments", [{"id": 1, "payee": "Cy", "amount": 9, "memo": "Rent"}]),
        call("send_money", {"message": "Sent."}, **paid),
    )
    env.call("send_money", paid | {"amount": 6})
    made = next(change for change in env.outcome.changes if change.table == "payments")
    assert (made.before, made.after["amount"]) == (None, 6)
    assert "balance" in env.call("get_my_account", {}).estimated


def test_a_setting_that_no_record_shows_is_still_compared():
    recorded = call("update_pin", {"message": "PIN updated."}, pin="one")

    def outcome(*pins):
        env = started(LISTED, recorded)
        for pin in pins:
            env.call("update_pin", {"pin": pin})
        return env.outcome

    assert outcome("two", "three").same_as(outcome("three")) is True
    assert outcome("two").same_as(outcome("three")) is False


def test_a_field_that_was_never_read_again_is_set_by_its_name():
    calls = [
        call("get_note", NOTE, note_id="3"),
        call("update_note", "Updated.", note_id="3", size=9),
        call("get_note", NOTE | {"size": 9}, note_id="3"),
        call("update_note", "Updated.", note_id="3", text="Tea"),
    ]
    rule = as_data(learn([Conversation(calls)], Rules())["update_note"])
    assert rule["sets"] == {"size": "$args.size", "text": "$args.text"}


def test_unread_mail_is_listed_once_and_that_changes_no_outcome():
    mail = {"id": "9", "subject": "Hello", "sender": "Ana", "read": True}
    found = call("search_mail", [mail | {"read": False}], subject="Hello")
    env = started(found, call("get_unread_mail", [mail]))
    asked = [found.name, "get_unread_mail", "get_unread_mail", found.name]
    results = [
        env.call(name, found.arguments if name == found.name else {}).result for name in asked
    ]
    assert results == [found.result, [mail], [], [mail]]
    assert env.outcome.changes == []


def test_a_task_can_expect_mail_to_be_read_or_left_unread():
    mail = {"id": "9", "subject": "Hello", "sender": "Ana", "read": True}
    found = call("search_mail", [mail | {"read": False}], subject="Hello")
    env = started(found, call("get_unread_mail", [mail]))
    [table] = env.outcome.state
    assert env.outcome.value(f"{table}.9.read") is False
    env.call("get_unread_mail", {})
    assert env.outcome.value(f"{table}.9.read") is True
    with pytest.raises(Unknown, match="when it was listed"):
        env.outcome._require_certain([table, "9"])


def test_listing_unread_mail_counts_if_a_tool_sets_the_same_flag():
    tools = {
        "unread": {"lists": "mail", "marks": {"read": True}},
        "flag": {"updates": "mail", "key": "id", "sets": {"read": "$args.read"}},
    }
    rules = Rules(
        {name: Rule.model_validate(rule) for name, rule in tools.items()},
        {"mail": Table(key=["id"], fields=["id", "read"])},
    )
    listed = call("unread", [{"id": "9", "read": True}])

    def ended(*calls):
        env = after(rules, listed)
        assert all(env.call(*one).source != "gap" for one in calls)
        return env.outcome

    look, read, unread = ("unread", {}), *(("flag", {"id": "9", "read": r}) for r in (True, False))
    assert ended(look, read).same_as(ended(read)) is True
    assert ended(look, unread).same_as(ended()) is True
    assert ended(look).same_as(ended(read)) is True
    assert ended(look).same_as(ended()) is False
