"""Crashes, empty answers, pauses and cut replies, and what must not be taken for them."""

import pytest

from afterrun.graders.catalog import BUILT_IN
from afterrun.model.grading import Episode
from helpers import (
    TRACES,
    asks,
    assembled,
    chat,
    event,
    returns,
    said,
    span,
    tool_span,
)
from turns import ASKED, UNANSWERED, failed, logged, transcripts_in, verdicts

AGENT = {"gen_ai.operation.name": "invoke_agent"}
ANSWERED = chat(ASKED, "The basic one.")
CALLING = chat(ASKED, asks("refund", {}))
REFUNDING = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "refund"}
TITLING = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": [said("user", "A title?")]}


def recorded(**more):
    attributes = {"exception.type": "KeyError", "exception.message": "'plan'"}
    return {"events": [event("exception", **attributes, **more)]}


def finished(reason, *parts, tokens=0):
    return chat(ASKED, *parts, response__finish_reasons=[reason], usage__output_tokens=tokens)


APOLOGY = AGENT | {"gen_ai.output.messages": [said("assistant", "Sorry, try again.")]}
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1\nValueError: no plan'
CRASHES = {
    "after its answer": ([span(1, **failed("'plan'", "KeyError")), span(2, ANSWERED)], "KeyError"),
    "before any model call": ([span(1, AGENT, **failed("x", "TypeError"))], "TypeError: x"),
    "in a traceback": ([span(1, **failed(TRACEBACK)), span(2, CALLING)], "ValueError: no plan"),
    "under a root that says nothing": (
        [span(1, **failed()), span(2, AGENT, **failed("x", "app.Oops")), span(3, CALLING, 2)],
        "Oops: x",
    ),
    "under a root that is fine": (
        [span(1), span(2, AGENT, **failed("Max turns exceeded")), span(3, CALLING, 2)],
        "Max turns",
    ),
    "in the agent that took over": (
        [span(1), span(2, CALLING), span(3, AGENT, **failed("x", "TypeError"))],
        "TypeError",
    ),
    "with its error as its output": (
        [span(1), span(2, APOLOGY, **failed("x", "TypeError")), span(3, CALLING, 2)],
        "TypeError",
    ),
    "in its last model call": (
        [span(1), span(2, UNANSWERED, **failed("Error code: 400 - bad timeout"))],
        "Error code: 400",
    ),
    "with no credit": (
        [span(1), span(2, UNANSWERED, **failed("429 insufficient_quota", "RateLimitError"))],
        "RateLimitError",
    ),
    "in a tool whose backend is down": (
        [span(1, **failed("503", "HTTPError")), span(2, CALLING), span(3, REFUNDING, **failed())],
        "HTTPError: 503",
    ),
    "with an event and no status": ([span(1, **recorded()), span(2, CALLING)], "KeyError: 'plan'"),
    "with an event that escaped": (
        [span(1, **recorded(**{"exception.escaped": True})), span(2, ANSWERED)],
        "KeyError: 'plan'",
    ),
    "as Langfuse's level": (
        [span(1, {"langfuse.observation.level": "ERROR"}), span(2, CALLING)],
        "an error with no message",
    ),
    "while another tool is cancelled": (
        [
            *(span(1, **failed("x", "TypeError")), span(2, CALLING)),
            span(3, REFUNDING, **failed("", "CancelledError")),
        ],
        "TypeError",
    ),
}


@pytest.mark.parametrize("how", CRASHES)
def test_a_crash_is_named_and_fails(how):
    spans, words = CRASHES[how]
    made = assembled(*spans)
    assert made.error.startswith(words)
    assert verdicts(made) == "fail unknown"


RECOVERIES = {
    "a retry": [span(1), span(2, UNANSWERED, **failed("500")), span(3, ANSWERED)],
    "a second run": [
        *(span(1), span(2, AGENT, **failed("x")), span(3, CALLING, 2)),
        *(span(4, AGENT), span(5, ANSWERED, 4)),
    ],
    "a sub-agent's crash": [
        *(span(1), span(2, CALLING), span(3, REFUNDING, **failed("x"))),
        *(span(4, AGENT, 3, **failed("x")), span(5, UNANSWERED, 4, **failed("x"))),
        span(6, ANSWERED),
    ],
    "the application's apology": [span(1, APOLOGY), span(2, UNANSWERED, **failed("x"))],
    "a handled exception": [span(1, **recorded()), span(2, ANSWERED)],
    "a failed request afterwards": [span(1), span(2, ANSWERED), span(3, **failed("x"))],
    "a handoff": [span(1, **failed("Command(goto='b')", "ParentCommand")), span(2, ANSWERED)],
}


@pytest.mark.parametrize("how", RECOVERIES)
def test_an_error_that_the_agent_went_on_from_is_no_crash(how):
    made = assembled(*RECOVERIES[how])
    assert (made.error, verdicts(made)) == (None, "pass pass")


@pytest.mark.parametrize(
    ("spans", "reason"),
    [
        ([span(1), span(2, UNANSWERED, **failed("Error code: 529"))], "outage"),
        ([span(1), span(2, UNANSWERED, **failed("", "httpx.ReadTimeout"))], "outage"),
        ([span(1), span(2, UNANSWERED, **failed("Request timed out."))], "outage"),
        ([span(1), span(2, UNANSWERED | {"error.type": "503"})], "outage"),
        ([span(1), span(2, UNANSWERED, **failed("", "ModelOverloadedError"))], "outage"),
        ([span(1, **failed("slow", "openai.RateLimitError")), span(2, CALLING)], "outage"),
        ([span(1, **failed("", "asyncio.CancelledError")), span(2, CALLING)], "cancelled"),
        ([span(1, **failed()), span(2, UNANSWERED, **failed("x", "AbortError"))], "cancelled"),
        ([span(1, **failed("Guardrail tripwire triggered: {}")), span(2, CALLING)], "cancelled"),
        ([span(2, UNANSWERED, **failed("x"))], "unknown"),
        ([span(1, **failed("refund?", "HumanInputRequired")), span(2, CALLING)], "unknown"),
        ([span(1), span(2, ANSWERED), span(3, TITLING, **failed("x"))], "unknown"),
        ([span(1), span(2, UNANSWERED), span(3, TITLING, **failed("x"))], "unknown"),
    ],
)
def test_what_is_not_shown_to_be_the_agents_fault_is_not_held_against_it(spans, reason):
    made = assembled(*spans)
    assert (made.end_reason, verdicts(made)) == (reason, "unknown unknown")
    assert (made.error is not None) == (reason == "outage")


def test_a_handled_error_after_an_answer_that_was_not_captured_is_no_crash():
    saving = span(3, {"langfuse.observation.type": "span"}, **failed("x"))
    assert verdicts(assembled(span(1), span(2, UNANSWERED), saving)) == "pass unknown"


def test_a_failed_trace_of_something_else_makes_no_transcript():
    assert assembled(span(1, {"langfuse.observation.type": "span"}, **failed("x"))) is None


HELD = {"error": "This tool call requires confirmation, please approve or reject."}
PAUSES = [
    span(3, REFUNDING, **failed("(Interrupt(value='OK?'),)", "langgraph.errors.GraphInterrupt")),
    span(3, REFUNDING, **failed("NodeInterrupt('OK?')" + TRACEBACK, "Exception")),
    span(3, REFUNDING, **failed("", "pydantic_ai.exceptions.ApprovalRequired")),
    span(3, REFUNDING, **failed("CallDeferred: ")),
    span(3, REFUNDING, **failed("(Interrupt(value='OK?'),)")),
    span(3, tool_span("refund", {}, HELD)),
]


@pytest.mark.parametrize("pause", PAUSES)
def test_a_pause_is_no_error_and_its_call_can_go_on(pause):
    made = assembled(span(1), span(2, CALLING), pause)
    assert [(c.error, c.answered) for c in made.tool_calls] == [(None, False)]
    assert (made.end_reason, verdicts(made)) == ("paused", "pass pass")

    done = span(4, tool_span("refund", {}, "refunded"))
    resumed = assembled(span(1), span(2, CALLING), pause, done, span(5, ANSWERED))
    assert [call.result for call in resumed.tool_calls] == ["refunded"]
    assert resumed.end_reason is None


def test_a_tools_own_error_about_approval_is_an_error():
    refused = span(3, REFUNDING, **failed("ApprovalRequired by a manager", "PermissionError"))
    assert assembled(span(1), span(2, CALLING), refused).tool_calls[0].error


def openai_reply(message, reason="stop"):
    body = {"choices": [{"message": {"role": "assistant"} | message, "finish_reason": reason}]}
    return {
        "langfuse.observation.type": "generation",
        "langfuse.observation.input": [{"role": "user", "content": "Hi"}],
        "langfuse.observation.output": body,
    }


VERCEL = {"ai.operationId": "ai.generateText.doGenerate", "ai.prompt.messages": ASKED}
HANDED_OFF = [*ASKED, said("assistant", asks("transfer_to_human", {})), said("tool", returns("ok"))]


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (chat(ASKED, ""), None),
        (chat(ASKED, " \n\u200b"), None),
        (finished("end_turn", tokens=3), None),
        (finished("stop", {"type": "reasoning", "content": "Hm."}, tokens=900), None),
        (finished("MAX_TOKENS", tokens=900), "length"),
        (finished("SAFETY"), "filtered"),
        (openai_reply({"content": None, "refusal": None}, "content_filter"), "filtered"),
        (
            VERCEL | {"ai.response.text": "", "ai.response.finishReason": "content-filter"},
            "filtered",
        ),
    ],
)
def test_an_empty_answer_fails_and_says_if_it_was_cut(call, reason):
    made = assembled(span(1), span(2, call))
    grade = BUILT_IN["no_empty_answer"](Episode(made, None))
    assert (grade.verdict, made.end_reason, made.complete) == ("fail", reason, True)
    assert ("was cut" in grade.reason) == bool(made.warnings) == bool(reason)


@pytest.mark.parametrize(
    "calls",
    [
        [UNANSWERED],
        [chat([said("user")])],
        [chat(ASKED, {"type": "text"})],
        [CALLING],
        [finished("tool_calls")],
        [finished("stop", "", tokens=250)],
        [openai_reply({"content": None, "audio": {"id": "a"}})],
        [VERCEL],
        [ANSWERED, TITLING | {"gen_ai.output.messages": [said("assistant", "")]}],
        [chat(ASKED, asks("transfer_to_human", {})), chat(HANDED_OFF, "")],
    ],
)
def test_an_answer_is_not_empty_without_evidence(calls):
    made = assembled(span(1), *(span(n, call) for n, call in enumerate(calls, 2)))
    assert verdicts(made) == "pass unknown"


def test_an_empty_reply_in_half_a_trace_is_no_answer():
    assert verdicts(assembled(span(2, chat(ASKED, "")))) == "unknown unknown"


@pytest.mark.parametrize(
    "body",
    [
        {"type": "message", "role": "assistant", "content": "The", "stop_reason": "max_tokens"},
        {"candidates": [{"content": {"parts": [{"text": "The"}]}, "finishReason": "MAX_TOKENS"}]},
        {"output": "The", "incomplete_details": {"reason": "max_output_tokens"}},
        {"output": {"message": {"content": [{"text": "The"}]}}, "stopReason": "max_tokens"},
        {"message": "x", "role": "assistant", "content": "The", "done_reason": "length"},
    ],
)
def test_a_cut_answer_is_kept_with_a_warning(body):
    made = assembled(span(1, openai_reply({}) | {"langfuse.observation.output": body}))
    assert (made.final_message, made.end_reason, verdicts(made)) == ("The", "length", "pass pass")
    assert "limit on tokens" in made.warnings[0]


USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
CALL = {"role": "assistant", "tool_calls": [{"id": "c", "name": "f", "arguments": {}}]}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "ok"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ({"messages": [USER, REPLY, USER]}, "pass pass"),
        ({"messages": [USER, REPLY, USER, REPLY | {"content": ""}]}, "pass fail"),
        ({"messages": [USER, CALL, RESULT, REPLY | {"content": None}]}, "pass fail"),
        ({"messages": [USER, CALL, RESULT]}, "unknown unknown"),
        ({"messages": [USER]}, "unknown unknown"),
        ({"messages": [USER | {"content": ""}, REPLY | {"content": ""}]}, "unknown unknown"),
        ({"messages": [USER, CALL], "error": "KeyError: 'plan'"}, "fail unknown"),
        ({"messages": [USER, CALL], "error": {"message": "no plan"}}, "fail unknown"),
        ({"messages": [USER, REPLY | {"content": "<think>Hm.</think>"}]}, "pass fail"),
        ({"messages": [USER, REPLY], "error": "wrong tone"}, "pass pass"),
    ],
)
def test_how_a_chat_log_ends(line, expected):
    assert verdicts(logged(line)) == expected


@pytest.mark.parametrize(
    "result",
    [
        RESULT | {"content": "locked", "is_error": True},
        RESULT | {"content": {"content": [{"type": "text", "text": "locked"}], "is_error": True}},
        said("tool", {"type": "tool-error", "toolCallId": "c", "error": "locked"}),
        said("tool", returns({"type": "execution-denied", "reason": "locked"})),
    ],
)
def test_a_result_that_is_marked_as_failed_is_an_error(result):
    made = logged({"messages": [USER, CALL, result]})
    assert made.tool_calls[0].error == "locked"


def test_no_real_export_of_a_finished_run_is_a_crash_or_empty():
    folders = {path.parent for path in TRACES.rglob("*.pb")}
    made = [t for f in folders for t in transcripts_in(p.read_bytes() for p in f.glob("*.pb"))]
    assert len(made) > 20
    assert {verdicts(transcript) for transcript in made} <= {"pass pass", "pass unknown"}
