"""Of several `grade --watch`, one works and the others wait to take over."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from afterrun.project.settings import Project
from afterrun.workflows.grading import watch_lake
from helpers import Workspace, conversation, eventually, listening, moved_to, request, trace_id
from lakes import collect, need_scale


@pytest.fixture
def leases(tmp_path):
    need_scale("deltalake")
    from afterrun.store.lake.lease import Lease
    from afterrun.store.lake.location import LakeLocation

    return [Lease(LakeLocation(str(tmp_path)), "watch") for _ in range(4)]


def test_one_of_several_gets_the_lease_until_it_lets_go_or_goes_quiet(leases, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("afterrun.store.lake.lease.monotonic", lambda: now[0])

    def holders_after(seconds, some):
        now[0] += seconds
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda lease: lease.renew(), some))
        return [lease for lease in leases if lease.is_held]

    [first] = holders_after(0, leases)
    others = [lease for lease in leases if lease is not first]
    for _ in range(3):
        assert holders_after(14, [first]) == holders_after(0, others) == [first]
    assert holders_after(16, others) == []  # it gives up well before another takes over
    [second] = holders_after(16, others)
    assert holders_after(0, [first]) == [second]
    first.release()
    assert holders_after(0, [first]) == [second]
    second.release()
    assert holders_after(0, [first]) == [first]


def test_a_lease_is_held_during_its_work_and_freed_after_an_error_too(leases):
    one, other = leases[:2]

    def fail():
        other.renew()
        assert not other.is_held
        raise LookupError

    with pytest.raises(LookupError):
        one.hold_during(fail, threading.Event())
    other.renew()
    assert other.is_held


def test_a_second_watch_doubles_no_alert_and_no_grade_and_takes_over(tmp_path, monkeypatch, caplog):
    need_scale("deltalake")
    monkeypatch.setattr("afterrun.pipeline.background._ALERT_SECONDS", 0.5)
    spans = []
    for n in range(120):
        answer, age = ("No.", 0.1) if n >= 100 else ("Please.", 9 - n / 20)
        spans += moved_to(conversation(answer=answer, trace=n + 1), time.time() - age * 3600)

    def sent():
        posts = [ExportLogsServiceRequest.FromString(post.body) for post in backend.posts]
        groups = [group.scope_logs[0] for post in posts for group in post.resource_logs]
        return sorted(record.trace_id.hex() for group in groups for record in group.log_records)

    def accept(post):
        return 200, "", {}

    projects = [Workspace(tmp_path / name) for name in ("one", "other")]
    with listening(accept) as slack, listening(accept) as backend, ExitStack() as first:
        config = {"lake": str(tmp_path / "lake"), "live": [{"contains": "please"}]}
        config |= {"alerts": {"webhook": slack.url}, "send_grades": {"endpoint": backend.url}}
        for project in projects:
            project.write("afterrun.yaml", config)
        first.enter_context(watch_lake(Project(projects[0].root), None))
        with watch_lake(Project(projects[1].root), None):
            assert "waits to take over" in caplog.text
            collect(projects[0], request(*spans))
            eventually(lambda: slack.posts and len(sent()) >= 120, 300)
            first.close()
            collect(projects[0], request(*conversation(answer="Please.", trace=121)))
            eventually(lambda: trace_id(121) in sent(), 300)
    assert len(slack.posts) == 1 and sent() == [trace_id(n) for n in range(1, 122)]
    assert projects[0].sql("select count(*) as n from grade_history") == [{"n": 121}]
