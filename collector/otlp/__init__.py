"""Receives OTLP. `Receiver` does what both transports, `http` and `grpc`, need: it admits an export
within limits on memory and time, has it decoded, and hands it to a sink.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Literal

from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from afterrun.collector.otlp.decoding import (
    MAX_REQUEST_BYTES,
    MAX_REQUEST_RECORDS,
    DecodedBatch,
    TooManyRecords,
    Undecodable,
)
from afterrun.errors import describe
from afterrun.model.spans import Batch

Sink = Callable[[Batch], Mapping[str, int] | None]
"""Returns only once it has stored a batch. Gives how many records it left out, by reason."""

Route = Literal["traces", "logs", "metrics"]

# Python's exporter gives a batch ten seconds in all, and drops it if asked to wait longer.
RETRY_SECONDS = 1
WAIT_SECONDS = 4
MAX_HELD_BYTES = 2 * MAX_REQUEST_BYTES
DECODED_AT_ONCE = 2
MAX_WAITING_BYTES = 24 * 2**20
_RECORD_BYTES = 1000  # What a decoded record takes besides its text.

log = logging.getLogger(__name__)


class Refused(Exception):
    """A request was refused, with an HTTP status.

    Exporters send the batch again after a 503, and after nothing else.
    """

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def too_large(limit: str = f"{MAX_REQUEST_BYTES // 2**20} MiB") -> Refused:
    return Refused(413, f"a request is over {limit}: lower OTEL_BSP_MAX_EXPORT_BATCH_SIZE")


def overloaded() -> Refused:
    return Refused(503, "the collector is overloaded; senders will try again")


class Receiver:
    """Admits exports and hands them to a sink.

    `check_sender` raises Refused for headers that are not allowed, and `note_refusal` is told of
    each refused request or record.
    """

    def __init__(
        self,
        sink: Sink,
        check_sender: Callable[[Mapping[str, str]], None] = lambda headers: None,
        note_refusal: Callable[[str, int], None] = lambda reason, count: None,
    ) -> None:
        self._sink = sink
        self.check_sender = check_sender
        self.note_refusal = note_refusal
        self._decoding = threading.Semaphore(DECODED_AT_ONCE)
        self._lock = threading.Lock()
        self._held = 0
        self._waiting = 0

    @contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that reserves a request's bytes from one budget for all requests.

        It raises Refused if the budget is used up. The bytes are released on exit.
        """
        taken = 0

        def take(size: int) -> None:
            nonlocal taken
            with self._lock:
                if self._held + size > MAX_HELD_BYTES:
                    raise overloaded()
                self._held, taken = self._held + size, taken + size

        try:
            yield take
        finally:
            with self._lock:
                self._held -= taken

    def export(
        self, decode: Callable[[], DecodedBatch], route: Route | None, arrived: float
    ) -> Message:
        """Decode and store one export, and return the OTLP response or raise Refused.

        `arrived` is on the monotonic clock.
        """
        # Metrics are dropped. Success is the empty message for every signal.
        if route == "metrics":
            return ExportTraceServiceResponse()
        timeout = arrived + WAIT_SECONDS - time.monotonic()
        if timeout <= 0 or not self._decoding.acquire(timeout=timeout):
            raise overloaded()
        slot = ExitStack()
        slot.callback(self._decoding.release)
        try:
            decoded = decode()
            size = decoded.size + _RECORD_BYTES * len(decoded.batch.records)
            with self._waiting_for_sink(size) as has_room:
                if has_room:
                    slot.close()
                rejected = decoded.rejected + Counter(self._sink(decoded.batch))
        except Undecodable as error:
            raise Refused(400, str(error)) from None
        except TooManyRecords:
            raise too_large(f"{MAX_REQUEST_RECORDS:,} spans or log records") from None
        except Refused:
            raise
        # Any other error would give a 500, on which exporters drop the batch.
        except Exception as error:
            log.warning("could not store a batch, so its sender will retry: %s", describe(error))
            raise Refused(503, "a batch could not be stored; see the server's output") from error
        finally:
            slot.close()
        for reason, count in rejected.items():
            self.note_refusal(reason, count)
        return _response(route, rejected)

    @contextmanager
    def _waiting_for_sink(self, size: int) -> Iterator[bool]:
        """Count a decoded request as waiting, and yield whether there is room for more.

        Requests that wait for the sink together can share a commit, but decoded requests are large.
        """
        with self._lock:
            self._waiting += size
            has_room = self._waiting <= MAX_WAITING_BYTES
        try:
            yield has_room
        finally:
            with self._lock:
                self._waiting -= size


def _response(route: Route | None, rejected: Counter[str]) -> Message:
    if not rejected:
        return ExportTraceServiceResponse()
    count, reasons = rejected.total(), "; ".join(rejected)
    if route == "logs":
        partial = {"rejected_log_records": count, "error_message": reasons}
        return ParseDict({"partial_success": partial}, ExportLogsServiceResponse())
    partial = {"rejected_spans": count, "error_message": reasons}
    return ParseDict({"partial_success": partial}, ExportTraceServiceResponse())
