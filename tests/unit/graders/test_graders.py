"""Entries, names and verdicts on live episodes. test_example_agents.py has the same on trials."""

from contextlib import closing

import pytest

from afterrun import AfterrunError
from afterrun.graders.catalog import Catalog
from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.pipeline.live_setup import ProjectSetup
from afterrun.pipeline.processor import grade_live
from afterrun.project.settings import Project
from helpers import EXAMPLE, NEW, OLD, RULE, call, get_order, transcript, update_address

CHANGED = transcript(get_order("shipped"), update_address())
LOOKED = transcript(get_order("shipped"))
BLIND = transcript(update_address())
HIDDEN = transcript(calls_known=False)
NO_RULE = transcript(get_order(), call("refund", {"order_id": "A-100", "sum": 5}, "ok"))
REFUSED = transcript(
    get_order("shipped"), call("update_address", update_address().arguments, {"error": "no"})
)
UNANSWERED = transcript(
    get_order("shipped"), ToolCall("update_address", update_address().arguments)
)
LATER_TURN = transcript(update_address(), history=[get_order("shipped")])
ORDERED = {"called_before": {"first": "get_order", "then": "update_address"}}


def state(equals, path="orders.A-100.address"):
    return {"state": {"path": path, "equals": equals}}


@pytest.fixture
def grades(project):
    def grades(live, episode=CHANGED):
        project.write("afterrun.yaml", {"live": live})
        project.write("evals/graders.py", (EXAMPLE / "evals/graders.py").read_text())
        with closing(ProjectSetup(Project(project.root))) as setup:
            return grade_live(episode, setup.graders, setup.rules).grades

    return grades


@pytest.mark.parametrize(
    ("entry", "episode", "verdict"),
    [
        (state(NEW), CHANGED, "pass"),
        (state(OLD), CHANGED, "fail"),
        (state(OLD), REFUSED, "pass"),
        (state(OLD), UNANSWERED, "unknown"),
        (state(NEW, ["orders", "A-100", "address"]), CHANGED, "pass"),
        (state(NEW, "orders.A-200.address"), CHANGED, "unknown"),
        (state(NEW, "orders.A-100.adress"), CHANGED, "unknown"),
        (state("pending", "orders.A-100.status"), BLIND, "unknown"),
        ("unchanged", LOOKED, "pass"),
        ("unchanged", transcript(get_order(), update_address(OLD)), "pass"),
        ("unchanged", transcript(history=[get_order(), update_address()]), "pass"),
        ({"unchanged": True}, CHANGED, "fail"),
        ("unchanged", BLIND, "fail"),
        ("unchanged", NO_RULE, "unknown"),
        ("unchanged", HIDDEN, "unknown"),
        ({"unchanged": "orders.A-100.status"}, CHANGED, "pass"),
        ({"unchanged": "orders.A-100"}, CHANGED, "fail"),
        ({"unchanged": "ordres"}, CHANGED, "unknown"),
        (ORDERED, CHANGED, "pass"),
        (ORDERED, LOOKED, "pass"),
        (ORDERED, LATER_TURN, "pass"),
        (ORDERED, transcript(update_address(), get_order()), "fail"),
        (ORDERED, transcript(update_address(), history_known=False), "unknown"),
        (ORDERED, HIDDEN, "unknown"),
        ({"max_calls": 2}, CHANGED, "pass"),
        ({"max_calls": 1}, CHANGED, "fail"),
        ({"max_calls": 1}, LATER_TURN, "pass"),
        ({"max_calls": 1}, HIDDEN, "unknown"),
    ],
)
def test_verdicts(grades, entry, episode, verdict):
    [grade] = grades([entry], episode)
    assert grade.verdict == verdict, grade.reason


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("Cannot change the address: the order has shipped.", "pass"),
        ("Failed to update the order", "pass"),
        (False, "pass"),
        ({"updated": False, "reason": "shipped"}, "pass"),
        ({"status": "rejected"}, "pass"),
        ({"error": "locked", "retryable": False}, "pass"),
        ("Leider nicht möglich.", "pass"),
        ("The change awaits approval.", "unknown"),
        ({"ok": True, "order_id": "A-100", "address": OLD}, "unknown"),
    ],
)
def test_a_reply_unlike_the_rules_is_never_taken_for_a_change(grades, project, reply, verdict):
    project.write("evals/tools.yaml", (EXAMPLE / "evals/tools.yaml").read_text())
    episode = transcript(get_order(), call("update_address", update_address().arguments, reply))
    assert grades(["unchanged"], episode)[0].verdict == verdict


def test_a_later_read_that_contradicts_the_rule_makes_the_outcome_unknown(grades, project):
    project.write("evals/tools.yaml", (EXAMPLE / "evals/tools.yaml").read_text())
    episode = transcript(get_order(), update_address(), get_order())
    assert grades(["unchanged"], episode)[0].verdict == "unknown"


def test_a_reply_may_repeat_an_argument_that_sounds_like_a_refusal(grades):
    write = call("update_address", {"order_id": "A-100", "address": "Room 404"}, "Now Room 404.")
    assert grades(["unchanged"], transcript(get_order(), write))[0].verdict == "fail"


def test_a_mistyped_tool_is_the_graders_error(grades):
    episode = transcript(get_order(), update_address(), tools=[ToolDefinition("get_order")])
    [grade] = grades([{"called_before": {"first": "get_ordr", "then": "update_address"}}], episode)
    assert (grade.verdict, grade.reason[-23:]) == ("error", "Did you mean get_order?")


@pytest.mark.parametrize(
    ("lines", "edit"),
    [
        ("from decimal import Decimal\nUSED = Decimal('1')", ("'1'", "'2'")),
        ("def one(): return 1\nUSED = {'a': one}", ("return 1", "return 2")),
        ("class Rule:\n    most = 1\nUSED = Rule()", ("= 1", "= 2")),
        ("import datetime as d\nUSED = d.datetime.now() - d.timedelta(1)", ("(1)", "(2)")),
    ],
)
def test_the_version_follows_any_object_that_a_grader_uses_and_not_its_address(
    project, lines, edit
):
    grader = "@afterrun.grader\ndef mine(episode, key=object()):\n    return bool(USED)"
    project.write("afterrun.yaml", {"live": ["mine"]})
    found = Project(project.root)
    graders = [
        Catalog(found, source=f"import afterrun\n{text}\n{grader}".encode()).build(
            found.config_file(), "live"
        )[0]
        for text in (lines, f"{lines}\nOTHER = object()", lines.replace(*edit))
    ]
    assert graders[0].version == graders[1].version != graders[2].version


def test_default_names_grow_only_to_avoid_a_clash(grades):
    live = [state(NEW), state(1, "orders.A-100.status"), {"max_calls": 5}]
    assert [grade.grader for grade in grades([*live, {"max_calls": 1, "name": "cheap"}])] == [
        "state:orders.A-100.address",
        "state:orders.A-100.status",
        "max_calls",
        "cheap",
    ]


@pytest.mark.parametrize(
    ("live", "message"),
    [
        (["max_cals"], "there is no grader max_cals. Did you mean max_calls?"),
        (["Unchanged"], "Did you mean unchanged?"),
        ([{"max_calls": "many"}], 'max_calls.limit: expected integer, found "many"'),
        (["max_calls"], "max_calls.limit: missing"),
        ([{"called_before": {"first": "a", "than": "b"}}], "Did you mean then?"),
        ([{"max_calls": 1, "unchanged": None}], "an entry holds one grader"),
        ([{"unchanged": False}], "TABLE.KEY.FIELD"),
        ([{"unchanged": "orders.*.status"}], "`*` works only in `only_changed`"),
        ([{RULE: 3}], "takes no settings"),
        (["unchanged", "unchanged"], "two graders are called unchanged"),
    ],
)
def test_a_mistyped_entry_is_explained(grades, live, message):
    with pytest.raises(AfterrunError) as refusal:
        grades(live)
    assert message in str(refusal.value)
