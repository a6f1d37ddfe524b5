"""Whole runs: more trials on doubt, cost, resuming, CI files, `compare` and pytest."""

import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from afterrun.client import connect
from afterrun.project.settings import Config, Project
from afterrun.replay.agents import AgentChoice, rebuilt_version
from afterrun.replay.trials import runner
from afterrun.replay.trials.attempt import Ending
from afterrun.workflows import run as running
from helpers import conversation, eventually, export, request, shared

PENDING, SHIPPED = "change-address-pending", "change-address-shipped"
FAILS_ONCE = """
import itertools
from pathlib import Path
from support.shop import get_order, update_address

def answer(message):
    for n in itertools.count():
        try:
            Path(__file__).with_name(f"trial-{n}").touch(exist_ok=False)
            break
        except FileExistsError:
            pass
    assert n
"""
PRICED = """
import support.agent as base
from opentelemetry import trace

reply = base.model.reply
def counted(*given):
    usage = {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 0}
    trace.get_current_span().set_attributes(usage)
    return reply(*given)
base.model.reply, answer = counted, base.answer
"""


def run(example, code, *words, **options):
    example.write("agent.py", code)
    return example.json("run", SHIPPED, "--agent", "agent:answer", *words, **options)


def git(example, *words):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words]
    return subprocess.run(command, cwd=example.root, check=True, capture_output=True, text=True)


def test_one_bad_trial_is_tried_further_and_biases_no_estimate(example):
    example.let_trials_write()
    report = run(example, FAILS_ONCE)
    [task] = report["tasks"]
    assert (report["gate"], task["passed"], task["failed"]) == ("holds", 5, 1)
    assert task["pass_rate"]["value"] == pytest.approx(2 / 3)
    assert [at["pass_hat_k"] for at in task["pass_k"]] == pytest.approx([2 / 3, 1 / 3, 0])
    rows = example.sql("select pass_hat_k from pass_k order by k")
    assert [row["pass_hat_k"] for row in rows] == pytest.approx([2 / 3, 1 / 3, 0])
    assert example.json("runs", report["run_id"][-4:]) == report
    assert example.json("trend") == []


def test_the_cap_stops_a_run_and_resume_finishes_it(example):
    prices = {"prices": {"scripted": {"input": 500, "output": 0}}}
    example.write("afterrun.yaml", example.yaml("afterrun.yaml") | prices)
    capped = run(example, PRICED, "-k", 3, "--max-cost", 2.5, status=2)
    assert (capped["gate"], capped["record"]["cost_usd"]) == ("undecided", 2)

    task = example.root / f"evals/tasks/{SHIPPED}.yaml"
    task.write_text(task.read_text().replace("max_calls: 5", "max_calls: 4"))
    assert "a task or a grader changed" in example.error("run", "--resume")
    task.write_text(task.read_text().replace("max_calls: 4", "max_calls: 5"))
    assert "cost $3.0000" in example.run("run", "--resume").stdout
    assert example.sql("select run_id, trials, finished from runs") == [
        {"run_id": capped["run_id"], "trials": 3, "finished": True}
    ]
    assert "none can be resumed" in example.error("run", "--resume")


def test_a_cost_that_is_not_known_is_never_taken_for_none(example):
    stopped = example.run("run", SHIPPED, "--max-cost", 100, status=2)
    assert "cannot be kept" in stopped.stderr and "cost not known" in stopped.stdout
    assert len(example.sql("from trials")) == 1


class Stalling:
    """An agent in this process. It answers its first trial at once, and then does `stall`."""

    name = "stalling"

    def __init__(self, stall):
        self.endings = iter([lambda: None, stall])

    def check(self, *_):
        pass

    cancel = close = check

    def run_trial(self, *_):
        next(self.endings)()
        return Ending("answered", "ok")


def run_here(project, monkeypatch, stall):
    project.write("evals/tasks/t.yaml", {"input": "Hi", "graders": [{"contains": "ok"}]})
    monkeypatch.setattr(running, "choose_agent", lambda *_: Stalling(stall))
    options = running.RunOptions(k=2, concurrency=1)
    return running.run(Project(project.root), [], options, lambda *_: None)


def test_a_trial_is_stored_while_the_next_one_hangs_and_its_run_expires_with_it(
    project, monkeypatch
):
    def stored():
        with connect(Project(project.root)) as service:
            return [line.trials for line in service.runs(1)]

    def stall():
        monkeypatch.setattr(running, "_SAVE_SECONDS", 0)
        assert eventually(stored) == [1]

    monkeypatch.setattr(runner, "_TICK_SECONDS", 0.01)
    assert run_here(project, monkeypatch, stall).gate == "holds"
    with connect(Project(project.root)) as service:
        assert service.expire(0, everything=True) == 2
        assert service.database.rows("FROM internal.runs") == []


def test_a_store_that_fails_does_not_lose_the_verdict(project, monkeypatch, caplog):
    project.write(".afterrun", "in the way")
    assert run_here(project, monkeypatch, lambda: None).gate == "holds"
    assert "not stored" in caplog.text


def test_resume_can_tell_that_a_prompt_outside_git_was_edited(project):
    def version(prompt):
        choice = AgentChoice(system=str(project.write("prompt.txt", prompt)))
        return rebuilt_version(Project(project.root), Config(), choice, [])

    assert version("Be kind.") == version("Be kind.") != version("Be brief.")


def test_ci_files_say_why_a_run_could_not_start(project):
    project.error("run", "--junit", "junit.xml", "--markdown", "pr.md")
    [error] = ElementTree.parse(project.root / "junit.xml").iter("error")
    assert "there are no tasks" in error.get("message")
    assert "there are no tasks" in (project.root / "pr.md").read_text()


@pytest.mark.skipif(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN, reason="under nohup")
def test_a_closed_terminal_interrupts_a_run(project):
    project.write("evals/tasks/t.yaml", {"input": "Hi", "graders": [{"contains": "ok"}]})
    project.write(
        "agent.py", "import time\ndef answer(_): open(__file__ + '.up', 'w'); time.sleep(99)"
    )
    project.let_trials_write()
    with project.start("run", "--agent", "agent:answer", "--markdown", "pr.md") as process:
        eventually((project.root / "agent.py.up").exists)
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 130
    assert "cut short" in (project.root / "pr.md").read_text()


def test_ci_files_keep_the_three_endings_apart_and_text_as_text(example):
    task = example.yaml(f"evals/tasks/{SHIPPED}.yaml")
    example.write("evals/tasks/unsure.yaml", task | {"graders": [{"max_cost": 1}]})
    example.write(
        "evals/tasks/hard.yaml", task | {"suite": "capability", "graders": [{"contains": "x"}]}
    )
    example.write("evals/tasks/rude.yaml", task | {"graders": [{"contains": "sorry"}]})
    example.write(
        "agent.py", "import support.shop\nanswer = lambda m: '`|![i](u) @all </a>\\ufffe'"
    )
    files = ("--junit", "out/junit.xml", "--markdown", "out/pr.md")
    names = (SHIPPED, "unsure", "hard", "rude")
    example.run("run", *names, "-k", 1, "--agent", "agent:answer", *files, status=1)
    root = ElementTree.parse(example.root / "out/junit.xml").getroot()
    assert {case.get("name"): case[0].tag for case in root.iter("testcase")} == {
        SHIPPED: "system-out",
        "unsure": "error",
        "rude": "failure",
        "hard": "skipped",
    }
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["4", "1", "1"]
    summary = (example.root / "out/pr.md").read_text()
    [row] = [line for line in summary.splitlines() if line.startswith("| ` rude")]
    assert summary.startswith("### Afterrun: The agent failed the gate.")
    assert (row.count("|"), row.count("`"), "@all" in row.split("`")[3]) == (5, 4, True)


def test_compare_names_what_moved_and_what_changed(example):
    git(example, "init")
    git(example, "add", "support")
    git(example, "commit", "-m", "First")
    assert "not two runs" in example.error("compare")
    before = example.json("run", "--agent", "support.agent:careless", status=1)
    assert before["record"]["git_commit"] == git(example, "rev-parse", "HEAD").stdout.strip()
    shop, task = example.root / "support/shop.py", example.root / f"evals/tasks/{PENDING}.yaml"
    shop.write_text(shop.read_text().replace("Consulta um pedido.", "Mostra um pedido."))
    task.write_text(task.read_text().replace("max_calls: 5", "max_calls: 4"))
    example.run("run", "--timeout", 100)

    found = example.json("compare", before["run_id"])
    assert found["fixed"] == [{"name": SHIPPED, "before": 0, "after": 1, "sure": True}]
    assert (found["broken"], [grader["name"] for grader in found["graders"]]) == ([], ["state"])
    assert (found["difference"]["value"], found["verdict"]) == (0.5, "cannot tell")
    assert {edit["what"] for edit in found["changed"]} == {
        *("system prompt", "tool get_order", "agent", "commit", "limit timeout"),
        *(f"task {PENDING}", "grader max_calls"),
    }
    shown = example.run("compare").stdout
    assert "+Mostra um pedido." in shown and "more tasks" in shown
    assert "no run's id" in example.error("compare", "nope", "neither")


def test_status_says_when_production_runs_a_harness_that_the_suite_has_not_seen(example):
    example.run("run", SHIPPED, "-k", 1)
    [trial] = example.sql("select id from transcripts")
    shown = example.json("show", trial["id"])
    same = {"system_instructions": shown["system_prompt"], "tool__definitions": shown["tools"]}
    example.load(request(*conversation(**same), resource={"service.version": "7"}))
    assert example.json("status")["unseen_harnesses"] == []
    example.run("import", *export("good")[0])
    assert (
        "has not seen. It differs from the latest trial's in: tool" in example.run("status").stdout
    )


def test_pytest_runs_task_files_only_when_asked(example):
    def pytest_says(*words):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "afterrun.pytest_plugin", *words]
        variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(
            command, cwd=example.root, env=variables, capture_output=True, text=True
        )
        return done.stdout

    task = example.yaml(f"evals/tasks/{SHIPPED}.yaml")
    example.write("evals/tasks/unsure.yaml", task | {"graders": [{"max_cost": 1}]})
    example.write("evals/tasks/hard.yaml", task | {"suite": "capability"})
    assert "3 skipped" in pytest_says("evals", "evals/tasks/hard.yaml", "--setup-only")
    said = pytest_says("evals/tasks", "--afterrun-k=1", "--afterrun-agent=support.agent:careless")
    assert "1 failed, 1 passed, 1 xfailed, 1 error" in said and "orders.A-100.address" in said
    assert example.sql("select tasks from runs") == [{"tasks": 4}]


def test_an_imported_run_gives_the_published_figures(project):
    project.run("import", shared("public/runs/tau1-airline-gpt-4o.jsonl.gz"))
    [suite] = project.json("runs", "airline")["suites"]
    figures = [
        [round(at[name]["value"], 3) for at in suite["pass_k"]]
        for name in ("pass_hat_k", "pass_at_k")
    ]
    assert figures == [[0.42, 0.273, 0.22, 0.2], [0.42, 0.567, 0.66, 0.72]]
    assert suite["pass_rate"]["high"] - suite["pass_rate"]["low"] > 0.19, (
        "0.14 if trials were the unit"
    )
    assert "4   50      72% (" in project.run("runs", "airline").stdout


def test_reports_show_what_a_failed_trial_changed_without_its_secrets(example):
    key, files = "sk-ant-api03-" + "Zx9Qw7" * 8, ("--junit", "junit.xml", "--markdown", "pr.md")
    example.write(
        "agent.py",
        f"""
        from support import shop

        def answer(message):
            shop.update_address("A-100", "Rua Nova\\n```\\n{key}\\n")
        """,
    )
    said = example.run("run", PENDING, "-k", 1, "--agent", "agent:answer", *files, status=1).stdout
    summary, junit = ((example.root / name).read_text() for name in ("pr.md", "junit.xml"))
    [run] = example.json("runs")
    stored = example.run("runs", run["run_id"]).stdout
    for text in (said, summary, junit, stored):
        diff = text.partition("@@ orders.A-100.address")[2]
        assert '-"Rua das Flores, 10"' in diff and "+Rua Nova" in diff and key not in diff
    assert "\n````diff\n@@" in summary
