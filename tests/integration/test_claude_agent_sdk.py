"""The Claude Agent SDK's spans and log events make one transcript, however they arrive."""

import pytest

from helpers import (
    event,
    log,
    log_request,
    request,
    span,
)


def claude_events(**ids):
    turn = {"session.id": "s1", "prompt.id": "p1"}
    used = {
        "model": "claude-sonnet-4-5",
        "input_tokens": 5,
        "cache_read_tokens": 95,
        "output_tokens": 10,
    }
    facts = [
        ("user_prompt", {"prompt": "hello"}),
        ("api_request", used | {"request_id": "r1", "cost_usd": 0.25}),
        ("tool_decision", {"tool_name": "Bash", "tool_use_id": "t1", "decision": "accept"}),
        (
            "tool_result",
            {
                "tool_name": "Bash",
                "tool_use_id": "t1",
                "success": "true",
                "tool_input": {"c": "ls"},
            },
        ),
        (
            "tool_result",
            {
                "tool_name": "Read",
                "tool_use_id": "t2",
                "success": "false",
                "tool_input": {"f": "x"},
                "error": "gone",
            },
        ),
        ("api_request", used | {"request_id": "r2", "cost_usd": 0.5}),
        ("assistant_response", {"request_id": "r2", "response": "hi"}),
    ]
    return [
        log("", turn | {"event.name": name} | found, f"claude_code.{name}", at + 1.5, **ids)
        for at, (name, found) in enumerate(facts)
    ]


CLAUDE_SPANS = [
    span(1, {"user_prompt": "hello", "session.id": "s1"}, name="claude_code.interaction"),
    span(2, {"request_id": "r1", "stop_reason": "tool_use"}, name="claude_code.llm_request"),
    span(
        3,
        {"tool_name": "Bash", "tool_use_id": "t1"},
        name="claude_code.tool",
        events=[event("tool.output", output="a.txt")],
    ),
    span(4, {"tool_name": "Read", "tool_use_id": "t2"}, name="claude_code.tool"),
    span(5, {"success": False, "error": "gone"}, parent=4, name="claude_code.tool.execution"),
    span(6, {"request_id": "r2", "stop_reason": "end_turn"}, name="claude_code.llm_request"),
]


@pytest.mark.parametrize(
    "arrival", ["logs only", "logs first", "spans first", "logs with trace ids"]
)
def test_the_claude_agent_sdk(project, arrival):
    spans, logs = request(*CLAUDE_SPANS), log_request(*claude_events())
    for document in {
        "logs only": [logs],
        "logs first": [logs, spans],
        "spans first": [spans, logs],
        "logs with trace ids": [spans | log_request(*claude_events(trace=1))],
    }[arrival]:
        project.load(document)
    [found] = project.json("show", "s1")
    assert (found["id"] == f"{1:032x}") == (arrival != "logs only")
    assert (found["input"], found["final_message"], found["llm_calls"]) == ("hello", "hi", 2)
    assert (found["input_tokens"], found["output_tokens"], found["cost_usd"]) == (200, 20, 0.75)
    assert [(c["name"], c["arguments"], c["result"], c["error"]) for c in found["tool_calls"]] == [
        ("Bash", {"c": "ls"}, None if arrival == "logs only" else "a.txt", None),
        ("Read", {"f": "x"}, None, "gone"),
    ]
