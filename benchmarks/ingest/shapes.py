"""Measures ingest of small requests, of a steady stream, of an overload and of long traces."""

import json
import random
import statistics
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks import production, served, workload
from benchmarks.ingest.watching import MB, watching_memory
from benchmarks.ingest.workloads import PRODUCTION, UNIFORM

_PAGES = ["/", "/transcripts", "/transcripts?verdict=fail"]
_SLOW_GRADER = """

@afterrun.grader
def slow(episode):
    import time

    time.sleep(0.005)
    return True
"""


@contextmanager
def _warm_server(kind=UNIFORM):
    """Yield a server that has already had some traffic, and a function that times more.

    The function sends request bodies, waits for their grades and returns the seconds taken.
    """
    with tempfile.TemporaryDirectory() as scratch:
        kind.write_project(Path(scratch))
        with served.serving(Path(scratch), kind.graders) as server:

            def timed(bodies, traces, senders=4):
                before, began = server.graded(), time.perf_counter()
                workload.send(server.port, bodies, senders)
                server.wait_for(before + traces)
                return time.perf_counter() - began

            first = kind.load(20, seed=0)
            timed(first.bodies, first.transcripts)
            yield server, timed


def small_requests(count=100):
    """Measure one trace a request from 64 senders, against as many spans in batches."""
    for kind in (PRODUCTION, UNIFORM):
        batched, single = kind.load(count, seed=2), kind.load(count, seed=3)
        bodies = _one_for_each_trace(single.bodies)
        with _warm_server(kind) as (_, timed):
            top = batched.spans / timed(batched.bodies, batched.transcripts)
            rate = single.spans / timed(bodies, single.transcripts, senders=64)
        print(
            f"{kind.name}, one trace a request from 64 senders: {rate:,.0f} spans a second, "
            f"{rate / top:.0%} of the {top:,.0f} in batches."
        )


def delay(seconds=40):
    """Measure the time from sending a turn's root span to its grades, at half of the top rate.

    Meanwhile someone loads one page after another, with a second between them.
    """
    with _warm_server(PRODUCTION) as (server, timed):
        burst = PRODUCTION.load(150, seed=2)
        pace = len(burst.bodies) / timed(burst.bodies, burst.transcripts) / 2
        load = PRODUCTION.load(int(seconds * pace), seed=3)
        roots, expected = list(map(_roots, load.bodies)), server.graded() + load.transcripts
        due, pages, stop = {}, [], threading.Event()

        def browse():
            while not stop.wait(1):
                pages.append(workload.call(server.port, _PAGES[len(pages) % len(_PAGES)])[0])

        with ThreadPoolExecutor(5) as pool:
            browsing, began, sent = pool.submit(browse), time.time(), []
            for number, body in enumerate(load.bodies):
                moment = began + number / pace
                time.sleep(max(0, moment - time.time()))
                due |= dict.fromkeys(roots[number], moment)
                sent.append(pool.submit(workload.export, server.port, body))
            server.wait_for(expected)
            stop.set()
        for future in [browsing, *sent]:
            future.result()
        graded = server.sql(
            "select transcript_id, epoch(max(graded_at)) as t from grades"
            " where grader <> 'thumbs' group by 1"
        )
    if set(pages) != {200}:
        raise RuntimeError(f"the pages answered {set(pages)}")
    delays = [row["t"] - due[one] for row in graded if (one := row["transcript_id"]) in due]
    print(
        f"At {pace * production.BATCH:,.0f} spans a second, beside {len(pages)} pages: half of the "
        f"turns were graded within {statistics.median(delays):.1f} s of their root span, 95% "
        f"within {statistics.quantiles(delays, n=20)[-1]:.1f} s and all within {max(delays):.1f} s."
    )


def overload(stretches=4, count=300):
    """Send traffic much faster than a slow grader takes it, and time a trace that follows."""
    print("| Spans sent | Traces waiting | Seconds behind | Peak memory | A new trace's grades |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        served.write_project(folder := Path(scratch))
        with (folder / "evals/graders.py").open("a") as file:
            file.write(_SLOW_GRADER)
        (folder / "afterrun.yaml").write_text("live: [slow]\n")
        with served.serving(folder, graders=1) as server:
            for number in range(1, stretches + 1):
                load = UNIFORM.load(count, seed=number)
                with watching_memory(server.process.pid) as sizes:
                    workload.send(server.port, load.bodies)
                    seconds = _until_graded(server, seed=-number - stretches)
                command = served.command("status", "--format", "json")
                status = json.loads(subprocess.check_output(command, cwd=folder))
                print(
                    f"| {number * load.spans:,} | {status['waiting_traces']:,} | "
                    f"{status['seconds_behind']:.0f} | {max(sizes) / MB:,.0f} MB | "
                    f"{seconds:.1f} s |",
                    flush=True,
                )


def _until_graded(server, seed):
    [body], began = workload.requests(1, traces_each=1, seed=seed), time.perf_counter()
    [trace_id] = _roots(body)
    workload.export(server.port, body)
    while not server.sql(f"select 1 from grades where transcript_id = '{trace_id}'"):
        time.sleep(0.2)
    return time.perf_counter() - began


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


def _roots(body):
    spans = ExportTraceServiceRequest.FromString(body).resource_spans[0].scope_spans[0].spans
    return {span.trace_id.hex() for span in spans if not span.parent_span_id}


def _one_for_each_trace(bodies):
    requests = {}
    for body in bodies:
        group = ExportTraceServiceRequest.FromString(body).resource_spans[0]
        for span in group.scope_spans[0].spans:
            if span.trace_id not in requests:
                own = requests[span.trace_id] = ExportTraceServiceRequest()
                own.resource_spans.add(resource=group.resource).scope_spans.add()
            requests[span.trace_id].resource_spans[0].scope_spans[0].spans.append(span)
    return [request.SerializeToString() for request in requests.values()]
