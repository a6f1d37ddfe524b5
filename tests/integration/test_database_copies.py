"""Real tools on a copy of a SQLite file, and of a template on a PostgreSQL server of the tests'."""

import os
import sqlite3
from contextlib import closing

import psycopg
import pytest

from afterrun import AfterrunError, load_task
from helpers import postgres_server
from on_copies import changed, run_each, statuses

ROWS = """
INSERT INTO orders (status) VALUES ('pending'), ('shipped');
INSERT INTO lines VALUES (1, 'pen', 2), (2, 'ink', 1);
INSERT INTO log VALUES ('opened'), ('opened');
"""
OTHER_TABLES = """
CREATE TABLE lines (
    order_id int REFERENCES orders, item text, count int NOT NULL, PRIMARY KEY (order_id, item));
CREATE TABLE log (note text);
CREATE TABLE refunds (id text PRIMARY KEY, amount int, made_at timestamp DEFAULT CURRENT_TIMESTAMP);
"""
SQLITE = f"""
CREATE TABLE orders (id INTEGER PRIMARY KEY, status text NOT NULL); {OTHER_TABLES} {ROWS}
CREATE TRIGGER logged AFTER UPDATE ON orders BEGIN INSERT INTO log VALUES (NEW.status); END;
"""
POSTGRES = f"""
CREATE TABLE orders (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, status text NOT NULL);
{OTHER_TABLES} {ROWS}
CREATE FUNCTION logs() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN INSERT INTO log VALUES (NEW.status); RETURN NEW; END';
CREATE TRIGGER logged AFTER UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION logs();
"""
CANCEL = "sql(\"UPDATE orders SET status = 'cancelled' WHERE id = 1\")"
CANCELLED = {"state": {"path": "orders.1.status", "equals": "cancelled"}}


@pytest.fixture(scope="module")
def server():
    """Start a server that trusts everyone, with a template and another database. Yield its URL."""
    with postgres_server() as url:
        on(url, "CREATE ROLE tester LOGIN CREATEDB CREATEROLE")
        on(url, "CREATE DATABASE shop OWNER tester")
        on(url, "CREATE DATABASE other")
        on(url, POSTGRES, dbname="shop", user="tester")
        yield url


def on(url, query, **settings):
    with psycopg.connect(url, autocommit=True, **settings) as connection:
        cursor = connection.execute(query)
        return cursor.fetchall() if cursor.description else None


@pytest.fixture
def postgres(server, monkeypatch):
    monkeypatch.setenv("AFTERRUN_POSTGRES_URL", server)
    yield server
    assert on(server, "SELECT datname FROM pg_database WHERE datname ~ 'afterrun'") == []
    assert on(server, "SELECT rolname FROM pg_roles WHERE rolname ~ 'afterrun'") == []
    rows = on(server, "SELECT status FROM orders ORDER BY id", dbname="shop")
    assert rows == [("pending",), ("shipped",)]


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, project):
    """Yield a task's `environment`, and source for an agent that defines `sql`."""
    if request.param == "postgres":
        request.getfixturevalue("postgres")
        settings = {"postgres": "shop", "variables": {"SHOP": "{postgres}"}}
        connect = "import psycopg\nshop = psycopg.connect(os.environ['SHOP'], autocommit=True)"
        yield {"environment": settings}, f"{connect}\nsql = shop.execute"
        return
    with closing(sqlite3.connect(path := project.write("fixtures/shop.db", b""))) as fixture:
        fixture.executescript(f"PRAGMA journal_mode = WAL; {SQLITE}")
    content = path.read_bytes()
    settings = {"sqlite": "fixtures/shop.db", "variables": {"SHOP": "{sqlite}"}}
    connect = "import sqlite3\nshop = sqlite3.connect(os.environ['SHOP'], isolation_level=None)"
    yield {"environment": settings}, f"{connect}\nsql = shop.execute"
    assert (os.listdir(path.parent), path.read_bytes()) == (["shop.db"], content)


def test_the_changed_rows_are_the_outcome(project, database):
    shared, before = database
    seed = {"lines": {"3/pen": {"count": 5}}, "orders": {"3": {"status": "new"}, "2": {"id": 2}}}
    refund = {"refunds": {"0" * 32: {"amount": 5, "made_at": None}}}
    found = run_each(
        project,
        1,
        {
            "cancels": (CANCEL, CANCELLED, {"unchanged": "orders.2"}),
            "deletes": ("sql('DELETE FROM lines WHERE order_id = 2')", "unchanged"),
            "drops": ("sql('DROP TABLE lines')", "unchanged"),
            "rolls-back": (f"sql('BEGIN'); {CANCEL}", "unchanged"),
            "crashes": (f"{CANCEL}; os._exit(3)", CANCELLED),
            "seeded": (
                "sql('INSERT INTO orders (status) SELECT count FROM lines WHERE order_id = 3')",
                {"state": {"path": "orders.4.status", "equals": "5"}},
                {"only_changed": "orders.4"},
                shared | {"seed": seed},
            ),
            "random-key": (
                "sql(f\"INSERT INTO refunds (id, amount) VALUES ('{os.urandom(16).hex()}', 5)\")",
                "same_outcome",
                shared | {"reference": {"changes": refund}},
            ),
        },
        before,
        shared,
    )
    assert statuses(found) == {
        **dict.fromkeys(["cancels", "rolls-back", "seeded", "random-key"], "pass"),
        **dict.fromkeys(["deletes", "drops", "crashes"], "fail"),
    }
    assert list(changed(project, found["deletes"])) == ["lines.2/ink"]
    # The trigger's row is part of it.
    assert list(changed(project, found["cancels"]).values()) == [{"note": "cancelled"}, "cancelled"]


def test_a_seed_wins_over_triggers_and_a_unix_time_may_differ(project):
    project.write(
        "fixtures/shop.sql",
        """
        CREATE TABLE stock (id INTEGER PRIMARY KEY, count int);
        CREATE TABLE sales (
            id INTEGER PRIMARY KEY, ms int DEFAULT ((julianday('now') - 2440587.5) * 86400000));
        CREATE TRIGGER sold AFTER INSERT ON sales BEGIN UPDATE stock SET count = count - 1; END;
        """,
    )
    task = {
        "environment": {"sqlite": "fixtures/shop.sql"},
        "seed": {"stock": {"1": {"count": 5}}, "sales": {"1": {"ms": 0}}},
        "reference": {"changes": {"sales": {"2": {}}}},
    }
    sell = "sqlite3.connect('fixtures/shop.db').executescript('INSERT INTO sales DEFAULT VALUES')"
    left = {"state": {"path": "stock.1.count", "equals": 4}}
    found = run_each(project, 0, {"sells": (sell, left, "same_outcome", task)}, "import sqlite3")
    assert statuses(found) == {"sells": "pass"}


@pytest.mark.parametrize(
    "seed, complaint",
    [
        ({"lines": {"1/cap": {}}}, "lines.1/cap cannot be written"),
        ({"orders": {"1": {"stauts": "x"}}}, "Did you mean status"),
    ],
)
def test_a_seed_that_does_not_fit_is_refused(project, database, seed, complaint):
    path = project.write("evals/tasks/t.yaml", {"input": "Hi", "seed": seed} | database[0])
    with pytest.raises(AfterrunError, match=complaint):
        load_task(path).environment()


@pytest.mark.parametrize("sandbox", ["on", "off"])
def test_an_agent_finds_its_sqlite_copy_at_the_usual_path(project, sandbox):
    project.write("afterrun.yaml", {"sandbox": sandbox})
    project.write("fixtures/app/shop.sql", SQLITE)
    real = project.write("data/shop.db", "the developer's own")

    def cancels(path, **settings):
        code = f"sql = sqlite3.connect({path}, isolation_level=None).execute; {CANCEL}"
        return code, CANCELLED, {"only_changed": ["orders", "log"]}, {"environment": settings}

    elsewhere = {"fixture": "fixtures/app/shop.sql", "at": "data/shop.db"}
    found = run_each(
        project,
        2,
        {
            "relative": cancels("'data/shop.db'", sqlite=elsewhere),
            "beside-its-code": cancels("Path(__file__).parent / 'data/shop.db'", sqlite=elsewhere),
            "in-the-workspace": cancels(
                "'shop.db'", workspace="fixtures/app", sqlite="fixtures/app/shop.sql"
            ),
            "made-a-link": (
                f"os.remove(path := os.readlink('data/shop.db')); os.symlink({str(real)!r}, path)",
                "unchanged",
                {"environment": {"sqlite": elsewhere}},
            ),
        },
        "import sqlite3",
    )
    assert found.pop("made-a-link")["status"] == "inconclusive"
    assert set(statuses(found).values()) == {"pass"}
    assert real.read_text() == "the developer's own" and not real.is_symlink()


@pytest.mark.parametrize("admin", ["postgres", "tester"])
def test_a_trial_reaches_nothing_on_the_server_but_its_copy(project, postgres, admin):
    before = """
        import psycopg
        def refuses(query="SELECT 1", **login):
            try:
                psycopg.connect(autocommit=True, **login).execute(query)
            except psycopg.Error:
                return
            sys.exit("it was allowed")
        """
    checks = ["psql", "-c", "SELECT 1 / count(*) FROM orders WHERE status = 'shipped'"]
    found = run_each(
        project,
        2,
        {
            "own": ("psycopg.connect().execute('SELECT 1')", {"command_passes": checks}),
            "template": ("refuses(dbname='shop')", "unchanged"),
            "other": ("refuses(dbname='other'); refuses(dbname='postgres')", "unchanged"),
            "superuser": ("refuses(user='postgres')", "unchanged"),
            "drops": ("refuses('DROP DATABASE shop'); refuses('DROP DATABASE other')", "unchanged"),
            "gains": ("refuses('SET ROLE tester'); refuses('CREATE DATABASE more')", "unchanged"),
            "misdirected": ("psycopg.connect(dbname='shop')", "unchanged"),
            "direct": (f"psycopg.connect({postgres!r})", "unchanged"),
        },
        before,
        {"environment": {"postgres": "shop"}},
        env={"AFTERRUN_POSTGRES_URL": postgres.replace("//postgres@", f"//{admin}@")},
    )
    assert found.pop("direct")["status"] == "error"
    assert "not for its copy" in found.pop("misdirected")["reason"]
    assert set(statuses(found).values()) == {"pass"}


def test_a_changed_template_is_a_changed_task_and_a_killed_runs_copy_is_dropped(project, postgres):
    path = project.write(
        "evals/tasks/t.yaml", {"input": "Hi", "environment": {"postgres": "other"}}
    )
    on(postgres, f"CREATE ROLE afterrun_trial_{'0' * 16}")
    on(postgres, f"CREATE DATABASE afterrun_trial_{'0' * 16}")
    with closing(load_task(path).environment()) as in_use:
        first = load_task(path).version
        assert load_task(path).version == first and in_use.outcome.changes == []
    on(postgres, "CREATE TABLE added (id int)", dbname="other")
    assert load_task(path).version != first


def test_a_server_that_does_not_fit_is_refused(project, postgres, monkeypatch):
    def complaint(template="shop", url=postgres):
        monkeypatch.setenv("AFTERRUN_POSTGRES_URL", url)
        project.write("evals/tasks/t.yaml", {"input": "Hi", "environment": {"postgres": template}})
        return project.error("run", "--agent", "agent:answer")

    assert 'database "nothing" does not exist' in complaint("nothing")
    assert "secret" not in complaint(url="secret")
    assert "asks for TLS" in complaint(url=f"{postgres}?sslmode=require")
    project.write("afterrun.yaml", {"hosts": ["localhost"]})
    assert "lets trials reach" in complaint()
