"""Learning file tools from their calls, checked against real folders."""

import json
from random import Random

import pytest

from afterrun import Call
from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.replay.simulators.assignment import learn_rules
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.rules import Rules
from file_tools import TOOLKITS, Chatty, Unnamed, act, explore, measure, project, started

A, B = "import os\n\nLIMIT = 5\n", "def run():\n    return 1\n"


def learned(*calls, declared=()):
    made = [ToolCall(name, arguments, result, answered=True) for name, arguments, result in calls]
    return learn_rules([Conversation(made, tools=list(declared))], Rules()), made


def roles(rules):
    return {t: rules[t].settings.get("does") for t, by in rules.claimed.items() if by == "files"}


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_other_runs_get_the_real_answers_and_verdicts(toolkit, tmp_path):
    rules, counts = measure(toolkit(tmp_path), seed=0, stored_count=10, others=2)
    assert rules.claimed.keys() == rules.tools.keys()
    assert counts["wrong"] == counts["disagrees"] == 0
    assert counts["exact"] > 5 * counts["gap"] and counts["agrees"] > counts["undecided"]


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_one_conversation_gives_nothing_wrong(toolkit, tmp_path):
    each = [measure(toolkit(tmp_path), seed, stored_count=1)[1] for seed in range(4)]
    assert sum(counts["exact"] for counts in each) > 30
    assert not any(counts["wrong"] or counts["disagrees"] for counts in each)


def test_names_that_say_nothing_are_decided_by_the_calls(tmp_path):
    rules, _ = measure(Unnamed(tmp_path), seed=0, stored_count=12, others=0)
    assert [
        *dict(sorted(roles(rules).items())).values()
    ] == "read list write edit move delete".split()
    assert rules["t4"].settings["arguments"] == {"path": "a", "old": "b", "new": "c"}


def test_the_calls_overrule_a_misleading_name():
    rules, _ = learned(
        ("read_file", {"path": "a.py"}, A),
        ("copy_file", {"source": "a.py", "dest": "b.py"}, "Done"),
        ("read_file", {"path": "b.py"}, A),
        ("read_file", {"path": "a.py"}, "Error: no such file: a.py"),
        ("write_file", {"path": "b.py", "text": B}, "Done"),
        ("read_file", {"path": "b.py"}, A + B),
    )
    assert roles(rules) == {"read_file": "read", "copy_file": "move", "write_file": "append"}


def test_settings_hold_nothing_of_the_files(tmp_path):
    kit, draw = Chatty(tmp_path), Random(1)
    kit.reset(files := project(draw))
    calls = explore(kit, files, draw) + act(kit, draw, 20)
    rules = learn_rules([Conversation(calls)], Rules())
    written = json.dumps([rule.settings for rule in rules.tools.values()])
    assert len(rules.claimed) > 4
    assert not [path for path in files if path in written] and " = " not in written


def test_a_reply_that_quotes_a_file_keeps_none_of_it():
    text = "owner: Imogen Farrow\nmail: imogen@example.org\nplan: basic\n"
    reply = "Saved c.yaml for Imogen Farrow at 10:42:\n" + text.replace("basic", "max")
    rules, _ = learned(
        ("read_file", {"path": "c.yaml"}, text),
        ("edit_file", {"path": "c.yaml", "old": "basic", "new": "max"}, reply),
    )
    template = rules["edit_file"].settings["replies"]["ok"]
    assert template.startswith("Saved {path} for {?}")
    assert not [word for word in ("Imogen", "Farrow", "example", "42") if word in template]


@pytest.mark.parametrize(
    "other",
    [
        ("run_script", {"path": "a.py"}, "started\nfinished\n"),
        ("summarize_file", {"path": "a.py"}, "It sets a limit.\nNothing else.\n"),
        ("lint", {"path": "."}, "a.py\nb.py"),
        ("list_changed_files", {"path": "."}, "a.py\nb.py"),
        ("upload_file", {"path": "a.py", "bucket": "backups/daily"}, "Uploaded a.py"),
        ("create_file", {"filename": "n.txt", "content": "x"}, {"id": "26", "filename": "n.txt"}),
        ("delete_file", {"file_id": "26"}, "Deleted"),
        ("edit_file", {"file": "b.py", "goal": "add a loop", "sketch": "for ..."}, "Applied"),
        ("get_user", {"email": "kim@example.com"}, {"name": "Kim"}),
        ("request", {"method": "GET", "path": "/docs/a.json"}, {"status": 200}),
    ],
    ids=lambda other: other[0],
)
def test_a_tool_that_only_looks_like_a_file_tool_is_left_alone(other):
    rules, _ = learned(
        ("list_dir", {"path": "."}, "a.py\nb.py\nsrc/"), other, ("read_file", {"path": "a.py"}, A)
    )
    assert other[0] not in roles(rules)
    assert "files" not in rules.table_names
    assert roles(rules) == {"list_dir": "list", "read_file": "read"}


def test_a_reply_that_counts_replacements_is_no_refusal_unless_it_counts_none():
    def edit(old, new, count):
        return (
            "edit_file",
            {"path": "a.py", "old": old, "new": new},
            f"Replaced {count} occurrences",
        )

    rules, calls = learned(
        ("read_file", {"path": "a.py"}, "a = 1\nb = 1\n"),
        edit("1", "2", 2),
        edit("7", "8", 0),
        ("read_file", {"path": "a.py"}, "a = 2\nb = 2\n"),
    )
    simulator = started(rules, calls)
    answer = simulator.call(Call("edit_file", edit(" ", "", 4)[1]))
    assert (answer.result, answer.estimated) == ("Replaced 4 occurrences", [])
    assert simulator.outcome().value("files.a.py.text") == "a=1\nb=1\n"


def test_a_long_note_after_the_numbered_lines_does_not_hide_the_text():
    note = f"\n\n<reminder>\n{'Think about what the file is for. ' * 12}\n</reminder>\n"
    rules, calls = learned(("Read", {"file_path": "/a/b.py"}, numbered("{:6}→{}")("", B) + note))
    assert started(rules, calls).outcome().value("files.b.py.text") == B


def declare(name, description, **arguments):
    properties = {key: {"type": kind} for key, kind in arguments.items()}
    return ToolDefinition(name, description, {"properties": properties, "required": [*arguments]})


def test_a_declared_tool_that_was_never_called_works_with_estimated_replies():
    declared = [
        declare("write_file", "Write a file.", path="string", content="string"),
        declare("delete_file", "Delete a file from the drive.", file_id="string"),
        declare("sync_file", "Synchronise a file.", path="string"),
        declare("move_file", "Move a file.", source="string", destination="string", host="string"),
    ]
    rules, calls = learned(("read_file", {"path": "a.py"}, A), declared=declared)
    assert roles(rules) == {"read_file": "read", "write_file": "write"}
    simulator = started(rules, calls)
    assert simulator.call(Call("write_file", {"path": "a.py", "content": B})).estimated == [""]
    assert simulator.outcome().value("files.a.py.text") == B


def test_declared_tools_alone_are_no_evidence():
    declared = [declare("write_file", "Write a file.", path="string", content="string")]
    assert roles(learned(("get_order", {"id": "A-1"}, {"id": "A-1"}), declared=declared)[0]) == {}


def numbered(form):
    return lambda path, text: "\n".join(
        form.format(*pair) for pair in enumerate(text.splitlines(), 1)
    )


@pytest.mark.parametrize(
    "shown",
    [
        numbered("{:6}\t{}"),
        numbered("{}: {}"),
        numbered("{:4} | {}"),
        numbered("{:05}| {}"),
        lambda path, text: f"File: {path}\n\n{text}",
        lambda path, text: f'<file path="{path}">\n{text}</file>',
        lambda path, text: {"result": text},
        lambda path, text: {"file": {"content": text, "size": len(text)}, "ok": True},
        lambda path, text: "@@ lines 1-{0} of {0} @@\n".format(text.count("\n")) + text[:-1],
    ],
)
def test_a_read_is_written_back_in_its_own_layout(shown):
    rules, calls = learned(
        ("read_file", {"path": "a.py"}, shown("a.py", A)),
        ("read_file", {"path": "b.py"}, shown("b.py", B)),
        ("edit_file", {"path": "a.py", "old": "5", "new": "6"}, "Edited a.py"),
    )
    simulator = started(rules, calls)
    simulator.call(Call("edit_file", {"path": "b.py", "old": "1", "new": "2\n    pass"}))
    answer, text = (
        simulator.call(Call("read_file", {"path": "b.py"})),
        B.replace("1", "2\n    pass"),
    )
    assert (answer.result, answer.estimated) == (shown("b.py", text), [])
    assert simulator.outcome().value("files.b.py.text") == text


def lines(file, folder, between="\n"):
    return lambda names: between.join((file if "." in n else folder).format(n) for n in names)


@pytest.mark.parametrize(
    "shown",
    [
        lines("[FILE] {}", "[DIR] {}"),
        lines("📄 {}", "📁 {}/"),
        lines("- {}", "- {} (directory)"),
        lines("./{}", "./{}/"),
        lines("{}", "{}/", ", "),
        lambda names: f"Found {len(names)} entries in .:\n" + lines("  {}", "  {}/")(names) + "\n",
        lambda names: [{"name": n, "type": "file" if "." in n else "directory"} for n in names],
        lambda names: {"files": [n for n in names if "." in n], "directories": ["src"]},
    ],
)
def test_a_listing_is_written_back_in_its_own_layout(shown):
    names = ["a.py", "b.py", "c.md", "d.md", "src"]
    rules, calls = learned(
        ("list_files", {"path": "."}, shown(names)),
        ("write_file", {"path": "a.py", "text": A}, "Saved"),
    )
    simulator = started(rules, calls)
    simulator.call(Call("write_file", {"path": "b2.py", "text": B}))
    answer = simulator.call(Call("list_files", {"path": "."}))
    assert answer.result == shown(sorted([*names, "b2.py"]))


@pytest.mark.parametrize("refusal", ["Expected exactly one match, found 0.", "Nope."])
def test_an_edit_that_cannot_have_worked_was_refused_in_whatever_words(refusal):
    rules, _ = learned(
        ("read_file", {"path": "a.py"}, A),
        ("edit_file", {"path": "a.py", "old": "LIMIT = 7", "new": "LIMIT = 6"}, refusal),
        ("edit_file", {"path": "a.py", "old": "LIMIT = 5", "new": "LIMIT = 6"}, "Done."),
    )
    replies = rules["edit_file"].settings["replies"]
    assert (replies["ok"], "no_match" in replies) == ("Done.", True)
