"""A Delta table as DuckDB reads it."""

from functools import cached_property

import pyarrow
from pyarrow import compute, dataset

from afterrun.store.lake.files import holding
from afterrun.store.lake.table import Table


class Scan(dataset.Dataset):  # type: ignore[misc]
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
        files = self._files if filter is None else holding(self._files, filter)
        if self.doomed is not None:
            filter = ~self.doomed if filter is None else filter & ~self.doomed
        return files.scanner(
            columns=columns, filter=filter, batch_size=2048, batch_readahead=4, fragment_readahead=8
        )

    @cached_property
    def _files(self) -> dataset.FileSystemDataset:
        return self._table.snapshot()
