"""Lists, reads and writes the Parquet files of a Delta table.

A file that is written becomes part of the table only when a commit names it.
"""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date, datetime, timedelta
from itertools import chain
from typing import Any, NamedTuple

import pyarrow
from deltalake import DeltaTable
from deltalake.transaction import AddAction
from pyarrow import compute, dataset, parquet

from afterrun.store.database import StorageFault
from afterrun.store.lake.layout import DAY, Layout
from afterrun.store.lake.location import KEPT_HOURS, LakeLocation

_NO_DAY = "__HIVE_DEFAULT_PARTITION__"
# Reading one row reads its whole row group, and replacing it writes its whole file again.
_GROUP_ROWS, _GROUP_BYTES = 8192, 16 * 2**20
# Prompts and histories repeat from row to row. zstd finds a repeat only within one page, and at its
# first level only if it is very near.
_COMPRESSION = {"compression": "zstd", "compression_level": 3, "data_page_size": 2 * _GROUP_BYTES}
_FILE_BYTES = 32 * 2**20
_TINY_BYTES = 2**20

_FORMAT = dataset.ParquetFileFormat(
    default_fragment_scan_options=dataset.ParquetFragmentScanOptions(pre_buffer=True)
)


class File(NamedTuple):
    """One file of a table, as Delta's log describes it."""

    path: str
    size: int
    rows: int | None
    day: date | None
    first: Any
    """The least value of the table's first column with statistics, or None. It orders the files."""
    last: Any
    written_ms: int


RowGroups = dict[File, list[int] | None]
"""The row groups to read of each file. None stands for all."""


def listed_files(delta: DeltaTable, layout: Layout) -> dict[str, File]:
    """Return the files of a table's version, by path."""
    actions, by = pyarrow.table(delta.get_add_actions(flatten=True)), [*layout.statistics, ""][0]
    names = ["path", "size_bytes", "num_records", f"partition.{DAY}", f"min.{by}", f"max.{by}"]
    columns = [
        actions[name].to_pylist() if name in actions.column_names else [None] * actions.num_rows
        for name in [*names, "modification_time"]
    ]
    return {file.path: file for file in map(File, *columns)}


def as_dataset(location: LakeLocation, layout: Layout, parts: RowGroups) -> dataset.Dataset:
    own, day = location.files_of(layout.name), compute.field(DAY)
    fragments = [
        _FORMAT.make_fragment(
            file.path,
            own,
            (day == file.day if file.day else day.is_null()) if layout.partitions else None,
            groups,
            file_size=file.size,
        )
        for file, groups in parts.items()
    ]
    return dataset.FileSystemDataset(fragments, layout.schema, _FORMAT, own)


def read_pieces(
    location: LakeLocation, layout: Layout, files: list[File], kept: compute.Expression | None
) -> Iterator[pyarrow.Table]:
    """Read the rows that pass a filter, a row group at a time. If a file is gone, raise at once."""
    fragments = as_dataset(location, layout, dict.fromkeys(files)).get_fragments()
    groups = [group for one in fragments for group in one.split_by_row_group()]
    return (group.to_table(layout.schema, filter=kept) for group in groups)


def write_files(location: LakeLocation, layout: Layout, rows: pyarrow.Table) -> list[AddAction]:
    """Write rows to a new file for each of their days."""
    if not layout.partitions:
        return write_file(location, layout, None, [rows])
    added, column = [], compute.field(DAY)
    for day in rows[DAY].unique().to_pylist():
        own = rows.filter(column == day if day else column.is_null())
        added += write_file(location, layout, day, [own])
    return added


def write_file(
    location: LakeLocation,
    layout: Layout,
    day: date | None,
    pieces: Iterable[pyarrow.Table],
    prefix: str = "part",
) -> list[AddAction]:
    """Write rows of one day to a new file, piece by piece. If there are none, write no file."""
    groups = _row_groups(piece.drop_columns(layout.partitions) for piece in pieces)
    if (first := next(groups, None)) is None:
        return []
    partition = {name: day.isoformat() if day else None for name in layout.partitions}
    folder = "".join(f"{name}={value or _NO_DAY}/" for name, value in partition.items())
    path, narrow = _new_path(folder + prefix), []
    if folder:
        location.make_folder(f"{layout.name}/{folder}")
    with location.files_of(layout.name).open_output_stream(path) as file:
        with parquet.ParquetWriter(
            file, first.schema, write_statistics=layout.statistics, **_COMPRESSION
        ) as writer:
            for group in chain([first], groups):
                writer.write_table(group)
                narrow.append(group.select(layout.statistics))
        size = file.tell()
    return [AddAction(path, size, partition, int(time.time() * 1000), True, _stats(narrow))]


def renew_if_old(location: LakeLocation, layout: Layout, added: AddAction) -> None:
    """Give a file a new path and time, if it has waited long for its commit.

    Compaction removes an old file that is in no commit, and a table that names it is unreadable.
    """
    if time.time() - added.modification_time / 1000 < KEPT_HOURS * 3600 / 2:
        return
    files, path = location.files_of(layout.name), _new_path(added.path.rpartition("-")[0])
    try:
        files.copy_file(added.path, path)
    except FileNotFoundError:
        raise StorageFault(
            f"new rows for the lake's table {layout.name} waited over an hour for their commit, "
            "and compaction has removed them. Try again."
        ) from None
    files.delete_file(added.path)
    added.path, added.modification_time = path, int(time.time() * 1000)


def worth_merging(files: Iterable[File]) -> Iterator[list[File]]:
    """Group the small files of each day, in order of time. A group may have a single file."""
    days: dict[date | None, list[list[File]]] = defaultdict(lambda: [[]])
    size: dict[date | None, int] = defaultdict(int)
    for file in sorted(files, key=lambda file: (file.first is None, file.first, file.written_ms)):
        if file.size >= _FILE_BYTES // 2:
            yield [file]
            continue
        if size[file.day] + file.size > _FILE_BYTES:
            days[file.day].append([])
            size[file.day] = 0
        days[file.day][-1].append(file)
        size[file.day] += file.size
    for group in chain.from_iterable(days.values()):
        # A file is not written again and again for the sake of a few more rows.
        for file in sorted(group, key=lambda file: -file.size)[:-1]:
            if file.size < max(_TINY_BYTES, 2 * sum(f.size for f in group if f is not file)):
                break
            group.remove(file)
            yield [file]
        yield group


def _new_path(start: str) -> str:
    return f"{start}-{os.urandom(16).hex()}.parquet"


def _row_groups(pieces: Iterable[pyarrow.Table]) -> Iterator[pyarrow.Table]:
    """Split and join the pieces into row groups, each within twice the limits."""
    held, rows, size = [], 0, 0
    for piece in pieces:
        step = min(_GROUP_ROWS, piece.num_rows * _GROUP_BYTES // max(piece.nbytes, 1) + 1)
        for start in range(0, piece.num_rows, step):
            held.append(part := piece.slice(start, step))
            rows, size = rows + part.num_rows, size + part.nbytes
            if rows >= _GROUP_ROWS or size >= 0.8 * _GROUP_BYTES:
                yield pyarrow.concat_tables(held)
                held, rows, size = [], 0, 0
    if held:
        yield pyarrow.concat_tables(held)


def _stats(groups: list[pyarrow.Table]) -> str:
    """Return a file's statistics, from its row groups with only the columns that have any."""
    rows = pyarrow.concat_tables(groups)
    ends = {name: compute.min_max(rows[name]).as_py() for name in rows.column_names}
    known = {name: end for name, end in ends.items() if end["min"] is not None}
    return json.dumps(
        {
            "numRecords": sum(group.num_rows for group in groups),
            "minValues": {name: _bound(end["min"], 0) for name, end in known.items()},
            "maxValues": {name: _bound(end["max"], 999) for name, end in known.items()},
            "nullCount": {name: rows[name].null_count for name in ends},
        }
    )


def _bound(value: datetime | float, margin: int) -> str | float:
    """Format a minimum or maximum for Delta's log, which holds times in whole milliseconds."""
    if not isinstance(value, datetime):
        return value
    rounded = (value + timedelta(microseconds=margin)).isoformat(timespec="milliseconds")
    return rounded.replace("+00:00", "Z")
