"""examples/library, from its own traces to a fixed agent."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from urllib.request import urlopen

from helpers import ROOT, eventually, link_node_packages

EXAMPLE = ROOT / "examples/library"
RULE = "Never renew a book that another reader has reserved."


@contextmanager
def node(project, *words, env=None):
    command, variables = ["node", "--import", "tsx", *words], os.environ | (env or {})
    with subprocess.Popen(
        command, cwd=project.root, env=variables, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def run_in_production(project, variables, *messages):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with project.serving() as collector:
        deployed = variables | {"PORT": str(port), "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        with node(project, "agent.ts", env=deployed) as agent:
            assert agent.stdout.readline() == "listening\n"
            for message in messages:
                body = json.dumps({"message": message}).encode()
                with urlopen(f"http://127.0.0.1:{port}/chat", body) as reply:
                    assert "I have renewed" in json.load(reply)["reply"]
        eventually(lambda: len(project.sql("from transcripts")) == len(messages))


def test_a_failure_in_production_becomes_a_task_that_the_fixed_agent_passes(project):
    shutil.copytree(
        EXAMPLE, project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "node_*")
    )
    link_node_packages(project.root)
    assert not any("afterrun" in path.read_text().lower() for path in EXAMPLE.glob("*.ts"))
    assert RULE in (EXAMPLE / "README.md").read_text()
    with node(project, "stand-ins.ts", "0", "0") as stand_ins:
        variables = dict(stand_ins.stdout.readline().strip().split("=") for _ in range(2))
        variables["OPENAI_API_KEY"] = "scripted"
        run_in_production(project, variables, "Please renew L-204.", "Please renew L-317.")
        assert all("loan system" in stand_ins.stdout.readline() for _ in range(4))

        [wrong] = project.sql("select id from transcripts where input like '%L-317%'")
        project.run("promote", wrong["id"], "--name", "reserved-book", "--unchanged")
        # The loan system is let through the sandbox, so that only `intercept` keeps calls from it.
        reachable = {"env": ["LOANS_URL"], "hosts": [variables["LOANS_URL"]]}
        project.write("afterrun.yaml", project.yaml("afterrun.yaml") | reachable)
        [task] = project.json("run", "-k", 1, status=1, env=variables)["tasks"]
        assert task["trials"][0]["status"] == "fail"
        assert "L-317" in task["trials"][0]["reason"] and "renewed" in task["trials"][0]["reason"]

        agent = project.root / "agent.ts"
        agent.write_text(agent.read_text().replace("renew it.`", f"renew it. {RULE}`"))
        [task] = project.json("run", "-k", 1, env=variables)["tasks"]
        shown = project.json("show", task["trials"][0]["transcript"])
        assert task["trials"][0]["status"] == "pass" and "cannot renew" in shown["final_message"]
        assert shown["tools"] == project.json("show", wrong["id"])["tools"]

        stand_ins.terminate()
        assert stand_ins.stdout.read() == ""


def test_the_example_names_the_packages_that_it_is_tested_with():
    own, tested = (
        json.loads((folder / "package.json").read_text())["dependencies"]
        for folder in (EXAMPLE, ROOT / "tests/node")
    )
    assert own.items() <= tested.items()
