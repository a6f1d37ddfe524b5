"""Measures a lake on SeaweedFS with a Ray cluster of two nodes, all on this machine.

    python -m benchmarks.lake

It counts CPU time and what is read from S3, because the parts share the machine's cores.
"""

import os
import random
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from pyarrow import fs

from afterrun.client import open_lake
from afterrun.project.settings import Project
from afterrun.scale.grading import RayWorkers
from afterrun.store.lake.files import write_file
from afterrun.workflows.grading import LakeGrader
from benchmarks import production, served, workload
from benchmarks.namespace import restart_without_network
from benchmarks.relay import counting_relay
from tests.cluster import parts

SIZES = 30_000, 3_000_000
REAL = 3000  # traces, of which the stored ones are copies
COPIES_A_FILE = 9
LISTED_FILES = 50_000
# The requests of each round: the most that two CPUs take at once, or a stream that is cut in two.
# Each traffic has the graders that it has in benchmarks.ingest. None stands for served.py's.
TRAFFIC = {
    "Short traces": (workload, [96], None),
    "Production": (production, [20, 20], production.GRADERS),
}
# served.py's graders read the outcome, and its rules lack some of this traffic's tools.
SMALL_LAKE_TRAFFIC = {"Production, learning from each trace": (production, [20], None)}

_TEXTS = {
    "arrivals": [],
    "spans": ["attributes"],
    "transcripts": ["document", "input", "final_message"],
    "messages": ["content"],
    "tool_calls": ["arguments", "result"],
    "grades": [],
}
_ONE_EACH = {"spans": "parent_span_id IS NULL", "messages": "seq = 0", "tool_calls": "seq = 0"}
_IDS = "trace_id", "transcript_id", "id", "session_id", "user_id"


@dataclass
class Cost:
    command: float = 0
    workers: float = 0
    files: int = 0
    bytes: int = 0

    @property
    def cpu(self):
        return self.command + self.workers

    def __str__(self):
        return f"{self.cpu:.2f} | {self.files:,} | {self.bytes / 1e6:,.1f} MB"


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:4]) for process in processes)


class Bench:
    def __init__(self, folder, server, relay, api, grader):
        self.api = api
        self.folder, self.server, self.relay, self.grader = folder, server, relay, grader
        self.lake, self.seeds = grader.lake, iter(range(2, 1000))

    def start(self):
        """Store the real traces, and have the workers import all that they need."""
        self.started = time.time()
        self.first = list(workload.requests(REAL // 75, traces_each=75, seconds=60))
        self.round(self.first, Cost())
        self.real, self.copies = {}, 0
        with self.lake.cursor() as cursor:
            for name in _TEXTS:
                query = f"FROM delta_{name} WHERE {_ONE_EACH.get(name, 'true')}"
                self.real[name] = cursor.sql(query).to_arrow_table()
        self.traffic(production, [2])
        self.lake.compact()

    @contextmanager
    def measuring(self, cost):
        def workers():
            tops = [p for p in psutil.Process().children(True) if p.name().startswith("ray::")]
            return cpu_seconds({one for top in tops for one in [top, *top.children(True)]})

        self.relay.take()
        before, began = workers(), time.process_time()
        yield
        cost.command += time.process_time() - began
        cost.workers += workers() - before
        files, size = self.relay.take()
        cost.files, cost.bytes = cost.files + files, cost.bytes + size

    def round(self, bodies, cost):
        """Send and grade these requests, and return the collector's CPU seconds."""
        collector = [psutil.Process(self.server.process.pid)]
        before = cpu_seconds(collector)
        workload.send(self.server.port, bodies)
        collecting = cpu_seconds(collector) - before
        with self.measuring(cost):
            self.grader.grade_new(lambda *_: None)
        return collecting

    def traffic(self, module, rounds):
        """Return the spans sent, the collector's CPU seconds, and the cost of grading."""
        bodies = list(module.requests(sum(rounds), seed=next(self.seeds)))
        parsed = map(ExportTraceServiceRequest.FromString, bodies)
        spans = sum(len(one.resource_spans[0].scope_spans[0].spans) for one in parsed)
        cost, collecting = Cost(), 0
        for count in rounds:
            collecting += self.round(bodies[:count], cost)
            del bodies[:count]
        if self.grader._spans.unprocessed():
            raise RuntimeError("not everything was graded")
        return spans, collecting, cost

    @contextmanager
    def grading_with(self, graders):
        """Use these graders, after a round that has the workers load them."""
        settings = (path := self.folder / "afterrun.yaml").read_text()
        if graders:
            path.write_text(f"lake: {self.lake.lake_url}\nlive: [{', '.join(graders)}]\n")
        self.traffic(production, [2])
        self.lake.update_indexes()
        yield
        path.write_text(settings)

    def send_grades(self):
        """Fetch a small round's grades, as `send_grades` does once it has caught up."""
        self.api.grades.since(sent := time.time_ns(), 500)
        self.traffic(workload, [2])
        with self.measuring(cost := Cost()):
            if len(self.api.grades.since(sent, 500)) != 500:
                raise RuntimeError("grades are missing")
        return cost

    def late_span(self):
        """Send another span of a trace that was graded long ago."""
        request = ExportTraceServiceRequest.FromString(self.first.pop())
        spans = request.resource_spans[0].scope_spans[0].spans
        del spans[1:]
        spans[0].parent_span_id, spans[0].span_id = spans[0].span_id, random.randbytes(8)
        spans[0].ClearField("attributes")
        self.round([request.SerializeToString()], cost := Cost())
        return cost

    def expire_oldest(self, copies):
        """Apply retention so that it deletes the oldest copies of the real traces."""
        self.copies -= copies
        days = (time.time() - self.started + (self.copies + 0.5) * 3600) / 86400
        with self.measuring(cost := Cost()):
            if self.api.expire(days) != copies * REAL:
                raise RuntimeError("retention deleted other traces")
        return cost

    def command(self, *words):
        self.relay.take()
        command = served.command(*words)
        with subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"{words} failed")
        return Cost(usage.ru_utime + usage.ru_stime, 0, *self.relay.take())

    def promote_with_rules(self, *words):
        """Promote with a rule for every tool, so that there is nothing to learn."""
        rules = (path := self.folder / "evals/tools.yaml").read_text()
        tools = {tool for _, own in self.api.tools_by_service() for tool in own}
        more = [f"  {tool}: {{touches: nothing}}\n" for tool in tools if f"{tool}:" not in rules]
        path.write_text(rules + "".join(more))
        try:
            return self.command(*words)
        finally:
            path.write_text(rules)

    def stored_bytes(self):
        tables = self.lake.tables.values()
        return sum(file.size for table in tables for file in table.snapshot().files.values())

    def fill(self, size):
        """Copy the real traces under new ids, with one span, message and call each and no text.

        Each copy is an hour older than the one before. The files are left as compaction leaves
        them, with an index.
        """
        stored = sum(
            file.rows for file in self.lake.tables["transcripts"].snapshot().files.values()
        )
        numbers = range(self.copies + 1, self.copies + 1 + round((size - stored) / REAL))
        self.copies += len(numbers)
        for name, rows in self.real.items():
            table, has = self.lake.tables[name], rows.column_names
            changed = [f"md5({one} || n) AS {one}" for one in _IDS if one in has]
            changed += [f"'1' AS {text}" for text in _TEXTS[name]]
            changed += ["(hash(key, n) >> 8)::BIGINT AS key"] * (name == "arrivals")
            changed += ["batch - n * 3_600_000_000_000 AS batch"] * ("batch" in has)
            changed += ["happened_at - n * 3600 AS happened_at"] * (name == "arrivals")
            changed += ["started_at - to_hours(n) AS started_at"] * ("started_at" in has)
            changed += ["(started_at - to_hours(n))::DATE AS day"] * ("day" in has)
            query = f"SELECT own.* REPLACE ({', '.join(changed)}) FROM own, range(?, ?) AS t(n)"
            added = []
            with self.lake.cursor() as cursor:
                cursor.register("own", rows)
                for first in numbers[::COPIES_A_FILE]:
                    ends = [first, min(first + COPIES_A_FILE, numbers.stop)]
                    copies = cursor.sql(f"{query} ORDER BY n", params=ends).to_arrow_table()
                    copies = copies.cast(table.layout.schema)
                    added += (
                        write_file(self.lake.location, table.layout, None, [copies], "settled")
                        if name == "arrivals"
                        else table.write(copies)
                    )
            table.append(added)
        self.lake.update_indexes()


def measure(bench, size):
    """Fill the lake to this many transcripts, and print a row for each kind of work."""

    def report(name, cost):
        print(f"| {name} | {size:,} | {cost} | {cost.command / cost.cpu:.1%} |", flush=True)

    bench.fill(size)
    shown = bench.real["transcripts"]["id"][0].as_py()
    report("`show`", bench.command("show", shown[:12]))
    words = "promote", shown, "--unchanged", "--dry-run"
    report("`promote`", bench.promote_with_rules(*words))
    report("`promote`, learning rules", bench.command(*words))
    report("The first small round", bench.traffic(workload, [2])[2])
    report("A small round", bench.traffic(workload, [2])[2])
    report("`send_grades`", bench.send_grades())
    report("A late span", bench.late_span())
    report(f"Retention of {REAL:,} traces", bench.expire_oldest(1))
    traffic = TRAFFIC | SMALL_LAKE_TRAFFIC if size == SIZES[0] else TRAFFIC
    for name, (module, rounds, graders) in traffic.items():
        with bench.grading_with(graders):
            before = bench.stored_bytes()
            spans, collecting, cost = bench.traffic(module, rounds)
        report(name, cost)
        if size == SIZES[0]:  # In the larger lake, it would merge the copies too.
            with bench.measuring(compacting := Cost()):
                bench.lake.compact()
            million = 1e6 / spans
            print(
                f"  {spans:,} spans, of {(bench.stored_bytes() - before) / spans:,.0f} bytes each. "
                f"CPU seconds a million: {collecting * million:,.0f} collecting, "
                f"{cost.workers * million:,.0f} grading, {compacting.workers * million:,.0f} "
                f"compacting, {(cost.command + compacting.command) * million:,.0f} in the command."
            )


def measure_growth(bench):
    """Print the costs that an estimate for a far larger lake needs."""
    cost = bench.expire_oldest(20)
    print(
        f"Retention of {20 * REAL:,} traces: {cost.command:.1f} s in the command, {cost.cpu:.1f} s"
    )
    index = bench.lake.location.files_of("index").get_file_info(fs.FileSelector("", recursive=True))
    print(f"The index: {sum(file.size or 0 for file in index) / SIZES[-1]:.0f} bytes a transcript")
    # These files are only listed, so nothing can be read after this.
    table = bench.lake.tables["spans"]
    [one] = table.write(bench.real["spans"][:1])
    table.append([replace(one, path=f"{one.path}{n}") for n in range(LISTED_FILES)])
    table.snapshot()
    table.append([one])
    with bench.measuring(cost := Cost()):
        table.snapshot()
    print(f"Listing {LISTED_FILES:,} files after a commit: {cost.command:.2f} s")


def main():
    restart_without_network()
    with ExitStack() as stack:
        home, s3, folder = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in "123")
        parts.stay_at_home(home)
        relay = stack.enter_context(counting_relay(parts.S3_VARIABLES["AWS_ENDPOINT_URL"]))
        stack.enter_context(parts.s3_server(s3))
        address = stack.enter_context(parts.ray_cluster()).address
        os.environ.update(parts.S3_VARIABLES)
        served.write_project(folder, f"lake: {(url := f's3://{parts.BUCKET}/lake')}\n")
        server = stack.enter_context(served.serving(folder))
        os.environ["AWS_ENDPOINT_URL"] = relay.url
        api, lake = stack.enter_context(open_lake(project := Project(folder)))
        workers = RayWorkers(address, project, url, api.setup.current(), threading.Event())
        stack.enter_context(closing(workers))
        (bench := Bench(folder, server, relay, api, LakeGrader(api, lake, workers))).start()
        print("| Work | Stored | CPU seconds | Files read | Read | The command's share |")
        for size in SIZES:
            measure(bench, size)
        measure_growth(bench)


if __name__ == "__main__":
    main()
