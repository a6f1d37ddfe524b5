"""The partly known tree, against a real folder."""

import os
import shutil
from contextlib import suppress
from random import Random

import pytest

from afterrun.errors import AfterrunError
from afterrun.replay.simulators.files.seed import merge_seeds, restarted, seed_of, tree_of
from afterrun.replay.simulators.files.tree import Listed, NotKnown, Tree

PATHS = ["a.txt", "b.txt", "d", "e", "d/a.txt", "d/c.txt", "d/e", "d/e/f.txt", "e/a.txt"]
FILES = {"a.txt": "one\n", "d/a.txt": "two\n", "d/e/f.txt": "three\n"}


def show(tree, root, path):
    """Teach the tree what a real look at a path shows."""
    real = root / path
    if real.is_dir():
        tree.learn_names(path, {p.name: "folder" if p.is_dir() else "file" for p in real.iterdir()})
    elif real.exists():
        tree.learn_text(path, real.read_text())
    else:
        tree.learn_kind(path, "absent")


def assert_true_of(tree, root):
    for path in ["", *PATHS]:
        real = root / path
        with suppress(NotKnown):
            assert tree.exists(path) == real.exists(), path
            if real.is_file():
                assert tree.read(path) == real.read_text(), path
            elif real.is_dir():
                assert tree.names(path) == sorted(os.listdir(real)), path


def append(real):
    with real.open("a") as file:
        file.write("more\n")


@pytest.mark.parametrize("number", range(60))
def test_whatever_the_tree_claims_is_true_now_and_of_the_start(tmp_path, number):
    draw, tree, start, now = Random(number), Tree(), tmp_path / "start", tmp_path / "now"
    for path, text in FILES.items():
        (start / path).parent.mkdir(parents=True, exist_ok=True)
        (start / path).write_text(text)
    shutil.copytree(start, now)
    for step in range(14):
        one, other = draw.sample(PATHS, 2)
        real, target = now / one, now / other
        ours, theirs = draw.choice(
            [
                ((tree.write, one, f"{step}\n"), (real.write_text, f"{step}\n")),
                ((tree.append, one, "more\n"), (append, real)),
                ((tree.delete, one), (real.unlink,)),
                ((tree.mkdir, one), (real.mkdir,)),
                ((tree.move, one, other), (real.rename, target)),
                *[((show, tree, now, draw.choice(["", one])), (int,))] * 4,
            ]
        )
        try:
            theirs[0](*theirs[1:])
        except OSError:
            continue
        before = tree.snapshot()
        try:
            ours[0](*ours[1:])
        except NotKnown:
            tree.restore(before)
            for path in (one, other):
                tree.forget(path)
        assert_true_of(tree, now)
    assert_true_of(tree_of(seed_of(tree)), start)
    assert_true_of(tree_of(seed_of(restarted(tree))), now)


def test_the_ways_to_write_a_path_give_one_key():
    tree = Tree("/workspace")
    paths = ["/workspace/a", "./a", "a", "b/../a", "//workspace//a/", "../workspace/a"]
    assert {tree.key(path) for path in paths} == {"a"}
    assert tree.key("/workspace2/a") == "/workspace2/a"
    with pytest.raises(NotKnown):
        Tree().key("/workspace/a")


def test_a_listing_without_hidden_files_says_nothing_of_them():
    tree = Tree()
    tree.learn_names("", {"a.py": "file"}, Listed.VISIBLE)
    assert not tree.exists("b.py")
    with pytest.raises(NotKnown):
        tree.exists(".env")


def test_merging_adds_facts_and_keeps_the_first_seeds():
    own = {"root": "/w", "folders": {".": "visible"}, "files": {"a": "mine", "b": None}}
    other = {"root": "/w", "files": {"a": "theirs", "b": "text", "c": "new", ".env": "x"}}
    assert merge_seeds(own, other)["files"] == {"a": "mine", "b": "text", ".env": "x"}


@pytest.mark.parametrize(
    ("seed", "problem"),
    [
        ({"file": {}}, "seeds.files.file"),
        ({"folders": {"a": "most"}}, "seeds.files.folders.a"),
        ({"root": "work"}, "absolute path"),
        ({"files": {"/srv/a": "x"}}, "set `root`"),
        ({"files": {"a": "x", "a/b": "y"}}, "inside the file a"),
        ({"files": {"a": "x"}, "folders": {"a": "all"}}, "as a file and as a folder"),
    ],
)
def test_a_bad_seed_is_refused_with_its_place(seed, problem):
    with pytest.raises(AfterrunError, match=problem):
        tree_of(seed)
