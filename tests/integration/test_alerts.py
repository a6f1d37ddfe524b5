"""Alerts, and grades that are sent on."""

import json
import logging
import random
import re
import runpy
import socket
import threading
import time

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from afterrun.pipeline.notifications import Forwarder, NotDelivered, check_for_drops
from afterrun.project.settings import Alerts, Forwarding
from afterrun.stats.trends import HourlyCounts, detect_incident
from helpers import ROOT, conversation, eventually, listening, moved_to, request, take, trace_id

SIMULATION = runpy.run_path(str(ROOT / "benchmarks/alerts.py"))
KIND = [{"contains": "please", "name": "kind"}]


def test_a_month_of_wander_gives_no_alert():
    assert SIMULATION["false_alerts"](random.Random(0), 720) == 0


def test_a_fall_is_caught_within_six_hours_nine_times_in_ten():
    chance = random.Random(0)
    assert sum(bool(SIMULATION["hours_to_catch"](chance, 168)) for _ in range(50)) >= 45


def test_each_incident_is_told_once_however_long_it_lasts():
    rates = [0.95] * 48 + [0.8] * 48 + [0.95] * 24 + [0.8] * 200
    for seed in range(3):
        first, second = SIMULATION["alerts"](random.Random(seed), rates)
        assert 48 < first < 54 and 120 < second < 126


def test_a_good_burst_from_before_an_incident_does_not_end_it():
    hours = HourlyCounts([3] * 20 + [600] * 3, [1] * 20 + [30] * 3)
    incident = detect_incident(hours, 0, [])
    assert incident.rate == pytest.approx(2 / 3)
    assert detect_incident(hours, 60, [incident]) is None


def test_an_hour_with_one_failed_trace_does_not_hide_a_drop():
    assert (
        detect_incident(HourlyCounts([30] * 12 + [1], [15] * 3 + [1, 2] * 4 + [1, 1]), 0, []).rate
        == 0.5
    )


def test_a_drop_is_posted_once_with_links_and_no_customer_text(project):
    spans = []
    for n in range(360):
        age, is_bad = 12 - n / 30, n % 2 if n >= 270 else n % 20 == 0
        more = {
            "request__model": "tiny <!channel>" if n >= 270 else "small",
            "text": "I am Zebulon",
        }
        trace = conversation(answer="No, Zebulon." if is_bad else "Please.", trace=n + 1, **more)
        spans += moved_to(trace, time.time() - age * 3600)
    statuses = [500]
    with listening(lambda post: (statuses.pop() if statuses else 200, "ok", {})) as slack:
        project.write("afterrun.yaml", {"live": KIND})
        project.load(request(*spans))
        webhook = {"AFTERRUN_WEBHOOK": f"{slack.url}/secret"}
        with project.serving(env=webhook) as server:
            eventually(lambda: len(slack.posts) == 2)
            text = json.loads(slack.posts[1].body)["text"]
            link = text.partition("Failures: <")[2].partition("|")[0]
            assert link == f"{server.url}/transcripts/{trace_id(360)}"
            assert b"No, Zebulon." in server.request(link.removeprefix(server.url)).body
        with project.serving(env=webhook):  # it checks at once, and stopping waits for that
            project.run("status")
    assert len(slack.posts) == 2 and slack.posts[0].body == slack.posts[1].body
    assert re.match(r"Afterrun: `kind` \(outcome\) in `shop` passed (49|5\d)% of 8\d runs", text)
    assert "model (small to tiny &lt;!channel&gt;)" in text and "Zebulon" not in text


@pytest.mark.parametrize("pause_hours", [0, 20])
def test_a_steep_drop_names_the_release_of_minutes_ago(store, pause_hours):
    now, spans = 1_780_012_800, []
    ages = [pause_hours + 8 - n / 20 for n in range(100)] + [3 - n / 25 for n in range(72)]
    for n, age in enumerate(ages + [0.1] * 20, 1):
        answer, model = ("No.", "tiny") if age == 0.1 else ("Please.", "small")
        trace = conversation(answer=answer, trace=n, request__model=model)
        spans += moved_to(trace, now - age * 3600 + 1)
    take(store, request(*spans))
    with listening(lambda post: (200, "ok", {})) as slack:
        check_for_drops(store.database, Alerts(webhook=slack.url), "", now)
    [post] = slack.posts
    assert b"to 2026-05-29 00:00 UTC" in post.body and b"model (small to tiny)" in post.body


def test_grades_are_sent_on_as_evaluation_events_and_do_not_come_back(project):
    statuses = [503]
    with listening(lambda post: (statuses.pop() if statuses else 200, "", {})) as backend:
        project.write("afterrun.yaml", {"live": KIND, "send_grades": {"endpoint": backend.url}})
        with project.serving(env={"AFTERRUN_GRADES_HEADERS": "x-key=a%20b"}) as server:
            server.send(request(*conversation(answer="No, Zebulon.")))
            eventually(lambda: len(backend.posts) == 2)
            server.send(backend.posts[1].body, "/v1/logs")
            project.run("grade")
            server.send(request(*conversation(answer="Please.", trace=2)))
            eventually(lambda: len(backend.posts) == 3)
            assert len(server.sql("from grades")) == 2
    assert (backend.posts[1].path, backend.posts[1].headers["x-key"]) == ("/v1/logs", "a b")
    sent = [ExportLogsServiceRequest.FromString(post.body) for post in backend.posts[1:]]
    [failed], [passed] = (one.resource_logs[0].scope_logs[0].log_records for one in sent)
    values = {pair.key: pair.value.string_value for pair in failed.attributes}
    assert (failed.event_name, failed.span_id.hex()) == ("gen_ai.evaluation.result", f"{1:016x}")
    assert (values["gen_ai.evaluation.name"], values["gen_ai.evaluation.score.label"]) == (
        "kind",
        "fail",
    )
    assert [failed.trace_id.hex(), passed.trace_id.hex()] == [trace_id(1), trace_id(2)]
    assert b"Zebulon" not in backend.posts[1].body


@pytest.fixture
def refusal(store, caplog):
    """Sends one grade on to an address with a secret path, and returns why that failed."""
    forwarder = Forwarder(store.database, store.grades)
    take(store, request(*conversation()))
    caplog.set_level(logging.INFO)

    def refusal(url):
        with pytest.raises(NotDelivered) as raised:
            forwarder.send(Forwarding.model_construct(endpoint=f"{url}/secret"))
        assert "secret" not in f"{raised.value} {caplog.text}"
        return raised.value

    return refusal


@pytest.mark.parametrize("status", [302, 307, 429])
def test_a_redirect_or_a_refusal_is_no_delivery(refusal, status):
    with listening(lambda _: (status, "", {"Location": "/other", "Retry-After": "7"})) as backend:
        problem = refusal(backend.url)
    assert (str(problem), problem.retry_after) == (f"127.0.0.1 answered {status}", 7)
    assert len(backend.posts) == 1


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (None, "no answer from 127.0.0.1: timed out"),
        (b"", "no answer from 127.0.0.1"),
        (b"220 mail server\r\n\r\n", "its answer is not HTTP"),
    ],
)
def test_an_address_that_does_not_answer_in_http_is_reported(refusal, monkeypatch, reply, cause):
    def answer():
        with listener.accept()[0] as connection:
            connection.sendall(reply)
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(65536):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        if reply is None:
            monkeypatch.setattr("afterrun.pipeline.notifications._TIMEOUT_SECONDS", 0.1)
        else:
            threading.Thread(target=answer, daemon=True).start()
        assert cause in str(refusal(f"http://127.0.0.1:{listener.getsockname()[1]}"))


def test_a_header_that_cannot_be_sent_is_not_quoted(refusal, monkeypatch):
    monkeypatch.setenv("AFTERRUN_GRADES_HEADERS", "x-key=secret%0Aline")
    with listening(lambda _: (200, "", {})) as backend:
        assert "is not HTTP" in str(refusal(backend.url))
