"""A lake reads only the files that matter, and its index never changes an answer."""

import random
import shutil
import time
from contextlib import closing

import pytest

from afterrun.api.labels import Label
from afterrun.client import connect
from afterrun.collector.otlp.decoding import from_json
from afterrun.project.settings import Project
from afterrun.replay.promote.build import PromoteOptions
from afterrun.workflows.promote import Selection, promote
from helpers import conversation, get_order, labelled, moved_to, request, trace_id, update_address
from lakes import collect, example_in, grader_of, need_scale

DAY, OLD = 86400, 1_700_000_000


@pytest.fixture
def lake(tmp_path):
    need_scale("deltalake")
    from afterrun.store.lake.database import LakeDatabase

    with closing(LakeDatabase(str(tmp_path), tmp_path / "scratch", lambda: b"key")) as opened:
        yield opened


def add(lake, ids):
    with lake.writing() as tables:
        tables.insert("messages", [{"transcript_id": one, "seq": 0, "role": "user"} for one in ids])


def load(project, *traces):
    with connect(Project(project.root)) as service:
        for spans in traces:
            service.finish(service.ingest(from_json(request(*spans)).batch).trace_ids)


def data_files(folder):
    return [path for path in folder.rglob("*.parquet") if path.parent.name != "_delta_log"]


def look_up(lake, ids):
    query = f"SELECT transcript_id FROM internal.messages WHERE transcript_id {lake.in_list.texts}"
    return sorted(row["transcript_id"] for row in lake.rows(query, ids, among=ids))


@pytest.mark.parametrize("seed", range(2))
def test_the_answer_is_right_whatever_state_the_index_is_in(lake, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("afterrun.store.lake.files._GROUP_ROWS", 7)
    monkeypatch.setattr("afterrun.store.lake.files._FILE_BYTES", 30_000)
    monkeypatch.setattr("afterrun.store.lake.index._BLOCK", 4)
    rng, stored, table = random.Random(seed), [], lake.tables["messages"]
    names = [f"é{n}" for n in range(150)]

    def delete():
        gone = rng.sample(names, 10)
        with lake.writing() as tables:
            tables.delete("messages", "transcript_id", gone)
        stored[:] = [one for one in stored if one not in gone]

    def cut_a_segment_short():
        for path in sorted(tmp_path.glob("index/*/*"))[:1]:
            path.with_name("half" + path.name).write_bytes(path.read_bytes()[:-9])
            path.unlink()

    def update():
        table.update_index(rng.choice([100, 10**6]), purge=rng.random() < 0.3)

    for step in rng.sample([delete, cut_a_segment_short, update, update] * 2 + [lake.compact], 9):
        add(lake, new := rng.choices(names, k=40))
        stored += new
        step()
        for wanted in (rng.sample(names, 3), rng.sample(names, 50), []):
            assert look_up(lake, wanted) == sorted(one for one in stored if one in wanted)


def test_a_key_leads_to_its_row_group_and_purging_leaves_no_hash(lake, tmp_path, monkeypatch):
    monkeypatch.setattr("afterrun.store.lake.files._GROUP_ROWS", 10)
    table, ids = lake.tables["messages"], list(map(str, range(100)))
    add(lake, ids)
    lake.compact()
    [file] = (files := table.snapshot().files).values()
    assert table.index.find(files, ["42", "97", "absent"]) == {file: [4, 9]}
    assert look_up(lake, ids) == sorted(ids)  # which makes a local copy
    before = set(tmp_path.glob("**/index/*/*"))
    with lake.purging(), lake.writing() as tables:
        tables.delete("messages", "transcript_id", ["42"])
    assert len(before) == 2 and not any(path.exists() for path in before)
    assert table.index.find(table.snapshot().files, ["42"]) == {}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_round_and_show_read_no_file_of_other_traces(tmp_path, monkeypatch, workers):
    need_scale("deltalake")
    monkeypatch.setattr("afterrun.pipeline.backlog.QUIET_SECONDS", 0)
    monkeypatch.setattr("afterrun.workflows.grading.QUIET_SECONDS", 0)
    monkeypatch.setattr("afterrun.scale.rounds._SMALLEST_SHARE", 1)
    project = example_in(tmp_path / "project", folder := tmp_path / "lake")

    def turn(number, call, session):
        spans = labelled(conversation(call, trace=number << 100), session__id=session)
        return request(*moved_to(spans, OLD + number * DAY))

    def grade(*documents):
        collect(project, *documents)
        with grader_of(project, workers) as grader:
            grader.grade_new(lambda *_: None)

    grade(turn(1, get_order(), "other"))
    with connect(Project(project.root)) as service:
        service.database.compact()
    others = data_files(folder)
    grade(turn(2, get_order("shipped"), "mine"))
    for path in others:
        path.write_text("ruined")
    grade(turn(3, update_address(), "mine"), turn(4, get_order(), "new"))
    shown = project.json("show", f"{3 << 100:032x}"[:8])
    assert "fail" in [grade["verdict"] for grade in shown["grades"]]  # by the earlier turn
    assert len(project.json("show", "mine")) == 2
    shutil.rmtree(folder / "index")
    assert "cannot use the lake" in project.error("show", "mine")


def test_retention_reads_no_file_of_younger_traces(tmp_path):
    need_scale("deltalake")
    project = example_in(tmp_path / "project", folder := tmp_path / "lake")

    load(project, moved_to(conversation(get_order(), trace=1), time.time()))
    with connect(Project(project.root)) as service:
        service.database.compact()
    young = {path: path.read_bytes() for path in data_files(folder)}
    load(project, *(moved_to(conversation(get_order(), trace=number), OLD) for number in (2, 3)))
    with connect(Project(project.root)) as service:
        assert service.label([Label(trace_id(3), "fail")])
        for path in young:
            path.write_text("ruined")
        assert service.expire(30) == 1
    for path, content in young.items():
        path.write_bytes(content)
    assert project.sql("select id from transcripts order by id") == [
        {"id": trace_id(number)} for number in (1, 3)
    ]


@pytest.mark.parametrize("has_rules", [True, False])
def test_promote_reads_no_file_of_distant_traces(tmp_path, monkeypatch, has_rules):
    need_scale("deltalake")
    monkeypatch.setattr("afterrun.store.transcripts._NEARBY_SEARCHED", 1)
    monkeypatch.setattr("afterrun.api.operations.CONVERSATIONS_PER_TOOL", 1)
    project = example_in(tmp_path / "project", folder := tmp_path / "lake")
    load(project, moved_to(conversation(get_order(), trace=1 << 100), OLD))
    with connect(Project(project.root)) as service:
        service.database.compact()
    for path in data_files(folder):
        path.write_text("ruined")
    calls = get_order("shipped"), update_address()
    load(project, *(moved_to(conversation(*calls, trace=n), time.time()) for n in (2, 3)))
    if not has_rules:
        (project.root / "evals/tools.yaml").unlink()
    chosen = Selection([trace_id(2)])
    report = promote(Project(project.root), chosen, PromoteOptions(), lambda *_: None)
    assert len(report.promotions) == 1
    assert "updates" in project.yaml("evals/tools.yaml")["tools"]["update_address"]


@pytest.mark.parametrize("in_lake", [True, False])
def test_a_tool_that_is_rare_of_late_has_all_its_evidence(tmp_path, monkeypatch, in_lake):
    need_scale("deltalake")
    monkeypatch.setattr("afterrun.store.transcripts._NEARBY_SEARCHED", 3)
    monkeypatch.setattr("afterrun.api.operations.CONVERSATIONS_PER_TOOL", 2)
    project = example_in(tmp_path / "project", in_lake and tmp_path / "lake")
    calls = [update_address()] * 3 + [get_order()] * 5
    spans = [
        moved_to(conversation(call, trace=n), time.time() - (9 - n) * DAY)
        for n, call in enumerate(calls, 1)
    ]
    load(project, [span for own in spans for span in own])
    with connect(Project(project.root)) as service:
        if in_lake:
            service.database.compact()
        found = service.evidence(None, ["update_address", "never_called"])
        assert [one.id for one in found] == list(map(trace_id, (2, 3, 7, 8)))
        assert found == service.evidence(None)
        assert service.evidence(None, []) == found[2:]


def test_sending_grades_on_reads_no_file_of_those_sent_before(tmp_path):
    need_scale("deltalake")
    project = example_in(tmp_path / "project", folder := tmp_path / "lake")
    load(project, conversation(get_order(), trace=1))
    with connect(Project(project.root)) as service:
        service.database.compact()
        *_, last = service.grades.since(0, 100)
        for path in data_files(folder):
            path.write_text("ruined")
        assert service.grades.since(last["graded_ns"], 100) == []
        load(project, spans := conversation(get_order(), trace=2))
        found = service.grades.since(last["graded_ns"], 100)
    sent = [(row["transcript_id"], row["span_id"]) for row in found]
    assert sent == [(trace_id(2), spans[0]["spanId"])] * 3


def test_prompts_that_repeat_between_other_text_take_little_room(lake):
    rng = random.Random(0)
    prompts = [rng.randbytes(50_000).hex() for _ in range(8)]
    rows = [
        {"transcript_id": "a", "seq": n, "role": "user", "content": prompts[n % 8] + str(n)}
        for n in range(80)
    ]
    with lake.writing() as tables:
        tables.insert("messages", rows)
    [file] = lake.tables["messages"].snapshot().files.values()
    assert file.size < 2 * 8 * 50_000
