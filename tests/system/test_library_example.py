"""examples/library, from its own traces to a fixed agent."""

import json
import shutil

from node_agents import node, run_in_production

from helpers import ROOT, link_node_packages

EXAMPLE = ROOT / "examples/library"
RULE = "Never renew a book that another reader has reserved."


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
        asked = "Please renew L-204.", "Please renew L-317."
        assert all("I have renewed" in one for one in run_in_production(project, variables, *asked))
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
