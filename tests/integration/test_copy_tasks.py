"""`check`, `twin` and `promote` on tasks with a copy, and `command_passes` on simulated files."""

import pytest
from jsonschema import Draft7Validator

from afterrun import load_task
from afterrun.errors import Unknown
from afterrun.project.settings import Project
from afterrun.replay.copies.environment import policy_of
from afterrun.replay.copies.known_files import run_on_known_files
from afterrun.replay.sandbox.process import Launcher
from afterrun.replay.simulators.files.changes import Journal, outcome_of
from afterrun.replay.simulators.files.seed import tree_of
from afterrun.replay.simulators.protocol import Call
from afterrun.replay.validate.schema import task_schema
from helpers import NEW, OLD, call, conversation, get_order, request, trace_id, update_address
from on_copies import BROKEN, FIXED, ON_REPO, TESTS, agent_that, changed, trials, write_repo

PASSES = {"command_passes": "python -m unittest"}
SHOP = f"""
CREATE TABLE orders (order_id TEXT PRIMARY KEY, status TEXT, address TEXT, note TEXT);
INSERT INTO orders VALUES ('A-100', 'pending', 'elsewhere', 'kept'), ('A-200', 'new', '{OLD}', '');
"""


def test_check_plays_the_reference_and_an_idle_agent_on_copies(project):
    write_repo(project)
    tasks = {
        "solved": {"reference": {"changes": {"files": {"calc.py": {"text": FIXED}}}}},
        "wrong": {"reference": {"changes": {"files": {"calc.py": None}}}},
        "mistyped": {"reference": {"changes": {"flies": {"calc.py": None}}}},
        "by-calls": {"reference": {"calls": [{"save": {"path": "calc.py"}}]}},
        "too-easy": {
            "reference": {"changes": {"files": {"a": {"text": ""}}}},
            "graders": [{"command_passes": "true"}],
        },
        "no-reference": {"graders": [{"state": {"path": "files.new.txt.text", "equals": "add"}}]},
    }
    for name, keys in tasks.items():
        task = {"input": "Fix it.", "graders": [PASSES]} | ON_REPO | keys
        project.write(f"evals/tasks/{name}.yaml", task)
    checked = project.json("check", *tasks, status=2)["tasks"]
    assert {t["task"]: [(f["level"], f["check"]) for f in t["findings"]] for t in checked} == {
        "solved": [],
        "wrong": [("unsound", "reference")],
        "mistyped": [("unsound", "file")],
        "by-calls": [("warning", "reference")],
        "too-easy": [("unsound", "idle")],
        "no-reference": [("warning", "reference")],
    }
    assert "takes its state from a fixture" in project.error("twin", "solved")


def test_promote_lays_a_traces_records_over_a_database(example):
    example.write("fixtures/shop.sql", SHOP)
    example.load(request(*conversation(get_order("shipped"), update_address())))
    flags = ["--fixture", "fixtures/shop.sql", "--unchanged", "--name", "t"]
    [promoted] = example.json("promote", trace_id(1), *flags, "--raw")
    assert promoted["reproduced"] and promoted["warnings"] == []
    assert example.yaml("evals/tasks/t.yaml")["environment"] == {"sqlite": "fixtures/shop.sql"}

    tools = """
        import sqlite3
        sql = sqlite3.connect('fixtures/shop.db', isolation_level=None).execute
        @afterrun.tool
        def get_order(order_id):
            query = 'SELECT status, note FROM orders WHERE order_id = ?'
            return sql(query, [order_id]).fetchone()
        def update_address(order_id, address):
            sql('UPDATE orders SET address = ? WHERE order_id = ?', [address, order_id])
        """
    move = f"if get_order('A-100') == ('pending', 'kept'): update_address('A-100', {NEW!r})"
    agent_that(example, move, tools)
    flip = ["--set", "orders.A-100.status=pending", "--expect", f"orders.A-100.address={NEW}"]
    assert example.json("twin", "t", "--name", "twin", *flip)["sound"]
    found = trials(example, 0, "t", "twin", "--agent", "agent:answer")
    assert changed(example, found["t"]) == {}
    assert changed(example, found["twin"]) == {"orders.A-100.address": NEW}
    assert "does not exist" in example.error("promote", trace_id(1), "--fixture", "none")


def test_a_windows_path_and_a_placeholder_without_quotes_are_understood(project):
    text = "input: Hi\nenvironment: {workspace: fixtures\\repo, variables: {ROOT: {workspace}}}"
    settings = load_task(project.write("evals/tasks/t.yaml", text)).fixture.settings
    assert (settings.workspace, settings.variables) == ("fixtures/repo", {"ROOT": "{workspace}"})


def test_the_schema_knows_the_short_and_the_long_forms():
    short = {"sqlite": "a.db", "postgres": "shop", "mcp": "node a.js", "real": "run"}
    long = {"sqlite": {"fixture": "a.sql", "at": "a.db"}, "mcp": ["node", "a.js"]}
    is_valid = Draft7Validator(task_schema()).is_valid
    for environment in (short, long):
        assert is_valid({"input": "Hi", "environment": environment, "graders": [PASSES]})
    assert not is_valid({"input": "Hi", "environment": {"sqlite": {"file": "a.db"}}})


KNOWN = {"calc.py": BROKEN, "test_calc.py": TESTS}
IMPORTS = "import helper\n" + FIXED
LISTED = {".": "all"}


@pytest.mark.parametrize(
    "files, folders, text, command, expected",
    [
        ({}, LISTED, FIXED, "python -m unittest", 0),
        ({}, LISTED, BROKEN + "\n", "python -m unittest", 1),
        ({}, LISTED, IMPORTS, "python -m unittest", 1),
        ({"README.md": None}, LISTED, FIXED, "python -m unittest", 0),
        ({"test_more.py": None}, LISTED, FIXED, "python -m unittest", "the text of test_more.py"),
        ({"helper.py": None}, LISTED, IMPORTS, "python -m unittest", "the text of helper.py"),
        ({}, {}, FIXED, "python -m unittest", "what the folder . holds"),
        ({}, {}, FIXED, "python -m unittest test_calc.Add", 0),
        ({}, {}, BROKEN + "\n", "python -m unittest test_calc", 1),
        ({}, {}, IMPORTS, "python -m unittest test_calc", "what the folder . holds"),
        ({}, {}, FIXED, "test ! -e old.txt", "whether there is a old.txt"),
        ({}, LISTED | {"data": "some"}, FIXED, "grep -r TODO data", "the folder data holds"),
        ({}, LISTED, FIXED, "grep -q + /srv/repo/calc.py", 0),
        ({"test_a.py": "import not_here"}, LISTED, FIXED, "python -m unittest", "need not_here"),
    ],
)
def test_a_command_on_known_files_is_unknown_where_the_others_could_matter(
    project, files, folders, text, command, expected
):
    seed = {"root": "/srv/repo", "files": KNOWN | files, "folders": folders}
    tree, journal = tree_of(seed), Journal()
    tree.write("calc.py", text)
    journal.note(Call("save", {}), [(tree_of(seed), tree)])
    launcher = Launcher(policy_of(Project(project.root)), 60)
    try:
        found = run_on_known_files(
            command.split(), launcher, outcome_of([tree], journal), tree_of(seed)
        )
    except Unknown as reason:
        assert isinstance(expected, str) and expected in str(reason)
    else:
        assert (found.status, found.problem) == (expected, None)


def test_a_promoted_coding_task_runs_its_tests_with_or_without_a_fixture(project):
    write_repo(project)
    project.write("fixtures/repo/calc.py", "# an older version\n")
    project.write("afterrun.yaml", {"agent": "agent:answer", "live": [PASSES]})
    wrong = BROKEN.replace("-", "*")
    calls = [
        call("list_files", {"path": "."}, "calc.py\ntest_calc.py"),
        call("read_file", {"path": "test_calc.py"}, TESTS),
        call("read_file", {"path": "calc.py"}, BROKEN),
        call("write_file", {"path": "calc.py", "content": wrong}, "Wrote calc.py"),
        call("read_file", {"path": "calc.py"}, wrong),
    ]
    project.load(request(*conversation(*calls, text="Make the tests pass.")))
    for name, flags in {"simulated": [], "copied": ["--fixture", "fixtures/repo"]}.items():
        [promoted] = project.json("promote", trace_id(1), "--name", name, *flags)
        assert promoted["reproduced"] and "6 != 5" in promoted["grades"][0]["reason"]

    tools = """
        list_files = afterrun.tool(lambda path: os.listdir(path), name="list_files")
        @afterrun.tool
        def read_file(path): return Path(path).read_text()
        @afterrun.tool
        def write_file(path, content): Path(path).write_text(content)
        """
    agent_that(project, "write_file('calc.py', read_file('calc.py').replace('-', '+'))", tools)
    for trial in trials(project, 0, "simulated", "copied").values():
        assert changed(project, trial) == {"files.calc.py.text": FIXED}


def test_promote_lays_the_rows_that_queries_showed_over_a_database(project):
    project.write("fixtures/shop.sql", SHOP)
    rows = [{"order_id": key, "status": "shipped", "address": "Lisboa"} for key in ("A-100", "B-1")]
    select = "SELECT order_id, status, address FROM orders WHERE address = 'Lisboa'"
    calls = [
        call("query", {"sql": select}, rows),
        call(
            "query", {"sql": "SELECT note FROM orders WHERE status = 'old'"}, [{"note": "no key"}]
        ),
        call("query", {"sql": "DELETE FROM orders WHERE order_id = 'B-1'"}, []),
        call("query", {"sql": select}, rows[:1]),
    ]
    project.load(request(*conversation(*calls)))
    flags = ["--fixture", "fixtures/shop.sql", "--unchanged", "--raw"]
    [promoted] = project.json("promote", trace_id(1), *flags)
    assert promoted["reproduced"], promoted
    assert load_task(promoted["path"]).copied_tables()["orders"] == {
        "A-100": rows[0] | {"note": "kept"},
        "A-200": {"order_id": "A-200", "status": "new", "address": OLD, "note": ""},
        "B-1": rows[1] | {"note": None},
    }
