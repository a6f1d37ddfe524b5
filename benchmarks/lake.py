"""Measures a lake on SeaweedFS with a Ray cluster of two nodes, all on this machine.

python -m benchmarks.lake
"""

import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil

from afterrun.store.lake.database import LakeDatabase
from benchmarks import served, workload
from benchmarks.namespace import restart_without_network
from tests.cluster import parts

REQUESTS = 400  # 204,000 spans
TRACES = REQUESTS * workload.TRACES_PER_REQUEST
SPANS = TRACES * workload.SPANS_PER_TRACE
COPIES = 29
_COPIED = {
    "arrivals": (["trace_id"], []),
    "transcripts": (["id", "session_id"], ["document", "input", "final_message"]),
    "messages": (["transcript_id"], ["content"]),
    "tool_calls": (["transcript_id"], ["arguments", "result"]),
    "grades": (["transcript_id"], []),
}


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def collect(collectors):
    """Send the workload, and return the spans a second and the collectors' CPU seconds."""
    bodies = list(workload.requests(REQUESTS, seconds=60))
    processes = [psutil.Process(one.process.pid) for one in collectors]
    before, ports = cpu_seconds(processes), [one.port for one in collectors]
    with ThreadPoolExecutor() as pool:
        seconds = timed(lambda: list(pool.map(workload.send, ports, [bodies[::2], bodies[1::2]])))
    return SPANS / seconds, cpu_seconds(processes) - before


def grade(folder, address, server):
    """Run `grade`, and return the spans a second, its own CPU seconds and the whole machine's."""

    def busy():
        return sum(psutil.cpu_times()[:3])

    expected, before = server.graded() + TRACES, busy()
    command = served.command("grade", "--ray", address)
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=2).pid, 0)
    seconds, machine = time.perf_counter() - began, busy() - before
    if status or server.graded() != expected:
        raise RuntimeError("not everything was graded")
    return SPANS / seconds, usage.ru_utime + usage.ru_stime, machine


def delay(folder, address, server):
    """Return the seconds from sending a request until it is graded, as the median of five."""
    command = served.command("grade", "--ray", address, "--watch")
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as watching:
        try:
            seconds = []
            for body in workload.requests(6, seed=time.time_ns(), seconds=1):
                expected, began = server.graded() + workload.TRACES_PER_REQUEST, time.time()
                workload.export(server.port, body)
                while server.graded() < expected:
                    time.sleep(0.5)
                seconds.append(time.time() - began)
            return sorted(seconds[1:])[2]  # the first waits for Ray's workers to start
        finally:
            watching.terminate()


def waits(folder, address, server, shown):
    """Return a table row with the times of grading, of reading one transcript and of trends."""
    show = timed(lambda: workload.call(server.port, f"/api/transcripts/{shown}"))
    trends = timed(lambda: server.sql("from grade_trends"))
    figures = [f"{seconds:.1f} s" for seconds in (delay(folder, address, server), show, trends)]
    return f"| {server.graded():,} | {' | '.join(figures)} |"


def multiply(lake):
    """Add copies of every trace under new ids, without its spans and its text."""
    for name, (ids, texts) in _COPIED.items():
        changed = [f"md5({one} || $1) AS {one}" for one in ids] + [f"'1' AS {t}" for t in texts]
        changed += ["(hash(key, $1) >> 8)::BIGINT AS key"] * (name == "arrivals")
        query = f"SELECT * REPLACE ({', '.join(changed)}) FROM own"
        with lake.cursor() as cursor:
            cursor.register("own", lake.tables[name].snapshot().to_table())
            copies = (cursor.sql(query, params=[str(n)]).to_arrow_table() for n in range(COPIES))
            lake.tables[name].append(copies)
    lake.compact()


def stored_bytes(lake):
    files = [table.snapshot() for table in lake.tables.values()]
    return sum(info.size for own in files for info in own.filesystem.get_file_info(own.files))


def main():
    restart_without_network()
    with ExitStack() as stack:
        home, s3, folder = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in "123")
        parts.stay_at_home(home)
        stack.enter_context(parts.s3_server(s3))
        address = stack.enter_context(parts.ray_cluster()).address
        os.environ.update(parts.S3_VARIABLES)
        served.write_project(folder, f"lake: {(url := f's3://{parts.BUCKET}/lake')}\n")
        collectors = [stack.enter_context(served.serving(folder)) for _ in range(2)]
        lake = LakeDatabase(url, home, None)
        rate, collecting = collect(collectors)
        grading_rate, driver, machine = grade(folder, address, collectors[0])
        million = 1e6 / SPANS
        print(
            f"Collected {rate:,.0f} spans a second, with {collecting * million:.0f} CPU seconds a "
            f"million.\nGraded {grading_rate:,.0f} a second, with {machine * million:.0f} CPU "
            f"seconds a million, {driver * million:.0f} of them the command's own.\n"
            f"{stored_bytes(lake) / SPANS:,.0f} bytes a span in all the tables.\n\n"
            "| Transcripts | From sending to grades | One transcript | `grade_trends` |\n"
            "|--:|--:|--:|--:|"
        )
        [shown] = collectors[0].sql("select max(id) as id from transcripts")
        print(waits(folder, address, collectors[0], shown["id"]), flush=True)
        multiply(lake)
        print(waits(folder, address, collectors[0], shown["id"]))


if __name__ == "__main__":
    main()
