"""Remembered totals, and searches of a part of the store, agree with reading all of it."""

import html
import random
import re
from collections import Counter
from contextlib import closing
from dataclasses import astuple, replace
from datetime import UTC, datetime, timedelta
from itertools import chain

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from afterrun.model.grading import Feedback, Grade, GradedTranscript
from afterrun.model.transcript import Message, ToolCall, Transcript
from afterrun.server.auth import Guard
from afterrun.server.web.app import pages
from afterrun.store import hours, releases, retention, search, summaries, totals
from afterrun.store.file import FileDatabase
from afterrun.store.grades import GradeStore
from afterrun.store.reach import Stretch
from afterrun.store.rows import TranscriptRows
from afterrun.store.search import Search
from afterrun.store.summaries import TrendQuery
from afterrun.store.transcripts import TranscriptStore
from lakes import need_scale

START = datetime(2025, 1, 1, tzinfo=UTC)
HOURS = 60


@pytest.fixture(params=["file", "lake"])
def database(request, tmp_path, monkeypatch):
    monkeypatch.setattr(hours, "RANGE_ROWS", 25)
    if request.param == "file":
        opened = FileDatabase(tmp_path / "afterrun.duckdb")
    else:
        need_scale("deltalake")
        from afterrun.store.lake.database import LakeDatabase

        opened = LakeDatabase(str(tmp_path), tmp_path / "scratch", lambda: b"key")
    with closing(opened):
        yield opened


class Traffic:
    """Makes random changes to a store, of each kind that the product makes."""

    def __init__(self, database, seed, hours=HOURS):
        self.hours = hours
        self.database, self.rng, self.stored, self.made = database, random.Random(seed), {}, 0
        self.grades = GradeStore(database)

    def time(self):
        """Return no time, a full hour, which others may share, or any moment."""
        at = self.rng.uniform(0, self.hours)
        return self.rng.choice([None, *(START + timedelta(hours=h) for h in [at // 1, at])])

    def grade(self, name):
        verdict = self.rng.choice(["pass", "pass", "fail", "fail", "unknown", "error"])
        return Grade(verdict, self.rng.choice(["late", "rude"]), grader=name, version="1")

    def some(self):
        return self.rng.sample(list(self.stored.values()), 2)

    def save(self, transcripts, names=("kind", "judge"), awaited=()):
        graded = [GradedTranscript(t, [*map(self.grade, names)], [*awaited]) for t in transcripts]
        rows = [TranscriptRows.of(one, True, []) for one in graded]
        TranscriptStore(self.database, self.grades).save(rows, [])
        self.stored |= {one.id: one for one in transcripts}

    def new(self):
        pick, self.made = self.rng.choice, self.made + 1
        call = ToolCall(pick(["get", "get", f"rare{self.made % 7}"]), {"note": pick("xxxy") * 3})
        return Transcript(
            f"t{self.made}",
            service=pick(["shop", "desk", None]),
            model=(model := pick("ab")),
            harness=model,
            started_at=self.time(),
            cost_usd=pick([None, 0.25, 1.0]),
            messages=[
                Message("user", pick(["hello"] * 9 + ["parcel"])),
                Message("assistant", tool_calls=[call]),
            ],
        )

    def arrive(self, count=3):
        self.save([self.new() for _ in range(count)])

    def send_late_spans(self):
        moved = [replace(self.new(), id=one.id, service=one.service) for one in self.some()]
        self.save(moved, ["kind"], awaited=["judge"])

    def grade_again(self):
        self.save(self.some())

    def judge(self):
        with self.database.writing() as tables:
            self.grades.replace_some(tables, [(one, self.grade("judge")) for one in self.some()])

    def give_feedback(self):
        self.grades.add_feedback(
            [Feedback(one.id, "thumb", "fail", "no", 1) for one in self.some()]
        )

    def outlive(self):
        with self.database.writing() as tables:
            tables.insert("outlived", [{"id": self.some()[0].id}])

    def expire(self):
        retention.erase(self.database, [self.stored.pop(one.id).id for one in self.some()])
        self.database.checkpoint()

    def forget(self):
        self.database.forget({self.stored.pop(self.some()[0].id).id}, set(), "someone", False)

    def changes(self):
        kinds = [self.arrive, self.send_late_spans, self.grade_again, self.judge]
        kinds += [self.give_feedback, self.outlive, self.expire, self.forget]
        return self.rng.sample(kinds, len(kinds))


def day_of(row):
    return row["started_at"] and row["started_at"].replace(
        hour=0, minute=0, second=0, microsecond=0
    )


def assert_totals_are_exact(database, service, since, days):
    def own(table, since=None):
        rows = database.rows(f"FROM internal.{table}")
        rows = [row for row in rows if service in (None, row["service"])]
        return [
            row for row in rows if not (since and row["started_at"] and row["started_at"] <= since)
        ]

    traffic = own("traffic")
    times = [row["started_at"] for row in traffic if row["started_at"]]
    assert astuple(summaries.extent(database, service)) == (len(traffic), 0, min(times), max(times))

    verdicts = {(row["transcript_id"], row["verdict"]) for row in own("grades")}
    volumes = Counter()
    for row in own("traffic", since):
        failed, passed = ((row["id"], verdict) in verdicts for verdict in ("fail", "pass"))
        cost = row["cost_usd"] or 0
        for at, figure in enumerate([1, failed or passed, failed, bool(cost), cost]):
            volumes[day_of(row), at] += figure
    assert dict(volumes) == {
        (volume.start, at): figure or 0
        for volume in summaries.volumes(database, service, since, "day")
        for at, figure in enumerate(astuple(volume)[1:])
    }

    latest = max(row["started_at"] for row in own("traffic_grades") if row["started_at"])
    recent = own("traffic_grades", latest - timedelta(days))
    models = {row["id"]: row["model"] for row in traffic}
    for by, key in {
        "day": lambda row: row["started_at"] and f"{day_of(row):%Y-%m-%dT%H:%M:%SZ}",
        "model": lambda row: models[row["transcript_id"]],
    }.items():
        assert Counter(
            (r["service"], r["grader"], key(r), r["verdict"]) for r in recent if key(r)
        ) == {
            (one.service, one.grader, one.key, verdict): count
            for one in summaries.tallies(database, TrendQuery(by, days, service))
            for verdict, count in {
                "pass": one.passed,
                "fail": one.graded - one.passed,
                "unknown": one.unknown,
                "error": one.errors,
            }.items()
            if count
        }

    failures = [row for row in own("grades", since) if row["verdict"] == "fail"]
    groups = search.failure_groups(database, 2, {}, service, since)
    assert {group.id: group.count for group in groups} == Counter(row["cause"] for row in failures)
    for group in groups:
        timed = [row for row in failures if row["cause"] == group.id]
        if all(row["started_at"] for row in timed):
            timed.sort(key=lambda row: (row["started_at"], row["transcript_id"]), reverse=True)
            assert group.transcripts == [row["transcript_id"] for row in timed[:2]]
            assert (group.reason, group.last_seen) == (timed[0]["reason"], timed[0]["started_at"])

    for what, column in {"tool": "name FROM tool_calls", "grader": "grader FROM grades"}.items():
        names = [row["name"] for row in database.rows(f"SELECT DISTINCT name: {column} ORDER BY 1")]
        assert search.commonest(database, what) == names


def test_totals_stay_exact_through_every_kind_of_change(database):
    traffic = Traffic(database, seed=1)
    for traffic.hours in (HOURS, 2, HOURS, 2):
        traffic.arrive(15)
    rng = traffic.rng
    for change in chain(*(traffic.changes() for _ in range(1 if database.lake_url else 3))):
        since = rng.choice([None, None, START + timedelta(hours=rng.choice([0.5, 20, 30.5]))])
        assert_totals_are_exact(database, rng.choice([None, "shop"]), since, rng.choice([1.1, 30]))
        change()
    assert_totals_are_exact(database, None, None, 30)


def test_only_the_changed_time_is_added_up_again(database):
    traffic = Traffic(database, seed=2)
    traffic.arrive(40)
    # Each reading of an hour gives it another mark.
    marked = totals.Hourly(
        f"SELECT hour, random() AS mark FROM ({summaries.STORED_GRADES.sql}) GROUP BY hour"
    )

    def marks():
        return {row["hour"]: row["mark"] for row in totals.rows(database, marked, "FROM hourly")}

    before = marks()
    traffic.save([next(one for one in traffic.stored.values() if one.started_at)])
    changed = {hour for hour, mark in marks().items() if mark != before[hour]}
    assert len({hour // 24 for hour in changed} if database.lake_url else changed) == 1


def test_a_busy_hour_is_not_added_up_again_whole(store, monkeypatch):
    monkeypatch.setattr(hours, "RANGE_ROWS", 25)
    traffic = Traffic(store.database, seed=7)
    traffic.time = lambda: START + timedelta(hours=traffic.rng.random())
    marked = totals.Hourly(f"SELECT *, random() AS mark FROM ({summaries.TRAFFIC.sql})")
    marks = {}
    for _ in range(10):
        traffic.arrive(10)
        known = marks
        found = totals.rows(store.database, marked, "FROM hourly")
        marks = {row["mark"]: row["transcripts"] for row in found}
    assert sum(marks.values()) == 100
    assert sum(count for mark, count in marks.items() if mark not in known) == 10


def test_a_release_is_found_whatever_the_order_of_saving(database):
    traffic = Traffic(database, seed=8)
    times = {n: START + timedelta(minutes=n) for n in range(180)}
    runs = [Transcript(f"t{n}", harness="ab"[n >= 100], started_at=at) for n, at in times.items()]
    traffic.rng.shuffle(runs)
    for at in range(0, 180, 45):
        releases.find_releases(database, None, None)
        traffic.save(runs[at : at + 45])
    [found] = releases.find_releases(database, None, None)
    assert (found.at, found.before_id, found.after_id) == (times[100], "t99", "t100")


def test_times_at_the_epoch_and_far_ahead_are_counted_and_listed(database):
    times = [datetime(2500, 1, 1, tzinfo=UTC), START, hours.EPOCH, None]
    Traffic(database, seed=9).save([Transcript(f"t{n}", started_at=t) for n, t in enumerate(times)])
    assert sum(one.transcripts for one in summaries.volumes(database, None, None, "day")) == 4
    after = None
    for time in times:
        found = search.find(database, Search(), 0, 1, after, reach=1)
        assert [one.started_at for one in found.transcripts] == [time]
        [after] = found.cursors.values()


def test_nothing_forgotten_stays_in_memory(database):
    traffic = Traffic(database, seed=3)
    traffic.arrive(10)
    traffic.grade = lambda name: Grade("fail", "told Ana Lima no", grader=name)
    traffic.save([Transcript("ana", service="hers", started_at=START)])
    assert "ana" in [one for g in search.failure_groups(database, 1, {}) for one in g.transcripts]
    assert "hers" in search.commonest(database, "service")

    def remembered():
        kept = totals._memories[database].totals.values()
        return str([table.to_pylist() for one in kept for table in one.ranges.values()])

    assert "Ana Lima" in remembered()
    database.forget({"ana"}, set(), "ana", False)
    assert not re.search("Ana Lima|'ana'|hers", remembered()) and "desk" in remembered()


SEARCHES = [
    Search(),
    Search(text="parcel"),
    Search(text="yyy hello", service="shop"),
    Search(text="t7"),
    Search(tool="rare1"),
    Search(grader="judge", verdict="fail"),
    Search(verdict="fail", since=START + timedelta(hours=9), until=START + timedelta(hours=40)),
]


def test_a_search_by_stretches_finds_what_one_of_the_whole_store_does(database):
    traffic = Traffic(database, seed=4)
    for change in [lambda: traffic.arrive(25)] * 3 + [traffic.send_late_spans] * 3:
        change()
    for wanted in SEARCHES[:: 2 if database.lake_url else 1]:
        whole = search.find(database, wanted, 0, 100)
        assert whole.read == Stretch() and whole.total == len(whole.transcripts) > 0
        size, cursors = 1 + whole.total // 3, list(whole.cursors.values())
        for at in range(0, whole.total, size):
            after = cursors[at - 1] if at else None
            found = search.find(database, wanted, 0, size, after, reach=2)
            assert found.transcripts == whole.transcripts[at : at + size]
            assert (found.skipped + size < found.total) == (at + size < whole.total)
            found = search.find(database, wanted, 0, size, before=cursors[at], reach=2)
            assert found.transcripts == whole.transcripts[max(at - size, 0) : at]

        early = search.find(database, wanted, 0, 100, reach=5, stops_early=True)
        read = f"SELECT id FROM internal.transcripts WHERE {' AND '.join(early.read.conditions)}"
        ids = {row["id"] for row in database.rows(read)}
        assert early.transcripts == [one for one in whole.transcripts if one.id in ids]


def test_text_that_has_no_times_is_searched_from_the_last_saved(store, monkeypatch):
    monkeypatch.setattr(search, "REACH", 4)
    traffic = Traffic(store.database, seed=6)
    for n in range(8):
        said = [Message("user", "parcel" if n else "lost")]
        traffic.save([Transcript(f"t{n}_{at}", messages=said) for at in range(2)])
    app = Starlette(routes=pages(store.project, store, Guard(on_loopback=True)))
    client = TestClient(app, "http://localhost")
    text = client.get("/transcripts?text=parcel").text
    assert "At least 4 found" in text and "about 4 of 16" in text and "Older" not in text
    text = client.get("/transcripts?text=lost").text
    assert "Nothing so far" in text and "No transcript fits" not in text
    [further] = re.findall(r'href="([^"]*)"[^>]*>Search further', text)
    assert "2 found" in client.get(html.unescape(further)).text


def test_the_list_of_a_large_store_can_be_walked_and_returned_to(store, monkeypatch):
    monkeypatch.setattr(search, "REACH", 4)
    monkeypatch.setattr("afterrun.server.web.transcripts._PAGE_SIZE", 7)
    Traffic(store.database, seed=5).arrive(40)
    whole = search.find(store.database, Search(), 0, 40, reach=40).cursors
    app = Starlette(routes=pages(store.project, store, Guard(on_loopback=True)))
    client = TestClient(app, "http://localhost")

    def rows(text):
        return re.findall(r'data-row href="/transcripts/(\w+)', text)

    seen, link = [], ["/transcripts"]
    while link:
        text = client.get(html.unescape(link[0])).text
        seen, link = seen + rows(text), re.findall(r'href="([^"]*)">Older', text)
    assert seen == list(whole) and 'id="unread"' not in text
    for name, cursor in list(whole.items())[::6]:
        assert name in rows(client.get("/transcripts", params={"at": cursor}).text)
    assert rows(client.get("/transcripts?page=3").text) == seen[14:21]
    text = client.get("/transcripts?text=nowhere").text
    assert "Searched back to" in text and "No transcript fits" not in text and "0 found" not in text
