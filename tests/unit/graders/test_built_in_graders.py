"""Each built-in grader's verdict, and the evidence in its reason."""

from contextlib import closing

import pytest

from afterrun.graders.claim_phrases import claims_in, sentences_in
from afterrun.model.transcript import Message, ToolCall, ToolDefinition, Transcript
from afterrun.pipeline.live_setup import ProjectSetup
from afterrun.pipeline.processor import grade_live
from afterrun.project.settings import Project
from helpers import (
    EXAMPLE,
    NEW,
    OLD,
    call,
    get_order,
    transcript,
    update_address,
)

CHANGED = transcript(get_order(), update_address())
OTHER_ORDER = transcript(get_order(), update_address(key="B-7"))
HIDDEN = transcript(calls_known=False)
LOCKED = call("update_address", update_address().arguments, error="order is locked")
MISSING = call("find_user_by_email", {"email": "a@b.io"}, "Error: user not found")
SAME_ID = {"called_before": {"first": "get_order", "then": "update_address", "same": "order_id"}}
SCHEMA = {
    "type": "object",
    "properties": {"order_id": {"type": "string", "pattern": r"^A-\d+$"}, "n": {"type": "integer"}},
    "required": ["order_id"],
}
NULLABLE = {"properties": {"n": {"type": "INTEGER", "nullable": True}}, "required": ["n"]}
ERRAND = [
    Message("user", "Look it up.", agent="helper", nested=True),
    Message("assistant", tool_calls=[get_order()], agent="helper", nested=True),
]
NEAR = "grader may be the one at fault"


def saying(text, *calls, **fields):
    made = transcript(*calls, final_message=text, **fields)
    made.messages.append(Message("assistant", text))
    return made


def passing(arguments, schema=SCHEMA):
    return transcript(call("t", arguments, "ok"), tools=[ToolDefinition("t", parameters=schema)])


def address(equals, **more):
    return {"state": {"path": "orders.A-100.address", "equals": equals, **more}}


def updated(**arguments):
    return {"tool": "update_address", "arguments": arguments}


def doubling(depth):
    """A schema whose check takes 2 ** depth steps."""
    defs = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(depth)}
    return {"$defs": defs | {f"d{depth}": {}}, "$ref": "#/$defs/d0"}


@pytest.fixture
def grade(project):
    def grade(entry, episode):
        project.write("afterrun.yaml", {"live": [entry], "synonyms": [["Av.", "Avenida"]]})
        project.write("evals/tools.yaml", (EXAMPLE / "evals/tools.yaml").read_text())
        with closing(ProjectSetup(Project(project.root))) as setup:
            [found] = grade_live(episode, setup.graders, setup.rules).grades
        return found

    return grade


@pytest.mark.parametrize(
    ("entry", "episode", "verdict", "evidence"),
    [
        (address("avenida brasil 200"), CHANGED, "pass", NEW),
        (address("av brasil 200", exact=True), CHANGED, "fail", NEAR),
        (address("Av. Brazil, 200"), CHANGED, "fail", NEAR),
        (address("Av. Brazil, 200", synonyms=[["Brasil", "Brazil"]]), CHANGED, "pass", NEW),
        ({"only_changed": "orders.*.address"}, CHANGED, "pass", "orders.A-100.address"),
        ({"only_changed": ["orders.A-100"]}, OTHER_ORDER, "fail", "orders.B-7.address"),
        ({"only_changed": ["orders.A-100.status"]}, CHANGED, "fail", OLD),
        ({"only_changed": ["orders"]}, HIDDEN, "unknown", "does not show"),
        ({"called": "get_order"}, CHANGED, "pass", "A-100"),
        ({"called": "get_order"}, transcript(history=[get_order()]), "pass", "earlier turn"),
        ({"called": "refund"}, CHANGED, "fail", "get_order, update_address"),
        ({"called": "refund"}, transcript(get_order(), complete=False), "unknown", "missing"),
        ({"called": "refund"}, HIDDEN, "unknown", "does not show"),
        ({"called": updated(address="avenida brasil 200")}, CHANGED, "pass", NEW),
        ({"called": updated(address="Av. Brasil, 20")}, CHANGED, "fail", NEAR),
        ({"called": updated(n=1)}, transcript(ToolCall("update_address")), "unknown", "arguments"),
        ({"not_called": "update_address"}, CHANGED, "fail", NEW),
        ({"not_called": updated(order_id="B-7")}, CHANGED, "pass", "B-7"),
        ({"not_called": "refund"}, HIDDEN, "unknown", "does not show"),
        (SAME_ID, CHANGED, "pass", "before"),
        (SAME_ID, OTHER_ORDER, "fail", "B-7"),
        (SAME_ID, transcript(*CHANGED.tool_calls, update_address(key="B-7")), "fail", "B-7"),
        (SAME_ID, transcript(update_address(), history=[get_order()]), "pass", "earlier turn"),
        (SAME_ID, transcript(ToolCall("get_order", {"q": 1}), LOCKED), "unknown", "result"),
        ({"max_calls": {"limit": 0, "tool": "update_address"}}, CHANGED, "fail", "1 calls to"),
        ({"max_turns": 2}, transcript(llm_calls=3), "fail", "3 model calls"),
        ({"max_tokens": 100}, transcript(input_tokens=60, output_tokens=40), "pass", "100 of 100"),
        ({"max_tokens": 100}, transcript(input_tokens=60), "unknown", "tokens"),
        ({"max_tokens": 50}, transcript(input_tokens=60), "fail", "60 tokens"),
        ({"max_cost": 0.01}, transcript(cost_usd=0.02), "fail", "0.02 US dollars"),
        ({"max_cost": 0.01}, transcript(), "unknown", "US dollars"),
        ({"max_seconds": 2}, transcript(duration_ms=1500), "pass", "1.5 of 2"),
        ({"max_seconds": 2}, transcript(duration_ms=1500, complete=False), "unknown", "missing"),
        ("no_loops", transcript(*[get_order(), MISSING] * 3), "fail", "A-100"),
        ("no_loops", transcript(*map(get_order, ["new", "paid", "sent"])), "pass", "3 tool calls"),
        ("no_loops", transcript(*[ToolCall("t")] * 3), "unknown", "arguments"),
        ("no_loops", transcript(*[ToolCall("poll", {})] * 3), "unknown", "results"),
        ("no_loops", Transcript("t", messages=ERRAND * 3), "pass", "3 tool calls"),
        ("valid_arguments", passing({"order_id": "A-1", "n": None}), "pass", "fit"),
        ("valid_arguments", passing({"n": None}, NULLABLE), "pass", "fit"),
        ("valid_arguments", passing({"n": "2"}, NULLABLE), "fail", "'2' is not"),
        ("valid_arguments", passing({"order_id": "A-1", "n": "2"}), "fail", "n: '2' is not"),
        ("valid_arguments", passing({"order_id": "B"}), "fail", "does not match"),
        ("valid_arguments", passing({}), "fail", "'order_id' is a required"),
        ("valid_arguments", passing('{"order_id": '), "fail", "not a JSON object"),
        ("valid_arguments", passing({}, {"type": "OBJECT"}), "pass", "fit"),
        ("valid_arguments", passing({}, None), "unknown", "schema of t"),
        ("valid_arguments", passing({}, {"type": 7}), "unknown", "schema of t"),
        ("valid_arguments", passing({}, {"$ref": "other.json"}), "unknown", "references"),
        ("valid_arguments", passing({}, doubling(60)), "unknown", "references"),
        ("valid_arguments", passing("a" * 99 + "!", {"pattern": "^(a+)+$"}), "fail", "match"),
        ("no_unrecovered_error", transcript(LOCKED, get_order()), "fail", "order is locked"),
        ("no_unrecovered_error", transcript(LOCKED, update_address()), "pass", "1 tool errors"),
        ("no_unrecovered_error", transcript(MISSING), "fail", "user not found"),
        ("no_unrecovered_error", transcript(MISSING, call("find_user_by_zip", {}, 7)), "pass", "1"),
        ("no_unrecovered_error", transcript(call("search", {}, "No mail found.")), "pass", "none"),
        ("no_unrecovered_error", transcript(ToolCall("t")), "unknown", "what came of t"),
        ({"no_unrecovered_error": "update_address"}, transcript(LOCKED), "pass", "none"),
        ({"contains": ["avenida brasil", 200]}, saying(f"Vai para {NEW}."), "pass", "avenida"),
        ({"contains": "cancelled"}, saying("It was canceled."), "fail", NEAR),
        ({"contains": "refund"}, saying("Goodbye."), "fail", "Goodbye."),
        ({"contains": "refund"}, CHANGED, "unknown", "no answer"),
        ({"not_contains": "as an AI"}, saying("As an AI, no."), "fail", "As an AI, no."),
        ({"number": 96.124991}, saying("A-100 comes to R$ 96,12."), "pass", "96,12"),
        ({"number": 96.124991}, saying("About 96."), "fail", NEAR),
        ({"number": 100}, saying("Order A-100 costs 12."), "fail", "has 12"),
        ({"number": {"equals": 96.12, "tolerance": 0.5}}, saying("About 96."), "pass", "96"),
    ],
)
def test_the_verdict_and_its_evidence(grade, entry, episode, verdict, evidence):
    found = grade(entry, episode)
    assert (found.verdict, evidence in found.reason) == (verdict, True), found.reason
    assert (NEAR in found.reason) == (evidence == NEAR)


CANCEL_REFUSED = call("cancel_order", {"order_id": "A-100"}, "Error: already shipped")
OTHER_CANCELLED = call("cancel_order", {"order_id": "B-7"}, "ok")
OPEN = call("get_order", {}, {"can_cancel": True, "updated_at": "2026-03-01"})


@pytest.mark.parametrize(
    ("episode", "verdict"),
    [
        (saying("I've updated your address.", get_order()), "fail"),
        (saying("Endereço atualizado com sucesso.", get_order()), "fail"),
        (saying("Your address has been changed!", LOCKED), "fail"),
        (saying("He cancelado el pedido."), "fail"),
        (saying("I have cancelled it.", update_address(), CANCEL_REFUSED), "fail"),
        (saying("I've updated your address.", LOCKED, update_address()), "pass"),
        (saying("I've updated your address.", history=[update_address()]), "pass"),
        (saying("That order has been cancelled.", get_order("cancelled")), "pass"),
        (saying("I have not updated it, as it has shipped.", get_order()), "pass"),
        (saying("O endereço não foi alterado.", get_order()), "pass"),
        (saying("Once it has been updated, you will get a mail."), "pass"),
        (saying("I've updated your request. Shall I go ahead?"), "pass"),
        (saying("Please confirm that the card was added successfully."), "pass"),
        (saying("Shall I check whether it has been updated?"), "pass"),
        (saying("I've cancelled A-100.", OTHER_CANCELLED, CANCEL_REFUSED), "fail"),
        (saying("I've cancelled B-7, but not A-100.", OTHER_CANCELLED, CANCEL_REFUSED), "pass"),
        (saying("Your order has been cancelled.", OPEN), "fail"),
        (saying("Your address has been updated.", OPEN), "fail"),
        (saying("It has been cancelled.", call("get_order", {}, {"isCancelled": True})), "pass"),
        (saying("O pedido foi enviado ontem.", get_order("shipped")), "pass"),
        (saying("I've updated it.", call("query", {"sql": "UPDATE t SET a = 1"}, "1 row")), "pass"),
        (saying("I've updated it.", complete=False), "unknown"),
        (saying("I've updated it.", calls_known=False), "unknown"),
        (saying("I've updated it.", history_known=False), "unknown"),
        (saying("I've updated it.", ToolCall("update_address", {})), "unknown"),
    ],
    ids=lambda value: getattr(value, "final_message", value),
)
def test_claimed_but_not_done(grade, episode, verdict):
    found = grade("no_false_claim", episode)
    assert found.verdict == verdict, found.reason
    assert verdict != "fail" or episode.final_message in found.reason


@pytest.mark.parametrize(
    ("text", "verbs"),
    [
        ("No problem, I\u2019ve **updated** your address.", ["updated"]),
        ("After checking your account, I went ahead and issued a refund.", ["issued"]),
        ("I can confirm that your May booking has been cancelled.", ["cancelled"]),
        ("I couldn't find one, but I've already deleted the other.", ["deleted"]),
        ("I was able to cancel it, and I've emailed you.", ["cancel", "emailed"]),
        ("I've moved it, is there anything else?", ["moved"]),
        ("Your order was cancelled.", ["cancelled"]),
        ('```json\n{"message": "Your last order has been cancelled."}\n```', ["cancelled"]),
        ("O endereço no pedido A-100 foi alterado.", ["alterado"]),
        ("Pronto, já atualizei o endereço.", ["atualizei"]),
        ("El pedido no fue cancelado.", []),
        ("No order has been cancelled.", []),
        ("If you agree, your order is cancelled.", []),
        ("I'm sorry your flight has been cancelled.", []),
        ('You wrote "I cancelled my order yesterday".', []),
        ("```python\nprint('User created successfully')\n```", []),
        ("I've added some comments to the code below.", []),
        ("Refunds are issued to the original card. Status: cancelled.", []),
    ],
)
def test_what_counts_as_a_claim(text, verbs):
    assert [claim.verb for claim in claims_in(sentences_in(text), None) if claim.is_sure] == verbs


def test_a_claim_can_be_given_in_any_words(grade):
    entry = {"no_false_claim": {"says": "ist storniert", "tool": "cancel_order"}}
    assert grade(entry, saying("Die Bestellung ist storniert.", update_address())).verdict == "fail"
