"""A query's result with the types that an analysis expects, in Arrow and in pandas."""

from contextlib import suppress
from typing import Any

import pyarrow
from pyarrow import types

from afterrun.service.results import column_names

_MICROSECONDS_A_DAY = 86_400 * 10**6


def for_analysis(table: pyarrow.Table) -> pyarrow.Table:
    return pyarrow.Table.from_arrays(list(map(_usual, table.columns)), column_names(table))


def as_frame(table: pyarrow.Table, pandas: Any) -> Any:
    """Left to itself, Arrow would give objects for decimals, dates and booleans with NULLs."""
    columns = [c.cast(pyarrow.float64()) if types.is_decimal(c.type) else c for c in table.columns]
    nullable = {pyarrow.bool_(): pandas.BooleanDtype()} | dict.fromkeys(
        [pyarrow.int8(), pyarrow.int16(), pyarrow.int32(), pyarrow.int64()], pandas.Int64Dtype()
    )
    return pyarrow.Table.from_arrays(columns, table.column_names).to_pandas(
        date_as_object=False, types_mapper=nullable.get
    )


def _usual(column: pyarrow.ChunkedArray) -> pyarrow.ChunkedArray:
    with suppress(pyarrow.ArrowInvalid, OverflowError):  # what does not fit stays exact
        if column.type == pyarrow.decimal128(38, 0):  # HUGEINT, which any sum of integers is
            return column.cast(pyarrow.int64())
        if column.type == pyarrow.month_day_nano_interval():
            spans = column.to_pylist()
            if not any(span and span.months for span in spans):  # a month has no fixed length
                lengths = [
                    s and s.days * _MICROSECONDS_A_DAY + s.nanoseconds // 1000 for s in spans
                ]
                return pyarrow.chunked_array([lengths], pyarrow.duration("us"))
    return column
