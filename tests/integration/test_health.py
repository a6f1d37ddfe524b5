"""A server that cannot store says so, and recovers by itself."""

import json
import os
import resource

from helpers import conversation, eventually, request, span
from lakes import need_scale

NOTHING = b"othing is being stored"


def assert_says(server, cause):
    reply = server.request("/healthz")
    assert reply.status == 503 and NOTHING in reply.body and b"/" not in reply.body
    for path in ("/", "/transcripts", "/sql"):
        page = server.request(path).body
        assert page.count(NOTHING) == 1 and cause.encode() in page


def assert_recovers(server):
    eventually(lambda: server.request("/healthz").status == 200)
    assert NOTHING not in server.request("/").body
    server.send(request(*conversation(trace=2)))


def post(server, document):
    return server.request(
        "/v1/traces", json.dumps(document), Content_Type="application/json"
    ).status


def test_with_too_little_room_health_the_pages_and_status_say_so(project):
    project.write("afterrun.yaml", {"min_free_mb": 10**12})
    with project.serving() as server:
        assert_says(server, "min_free_mb")
        assert NOTHING.decode() in project.run("status").stdout
        project.write("afterrun.yaml", "")
        assert_recovers(server)


def test_writes_that_fail_count_even_if_the_disk_reports_room(project):
    """As under a quota. A limit on the size of the server's files stands in for one."""
    large = request(span(1, {"text": os.urandom(2**20).hex()}))
    with project.serving() as server:
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (2**19, limits[1]))
        assert post(server, large) == 503
        assert post(server, {}) == 200  # it stores nothing, and so proves nothing
        assert_says(server, "cannot write")
        assert NOTHING.decode() in project.json("status")["problems"][0]
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
        assert_recovers(server)
        assert server.sql("from internal.marks where name = 'write probe'") == []


def test_a_collector_whose_lake_is_gone_is_unhealthy_until_it_is_back(project):
    need_scale("deltalake")
    project.write("afterrun.yaml", {"lake": "lake"})
    lake, away = project.root / "lake", project.root / "away"
    with project.serving() as server:
        lake.rename(away)
        lake.write_text("in the way")
        assert post(server, request(*conversation())) == 503
        assert server.request("/healthz").status == 503
        lake.unlink()
        away.rename(lake)
        assert_recovers(server)
