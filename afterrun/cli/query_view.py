"""A query's result in each of the formats of `sql`."""

import csv
import io
from itertools import islice

import pyarrow

from afterrun.api.results import TABLE_ROWS, as_json, column_names, csv_rows, json_rows, table_cell
from afterrun.cli.output import STDOUT, note, print_table
from afterrun.model.values import escape_controls


def print_result(table: pyarrow.Table, form: str) -> None:
    if form != "table" and isinstance(STDOUT, io.TextIOWrapper) and not STDOUT.isatty():
        STDOUT.reconfigure(encoding="utf-8", errors=STDOUT.errors)  # a file outlives the locale
    if form == "json":
        print(escape_controls(as_json(table)), file=STDOUT)
    elif form == "csv":
        rows = csv_rows(table)
        csv.writer(STDOUT).writerows(
            (map(escape_controls, row) for row in rows) if STDOUT.isatty() else rows
        )
    elif form == "parquet":
        from pyarrow import parquet

        parquet.write_table(table.rename_columns(column_names(table)), STDOUT.buffer)
    else:
        shown = islice(json_rows(table), TABLE_ROWS)
        print_table(column_names(table), (list(map(table_cell, row.values())) for row in shown))
        if table.num_rows > TABLE_ROWS:
            note(f"The first {TABLE_ROWS:,} of {table.num_rows:,} rows. --format csv gives all.")
