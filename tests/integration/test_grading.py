"""Graders that run in a worker process, and the graders' options through the commands."""

import json
from contextlib import closing

import pytest

from afterrun.pipeline.live_setup import ProjectSetup
from afterrun.pipeline.processor import grade_live
from afterrun.project.settings import Project
from helpers import (
    EXAMPLE,
    RULE,
    chat_log,
    conversation,
    get_order,
    request,
    trace_id,
    transcript,
    update_address,
)

CHANGED = transcript(get_order("shipped"), update_address())
LOOKED = transcript(get_order("shipped"))
BLIND = transcript(update_address())
LATER_TURN = transcript(update_address(), history=[get_order("shipped")])
SCHEMA = {
    "type": "object",
    "properties": {"order_id": {"type": "string", "pattern": r"^A-\d+$"}},
    "required": ["order_id"],
}
NEAR = "grader may be the one at fault"


@pytest.fixture
def grades(project):
    def grades(live, episode=CHANGED, code=None):
        project.write("afterrun.yaml", {"live": live})
        project.write("evals/graders.py", code or (EXAMPLE / "evals/graders.py").read_text())
        with closing(ProjectSetup(Project(project.root))) as setup:
            return grade_live(episode, setup.graders, setup.rules).grades

    return grades


@pytest.mark.parametrize(
    ("episode", "verdict"),
    [
        (CHANGED, "fail"),
        (LATER_TURN, "fail"),
        (LOOKED, "pass"),
        (BLIND, "unknown"),
        (transcript(get_order("shipped"), update_address(), history=[get_order()]), "fail"),
    ],
)
def test_the_examples_own_grader(grades, episode, verdict):
    [grade] = grades([RULE], episode)
    assert grade.verdict == verdict, grade.reason


@pytest.mark.parametrize(
    ("body", "verdict", "reason"),
    [
        ("return afterrun.Grade('fail', 'rude')", "fail", "rude"),
        ("return 'sorry' in episode.final_message", "unknown", "no answer"),
        ("return episode.outcome.changes[0].before.get('status') == 1", "unknown", "never seen"),
        ("return {}['x']", "error", "KeyError: 'x' (at evals/graders.py:4)"),
        ("raise SystemExit", "error", "SystemExit"),
        ("pass", "error", "returned None"),
        ("return afterrun.Grade('maybe')", "error", "a verdict is one of"),
    ],
)
def test_the_users_own(grades, body, verdict, reason):
    code = f"import afterrun\n@afterrun.grader\ndef mine(episode):\n    {body}\n"
    mine, other = grades(["mine", {"max_calls": 5}], BLIND, code)
    assert (mine.verdict, other.verdict) == (verdict, "pass")
    assert reason in mine.reason


def test_the_version_follows_code_and_settings(grades):
    code = "import afterrun\n@afterrun.grader\ndef few(episode, most=1):\n    return most > 1\n"
    versions = [
        grades([entry], code=text)[0].version
        for entry, text in [
            ("few", code),
            ({"few": {"most": 1}, "name": "other"}, code),
            ({"few": 2}, code),
            ("few", code.replace(">", "<")),
        ]
    ]
    assert versions[0] == versions[1] and len(set(versions)) == 3


@pytest.mark.parametrize(
    ("entry", "answer", "verdict", "evidence"),
    [
        ({"matches": r"ticket #\d+"}, "See Ticket #12.", "pass", "Ticket #12"),
        ({"matches": {"pattern": "ok", "exact": True}}, "OK", "fail", NEAR),
        ({"json_schema": SCHEMA}, '```json\n{"order_id": "A-1"}\n```', "pass", "A-1"),
        ({"json_schema": {"schema": SCHEMA}}, "{}", "fail", "order_id"),
        ({"json_schema": SCHEMA}, "Sure!", "fail", "not JSON"),
    ],
)
def test_a_pattern_or_a_schema_for_the_answer(grades, entry, answer, verdict, evidence):
    [found] = grades([entry], transcript(final_message=answer))
    assert (found.verdict, evidence in found.reason) == (verdict, True), found.reason
    assert (NEAR in found.reason) == (evidence == NEAR)


def test_with_no_configuration_the_default_set_grades_and_a_task_keeps_what_failed(project):
    tools = [{"name": "get_order", "parameters": SCHEMA}]
    project.load(request(*conversation(get_order(key="B"), tool__definitions=tools)))
    assert {(g["grader"], g["layer"], g["verdict"]) for g in project.sql("from grades")} == {
        ("no_crash", "outcome", "pass"),
        ("no_empty_answer", "outcome", "pass"),
        ("no_false_claim", "reasoning", "unknown"),  # "Feito.", after only a look-up
        ("no_loops", "reasoning", "pass"),
        ("valid_arguments", "action", "fail"),
        ("no_unrecovered_error", "action", "pass"),
    }
    [promotion] = project.json("promote", trace_id(1))
    assert promotion["reproduced"]
    assert project.yaml(promotion["path"])["graders"] == ["valid_arguments"]
    project.write("afterrun.yaml", "live: []")
    project.run("grade")
    assert project.sql("from grades") == []


def test_weights_make_the_score_and_an_informing_grader_does_not_gate(example):
    name = "evals/tasks/change-address-shipped.yaml"
    graders = [
        {"unchanged": True, "weight": 3},
        {"max_calls": 0, "gates": False},
        {"max_cost": 0, "gates": False, "weight": 0},
    ]
    example.write(name, example.yaml(name) | {"graders": graders})
    [trial] = example.json("run", name, "-k", 1)["tasks"][0]["trials"]
    assert (trial["status"], trial["score"]) == ("pass", 0.75)


@pytest.mark.parametrize(("exact", "status"), [(False, 0), (True, 1)])
def test_same_outcome_forgives_a_spelling(example, exact, status):
    name = "evals/tasks/change-address-pending.yaml"
    reference = {"calls": [{"update_address": {"order_id": "A-100", "address": "av brasil 200"}}]}
    changes = {"graders": [{"same_outcome": {"exact": exact}}], "reference": reference}
    example.write(name, example.yaml(name) | changes)
    assert (NEAR in example.run("run", name, "-k", 1, status=status).stdout) == exact


def test_a_pattern_that_never_ends_is_the_graders_error(project):
    project.write("afterrun.yaml", {"live": [{"matches": "^(a+)+$"}], "grader_timeout": 1})
    project.run("import", project.write("log.jsonl", chat_log("a" * 60 + "!", "aa")))
    verdicts = project.sql("select verdict from grades order by transcript_id")
    assert verdicts == [{"verdict": "error"}, {"verdict": "pass"}]


def test_sampling_and_filters_choose_the_transcripts(project):
    lines = [json.loads(line) for line in chat_log(*["Hi"] * 300).splitlines()]
    log = "\n".join(json.dumps(line | {"plan": "pro" * (n < 9)}) for n, line in enumerate(lines))
    live = [{"max_calls": 1, "sample": 0.2}, {"no_loops": True, "only": {"plan": ["pro"]}}]
    project.write("afterrun.yaml", {"live": live})
    project.run("import", project.write("log.jsonl", log))
    query = "select list(transcript_id order by transcript_id) ids from grades group by grader"
    chosen = project.sql(f"{query} order by grader")
    assert 40 < len(chosen[0]["ids"]) < 80 and chosen[1]["ids"] == [f"c{n}" for n in range(9)]
    project.run("grade")
    assert project.sql(f"{query} order by grader") == chosen
