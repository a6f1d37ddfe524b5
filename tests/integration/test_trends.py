"""Grades over time: graders' versions, `trend`, and the causes that `failures` follows."""

import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from afterrun.api.labels import Label
from afterrun.collector.importers.chat_log import ChatLogReader
from afterrun.model.grading import Grade
from afterrun.model.results import Cause
from afterrun.model.spans import Batch
from afterrun.model.transcript import Transcript
from afterrun.store.rows import transcript_row
from afterrun.store.summaries import TrendQuery
from helpers import (
    EXAMPLE,
    NEW,
    RULE,
    call,
    chat_log,
    conversation,
    eventually,
    get_order,
    labelled,
    moved_to,
    request,
    take,
    trace_id,
    transcript,
    update_address,
)

DAY = 86400
START = 1_780_012_800  # 2026-05-29, at midnight
GRADERS = """
    import afterrun
    from words import banned

    LIMIT = 5

    @afterrun.grader
    def clean(episode):
        return banned() not in episode.final_message

    @afterrun.grader
    def short(episode):
        return len(episode.final_message) < LIMIT
    """


def test_a_version_follows_helpers_constants_and_rules_and_old_grades_stay(project):
    project.write("afterrun.yaml", "live: [clean, short, unchanged, no_loops]")
    project.write("evals/graders.py", GRADERS)
    project.write("evals/words.py", "def banned(): return 'x'")
    with project.serving() as server:
        server.send(request(*conversation(get_order())))
        versions = eventually(lambda: server.sql("select grader, grader_version from grades"))

        def changed_by(name, text):
            before = list(versions)
            project.write(name, text)
            project.run("grade")
            versions[:] = server.sql("select grader, grader_version from grades")
            return [row["grader"] for row in versions if row not in before]

        assert changed_by("evals/graders.py", f"\n    # A comment.\n{GRADERS}") == []
        assert changed_by("evals/graders.py", GRADERS.replace("5", "50")) == ["short"]
        assert changed_by("evals/words.py", "def banned(): return 'F'") == ["clean"]
        rules = (EXAMPLE / "evals/tools.yaml").read_text()
        assert changed_by("evals/tools.yaml", rules) == ["unchanged"]
        history = server.sql("from grade_history where grader = 'clean' order by graded_at")
    assert [(row["verdict"], row["is_current"]) for row in history] == [
        ("pass", False),
        ("fail", True),
    ]


def traffic(day, good, count=40, arm="a", **more):
    more = {"request__model": "small", "system_instructions": "Be kind."} | more
    spans = []
    for n in range(count):
        number = day * 1000 + n + 1 + 500 * (arm == "b")
        trace = conversation(answer="Please." if n < good else "No.", trace=number, **more)
        spans += moved_to(labelled(trace, test__arm=arm), START + day * DAY + n)
    return request(*spans)


@pytest.fixture
def kind(project):
    project.write("afterrun.yaml", {"live": [{"contains": "please", "name": "kind"}]})
    return project


def tool(description):
    return [{"name": "refund", "description": description}]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"request__model": "tiny"}, "Also changed then: model (small to tiny)."),
        ({"system_instructions": "Be quick."}, "Also changed then: system prompt."),
        ({"tool__definitions": tool("Pays back at once.")}, "Also changed then: tool refund."),
        ({"request__temperature": 1}, "Also changed then: setting temperature (0 to 1)."),
        ({}, "Nothing that the traces show changed then."),
    ],
)
def test_a_significant_change_names_what_else_changed(kind, change, named):
    usual = {"tool__definitions": tool("Pays back."), "request__temperature": 0}
    before = [traffic(day, good, **usual) for day, good in enumerate([38, 36, 38])]
    kind.load(*before, *(traffic(day, 20, **usual | change) for day in (3, 4)))
    lines = kind.run("trend").stdout.strip().splitlines()
    assert lines[-1] == f"At 2026-06-01 it fell from 93.3% to 50.0%. {named}"
    assert lines[0] == "kind (outcome) in shop" and "50.0% (35% to 65%)" in lines[-2]


def test_versions_are_kept_apart_and_the_grader_is_named_as_the_change(kind):
    kind.load(traffic(0, 38), traffic(1, 38))
    kind.write("afterrun.yaml", {"live": [{"contains": "no", "name": "kind"}]})
    kind.load(traffic(1, 38, arm="b"), traffic(2, 38))
    [trend] = kind.json("trend", "kind")
    assert [(p["key"][8:10], p["passed"]) for p in trend["points"]] == [
        *(("29", 38), ("30", 38), ("30", 2), ("31", 2))
    ]
    assert [shift["what"] for shift in trend["changes"][0]["also_changed"]] == ["grader"]
    assert "grader version" in kind.run("trend", "--by", "hour").stdout
    assert len(kind.json("trend", "--by", "model")[0]["points"]) == 2
    kind.run("grade")
    [trend] = kind.json("trend")
    assert (len(trend["points"]), trend["changes"]) == (3, [])


def test_an_ab_test_is_one_flag_and_agrees_with_sql(kind):
    kind.load(traffic(0, 48, count=50), traffic(0, 20, arm="b", request__model="tiny"))
    [trend] = kind.json("trend", "--by", "test.arm")
    [change] = trend["changes"]
    assert (change["at"], change["against"], change["after"]) == ("b", "a", 0.5)
    assert change["also_changed"] == [{"what": "model", "before": "small", "after": "tiny"}]
    [point], [row] = kind.json("trend")[0]["points"], kind.sql("from grade_trends")
    assert [point["low"], point["high"]] == pytest.approx([row["low"], row["high"]])
    assert "Did you mean test.arm?" in kind.error("trend", "--by", "test_arm")
    assert "Did you mean kind?" in kind.error("trend", "knd")
    assert "Lower --days" in kind.error("trend", "--by", "hour", "--days", 400)


def test_arms_are_held_against_each_other_and_not_against_runs_outside_the_test(store):
    outside = [s for n in range(60) for s in conversation(answer="Please.", trace=9000 + n)]
    take(store, request(*outside), traffic(0, 48, count=50), traffic(0, 20, arm="b"))
    [trend] = store.trends(TrendQuery("test.arm", 36_500))
    assert [point.key for point in trend.points] == ["a", "b", None]
    assert [(change.at, change.against) for change in trend.changes] == [("b", "a")]


def test_services_are_compared_and_labels_are_drawn_only_on_request(store):
    other = traffic(1, 10, request__model="tiny")
    other["resourceSpans"][0]["resource"] = request(resource={"service.name": "app"})[
        "resourceSpans"
    ][0]["resource"]
    take(store, traffic(0, 48, count=50), other)
    store.label([Label(trace_id(1), "fail", "kind")])
    [trend] = store.trends(TrendQuery("service", 30))
    [change] = trend.changes
    assert (change.at, change.against, change.after) == ("app", "shop", 0.25)
    assert list(map(str, change.also_changed)) == ["model (small to tiny)"]
    assert store.trends(TrendQuery("day", 30, grader="label:kind"))[0].points[0].graded == 1


def test_groups_show_versions_in_the_order_that_they_were_made(project, store):
    made = []
    for day, word in enumerate(["one", "two", "three", "four"]):
        project.write("afterrun.yaml", {"live": [{"contains": word, "name": "kind"}]})
        take(store, traffic(day, 0, count=1))
        made.append(store.find(trace_id(day * 1000 + 1)).grades[0].version)
    assert [point.version for point in store.trends(TrendQuery("model", 30))[0].points] == made


def test_failures_are_grouped_by_cause_and_followed_through_a_fix(support):
    def failure(number, *calls):
        text = f"Quero trocar o endereço do pedido A-100 para {NEW}."
        return moved_to(conversation(*calls, text=text, trace=number), time.time() - 900 + number)

    def shipped(number):
        return failure(number, get_order("shipped"), update_address())

    def refused(number, error):
        return failure(number, call("get_order", {"order_id": f"A-{number}"}, error=error))

    config = support.yaml("afterrun.yaml")
    support.write("afterrun.yaml", config | {"live": [RULE, "no_unrecovered_error"]})
    traces = [*map(shipped, (1, 2, 3)), refused(4, "timed out after 31s")]
    traces += [refused(5, "no order A-5"), refused(6, "no order A-6"), refused(7, "HTTP 503")]
    support.load(*(request(*trace) for trace in traces))
    assert [(g["count"], g["error"], g["path"], g["tasks"]) for g in support.json("failures")] == [
        (3, None, ["get_order", "update_address"], []),
        (2, "no order _", ["get_order"], []),
        (1, "HTTP 503", ["get_order"], []),
        (1, "timed out after _", ["get_order"], []),
    ]

    support.run("promote", trace_id(1), "--name", "t")
    support.run("run", "-k", 1, "--agent", "support.agent:careless", status=1)
    shown = support.run("failures").stdout
    assert "task: t" in shown and shown.count("no task yet") == 3
    assert f"{trace_id(6)}  {trace_id(5)}" in shown, "their starts are the same"
    support.run("run", "-k", 1)
    assert "not seen since t passed" in support.run("failures").stdout
    support.load(request(*moved_to(shipped(8), time.time())))
    assert [group["came_back"] for group in support.json("failures")] == [True, *[False] * 3]


def test_one_error_or_one_limit_is_one_cause_by_whatever_path(project, store):
    project.write("afterrun.yaml", {"live": ["no_unrecovered_error", {"max_calls": 1}]})
    refused = call("refund", {}, error="too late")
    for number, first in enumerate(["search", "search", "think"], 1):
        take(store, request(*conversation(call(first, {}, "ok"), refused, trace=number)))
    assert [(g.grader, g.count, g.error, g.path) for g in store.failures(5)] == [
        ("max_calls", 3, None, []),
        ("no_unrecovered_error", 3, "too late", ["search", "refund"]),
    ]


@pytest.mark.parametrize(
    ("error", "general"),
    [
        ("the price is 500, but paid 420", "the price is _, but paid _"),
        ("503 Service Unavailable", "503 Service Unavailable"),
        ("HTTPError: 429 after 3 tries", "HTTPError: 429 after _ tries"),
        ('{"status_code": 404}', '{"status_code": 404}'),
    ],
)
def test_an_http_status_is_kept_and_an_amount_is_not(error, general):
    assert Cause.of(transcript(call("pay", {}, error=error)), Grade("fail")).error == general


def ran(store, task, status, days_ago):
    at = datetime.now(UTC) - timedelta(days_ago)
    name = f"{task} {days_ago}"
    trial = {"run_id": name, "task_id": task, "trial": 0, "transcript_id": name, "status": status}
    row = transcript_row(Transcript(name, source="trial", started_at=at), recorded=False)
    with store.database.writing() as tables:
        tables.insert("trials", [trial])
        tables.insert_transcripts([row])


def standing(store, *tasks):
    [group] = store.failures(1, {store.failures(1)[0].id: list(tasks)})
    return group.fixed_by, group.came_back


def test_a_cause_that_came_back_is_cleared_by_another_fix_or_a_quiet_week(store):
    def failed(days_ago):
        spans = conversation(trace=days_ago)
        take(store, request(*moved_to(spans, time.time() - days_ago * DAY)))

    ran(store, "t", "pass", days_ago=10)
    failed(days_ago=9)
    assert standing(store, "t") == ("t", False)
    failed(days_ago=6)
    ran(store, "t", "inconclusive", days_ago=5)
    ran(store, "t", "pass", days_ago=4)
    assert standing(store, "t") == ("t", True), "the task never saw this one"
    ran(store, "u", "pass", days_ago=3)
    assert standing(store, "t", "u") == ("u", False)
    ran(store, "t", "fail", days_ago=2)
    assert standing(store, "t") == ("t", True)
    ran(store, "t", "pass", days_ago=1)
    assert standing(store, "t") == ("t", False)


def test_neither_regrading_nor_a_fast_clock_brings_a_cause_back(project, store):
    line = ChatLogReader("log").record(json.loads(chat_log("No.")))
    line.resource = {"service.name": "shop"}
    store.finish(store.ingest(Batch(logs=[line])).trace_ids)
    take(store, request(*moved_to(conversation(), time.time() + 400 * DAY)))
    ran(store, "t", "pass", days_ago=0)
    project.write("afterrun.yaml", {"live": [{"contains": "thanks", "name": "kind"}]})
    store.finish(store.trace_ids(), again=True)
    assert (store.failures(1)[0].count, standing(store, "t")) == (2, ("t", False))
