"""The commands, without the names that Python lacks on Windows, its time zones, or UTF-8."""

import json
import os
import subprocess
import sys

import pytest

from helpers import ROOT, conversation, export, get_order, request, trace_id

LIKE_WINDOWS = {
    "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/like_windows"), str(ROOT)]),
    "PYTHONIOENCODING": "cp1252",
    "PYTHONTZPATH": "",
    "PYTHONWARNDEFAULTENCODING": "1",
}
ANSWER = "Feito, é já ✅ 完了 🎉"


@pytest.fixture
def run(example):
    def run(*words, status=0):
        ended = subprocess.run(
            [sys.executable, "-m", "afterrun", *map(str, words)],
            cwd=example.root,
            env=os.environ | LIKE_WINDOWS,
            capture_output=True,
        )
        assert ended.returncode == status, ended.stdout + ended.stderr
        assert b"Traceback" not in ended.stderr
        return ended

    return run


def test_the_names_are_really_gone():
    code = "from afterrun.graders.pool import os, sys; print(sys.platform, hasattr(os, 'killpg'))"
    said = subprocess.check_output([sys.executable, "-c", code], env=os.environ | LIKE_WINDOWS)
    assert said.split() == [b"win32", b"False"]


def test_traces_are_graded_read_promoted_and_backed_up(example, run):
    files, [shipped] = export("shipped")
    run(
        "import",
        *files,
        example.write("in.json", request(*conversation(get_order(), answer=ANSWER))),
    )
    assert json.loads(run("grade", "--format", "json").stdout)["verdicts"]["error"] == 0
    assert ANSWER in run("show", trace_id(1), "--format", "json").stdout.decode()
    assert b"Feito" in run("show", trace_id(1)).stdout
    assert ANSWER in run("sql", "from transcripts", "--format", "csv").stdout.decode()
    run("promote", shipped, "--name", "promoted", "--unchanged")
    for command in ("status", "failures", "tools learn", "check", "backup copy.duckdb"):
        run(*command.split())
    run("restore", "copy.duckdb", "--replace")
    run("forget", "--older-than", 36500)
    with example.serving(env=LIKE_WINDOWS) as server:
        assert server.request("/").status == 200
        assert shipped in run("sql", "select id from transcripts").stdout.decode()


def test_trials_run_once_the_sandbox_is_turned_off(example, run):
    assert b"sandbox: off" in run("run", status=2).stderr
    example.write("afterrun.yaml", example.yaml("afterrun.yaml") | {"sandbox": "off"})
    assert b"The gate holds." in run("run", "-k", 1, "--html", "report.html").stdout
    run("run", "change-address-shipped", "-k", 2, "--agent", "support.agent:careless", status=1)
    assert b"Broken" in run("compare").stdout
