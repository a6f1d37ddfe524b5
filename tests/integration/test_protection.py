"""Tokens, redaction, retention, `forget` and `backup`."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterrun.collector.redaction import Redactor
from afterrun.project.settings import Redaction
from helpers import (
    NEW,
    OLD,
    RULE,
    Workspace,
    call,
    conversation,
    event,
    eventually,
    export,
    get_order,
    labelled,
    log,
    log_request,
    on_disk,
    request,
    span,
    update_address,
)

INGEST, READ = "ingest-0123456789abcdef", "read-0123456789abcdef"
TOKENS = {"AFTERRUN_INGEST_TOKEN": INGEST, "AFTERRUN_TOKEN": READ}
QUERY = json.dumps({"query": "select 1"})
CARD, KEY = "4111111111111111", "sk-proj-" + "a1B2" * 10
EVERYTHING = Redactor(Redaction(emails=True, phones=True), b"key")


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ({}, "needs two tokens"),
        ({"AFTERRUN_TOKEN": READ}, "needs two tokens"),
        (TOKENS | {"AFTERRUN_TOKEN": INGEST}, "needs a different"),
        (TOKENS | {"AFTERRUN_TOKEN": "short"}, "under 16 characters"),
    ],
)
def test_listening_beyond_loopback_needs_two_good_tokens(project, tokens, message):
    assert message in project.error("serve", "--host", "0.0.0.0", "--port", 0, env=tokens)


def test_each_token_opens_only_its_own_door(project):
    def statuses(token):
        headers = {"Content_Type": "application/json", "Host": "afterrun.example"}
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        doors = [("/v1/traces", "{}"), ("/api/sql", QUERY), ("/api/internal/trace_ids", "{}")]
        return [server.request(path, body, **headers).status for path, body in doors]

    with project.serving(env=TOKENS) as server, grpc.insecure_channel(server.grpc) as channel:
        assert statuses(None) == statuses("wrong") == [401, 401, 401]
        assert (statuses(INGEST), statuses(READ)) == ([200, 403, 403], [200, 200, 200])
        send = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        assert send(b"", metadata=[("authorization", f"Bearer {INGEST}")]) == b""
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            send(b"")
        assert "ingest token is missing" in project.run("status").stdout


def test_a_laptop_works_against_a_server_and_keeps_its_tasks(support, tmp_path_factory):
    remote = Workspace(tmp_path_factory.mktemp("remote"))
    shutil.copytree(support.root, remote.root, dirs_exist_ok=True)
    files, [trace] = export("shipped")
    with remote.serving(env=TOKENS) as server:
        laptop = {"AFTERRUN_URL": server.url, "AFTERRUN_TOKEN": READ}
        support.run("import", *files, env=laptop)
        assert support.json("failures", env=laptop)[0]["transcripts"] == [trace]
        support.run("promote", trace, "--name", "t", env=laptop)
        support.run("run", "-k", 1, env=laptop)
        support.run("backup", "copy.duckdb", env=laptop)
        assert "cannot read" in support.error("failures", env=laptop | {"AFTERRUN_TOKEN": INGEST})
    assert "no answer from" in support.error("failures", env=laptop)
    assert remote.sql("select task_id from trials") == [{"task_id": "t"}]
    assert (support.root / "copy.duckdb").exists() and not any(
        support.root.glob(".afterrun/*.duckdb")
    )
    assert not (remote.root / "evals/tasks").exists()


def test_a_page_of_another_site_can_neither_read_nor_write_on_loopback(project):
    with project.serving() as server:
        for path, body in [("/api/sql", QUERY), ("/v1/traces", "{}")]:

            def status(path=path, body=body, **headers):
                return server.request(path, body, Content_Type="application/json", **headers).status

            assert status() == status(Origin=server.url) == status(Host="localhost:1") == 200
            assert status(Origin="https://other.example") == status(Origin="null") == 403
            assert status(Origin="http://127.0.0.1:1") == status(Host="other.example") == 403
        assert server.request("/api/internal/trace_ids", "{}").status == 401


def test_keys_and_cards_never_reach_the_disk_and_still_join_up(project):
    spaced = "4111 1111 1111 1111"
    read = call("get_card", {"card_number": CARD}, {"card_number": int(CARD), "state": "open"})
    write = call("set_state", {"card_number": spaced, "state": "shut"}, f"Updated:\n{CARD}")
    spans = conversation(read, write, text=f"Block {spaced}, key\n{KEY}")
    spans[0] |= {
        "name": f"GET /?k={KEY}",
        "status": {"message": KEY},
        "events": [event("e", m=KEY)],
    }
    with project.serving() as server:
        server.send(request(*spans, resource={"vendor.api_key": "0123456789abcdefghij"}))
        server.send(
            log_request(log("line", {"card": int(CARD)}, f"Bearer {'Zx9' * 9}")), "/v1/logs"
        )
        server.request(f"/{KEY}", b"")
        eventually(lambda: server.sql("from transcripts"))
        project.write("chat.jsonl", {"messages": [{"role": "user", "content": CARD}]})
        project.run("import", "chat.jsonl")
        project.run("status")
        everything = on_disk(project)
    assert [
        s for s in (CARD, spaced, KEY, "0123456789abcdefghij", "Zx9Zx9") if s in everything
    ] == []
    found = project.json("show", f"{1:032x}")
    stand_in = found["tool_calls"][0]["arguments"]["card_number"]
    assert (
        stand_in in found["input"] and found["tool_calls"][0]["result"]["card_number"] == stand_in
    )
    assert [change["path"] for change in found["outcome"]["changes"]] == [f"cards.{stand_in}.state"]


def test_named_fields_are_hidden_in_prose_too_and_the_failure_still_promotes(support):
    redact = {"fields": ["address", "name"], "emails": True, "patterns": [r"\d{3}\.\d{3}-\d\d"]}
    support.write("afterrun.yaml", support.yaml("afterrun.yaml") | {"redact": redact})
    files, [trace] = export("shipped", "openinference-langgraph")
    support.run("import", *files)
    person = call("get_user", {"id": 1}, {"name": "Ana Souza", "cpf": "123.456-78"})
    support.load(
        request(*labelled(conversation(person, answer="Olá, Ana Souza"), user__id="Ana@x.io"))
    )
    assert [s for s in (OLD, NEW, "Ana Souza", "123.456", "Ana@x") if s in on_disk(support)] == []
    [promotion] = support.json("promote", trace)
    task = support.yaml(promotion["path"])
    assert {g["grader"]: g["verdict"] for g in promotion["grades"]}[RULE] == "fail"
    assert task["recorded"]["calls"][1]["arguments"]["address"] in task["input"]
    assert support.json("show", "ana@x.io")[0]["tool_calls"][0]["name"] == "get_user"


def test_a_named_field_is_a_tools_and_never_a_transcripts_own(example):
    fields = ["name", "role", "content", "id", "path", "depth", "effort", "address"]
    example.write("afterrun.yaml", example.yaml("afterrun.yaml") | {"redact": {"fields": fields}})
    example.run("run", "change-address-pending", "-k", 1)
    calls = example.sql(
        "select name, arguments->>'address' as address from tool_calls order by seq"
    )
    assert [call["name"] for call in calls] == ["get_order", "update_address"]
    assert calls[1]["address"].startswith("redacted-") and "Brasil" not in on_disk(example)


def test_a_trials_words_are_redacted_too(example):
    example.write(
        "agent.py", f"import support.shop\ndef answer(message): raise ValueError({KEY!r})"
    )
    example.run("run", "-k", 1, "--agent", "agent:answer", status=1)
    assert "redacted-key-" in on_disk(example) and KEY not in on_disk(example)


@pytest.mark.parametrize(
    "secret",
    [
        *("5555 5555 5555 4444", "3782-822463-10005", "6011111111111117"),
        *("sk-ant-api03-" + "Ab3_" * 9, "AKIA" + "J5" * 8, "ghp_" + "x7" * 18, "AIza" + "Sy9-" * 9),
        "-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBg\n-----END PRIVATE KEY-----",
        *("joão.silva+x@example.com.br", "+55 11 91234-5678", "(415) 555-0132", "415-555-0132"),
    ],
)
@given(st.sampled_from(["", " ", "\n", "é ", "id 1234 ", "(", '"']), st.integers(0, 2))
def test_a_secret_has_one_stand_in_however_deeply_it_is_encoded(secret, before, depth):
    stand_in = EVERYTHING.value(secret)
    assert stand_in.startswith("redacted-") and EVERYTHING.value(stand_in) == stand_in
    text = f"{before}{secret}, ok"
    for _ in range(depth):
        text = json.dumps({"said": text})
    cleaned = EVERYTHING.value(text)
    for _ in range(depth):
        cleaned = json.loads(cleaned)["said"]
    assert cleaned == f"{before}{stand_in}, ok"


@pytest.mark.parametrize(
    "harmless",
    [
        *("4111111111111112", "1790000000000", "0.4111111111111111", "ab4111111111111111"),
        *("2026-12-25 16:27:22", "2026-12-25T16:27:22+00:00", "A-100", "192.168.100.2000"),
        *("sk-learn-compatible-estimators", "the bearer of responsibilities", "@afterrun.tool"),
        '{"max_tokens": 1024,   "api_key": {"type": "string"}}',
    ],
)
def test_what_only_looks_sensitive_is_left_as_it_came(harmless):
    assert EVERYTHING.value(harmless) == harmless


def test_stand_ins_differ_between_projects():
    assert Redactor(Redaction(), b"other").value(CARD) != EVERYTHING.value(CARD)


def customer(trace, name, **labels):
    calls = get_order("shipped", f"{name} Street"), update_address()
    return request(*labelled(conversation(*calls, trace=trace), **labels))


def test_forgetting_a_user_removes_every_byte_and_lists_their_tasks(support):
    support.load(
        customer(1, "Quixby", user__id="user-quixby", session__id="session-quixby"),
        customer(2, "Quixby", session__id="session-quixby"),
        request(span(1, {"user.id": "user-quixby", "url": "/Quixby"}, trace=3)),
        log_request(log("login", {"user.id": "user-quixby"}, "Quixby")),
        customer(4, "Other", user__id="user-quixby-2"),
    )
    for trace in (2, 4):
        support.run("promote", f"{trace:032x}", "--name", f"t{trace}")
    support.run("run", "-k", 1, "--agent", "support.agent:answer")
    wanted = {"traces": 4, "task_files": ["evals/tasks/t2.yaml"]}
    assert support.json("forget", "--user", "user-quixby", "--dry-run") == wanted
    assert "session-quixby" in on_disk(support)
    with support.serving() as server:
        assert support.json("forget", "--user", "user-quixby") == wanted
        assert [s for s in ("Quixby", "session-quixby") if s in on_disk(support)] == []
        server.send(customer(5, "Later", session__id="s5"))
        assert eventually(lambda: len(server.sql("from transcripts")) == 3)
    assert support.json("forget", "--session", "s5") == {"traces": 1, "task_files": []}
    assert support.sql("select task_id from trials") == [{"task_id": "t4"}]


def test_retention_deletes_old_traces_whole(support):
    recent = customer(2, "New")
    for one in recent["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        one["startTimeUnixNano"] = str(time.time_ns())
    old = json.loads(json.dumps(customer(1, "Old")).replace('"179', '"159'))
    support.load(old, recent)
    assert support.json("forget", "--older-than", 30, "--dry-run")["traces"] == 1
    support.write("afterrun.yaml", support.yaml("afterrun.yaml") | {"retention_days": 30})
    with support.serving() as server:
        eventually(lambda: len(server.sql("from transcripts")) == 1)
    assert f"{1:032x}" not in json.dumps(support.sql("from spans, grades, tool_calls limit 1000"))


def test_a_backup_under_load_restores_all_that_was_acknowledged(support, tmp_path_factory):
    restored, sent, done = Workspace(tmp_path_factory.mktemp("restored")), [], threading.Event()
    shutil.copytree(support.root, restored.root, dirs_exist_ok=True)
    (restored.root / ".afterrun").mkdir()

    def keep_sending():
        for trace in count(1):
            server.send(customer(trace, "Ana"))
            sent.append(f"{trace:032x}")
            if done.wait(0.02):
                return

    with support.serving() as server, ThreadPoolExecutor() as pool:
        sending = pool.submit(keep_sending)
        before = eventually(lambda: sent[:] if len(sent) > 10 else None)
        try:
            support.run("backup", restored.root / ".afterrun/afterrun.duckdb")
        finally:
            done.set()
        sending.result()
    assert list((support.root / ".afterrun/copies").glob("*")) == []
    eventually(lambda: not restored.json("status")["waiting_traces"])
    assert set(before) <= set(restored.json("failures", "--limit", 10_000)[0]["transcripts"])
    assert "exists" in support.error("backup", "afterrun.yaml")


RANDOM = "abcDEF1234567890abcdef"


@pytest.mark.parametrize(
    ("before", "secret"),
    [
        *((label, CARD) for label in ("card-", "cc_", "my_visa_", "card%3D")),
        *(("", gap.join(["4111", "1111", "1111", "1111"])) for gap in ("\u2013", "\u202f", " - ")),
        ("", "4111  1111 1111 1111"),
        ("key%3D", KEY),
        ("Bearer%20", RANDOM),
        ("{'x-api-key': ['", RANDOM),
        *(("", key) for key in (f"ya29.{RANDOM}", f"npm_{RANDOM * 2}", f"SG.{RANDOM}.{RANDOM}")),
    ],
)
def test_a_secret_is_found_after_a_label_and_in_any_spacing(before, secret):
    for spell in (str, json.dumps):
        assert EVERYTHING.value(spell(before + secret)).strip('"').startswith(f"{before}redacted-")


def test_a_header_hides_its_key_with_the_stand_in_that_it_has_in_text():
    stand_in = EVERYTHING.value(f"Bearer {RANDOM}").removeprefix("Bearer ")

    def headers(key):
        return {
            "http.request.header.x-api-key": [key],
            "http.request.header.authorization": [f"Basic {key}"],
            "sent": json.dumps({"Authorization": f"Basic {key}"}, separators=(",", ":")),
            "bare": {"Authorization": key},
        }

    assert EVERYTHING.value(headers(RANDOM)) == headers(stand_in)


@pytest.mark.parametrize(
    "harmless",
    [
        "barcode 4222222222222",
        "sk-2024-blue-large-0001",
        "api_key=ANTHROPIC_API_KEY",
        "api_key = settings.openaiApiKey",
        {"api_key": "ANTHROPIC_API_KEY"},
        {"authorization": "AUTH-2026-000123456"},
    ],
)
def test_barcodes_slugs_and_the_names_of_keys_are_kept(harmless):
    assert EVERYTHING.value(harmless) == harmless
