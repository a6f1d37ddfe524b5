"""Where a lake is, and how deltalake and Arrow each reach it.

How each of the store's tables looks as a Delta table.

A Delta table's Parquet files: writing them, and finding those that hold some rows.

One Delta table. Each change to it is one commit, and Delta's log decides who came first.

A Delta table as DuckDB reads it.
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
_TRIES = 3


class LakeLocation:
    def __init__(self, url: str) -> None:
        """`url` is of a bucket and a prefix, or the absolute path of a folder."""
        self.url = url
        self.is_folder = not url.startswith(_S3)
        self._endpoint = os.environ.get("AWS_ENDPOINT_URL")
        self._region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")

    @property
    def options(self) -> dict[str, str]:
        """An exporter is better told soon to try again than kept waiting."""
        if self.is_folder:
            return {}
        options = {"max_retries": str(_TRIES), "retry_timeout": "20s"}
        if (self._endpoint or "").startswith("http://"):
            options["allow_http"] = "true"
        return options

    def files_of(self, table: str) -> fs.FileSystem:
        """Arrow's own. Through deltalake's, a query that stops early can hang the process."""
        return fs.SubTreeFileSystem(f"{self.url.removeprefix(_S3)}/{table}", self._filesystem)

    @contextmanager
    def reached(self) -> Iterator[None]:
        """deltalake raises plain Exceptions too."""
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
            retry_strategy=fs.AwsStandardS3RetryStrategy(_TRIES),
            allow_delayed_open=True,  # a small file takes one request, not three
        )


DAY = "day"
# Files are skipped by these. No text is among them: the log would keep it after `forget`.
STATISTICS = ("batch", "received_at", "happened_at", "started_at", "ended_at")

_DELTA_TYPES = {"UBIGINT": "DECIMAL(20, 0)", "JSON": "VARCHAR"}
_FROM_NS = "make_timestamptz(nullif({} // 1000, 0)::BIGINT)"
_ADDED = {
    "spans": {
        "started_at": _FROM_NS.format("start_ns"),
        "ended_at": _FROM_NS.format("end_ns"),
        DAY: f"{_FROM_NS.format('start_ns')}::DATE",
    },
    "logs": {DAY: f"{_FROM_NS.format('time_ns')}::DATE"},
    "transcripts": {DAY: "started_at::DATE"},
    "grades": {DAY: "started_at::DATE"},
}
# Delta commits one table at a time. Whatever leads a reader or a rerun to other rows goes after
# them, so that work which was cut short is found and done again.
_TURN = {"past_grades": -1, "judge_queue": 1, "transcripts": 2, "arrivals": 3}
_BY_COLLECTORS = ("spans", "logs", "joins", "arrivals", "refusals")


@dataclass(frozen=True)
class Layout:
    name: str
    types: dict[str, str]
    """Of the columns, as the store's own queries know them."""
    stored: str
    """A select list from those columns to the Delta table's."""
    schema: pyarrow.Schema

    @property
    def partitions(self) -> list[str]:
        return [DAY] if DAY in _ADDED.get(self.name, {}) else []

    @property
    def statistics(self) -> list[str]:
        return [name for name in STATISTICS if name in self.schema.names]

    @property
    def is_busy(self) -> bool:
        """Rows are added all the time, by processes that read none."""
        return self.name in _BY_COLLECTORS

    def view(self, pending: str) -> str:
        """The table as the store's own queries know it, with what a transaction has added."""
        columns = ", ".join(f'"{name}"::{kind} AS "{name}"' for name, kind in self.types.items())
        rowid = ", 0 AS rowid" * (self.name == "transcripts")  # search.py's short cut in a file
        return (
            f"CREATE VIEW internal.{self.name} AS SELECT {columns}{rowid} FROM delta_{self.name}"
            f" UNION ALL SELECT *{rowid} FROM {pending}.{self.name};"
        )


def layouts(cursor: Cursor, schema: str) -> list[Layout]:
    """Of the tables that the migrations made in this schema, in the order of their commits."""
    columns = cursor.execute(
        "SELECT table_name, column_name, data_type FROM duckdb_columns()"
        " WHERE database_name || '.' || schema_name = ? ORDER BY table_name, column_index",
        [schema],
    )
    tables: dict[str, dict[str, str]] = {}
    for table, column, kind in columns.fetchall():
        tables.setdefault(table, {})[column] = kind
    found = []
    for name, types in sorted(tables.items(), key=lambda table: _TURN.get(table[0], 0)):
        own = {column: f'"{column}"::{_DELTA_TYPES.get(k, k)}' for column, k in types.items()}
        values = own | _ADDED.get(name, {})
        stored = ", ".join(f'{value} AS "{column}"' for column, value in values.items())
        empty = cursor.sql(f"SELECT {stored} FROM {schema}.{name}").to_arrow_table()
        found.append(Layout(name, types, stored, empty.schema))
    return found


ROW_GROUP = 8192
_NO_DAY = "__HIVE_DEFAULT_PARTITION__"


def _write_files(
    location: LakeLocation, layout: Layout, rows: pyarrow.Table
) -> Iterator[AddAction]:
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


def _files_holding(files: dataset.FileSystemDataset, test: compute.Expression) -> dataset.Dataset:
    """Ids are random, so no statistics rule a file out. This reads only the tested columns."""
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


FILE_BYTES = 32 * 2**20  # replacing one row writes its whole file again
KEPT_HOURS = 1
"""How long a file that was replaced stays, for the queries that are still reading it."""
_PATIENCE_SECONDS = 60
_SETTINGS = {
    "delta.deletedFileRetentionDuration": f"interval {KEPT_HOURS} hours",
    "delta.logRetentionDuration": f"interval {KEPT_HOURS} hours",
    "delta.checkpointInterval": "20",
}
ONLY_IF_NEXT = CommitProperties(max_commit_retries=0)


class Table:
    def __init__(self, location: LakeLocation, layout: Layout) -> None:
        self.layout = layout
        self._location = location
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._handles: dict[str, DeltaTable] = {}
        self._snapshot: tuple[int, dataset.FileSystemDataset] | None = None

    def create_or_extend(self) -> None:
        """Gives it the layout's columns. The files that it has read as NULL in the new ones."""

        def add_columns() -> None:
            delta = self._open()
            present = {field.name for field in delta.schema().fields}
            if new := [field for field in layout.schema if field.name not in present]:
                fields = Schema.from_arrow(pyarrow.schema(new)).fields
                delta.alter.add_columns(fields, commit_properties=ONLY_IF_NEXT)

        skipping = {"delta.dataSkippingStatsColumns": ",".join(self.layout.statistics)}
        layout = self.layout
        create_table(
            self._location, layout.name, layout.schema, _SETTINGS | skipping, layout.partitions
        )
        retry_commit(self._location, add_columns)

    def snapshot(self) -> dataset.FileSystemDataset:
        """The files that it has now."""
        with self._location.reached(), self._reading:
            delta = self._latest("reader")
            if self._snapshot is None or self._snapshot[0] != delta.version():
                self._snapshot = delta.version(), self._files(delta)
            return self._snapshot[1]

    def append(self, pieces: Iterable[pyarrow.Table]) -> None:
        if added := [file for rows in pieces for file in self._write(rows)]:
            # Should it land twice, it names the same files, and so adds no more rows.
            with self._writing:
                retry_commit(
                    self._location, lambda: self._commit(self._latest("writer"), added, None)
                )

    def replace(self, doomed: compute.Expression, rows: pyarrow.Table) -> None:
        """Deletes the rows that pass this test, and adds the others."""
        added = self._write(rows)
        rests: dict[str, list[AddAction] | None] = {}  # by file; None if it keeps all its rows

        def attempt() -> None:
            now = self._files(delta := self._latest("writer"))
            present = set(now.files)
            if any(file.path in present for file in added):  # only the answer was lost
                return
            unseen = _only_files(now, present - rests.keys())
            rests.update(dict.fromkeys(unseen.files))
            for file in _files_holding(unseen, doomed).get_fragments():
                rests[file.path] = self._write(file.to_table(now.schema, filter=~doomed))
            hit = {path: rest for path in present if (rest := rests[path]) is not None}
            removed = [RemoveAction(path, True, int(time.time() * 1000)) for path in hit]
            if actions := [*added, *removed, *(file for rest in hit.values() for file in rest)]:
                # A row that came in between could be one to replace, unless it is a collector's.
                self._commit(delta, actions, None if self.layout.is_busy else ONLY_IF_NEXT)

        with self._writing:
            retry_commit(self._location, attempt)

    def compact(self) -> None:
        """It gives way to a process that changes the same files meanwhile."""
        writer = WriterProperties(compression="ZSTD", max_row_group_size=ROW_GROUP)
        with self._writing, self._location.reached(), suppress(CommitFailedError):
            self._open().optimize.compact(
                target_size=FILE_BYTES, max_concurrent_tasks=2, writer_properties=writer
            )

    def sweep(self, at_once: bool) -> None:
        """Removes the files that are in no commit, or no longer. A young one that is in none may
        be about to be committed, so `at_once` covers only those that were replaced."""

        def attempt() -> None:
            self._open().vacuum(KEPT_HOURS, dry_run=False, full=True)
            if at_once:
                self._open().vacuum(0, dry_run=False, enforce_retention_duration=False)

        retry_commit(self._location, attempt)

    def _write(self, rows: pyarrow.Table) -> list[AddAction]:
        with self._location.reached():
            return list(_write_files(self._location, self.layout, rows))

    def _commit(self, delta: DeltaTable, actions: Sequence[Any], terms: Any) -> None:
        delta.create_write_transaction(
            actions, "append", self.layout.schema, self.layout.partitions, commit_properties=terms
        )

    def _files(self, delta: DeltaTable) -> dataset.FileSystemDataset:
        own = self._location.files_of(self.layout.name)
        return delta.to_pyarrow_dataset(filesystem=own, schema=self.layout.schema)

    def _latest(self, user: str) -> DeltaTable:
        """The writer has a handle of its own, which stays at the version that it has examined."""
        if user in self._handles:
            self._handles[user].update_incremental()
        else:
            self._handles[user] = self._open()
        return self._handles[user]

    def _open(self) -> DeltaTable:
        return open_table(self._location, self.layout.name)


def retry_commit(location: LakeLocation, attempt: Callable[[], None]) -> None:
    """Tries again for as long as other processes commit first."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with location.reached():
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
    by: list[str],
) -> None:
    """Unless it is there. Of those who try at once, one wins."""
    with suppress(CommitFailedError):
        DeltaTable.create(
            f"{location.url}/{name}",
            schema,
            mode="ignore",
            partition_by=by,
            configuration=settings,
            storage_options=location.options,
            commit_properties=ONLY_IF_NEXT,
            raise_if_key_not_exists=False,
        )


class TableScan(dataset.Dataset):  # type: ignore[misc]
    """DuckDB takes it for an Arrow dataset. The lake is asked only if a query needs the table."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.doomed: compute.Expression | None = None
        """The rows that this transaction has deleted."""

    @property
    def schema(self) -> pyarrow.Schema:
        return self._table.layout.schema

    def scanner(
        self, columns: list[str] | None = None, filter: compute.Expression | None = None
    ) -> dataset.Scanner:
        files = self._files if filter is None else _files_holding(self._files, filter)
        if self.doomed is not None:
            filter = ~self.doomed if filter is None else filter & ~self.doomed
        return files.scanner(
            columns=columns, filter=filter, batch_size=2048, batch_readahead=4, fragment_readahead=8
        )

    @cached_property
    def _files(self) -> dataset.FileSystemDataset:
        return self._table.snapshot()
