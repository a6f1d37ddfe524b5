"""The HTTP API, and `connect` with a URL."""

import json
import re
import shutil
import subprocess
from http.client import HTTPConnection

import pyarrow
import pytest

import afterrun
from afterrun import webserver
from afterrun.collector.otlp import Receiver
from afterrun.server.app import make_app
from afterrun.server.auth import Guard
from helpers import EXAMPLE, ROOT, Server, Workspace, conversation, export, listening, request, take

ARROW = "application/vnd.apache.arrow.stream"
QUERY = json.dumps({"query": "select sum(1) as a, ? as a", "params": ["=it's"]})


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    shop = Workspace(tmp_path_factory.mktemp("shop"))
    shutil.copytree(EXAMPLE, shop.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    shop.run("import", *export("shipped")[0])
    return shop


@pytest.fixture(scope="module")
def server(shop):
    with shop.serving() as server:
        yield server


def test_the_examples_in_the_manual_work(server, tmp_path):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    answers = [
        subprocess.check_output(
            line.replace("localhost:4318", server.url) + " -sS --fail --noproxy '*'",
            shell=True,
            cwd=tmp_path,
        )
        for line in re.findall(r"^curl .*", (ROOT / "docs/api.md").read_text(), re.M)
    ]
    count, sheet, _, failures, transcript, feedback = answers
    [trace] = export("shipped")[1]
    assert json.loads(count)[0]["n"] > 0 and sheet.startswith(f"id,input\r\n{trace},".encode())
    assert pyarrow.ipc.open_stream(tmp_path / "spans.arrows").read_all().num_rows
    assert json.loads(failures)[0]["transcripts"] == [json.loads(transcript)["id"]] == [trace]
    assert json.loads(feedback) == {"status": "stored"}


def test_accept_chooses_the_format(server):
    def body(accept):
        return server.request("/api/sql", QUERY, Accept=accept).body

    rows = [{"a": 1, "a_1": "=it's"}]
    assert json.loads(body("text/html, */*;q=0.8")) == rows
    assert json.loads(body("application/json, text/plain, */*")) == rows
    assert body("application/json;q=0.5, text/*") == b"a,a_1\r\n1,'=it's\r\n"
    assert pyarrow.ipc.open_stream(body(f"*/*, {ARROW}")).read_all().to_pylist() == rows


def test_errors_are_json_with_a_fitting_status(server):
    for status, words, path, body, headers in [
        (400, "JSON object", "/api/sql", "[", {}),
        (400, "Send an array", "/api/sql", '{"query": "select ?", "params": "a"}', {}),
        (400, "a value for each ?", "/api/sql", '{"query": "select ?"}', {}),
        (400, "whole number", "/api/failures?limit=many", None, {}),
        (403, "another web site", "/api/failures", None, {"Origin": "https://other.example"}),
        (404, "no transcript", "/api/transcripts/zzz", None, {}),
        (404, "no route", "/api/sqll", None, {}),
        (404, "no route", "/api/sqll", QUERY, {}),
        (405, "Send a POST", "/api/sql", None, {}),
        (405, "Send a GET", "/api/failures", "{}", {}),
        (406, "text/csv", "/api/sql", QUERY, {"Accept": "text/html"}),
    ]:
        reply = server.request(path, body, **headers)
        assert (reply.status, reply.headers["X-Content-Type-Options"]) == (status, "nosniff"), path
        assert words in json.loads(reply.body)["error"]
    other = HTTPConnection(server.url.removeprefix("http://"))
    other.request("DELETE", "/api/transcripts/a8e5")
    assert other.getresponse().headers["Allow"] == "GET, HEAD"
    other.close()
    assert server.send(request(), "/api/public/otel/v1/traces").body == b"{}"


def test_the_servers_own_faults_are_not_a_404(project, store):
    take(store, request(*conversation()))
    guard = Guard(on_loopback=True)
    receiver = Receiver(store.intake.from_exporter, guard.check_sender, store.refusals.note)
    app = make_app(store, receiver, guard, [])
    with webserver.listen("127.0.0.1", 0) as listener, webserver.serving(app, listener):
        server = Server(None, f"http://{webserver.address_of(listener)}", None)
        project.write("evals/tools.yaml", "not: [valid")
        reply = server.request("/api/transcripts/0")
        assert reply.status == 500 and b"tools.yaml" in reply.body
        # As after a failed checkpoint, when the file has to be opened again, and cannot be.
        store.database._connection.close()
        store.database.path.write_text("not a database" * 1000)
        for reply in (server.request("/api/transcripts/0"), server.request("/api/sql", QUERY)):
            assert reply.status == 503 and reply.headers["Retry-After"]


def test_a_url_gives_what_the_commands_give(shop, server, monkeypatch):
    monkeypatch.setenv("AFTERRUN_URL", server.url)
    db = afterrun.connect()
    monkeypatch.delenv("AFTERRUN_URL")
    assert db.failures() == shop.json("failures")
    assert db.show("a8e5") == shop.json("show", "a8e5")
    with pytest.raises(afterrun.AfterrunError, match="no transcript's id starts with 'a/b c"):
        db.show("a/b c?ç")


def test_a_url_that_is_something_else():
    with (
        listening(lambda _: (200, "<html>", {})) as other,
        pytest.raises(afterrun.AfterrunError, match="Check the URL"),
    ):
        afterrun.connect(other.url).sql("select 1")
