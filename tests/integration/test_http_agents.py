"""Agents that are web apps, which each trial starts and talks to over HTTP."""

import json
import socket
import sys
import textwrap

import pytest

from helpers import listening
from scripted_provider import scripted_provider

# `reply` is the test's own function. It returns the status, the body and the headers.
APP = """
import json, os, sys, time, traceback, urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

def call(name, **arguments):
    sent = json.dumps({"name": name, "arguments": arguments}).encode()
    return json.load(urllib.request.urlopen(os.environ["AFTERRUN_TRIAL_URL"] + "/call", sent))

def provider_error(name, text):
    return type(name, (Exception,), {"__module__": "openai"})(text)

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.text = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        is_json = self.headers["Content-Type"] == "application/json"
        try:
            status, body, *headers = reply(self, json.loads(self.text) if is_json else None)
        except Exception:
            traceback.print_exc()
            return self.send_error(500)
        self.send_response(status)
        kind = "text/plain" if isinstance(body, str) else "application/json"
        for name, value in ({"Content-Type": kind} | dict(*headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    do_GET = do_POST

%s
port = int((sys.argv + [os.environ["PORT"]])[1])
ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
"""
ECHO = 'def reply(request, body): return 200, {"reply": {"text": json.dumps(body)}}'
AGENT = {
    "start": [sys.executable, "app.py", "{port}"],
    "url": "http://127.0.0.1:{port}/chat",
    "body": {"message": "{input}"},
    "answer": "reply.text",
}


def use(project, code, config=None, **agent):
    project.write("app.py", APP % textwrap.dedent(code))
    agent = {key: value for key, value in (AGENT | agent).items() if value is not None}
    project.write("afterrun.yaml", json.dumps({"agent": agent} | (config or {}), indent=1))


def task(project, name="t", **fields):
    project.write(
        f"evals/tasks/{name}.yaml", {"input": name, "graders": [{"max_calls": 5}]} | fields
    )


def trials(project, *words, status=0, **options):
    report = project.json("run", *words, "-k", 1, status=status, **options)
    return {task["task"]: task["trials"][0] for task in report["tasks"]}


def shown(project, **options):
    return project.json("show", trials(project, **options)["t"]["transcript"])


def test_each_turn_is_filled_in_as_data(project):
    hard = 'Say "{port}" \\ $HOME\n{{input}} olá'
    body = {
        "message": "{input}",
        "session": "{session}",
        "messages": [{"role": "system", "content": "For {context.user_id}"}, "{messages}"],
        "context": "{context}",
        "now": "{now}",
        "tenant": "{context.tenant}",
        "plan": "{context.plan|free}",
    }
    use(project, ECHO, body=body)
    history = [{"role": "user", "content": "Oi"}, {"role": "assistant", "content": "Olá"}]
    task(project, turns=[hard], history=history, context={"user_id": 7}, now="2026-03-01T14:30:00Z")
    sent = json.loads(shown(project)["final_message"])
    first = json.loads(sent["messages"][4]["content"])
    assert sent.pop("session") == first["session"]
    contents = [message["content"] for message in sent.pop("messages")]
    assert contents[:4] + contents[5:] == ["For 7", "Oi", "Olá", "t", hard]
    now = "2026-03-01T14:30:00Z"
    assert sent == {"message": hard, "context": {"user_id": 7}, "now": now, "plan": "free"}


def test_cookies_headers_and_the_apps_own_ids_come_back_to_it(project):
    code = """
        def reply(request, body):
            if request.path == "/threads":
                return 201, {"id": "th/1"}, {"Set-Cookie": "who=ana; Secure; Path=/"}
            if request.path.startswith("/threads/th%2F1/say?"):
                return 307, "", {"Location": request.path.replace("say?", "say/?")}
            seen = [request.path, request.headers["Cookie"], request.headers["X-Key"], body]
            return 200, {"last": len(request.text), "messages": ["no", {"content": seen}]}
        """
    use(
        project,
        code,
        {"env": ["APP_KEY"]},
        start=f"exec {sys.executable} app.py $PORT",
        before={"url": "/threads", "body": {}},
        url="localhost:{port}/threads/{reply.id}/say?q={input}&last={reply.last}",
        headers={"X-Key": "Bearer {env.APP_KEY}"},
        body={"last": "{reply.last}"},
        answer="messages[-1].content",
    )
    task(project, turns=["a&b=c/ç"])
    seen = json.loads(shown(project, env={"APP_KEY": "k"})["final_message"])
    path = "/threads/th%2F1/say/?q=a%26b%3Dc%2F%C3%A7&last=2"
    assert seen == [path, "who=ana", "Bearer k", {"last": 2}]


def test_the_app_runs_in_the_project_and_its_start_is_not_the_agents_time(example):
    code = """
        time.sleep(3)
        def reply(request, body):
            found = call("get_order", order_id="A-100")["result"]
            return 200, f"{found['status']} {os.path.isdir('support')}"
        """
    use(example, code, {"timeout": 2.5}, answer=None)
    seed = example.yaml("evals/tasks/change-address-pending.yaml")["seed"]
    task(example, seed=seed)
    transcript = example.json("show", trials(example, "t")["t"]["transcript"])
    assert transcript["final_message"] == "pending True"
    [stored] = example.sql("select duration_ms from transcripts")
    assert stored["duration_ms"] < 2500


def test_a_simulated_user_talks_to_the_app(project):
    def user(seen):
        return ("reply", {"message": "" if "I am Ana" in seen.said else "I am Ana"})

    with scripted_provider(user) as provider:
        settings = {"model": "user", "base_url": f"{provider.url}/v1"}
        use(project, ECHO, {"simulated_user": settings})
        task(project, user={"goal": "Say who you are."})
        assert json.loads(shown(project)["final_message"]) == {"message": "I am Ana"}


@pytest.mark.parametrize("config", [{}, {"sandbox": "off"}])
def test_trials_side_by_side_each_get_their_own_app_on_a_fixed_port(project, config):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    code = """
        seen = []
        def reply(request, body):
            seen.append(time.sleep(0.2))
            return 200, f"{len(seen)} so far"
        """
    start = f"{sys.executable} app.py {port}"
    use(project, code, config, start=start, url=f"http://localhost:{port}/", answer=None)
    task(project, turns=["again"], graders=[{"contains": "2 so far"}])
    [report] = project.json("run", "-k", 4)["tasks"]
    assert [trial["status"] for trial in report["trials"]] == ["pass"] * 4


def test_a_server_that_is_already_on_the_port_gets_no_message(project):
    with listening(lambda _: (200, {"reply": {"text": "production"}}, {})) as real:
        port = str(real.server_port)
        agent = {"start": [sys.executable, "app.py", port], "url": f"{real.url}/chat"}
        task(project)
        use(project, ECHO, **agent)
        assert shown(project)["final_message"] == '{"message": "t"}'
        use(project, ECHO, {"sandbox": "off"}, **agent)
        assert f"another program listens on port {port}" in project.error("run")
    assert not real.posts


def test_a_redirect_to_another_server_is_not_followed(project):
    with listening(lambda _: (200, {}, {})) as real:
        use(project, f'def reply(*_): return 307, "", {{"Location": "{real.url}/chat"}}')
        task(project)
        assert f"agent.url: the app redirects to {real.url}/chat" in project.error("run")
    assert not real.posts


def test_crashes_fail_and_outages_are_errors(project):
    code = """
        def reply(request, body):
            said = body["message"]
            if said == "bug":
                return {}["order"]
            if said == "down":
                raise provider_error("RateLimitError", "Error code: 429 - slow down")
            if said == "exit":
                os._exit(3)
            if said == "sorry":
                print("ERROR:app:openai.APIConnectionError: Connection error.", file=sys.stderr)
            stream = 'data: {"type":"text-delta","delta":"So"}\\n\\ndata: {"type":"error",%s}\\n\\n'
            return {
                "caught": (500, {"detail": "Error code: 503 - the model is busy"}),
                "unreached": (500, {"error": "Connection error."}),
                "silent": (500, "Internal Server Error"),
                "streamed-bug": (200, stream % '"errorText":"x is not a function"'),
                "streamed-outage": (200, stream % '"errorText":"overloaded_error"'),
                "empty": (200, {"reply": {"text": None}}),
                "sorry": (200, {"reply": {"text": "Sorry."}}),
            }[said]
        """
    use(project, code)
    expected = {
        "bug": ("fail", "500 Internal Server Error"),
        "down": ("error", "openai.RateLimitError: Error code: 429"),
        "exit": ("fail", "the app ended with status 3"),
        "caught": ("error", "the model is busy"),
        "unreached": ("error", "Connection error."),
        "silent": ("fail", "the app answered 500"),
        "streamed-bug": ("fail", "x is not a function"),
        "streamed-outage": ("error", "overloaded_error"),
        "empty": ("fail", "contains"),
        "sorry": ("inconclusive", "APIConnectionError"),
    }
    for name in expected:
        task(project, name, graders=[{"contains": "done"}])
    ended = trials(project, status=1)
    assert {name: trial["status"] for name, trial in ended.items()} == {
        name: status for name, (status, _) in expected.items()
    }
    assert all(words in ended[name]["reason"] for name, (_, words) in expected.items()), ended
    assert "KeyError: 'order' (at app.py:" in ended["bug"]["reason"]


def test_an_app_that_never_answers_runs_out_of_time(project):
    use(project, "def reply(*_): time.sleep(600)", {"timeout": 0.2})
    task(project)
    reason = trials(project, status=1)["t"]["reason"]
    assert reason == "the agent timed out: no answer in 0.2 seconds"


def test_what_an_unseen_provider_may_have_caused_is_inconclusive(project):
    connect = "import socket; socket.create_connection(('127.0.0.1', {}))"
    code = """
        {}
        def reply(request, body):
            if body["message"] == "bug":
                return dict()["order"]
            return time.sleep(600) if body["message"] == "silent" else (500, "It went wrong.")
        """
    task(project, "bug"), task(project, "bare")
    with socket.create_server(("127.0.0.1", 0)) as provider:
        port = provider.getsockname()[1]
        project.write(".env", f"OPENAI_BASE_URL=http://127.0.0.1:{port}")
        for first_line, bare in ((connect.format(port), "inconclusive"), ("", "fail")):
            use(project, code.format(first_line))
            ended = trials(project, status=1)
            assert (ended["bug"]["status"], ended["bare"]["status"]) == ("fail", bare)
        task(project, "silent")
        use(project, code.format(connect.format(port)), {"timeout": 0.2})
        assert "`intercept: model`" in trials(project, "silent", status=2)["silent"]["reason"]


def test_an_app_that_cannot_reach_the_environment_is_not_judged_by_it(project):
    use(project, ECHO)
    project.write("evals/tools.yaml", {"tools": {"refund": {}}})
    task(project, "idle", graders=["unchanged"])
    task(project, "busy", graders=[{"called": "refund"}])
    assert [trial["status"] for trial in trials(project, status=1).values()] == ["fail", "pass"]
    project.write("app.py", (APP % ECHO).replace("AFTERRUN_TRIAL_URL", "SHOP_URL"))
    for trial in trials(project, status=2).values():
        assert trial["status"] == "inconclusive" and "the agent has no marks" in trial["reason"]


def test_an_app_that_did_not_put_the_message_to_its_model_is_not_judged(project):
    code = """
        def reply(request, body):
            if body["message"] == "later":
                return 202, {"reply": {"text": "Queued."}}
            said = {"lost": "Hello", "kept": "The user says: KEPT"}[body["message"]]
            asked = {"model": "scripted", "messages": [{"role": "user", "content": said}]}
            url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
            headers = {"Content-Type": "application/json", "Authorization": "Bearer scripted"}
            urllib.request.urlopen(urllib.request.Request(url, json.dumps(asked).encode(), headers))
            return 200, {"reply": {"text": "Hi."}}
        """
    use(project, code, {"intercept": "model"})
    for name in ("later", "lost", "kept"):
        task(project, name, graders=["unchanged"])
    with scripted_provider(lambda _: "Hi.") as provider:
        ended = trials(project, status=2, env=provider.variables)
    assert ended["kept"]["status"] == "pass" and "202 Accepted" in ended["later"]["reason"]
    assert "without the user's message" in ended["lost"]["reason"]


def test_a_marked_tool_leaves_out_defaults_that_the_model_did_not_send(project):
    code = """
        import afterrun
        @afterrun.tool
        def hours(verbose=False): ...
        def reply(*_): return 200, {"reply": {"text": hours(verbose=False)}}
        """
    use(project, code)
    recorded = {"calls": [{"tool": "hours", "arguments": {}, "result": "9 to 18"}]}
    task(project, recorded=recorded, graders=[{"contains": "9 to 18"}])
    assert trials(project)["t"]["status"] == "pass"


def test_a_pass_that_the_missing_history_may_have_caused_is_inconclusive(project):
    use(project, ECHO)
    task(project, history=[{"role": "user", "content": "Refund A-1?"}], graders=["unchanged"])
    assert "did not get the task's" in trials(project, status=2)["t"]["reason"]


def test_a_failure_without_the_tasks_history_is_inconclusive(project):
    use(project, ECHO)
    task(project, history=[{"role": "user", "content": "I am Ana"}], graders=[{"contains": "Ana"}])
    trial = trials(project, status=2)["t"]
    assert trial["status"] == "inconclusive" and "did not get the task's" in trial["reason"]


@pytest.mark.parametrize(
    ("code", "agent", "problem"),
    [
        ("import no_such_package", {}, ":3: agent.start: the app ended with status 1 before it "
         "listened: ModuleNotFoundError: No module named 'no_such_package'"),
        (ECHO, {"start": "no-such-program x"}, "no-such-program is not in the project or on PATH"),
        ("time.sleep(600)", {"start_timeout": 0.5}, "was not ready on port"),
        ('def reply(*_): return 404, {"detail": "Not Found"}', {},
         'agent.url: the app answered POST /chat with 404 Not Found: {"detail": "Not Found"}'),
        ('def reply(*_): return 422, {"missing": "user"}', {"body": ["{input}", "{context.user}"]},
         '{"missing": "user"}. {context.user} had no value'),
        ('def reply(_, body): return body["question"]', {}, "looked for the key question"),
        ('def reply(*_): return 200, {"id": "7", "out": [{"content": "Hi there"}]}', {},
         'It holds out.-1.content = "Hi there", id = "7". Try `answer: out.-1.content`.'),
        (ECHO, {"headers": {"X": "{env.NOT_LISTED}"}}, "Set NOT_LISTED, and list it under `env`"),
    ],
)  # fmt: skip
def test_settings_that_do_not_fit_stop_the_run_with_no_trial(project, code, agent, problem):
    use(project, code, **agent)
    task(project)
    assert problem in project.error("run", "-k", 4)
    assert project.sql("from trials") == []


def test_a_request_that_is_refused_later_is_an_error_of_its_trial(project):
    code = """
        def reply(request, body):
            return (200, {"reply": {"text": "Hi"}}) if body["message"] == "t" else (400, "Too long")
        """
    use(project, code)
    task(project, turns=["more"])
    trial = trials(project, status=2)["t"]
    assert trial["status"] == "error" and "400 Bad Request: Too long" in trial["reason"]


def test_a_streaming_app_under_uvicorn_sends_its_spans_and_may_break_off(project):
    app = """
        from fastapi import FastAPI
        from fastapi.responses import StreamingResponse
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        app, tracing = FastAPI(), TracerProvider()
        tracing.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        call = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "scripted"}

        def pieces(message):
            yield "Hello, "
            tracing.get_tracer("app").start_span("chat", attributes=call).end()
            yield {"t": "there."}[message]

        @app.post("/chat")
        def chat(body: dict):
            return StreamingResponse(pieces(body["message"]))
        """
    use(project, "", start=f"{sys.executable} -m uvicorn app:app --port $PORT", answer=None)
    project.write("app.py", app)
    task(project)
    task(project, "unknown")
    ended = trials(project, status=1)
    assert "broke off its reply" in ended["unknown"]["reason"]
    assert "KeyError: 'unknown' (at app.py:14)" in ended["unknown"]["reason"]
    transcript = project.json("show", ended["t"]["transcript"])
    assert (transcript["final_message"], transcript["model"]) == ("Hello, there.", "scripted")
