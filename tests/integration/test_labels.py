"""Labels, feedback and calibration."""

import csv
import io
import json
import os
import pty
import subprocess
import sys
import time

import pytest
from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import SimpleLogRecordProcessor
from opentelemetry.trace import NonRecordingSpan, SpanContext, set_span_in_context

from afterrun.api.labels import Label
from afterrun.pipeline import processor
from helpers import (
    chat_log,
    conversation,
    event,
    eventually,
    key_values,
    log,
    log_request,
    moved_to,
    request,
    span,
    take,
    trace_id,
)


@pytest.fixture
def graded(project):
    """`kind` passes c0 to c79, and fails c80 to c99."""
    project.write("afterrun.yaml", {"live": [{"contains": "please", "name": "kind"}]})
    project.run("import", project.write("log.jsonl", chat_log(*["Please."] * 80, *["No."] * 20)))
    return project


def labels(project):
    rows = project.sql("from grades where grader like 'label%' order by transcript_id")
    return [(row["transcript_id"], row["grader"], row["verdict"], row["reason"]) for row in rows]


def test_a_label_is_a_grade_that_outlasts_regrading_and_can_be_corrected(graded):
    graded.run("label", "c1", "fail", "--grader", "kind")
    graded.run("label", "c1", "PASS", "--grader", "kind", "--note", "on second thought")
    graded.run("grade")
    assert labels(graded) == [("c1", "label:kind", "pass", "on second thought")]
    assert "Did you mean kind?" in graded.error("label", "c1", "pass", "--grader", "knd")
    assert "not a verdict" in graded.error("label", "c1", "meh")
    assert "several ids" in graded.error("label", "c", "pass")


CLEAN = 'id,verdict,note\nc1,pass,"é, sim"\nc2,fail,\nc3,,\n'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("cp1252"),
        'Note\tTranscript ID\tLabel\n"é, sim"\tc1\tTRUE\n\tc2\t0\n'.encode("utf-16"),
        "Labels, March\n\n ID ; Verdict ; Note\n;;\n C1 ;Yes;é, sim\n\nc2;Failed\n".encode(),
    ],
)
def test_a_csv_is_read_as_people_save_it(graded, content):
    graded.run("label", "--csv", graded.write("labels.csv", content))
    assert labels(graded) == [
        ("c1", "label", "pass", "é, sim"),
        ("c2", "label", "fail", "labelled fail"),
    ]


def test_a_bad_row_is_named_and_the_others_are_kept(graded):
    text = "id,verdict\nc1,pass\nc2,meh\nzz,pass\n1.2E+11,pass\nc3,pass\nc3,fail\n"
    problems = graded.run("label", "--csv", graded.write("l.csv", text), status=2).stderr
    for part in ("l.csv:3: 'meh'", "l.csv:4: no transcript", "ids as text", "l.csv:7: c3 is"):
        assert part in problems
    assert [label[0] for label in labels(graded)] == ["c1"]
    assert "no header" in graded.error("label", "--csv", graded.write("l.csv", "c1,pass\n"))


def test_calibration_matches_the_textbook(graded):
    truth = {n: n < 36 for n in range(40)} | {n: n < 82 for n in range(80, 90)}
    rows = "".join(f"c{n},{passed}\n" for n, passed in truth.items())
    graded.run("label", "--grader", "kind", "--csv", graded.write("l.csv", f"id,verdict\n{rows}"))
    found = graded.json("calibrate", "kind")
    figures = {name: v["value"] for name, v in found.items() if isinstance(v, dict) and "low" in v}
    by_chance = 0.8 * 0.76 + 0.2 * 0.24
    assert figures == pytest.approx(
        {
            "agreement": 0.88,
            "kappa": (0.88 - by_chance) / (1 - by_chance),
            "true_positive_rate": 36 / 38,
            "true_negative_rate": 8 / 12,
            "live_pass_rate": 0.8,
            "corrected_pass_rate": (0.8 + 8 / 12 - 1) / (36 / 38 + 8 / 12 - 1),
        }
    )
    assert [round(found["agreement"][end], 3) for end in ("low", "high")] == [0.762, 0.944]
    assert {one["transcript"] for one in found["disagreements"]} == {
        *("c36", "c37", "c38", "c39", "c80", "c81")
    }
    assert "6 disagreements" in graded.run("calibrate", "kind").stdout


def test_offers_balance_the_verdicts_and_calibration_weights_them_back(graded):
    assert "afterrun label --grader kind" in graded.error("calibrate", "kind")
    sheet = graded.run("label", "--grader", "kind", "--next", 20, "--format", "csv").stdout
    rows = list(csv.DictReader(io.StringIO(sheet)))
    assert sum(row["answer"] == "No." for row in rows) == 10
    wrongly_failed = [row["id"] for row in rows if row["answer"] == "No."][:5]
    for row in rows:
        row["verdict"] = "pass" if row["answer"] != "No." or row["id"] in wrongly_failed else "fail"
    filled = "\n".join(",".join(row) for row in [rows[0], *(row.values() for row in rows)])
    graded.run("label", "--csv", graded.write("l.csv", filled))
    found = graded.json("calibrate", "kind")
    assert found["weighted"] and found["corrected_pass_rate"]["value"] == pytest.approx(0.9)
    assert found["true_positive_rate"]["value"] == pytest.approx(8 / 9)

    more = graded.json("label", "--grader", "kind", "--next", 6)
    assert not {row["id"] for row in more} & {row["id"] for row in rows}
    assert sum(row["answer"] == "No." for row in more) > 3, "where the grader is least sure"


def test_on_a_terminal_it_asks_without_showing_the_grade(graded):
    ours, theirs = pty.openpty()
    os.write(ours, b"p\ns\nf\nq\n")
    command = [sys.executable, "-m", "afterrun", "label", "--grader", "kind"]
    done = subprocess.run(command, cwd=graded.root, stdin=theirs, capture_output=True, text=True)
    assert "Recorded 2 labels." in done.stdout and "the answer" not in done.stdout
    assert sorted(label[2] for label in labels(graded)) == ["fail", "pass"]


def answers(*texts):
    return request(*(s for n, t in enumerate(texts, 1) for s in conversation(answer=t, trace=n)))


def label_truly(store, ids, grader, good_up_to):
    store.label(
        [Label(one, "fail" if int(one, 16) > good_up_to else "pass", grader) for one in ids]
    )


def test_labels_that_were_picked_from_failures_can_be_weighted_too(store):
    take(store, answers(*["Please."] * 90, *["No."] * 10))
    label_truly(store, map(trace_id, range(81, 101)), "kind", good_up_to=95)
    assert store.calibrate("kind", None).lopsided
    found = store.calibrate("kind", None, by_verdict=True)
    assert found.corrected_pass_rate.value == pytest.approx(0.95)
    assert found.true_positive_rate.value == pytest.approx(90 / 95)


def test_offers_stay_unbiased_after_the_grader_is_edited(project, store):
    take(store, answers(*["Please."] * 80, *["Thanks."] * 10, *["No."] * 10))
    label_truly(store, store.next_to_label("kind", 40), "kind", good_up_to=80)
    project.write("afterrun.yaml", {"live": [{"not_contains": "no", "name": "kind"}]})
    store.finish(store.trace_ids(), again=True)
    found = store.calibrate("kind", None)
    assert (found.live_pass_rate.value, found.corrected_pass_rate.value) == pytest.approx(
        (0.9, 0.8)
    )


def test_offers_of_whole_runs_are_weighted_by_what_picked_them(project, store):
    live = [{"contains": "please", "name": "kind"}, {"not_contains": "no", "name": "lax"}]
    project.write("afterrun.yaml", {"live": live})
    take(store, answers(*["Please."] * 80, *["Thanks."] * 10, *["No."] * 10))
    label_truly(store, store.next_to_label(None, 40), None, good_up_to=80)
    assert store.calibrate("lax", None).corrected_pass_rate.value == pytest.approx(0.8)
    assert not store.calibrate("lax", "kind").weighted


def test_only_what_todays_version_graded_is_offered(project, store):
    take(store, answers("Please.", "No."))
    project.write("afterrun.yaml", {"live": [{"not_contains": "no", "name": "kind"}]})
    take(store, request(*conversation(trace=3)))
    assert store.next_to_label("kind", 5) == [trace_id(3)]


def evaluation(name, **fields):
    named = {"name": name} | {key.replace("_", "."): value for key, value in fields.items()}
    return {f"gen_ai.evaluation.{key}": value for key, value in named.items()}


def test_evaluation_events_become_grades_whichever_comes_first(project):
    project.write("afterrun.yaml", "live: [no_loops]\nfeedback: {toxicity: {at_most: 0.2}}")
    events = [
        evaluation("thumbs", score_label="Thumbs up"),
        evaluation("thumbs", score_label="thumbs_down", explanation="wrong street"),
        evaluation("stars", score_value=1.0),
        evaluation("toxicity", score_value=0.9),
        evaluation("no_loops", score_label="fail"),
        evaluation("label", score_label="pass"),
        evaluation("relevance") | {"error.type": "timeout"},
    ]
    logs = [log("gen_ai.evaluation.result", one, at=n, trace=1) for n, one in enumerate(events, 1)]
    by_response = evaluation("copied", score_label="yes") | {"gen_ai.response.id": "resp-1"}
    annotation = {f"annotations.0.annotation.{k}": v for k, v in [("name", "qa"), ("label", "bad")]}
    link = [{"traceId": trace_id(1), "spanId": f"{1:016x}"}]
    project.load(log_request(*logs, log("gen_ai.evaluation.result", by_response)))
    project.load(request(*conversation(response__id="resp-1")))
    project.load(request(span(1, annotation, trace=2, links=link)))

    for _ in range(2):
        rows = project.sql("from grades")
        assert {row["grader"]: (row["verdict"], row["score"]) for row in rows} == {
            "no_loops": ("pass", 1),
            "thumbs": ("fail", 0),
            "stars": ("unknown", 1),
            "toxicity": ("fail", 0.9),
            "feedback:no_loops": ("fail", 0),
            "feedback:label": ("pass", 1),
            "relevance": ("error", None),
            "copied": ("pass", 1),
            "qa": ("fail", 0),
        }
        assert len(rows) == 9 and "wrong street" in project.run("failures").stdout
        project.run("grade")
    assert project.json("calibrate", "no_loops", "--against", "thumbs")["agreement"]["value"] == 0


def thumbs(word, trace=1, at=1, **more):
    attributes = evaluation("thumbs", score_label=word) | more
    return log("gen_ai.evaluation.result", attributes, trace=trace, at=at)


def verdicts(store, view="grades"):
    return sorted((row["grader"], row["verdict"]) for row in store.database.rows(f"from {view}"))


def test_feedback_changes_neither_the_transcript_nor_its_grades(project, store):
    take(store, answers("Please."))
    before = store.find(trace_id(1)).transcript
    project.write("afterrun.yaml", {"live": [{"contains": "no", "name": "kind"}]})
    take(store, log_request(thumbs("down", **{"user.id": "reviewer", "session.id": "audit"})))
    assert verdicts(store) == [("kind", "pass"), ("thumbs", "fail")]

    note = {"annotations.0.annotation.name": "qa", "annotations.0.annotation.label": "bad"}
    spans = conversation(answer="Please.", trace=2)
    spans[0]["attributes"] += key_values(note)
    spans[0]["events"] = [event("gen_ai.evaluation.result", **{"user.id": "reviewer"})]
    take(store, request(span(9, note, at=3_600_000), *spans))
    assert store.find(trace_id(1)).transcript == before
    other = store.find(trace_id(2)).transcript
    assert (other.attributes, other.user_id) == ({}, None)
    assert verdicts(store).count(("qa", "fail")) == 2


@pytest.mark.parametrize("time_ns", ["0", "1790000000001000000"])
def test_of_feedback_with_the_same_time_or_none_the_last_to_arrive_counts(store, time_ns):
    take(store, answers("Please."), log_request(thumbs("up")))
    take(store, log_request(thumbs("down") | {"timeUnixNano": time_ns}))
    assert ("thumbs", "fail") in verdicts(store)


def test_odd_values_give_unknown_and_an_empty_link_means_the_own_trace(store):
    scores = ["NaN", "1e999", 1e308, "9" * 400, [1], {"a": 1}]
    odd = [evaluation(n, score_value=score) for n, score in enumerate(scores)]
    logs = [log("gen_ai.evaluation.result", one, trace=1) for one in odd]
    note = {"evaluations.0.evaluation.name": "qa", "evaluations.0.evaluation.label": "bad"}
    carrier = span(9, note, links=[{"traceId": trace_id(0)}])
    take(store, log_request(*logs), request(*conversation(answer="Please."), carrier))
    unknown = [(str(n), "unknown") for n in range(len(scores))]
    assert verdicts(store) == [*unknown, ("kind", "pass"), ("qa", "fail")]


def test_feedback_that_breaks_its_reader_costs_nothing_else(store, monkeypatch):
    read = processor.feedback_in
    monkeypatch.setattr(
        processor,
        "feedback_in",
        lambda key, *rest: 1 / 0 if key == trace_id(1) else read(key, *rest),
    )
    take(store, answers("Please.", "Please.") | log_request(thumbs("up"), thumbs("down", 2)))
    assert verdicts(store) == [("kind", "pass"), ("kind", "pass"), ("thumbs", "fail")]


def test_a_new_grader_takes_its_name_from_feedback(project, store):
    take(store, answers("Please."), log_request(thumbs("down")))
    project.write("afterrun.yaml", {"live": [{"contains": "please", "name": "thumbs"}]})
    store.finish(store.trace_ids(), again=True)
    assert verdicts(store) == [("feedback:thumbs", "fail"), ("thumbs", "pass")]


def test_forgetting_who_gave_feedback_takes_it_from_the_grades(store):
    by = {"gen_ai.response.id": "resp-1", "user.id": "ana"}
    take(store, request(*conversation(answer="Please.", response__id="resp-1")))
    take(store, *(log_request(thumbs(word, None, **by)) for word in ("up", "down")))
    assert len(verdicts(store, "grade_history")) == 3
    store.forget("user", "ana", dry_run=False)
    assert verdicts(store, "grade_history") == [("kind", "pass")]


def test_late_feedback_does_not_keep_a_trace_past_retention(store):
    take(store, request(*moved_to(conversation(), time.time() - 40 * 86400)))
    take(store, log_request(thumbs("down") | {"timeUnixNano": str(time.time_ns())}))
    assert store.expire(30) == 1
    assert verdicts(store, "grade_history") == store.database.rows("from internal.feedback") == []


def test_a_server_takes_feedback_from_a_stock_exporter_and_through_the_api(project):
    project.write("afterrun.yaml", "live: []")
    with project.serving() as server:

        def post(**body):
            return server.request(
                "/api/feedback", json.dumps({"transcript_id": trace_id(1)} | body)
            )

        assert post(name="csat", verdict=True).status == 200
        assert post(name="csat", verdict="down", reason="card 4111 1111 1111 1111").status == 200
        assert b"not a verdict" in post(verdict="meh").body and post().status == 400
        server.send(request(*conversation()))
        provider = LoggerProvider()
        exporter = OTLPLogExporter(f"{server.url}/v1/logs")
        provider.add_log_record_processor(SimpleLogRecordProcessor(exporter))
        provider.get_logger("app").emit(
            event_name="gen_ai.evaluation.result",
            context=set_span_in_context(NonRecordingSpan(SpanContext(1, 2, False))),
            attributes=evaluation("thumbs", score_label="pass"),
        )
        provider.shutdown()
        eventually(lambda: len(server.sql("from grades")) == 2)
        csat, thumbs = server.sql("from grades order by grader")
    assert (csat["verdict"], thumbs["verdict"], "1111 1111" in csat["reason"]) == (
        "fail",
        "pass",
        False,
    )
