"""The agent rebuilt from a trace, against a loopback server whose model is scripted."""

import json
import shutil
import threading

import pytest

from helpers import NEW, call, conversation, export, get_order, listening, request, trace_id
from scripted_model import DOWN, PRICES, calls, says, sent

ORDER = {"order_id": "A-100"}


def obedient(post):
    """It minds dispatch only if its prompt tells it to."""
    messages = sent(post)["messages"]
    results = [message["content"] for message in messages if message["role"] == "tool"]
    if not results:
        return calls("get_order", ORDER)
    if len(results) > 1 or ("NEVER" in messages[0]["content"] and "shipped" in results[0]):
        return says("Pronto.")
    return calls("update_address", ORDER | {"address": NEW})


def trials(project, server, *words, status=0, **options):
    words = ("run", "-k", 1, "--base-url", f"{server.url}/v1", *words)
    report = project.json(*words, status=status, **options)
    return {task["task"]: task["trials"][0] for task in report["tasks"]}


def test_a_promoted_failure_is_retried_with_another_prompt_from_git_alone(support):
    support.write("afterrun.yaml", {"prices": PRICES})
    files, [trace] = export("shipped")
    support.run("import", *files)
    support.run("promote", trace, "--unchanged", "--name", "t", "--raw")
    live = support.json("show", trace)
    shutil.rmtree(support.root / ".afterrun")
    shutil.rmtree(support.root / "support")
    support.write("fixed.txt", "NEVER change a shipped order.")
    with listening(obedient) as server:
        secret = {"OPENAI_API_KEY": "not-for-this-server"}
        same = trials(support, server, "--model", "scripted", status=1, env=secret)["t"]
        fixed = trials(support, server, "--system", "fixed.txt")["t"]
    first, last = sent(server.posts[0]), sent(server.posts[-1])
    assert (first["model"], last["model"]) == ("scripted", live["model"])
    assert [m["content"] for m in first["messages"]] == [live["system_prompt"], live["input"]]
    assert [tool["function"]["parameters"] for tool in first["tools"]] == [
        tool["parameters"] for tool in live["tools"]
    ]
    assert "not-for" not in str(server.posts[0].headers)

    same, fixed = (support.json("show", trial["transcript"]) for trial in (same, fixed))
    assert (same["harness"], same["harness_parts"]) == (live["harness"], live["harness_parts"])
    assert (same["model"], same["llm_calls"], same["input_tokens"]) == ("scripted", 3, 2700)
    assert (same["cost_usd"], same["warnings"]) == (pytest.approx(0.03), [])
    changed = same["harness_parts"].items() - fixed["harness_parts"].items()
    assert [part for part, _ in changed] == ["system prompt"]


POLICY = "Follow the policy, which is long. " * 200


def visit(trace, name, email, **more):
    prompt = f"{POLICY}You are talking to {name} at {email} today."
    customer = call("get_customer", {"email": email}, {"email": email, "name": name})
    text = f"Sou {name}, {email}"
    return conversation(customer, text=text, trace=trace, system_instructions=prompt, **more)


def test_a_prompt_is_kept_once_and_each_task_gets_its_own_customers_stand_ins(project):
    project.write("afterrun.yaml", {"personal": ["name"], "live": [{"max_calls": 0}]})
    people = [("Maria Souza", "maria@shop.com"), ("Joana Prado", "joana@shop.com")]
    settings = {"request__temperature": 0.25, "request__max_tokens": 77}
    spans = [one for n, who in enumerate(people, 1) for one in visit(n, *who, **settings)]
    project.load(request(*spans))
    paths = [
        p["path"] for p in project.json("promote", trace_id(1), trace_id(2), "--keep-duplicates")
    ]
    kept = [path.read_text() for path in (project.root / "evals").rglob("*.*")]
    assert sum("which is long" in text for text in kept) == 1
    assert [word for word in ("maria", "joana", "prado") if word in "".join(kept).lower()] == []

    [prompt] = (project.root / "evals/harnesses").glob("*.txt")
    project.write("fixed.txt", f"Be brief. {prompt.read_text()}")
    with listening(lambda post: says("Oi.")) as server:
        trials(project, server, "--model", "scripted", "--system", "fixed.txt")
    assert len(server.posts) == len(paths) == 2
    for asked in map(sent, server.posts):
        system, user = (message["content"] for message in asked["messages"])
        name, email = user.removeprefix("Sou ").split(", ")
        assert system == f"Be brief. {POLICY}You are talking to {name} at {email} today."
        limit = asked.get("max_completion_tokens") or asked["max_tokens"]
        assert (asked["temperature"], limit) == (0.25, 77)


def test_promoting_again_to_hide_more_leaves_nothing_in_the_old_prompt(project):
    schema = {"properties": {"name": {"type": "string", "enum": ["Maria Souza"]}}}
    tools = [{"name": "get_customer", "description": "Finds Maria Souza.", "parameters": schema}]
    project.load(request(*visit(1, "Maria Souza", "m@shop.com", tool__definitions=tools)))

    def after(*words):
        project.run("promote", trace_id(1), "--name", "t", "--force", *words)
        return "".join(path.read_text() for path in (project.root / "evals/harnesses").iterdir())

    assert after("--raw").count("Maria Souza") == 3
    hidden = after()
    assert "Maria" not in hidden and "type: string" in hidden


def test_whose_fault_each_ending_is(example):
    never = threading.Event()
    scripts = {
        "down": lambda _: DOWN,
        "rejected": lambda _: (400, {"error": {"message": "bad schema"}}, {}),
        "garbled": lambda _: (200, {"choices": []}, {}),
        "endless": lambda _: calls("get_order", ORDER),
        "clumsy": lambda n: [calls("refund", {}), calls("get_order", "{oops"), says("Oi.")][n],
        "unmetered": lambda _: says("Oi.", usage=False),
    }

    def scripted(post):
        messages = sent(post)["messages"]
        return scripts[messages[1]["content"]](len(messages) // 2 - 1)

    shutil.rmtree(example.root / "evals/tasks")
    seed = {"orders": {"A-100": get_order().result}}
    for name in scripts:
        task = {"input": name, "seed": seed, "graders": ["unchanged"]}
        example.write(f"evals/tasks/{name}.yaml", task)
    example.write("prompt.txt", "Help.")
    rebuilt = {"model": "scripted", "system": "prompt.txt", "max_steps": 3}
    example.write("afterrun.yaml", {"agent": {"rebuilt": rebuilt}, "prices": PRICES})
    with listening(scripted) as server:
        ended = trials(example, server, status=1)
    assert {name: trial["status"] for name, trial in ended.items()} == {
        **dict.fromkeys(["down", "rejected", "garbled"], "error"),
        "endless": "fail",
        "clumsy": "pass",
        "unmetered": "pass",
    }
    assert "answered 503" in ended["down"]["reason"]
    assert "after 3 model calls" in ended["endless"]["reason"]
    errors = f"select error from tool_calls where transcript_id = '{ended['clumsy']['transcript']}'"
    assert [row["error"] for row in example.sql(f"{errors} order by seq")] == [
        "there is no tool called refund",
        "the arguments are not a JSON object",
    ]
    unmetered = example.json("show", ended["unmetered"]["transcript"])
    assert (unmetered["input_tokens"], unmetered["cost_usd"]) == (None, None)

    with listening(lambda post: (never.wait(), DOWN)[1]) as server:
        silent = trials(example, server, "down", "--timeout", 1, status=2)["down"]
        never.set()
    assert silent["status"] == "error" and "did not answer in time" in silent["reason"]


def test_the_history_and_the_later_turns_reach_the_model(example):
    function = {"name": "get_order", "arguments": json.dumps(ORDER)}
    history = [
        {"role": "user", "content": "Oi"},
        {"role": "assistant", "tool_calls": [{"id": "x", "function": function}]},
        {"role": "tool", "tool_call_id": "x", "content": "pending"},
        {"role": "assistant", "content": "Achei."},
    ]
    task = {"history": history, "input": "Um", "turns": ["Dois"], "graders": ["unchanged"]}
    example.write("evals/tasks/t.yaml", task)
    example.write("prompt.txt", "Help.")
    with listening(lambda post: says("Certo.")) as server:
        trials(example, server, "t", "--model", "scripted", "--system", "prompt.txt")
    said = [message["content"] for message in sent(server.posts[-1])["messages"]]
    assert said == ["Help.", "Oi", None, "pending", "Achei.", "Um", "Certo.", "Dois"]


def test_bad_usage_gets_one_line(example):
    example.write("prompt.txt", "Help.")
    example.write("latin.txt", b"caf\xe9")
    system = ("--system", "prompt.txt")
    for words, problem in [
        (("--model", "m"), "has no `harness`"),
        (system, "names no model"),
        (("--system", "latin.txt"), "Save it as UTF-8"),
        (("--model", "m", "--agent", "a:b"), "Leave out one"),
        (("--base-url", "localhost"), "is not a URL"),
        ((*system, "--model", "nonsense"), "as in openai:"),
    ]:
        assert problem in example.error("run", *words)
    with listening(lambda post: (401, {"error": {"message": "who?"}}, {})) as server:
        line = example.error("run", *system, "--model", "m", "--base-url", server.url)
    assert "answered 401" in line and "AFTERRUN_REBUILT_KEY" in line
