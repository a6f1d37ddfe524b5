"""A lake in a folder, graded without Ray. tests/cluster has the tests with S3 and Ray."""

import itertools
import json
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
from pyarrow import parquet

from afterrun.client import connect
from afterrun.collector.otlp.decoding import from_json
from afterrun.project.settings import Project
from afterrun.store.database import StorageFault, migrations
from afterrun.store.retention import erase
from afterrun.store.texts import PACKED_COLUMNS
from afterrun.store.transcripts import TranscriptStore
from afterrun.workflows.importing import import_files
from helpers import (
    RULE,
    TRACES,
    Workspace,
    chat_log,
    conversation,
    eventually,
    export,
    get_order,
    key_values,
    labelled,
    log,
    log_request,
    moved_to,
    request,
    span,
    trace_id,
    update_address,
)
from lakes import VIEWS, collect, contents, example_in, grader_of, need_scale, with_lake

DAY = 86400


@pytest.fixture
def lake(tmp_path):
    need_scale("deltalake")
    return example_in(tmp_path / "project", tmp_path / "lake")


def folder_of(lake, table=""):
    return lake.root.parent / "lake" / table


def delta(lake, table):
    from deltalake import DeltaTable

    return DeltaTable(folder_of(lake, table))


@pytest.fixture
def grade_new(request, lake, monkeypatch):
    monkeypatch.setattr("afterrun.pipeline.backlog.QUIET_SECONDS", 0)
    monkeypatch.setattr("afterrun.workflows.grading.QUIET_SECONDS", 0)
    monkeypatch.setattr("afterrun.scale.rounds._SMALLEST_SHARE", 1)

    def grade():
        with grader_of(lake, getattr(request, "param", 0)) as grader:
            return grader.grade_new(lambda *_: None)

    return grade


alone_and_shared = pytest.mark.parametrize("grade_new", [0, 3], indirect=True)
shared = pytest.mark.parametrize("grade_new", [3], indirect=True)


def turn(number, *calls, **labels):
    return labelled(conversation(*calls, trace=number), **labels)


def session_of_three():
    calls = get_order("shipped"), update_address(), get_order(key="B-7")
    return [s for n, made in enumerate(calls, 1) for s in turn(n, made, session__id="s")]


def thumbs(number, word, at=1):
    fields = {"gen_ai.evaluation.name": "thumbs", "gen_ai.evaluation.score.label": word}
    return log_request(log("gen_ai.evaluation.result", fields, trace=number, at=at))


def embedded(tmp_path, *documents):
    project = example_in(tmp_path / "embedded")
    project.load(*documents)
    return contents(project)


@pytest.mark.parametrize(("seed", "grade_new"), [(0, 0), (1, 3), (2, 3)], indirect=["grade_new"])
def test_any_split_order_and_repeat_gives_what_a_file_gives(lake, grade_new, tmp_path, seed):
    rng, spans = random.Random(seed), session_of_three() + turn(4, update_address())
    spans.append(
        span(9, trace=5, parent=None, startTimeUnixNano="0", endTimeUnixNano=str(2**64 - 1))
    )
    sent = rng.sample(spans * 2, 2 * len(spans))
    pieces = [request(*sent[start::4]) for start in range(4)] + [thumbs(2, "down")] * 2
    for piece in rng.sample(pieces, len(pieces)):
        collect(lake, piece)
        if rng.random() < 0.5:
            grade_new()
    grade_new()
    found = contents(lake)
    assert found == embedded(tmp_path, request(*spans), thumbs(2, "down"))
    failed = {
        (row["transcript_id"], row["grader"])
        for row in found["grades"][15:]
        if row["verdict"] == "fail"
    }
    assert {(trace_id(2), RULE), (trace_id(2), "thumbs")} <= failed  # the first needs the history


@alone_and_shared
def test_only_new_traces_are_graded_and_one_with_no_root_waits(lake, grade_new):
    root, *rest = turn(2, update_address())
    collect(lake, request(*turn(1, get_order())))
    assert grade_new() == [trace_id(1)]
    version = delta(lake, "transcripts").version()
    assert grade_new() == [] and delta(lake, "transcripts").version() == version
    collect(lake, request(*rest))
    assert grade_new() == [trace_id(2)]
    assert lake.sql("select distinct transcript_id as id from grades") == [{"id": trace_id(1)}]
    assert lake.json("status")["waiting_traces"] == 1
    collect(lake, request(root))
    assert grade_new() == [trace_id(2)]
    assert lake.sql("select count(*) as n from grades") == [{"n": 6}]
    assert lake.json("status")["waiting_traces"] == 0


@alone_and_shared
def test_grading_that_is_cut_short_at_any_commit_is_made_good(
    lake, grade_new, tmp_path, monkeypatch
):
    from afterrun.store.lake.table import Table

    spans, commit, allowed = session_of_three(), Table._commit, []

    def commit_or_die(*arguments):
        if not allowed:
            raise OSError("the power is cut")
        allowed.pop()
        commit(*arguments)

    collect(lake, request(*spans[4:]))
    grade_new()
    collect(lake, request(*spans[:4]))  # the first turn, which changes the second one's grades
    with monkeypatch.context() as patch:
        patch.setattr(Table, "_commit", commit_or_die)
        for survives in range(20):
            allowed[:] = range(survives)
            try:
                grade_new()
                break
            except StorageFault:
                continue
    assert 4 < survives < 19
    assert contents(lake) == embedded(tmp_path, request(*spans))
    past = lake.sql("select grader from grade_history where not is_current order by all")
    assert past == [{"grader": "called_before"}, {"grader": RULE}]


@shared
def test_feedback_that_names_a_response_reaches_a_transcript_in_another_share(
    lake, grade_new, tmp_path
):
    spans, ratings = [], []
    for number in range(1, 7):
        answered = {"gen_ai.response.id": f"response-{number}"}
        spans += (own := turn(number, get_order()))
        own[-1]["attributes"] += key_values(answered)
        fields = {"gen_ai.evaluation.name": "thumbs", "gen_ai.evaluation.score.label": "down"}
        ratings.append(log("gen_ai.evaluation.result", fields | answered))
    collect(lake, log_request(*ratings), request(*spans))
    grade_new()
    assert lake.sql("select count(*) as n from grades where grader = 'thumbs'") == [{"n": 6}]
    assert contents(lake) == embedded(tmp_path, request(*spans), log_request(*ratings))


@shared
def test_two_shares_that_change_one_transcript_do_not_double_it(lake, grade_new, monkeypatch):
    from afterrun.pipeline import processor

    def moving_the_second_turn(*arguments, assemble=processor.assemble):
        if (transcript := assemble(*arguments)).id == trace_id(2):
            transcript.session_id = "other"  # as a better reader of its spans might
        elif transcript.id == trace_id(1):
            transcript.messages[-1].content = "Changed."
        return transcript

    lake.write("afterrun.yaml", lake.yaml("afterrun.yaml") | {"live": [{"max_calls": 5}]})
    collect(lake, request(*session_of_three()))
    grade_new()
    monkeypatch.setattr(processor, "assemble", moving_the_second_turn)
    with grader_of(lake, 3) as grader:
        grader.grade_all(lambda *_: None)
    sessions = lake.sql("select session_id as id from transcripts order by transcripts.id")
    assert [row["id"] for row in sessions] == ["s", "other", "s"]
    assert lake.sql("select count(*) as n from grades") == [{"n": 3}]


def test_writers_at_once_lose_and_double_nothing(lake):
    def send(first):
        collect(
            lake,
            *(request(*turn(n, get_order(), user__id=f"u{n}")) for n in range(first, first + 12)),
        )

    def tidy_and_forget():
        with connect(Project(lake.root)) as service:
            for number in range(1, 4):
                service.database.compact()
                assert service.forget("user", f"u{number}", False).ids == [trace_id(number)]

    def grade():
        with grader_of(lake) as grader:
            grader.grade_new(lambda *_: None)

    send(1)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda work: work(), [lambda: send(13), lambda: send(25), tidy_and_forget]))
        list(pool.map(lambda _: grade(), range(2)))
    for view, column, each in (("spans", "trace_id", 4), ("grades", "transcript_id", 3)):
        found = lake.sql(
            f"select {column} as id, count(*) as n from internal.{view} group by 1 order by 1"
        )
        assert found == [{"id": trace_id(n), "n": each} for n in range(4, 37)]


@alone_and_shared
def test_a_grader_that_stalls_and_is_overtaken_leaves_nothing_stale(
    lake, grade_new, tmp_path, monkeypatch
):
    def stall_then_save(*arguments, save=TranscriptStore.save):
        if late:
            collect(lake, request(late.pop()))
            assert grade_new() == [trace_id(1)]
        save(*arguments)

    spans = turn(1, get_order("shipped"), update_address())
    late = spans[:1]  # the root, without which the first grader would store no grades
    collect(lake, request(*spans[1:]))
    monkeypatch.setattr("afterrun.store.lake.lease.monotonic", itertools.count(0, 5).__next__)
    monkeypatch.setattr("afterrun.store.lake.lease.RENEW_SECONDS", 3600)
    monkeypatch.setattr(TranscriptStore, "save", stall_then_save)
    grade_new()
    assert contents(lake) == embedded(tmp_path, request(*spans))


@pytest.mark.parametrize("minutes", [50, 70])
def test_a_file_that_waited_long_is_never_committed_after_its_removal(lake, minutes):
    def age(files):
        for file in files:
            os.utime(file, (then := file.stat().st_mtime - minutes * 60, then))

    with connect(Project(lake.root)) as service:
        database = service.database
        with database.reading() as tables:
            tables.insert("messages", [{"transcript_id": "slow", "seq": 0, "role": "user"}])
            changes = tables.write()
        changes["messages"].added[0].modification_time -= minutes * 60_000
        age(folder_of(lake, "messages").glob("*.parquet"))
        database.compact()
        is_gone = minutes > 60
        with pytest.raises(StorageFault, match="over an hour") if is_gone else nullcontext():
            database.commit([changes])
        database.compact()
        assert len(database.rows("FROM internal.messages")) == (not is_gone)
        assert len(list(folder_of(lake, "messages").glob("*.parquet"))) == (not is_gone)


def test_a_collector_that_slept_through_the_logs_clean_up_still_commits(lake):
    with connect(Project(lake.root)) as sleeper:
        sleeper.pipeline.intake.from_exporter(from_json(request(*turn(1))).batch)
        assert sleeper.trace_ids() == [trace_id(1)]
        collect(lake, *(request(*turn(number)) for number in (2, 3, 4)))
        for table in ("spans", "arrivals"):
            delta(lake, table).create_checkpoint()
            for entry in folder_of(lake, table).glob("_delta_log/*"):
                os.utime(entry, (0, 0))
            delta(lake, table).cleanup_metadata()
            assert not list(folder_of(lake, table).glob("_delta_log/*2.json"))
        sleeper.pipeline.intake.from_exporter(from_json(request(*turn(5))).batch)
        assert len(sleeper.trace_ids()) == 5
    assert lake.json("grade")["transcripts"] == 5


@pytest.mark.parametrize("table", ["spans", "grades"])
def test_a_deletion_that_a_compaction_overtakes_still_deletes(lake, grade_new, monkeypatch, table):
    from afterrun.store.lake.table import Table

    def compact_then_commit(own, *arguments, commit=Table._commit):
        if [own.layout.name] == left:
            assert delta(lake, left.pop()).optimize.compact()["numFilesRemoved"] == 2
        commit(own, *arguments)

    left = [table]
    for first in (1, 3):
        collect(lake, request(*turn(first), *turn(first + 1)))
        grade_new()
    monkeypatch.setattr(Table, "_commit", compact_then_commit)
    with connect(Project(lake.root)) as service:
        erase(service.database, [trace_id(1)])
    counts = "select (select count(*) from internal.spans) as spans, count(*) as n from grades"
    assert lake.sql(counts) == [{"spans": 6, "n": 9}]


def test_two_compactions_at_once_double_nothing(lake, monkeypatch):
    from afterrun.store.lake.table import Table

    def compact_then_commit(own, *arguments, commit=Table._commit):
        if left:
            left.pop().database.compact()
        commit(own, *arguments)

    collect(lake, request(*turn(1)), request(*turn(2)))
    monkeypatch.setattr(Table, "_commit", compact_then_commit)
    with connect(Project(lake.root)) as one, connect(Project(lake.root)) as other:
        left = [other]
        one.database.compact()
    assert not left and lake.sql("select count(*) as n from internal.spans") == [{"n": 4}]


def test_a_time_filter_reads_no_other_days_files_and_small_ones_are_merged(lake):
    now = time.time() // DAY * DAY + 0.000_5
    days = [n % 2 * 9 for n in range(6)]
    collect(lake, *(request(*moved_to(turn(n + 1), now - d * DAY + n)) for n, d in enumerate(days)))
    lake.run("grade")
    assert len(delta(lake, "spans").file_uris()) == 2
    [latest] = lake.sql("select max(started_at) as t from spans")
    assert lake.sql(f"select count(*) as n from spans where started_at >= '{latest['t']}'") == [
        {"n": 1}
    ]
    for table in ("spans", "transcripts", "grades"):
        for file in min(folder_of(lake, table).glob("day=*")).iterdir():
            file.write_text("ruined")
    recent = "started_at > now() - interval 3 day"
    for view, count, test in (
        ("spans", 6, recent),
        ("transcripts", 3, recent),
        ("grades", 9, recent),
        ("grade_trends", 3, "day > current_date - 3"),
    ):
        assert lake.sql(f"select count(*) as n from {view} where {test}") == [{"n": count}]
    assert "cannot" in (line := lake.error("sql", "from spans")) and "query" not in line


def every_value(lake):
    files = [path for path in folder_of(lake).rglob("*") if path.is_file()]
    return "".join(
        str(parquet.ParquetFile(file).read().to_pylist())
        if file.suffix == ".parquet"
        else file.read_text("latin-1")
        for file in files
    )


def test_forget_and_retention_delete_and_forget_leaves_no_bytes(lake):
    def visit(number, name, days_ago):
        spans = conversation(get_order(), text=f"I am {name}.", trace=number)
        return request(*moved_to(labelled(spans, user__id=name), time.time() - days_ago * DAY))

    collect(lake, visit(1, "Zebulon", 0), visit(2, "Quirina", 0), visit(3, "Old", 40))
    lake.run("grade")
    lake.run("label", trace_id(1), "fail", "--note", "Zebulon was let down")
    assert "Zebulon" in every_value(lake)
    assert lake.json("forget", "--user", "Zebulon")["traces"] == 1
    assert "Zebulon" not in (left := every_value(lake)) and "Quirina" in left
    lake.write("afterrun.yaml", lake.yaml("afterrun.yaml") | {"retention_days": 30})
    lake.run("grade")
    ids = "select trace_id as id from spans union select id from transcripts"
    assert lake.sql(f"{ids} union select transcript_id from grades") == [{"id": trace_id(2)}]


@alone_and_shared
def test_a_trace_that_is_forgotten_while_it_is_graded_stays_forgotten(lake, grade_new, monkeypatch):
    def forget_then_save(*arguments, save=TranscriptStore.save):
        assert lake.json("forget", "--user", "Zebulon")["traces"] == 1
        return save(*arguments)

    collect(lake, request(*turn(1, get_order(), user__id="Zebulon")))
    monkeypatch.setattr(TranscriptStore, "save", forget_then_save)
    grade_new()
    assert lake.sql("from transcripts") == [] and "Zebulon" not in every_value(lake)


@contextmanager
def power_cut_before(table):
    from afterrun.store.lake.table import Table

    def commit_or_die(own, *arguments, commit=Table._commit):
        if own.layout.name == table:
            raise OSError("the power is cut")
        commit(own, *arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(StorageFault):
        patch.setattr(Table, "_commit", commit_or_die)
        yield


def test_an_import_of_log_records_that_was_cut_short_is_made_good(lake):
    file = lake.write("chat.jsonl", chat_log("Hi", "Hello"))
    with power_cut_before("arrivals"):
        import_files(Project(lake.root), [file], None, lambda *_: None, lambda *_: None)
    assert lake.json("import", file)["transcripts"] == 2
    assert lake.json("import", file)["new_records"] == 0


def test_forget_finds_a_users_session_before_it_is_graded(lake):
    first, second = turn(1, user__id="Zebulon", session__id="s"), turn(2, session__id="s")
    collect(lake, request(*first, *second, *turn(3, user__id="Quirina", session__id="s")))
    assert lake.json("forget", "--user", "Zebulon")["traces"] == 2
    assert lake.sql("select distinct trace_id from spans") == [{"trace_id": trace_id(3)}]


@alone_and_shared
def test_a_later_turn_that_is_forgotten_while_it_is_regraded_stays_so(lake, grade_new, monkeypatch):
    from afterrun.pipeline.processor import LocalProcessor

    def forget_then_grade(*arguments, grade=LocalProcessor.grade):
        assert lake.json("forget", "--session", "s")["traces"] == 3
        return grade(*arguments)

    collect(lake, request(*session_of_three()[4:]))
    grade_new()
    collect(lake, request(*session_of_three()[:4]))
    monkeypatch.setattr(LocalProcessor, "grade", forget_then_grade)
    grade_new()
    assert lake.sql("select id from transcripts") == []


@pytest.mark.parametrize("table", ["transcripts", "arrivals"])
def test_a_forget_that_was_cut_short_is_finished_by_the_next(lake, table):
    files, (failure, *_) = export("shipped")
    lake.run("import", *files)
    lake.run("promote", failure, "--unchanged")
    lake.run("run", "-k", 1)
    [own] = lake.sql(f"select session_id as id from transcripts where id = '{failure}'")
    with connect(Project(lake.root)) as service:
        ids = service.forget("session", own["id"], True).ids
        with power_cut_before(table):
            service.forget("session", own["id"], False)
    assert "evals/tasks" in lake.run("forget", "--session", own["id"]).stdout
    assert not any(one in every_value(lake) for one in ids)
    left = {row["id"] for row in lake.sql("select id from transcripts")}
    assert len(ids) > 1 and left and left.isdisjoint(ids)


def test_collectors_in_other_folders_redact_alike(lake, tmp_path):
    other = example_in(tmp_path / "other", folder_of(lake))
    for number, project in enumerate((lake, other), 1):
        project.write("afterrun.yaml", project.yaml("afterrun.yaml") | {"redact": {"emails": True}})
        collect(project, request(*turn(number, user__id="zeb@example.com")))
    assert "zeb@" not in every_value(lake)
    lake.run("grade")
    [only] = lake.sql("select distinct user_id from transcripts")
    assert only["user_id"].startswith("redacted-email")
    assert other.json("forget", "--user", "zeb@example.com")["traces"] == 2


def test_a_file_moves_whole_and_commands_and_pages_answer_the_same(tmp_path):
    need_scale("deltalake")
    project, failure = example_in(tmp_path / "project"), export("shipped")[1][0]
    files = [*export("shipped")[0], *export("two-turns")[0], *TRACES.glob("two-orders/claude*")]
    project.run("import", *files, project.write("chat.jsonl", chat_log("Hi", "It's 'so'")))
    project.run("label", failure, "fail", "--grader", RULE)
    project.run("run", "-k", 1)
    tables = re.findall(r"CREATE TABLE (\S+)", "".join(migrations()))
    unlike = {"internal.settled", "internal.texts", "internal.unswept"}
    shared = "columns(lambda c: c not in ('rowid', 'saved_in'))"
    every = VIEWS | {t: shared for t in tables if t not in unlike}
    for table, packed in PACKED_COLUMNS.items():
        plain = f"columns(lambda c: c not in {('rowid', 'saved_in', 'generation', *packed)})"
        every[f"internal.{table}"] = ", ".join([plain, *(f"unpacked({c}) as {c}" for c in packed)])
    commands = [
        *(["failures"], ["show", failure[:8]], ["trend", "--days", 999], ["runs"]),
        ["promote", failure, "--unchanged", "--dry-run"],
        ["calibrate", RULE],
    ]

    def answers():
        with project.serving() as server:
            paths = ["/", "/transcripts?text=A-100", f"/transcripts/{failure}", "/runs", "/review"]
            pages = [server.request(path) for path in paths]
        assert [page.status for page in pages] == [200] * len(pages)
        texts = [re.sub(rb"127.0.0.1:\d+", b"", page.body) for page in pages[:-1]]
        return texts, [project.json(*words) for words in commands]

    def rows():
        return {
            name: [r for r in own if "column_name" not in r]
            for name, own in contents(project, every).items()
        }

    said, stored = answers(), rows()
    with_lake(project, "../lake")
    assert "afterrun migrate" in project.json("status")["problems"][0]
    for _ in range(2):
        assert project.json("migrate")["rows"]["transcripts"] == len(stored["transcripts"])
        assert rows() == stored
    (project.root / ".afterrun/afterrun.duckdb").unlink()
    assert answers() == said
    assert project.json("status")["waiting_traces"] == 0


def test_a_trace_that_is_half_in_the_file_and_half_in_the_lake_is_made_whole(lake, tmp_path):
    spans, config = turn(1, get_order(), update_address()), lake.yaml("afterrun.yaml")
    lake.write("afterrun.yaml", {"live": config["live"]})
    lake.load(request(*spans[:3]))
    with lake.serving():
        lake.write("afterrun.yaml", config)
        assert "Stop it first" in lake.error("migrate")
    lake.load(request(*spans[2:]))
    lake.run("migrate")
    assert contents(lake) == embedded(tmp_path, request(*spans))


def test_watch_grades_what_two_servers_of_one_folder_take(lake):
    spans = turn(1, get_order("shipped"), update_address())
    with lake.serving() as one, lake.serving() as other, lake.start("grade", "--watch") as watch:
        try:
            one.send(request(*spans[:3]))
            other.send(request(*spans[2:]))
            feedback = {"transcript_id": trace_id(1), "verdict": "fail"}
            assert one.request("/api/feedback", json.dumps(feedback)).status == 200
            failed = "select grader from grades where verdict = 'fail' order by all"
            eventually(lambda: other.sql(failed) == [{"grader": "feedback"}, {"grader": RULE}])
        finally:
            watch.terminate()
        assert (watch.wait(), watch.stderr.read()) == (0, "")


def test_a_lake_that_cannot_be_written_gets_a_503_and_then_the_retry(lake):
    document = request(*turn(1))
    with lake.serving() as server:
        arrivals = folder_of(lake, "arrivals")
        arrivals.rename(away := arrivals.with_name("away"))
        arrivals.write_text("")
        reply = server.request("/v1/traces", json.dumps(document), Content_Type="application/json")
        assert reply.status == 503
        arrivals.unlink()
        away.rename(arrivals)
        server.send(document)
    assert lake.json("grade")["transcripts"] == 1
    assert lake.sql("select count(*) as n from spans") == [{"n": 2}]


def test_a_newer_lake_is_refused(lake):
    lake.run("status")
    delta(lake, "private").alter.set_table_properties({"afterrun.format": "99"}, False)
    assert "has format 99" in lake.error("status")


@pytest.mark.parametrize(
    ("config", "words", "cause"),
    [
        ("", ["grade", "--ray", "auto"], "--ray needs a lake"),
        ("", ["grade", "--watch"], "--watch needs a lake"),
        ("", ["migrate"], "`migrate` needs a lake"),
        ("lake: gs://bucket/x", ["status"], "afterrun.yaml:1: lake: write s3://BUCKET/PREFIX"),
        ("lake: s3://", ["status"], "write s3://BUCKET/PREFIX"),
        ("Lake: here", ["sql", "from spans"], "Did you mean lake?"),
        ("lake: here\nlive: [", ["sql", "from spans"], "not valid YAML"),
        ("lake: unmounted/lake", ["status"], "there is no folder"),
        ("lake: here", ["migrate"], "there is no .afterrun/afterrun.duckdb"),
        ("lake: here", ["backup", "afterrun.yaml"], "A lake's backup is a folder"),
        ("lake: here", ["backup", "gs://bucket/x"], "neither a folder nor s3://"),
        ("lake: here", ["restore", "nowhere"], "not a whole backup of a lake"),
        ("", ["restore", "s3://bucket/x"], "Say under `lake`"),
    ],
)
def test_mistakes_are_named(tmp_path, config, words, cause):
    need_scale("deltalake")
    (project := Workspace(tmp_path)).write("afterrun.yaml", config)
    assert cause in project.error(*words)
    assert not (tmp_path / ".afterrun/afterrun.duckdb").exists()


def test_a_suite_runs_where_the_lake_is_out_of_reach(example):
    ran = with_lake(example, "unmounted/lake").run("run", "-k", 1)
    assert "the latest trials are not stored" in ran.stderr
