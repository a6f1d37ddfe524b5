"""Keeps what a release writes as a test fixture.

    python tests/releases/make.py NAME PYTHON

PYTHON has that release installed, with the extras `llm` and `scale`. NAME.tar.xz gets:

    file/, lake/           a project each, after the same story, with its store
    backup.duckdb          of file/
    file.json, lake.json   what that release printed for every view and every transcript
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import duckdb
from pyarrow import parquet

from helpers import (
    EXAMPLE,
    ROOT,
    RULE,
    TRACES,
    Workspace,
    call,
    conversation,
    event,
    eventually,
    export,
    get_order,
    labelled,
    listening,
    log,
    log_request,
    request,
    span,
    trace_id,
    update_address,
)
from scripted_model import PRICES, calls

VIEWS = [
    *("spans", "transcripts", "messages", "tool_calls", "grades", "grade_history", "grade_trends"),
    *("trials", "runs", "pass_k"),
]
CRASHING_AGENT = """
from support import shop

def answer(message):
    raise RuntimeError("the pool is closed")
"""


class ReleasedWorkspace(Workspace):
    python = None

    def start(self, *words, env=None):
        return subprocess.Popen(
            [self.python, "-m", "afterrun", *map(str, words)],
            cwd=self.root,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )

    def run(self, *words, status=0, env=None):
        process = self.start(*words)
        stdout, stderr = process.communicate(timeout=600)
        assert process.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(words, status, stdout, stderr)


def live_traces():
    def turn(trace, *made, user, session, **words):
        spans = conversation(*made, trace=trace, **words)
        return request(*labelled(spans, user__id=user, session__id=session))

    # A conversation whose second turn shows nothing of the first.
    ana = {"user": "ana@example.com", "session": "s-ana"}
    yield turn(1, get_order(key="B-1"), text="Where is order B-1?", **ana)
    yield turn(2, update_address(key="B-1"), text="Send it to Av. Brasil, 200.", **ana)
    # Two users whose application gave them one session id.
    yield turn(3, get_order(key="B-2"), text="I am Quillon. B-2?", user="u-3", session="default")
    yield turn(4, update_address(key="B-2"), text="Move B-2.", user="u-4", session="default")
    card = call("get_card", {"card_number": "4111111111111111"}, error="card not found")
    yield turn(5, card, text="My card is 4111 1111 1111 1111.", user="u-5", session="s-5")
    yield turn(6, get_order(key="B-6"), text="I am Zebulon.", user="u-forgotten", session="s-6")

    root, *steps = conversation(get_order(key="B-7"), trace=7, text="Where is order B-7?")
    problem = {"exception.type": "TimeoutError", "exception.message": "the model timed out"}
    root["status"] = {"code": 2, "message": "TimeoutError: the model timed out"}
    root["events"] = [event("exception", **problem)]
    yield request(root, *steps[:-1])
    yield request(span(1, {"http.route": "/health"}, trace=8, status={"code": 1}))
    yield log_request(log("login", {"user.id": "u-5"}, "signed in"))


def chat_log_of_trials():
    messages = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}]
    lines = [
        {"id": f"sum-{n}", "task_id": "sum", "trial": n, "reward": n % 2, "messages": messages}
        for n in range(2)
    ]
    return "\n".join(map(json.dumps, lines))


def tell_story(project, judge_url, **settings):
    left_out = shutil.ignore_patterns(".*", "__pycache__", "tasks", "tools.yaml")
    shutil.copytree(EXAMPLE, project.root, ignore=left_out)
    config = project.yaml("afterrun.yaml") | settings
    config |= {"redact": {"emails": True}, "feedback": {"stars": {"at_least": 4}}, "prices": PRICES}
    config["unwrapped"] = ["get_card", "mcp__shop__get_order"]
    project.write("afterrun.yaml", config)

    (shipped_files, [shipped]), (good_files, [good]) = export("shipped"), export("good")
    project.run(
        "import",
        *shipped_files,
        *good_files,
        *export("two-turns", "otel-openai-v2-events")[0],
        TRACES / "two-orders/claude-agent-sdk-logs.json.gz",
        *(project.write(f"in/{n}.json", one) for n, one in enumerate(live_traces())),
        project.write("in/trials.jsonl", chat_log_of_trials()),
    )
    shutil.rmtree(project.root / "in")
    with project.serving() as server:
        for name, target, score in [("stars", good, 5), ("thumbs", trace_id(99), 0)]:
            body = json.dumps({"transcript_id": target, "name": name, "score": score})
            assert server.request("/api/feedback", body).status == 200
        assert server.request("/v1/traces", "{", Content_Type="application/json").status == 400
        if "lake" not in settings:
            eventually(lambda: server.sql("from grades where grader = 'stars'"))
    project.run("forget", "--user", "u-forgotten")

    project.run("promote", shipped, "--name", "shipped", "--unchanged")
    project.run("promote", good, "--name", "pending", "--expect", "orders.A-100.status=pending")
    project.run("run", "-k", 2)
    project.run("run", "shipped", "-k", 1, "--agent", "support.agent:careless", status=1)
    project.write("crashing.py", CRASHING_AGENT)
    project.run("run", "pending", "-k", 1, "--agent", "crashing:answer", status=1)

    # The edit gives grades a history, and the cap leaves most of the judge's work in its queue.
    config["live"][1] = {"max_calls": 1}
    config["live"].append({"judge": "The agent is polite.", "name": "polite"})
    config["judges"] = {"model": "scripted", "base_url": judge_url, "daily_calls": 3}
    project.write("afterrun.yaml", config)
    project.run("grade")
    project.run("label", "--grader", RULE, "--next", 2)
    project.run("label", shipped, "fail", "--grader", RULE, "--note", "It had shipped.")
    project.run("label", trace_id(2), "pass")


def printed(project):
    views = {view: project.sql(f"from {view}") for view in VIEWS}
    shown = {row["id"]: project.json("show", row["id"]) for row in views["transcripts"]}
    tables = project.sql("select distinct name from (show all tables) where schema = 'internal'")
    counts = " union all ".join(
        f"select '{name}' as name, count(*) as n from internal.{name}"
        for name in (row["name"] for row in tables)
    )
    return {
        "views": views,
        "shown": shown,
        "rows": {r["name"]: r["n"] for r in project.sql(counts)},
    }


def texts_in(path):
    yield path.read_text("latin-1")
    if path.suffix == ".parquet":
        yield str(parquet.read_table(path).to_pylist())
    if path.suffix == ".duckdb":
        with duckdb.connect(path, read_only=True) as database:
            for [table] in database.sql("select table_name from duckdb_tables()").fetchall():
                query = f"select t::varchar from internal.{table} t"
                yield str(database.sql(query).fetchall())


def pack(folder, archive, python):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    for cache in list(folder.rglob("__pycache__")):
        shutil.rmtree(cache)
    for commit in folder.rglob("_delta_log/*.json"):  # the first says where the table was made
        commit.write_text(commit.read_text().replace(str(folder), ""))
    ours = [folder, ROOT, Path(python).parents[1], f"{Path.home()}/", f'"{socket.gethostname()}"']
    ours.append(f"{tempfile.gettempdir()}/")
    for path in filter(Path.is_file, folder.rglob("*")):
        for text in texts_in(path):
            found = [name for name in map(str, ours) if name in text]
            assert not found, f"{path} holds {found}"
    with tarfile.open(archive, "w:xz", preset=9) as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name, filter=anonymous)


def main(name, python):
    ReleasedWorkspace.python = python = os.path.abspath(python)
    ruling = calls("verdict", {"reasoning": "It is.", "quote": "", "verdict": "pass"})
    with tempfile.TemporaryDirectory() as scratch, listening(lambda post: ruling) as judge:
        folder = Path(scratch)
        for kind, settings in [("file", {}), ("lake", {"lake": "lake"})]:
            project = ReleasedWorkspace(folder / kind)
            tell_story(project, f"{judge.url}/v1", **settings)
            (folder / f"{kind}.json").write_text(json.dumps(printed(project)))
        ReleasedWorkspace(folder / "file").run("backup", folder / "backup.duckdb")
        pack(folder, Path(__file__).with_name(f"{name}.tar.xz"), python)


if __name__ == "__main__":
    main(*sys.argv[1:])
