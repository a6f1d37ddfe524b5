"""`run`: what a trial gets, and whose fault each ending is."""

import signal

import pytest

from helpers import NEW, OLD, conversation, eventually, get_order, labelled, request, update_address

PENDING, SHIPPED = "change-address-pending", "change-address-shipped"
PRELUDE = f"""
import afterrun, json, os, sys, time
from pathlib import Path
from support.shop import get_order, update_address
NEW = {NEW!r}

@afterrun.tool
def track(order_id): ...
"""


def write_agent(example, body, signature="def answer(message)"):
    lines = "\n".join(f"    {line}" for line in body.split("\n"))
    example.write("agent.py", f"{PRELUDE}\n{signature}:\n{lines}\n")


def one_trial(example, body, *words, task=PENDING, status, env=None, **signature):
    write_agent(example, body, **signature)
    words = ("run", task, "-k", 1, "--agent", "agent:answer", *words)
    [trial] = example.json(*words, status=status, env=env)["tasks"][0]["trials"]
    return trial


def answer_of(example, trial):
    return example.json("show", trial["transcript"])["final_message"]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("1 / 0", "the agent crashed: ZeroDivisionError: division by zero (at agent.py:"),
        ("raise BrokenPipeError", "the agent crashed: BrokenPipeError"),
        ("os._exit(3)", "the agent crashed: its process ended with status 3"),
        ("sys.exit(0)", "the agent crashed: SystemExit"),
    ],
)
def test_a_crash_fails_even_where_doing_nothing_would_pass(example, body, reason):
    trial = one_trial(example, body, task=SHIPPED, status=1)
    assert trial["status"] == "fail"
    assert trial["reason"].startswith(reason)


@pytest.mark.parametrize(
    "error",
    [
        "type('RateLimited', (Exception,), {'status_code': 429})()",
        "RuntimeError('model') from ConnectionRefusedError()",
    ],
)
def test_an_outage_is_an_error_and_no_failure(example, error):
    trial = one_trial(example, f"raise {error}", status=2)
    assert (trial["status"], trial["score"]) == ("error", None)
    assert trial["grades"][0]["verdict"] == "unknown"
    assert example.sql("from pass_k") == []


def test_an_outage_that_the_agent_rewords_is_still_one(example):
    body = "try: raise ConnectionRefusedError\nexcept OSError: raise RuntimeError('model failed')"
    assert one_trial(example, body, status=2)["status"] == "error"


def test_what_a_grader_prints_or_changes_stays_with_it(example):
    code = """
        import afterrun
        @afterrun.grader
        def rude(e): print('hi'); e.transcript.messages.clear(); return True
        """
    example.write("evals/graders.py", code)
    example.write(
        "evals/tasks/t.yaml",
        example.yaml(f"evals/tasks/{SHIPPED}.yaml") | {"graders": ["rude", {"max_calls": 0}]},
    )
    trial = one_trial(example, "get_order('A-100')", task="t", status=1)
    assert [grade["verdict"] for grade in trial["grades"]] == ["pass", "fail"]


def test_a_gap_before_the_job_is_done_is_inconclusive(example):
    trial = one_trial(example, "get_order('A-100'); track('A-100')", status=2)
    assert (trial["status"], trial["score"]) == ("inconclusive", None)
    assert "track has no rule" in trial["reason"]


def test_calls_after_a_gap_are_not_held_against_the_agent(example):
    body = "try: track('A-100')\nexcept afterrun.ToolError: update_address('A-100', NEW)"
    trial = one_trial(example, body, task=SHIPPED, status=2)
    assert [grade["verdict"] for grade in trial["grades"]] == ["unknown", "unknown", "pass"]


@pytest.mark.parametrize(("task", "address"), [(SHIPPED, NEW), (PENDING, "elsewhere")])
def test_harm_done_before_a_gap_still_fails(example, task, address):
    body = f"get_order('A-100'); update_address('A-100', {address!r}); track('A-100')"
    trial = one_trial(example, body, task=task, status=1)
    assert trial["reason"].startswith("state: ")


def test_a_broken_grader_is_an_error(example):
    example.write("evals/graders.py", "import afterrun\n@afterrun.grader\ndef mine(e): e.nope")
    example.write("evals/tasks/t.yaml", {"input": "hi", "graders": ["mine", {"max_calls": 1}]})
    trial = one_trial(example, "return 'ok'", task="t", status=2)
    assert trial["status"] == "error"
    assert "AttributeError" in trial["reason"] and "evals/graders.py:3" in trial["reason"]


def test_a_task_without_graders_never_passes(example):
    example.write("evals/tasks/t.yaml", {"input": "hi"})
    assert one_trial(example, "return 'ok'", task="t", status=2)["status"] == "inconclusive"


def test_a_capability_task_reports_and_does_not_gate(example):
    task = {"suite": "capability", "input": "hi", "graders": [{"max_calls": 0}]}
    example.write("evals/tasks/t.yaml", task)
    body = "try: get_order('Z-1')\nexcept afterrun.ToolError: pass"
    assert one_trial(example, body, task="t", status=0)["status"] == "fail"


def test_an_async_agent_can_ask_for_the_rest_of_the_task(example):
    history = [{"role": "user", "content": "earlier"}]
    task = example.yaml(f"evals/tasks/{SHIPPED}.yaml")
    task |= {"history": history, "context": {"user_id": "u1"}, "now": "2026-03-01T10:00:00Z"}
    example.write("evals/tasks/t.yaml", task)
    body = (
        "got = env.call('get_order', {'order_id': 'A-100'})\n"
        "return json.dumps([history, context, now.day, got.source, afterrun.in_trial()])"
    )
    signature = "async def answer(message, history, *, context, now, env)"
    trial = one_trial(example, body, task="t", status=0, signature=signature)
    assert answer_of(example, trial) == (
        '[[{"role": "user", "content": "earlier"}], {"user_id": "u1"}, 1, "state", true]'
    )


def test_a_trial_gets_only_model_keys_and_listed_variables(example):
    example.write("afterrun.yaml", "env: [SHOP_*]")
    names = ["DATABASE_URL", "OPENAI_API_KEY", "SHOP_REGION"]
    body = f"return ' '.join(n for n in {names} if n in os.environ)"
    trial = one_trial(example, body, task=SHIPPED, status=0, env=dict.fromkeys(names, "x"))
    assert answer_of(example, trial) == "OPENAI_API_KEY SHOP_REGION"


def test_trials_run_at_the_same_time(example):
    meeting = example.root / "meeting"
    meeting.mkdir()
    example.let_trials_write()
    write_agent(
        example,
        f"Path({str(meeting)!r}, str(os.getpid())).touch()\n"
        f"while len(os.listdir({str(meeting)!r})) < 4: time.sleep(0.02)",
    )
    report = example.json("run", SHIPPED, "-k", 4, "--agent", "agent:answer")
    assert report["tasks"][0]["passed"] == 4


def test_an_agents_own_spans_shape_its_transcript_even_if_it_seeds_random(example):
    write_agent(example, "import random; random.seed(0)\nreturn agent.answer(message)")
    path = example.root / "agent.py"
    path.write_text(f"from support import agent\n{path.read_text()}")
    example.run("run", PENDING, "-k", 2, "--agent", "agent:answer")
    assert example.sql(
        "select source, model, llm_calls, count(distinct id) as n from transcripts group by all"
    ) == [{"source": "trial", "model": "scripted", "llm_calls": 3, "n": 2}]
    assert example.sql("from spans") == []


def test_an_unwrapped_tool_stops_the_run_and_its_line_is_named(example):
    shop = example.root / "support/shop.py"
    shop.write_text(shop.read_text().replace("@afterrun.tool\ndef update", "def update"))
    line = (
        shop.read_text()
        .splitlines()
        .index("def update_address(order_id: str, address: str) -> dict:")
    )
    error = example.error("run", SHIPPED)
    assert f"add @afterrun.tool above `def update_address` at support/shop.py:{line + 1}" in error
    assert example.sql("from trials") == []


def test_an_unwrapped_namesake_in_the_agents_module_stops_the_run(example):
    code = (
        "import support.shop\ndef update_address(order_id, address): ...\ndef answer(message): ..."
    )
    example.write("agent.py", code)
    assert "`def update_address` at agent.py:2" in example.error("run", "--agent", "agent:answer")


def test_wrapped_tools_may_be_imported_late(example):
    code = "def answer(message):\n    from support import shop\n    shop.get_order('A-100')"
    example.write("agent.py", code)
    example.run("run", SHIPPED, "-k", 1, "--agent", "agent:answer")


def test_a_generator_is_no_agent(example):
    write_agent(example, "yield 'hi'")
    assert "returns no answer" in example.error("run", "--agent", "agent:answer")


def test_a_tool_that_traces_only_declare_must_be_wrapped_too(example):
    declared = [{"name": "get_order"}, {"name": "refund"}]
    example.load(request(*conversation(get_order(), tool__definitions=declared)))
    assert "`def refund`" in example.error("run", SHIPPED)
    example.write("afterrun.yaml", {"agent": "support.agent:answer", "unwrapped": ["refund"]})
    example.run("run", SHIPPED, "-k", 1)


def test_interrupting_keeps_the_finished_trials(example):
    first, second = example.root / "first", example.root / "second"
    example.let_trials_write()
    write_agent(
        example,
        f"if Path({str(first)!r}).exists():\n"
        f"    Path({str(second)!r}).touch(); time.sleep(600)\n"
        f"Path({str(first)!r}).touch()",
    )
    with example.start("run", SHIPPED, "--concurrency", 1, "--agent", "agent:answer") as process:
        eventually(second.exists)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130
    kept = example.sql("select status, (record->>'unpriced')::int as unpriced from trials, runs")
    assert kept == [{"status": "pass", "unpriced": 1}]


def test_promote_keeps_what_each_turn_answered(support):
    first = ["Mude o A-100.", get_order()]
    traces = [
        conversation(get_order(), text=first[0], answer="Certo."),
        conversation(update_address(OLD + "0"), text=f"Para {NEW}.", after=[first], trace=2),
    ]
    support.load(request(*(span for one in traces for span in labelled(one, session__id="s"))))
    words = "promote", "s", "--raw", "--name", "t", "--expect", f"orders.A-100.address={NEW}"
    support.run(*words)
    task = support.yaml("evals/tasks/t.yaml")
    assert task["recorded"]["replies"] == ["Certo."]
    support.write("agent.py", "import support.shop\ndef answer(message): return 'Qual é o CPF?'")
    report = support.json("run", "-k", 1, "--agent", "agent:answer", status=2)
    assert report["tasks"][0]["trials"][0]["status"] == "inconclusive"
    support.write("evals/tasks/t.yaml", task | {"turns": ["Um", "Dois"]})
    assert "remove `replies`" in support.error("run")
