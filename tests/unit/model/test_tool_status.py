"""Whether a tool succeeded: by its result alone, by its other results, and by its rule."""

import random

import pytest

from afterrun.model.tool_status import may_have_acted, says_not_found, status_of
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.records.results import copy_statuses, mark_statuses
from afterrun.replay.simulators.records.rules import Rule, Rules, signature

WRITE, READ, OTHER = "cancel_booking", "get_booking", "expedite_parcel"


def answered(tool, result, **arguments):
    return ToolCall(tool, arguments or {"booking_id": "K-41"}, result, answered=True)


def marked(*calls, rules=None):
    mark_statuses([[call] for call in calls], rules or Rules())
    return [status_of(call) for call in calls]


MACHINE_ERRORS = [
    "Error: no seats left",
    'ERROR: relation "bookings" does not exist\nLINE 1: select * from bookings',
    "[ERROR] upstream closed the connection",
    "**Error:** the token has expired",
    "Error executing tool cancel_booking: boom",
    "Error calling tool 'cancel_booking'",
    "Error 1213: Deadlock found when trying to get lock",
    "MCP error -32602: Invalid arguments",
    "Tool error: boom",
    "The seat is taken\n\nFix the errors and try again.",
    "Error: ToolException('no')\n Please fix your mistakes.",
    {"__type": "ResourceNotFoundException", "message": "Requested resource is absent"},
    "An error occurred (ThrottlingException) when calling the PutItem operation: slow down",
    "An unexpected error occurred.",
    'Traceback (most recent call last):\n  File "a.py", line 1\nZeroDivisionError: by zero',
    "requests.exceptions.ReadTimeout: HTTPSConnectionPool(host='x', port=443)",
    "KeyError('K-41')",
    "psycopg2.errors.UniqueViolation: duplicate key value",
    "TypeError: Cannot read properties of undefined (reading 'id')\n    at run (/app/a.js:3:9)",
    "java.lang.NullPointerException\n\tat com.shop.Bookings.cancel(Bookings.java:40)",
    'Exception in thread "main" java.lang.IllegalStateException: closed',
    "System.InvalidOperationException: Sequence contains no elements",
    "ActiveRecord::RecordNotFound: Couldn't find Booking",
    "panic: runtime error: index out of range [3] with length 2",
    "thread 'main' panicked at src/main.rs:4:5",
    "rpc error: code = Unavailable desc = no healthy upstream",
    "PERMISSION_DENIED: caller lacks the role",
    "[Errno 111] Connection refused",
    "connect ECONNREFUSED 10.0.0.7:5432",
    "fatal: not a git repository",
    "1 validation error for Booking\nseat\n  Field required",
    "HTTP/1.1 502 Bad Gateway\nserver: nginx\n\n<html></html>",
    "HTTP 429",
    "Status code: 403",
    "404 Client Error: Not Found for url: https://api.example/b/1",
    "Client error '409 Conflict' for url 'https://api.example/b/1'",
    "<html><head><title>504 Gateway Time-out</title></head></html>",
    "<error>no such booking</error>",
    "Exit code 2\nmake: *** No rule to make target",
    "Command 'make' returned non-zero exit status 2.",
    "rm: cannot remove 'a.txt': No such file or directory",
    "cancel_bookng is not a valid tool, try one of [cancel_booking].",
    "meta=None content=[TextContent(type='text', text='no')] isError=True",
    "\x1b[31mError:\x1b[0m no such booking",
    "Request failed with status code 500",
    "The operation timed out.",
    "Too Many Requests",
    "Permission denied",
    "Unable to connect to the booking system",
    "Sorry, I couldn't reach the database.",
    "Something went wrong.",
    "Service temporarily unavailable",
    "Invalid API key provided",
    "Fehler beim Zugriff auf die Datenbank",
    "Errore: prenotazione bloccata",
    "Ошибка: бронирование заблокировано",
    "エラー\uff1a予約がロックされています",
    "Não foi possível acessar o sistema.",
    {"content": [{"type": "text", "text": "No."}], "isError": True, "took": 3},
    [{"type": "text", "text": "Error: locked"}],
    {"result": "Error: locked"},
    {"ok": False, "error": "channel_not_found"},
    {"success": "false"},
    {"booking_id": "K-41", "success": False, "message": "Too late"},
    {"error": {"code": 503, "message": "Backend down"}, "retry_after": 30},
    {"type": "error", "message": "overloaded"},
    {"status": 422, "body": {"seat": ["is taken"]}, "headers": {}},
    {"statusCode": "500", "body": "oops"},
    {"status": 200, "body": {"ok": False, "error": "not_authed"}},
    {"type": "about:blank", "title": "Forbidden", "status": 403, "detail": "No."},
    {"code": 401, "msg": "token 已过期"},
    {"jsonrpc": "2.0", "id": 4, "error": {"code": -32601, "message": "Method not found"}},
    {"data": {"booking": None}, "errors": [{"message": "Not authorised"}]},
    {"detail": "Not Found"},
    {"detail": [{"loc": ["body", "seat"], "msg": "Field required", "type": "missing"}]},
    {"errorType": "Runtime.ExitError", "errorMessage": "exited"},
    {"exit_code": 127, "stdout": "", "stderr": "sh: 1: x: not found"},
    {"status": "error", "error_message": "No connection."},
    {"erreur": "verrouillé"},
    {"successo": False},
    {"エラー": "ロック中"},
]


@pytest.mark.parametrize("result", MACHINE_ERRORS, ids=lambda result: ascii(result)[:40])
def test_a_machines_error_is_a_refusal_whatever_the_tool_is_called(result):
    assert [status_of(answered(tool, result)) for tool in (WRITE, READ, OTHER)] == ["refused"] * 3


DATA = [
    None,
    "",
    [],
    {},
    True,
    404,
    "K-99",
    "exports/2031-01.csv",
    "HTTP/1.1 204 No Content",
    "done\n[exit code: 0]",
    {"success": True, "message": "This cannot be undone."},
    {"ok": True, "error": None, "errors": []},
    {"status": 201, "body": {"id": 5, "status": "failed", "error": "an old one"}},
    {"exit_code": 0, "stdout": "", "stderr": "warning: could not lock the cache"},
    {"jsonrpc": "2.0", "id": 4, "result": {"seats": 2}},
    {"booking_id": "K-41", "seat": "4C", "price": 503, "note": "Must not be seated at an exit"},
    {"rows_affected": 3},
    "UPDATE 3",
    [{"id": 1, "title": "Error: login fails"}, {"id": 2, "title": "404 page not found"}],
    "id: K-41\nseat: 4C\nnote: cannot eat nuts",
]


@pytest.mark.parametrize("result", DATA, ids=lambda result: ascii(result)[:40])
def test_data_and_flags_of_success_are_ok_whatever_the_tool_is_called(result):
    assert [status_of(answered(tool, result)) for tool in (WRITE, READ, OTHER)] == ["ok"] * 3


@pytest.mark.parametrize(
    ("tool", "result", "status"),
    [
        # Confirmations that hold the words of a refusal.
        (WRITE, "Booking K-41 cancelled. You must rebook within a year.", "ok"),
        (WRITE, "Cancelled; the voucher cannot be exchanged for cash.", "ok"),
        (WRITE, "Done, with no errors.", "ok"),
        (WRITE, "Reserva cancelada com sucesso. Não é possível desfazer.", "ok"),
        (WRITE, "Buchung erfolgreich storniert.", "ok"),
        (WRITE, {"message": "Booking cancelled."}, "ok"),
        (WRITE, {"booking_id": "K-41", "status": "cancelled"}, "ok"),
        ("import_rows", "Imported 404 rows (failed: 0)", "ok"),
        ("update_seat", "Booking K-41 now has seat 9A.", "ok"),
        (WRITE, "The booking is now being ticketed.", "unclear"),
        ("lock_card", "Card locked.", "ok"),
        ("reject_claim", {"claim": "C-19", "status": "rejected"}, "ok"),
        ("create_ticket", "Created ticket #88: printer cannot be found", "ok"),
        ("send_email", "Email sent to the customer.", "ok"),
        ("remove_user", "User deleted", "ok"),
        (OTHER, "Parcel expedited.", "ok"),
        # Refusals in prose.
        (WRITE, "A booking that was flown cannot be cancelled.", "refused"),
        (WRITE, "Booking K-41 is already cancelled.", "refused"),
        (WRITE, "The booking was not cancelled.", "refused"),
        (WRITE, "Cancellation was not successful.", "refused"),
        (WRITE, "Only the lead passenger may cancel.", "refused"),
        (WRITE, "No se puede cancelar una reserva usada.", "refused"),
        (WRITE, "Die Buchung konnte nicht storniert werden.", "refused"),
        (WRITE, {"cancelled": False, "reason": "flown"}, "refused"),
        (WRITE, {"booking_id": "K-41", "status": "declined"}, "refused"),
        (WRITE, {"message": "Insufficient rights"}, "refused"),
        (WRITE, [{"id": 1, "error": "locked"}, {"id": 2, "error": "locked"}], "refused"),
        (WRITE, False, "refused"),
        (OTHER, "Parcel K-41 cannot be expedited.", "refused"),
        (READ, "Booking K-41 does not exist.", "refused"),
        (READ, "Reserva não encontrada", "refused"),
        # Nothing shows what came of these.
        (WRITE, "The flight departed an hour ago.", "unclear"),
        (WRITE, "Booking is locked", "unclear"),
        (WRITE, "Please call the airline.", "unclear"),
        (WRITE, "Booking K-41 will be cancelled once you confirm.", "unclear"),
        (WRITE, "Booking K-41 was cancelled by the airline.", "unclear"),
        (WRITE, "Tool execution was cancelled.", "unclear"),
        (WRITE, "Your wish was received and cannot be withdrawn.", "unclear"),
        (WRITE, "Connecting\nChecking the fare\nCancelling\nFailed: locked", "unclear"),
        (WRITE, "<reply><status>error</status></reply>", "unclear"),
        (WRITE, {"code": -1, "data": None}, "unclear"),
        (WRITE, [False, "locked"], "unclear"),
        (READ, "BOOKING_LOCKED", "unclear"),
        (READ, "The API returned 502", "unclear"),
        (WRITE, "Booking cancelled, but the refund failed.", "unclear"),
        (WRITE, "Booking cancelled and cannot be restored", "unclear"),
        (WRITE, "Varausta ei voi peruuttaa.", "unclear"),
        (WRITE, "Varaus peruutettu.", "unclear"),
        (WRITE, "Κλειδωμένη κράτηση", "unclear"),
        (WRITE, "予約はロックされています", "unclear"),
        (WRITE, "Gesperrt", "unclear"),
        (WRITE, {"onnistui": False}, "unclear"),
        (WRITE, {"booking_id": "K-41", "status": "epäonnistui"}, "unclear"),
        (WRITE, {"viesti": "Varaus on lukittu"}, "unclear"),
        (WRITE, {"status": "requires_approval"}, "unclear"),
        (WRITE, [{"id": 1, "ok": True}, {"id": 2, "ok": False}], "unclear"),
        (WRITE, {"data": {"cancel": {"id": 3}}, "errors": [{"message": "slow"}]}, "unclear"),
        (READ, "Varausta ei löytynyt", "unclear"),
        (READ, "The system is down for maintenance.", "unclear"),
        (OTHER, "It left the depot this morning.", "unclear"),
        ("bash", {"exit_code": 1, "stdout": "", "stderr": ""}, "unclear"),
        ("bash", "a.txt\nls: cannot access 'b': No such file or directory", "unclear"),
        (WRITE, {"email": ["This field is required."]}, "unclear"),
        (WRITE, {"timed_out": True, "output": ""}, "unclear"),
        (READ, {"status": "OVER_QUERY_LIMIT", "results": []}, "unclear"),
        (READ, {"status": "error", "id": "req_1", "message": "boom"}, "unclear"),
        ("book_room", "The room is fully booked.", "unclear"),
        ("bash", "a.c:3:5: error: expected ';'\n1 error generated.", "unclear"),
        # Calls that wait for a person.
        (WRITE, {"success": False, "requires_approval": True}, "unclear"),
        (WRITE, "This must be approved by a manager.", "unclear"),
        (WRITE, "Error: GraphInterrupt(())\n Please fix your mistakes.", "unclear"),
        # Verdicts inside a wrapper, and fields for errors that hold none.
        (READ, '```json\n{"error": "locked"}\n```', "refused"),
        (READ, {"meta": {"code": 401}, "data": None}, "refused"),
        (WRITE, "Result(success=False, data=None)", "refused"),
        (WRITE, {"error": {"code": 0, "message": ""}, "id": 4}, "ok"),
        (WRITE, {"code": 0, "message": "ok"}, "ok"),
        (WRITE, {"code": "0", "msg": "success"}, "ok"),
        (WRITE, {"code": 0, "data": None}, "ok"),
        (WRITE, {"error_code": "0000", "error_msg": "Success"}, "ok"),
        # Content that speaks of errors.
        ("check_eligibility", {"eligible": False, "reason": "Cannot return it"}, "unclear"),
        ("revoke_token", "The token is now invalid.", "unclear"),
        (READ, "Booking K-41: seat 4C, 500 Main Street, paid in full.", "ok"),
        (READ, False, "ok"),
        (READ, {"booking_id": "K-41", "content": "ikkunapaikka kiitos"}, "ok"),
        (
            "get_job",
            {"id": 7, "status": "failed", "error": "out of memory", "exit_code": 137},
            "ok",
        ),
        ("get_job", {"booking_id": "K-41", "status": "failed"}, "ok"),
        ("get_payment", {"payment_id": "P-77", "amount": 5, "status": "declined"}, "ok"),
        ("list_runs", [{"id": 1, "success": False}, {"id": 2, "success": False}], "ok"),
        ("read_logs", "ERROR db timeout\nINFO retrying\nERROR db timeout", "ok"),
        ("read_file", "# Errors\n\nIf the disk is not found, you must restart.\n", "ok"),
        ("read_file", "class NotFoundError(Exception):\n    pass\n", "ok"),
        ("get_log", "Traceback (most recent call last):\n  File x\nKeyError: 1", "unclear"),
        ("get_ticket", "Error: cannot log in\n\nThe customer wrote in on Monday.", "unclear"),
        ("validate_address", {"valid": False, "errors": ["no such postcode"]}, "unclear"),
        ("get_address", "500 Internal Way is the address", "ok"),
        ("get_last_error", "ValueError: bad seat", "unclear"),
        ("search_help", "Error 21 means that the door is open.", "unclear"),
        ("search_help", "Error handling in Go: return it as the last value.", "unclear"),
        ("get_issue", "Issue 7: login page not found after deploy", "unclear"),
        ("translate", "Could not agree more!", "unclear"),
        ("run_tests", "41 passed, 0 failed, 0 errors", "ok"),
        ("get_weather", "Sunny and warm all day.", "ok"),
        (
            "fetch_page",
            "東京は日本の首都です。\n人口は約1400万人です。\n多くの区があります。",
            "ok",
        ),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_status_of_one_result(tool, result, status):
    assert status_of(answered(tool, result)) == status


def test_words_that_a_result_repeats_from_its_arguments_say_nothing():
    title = "Upload failed and cannot be retried"
    assert status_of(answered("add_task", f"{title} added", title=title)) == "ok"
    assert status_of(answered("set_job", {"id": 7, "status": "failed"}, status="failed")) == "ok"


def test_a_flagged_error_outranks_everything_and_no_answer_is_unclear():
    assert status_of(ToolCall(WRITE, {}, "Done.", "boom", True, status="ok")) == "refused"
    assert status_of(ToolCall(WRITE, {})) == "unclear"


@pytest.mark.parametrize(
    ("result", "acted"),
    [
        ("Error: the booking is locked", False),
        ({"status": 409, "body": "no"}, False),
        ("Request timed out", True),
        ("rm: cannot remove 'b': No such file or directory", True),
        ({"exit_code": 2, "stderr": "no"}, True),
        ("Varaus on lukittu", True),
    ],
)
def test_only_a_clean_refusal_is_known_to_have_done_nothing(result, acted):
    assert may_have_acted(answered(WRITE, result)) is acted


def test_a_missing_record_is_told_from_an_outage():
    assert says_not_found(answered(READ, "No se encontró la reserva."))
    assert says_not_found(answered(READ, {"status": 404, "body": None}))
    assert not says_not_found(answered(READ, "Error: timeout after 404 ms"))


RECORD = {"booking_id": "K-7", "seat": "4C", "price": 120, "tila": "peruttu"}


def test_a_sentence_from_a_tool_that_gives_records_is_a_refusal():
    assert marked(answered(WRITE, RECORD), answered(WRITE, "Varaus on lukittu")) == [
        "ok",
        "refused",
    ]
    assert marked(answered(WRITE, RECORD), answered(WRITE, "It awaits approval"))[1] == "unclear"
    assert marked(answered("search", [RECORD]), answered("search", "Ei tuloksia"))[1] == "unclear"


def test_an_object_with_the_fields_of_a_looked_up_record_is_that_record():
    record = {"booking_id": "K-41", "status": "voimassa", "luokka": "turisti"}
    write = answered(WRITE, record | {"status": "peruttu"})
    assert marked(write) == ["unclear"]
    assert marked(write, answered(READ, record)) == ["ok", "ok"]


def test_words_that_were_once_flagged_as_an_error_are_one_without_the_flag():
    flagged = ToolCall(WRITE, {"booking_id": "K-9"}, None, "Varaus K-9 on lukittu", True)
    assert marked(flagged, answered(WRITE, "Varaus K-41 on lukittu")) == ["refused"] * 2


def test_the_one_other_reply_of_a_tool_that_flags_its_errors_is_its_success():
    def usual():
        return [answered(WRITE, f"Varaus K-{n} peruttu", booking_id=f"K-{n}") for n in (1, 2, 3)]

    flagged = ToolCall(WRITE, {}, None, "lukittu", True)
    assert marked(*usual()) == ["unclear"] * 3
    assert marked(*usual(), flagged) == ["ok", "ok", "ok", "refused"]
    assert marked(*usual(), answered(WRITE, "Liian myöhäistä"), flagged)[:4] == ["unclear"] * 4


def test_a_read_that_shows_the_change_proves_a_wording_for_other_conversations():
    def conversation(after):
        reads = [answered(READ, RECORD | {"tila": state}) for state in ("voimassa", after)]
        return [reads[0], answered(WRITE, "Varaus K-41 peruttu"), reads[1]]

    for after, status in (("peruttu", "ok"), ("voimassa", "unclear"), ("lennetty", "unclear")):
        elsewhere = answered(WRITE, "Varaus K-5 peruttu", booking_id="K-5")
        mark_statuses([conversation(after), [elsewhere]], Rules())
        assert status_of(elsewhere) == status


def test_a_lookup_that_fills_one_layout_gives_content_in_any_language():
    towns = [answered("hae_saa", f"{town}: {n} astetta") for n, town in enumerate("ABC")]
    assert marked(*towns, answered("hae_saa", "Palvelu on alhaalla")) == ["ok"] * 3 + ["unclear"]


def test_a_lookup_with_ever_new_words_gives_content_and_repeats_its_refusal():
    notes = [answered("get_note", f"muistio {letter * 4}", key=letter) for letter in "abcdefghij"]
    missing = [answered("get_note", "Muistiota ei ole", key=key) for key in "xy"]
    assert marked(*notes, *missing) == ["ok"] * 10 + ["unclear"] * 2


def rule_of(learned, **parts):
    rule = Rule.model_validate(parts)
    rule.learned = signature(rule) if learned else None
    return Rules({WRITE: rule})


@pytest.mark.parametrize("learned", [True, False])
def test_a_rules_wording_settles_a_status_in_any_language(learned):
    rules = rule_of(
        learned,
        deletes="bookings",
        key="booking_id",
        returns="Varaus ${args.booking_id} peruttu",
        refuses={"when": "record.flown", "result": "Varaus ${args.booking_id} on jo lennetty"},
        not_found={"result": {"viesti": "ei löydy"}},
    )
    results = ["Varaus K-41 peruttu", "Varaus K-41 on jo lennetty", {"viesti": "ei löydy"}, "Mitä"]
    statuses = [marked(answered(WRITE, result), rules=rules)[0] for result in results]
    assert statuses == ["ok", "refused", "refused", "unclear"]


def test_only_a_persons_wording_overrules_what_the_result_seems_to_say():
    call = answered(WRITE, "Booking K-41 cannot be used any more")
    parts = {"deletes": "b", "key": "booking_id", "returns": "Booking $unknown be used any more"}
    assert marked(call, rules=rule_of(False, **parts)) == ["ok"]
    assert marked(call, rules=rule_of(True, **parts)) == ["refused"]


def test_a_learned_placeholder_hides_no_refusal():
    rules = rule_of(True, deletes="b", key="booking_id", returns="Varaus $unknown")
    assert marked(answered(WRITE, "Varaus on jo lennetty"), rules=rules) == ["unclear"]


def test_a_sentence_is_a_refusal_where_the_rule_returns_a_record():
    rules = rule_of(True, updates="bookings", key="booking_id", sets={"tila": "peruttu"})
    assert marked(answered(WRITE, "Varaus on lukittu"), rules=rules) == ["refused"]


def test_an_agents_own_spans_get_the_environments_statuses():
    known = [answered(WRITE, "Mitä"), answered(WRITE, "Mitä")]
    known[0].status, known[1].status = "refused", "ok"
    copies = [answered(READ, "Mitä"), answered(WRITE, "Mitä"), answered(WRITE, "Mitä")]
    copy_statuses(known, copies)
    assert list(map(status_of, copies)) == ["unclear", "refused", "ok"]


def test_any_json_gets_a_status():
    chance = random.Random(3)
    names = ["status", "error", "ok", "data", "message", "code", "exit_code", "type", "id", "", "ß"]
    scalars = [
        None,
        True,
        False,
        0,
        404,
        1.5,
        "",
        "٣",
        "Error",
        "{",
        '{"ok": 0}',
        "a: b\nc:",
        " \n",
    ]

    def value(depth):
        kind = chance.randrange(3) if depth else 0
        if kind == 1:
            return [value(depth - 1) for _ in range(chance.randrange(3))]
        if kind == 2:
            return {chance.choice(names): value(depth - 1) for _ in range(chance.randrange(4))}
        return chance.choice(scalars)

    tools = [WRITE, READ, OTHER, ""]
    calls = [ToolCall(chance.choice(tools), value(1), value(3), None, True) for _ in range(3000)]
    mark_statuses([calls[at : at + 5] for at in range(0, 3000, 5)], Rules())
    assert {call.status for call in calls} == {"ok", "refused", "unclear"}
