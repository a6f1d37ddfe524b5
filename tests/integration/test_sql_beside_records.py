"""An agent that reaches one table both with SQL and with record tools."""

import json
from contextlib import closing

from afterrun import load_task
from sql_backends import Sqlite


def look(loan):
    return "run_sql", {"sql": f"SELECT * FROM loans WHERE id = {loan}"}


def get(loan):
    return "get_loan", {"loan_id": loan}


def lose(loan):
    return "update_loan", {"loan_id": loan, "state": "lost"}


def lose_by_sql(loan):
    return "run_sql", {"sql": f"UPDATE loans SET state = 'lost' WHERE id = {loan}"}


def real(requests):
    """Return the replies of a real database."""
    replies = []
    with closing(Sqlite().connection) as connection:
        for name, given in requests:
            if name == "update_loan":
                connection.execute("UPDATE loans SET state = :state WHERE id = :loan_id", given)
            one = "SELECT id AS loan_id, state, days FROM loans WHERE id = :loan_id"
            cursor = connection.execute(given.get("sql", one), given)
            names = [column[0] for column in cursor.description or ()]
            rows = [dict(zip(names, row, strict=True)) for row in cursor]
            reply = rows if names else {"changes": cursor.rowcount}
            replies.append(reply if name == "run_sql" else rows[0])
    return replies


def chat(requests):
    messages = [{"role": "user", "content": "I have lost it."}]
    for at, ((name, given), reply) in enumerate(zip(requests, real(requests), strict=True)):
        function = {"name": name, "arguments": json.dumps(given)}
        asked = [{"id": f"c{at}", "type": "function", "function": function}]
        messages.append({"role": "assistant", "tool_calls": asked})
        messages.append({"role": "tool", "tool_call_id": f"c{at}", "content": json.dumps(reply)})
    return [*messages, {"role": "assistant", "content": "Thank you."}]


def test_neither_kind_of_tool_answers_from_a_copy_that_is_out_of_date(project):
    runs = {
        "both": [look(11), get(11), lose(11), look(11)],
        "late-look": [get(12), lose(12), look(12)],
        "late-get": [look(13), lose_by_sql(13), get(13)],
        "idle": [get(14), look(14)],
        "other": [get(15), lose(15), get(16), lose(16)],
    }
    lines = (json.dumps({"id": name, "messages": chat(run)}) for name, run in runs.items())
    project.write("afterrun.yaml", {"live": ["unchanged"]})
    project.run("import", project.write("runs.jsonl", "\n".join(lines)))
    project.run("tools", "learn")
    project.run("tools", "check")
    project.run("grade")
    grades = project.sql("select transcript_id, verdict from grades")
    assert {one["transcript_id"]: one["verdict"] for one in grades} == {
        "both": "fail",
        "late-look": "fail",
        "late-get": "unknown",
        "idle": "pass",
        "other": "fail",
    }

    def play(name, requests):
        """Return how many calls were gaps, and the outcome. Each other answer must be right."""
        path = project.root / f"evals/tasks/{name}.yaml"
        if not path.exists():
            project.run("promote", name, "--name", name, "--raw", "--keep-duplicates")
        with closing(load_task(path).environment()) as env:
            answers = [env.call(*request) for request in requests]
        pairs = [p for p in zip(answers, real(requests), strict=True) if p[0].source != "gap"]
        assert [answer.result for answer, _ in pairs] == [reply for _, reply in pairs]
        return len(answers) - len(pairs), env.outcome

    for name in ("both", "late-look", "late-get"):
        assert play(name, runs[name])[0] == 0
    gaps, idle = play("both", [look(11), get(11), look(11)])
    assert (gaps, idle.changes) == (0, [])
    gaps, lost = play(
        "both", [lose(11), ("run_sql", {"sql": "SELECT state FROM loans WHERE id = 11"})]
    )
    assert (gaps, lost.value("loans.11.state")) == (1, "lost")
    assert play("both", [lose_by_sql(11)])[1].same_as(lost) is None
    assert play("late-look", [look(12)])[0] == 1
    assert play("late-get", [look(13), get(13)])[0] == 1
