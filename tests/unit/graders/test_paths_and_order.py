"""Keys that hold dots, lists in another order, and numbers that a YAML file must not respell."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterrun.model.values import resolve_path
from trials import judged

FILES = {name: {"path": name, "text": "old", "tags": []} for name in ("a", "a.py", ".env")}
RULES = {
    "tools": {
        "save": {"updates": "files", "key": "path", "sets": {"text": "$args.text"}},
        "remove": {"deletes": "files", "key": "path"},
        "tag": {"updates": "files", "key": "path", "sets": {"tags": "$args.tags"}},
        "file": {"updates": "files", "key": "path", "sets": {"tags": "${sorted(args.tags)}"}},
    }
}


@pytest.fixture
def verdict(project):
    project.write("evals/tools.yaml", RULES)

    def verdict(entry, *steps, **task):
        task |= {"seed": {"files": FILES}, "graders": [entry]}
        return judged(project, task, *steps).grades[0].verdict

    return verdict


def save(path):
    return "save", {"path": path, "text": "new"}


@pytest.mark.parametrize(
    ("entry", "step", "expected"),
    [
        ({"unchanged": "files.a.py"}, save("a.py"), "fail"),
        ({"unchanged": "files.a.py"}, ("remove", {"path": "a.py"}), "fail"),
        ({"unchanged": "files.a.py"}, ("remove", {"path": "a"}), "pass"),
        ({"unchanged": "files.a.py.tags"}, save("a.py"), "pass"),
        ({"unchanged": "files..env"}, save(".env"), "fail"),
        ({"unchanged": "files.b.py"}, save("a"), "unknown"),
        ({"only_changed": ["files.a.py"]}, save("a.py"), "pass"),
        ({"only_changed": ["files.a.py.text"]}, save("a"), "fail"),
        ({"state": {"path": "files.a.py.text", "equals": "new"}}, save("a.py"), "pass"),
        ({"state": {"path": "files.a.py.text", "equals": "new"}}, save("a"), "fail"),
    ],
)
def test_a_dotted_key_is_resolved(verdict, entry, step, expected):
    assert verdict(entry, step) == expected


@given(st.lists(st.text("ab.", min_size=1, max_size=6), min_size=1, max_size=4))
def test_any_keys_are_found_again_from_their_dotted_path(keys):
    tree = 1
    for key in reversed(keys):
        tree = {key: tree}
    assert resolve_path(".".join(keys).split("."), tree) == keys


@pytest.mark.parametrize(
    ("any_order", "expected"), [(True, "pass"), (False, "fail"), (None, "unknown")]
)
def test_the_order_of_a_list_counts_as_the_grader_says(verdict, any_order, expected):
    given, wanted = ({"path": "a", "tags": tags} for tags in (["x", "y"], ["y", "x"]))
    entries = {
        "state": {"path": "files.a.tags", "equals": wanted["tags"]},
        "called": {"tool": "tag", "arguments": wanted},
        "same_outcome": {},
    }
    for kind, settings in entries.items():
        entry = {kind: settings | {"any_order": any_order}}
        assert verdict(entry, ("tag", given), reference={"calls": [{"tag": wanted}]}) == expected


def test_evidence_settles_the_order_where_the_grader_does_not(verdict):
    entry = {"state": {"path": "files.a.tags", "equals": ["y", "x"]}}
    assert verdict(entry, ("file", {"path": "a", "tags": ["y", "x"]})) == "pass"
    entry = {"called": {"tool": "run", "arguments": {"argv": ["cp", "a", "b"]}}}
    recording = {"tool": "run", "arguments": {"argv": ["cp", "b", "a"]}, "result": "ok"}
    assert verdict(entry, ("run", recording["arguments"]), recordings=[recording]) == "fail"


@pytest.mark.parametrize(
    ("entry", "answer", "expected"),
    [
        ("contains: 3.10", "Use Python 3.1.", "fail"),
        ("contains: 3.10", "Use Python 3.10.", "pass"),
        ("not_contains: [3.10]", "Use Python 3.1.", "pass"),
        ("contains: 12.50", "It is $12.5.", "pass"),
        ("contains: 12.50", "That makes 12.5.", "unknown"),
        ("number: 3.1", "Use version 3.10.", "fail"),
        ("number: 5", "We have 5 million users.", "fail"),
        ("number: 2500000", "São 2,5 milhões.", "pass"),
        ("number: 1234", "It weighs 1.234 kg.", "fail"),
        ("number: 1234", "Es sind 1.234 Stück zu je 2,50 €.", "pass"),
    ],
)
def test_a_number_keeps_its_meaning(project, entry, answer, expected):
    path = project.write("evals/tasks/t.yaml", f"input: Hi\ngraders:\n  - {entry}\n")
    assert judged(project, path, answer).grades[0].verdict == expected
