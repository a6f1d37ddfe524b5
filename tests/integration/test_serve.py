"""The collector, fed by the stock exporters."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import ANY

import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from afterrun.client import connect
from afterrun.collector.otlp.decoding import from_json
from afterrun.project.settings import Project
from helpers import (
    RULE,
    conversation,
    eventually,
    export,
    get_order,
    request,
    span,
    tool_span,
    update_address,
)

FAILURE = conversation(get_order("shipped"), update_address())


def verdicts(server):
    return {row["grader"]: row["verdict"] for row in server.sql("from grades")}


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_a_stock_exporters_trace_is_stored_and_graded(support, transport):
    with support.serving() as server:
        exporter = (
            HttpExporter(f"{server.url}/v1/traces")
            if transport == "http"
            else GrpcExporter(server.grpc, insecure=True)
        )
        provider = TracerProvider(resource=Resource({"service.name": "shop"}))
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        tracer = provider.get_tracer("test")
        with tracer.start_as_current_span("turn", attributes={"user.id": "u1", "plan": "pro"}):
            for made in (get_order("shipped"), update_address()):
                attributes = tool_span(
                    made.name, json.dumps(made.arguments), made.result, made.name
                )
                tracer.start_span("tool", attributes=attributes).end()
        provider.shutdown()
        assert server.sql("select count(*) as n from spans") == [{"n": 3}], "stored when answered"
        found = eventually(lambda: verdicts(server))
        assert found == {"called_before": "pass", "max_calls": "pass", RULE: "fail"}
        assert server.sql("select service, user_id, attributes from transcripts") == [
            {"service": "shop", "user_id": "u1", "attributes": {"plan": "pro"}}
        ]


def test_every_command_gives_the_same_with_and_without_a_server(support):
    files, [trace] = export("shipped")
    commands = [
        ("import", *files),
        ("promote", trace, "--name", "t", "--force"),
        ("tools", "learn"),
        ("grade",),
        ("failures",),
        ("show", trace[:6]),
        ("trend",),
        ("label", "--next", 1),
        ("sql", "from transcripts where source = 'live'"),
    ]
    with support.serving() as server:
        assert server.request("/healthz").status == 200
        served = [support.json(*words) for words in commands]
        support.run("run", "-k", 1)
        assert server.sql("select status from trials") == [{"status": "pass"}]
        assert "no transcript" in support.error("show", "ffff")
    served[0]["new_records"] = 0
    served[4][0] |= {"fixed_by": "t", "fixed_at": ANY}
    assert [support.json(*words) for words in commands] == served
    assert served[4][0]["transcripts"] == [trace]


def test_commands_without_a_server_take_turns(support):
    support.load(request(*FAILURE))
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(support.sql, ["select count(*) as n from grades"] * 4)
        assert list(counts) == [[{"n": 3}]] * 4


def test_split_repeated_and_concurrent_batches_are_stored_once(support):
    with support.serving() as server, ThreadPoolExecutor(6) as pool:
        list(pool.map(server.send, [request(one, one) for one in FAILURE * 2]))
        eventually(lambda: verdicts(server).get(RULE) == "fail")
        assert server.sql("select count(*) as n from spans") == [{"n": len(FAILURE)}]
        assert len(server.sql("from transcripts")) == 1


def test_half_a_trace_is_listed_but_graded_only_once_its_root_comes(support):
    root, *children = FAILURE
    with support.serving() as server:
        server.send(request(*children[2:]))
        eventually(lambda: server.sql("from transcripts"))
        assert verdicts(server) == {}
        server.send(request(root, *children[:2]))
        assert eventually(lambda: verdicts(server))["called_before"] == "pass"
        assert server.sql("select complete from transcripts") == [{"complete": True}]


def test_a_trace_whose_root_never_comes_is_graded_after_a_minute(support):
    with support.serving() as server:
        server.send(request(*FAILURE[1:]))
    with connect(Project(support.root)) as service:
        service.pipeline.scheduler.process_due(time.time() + 2)
        assert service.counts() == {"transcripts": 1}
        service.pipeline.scheduler.process_due(time.time() + 61)
        assert service.counts() == {"transcripts": 1, "pass": 2, "fail": 1}


def test_what_a_killed_server_acknowledged_is_graded_by_the_next_command(support):
    with support.serving() as server:
        server.send(request(*FAILURE))
        server.process.kill()
    assert eventually(lambda: support.json("failures"))[0]["grader"] == RULE


def test_edits_apply_without_a_restart_and_a_broken_one_does_not_stop_grading(support):
    def graders_of(trace):
        server.send(request(*conversation(get_order(), trace=trace)))
        query = f"select grader from grades where transcript_id = '{trace:032x}'"
        return [row["grader"] for row in eventually(lambda: server.sql(query))]

    with support.serving() as server:
        support.write("afterrun.yaml", "live: [unchanged]")
        assert graders_of(1) == ["unchanged"]
        support.write("afterrun.yaml", "live: [unchang")
        assert graders_of(2) == ["unchanged"]
        assert "afterrun.yaml:1: not valid YAML" in support.error("grade")


def test_a_trial_that_exports_to_the_live_collector_is_not_live_traffic(support):
    with support.serving() as server:
        server.send(request(*FAILURE, resource={"afterrun.trial": "true"}))
        assert server.sql("from spans") == []


@pytest.mark.parametrize(("busy", "free"), [("--port", "--grpc-port"), ("--grpc-port", "--port")])
def test_a_busy_port_is_named_with_its_flag(project, busy, free):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        error = project.error("serve", busy, port, free, 0)
    assert f"port {port}: address already in use" in error and f"with {busy}." in error


def test_a_second_server_points_at_the_first(project):
    with project.serving() as server:
        assert server.url in project.error("serve", "--port", 0, "--grpc-port", 0)
        assert project.sql("select 1 as n") == [{"n": 1}]


def test_an_edit_to_a_graders_helper_counts_as_it_would_without_a_server(project):
    project.write("afterrun.yaml", {"live": ["short"]})
    code = (
        "import afterrun, limits\n@afterrun.grader\ndef short(e): return len(e.input) < limits.MOST"
    )
    project.write("evals/graders.py", code)
    project.write("limits.py", "MOST = 1000")
    project.load(request(*FAILURE))
    with project.serving():
        assert project.json("grade")["verdicts"]["pass"] == 1
        project.write("limits.py", "MOST = 1")
        assert project.json("grade")["verdicts"]["fail"] == 1


def test_a_huge_growing_trace_is_assembled_less_often(tmp_path):
    def send(*spans):
        service.ingest(from_json(request(*spans)).batch)

    def waiting_after(seconds):
        service.pipeline.scheduler.process_due(start + seconds)
        return service.status().waiting_traces

    with connect(Project(tmp_path)) as service:
        send(*map(span, range(1, 10_001)))
        start = time.time() + 100
        assert waiting_after(0) == 0
        send(span(10_001), span(1, trace=2))
        assert (waiting_after(5), waiting_after(11)) == (1, 0)
