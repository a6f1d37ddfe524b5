"""A Delta table's Parquet files: writing them, and finding those that hold some rows."""

import json
import os
import time
from collections.abc import Iterator
from datetime import datetime, timedelta

import pyarrow
from deltalake.transaction import AddAction
from pyarrow import compute, dataset, parquet

from afterrun.store.lake.layout import DAY, Layout
from afterrun.store.lake.place import Place

ROW_GROUP = 8192
_NO_DAY = "__HIVE_DEFAULT_PARTITION__"


def write(location: Place, layout: Layout, rows: pyarrow.Table) -> Iterator[AddAction]:
    """They count for nothing until a commit names them."""
    files = location.files_of(layout.name)
    for partition, own in _by_partition(layout, rows):
        folder = "".join(f"{name}={value or _NO_DAY}/" for name, value in partition.items())
        path = f"{folder}part-{os.urandom(16).hex()}.parquet"
        if location.is_folder and folder:
            files.create_dir(folder)
        with files.open_output_stream(path) as file:
            parquet.write_table(own, file, ROW_GROUP, compression="zstd")
            size = file.tell()
        yield AddAction(path, size, partition, int(time.time() * 1000), True, _stats(layout, own))


def holding(files: dataset.FileSystemDataset, test: compute.Expression) -> dataset.Dataset:
    """Ids are random, so no statistics rule a file out. This reads only the tested columns."""
    batches = files.to_batches(columns=["__filename"], filter=test)
    paths = {batch[0][0].as_py() for batch in batches if batch.num_rows}
    return only(files, paths)


def only(files: dataset.FileSystemDataset, paths: set[str]) -> dataset.FileSystemDataset:
    chosen = [fragment for fragment in files.get_fragments() if fragment.path in paths]
    return dataset.FileSystemDataset(chosen, files.schema, files.format, files.filesystem)


def _by_partition(
    layout: Layout, rows: pyarrow.Table
) -> Iterator[tuple[dict[str, str | None], pyarrow.Table]]:
    if layout.partitions:
        for day in rows[DAY].unique().to_pylist():
            own = rows.filter(compute.field(DAY) == day if day else compute.field(DAY).is_null())
            yield {DAY: day and day.isoformat()}, own.drop_columns(DAY)
    elif rows.num_rows:
        yield {}, rows


def _stats(layout: Layout, rows: pyarrow.Table) -> str:
    ends = {name: compute.min_max(rows[name]).as_py() for name in layout.statistics}
    known = {name: end for name, end in ends.items() if end["min"] is not None}
    return json.dumps(
        {
            "numRecords": rows.num_rows,
            "minValues": {name: _bound(end["min"], 0) for name, end in known.items()},
            "maxValues": {name: _bound(end["max"], 999) for name, end in known.items()},
            "nullCount": {name: rows[name].null_count for name in ends},
        }
    )


def _bound(value: datetime | float, margin: int) -> str | float:
    """Delta's log has times in milliseconds."""
    if not isinstance(value, datetime):
        return value
    rounded = (value + timedelta(microseconds=margin)).isoformat(timespec="milliseconds")
    return rounded.replace("+00:00", "Z")
