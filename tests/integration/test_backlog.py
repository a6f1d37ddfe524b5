"""What happens when traces arrive faster than they are graded."""

import threading
import time

import pytest

from afterrun.client import connect
from afterrun.collector.otlp.decoding import from_json
from afterrun.pipeline import backlog, scheduler
from afterrun.project.settings import Project
from helpers import conversation, get_order, labelled, request, trace_id, update_address

RULE = {"called_before": {"first": "get_order", "then": "update_address"}}


@pytest.fixture
def clock(monkeypatch, project):
    """A clock that only the test moves, for a server that holds 8 traces in memory."""
    now = [time.time()]
    project.write("afterrun.yaml", {"live": [RULE]})
    monkeypatch.setattr(time, "time", lambda: now[0])
    monkeypatch.setattr(backlog, "MOST_IN_MEMORY", 8)
    monkeypatch.setattr(backlog, "_NEWEST_SESSIONS", 1)
    monkeypatch.setattr(scheduler, "_ROUNDS_AT_ONCE", 1)
    return now


def send(store, *spans):
    store.pipeline.scheduler._processor.records_a_round = 8
    assert store.pipeline.intake.from_exporter(from_json(request(*spans)).batch) == {}


def one_round(store):
    return store.pipeline.scheduler.keep_up(store.pipeline.backlog, threading.Event())


def verdicts(store):
    rows = store.database.rows("SELECT transcript_id, verdict FROM grade_history")
    return sorted((int(row["transcript_id"], 16), row["verdict"]) for row in rows)


def test_a_long_backlog_waits_on_disk_is_shown_and_is_graded_after_a_restart(project, clock):
    with connect(Project(project.root)) as store:
        for n in range(1, 31):
            send(store, *conversation(get_order(), trace=n))
        clock[0] += 200
        status = store.status()
        assert (status.waiting_traces, status.seconds_behind) == (30, 200)
        assert len(store.pipeline.backlog) == 8
        for _ in range(6):
            one_round(store)
            assert len(store.pipeline.backlog) <= 9
        assert 0 < store.status().waiting_traces < 30
    with connect(Project(project.root)) as store:
        assert verdicts(store) == [(n, "pass") for n in range(1, 31)]
        assert (store.status().waiting_traces, store.status().seconds_behind) == (0, 0)


def test_a_new_turn_goes_ahead_of_the_backlog_with_the_turn_that_it_needs(project, clock):
    with connect(Project(project.root)) as store:
        for n in range(1, 21):
            spans = conversation(get_order(), trace=n)
            send(store, *(labelled(spans, session__id="s") if n == 15 else spans))
        clock[0] += 100
        send(store, *labelled(conversation(update_address(), trace=21), session__id="s"))
        clock[0] += 2
        assert one_round(store)
        assert verdicts(store) == [(n, "pass") for n in (1, 2, 15, 21)]


def test_a_trace_on_disk_still_waits_for_its_root(project, clock):
    root, *rest = conversation(get_order(), update_address(), trace=9)
    with connect(Project(project.root)) as store:
        for n in range(1, 9):
            send(store, *conversation(get_order(), trace=n))
        send(store, *rest[2:4])
        for n in range(10, 20):
            send(store, *conversation(get_order(), trace=n))
        clock[0] += 100
        send(store, rest[4])
        clock[0] += 2
        for _ in range(15):
            one_round(store)
        assert store.pipeline.backlog.trace_ids() == [trace_id(9)]
        send(store, root, *rest[:2])
        clock[0] += 2
        one_round(store)
        assert verdicts(store) == [(n, "pass") for n in range(1, 20)]


def test_a_span_that_comes_while_its_trace_is_assembled_ahead_is_not_lost(
    project, clock, monkeypatch
):
    monkeypatch.setattr(scheduler, "_ROUNDS_AT_ONCE", 4)
    root, *rest = conversation(get_order(), update_address(), trace=3)
    with connect(Project(project.root)) as store:
        for n in (1, 2):
            send(store, *conversation(get_order(), trace=n))
        send(store, root, *rest[2:])
        clock[0] += 2
        save, late = store.pipeline.scheduler._transcripts.save, [rest[:2]]

        def save_as_more_arrives(*rows):
            while late:
                send(store, *late.pop())
            save(*rows)

        monkeypatch.setattr(store.pipeline.scheduler._transcripts, "save", save_as_more_arrives)
        one_round(store)
        assert len(store.database.rows("FROM transcripts")) == 3
        assert store.pipeline.backlog.trace_ids() == [trace_id(3)]
        clock[0] += 2
        one_round(store)
        assert store.database.rows("SELECT DISTINCT verdict FROM grades") == [{"verdict": "pass"}]
        assert not store.pipeline.backlog.trace_ids()


def test_ctrl_c_does_not_wait_for_a_round_that_has_not_begun(project, clock, monkeypatch):
    monkeypatch.setattr(scheduler, "_ROUNDS_AT_ONCE", 4)
    with connect(Project(project.root)) as store, monkeypatch.context() as patch:
        for n in (1, 2, 3, 4):
            send(store, *conversation(get_order(), trace=n))
        own, rounds, is_over = store.pipeline.scheduler, [], threading.Event()
        start = own._start

        def interrupt(*_):
            rounds[1].traces.add_done_callback(lambda _: is_over.set())
            raise KeyboardInterrupt

        patch.setattr(own, "_start", lambda *given: rounds.append(start(*given)) or rounds[-1])
        patch.setattr(own._processor, "assemble", lambda *_: is_over.wait(20))
        patch.setattr(own, "_save_round", interrupt)
        with pytest.raises(KeyboardInterrupt):
            own.finish_all()
        assert rounds[1].traces.cancelled()
    clock[0] += 2
    with connect(Project(project.root)) as store:
        assert verdicts(store) == [(n, "pass") for n in (1, 2, 3, 4)]
