"""More real stacks, each asked for two orders at once: A1 is found, and B2 fails."""

import pytest

from afterrun.collector.assembly import assemble
from afterrun.collector.importers import read_file
from afterrun.model.spans import Batch
from helpers import TRACES

FOLDER = TRACES / "two-orders"
STACKS = sorted(path.name.removesuffix(".json.gz") for path in FOLDER.glob("*.json.gz"))
ANSWER = "A1 shipped; B2 not found."
# These record only the text that the model was shown, with nothing to mark it as a failure.
UNMARKED = """litellm logfire-openai openinference-litellm-stream openllmetry-indexed-openai
    pydantic-ai-0.2-sub-agent""".split()


def transcript_of(stack, keep=lambda record: True):
    traces = {}
    for batch, _ in read_file(FOLDER / f"{stack}.json.gz"):
        for record in batch.spans:
            traces.setdefault(record.trace_id, Batch()).spans.append(record)
        for record in batch.logs:
            traces.setdefault(next(iter(traces), "logs"), Batch()).logs.append(record)
    [found] = filter(None, (assemble(key, trace.keeping(keep)) for key, trace in traces.items()))
    return found


@pytest.mark.parametrize("stack", STACKS)
def test_the_transcript_matches_the_script(stack):
    found = transcript_of(stack)
    *before, first, second = found.tool_calls
    calls, opening, answer = 2, [], ANSWER
    if "sub-agent" in stack:
        calls, answer = 4, "Expert says A1 shipped."
        opening = [("ask_expert", {"input": "look up A1 and B2"}, ANSWER)]
    elif "handoff" in stack:
        calls, opening = 3, [("transfer_to_orders", {}, {"assistant": "orders"})]
    assert [(call.name, call.arguments, call.result) for call in before] == opening

    name = "mcp__shop__get_order" if "claude" in stack else "get_order"
    assert (first.name, first.arguments) == (name, {"order_id": "A1"})
    assert (second.name, second.arguments) == (name, {"order_id": "B2"})
    assert first.result == {"id": "A1", "status": "shipped"}
    if stack in UNMARKED:
        assert second.result.startswith("no such order")
    else:
        assert second.error and second.result is None

    assert (found.input, found.final_message) == ("Where are orders A1 and B2?", answer)
    assert (found.llm_calls, found.complete, found.warnings) == (calls, True, [])
    counted = stack != "openllmetry-older-anthropic-stream"
    tokens = (100 * calls, 20 * calls) if counted else (None, None)
    assert (found.input_tokens, found.output_tokens) == tokens


@pytest.mark.parametrize("stack", [stack for stack in STACKS if "sub-agent" in stack])
def test_each_step_names_its_agent(stack):
    replies = [m for m in transcript_of(stack).messages if m.role == "assistant"]
    assert [(m.agent, m.content) for m in replies] == [
        ("boss", None),
        ("orders", "Let me check."),
        ("orders", ANSWER),
        ("boss", "Expert says A1 shipped."),
    ]


@pytest.mark.parametrize("stack", ["litellm", "openinference-anthropic-stream"])
def test_a_librarys_own_keys_are_not_the_applications(stack):
    assert transcript_of(stack).attributes == {}


def test_keys_left_over_from_an_earlier_call_do_not_hide_the_reply():
    found = transcript_of("litellm", lambda span: span.name != "raw_gen_ai_request")
    assert found.final_message == ANSWER


def test_a_tools_span_alone_gives_its_arguments_and_its_id():
    found = transcript_of("openllmetry-langgraph-sub-agent", lambda span: ".chat" not in span.name)
    assert [call.arguments for call in found.tool_calls[1:]] == [
        {"order_id": "A1"},
        {"order_id": "B2"},
    ]
    assert all(call.id.startswith("call_") for call in found.tool_calls)
