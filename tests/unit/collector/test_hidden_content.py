"""Masks and object reprs are missing content, wherever they stand."""

import io
import json
from concurrent.futures import Future

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterrun.collector.attributes import message_placeholder
from helpers import asks, assembled, chat, returns, said, span, tool_span
from turns import logged


async def reply():
    yield


def coroutine_repr():
    async def answer(): ...

    made = answer()
    made.close()
    return repr(made)


MASKS = [
    "********",
    "<content not captured>",
    *("redacted-by-litellm", "__REDACTED__", "<REDACTED>", "[redacted]", "<elided>", "[Filtered]"),
    *("[Scrubbed due to 'auth']", "<fully masked due to failed mask function>", "<replaced>"),
    *("<not serializable object of type: Stream>", "[tool output omitted]", "[REDACTED_EMAIL]"),
]
OBJECTS = [
    "#<Enumerator:0x000055d>",
    "[Function: stream]",
    *(repr(reply()), coroutine_repr(), repr(n for n in ()), repr(io.BytesIO()), repr(Future())),
    *(repr(map(str, ())), repr(coroutine_repr), "<async_generator>", "<AsyncStream>"),
    *("[object Object]", "[object Object],[object Object]", "[object ReadableStream]"),
    *("<openai.Stream object>", "<Response [200 OK]>", "ChatCompletion(id='c', choices=[])"),
    *("Promise { <pending> }", "reactor.core.publisher.FluxMap@5f3a4b1c"),
]
CONTENT = [
    *("The log says [REDACTED].", "[REDACTED] wrote to [REDACTED]", "[Hidden gems of Lisbon]"),
    *("You get [object Object] from String({}).", "<answer>", "<b>Stream</b>", "Filtered"),
    *("<generator object f at 0x7f00> means that you did not iterate.", "ana.Lima@abc123"),
    "redacted-card-kqzhwmbdxrta",
]
ASKED = [said("user", "Hi")]
EITHER = [MASKS[0], MASKS[6], OBJECTS[0], "[object Object]"]


def both(*messages):
    """The same conversation as a trace and as a chat log."""
    calls = [
        span(at + 1, chat(list(messages[:at]), *message["parts"]))
        for at, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    return assembled(span(1), *calls), logged({"messages": list(messages)})


@pytest.mark.parametrize("text", MASKS + OBJECTS, ids=lambda text: text[:12])
def test_a_placeholder_is_no_answer(text):
    for made in both(*ASKED, said("assistant", "Hello"), *ASKED, said("assistant", text)):
        assert (made.final_message, made.complete) == (None, False)
        assert ("an object" in made.warnings[0]) == (text in OBJECTS)
        assert text not in [message.content for message in made.messages]


@pytest.mark.parametrize("text", CONTENT)
def test_an_answer_that_is_only_like_one_stays(text):
    for made in both(*ASKED, said("assistant", text)):
        assert (made.final_message, made.complete) == (text, True)


@given(st.sampled_from(MASKS + OBJECTS), st.from_regex(r"[A-Za-z]{1,9}", fullmatch=True))
def test_only_a_whole_value_is_a_placeholder(text, word):
    assert message_placeholder(text)
    assert not any(map(message_placeholder, [f"{word} {text}", f"{text} {word}"]))


@pytest.mark.parametrize("text", EITHER, ids=lambda text: text[:12])
def test_a_hidden_message_of_the_users_is_not_replaced_by_an_earlier_one(text):
    made = assembled(span(1, chat([*ASKED, said("assistant", "Yes?"), said("user", text)], "OK")))
    assert (made.input, made.complete) == (None, False)
    made = logged({"messages": [said("user", text), said("assistant", "Yes?"), *ASKED]})
    assert (made.input, made.complete) == (None, False)


@pytest.mark.parametrize("text", EITHER, ids=lambda text: text[:12])
def test_hidden_arguments_and_results_are_not_known(text):
    def calls(arguments, result):
        exchange = said("assistant", asks("f", arguments)), said("tool", returns(result))
        traced = assembled(span(1), span(2, tool_span("f", arguments, result)))
        made = [*both(*ASKED, *exchange, said("assistant", "OK")), traced]
        return [(c.arguments, c.answered, t.complete) for t in made for c in t.tool_calls]

    for hidden in (text, {"id": 7, "to": text}):
        assert calls(hidden, "ok") == [(None, True, False)] * 3
    for hidden in (text, {"result": text}, [{"type": "text", "text": text}]):
        assert calls({}, hidden) == [({}, False, False)] * 3
    for kept in ({"id": 7, "ssn": text}, "<Response [404]>"):
        assert calls({}, kept) == [({}, True, True)] * 3


STREAM = "<openai.Stream object at 0x10a2f>"


@pytest.mark.parametrize(
    "attributes",
    [
        {"langfuse.observation.type": "generation", "langfuse.observation.output": "<Stream>"},
        {"langsmith.span.kind": "llm", "gen_ai.completion": {"output": STREAM}},
        {"mlflow.spanType": '"LLM"', "mlflow.spanOutputs": {"_iterator": "<generator>", "n": 1}},
        {"ai.operationId": "ai.streamText.doStream", "ai.response.text": "[object Promise]"},
        {"openinference.span.kind": "LLM", "llm.output_messages.0.message.content": STREAM},
        {"gen_ai.operation.name": "call_llm", "gen_ai.output": STREAM},
        {"gen_ai.completion.0.role": "assistant", "gen_ai.completion.0.content": STREAM},
    ],
)
def test_each_dialect_reads_an_object_as_missing(attributes):
    made = assembled(span(1, attributes))
    assert (made.final_message, made.complete, made.calls_known) == (None, False, False)


def test_another_spans_account_fills_in_what_one_hides():
    stream = {"mlflow.spanType": '"LLM"', "mlflow.spanOutputs": json.dumps(STREAM)}
    for outer, inner in [(stream, chat(ASKED, "Hello")), (chat(ASKED, "Hello"), stream)]:
        made = assembled(span(1, outer), span(2, inner))
        assert (made.final_message, made.complete) == ("Hello", True)


def test_an_object_among_other_attributes_hides_nothing():
    run = {"langfuse.observation.type": "agent", "langfuse.observation.output": "<generator>"}
    extra = {"client": STREAM, "session.id": "[Scrubbed due to 'session']"}
    made = assembled(span(1, run), span(2, chat(ASKED, "Hello") | extra))
    assert (made.final_message, made.complete, made.session_id) == ("Hello", True, None)
