"""Takes one request of the agent through its rounds with the model, and gives it the last reply.

A model's reply is read to its end before the agent gets any of it, since a call may come last.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import anyio
import httpx2
from anyio import to_thread
from starlette.types import Send

from afterrun.collector.attributes import mapping
from afterrun.model.provider_errors import error_in
from afterrun.model.values import dump_json
from afterrun.replay.gateway import provider, streams
from afterrun.replay.gateway.apis.protocol import Api, Body, Round, summed
from afterrun.replay.gateway.gateway import Exchange, Gateway, Stopped
from afterrun.replay.gateway.provider import Asking, ProviderWatch

_USUAL_PATIENCE = 30
_RETRY_SECONDS = (0.5, 1)

_T = TypeVar("_T")


class Reply:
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
        elif response.is_error:
            error = error_in(streams.object_in(content)) or response.text
            content = _written_error(padded.api, error, bool(padded.asked.get("stream")))
        await self._write(content, more=False)

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, content: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": content, "more_body": more})


class Rounds:
    """Serves one try of the agent's client at an exchange."""

    def __init__(
        self, gateway: Gateway, watch: ProviderWatch, exchange: Exchange, reply: Reply
    ) -> None:
        self._gateway, self._watch, self._exchange, self._reply = gateway, watch, exchange, reply
        self._try = exchange.tries
        self._asking: Asking | None = None

    async def run(self, client: httpx2.AsyncClient, request: httpx2.Request) -> httpx2.Response:
        """Return the response for the agent. The caller cancels this if the agent leaves."""
        exchange, is_delivered = self._exchange, False
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_the_agent_waiting, request)
                response = await self._ask_until_the_end(client, request)
                is_delivered = exchange.last is not None
                tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            if self._try == exchange.tries:
                exchange.state = "delivered" if is_delivered else "broken off"
        return response

    async def _ask_until_the_end(
        self, client: httpx2.AsyncClient, request: httpx2.Request
    ) -> httpx2.Response:
        gateway, exchange = self._gateway, self._exchange
        headers, pauses = httpx2.Headers(), iter(_RETRY_SECONDS)
        while body := await in_thread(partial(gateway.next_request, exchange)):
            asking = self._asking = self._watch.start(request.headers, is_recorded=True)
            response = await provider.send(client, self._outgoing(request, body), asking)
            if self._try != exchange.tries:
                raise Stopped("a retry took the request over")
            read = self._read(response, asking) if response.is_success else response
            if isinstance(read, dict):
                one = Round(body, read, exchange.api.calls(read))
                take = partial(gateway.take_reply, exchange, one, response.content, asking.period)
                await in_thread(take)
                headers, pauses = response.headers, iter(_RETRY_SECONDS)
            # Once the reply has begun, the agent's client can no longer retry for itself.
            elif self._reply.has_begun and asking.is_outage and (pause := next(pauses, 0)):
                await anyio.sleep(pause)
            elif not gateway.withdraws_option(exchange, read.text):
                refusal = None if asking.trouble else asking.without_keys(read.text)
                gateway.note_failure(exchange, refusal)
                return read
        return self._for_the_agent(headers)

    def _outgoing(self, request: httpx2.Request, body: Body) -> httpx2.Request:
        if body == self._exchange.asked:
            return request
        headers = request.headers.copy()
        del headers["content-length"]
        if self._exchange.hidden:  # The provider would repeat its first reply.
            headers.pop("idempotency-key", None)
        return httpx2.Request("POST", request.url, headers=headers, content=dump_json(body))

    def _read(self, response: httpx2.Response, asking: Asking) -> Body | httpx2.Response:
        """Return the model's reply, or else an error response that holds none of its calls."""
        api, content = self._exchange.api, response.content
        is_stream = streams.is_stream(content)
        events = streams.read_events(content) if is_stream else [streams.object_in(content)]
        if error := next(filter(None, map(error_in, events)), None):
            asking.note_error(error)
            return _with_content(response.headers, _written_error(api, error, is_stream))
        if reply := api.joined(events) if is_stream else events[0]:
            return reply
        words = "the provider's reply broke off, or is not JSON"
        asking.note("outage", words)
        return provider.failure(502, words)

    def _for_the_agent(self, headers: httpx2.Headers) -> httpx2.Response:
        """Return the last reply without its hidden calls, and with the tokens of all rounds."""
        exchange, api, last = self._exchange, self._exchange.api, self._exchange.last
        if last is None:
            raise Stopped("the trial is over")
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

    async def _keep_the_agent_waiting(self, request: httpx2.Request) -> None:
        """Send padding, so that a time limit that is meant for one reply does not end several.

        Nothing is sent while the provider itself is silent for longer than that limit.
        """
        patience = provider.patience_of(request.headers) or _USUAL_PATIENCE
        await anyio.sleep(patience / 2)
        while True:
            asking = self._asking
            is_under_way = self._exchange.hidden or (asking and asking.heard_at)
            if is_under_way and not (asking and asking.silence > patience):
                await self._reply.pad(self._exchange)
            await anyio.sleep(patience / 10)


async def in_thread(work: Callable[[], _T]) -> _T:
    # The default limit is 40 threads for all trials, and a slow tool holds one throughout.
    return await to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))


def _written_error(api: Api, error: object, is_stream: bool) -> bytes:
    event = api.error_event(mapping(error) or {"message": error})
    if is_stream:
        return streams.write_events([event], api.names_events)
    return dump_json(event).encode()


def _with_content(headers: httpx2.Headers, content: bytes) -> httpx2.Response:
    return httpx2.Response(200, headers=provider.passed_on(headers.raw), content=content)


def _content_type(is_stream: bool) -> str:
    return "text/event-stream" if is_stream else "application/json"
