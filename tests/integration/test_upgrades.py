"""Migrating a file and a lake that the first release wrote."""

import duckdb
import pytest

from afterrun.client import connect
from afterrun.project.settings import Project
from afterrun.store import metadata
from afterrun.store.database import StorageFault, migrations
from helpers import Workspace, conversation, request, span, trace_id
from stored import KINDS, assert_has_every_row, unpack, with_judge

CRASHES = "select source, error from transcripts where error is not null order by source"
STEP = "Run `afterrun grade` once"


@pytest.fixture(params=KINDS)
def old(request, tmp_path):
    with with_judge(unpack(tmp_path, request.param)) as project:
        yield project


def delta(project, table):
    from deltalake import DeltaTable

    return DeltaTable(project.root / "lake" / table)


def lake_format(project):
    return int(delta(project, "private").metadata().configuration["afterrun.format"])


def assert_migrated_once(project):
    assert_has_every_row(project, project.printed)
    with connect(Project(project.root)) as service:
        [crash] = service.database.rows(CRASHES)
        assert crash["error"].startswith("RuntimeError: the pool is closed")
        assert len(service.database.rows("from internal.marks where name = 'needs grading'")) == 1


def test_a_migration_only_adds_what_a_lake_can_add():
    """A lake takes tables and nullable columns from these files, and nothing else."""
    for script in migrations()[1:]:
        for statement in duckdb.extract_statements(script):
            lines = [line for line in statement.query.splitlines() if not line.startswith("--")]
            words = " ".join(lines).replace(";", "").split()
            is_table = words[:2] == ["CREATE", "TABLE"] and words[3].startswith("(")
            is_plain = len(words) == 7 or words[5:6] == ["saved_in"]  # which a lake lacks
            assert is_table or (words[3:5] == ["ADD", "COLUMN"] and is_plain), words


def test_old_spans_have_their_status_at_once_and_old_crashes_come_with_grade(old):
    statuses = "select trace_id, status, status_message from spans where status <> 'unset'"
    assert [
        tuple(row.values()) for row in old.sql(f"{statuses} and trace_id < '01' order by 1")
    ] == [
        (trace_id(5), "error", "card not found"),
        (trace_id(7), "error", "TimeoutError: the model timed out"),
        (trace_id(8), "ok", None),
    ]
    assert [row["source"] for row in old.sql(CRASHES)] == ["trial"]
    assert old.run("failures").stderr.count(STEP) == old.run("sql", CRASHES).stderr.count(STEP) == 1
    assert STEP in old.run("status").stdout
    assert STEP not in old.run("grade").stderr
    live, trial = old.sql(CRASHES)
    assert "the model timed out" in live["error"] and "the pool is closed" in trial["error"]
    assert STEP not in old.run("failures").stderr + old.run("status").stdout


def test_the_page_names_the_step_that_is_left(tmp_path):
    with with_judge(unpack(tmp_path, "file")) as old, old.serving() as server:
        assert b"an earlier release read" in server.request("/").body.lower()
        old.run("grade")
        assert b"an earlier release read" not in server.request("/").body.lower()


def test_a_new_store_has_the_columns_and_nothing_to_upgrade(project):
    root, *_ = conversation()
    project.load(request(root | {"status": {"code": 2, "message": "boom"}}, span(9, trace=2)))
    assert project.sql("select status from spans order by trace_id") == [
        {"status": "error"},
        {"status": "unset"},
    ]
    assert project.run("failures").stderr == ""


def test_a_file_whose_migration_fails_is_left_as_it_was(tmp_path, monkeypatch):
    old = unpack(tmp_path, "file")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(metadata, "_put_metadata", interrupt)
        with connect(Project(old.root)):
            pass
    with duckdb.connect(Project(old.root).database_path, read_only=True) as file:
        assert file.sql("select version from internal.format").fetchall() == [(1,)]
        assert "error" not in file.sql("from internal.transcripts").columns
    assert_migrated_once(old)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("method", "table"),
    [
        *(("create_or_extend", table) for table in ("sign_outs", "transcripts", "arrivals")),
        *(("replace", table) for table in ("trials", "transcripts")),
    ],
)
def test_a_lakes_migration_that_was_cut_short_is_finished_by_the_next_process(
    tmp_path, monkeypatch, method, table
):
    old = unpack(tmp_path, "lake")
    from afterrun.store.lake.table import Table

    work = getattr(Table, method)

    def fail(self, *arguments):
        if self.layout.name == table:
            raise StorageFault("the connection broke.")
        work(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(StorageFault, match="an earlier format"):
        patch.setattr(Table, method, fail)
        with connect(Project(old.root)):
            pass
    assert lake_format(old) == 1
    assert_migrated_once(old)
    assert lake_format(old) == len(migrations())


def test_processes_that_migrate_a_lake_at_once_double_nothing(tmp_path):
    old = unpack(tmp_path, "lake")
    others = [Workspace(tmp_path / f"other-{n}") for n in range(3)]
    for other in others:
        other.write("afterrun.yaml", {"lake": str(old.root / "lake")})
    for process in [other.start("sql", "select count(*) from trials") for other in others]:
        assert "8" in (said := process.communicate(timeout=120))[0], said
    assert_migrated_once(old)


def test_other_engines_see_the_new_column_and_compaction_keeps_it(tmp_path):
    with with_judge(unpack(tmp_path, "lake")) as old:
        old.run("grade")
    files = delta(old, "transcripts").to_pyarrow_dataset(filesystem=local(old, "transcripts"))
    assert len(files.to_table(columns=["error"]).drop_null()) == 2


def local(project, table):
    from afterrun.store.lake.location import LakeLocation

    return LakeLocation(str(project.root / "lake")).files_of(table)
