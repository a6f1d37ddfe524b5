"""Requests to the model of the rebuilt agent or the simulated user. They need the extra `llm`.

They use pydantic-ai's direct interface: an `Agent` would look for updates online.
"""

import asyncio
import os
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from afterrun.collector.steps import Usage
from afterrun.errors import AfterrunError, describe
from afterrun.model.values import Json, quoted
from afterrun.replay.attempt import Ending

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage, ModelResponse
    from pydantic_ai.models import Model, ModelRequestParameters


class NoReply(Exception):
    """The provider's fault or ours, never the agent's."""

    def __init__(self, ending: Ending, may_be_billed: bool) -> None:
        self.ending = ending
        self.may_be_billed = may_be_billed


@dataclass(frozen=True)
class ModelClient:
    name: str
    base_url: str | None
    key_variable: str
    """Holds the key for `base_url`. OPENAI_API_KEY is not that server's to see."""
    role: str
    """Whose model it is, for messages."""
    cancelled: threading.Event

    @property
    def bare_name(self) -> str:
        """Without its provider. A server's own names may hold a colon, as in qwen3:8b."""
        if self.base_url:
            return self.name.removeprefix("openai:")
        return self.name.partition(":")[2] or self.name

    def check(self) -> None:
        """Sends nothing."""
        try:
            self._model()
        except ImportError as error:
            raise AfterrunError(
                f"{self.role} cannot be set up: {describe(error)}. "
                "Install afterrun[llm] and the provider's SDK."
            ) from None
        except Exception as error:
            cause = " ".join(str(error).split()).partition(". ")[0]  # the rest is for programmers
            raise AfterrunError(
                f"{self.role} cannot use {self.name}: {cause.rstrip('.')}. "
                "Name the model as in openai:gpt-6-luna, and set its provider's key."
            ) from None

    def ask(
        self,
        messages: "list[ModelMessage]",
        parameters: "ModelRequestParameters",
        settings: dict[str, Json],
        seconds: float,
    ) -> "ModelResponse":
        """Raises NoReply, or AfterrunError where no later request would fare better."""
        from pydantic_ai import exceptions

        whose = f"the provider of {self.role}"
        try:
            return asyncio.run(self._request(messages, parameters, settings, seconds))
        except (TimeoutError, exceptions.ModelTimeoutError):
            raise NoReply(Ending("outage", f"{whose} did not answer in time"), True) from None
        except exceptions.ModelHTTPError as error:
            status = error.status_code
            cause = f"{whose} answered {status}: {quoted(str(error.body))}"
            if status in (401, 402, 403, 404):
                key = self.key_variable if self.base_url else "the key"
                raise AfterrunError(f"{cause}. Check {key} and the name {self.name}.") from None
            is_outage = status in (408, 409, 429) or status >= 500
            raise NoReply(Ending("outage" if is_outage else "broken", cause), False) from None
        except exceptions.ModelConnectionError as error:
            raise NoReply(Ending("outage", f"{whose} cannot be reached: {error}"), False) from None
        except Exception as error:
            cause = f"{whose} gave no usable reply: {describe(error)[:300]}"
            raise NoReply(Ending("broken", cause), True) from None

    async def _request(
        self,
        messages: "list[ModelMessage]",
        parameters: "ModelRequestParameters",
        settings: Any,
        seconds: float,
    ) -> "ModelResponse":
        from pydantic_ai.direct import model_request

        async with self._model() as model:
            deadline = time.monotonic() + seconds
            request = asyncio.create_task(
                model_request(
                    model,
                    messages,
                    model_settings=settings,
                    model_request_parameters=parameters,
                    instrument=False,
                )
            )
            while not request.done():
                if self.cancelled.is_set() or time.monotonic() > deadline:
                    request.cancel()
                    await asyncio.wait([request])
                    raise TimeoutError
                await asyncio.wait([request], timeout=0.1)
            return request.result()

    def _model(self) -> "Model":
        """A new one for each request, since a client belongs to the loop that first used it."""
        from pydantic_ai.models import infer_model

        if self.base_url is None:
            return infer_model(self.name)
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        provider = OpenAIProvider(self.base_url, os.environ.get(self.key_variable) or "none")
        return OpenAIChatModel(self.bare_name, provider=provider)


def usage_of(response: "ModelResponse") -> Usage | None:
    used = response.usage
    if not used.input_tokens:  # zero stands for a server that reports nothing
        return None
    return Usage(
        used.input_tokens,
        used.output_tokens,
        used.cache_read_tokens or None,
        used.cache_write_tokens or None,
        used.details.get("reasoning_tokens") or None,
    )
