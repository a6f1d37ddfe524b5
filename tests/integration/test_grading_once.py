"""A turn is graded once, and again only when its spans or its history change."""

from collections import Counter

import pytest

from afterrun.client import connect
from afterrun.project.settings import Project
from helpers import (
    conversation,
    event,
    eventually,
    get_order,
    labelled,
    log,
    log_request,
    request,
    take,
    trace_id,
    update_address,
)

LOOK_FIRST = {"called_before": {"first": "get_order", "then": "update_address"}}
THUMBS = {"gen_ai.evaluation.name": "thumbs", "gen_ai.evaluation.score.label": "pass"}
SESSIONS = 150


@pytest.fixture
def calls(project):
    """Adds a grader that logs each call, and returns a function that counts them by trace."""
    project.write("afterrun.yaml", {"live": ["logged", LOOK_FIRST], "grader_timeout": 600})
    project.write(
        "evals/graders.py",
        """
        import os, afterrun
        @afterrun.grader
        def logged(episode):
            with open(os.path.join(os.path.dirname(__file__), "calls.log"), "a") as log:
                log.write(episode.transcript.id + "\\n")
            return episode.input != "die" or os._exit(1)
        """,
    )
    path = project.write("evals/calls.log", "")
    return lambda: Counter(int(line, 16) for line in path.read_text().split())


def turn(number, call, session):
    return labelled(conversation(call, trace=number), session__id=session)


def test_each_turn_of_many_conversations_is_graded_once_under_load(project, calls):
    def nth_turns(n):
        """Only a conversation's first turn looks the order up, so the others need its history."""
        call = update_address() if n else get_order()
        return [turn(1 + n * SESSIONS + s, call, f"s{s}") for s in range(SESSIONS)]

    def graded(turns):
        query = "select count(*) as n from grades where grader = 'called_before'"
        eventually(lambda: server.sql(query) == [{"n": turns * SESSIONS}], 300)

    early = [spans for n in range(4) for spans in nth_turns(n)]
    early[0][0]["events"] = [event("gen_ai.evaluation.result", **THUMBS)]
    split = nth_turns(4)
    with project.serving() as server:
        # One request is a backlog of thousands of records, which the workers share.
        server.send(request(*(one for spans in early for one in spans)))
        graded(4)
        server.send(request(*(one for spans in split for one in spans[1:])))
        server.send(log_request(log("gen_ai.evaluation.result", THUMBS, trace=2)), "/v1/logs")
        eventually(lambda: len(server.sql("select id from transcripts")) == 5 * SESSIONS)
        server.send(request(*(spans[0] for spans in split)))
        graded(5)
        eventually(lambda: not project.json("status")["waiting_traces"])
        assert server.sql("select distinct verdict from grades") == [{"verdict": "pass"}]
        assert len(server.sql("from grades where grader = 'thumbs'")) == 2
    assert calls() == dict.fromkeys(range(1, 5 * SESSIONS + 1), 1)


def test_a_grader_that_dies_amid_many_traces_is_not_called_again_for_the_others(project, calls):
    numbers, fatal = range(1, 601), (100, 101, 450)
    runs = [conversation(get_order(), trace=n, text="die" if n in fatal else "hi") for n in numbers]
    project.load(request(*(one for spans in runs for one in spans)))
    errors = project.sql(
        "select transcript_id as id from grades where verdict = 'error' order by 1"
    )
    assert [row["id"] for row in errors] == list(map(trace_id, fatal))
    assert calls() == dict.fromkeys(numbers, 1)


def test_a_turn_is_graded_again_for_new_history_or_spans_and_for_nothing_else(project, calls):
    second = turn(2, update_address(), "s")
    with connect(Project(project.root)) as store:
        take(store, request(*second), request(*second), request(*turn(3, get_order(), "s")))
        take(store, log_request(log("gen_ai.evaluation.result", THUMBS, trace=2)))
        assert calls() == {2: 1, 3: 1}
        take(store, request(*turn(1, get_order(), "s")))
        assert calls() == {1: 1, 2: 2, 3: 2}
        take(store, request(turn(3, get_order(), "s")[2] | {"spanId": "ff" * 8}))
        assert calls() == {1: 1, 2: 2, 3: 3}


def test_a_turn_that_gets_feedback_along_with_its_history_is_graded_again(project, calls):
    rating = log_request(log("gen_ai.evaluation.result", THUMBS, trace=2))
    with connect(Project(project.root)) as store:
        take(store, request(*turn(2, update_address(), "s")))
        take(store, request(*turn(1, get_order(), "s")) | rating)
        grades = {grade.grader: grade.verdict for grade in store.find(trace_id(2)).grades}
    assert grades == {"logged": "pass", "called_before": "pass", "thumbs": "pass"}
    assert calls() == {1: 1, 2: 2}
