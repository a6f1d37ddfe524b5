"""Versions, `trend` and `failures`."""

import random
import time

import pytest

from afterrun.stats.changes import change_points
from helpers import (
    EXAMPLE,
    NEW,
    RULE,
    call,
    conversation,
    eventually,
    get_order,
    labelled,
    moved_to,
    request,
    trace_id,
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


def counts(chance, rates, size):
    return [
        (sum(chance.random() < rate for _ in range(size)), size)
        for rate in (chance.gauss(mean, 0.02) for mean in rates)
    ]


@pytest.mark.parametrize(("periods", "size"), [(7, 30), (30, 100), (72, 100), (14, 1000)])
def test_wander_is_rarely_taken_for_a_change(periods, size):
    chance = random.Random(periods)
    assert sum(bool(change_points(counts(chance, [0.95] * periods, size))) for _ in range(100)) <= 8


def test_a_dip_is_found_with_its_start_and_its_end():
    chance, rates = random.Random(1), [0.95] * 30 + [0.75] * 6 + [0.95] * 20
    assert sum(change_points(counts(chance, rates, 100)) == [30, 36] for _ in range(50)) >= 40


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
    support.run("run", "-k", 1)
    assert "not seen since t passed" in support.run("failures").stdout
    support.load(request(*moved_to(shipped(8), time.time())))
    assert [group["came_back"] for group in support.json("failures")] == [True, *[False] * 3]
