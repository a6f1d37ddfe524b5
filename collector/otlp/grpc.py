"""Receives OTLP over gRPC."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import grpc
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from afterrun.collector.otlp import RETRY_SECONDS, Receiver, Refused, Route
from afterrun.collector.otlp.decoding import MAX_REQUEST_BYTES, MAX_REQUEST_RECORDS, from_protobuf

_SERVICES: dict[Route, str] = {
    "traces": "opentelemetry.proto.collector.trace.v1.TraceService",
    "logs": "opentelemetry.proto.collector.logs.v1.LogsService",
    "metrics": "opentelemetry.proto.collector.metrics.v1.MetricsService",
}
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


@contextmanager
def serving(address: str, receiver: Receiver) -> Iterator[None]:
    """Serve at an address while the context lasts. Raises OSError if the address is taken."""
    services = [
        grpc.method_handlers_generic_handler(
            name, {"Export": grpc.unary_unary_rpc_method_handler(partial(_export, receiver, route))}
        )
        for route, name in _SERVICES.items()
    ]
    # A call's message is read only once it has a thread, so the pool also bounds memory.
    server = grpc.server(
        ThreadPoolExecutor(8, "grpc"),
        services,
        options=[
            ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
            # By default a second server shares a busy port, and gets half of its traffic.
            ("grpc.so_reuseport", 0),
        ],
    )
    try:
        server.add_insecure_port(address)
    except RuntimeError as error:
        raise OSError(f"cannot listen on {address}") from error
    server.start()
    try:
        yield
    finally:
        server.stop(grace=5).wait()


def _export(receiver: Receiver, route: Route, body: bytes, context: grpc.ServicerContext) -> bytes:
    headers = {key: value for key, value in context.invocation_metadata() if isinstance(value, str)}
    try:
        receiver.check_sender(headers)
        with receiver.holding() as take:
            take(len(body))
            signal = None if route == "metrics" else route
            decode = partial(from_protobuf, body, signal, MAX_REQUEST_RECORDS)
            return receiver.export(decode, route, time.monotonic()).SerializeToString()
    except Refused as refusal:
        receiver.note_refusal(str(refusal), 1)
        code = _CODES[refusal.status]
        if code is grpc.StatusCode.UNAVAILABLE:
            context.set_trailing_metadata(_retry_hint(str(refusal)))
        context.abort(code, str(refusal))


def _retry_hint(message: str) -> tuple[tuple[str, bytes], ...]:
    """Return the trailers that say when to retry.

    The specification puts this in the status's details, but Python's exporter reads a key of its
    own.
    """
    hint = RetryInfo(retry_delay={"seconds": RETRY_SECONDS})
    status = Status(code=grpc.StatusCode.UNAVAILABLE.value[0], message=message)
    status.details.add().Pack(hint)
    return (
        ("grpc-status-details-bin", status.SerializeToString()),
        ("google.rpc.retryinfo-bin", hint.SerializeToString()),
    )
