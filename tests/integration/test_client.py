"""`HttpApi` and the internal routes: a command gets the same answers with a server as without."""

import inspect
import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, date, datetime

import pytest
from traffic import runs

from afterrun import AfterrunError
from afterrun.api.forgetting import ForgetScope
from afterrun.api.labels import Label
from afterrun.api.operations import Api
from afterrun.client import HttpApi, connect
from afterrun.collector.otlp.decoding import from_json
from afterrun.model.diffs import OutcomeSummary
from afterrun.model.findings import Pattern
from afterrun.model.grading import Grade
from afterrun.model.readings import Allowance, Checklist, Readings, RuleVerdict
from afterrun.model.results import RunRecord, Trial
from afterrun.model.topics import TaskInput
from afterrun.project.settings import Project
from afterrun.store.grades import Spending
from afterrun.store.summaries import TrendQuery
from afterrun.workflows.discover import discover
from helpers import (
    EXAMPLE,
    RULE,
    Workspace,
    conversation,
    get_order,
    labelled,
    listening,
    request,
    served,
    take,
    trace_id,
    transcript,
    update_address,
)

FAILED, PASSED = trace_id(1), trace_id(2)
TRACES = request(
    *labelled(conversation(get_order("shipped"), update_address()), session__id="s", user__id="u"),
    *conversation(get_order(), update_address(), trace=2),
    *conversation(trace=3),
)
GRADES = [Grade("fail", reason="não", grader="kind")]
TRIAL = Trial("t", 0, "fail", 0.0, "no", transcript(get_order()), GRADES, OutcomeSummary([], None))
LABELS = [Label(FAILED, "fail", RULE, "wrong"), Label(PASSED, "pass", RULE), Label("zz", "pass")]
FINDING = Pattern("outlier", ("calls",), "").id_in("busy")

# The arguments of each operation, chosen so that calling it again gives the same answer.
READINGS = Readings(
    [Checklist("shop", ["digest"], [Pattern("prompt_rule", ("Be kind.",), "it is kind")])],
    [RuleVerdict(FAILED, "rule", "asked", "unknown", "It is not shown.")],
)
CALLS = {
    "check_setup": (),
    "upgrade_step": (),
    "note_all_graded": (),
    "status": (),
    "ingest": (from_json(TRACES).batch,),
    "finish": ([FAILED], True),
    "grade_with": (RULE, [FAILED, "gone"]),
    "trace_ids": (),
    "imported_responses": (),
    "counts": ([FAILED],),
    "judging": (2**62 + 1,),
    "query": ("select id, started_at, attributes, ? as n from transcripts order by id", [1.5]),
    "find": (FAILED,),
    "explain": (FAILED,),
    "conversation": ("s",),
    "transcripts": ([FAILED, PASSED],),
    "failures": (3, {"cause": ["task"]}, "shop", datetime(2020, 1, 1, tzinfo=UTC)),
    "trends": (TrendQuery("day", 7, "shop", RULE),),
    "tools_by_service": (True,),
    "evidence": ("shop", ["get_order"]),
    "nearby": (FAILED, ["A-100"], ["get_order"]),
    "label": (LABELS,),
    "next_to_label": (None, 5),
    "calibrate": (RULE, "max_calls", False),
    "mine_patterns": ("busy", True),
    "scan_runs": ("busy",),
    "rank_runs": ("busy",),
    "discovery": (),
    "findings": (2, "busy"),
    "finding": (FINDING[:6], 2, 0),
    "topics": ([TaskInput("move", ["Troque o endereço"], trace_id(20))], "busy"),
    "findings_in": (trace_id(20),),
    "save_readings": (READINGS,),
    "checklists": (),
    "judge_answers": (["asked", "unasked"],),
    "book_judging": (Spending(0.25, 3),),
    "refund_judging": (Allowance(0.25, 3, date(2020, 1, 1)),),
    "decide": (FINDING, "open"),
    "save_trials": (RunRecord("by-hand", {}, datetime(2020, 1, 1, tzinfo=UTC), k=1), [TRIAL]),
    "runs": (5,),
    "run": ("by-hand",),
    "compare": ([],),
    "forget": ("session", "s", True, ForgetScope("u", origins=["gone"])),
    "expire": (0.0, True, False),
    "old_results": (0.0, True),
}
NO_ANSWER = {"upgrade_step", "note_all_graded", "finish", "save_trials", "scan_runs", "rank_runs"}
NO_ANSWER |= {"save_readings", "refund_judging"}
BACKUP = {"start_backup", "backup_piece"}


def operations(kind):
    members = inspect.getmembers(kind, inspect.isfunction)
    return {name: inspect.signature(method) for name, method in members if name[0] != "_"}


@pytest.fixture(scope="module")
def apis(tmp_path_factory):
    """A store with traces, labels and runs: in this process, and through a server."""
    shop = Workspace(tmp_path_factory.mktemp("shop"))
    shutil.copytree(EXAMPLE, shop.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    reply = {"id": "msg_0123456789abcdefghij", "type": "message", "role": "assistant"}
    reply |= {"content": [{"type": "text", "text": "Hello."}], "usage": {"input_tokens": 1}}
    shop.run("import", shop.write("call.json", {"request": body, "response": reply}))
    shop.run("run", "-k", 1)
    shop.run("run", "-k", 1, "--agent", "support.agent:careless", status=1)
    with connect(Project(shop.root)) as local, served(local) as (server, token):
        take(local, TRACES)
        take(local, runs(range(10, 70), odd=[20], service="busy"))
        discover(local, lambda *_: None, "busy")
        local.label(LABELS)
        local.save_readings(READINGS)
        local.save_trials(*CALLS["save_trials"])
        yield local, HttpApi(server.url, token)


def test_the_client_has_every_operation_and_each_is_tested():
    local, remote = operations(Api), operations(HttpApi)
    del remote["ping"], remote["request"]
    assert local == remote
    assert local.keys() == CALLS.keys() | BACKUP


@pytest.mark.parametrize("name", CALLS)
def test_an_operation_gets_its_arguments_and_gives_the_same_answer(apis, name, monkeypatch):
    local, remote = apis
    operation, received = getattr(local, name), []
    expected = operation(*CALLS[name])

    def recording(*arguments):
        received.append(arguments)
        return operation(*arguments)

    monkeypatch.setattr(local, name, recording)
    assert getattr(remote, name)(*CALLS[name]) == expected
    assert received == [CALLS[name]]
    assert expected or name in NO_ANSWER


def test_none_and_empty_arguments_stay_apart(apis):
    local, remote = apis
    assert remote.counts([]) == local.counts([]) != local.counts() == remote.counts()


def test_a_backup_comes_in_pieces_and_is_then_removed(apis):
    local, remote = apis
    name, size = remote.start_backup()
    whole = remote.backup_piece(name, 0)
    assert len(whole) == size and whole == local.backup_piece(name, 0)
    assert remote.backup_piece(name, 10) == whole[10:]
    assert remote.backup_piece(name, size) == b"" and not any(local.database.copies.iterdir())
    with pytest.raises(AfterrunError, match="no longer has this backup"):
        remote.backup_piece(name, 0)


def test_errors_have_the_same_words(apis, monkeypatch):
    local, remote = apis
    with pytest.raises(AfterrunError) as here:
        local.find("zz")
    with pytest.raises(AfterrunError) as there:
        remote.find("zz")
    assert str(here.value) == str(there.value)
    monkeypatch.setattr(local, "trace_ids", lambda: {}["bug"])
    with pytest.raises(AfterrunError, match="unexpected KeyError: 'bug', in the server"):
        remote.trace_ids()


@pytest.mark.parametrize(
    ("route", "arguments"),
    [("newer", {}), ("runs", {}), ("runs", {"limit": "all"}), ("runs", {"limit": 1, "newer": 1})],
)
def test_a_request_of_another_release_is_refused(apis, route, arguments):
    with pytest.raises(AfterrunError, match="another release"):
        apis[1].request(f"/api/internal/{route}", json.loads, arguments, 60)


@contextmanager
def answering(status, headers=None):
    with listening(lambda _: (status, "null", headers or {})) as server:
        yield server


def test_a_proxy_is_used_except_for_loopback_and_no_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with answering(200) as server, answering(200) as proxy:
        # The same server, under a name that the client does not know as loopback.
        distant = server.url.replace("127.0.0.1", "127.1")

        def goes_through_proxy(url):
            before = len(proxy.posts)
            HttpApi(url, "token").ping()
            return len(proxy.posts) > before

        monkeypatch.setenv("all_proxy", proxy.url)
        assert not goes_through_proxy(distant)
        monkeypatch.setenv("http_proxy", proxy.url.removeprefix("http://"))
        assert goes_through_proxy(distant) and not goes_through_proxy(server.url)
        monkeypatch.setenv("no_proxy", "127.1")
        assert not goes_through_proxy(distant)


def test_a_redirect_gets_neither_the_token_nor_the_body(store, monkeypatch):
    monkeypatch.setenv("AFTERRUN_TOKEN", "r" * 16)

    def follow(status, url):
        with answering(status, {"Location": url}) as first:
            return HttpApi(first.url, "r" * 16).request("/", json.loads, {}, 60)

    with served(store) as (server, _):
        assert follow(302, f"{server.url}/healthz") == {"status": "ok"}
        with pytest.raises(AfterrunError, match="token is missing"):
            follow(302, f"{server.url}/api/failures")
        with pytest.raises(AfterrunError, match="answered 307"):
            follow(307, f"{server.url}/api/sql")


def test_only_serve_imports_fastapi_and_only_a_server_needs_httpx2(project):
    code = (
        "import runpy, sys\n"
        "try: runpy.run_module('afterrun', run_name='__main__')\n"
        "finally: print(*sorted({'fastapi', 'httpx2'} & sys.modules.keys()), file=sys.stderr)"
    )

    def imported(*words):
        command = [sys.executable, "-c", code, *words]
        ended = subprocess.run(command, cwd=project.root, capture_output=True, check=True)
        return ended.stderr.decode().strip()

    assert imported("backup", "copy.duckdb") == ""
    with project.serving():
        assert imported("sql", "select 1") == "httpx2"
