"""OTLP over HTTP."""

import gzip
import io
import zlib

from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc.status_pb2 import Status
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from afterrun.collector import otlp
from afterrun.collector.otlp import MAX_REQUEST_BYTES, Undecodable
from afterrun.collector.receiver import RETRY_SECONDS, Sink, TryAgain, accept
from afterrun.model.values import parse_json

_PROTOBUF = "application/x-protobuf"
_JSON = "application/json"


class _Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


async def receive(request: Request, sink: Sink) -> Response:
    try:
        if _media_type(request) not in (_PROTOBUF, _JSON):
            raise _Refused(415, f"send Content-Type: {_PROTOBUF} or {_JSON}")
        body = await _read_body(request)
        return _reply(request, 200, await run_in_threadpool(_export, request, body, sink))
    except _Refused as refusal:
        return refuse(request, refusal.status, str(refusal))
    except (Undecodable, ClientDisconnect) as error:
        return refuse(request, 400, str(error))
    except TryAgain as error:
        response = refuse(request, 503, str(error))
        response.headers["Retry-After"] = str(RETRY_SECONDS)
        return response


def refuse(request: Request, status: int, message: str) -> Response:
    return _reply(request, status, Status(message=message[:1000]))


def _export(request: Request, body: bytes, sink: Sink) -> Message:
    body = _decompress(body, request.headers.get("content-encoding", "").strip().lower())
    if _media_type(request) == _PROTOBUF:
        return accept(otlp.from_protobuf(body), sink)
    try:
        document = parse_json(body.decode("utf-8-sig", "replace") or "{}")
    except ValueError as error:
        raise Undecodable(f"not valid JSON: {error}") from None
    return accept(otlp.from_json(document), sink)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    return bytes(body)


def _decompress(body: bytes, encoding: str) -> bytes:
    try:
        if encoding == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(MAX_REQUEST_BYTES + 1)
        elif encoding == "deflate":
            stream = zlib.decompressobj()
            body = stream.decompress(body, MAX_REQUEST_BYTES + 1)
            if not stream.eof and len(body) <= MAX_REQUEST_BYTES:
                raise EOFError
        elif encoding not in ("", "identity", "none"):
            raise _Refused(415, "send Content-Encoding: gzip or deflate, or none")
    except (OSError, EOFError, zlib.error):
        raise Undecodable(f"the body is not valid {encoding}") from None
    _check_size(len(body))
    return body


def _check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        limit = f"{MAX_REQUEST_BYTES // 2**20} MiB"
        raise _Refused(413, f"over {limit} uncompressed; lower OTEL_BSP_MAX_EXPORT_BATCH_SIZE")


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _reply(request: Request, status: int, message: Message) -> Response:
    if _media_type(request) == _PROTOBUF:
        return Response(message.SerializeToString(), status, media_type=_PROTOBUF)
    return Response(json_format.MessageToJson(message, indent=None), status, media_type=_JSON)
