"""The web pages' searches and figures, and their answers to bad requests."""

import html
import random
import re
from datetime import UTC, datetime, timedelta
from itertools import chain
from urllib.parse import quote

import pytest
from releasing import releases
from starlette.applications import Starlette
from starlette.testclient import TestClient

from afterrun.api.monitoring import compute_traffic
from afterrun.collector.otlp.decoding import from_json
from afterrun.server.auth import Guard
from afterrun.server.web.app import pages
from afterrun.server.web.sql import recipes
from afterrun.store.search import Search, find
from helpers import (
    ROOT,
    chat_log,
    conversation,
    eventually,
    get_order,
    labelled,
    request,
    take,
    trace_id,
    update_address,
)

START = datetime.fromtimestamp(1_790_000_000, UTC)


def test_each_filter_narrows_the_list(store):
    second = conversation(get_order(), text="CAFÉ com leite", answer="please", trace=2)
    take(
        store,
        request(*conversation(update_address("Rua 100% Nova"), text="leite e café", trace=1)),
        request(*labelled(second, user__id="ana", afterrun__harness="v2")),
        request(*conversation(trace=3), resource={"service.name": "other"}),
    )
    [group] = store.failures(1, service="other")

    def found(**filters):
        hits = find(store.database, Search(**filters), 0, 10)
        assert hits.total == len(hits.transcripts)
        return [int(one.id, 16) for one in hits.transcripts]

    assert found() == [3, 2, 1] and found(source="trial") == []
    assert found(text="Leite café") == [2, 1] and found(text='"café com"') == [2]
    assert found(text="100%") == [1] and found(text="r_a") == found(text="000") == []
    assert found(text="ana") == found(text=trace_id(2)) == found(harness="v2") == [2]
    assert found(verdict="fail") == [3, 1] and found(grader="kind", verdict="pass") == [2]
    assert found(tool="get_order") == [2] and found(tool="get_order", verdict="fail") == []
    assert found(service="other") == found(cause=group.id) == [3]
    assert found(since=START + timedelta(minutes=1), until=START + timedelta(minutes=2)) == [2]


def test_a_release_and_its_rollback_are_marked_and_a_standing_split_is_not(store):
    rng = random.Random(1)
    harnesses = ["old"] * 20 + ["new"] * 110 + ["old"] * 10
    spans = [
        labelled(
            conversation(answer="please" * (name == "old") + ".", trace=n, request__model=name),
            afterrun__harness=name,
        )
        for n, name in enumerate(harnesses, 1)
    ]
    split = [
        labelled(conversation(trace=n), afterrun__harness=rng.choice("ab")) for n in range(200, 260)
    ]
    take(store, request(*chain(*spans)), request(*chain(*split), resource={"service.name": "ab"}))
    traffic = compute_traffic(store.database, None, None)
    assert [
        ((one.at - START) // timedelta(minutes=1), str(shift), one.failed_before, one.failed_after)
        for one, [shift] in traffic.releases
    ] == [(130, "model (new to old)", 1, 0), (20, "model (old to new)", 0, 1)]
    totals = [(v.transcripts, v.failed) for v in compute_traffic(store.database, "shop", 7).volumes]
    assert totals == [(140, 110)] and traffic.volumes[0].cost_usd is None


@pytest.mark.parametrize(
    ("harnesses", "marked"),
    [
        ("a" * 20 + "b" * 10 + "a", [31, 21]),
        ("a" * 20 + "bab" + "b" * 10 + "ab" + "a" * 5, [36, 21]),
        ("a" * 20 + "bbbba" * 5, [21]),
        ("a" * 20 + "b" + "a" * 10, []),
        ("a" * 20 + "b" * 10 + "c" * 10, [31, 21]),
    ],
)
def test_a_quick_rollback_is_marked_and_a_straggler_is_not(store, harnesses, marked):
    spans = [
        labelled(conversation(trace=n), afterrun__harness=h) for n, h in enumerate(harnesses, 1)
    ]
    take(store, request(*chain(*spans)))
    found = [one for one, _ in compute_traffic(store.database, None, None).releases]
    assert [(one.before_id, one.after_id) for one in found] == [
        (trace_id(n - 1), trace_id(n)) for n in marked
    ]


def test_of_too_many_releases_each_service_keeps_its_newest(store, monkeypatch):
    monkeypatch.setattr("afterrun.store.releases.MAX_RELEASES", 3)
    take(store, releases([6] * 5, every=600), releases([6, 6], every=1, first=100, service="desk"))
    kept = [
        (one.before_id, one.after_id)
        for one, _ in compute_traffic(store.database, None, 1).releases
    ]
    assert kept == [(trace_id(n), trace_id(n + 1)) for n in (24, 18, 105)]


def test_a_release_is_compared_with_what_it_replaced_and_not_with_a_neighbour(store):
    harnesses = ["old", "other"] * 10 + ["new", "other"] * 10
    spans = [
        labelled(conversation(trace=n), afterrun__harness=h) for n, h in enumerate(harnesses, 1)
    ]
    take(store, request(*chain(*spans)))
    [(release, _)] = compute_traffic(store.database, None, None).releases
    sides = store.transcripts([release.before_id, release.after_id])
    assert [one.harness for one in sides] == ["old", "new"]


def test_the_overview_says_how_far_behind_grading_is(store, monkeypatch):
    monkeypatch.setattr("afterrun.api.monitoring.BEHIND_SECONDS", 1e-9)
    take(store, request(*conversation()))
    app = Starlette(routes=pages(store.project, store, Guard(on_loopback=True)))
    client = TestClient(app, "http://localhost")
    assert "Grading is" not in client.get("/").text
    store.ingest(from_json(request(*conversation(trace=2))).batch)
    assert "behind, with 1 trace stored and waiting" in client.get("/").text


def test_a_table_in_the_terminal_rounds_nothing_to_a_whole_number(project):
    printed = project.run("sql", "select 0.9996 as a, 2.0001 as b, 2 / 3 as c").stdout
    assert printed.split()[-3:] == ["0.9996", "2.0001", "0.667"]


def test_the_recipes_are_those_of_the_manual():
    manual = re.findall(r"```sql\n(.*?)\n```", (ROOT / "docs/how-to/recipes.md").read_text(), re.S)
    assert [recipe.query for recipe in recipes()] == manual


def test_a_dry_run_writes_nothing_and_shows_what_would_be_written(support):
    support.load(request(*conversation(get_order("shipped"), update_address())))
    before = set(support.root.glob("evals/**/*.*"))
    [preview] = support.json("promote", trace_id(1), "--unchanged", "--dry-run")
    assert {p for p in support.root.glob("evals/**/*.*") if p.suffix != ".pyc"} <= before
    assert preview["reproduced"] and [preview] == support.json(
        "promote", trace_id(1), "--unchanged"
    )


def test_what_is_wrong_is_said_on_a_page(project):
    project.run("import", project.write("log.jsonl", chat_log("a", "b")))
    odd = "select unnest(['nan', 'inf', null, '1e308', '5']::double[]) as x, x as y"
    dates = "select unnest(['infinity', null, '0001-01-01', '9999-12-31']::date[]) as day, 1 as n"
    with project.serving() as server:

        def answer(path, body=None, **headers):
            reply = server.request(path, body, Accept="text/html", **headers)
            assert "default-src 'none'" in reply.getheader("Content-Security-Policy")
            return f"{reply.status} {html.unescape(reply.body.decode())}"

        for path, body, status, words in [
            ("/", None, 200, "have no times"),
            ("/?service=none", None, 200, "Nothing here is graded"),
            ("/?days=5", None, 400, "one of 1, 7"),
            ("/nowhere", None, 404, "no such page"),
            ("/transcripts?since=yesterday", None, 400, "not a time"),
            ("/transcripts?page=-1", None, 400, "not a whole number"),
            ("/transcripts?page=9", None, 200, "ends before this page"),
            ("/transcripts/c", None, 404, "several ids"),
            ("/compare", None, 400, "not two runs"),
            ("/side-by-side?left=c0", None, 400, "needs two transcripts"),
            ("/sql?q=delete+from+grades", None, 400, "read-only"),
            (f"/sql?view=chart&q={quote(odd)}", None, 200, "y by x"),
            (f"/sql?view=chart&q={quote(dates)}", None, 200, "n by day"),
            ("/sql?view=chart&q=select+1", None, 200, "nothing to draw"),
            ("/label/c0", "verdict=maybe", 400, "maybe"),
            ("/promote/c0", "name=../x&save=1", 400, "cannot be a task's file name"),
            ("/promote/c0", "name=" + "x" * 2**20, 413, "over 1 MiB"),
        ]:
            assert (got := answer(path, body)).startswith(str(status)) and words in got, path

        project.write("evals/tools.yaml", "a: [")
        for path in ("/", "/transcripts/c0", "/review/c0"):
            assert (got := answer(path)).startswith("200") and ">evals/tools.yaml:1: not" in got
        (project.root / "evals/tools.yaml").unlink()
        (project.root / "evals").rmdir()

        elsewhere = {"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "document"}
        assert answer("/transcripts/c0", **elsewhere).startswith("200")
        assert answer("/label/c0", "verdict=pass", **elsewhere).startswith("403")
        assert answer("/label/c0", "verdict=pass", Origin="http://a.example").startswith("403")
        assert answer("/", Host="rebound.example").startswith("403")
        assert server.sql("from grades where grader = 'label'") == []
    assert not (project.root / "evals").exists()


def text_of(server, path):
    page = server.request(path).body.decode()
    return " ".join(html.unescape(re.sub("<.*?>", "", page)).split())


def test_the_overview_counts_transcripts_with_no_time_and_a_graders_earlier_versions(project):
    project.write("afterrun.yaml", {"live": [{"contains": "please", "name": "kind"}]})
    project.run("import", project.write("log.jsonl", chat_log("no", "no", "please")), "--service=x")
    with project.serving() as server:
        for trace, word in enumerate(["sorry", "thanks"], 1):
            project.write("afterrun.yaml", {"live": [{"contains": word, "name": "kind"}]})
            server.send(request(*conversation(answer="thanks", trace=trace)))
            eventually(lambda n=trace: len(server.sql("from grades")) == 3 + n)
        shown = text_of(server, "/")
        assert "3 transcripts with no time" in shown and "kind33.3% x" in shown
        assert "1 passed Earlier versions failed 1 of 1" in shown
        link = re.search('href="([^"]+)">3 failed', server.request("/").body.decode())
        assert "3 found" in text_of(server, html.unescape(link[1]))


def test_review_asks_what_the_grader_was_asked(project):
    project.run("import", project.write("log.jsonl", chat_log("a")))
    live = [{"rubric": {"kind": "Is kind."}}, {"judge": "Is short."}, {"judge": "Is true."}]
    project.write("afterrun.yaml", {"judges": {"model": "test"}, "live": [*live, {"max_calls": 0}]})
    questions = {"rubric:kind": "Is kind.", "judge:Is true.": "Is true.", "max_calls": "limit: 0"}
    with project.serving() as server:
        for grader, question in questions.items():
            shown = text_of(server, f"/review/c0?grader={quote(grader)}")
            assert f"{grader}? {question} Pass" in shown


def test_only_a_ticket_of_this_servers_opens_it_and_it_sends_nobody_elsewhere(project):
    with project.serving(env={"AFTERRUN_TOKEN": "r" * 20}) as server:
        for then in ("//a.example", "/\\a.example", "https://a.example"):
            reply = server.request("/sign-in", f"token={'r' * 20}&then={quote(then)}")
            assert reply.getheader("Location") == "/"
        cookie = reply.getheader("Set-Cookie").partition(";")[0]
        assert "r" * 20 not in cookie
        later = re.sub(r"=\d", "=9", cookie)
        assert [server.request("/", Cookie=one).status for one in (cookie, later)] == [200, 401]


def test_the_report_says_why_there_was_no_run(project):
    project.error("run", "--html", "report.html")
    assert "There are no tasks" in (project.root / "report.html").read_text()
