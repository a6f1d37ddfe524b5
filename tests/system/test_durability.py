"""A 200 means on disk, whatever happens next."""

import ctypes
import http.client
import itertools
import json
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import duckdb
import psutil
import pytest

from afterrun.collector.otlp.decoding import from_json
from afterrun.errors import AfterrunError
from helpers import conversation, eventually, get_order, request, update_address

JSON = {"Content_Type": "application/json"}
SPANS_A_TRACE = len(conversation(get_order(), update_address()))


def traces(numbers, **more):
    calls = get_order("shipped"), update_address()
    return request(*(one for n in numbers for one in conversation(*calls, trace=n, **more)))


def test_twenty_kills_under_load_lose_and_double_nothing(support):
    chance, numbers, acknowledged = random.Random(1), itertools.count(1), set()
    unanswered = []

    def send_until_killed(server, flowing):
        while True:
            # As an exporter does, send again what got no answer.
            batch = unanswered.pop() if unanswered else [next(numbers) for _ in range(5)]
            try:
                status = server.request("/v1/traces", json.dumps(traces(batch)), **JSON).status
            except (OSError, http.client.HTTPException):
                unanswered.append(batch)
                return
            (acknowledged.update if status == 200 else unanswered.append)(batch)
            flowing.set()

    for _ in range(20):
        with support.serving() as server, ThreadPoolExecutor(3) as pool:
            flowing = threading.Event()
            senders = [pool.submit(send_until_killed, server, flowing) for _ in range(3)]
            flowing.wait(60)
            time.sleep(chance.uniform(0, 1.5))
            server.process.kill()
        assert [sender.result() for sender in senders] == [None] * 3

    with support.serving() as server:
        eventually(lambda: not support.json("status")["waiting_traces"], 300)
        for view, column, each in [
            ("spans", "trace_id", SPANS_A_TRACE),
            ("transcripts", "id", 1),
            ("tool_calls", "transcript_id", 2),
            ("grades where verdict in ('pass', 'fail')", "transcript_id", 3),
        ]:
            rows = server.sql(f"select {column} as id, count(*) as n from {view} group by all")
            assert {row["n"] for row in rows} == {each}
            assert acknowledged <= {int(row["id"], 16) for row in rows}
    assert len(acknowledged) >= 100


def test_overload_is_answered_with_503_and_passes(project):
    head = b"POST /v1/traces HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    probe = json.dumps(traces([1]))

    def refusal_beside_stalled_uploads():
        with ExitStack() as stalled:
            address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
            for _ in range(2):  # each stops just short of its end, holding half of the budget
                upload = stalled.enter_context(socket.create_connection(address))
                upload.sendall(head + b"Content-Length: %d\r\n\r\n" % (64 << 20))
                upload.sendall(b" " * ((64 << 20) - 70_000))
            time.sleep(1)  # a probe that overtakes an upload's last bytes takes its place
            assert server.request("/healthz").status == 200
            reply = server.request("/v1/traces", probe, **JSON)
            return reply.status != 200 and reply

    with project.serving() as server:
        reply = eventually(refusal_beside_stalled_uploads)
        assert (reply.status, reply.getheader("Retry-After")) == (503, "1")
        eventually(lambda: server.request("/v1/traces", probe, **JSON).status == 200)


def test_a_grader_that_is_stuck_and_then_dies_costs_one_grade(project):
    settings = {"live": ["wild", "tame", {"max_calls": 5}], "grader_timeout": 600}
    project.write("afterrun.yaml", settings)
    project.write(
        "evals/graders.py",
        """
        import afterrun, os, time
        @afterrun.grader
        def wild(episode):
            print("noise")
            if episode.input == "poison":
                open("stuck", "w").close()
                while os.path.exists("stuck"): time.sleep(0.05)
                os._exit(0)
            episode.transcript.messages.clear()
            return True
        @afterrun.grader
        def tame(episode): return len(episode.tool_calls) == 2
        """,
    )
    stuck = project.root / "stuck"
    with project.serving() as server:
        server.send(traces([2], text="poison"))
        eventually(stuck.exists)
        server.send(traces([1, 3]))  # Exporters are answered meanwhile.
        stuck.unlink()
        eventually(lambda: len(server.sql("from grades")) == 9)
        [broken] = server.sql("from grades where verdict <> 'pass'")
    assert (broken["grader"], int(broken["transcript_id"], 16)) == ("wild", 2)
    assert (broken["verdict"], broken["reason"]) == ("error", "the grader ended its own process")


def test_a_grader_that_hangs_costs_one_grade(project):
    # Only the call that never returns has the short limit, so a busy machine changes nothing.
    hanging = {"matches": "(a+)+$", "name": "wild", "only": {"model": "poison"}}
    project.write("afterrun.yaml", {"live": [hanging, {"max_calls": 5}], "grader_timeout": 0.5})
    with project.serving() as server:
        server.send(traces([2], answer="a" * 99 + "!", request__model="poison"))
        server.send(traces([1, 3]))
        eventually(lambda: len(server.sql("from grades")) == 4)
        [broken] = server.sql("from grades where verdict <> 'pass'")
    assert (broken["grader"], int(broken["transcript_id"], 16)) == ("wild", 2)
    assert broken["verdict"] == "error" and "ran for over 0.5 seconds" in broken["reason"]


def test_a_grader_that_always_dies_is_paused(project):
    project.write("afterrun.yaml", {"live": ["wild"]})
    project.write(
        "evals/graders.py", "import afterrun, os\n@afterrun.grader\ndef wild(e): os.abort()"
    )
    project.load(traces(range(1, 11)))
    query = "select count(*) filter (reason like 'not run%') as paused, count(*) as n from grades"
    assert project.sql(f"{query} where verdict = 'error'") == [{"paused": 7, "n": 10}]


@pytest.mark.parametrize("was_stored", [True, False])
def test_a_trace_is_graded_after_a_failed_commit_and_a_retry(store, monkeypatch, was_stored):
    """DuckDB can run out of memory on either side of the moment at which a commit takes effect."""
    writing, batch = store.database.writing, from_json(traces([1])).batch

    @contextmanager
    def failing():
        with writing() as tables:
            yield tables
            if not was_stored:
                raise duckdb.OutOfMemoryException("no memory")
        raise duckdb.OutOfMemoryException("no memory")

    with monkeypatch.context() as patch, pytest.raises(AfterrunError, match="no memory"):
        patch.setattr(store.database, "writing", failing)
        store.ingest(batch)
    store.pipeline.scheduler.process_due(time.time() + 5)
    store.ingest(batch)
    store.pipeline.scheduler.process_due(time.time() + 5)
    assert [row["grader"] for row in store.database.rows("FROM grades")] == ["kind"]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux")
def test_the_server_stops_on_a_signal_that_does_not_wake_its_main_thread(project):
    with project.serving() as server:
        server.sql("from transcripts")
        pid = server.process.pid
        others = [thread.id for thread in psutil.Process(pid).threads() if thread.id != pid]
        thread = next(one for one in others if _takes_signals(pid, one))
        assert ctypes.CDLL(None).tgkill(pid, thread, signal.SIGTERM) == 0
        assert server.process.wait(60) == 0


def _takes_signals(pid, thread):
    return "SigBlk:\t" + "0" * 16 in Path(f"/proc/{pid}/task/{thread}/status").read_text()


def test_exporters_are_answered_while_queries_hog_the_store(project):
    hogs = [
        "select list(range) from range(2000000000)",
        "select count(distinct range::varchar) from range(30000000)",
    ]
    with project.serving() as server, ThreadPoolExecutor(4) as pool:
        running = [
            pool.submit(server.request, "/api/sql", json.dumps({"query": q})) for q in hogs * 2
        ]
        sent = 0
        while not all(query.done() for query in running):
            reply = server.request("/v1/traces", json.dumps(traces([sent + 1])), **JSON)
            assert reply.status in (200, 503)
            sent += reply.status == 200
        assert b"more memory than it may have" in running[0].result().body
        assert sent and eventually(lambda: len(server.sql("from transcripts")) == sent)
