"""OTLP over gRPC."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from afterrun.collector import otlp
from afterrun.collector.receiver import Sink, TryAgain, accept

_SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"


@contextmanager
def serving(address: str, sink: Sink) -> Iterator[int]:
    """Yields the port. Raises OSError if the address is taken."""

    def export(body: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            return accept(otlp.from_protobuf(body), sink).SerializeToString()
        except otlp.Undecodable as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except TryAgain as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Export": grpc.unary_unary_rpc_method_handler(export)
    }
    server = grpc.server(
        ThreadPoolExecutor(8, "grpc"),
        [grpc.method_handlers_generic_handler(_SERVICE, methods)],
        options=[
            ("grpc.max_receive_message_length", otlp.MAX_REQUEST_BYTES),
            # By default a second server shares a busy port, and gets half of its traffic.
            ("grpc.so_reuseport", 0),
        ],
    )
    try:
        port = server.add_insecure_port(address)
    except RuntimeError as error:
        raise OSError("Address already in use") from error
    server.start()
    try:
        yield port
    finally:
        server.stop(grace=5).wait()
