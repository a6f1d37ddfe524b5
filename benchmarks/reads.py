"""The CPU time of `show`, `promote`, search and the overview, as a store grows tenfold.

python -m benchmarks.reads [--keep FOLDER]
"""

import argparse
import random
import resource
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import fmean

import psutil
from rich.progress import track

from afterrun.client import connect
from afterrun.collector.otlp.decoding import from_protobuf
from afterrun.project.settings import Project
from afterrun.store.summaries import TrendQuery
from benchmarks import served, workload

REAL = 2500
COMMANDS, LOADS = 3, 10
HOUR = 3600 * 10**6
# Each store's transcripts, and the days that they cover. With none, they are shuffled in an hour.
STORES = {
    "300,000 spans in 30 days": (50_000, 30),
    "3 million in 300 days": (500_000, 300),
    "3 million in 30 days": (500_000, 30),
    "3 million in an hour, shuffled": (500_000, 0),
}
_ID = "md5($copy || {0}) AS {0}".format
_LATER = "started_at + to_microseconds($later) AS started_at"
_SHUFFLED = (
    f"make_timestamptz($first + (hash($copy || {{}}) % {HOUR})::BIGINT) AS started_at".format
)
_HARNESS = "harness || $release AS harness"
_DOCUMENT = """'{"id":"' || md5($copy || id) || document[40:] AS document"""
_SAVED_IN = "saved_in + $copy::BIGINT AS saved_in"
_CHANGES = {
    "transcripts": [_ID("id"), _LATER, _HARNESS, _DOCUMENT],
    "grades": [
        _ID("transcript_id"),
        _LATER,
        _HARNESS,
        "graded_ns + $later::BIGINT * 1000 AS graded_ns",
    ],
    "messages": [_ID("transcript_id")],
    "tool_calls": [_ID("transcript_id")],
}


def fill(folder, transcripts, days):
    """Grade a few thousand traces, and copy their rows under new ids and later times.

    The harness changes five days before the end, if there are so many. Raw spans are not copied.
    """
    served.write_project(folder)
    rng, gap = random.Random(1), (24 * days or 1) * HOUR // transcripts
    first = time.time_ns() // 1000 - gap * transcripts
    with connect(Project(folder)) as api:
        for done in range(0, REAL, 100):
            body = workload.request(
                rng, [(first + n * gap) * 1000 for n in range(done, done + 100)]
            )
            api.finish(api.ingest(from_protobuf(body).batch).trace_ids)
        with api.database.writing() as tables:
            for table in _CHANGES:
                tables.cursor.execute(f"CREATE TABLE memory.{table} AS FROM internal.{table}")
        for done in track(range(REAL, transcripts, REAL), "Copying transcripts"):
            release = "b" * (done * days > transcripts * (days - 5) > 0)
            values = {"copy": str(done), "later": done * gap, "release": release, "first": first}
            with api.database.writing() as tables:
                for table, changes in _CHANGES.items():
                    replaced = ", ".join([*changes, _SAVED_IN])
                    if not days:
                        key = "id" if table == "transcripts" else "transcript_id"
                        replaced = replaced.replace(_LATER, _SHUFFLED(key))
                    copies = f"SELECT * REPLACE ({replaced}) FROM memory.{table}"
                    used = {name: value for name, value in values.items() if f"${name}" in copies}
                    tables.cursor.execute(f"INSERT INTO internal.{table} {copies}", used)
        api.database.checkpoint()


def measure(folder):
    """Return the CPU seconds of each command with the server's part, and of each page."""
    with served.serving(folder) as server:
        process = psutil.Process(server.process.pid)
        [failure] = server.sql(
            "select id, input from transcripts where id = (select max_by(transcript_id, started_at)"
            " from grades where verdict = 'fail')"
        )

        def used():
            commands = resource.getrusage(resource.RUSAGE_CHILDREN)
            return sum(process.cpu_times()[:2]) + commands.ru_utime + commands.ru_stime

        def run(*words):
            command = served.command(*words, failure["id"][:12])
            subprocess.run(command, cwd=folder, check=True, capture_output=True)

        def load(address):
            status, body = workload.call(server.port, address)
            assert status == 200, body

        def once(work, *arguments):
            before = used()
            work(*arguments)
            return used() - before

        def seconds(work, *arguments):
            work(*arguments)
            return fmean(once(work, *arguments) for _ in range(COMMANDS if work is run else LOADS))

        def after_a_new_trace(address):
            graded = server.graded()
            workload.export(server.port, workload.request(random.Random(), [time.time_ns()]))
            server.wait_for(graded + 1)
            return once(load, address)

        rare = f"/transcripts?text={failure['input'].split()[0]}"
        with connect(Project(folder)) as api:
            return {
                "The overview, first load": once(load, "/"),
                "The list, first load": once(load, "/transcripts"),
                "The overview": seconds(load, "/"),
                "The list": seconds(load, "/transcripts"),
                "By verdict and tool": seconds(
                    load, "/transcripts?verdict=fail&tool=update_address"
                ),
                "By a common word": seconds(load, f"/transcripts?text={workload.WORDS[0]}"),
                "By a rare word": seconds(load, rare),
                "By a rare word, in the whole store": once(load, f"{rare}&reach=all"),
                "`show`": seconds(run, "show"),
                "`promote`": seconds(run, "promote", "--force"),
                "`failures`, in the server": seconds(api.failures, 3),
                "`trend`, in the server": seconds(api.trends, TrendQuery("day", 30)),
                "`status`, in the server": seconds(api.status),
                "The overview, after a new trace": fmean(map(after_a_new_trace, ["/"] * COMMANDS)),
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", type=Path, help="Keep the stores here, to measure them again.")
    options, columns = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for transcripts, days in STORES.values():
            folder = (options.keep or Path(scratch)) / f"{transcripts}-{days}"
            if not folder.exists():
                fill(folder, transcripts, days)
            columns.append(measure(folder))
    print(f"| CPU time | {' | '.join(STORES)} |\n|---|{'--:|' * len(STORES)}")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(f'{one[name] * 1000:,.0f} ms' for one in columns)} |")


if __name__ == "__main__":
    main()
