"""A tool library on a real database, the wordings of SQL tools, and random agents that use them.

The wordings follow the reference MCP servers for SQLite and PostgreSQL, psql, and the usual ways to
wrap a driver. `measure` holds the simulator against the database.
"""

import csv
import io
import json
import random
import sqlite3
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import combinations

from afterrun import Call, CallContext, Unknown
from afterrun.collector.messages import decode_nested
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.assignment import learn_rules
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.simulator import fidelity
from afterrun.replay.simulators.registry import BUILT_IN, settings_of

SCHEMA = """
CREATE TABLE members (member_id {id}, full_name TEXT NOT NULL, card TEXT UNIQUE, town TEXT,
    credit NUMERIC(8, 2) NOT NULL CHECK (credit >= 0));
CREATE TABLE gear (id {id}, label VARCHAR(40) NOT NULL, fee INTEGER);
CREATE TABLE loans (id {id}, member_id INTEGER NOT NULL REFERENCES members (member_id),
    gear_id INTEGER NOT NULL REFERENCES gear (id), state TEXT DEFAULT 'out', days INTEGER, due DATE)
"""
TOWNS, STATES = ["Leeds", "Bergen", "Nantes", "Tartu"], ["out", "late", "back"]
GIVEN, FAMILY = "Ada Ben Cleo Dov Eva Finn".split(), "Holm Ito Jung Katz".split()
TABLES = ("gear", "loans", "members")


def rows_of_the_library():
    draw = random.Random(7)
    names = [f"{given} {family}" for family in FAMILY for given in GIVEN]
    members = [
        (name, f"C-{700 + at}", draw.choice([*TOWNS, None]), draw.randrange(100, 4000, 25) / 100)
        for at, name in enumerate(names)
    ]
    gear = [(name, draw.randrange(1, 9)) for name in "drill saw ladder sander jack vise".split()]
    loans = [
        (draw.randint(1, 22), draw.randint(1, 6), draw.choice(STATES), draw.randint(1, 14), day)
        for day in (f"2026-0{draw.randint(1, 9)}-1{draw.randint(0, 9)}" for _ in range(70))
    ]
    return {
        "members (full_name, card, town, credit)": members,
        "gear (label, fee)": gear,
        "loans (member_id, gear_id, state, days, due)": loans,
    }


ROWS = rows_of_the_library()


def library_script(id_column):
    def spelled(row):
        return f"({', '.join('NULL' if value is None else repr(value) for value in row)})"

    inserts = (f"INSERT INTO {t} VALUES {', '.join(map(spelled, r))}" for t, r in ROWS.items())
    return ";\n".join([SCHEMA.format(id=id_column), *inserts])


class Sqlite:
    Error, url = sqlite3.Error, "sqlite://"

    def __init__(self, path=":memory:"):
        self.connection = sqlite3.connect(path, isolation_level=None)
        self.connection.executescript(library_script("INTEGER PRIMARY KEY"))
        self.connection.execute("PRAGMA foreign_keys = ON")

    def run(self, sql, *parameters):
        """Return a statement's column names, its rows and its cursor."""
        cursor = self.connection.execute(sql, *parameters)
        names = [column[0] for column in cursor.description or []]
        return names, cursor.fetchall() if names else [], cursor

    def records(self, sql):
        names, rows, _ = self.run(sql)
        return [dict(zip(names, row, strict=True)) for row in rows]

    def state(self):
        """Return each row by its table and key. A fresh id says nothing, so new rows have none."""
        found = {}
        for table in TABLES:
            old = len(next(rows for name, rows in ROWS.items() if name.startswith(table)))
            rows = self.run(f"SELECT * FROM {table} ORDER BY 1")[1]
            found |= {(table, str(row[0])): row for row in rows if row[0] <= old}
            found[table, "new"] = sorted(str(row[1:]) for row in rows if row[0] > old)
        return found

    def close(self):
        self.connection.close()


class Postgres(Sqlite):
    """The library on a server, made anew over an open connection."""

    url = "postgresql+psycopg://"

    def __init__(self, connection):
        from psycopg import Error

        self.connection, self.Error = connection, Error
        connection.execute("DROP TABLE IF EXISTS loans, gear, members")
        connection.execute(library_script("SERIAL PRIMARY KEY"))

    def close(self):
        pass


# Wordings


@dataclass
class Tools:
    read: str
    argument: str
    answer: object
    write: str = ""
    looks: dict = field(default_factory=dict)
    """Tools about the schema: for each, its calls' arguments and the function that answers."""

    def call(self, database, name, arguments):
        if name in self.looks:
            text = self.looks[name][1](database, **arguments)
        else:
            text = self.answer(database, arguments[self.argument])
        return ToolCall(name, arguments, decode_nested(text), answered=True)

    def request(self, sql):
        is_read = sql.upper().startswith(("SELECT", "WITH"))
        return self.read if is_read else self.write or self.read, {self.argument: sql}


def catching(words):
    def wrap(function):
        def answer(database, sql):
            try:
                return function(*database.run(sql))
            except database.Error as error:
                return words.format(error)

        return answer

    return wrap


@catching("Database error: {}")
def like_the_sqlite_server(names, rows, cursor):
    records = [dict(zip(names, row, strict=True)) for row in rows]
    return str(records if names else [{"affected_rows": cursor.rowcount}])


def in_an_envelope(database, sql):
    try:
        names, rows, cursor = database.run(sql)
    except database.Error as error:
        return json.dumps({"success": False, "error": str(error)})
    if not names:
        return json.dumps({"success": True, "changes": cursor.rowcount})
    reply = {"success": True, "columns": names, "rows": rows, "row_count": len(rows)}
    return json.dumps(reply, default=str)


@catching("query failed: {}")
def with_sorted_keys(names, rows, cursor):
    """As a server in Go answers, which sorts the keys of a map."""
    records = [dict(zip(names, row, strict=True)) for row in rows]
    return json.dumps(records if names else {"rowsAffected": cursor.rowcount}, sort_keys=True)


@catching("Error: {}")
def under_a_line_of_names(names, rows, cursor):
    return f"Columns: {names}\nRows: {rows}" if names else "Statement executed successfully."


@catching("SQL error: {}")
def in_markdown(names, rows, cursor):
    if not names:
        return f"Done. {cursor.rowcount} row(s) affected."
    if not rows:
        return "The query returned no rows."
    lines = [names, ["---"] * len(names), *rows]
    table = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
    return f"Found {len(rows)} rows:\n\n{table}"


@catching("Error executing query: {}")
def in_csv(names, rows, cursor):
    if not names:
        return f"Query executed successfully. Rows affected: {cursor.rowcount}"
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows([names, *rows])
    return file.getvalue()


@catching("Error: {}")
def in_tuples(names, rows, cursor):
    return str(rows) if rows else ""


@catching("ERROR:  {}")
def like_node_postgres(names, rows, cursor):
    if not names:
        return cursor.statusmessage
    is_text = [column.type_code == 20 for column in cursor.description]  # 64-bit integers
    cells = (
        [str(v) if t and v is not None else v for v, t in zip(r, is_text, strict=True)]
        for r in rows
    )
    return json.dumps([dict(zip(names, row, strict=True)) for row in cells], indent=2, default=str)


def langchains(database):
    """Return LangChain's own wrapper of a database."""
    from langchain_community.utilities import SQLDatabase
    from sqlalchemy import StaticPool, create_engine

    if not hasattr(database, "wrapper"):
        options = {"poolclass": StaticPool, "isolation_level": "AUTOCOMMIT"}
        engine = create_engine(database.url, creator=lambda: database.connection, **options)
        database.wrapper = SQLDatabase(engine, lazy_table_reflection=True)
    return database.wrapper


def langchain_tables(database, tool_input):
    return ", ".join(langchains(database).get_usable_table_names())


def langchain_schema(database, table_names):
    return langchains(database).get_table_info_no_throw(table_names.split(", "))


def sqlite_tables(database):
    return str(database.records("SELECT name FROM sqlite_master WHERE type = 'table'"))


def sqlite_columns(database, table_name):
    return str(database.records(f"PRAGMA table_info({table_name})"))


def sqlite_schema(database):
    return ";\n".join(row[0] for row in database.run("SELECT sql FROM sqlite_master")[1] if row[0])


def postgres_columns(database, table):
    wanted = "column_name, data_type, is_nullable FROM information_schema.columns"
    sql = f"SELECT {wanted} WHERE table_name = '{table}' ORDER BY ordinal_position"
    return json.dumps(database.records(sql))


LANGCHAIN = Tools(
    "sql_db_query",
    "query",
    lambda database, sql: langchains(database).run_no_throw(sql),
    looks={
        "sql_db_list_tables": ([{"tool_input": ""}], langchain_tables),
        "sql_db_schema": ([{"table_names": "members, loans, gear"}], langchain_schema),
    },
)
WHOLE_SCHEMA = {"show_schema": ([{}], sqlite_schema)}
ON_SQLITE = {
    "reference server": Tools(
        "read_query",
        "query",
        like_the_sqlite_server,
        "write_query",
        {
            "list_tables": ([{}], sqlite_tables),
            "describe_table": ([{"table_name": name} for name in TABLES], sqlite_columns),
        },
    ),
    "langchain": LANGCHAIN,
    "envelope": Tools("db_exec", "statement", in_an_envelope),
    "markdown": Tools("ask_warehouse", "q", in_markdown, looks=WHOLE_SCHEMA),
    "sorted keys": Tools("dql", "code", with_sorted_keys),
    "names": Tools("run_query", "sql", under_a_line_of_names),
    "csv": Tools("execute_sql", "sql", in_csv, looks=WHOLE_SCHEMA),
    "tuples": Tools("lookup", "text", in_tuples, looks=WHOLE_SCHEMA),
}
POSTGRES_COLUMNS = {"columns_of": ([{"table": name} for name in TABLES], postgres_columns)}
ON_POSTGRES = {
    "langchain": LANGCHAIN,
    "node": Tools("query", "sql", like_node_postgres, looks=POSTGRES_COLUMNS),
    "markdown": Tools("ask_warehouse", "q", in_markdown, looks=POSTGRES_COLUMNS),
    "envelope": Tools("db_exec", "statement", in_an_envelope),
}


# Agents


def statements_about(member, draw):
    """Return the reads and the writes that an agent might make for one member."""
    name, card, *_ = ROWS["members (full_name, card, town, credit)"][member - 1]
    loans = ROWS["loans (member_id, gear_id, state, days, due)"]
    loan = draw.choice([at for at, one in enumerate(loans, 1) if one[0] == member] or [1])
    state, town, days = draw.choice(STATES), draw.choice(TOWNS), draw.randint(2, 9)
    who = draw.choice([f"member_id = {member}", f"card = '{card}'", f"'{name}' = full_name"])
    own = draw.choice(
        [
            f"member_id = {member}",
            f"member_id IN (SELECT member_id FROM members WHERE {who})",
            f"member_id = {member} AND state = '{state}'",
            f"member_id = {member} AND days > {days}",
            f"member_id = {member} AND (state = 'late' OR due < '2026-05-01')",
            f"id = {loan}",
            f"id IN ({loan}, {loan + 1})",
        ]
    )
    joined = f"loans l JOIN members m ON m.member_id = l.member_id WHERE m.card = '{card}'"
    reads = [
        f"SELECT * FROM members WHERE {who}",
        f"select full_name, credit from members where {who};",
        f"SELECT member_id, town FROM members WHERE full_name LIKE '{name[:3]}%'",
        f"SELECT * FROM loans WHERE {own} ORDER BY id",
        f"SELECT id, state FROM loans WHERE {own}",
        f"SELECT state, days FROM loans WHERE {own}",
        f"SELECT DISTINCT state FROM loans WHERE {own} ORDER BY 1",
        f"SELECT COUNT(*) FROM loans WHERE {own}",
        f"SELECT state, SUM(days) AS total FROM loans WHERE {own} GROUP BY state ORDER BY state",
        f"SELECT id, due FROM loans WHERE {own} ORDER BY days DESC, id LIMIT 2",
        f"SELECT l.id, l.state, m.full_name FROM {joined} ORDER BY l.id",
        f"SELECT g.label, l.days * g.fee AS cost FROM loans l LEFT JOIN gear g ON g.id = l.gear_id"
        f" WHERE l.member_id = {member} ORDER BY l.id",
        f"WITH mine AS (SELECT * FROM loans WHERE {own}) SELECT MAX(days) AS most FROM mine",
        f"SELECT card FROM members m WHERE {who} AND EXISTS"
        f" (SELECT 1 FROM loans l WHERE l.member_id = m.member_id AND l.state = '{state}')",
        f"SELECT COUNT(*) AS n FROM loans WHERE state = '{state}'",
        "SELECT SUM(credit) AS owed FROM members",
        "SELECT * FROM gear",
        f"SELECT surname FROM members WHERE {who}",
    ]
    writes = [
        f"UPDATE loans SET state = '{state}' WHERE {own}",
        f"UPDATE loans SET days = days + {days} WHERE {own}",
        f"UPDATE loans SET state = 'late' WHERE days > {days + 4}",
        f"UPDATE members SET town = '{town}' WHERE {who}",
        f"UPDATE members SET credit = credit - {days * 2}.25 WHERE {who}",
        f"UPDATE members SET town = NULL WHERE full_name LIKE '{name[:3]}%'",
        f"DELETE FROM loans WHERE {own}",
        f"DELETE FROM members WHERE {who}",
        f"INSERT INTO loans (member_id, gear_id, state, days, due)"
        f" VALUES ({member}, 2, '{state}', {days}, '2026-10-01')",
        f"INSERT INTO loans (member_id, gear_id, days) VALUES ({member}, 3, 7) RETURNING id",
    ]
    return reads, writes


def random_run(tools, member, draw, is_stored=False):
    """Return the calls of one agent. One that is stored mostly looks before it acts."""
    sqls = []
    if is_stored and draw.random() < 0.7:
        card = f"C-{699 + member}"
        sqls += [f"SELECT * FROM members WHERE card = '{card}'"]
        sqls += [f"SELECT * FROM loans WHERE member_id = {member}"]
    for _ in range(draw.randint(2, 6)):
        reads, writes = statements_about(member, draw)
        sqls.append(draw.choice(writes if draw.random() < 0.3 else reads))
    looks = [(name, given) for name, (calls, _) in tools.looks.items() for given in calls]
    return [*(looks if is_stored else []), *map(tools.request, sqls)]


def play(tools, connect, requests):
    """Return the real calls, and the state after them."""
    with closing(connect()) as database:
        return [tools.call(database, *request) for request in requests], database.state()


def learned(*conversations):
    """Return the settings that `tools learn` gives the SQL simulator for lists of calls."""
    return settings_of("sql", learn_rules(map(Conversation, conversations), Rules()))


def started(settings, calls, history=()):
    """Return a function that gives a simulator with the seed of these recorded calls."""
    seed = BUILT_IN["sql"].make(settings).recover_seed(list(history), calls, CallContext())
    seed = json.loads(json.dumps(seed))

    def start():
        simulator = BUILT_IN["sql"].make(settings)
        simulator.start(seed, CallContext())
        return simulator

    start.seed = seed
    return start


@dataclass
class Scores:
    answers: Counter = field(default_factory=Counter)
    verdicts: Counter = field(default_factory=Counter)
    live: Counter = field(default_factory=Counter)
    wrong: list = field(default_factory=list)
    gaps: list = field(default_factory=list)


def measure(tools, connect, seed, tasks=8, runs=4):
    """Store one random run a task, and score the simulator on others."""
    draw, scores = random.Random(seed), Scores()
    members = [draw.randint(1, 24) for _ in range(tasks)]
    stored = [play(tools, connect, random_run(tools, one, draw, True)) for one in members]
    settings, untouched = learned(*(calls for calls, _ in stored)), play(tools, connect, [])[1]
    assert settings.keys() == {call.name for calls, _ in stored for call in calls}
    for member, (calls, state) in zip(members, stored, strict=True):
        start = started(settings, calls)
        _score_live(scores, start(), calls, untouched, state)
        others = [play(tools, connect, random_run(tools, member, draw)) for _ in range(runs)]
        ends = []
        for run, end in [(calls, state), *others, ([], untouched)]:
            simulator = start()
            for step, real in enumerate(call for call in run if call.name in settings):
                answer = simulator.call(Call(real.name, real.arguments, step=step))
                scores.answers[kind := fidelity(answer, real)] += 1
                scores.wrong += [(real, answer, run[:step], start.seed)] * (kind == "wrong")
                scores.gaps += [(real, answer)] * (kind == "gap")
            ends.append((simulator.outcome(), end, run))
            simulator.close()
        for (one, its, run), (other, theirs, other_run) in combinations(ends, 2):
            verdict = one.same_as(other)
            kind = (
                "undecided"
                if verdict is None
                else "right"
                if verdict == (its == theirs)
                else "wrong"
            )
            scores.verdicts[kind] += 1
            scores.wrong += [("verdict", verdict, run + other_run, start.seed)] * (kind == "wrong")
    return scores


def _score_live(scores, simulator, calls, before, after):
    """Hold the outcome of observing the calls against what the database did."""
    for step, call in enumerate(calls):
        simulator.observe(Call.of(call, step))
    kind = "undecided"
    with suppress(Unknown), closing(simulator):
        changes = simulator.outcome().changes
        told = {(one.table, one.key if one.before else "new") for one in changes}
        unnamed = {table for table, key in told if key.startswith("row")}
        real = {found for found in before if before[found] != after.get(found)}
        kind = "right" if {found for found in real if found[0] not in unnamed} <= told else "wrong"
    scores.live[kind] += 1
    scores.wrong += [("live", kind, calls, None)] * (kind == "wrong")
