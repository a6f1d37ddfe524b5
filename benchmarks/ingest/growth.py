"""Measures ingest rate, memory and read times as one store grows to three million spans."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import duckdb

from benchmarks import served, workload
from benchmarks.ingest.watching import MB, size_of, watching_memory

_STRETCH = 600  # The requests in one stretch of traffic, which hold 306,000 spans.
_UNSETTLED = (
    "select (select max(batch) from internal.arrivals) > coalesce(max(batch), 0) as is_busy"
    " from internal.settled"
)
_TRENDS = """
SELECT make_timestamp(epoch_us(started_at))::DATE AS day, source, service, harness, grader,
    grader_version, count(*) FILTER (verdict IN ('pass', 'fail')) AS graded,
    count(*) FILTER (verdict = 'pass') AS passed, count(*) FILTER (verdict = 'unknown') AS unknown
FROM grades GROUP BY ALL
"""


def growth(stretches=10):
    print("| Spans stored | Spans a second | Peak memory | `show` | `promote` |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        served.write_project(folder := Path(scratch))
        with served.serving(folder) as server:
            for number in range(1, stretches + 1):
                traces = number * _STRETCH * workload.TRACES_PER_REQUEST
                rate, memory = _stretch(server, number, lambda n=traces: server.wait_for(n))
                if number in (1, 2, 5, stretches):
                    show, promote = _commands(server, folder)
                    print(
                        f"| {traces * workload.SPANS_PER_TRACE:,} | {rate:,.0f} | "
                        f"{memory / MB:,.0f} MB | {show:.2f} s | {promote:.2f} s |",
                        flush=True,
                    )
        _trends(folder, traces)


def retention(oldest=1, kept=60, stretches=5):
    """Measure ingest while retention deletes old traces.

    Traces are up to `oldest` seconds old when they are made, and are kept for `kept` seconds.
    """
    print("| Spans sent | Spans stored | Spans a second | Peak memory | Disk |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        served.write_project(folder := Path(scratch), f"retention_days: {kept / 86400}\n")
        with served.serving(folder) as server:

            def wait():
                while server.sql(_UNSETTLED)[0]["is_busy"]:
                    time.sleep(0.1)

            for number in range(1, stretches + 1):
                rate, memory = _stretch(server, number, wait, oldest)
                sent = number * _STRETCH * workload.TRACES_PER_REQUEST * workload.SPANS_PER_TRACE
                [stored] = server.sql("select count(*) as spans from spans")
                print(
                    f"| {sent:,} | {stored['spans']:,} | {rate:,.0f} | {memory / MB:,.0f} MB | "
                    f"{size_of(folder / '.afterrun') / MB:,.0f} MB |",
                    flush=True,
                )


def _stretch(server, seed, wait, oldest=3600):
    """Send one stretch of traffic, and return the spans a second and the peak memory."""
    bodies = list(workload.requests(_STRETCH, seed=seed, seconds=oldest))
    spans = len(bodies) * workload.TRACES_PER_REQUEST * workload.SPANS_PER_TRACE
    with watching_memory(server.process.pid) as sizes:
        began = time.perf_counter()
        workload.send(server.port, bodies)
        wait()
        return spans / (time.perf_counter() - began), max(sizes)


def _commands(server, folder):
    """Return the seconds that `show` and `promote` take on a failed transcript."""
    [failure] = server.sql("select max(transcript_id) as id from grades where verdict = 'fail'")

    def run(*words):
        command = served.command(*words, failure["id"][:12])
        return _seconds(
            lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True)
        )

    return run("show"), run("promote", "--unchanged", "--dry-run")


def _trends(folder, transcripts):
    """Time `grade_trends` against the same query on a bare table.

    The grades are doubled first, to reach those of a million transcripts.
    """
    with duckdb.connect(folder / "bare.duckdb") as bare:
        bare.execute(
            f"ATTACH '{folder / '.afterrun/afterrun.duckdb'}' AS store (ROW_GROUP_SIZE 8192);"
            "INSERT INTO store.internal.grades SELECT * REPLACE (md5(transcript_id) AS"
            " transcript_id) FROM store.internal.grades;"
            "CREATE TABLE grades AS FROM store.internal.grades; DETACH store; CHECKPOINT"
        )
        theirs = _seconds(lambda: bare.execute(_TRENDS).fetchall(), 7)
    with served.serving(folder) as server:
        ours = _seconds(lambda: server.sql("from grade_trends"), 7)
    print(
        f"\n`grade_trends` over {2 * transcripts:,} transcripts: {1000 * ours:.0f} ms through the "
        f"server, against {1000 * theirs:.0f} ms on a bare table ({ours / theirs:.2f} times)."
    )


def _seconds(work, times=3):
    """Return the median time of several runs of `work`."""

    def once():
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(times))
