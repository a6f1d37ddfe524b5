"""A small repository with a bug, and ways to run agents on copies of a fixture."""

import textwrap

BROKEN, FIXED = "def add(a, b):\n    return a - b\n", "def add(a, b):\n    return a + b\n"
TESTS = """
import unittest
from calc import add

class Add(unittest.TestCase):
    def test_add(self):
        self.assertEqual(add(2, 3), 5)
"""
TASK = """
input: Make the tests pass.
environment: {workspace: fixtures/repo}         # from the project's folder
graders:
  - command_passes: [python, -m, unittest]      # run afterwards in that copy, in the sandbox
  - unchanged: [files, test_calc.py]            # the outcome has the table `files`, by path
"""
FIX = f"Path('calc.py').write_text({FIXED!r})"
ON_REPO = {"environment": {"workspace": "fixtures/repo"}}


def write_repo(project):
    project.write("fixtures/repo/calc.py", BROKEN)
    project.write("fixtures/repo/test_calc.py", TESTS)
    project.write("evals/tasks/fix-add.yaml", TASK)
    project.write("afterrun.yaml", {"agent": "agent:answer"})


def agent_that(project, code, before=""):
    """Write an agent that runs the code, in a module that starts with `before`."""
    head = "import os, subprocess, sys, afterrun\nfrom pathlib import Path\n" + textwrap.dedent(
        before
    )
    body = textwrap.indent(textwrap.dedent(code), "    ")
    project.write("agent.py", f"{head}\ndef answer(message):\n{body}\n    return 'Done.'\n")


def trials(project, status, *words, k=1, env=None):
    """Run the tasks, and return each task's last trial."""
    report = project.json("run", "-k", k, *words, status=status, env=env)
    return {task["task"]: task["trials"][-1] for task in report["tasks"]}


def run_each(project, status, tasks, before="", shared=ON_REPO, env=None):
    """Run one trial of each task, with an agent that runs the task's input as Python.

    A task is its input and its graders, and perhaps keys that replace `shared`.
    """
    (project.root / "evals/tasks/fix-add.yaml").unlink(missing_ok=True)
    agent_that(project, "exec(message)", before)
    for name, (code, *graders) in tasks.items():
        more = graders.pop() if "environment" in graders[-1] else shared
        project.write(f"evals/tasks/{name}.yaml", {"input": code, "graders": graders} | more)
    return trials(project, status, "--agent", "agent:answer", env=env)


def statuses(found):
    return {name: trial["status"] for name, trial in found.items()}


def changed(project, trial):
    changes = project.json("show", trial["transcript"])["outcome"]["changes"]
    return {change["path"]: change["after"] for change in changes}
