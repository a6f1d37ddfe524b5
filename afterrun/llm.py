"""The one model client, used by judges, the rebuilt agent and the simulated user.

It needs the extra `llm`, and imports it only when a model is built. It uses pydantic-ai's direct
interface, since an `Agent` would print a banner and look for updates online.
"""

import asyncio
import os
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import requires, version
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel

from afterrun.errors import describe, install_advice
from afterrun.model.provider_errors import classify_exception, exception_chain, failure_advice
from afterrun.model.replies import objects_in
from afterrun.model.values import Json, as_text, quoted

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage, ModelResponse
    from pydantic_ai.models import Model, ModelRequestParameters

T = TypeVar("T")

LONGEST_RETRY_AFTER = 3600
_LONGEST_BACKOFF = 300
_TRIES = 4
_LONGEST_WAIT = 60
_SMALLEST_CONTEXT = 1024
_MENTIONS_FORM = {
    "call": re.compile(r"tool|function.?call", re.IGNORECASE),
    "schema": re.compile(r"format|schema|json|grammar|structured", re.IGNORECASE),
}
_WORD = re.compile(r"[^\W_]+")
_TRUNCATED_BY = {"length": "its limit on tokens", "content_filter": "the provider's content filter"}
_SDKS = {"anthropic": "anthropic", "google": "google-genai"}
_TIMEOUTS = {"TimeoutError", "ModelTimeoutError", "APITimeoutError", "TimeoutException"}
_NO_CONNECTION = {"ModelConnectionError", "APIConnectionError", "NetworkError"}

# The request features that each model has refused, so that this process does not send them again.
_refused: dict[tuple[str, str | None], set[str]] = defaultdict(set)


class ModelError(Exception):
    """A request got no usable reply. Unless a subclass says more, asking again would not help."""

    def __init__(
        self,
        cause: str,
        billed: bool = False,
        retry_after: float | None = None,
        status: int | None = None,
    ) -> None:
        super().__init__(cause)
        self.billed = billed
        """Whether the provider may have charged for the request all the same."""
        self.retry_after = retry_after and min(retry_after, LONGEST_RETRY_AFTER)
        self.status = status


class Unavailable(ModelError):
    """The same request may succeed later."""


class Misconfigured(Unavailable):
    """A fault in the model's setup, such as a bad key.

    No request will succeed until a person acts.
    """


@dataclass(frozen=True)
class Endpoint:
    """A model's name and where it is served."""

    name: str
    base_url: str | None
    key_variable: str
    """The variable with the key for `base_url`, which must never be sent OPENAI_API_KEY."""
    role: str
    """Whose model it is, such as "the judge", for error messages."""

    @property
    def bare_name(self) -> str:
        """The name without its provider. A server's own names may hold a colon, as in qwen3:8b."""
        if self.base_url:
            return self.name.removeprefix("openai:")
        return self.name.partition(":")[2] or self.name

    @asynccontextmanager
    async def opened(self) -> "AsyncIterator[Client]":
        """Open a client for the model. Use it in one event loop only."""
        async with self.model() as model:
            yield Client(self, model)

    def model(self) -> "Model":
        """Build pydantic-ai's model without sending anything, or raise Misconfigured."""
        try:
            model = self._build()
        except ImportError as error:
            raise Misconfigured(
                f"{self.role} cannot be set up: {describe(error)}. "
                f"It needs the extra `llm` and the provider's SDK. {install_advice('llm')[:-1]}"
            ) from None
        except Exception as error:
            # Only the first sentence is kept, since the rest is advice for programmers.
            cause = " ".join(str(error).split()).partition(". ")[0]
            raise Misconfigured(
                f"{self.role} cannot use {self.name}: {cause.rstrip('.')}. "
                "Name the model as in openai:gpt-6-luna, and set its provider's key"
            ) from None
        # The SDKs would retry every 429, also one that says that the credit is used up.
        if hasattr(client := getattr(model, "client", None), "max_retries"):
            client.max_retries = 0  # type: ignore[union-attr]
        return model

    def _build(self) -> "Model":
        from pydantic_ai.models import infer_model

        maker = self.name.partition(":")[0]
        if self.base_url is not None:
            key = os.environ.get(self.key_variable) or "none"
            return _chat_model("openai", self.bare_name, self.base_url, key)
        if maker in _SDKS and not _fits_pydantic_ai(_SDKS[maker]):
            return _chat_model(maker, self.bare_name, *_compatible_api(maker))
        return infer_model(self.name)


def _chat_model(maker: str, name: str, base_url: str, key: str) -> "Model":
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    class Provider(OpenAIProvider):
        @property
        def name(self) -> str:
            return maker  # Prices are looked up by this.

    return OpenAIChatModel(name, provider=Provider(base_url, key))


@cache
def _fits_pydantic_ai(sdk: str) -> bool:
    """Return whether pydantic-ai can use the installed release of an SDK.

    An agent's framework may pin either of them to an old release, as CrewAI does.
    """
    listed = "\n".join(requires("pydantic-ai-slim") or [])
    asked = re.search(rf"(?m)^{sdk}\S*>=([\d.]+)", listed)
    installed, lowest = (
        [int(number) for number in re.findall(r"\d+", text)[:3]]
        for text in (version(sdk), asked[1] if asked else "1")
    )
    return installed >= lowest and not lowest[0] == 0 < installed[0]  # 1.0 breaks what 0.x had.


def _compatible_api(maker: str) -> tuple[str, str]:
    """Return the address and the key of Anthropic's or Google's copy of OpenAI's API."""
    variable = os.environ.get
    if maker == "anthropic":
        origin, path = variable("ANTHROPIC_BASE_URL") or "https://api.anthropic.com", "v1"
        key = variable("ANTHROPIC_API_KEY")
    else:
        origin = variable("GOOGLE_GEMINI_BASE_URL") or "https://generativelanguage.googleapis.com"
        path, key = "v1beta/openai", variable("GOOGLE_API_KEY") or variable("GEMINI_API_KEY")
    if not key:
        raise ValueError(f"{maker.upper()}_API_KEY is not set")
    return f"{origin.rstrip('/')}/{path}", key


class Client:
    """Sends requests to one model.

    Its methods raise ModelError, and leave retries to the caller.
    """

    def __init__(self, endpoint: Endpoint, model: "Model") -> None:
        self._endpoint = endpoint
        self._model = model
        self._refused = _refused[endpoint.name, endpoint.base_url]
        self._is_own_server = bool(endpoint.base_url) or model.system == "ollama"
        if not self._is_own_server:
            # The form "schema" is OpenAI's. Each provider's own API asks for one in another way.
            self._refused.add("schema")

    async def request(
        self,
        messages: "list[ModelMessage]",
        parameters: "ModelRequestParameters",
        settings: dict[str, Json],
        seconds: float,
    ) -> "ModelResponse":
        """Send one request, and wait at most `seconds` for the reply.

        A server at `base_url` is first sent the limit as `max_tokens`, the only name that Ollama
        reads. OpenAI's newer models refuse that name, and then get the newer one.
        """
        limit = settings.get("max_tokens")
        if self._endpoint.base_url and limit and "max_tokens" not in self._refused:
            others = {name: value for name, value in settings.items() if name != "max_tokens"}
            older = others | {"extra_body": settings.get("extra_body", {}) | {"max_tokens": limit}}
            try:
                return await self._send(messages, parameters, older, seconds)
            except ModelError as error:
                if error.status not in (400, 422) or "max_completion_tokens" not in str(error):
                    raise
                self._refused.add("max_tokens")
        return await self._send(messages, parameters, settings, seconds)

    async def request_object(
        self,
        instructions: str,
        text: str,
        tool: tuple[str, type[BaseModel]],
        settings: dict[str, Json],
        seconds: float,
    ) -> "ModelResponse":
        """Ask for an object with the fields of `tool`, which is a name and a pydantic model.

        The forms are tried in order, skipping those that the model has refused: a tool call, text
        held to a schema, and plain text. The instructions have to name the fields, since some
        servers ignore the form that they are asked for.
        """
        from pydantic_ai.messages import ModelRequest, SystemPromptPart, UserPromptPart
        from pydantic_ai.usage import RequestUsage

        used = RequestUsage()

        async def ask(form: str, more: str = "", **changed: Json) -> "ModelResponse":
            request = ModelRequest([SystemPromptPart(instructions), UserPromptPart(text + more)])
            parameters, own = self._parameters_for(form, *tool)
            reply = await self.request([request], parameters, settings | own | changed, seconds)
            used.incr(reply.usage)
            return reply

        forms = [form for form in ("call", "schema", "text") if form not in self._refused]
        for form in forms:
            try:
                response = await ask(form)
            except ModelError as error:
                may_be_refusal = form != "text" and error.status in (400, 404, 422, 500, 501)
                if not (may_be_refusal and _MENTIONS_FORM[form].search(str(error))):
                    raise
            else:
                # Ollama and llama.cpp accept a forced tool call, but let the model reply in prose.
                if not (form == "call" and self._is_own_server and _is_prose(response)):
                    break
        self._refused.update(forms[: forms.index(form)])
        # Ollama cuts a prompt that is longer than its context, and says nothing. If more words do
        # not raise its count of tokens, it has done so.
        read = response.usage.input_tokens
        if self._is_own_server and _may_be_cut(f"{instructions} {text}", read):
            longer = await ask(form, "\n" + "and so on " * 10, max_tokens=16)
            if longer.usage.input_tokens == read:
                raise ModelError(
                    f"the server of {self._endpoint.role} cut the prompt to {read:,} tokens. Give "
                    "the model a longer context: for Ollama, set OLLAMA_CONTEXT_LENGTH",
                    billed=True,
                )
        response.usage = used
        return response

    def _parameters_for(
        self, form: str, name: str, fields: type[BaseModel]
    ) -> "tuple[ModelRequestParameters, dict[str, Json]]":
        """Return the request parameters and the settings that ask for an object in this form."""
        from pydantic_ai.models import ModelRequestParameters
        from pydantic_ai.models.openai import OpenAIResponsesModel
        from pydantic_ai.tools import ToolDefinition

        schema, settings = fields.model_json_schema(), dict[str, Json]()
        # OpenAI's Responses API stores requests unless it is told not to.
        if isinstance(self._model, OpenAIResponsesModel):
            settings["openai_store"] = False
        if form == "schema":
            wanted = {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}
            settings["extra_body"] = {"response_format": wanted}
        if form != "call":
            return ModelRequestParameters(), settings
        tool = ToolDefinition(
            name=name, description=fields.__doc__, parameters_json_schema=schema, kind="output"
        )
        forced = ModelRequestParameters(
            output_mode="tool", output_tools=[tool], allow_text_output=False
        )
        return forced, settings

    async def _send(
        self,
        messages: "list[ModelMessage]",
        parameters: "ModelRequestParameters",
        settings: Any,
        seconds: float,
    ) -> "ModelResponse":
        from pydantic_ai.direct import model_request

        try:
            # The SDKs' own timeouts would let a reply that trickles in go on for ever.
            async with asyncio.timeout(seconds):
                return await model_request(
                    self._model,
                    messages,
                    model_settings=settings,
                    model_request_parameters=parameters,
                    instrument=False,
                )
        except Exception as error:
            raise self._classify(error) from None

    def _classify(self, error: Exception) -> ModelError:
        """Convert an SDK's exception to the ModelError that says whether to retry."""
        whose = f"the provider of {self._endpoint.role}"
        trouble, _ = classify_exception(error) or (None, None)
        status, wait = getattr(error, "status_code", None), getattr(error, "retry_after", None)
        # Older releases of pydantic-ai have no classes for these, so the SDK's own are read too.
        kinds = {kind.__name__ for one in exception_chain(error) for kind in type(one).__mro__}
        if status:
            cause = f"{whose} answered {status}: {quoted(_message_in(error), 400)}"
            trouble = trouble or ("model" if status == 404 else None)
        elif kinds & _TIMEOUTS:
            return Unavailable(f"{whose} did not answer in time", billed=True)
        elif kinds & _NO_CONNECTION:
            cause = f"{whose} cannot be reached: {error}"
        else:
            cause = f"{whose} gave no usable reply: {describe(error)[:300]}"
        if trouble == "outage":
            return Unavailable(cause, retry_after=wait, status=status)
        if trouble:
            key = self._endpoint.key_variable if self._endpoint.base_url else None
            return Misconfigured(failure_advice(trouble, cause, key), status=status)
        return ModelError(cause, billed=not status, status=status)


def backoff(problem: Unavailable, earlier_failures: int, first_wait: float = 1) -> float:
    """Return the seconds to wait before asking a model again.

    That is the provider's Retry-After if it gave one. Otherwise `first_wait` doubles with each
    earlier failure in a row, up to five minutes.
    """
    doubled = first_wait * (1 << min(earlier_failures, 30))  # a long outage must not overflow
    return problem.retry_after or min(doubled, _LONGEST_BACKOFF)


async def with_retries(request: Callable[[], Awaitable[T]]) -> T:
    """Make a request, and retry it through a short outage. This is for callers with no queue."""
    for attempt in range(_TRIES - 1):
        try:
            return await request()
        except Unavailable as problem:
            wait = backoff(problem, attempt, first_wait=0.5)
            if isinstance(problem, Misconfigured) or wait > _LONGEST_WAIT:
                raise
            await asyncio.sleep(wait)
    return await request()


def truncated_by(response: "ModelResponse") -> str | None:
    """Return what ended the reply early, in words for a message, or None if it is whole."""
    return _TRUNCATED_BY.get(response.finish_reason or "")


def _message_in(error: Exception) -> str:
    """Return the provider's error code and message, without the other fields of its reply."""
    body = getattr(error, "body", None)
    body = body.get("error", body) if isinstance(body, dict) else body
    if not isinstance(body, dict) or not body.get("message"):
        return as_text(body or "")
    code = next((body[k] for k in ("code", "type") if isinstance(body.get(k), str)), None)
    return f"{code}: {body['message']}" if code else str(body["message"])


def _is_prose(response: "ModelResponse") -> bool:
    text = response.text or ""
    return not response.tool_calls and len(text.split()) > 1 and not any(objects_in(text))


def _may_be_cut(prompt: str, tokens: int) -> bool:
    """Return whether the server's count of tokens suggests that it cut the prompt.

    Each word takes at least one token, and a cut prompt is about as long as a context of a round
    size.
    """
    is_round = any((tokens + 1) % step <= 3 for step in (500, 512))
    return tokens >= _SMALLEST_CONTEXT and (is_round or tokens < len(_WORD.findall(prompt)))
