"""Queries that would make one enormous value, and the encoding of what `sql` writes."""

import pytest

from afterrun.errors import AfterrunError
from afterrun.store.file import FileDatabase
from afterrun.store.user_sql import run_query


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    database = FileDatabase(tmp_path_factory.mktemp("store") / "afterrun.duckdb")
    yield database
    database.close()


@pytest.mark.parametrize(
    "query",
    [
        "select len(range(20000))",
        "select system.main.GENERATE_SERIES(20000)",
        "select 'x'.repeat(20000)",
        "from repeat(repeat('x', 20000), 1)",
        "from unnest(range(20000))",
        "select array_resize([1], 20000)",
        "select bitstring('1', 20000)",
        "select lpad('x', 20000, ' ')",
        "select rpad('x', 200 * 100, ' ')",
        "select printf('%20000d', 1)",
        "select printf('%.*f', 20000, 1.0)",
        "select printf('%' || '20000d', 1)",
        "select f.printf('a') from (select '%20000s' as f)",
        "select format('{:>20000}', 1)",
        "select format('{:{}}', 1, 20000)",
        "select null::int[200][200]",
    ],
)
def test_what_could_make_a_huge_value_is_refused(database, query):
    with pytest.raises(AfterrunError, match="too large for the store's memory"):
        run_query(database, query)


@pytest.mark.parametrize(
    "query",
    [
        "from range(3), generate_series(1, 2), repeat('x', 2)",
        "select lpad('7', 3, '0'), s.rpad(5, '.'), bar(1, 0, 2, 20) from (select 'a' as s)",
        "select printf('%5.1f%% in 2026', 1.0), format('{:.2f} of {}', 1.0, 20000)",
        "select [1, 2]::int[2], [[1]]::int[][], 1::decimal(18, 3), null::struct(a int[])",
    ],
)
def test_ordinary_formatting_and_series_work(database, query):
    assert run_query(database, query).num_rows


@pytest.mark.parametrize("form", ["csv", "json"])
def test_output_for_programs_is_utf8_in_any_locale(project, form):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = project.run("sql", "select chr(231) as c", "--format", form, env=ascii_only)
    assert "ç" in done.stdout
