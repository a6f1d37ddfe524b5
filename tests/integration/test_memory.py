"""DuckDB's limits follow the machine, and its cache does not grow to fill them."""

import os
import subprocess
import sys
from contextlib import closing

import pytest

from afterrun import machine
from afterrun.graders.pool import GraderPool
from afterrun.store import memory
from afterrun.store.file import FileDatabase
from helpers import eventually

CACHED = "SELECT memory_usage_bytes FROM duckdb_memory() WHERE tag = 'BASE_TABLE'"
SETTINGS = """
import os, pathlib
from afterrun import machine
from afterrun.store.database import start_duckdb
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
machine.memory = lambda: 2**30
query = "SELECT current_setting('threads'), current_setting('memory_limit')"
print(*start_duckdb(pathlib.Path("spill")).execute(query).fetchone())
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_duckdb_follows_the_cores_and_the_memory(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", SETTINGS], cwd=tmp_path, text=True)
    assert printed.strip() == "1 512.0 MiB"


@pytest.mark.parametrize(("cores", "gigabytes", "workers"), [(12, 64, 12), (12, 1, 2), (2, 0.3, 1)])
def test_workers_follow_the_cores_and_the_memory(monkeypatch, cores, gigabytes, workers):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    monkeypatch.setattr(machine, "memory", lambda: int(gigabytes * 10**9))
    assert GraderPool(dict, 1).size == workers


def test_the_cache_is_freed_though_the_store_is_never_idle(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_RESTING_BYTES", 8_000_000)
    with closing(FileDatabase(tmp_path / "afterrun.duckdb")) as database:
        with database.writing() as tables:
            tables.cursor.execute("CREATE TABLE big AS SELECT hash(n) n FROM range(3000000) r(n)")
        database.checkpoint()
        with database.cursor() as cursor:
            before = cursor.execute("SELECT bit_xor(n) FROM big").fetchall()
            eventually(lambda: cursor.execute(CACHED).fetchone()[0] <= 8_000_000)
            assert cursor.execute("SELECT bit_xor(n) FROM big").fetchall() == before


def test_the_cache_is_freed_during_a_transaction_that_deletes(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_RESTING_BYTES", 8_000_000)
    monkeypatch.setattr(memory, "TRIM_EVERY_SECONDS", 0)
    with closing(FileDatabase(tmp_path / "afterrun.duckdb")) as database:
        with database.writing() as tables:
            tables.cursor.execute(
                "CREATE TABLE internal.big AS SELECT hash(n) n, n k FROM range(3000000) r(n)"
            )
        database.checkpoint()
        with database.writing() as tables:
            assert tables.delete("big", "k", [7])
            tables.cursor.execute("SELECT bit_xor(n) FROM internal.big").fetchall()
            assert tables.cursor.execute(CACHED).fetchone()[0] > 20_000_000
            assert tables.delete("big", "k", [8])
            assert tables.cursor.execute(CACHED).fetchone()[0] < 10_000_000
        assert database.rows("SELECT count(*) AS n FROM internal.big") == [{"n": 2_999_998}]
