"""How turns end under real frameworks. Only the model is scripted."""

import os
import subprocess
import sys

import pytest

import scripted_model
from helpers import (
    ROOT,
    listening,
)
from turns import transcripts_in, verdicts


def scripted(post):
    """The user's message names the ending."""
    if not post.path.endswith("/chat/completions"):
        return 200, "", {}
    messages = scripted_model.sent(post)["messages"]
    ending = messages[0]["content"]
    calls = {"crash": ("look_up", {"key": "bo"}), "paused": ("refund", {})}
    calls |= {"fine": ("look_up", {"key": "ana"}), "cancelled": ("wait", {})}
    if ending in calls and len(messages) == 1:
        return scripted_model.calls(*calls[ending])
    if ending == "outage":
        return scripted_model.DOWN
    return scripted_model.says("" if ending == "empty" else "The basic plan.", usage=False)


@pytest.mark.parametrize("framework", ["pydantic_ai", "langgraph", "openai_agents"])
def test_real_frameworks_end_in_each_way(framework):
    # No crash, no empty answer, no unrecovered error.
    expected = {
        "fine": "pass pass pass",
        "crash": "fail unknown fail",
        "outage": "unknown unknown pass",
        "cancelled": "unknown unknown unknown",
        # The OpenAI Agents SDK does not mark a pause, and pydantic-ai raises on an empty reply.
        "paused": f"pass {'unknown' if framework == 'openai_agents' else 'pass'} unknown",
        "empty": "fail unknown pass" if framework == "pydantic_ai" else "pass fail pass",
    }
    with listening(scripted) as model:
        env = {
            "PATH": os.environ["PATH"],
            "OPENAI_BASE_URL": f"{model.url}/v1",
            "OPENAI_API_KEY": "scripted",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"{model.url}/otlp",
            "PYDANTIC_AI_NO_VERSION_CHECK": "1",
        }
        script = ROOT / "tests/framework_agents/endings.py"
        subprocess.run([sys.executable, script, framework, *expected], env=env, check=True)
    made = transcripts_in(post.body for post in model.posts if post.path.startswith("/otlp"))
    kinds = ("no_crash", "no_empty_answer", "no_unrecovered_error")
    assert {transcript.input: verdicts(transcript, *kinds) for transcript in made} == expected
    assert "'bo'" in made[1].error and "503" in made[2].error
