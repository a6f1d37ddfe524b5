"""The shell simulator on files that are known in part, and what it learns from recordings."""

import pytest

from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.files.shell import Shell, ShellSettings, propose_shell, root_shown
from afterrun.replay.simulators.files.tree import NotKnown, Tree
from afterrun.replay.simulators.records.gaps import Gap
from shells import STREAMS, tree_with

SETTINGS = ShellSettings(command="cmd", bash=True, keeps_cwd=False, ok=[STREAMS])
FILES = {"a.txt": "one\ntwo\n", "unread.txt": None, "src/b.py": "two = 2\n"}


def partly_known():
    return tree_with(FILES, unlisted=["src"])


def run(tree, command, **settings):
    shell = Shell(SETTINGS.model_copy(update=settings))
    return shell.call(tree, ToolCall("bash", {"cmd": command}))


def recorded(command, stdout="", stderr="", code=0):
    result = {"stdout": stdout, "stderr": stderr, "returncode": code}
    return ToolCall("bash", {"cmd": command}, result, answered=True)


def observed(*calls, **settings):
    tree = Tree()
    for call in calls:
        Shell(SETTINGS.model_copy(update=settings)).observe(tree, call)
    return tree


@pytest.mark.parametrize(
    "command",
    [
        *("cat unread.txt", "ls src", "cat src/other.py", "grep -r three .", "find src -name x.py"),
        *("test -f src/c.py", "cat /etc/passwd", "ls ..", "echo $HOME", "ls --sort=size"),
        *("grep --null-data one a.txt", "git status", "which python", "python --version"),
        *("sed 'y/a/b/' a.txt", "awk '$1 > 2 || $2 { n++ } END { print n }' a.txt"),
        *("while true; do :; done", "x=a; while :; do x=$x$x; done", "seq 99999999999"),
        *("echo {1..999}{1..999}", "grep -E '((a{999}){999}){999}' a.txt"),
        f"echo {'a' * 60}! | grep -P '^(a+)+(b|c)\\1$'",
    ],
)
def test_a_read_that_cannot_be_answered_is_a_gap_and_leaves_the_outcome_known(command):
    tree = partly_known()
    with pytest.raises((Gap, NotKnown)):
        run(tree, command)
    assert (tree.lost, tree.written) == (None, {})


@pytest.mark.parametrize(
    "command",
    [
        *("make build", "python fix.py", "git checkout .", "rm -i a.txt", "sort -o a.txt a.txt"),
        *("sed -n 'w out' a.txt", "awk '{print > \"x\"}' a.txt", "find . -name '*.py' -delete"),
        *("rm src/*.py", "grep -q x unread.txt && rm a.txt", "grep -rl two . | xargs rm"),
        *(
            "cat a.txt | sort > a.txt",
            "rm a.txt &",
            "echo 'open",
            "f() { :; }",
            "git diff --output=x",
        ),
        *("x=$(cat unread.txt); echo $x > a.txt", "cd src/sub; touch x", "a\n\\ls"),
        pytest.param("[[ a =~ " + "(a" * 90_000, id="slow to parse"),
    ],
)
def test_a_write_that_cannot_be_followed_makes_the_outcome_unknown(command):
    tree = partly_known()
    with pytest.raises((Gap, NotKnown)) as gap:
        run(tree, command)
    assert tree.lost
    assert "not found" not in str(gap.value)


def test_a_search_over_partly_known_files_is_estimated_and_so_is_a_file_made_from_it():
    tree = partly_known()
    answer = run(tree, "grep -rn two . | sort")
    assert answer.result["stdout"] == "./a.txt:2:two\n./src/b.py:1:two = 2\n"
    assert answer.estimated == [""]
    run(tree, "grep -r two . | wc -l > count.txt; echo done > other.txt")
    assert (tree.node("count.txt").kind, tree.read("other.txt")) == ("unseen", "done\n")


def test_a_gap_in_one_command_does_not_hide_the_writes_of_the_others():
    tree = partly_known()
    with pytest.raises(NotKnown):
        run(tree, "cat unread.txt; rm a.txt")
    assert (tree.lost, tree.exists("a.txt")) == (None, False)


def test_an_edit_of_an_unread_file_is_kept_in_the_form_that_edit_tools_use():
    tree = partly_known()
    assert not run(tree, r"sed -i 's/1\.0/2.0/g' unread.txt; echo x >> unread.txt").estimated
    assert tree.node("unread.txt").edits == (("replace_all", "1.0", "2.0"), ("append", "x\n"))


def test_what_differs_between_shells_is_a_guess_until_the_shell_is_known():
    assert run(partly_known(), r"echo -e 'a\tb'", bash=False).estimated == [""]
    assert not run(partly_known(), r"echo -e 'a\tb'").estimated
    with pytest.raises(Gap, match="bash: true"):
        run(partly_known(), "mkdir {x,y}", bash=False)


def test_the_order_of_names_is_a_guess_where_it_depends_on_the_locale():
    files = {"README.md": "", "a.txt": ""}
    assert run(tree_with(files), "ls").estimated == [""]
    assert not run(tree_with(files), "ls", sorts_by_bytes=True).estimated


@pytest.mark.parametrize(("keeps_cwd", "status"), [(True, 0), (False, 1)])
def test_cd_lasts_as_the_settings_say(keeps_cwd, status):
    tree = partly_known()
    run(tree, "cd src", keeps_cwd=keeps_cwd)
    assert run(tree, "test -f b.py", keeps_cwd=keeps_cwd).result["returncode"] == status


def test_a_write_after_a_cd_that_may_have_lasted_is_not_followed():
    tree = partly_known()
    run(tree, "cd src", keeps_cwd=None)
    with pytest.raises(Gap, match="keeps_cwd"):
        run(tree, "touch x", keeps_cwd=None)


def test_each_part_of_an_output_teaches_the_state_in_which_it_was_printed():
    command = "cat a.txt && echo --- && mv b.txt c.txt && cat c.txt && echo new > a.txt"
    tree = observed(recorded(command, "first\n---\nsecond\n"))
    assert (tree.seed["a.txt"].text, tree.seed["b.txt"].text) == ("first\n", "second\n")
    assert (tree.read("a.txt"), tree.exists("b.txt")) == ("new\n", False)


def test_a_file_that_was_read_in_parts_is_known_once_its_end_was_shown():
    first = recorded("sed -n '1,2p' a.txt", "1\n2\n")
    assert run(observed(first), "head -n 1 a.txt").result["stdout"] == "1\n"
    assert observed(first).node("a.txt").text is None
    assert observed(first, recorded("sed -n '3,9p' a.txt", "3\n")).read("a.txt") == "1\n2\n3\n"


@pytest.mark.parametrize(
    "call",
    [
        recorded("cat a.txt", "start\n... [4000 characters truncated]\n"),
        recorded("cat a.txt b.txt", "one\ntwo\n"),
        recorded("cat a.txt | sort", "one\n"),
        recorded("cat a.txt", "Notes\ngit: not found on the server\n"),
        ToolCall("bash", {"cmd": "cat a.txt"}, "Talk\nDuration: 5 minutes\n", answered=True),
        recorded("cat a.txt 2>/dev/null || echo none", "none\n"),
        recorded("cat a.txt 2>/dev/null; true"),
        recorded("{ cat a.txt; } 2>/dev/null; true"),
        recorded("cat a.txt", stderr="cat: a.txt: Permission denied\n", code=1),
    ],
)
def test_output_that_may_not_be_a_files_whole_text_is_not_taken_for_it(call):
    assert observed(call).node("a.txt").text is None


@pytest.mark.parametrize(
    "call",
    [
        recorded("rm a.txt", stderr="rm: cannot remove 'a.txt': Permission denied\n", code=1),
        recorded("rm a.txt", "This command is not allowed."),
        recorded("./cleanup.sh"),
        ToolCall("bash", {"cmd": "rm a.txt"}),
        ToolCall("bash", {"cmd": "rm a.txt"}, error="timed out", answered=True),
        ToolCall("bash", {"cmd": "rm a.txt", "host": "db-1"}, recorded("").result, answered=True),
    ],
)
def test_a_recorded_write_that_did_not_go_as_interpreted_makes_the_outcome_unknown(call):
    assert observed(recorded("ls", "a.txt\n"), call).lost


def test_a_recorded_test_run_leaves_the_outcome_known_once_it_is_listed_as_read_only():
    call = recorded("source .venv/bin/activate && python -m pytest -q", "1 passed\n")
    settings = propose_shell([[call]])
    assert settings.read_only == ["python -m pytest"]
    assert observed(call).lost
    assert not observed(call, read_only=settings.read_only).lost
    assert observed(
        recorded("python -m pytest --snapshot-update"), read_only=settings.read_only
    ).lost


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"cmd": "cat a.txt", "timeout": 5}, {"command": "cmd", "ignores": ["timeout"]}),
        ({"command": ["bash", "-lc", "cat a.txt"], "workdir": "."}, {"cwd": "workdir"}),
        ({"argv": ["cat", "a.txt"]}, {"command": "argv", "lists": "words"}),
        ({"commands": ["cd .", "cat a.txt"]}, {"lists": "commands"}),
    ],
)
def test_a_shell_is_recognised_however_it_takes_its_command(arguments, expected):
    call, tree = ToolCall("do", arguments, "one\n", answered=True), Tree()
    settings = propose_shell([[call]])
    assert settings.model_dump().items() >= expected.items()
    Shell(settings).observe(tree, call)
    assert tree.read("a.txt") == "one\n"


@pytest.mark.parametrize(
    "arguments",
    [
        {"query": "find flights to Lisbon"},
        {"query": "cat food -organic"},
        {"command": "SELECT * FROM orders"},
        {"command": "view", "path": "a.txt"},
        {"command": "ls -la", "host": "web-1"},
        {"path": "run.sh", "content": "ls -la\n"},
    ],
)
def test_other_tools_are_not_taken_for_a_shell(arguments):
    assert propose_shell([[ToolCall("do", arguments, "ok", answered=True)]]) is None


@pytest.mark.parametrize(("folder", "lasts"), [("/app/src", True), ("/app", False)])
def test_recordings_show_the_root_and_whether_cd_lasts(folder, lasts):
    calls = [recorded("pwd", "/app\n"), recorded("cd src"), recorded("pwd", f"{folder}\n")]
    settings = propose_shell([calls])
    assert (settings.keeps_cwd, root_shown(settings, calls)) == (lasts, "/app")


def test_learned_wording_holds_nothing_of_the_output():
    text = "Command: cat {0}\nDirectory: /home/ana\nStdout: {1}\nStderr: (empty)\nExit Code: 0"
    texts = {"a.txt": "ana@example.com", "b.txt": "Ana Souza"}
    calls = [
        ToolCall("shell", {"command": f"cat {path}"}, text.format(path, f"{line}\n"), answered=True)
        for path, line in texts.items()
    ]
    settings, tree = propose_shell([calls]), Tree()
    assert "ana" not in settings.model_dump_json().lower()
    Shell(settings).observe(tree, calls[1])
    assert tree.read("b.txt") == "Ana Souza\n"


@pytest.mark.parametrize(("listing", "root"), [("a.txt\nsrc\n", "/app"), ("app\netc\n", None)])
def test_a_later_cd_names_the_root_if_it_meets_the_same_files(listing, root):
    calls = [recorded("ls", listing), recorded("cd /app && cat src/b.py", "two = 2\n")]
    assert root_shown(SETTINGS, calls) == root
