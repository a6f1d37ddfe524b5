"""Trials that run out of time. The runner's clock jumps once the agent is stuck, so none waits."""

import os
import select
import textwrap
import threading
import time
from types import SimpleNamespace

import psutil
import pytest

from afterrun.project.settings import Project
from afterrun.replay.agents import AgentChoice
from afterrun.workflows.run import RunOptions, run
from helpers import eventually, listening
from providers import STREAM
from scripted_model import DOWN

TIMEOUT = 300
AGENT = """
import os, subprocess, time
from pathlib import Path

HERE = Path(__file__).parent

def hang(*_, **__):
    (HERE / f"stuck-{os.getpid()}").touch()
    time.sleep(600)

def ask(path, **options):
    import requests
    url = f"{os.environ['OPENAI_BASE_URL']}/{path}/{os.getpid()}/completions"
    return requests.post(url, **options)

def answer(message):
"""


@pytest.fixture
def one_trial(project, monkeypatch):
    """Runs an agent with this body, on a clock that races while a `stuck-PID` process lives."""
    project.let_trials_write()
    skipped = [0]

    def monotonic():
        stuck = (int(path.name.removeprefix("stuck-")) for path in project.root.glob("stuck-*"))
        skipped[0] += TIMEOUT * any(map(psutil.pid_exists, stuck))
        return time.monotonic() + skipped[0]

    def wall_time():
        return time.time() + TIMEOUT * bool(skipped[0])

    clock = SimpleNamespace(monotonic=monotonic, time=wall_time)
    monkeypatch.setattr("afterrun.replay.sandbox.process.time", clock)
    monkeypatch.setattr("afterrun.replay.agents.python.time", clock)

    def run_agent(body):
        project.write("evals/tasks/t.yaml", {"input": "Hi", "graders": [{"max_calls": 0}]})
        project.write("agent.py", AGENT + textwrap.indent(textwrap.dedent(body), "    "))
        options = RunOptions(AgentChoice(agent="agent:answer", timeout=TIMEOUT), k=1)
        [task] = run(Project(project.root), [], options, lambda *_: None).tasks
        [trial] = task.trials
        return trial

    return run_agent


@pytest.fixture
def provider(project, monkeypatch):
    released = threading.Event()

    def answer(post):
        _, kind, pid, _ = post.path.split("/")
        if kind == "silent":
            (project.root / f"stuck-{pid}").touch()
            released.wait()
        return (200, "data: {}\n\n" * 100, STREAM) if kind == "stream" else DOWN

    with listening(answer) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        yield
        released.set()


def has_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_timeout_is_tried_again_alone_before_it_counts(project, one_trial):
    body = """
        (HERE / f"trial-{os.getpid()}").touch()
        if not list(HERE.glob("stuck-*")):
            hang()
        """
    assert one_trial(body).status == "pass"
    assert len(list(project.root.glob("trial-*"))) == 2


def test_a_timeout_fails_and_ends_what_the_agent_started(project, one_trial):
    os.mkfifo(project.root / "fifo")
    body = """
        os.write(os.open(HERE / "fifo", os.O_WRONLY), b"x")
        hang() if os.fork() else time.sleep(600)
        """
    reader = os.open(project.root / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    trial = one_trial(body)
    assert trial.status == "fail" and "timed out" in trial.reason
    assert os.read(reader, 9) == b"xx"
    assert select.select([reader], [], [], 60)[0], "every process that held the pipe has gone"
    assert os.read(reader, 9) == b""


@pytest.mark.parametrize(("hangs", "status"), [(True, "fail"), (False, "pass")])
def test_children_that_left_the_session_end_with_the_trial(project, one_trial, hangs, status):
    body = f"""
        apart = {{"start_new_session": True}}
        pids = [int(subprocess.check_output("sleep 600 >&- & echo $!", shell=True, **apart))]
        if {hangs}:
            pids.append(subprocess.Popen(["/bin/sleep", "600"], env={{}}, **apart).pid)
        with open(HERE / "pids", "a") as file:
            print(*pids, file=file)
        if {hangs}:
            hang()
        """
    assert one_trial(body).status == status
    pids = (project.root / "pids").read_text().split()
    assert pids and eventually(lambda: all(has_gone(int(pid)) for pid in pids))


@pytest.mark.parametrize(
    ("body", "status", "reason"),
    [
        ("ask('silent')", "error", "one request had no answer"),
        ("ask('down'); hang()", "error", "a provider was not available"),
        (
            "reply = ask('stream', stream=True); reply.raw.stream = hang; list(reply)",
            "error",
            "one request had no answer",
        ),
        ("for _ in ask('stream', stream=True): hang()", "fail", "timed out"),
    ],
    ids=["silent", "retrying", "stalled-stream", "slow-reader"],
)
def test_only_time_that_went_on_a_provider_is_not_the_agents(
    one_trial, provider, body, status, reason
):
    trial = one_trial(body)
    assert trial.status == status and reason in trial.reason
