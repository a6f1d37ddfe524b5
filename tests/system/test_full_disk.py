"""Writes that the disk refuses. A limit on the size of files stands in for a full one."""

import resource
from contextlib import contextmanager

import duckdb
import pytest

from afterrun.store.database import StorageFault
from afterrun.store.file import FileDatabase


@contextmanager
def files_up_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def database(tmp_path):
    database = FileDatabase(tmp_path / "afterrun.duckdb")
    with database.writing() as tables:
        # Compressing random text would take most of a minute.
        tables.cursor.execute("CREATE TABLE t (v VARCHAR USING COMPRESSION uncompressed)")
    yield database
    database.close()


def add_a_megabyte(database):
    with database.writing() as tables:
        tables.cursor.execute(
            "INSERT INTO t SELECT string_agg(sha256(random()::VARCHAR), '') FROM range(16000)"
            " GROUP BY range % 100"
        )


def megabytes(database):
    return database.rows("SELECT count(*) // 100 AS n FROM t")[0]["n"]


def test_a_refused_write_is_a_clear_error_and_reads_go_on(database):
    with files_up_to(2**19):
        with pytest.raises(StorageFault, match="Check the disk"):
            add_a_megabyte(database)
        assert megabytes(database) == 0
    add_a_megabyte(database)
    assert megabytes(database) == 1


def test_a_commit_whose_checkpoint_fails_counts_and_the_file_is_opened_again(database):
    for _ in range(80):
        add_a_megabyte(database)
    with database.cursor() as cursor:
        cursor.execute("CHECKPOINT")
    # Room for the log up to the size that starts a checkpoint, but not for the file to grow.
    with files_up_to(database.path.stat().st_size):
        with database.cursor() as earlier:
            added = 0
            with pytest.raises(StorageFault, match="invalidated"):
                while added < 100:
                    add_a_megabyte(database)
                    added += 1
            with pytest.raises(duckdb.Error, match="invalidated"):
                earlier.execute("FROM t")
        assert megabytes(database) == 80 + added
    add_a_megabyte(database)
    assert megabytes(database) == 81 + added
