"""Conventions that no real export here covers, written from their documentation."""

import json

import pytest

from afterrun.project.settings import Price
from helpers import (
    asks,
    assembled,
    chat,
    event,
    log,
    said,
    span,
    tool_span,
)

HELLO = [said("user", "hello")]
CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"id": 7}'}}
TOOL_USE = {"type": "tool_use", "id": "c1", "name": "look", "input": {"id": 7}}


def calls(transcript):
    return [(c.name, c.arguments, c.result, c.error) for c in transcript.tool_calls]


def indexed(prefix, *messages):
    return {
        f"{prefix}.{n}.{k}": v for n, message in enumerate(messages) for k, v in message.items()
    }


def test_the_indexed_form():
    asking = {"role": "assistant", "tool_calls.0.id": "c1", "tool_calls.0.name": "look"}
    asking["tool_calls.0.arguments"] = '{"id": 7}'
    earlier = [{"role": ("user", "assistant")[n % 2], "content": f"m{n}"} for n in range(10)]
    opening = [{"role": "system", "content": "be kind"}, *earlier]
    opening.append({"role": "user", "content": [{"type": "text", "text": "hello"}]})
    result = {"role": "tool", "tool_call_id": "c1", "content": '{"ok": true}'}
    common = {"llm.request.type": "chat", "gen_ai.usage.prompt_tokens": 9}
    common |= {"gen_ai.usage.completion_tokens": 2, "llm.request.functions.0.name": "look"}
    found = assembled(
        span(
            1, {"traceloop.span.kind": "workflow", "traceloop.association.properties.user_id": "u"}
        ),
        span(2, common | indexed("gen_ai.prompt", *opening) | indexed("gen_ai.completion", asking)),
        span(
            3,
            common
            | indexed("gen_ai.prompt", *opening, asking, result)
            | indexed(
                "gen_ai.completion", {"role": "thinking", "content": "hm"}, {"content": "hi"}
            ),
        ),
    )
    assert (found.system_prompt, found.input, found.final_message) == ("be kind", "hello", "hi")
    assert calls(found) == [("look", {"id": 7}, {"ok": True}, None)]
    assert (found.input_tokens, found.user_id, found.messages[-1].reasoning) == (18, "u", "hm")
    assert (len(found.history), [tool.name for tool in found.tools]) == (10, ["look"])


def test_a_prompt_templates_name_is_no_message():
    found = assembled(span(1, chat(HELLO, "hi") | {"gen_ai.prompt.name": "greeting"}))
    assert [message.content for message in found.messages] == ["hello", "hi"]


def test_prompt_and_completion_events():
    events = [
        event("gen_ai.content.prompt", **{"gen_ai.prompt": [{"role": "user", "content": "hello"}]}),
        event(
            "gen_ai.content.completion",
            **{"gen_ai.completion": [{"role": "assistant", "content": "hi"}]},
        ),
    ]
    found = assembled(span(1, {"gen_ai.request.model": "m"}, events=events))
    assert (found.input, found.final_message, found.model) == ("hello", "hi", "m")


def test_log_events_named_by_attribute_with_the_calls_beside_the_message():
    logs = [
        log("", {"event.name": "gen_ai.user.message"}, {"content": "hello"}, at=1, trace=1),
        log("gen_ai.choice", body={"message": {}, "tool_calls": [CALL]}, at=2, trace=1),
        log("gen_ai.choice", body={"index": 1, "message": {"content": "other"}}, at=3, trace=1),
    ]
    found = assembled(span(1, {"gen_ai.operation.name": "chat"}), logs=logs)
    assert (found.input, calls(found)) == ("hello", [("look", {"id": 7}, None, None)])


ANTHROPIC = (
    {"system": "be kind", "messages": [{"role": "user", "content": "hello"}]},
    {
        "type": "message",
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "hm"},
            {"type": "text", "text": "wait"},
            TOOL_USE,
        ],
        "usage": {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 20},
    },
)
RESPONSES = (
    {"instructions": "be kind", "input": "hello"},
    {
        "output": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
            {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "output_text", "text": "wait"}],
            },
            {"type": "function_call", "call_id": "c1", "name": "look", "arguments": '{"id": 7}'},
        ],
        "usage": {
            "input_tokens": 100,
            "input_tokens_details": {"cached_tokens": 40},
            "output_tokens": 20,
        },
    },
)
GEMINI = (
    {
        "contents": [{"role": "user", "parts": [{"text": "hello"}]}],
        "config": {"system_instruction": "be kind"},
    },
    {
        "candidates": [
            {
                "content": {
                    "role": "model",
                    "parts": [
                        {"text": "hm", "thought": True},
                        {"text": "wait"},
                        {"functionCall": {"name": "look", "args": {"id": 7}}},
                    ],
                }
            }
        ],
        "usageMetadata": {"promptTokenCount": 100, "cachedContentTokenCount": 40}
        | {"candidatesTokenCount": 15, "thoughtsTokenCount": 5},
    },
)


@pytest.mark.parametrize(
    "bodies", [ANTHROPIC, RESPONSES, GEMINI], ids=["anthropic", "responses", "gemini"]
)
@pytest.mark.parametrize(
    ("kind", "given", "returned"),
    [
        ({"mlflow.spanType": '"CHAT_MODEL"'}, "mlflow.spanInputs", "mlflow.spanOutputs"),
        (
            {"langfuse.observation.type": "generation"},
            "langfuse.observation.input",
            "langfuse.observation.output",
        ),
        ({"langsmith.span.kind": "llm"}, "gen_ai.prompt", "gen_ai.completion"),
    ],
    ids=["mlflow", "langfuse", "langsmith"],
)
def test_providers_own_bodies_read_alike_in_any_dialect(bodies, kind, given, returned):
    found = assembled(span(1, kind | {given: bodies[0], returned: bodies[1]}))
    assert (found.system_prompt, found.input) == ("be kind", "hello")
    assert (found.messages[-1].reasoning, found.messages[-1].content) == ("hm", "wait")
    assert calls(found) == [("look", {"id": 7}, None, None)]
    assert (found.input_tokens, found.cache_read_tokens, found.output_tokens) == (100, 40, 20)


def mcp(**more):
    return {
        "mcp.method.name": "tools/call",
        "gen_ai.tool.name": "look",
        "jsonrpc.request.id": "4",
    } | more


@pytest.mark.parametrize("server_parent", [4, 1], ids=["context passed", "context lost"])
def test_three_spans_of_one_mcp_call_are_one_call(server_parent):
    reply = {"content": [{"type": "text", "text": "no such id"}], "isError": True}
    outer = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "shop_look"}
    found = assembled(
        span(1),
        span(2, {"mcp.method.name": "tools/list"}),
        span(3, outer, until=9),
        span(4, mcp(**{"gen_ai.tool.call.arguments": {"id": 7}}), parent=3, until=8),
        span(
            5, mcp(**{"gen_ai.tool.call.result": reply, "error.type": "tool_error"}), server_parent
        ),
    )
    assert calls(found) == [("shop_look", {"id": 7}, None, "no such id")]


def test_two_mcp_calls_at_once_stay_two():
    found = assembled(span(1), span(2, mcp(), until=9), span(3, mcp(**{"jsonrpc.request.id": "5"})))
    assert len(found.tool_calls) == 2


def test_retrieval_is_a_message_and_no_tool_call():
    retriever = {"openinference.span.kind": "RETRIEVER", "input.value": "refunds"}
    retriever["retrieval.documents.0.document.content"] = "30 days"
    found = assembled(span(1), span(2, retriever), span(3, chat(HELLO, "hi")))
    assert [message.role for message in found.messages] == ["user", "retrieval", "assistant"]
    assert json.loads(found.messages[1].content) == {
        "query": "refunds",
        "documents": [{"content": "30 days"}],
    }
    assert found.tool_calls == []


def test_a_remote_agents_span_alone_gives_its_exchange_and_nothing_more():
    alone = chat(HELLO, "hi", usage__input_tokens=5, usage__output_tokens=1)
    found = assembled(span(1, alone | {"gen_ai.operation.name": "invoke_agent"}))
    assert (found.input, found.final_message, found.input_tokens) == ("hello", "hi", 5)
    assert (found.llm_calls, found.calls_known) == (None, False)


def test_embeddings_are_no_model_call():
    assert (
        assembled(span(1, {"gen_ai.request.model": "e", "llm.request.type": "embedding"})) is None
    )


def test_a_failed_model_call_that_was_retried_is_counted_and_costs_nothing():
    failed = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": HELLO, "error.type": "429"}
    found = assembled(span(1), span(2, failed), span(3, chat(HELLO, "hi", usage__input_tokens=5)))
    assert (found.llm_calls, found.input_tokens, found.complete) == (2, 5, True)
    assert [message.content for message in found.messages] == ["hello", "hi"]


def test_a_handoff_names_each_steps_agent():
    found = assembled(
        span(1),
        span(2, {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "triage"}, until=5),
        span(3, chat(HELLO, asks("transfer", {})), parent=2),
        span(4, tool_span("transfer", {}, "ok"), parent=2),
        span(6, {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "billing"}, until=9),
        span(7, chat(HELLO, "refunded"), parent=6),
    )
    assert [message.agent for message in found.messages] == [None, "triage", "billing"]
    assert found.final_message == "refunded"


@pytest.mark.parametrize(
    ("counts", "totals"),
    [
        ({"input_tokens": 100, "cache_read.input_tokens": 40}, (100, 20)),
        ({"input_tokens": 100, "cache_read.input_tokens": 40, "total_tokens": 120}, (100, 20)),
        ({"input_tokens": 100, "cache_read_input_tokens": 40, "total_tokens": 160}, (140, 20)),
        ({"input_tokens": 3, "cache_read_tokens": 40, "cache_write.input_tokens": 7}, (50, 20)),
        ({"input_tokens": 100, "reasoning.output_tokens": 5}, (100, 20)),
        ({"input_tokens": 100, "reasoning_tokens": 5, "total_tokens": 125}, (100, 25)),
        ({"input_tokens": "100", "reasoning_tokens": 500}, (100, 520)),
        ({"input_tokens": -1}, (None, 20)),
    ],
)
def test_cache_and_reasoning_are_counted_once(counts, totals):
    usage = {f"gen_ai.usage.{name}": n for name, n in (counts | {"output_tokens": 20}).items()}
    found = assembled(span(1, chat(HELLO, "hi") | usage))
    assert (found.input_tokens, found.output_tokens) == totals


def test_langfuses_own_counts_do_not_overlap():
    counts = {"input": 60, "input_cached_tokens": 40, "output": 15, "output_reasoning_tokens": 5}
    found = assembled(
        span(
            1,
            {
                "langfuse.observation.type": "generation",
                "langfuse.observation.usage_details": counts,
            },
        )
    )
    assert (found.input_tokens, found.output_tokens, found.reasoning_tokens) == (100, 20, 5)


def cost(model, prices=None, **more):
    used = {
        "usage__input_tokens": 1000,
        "usage__cache_read__input_tokens": 400,
        "usage__output_tokens": 100,
    }
    return assembled(
        span(1, chat(HELLO, "hi", request__model=model, **used | more)), prices=prices
    ).cost_usd


def test_prices():
    own = {"claude-3-5-sonnet": Price(input=1, output=10, cache_read=0.5)}
    dated = "us.anthropic.claude-3-5-sonnet-20241022-v2:0"
    assert cost(dated, own, usage__cost=9) == pytest.approx((600 * 1 + 400 * 0.5 + 100 * 10) / 1e6)
    assert cost(dated) == cost("claude-3-5-sonnet") > 0
    assert cost("openai/gpt-4o-mini-2024-07-18") == pytest.approx(
        (600 * 0.15 + 400 * 0.075 + 60) / 1e6
    )
    assert (cost("home-made"), cost("home-made", usage__cost=9)) == (None, 9)


def test_claudes_raw_bodies_give_the_system_prompt_and_its_placeholders_are_no_text():
    turn = {"prompt.id": "p1"}
    logs = [
        log("claude_code.api_request_body", turn | {"body": ANTHROPIC[0]}, at=2, trace=1),
        log(
            "claude_code.api_response_body",
            turn | {"body": ANTHROPIC[1], "request_id": "r1"},
            at=3,
            trace=1,
        ),
    ]
    asking = span(
        2, {"request_id": "r1", "stop_reason": "tool_use"}, name="claude_code.llm_request"
    )
    hidden = span(1, {"user_prompt": "<REDACTED>"}, name="claude_code.interaction")
    found = assembled(hidden, asking, logs=logs)
    assert (found.system_prompt, found.input, found.input_tokens) == ("be kind", "hello", 100)
    without = assembled(hidden, asking)
    assert without.input is None and "OTEL_LOG_USER_PROMPTS" in without.warnings[0]


def test_a_call_that_only_the_next_input_lists_is_paired_with_its_own_span():
    one, two = asks("look", {"id": 1}, "a"), asks("look", {"id": 2}, "b")
    found = assembled(
        span(1),
        span(2, chat(HELLO, two)),
        span(3, tool_span("look", {"id": 1}, "one", id="")),
        span(4, tool_span("look", {"id": 2}, "two", id="")),
        span(5, chat([*HELLO, said("assistant", one, two)], "done")),
    )
    assert calls(found) == [("look", {"id": 1}, "one", None), ("look", {"id": 2}, "two", None)]


def test_http_attributes_are_the_applications_only_outside_model_calls():
    call = chat(HELLO, "hi") | {"url.path": "/v1/messages", "afterrun.outcome": "refunded"}
    found = assembled(span(1, {"http.route": "/chat"}), span(2, call))
    assert found.attributes == {"http.route": "/chat", "afterrun.outcome": "refunded"}
