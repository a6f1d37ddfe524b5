"""What the files simulator answers, and how it compares outcomes."""

import json

import pytest

from afterrun import Call, CallContext, Unknown
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.files.declaration import FILES

PATH = {"path": "path"}
TOOLS = {
    "read": {
        "does": "read",
        "arguments": PATH,
        "replies": {"ok": "{text}", "missing": "No {path}"},
    },
    "ls": {
        "does": "list",
        "arguments": PATH,
        "replies": {"ok": "{entries}"},
        "file": "{name}",
        "folder": "{name}/",
        "order": ["name"],
    },
    "write": {"does": "write", "arguments": PATH | {"text": "text"}, "overwrites": True},
    "edit": {"does": "edit", "arguments": PATH | {"old": "old", "new": "new"}},
    "move": {"does": "move", "arguments": PATH | {"target": "to"}, "overwrites": False},
    "mkdir": {"does": "mkdir", "arguments": PATH},
    "delete": {"does": "delete", "arguments": PATH, "deletes_folders": True},
    "grep": {"does": "grep", "arguments": PATH | {"pattern": "pattern"}},
}
SEED = {
    "root": "/work",
    "folders": {".": "visible", "docs": "some"},
    "files": {"a.py": "x = 1\ny = 1\n", "unread.py": None},
}


def make(**changed):
    tools = {name: one | changed.get(name, {}) for name, one in TOOLS.items()}
    return FILES.make({name: FILES.settings.model_validate(one) for name, one in tools.items()})


def play(*calls, seed=SEED, **changed):
    """Return the answers and the outcome. A call is a tool and its arguments in order."""
    simulator = make(**changed)
    simulator.start(seed, CallContext())
    answers = [
        simulator.call(
            Call(tool, dict(zip(TOOLS[tool]["arguments"].values(), rest, strict=True)), step=step)
        )
        for step, (tool, *rest) in enumerate(calls)
    ]
    return answers, simulator.outcome()


def compared(one, other, **options):
    verdict = play(*one, **options)[1].same_as(play(*other, **options)[1])
    assert verdict == play(*other, **options)[1].same_as(play(*one, **options)[1])
    return verdict


def real(tool, result, **arguments):
    return ToolCall(tool, arguments, result, answered=True)


@pytest.mark.parametrize(
    ("call", "fix"),
    [
        (("read", "unread.py"), 'files: {"unread.py": TEXT}'),
        (("read", "docs/guide.md"), 'files: {"docs/guide.md": TEXT}'),
        (("read", ".env"), 'absent: [".env"]'),
        (("ls", "docs"), 'folders: {"docs": all}'),
        (("grep", ".", "x"), 'folders: {"docs": all}'),
    ],
)
def test_what_was_never_shown_is_a_gap_that_leaves_the_outcome_known(call, fix):
    [answer], outcome = play(call)
    assert answer.source == "gap" and fix in answer.error
    assert outcome.changes == []


def test_what_a_listing_ruled_out_is_missing():
    [answer], outcome = play(("read", "b.py"))
    assert (answer.result, answer.refused, answer.estimated) == ("No b.py", True, [])
    assert outcome.value("files.b.py.text") is None
    with pytest.raises(Unknown):
        outcome.value("files.docs/b.md.text")


EDIT, UNREAD = ("edit", "a.py", "x = 1", "x = 2"), ("edit", "unread.py", "p", "q")


@pytest.mark.parametrize(
    ("one", "other", "verdict"),
    [
        ([EDIT], [("write", "/work/./a.py", "x = 2\ny = 1\n")], True),
        ([EDIT], [("write", "a.py", "x = 2\n")], False),
        ([EDIT, ("edit", "a.py", "x = 2", "x = 1")], [], True),
        ([UNREAD], [("edit", "/work/unread.py", "p", "q")], True),
        ([UNREAD], [], False),
        ([UNREAD], [("edit", "unread.py", "p", "r")], None),
        ([UNREAD], [("write", "unread.py", "q")], None),
        ([UNREAD, ("edit", "unread.py", "q", "p")], [], None),
        (
            [UNREAD, ("move", "unread.py", "b.py")],
            [("move", "unread.py", "b.py"), ("edit", "b.py", "p", "q")],
            True,
        ),
        ([("move", "unread.py", "b.py"), ("move", "b.py", "unread.py")], [], True),
        ([("move", "unread.py", "b.py")], [("move", "unread.py", "c.py")], False),
        (
            [("move", "a.py", "b.py")],
            [("write", "b.py", "x = 1\ny = 1\n"), ("delete", "a.py")],
            True,
        ),
        ([("write", "docs/t.md", "x"), ("delete", "docs/t.md")], [], True),
        ([("mkdir", "out")], [], True),
        ([("write", "/tmp/scratch.txt", "x")], [], True),
        ([("write", "/etc/hosts", "x")], [], None),
        ([("delete", "docs")], [], False),
        ([("move", "docs", "manual")], [("move", "docs", "manual")], True),
        ([("move", "docs", "manual")], [("delete", "docs")], False),
    ],
)
def test_outcomes_are_compared_as_far_as_that_is_justified(one, other, verdict):
    assert compared(one, other) is verdict


def test_an_edit_of_an_unread_file_is_an_estimate_whose_text_stays_unknown():
    (edited, read), outcome = play(UNREAD, ("read", "unread.py"), edit={"replies": {"ok": "Done"}})
    assert (edited.result, edited.estimated, read.source) == ("Done", [""], "gap")
    assert [change.key for change in outcome.changes] == ["unread.py"]
    with pytest.raises(Unknown):
        outcome.value("files.unread.py.text")


@pytest.mark.parametrize(
    ("several", "text"),
    [("refuse", "x = 1\ny = 1\n"), ("first", "x = 2\ny = 1\n"), ("all", "x = 2\ny = 2\n")],
)
def test_a_text_that_occurs_twice_is_handled_as_the_tool_does(several, text):
    _, outcome = play(("edit", "a.py", "1", "2"), edit={"several": several})
    assert outcome.value("files.a.py.text") == text


def test_an_undecided_behaviour_hides_the_outcome_until_it_makes_no_difference():
    unsure, rewrite = ("edit", "a.py", "1", "2"), ("write", "a.py", "z\n")
    [answer], outcome = play(unsure)
    assert answer.estimated == [""]
    with pytest.raises(Unknown):
        _ = outcome.changes
    assert compared([unsure], []) is None
    assert compared([unsure, rewrite], [rewrite]) is True
    move, mkdir = ("move", "a.py", "out/a.py"), ("mkdir", "out")
    assert compared([move], [mkdir, move]) is None
    assert compared([move, mkdir, move], [mkdir, move], mkdir={"overwrites": True}) is True


def test_a_tool_that_wants_a_read_first_refuses_without_one():
    (early, _, late), outcome = play(EDIT, ("read", "a.py"), EDIT, edit={"must_read": True})
    assert (early.refused, late.refused) == (True, False)
    assert outcome.value("files.a.py.text") == "x = 2\ny = 1\n"


def test_a_read_after_a_move_or_an_edit_shows_what_was_there_before():
    calls = [
        real("move", "Moved", path="a.py", to="b.py"),
        real("read", "one\n", path="b.py"),
        real("edit", "Edited", path="c.py", old="two", new="2"),
        real("read", "n = 2\n", path="c.py"),
    ]
    seed = make().recover_seed([], calls, CallContext())
    assert seed["files"] == {"a.py": "one\n", "c.py": "n = two\n"}


def test_a_json_file_is_compared_by_its_value():
    value = {"name": "shop", "version": "1.0.0"}
    seed = make().recover_seed([], [real("read", value, path="p.json")], CallContext())
    bump = ("edit", "p.json", "1.0.0", "2.0.0")
    (first, _, second), _ = play(("read", "p.json"), bump, ("read", "p.json"), seed=seed)
    assert (json.loads(first.result), first.estimated) == (value, [])
    assert (json.loads(second.result)["version"], second.estimated) == ("2.0.0", [""])
    assert compared([bump], [], seed=seed) is False
    assert compared(
        [bump], [("write", "p.json", json.dumps(value | {"version": "2.0.0"}))], seed=seed
    )
    assert compared([bump], [("edit", "p.json", "1.0.0", "3.0.0")], seed=seed) is False


@pytest.mark.parametrize(
    ("old", "new", "is_refused", "is_same"),
    [
        ('    "hosts": ["a", "b"],', '    "hosts": ["a"],', False, True),
        ('"a",\n    "b"', '"a"', False, True),
        ('"hosts": ["c"]', '"hosts": ["a"]', True, False),
        ('"rate": 1.50', '"rate": 2', False, None),
    ],
)
def test_an_edit_may_quote_a_json_file_in_any_layout(old, new, is_refused, is_same):
    read = real("read", {"hosts": ["a", "b"], "rate": 1.5}, path="c.json")
    seed, edit = make().recover_seed([], [read], CallContext()), ("edit", "c.json", old, new)
    assert play(edit, seed=seed)[0][0].refused == is_refused
    rewrite = ("write", "c.json", '{"hosts": ["a"], "rate": 1.5}')
    assert compared([edit], [rewrite], seed=seed) is is_same


@pytest.mark.parametrize("text", ["a\nb\n... [output truncated]", "x" * 4000])
def test_a_read_that_was_cut_short_is_not_the_files_text(text):
    seed = make().recover_seed([], [real("read", text, path="big.log")], CallContext())
    assert seed["files"] == {"big.log": None}


def test_a_log_that_starts_with_an_error_is_still_a_text():
    text = "ERROR disk not found\nERROR again\n"
    seed = make().recover_seed([], [real("read", text, path="app.log")], CallContext())
    assert seed["files"] == {"app.log": text}


@pytest.mark.parametrize("pattern", ["(", "(a{999}){999}", "a" * 1001, "(x+x+)+(?=y)\\1z"])
def test_a_pattern_that_is_bad_or_too_costly_is_a_gap(pattern, monkeypatch):
    monkeypatch.setattr("afterrun.replay.simulators.files.finding._SEARCH_SECONDS", 0.01)
    [answer], _ = play(("grep", "a", pattern), seed={"files": {"a": "x" * 5000 + "yz"}})
    assert answer.source == "gap"


@pytest.mark.parametrize(
    "call",
    [("write", "a.py", 5), ("write", "", "x"), ("write", "a\0", "x"), ("edit", "a.py", "", "x")],
)
def test_odd_arguments_are_a_gap_with_an_unknown_outcome(call):
    [answer], outcome = play(call)
    assert answer.source == "gap"
    with pytest.raises(Unknown):
        _ = outcome.changes


def test_only_calls_that_are_sure_to_read_may_reach_a_real_backend():
    read, write = (FILES.settings.model_validate(TOOLS[name]) for name in ("read", "write"))
    assert FILES.only_reads(read, ToolCall("read", {"path": "a"}))
    assert not FILES.only_reads(read, ToolCall("read", {"path": "a", "then_delete": True}))
    assert not FILES.only_reads(write, ToolCall("write", {"path": "a", "text": ""}))


@pytest.mark.parametrize(
    "rest",
    [
        "\n\n... (900 chars hidden) ...\n\nue = 98\nvalue = 99\n",
        "\n[... 40 lines omitted ...]\nvalue = 99\n",
        "\n--- snip ---\nvalue = 99\n",
        "... [900 more characters]",
    ],
)
def test_a_text_that_was_cut_anywhere_gives_only_the_lines_before_the_cut(rest):
    start = "".join(f"value = {n}\n" for n in range(30))
    seed = make().recover_seed([], [real("read", f"{start}val{rest}", path="a.py")], CallContext())
    assert seed["files"] == {"a.py": None}
    assert [*seed["lines"]["a.py"].values()] == start.splitlines()
