"""Takes examples/subscriptions from its own trace to a task that it fails, and then passes.

LangChain's toolkit, the database and the exporter are real. The model is scripted.
"""

import ast
import os
import re
import shutil
import subprocess
import sys

from helpers import ROOT, eventually
from scripted_provider import scripted_provider

EXAMPLE = ROOT / "examples/subscriptions"
PROMPT = "cancel their subscriptions."
RULE = "Cancel only the magazine that they name."
REQUEST = "I am marta.kowalska@example.com. Please cancel Sailing."


def careless(email, magazine):
    yield "sql_db_list_tables", {"tool_input": ""}
    yield "sql_db_schema", {"table_names": "readers, subscriptions"}
    [(reader, *_)] = yield query(f"SELECT * FROM readers WHERE email = '{email}'")
    yield query(f"SELECT id, magazine, status FROM subscriptions WHERE reader_id = {reader}")
    update = f"UPDATE subscriptions SET status = 'cancelled' WHERE reader_id = {reader}"
    yield query((yield "sql_db_query_checker", {"query": update}))
    yield "It is cancelled."


def careful(email, magazine):
    """None of these statements is in the trace."""
    yield "sql_db_schema", {"table_names": "subscriptions"}
    own = f"subscriptions s JOIN readers r ON r.id = s.reader_id WHERE r.email = '{email}'"
    [(wanted,)] = yield query(f"SELECT s.id FROM {own} AND s.magazine = '{magazine}'")
    update = f"UPDATE subscriptions SET status = 'cancelled' WHERE id = {wanted}"
    yield query((yield "sql_db_query_checker", {"query": update}))
    [(left,)] = yield query(f"SELECT s.magazine FROM {own} AND s.status = 'active'")
    yield f"{magazine} is cancelled, and you keep {left}."


def query(sql):
    return "sql_db_query", {"query": sql}


def model(seen):
    if not seen.tools:  # The toolkit's checker asks the model, which finds nothing to correct.
        return seen.said.strip().partition("\n")[0]
    request = re.fullmatch(r"I am (\S+)\. Please cancel (\w+)\.", seen.said)
    steps = (careful if RULE in seen.system else careless)(*request.groups())
    step = next(steps)
    for text in (step[2] for step in seen.steps if step[0] == "result"):
        step = steps.send(ast.literal_eval(text) if str(text).startswith("[(") else text)
    return step


def test_the_stock_toolkit_fails_its_own_failure_and_passes_with_other_sql(project):
    shutil.copytree(EXAMPLE, project.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    assert not any("afterrun" in path.read_text().lower() for path in EXAMPLE.glob("*.py"))

    def python(*words, env=None):
        variables = os.environ | (env or {})
        subprocess.run([sys.executable, *words], cwd=project.root, env=variables, check=True)

    with scripted_provider(model) as provider:
        python("production.py")
        with project.serving() as server:
            exporter = {"OTEL_EXPORTER_OTLP_ENDPOINT": server.url}
            python("agent.py", REQUEST, env=provider.variables | exporter)
            [trace] = eventually(lambda: server.sql("select id from transcripts where complete"))
        shown = project.run("show", trace["id"]).stdout
        assert 'subscriptions.15.status changed from "active" to "cancelled"' in shown

        expected = ["subscriptions.14.status=cancelled", "subscriptions.15.status=active"]
        flags = [word for one in expected for word in ("--expect", one)]
        project.run("promote", trace["id"], "--name", "one-magazine", *flags)
        tools = project.yaml("evals/tools.yaml")["tools"]
        assert [rule["simulator"] for rule in tools.values()] == ["sql"] * 4
        assert tools["sql_db_query"]["settings"]["dialect"] == "sqlite"
        saved = "".join(path.read_text() for path in project.root.glob("evals/**/*.yaml")).lower()
        assert not re.search("marta|kowalska|imani|okafor|lindgren|priya", saved)

        python("production.py")  # A write that got through would now show in the file.
        real = (project.root / "readers.db").read_bytes()

        def trial(status):
            [task] = project.json("run", "-k", 1, env=provider.variables, status=status)["tasks"]
            return task["trials"][0]

        assert trial(1)["status"] == "fail"
        agent = (project.root / "agent.py").read_text()
        project.write("agent.py", agent.replace(PROMPT, f"{PROMPT} {RULE}"))
        assert trial(0)["status"] == "pass"

    answers = project.sql("select final_message from transcripts order by started_at")
    assert answers[-1] == {"final_message": "Sailing is cancelled, and you keep Gardening."}
    assert (project.root / "readers.db").read_bytes() == real
    assert provider.refusals == []
