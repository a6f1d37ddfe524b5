"""Judges, the rebuilt agent and the simulated user, against scripted servers that misbehave."""

import json
import re

import pytest

from afterrun import llm
from afterrun.graders.judging.judge import Judge
from afterrun.model.grading import Episode
from afterrun.model.transcript import Message, Transcript
from afterrun.project.settings import Config
from helpers import chat_log, listening
from providers import BAD_KEY, NO_CREDIT, anthropic_error, google_error, openai_error
from scripted_model import calls, ending, says, sent

RULING = {"reasoning": "Rude.", "verdict": "fail"}
POLITE = {"judge": "The agent is polite.", "name": "polite"}


def judge_at(server, model="scripted"):
    """It takes an answer, and gives its grade."""
    own = {"base_url": server.url} if ":" not in model else {}
    judge = Judge("It is polite.", model, Config.model_validate({"judges": own}))

    def grade(answer):
        said = Transcript("t", messages=[Message("assistant", answer)], final_message=answer)
        return judge(Episode(said, None))

    return grade


def forms(server):
    """How each request asked for its reply."""
    bodies = map(sent, server.posts)
    return [next((key for key in ("tools", "response_format") if key in b), "text") for b in bodies]


@pytest.mark.parametrize(
    "refusal",
    [
        openai_error(400, None, "registry.ollama.ai/library/gemma:2b does not support tools"),
        openai_error(400, None, "this model does not support this tool_choice"),
        openai_error(404, None, "No endpoints found that support tool use."),
        openai_error(500, None, "tools param requires --jinja flag"),
    ],
)
def test_a_model_that_refuses_tools_is_asked_without_them(refusal):
    def answer(post):
        if "response_format" in sent(post):
            return openai_error(400, None, "This response_format type is unavailable")
        return refusal if "tools" in sent(post) else says(json.dumps(RULING))

    with listening(answer) as server:
        grade = judge_at(server, f"m{id(refusal)}")
        assert [grade(text).verdict for text in ("No.", "Go away.")] == ["fail", "fail"]
    assert forms(server) == ["tools", "response_format", "text", "text"]
    assert '"verdict"' in sent(server.posts[-1])["messages"][0]["content"]


def test_a_model_that_talks_instead_of_calling_is_held_to_a_schema():
    def answer(post):
        return says(json.dumps(RULING) if "response_format" in sent(post) else "You graded it.")

    with listening(answer) as server:
        grade = judge_at(server, "talker")
        assert [grade(text).verdict for text in ("No.", "Go away.")] == ["fail", "fail"]
    assert forms(server) == ["tools", "response_format", "response_format"]


def test_the_limit_on_tokens_goes_by_the_name_that_the_server_reads():
    def answer(post):
        if sent(post)["model"] == "newer" and "max_tokens" in sent(post):
            return openai_error(400, "unsupported_parameter", "Use 'max_completion_tokens'.")
        return calls("verdict", RULING)

    with listening(answer) as server:
        assert {judge_at(server, model)("No.").verdict for model in ("older", "newer")} == {"fail"}
    limits = [{k: v for k, v in sent(post).items() if "max_" in k} for post in server.posts]
    assert limits == [{"max_tokens": 4096}] * 2 + [{"max_completion_tokens": 4096}]


@pytest.mark.parametrize(
    ("count", "verdict", "requests"),
    [
        (lambda words: 2050, "error", 2),  # half of Ollama's usual context
        (lambda words: 4096, "error", 2),
        (lambda words: 1777, "error", 2),
        (lambda words: 4096 + words - 3000, "fail", 2),  # round only by chance
        (lambda words: 4321, "fail", 1),
    ],
)
def test_a_prompt_that_the_server_cut_gives_no_verdict(count, verdict, requests):
    def answer(post):
        reply = calls("verdict", RULING)
        more = len(re.findall(r"word|so on", sent(post)["messages"][1]["content"]))
        reply[1]["usage"]["prompt_tokens"] = count(more)
        return reply

    with listening(answer) as server:
        grade = judge_at(server)("word " * 3000)
    assert (grade.verdict, len(server.posts)) == (verdict, requests)
    assert ("OLLAMA_CONTEXT_LENGTH" in grade.reason) == (verdict == "error")


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (ending(says('{"verdict": "pass"} But'), "length"), "cut by its limit on tokens"),
        (ending(calls("verdict", '{"reasoning": "The'), "length"), "cut by its limit on tokens"),
        (ending(says(None), "content_filter"), "content filter"),
        (openai_error(400, "content_filter"), "content_filter"),
    ],
)
def test_a_judges_reply_that_was_cut_is_said_to_be_so(reply, why):
    with listening(lambda post: reply) as server:
        grade = judge_at(server)("No.")
    assert grade.verdict == "error" and why in grade.reason, grade


@pytest.mark.parametrize(
    ("model", "reply", "step"),
    [
        ("scripted", NO_CREDIT, "Add credit"),
        ("scripted", BAD_KEY, "Check the key in AFTERRUN_JUDGE_KEY"),
        ("scripted", openai_error(404, None), "Check the model's name"),
        ("openai:gpt-6-luna", NO_CREDIT, "Add credit"),
        (
            "anthropic:claude-haiku-4-5",
            anthropic_error(400, "invalid_request_error", "Your credit balance is too low."),
            "Add credit",
        ),
        (
            "google:gemini-flash-latest",
            google_error(400, "INVALID_ARGUMENT", "No.", {"reason": "API_KEY_INVALID"}),
            "Check the key",
        ),
    ],
)
def test_trouble_that_lasts_costs_one_request(model, reply, step, monkeypatch):
    with listening(lambda post: reply) as server:
        for maker in ("OPENAI", "ANTHROPIC", "GOOGLE", "GOOGLE_GEMINI"):
            monkeypatch.setenv(f"{maker}_BASE_URL", server.url)
            monkeypatch.setenv(f"{maker}_API_KEY", "dummy")
        grade = judge_at(server, model)
        assert all(step in grade(text).reason for text in ("No.", "Go away."))
    assert len(server.posts) == 1


def test_credit_that_runs_out_keeps_the_queue_until_there_is_more(project):
    credit = [2]

    def answer(post):
        credit[0] -= 1
        return calls("verdict", RULING) if credit[0] >= 0 else NO_CREDIT

    with listening(answer) as server:
        judges = {"model": "scripted", "base_url": server.url, "concurrency": 1}
        project.write("afterrun.yaml", {"live": [POLITE], "judges": judges})
        project.run("import", project.write("log.jsonl", chat_log(*"abcdefgh")))
        waiting = project.json("status")["judges"]
        assert (waiting["waiting"], len(server.posts)) == (6, 3)
        assert "insufficient_quota" in waiting["problem"]
        assert project.sql("select verdict from grades") == [{"verdict": "fail"}] * 2
        credit[0] = 6
        project.run("grade")
    assert project.sql("select verdict from grades") == [{"verdict": "fail"}] * 8


def rebuilt(project, server, tasks, **config):
    project.write("prompt.txt", "Help.")
    model = {"model": "scripted", "base_url": server.url}
    agent = {"rebuilt": model | {"system": "prompt.txt"}}
    others = {role: model | {"model": role} for role in ("judges", "simulated_user")}
    project.write("afterrun.yaml", {"agent": agent} | others | config)
    for name, task in tasks.items():
        project.write(f"evals/tasks/{name}.yaml", {"input": name, "graders": ["no_loops"]} | task)


@pytest.mark.parametrize("whose", ["scripted", "judges", "simulated_user"])
def test_no_credit_stops_the_run_whoever_meets_it(project, whose):
    def answer(post):
        return NO_CREDIT if sent(post)["model"] == whose else says('{"message": ""}')

    with listening(answer) as server:
        rebuilt(project, server, {"t": {"user": {"goal": "Help."}, "graders": [POLITE]}})
        assert "insufficient_quota" in project.error("run", "-k", 4, "--concurrency", 1)
    assert [sent(post)["model"] for post in server.posts].count(whose) == 1


def test_a_cut_reply_in_a_trial_is_said_to_be_so(project):
    def answer(post):
        if sent(post)["model"] == "simulated_user":
            return ending(says('{"message": "And'), "length")
        reason = sent(post)["messages"][1]["content"]
        return ending(says("Well,"), "stop" if reason == "user" else reason)

    tasks = {"length": {}, "content_filter": {}, "user": {"user": {"goal": "Help."}}}
    with listening(answer) as server:
        rebuilt(project, server, tasks)
        report = project.json("run", "-k", 1, status=2)
    assert {task["task"]: task["trials"][0]["reason"] for task in report["tasks"]} == {
        "length": "the rebuilt agent's reply was cut by its limit on tokens",
        "content_filter": "the rebuilt agent's reply was cut by the provider's content filter",
        "user": "the simulated user's reply was cut by its limit on tokens",
    }


def test_tool_names_are_made_valid_and_mapped_back(project):
    names = ["orders.get", "orders_get", "orders/get", "查询 订单", "2fa", "x" * 70, "x" * 71]

    def answer(post):
        offered = [tool["function"] for tool in sent(post)["tools"]]
        earlier = [c["function"] for m in sent(post)["messages"] for c in m.get("tool_calls", ())]
        used = [function["name"] for function in offered + earlier]
        if not all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII) for name in used):
            return openai_error(400, "invalid_value")
        wanted = [*(tool["name"] for tool in offered), "orders.get"]  # as a prompt would name it
        left = wanted[len(earlier) - 1 :]
        return calls(left[0], {}) if left else says("Done.")

    history = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"id": "x", "function": {"name": "old.tool"}}]},
        {"role": "tool", "tool_call_id": "x", "content": "ok"},
    ]
    task = {"tools": [{"name": name} for name in names], "history": history}
    with listening(answer) as server:
        rebuilt(project, server, {"t": task})
        project.run("run", "-k", 1, status=2)  # no tool has a rule
    made = [row["name"] for row in project.sql("select name from tool_calls order by seq")]
    assert made[: len(names)] == names and made[-1] == "orders.get"
    assert sent(server.posts[0])["tools"][1]["function"]["name"] == "orders_get"


@pytest.mark.parametrize(
    ("model", "path"),
    [("anthropic:claude-haiku-4-5", "/v1"), ("google:gemini-flash-latest", "/v1beta/openai")],
)
def test_with_an_old_sdk_a_model_is_asked_through_its_compatible_api(model, path, monkeypatch):
    monkeypatch.setattr("afterrun.llm.version", lambda _: "0.73.0")
    monkeypatch.setattr("afterrun.llm._fits_pydantic_ai", llm._fits_pydantic_ai.__wrapped__)
    with listening(lambda post: calls("verdict", RULING)) as server:
        for maker in ("ANTHROPIC", "GOOGLE", "GOOGLE_GEMINI"):
            monkeypatch.setenv(f"{maker}_BASE_URL", server.url)
            monkeypatch.setenv(f"{maker}_API_KEY", "its own key")
        grade = judge_at(server, model)("No.")
    [post] = server.posts
    assert post.path == f"{path}/chat/completions" and grade.verdict == RULING["verdict"]
    assert post.headers["Authorization"] == "Bearer its own key"
