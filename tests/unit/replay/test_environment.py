"""`load_task(...).environment()`."""

import pytest

import afterrun
from helpers import EXAMPLE, NEW, OLD

A100 = {"order_id": "A-100"}
TASK = EXAMPLE / "evals/tasks/change-address-pending.yaml"


def outcome_after(*addresses):
    environment = afterrun.load_task(TASK).environment()
    for address in addresses:
        environment.call("update_address", A100 | {"address": address})
    return environment.outcome


@pytest.fixture
def environment(example):
    def environment(**changes):
        task = example.yaml(TASK) | changes
        return afterrun.load_task(example.write("evals/tasks/t.yaml", task)).environment()

    return environment


def test_each_environment_is_fresh_and_hands_out_copies():
    task = afterrun.load_task(TASK)
    first = task.environment()
    first.call("get_order", A100).result["status"] = "tampered"
    first.call("update_address", A100 | {"address": NEW})
    assert first.call("get_order", A100).result == A100 | {"status": "pending", "address": NEW}
    assert task.environment().call("get_order", A100).result["address"] == OLD


def test_the_outcome_has_state_changes_and_writes():
    outcome = outcome_after("detour", NEW)
    [change] = outcome.changes
    assert (change.table, change.key) == ("orders", "A-100")
    assert (change.before["address"], change.after["address"]) == (OLD, NEW)
    assert [write.arguments["address"] for write in outcome.writes] == ["detour", NEW]
    assert outcome.state["orders"]["A-100"]["address"] == NEW
    with pytest.raises(afterrun.Unknown):
        outcome.state["orders"].get("A-200")


def test_outcomes_compare_by_where_they_end():
    assert outcome_after("detour", NEW).same_as(outcome_after(NEW)) is True
    assert outcome_after(NEW, OLD).same_as(outcome_after()) is True
    assert outcome_after(NEW).same_as(outcome_after("other")) is False


def test_a_gap_hides_the_outcome_only_if_it_might_have_written(environment):
    env = environment(input="A-100 and A-200")
    assert env.call("get_order", {"order_id": "A-200"}).source == "gap"
    assert env.outcome.same_as(outcome_after()) is True
    assert env.call("refund", A100).source == "gap"
    assert env.outcome.same_as(outcome_after()) is None


@pytest.mark.parametrize("made_up", ["A-999", "A-10", "a-100"])
def test_a_made_up_id_gets_the_tools_refusal(environment, made_up):
    env = environment()
    for tool, more in [("get_order", {}), ("update_address", {"address": NEW})]:
        answer = env.call(tool, {"order_id": made_up} | more)
        assert (answer.result, answer.error, answer.source) == (None, "order not found", "state")
    assert env.outcome.writes == []


def test_an_id_that_the_real_tool_did_not_find_stays_not_found(environment):
    refusal = {"error": "order not found"}
    recorded = {
        "calls": [{"tool": "get_order", "arguments": {"order_id": "A-9"}, "result": refusal}]
    }
    env = environment(input="Where is A-9?", recorded=recorded)
    assert env.call("get_order", {"order_id": "A-9"}).result == refusal
    assert (
        env.call("update_address", {"order_id": "A-9", "address": NEW}).error == "order not found"
    )


def test_a_write_that_the_real_tool_refused_is_never_accepted(environment):
    write = A100 | {"address": NEW}
    recorded = {"calls": [{"tool": "update_address", "arguments": write, "error": "locked"}]}
    env = environment(recorded=recorded)
    assert (env.call("update_address", write).error, env.outcome.changes) == ("locked", [])
    assert env.call("update_address", A100 | {"address": "other"}).source == "gap"


def test_a_recording_is_served_only_for_its_arguments_and_until_a_write(example, environment):
    rules = example.yaml("evals/tools.yaml")
    rules["tools"]["quote"] = {"touches": "nothing"}
    example.write("evals/tools.yaml", rules)
    env = environment(recorded={"calls": [{"tool": "quote", "arguments": A100, "result": 12}]})
    assert (env.call("quote", A100).result, env.call("quote", A100).source) == (12, "recorded")
    assert env.call("quote", {"order_id": "A-200"}).source == "gap"
    env.call("update_address", A100 | {"address": NEW})
    assert env.call("quote", A100).source == "gap"


def test_an_argument_that_the_rule_does_not_cover_is_a_gap(environment):
    answer = environment().call("update_address", A100 | {"address": NEW, "express": True})
    assert answer.source == "gap" and "express" in answer.error


def test_a_tool_can_be_said_to_touch_nothing(example, environment):
    rule = {"touches": "nothing", "returns": "Sent to ${args.to}."}
    example.write("evals/tools.yaml", {"tools": {"notify": rule}})
    env = environment()
    assert (env.call("notify", {"to": "ana"}).result, env.outcome.changes) == ("Sent to ana.", [])


def test_a_gap_gives_the_call_the_nearest_recording_and_lines_that_close_it(example, environment):
    rule = {"quote": {"touches": "nothing"}}
    example.write("evals/tools.yaml", {"tools": rule})
    calls = [{"tool": "quote", "arguments": {"to": to}, "result": 9} for to in ("Lyon", "Porto")]
    message = environment(recorded={"calls": calls}).call("quote", {"to": "Oporto"}).error
    headline, _, nearest, *_ = message.splitlines()
    assert 'quote({"to": "Oporto"})' in headline and nearest == '  quote({"to": "Porto"}) gave 9'
    lines = example.write("lines.yaml", message.partition("the task:\n")[2].replace("RESULT", "7"))
    assert environment(**example.yaml(lines)).call("quote", {"to": "Oporto"}).result == 7


WRITERS = {
    "open_claim": {
        "creates": "claims",
        "sets": {"id": "${new_id('C-', '9999')}", "why": "$args.why", "at": "${now()}"},
    },
    "close_claim": {"updates": "claims", "key": "id", "sets": {"closed": True}},
    "reprice": {
        "updates": "orders",
        "key": "order_id",
        "sets": {"total": "$unknown"},
        "unexplained": ["coupon"],
        "returns": {"order_id": "$args.order_id", "total": "$record.total"},
    },
}


@pytest.fixture
def writers(example, environment):
    example.write("evals/tools.yaml", {"tables": {"claims": {"key": "id"}}, "tools": WRITERS})
    return environment


def test_fresh_ids_and_times_never_make_equal_outcomes_differ(writers):
    def outcome(reasons, closing, now):
        env = writers(now=now)
        ids = {why: env.call("open_claim", {"why": why}).result["id"] for why in reasons}
        assert len(set(ids.values())) == len(reasons)
        env.call("close_claim", {"id": ids[closing]})
        return env.outcome

    one = outcome(["late", "broken"], "late", "2026-01-01")
    assert one.same_as(outcome(["broken", "late"], "late", "2026-06-01")) is True
    assert one.same_as(outcome(["late", "broken"], "broken", "2026-01-01")) is False
    assert one.same_as(outcome(["late"], "late", "2026-01-01")) is False


def test_partly_known_writes_are_the_same_only_with_the_same_arguments(writers):
    def outcome(coupon):
        env = writers()
        assert env.call("reprice", A100 | {"coupon": coupon}).estimated == ["total"]
        return env.outcome

    assert outcome("TEN").same_as(outcome("TEN")) is True
    assert outcome("TEN").same_as(outcome("HALF")) is None
    assert outcome("TEN").same_as(writers().outcome) is False
    with pytest.raises(afterrun.Unknown):
        outcome("TEN").state["orders"]["A-100"]["total"]


@pytest.mark.parametrize(
    "formula", ["__import__('os')", "args.a.upper()", "[x for x in args]", "9 ** 9", "1 +"]
)
def test_a_formula_is_no_python(example, formula):
    rule = {"touches": "nothing", "returns": f"${{{formula}}}"}
    example.write("evals/tools.yaml", {"tools": {"t": rule}})
    with pytest.raises(afterrun.AfterrunError, match=r"tools\.yaml"):
        afterrun.load_task(example.root / "evals/tasks" / TASK.name)
