"""Measures ingest of small requests, of a steady stream, and of long traces."""

import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks import served, workload

_QUERIES = [
    "from grade_trends",
    "select name, count(*), count(error) from tool_calls group by all",
    "select id, input from transcripts order by started_at desc limit 50",
]


@contextmanager
def _warm_server():
    """Yield a server that has already had some traffic, and a function that times more.

    The function sends request bodies, waits for their grades and returns the seconds taken.
    """
    with tempfile.TemporaryDirectory() as scratch:
        served.write_project(Path(scratch))
        with served.serving(Path(scratch)) as server:

            def timed(bodies, traces, senders=4):
                before, began = server.graded(), time.perf_counter()
                workload.send(server.port, bodies, senders)
                server.wait_for(before + traces)
                return time.perf_counter() - began

            timed(list(workload.requests(20, seed=0)), 20 * workload.TRACES_PER_REQUEST)
            yield server, timed


def small_requests(count=15_000):
    bodies = list(workload.requests(count, traces_each=1))
    with _warm_server() as (server, timed):
        seconds = timed(bodies, count, senders=64)
        [stored] = server.sql(
            "select count(distinct batch) as commits from internal.arrivals"
            " where batch > (select max(batch) from (from internal.arrivals order by batch"
            f" limit {20 * workload.TRACES_PER_REQUEST}))"
        )
    print(
        f"One trace a request, 64 senders: {count * workload.SPANS_PER_TRACE / seconds:,.0f} spans "
        f"a second, {count / stored['commits']:.0f} requests a commit."
    )


def delay(seconds=40):
    """Measure the time from sending a trace to its grades, at half of the top ingest rate.

    Meanwhile one query after another runs, at most five a second.
    """
    each = workload.TRACES_PER_REQUEST
    with _warm_server() as (server, timed):
        top = 300 / timed(list(workload.requests(300, seed=2)), 300 * each)
        bodies = list(workload.requests(int(seconds * top / 2), seed=3))
        ids, expected = list(map(_trace_ids, bodies)), server.graded() + len(bodies) * each
        due, queries, stop = {}, [], threading.Event()

        def query():
            while not stop.wait(0.2):
                queries.append(server.sql(_QUERIES[len(queries) % len(_QUERIES)]))

        with ThreadPoolExecutor(5) as pool:
            querying, began, sent = pool.submit(query), time.time(), []
            for number, body in enumerate(bodies):
                moment = began + number / (top / 2)
                time.sleep(max(0, moment - time.time()))
                due |= dict.fromkeys(ids[number], moment)
                sent.append(pool.submit(workload.export, server.port, body))
            server.wait_for(expected)
            stop.set()
        for future in [querying, *sent]:
            future.result()
        graded = server.sql(
            "select transcript_id, epoch(max(graded_at)) as t from grades group by 1"
        )
    delays = [row["t"] - due[one] for row in graded if (one := row["transcript_id"]) in due]
    print(
        f"At {top / 2 * each * workload.SPANS_PER_TRACE:,.0f} spans a second, beside "
        f"{len(queries)} queries: half of the traces were graded within "
        f"{statistics.median(delays):.1f} s of being sent, 95% within "
        f"{statistics.quantiles(delays, n=20)[-1]:.1f} s and all within {max(delays):.1f} s."
    )


def long_traces():
    print("| Tool calls a trace | Bytes a trace | Seconds for 100 MB |\n|---|---|---|")
    with _warm_server() as (_, timed):
        for rounds, count in ((1, 85), (10, 4), (100, 1)):
            rng, bodies = random.Random(rounds), []
            while sum(map(len, bodies)) < 2 * 10**8:
                starts = [time.time_ns()] * count
                bodies.append(workload.request(rng, starts, rounds=rounds))
            size = sum(map(len, bodies))
            seconds = timed(bodies, len(bodies) * count)
            print(
                f"| {2 * rounds} | {size / len(bodies) / count:,.0f} | {seconds / size * 1e8:.1f} |"
            )


def _trace_ids(body):
    spans = ExportTraceServiceRequest.FromString(body).resource_spans[0].scope_spans[0].spans
    return {span.trace_id.hex() for span in spans}
