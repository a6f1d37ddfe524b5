"""examples/memory, from a trace of the real MCP memory server to a fixed agent."""

import json
import shutil

from node_agents import node, run_in_production

from helpers import ROOT, link_node_packages

EXAMPLE = ROOT / "examples/memory"
RULE = "Delete a note when it is outdated."
EXPECTED = 'entities.Marta Lind.observations=["Likes jazz", "Lives in Lyon"]'


def test_a_failure_on_the_real_server_becomes_a_task_that_the_fixed_agent_passes(project):
    shutil.copytree(
        EXAMPLE, project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "node_*")
    )
    link_node_packages(project.root)
    assert not any("afterrun" in path.read_text().lower() for path in EXAMPLE.glob("*.ts"))
    assert all(text in (EXAMPLE / "README.md").read_text() for text in (RULE, EXPECTED))

    def trial(status):
        [task] = project.json("run", "-k", 1, status=status, env=variables)["tasks"]
        [trial] = task["trials"]
        calls = f"select name from tool_calls where transcript_id = '{trial['transcript']}'"
        return trial, [call["name"] for call in project.sql(f"{calls} order by seq")]

    with node(project, "model.ts", "0") as model:
        variables = dict([model.stdout.readline().strip().split("=")], OPENAI_API_KEY="scripted")
        [reply] = run_in_production(project, variables, "Marta Lind has moved to Lyon.")
        assert "Lives in Turin; Lives in Lyon" in reply
        graph = project.root / "memory.jsonl"
        written = graph.read_bytes(), graph.stat().st_mtime_ns
        assert b'"Lives in Turin","Likes jazz","Lives in Lyon"' in written[0]

        [wrong] = project.sql("select id from transcripts")
        project.run("promote", wrong["id"], "--name", "moved", "--expect", EXPECTED)
        rules = project.yaml("evals/tools.yaml")["tools"]
        assert len(rules) == 9
        assert all(rule["simulator"] == "graph" and "learned" in rule for rule in rules.values())
        for name in ("tools.yaml", "tasks/moved.yaml"):
            assert "Marta" not in (project.root / "evals" / name).read_text()

        # Trials may write in the project, so that only `intercept` keeps them from the real file.
        project.let_trials_write()
        failed, calls = trial(status=1)
        assert failed["status"] == "fail" and "observations" in failed["reason"]
        assert calls == ["search_nodes", "add_observations", "open_nodes"]

        agent = project.root / "agent.ts"
        agent.write_text(agent.read_text().replace("anything.`", f"anything. {RULE}`"))
        passed, calls = trial(status=0)
        assert passed["status"] == "pass"
        assert calls == ["search_nodes", "delete_observations", "add_observations", "open_nodes"]
        assert project.json("show", passed["transcript"])["final_message"].count("Lives in") == 1
        assert (graph.read_bytes(), graph.stat().st_mtime_ns) == written


def test_the_example_names_the_packages_that_it_is_tested_with():
    own, tested = (
        json.loads((folder / "package.json").read_text())["dependencies"]
        for folder in (EXAMPLE, ROOT / "tests/node")
    )
    assert own.items() <= tested.items()
