"""The SQL console."""

from dataclasses import dataclass
from functools import cache
from itertools import groupby, islice
from pathlib import Path

from starlette.responses import Response

from afterrun.api.results import TABLE_ROWS, as_csv, column_names, json_rows, table_cell
from afterrun.errors import AfterrunError
from afterrun.server.web.result_chart import chart_of, is_number
from afterrun.server.web.visit import Visit
from afterrun.store.user_sql import run_query

_COLUMNS = (
    "SELECT table_name, column_name, data_type FROM information_schema.columns"
    " WHERE table_catalog = 'afterrun' AND table_schema = 'main'"
    " ORDER BY table_name, ordinal_position"
)


@dataclass
class Recipe:
    title: str
    query: str


def console(visit: Visit) -> Response:
    database, query = visit.store.database, visit.text("q")
    columns = run_query(database, _COLUMNS).to_pylist()
    views = {view: list(own) for view, own in groupby(columns, lambda row: row["table_name"])}
    values = {"views": views, "recipes": recipes(), "problem": None, "table": None}
    if not query:
        return visit.page("sql", 200, **values)
    try:
        table = run_query(database, query)
    except AfterrunError as problem:
        return visit.page("sql", 400, **values | {"problem": str(problem)})
    names, rows = column_names(table), list(islice(json_rows(table), TABLE_ROWS))
    numbers = [name for name, field in zip(names, table.schema, strict=True) if is_number(field)]
    result = {"table": table, "names": names, "numbers": numbers, "rows": rows, "cell": table_cell}
    if visit.text("view") == "chart":
        result["drawn"] = chart_of(table.schema, rows, numbers, visit.text("y"))
    return visit.page("sql", 200, **values | result)


def download(visit: Visit) -> Response:
    text = as_csv(visit.store.query(visit.text("q") or ""))
    headers = {"Content-Disposition": 'attachment; filename="afterrun.csv"'}
    # Without the byte-order mark, Excel misreads accents.
    return Response(text.encode("utf-8-sig"), 200, headers, "text/csv")


@cache
def recipes() -> list[Recipe]:
    text = Path(__file__).with_name("recipes.sql").read_text("utf-8")
    parts = (part.removeprefix("-- ").split("\n", 1) for part in text.strip().split("\n\n"))
    return [Recipe(*part) for part in parts]
