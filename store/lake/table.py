"""Reads and writes one of the store's tables as a Delta table.

Each change to a table is one commit, and Delta's log decides which process came first.
"""

import json
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

import pyarrow
from deltalake import CommitProperties, DeltaTable, Schema, WriterProperties
from deltalake.exceptions import CommitFailedError
from deltalake.transaction import AddAction, RemoveAction
from pyarrow import compute, dataset, fs, parquet

from afterrun.store.database import Cursor, StorageFault

_S3 = "s3://"
_S3_TRIES = 3

_DAY = "day"
# Queries skip files by these columns. None holds text, which the log would keep after `forget`.
_STATISTICS = ("batch", "received_at", "happened_at", "started_at", "ended_at")

_DELTA_TYPES = {"UBIGINT": "DECIMAL(20, 0)", "JSON": "VARCHAR"}
_FROM_NS = "make_timestamptz(nullif({} // 1000, 0)::BIGINT)"
_ADDED_COLUMNS = {
    "spans": {
        "started_at": _FROM_NS.format("start_ns"),
        "ended_at": _FROM_NS.format("end_ns"),
        _DAY: f"{_FROM_NS.format('start_ns')}::DATE",
    },
    "logs": {_DAY: f"{_FROM_NS.format('time_ns')}::DATE"},
    "transcripts": {_DAY: "started_at::DATE"},
    "grades": {_DAY: "started_at::DATE"},
}
# Delta commits one table at a time. A table that leads a reader or a rerun to other rows is
# committed after those rows, so that interrupted work is found and done again.
_COMMIT_ORDER = {"past_grades": -1, "judge_queue": 1, "transcripts": 2, "arrivals": 3}
_COLLECTOR_TABLES = ("spans", "logs", "joins", "arrivals", "refusals")

_ROW_GROUP = 8192
_NO_DAY = "__HIVE_DEFAULT_PARTITION__"

_FILE_BYTES = 32 * 2**20  # replacing one row writes its whole file again
_KEPT_HOURS = 1
"""How long a file that was replaced stays, for the queries that are still reading it."""
_RETRY_SECONDS = 60
_SETTINGS = {
    "delta.deletedFileRetentionDuration": f"interval {_KEPT_HOURS} hours",
    "delta.logRetentionDuration": f"interval {_KEPT_HOURS} hours",
    "delta.checkpointInterval": "20",
}
FAIL_ON_CONFLICT = CommitProperties(max_commit_retries=0)


class LakeLocation:
    """Says where a lake is, and how deltalake and Arrow each reach it."""

    def __init__(self, url: str) -> None:
        """`url` is an S3 bucket with a prefix, or the absolute path of a folder."""
        self.url = url
        self.is_folder = not url.startswith(_S3)
        self._endpoint = os.environ.get("AWS_ENDPOINT_URL")
        self._region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")

    @property
    def options(self) -> dict[str, str]:
        """Return deltalake's storage options.

        Retries are few, because it is better to tell an exporter to try again than to keep it
        waiting.
        """
        if self.is_folder:
            return {}
        options = {"max_retries": str(_S3_TRIES), "retry_timeout": "20s"}
        if (self._endpoint or "").startswith("http://"):
            options["allow_http"] = "true"
        return options

    def files_of(self, table: str) -> fs.FileSystem:
        """Return Arrow's own file system for a table's folder.

        With deltalake's file system, a query that stops early can hang the process.
        """
        return fs.SubTreeFileSystem(f"{self.url.removeprefix(_S3)}/{table}", self._filesystem)

    @contextmanager
    def reporting_faults(self) -> Iterator[None]:
        """Turn any error into a StorageFault, since deltalake also raises plain Exceptions."""
        try:
            yield
        except StorageFault:
            raise
        except Exception as error:
            raise self.fault(error) from error

    def fault(self, error: Exception) -> StorageFault:
        cause = " ".join(re.sub(r"\x1b\[\d*m|↳", "", str(error)).split())[:400].rstrip(".")
        advice = (
            "Check the folder, its permissions and the disk"
            if self.is_folder
            else "Check that the bucket exists, and the AWS_ variables"
        )
        return StorageFault(f"cannot use the lake at {self.url}: {cause}. {advice}.")

    @cached_property
    def _filesystem(self) -> fs.FileSystem:
        if self.is_folder:
            return fs.LocalFileSystem()
        return fs.S3FileSystem(
            endpoint_override=self._endpoint,
            region=self._region,
            request_timeout=30,
            retry_strategy=fs.AwsStandardS3RetryStrategy(_S3_TRIES),
            allow_delayed_open=True,  # a small file takes one request, not three
        )


@dataclass(frozen=True)
class Layout:
    """Describes how one of the store's tables is laid out as a Delta table."""

    name: str
    types: dict[str, str]
    """The type of each column, as the store's own queries see it."""
    stored: str
    """A select list that turns those columns into the Delta table's columns."""
    schema: pyarrow.Schema

    @property
    def partitions(self) -> list[str]:
        return [_DAY] if _DAY in _ADDED_COLUMNS.get(self.name, {}) else []

    @property
    def statistics(self) -> list[str]:
        return [name for name in _STATISTICS if name in self.schema.names]

    @property
    def is_written_by_collectors(self) -> bool:
        """Return whether rows are added all the time, by processes that read none of them."""
        return self.name in _COLLECTOR_TABLES

    def view(self, pending: str) -> str:
        """Return the SQL for a view of the table that includes a transaction's pending rows."""
        columns = ", ".join(f'"{name}"::{kind} AS "{name}"' for name, kind in self.types.items())
        # search.py filters by rowid, which only a file has
        rowid = ", 0 AS rowid" * (self.name == "transcripts")
        return (
            f"CREATE VIEW internal.{self.name} AS SELECT {columns}{rowid} FROM delta_{self.name}"
            f" UNION ALL SELECT *{rowid} FROM {pending}.{self.name};"
        )


def layouts(cursor: Cursor, schema: str) -> list[Layout]:
    """Return the layouts of the tables that the migrations made in a schema, in commit order."""
    columns = cursor.execute(
        "SELECT table_name, column_name, data_type FROM duckdb_columns()"
        " WHERE database_name || '.' || schema_name = ? ORDER BY table_name, column_index",
        [schema],
    )
    tables: dict[str, dict[str, str]] = {}
    for table, column, kind in columns.fetchall():
        tables.setdefault(table, {})[column] = kind
    found = []
    for name, types in sorted(tables.items(), key=lambda table: _COMMIT_ORDER.get(table[0], 0)):
        own = {column: f'"{column}"::{_DELTA_TYPES.get(k, k)}' for column, k in types.items()}
        values = own | _ADDED_COLUMNS.get(name, {})
        stored = ", ".join(f'{value} AS "{column}"' for column, value in values.items())
        empty = cursor.sql(f"SELECT {stored} FROM {schema}.{name}").to_arrow_table()
        found.append(Layout(name, types, stored, empty.schema))
    return found


class Table:
    """One Delta table, which several threads and processes may change at once."""

    def __init__(self, location: LakeLocation, layout: Layout) -> None:
        self.layout = layout
        self._location = location
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._handles: dict[str, DeltaTable] = {}
        self._snapshot: tuple[int, dataset.FileSystemDataset] | None = None

    def create_or_extend(self) -> None:
        """Create the table, or add the columns that it lacks. Existing rows are NULL in those."""

        def add_columns() -> None:
            delta = self._open()
            present = {field.name for field in delta.schema().fields}
            if new := [field for field in layout.schema if field.name not in present]:
                fields = Schema.from_arrow(pyarrow.schema(new)).fields
                delta.alter.add_columns(fields, commit_properties=FAIL_ON_CONFLICT)

        skipping = {"delta.dataSkippingStatsColumns": ",".join(self.layout.statistics)}
        layout = self.layout
        create_table(
            self._location, layout.name, layout.schema, _SETTINGS | skipping, layout.partitions
        )
        retry_commit(self._location, add_columns)

    def snapshot(self) -> dataset.FileSystemDataset:
        """Return the files of the table's latest version."""
        with self._location.reporting_faults(), self._reading:
            delta = self._latest("reader")
            if self._snapshot is None or self._snapshot[0] != delta.version():
                self._snapshot = delta.version(), self._files(delta)
            return self._snapshot[1]

    def append(self, pieces: Iterable[pyarrow.Table]) -> None:
        if added := [file for rows in pieces for file in self._write(rows)]:
            # If a retry commits twice, it names the same files again, and so adds no more rows.
            with self._writing:
                retry_commit(
                    self._location, lambda: self._commit(self._latest("writer"), added, None)
                )

    def replace(self, deleted: compute.Expression, rows: pyarrow.Table) -> None:
        """Delete the rows that match the filter and add these rows, in one commit."""
        added = self._write(rows)
        # Each examined file maps to the files that hold its remaining rows, or None if it keeps
        # all.
        remainders: dict[str, list[AddAction] | None] = {}

        def attempt() -> None:
            now = self._files(delta := self._latest("writer"))
            present = set(now.files)
            if any(file.path in present for file in added):  # an earlier attempt did commit
                return
            unseen = _only_files(now, present - remainders.keys())
            remainders.update(dict.fromkeys(unseen.files))
            for file in _files_holding(unseen, deleted).get_fragments():
                remainders[file.path] = self._write(file.to_table(now.schema, filter=~deleted))
            hit = {
                path: remainder for path in present if (remainder := remainders[path]) is not None
            }
            removed = [RemoveAction(path, True, int(time.time() * 1000)) for path in hit]
            if actions := [
                *added,
                *removed,
                *(file for remainder in hit.values() for file in remainder),
            ]:
                # A row committed in between might be one to delete, so a conflict must fail and be
                # retried. That does not apply to rows from collectors.
                self._commit(
                    delta,
                    actions,
                    None if self.layout.is_written_by_collectors else FAIL_ON_CONFLICT,
                )

        with self._writing:
            retry_commit(self._location, attempt)

    def compact(self) -> None:
        """Merge small files, unless another process changes the same files meanwhile."""
        writer = WriterProperties(compression="ZSTD", max_row_group_size=_ROW_GROUP)
        with self._writing, self._location.reporting_faults(), suppress(CommitFailedError):
            self._open().optimize.compact(
                target_size=_FILE_BYTES, max_concurrent_tasks=2, writer_properties=writer
            )

    def vacuum(self, immediately: bool) -> None:
        """Remove the files that are not part of the table, once they are old enough.

        `immediately` also removes young files that were replaced. It spares young files that are in
        no commit, because they may be about to be committed.
        """

        def attempt() -> None:
            self._open().vacuum(_KEPT_HOURS, dry_run=False, full=True)
            if immediately:
                self._open().vacuum(0, dry_run=False, enforce_retention_duration=False)

        retry_commit(self._location, attempt)

    def _write(self, rows: pyarrow.Table) -> list[AddAction]:
        with self._location.reporting_faults():
            return list(_write_files(self._location, self.layout, rows))

    def _commit(self, delta: DeltaTable, actions: Sequence[Any], properties: Any) -> None:
        delta.create_write_transaction(
            actions,
            "append",
            self.layout.schema,
            self.layout.partitions,
            commit_properties=properties,
        )

    def _files(self, delta: DeltaTable) -> dataset.FileSystemDataset:
        own = self._location.files_of(self.layout.name)
        return delta.to_pyarrow_dataset(filesystem=own, schema=self.layout.schema)

    def _latest(self, role: str) -> DeltaTable:
        """Return the reader's or the writer's handle, updated to the latest version.

        The writer has its own, so that it stays at the version that the writer has examined.
        """
        if role in self._handles:
            self._handles[role].update_incremental()
        else:
            self._handles[role] = self._open()
        return self._handles[role]

    def _open(self) -> DeltaTable:
        return open_table(self._location, self.layout.name)


class TableScan(dataset.Dataset):  # type: ignore[misc]
    """Presents a table to DuckDB as an Arrow dataset that is read only if a query needs it."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.deleted: compute.Expression | None = None
        """A filter for the rows that this transaction has deleted."""

    @property
    def schema(self) -> pyarrow.Schema:
        return self._table.layout.schema

    def scanner(
        self, columns: list[str] | None = None, filter: compute.Expression | None = None
    ) -> dataset.Scanner:
        files = self._files if filter is None else _files_holding(self._files, filter)
        if self.deleted is not None:
            filter = ~self.deleted if filter is None else filter & ~self.deleted
        return files.scanner(
            columns=columns, filter=filter, batch_size=2048, batch_readahead=4, fragment_readahead=8
        )

    @cached_property
    def _files(self) -> dataset.FileSystemDataset:
        return self._table.snapshot()


def retry_commit(location: LakeLocation, attempt: Callable[[], None]) -> None:
    """Repeat an attempt while other processes keep committing first, for up to a minute."""
    deadline = time.monotonic() + _RETRY_SECONDS
    with location.reporting_faults():
        while True:
            try:
                return attempt()
            except CommitFailedError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(random.uniform(0, 0.1))


def open_table(location: LakeLocation, name: str) -> DeltaTable:
    return DeltaTable(f"{location.url}/{name}", storage_options=location.options)


def create_table(
    location: LakeLocation,
    name: str,
    schema: pyarrow.Schema,
    settings: dict[str, str],
    partitions: list[str],
) -> None:
    """Create a Delta table unless it exists. If several processes try at once, one of them wins."""
    with suppress(CommitFailedError):
        DeltaTable.create(
            f"{location.url}/{name}",
            schema,
            mode="ignore",
            partition_by=partitions,
            configuration=settings,
            storage_options=location.options,
            commit_properties=FAIL_ON_CONFLICT,
            raise_if_key_not_exists=False,
        )


def _write_files(
    location: LakeLocation, layout: Layout, rows: pyarrow.Table
) -> Iterator[AddAction]:
    """Write rows to Parquet files, which become part of the table only when a commit names them."""
    files = location.files_of(layout.name)
    for partition, own in _by_partition(layout, rows):
        folder = "".join(f"{name}={value or _NO_DAY}/" for name, value in partition.items())
        path = f"{folder}part-{os.urandom(16).hex()}.parquet"
        if location.is_folder and folder:
            files.create_dir(folder)
        with files.open_output_stream(path) as file:
            parquet.write_table(own, file, _ROW_GROUP, compression="zstd")
            size = file.tell()
        yield AddAction(path, size, partition, int(time.time() * 1000), True, _stats(layout, own))


def _files_holding(files: dataset.FileSystemDataset, test: compute.Expression) -> dataset.Dataset:
    """Return the files that have rows which match a filter.

    Ids are random, so statistics cannot rule a file out. This reads only the filtered columns.
    """
    batches = files.to_batches(columns=["__filename"], filter=test)
    paths = {batch[0][0].as_py() for batch in batches if batch.num_rows}
    return _only_files(files, paths)


def _only_files(files: dataset.FileSystemDataset, paths: set[str]) -> dataset.FileSystemDataset:
    chosen = [fragment for fragment in files.get_fragments() if fragment.path in paths]
    return dataset.FileSystemDataset(chosen, files.schema, files.format, files.filesystem)


def _by_partition(
    layout: Layout, rows: pyarrow.Table
) -> Iterator[tuple[dict[str, str | None], pyarrow.Table]]:
    if layout.partitions:
        for day in rows[_DAY].unique().to_pylist():
            own = rows.filter(compute.field(_DAY) == day if day else compute.field(_DAY).is_null())
            yield {_DAY: day and day.isoformat()}, own.drop_columns(_DAY)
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
    """Format a minimum or maximum for Delta's log, which holds times in whole milliseconds."""
    if not isinstance(value, datetime):
        return value
    rounded = (value + timedelta(microseconds=margin)).isoformat(timespec="milliseconds")
    return rounded.replace("+00:00", "Z")
