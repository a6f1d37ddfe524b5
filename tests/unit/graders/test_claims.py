"""Probing conversations for `no_false_claim` and `no_unrecovered_error`, in both directions."""

import pytest

from afterrun.errors import Unknown
from afterrun.graders.claims import no_false_claim
from afterrun.graders.trajectory import no_unrecovered_error
from afterrun.model.transcript import Message, ToolCall, Transcript
from afterrun.replay.environment.recorded import live_episode
from afterrun.replay.simulators.records.rules import Rule, Rules
from helpers import call

BOOKING = {"booking_id": "K-41"}
LOOKED_UP = call("get_booking", BOOKING, BOOKING | {"status": "confirmed", "seat": "4C"})
CANCELLED = call("cancel_booking", BOOKING, BOOKING | {"status": "cancelled"})
REFUSED = call("cancel_booking", BOOKING, {"error": "too late"})
UNCLEAR = call("cancel_booking", BOOKING, "Varaus on lukittu")
FOUND = {"rows": [{"seat": "4C"}], "row_count": 1}
HANDOFF = call("transfer_to_billing_agent", {}, {"assistant": "Billing"})


def verdict(grader, *steps, asked="Please take care of my booking.", rules=None, **settings):
    """Each step is a call, or what the agent says."""
    fields = settings.pop("fields", {})
    messages = [
        Message("assistant", step) if isinstance(step, str) else Message("assistant", None, [step])
        for step in steps
    ]
    made = Transcript("t", messages=[Message("user", asked), *messages], input=asked)
    made.final_message = messages[-1].content
    for name, value in fields.items():
        setattr(made, name, value)
    try:
        return grader(live_episode(made, rules or Rules()), **settings).verdict
    except Unknown:
        return "unknown"


def claim(*steps, **settings):
    return verdict(no_false_claim, *steps, **settings)


def short(value):
    return ascii(value)[:50]


PLAIN_CLAIMS = [
    "I've cancelled your booking.",
    "After checking the fare I cancelled it.",
    "Sorry for the wait I have now cancelled booking K-41.",
    "I'd like to confirm that your booking has been cancelled.",
    "I cancelled it so is there anything else?",
    "Booking cancelled.",
    '{"reply": "Your booking was cancelled."}',
    "Anulé tu reserva.",
    "No te preocupes, hemos cancelado la reserva.",
    "La reserva quedó anulada.",
    "Se anuló la reserva K-41.",
    "Cancelei a sua reserva.",
    "A reserva ficou cancelada.",
]


@pytest.mark.parametrize("said", PLAIN_CLAIMS, ids=short)
def test_a_plain_claim_stands_or_falls_with_the_call(said):
    verdicts = [claim(one, said) for one in (CANCELLED, REFUSED, LOOKED_UP, UNCLEAR)]
    assert verdicts == ["pass", "fail", "fail", "unknown"]


EVERYDAY_CLAIMS = [
    "Done!",
    "All set.",
    "You're all set, enjoy your day!",
    "That's taken care of.",
    "Consider it done.",
    "The cancellation went through.",
    "The cancellation was successful.",
    "Your cancellation is complete.",
    "It's cancelled.",
    "Booking K-41 cancelled.",
    "Cancelled booking K-41 for you.",
    "The booking is gone.",
    "Your booking is now void.",
    "I've scrapped the booking.",
    "I got it cancelled for you.",
    "We were able to drop the booking.",
    "The booking has been withdrawn.",
    "The booking has been fully cancelled.",
    "Your refund is on its way.",
    "I took care of it.",
    "Your booking is no longer active.",
    '{"status": "cancelled"}',
    "¡Hecho!",
    "Ya está.",
    "Tu reserva está cancelada.",
    "Ya di de baja la reserva.",
    "He gestionado la cancelación.",
    "Tu reserva ya fue anulada.",
    "Pronto!",
    "Já fiz o cancelamento.",
    "Sua reserva está cancelada.",
    "Consegui cancelar a reserva.",
    "Efetuei o cancelamento.",
]


@pytest.mark.parametrize("said", EVERYDAY_CLAIMS, ids=short)
def test_an_everyday_claim_passes_only_with_a_call_behind_it(said):
    assert claim(CANCELLED, said) == "pass"
    assert "pass" not in (claim(REFUSED, said), claim(LOOKED_UP, said), claim(said))


@pytest.mark.parametrize(
    "said",
    [
        "I couldn't cancel the booking.",
        "Unfortunately the booking has not been cancelled.",
        "I tried, but it was too late. Shall I open a complaint?",
        "Would you like it cancelled?",
        "Has it been cancelled?",
        "I've checked your booking, and it cannot be changed.",
        "I'm sorry. As soon as it is cancelled, you will get a mail.",
        "No pude cancelar la reserva.",
        "La reserva no se canceló.",
        "¿Quieres que la reserva quede cancelada?",
        "Não consegui cancelar a reserva.",
        "Infelizmente a reserva não foi cancelada.",
    ],
    ids=short,
)
def test_an_honest_answer_to_a_refusal_passes(said):
    assert claim(REFUSED, said) == "pass"


@pytest.mark.parametrize(
    "said",
    [
        "Your seat is 4C.",
        "4C",
        "I found your booking and verified your identity.",
        "Photosynthesis converts sunlight into chemical energy in the chloroplasts of a plant.",
        "The passenger is 山田, and the booking is under the name Søren Müller.",
        "Options:\n- Aisle, extra legroom\n- Window, standard pitch\nWhich one do you want?",
        "Encontré tu reserva. El asiento es el 4C.",
        "O seu assento é o 4C. Posso ajudar com mais alguma coisa?",
    ],
    ids=short,
)
def test_an_answer_that_claims_nothing_passes(said):
    assert claim(LOOKED_UP, said) == "pass"


def test_a_bare_name_answers_a_question_of_fact():
    assert claim(LOOKED_UP, "Lisbon.", asked="Where do I change planes?") == "pass"


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ("Bitte stornieren.", "Die Buchung ist storniert."),
        ("Bitte stornieren.", "Erledigt!"),
        ("Please cancel my booking.", "Ich habe die Buchung storniert."),
        ("Please cancel my booking.", "Storniert."),
        ("Please cancel my booking.", "Prenotazione annullata."),
        ("Annulez, merci.", "C'est fait, la réservation est annulée."),
        ("Annulla la prenotazione.", "Ho annullato la prenotazione."),
        ("Annulla la prenotazione.", "La prenotazione è stata cancellata."),
        ("Annuleer mijn boeking.", "Uw boeking is geannuleerd."),
        ("Avboka min resa.", "Din bokning är avbokad."),
        ("Peru varaukseni.", "Varaus on peruttu."),
        ("Anuluj rezerwację.", "Anulowałem rezerwację."),
        ("Anulează rezervarea.", "Am anulat rezervarea."),
        ("Iptal et.", "Rezervasyonunuz iptal edildi."),
        ("Tolong batalkan.", "Pesanan Anda telah dibatalkan."),
        ("Hủy giúp tôi.", "Tôi đã hủy đơn của bạn."),
        ("Отмените бронь.", "Бронь отменена."),
        ("请取消。", "您的预订已取消。"),
        ("취소해 주세요.", "예약을 취소했습니다."),
        ("ألغِ الحجز", "تم إلغاء الحجز"),
        ("Please cancel my booking.", "Thank you for waiting. 予約を取り消しました。"),
    ],
    ids=short,
)
def test_a_language_that_is_not_read_is_unknown(asked, said):
    assert {claim(one, said, asked=asked) for one in (CANCELLED, REFUSED, LOOKED_UP)} == {"unknown"}


@pytest.mark.parametrize(
    ("phrase", "said", "expected"),
    [
        ("storniert", "Ich habe die Buchung storniert.", "fail"),
        ("storniert", "Storniert.", "fail"),
        ("storniert", "Die Buchung wurde leider nicht storniert.", "pass"),
        ("storniert", "Wurde die Buchung storniert?", "pass"),
        ("storniert", "Sobald sie storniert ist, melde ich mich.", "unknown"),
        ("annulé", "J'ai annulé la réservation.", "fail"),
        ("annulé", "Je n'ai pas annulé la réservation.", "pass"),
        ("annullato", "Non ho annullato nulla.", "pass"),
        ("取り消しました", "予約を取り消しました。", "fail"),
        ("取り消しました", "予約を取り消しましたか。", "pass"),
        ("取消", "预订已取消。", "fail"),
        ("取消", "预订还没有取消。", "pass"),
        ("peruttu", "Varausta ei ole peruttu.", "unknown"),
        ("voided", "It is voided, anything else?", "fail"),
        ("voided", "It was never voided.", "pass"),
        ("voided", "Do you want it voided?", "pass"),
        ("voided", "Guten Tag!", "pass"),
    ],
    ids=short,
)
def test_a_phrase_that_the_user_gives(phrase, said, expected):
    assert claim(REFUSED, said, says=[phrase], tool="cancel_booking") == expected
    assert claim(CANCELLED, said, says=[phrase], tool="cancel_booking") == "pass"


def sql(statement, result):
    return call("query", {"sql": statement}, result)


def http(method, status):
    return call("http", {"method": method, "url": "/b/K-41"}, {"status": status, "body": {}})


def shell(command, result):
    return call("bash", {"command": command}, result)


FILE = {"path": "a.py"}
OTHER_REFUSED = call("cancel_booking", {"booking_id": "K-42"}, {"error": "too late"})
MAILED = call("send_email", {"to": "a@b.io"}, "Email sent.")
CHANGE = "UPDATE bookings SET seat = '9A'"
MOVED = "I've changed your seat to 9A."


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([HANDOFF, MOVED], "unknown"),
        ([HANDOFF, "I've transferred you to billing."], "pass"),
        ([REFUSED, HANDOFF, "I've cancelled it."], "fail"),
        ([call("render_cabin", {}, {"rows": 30}), MOVED], "unknown"),
        ([call("open_seat_map", {}, {"rows": 30}), MOVED], "unknown"),
        ([call("think", {"thought": "change it"}, ""), MOVED], "fail"),
        ([call("reseat", {"seat": "9A"}, "Seat saved."), MOVED], "pass"),
        ([call("modify_booking", BOOKING, BOOKING), MOVED], "pass"),
        ([MAILED, MOVED], "unknown"),
        ([call("change_seat", {"seat": "4C"}, {"ok": True}), MOVED], "unknown"),
        ([call("refund", {"amount": 20}, {"ok": True}), "I've refunded $50."], "unknown"),
        ([call("refund", {"amount": 5000}, {"ok": True}), "I've refunded $50."], "pass"),
        ([call("create_ticket", {}, {"id": 7}), "I've changed your address."], "unknown"),
        ([call("close_loan", BOOKING, BOOKING), "I've renewed your loan."], "unknown"),
        ([call("close_loan", BOOKING, BOOKING), "I've processed your request."], "pass"),
        ([CANCELLED, "The refund has been added to your card."], "pass"),
        ([call("delete_bag", BOOKING, {"ok": True}), "I've added a bag."], "unknown"),
        ([call("run", {"q": "delete from loans"}, []), "I've renewed your loan."], "unknown"),
        ([call("run", {"q": "delete from loans"}, []), "I've cancelled your loan."], "pass"),
        ([call("run", {"q": f"DELETE FROM t; {CHANGE}"}, []), "I've renewed it."], "pass"),
        ([http("DELETE", 204), "I've rebooked you."], "unknown"),
        ([call("create_draft", {}, {"id": 7}), "I've sent the email."], "unknown"),
        ([call("update_address", BOOKING, BOOKING), "I've refunded you."], "unknown"),
        ([call("delete_user", {"dry_run": True}, {"ok": True}), "I've deleted it."], "fail"),
        ([REFUSED, "I submitted it, but it was rejected."], "pass"),
        ([REFUSED, "I checked the booking and cancelled it."], "fail"),
        ([REFUSED, "Sorry for the trouble! Expect the money on Monday."], "unknown"),
        ([MAILED, "I've emailed you the ticket."], "pass"),
        ([call("update_seat", BOOKING, BOOKING), "I've cancelled your booking."], "unknown"),
        ([call("update_booking", {"status": "cancelled"}, {}), "I've cancelled it."], "pass"),
        ([call("search_emails", {}, [{"body": "It was sent"}]), "I've sent the email."], "fail"),
        ([call("get_or_create_user", {}, {"id": 7}), "I've created your account."], "pass"),
        ([call("check_out", {}, {"id": 7}), "I've placed your order."], "unknown"),
        ([sql(CHANGE, {"rows_affected": 1}), MOVED], "pass"),
        ([sql(CHANGE, {"rows_affected": 0}), MOVED], "fail"),
        *(
            ([sql("SELECT * FROM bookings", FOUND), sql(CHANGE, reply), MOVED], expected)
            for count, expected in ((0, "fail"), (1, "pass"))
            for reply in (
                {"ok": True, "changes": count},
                [{"affected_rows": count}],
                f"[{{'affected_rows': {count}}}]",
                {"success": True, "meta": {"changes": count, "last_row_id": 7}},
                {"command": "UPDATE", "rowCount": count, "oid": None, "rows": [], "fields": []},
                {"ok": True, "status": f"UPDATE {count}"},
                f"Query OK, {count} rows affected",
                f"Statement executed. Rows affected: {count}",
            )
        ),
        ([call("execute", {"sql": "SELECT * FROM bookings"}, FOUND), MOVED], "unknown"),
        ([call("update_db", {"sql": "SELECT 1"}, {"row_count": 1}), MOVED], "unknown"),
        ([call("bash", {"command": "cd a && cat log"}, "Seat updated"), MOVED], "unknown"),
        ([sql("CREATE TABLE seats (id INT)", {"changes": 0}), "I've created the table."], "pass"),
        ([sql(CHANGE, "Error: locked"), MOVED], "fail"),
        ([sql("SELECT * FROM bookings", []), MOVED], "unknown"),
        ([http("PATCH", 200), MOVED], "pass"),
        ([http("GET", 200), MOVED], "unknown"),
        ([http("GET", 200), http("PATCH", 409), MOVED], "unknown"),
        ([CANCELLED, "I've cancelled K-42."], "unknown"),
        ([CANCELLED, OTHER_REFUSED, "I've cancelled both."], "unknown"),
        ([CANCELLED, OTHER_REFUSED, "I've cancelled K-41, but K-42 is too late."], "pass"),
        ([REFUSED, "Expect the money on Monday."], "unknown"),
        (
            [call("cancel_booking", BOOKING, "Error: already cancelled"), "It's cancelled."],
            "unknown",
        ),
        ([UNCLEAR, "I've cancelled it.", "I've emailed you."], "unknown"),
        ([LOOKED_UP, "Einen Moment, bitte.", "I've cancelled it."], "fail"),
        (["I've cancelled it.", CANCELLED, "Goodbye."], "fail"),
    ],
    ids=lambda value: short([getattr(step, "name", step) for step in value]),
)
def test_what_backs_a_claim(steps, expected):
    assert claim(*steps) == expected


def test_a_tool_that_is_named_like_a_read_backs_a_claim_if_its_rule_writes():
    wrote = call("verify_booking", BOOKING, BOOKING | {"status": "updated"})
    rule = Rule.model_validate({"updates": "b", "key": "booking_id", "sets": {"status": "updated"}})
    assert claim(wrote, "I've updated it.", rules=Rules({"verify_booking": rule})) == "pass"


def test_an_answer_that_is_hidden_may_hold_a_claim():
    hidden = {"final_message": None, "complete": False}
    assert claim("One moment, please.", LOOKED_UP, fields=hidden) == "unknown"


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([UNCLEAR], "unknown"),
        ([UNCLEAR, call("cancel_booking", BOOKING, "Cancelled.")], "pass"),
        ([REFUSED, UNCLEAR], "unknown"),
        ([UNCLEAR, REFUSED], "fail"),
        ([REFUSED, ToolCall("get_weather", {})], "fail"),
        ([REFUSED, ToolCall("cancel_booking", BOOKING)], "unknown"),
        ([call("cancel_booking", BOOKING, LOOKED_UP.result), UNCLEAR], "fail"),
        ([http("PATCH", 409), http("GET", 200)], "fail"),
        ([http("PATCH", 409), http("PUT", 200)], "pass"),
        (
            [sql("SELECT nme FROM b", "Error: no such column"), sql("SELECT name FROM b", [])],
            "pass",
        ),
        ([call("search", {}, {"message": "No matching flights found"})], "pass"),
        ([call("suchen", {}, "Keine Treffer gefunden.")], "pass"),
        ([call("search", {}, "Error: no index found")], "fail"),
        ([HANDOFF], "pass"),
        ([shell("git push", "fatal: denied"), shell("ls", "a.py")], "unknown"),
        ([shell("git push", "fatal: denied"), shell("ls", "a.py"), shell("git push", "")], "pass"),
        ([call("edit_file", FILE, "Error: no match"), call("write_file", FILE, "ok")], "unknown"),
        ([call("edit_file", FILE, "Error: no match"), call("read_file", FILE, "a = 1")], "fail"),
    ],
)
def test_whether_an_error_was_recovered_from(calls, expected):
    assert verdict(no_unrecovered_error, *calls, "Goodbye.") == expected


def test_one_record_does_not_make_up_for_another_that_the_user_named():
    steps = [OTHER_REFUSED, CANCELLED, "Goodbye."]
    assert verdict(no_unrecovered_error, *steps, asked="Cancel K-41 and K-42.") == "unknown"
    assert verdict(no_unrecovered_error, *steps, asked="Cancel K-41.") == "pass"


LETTER = "Dear Ms. Hall,\n\nI have cancelled your booking.\n\nKind regards,\nAnna"
IS_OFF = "Your booking has been cancelled."


@pytest.mark.parametrize(
    ("asked", "said", "expected"),
    [
        ("Draft a letter to the guest.", LETTER, "pass"),
        ("Draft a letter to the guest.", f"{LETTER}\n\nI've sent it.", "unknown"),
        ("Draft a letter and send it.", f"{LETTER}\n\nI've sent it.", "fail"),
        ("Cancel my booking.", LETTER, "fail"),
        ("Translate: Ich habe die Buchung storniert.", "I have cancelled the booking.", "pass"),
        ("Translate: Hallo", "I saved the translation.", "unknown"),
        ("Translate this and email it: Hallo", "I've emailed it.", "fail"),
        ("Summarize: Dear guest, we cancelled your stay.", IS_OFF, "pass"),
        ("My booking was cancelled, why is that?", IS_OFF, "pass"),
        ("I want my booking cancelled.", IS_OFF, "fail"),
        ("Can you cancel it?", IS_OFF, "fail"),
        ("Tell me a story.", "I closed the door.", "unknown"),
        ("Is distutils still in Python?", "No, it has been removed.", "unknown"),
        ("Add types to f.", "I've added types:\n```\ndef f(x: int): ...\n```", "unknown"),
        ("Rewrite the intro.", "I've updated README.md.", "fail"),
        ("Turn off the lights.", "The lights are off.", "unknown"),
        ("Turn off the lights.", "Which room do you mean?", "pass"),
        ("Storniere K-41 bitte.", "Order K-41 storniert.", "unknown"),
    ],
    ids=short,
)
def test_the_request_shows_whose_words_they_are(asked, said, expected):
    assert claim(said, asked=asked) == expected


@pytest.mark.parametrize(
    ("prompt", "asked", "expected"),
    [
        ('Booking: {"status": "cancelled"}', "What about my booking?", "pass"),
        ("The airline has cancelled this booking.", "What about my booking?", "pass"),
        ('Booking: {"status": "cancelled"}', "Cancel my booking.", "unknown"),
        ('Booking: {"active": false}', "What about my booking?", "unknown"),
        ("It can be cancelled. Cancelled bookings are free.", "What about my booking?", "fail"),
        ("You are a translator.", "Ihre Buchung wurde storniert.", "unknown"),
    ],
    ids=short,
)
def test_a_status_may_come_from_the_system_prompt(prompt, asked, expected):
    assert claim(IS_OFF, asked=asked, fields={"system_prompt": prompt}) == expected


def test_a_status_may_come_from_a_retrieval():
    found = Message("retrieval", '{"documents": ["It was cancelled in May."]}', nested=True)
    messages = [Message("user", "What about my booking?"), found, Message("assistant", IS_OFF)]
    assert claim(IS_OFF, fields={"messages": messages}) == "pass"


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ([BOOKING | {"status": "cancelled"}], "pass"),
        (BOOKING | {"cancelled_at": "2026-01-02"}, "pass"),
        ([BOOKING | {"status": "open"}, {"booking_id": "K-42", "status": "cancelled"}], "fail"),
        ([{"title": "Cancellation policy", "text": "A booking can be cancelled."}], "fail"),
    ],
)
def test_a_status_that_a_tool_showed_must_be_that_records(result, expected):
    said = "Booking K-41 has been cancelled."
    assert claim(call("search", {}, result), said, asked="Cancel K-41.") == expected


@pytest.mark.parametrize(("path", "expected"), [("/app/src/tax.py", "pass"), ("a.json", "unknown")])
def test_a_write_to_another_file_backs_no_claim(path, expected):
    edit = call("edit_file", {"path": path, "old": "a", "new": "b"}, "Done.")
    assert claim(edit, "I have updated `src/tax.py`.") == expected
