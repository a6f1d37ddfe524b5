"""`afterrun run --record` on promoted tasks, for each kind of simulator."""

import re
import runpy
from contextlib import closing

import afterrun
from recorded import load

BACKEND = """
import sqlite3

def mail(number):
    return f"rita.gomes{number}@acme-mail.test"

parts = {f"P-{n}": {"part_no": f"P-{n}", "stock": 3 * n, "bin": f"B{n % 9}"} for n in range(10, 40)}
plants = sqlite3.connect(":memory:", check_same_thread=False)
plants.row_factory = sqlite3.Row
plants.execute("CREATE TABLE plants (id INTEGER PRIMARY KEY, height INTEGER, keeper TEXT)")
plants.executemany("INSERT INTO plants VALUES (?, ?, ?)", [(n, 2 * n, mail(n)) for n in range(40)])

def get_part(part_no):
    return parts[part_no]

def list_parts(bin):
    return [part for part in parts.values() if part["bin"] == bin]

def api(method, path):
    number = int(path.rpartition("/")[2])
    return {"status": 200, "body": {"id": number, "votes": number - 90, "reporter": mail(number)}}

def get_room(room):
    return f"Room: {room}\\nFloor: {room[-1]}\\nStatus: dirty\\nEmail: {mail(room)}"

def read_file(path):
    return f"# About {path}\\n\\nAsk {mail(len(path))}.\\n"

def write_file(path, content):
    return f"Wrote {path}"

def run_sql(sql):
    return [dict(row) for row in plants.execute(sql)]

def open_nodes(names):
    nodes = [{"name": n, "entityType": "app", "observations": [f"by {mail(n)}"]} for n in names]
    edges = [{"from": names[0], "to": names[1], "relationType": "calls"}]
    return {"entities": nodes, "relations": edges}
"""
AGENT = """
def answer(message, env):
    return " ".join(env.call(tool, arguments).source for tool, arguments in CALLS)
"""


def reads(number):
    return [
        ("get_part", {"part_no": f"P-{10 + number}"}),
        ("list_parts", {"bin": f"B{number % 9}"}),
        ("api", {"method": "GET", "path": f"/bugs/{100 + number}"}),
        ("get_room", {"room": f"R{200 + number}"}),
        ("read_file", {"path": f"docs/n{number}.md"}),
        ("run_sql", {"sql": f"SELECT * FROM plants WHERE id = {number}"}),
        ("open_nodes", {"names": [f"app{number}", f"db{number}"]}),
    ]


def without_addresses(value):
    return re.sub(r"[\w.]+@[\w.-]+\w", "", repr(value))


def test_every_kind_of_read_is_added_without_personal_data(project):
    backend = runpy.run_path(project.write("backend.py", BACKEND))
    write = ("write_file", {"path": "docs/new.md", "content": "New.\n"})
    load(
        project,
        {n: [(t, a, backend[t](**a)) for t, a in [*reads(n), write]] for n in range(5)},
    )
    project.run("tools", "learn")
    [promoted] = project.json("promote", "run-0.", "--unchanged")
    task = project.yaml(promoted["path"]) | {"input": "See P-35, 125, R225, app25 and db25."}
    path = project.write(promoted["path"], task)
    project.write("agent.py", AGENT.replace("CALLS", repr(reads(25))))
    project.write("afterrun.yaml", {"agent": "agent:answer", "record": "backend"})

    project.run("run", "--record", "-k", 1)
    assert "acme-mail" not in path.read_text()
    with closing(afterrun.load_task(path).environment()) as environment:
        for tool, arguments in reads(25):
            answer, real = environment.call(tool, arguments), backend[tool](**arguments)
            assert not answer.estimated, tool
            assert without_addresses(answer.result) == without_addresses(real)
