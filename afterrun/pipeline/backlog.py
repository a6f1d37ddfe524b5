"""The traces that have records which no transcript reflects yet."""

import threading
from collections.abc import Container, Iterable

from afterrun.store.spans import Arrival

QUIET_SECONDS = 1.0
ROOT_WAIT_SECONDS = 60.0
# A trace is assembled whole each time, so a huge one that keeps growing would starve the others.
REST_SECONDS_A_RECORD = 0.001


class Backlog:
    def __init__(self, arrivals: Iterable[Arrival]) -> None:
        self._lock = threading.Lock()
        self._open: dict[str, Arrival] = {}
        self._waiting_for_root: set[str] = set()
        self._rests: dict[str, tuple[float, float]] = {}
        self.add(arrivals)

    def __len__(self) -> int:
        return len(self._open)

    def count_new(self) -> int:
        with self._lock:
            return sum(arrival.is_new for arrival in self._open.values())

    def add(self, arrivals: Iterable[Arrival], joined: Container[str] = ()) -> None:
        """Those that are `joined` may have records under another id."""
        with self._lock:
            for arrival in arrivals:
                if earlier := self._open.get(arrival.trace_id):
                    records = earlier.records + arrival.records
                    arrival = earlier._replace(
                        first_batch=min(earlier.first_batch, arrival.first_batch),
                        last_batch=arrival.last_batch,
                        received_at=arrival.received_at,
                        records=records,
                    )
                if arrival.trace_id in joined:
                    arrival = arrival._replace(is_new=False)
                self._open[arrival.trace_id] = arrival
                self._waiting_for_root.discard(arrival.trace_id)

    def due(self, now: float) -> list[Arrival]:
        with self._lock:
            self._rests = {
                trace_id: (since, seconds)
                for trace_id, (since, seconds) in self._rests.items()
                if abs(now - since) < seconds
            }
            return [
                arrival
                for trace_id, arrival in self._open.items()
                if trace_id not in self._rests
                and abs(now - arrival.received_at)  # the clock can be set back
                >= (ROOT_WAIT_SECONDS if trace_id in self._waiting_for_root else QUIET_SECONDS)
            ]

    def rest(self, trace_id: str, records: int, now: float) -> None:
        """Keeps a trace that was just assembled from being due again soon, if it is large."""
        if (seconds := records * REST_SECONDS_A_RECORD) > QUIET_SECONDS:
            with self._lock:
                self._rests[trace_id] = now, seconds

    def among(self, trace_ids: Iterable[str]) -> list[Arrival]:
        with self._lock:
            return [self._open[trace_id] for trace_id in trace_ids if trace_id in self._open]

    def take(self, trace_ids: Iterable[str]) -> list[Arrival]:
        """As they stand. From here on they may have a transcript, and so are no longer new."""
        with self._lock:
            found = [self._open[trace_id] for trace_id in trace_ids if trace_id in self._open]
            self._open.update((one.trace_id, Arrival(*one[:-1])) for one in found if one.is_new)
            return found

    def settle(self, arrival: Arrival, graded: bool) -> None:
        """Does nothing if more of the trace has arrived since."""
        with self._lock:
            if self._open.get(arrival.trace_id, arrival).last_batch != arrival.last_batch:
                return
            if graded:
                self._open.pop(arrival.trace_id, None)
                self._waiting_for_root.discard(arrival.trace_id)
            else:
                self._waiting_for_root.add(arrival.trace_id)

    def oldest_batch(self) -> int | None:
        with self._lock:
            return min((arrival.first_batch for arrival in self._open.values()), default=None)
