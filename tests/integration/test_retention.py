"""Retention keeps people's labels and trial results, in a file and in a lake."""

import json
import time

import pytest

from afterrun.api.labels import Label
from afterrun.client import connect
from afterrun.project.settings import Project
from afterrun.store.summaries import TrendQuery, tallies, volumes
from helpers import (
    TRACES,
    conversation,
    eventually,
    get_order,
    labelled,
    log,
    log_request,
    moved_to,
    request,
    take,
    trace_id,
    update_address,
)
from lakes import example_in, need_scale

DAY = 86400
FUTURE = -2  # as a number of days, it makes everything old


@pytest.fixture(params=["file", "lake"])
def example(request, tmp_path):
    if request.param == "lake":
        need_scale("deltalake")
    return example_in(tmp_path / "project", request.param == "lake" and tmp_path / "lake")


def turn(trace, *calls, session="s", **labels):
    spans = labelled(conversation(*calls, trace=trace), session__id=session, **labels)
    return request(*moved_to(spans, time.time() - 40 * DAY + trace))


def configure(project, **settings):
    project.write("afterrun.yaml", project.yaml("afterrun.yaml") | settings)


def rows(store, query):
    return sorted(tuple(row.values()) for row in store.database.rows(query))


def test_a_labelled_turn_stays_with_what_grading_it_again_needs(example):
    stars = {"gen_ai.evaluation.name": "stars", "gen_ai.evaluation.score.value": 1}
    with connect(Project(example.root)) as store:
        take(store, turn(1, get_order()), turn(2, update_address()), turn(3), turn(4, session="t"))
        take(store, log_request(log("gen_ai.evaluation.result", stars, trace=2)))
        store.label([Label(trace_id(2), "pass")])
        before = store.find(trace_id(2))
        assert store.expire(30, dry_run=True) == store.expire(30) == 2
        assert store.expire(30) == 0
        assert rows(store, "select distinct trace_id from spans") == [
            (trace_id(n),) for n in (1, 2)
        ]
        store.finish(store.trace_ids(), again=True)
        assert store.find(trace_id(2)) == before
        assert {"label", "stars", "called_before"} <= {grade.grader for grade in before.grades}


def test_what_is_kept_gives_its_day_no_false_pass_rate(example):
    recent = request(*moved_to(conversation(get_order(), trace=3), time.time()))
    with connect(Project(example.root)) as store:
        take(store, turn(1, update_address()), turn(2, get_order(), session="t"), recent)
        store.label([Label(trace_id(1), "fail")])
        assert store.expire(30) == 1
        store.finish(store.trace_ids(), again=True)
        own = "where grader = 'called_before'"
        assert rows(store, f"select verdict from grades {own}") == [("fail",), ("pass",)]
        assert rows(store, f"select graded, passed from grade_trends {own}") == [(1, 1)]
        [tally] = tallies(store.database, TrendQuery("day", 90, grader="called_before"))
        assert (tally.graded, tally.passed) == (1, 1)
        assert [day.transcripts for day in volumes(store.database, None, None, "day")] == [1]


def test_a_labelled_trace_keeps_its_loose_log_records(example):
    example.run("import", *TRACES.glob("two-orders/claude-agent-sdk-*"))
    with connect(Project(example.root)) as store:
        every = "select id, input, final_message, llm_calls from transcripts"
        before, records = (
            rows(store, every),
            "select digest from internal.logs where trace_id <> ''",
        )
        logs = rows(store, records)
        store.label([Label(id, "pass") for id, *_ in before])
        store.expire(FUTURE)
        store.finish(store.trace_ids(), again=True)
        assert (rows(store, every), rows(store, records)) == (before, logs) and logs


def test_a_label_keeps_no_other_users_turns(example):
    with connect(Project(example.root)) as store:
        take(store, *(turn(n, user__id=user) for n, user in enumerate(["ana", "bo", "ana"], 1)))
        store.label([Label(trace_id(3), "fail")])
        store.expire(30)
        assert rows(store, "select user_id from transcripts") == [("ana",), ("ana",)]


def test_trials_stay_and_deleting_results_is_said(example, caplog):
    said = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    line = {"id": "imported", "task_id": "greet", "trial": 0, "reward": 1, "messages": said}
    example.run("import", example.write("trials.jsonl", json.dumps(line)))
    example.run("run", "-k", 1)
    with connect(Project(example.root)) as store:
        take(store, turn(1), turn(2, session="t"))
        store.label([Label(trace_id(1), "fail")])
        before = [rows(store, f"select * from {view}") for view in ("pass_k", "trials")]
        assert store.expire(FUTURE) == 1 and not caplog.messages
        assert [rows(store, f"select * from {view}") for view in ("pass_k", "trials")] == before
        configure(example, retention_keeps=["labels"])
        assert store.expire(FUTURE) == 3 and "3 trial results" in caplog.text
        configure(example, retention_keeps=[])
        assert store.expire(FUTURE) == 1 and "1 labelled transcript," in caplog.text
        assert rows(store, "select id from transcripts union from internal.runs select id") == []


def test_forget_by_age_says_what_it_keeps_and_takes_it_on_request(example):
    example.load(turn(1), turn(2, session="t"))
    example.run("label", trace_id(1), "fail")
    assert "Kept, though as old: 1 labelled transcript." in forget_old(example)
    assert "Among them: 1 labelled transcript." in forget_old(example, "--all", "--dry-run")
    assert len(example.sql("from transcripts")) == 1
    assert "Among them: 1 labelled transcript." in forget_old(example, "--all")
    assert example.sql("from transcripts") == []


def forget_old(project, *flags):
    return project.run("forget", "--older-than", 30, *flags).stdout


def test_forget_finds_what_was_kept_after_the_trace_that_named_the_user_is_gone(example):
    shipped = get_order("shipped"), update_address()
    example.load(turn(1), turn(2, *shipped), turn(3, user__id="u-17"))
    example.run("label", trace_id(1), "pass")
    [promotion] = example.json("promote", trace_id(2), "--name", "t")
    example.run("run", "t", "-k", 1)
    (example.root / promotion["path"]).unlink()
    assert example.json("forget", "--older-than", 30)["traces"] == 2
    assert example.json("forget", "--user", "u-17")["traces"] == 2
    assert example.sql("select id from transcripts union select id from internal.expired") == []


def test_forget_finds_the_trials_of_a_task_whose_trace_expired_before_they_ran(support):
    support.load(turn(1, get_order("shipped"), update_address(), session="s-17"))
    support.run("promote", trace_id(1), "--name", "t")
    support.run("forget", "--older-than", 30)
    support.run("run", "-k", 1)
    wanted = {"traces": 1, "task_files": ["evals/tasks/t.yaml"]}
    assert support.json("forget", "--session", "s-17", "--dry-run") == wanted
    assert support.json("forget", "--session", "s-17") == wanted
    assert support.sql("from trials") == []


def test_a_server_keeps_labels_and_status_says_so(project):
    project.write("afterrun.yaml", {"live": []})
    project.load(turn(1), turn(2, session="t"))
    project.run("label", trace_id(1), "fail")
    configure(project, retention_days=30)
    with project.serving() as server:
        eventually(lambda: server.sql("select id from transcripts") == [{"id": trace_id(1)}])
        assert "30 days; labels are kept, trials are kept" in project.run("status").stdout
    assert len(project.sql("from grades where grader = 'label'")) == 1
