"""An agent's tests and scripts, run for real in the sandbox on a copy of the known files."""

import pytest

from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.files.shell import Shell, ShellSettings
from afterrun.replay.simulators.files.tree import NotKnown
from afterrun.replay.simulators.records.gaps import Gap
from shells import STREAMS, need_program, tree_with

UNITTEST = "python -m unittest"
TEST = """\
import unittest
from calc import add

class Adding(unittest.TestCase):
    def test_add(self):
        self.assertEqual(add(2, 3), 5)
"""
FILES = {"calc.py": "def add(a, b):\n    return a - b\n", "test_calc.py": TEST, "other.py": None}


@pytest.fixture(autouse=True)
def _in_a_project(project, monkeypatch):
    project.write("afterrun.yaml", {})
    monkeypatch.chdir(project.root)


def shell(may_run=True, **settings):
    return Shell(ShellSettings(command="cmd", ok=[STREAMS], **settings), may_run)


def run(tree, command=UNITTEST, **settings):
    return shell(**settings).call(tree, ToolCall("bash", {"cmd": command}))


@pytest.mark.parametrize("command", [UNITTEST, "cd /app && pytest -q"])
def test_tests_fail_and_then_pass_after_an_edit_that_no_trace_saw(command):
    tree = tree_with(FILES, "/app")
    failed = run(tree, command)
    assert (failed.result["returncode"], failed.estimated) == (1, [""])
    assert "-1 != 5" in failed.result["stdout"] + failed.result["stderr"]
    assert "afterrun-trials" not in str(failed.result)
    assert run(tree, f"sed -i 's/a - b/a + b/' calc.py && {command}").result["returncode"] == 0
    assert list(tree.written) == ["calc.py"]


def test_the_same_files_give_the_same_answer():
    assert run(tree_with(FILES)) == run(tree_with(FILES))


def test_node_runs_its_tests():
    need_program("node")
    test = "require('node:test')('adds', () => require('node:assert').equal(require('./a'), 5))"
    tree = tree_with({"a.js": "module.exports = 4", "a.test.js": test})
    assert run(tree, "node --test").result["returncode"] == 1
    assert run(tree, "echo 'module.exports = 5' > a.js; node --test").result["returncode"] == 0


def test_what_tests_write_is_read_back():
    writing = f"{TEST}open('made.txt', 'w').write('x')\nimport os; os.remove('other.py')\n"
    tree = tree_with(FILES | {"test_calc.py": writing, "other.py": "pass\n"})
    run(tree)
    assert (tree.read("made.txt"), tree.exists("other.py"), tree.lost) == ("x", False, None)


@pytest.mark.parametrize(
    ("files", "unlisted", "cause"),
    [
        ({"calc.py": None}, (), "the text of calc.py is not known"),
        ({"test_more.py": None}, (), "the text of test_more.py is not known"),
        ({"calc.py": "import not_installed_here"}, (), "something that the task lacks"),
        ({"calc.py": "open('data.csv')"}, (), "something that the task lacks"),
        ({"calc.py": "import os; os.listdir('data')[1]", "data/a": ""}, ("data",), "folder data"),
        ({"calc.py": "newer syntax"}, (), "a newer Python"),
        ({"tests/test_a.py": TEST}, ("tests",), "what the folder tests holds"),
    ],
)
def test_what_the_task_lacks_is_a_gap_and_never_a_failing_test(files, unlisted, cause):
    tree = tree_with(FILES | files, unlisted=unlisted)
    with pytest.raises((Gap, NotKnown), match=cause):
        run(tree, read_only=[UNITTEST])
    assert not tree.lost


def test_nothing_runs_without_the_sandbox(project):
    project.write("afterrun.yaml", {"sandbox": "off"})
    tree = tree_with(FILES)
    with pytest.raises(Gap, match="only in the sandbox"):
        run(tree)
    assert tree.lost


def test_a_recorded_run_has_a_known_effect_only_where_it_can_be_run_again():
    result = {"stdout": "", "stderr": "FAILED (failures=1)\n", "returncode": 1}
    call = ToolCall("bash", {"cmd": UNITTEST}, result, answered=True)
    in_a_trial, live = tree_with(FILES), tree_with(FILES)
    shell().observe(in_a_trial, call)
    shell(may_run=False).observe(live, call)
    assert in_a_trial.lost is None
    assert "python is not interpreted" in live.lost
