"""The views, the output formats and the guards."""

import csv
import io
import math
import subprocess
import sys
from fractions import Fraction
from itertools import combinations

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from afterrun import AfterrunError, Grade
from afterrun.client import connect
from afterrun.model.diffs import OutcomeSummary
from afterrun.model.results import RunRecord, Trial
from afterrun.model.transcript import Transcript
from afterrun.project.settings import Project
from afterrun.stats.rates import pass_at_k, pass_hat_k
from afterrun.store import user_sql
from helpers import conversation, export, get_order, request

CONTRACT = {
    "spans": "trace_id span_id parent_span_id service name started_at ended_at attributes",
    "transcripts": "id source service session_id user_id attributes started_at duration_ms model "
    "harness system_prompt input final_message llm_calls input_tokens output_tokens cost_usd "
    "complete warnings",
    "messages": "transcript_id seq role content",
    "tool_calls": "transcript_id seq name arguments result error",
    "grades": "transcript_id source service started_at grader grader_version verdict score reason",
    "trials": "run_id task_id trial transcript_id status score",
    "pass_k": "run_id k tasks pass_at_k pass_hat_k",
    "grade_trends": "day source service harness grader grader_version graded passed unknown "
    "pass_rate low high",
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with connect(Project(tmp_path_factory.mktemp("store"))) as service:
        yield service


def rows(service, query):
    return service.query(query).to_pylist()


def trial(run, task, number, status, grades=()):
    transcript = Transcript(f"{run}/{task}/{number}", "trial", service=run)
    return Trial(task, number, status, None, None, transcript, list(grades), OutcomeSummary([]))


@pytest.mark.parametrize("view", CONTRACT)
def test_the_views_have_their_columns(service, view):
    types = {row["column_name"]: row["column_type"] for row in rows(service, f"describe {view}")}
    assert list(types)[: len(CONTRACT[view].split())] == CONTRACT[view].split()
    assert all(types[name] == "TIMESTAMP WITH TIME ZONE" for name in types if name.endswith("_at"))
    assert all(
        types[name] == "JSON" for name in types.keys() & {"attributes", "arguments", "result"}
    )


STATUSES = st.sampled_from(["pass", "pass", "fail", "inconclusive", "error"])


@given(st.lists(st.lists(STATUSES, max_size=6), min_size=1, max_size=3))
def test_pass_k_is_the_share_of_all_draws(service, tasks):
    run = str(hash(str(tasks)))
    service.save_trials(
        RunRecord(run, {}),
        [trial(run, str(t), n, s) for t, task in enumerate(tasks) for n, s in enumerate(task)],
    )
    found = rows(service, f"from pass_k where run_id = '{run}' order by k")
    decided = [[s == "pass" for s in task if s in ("pass", "fail")] for task in tasks]
    assert len(found) == max(map(len, decided))
    for k, row in enumerate(found, 1):
        enough = [task for task in decided if len(task) >= k]
        assert (row["k"], row["tasks"]) == (k, len(enough))
        for column, wanted, estimate in [
            ("pass_at_k", any, pass_at_k),
            ("pass_hat_k", all, pass_hat_k),
        ]:
            shares = [
                Fraction(sum(map(wanted, combinations(t, k))), math.comb(len(t), k)) for t in enough
            ]
            assert row[column] == pytest.approx(float(sum(shares) / len(shares)))
            assert [estimate(len(t), sum(t), k) for t in enough] == pytest.approx(shares)
            assert estimate(k - 1, k - 1, k) is None


@pytest.mark.parametrize(
    ("passed", "failed", "interval"),
    # The first is an example in Newcombe (1998), Statistics in Medicine 17, 857-872.
    [(81, 182, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (20, 0, (0.8389, 1)), (0, 0, (None, None))],
)
def test_trends_have_wilson_intervals_over_decided_grades(service, passed, failed, interval):
    run = f"trend-{passed}-{failed}"
    verdicts = ["pass"] * passed + ["fail"] * failed + ["unknown", "error"]
    service.save_trials(
        RunRecord(run, {}), [trial(run, "t", n, "pass", [Grade(v)]) for n, v in enumerate(verdicts)]
    )
    [row] = rows(service, f"from grade_trends where service = '{run}'")
    assert (row["graded"], row["passed"], row["unknown"]) == (passed + failed, passed, 1)
    assert row["pass_rate"] == (passed / (passed + failed) if passed + failed else None)
    assert (row["low"], row["high"]) == pytest.approx(interval, abs=1e-4)


@pytest.mark.parametrize(
    "query",
    [
        "delete from internal.trials",
        "commit; delete from internal.trials",
        "select 1; delete from internal.trials",
        "with gone as (delete from internal.trials returning *) from gone",
        "explain analyze delete from internal.trials",
        "drop view trials",
        "set enable_external_access = true",
        "copy trials to '{folder}/out.csv'",
        "from read_text('{folder}/.gitignore')",
        "from read_blob('{folder}/afterrun.duckdb')",
        "from '{folder}/afterrun.duckdb'",
        "from query('from read_blob(''{folder}/afterrun.duckdb'')')",
        "",
    ],
)
def test_a_query_can_neither_write_nor_read_files(service, query):
    service.save_trials(RunRecord("kept", {}), [trial("kept", "t", 0, "pass")])
    with pytest.raises(AfterrunError):
        service.query(query.format(folder=service.database.path.parent))
    assert len(rows(service, "from trials where run_id = 'kept'")) == 1


def test_limits_on_rows_and_time(service, monkeypatch):
    with pytest.raises(AfterrunError, match="Add a LIMIT"):
        service.query("from range(1000000000000)")
    monkeypatch.setattr(user_sql, "MAX_SECONDS", 0.3)
    with pytest.raises(AfterrunError, match="ran for over"):
        service.query("select sum(hash(range)) from range(1000000000000)")


def test_messages_and_calls_are_in_order(project):
    project.run("import", *export("parallel-error")[0])
    assert [(m["role"], m["content"]) for m in project.sql("from messages order by seq")][1:4] == [
        ("assistant", None),
        ("tool", '{"order_id": "A-200", "status": "pending", "address": "Rua Augusta, 5"}'),
        ("tool", "order not found"),
    ]
    query = "select arguments->>'order_id' as id, result is null as empty, error from tool_calls"
    assert project.sql(f"{query} order by seq") == [
        {"id": "A-200", "empty": False, "error": None},
        {"id": "A-999", "empty": True, "error": "order not found"},
    ]


def test_json_output_is_valid_whatever_the_types(project):
    query = (
        "select sum(1) as a, 2 as a, 1.5 as b, 'nan'::double as c, date '2026-03-01' as d, "
        "timestamptz '2026-03-01 10:00:00+01' as e, [1.5] as f, '{\"x\": 1}'::json as g, "
        "interval 90 seconds as h, null as i"
    )
    assert project.sql(query) == [
        {
            "a": 1,
            "a_1": 2,
            "b": 1.5,
            "c": "NaN",
            "d": "2026-03-01",
            "e": "2026-03-01T09:00:00+00:00",
        }
        | {"f": [1.5], "g": {"x": 1}, "h": "P0M0DT90S", "i": None}
    ]


def test_trace_text_stays_text_in_a_terminal_and_a_spreadsheet(support):
    text = "=cmd()[bold]\x1b]0;title\x07\x9b\u202e"
    support.load(request(*conversation(get_order(), text=text)))
    query = "select input, -1 as n from transcripts"
    for words in [("show", "0"), ("sql", query), ("show", "0", "--format", "json")]:
        shown = support.run(*words).stdout
        assert "=cmd()[bold]" in shown and not set(shown) & set("\x1b\x07\x9b\u202e")
    table = csv.reader(io.StringIO(support.run("sql", query, "--format", "csv").stdout))
    assert list(table) == [["input", "n"], [f"'{text}", "-1"]]
    command = [sys.executable, "-m", "afterrun", "sql", query, "--format", "parquet"]
    written = subprocess.run(command, cwd=support.root, capture_output=True, check=True).stdout
    assert parquet.read_table(io.BytesIO(written)).to_pylist() == [{"input": text, "n": -1}]


def test_a_newer_database_is_refused_untouched(project):
    project.sql("select 1")
    path = project.root / ".afterrun/afterrun.duckdb"
    with duckdb.connect(path) as newer:
        newer.execute("update internal.format set version = 999")
    before = path.read_bytes()
    assert "Upgrade Afterrun" in project.error("failures")
    assert path.read_bytes() == before
