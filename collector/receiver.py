"""What both OTLP transports do with an export once they have its bytes."""

import logging
from collections.abc import Callable

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from afterrun.collector.otlp import Decoded
from afterrun.errors import describe
from afterrun.model.spans import Batch

Sink = Callable[[Batch], object]
"""Returns only once the batch is safe: the store, or a run's memory."""

RETRY_SECONDS = 1

log = logging.getLogger(__name__)


class TryAgain(Exception):
    """Nothing was acknowledged, and the exporter should send the same batch again."""


def accept(decoded: Decoded, sink: Sink) -> ExportTraceServiceResponse:
    try:
        sink(decoded.batch)
    except Exception as error:  # exporters drop the batch on any status that a crash would give
        log.warning("could not store a batch, so its sender will retry: %s", describe(error))
        raise TryAgain("the batch could not be stored; send it again") from error
    response = ExportTraceServiceResponse()
    if decoded.rejected:
        response.partial_success.rejected_spans = len(decoded.rejected)
        response.partial_success.error_message = decoded.rejected[0]
    return response
