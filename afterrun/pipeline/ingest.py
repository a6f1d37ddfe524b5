"""Takes a batch of records in: applies the limits, redacts it, and commits it.

An exporter is answered only after the commit. This module also tracks whether the store can be
written at all, for refusals and for the health check.
"""

import os
import shutil
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from afterrun.collector.otlp import Refused
from afterrun.collector.timeline import place_loose_logs, sessions_by_trace
from afterrun.errors import cause_of
from afterrun.model.spans import TRIAL_MARK, Batch, LogRecord, Span
from afterrun.pipeline.backlog import Backlog
from afterrun.pipeline.live_setup import LiveSetup
from afterrun.store.database import STORAGE_FAULTS, Database
from afterrun.store.metadata import delete_metadata, write_metadata
from afterrun.store.spans import CommitInDoubt, SpanStore

Item = TypeVar("Item")
Answer = TypeVar("Answer")

MAX_RECORDS_A_TRACE = 50_000
_COUNTED_TRACES = 50_000  # The sizes of this many recent traces are remembered.
_TOO_LONG = f"a trace has over {MAX_RECORDS_A_TRACE:,} spans and log records: start one a turn"

_WAIT_A_COMMIT, _LONGEST_WAIT_SECONDS = 4, 0.2
"""The wait for more requests is at most so many times what the last commit took."""

_MB = 2**20
_DEFAULT_MIN_FREE = 256 * _MB
_LARGEST_PROBE = 16 * _MB
_PROBE_KEY = "write probe"


@dataclass
class Ingested:
    """What became of one imported batch."""

    new_records: int
    trace_ids: list[str]
    rejected: dict[str, int]
    """How many records were left out, by reason."""


class Intake:
    """The one way in for spans and log records.

    It stores them, and adds their traces to the backlog.
    """

    def __init__(
        self, spans: SpanStore, backlog: Backlog, setup: LiveSetup, health: "StorageHealth"
    ) -> None:
        self._spans = spans
        self._backlog = backlog
        self._setup = setup
        self._health = health
        self._sizes: OrderedDict[str, int] = OrderedDict()
        """The number of records of each recent trace, the latest last."""
        self._commits = GroupCommit[Batch, dict[str, int]](lambda b: self._commit(b, True)[2])

    def from_exporter(self, batch: Batch) -> dict[str, int]:
        """Commit an exporter's batch, and return how many records were left out, by reason.

        Raise Refused if the disk is full.
        """
        return self._commits.submit(batch)

    def ingest(self, batch: Batch) -> Ingested:
        """Commit a batch from a file. Raise Refused if the disk is full."""
        count, kept, [rejected] = self._commit([batch], is_live=False)
        trace_ids = dict.fromkeys(record.trace_id for record in kept.records if record.trace_id)
        return Ingested(count, list(trace_ids), rejected)

    def _commit(
        self, batches: list[Batch], is_live: bool
    ) -> tuple[int, Batch, list[dict[str, int]]]:
        """Store the batches in one commit.

        Return the number of new records, all the records that were kept, and for each batch how
        many were left out, by reason.
        """
        if problem := self._health.lack_of_room():
            raise Refused(503, problem)
        kept, joins, rejected, added = Batch(), [], [], Counter[str]()
        with self._backlog.committing:
            for batch in batches:
                live = batch.keeping(lambda record: TRIAL_MARK not in record.resource)
                joins += place_loose_logs(live)
                kept.extend(fitting := self._within_limit(live, added))
                over = len(live.records) - len(fitting.records)
                rejected.append({_TOO_LONG: over} if over else {})
            redacted = self._setup.redactor().batch(kept)
            sessions = sessions_by_trace(redacted) if is_live else {}
            try:
                with self._health.recording_faults(redacted) if kept.records else nullcontext():
                    count, arrivals = self._spans.append(
                        redacted, joins, sessions, time.time(), is_live
                    )
            except CommitInDoubt as doubt:
                # The records may have been stored. The sender's retry would then add nothing new,
                # so their traces are queued now.
                self._backlog.add(doubt.arrivals)
                raise
            (self._backlog.add_live if is_live else self._backlog.add)(arrivals)
            for arrival in arrivals:
                self._sizes[arrival.trace_id] = (
                    self._sizes.pop(arrival.trace_id, 0) + arrival.records
                )
            while len(self._sizes) > _COUNTED_TRACES:
                self._sizes.popitem(last=False)
        return count, kept, rejected

    def _within_limit(self, batch: Batch, added: Counter[str]) -> Batch:
        """Return the records that keep their traces within the size limit, and count them in
        `added`.
        """

        def fits(record: Span | LogRecord) -> bool:
            if record.trace_id is None:
                return True
            added[record.trace_id] += 1
            size = self._sizes.get(record.trace_id, 0) + added[record.trace_id]
            return size <= MAX_RECORDS_A_TRACE

        return batch.keeping(fits)


@dataclass
class _Waiter(Generic[Item, Answer]):
    item: Item
    answer: Future[Answer] = field(default_factory=Future)
    woken: threading.Event = field(default_factory=threading.Event)
    """Set when its answer is ready, or when it is its turn to commit for all who wait."""


class GroupCommit(Generic[Item, Answer]):
    """Lets the requests that arrive during one commit share the next one.

    `commit` takes several items and returns an answer for each. Much of its cost is the same for
    any number of them, so it first waits a moment for as many as came during the last commit.
    """

    def __init__(self, commit: Callable[[list[Item]], list[Answer]]) -> None:
        self._commit = commit
        self._queue: list[_Waiter[Item, Answer]] = []
        self._lock = threading.Condition()
        self._expected = 1
        self._wait_until = 0.0

    def submit(self, item: Item) -> Answer:
        """Return the item's answer, once this thread or another has committed it."""
        waiter = _Waiter[Item, Answer](item)
        with self._lock:
            self._queue.append(waiter)
            is_first = len(self._queue) == 1
            if len(self._queue) == self._expected:
                self._lock.notify()
        if not is_first:
            waiter.woken.wait()
        if not waiter.answer.done():
            self._lead()
        return waiter.answer.result()

    def _lead(self) -> None:
        """Commit for all who are waiting, and then wake them and the next leader."""
        with self._lock:
            seconds = self._wait_until - time.monotonic()
            self._lock.wait_for(lambda: len(self._queue) >= self._expected, seconds)
            group, began = list(self._queue), time.monotonic()
        try:
            self._commit_group(group)
        finally:
            with self._lock:
                self._expected, now = len(self._queue), time.monotonic()
                self._wait_until = now + min(_WAIT_A_COMMIT * (now - began), _LONGEST_WAIT_SECONDS)
                del self._queue[: len(group)]
                for waiter in group + self._queue[:1]:
                    waiter.woken.set()

    def _commit_group(self, group: list[_Waiter[Item, Answer]]) -> None:
        """Commit the items together.

        After an error that one of them may have caused, commit each alone.
        """
        try:
            answers = self._commit([waiter.item for waiter in group])
        except Exception as error:
            concerns_all = len(group) == 1 or isinstance(error, (Refused, *STORAGE_FAULTS))
            for waiter in group:
                if concerns_all:
                    waiter.answer.set_exception(error)
                else:
                    self._commit_group([waiter])
        else:
            for waiter, answer in zip(group, answers, strict=True):
                waiter.answer.set_result(answer)


class StorageProblem(NamedTuple):
    """Why nothing is being stored."""

    brief: str
    """Safe to show without a token: it names no path and no bucket."""
    detail: str


class StorageHealth:
    """Knows whether the store can take more, from the free disk space and the latest write."""

    def __init__(self, database: Database, setup: LiveSetup, folders: list[Path]) -> None:
        self._database = database
        self._setup = setup
        self._folders = folders
        """The folders whose disks must have room."""
        self._fault: str | None = None
        """The cause of the latest write's failure, or None if it worked."""
        self._probe_size = _MB

    def problem(self) -> StorageProblem | None:
        if lack := self.lack_of_room():
            brief, detail = "the disk is full", lack
        elif fault := self._fault:
            brief, detail = "the last write failed", fault
        else:
            return None
        return StorageProblem(*(f"nothing is being stored: {cause}" for cause in (brief, detail)))

    def lack_of_room(self) -> str | None:
        """Return a message if a disk has less free space than the reserve.

        The reserve is for the transcripts and the checkpoint of what was already acknowledged.
        """
        wanted = self._setup.config().min_free_mb
        # A missing folder is skipped here, since the write itself then fails.
        for folder in filter(os.path.isdir, self._folders):
            disk = shutil.disk_usage(folder)
            usual = min(_DEFAULT_MIN_FREE, disk.total / 2)
            if disk.free < (reserve := usual if wanted is None else max(wanted, 1) * _MB):
                return (
                    f"the disk has under {reserve / _MB:,.0f} MB free (`min_free_mb`): free some, "
                    "or set `retention_days`"
                )
        return None

    @contextmanager
    def recording_faults(self, batch: Batch | None = None) -> Iterator[None]:
        """Record whether the write in this block fails, and if so how large its batch was."""
        try:
            yield
        except STORAGE_FAULTS as error:
            self._fault = cause_of(error)
            if batch is not None:
                self._probe_size = min(max(len(repr(batch)), _MB), _LARGEST_PROBE)
            raise
        self._fault = None

    def probe(self) -> None:
        """After a failed write, try another one to see whether the store has recovered.

        A load balancer sends nothing to an unhealthy server, so the server has to try for itself.
        The write is as large as the batch that failed, since a smaller one may still fit.
        """
        if self._fault and not self.lack_of_room():
            with suppress(*STORAGE_FAULTS), self.recording_faults():
                write_metadata(self._database, _PROBE_KEY, os.urandom(self._probe_size // 2).hex())
                delete_metadata(self._database, _PROBE_KEY)
