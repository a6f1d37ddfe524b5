"""Which of an agent's spans show a tool that ran outside the environment."""

import pytest

import afterrun
from afterrun.collector.otlp.decoding import from_json
from afterrun.replay.agents.diagnosis import check_no_tool_ran_outside
from afterrun.replay.trials.attempt import Attempt
from helpers import chat, request, span, tool_span

SHIPPED = "change-address-shipped"


def ran(name, error=None):
    status = {"status": {"code": 2, "message": error}} if error else {}
    return span(2, tool_span(name, {}, "done"), **status)


OUTPUT_FUNCTION = {"logfire.msg": "running output function: wrap_up"}


def agent_named(name):
    return span(3, {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name})


@pytest.mark.parametrize(
    ("spans", "is_outside"),
    [
        ([ran("get_order")], False),
        ([ran("mcp__shop__get_order")], False),
        ([ran("listed")], False),
        ([ran("calculate")], False),
        ([ran("final_result")], False),
        ([span(2, tool_span("wrap_up", {}, "done") | OUTPUT_FUNCTION)], False),
        ([span(2, tool_span("ask_billing", {}, {"update": None, "goto": "billing"}))], False),
        ([span(2, tool_span("mail", {}, {"update": {"sent": 1}, "goto": []}))], True),
        ([ran("transfer_to_billing_agent"), agent_named("Billing Agent")], False),
        ([ran("research"), span(3, chat([], "Found it."), parent=2)], False),
        ([ran("mail", "1 validation error for mail")], False),
        ([ran("wrapped", "Error running tool")], False),
        ([ran("mail", "the mailbox is full")], True),
        ([ran("transfer_to_savings"), agent_named("Billing Agent")], True),
        ([ran("wrapped")], True),
    ],
)
def test_which_spans_show_a_tool_outside(example, spans, is_outside):
    rules = example.yaml("evals/tools.yaml")
    rules["tools"]["calculate"] = {"real": True}
    example.write("evals/tools.yaml", rules)
    attempt = Attempt(afterrun.load_task(example.root / f"evals/tasks/{SHIPPED}.yaml"))
    attempt.call("get_order", {"order_id": "A-100"})
    attempt.add_telemetry(from_json(request(span(1), *spans)).batch)
    try:
        check_no_tool_ran_outside(attempt, unwrapped=["listed"], wrapped=["wrapped"])
    except afterrun.AfterrunError as error:
        assert is_outside, error
    else:
        assert not is_outside
