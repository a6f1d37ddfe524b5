"""Serves an agent's requests to its provider during one trial.

A model's reply is read to its end before the agent gets any of it, since a call may come last.
"""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import anyio
import httpx2
from anyio import to_thread
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from afterrun.collector.attributes import mapping
from afterrun.errors import describe
from afterrun.model.provider_errors import MODEL_URL, error_in
from afterrun.model.values import dump_json
from afterrun.replay.gateway import provider, streams
from afterrun.replay.gateway.addresses import Providers
from afterrun.replay.gateway.apis import api_at
from afterrun.replay.gateway.apis.protocol import Body, Round, Unsupported, summed
from afterrun.replay.gateway.gateway import Exchange, Gateway, Stopped
from afterrun.replay.gateway.provider import Asking, ProviderWatch, failure
from afterrun.replay.trials.attempt import Ending
from afterrun.webclient import async_transport_for

_USUAL_PATIENCE = 30
_RETRY_SECONDS = (0.5, 1)
_TOOL_KEYS = {"tools", "functions", "toolConfig"}
# These routes take tools, but no model calls them there.
_COUNTS_ONLY = re.compile(r"(count_tokens|input_tokens|countTokens|/compact)$")
_OTHER_TOOL_LOOPS = re.compile(r"/(threads|messages/batches)(/|$)")
_STORED_REPLY = re.compile(r"/responses/([^/]+)$")
_COVERED = (
    "`intercept: model` reads Chat Completions, Responses and Anthropic Messages over HTTP. "
    "Use one of those, or mark the agent's tools instead"
)

_T = TypeVar("_T")

log = logging.getLogger(__name__)


class Relay:
    """Forwards one trial's requests, and takes those to a model through the gateway."""

    def __init__(self, gateway: Gateway, providers: Providers) -> None:
        self.gateway, self.watch = gateway, ProviderWatch()
        self._providers = providers

    async def serve(self, target: str, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer a request for NUMBER/PATH, where the number is a provider's."""
        if scope["type"] == "websocket" or b"websocket" in dict(scope["headers"]).get(
            b"upgrade", b""
        ):
            refusal = self._give_up(f"the agent reaches its model by a WebSocket. {_COVERED}")
            is_http = scope["type"] == "http"
            await (_Reply(send).finish(refusal) if is_http else send({"type": "websocket.close"}))
            return
        incoming, reply = Request(scope, receive), _Reply(send)
        try:
            content = await incoming.body()
        except ClientDisconnect:
            return
        async with anyio.create_task_group() as tasks:

            async def stop_when_the_agent_leaves() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                tasks.cancel_scope.cancel()

            tasks.start_soon(stop_when_the_agent_leaves)
            try:
                response = await self._answer(target, incoming, content, reply)
            except Unsupported as problem:
                response = self._give_up(str(problem))
            except Stopped as stop:
                response = failure(400, f"Afterrun ended the trial, since {stop}")
            except Exception as error:
                log.debug("the gateway broke", exc_info=True)
                response = self._give_up(f"the gateway broke: {describe(error)}")
            await reply.finish(response)
            tasks.cancel_scope.cancel()

    def _give_up(self, reason: str) -> httpx2.Response:
        self.gateway.attempt.fault = Ending("broken", reason)
        return failure(400, reason)

    async def _answer(
        self, target: str, incoming: Request, content: bytes, reply: "_Reply"
    ) -> httpx2.Response:
        if not (address := self._providers.url(target)):
            return failure(404, "no provider is here")
        url = httpx2.URL(address, query=incoming.scope["query_string"] or None)
        if url.path.endswith("/traces/ingest"):  # The OpenAI Agents SDK uploads its traces here.
            return httpx2.Response(204)
        kept = [pair for pair in incoming.headers.raw if not provider.is_about_transport(pair[0])]
        content = _decoded(content, incoming.headers.get("content-encoding"))
        request = httpx2.Request(incoming.method, url, headers=kept, content=content)
        transport, is_post = async_transport_for(url), incoming.method == "POST"
        async with httpx2.AsyncClient(
            transport=transport, trust_env=False, timeout=None, follow_redirects=True
        ) as client:
            body = _object_in(content) if is_post else {}
            if is_post and _OTHER_TOOL_LOOPS.search(url.path):
                raise Unsupported(f"the agent sent a request to {url.path}. {_COVERED}")
            if body and (api := api_at(url.path)):
                is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
                exchange = await _in_thread(partial(self.gateway.open, api, body, is_retry))
                return await _Rounds(self, client, request, exchange, reply).run()
            if any(map(body.get, _TOOL_KEYS)) and not _COUNTS_ONLY.search(url.path):
                raise Unsupported(f"the agent sent its tools to {url.path}. {_COVERED}")
            is_for_a_model = is_post and MODEL_URL.search(url.path)
            asking = self.watch.start(request.headers, False) if is_for_a_model else None
            return self._without_hidden_calls(url, await provider.send(client, request, asking))

    def _without_hidden_calls(self, url: httpx2.URL, response: httpx2.Response) -> httpx2.Response:
        """Return a reply that the agent fetches again as it was shown the first time."""
        stored = _STORED_REPLY.search(url.path)
        delivery = self.gateway.memory.stored(stored[1]) if stored else None
        if not delivery or not delivery.last.results or not (body := _object_in(response.content)):
            return response
        shown = delivery.api.without(body, delivery.last.hidden_ids) if "output" in body else body
        return httpx2.Response(response.status_code, json=shown)


class _Rounds:
    """Takes one exchange through its rounds with the model."""

    def __init__(
        self,
        relay: Relay,
        client: httpx2.AsyncClient,
        request: httpx2.Request,
        exchange: Exchange,
        reply: "_Reply",
    ) -> None:
        self._gateway, self._watch = relay.gateway, relay.watch
        self._client, self._request, self._exchange, self._reply = client, request, exchange, reply
        self._asking: Asking | None = None

    async def run(self) -> httpx2.Response:
        exchange, response = self._exchange, None
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_the_agent_waiting)
                try:
                    response = await self._ask_until_the_end()
                except Exception as error:  # A task group would wrap it in a group.
                    raised = error
                tasks.cancel_scope.cancel()
        finally:
            exchange.state = "delivered" if response is not None and exchange.last else "broken off"
        if response is None:
            raise raised
        return response

    async def _ask_until_the_end(self) -> httpx2.Response:
        exchange, headers = self._exchange, httpx2.Headers()
        pauses = iter(_RETRY_SECONDS)
        while (body := await _in_thread(partial(self._gateway.next_request, exchange))) is not None:
            asking = self._asking = self._watch.start(self._request.headers, True)
            response = await provider.send(self._client, self._outgoing(body), asking)
            headers, reply = response.headers, None
            if response.is_success:
                reply, response = self._read(response, asking)
            if reply is not None:
                one, pauses = Round(body, reply, exchange.api.calls(reply)), iter(_RETRY_SECONDS)
                take = partial(
                    self._gateway.take_reply, exchange, one, response.content, asking.period
                )
                await _in_thread(take)
            # Once the reply has begun, the agent's client can no longer retry for itself.
            elif self._reply.has_begun and asking.is_outage and (pause := next(pauses, 0)):
                await anyio.sleep(pause)
            else:
                cause = asking.without_keys(response.text)
                self._gateway.note_failure(exchange, None if asking.trouble else cause)
                return response
        return self._for_the_agent(headers)

    def _outgoing(self, body: Body) -> httpx2.Request:
        request, headers = self._request, self._request.headers.copy()
        if body == self._exchange.asked:
            return request
        del headers["content-length"]
        if self._exchange.hidden:  # The provider would repeat its first reply.
            headers.pop("idempotency-key", None)
        return httpx2.Request("POST", request.url, headers=headers, content=dump_json(body))

    def _read(
        self, response: httpx2.Response, asking: Asking
    ) -> tuple[Body | None, httpx2.Response]:
        """Return the model's reply, or else None with an error response that holds no call."""
        api, content = self._exchange.api, response.content
        is_stream = streams.is_stream(content)
        try:
            events = (
                streams.read_events(content) if is_stream else [streams.read_object(response.text)]
            )
        except ValueError:
            events = []
        if error := next(filter(None, map(error_in, events)), None):
            asking.note_error(error)
            event = api.error_event(mapping(error) or {"message": error})
            written = (
                streams.write_events([event], api.names_events) if is_stream else dump_json(event)
            )
            return None, _with_content(response.headers, written)
        reply = api.joined(events) if is_stream else next(iter(events), None)
        if reply is None:
            words = "the provider's reply broke off, or is not JSON"
            asking.note("outage", words)
            return None, failure(502, words)
        return reply, response

    def _for_the_agent(self, headers: httpx2.Headers) -> httpx2.Response:
        """Return the last reply without its hidden calls, and with the tokens of all rounds."""
        exchange, api, last = self._exchange, self._exchange.api, self._exchange.last
        if last is None:
            raise Stopped("its time was up")
        content, is_stream = exchange.last_content, streams.is_stream(exchange.last_content)
        usage = summed([one.reply.get("usage") for one in exchange.rounds])
        if is_stream and (exchange.first_call_at or last.request != exchange.asked):
            events = api.shown_events(streams.read_events(content), last, usage, exchange.asked)
            content = streams.write_events(events, api.names_events)
        elif exchange.first_call_at:
            shown = api.without(last.reply, last.hidden_ids) | ({"usage": usage} if usage else {})
            content = dump_json(shown).encode()
        headers.setdefault("content-type", _content_type(is_stream))
        return _with_content(headers, content)

    async def _keep_the_agent_waiting(self) -> None:
        """Send padding, so that a time limit that is meant for one reply does not end several.

        Nothing is sent while the provider itself is silent for longer than that limit.
        """
        patience = provider.patience_of(self._request.headers) or _USUAL_PATIENCE
        await anyio.sleep(patience / 2)
        while True:
            asking = self._asking
            is_under_way = self._exchange.hidden or (asking and asking.heard_at)
            if is_under_way and not (asking and asking.silence > patience):
                await self._reply.pad(self._exchange)
            await anyio.sleep(patience / 10)


class _Reply:
    """The response to the agent, which may begin before its content is known."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._padded: Exchange | None = None

    @property
    def has_begun(self) -> bool:
        return self._padded is not None

    async def pad(self, exchange: Exchange) -> None:
        """Send something that every client skips: a comment in a stream, or a space before JSON."""
        is_stream = bool(exchange.asked.get("stream"))
        with anyio.CancelScope(shield=True):
            if not self._padded:
                self._padded = exchange
                await self._start(200, [(b"content-type", _content_type(is_stream).encode())])
            await self._write(b": waiting\n\n" if is_stream else b" ", more=True)

    async def finish(self, response: httpx2.Response) -> None:
        content, padded = response.content, self._padded
        if not padded:
            await self._start(response.status_code, response.headers.raw)
        elif response.is_error and padded.asked.get("stream"):
            error = mapping(error_in(_object_in(content))) or {"message": response.text}
            content = streams.write_events([padded.api.error_event(error)], padded.api.names_events)
        await self._write(content, more=False)

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, content: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": content, "more_body": more})


async def _in_thread(work: Callable[[], _T]) -> _T:
    # The default limit is 40 threads for all trials, and a slow tool holds one throughout.
    return await to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))


def _decoded(content: bytes, encoding: str | None) -> bytes:
    """Return a request's body without its compression."""
    if encoding in (None, "identity"):
        return content
    with suppress(httpx2.DecodingError):
        plain = httpx2.Response(200, headers={"content-encoding": str(encoding)}, content=content)
        if plain.content != content:
            return plain.content
    raise Unsupported(
        f"Afterrun cannot read the agent's request, which is compressed with {encoding}. "
        "Turn its client's compression off"
    )


def _object_in(content: bytes) -> Body:
    with suppress(ValueError):
        return streams.read_object(content.decode("utf-8-sig", "replace"))
    return {}


def _with_content(headers: httpx2.Headers, content: bytes | str) -> httpx2.Response:
    kept = [pair for pair in headers.raw if not provider.is_about_transport(pair[0])]
    return httpx2.Response(200, headers=kept, content=content)


def _content_type(is_stream: bool) -> str:
    return "text/event-stream" if is_stream else "application/json"
