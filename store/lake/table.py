"""Reads and changes one of the store's tables as a Delta table.

Each change to a table is one commit, and Delta's log decides which process came first. Files are
written before the commit, so other processes can do that part.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property, reduce
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
from deltalake import DeltaTable, Schema
from deltalake.transaction import AddAction, RemoveAction
from pyarrow import compute, dataset

from afterrun.store.database import Above, Among
from afterrun.store.lake.files import (
    File,
    RowGroups,
    as_dataset,
    listed_files,
    read_pieces,
    renew_if_old,
    write_file,
    write_files,
)
from afterrun.store.lake.index import Index
from afterrun.store.lake.layout import Layout
from afterrun.store.lake.location import (
    FAIL_ON_CONFLICT,
    KEPT_HOURS,
    SETTINGS,
    LakeLocation,
    create_table,
    open_table,
    retry_commit,
)

Deleted = dict[str, set[Any]]
"""Names the rows in which any of these columns has one of its values."""


class Job(NamedTuple):
    """A call of a table's method, which any process can make."""

    table: str
    method: Callable[..., Any]
    arguments: tuple[object, ...]
    size: int
    """About how many bytes it reads."""


class Snapshot:
    """The files of one version of a table."""

    def __init__(self, table: "Table", delta: DeltaTable) -> None:
        self.version, self.files = delta.version(), listed_files(delta, table.layout)
        self._table = table

    @cached_property
    def whole(self) -> dataset.FileSystemDataset:
        """All the files, with the statistics by which a filter skips some."""
        return self._table.dataset_at(self.version)


class Table:
    """One Delta table, which several threads and processes may change at once.

    `run` does jobs, here or elsewhere, and returns their results.
    """

    def __init__(
        self,
        location: LakeLocation,
        layout: Layout,
        scratch: Path,
        run: Callable[[list[Job]], list[Any]],
    ) -> None:
        self.layout = layout
        self.index = Index(location, layout, scratch) if layout.keys else None
        self._location, self._run = location, run
        self._reading, self._writing = threading.Lock(), threading.Lock()
        self._handles: dict[str, DeltaTable] = {}
        self._snapshot: Snapshot | None = None
        self._greatest: dict[str, dict[File, Any]] = {}

    def create_or_extend(self) -> None:
        create_or_extend(self._location, self.layout)

    def snapshot(self) -> Snapshot:
        """Return the table's latest version."""
        with self._location.reporting_faults(), self._reading:
            delta = self._latest("reader")
            if self._snapshot is None or self._snapshot.version != delta.version():
                self._snapshot = Snapshot(self, delta)
            return self._snapshot

    def dataset_at(self, version: int) -> dataset.FileSystemDataset:
        with self._location.reporting_faults(), self._reading:
            if (delta := self._handles["reader"]).version() != version:
                delta = open_table(self._location, self.layout.name, version)
            own = self._location.files_of(self.layout.name)
            return delta.to_pyarrow_dataset(filesystem=own, schema=self.layout.schema)

    def dataset_of(self, parts: RowGroups) -> dataset.FileSystemDataset:
        return as_dataset(self._location, self.layout, parts)

    def files_above(self, files: dict[str, File], above: Above) -> RowGroups:
        """Return those of these files that have a greater value in a column with no statistics.

        A file never changes, so each is read for this only once.
        """
        column, value = above.column, above.value

        def greatest_in(file: File) -> Any:
            return compute.max(self.dataset_of({file: None}).to_table([column])[column]).as_py()

        known = self._greatest.get(column, {})
        found = {one: known[one] if one in known else greatest_in(one) for one in files.values()}
        self._greatest[column] = found
        return {file: None for file, most in found.items() if most is not None and most > value}

    def test_for(self, deleted: Deleted) -> compute.Expression:
        """Return a filter for these rows."""
        schema = self.layout.schema
        tests = [
            compute.field(column).isin(pyarrow.array(values, schema.field(column).type))
            for column, values in deleted.items()
        ]
        return reduce(or_, tests)

    def write(self, rows: pyarrow.Table) -> list[AddAction]:
        """Write rows to files that are not committed yet."""
        with self._location.reporting_faults():
            return write_files(self._location, self.layout, rows)

    def rewrite(self, files: list[File], deleted: Deleted, prefix: str) -> list[AddAction] | None:
        """Write the rows that remain of these files to one that is not committed yet.

        Return None if one of the files is gone, because another process has replaced it.
        """
        kept = ~self.test_for(deleted) if deleted else None
        with self._location.reporting_faults(), suppress(FileNotFoundError):
            pieces = read_pieces(self._location, self.layout, files, kept)
            return write_file(self._location, self.layout, files[0].day, pieces, prefix)
        return None

    def append(self, added: list[AddAction]) -> None:
        if added:
            # If a retry commits twice, it names the same files again, and so adds no more rows.
            with self._writing:
                retry_commit(
                    self._location, lambda: self._commit(self._latest("writer"), added, None)
                )

    def replace(self, deleted: Deleted, added: list[AddAction]) -> None:
        """Delete these rows and add these files, in one commit."""
        examined: set[str] = set()
        remainders: dict[str, list[AddAction] | None] = {}

        def attempt() -> None:
            files = listed_files(delta := self._latest("writer"), self.layout)
            if any(file.path in files for file in added):  # an earlier attempt did commit
                return
            unseen = {path: files[path] for path in files.keys() - examined}
            remainders.update(self._remainders(unseen, deleted))
            examined.update(unseen)
            actions: list[AddAction | RemoveAction] = [*added]
            for path in remainders.keys() & files.keys():
                if (remainder := remainders[path]) is None:
                    raise FileNotFoundError(f"{self.layout.name}/{path} is gone")
                actions += [RemoveAction(path, True, int(time.time() * 1000)), *remainder]
            if actions:
                # A row committed in between might be one to delete, so a conflict must fail and be
                # retried. That does not apply to rows from collectors.
                is_blind = self.layout.is_written_by_collectors
                self._commit(delta, actions, None if is_blind else FAIL_ON_CONFLICT)

        with self._writing:
            retry_commit(self._location, attempt)

    def swap(self, merges: list[tuple[list[File], list[AddAction]]]) -> None:
        """Commit merged files in place of their sources, unless one of those was replaced."""
        lost: list[AddAction] = []

        def attempt() -> None:
            files = listed_files(delta := self._latest("writer"), self.layout)
            actions: list[AddAction | RemoveAction] = []
            lost.clear()
            for sources, merged in merges:
                if all(file.path in files for file in sources):
                    now = int(time.time() * 1000)
                    actions += [RemoveAction(file.path, False, now) for file in sources]
                    for file in merged:
                        file.data_change = False
                    actions += merged
                else:
                    lost.extend(file for file in merged if file.path not in files)
            if actions:
                self._commit(delta, actions, None)

        with self._writing:
            retry_commit(self._location, attempt)
        with self._location.reporting_faults():
            for file in lost:  # It may have rows that were just forgotten.
                self._location.files_of(self.layout.name).delete_file(file.path)

    def update_index(self, largest: int, purge: bool = False) -> None:
        with self._location.reporting_faults():
            for _ in range(3):
                with suppress(FileNotFoundError):  # Another process has just replaced a file.
                    if self.index:
                        self.index.update(lambda: self.snapshot().files, largest, purge)
                    return

    def vacuum(self, immediately: bool) -> None:
        """Remove the files that are not part of the table, once they are old enough.

        `immediately` also removes young files that were replaced. It spares young files that are in
        no commit, because they may be about to be committed.
        """

        def attempt() -> None:
            self._open().vacuum(KEPT_HOURS, dry_run=False, full=True)
            if immediately:
                self._open().vacuum(0, dry_run=False, enforce_retention_duration=False)

        retry_commit(self._location, attempt)

    def _remainders(
        self, files: dict[str, File], deleted: Deleted
    ) -> dict[str, list[AddAction] | None]:
        """For each of these files that has rows to delete, write a file with its other rows."""
        parts: RowGroups = dict.fromkeys(files.values())
        if self.index and files and deleted.keys() <= set(self.layout.keys):
            parts = self.index.find(files, set().union(*deleted.values()))
        hits = _matches(self.dataset_of(parts), self.test_for(deleted)) if parts else {}
        partly = [files[path] for path, count in hits.items() if count != files[path].rows]
        jobs = [
            Job(self.layout.name, Table.rewrite, ([file], deleted, prefix_of(file)), file.size)
            for file in partly
        ]
        rewritten = zip((file.path for file in partly), self._run(jobs), strict=True)
        return {path: [] for path in hits} | dict(rewritten)

    def _commit(self, delta: DeltaTable, actions: Sequence[Any], properties: Any) -> None:
        for action in actions:
            if isinstance(action, AddAction):
                renew_if_old(self._location, self.layout, action)
        delta.create_write_transaction(
            actions,
            "append",
            self.layout.schema,
            self.layout.partitions,
            commit_properties=properties,
        )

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
        self.deleted: Deleted = {}
        """The rows that this transaction has deleted."""
        self.among: Among | Above = None
        """What the current query is about."""

    @property
    def schema(self) -> pyarrow.Schema:
        return self._table.layout.schema

    def scanner(
        self, columns: list[str] | None = None, filter: compute.Expression | None = None
    ) -> dataset.Scanner:
        table = self._table
        if isinstance(self.among, Above):
            files = table.dataset_of(table.files_above(self.snapshot.files, self.among))
        elif self.among is None or table.index is None:
            files = self.snapshot.whole
        else:
            files = table.dataset_of(table.index.find(self.snapshot.files, self.among))
        if filter is not None:
            files = _only_files(files, _matches(files, filter))
        if self.deleted:
            kept = ~table.test_for(self.deleted)
            filter = kept if filter is None else filter & kept
        return files.scanner(
            columns=columns, filter=filter, batch_size=2048, batch_readahead=4, fragment_readahead=8
        )

    @cached_property
    def snapshot(self) -> Snapshot:
        return self._table.snapshot()


def create_or_extend(location: LakeLocation, layout: Layout) -> None:
    """Create the table, or add the columns that it lacks. Existing rows are NULL in those."""

    def add_columns() -> None:
        delta = open_table(location, layout.name)
        present = {field.name for field in delta.schema().fields}
        if new := [field for field in layout.schema if field.name not in present]:
            fields = Schema.from_arrow(pyarrow.schema(new)).fields
            delta.alter.add_columns(fields, commit_properties=FAIL_ON_CONFLICT)

    skipping = {"delta.dataSkippingStatsColumns": ",".join(layout.statistics)}
    create_table(location, layout.name, layout.schema, SETTINGS | skipping, layout.partitions)
    retry_commit(location, add_columns)


def prefix_of(file: File) -> str:
    """Return the first word of a file's name."""
    return file.path.rpartition("/")[2].partition("-")[0]


def _matches(files: dataset.FileSystemDataset, test: compute.Expression) -> dict[str, int]:
    """Count by file the rows that match a filter. This reads only the filtered columns."""
    counts = Counter[str]()
    for batch in files.to_batches(columns=["__filename"], filter=test):
        if batch.num_rows:
            counts[batch[0][0].as_py()] += batch.num_rows
    return counts


def _only_files(
    files: dataset.FileSystemDataset, paths: Collection[str]
) -> dataset.FileSystemDataset:
    chosen = [fragment for fragment in files.get_fragments() if fragment.path in paths]
    return dataset.FileSystemDataset(chosen, files.schema, files.format, files.filesystem)
