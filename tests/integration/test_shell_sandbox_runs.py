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


@pytest.mark.parametrize(
    "command",
    [
        "python -c 'from calc import add; print(add(2, 3))'",
        "printf 'import calc\\nprint(calc.add(2, 3))' > try.py && python3 try.py && rm try.py",
        "python - <<'EOF'\nexec(open('/app/calc.py').read())\nprint(add(2, 3))\nEOF",
    ],
)
def test_a_script_runs_on_the_known_files(command):
    tree = tree_with(FILES, "/app")
    assert (run(tree, command).result["stdout"], tree.lost) == ("-1\n", None)


def test_a_script_may_edit_a_file():
    tree, code = tree_with(FILES), "t = open('calc.py').read(); open('calc.py', 'w').write(t[:3])"
    run(tree, f'python -c "{code}"')
    assert tree.read("calc.py") == "def"


@pytest.mark.parametrize(
    "code",
    [
        "print(open('other.py').read())",
        "import glob; print(glob.glob('data/*'))",
        "open('data/log', 'a').write('x')",
        "import os; print(os.environ.get('MODE'))",
        "import subprocess; subprocess.run('true')",
    ],
)
def test_a_script_that_may_have_met_something_unknown_leaves_the_outcome_unknown(code):
    tree = tree_with(FILES | {"data/a": ""}, unlisted=["data"])
    with pytest.raises((Gap, NotKnown)):
        run(tree, f'python -c "{code}"')
    assert tree.lost


def test_npm_test_runs_what_the_package_names():
    need_program("node")
    files = {"package.json": '{"scripts": {"test": "node check.js"}}', "check.js": "throw 'no'"}
    tree = tree_with(files)
    assert run(tree, "npm test").result["returncode"] == 1
    with pytest.raises(Gap, match="npm's packages"):
        run(tree, "sed -i 's/node check.js/jest/' package.json; npm test", read_only=["npm test"])
    assert not tree.lost
