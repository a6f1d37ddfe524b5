"""Whether what exporters send can be stored."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from afterrun.errors import cause_of
from afterrun.model.spans import Batch
from afterrun.pipeline.live_setup import LiveSetup
from afterrun.store.database import STORAGE_FAULTS, Database
from afterrun.store.metadata import delete_metadata, write_metadata

_MB = 2**20
_DEFAULT_MIN_FREE = 256 * _MB
_LARGEST_PROBE = 16 * _MB
_PROBE = "write probe"


class Problem(NamedTuple):
    brief: str
    """For anyone who asks, so it names no path and no bucket."""
    detail: str


class StorageHealth:
    def __init__(self, database: Database, setup: LiveSetup, folder: Path) -> None:
        self._database = database
        self._setup = setup
        self.folders = [folder]
        """Those whose disks must have room."""
        self._fault: str | None = None
        """Of the latest write, if it failed."""
        self._probe_size = _MB

    def problem(self) -> Problem | None:
        if lack := self.lack_of_room():
            brief, detail = "the disk is full", lack
        elif fault := self._fault:
            brief, detail = "the last write failed", fault
        else:
            return None
        return Problem(*(f"nothing is being stored: {cause}" for cause in (brief, detail)))

    def lack_of_room(self) -> str | None:
        """What is left is for the transcripts and the checkpoint of what was acknowledged."""
        wanted = self._setup.config().min_free_mb
        for folder in filter(os.path.isdir, self.folders):  # a write tells of one that is gone
            disk = shutil.disk_usage(folder)
            usual = min(_DEFAULT_MIN_FREE, disk.total / 2)
            if disk.free < (reserve := usual if wanted is None else max(wanted, 1) * _MB):
                return (
                    f"the disk has under {reserve / _MB:,.0f} MB free (`min_free_mb`): free some, "
                    "or set `retention_days`"
                )
        return None

    @contextmanager
    def noting_faults(self, batch: Batch | None = None) -> Iterator[None]:
        try:
            yield
        except STORAGE_FAULTS as error:
            self._fault = cause_of(error)
            if batch is not None:
                self._probe_size = min(max(len(repr(batch)), _MB), _LARGEST_PROBE)
            raise
        self._fault = None

    def probe(self) -> None:
        """A load balancer sends nothing to an unhealthy server, so it has to try for itself. The
        write is as large as the batch that failed, since a smaller one may still fit."""
        if self._fault and not self.lack_of_room():
            with suppress(*STORAGE_FAULTS), self.noting_faults():
                write_metadata(self._database, _PROBE, os.urandom(self._probe_size // 2).hex())
                delete_metadata(self._database, _PROBE)
