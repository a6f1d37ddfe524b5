"""Holds the shell simulator against a real bash in a real folder, on seeded commands."""

import random
from collections import Counter

import pytest

from afterrun.collector.messages import decode_nested
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.files.shell import Shell, ShellSettings, propose_shell
from afterrun.replay.simulators.files.tree import NotKnown, Tree
from afterrun.replay.simulators.records.gaps import Gap
from shells import (
    STREAMS,
    WORDINGS,
    Folder,
    need_gnu_tools,
    need_program,
    random_command,
    random_files,
    tree_with,
)

LOOKS = ["ls", "ls -a", "find . -type f", "ls -R", "ls -la docs", "cat a.txt", "nl -ba notes.md"]
LOOKS += ["sed -n 1,200p src/two.py", "head -n 3 src/one.py", "grep -rn beta src", "cat nope.txt"]


@pytest.fixture(autouse=True)
def _gnu_tools():
    need_gnu_tools()


def answer_to(settings, tree, command):
    try:
        return Shell(settings).call(tree, ToolCall("bash", {"cmd": command}))
    except (Gap, NotKnown):
        return None


def false_beliefs(tree, folder, trims=False):
    """Return the paths of which the tree holds something that the real folder contradicts."""
    real, found = folder.files(), []
    for key in {*real, *tree.written, *tree.seed} - {"/", "/tmp"} if not tree.lost else ():
        node, path = tree.node(key), folder.root / key
        kind = "folder" if path.is_dir() else "file" if path.exists() else "absent"
        text, lines = real.get(key, ""), dict(enumerate(real.get(key, "").split("\n"), 1))
        is_text = node.text in (None, text) or (trims and node.text.strip() == text.strip())
        is_kind = node.kind in (kind, "unseen") or (node.kind == "present" and path.exists())
        if not (is_kind and is_text and (trims or node.lines.items() <= lines.items())):
            found.append(key)
    return found


def compare_on_known_files(root, seeds, kind):
    settings = ShellSettings(command="cmd", bash=True, sorts_by_bytes=True, ok=[STREAMS])
    counts = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        files, command = random_files(rng), random_command(rng, kind)
        folder, tree = Folder(root, files), tree_with(files, str(root))
        real, answer = folder.recorded("object", command), answer_to(settings, tree, command)
        counts["gap" if not answer else "estimated" if answer.estimated else "exact"] += 1
        assert not answer or answer.estimated or answer.result == real.result, command
        assert not false_beliefs(tree, folder), command
    return counts


@pytest.mark.parametrize("first", range(0, 400, 200))
def test_commands_on_known_files_do_what_bash_does(tmp_path, first):
    counts = compare_on_known_files(tmp_path / "real", range(first, first + 200), "SCRIPT")
    assert counts["exact"] > 150
    assert counts["gap"] < 15


def test_searches_on_known_files_do_what_ripgrep_does(tmp_path):
    need_program("rg")
    assert compare_on_known_files(tmp_path / "real", range(100), "RIPGREP")["exact"] > 70


@pytest.mark.parametrize("wording", WORDINGS)
def test_what_is_learned_from_recordings_is_true_and_answers_other_commands(tmp_path, wording):
    rng, root, trims = random.Random(wording), tmp_path / "real", wording == "trimmed"
    runs = []
    for _ in range(3):
        files = random_files(rng)
        commands = rng.sample(LOOKS, 7) + [random_command(rng) for _ in range(3)]
        folder = Folder(root, files)
        runs.append((files, [folder.recorded(wording, command) for command in commands]))
    settings, exact = propose_shell([calls for _, calls in runs]), 0
    for files, calls in runs:
        folder, observed = Folder(root, files), Tree(str(root))
        for call in calls:
            folder.run(call.arguments["cmd"])
            Shell(settings).observe(observed, call)
            assert not false_beliefs(observed, folder, trims), call
        folder, tree = Folder(root, files), Tree(str(root), dict(observed.seed))
        others = [
            "cat a.txt | wc -l",
            "head -n 1 notes.md",
            "grep -n end src/two.py",
            "cat nope.txt",
        ]
        for command in others + [random_command(rng) for _ in range(4)]:
            real, answer = folder.recorded(wording, command), answer_to(settings, tree, command)
            if answer and not answer.estimated:
                assert (decode_nested(answer.result), answer.error) == (real.result, real.error)
                exact += 1
            assert not false_beliefs(tree, folder, trims), command
    assert exact >= 5
