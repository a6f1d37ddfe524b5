"""The answer to "why do I see nothing?"."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass

from afterrun.pipeline.judge_scheduler import JudgeStatus
from afterrun.store import summaries
from afterrun.store.database import Database
from afterrun.store.runs import UnseenHarness
from afterrun.store.summaries import Count, Refusal, ServiceOverview

_DISTINCT_REASONS = 50
_RESULTS = ("labels", "trials")


@dataclass
class Status:
    server: str | None
    """Its URL, if one is running."""
    graders: list[str]
    problems: list[str]
    waiting_traces: int
    services: list[ServiceOverview]
    refusals: list[Refusal]
    undecided_grades: list[Count]
    judges: JudgeStatus
    unseen_harnesses: list[UnseenHarness]
    lake: str | None = None
    retention: str | None = None


def describe_retention(days: float | None, keeps: Container[str]) -> str | None:
    if days is None:
        return None
    fates = [f"{what} are {'kept' if what in keeps else 'deleted too'}" for what in _RESULTS]
    return f"traces are deleted after {days:g} days; {', '.join(fates)}"


class RefusalLog:
    """Counts in memory and writes now and then, so that a flood of bad requests stays cheap."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def note(self, reason: str, count: int) -> None:
        with self._lock:
            if reason in self._counts or len(self._counts) < _DISTINCT_REASONS:
                self._counts[reason] += count

    def write(self, redact: Callable[[str], str]) -> None:
        with self._lock:
            counts, self._counts = self._counts, Counter()
        if counts:
            redacted = {redact(reason): count for reason, count in counts.items()}
            summaries.record_refusals(self._database, redacted, time.time())
