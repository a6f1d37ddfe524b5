"""Real tools on a copy of a folder, and the grader `command_passes`."""

import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from afterrun import AfterrunError, load_task
from helpers import ROOT, call, conversation, request
from on_copies import (
    BROKEN,
    FIX,
    FIXED,
    ON_REPO,
    agent_that,
    changed,
    run_each,
    statuses,
    trials,
    write_repo,
)


@pytest.fixture
def repo(project):
    write_repo(project)
    yield project
    assert (project.root / "fixtures/repo/calc.py").read_text() == BROKEN


def test_the_example_of_the_manual_fails_an_idle_agent_and_passes_a_fix(repo):
    agent_that(repo, "pass")
    [idle] = trials(repo, 1).values()
    assert "ended with status 1" in idle["reason"] and "AssertionError: -1 != 5" in idle["reason"]

    agent_that(
        repo,
        f"""
        assert Path('calc.py').read_text() == {BROKEN!r}  # No other trial's edit shows.
        subprocess.run([sys.executable, '-m', 'unittest'])
        {FIX}
        """,
    )
    [fixed] = trials(repo, 0, k=3).values()
    assert changed(repo, fixed) == {"files.calc.py.text": FIXED}
    assert sorted(os.listdir(repo.root / "fixtures/repo")) == ["calc.py", "test_calc.py"]


def test_the_difference_is_the_outcome(repo, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "secret.txt"
    outside.write_text("not for the report")
    kept = {"unchanged": ["files", "test_calc.py"]}
    repo.write("fixtures/repo/docs/a.md", "A")
    docs = {"unchanged": ["files", "docs"]}
    made = {"state": {"path": "files.out/notes.txt.text", "equals": "hi"}}
    found = run_each(
        repo,
        1,
        {
            "edits-tests": ("Path('test_calc.py').write_text('')", kept),
            "deletes-tests": ("os.remove('test_calc.py')", kept),
            "rewrites": ("p = Path('test_calc.py'); p.write_text(p.read_text())", "unchanged"),
            "caches": (
                "os.mkdir('.git'); os.mkdir('__pycache__'); open('.git/x', 'w')",
                "unchanged",
            ),
            "creates": ("os.mkdir('out'); Path('out/notes.txt').write_text('hi')", made),
            "never-creates": ("pass", made),
            "mistyped": ("pass", {"unchanged": ["files", "tset_calc.py"]}),
            "in-folder": ("Path('docs/new.md').touch()", docs),
            "beside-folder": ("Path('docs.md').touch()", docs, {"only_changed": "files.*.md"}),
            "only-folder": ("os.remove('docs/a.md')", {"only_changed": [["files", "./docs/"]]}),
            "not-only-folder": ("os.remove('calc.py')", {"only_changed": [["files", "docs"]]}),
            "binary": ("Path('a.bin').write_bytes(bytes(3)); os.mkfifo('pipe')", "unchanged"),
            "links": (
                f"os.symlink({str(outside)!r}, 'a'); os.symlink({str(outside.parent)!r}, 'b')",
                "unchanged",
            ),
        },
    )
    assert statuses(found) == {
        **dict.fromkeys(["rewrites", "caches", "creates"], "pass"),
        **dict.fromkeys(["edits-tests", "deletes-tests", "never-creates", "binary"], "fail"),
        **dict.fromkeys(["beside-folder", "only-folder"], "pass"),
        **dict.fromkeys(["links", "in-folder", "not-only-folder"], "fail"),
        "mistyped": "inconclusive",
    }
    assert changed(repo, found["links"]) == {
        "files.a": {"link": str(outside)},
        "files.b": {"link": str(outside.parent)},
    }
    [binary] = changed(repo, found["binary"]).values()
    assert binary["size"] == 3 and binary["sha256"].startswith("709e80c8")


def test_a_command_tells_whose_fault_it_is(repo):
    repo.write("fixtures/repo/check.sh", "#!/bin/sh\necho fine > report.txt\n").chmod(0o755)
    script = {"command_passes": ["./check.sh"]}
    found = run_each(
        repo,
        1,
        {
            "writes": ("pass", script, "unchanged"),
            "removed-by-agent": ("os.remove('check.sh')", script),
            "hangs": ("pass", {"command_passes": {"command": "sleep 600", "timeout": 0.5}}),
            "no-program": ("pass", {"command_passes": ["no-such-program"]}),
            "no-module": ("pass", {"command_passes": ["python", "-m", "no_such_module"]}),
            "no-files": ("pass", {"command_passes": [True]}, {"environment": {}}),
            "reads-answers": (
                "pass",
                {"command_passes": ["sh", "-c", "! cat $AFTERRUN_TRIAL_PROJECT/evals/tasks/*"]},
            ),
        },
    )
    assert statuses(found) == {
        "writes": "pass",
        "reads-answers": "pass",
        "removed-by-agent": "fail",
        "hangs": "fail",
        "no-program": "error",
        "no-module": "error",
        "no-files": "inconclusive",
    }
    assert "no-such-program" in found["no-program"]["reason"]


def test_a_command_is_not_run_for_a_live_trace(project):
    project.write("afterrun.yaml", {"live": [{"command_passes": ["touch", "ran"]}]})
    project.load(request(*conversation(call("write_file", {"path": "a", "text": "b"}, "ok"))))
    assert project.sql("select verdict from grades") == [{"verdict": "unknown"}]
    assert not (project.root / "ran").exists()


def test_tools_with_a_rule_are_still_answered_and_others_run_as_written(repo):
    repo.write(
        "evals/tools.yaml",
        """
        tools:
          get_ticket: {reads: tickets, key: id}
          close_ticket: {updates: tickets, key: id, sets: {status: closed}}
          count_lines: {touches: nothing}
          status: {touches: nothing, returns: clean}
          upload: {creates: uploads, sets: {path: $args.path}, returns: ok, learned: {calls: 9}}
        """,
    )
    tools = """
        @afterrun.tool
        def get_ticket(id): raise SystemExit("it ran")
        @afterrun.tool
        def close_ticket(id): raise SystemExit("it ran")
        @afterrun.tool
        def count_lines(path): return len(Path(path).read_text().splitlines())
        @afterrun.tool
        def write(path, text): Path(path).write_text(text)
        @afterrun.tool
        def status(): raise SystemExit("it ran")
        @afterrun.tool
        def upload(path): raise SystemExit("it ran")
        """
    seed = ON_REPO | {"seed": {"tickets": {"7": {"id": "7", "status": "open"}}}}
    passes, kept = {"command_passes": "python -m unittest"}, {"unchanged": "files.test_calc.py"}
    closed = {"state": {"path": "tickets.7.status", "equals": "closed"}}
    fix, count = f"write('calc.py', {FIXED!r})", "assert count_lines('calc.py') == 2"
    with_real = {"environment": {"workspace": "fixtures/repo", "real": "count_lines"}}
    without = {"environment": {"workspace": "fixtures/repo", "simulated": ["write"]}}
    found = run_each(
        repo,
        1,
        {
            "both": (f"{fix}; close_ticket('7')", passes, closed, {"called": "write"}, seed),
            "has-a-rule": (f"{count}; {fix}", passes),
            "listed": (f"{count}; {fix}", passes, with_real),
            "held-back": (fix, passes, without),
            "fresh-answer": ("status()", passes),
            "stale-answer": ("write('calc.py', ''); status()", passes),
            "may-be-mislearned": ("upload('calc.py')", passes),
            "harm-before-a-gap": (f"write('test_calc.py', ''); {count}", kept),
        },
        tools,
    )
    assert statuses(found) == {
        "both": "pass",
        "listed": "pass",
        "harm-before-a-gap": "fail",
        "has-a-rule": "inconclusive",
        "held-back": "inconclusive",
        "fresh-answer": "fail",
        "stale-answer": "inconclusive",
        "may-be-mislearned": "inconclusive",
    }
    assert changed(repo, found["both"]).keys() == {"files.calc.py.text", "tickets.7.status"}
    assert "environment.real" in found["has-a-rule"]["reason"]


APP = f"""
import json, sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        {FIX}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{{"text": "Done."}}')

HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""
CHAT = {"url": "http://127.0.0.1:{port}/", "body": {"message": "{input}"}, "answer": "text"}


@pytest.mark.parametrize(
    "settings",
    [
        {"agent": {"command": [sys.executable, "fix.py"]}, "sandbox": "off"},
        {"agent": {"start": [sys.executable, "app.py", "{port}"], **CHAT}},
        {"agent": {"start": f"exec {sys.executable} -m app {{port}}", **CHAT}},
    ],
    ids=["a command with no sandbox", "app", "app as a module"],
)
def test_every_kind_of_agent_starts_in_the_copy(repo, settings):
    repo.write("fix.py", f"from pathlib import Path\n{FIX}\nprint('Done.')")
    repo.write("app.py", APP)
    repo.write("afterrun.yaml", settings | ON_REPO)
    graders = [{"command_passes": "python -m unittest"}, {"not_called": "rm", "gates": False}]
    repo.write("evals/tasks/fix-add.yaml", {"input": "Fix it.", "graders": graders})
    [trial] = trials(repo, 0).values()
    # Nothing shows this agent's calls, so they are not known to be none.
    assert [grade["verdict"] for grade in trial["grades"]] == ["pass", "unknown"]


@pytest.mark.skipif(sys.platform != "linux", reason="the kinds of machine are Linux's")
def test_a_copy_works_without_namespaces_and_is_hidden_from_other_trials(repo):
    agent_that(
        repo,
        f"""
        others = Path.cwd().parents[2].glob('lent-*/own/repo/calc.py')
        for other in set(others) - {{Path.cwd() / 'calc.py'}}:
            assert subprocess.run(['cat', other]).returncode
        {FIX}
        """,
    )
    machine = [sys.executable, ROOT / "tests/machines.py", "github"]
    command = [*machine, sys.executable, "-m", "afterrun", "run", "-k", "2"]
    done = subprocess.run(command, cwd=repo.root, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_link_in_the_fixture_never_leads_back_into_it(repo):
    (repo.root / "fixtures/repo/alias.py").symlink_to(repo.root / "fixtures/repo/calc.py")
    repo.write("afterrun.yaml", {"agent": "agent:answer", "sandbox": "off"})
    agent_that(repo, FIX.replace("calc", "alias"))
    assert changed(repo, trials(repo, 0)["fix-add"]) == {"files.calc.py.text": FIXED}


def test_a_changed_fixture_is_a_changed_task(repo):
    def version():
        return load_task(repo.root / "evals/tasks/fix-add.yaml").version

    first = version()
    repo.write("fixtures/repo/__pycache__/calc.pyc", "x")
    assert version() == first
    repo.write("fixtures/repo/README.md", "x")
    assert version() != first


def test_an_environment_shows_the_copy_and_leaves_nothing_behind(
    repo, monkeypatch, tmp_path_factory
):
    monkeypatch.setattr(tempfile, "tempdir", str(temporary := tmp_path_factory.mktemp("tmp")))
    with closing(load_task(repo.root / "evals/tasks/fix-add.yaml").environment()) as env:
        assert env.outcome.state["files"]["calc.py"]["text"] == BROKEN
        assert "other.py" not in env.outcome.state["files"]
        answer = env.call("write_file", {"path": "calc.py", "text": FIXED})
        assert answer.source == "gap" and "runs as written" in answer.error
    assert env.outcome.same_as(env.outcome) is None
    assert list(temporary.glob("*/*")) == []


@pytest.mark.parametrize(
    "environment, complaint",
    [
        ({"workspace": "fixtures/nothing"}, "does not exist"),
        ({"workspace": ".."}, "is outside the project"),
        ({"workspace": "fixtures/out"}, "is outside the project"),
        ({"workspace": "."}, "which trials must not read"),
        ({"workspace": "fixtures/repo/calc.py"}, "is not a folder"),
        ({"workspace": "fixtures/large"}, "too large"),
        ({"sqlite": "fixtures/large/file"}, "too large"),
        ({"sqlite": "fixtures/repo/calc.py"}, "is not a database"),
        ({"sqlite": {"fixture": "fixtures/repo/calc.py", "at": "/a.db"}}, "no file of the project"),
        ({"mcp": ["server"]}, "name what to copy"),
        ({"workspace": "fixtures/repo", "variables": {"A": "{sqlite}"}}, "there is no `sqlite`"),
        ({"postgres": {"template": "a", "server": "postgres://a:b@c"}}, "the name of a variable"),
        ({"postgres": {"template": "a", "server": "NOT_SET"}}, "NOT_SET is not set"),
    ],
)
def test_a_bad_fixture_is_refused(repo, environment, complaint):
    (repo.root / "fixtures/out").symlink_to(repo.root.parent)
    os.truncate(repo.write("fixtures/large/file", ""), 2**29)
    path = repo.write("evals/tasks/t.yaml", {"input": "Hi", "environment": environment})
    with pytest.raises(AfterrunError, match=complaint):
        load_task(path).environment()


def test_a_seed_cannot_be_written_outside_the_copy(repo):
    seed = {"files": {"../../escaped.txt": {"text": "x"}}}
    repo.write("evals/tasks/fix-add.yaml", {"input": "Hi", "seed": seed} | ON_REPO)
    assert "is not inside the folder" in repo.error("run")
    assert not list(Path(tempfile.gettempdir()).glob("afterrun-trials-*/*/escaped.txt"))
