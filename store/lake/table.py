"""One Delta table. Each change to it is one commit, and Delta's log decides who came first."""

import random
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import pyarrow
from deltalake import CommitProperties, DeltaTable, Schema, WriterProperties
from deltalake.exceptions import CommitFailedError
from deltalake.transaction import AddAction, RemoveAction
from pyarrow import compute, dataset

from afterrun.store.lake.files import ROW_GROUP, holding, only, write
from afterrun.store.lake.layout import Layout
from afterrun.store.lake.place import Place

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
    def __init__(self, location: Place, layout: Layout) -> None:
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
        create(self._location, layout.name, layout.schema, _SETTINGS | skipping, layout.partitions)
        persist(self._location, add_columns)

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
                persist(self._location, lambda: self._commit(self._latest("writer"), added, None))

    def replace(self, doomed: compute.Expression, rows: pyarrow.Table) -> None:
        """Deletes the rows that pass this test, and adds the others."""
        added = self._write(rows)
        rests: dict[str, list[AddAction] | None] = {}  # by file; None if it keeps all its rows

        def attempt() -> None:
            now = self._files(delta := self._latest("writer"))
            present = set(now.files)
            if any(file.path in present for file in added):  # only the answer was lost
                return
            unseen = only(now, present - rests.keys())
            rests.update(dict.fromkeys(unseen.files))
            for file in holding(unseen, doomed).get_fragments():
                rests[file.path] = self._write(file.to_table(now.schema, filter=~doomed))
            hit = {path: rest for path in present if (rest := rests[path]) is not None}
            removed = [RemoveAction(path, True, int(time.time() * 1000)) for path in hit]
            if actions := [*added, *removed, *(file for rest in hit.values() for file in rest)]:
                # A row that came in between could be one to replace, unless it is a collector's.
                self._commit(delta, actions, None if self.layout.is_busy else ONLY_IF_NEXT)

        with self._writing:
            persist(self._location, attempt)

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

        persist(self._location, attempt)

    def _write(self, rows: pyarrow.Table) -> list[AddAction]:
        with self._location.reached():
            return list(write(self._location, self.layout, rows))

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


def persist(location: Place, attempt: Callable[[], None]) -> None:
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


def open_table(location: Place, name: str) -> DeltaTable:
    return DeltaTable(f"{location.url}/{name}", storage_options=location.options)


def create(
    location: Place, name: str, schema: pyarrow.Schema, settings: dict[str, str], by: list[str]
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
