"""Receives OTLP over HTTP, at the standard paths and at those of several vendors."""

import asyncio
import gzip
import io
import time
import zlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from anyio import to_thread
from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc.status_pb2 import Status
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from afterrun.collector.otlp import RETRY_SECONDS, Receiver, Refused, Route, too_large, zstd
from afterrun.collector.otlp.decoding import (
    MAX_REQUEST_BYTES,
    MAX_REQUEST_RECORDS,
    DecodedBatch,
    Undecodable,
    from_json,
    from_protobuf,
)
from afterrun.model.values import parse_json

UPLOAD_SECONDS = 60

# Each request waits for its commit in a thread, so this many can share one.
_THREADS = 128
_PROTOBUF = ("application/x-protobuf", "application/protobuf")
_JSON = "application/json"
# What a request costs besides its body, and a chunk at least, so that tiny ones cannot pile up.
_REQUEST_OVERHEAD, _SMALLEST_CHUNK = 64 * 1024, 128
# The standard base, then Langfuse's, LangSmith's and Braintrust's, and Opik's.
_BASES = (
    "",
    "/api/public/otel",
    "/otel",
    "/api/v1/otel",
    "/api/v1/private/otel",
    "/opik/api/v1/private/otel",
)
_ROUTES: tuple[Route, ...] = ("traces", "logs", "metrics")

PATHS: dict[str, Route | None] = {
    # An exporter that is given a whole URL appends nothing to it.
    **dict.fromkeys(_BASES),
    **{f"{base}/v1/{route}": route for base in _BASES for route in _ROUTES},
}


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Let pages at `origins` export from a browser. No other route answers another site."""
    # Browsers send a beacon with credentials, and drop it unless those are allowed.
    cors = CORSMiddleware(app, origins, ["POST"], allow_headers=["*"], allow_credentials=True)

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        is_export = scope.get("method") in ("OPTIONS", "POST") and PATHS.get(scope["path"])
        await (cors if is_export else app)(scope, receive, send)

    return choose


async def receive(request: Request, receiver: Receiver, path: str) -> Response:
    """Answer one export. The body's size and time are limited while it is being read."""
    chunks = request.stream()
    try:
        receiver.check_sender(request.headers)
        if (path := path.rstrip("/").replace("//", "/")) not in PATHS:
            raise Refused(404, f"nothing takes a POST at {path[:80]}: send OTLP to /v1/traces")
        if _media_type(request) not in (*_PROTOBUF, _JSON):
            raise Refused(415, f"the Content-Type is neither {_PROTOBUF[0]} nor {_JSON}")
        route = PATHS[path]
        with receiver.holding() as take:
            body = await _read_body(request, chunks, take)
            to_thread.current_default_thread_limiter().total_tokens = _THREADS
            response = await to_thread.run_sync(
                receiver.export, lambda: _decode(request, body, route), route, time.monotonic()
            )
        return _reply(request, 200, response)
    except Refused as refusal:
        receiver.note_refusal(str(refusal), 1)
        await _discard(chunks)
        reply = _reply(request, refusal.status, Status(message=str(refusal)[:1000]))
        if refusal.status == 503:
            reply.headers["Retry-After"] = str(RETRY_SECONDS)
        return reply


async def _read_body(
    request: Request, chunks: AsyncIterator[bytes], take: Callable[[int], None]
) -> list[bytes]:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_REQUEST_BYTES:
        raise too_large()
    take(_REQUEST_OVERHEAD)
    body, size = [], 0
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in chunks:
                if (size := size + len(chunk)) > MAX_REQUEST_BYTES:
                    raise too_large()
                take(max(len(chunk), _SMALLEST_CHUNK))
                body.append(chunk)
    except (TimeoutError, ClientDisconnect):
        raise Refused(503, "a request's body did not arrive whole") from None
    return body


async def _discard(chunks: AsyncIterator[bytes]) -> None:
    """Read what is left of a refused body.

    A sender that is cut off in mid-upload sees a reset connection, and not the answer.
    """
    with suppress(TimeoutError, ClientDisconnect):
        async with asyncio.timeout(1):
            async for _ in chunks:
                pass


def _decode(request: Request, chunks: list[bytes], route: Route | None) -> DecodedBatch:
    encoding = request.headers.get("content-encoding", "").strip().lower()
    body = _decompress(b"".join(chunks), encoding)
    chunks.clear()  # Their memory is then free while the request waits for its commit.
    if _media_type(request) in _PROTOBUF:
        return from_protobuf(body, None if route == "metrics" else route, MAX_REQUEST_RECORDS)
    try:
        document = parse_json(body.decode("utf-8-sig", "replace") or "{}", any_depth=True)
        return replace(from_json(document, limit=MAX_REQUEST_RECORDS), size=len(body))
    except ValueError as error:
        raise Undecodable(f"not valid JSON: {getattr(error, 'msg', error)}") from None


def _decompress(body: bytes, encoding: str) -> bytes:
    try:
        if encoding == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_REQUEST_BYTES + 1)
        elif encoding == "zstd":
            body = zstd.decompress(body, MAX_REQUEST_BYTES + 1)
        elif encoding == "deflate":
            stream = zlib.decompressobj()
            body = stream.decompress(body, MAX_REQUEST_BYTES + 1)
            if not stream.eof and len(body) <= MAX_REQUEST_BYTES:
                raise EOFError
        elif encoding not in ("", "identity", "none"):
            raise Refused(415, "the Content-Encoding is not gzip, zstd, deflate or none")
    except (OSError, EOFError, zlib.error):
        raise Undecodable(f"the body is not valid {encoding}") from None
    if len(body) > MAX_REQUEST_BYTES:
        raise too_large()
    return body


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _reply(request: Request, status: int, message: Message) -> Response:
    if (media_type := _media_type(request)) in _PROTOBUF:
        return Response(message.SerializeToString(), status, media_type=media_type)
    return Response(json_format.MessageToJson(message, indent=None), status, media_type=_JSON)
