"""Two collectors, an S3 server and a Ray cluster of two nodes. tests/test_cluster.py runs this."""

import json
import re
import shlex
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPException

import psutil
import pytest

from cluster import parts
from helpers import (
    NEW,
    ROOT,
    TRACES,
    conversation,
    eventually,
    export,
    get_order,
    request,
    trace_id,
)
from lakes import contents, example_in, real_requests, with_lake
from on_copies import FIX, agent_that, write_repo
from scripted_provider import scripted_provider
from trials import MOVED, SEED, write

OUR_COMPLAINT = re.compile("^(warning|error|Traceback)", re.M)  # Ray writes there too
# It says where it runs, and waits while the test holds it there.
HELD_GRADER = """
import os, pathlib, time
import afterrun

@afterrun.grader
def held(episode):
    pathlib.Path({folder!r}, f"at-{{os.getpid()}}").touch()
    while pathlib.Path({folder!r}, "hold").exists():
        time.sleep(0.05)
    return {verdict}
"""
NOSY_AGENT = """
import os, pathlib, socket, time
from support.agent import answer as real

def answer(message):
    assert os.environ["OPENAI_API_KEY"] == "from-the-command" and os.environ["LISTED"] == "yes"
    here = pathlib.Path(__file__).parent
    assert os.environ["IN_FILE"] == "yes" and not list(here.glob("evals/tasks/*"))
    assert "UNLISTED" not in "".join(path.read_text() for path in here.glob(".env"))
    assert not [name for name in os.environ if name.startswith(("AWS_SECRET", "UNLISTED", "RAY_"))]
    pathlib.Path({folder!r}, f"at-{{os.getpid()}}").touch()
    while pathlib.Path({folder!r}, "hold").exists():
        time.sleep(0.05)
    return real(message)

def connect(message):
    socket.create_connection(("127.0.0.1", 8333))
"""
VARIABLES = {"OPENAI_API_KEY": "from-the-command", "LISTED": "yes", "UNLISTED": "no"}
VARIABLES |= parts.S3_VARIABLES


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    parts.stay_at_home(tmp_path_factory.mktemp("home"))
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        s3 = pool.submit(stack.enter_context, parts.s3_server(tmp_path_factory.mktemp("s3")))
        started = stack.enter_context(parts.ray_cluster())
        s3.result()
        yield started


@pytest.fixture
def url(cluster, tmp_path, monkeypatch):
    for name, value in parts.S3_VARIABLES.items():
        monkeypatch.setenv(name, value)
    return f"s3://{parts.BUCKET}/{tmp_path.name}"


@pytest.fixture
def lake(url, tmp_path):
    return example_in(tmp_path / "project", url)


@pytest.fixture
def held(example, tmp_path_factory):
    """The folder in which the nosy agent says where it runs. It waits while `hold` is there."""
    folder = tmp_path_factory.mktemp("held")
    (folder / "hold").touch()
    example.write("nosy.py", NOSY_AGENT.format(folder=str(folder)))
    settings = {"env": ["LISTED", "IN_FILE"], "sandbox": {"write": [str(folder)]}}
    example.write("afterrun.yaml", example.yaml("afterrun.yaml") | settings)
    example.write(".env", "IN_FILE=yes\nUNLISTED_IN_FILE=no\n")
    return folder


def held_processes(command, folder, count):
    def look():
        assert command.poll() is None, command.communicate()
        return len(found := list(folder.glob("at-*"))) >= count and found

    files = eventually(look, 120)
    return [psutil.Process(int(file.name.removeprefix("at-"))) for file in files]


def node_of(process):
    return next(parent.pid for parent in process.parents() if parent.name() == "raylet")


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def kill_worker_of(trial):
    worker = next(parent for parent in trial.parents() if parent.name().startswith("ray::"))
    kill([worker, *worker.children(recursive=True)])


def test_two_collectors_and_ray_give_what_one_file_gives(lake, url, cluster, tmp_path):
    file, other = example_in(tmp_path / "file"), example_in(tmp_path / "other", url)
    loose = sorted(TRACES.glob("two-orders/claude*"))  # log records that name no trace
    file.run("import", *sorted(TRACES.glob("*/*/0*")), *loose)
    requests = list(real_requests())
    with lake.serving() as one, other.serving() as two, ThreadPoolExecutor(8) as pool:

        def send(number):
            path, kind, body = requests[number % len(requests)]
            assert (one, two)[number % 3 % 2].request(path, body, Content_Type=kind).status == 200

        list(pool.map(send, range(0, len(requests), 2)))
        assert lake.json("grade", "--ray", cluster.address)["transcripts"] > 20
        list(pool.map(send, range(len(requests))))  # the late halves, and the others again
        for path, route in zip(loose, ("logs", "traces"), strict=True):
            headers = {"Content_Type": "application/json", "Content_Encoding": "gzip"}
            assert two.request(f"/v1/{route}", path.read_bytes(), **headers).status == 200
        lake.run("grade", "--ray", cluster.address)
        lake.run("import", loose[0])  # one of them has no root, and would wait a minute for it
        found, expected = contents(lake), contents(file)
        for view, rows in expected.items():
            assert found[view] == rows, view
        assert len(expected["grades"]) > 200
        assert len(one.sql("from spans limit 1")) == 1
        failure = export("shipped")[1][0]
        assert b"A-100" in one.request(f"/transcripts/{failure}").body
    for words in (["show", failure], ["failures"]):
        assert lake.json(*words) == file.json(*words)
    assert lake.json("promote", failure, "--unchanged")[0]["transcript"] == failure


def test_a_killed_collector_or_worker_loses_and_doubles_nothing(lake, cluster, tmp_path):
    def use_grader(verdict):
        lake.write("evals/graders.py", HELD_GRADER.format(folder=str(tmp_path), verdict=verdict))

    def send(number):
        """As an exporter behind a load balancer would."""
        body = json.dumps(request(*conversation(get_order(), trace=number)))
        with suppress(OSError, HTTPException):
            if one.request("/v1/traces", body, Content_Type="application/json").status == 200:
                under_way.release()
                return
        two.send(json.loads(body))

    def counts(view, column):
        return two.sql(f"select {column} as id, count(*) as n from {view} group by 1 order by 1")

    use_grader(True)
    lake.write(
        "afterrun.yaml", lake.yaml("afterrun.yaml") | {"live": ["held"], "grader_timeout": 300}
    )
    ids, under_way = range(1, 121), threading.Semaphore(0)
    with lake.serving() as one, lake.serving() as two:
        with ThreadPoolExecutor(8) as pool:
            sent = pool.map(send, ids)
            assert all(under_way.acquire(timeout=60) for _ in range(30))
            one.process.kill()
            list(sent)
        (tmp_path / "hold").touch()
        with lake.start("grade", "--ray", cluster.address, "--watch") as watch:
            try:
                graders = held_processes(watch, tmp_path, 2)
                assert len(set(map(node_of, graders))) == 2
                for process in (graders[0].parent(), graders[0]):  # Ray's worker, and ours
                    process.kill()
                (tmp_path / "hold").unlink()
                eventually(lambda: counts("grades", "transcript_id"), 120)
                use_grader(False)  # the cluster gets the edit without a restart
                two.send(request(*conversation(get_order(), trace=121)))
                failed = "select transcript_id as id from grades where verdict <> 'pass'"
                assert eventually(lambda: two.sql(failed), 120) == [{"id": trace_id(121)}]
                eventually(lambda: not lake.json("status")["waiting_traces"])
            finally:
                watch.terminate()
            assert watch.wait() == 0 and not OUR_COMPLAINT.search(watch.stderr.read())
        for view, column, each in (
            ("spans", "trace_id", 4),
            ("transcripts", "id", 1),
            ("tool_calls", "transcript_id", 1),
            ("grade_history", "transcript_id", 1),
        ):
            assert counts(view, column) == [{"id": trace_id(n), "n": each} for n in [*ids, 121]]


def test_a_trial_is_guarded_and_outlives_its_worker(example, cluster, held):
    on_ray = ["run", "-k", 1, "--ray", cluster.address, "--agent"]
    assert "localhost:8333 was refused" in example.run(*on_ray, "nosy:connect", status=2).stdout
    assert "error: cannot load the agent" in example.run(*on_ray, "gone:answer", status=2).stderr
    with example.start(*on_ray, "nosy:answer", "--concurrency", 1, env=VARIABLES) as running:
        [trial] = held_processes(running, held, 1)
        kill_worker_of(trial)  # the only one, so there is none to turn to
        (held / "hold").unlink()
        _, complaints = running.communicate(timeout=200)
    assert running.returncode == 0, complaints


def test_the_manuals_examples_work(url, cluster, example):
    example.run("import", *export("shipped")[0])
    with_lake(example, url)
    page = (ROOT / "docs/how-to/scale.md").read_text().replace("10.0.0.5:6379", cluster.address)
    page = page.replace("my-backups", parts.BUCKET)
    commands = [line for line in re.findall(r"^afterrun .*", page, re.M) if " serve " not in line]
    for line in commands:
        example.run(*shlex.split(line.replace("--watch", ""), comments=True)[1:])
    assert len(commands) > 3 and example.sql("select count(*) > 0 as ran from trials")[0]["ran"]
    [query] = re.findall(r"^```sql\n(.*?)^```", page, re.M | re.S)
    example.sql(query)


def test_a_lake_is_backed_up_to_a_prefix_and_restored_from_it(lake, url, tmp_path):
    lake.run("import", *export("shipped")[0])
    lake.run("backup", f"{url}-backup")
    assert "is not empty" in lake.error("backup", f"{url}-backup")
    (new := example_in(tmp_path / "new", f"{url}-new")).run("restore", f"{url}-backup")
    assert contents(new) == contents(lake)


def test_a_web_app_is_started_on_the_nodes(project, cluster):
    project.write("site/Hi", "Hello from the app.")
    start = [sys.executable, "-m", "http.server", "{port}", "-b", "127.0.0.1", "-d", "site"]
    project.write("afterrun.yaml", {"agent": {"start": start, "url": "/{input}"}})
    project.write("evals/tasks/t.yaml", {"input": "Hi", "graders": [{"contains": "the app"}]})
    assert project.json("run", "--ray", cluster.address)["gate"] == "holds"


def test_the_gateway_runs_on_the_nodes(example, cluster):
    def model(seen):
        return "Done." if seen.results else write(NEW)

    shutil.copytree(ROOT / "tests/unchanged_agents", example.root, dirs_exist_ok=True)
    example.write("afterrun.yaml", {"agent": "on_pydantic_ai:streamed", "intercept": "model"})
    example.write("evals/tasks/t.yaml", {"input": "Hi", "seed": SEED, "graders": [MOVED]})
    with scripted_provider(model) as provider:
        words = ["run", "t", "-k", 2, "--ray", cluster.address]
        assert example.json(*words, env=provider.variables)["gate"] == "holds"


def test_what_cannot_be_reached_is_named(lake, cluster):
    assert "no Ray cluster answers at" in lake.error("grade", "--ray", "127.0.0.1:6")
    assert "Give HOST:PORT" in lake.error("run", "--ray", "http://127.0.0.1:8265")
    for variables in ({"AWS_ENDPOINT_URL": "http://127.0.0.1:6"}, {"AWS_SECRET_ACCESS_KEY": "no"}):
        assert "cannot use the lake at s3://" in lake.error("sql", "from spans", env=variables)


def test_trials_on_ray_get_copies_of_a_fixture_that_is_shipped_whole(project, cluster):
    write_repo(project)
    agent_that(project, FIX)
    run = ["run", "-k", 2, "--ray", cluster.address]
    assert project.json(*run)["tasks"][0]["passed"] == 2
    project.write(".gitignore", "test_calc.py\n")
    assert "differs on a Ray node" in project.run(*run, status=2).stderr


def test_trials_are_spread_isolated_and_outlive_a_node(example, cluster, held):
    """Keep it last: the cluster is left with a dead node, which Ray takes for a live one."""

    def report(text):
        return re.sub(r'"(id|run_id|transcript|started_at)": "[^"]*"', "", text)

    words = ["run", "--agent", "nosy:answer", "-k", 2, "--format", "json"]
    with example.start(*words, "--ray", cluster.address, env=VARIABLES) as running:
        assert len(set(map(node_of, held_processes(running, held, 4)))) == 2
        [node] = cluster.worker_nodes
        raylet = node.all_processes["raylet"][0].process.pid
        processes = psutil.Process(raylet).children(recursive=True)
        cluster.remove_node(node, allow_graceful=False)
        kill(processes)  # or its trials might still finish
        (held / "hold").unlink()
        said, complaints = running.communicate(timeout=200)
    assert running.returncode == 0 and not OUR_COMPLAINT.search(complaints), said + complaints
    assert example.sql("select status, count(*) as n from trials group by 1") == [
        {"status": "pass", "n": 4}
    ]
    assert report(said) == report(example.run(*words, env=VARIABLES).stdout)
    after = example.run(*words, "--ray", cluster.address, env=VARIABLES)
    assert report(after.stdout) == report(said)
