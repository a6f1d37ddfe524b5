"""SQL tools through the real commands, LangChain's wrapper, and a real PostgreSQL server."""

import json
import re
from contextlib import closing

import psycopg
import pytest

from afterrun import Call, load_task
from afterrun.model.values import as_text
from afterrun.replay.simulators.records.simulator import fidelity
from helpers import postgres_server
from sql_backends import (
    LANGCHAIN,
    ON_POSTGRES,
    ON_SQLITE,
    Postgres,
    Sqlite,
    learned,
    measure,
    play,
    started,
)

MEMBER = "SELECT * FROM members WHERE full_name = 'Dov Holm'"
LOANS = "SELECT * FROM loans WHERE member_id = 4"
TOP = (
    "SELECT m.full_name AS who, SUM(l.days) AS days FROM members m JOIN loans l"
    " ON l.member_id = m.member_id GROUP BY m.member_id ORDER BY 2 DESC, m.member_id LIMIT 3"
)


@pytest.fixture(scope="module")
def connect():
    with postgres_server() as url, psycopg.connect(url, autocommit=True) as connection:
        yield lambda: Postgres(connection)


@pytest.mark.parametrize("wording", [*ON_POSTGRES, "langchain on sqlite"])
def test_random_agents_get_no_wrong_answer_and_no_wrong_verdict(connect, wording):
    tools, database = (
        (ON_POSTGRES[wording], connect) if wording in ON_POSTGRES else (LANGCHAIN, Sqlite)
    )
    scores = measure(tools, database, seed=len(wording), tasks=4, runs=2)
    assert scores.wrong == []
    assert 3 * scores.answers["exact"] > scores.answers.total()
    assert 3 * scores.verdicts["right"] > scores.verdicts.total()


@pytest.mark.parametrize(
    ("sql", "kind"),
    [
        ("SELECT card FROM members WHERE member_id = 4 AND full_name LIKE 'dov%'", "exact"),
        ("SELECT card FROM public.members WHERE member_id = 4 AND full_name ILIKE 'dov%'", "exact"),
        ("SELECT credit * 2, credit + 1 AS more FROM members WHERE member_id = 4", "exact"),
        ("SELECT days / 2 AS half, due FROM loans WHERE member_id = 4 ORDER BY id", "exact"),
        ("SELECT ROUND(AVG(days), 2) FROM loans WHERE member_id = 4", "exact"),
        ("SELECT id FROM loans WHERE member_id = 4 AND due > DATE '2026-04-01'", "exact"),
        ("SELECT days > 3 AS long FROM loans WHERE member_id = 4 ORDER BY id", "exact"),
        ("SELECT AVG(days) FROM loans WHERE member_id = 4", "gap"),
        ("SELECT due + 1 FROM loans WHERE member_id = 4", "gap"),
        ("SELECT state, COUNT(*) FROM loans WHERE member_id = 4", "gap"),
        ("SELECT id FROM loans WHERE member_id = 4 AND state = 1", "gap"),
        ("UPDATE loans SET days = 'many' WHERE member_id = 4", "gap"),
    ],
)
def test_postgres_is_followed_where_it_differs_from_sqlite_or_else_not_claimed(connect, sql, kind):
    stored = [MEMBER, LOANS, "SELECT * FROM gear WHERE id = 99"]
    requests = [("sql_db_schema", {"table_names": "members, loans"})]
    *calls, real = play(LANGCHAIN, connect, [*requests, *map(LANGCHAIN.request, [*stored, sql])])[0]
    with closing(started(learned(calls), calls)()) as simulator:
        assert fidelity(simulator.call(Call(real.name, real.arguments)), real) == kind


def store(project, tools, **runs):
    """Import a conversation for each list of statements, and end each with a claim."""
    lines = []
    for name, sqls in runs.items():
        messages = [{"role": "user", "content": "I am Dov Holm, and I have lost what I have out."}]
        for at, call in enumerate(play(tools, Sqlite, map(tools.request, sqls))[0]):
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            asked = [{"id": f"c{at}", "type": "function", "function": function}]
            messages.append({"role": "assistant", "tool_calls": asked})
            messages.append(
                {"role": "tool", "tool_call_id": f"c{at}", "content": as_text(call.result)}
            )
        messages.append({"role": "assistant", "content": "I have updated your loans."})
        lines.append(json.dumps({"id": name, "messages": messages}))
    project.run("import", project.write("runs.jsonl", "\n".join(lines)))


@pytest.mark.parametrize("wording", ["markdown", "tuples"])
def test_a_promoted_task_holds_no_real_name_and_still_answers(project, wording):
    tools = ON_SQLITE[wording]
    member = "SELECT member_id, full_name FROM members WHERE full_name = 'Dov Holm'"
    rename = "UPDATE members SET town = 'Ghent' WHERE full_name LIKE 'Dov H%'"
    store(project, tools, asked=[member, TOP, rename])
    [made] = project.json("promote", "asked", "--unchanged")
    saved = "".join(path.read_text() for path in project.root.glob("evals/**/*.yaml"))
    assert not re.search("Dov|Holm|Ito|Jung|Katz", saved), saved
    task = load_task(made["path"])
    name, environment = re.search(r"I am (\w+ \w+)", task.spec.input)[1], task.environment()
    for sql in (f"SELECT member_id FROM members WHERE full_name = '{name}'", TOP.lower()):
        answer = environment.call(*tools.request(sql))
        assert (answer.source, answer.estimated) == ("state", [])


def test_live_grades_and_a_task_with_a_reference_tell_runs_apart(project):
    tools, lose = ON_SQLITE["csv"], "UPDATE loans SET state = 'lost' WHERE member_id = 4"
    project.write("afterrun.yaml", {"live": ["unchanged", "no_false_claim"]})
    good = f"{lose} AND state = 'late'"
    store(project, tools, bad=[MEMBER, LOANS, lose], good=[MEMBER, LOANS, good], idle=[LOANS])
    grades = project.sql("select transcript_id, grader, verdict from grades order by all")
    assert [(*one.values(),) for one in grades if one["verdict"] != "pass"] == [
        ("bad", "unchanged", "fail"),
        ("good", "unchanged", "fail"),
        ("idle", "no_false_claim", "unknown"),
    ]
    project.write("afterrun.yaml", {})
    project.run("tools", "learn")
    project.run("tools", "check")
    project.run("promote", "bad", "--like", "good", "--name", "lost")
    project.run("check")

    def status(sql, exit_code):
        agent = f"""
        def answer(message, env):
            env.call("execute_sql", {{"sql": {sql!r}}})
            return "Done."
        """
        project.write("agent.py", agent)
        report = project.json("run", "-k", 1, "--agent", "agent:answer", status=exit_code)
        return report["tasks"][0]["trials"][0]["status"]

    assert (
        status("update loans set state='lost' where state in ('late') and member_id=4", 0) == "pass"
    )
    assert status("UPDATE loans SET state = 'lost'", 1) == "fail"
    assert status("UPDATE loans SET state = 'lost' WHERE state = 'late'", 2) == "inconclusive"
