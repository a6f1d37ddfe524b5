"""Much traffic at once takes shorter ways. Each must give what the plain way gives."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace

import genai_prices
import pytest
from genai_prices.data import providers
from hypothesis import given
from hypothesis import strategies as st

from afterrun.client import connect
from afterrun.collector import sensitive, timeline
from afterrun.collector.assembly import assemble
from afterrun.collector.importers import read_file
from afterrun.collector.otlp.decoding import from_json
from afterrun.collector.steps import ModelCall, Usage, cost_of
from afterrun.graders import claim_phrases
from afterrun.graders.pool import GraderPool, JobFailed
from afterrun.model.patterns import hint_matcher
from afterrun.model.spans import Batch
from afterrun.model.values import parse_json
from afterrun.pipeline import ingest, processor
from afterrun.project.settings import Project
from helpers import (
    TRACES,
    conversation,
    event,
    eventually,
    get_order,
    labelled,
    request,
    span,
    trace_id,
    update_address,
)

TABLES = {
    "transcripts": "*",
    "messages": "*",
    "tool_calls": "*",
    "grades": "* EXCLUDE graded_ns",
    "trials": "*",
}


def real_exports():
    whole = Batch()
    for path in sorted(TRACES.rglob("*.pb*")):
        for piece, _ in read_file(path):
            whole.extend(piece)
    return whole


def test_workers_store_just_what_one_process_does(example, monkeypatch):
    thumbs = event("gen_ai.evaluation.result", **{"gen_ai.evaluation.name": "thumbs"})
    rated = conversation(get_order(), trace=5)
    rated[0]["events"] = [thumbs]
    turns = [labelled(conversation(get_order(), trace=n), session__id="s") for n in (1, 2)]
    odd = request(*turns[0], *turns[1], *conversation(trace=3)[1:], span(1, trace=4), *rated)
    taken = []

    def run(pool, file, key, job, *arguments, run=GraderPool.run):
        if job.__module__ != processor.__name__:  # one call of the example's own grader
            return run(pool, file, key, job, *arguments)
        if not pool.is_warm:
            raise JobFailed
        results = run(pool, file, key, job, *arguments)
        taken.extend(one for one in results if isinstance(one, processor.AssembledTrace))
        return results

    def stored(least):
        monkeypatch.setattr(processor, "WORTH_STARTING", least)
        with connect(Project(example.root)) as service:
            batch = real_exports()
            batch.extend(from_json(odd).batch)
            service.finish(service.ingest(batch).trace_ids)
            found = {
                table: service.database.rows(f"SELECT {columns} FROM internal.{table} ORDER BY ALL")
                for table, columns in TABLES.items()
            }
            assert service.status().waiting_traces == 0
            service.expire(-1)
        return found

    monkeypatch.setattr(GraderPool, "run", run)
    plain = stored(math.inf)
    assert not taken
    assert stored(1) == plain and len(taken) >= len(plain["transcripts"]) > 80


def test_in_a_crowd_a_grader_that_dies_still_costs_one_grade_and_late_spans_count(project):
    project.write("afterrun.yaml", {"live": ["fragile", {"max_calls": 1}]})
    project.write(
        "evals/graders.py",
        """
        import os, afterrun
        @afterrun.grader
        def fragile(episode):
            return episode.input != "die" or os._exit(1)
        """,
    )

    def crowd(first, fatal=None):
        traces = range(first, first + 550)
        runs = [
            conversation(get_order(), trace=n, text="die" * (n == fatal) or "hi") for n in traces
        ]
        return request(*(one for spans in runs for one in spans))

    def verdicts():
        rows = server.sql("select verdict, count(*) as n from grades group by all")
        return {row["verdict"]: row["n"] for row in rows}

    with project.serving() as server:
        server.send(crowd(1))
        eventually(lambda: verdicts() == {"pass": 1100})
        late = conversation(get_order(), update_address(), trace=7)[3:5]
        server.send(request(*(one | {"spanId": f"ff{one['spanId'][2:]}"} for one in late)))
        server.send(crowd(1001, fatal=1300))
        eventually(lambda: verdicts() == {"pass": 2198, "fail": 1, "error": 1})
        unpassed = server.sql("select transcript_id from grades where verdict <> 'pass' order by 1")
        assert [row["transcript_id"] for row in unpassed] == [trace_id(7), trace_id(1300)]
        assert server.sql("select count(*) as n from transcripts") == [{"n": 1100}]


def test_requests_share_a_commit_and_a_bad_one_fails_alone():
    groups, may_go_on = [], threading.Event()

    def commit(numbers):
        groups.append(numbers)
        may_go_on.wait()
        return [12 // number for number in numbers]

    commits = ingest.GroupCommit(commit)
    with ThreadPoolExecutor(4) as pool:
        answers = []
        for number in (1, 2, 0, 3):
            answers.append(pool.submit(commits.submit, number))
            eventually(lambda: groups and len(commits._queue) == len(answers))
        may_go_on.set()
        with pytest.raises(ZeroDivisionError):
            answers.pop(2).result()
        assert [answer.result() for answer in answers] == [12, 6, 4]
    assert groups[:2] == [[1], [2, 0, 3]]


def test_a_commit_waits_for_as_many_requests_as_the_last_one_saw(monkeypatch):
    groups, clock, may_go_on = [], [0], threading.Event()
    monkeypatch.setattr(ingest, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(ingest, "_LONGEST_WAIT_SECONDS", 600)

    def commit(numbers):
        groups.append(numbers)
        may_go_on.wait()
        clock[0] += 600
        return numbers

    commits = ingest.GroupCommit(commit)
    with ThreadPoolExecutor(3) as pool:
        first = pool.submit(commits.submit, 1)
        eventually(lambda: groups)
        pool.submit(commits.submit, 2)
        eventually(lambda: len(commits._queue) == 2)
        may_go_on.set()
        assert first.result() == 1 and commits.submit(3) == 3
    clock[0] += 600  # After a pause, a request waits for no other.
    assert commits.submit(4) == 4 and groups == [[1], [2, 3], [4]]


def test_no_dialect_is_passed_over_that_would_have_read_something(monkeypatch):
    traces = {}
    for one in real_exports().spans:
        one.events = []  # or every dialect is tried anyway
        traces.setdefault(one.trace_id, Batch()).spans.append(one)
    chosen = [assemble(*trace) for trace in traces.items()]
    monkeypatch.setattr(timeline, "_SIGNS", [("", dialect) for dialect in timeline.DIALECTS])
    assert chosen == [assemble(*trace) for trace in traces.items()]


@pytest.mark.parametrize("tokens", [(900, 70, 0, 0), (900, 70, 500, 100), (400_000, 9, 1000, 50)])
def test_a_call_costs_what_the_price_list_itself_works_out(tokens):
    at, compared = datetime(2026, 6, 1, 17, tzinfo=UTC), 0
    names = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
    usage = genai_prices.Usage(**dict(zip(names, tokens, strict=True)))
    for provider in providers:
        for name in (model.id for model in provider.models):
            try:
                listed = genai_prices.calc_price(
                    usage, name, provider_id=provider.id, genai_request_timestamp=at
                )
            except (LookupError, ValueError):
                continue
            ours = cost_of(ModelCall(name, provider.id, usage=Usage(*tokens)), at, {})
            assert ours == pytest.approx(float(listed.total_price)), name
            compared += 1
    assert compared > 500


@given(st.data(), st.integers(0, 2), st.booleans())
def test_whatever_a_finder_matches_has_its_hint_however_often_it_is_escaped(data, times, ascii):
    finders = [*sensitive.API_KEYS, sensitive.CARDS, sensitive.EMAILS, sensitive.PHONES]
    finder = data.draw(st.sampled_from(finders))
    text = data.draw(st.from_regex(finder.pattern, fullmatch=True))
    holds_a_value = any(finder.find(text))
    for _ in range(times):
        text = json.dumps(text, ensure_ascii=ascii)
    assert not holds_a_value or hint_matcher(finder.hint)(text)


@pytest.mark.parametrize("card", ["4111111111111111", "30569309025904"])
def test_a_card_has_its_hint_whatever_stands_around_it(card):
    marks = ["", *map(chr, range(128)), *"\xa0é\u017f\u212a卡💳", r"\n", "%20", "%3D", "a-", "a_"]
    around = [(a + b, "") for a in marks for b in ("", *".-_n")] + [("", mark) for mark in marks]
    texts = [f"{before}{card}{after}" for before, after in around]
    found = [text for text in texts if any(sensitive.CARDS.candidates(text))]
    has_hint = hint_matcher(sensitive.CARDS.hint)
    for escape in (str, json.dumps, json.dumps):
        found = list(map(escape, found))
        assert len(found) > 400 and all(map(has_hint, found))
    assert has_hint(f"card{card}")  # The word labels the same number elsewhere.
    assert not any(map(has_hint, [f"call_ab{card}", f"{card}ff", f"0.{card}"]))


@pytest.mark.parametrize(
    "name", "OWN_ACT PASSIVE TERSE POSSIBLE_ACT POSSIBLE AND_THEN POSSIBLY_TERSE".split()
)
@given(st.data())
def test_no_claim_is_passed_over_by_the_quick_test(name, data):
    ascii = st.characters(max_codepoint=255)
    clause = data.draw(
        st.from_regex(getattr(claim_phrases, f"_{name}"), fullmatch=True, alphabet=ascii)
    )
    assert claim_phrases._may_hold_a_claim(f"Well\n{clause}\nok")
    assert not claim_phrases._may_hold_a_claim("The parcel weighs two kilos.")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("[1e999, NaN, 1.0, -0]", ["1e999", "NaN", 1.0, 0]),
        ("123456789012345678901234567890", 123456789012345678901234567890),
        ('"a\nb \\ud800"', "a\nb \ufffd"),
    ],
)
def test_json_that_is_not_strict_is_still_read(text, value):
    assert repr(parse_json(text)) == repr(value)
