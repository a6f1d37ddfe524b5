"""Watches a Python agent's requests to its model, and notes how the latest one went.

Many agents catch a provider's error and apologise, or retry until the trial's time is up. The note
lets the runner tell that from the agent's own failure. It is a file, since the runner may have to
read it after it has killed the process.
"""

import json
import os
import re
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from wrapt import register_post_import_hook, wrap_function_wrapper

from afterrun.errors import describe
from afterrun.model.provider_errors import (
    MODEL_URL,
    ProviderFailure,
    classify_error_body,
    classify_error_text,
    classify_exception,
    error_in,
)

_FINISH = re.compile(
    rb'"(?:(?:finish|stop|done)_?reason|incomplete_details":\s*\{\s*"reason)":\s*"(\w{1,40})"',
    re.IGNORECASE,
)
_LONGEST_ERROR = 100_000
# These libraries may read a stream in a way that the watch does not see, so it watches for their
# exceptions too.
_STREAM_ERRORS = {
    "litellm.exceptions": "MidStreamFallbackError",
    "google.genai.errors": "APIError",
}
_END = object()


class _ReplyBody:
    """Reads a provider's response as it arrives, looking for an error and for finish reasons."""

    def __init__(self, status: int) -> None:
        self._status = status
        self._start = self._line = b""
        self.finishes: set[str] = set()
        self.trouble = self._trouble_from_status() if status >= 400 else None

    def add(self, chunk: object, is_last: bool) -> None:
        """Read the next chunk, which is bytes, text, or an event that botocore has parsed."""
        if not isinstance(chunk, bytes | str):
            chunk = json.dumps(chunk, default=str) + "\n"
        data = chunk.encode(errors="replace") if isinstance(chunk, str) else chunk
        self._start += data[: _LONGEST_ERROR - len(self._start)]
        if self._status >= 400:
            self.trouble = self._trouble_from_status()
            return
        *lines, self._line = (self._line + data + b"\n" * is_last).split(b"\n")
        for part in [*lines, self._start] if is_last else lines:
            self.finishes.update(word.decode() for word in _FINISH.findall(part))
            if b'"error"' in part and (error := _error_in(part.removeprefix(b"data:"))):
                trouble = classify_error_body(error)
                self.trouble = trouble and (trouble, json.dumps(error)[:1000])

    def _trouble_from_status(self) -> tuple[ProviderFailure, str] | None:
        text = self._start.decode(errors="replace")
        trouble = classify_error_text(text, is_from_model=True, status=self._status)
        return trouble and (trouble, f"{self._status} {' '.join(text[:1000].split())}".strip())


def _error_in(event: bytes) -> Any:
    """Return the error that a JSON body or a streamed event holds, or None."""
    with suppress(ValueError, RecursionError):
        return error_in(json.loads(event))
    return None


class ModelWatch:
    """Wraps the common HTTP clients inside a trial's process, and keeps two files up to date.

    The note is JSON, and is replaced only when its content changes. The start of the oldest wait
    for the provider changes twice for each streamed chunk, so it has a file of its own that is
    overwritten in place. That file holds a Unix time, or 0 while nothing is awaited.
    """

    def __init__(self, note_path: str, wait_path: str) -> None:
        self._note_path = Path(note_path)
        self._written_note: dict[str, Any] = {}
        self._wait_file = open(wait_path, "wb", buffering=0)  # noqa: SIM115 (open until exit)
        self._lock = threading.RLock()
        self._trouble: tuple[ProviderFailure, str] | None = None
        self._finishes: set[str] = set()
        self._wait_starts: list[float] = []
        self._first_asked: float | None = None
        self._abandoned: float | None = None

    def install(self) -> None:
        """Patch each client when it is imported.

        The patches name inner modules, since a project may have an httpx.py of its own.
        """
        for name in ("httpx", "httpx2"):
            _patch(f"{name}._client", "Client.send", self._wrap_send(0, "iter_bytes"))
            _patch(f"{name}._client", "AsyncClient.send", self._send_async)
        _patch("requests.sessions", "Session.send", self._wrap_send(0, "iter_content"))
        _patch("urllib.request", "AbstractHTTPHandler.do_open", self._wrap_send(1, None))
        _patch("aiohttp.client", "ClientSession._request", self._request_aiohttp)
        _patch("botocore.client", "BaseClient._make_api_call", self._call_aws)
        _patch("aiobotocore.client", "AioBaseClient._make_api_call", self._call_aws_async)
        _patch("botocore.eventstream", "EventStream.__iter__", self._read_aws_stream)
        for module, name in _STREAM_ERRORS.items():
            _patch(module, f"{name}.__init__", self._on_stream_error)

    def _wrap_send(self, index: int, reader: str | None) -> Callable[..., Any]:
        """Return a wrapper for a synchronous client's method that sends a request.

        `index` is the request's position among the arguments. `reader` names the response's method
        that streams the body, and is None for urllib.
        """

        def watched(send: Any, _: Any, args: Any, options: Any) -> Any:
            request = args[index] if len(args) > index else options.get("request")
            if not _is_for_model(*_method_and_url(request)):
                return send(*args, **options)
            with self._waiting():
                response = send(*args, **options)
                body = self._on_response(response)
                if reader is None:
                    read = response.read
                    response.read = lambda *a, **k: self._read_whole(body, partial(read, *a, **k))
                elif options.get("stream"):
                    chunks = getattr(response, reader)
                    setattr(response, reader, lambda *a, **k: self._stream(body, chunks(*a, **k)))
                else:
                    self._on_chunk(body, response.content, is_last=True)
                return response

        return watched

    async def _send_async(self, send: Any, _: Any, args: Any, options: Any) -> Any:
        if not _is_for_model(*_method_and_url(args[0] if args else options.get("request"))):
            return await send(*args, **options)
        with self._waiting():
            response = await send(*args, **options)
            body = self._on_response(response)
            if options.get("stream"):
                chunks = response.aiter_bytes
                response.aiter_bytes = lambda *a, **k: self._stream_async(body, chunks(*a, **k))
            else:
                self._on_chunk(body, response.content, is_last=True)
            return response

    async def _request_aiohttp(self, send: Any, _: Any, args: Any, options: Any) -> Any:
        if len(args) < 2 or not _is_for_model(args[0], args[1]):
            return await send(*args, **options)
        with self._waiting():
            response = await send(*args, **options)
            body, read = self._on_response(response), response.read

        async def watched() -> Any:
            with self._waiting():
                self._on_chunk(body, content := await read(), is_last=True)
                return content

        response.read = watched
        return response

    def _call_aws(self, call: Any, client: Any, args: Any, options: Any) -> Any:
        if not _is_bedrock(client):
            return call(*args, **options)
        with self._waiting():
            return self._on_aws_result(call(*args, **options))

    async def _call_aws_async(self, call: Any, client: Any, args: Any, options: Any) -> Any:
        if not _is_bedrock(client):
            return await call(*args, **options)
        with self._waiting():
            return self._on_aws_result(await call(*args, **options))

    def _on_aws_result(self, result: Any) -> Any:
        self._trouble = self._abandoned = None
        self._finishes.add(str(result.get("stopReason")))
        for value in result.values():
            if type(value).__name__ == "EventStream":
                value.is_from_model = True
        return result

    def _read_aws_stream(self, events: Any, stream: Any, *_: Any) -> Any:
        is_watched = getattr(stream, "is_from_model", False)
        return self._stream(_ReplyBody(200), events()) if is_watched else events()

    def _on_stream_error(self, initialise: Any, error: Any, args: Any, options: Any) -> None:
        initialise(*args, **options)
        if found := classify_exception(error):
            self._trouble = found
            self._write()

    def _on_response(self, response: Any) -> _ReplyBody:
        body = _ReplyBody(getattr(response, "status_code", None) or response.status)
        self._trouble, self._abandoned = body.trouble, None
        return body

    def _read_whole(self, body: _ReplyBody, read: Callable[[], Any]) -> Any:
        with self._waiting():
            self._on_chunk(body, content := read(), is_last=True)
            return content

    def _stream(self, body: _ReplyBody, chunks: Iterator[Any]) -> Iterator[Any]:
        """Pass a stream's chunks on, and read them for an error, which may follow a status of 200.

        Only the waits for a chunk count as the provider's time.
        """
        while True:
            with self._waiting():
                chunk = next(chunks, _END)
                self._on_chunk(body, b"" if chunk is _END else chunk, chunk is _END)
            if chunk is _END:
                return
            yield chunk

    async def _stream_async(self, body: _ReplyBody, chunks: Any) -> AsyncIterator[Any]:
        async with aclosing(chunks):
            while True:
                with self._waiting():
                    chunk = await anext(chunks, _END)
                    self._on_chunk(body, b"" if chunk is _END else chunk, chunk is _END)
                if chunk is _END:
                    return
                yield chunk

    def _on_chunk(self, body: _ReplyBody, chunk: object, is_last: bool) -> None:
        before = body.trouble
        body.add(chunk, is_last)
        self._finishes |= body.finishes
        if body.trouble != before:
            self._trouble = body.trouble

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Count the block as time spent waiting for the provider, and note how it fails."""
        self._wait_starts.append(started := time.time())
        self._first_asked = self._first_asked or started
        self._write()
        try:
            yield
        except Exception as error:
            if found := classify_exception(error):
                self._trouble = found
            elif isinstance(error, TimeoutError | ConnectionError):
                self._trouble = "outage", describe(error)
            raise
        except BaseException:  # The request was cancelled, as by the agent's own time limit.
            if (waited := time.time() - started) > started - self._first_asked:
                self._abandoned = waited
            raise
        finally:
            self._wait_starts.remove(started)
            self._write()

    def _write(self) -> None:
        with self._lock, suppress(OSError):
            self._wait_file.seek(0)
            self._wait_file.write(b"%20.3f\n" % min(self._wait_starts, default=0))
            note = {
                "trouble": self._trouble,
                "finishes": sorted(self._finishes),
                "abandoned_after": self._abandoned,
            }
            if note != self._written_note:
                draft = self._note_path.with_suffix(f".{os.getpid()}")
                draft.write_text(json.dumps(note), "utf-8")
                draft.replace(self._note_path)
                self._written_note = note


def _patch(module: str, method: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method once its module is imported.

    Another version of the library may lack the method, and must still load.
    """

    def patch(loaded: Any) -> None:
        with suppress(AttributeError):
            wrap_function_wrapper(loaded, method, wrapper)

    register_post_import_hook(patch, module)


def _method_and_url(request: Any) -> tuple[object, object]:
    if hasattr(request, "full_url"):  # It is a request of urllib's.
        return request.get_method(), request.full_url
    return getattr(request, "method", None), getattr(request, "url", "")


def _is_for_model(method: object, url: object) -> bool:
    return str(method).upper() == "POST" and bool(MODEL_URL.search(str(url).partition("?")[0]))


def _is_bedrock(client: Any) -> bool:
    return bool(client.meta.service_model.service_name.startswith("bedrock"))
