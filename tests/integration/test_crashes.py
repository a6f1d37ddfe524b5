"""Crashed and empty turns are grouped, shown and promoted."""

import pytest

from helpers import (
    call,
    conversation,
    get_order,
    request,
    span,
    trace_id,
)
from turns import UNANSWERED, failed


def crashing(trace, message, type="KeyError"):
    spans = conversation(get_order(), trace=trace)[:-1]
    spans[0] |= failed(message, type)
    return spans


def test_crashes_are_grouped_by_exception_and_shown(project):
    down = span(2, UNANSWERED, trace=4, **failed("Error code: 503"))
    project.load(request(span(1, trace=4), down))
    assert "1 turn ended because the model's provider failed" in project.run("failures").stdout

    timed_out = [crashing(n, f"no row {n}07 for <b>", "LookupError") for n in (2, 3)]
    project.load(request(*crashing(1, "'plan'"), *timed_out[0], *timed_out[1]))
    groups = [(g["grader"], g["count"], g["error"]) for g in project.json("failures")]
    assert groups == [
        ("no_crash", 2, "LookupError: no row _ for <b>"),
        ("no_crash", 1, "KeyError: 'plan'"),
    ]
    shown = project.run("show", trace_id(1)).stdout.partition("Outcome")[0]
    assert "the agent crashed: KeyError: 'plan'" in shown
    with project.serving() as server:
        page = server.request(f"/transcripts/{trace_id(2)}").body.decode()
    assert "The agent crashed: LookupError: no row 207 for &lt;b&gt;" in page


AGENTS = """
import afterrun

@afterrun.tool
def get_order(order_id):
    raise SystemExit("production")

def fragile(message):
    return get_order("A-9")["status"]

def fixed(message):
    try:
        return fragile(message)
    except Exception:
        return "I cannot reach the orders now."

def polite(message):
    return "Hello."

def silent(message):
    return ""
"""


@pytest.mark.parametrize(
    ("grader", "agent"), [("no_crash", "fragile"), ("no_empty_answer", "silent")]
)
def test_a_promoted_turn_fails_until_the_agent_is_fixed(project, grader, agent):
    spans = conversation(answer="")
    if grader == "no_crash":
        spans = conversation(call("get_order", {"order_id": "A-9"}, error="store is down"))[:-1]
        spans[0] |= failed("store is down", "RuntimeError")
    project.write("agents_here.py", AGENTS)
    project.load(request(*spans))
    [promotion] = project.json("promote", trace_id(1))
    assert promotion["reproduced"] and project.yaml(promotion["path"])["graders"] == [grader]
    project.run("check")
    project.run("run", "-k", 1, "--agent", f"agents_here:{agent}", status=1)
    fixed = "agents_here:fixed" if grader == "no_crash" else "agents_here:polite"
    project.run("run", "-k", 1, "--agent", fixed)
