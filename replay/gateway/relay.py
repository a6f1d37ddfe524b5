"""Serves an agent's requests to its provider during one trial.

Requests for a model's reply go through the gateway. Those that could run tools in another way are
refused, and the rest are forwarded unchanged.
"""

import logging
import re
from contextlib import suppress
from functools import partial

import anyio
import httpx2
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from afterrun.errors import describe
from afterrun.model.provider_errors import MODEL_URL
from afterrun.replay.gateway import provider
from afterrun.replay.gateway.addresses import Providers
from afterrun.replay.gateway.apis import api_at
from afterrun.replay.gateway.apis.protocol import Unsupported
from afterrun.replay.gateway.gateway import Gateway, Stopped
from afterrun.replay.gateway.provider import ProviderWatch, failure
from afterrun.replay.gateway.rounds import Reply, Rounds, in_thread
from afterrun.replay.gateway.streams import object_in
from afterrun.replay.trials.attempt import Ending
from afterrun.webclient import async_transport_for

MAX_REQUEST_MB = 64

_TOOL_KEYS = ("tools", "functions", "toolConfig")
# These routes take tools, but no model calls them there.
_COUNTS_ONLY = re.compile(r"(count_tokens|input_tokens|countTokens)$")
_OTHER_TOOL_LOOPS = re.compile(r"/(threads|messages/batches)(/|$)")
_STORED_REPLY = re.compile(r"/responses/([^/]+)$")
_COVERED = (
    "`intercept: model` reads Chat Completions, Responses and Anthropic Messages over HTTP. "
    "Use one of those, or mark the agent's tools instead"
)

log = logging.getLogger(__name__)


class Relay:
    """Stands in for the providers of one trial."""

    def __init__(self, gateway: Gateway, providers: Providers) -> None:
        self.gateway, self.watch = gateway, ProviderWatch()
        self._providers = providers

    async def serve(self, target: str, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer a request for NUMBER/PATH, where the number is a provider's."""
        reply = Reply(send)
        # The server takes the request for plain HTTP if it has no library for WebSockets.
        if Headers(scope=scope).get("upgrade", "").lower() == "websocket":
            refusal = self._give_up(f"the agent reaches its model by a WebSocket. {_COVERED}")
            is_http = scope["type"] == "http"
            await (reply.finish(refusal) if is_http else send({"type": "websocket.close"}))
            return
        async with anyio.create_task_group() as tasks:

            async def stop_when_the_agent_leaves() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                tasks.cancel_scope.cancel()

            try:
                request = await self._read(target, Request(scope, receive))
                tasks.start_soon(stop_when_the_agent_leaves)
                response = await self._answer(request, reply)
            except (Stopped, ClientDisconnect) as stop:
                response = failure(400, f"Afterrun stopped the request: {stop}")
            except Unsupported as problem:
                response = self._give_up(str(problem))
            except Exception as error:
                log.debug("the gateway broke", exc_info=True)
                response = self._give_up(f"the gateway broke: {describe(error)}")
            self.gateway.attempt.provider_trouble = self.watch.latest_trouble
            await reply.finish(response)
            tasks.cancel_scope.cancel()

    def _give_up(self, reason: str) -> httpx2.Response:
        self.gateway.attempt.fault = Ending("broken", reason)
        return failure(400, reason)

    async def _read(self, target: str, incoming: Request) -> httpx2.Request:
        """Return the agent's request as it would go to the provider."""
        if not (address := self._providers.url(target)):
            raise Unsupported("the agent changed the path of its base URL, so no provider is known")
        content = bytearray()
        async for chunk in incoming.stream():
            content += chunk
            if len(content) > MAX_REQUEST_MB * 2**20:
                raise Unsupported(f"the agent sent its provider over {MAX_REQUEST_MB} MB at once")
        return httpx2.Request(
            incoming.method,
            httpx2.URL(address, query=incoming.scope["query_string"] or None),
            headers=provider.passed_on(incoming.headers.raw),
            content=_uncompressed(bytes(content), incoming.headers.get("content-encoding")),
        )

    async def _answer(self, request: httpx2.Request, reply: Reply) -> httpx2.Response:
        path, is_post = request.url.path, request.method == "POST"
        if path.endswith("/traces/ingest"):  # The OpenAI Agents SDK uploads its traces here.
            return httpx2.Response(204)
        body = await in_thread(partial(object_in, request.content)) if is_post else {}
        if is_post and _OTHER_TOOL_LOOPS.search(path):
            raise Unsupported(f"the agent sent a request to {path}. {_COVERED}")
        transport = async_transport_for(request.url)
        async with httpx2.AsyncClient(
            transport=transport, trust_env=False, timeout=None, follow_redirects=True
        ) as client:
            if is_post and (api := api_at(path)):
                if not body:
                    return failure(400, "the request is not a JSON object")
                is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
                exchange = await in_thread(partial(self.gateway.open, api, body, is_retry))
                return await Rounds(self.gateway, self.watch, exchange, reply).run(client, request)
            if body and (api := api_at(path.removesuffix("/compact"))):
                # The summary that replaces a conversation must cover its hidden calls too.
                whole = self.gateway.restored(api, body)
                headers = provider.passed_on(request.headers.raw)
                request = httpx2.Request("POST", request.url, headers=headers, json=whole)
            elif any(map(body.get, _TOOL_KEYS)) and not _COUNTS_ONLY.search(path):
                raise Unsupported(f"the agent sent its tools to {path}. {_COVERED}")
            is_for_a_model = is_post and MODEL_URL.search(path)
            asking = self.watch.start(request.headers, False) if is_for_a_model else None
            return self._as_shown(path, await provider.send(client, request, asking))

    def _as_shown(self, path: str, response: httpx2.Response) -> httpx2.Response:
        """Return a reply that the agent fetches again without the calls that were hidden in it."""
        stored = _STORED_REPLY.search(path)
        delivery = self.gateway.memory.stored(stored[1]) if stored else None
        if not delivery or "output" not in (body := object_in(response.content)):
            return response
        shown = delivery.api.without(body, delivery.last.hidden_ids)
        return httpx2.Response(response.status_code, json=shown)


def _uncompressed(content: bytes, encoding: str | None) -> bytes:
    if encoding is None or encoding == "identity":
        return content
    with suppress(httpx2.DecodingError):
        plain = httpx2.Response(200, headers={"content-encoding": encoding}, content=content)
        if plain.content != content:
            return plain.content
    raise Unsupported(
        f"Afterrun cannot read the agent's request, which is compressed with {encoding}. "
        "Turn its client's compression off"
    )
