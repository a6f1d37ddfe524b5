"""A user's own agent meets a provider in trouble. The SDKs are real, and the model is scripted."""

import json
import shutil
import sys
import threading

import pytest

from helpers import ROOT, chat, listening, request, said, span
from providers import (
    BAD_KEY,
    NO_CREDIT,
    STREAM,
    anthropic_error,
    aws_error,
    in_aws_stream,
    in_stream,
    openai_error,
)
from scripted_model import DOWN, ending, says

AGENT = """
    import asyncio, os, time
    import anthropic, openai
    from providers import *

    URL = os.environ["OPENAI_BASE_URL"]

    def apologising(ask):
        try:
            return ask()
        except Exception:
            return "Sorry."

    def answer(message):
        return eval(message)
    """
REPLIES = {
    "up": says("Hi."),
    "cut": ending(says("Well,"), "length"),
    "down": DOWN,
    "rejects": openai_error(400, "invalid_value"),
    "broke": NO_CREDIT,
    "stream": in_stream(anthropic_error(0, "overloaded_error")),
    "aws": aws_error(429, "ThrottlingException"),
    "aws-stream": in_aws_stream("throttlingException"),
    "routed": (200, {"error": {"code": 502, "message": "The upstream model is down."}}, {}),
    "routed-invalid": (200, {"error": {"code": 400, "message": "The prompt is too long."}}, {}),
    "long-stream": (200, 'data: {"choices": []}\n\n' * 50, STREAM),
    "cut-stream": (200, 'data: {"choices": [{"finish_reason": "length"}]}\n\n', STREAM),
}


@pytest.fixture
def provider(project):
    released = threading.Event()
    shutil.copy(ROOT / "tests/providers.py", project.root)
    project.write("agent.py", AGENT)
    project.write("afterrun.yaml", {"agent": "agent:answer"})

    def answer(post):
        return REPLIES.get(post.path.split("/")[1]) or (released.wait(), DOWN)[1]

    with listening(answer) as server:
        server.env = {"OPENAI_BASE_URL": server.url}
        yield server
        released.set()


def write_tasks(project, inputs):
    for name, text in inputs.items():
        project.write(f"evals/tasks/{name}.yaml", {"input": text, "graders": [{"max_calls": 0}]})


def ended(project, inputs, *words, status, env=None):
    write_tasks(project, inputs)
    report = project.json("run", *inputs, "-k", 1, *words, status=status, env=env)
    return {task["task"]: task["trials"][0] for task in report["tasks"]}


def test_an_outage_is_an_error_whether_the_agent_crashes_or_apologises(project, provider):
    up, down, rejects = (f"with_openai(URL + '/{path}')" for path in ("up", "down", "rejects"))
    expected = {
        "throttled": ("with_bedrock(URL + '/aws')", "error"),
        "sorry": (f"apologising(lambda: {down})", "error"),
        "sorry-aws": ("apologising(lambda: with_bedrock(URL + '/aws'))", "error"),
        "sorry-stream": ("apologising(lambda: with_anthropic(URL + '/stream', True))", "error"),
        "recovers": (f"apologising(lambda: {down}) and {up}", "pass"),
        "then-a-bug": (f"apologising(lambda: {down}) and {up} and 1 / 0", "fail"),
        "cut": ("with_openai(URL + '/cut')", "pass"),
        "bad-request": (rejects, "fail"),
    }
    inputs = {name: text for name, (text, _) in expected.items()}
    trials = ended(project, inputs, status=1, env=provider.env)
    assert {n: t["status"] for n, t in trials.items()} == {n: s for n, (_, s) in expected.items()}
    assert "overloaded_error" in trials["sorry-stream"]["reason"]
    [warning] = project.json("show", trials["cut"]["transcript"])["warnings"]
    assert "cut at the model's limit on tokens" in warning


def test_trouble_is_seen_whichever_client_reads_the_response(project, provider):
    expected = {
        "urllib": ("with_urllib(URL + '/down')", "error"),
        "urllib-up": ("with_urllib(URL + '/up')", "pass"),
        "aiohttp": ("asyncio.run(with_aiohttp(URL + '/routed'))", "error"),
        "requests": ("with_requests(URL + '/stream')", "error"),
        "async": ("asyncio.run(with_async_openai(URL + '/stream'))", "error"),
        "aws": ("with_bedrock(URL + '/aws-stream', True)", "error"),
        "with-a-200": ("with_openai(URL + '/routed')", "error"),
        "its-own-fault": ("with_openai(URL + '/routed-invalid')", "pass"),
        "cut": ("with_openai(URL + '/cut-stream', True)", "pass"),
    }
    inputs = {name: f"str(apologising(lambda: {call}))" for name, (call, _) in expected.items()}
    trials = ended(project, inputs, status=2, env=provider.env)
    assert {n: t["status"] for n, t in trials.items()} == {n: s for n, (_, s) in expected.items()}
    assert "Hi." in project.json("show", trials["urllib-up"]["transcript"])["final_message"]
    [warning] = project.json("show", trials["cut"]["transcript"])["warnings"]
    assert "cut at the model's limit on tokens" in warning


def test_an_agents_own_limit_on_a_silent_provider_is_an_outage(project, provider):
    waiting = "asyncio.run(asyncio.wait_for({}, 3))"
    inputs = {
        "silent": waiting.format("with_async_openai(URL + '/silent')"),
        "slow-itself": waiting.format("asyncio.sleep(60)"),
    }
    trials = ended(project, inputs, status=1, env=provider.env)
    assert (trials["silent"]["status"], trials["slow-itself"]["status"]) == ("error", "fail")


def test_the_note_on_a_model_is_not_replaced_for_each_streamed_chunk(project, provider):
    agent = """
        import os, sys, requests
        def answer(path):
            url, events = f"{os.environ['OPENAI_BASE_URL']}/{path}/completions", []
            reply = requests.post(url, stream=True)
            sys.addaudithook(lambda event, _: events.append(event))
            return [len(list(reply.iter_content(23))), events.count("os.rename")]
        """
    project.write("agent.py", agent)
    [trial] = ended(project, {"t": "long-stream"}, status=0, env=provider.env).values()
    chunks, replaced = json.loads(project.json("show", trial["transcript"])["final_message"])
    assert (chunks, replaced) == (50, 0)


def test_no_credit_stops_the_run_at_the_first_trial(project, provider):
    write_tasks(project, {"t": "apologising(lambda: with_openai(URL + '/broke'))"})
    line = project.error("run", "-k", 5, "--concurrency", 1, env=provider.env)
    assert "insufficient_quota" in line and "Add credit" in line and len(provider.posts) == 1


COMMAND = """
    import json, os, sys, urllib.request
    spans, complaints, status = json.loads(json.load(sys.stdin)["input"])
    if spans:
        url = os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"]
        headers = {"Content-Type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(url, json.dumps(spans).encode(), headers))
    print("Sorry.")
    print(complaints, file=sys.stderr)
    sys.exit(status)
    """


def command(project, **cases):
    project.write("agent.py", COMMAND)
    project.write("afterrun.yaml", {"agent": {"command": [sys.executable, "agent.py"]}})
    return {name: json.dumps(case) for name, case in cases.items()}


def model_calls(*errors):
    asked = chat([said("user", "Hi")], "Hello.")
    failed = [{"status": {"code": 2, "message": error}} if error else {} for error in errors]
    return request(span(1), *(span(n, asked, **how) for n, how in enumerate(failed, 2)))


def test_a_command_is_known_by_its_last_error_and_its_last_model_call(project):
    limited = "openai.RateLimitError: Error code: 429 - slow down"
    node = "TypeError: fetch failed {\n  [cause]: Error: connect ECONNREFUSED\n}\n\nNode.js v22"
    inputs = command(
        project,
        traceback=[None, f"Traceback (most recent call last):\n  File x\n{limited}", 1],
        node=[None, node, 1],
        spans=[model_calls(None, "529 Overloaded"), "", 0],
        logged=[None, f"{limited}\nKeyError: 'total'", 1],
        retried=[model_calls("503 busy", None), limited, 0],
    )
    statuses = {name: trial["status"] for name, trial in ended(project, inputs, status=1).items()}
    assert statuses == dict.fromkeys(["traceback", "node", "spans"], "error") | {
        "logged": "fail",
        "retried": "pass",
    }
    inputs = command(
        project,
        key=[model_calls("401 Unauthorized"), "", 0],
        credit=[None, "Error: 429 You exceeded your current quota", 75],
    )
    write_tasks(project, inputs)
    assert "Check the key" in project.error("run", "key")
    assert "Add credit" in project.error("run", "credit")


@pytest.mark.skipif(not shutil.which("node"), reason="needs node on the PATH")
def test_the_node_wrapper_passes_on_what_shows_a_bad_key(project):
    shutil.copy(ROOT / "examples/node/afterrun.mjs", project.root)
    agent = """
        import { trial } from "./afterrun.mjs";
        await trial(async (url) => {
          const reply = await fetch(url, { method: "POST", body: "{}" });
          throw Object.assign(new Error("no answer"), { statusCode: reply.status, url });
        });
        """
    project.write("agent.mjs", agent)
    with listening(lambda post: BAD_KEY) as server:
        agent = {"command": ["node", "agent.mjs"]}
        project.write("afterrun.yaml", {"agent": agent, "hosts": [server.url]})
        write_tasks(project, {"t": f"{server.url}/v1/chat/completions"})
        assert "status: 401" in project.error("run")
    assert ended(project, {"t": server.url}, status=2)["t"]["status"] == "error"
