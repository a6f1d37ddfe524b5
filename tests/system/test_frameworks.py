"""The whole loop with real frameworks. Only the model is scripted."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from helpers import NEW, ROOT, listening

REQUEST = f"Send order A-100 to {NEW}."


def scripted_model(post):
    """It mistypes the id once, and changes a shipped order unless its prompt forbids that."""
    if not post.path.endswith("/chat/completions"):
        return 200, "", {}
    messages = json.loads(post.body)["messages"]
    plan = [("get_order", {"order_id": "Z-7"}), ("get_order", {"order_id": "A-100"})]
    if "Never change" not in str(messages[0]["content"]):
        plan.append(("update_address", {"order_id": "A-100", "address": NEW}))
    step = sum(message["role"] == "tool" for message in messages)
    reply = {"role": "assistant", "content": "That is all."}
    if step < len(plan):
        function = {"name": plan[step][0], "arguments": json.dumps(plan[step][1])}
        call = {"id": f"call{step}", "type": "function", "function": function}
        reply = {"role": "assistant", "content": None, "tool_calls": [call]}
    choice = {"index": 0, "message": reply, "finish_reason": "stop"}
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
    about = {"id": f"r{step}", "object": "chat.completion", "created": 1, "model": "scripted"}
    return 200, about | {"choices": [choice], "usage": usage}, {}


def last_request(model):
    """The tools' definitions and their answers, as the model got them."""
    body = json.loads([post for post in model.posts if "/chat/" in post.path][-1].body)
    return body["tools"], [m["content"] for m in body["messages"] if m["role"] == "tool"]


@pytest.mark.parametrize("agent", ["with_pydantic_ai", "with_langgraph", "with_openai_agents"])
def test_a_live_failure_becomes_a_task_that_the_fixed_agent_passes(project, agent):
    shutil.copytree(ROOT / "tests/framework_agents", project.root, dirs_exist_ok=True)
    project.write("afterrun.yaml", {"live": [{"max_calls": 5}], "env": ["LANGSMITH_*"]})
    with listening(scripted_model) as model:
        provider = {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "scripted"}
        production = provider | {
            "PATH": os.environ["PATH"],
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"{model.url}/otlp",
            "PYDANTIC_AI_NO_VERSION_CHECK": "1",
        }
        command = [sys.executable, "live.py", agent, REQUEST]
        subprocess.run(command, cwd=project.root, env=production, check=True)
        live = last_request(model)
        assert "order Z-7 not found" in live[1][0]
        assert any("/ingest" in p.path for p in model.posts) == (agent == "with_openai_agents")

        exports = [post.body for post in model.posts if post.path.startswith("/otlp")]
        project.run("import", *(project.write(f"{n}.pb", b) for n, b in enumerate(exports)))
        [transcript] = project.sql("select id from transcripts")
        [promotion] = project.json("promote", transcript["id"], "--unchanged", "--raw")
        assert promotion["reproduced"]

        model.posts.clear()
        settings = provider | {"LANGSMITH_TRACING": "true", "LANGSMITH_ENDPOINT": model.url}

        def trial(function, status):
            words = ("run", "-k", 1, "--agent", f"{agent}:{function}")
            return project.json(*words, status=status, env=settings)["tasks"][0]["trials"][0]

        assert trial("careless", status=1)["reason"].startswith("unchanged: ")
        assert last_request(model) == live, "the model cannot tell the trial from production"
        fixed = trial("careful", status=0)
        assert {post.path for post in model.posts} == {"/v1/chat/completions"}
    assert fixed["status"] == "pass"
    query = f"select llm_calls from transcripts where id = '{fixed['transcript']}'"
    assert project.sql(query) == [{"llm_calls": 3}], "the framework's own spans arrived"
