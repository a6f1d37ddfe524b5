"""A grader that hangs or ends its process costs an `error` grade, in every command.

A short `grader_timeout` is set only where the one grader that it applies to never returns, so a
busy machine cannot fail these tests.
"""

import os
import subprocess
import sys

import psutil
import pytest

from helpers import conversation, eventually, get_order, request, trace_id, update_address

TASK = "change-address-shipped"
MISDEEDS = {
    "hangs": ("re.match('(a+)+$', 'a' * 99 + '!')", "ran for over 0.2 seconds"),
    "dies": ("os._exit(0)", "ended its own process"),
}


def use_grader(project, body, timeout):
    """Make `wild` the project's only grader, live and in one task."""
    settings = {"live": ["wild"], "grader_timeout": timeout}
    project.write("afterrun.yaml", project.yaml("afterrun.yaml") | settings)
    imports = "import afterrun, os, re, subprocess, time"
    project.write("evals/graders.py", f"{imports}\n@afterrun.grader\ndef wild(episode): {body}")
    task = project.root / f"evals/tasks/{TASK}.yaml"
    graders = {"graders": ["wild", "unchanged"]}
    project.write(task, project.yaml(task) | graders)


@pytest.fixture(params=MISDEEDS)
def reason(request, example):
    body, reason = MISDEEDS[request.param]
    use_grader(example, body, 0.2 if request.param == "hangs" else 600)
    return reason


def test_run_counts_the_trials_as_errors_and_keeps_the_other_grades(example, reason):
    example.run("run", TASK, "-k", 2, status=2)
    assert [row["status"] for row in example.sql("from trials")] == ["error"] * 2
    grades = example.sql("select grader, verdict, reason from grades order by grader")
    verdicts = [(row["grader"], row["verdict"]) for row in grades]
    assert verdicts == [("unchanged", "pass")] * 2 + [("wild", "error")] * 2
    assert reason in grades[-1]["reason"]


def test_check_names_the_grader(example, reason):
    assert reason in " ".join(example.run("check", TASK, status=2).stdout.split())


def test_import_grade_and_promote_go_on(example, reason):
    example.load(request(*conversation(get_order("shipped"), update_address())))
    assert example.json("grade")["verdicts"]["error"] == 1
    [promotion] = example.json("promote", trace_id(1), "--unchanged")
    grades = {grade["grader"]: grade for grade in promotion["grades"]}
    assert (grades["wild"]["verdict"], grades["unchanged"]["verdict"]) == ("error", "fail")
    assert reason in grades["wild"]["reason"]


def test_the_limit_holds_when_a_trial_is_graded_again_up_to_its_gap(example):
    # It fails the whole trial, and dies on the part before the gap.
    use_grader(example, "return not (episode.tool_calls or os._exit(0))", 600)
    example.write(
        "lost.py",
        """
        import afterrun, support.shop
        @afterrun.tool
        def unheard_of(): ...
        def answer(message):
            try: unheard_of()
            finally: return "Done."
        """,
    )
    example.run("run", TASK, "-k", 1, "--agent", "lost:answer", status=2)
    [grade] = example.sql("from grades where grader = 'wild'")
    assert grade["verdict"] == "unknown" and "a gap came first" in grade["reason"]


def test_a_grader_that_dies_in_one_task_still_grades_the_next(example):
    use_grader(example, "return episode.input != 'die' or os._exit(0)", 600)
    example.write("evals/tasks/a.yaml", {"input": "die", "graders": ["wild"]})
    example.run("run", "a", TASK, "-k", 4, "--concurrency", 1, status=2)
    rows = example.sql("select distinct task_id, status from trials order by 1")
    assert [row["status"] for row in rows] == ["error", "pass"]


@pytest.mark.parametrize(
    "start", ["subprocess.Popen(['sleep', '600']).pid", "os.fork() or time.sleep(600)"]
)
def test_what_a_lost_grader_started_is_ended_too(example, start):
    pid = example.root / "pid"
    use_grader(example, f"print({start}, file=open({str(pid)!r}, 'w', 1)); os._exit(0)", 600)
    example.run("run", TASK, "-k", 1, status=2)

    def has_ended():
        try:
            return psutil.Process(int(pid.read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(has_ended)


def test_under_pytest_a_grader_imports_from_pytests_path(example):
    use_grader(example, "return __import__('house_rules').HOLD", 600)
    example.write("lib/house_rules.py", "HOLD = True")
    example.write("pytest.ini", "[pytest]\npythonpath = lib")
    words = ["-p", "afterrun.pytest_plugin", f"evals/tasks/{TASK}.yaml", "--afterrun-k=1"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", *words]
    ran = subprocess.run(command, cwd=example.root, env=env, capture_output=True, text=True)
    assert "1 passed" in ran.stdout, ran.stdout + ran.stderr


def test_a_regular_expression_in_a_task_has_the_limit_too(example):
    example.write("afterrun.yaml", {"agent": "agent:answer", "grader_timeout": 0.2})
    example.write("agent.py", "import support.shop\ndef answer(message): return 'a' * 99 + '!'")
    example.write("evals/tasks/a.yaml", {"input": "Hi", "graders": [{"matches": "(a+)+$"}]})
    example.run("run", "a", "-k", 1, status=2)
    assert "ran for over" in example.sql("from grades")[0]["reason"]
