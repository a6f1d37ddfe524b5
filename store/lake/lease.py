"""Lets one process at a time do a job on a lake, and another take over when that one stops.

The holder's name is a property of an empty Delta table. Setting it is a commit, which fails if
another came first. Only lengths of time are compared, so the machines' clocks need not agree.
"""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

import pyarrow
from deltalake import DeltaTable
from deltalake.exceptions import CommitFailedError

from afterrun.store.database import StorageFault
from afterrun.store.lake.location import (
    FAIL_ON_CONFLICT,
    SETTINGS,
    LakeLocation,
    create_table,
    open_table,
)

RENEW_SECONDS = 3
EXPIRY_SECONDS = 30
"""How long a lease that is not renewed keeps others out. Its holder gives up in half that time."""

_RETRY_SECONDS, _QUIET_WAIT_SECONDS = 0.2, 10

_HOLDER, _NOBODY = "afterrun.holder", "nobody"

log = logging.getLogger(__name__)


class Lease:
    """One process's claim to a job, such as "watch"."""

    def __init__(self, location: LakeLocation, job: str) -> None:
        self._location, self._name = location, os.urandom(16).hex()
        self._table, self._has_warned = f"leases/{job}", False
        self._held_until = float("-inf")
        self._version, self._unchanged_since = -1, 0.0
        with location.reporting_faults():
            create_table(
                location, self._table, pyarrow.schema({"nothing": pyarrow.bool_()}), SETTINGS, []
            )

    @property
    def is_held(self) -> bool:
        return monotonic() < self._held_until

    def renew(self) -> None:
        """Keep the lease, or take it if it is free or has expired."""
        began = monotonic()
        with self._location.reporting_faults():
            table = open_table(self._location, self._table)
            if table.version() != self._version:
                self._version, self._unchanged_since = table.version(), monotonic()
            has_expired = began - self._unchanged_since > EXPIRY_SECONDS
            is_free = has_expired or _holder(table) in (self._name, _NOBODY)
            is_taken = is_free and _give(table, self._name)
        self._held_until = began + EXPIRY_SECONDS / 2 if is_taken else float("-inf")

    def release(self) -> bool:
        """Let another process take over at once, and return False if one had already.

        If the lake is out of reach, the lease expires.
        """
        self._held_until = float("-inf")
        return self._pass_to(_NOBODY)

    def hold_during(self, work: Callable[[], None], stop: threading.Event) -> bool:
        """Wait for the lease, do the work, and release it.

        Return False if another process took over meanwhile, as it does when this one stalls.
        """
        self._wait(stop)
        ended = threading.Event()

        def keep() -> None:
            while not ended.wait(RENEW_SECONDS):
                self._pass_to(self._name)

        (keeper := threading.Thread(target=keep, name="keeping a lease")).start()
        try:
            work()
        finally:
            ended.set()
            keeper.join()
            was_kept = self.release()
        return was_kept

    def _wait(self, stop: threading.Event) -> None:
        began = monotonic()
        self.renew()
        while not self.is_held:
            if monotonic() - began > _QUIET_WAIT_SECONDS and not self._has_warned:
                self._has_warned = True
                log.warning("waiting for another `grade`, which is at work or was just killed")
            if stop.wait(_RETRY_SECONDS):
                raise StorageFault("it was stopped.")
            self.renew()

    def _pass_to(self, holder: str) -> bool:
        """Name a holder, and return True, if the lease is still this process's."""
        with suppress(StorageFault), self._location.reporting_faults():
            table = open_table(self._location, self._table)
            return _holder(table) == self._name and _give(table, holder)
        return False


def _holder(table: DeltaTable) -> str:
    return str(table.metadata().configuration.get(_HOLDER, _NOBODY))


def _give(table: DeltaTable, holder: str) -> bool:
    """Name the holder, unless another process has done so since the table was read."""
    try:
        table.alter.set_table_properties(
            {_HOLDER: holder}, False, commit_properties=FAIL_ON_CONFLICT
        )
    except CommitFailedError:
        return False
    return True
