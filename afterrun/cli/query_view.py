"""A query's result in each of the formats of `sql`."""

import csv
import io
from itertools import islice

import pyarrow

from afterrun.cli.output import STDOUT, note, one_line, print_table, safe
from afterrun.model.values import Json, as_text
from afterrun.service.results import as_json, column_names, json_rows

TABLE_ROWS = 1000
TABLE_CELL = 200


def print_result(table: pyarrow.Table, form: str) -> None:
    if form != "table" and isinstance(STDOUT, io.TextIOWrapper) and not STDOUT.isatty():
        STDOUT.reconfigure(encoding="utf-8", errors=STDOUT.errors)  # a file outlives the locale
    if form == "json":
        print(safe(as_json(table)), file=STDOUT)
    elif form == "csv":
        writer = csv.writer(STDOUT)
        writer.writerow(map(_csv_cell, column_names(table)))
        writer.writerows(map(_csv_cell, row.values()) for row in json_rows(table))
    elif form == "parquet":
        from pyarrow import parquet

        parquet.write_table(table.rename_columns(column_names(table)), STDOUT.buffer)
    else:
        rows = islice(json_rows(table), TABLE_ROWS)
        print_table(column_names(table), ([_table_cell(v) for v in row.values()] for row in rows))
        if table.num_rows > TABLE_ROWS:
            note(f"The first {TABLE_ROWS:,} of {table.num_rows:,} rows. --format csv gives all.")


def _table_cell(value: Json) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 1 else str(round(value, 3))
    return "NULL" if value is None else one_line(as_text(value), TABLE_CELL)


def _csv_cell(value: Json) -> str:
    text = "" if value is None else as_text(value)
    # A spreadsheet would run such text as a formula.
    if isinstance(value, str) and text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")):
        text = f"'{text}"
    return safe(text) if STDOUT.isatty() else text
