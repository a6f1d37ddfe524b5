"""Agents whose tools set the run's context, with real frameworks. Only the model is scripted."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from helpers import ROOT, listening
from scripted_model import calls, says, sent

NO_REFUND = {"graders": [{"not_called": "refund"}]}


def scripted_model(post):
    """It books a seat, looks at the pass, and then repeats its prompt and the pass."""
    if not post.path.endswith("/chat/completions"):
        return 200, "", {}
    request = sent(post)
    messages, offered = request["messages"], [t["function"]["name"] for t in request["tools"]]
    called = [c["function"]["name"] for m in messages for c in m.get("tool_calls") or []]
    plan = {
        "transfer_to_seats": {},
        "update_seat": {"confirmation": "LL0EZ6", "seat": "14C"},
        "boarding_pass": {},
    }
    for name, arguments in plan.items():
        if name in offered and name not in called:
            reply = calls(name, arguments)
            reply[1]["choices"][0]["message"]["tool_calls"][0]["id"] = name
            return reply
    return says(f"{messages[0]['content']} {messages[-1]['content']}")


def promoted(project, agent, model):
    """Run the agent as in production, and make its trace a task that its own answer passes."""
    shutil.copytree(ROOT / "tests/framework_agents", project.root, dirs_exist_ok=True)
    production = provider(model) | {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"{model.url}/otlp",
        "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    }
    command = [sys.executable, "live.py", agent, "Give me seat 14C on LL0EZ6."]
    subprocess.run(command, cwd=project.root, env=production, check=True)
    exports = [post.body for post in model.posts if post.path.startswith("/otlp")]
    project.run("import", *(project.write(f"{n}.pb", b) for n, b in enumerate(exports)))
    [transcript] = project.sql("select id, final_message from transcripts")
    assert transcript["final_message"].endswith("flight FLT-417, in seat 14C. Seat 14C")
    project.run("promote", transcript["id"], "--name", "seat")
    task = project.yaml("evals/tasks/seat.yaml")
    assert "update_seat" in task["recorded"]["prompt_sources"]
    task["graders"] = [{"contains": transcript["final_message"]}]
    project.write("evals/tasks/seat.yaml", task)


def provider(model):
    return {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "scripted"}


def trial(project, agent, model, status):
    words = ("run", "-k", 1, "--agent", f"{agent}:careless")
    return project.json(*words, status=status, env=provider(model))["tasks"][0]["trials"][0]


@pytest.mark.parametrize("framework", ["openai_agents", "pydantic_ai", "langgraph"])
def test_an_agent_that_is_right_in_production_passes(project, framework):
    agent = f"airline_{framework}"
    with listening(scripted_model) as model:
        promoted(project, agent, model)
        assert trial(project, agent, model, status=0)["status"] == "pass"


def edited_trial(
    project, edit, wanted, status, booked="Booking LL0EZ6 now has seat 14C on FLT-417."
):
    """Run the OpenAI Agents SDK's agent with one edit, on a task that wants a text."""
    agent = "airline_openai_agents"
    shutil.copytree(ROOT / "tests/framework_agents", project.root, dirs_exist_ok=True)
    source = (project.root / f"{agent}.py").read_text()
    assert edit[0] in source
    project.write(f"{agent}.py", source.replace(*edit))
    arguments = {"confirmation": "LL0EZ6", "seat": "14C"}
    recorded = [
        {"tool": "update_seat", "arguments": arguments, "result": booked},
        {"tool": "boarding_pass", "arguments": {}, "result": "Seat 14C"},
    ]
    task = {"input": "Hi", "graders": [{"contains": wanted}], "recorded": {"calls": recorded}}
    project.write("evals/tasks/seat.yaml", task)
    with listening(scripted_model) as model:
        return trial(project, agent, model, status)


def test_an_agent_whose_tools_set_and_read_its_context_can_still_fail(project):
    mistake = ("seat=trip.seat_number", "seat='1A'")
    assert edited_trial(project, mistake, "in seat 14C", status=1)["status"] == "fail"


def test_a_value_that_no_answer_shows_makes_a_failure_inconclusive(project):
    hidden = (" on {booking['flight']}", "")
    ended = edited_trial(project, hidden, "FLT-417", 2, "Booking LL0EZ6 now has seat 14C.")
    assert ended["status"] == "inconclusive"
    assert ended["reason"].startswith("update_seat sets flight_number in the run's context")


@pytest.mark.parametrize("framework", ["openai_agents", "pydantic_ai", "langgraph"])
def test_under_the_gateway_it_needs_no_mark(project, framework):
    agent = f"airline_{framework}"
    with listening(scripted_model) as model:
        promoted(project, agent, model)
        source = (project.root / f"{agent}.py").read_text()
        project.write(f"{agent}.py", re.sub(r"(?m)^(import afterrun|afterrun.tool.*)$", "", source))
        project.write("afterrun.yaml", {"intercept": "model"})
        assert trial(project, agent, model, status=0)["status"] == "pass"


def test_a_lost_value_that_the_prompt_reads_leaves_an_easy_pass_inconclusive(project):
    hidden, booked = (" on {booking['flight']}", ""), "Booking LL0EZ6 now has seat 14C."
    assert edited_trial(project, hidden, "14C", 0, booked)["status"] == "pass"
    project.write("evals/tasks/seat.yaml", project.yaml("evals/tasks/seat.yaml") | NO_REFUND)
    with listening(scripted_model) as model:
        ended = trial(project, "airline_openai_agents", model, status=2)
    assert ended["reason"].startswith("update_seat sets flight_number in the run's context")
