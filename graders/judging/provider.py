"""One request to a judge's model, through pydantic-ai. Retrying is left to the caller.

It uses the direct interface: an `Agent` would print a banner and look for updates online.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from afterrun.errors import describe
from afterrun.graders.judging.prompt import Record, Ruling, grade_from
from afterrun.model.grading import Grade
from afterrun.model.values import quoted
from afterrun.project import JudgeSettings

KEY = "AFTERRUN_JUDGE_KEY"
MOST_OUTPUT_TOKENS = 4096
LONGEST_WAIT = 3600


@dataclass(frozen=True)
class Question:
    model: str
    instructions: str
    record: Record


@dataclass(frozen=True)
class Reply:
    grade: Grade
    input_tokens: int | None = None
    output_tokens: int | None = None


class Unavailable(Exception):
    """The same request may succeed later."""

    def __init__(self, cause: str, retry_after: float | None = None, billed: bool = False) -> None:
        super().__init__(cause)
        self.retry_after = retry_after and min(retry_after, LONGEST_WAIT)
        self.billed = billed
        """The provider may have charged for it all the same."""


class Misconfigured(Unavailable):
    """No request will succeed until a person acts."""


@asynccontextmanager
async def opened(name: str, settings: JudgeSettings) -> AsyncIterator[Any]:
    try:
        model = _model(name, settings)
    except ImportError as error:
        raise Misconfigured(f"{error}. Install afterrun[llm] and the provider's SDK") from None
    except Exception as error:
        raise Misconfigured(f"the judge {name} cannot be set up: {error}") from None
    if hasattr(client := getattr(model, "client", None), "max_retries"):
        client.max_retries = 0  # type: ignore[union-attr]
    async with model:
        yield model


def _model(name: str, settings: JudgeSettings) -> Any:
    from pydantic_ai.models import infer_model

    if settings.base_url is None:
        return infer_model(name)
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    # Never OPENAI_API_KEY, which is not this server's to see.
    provider = OpenAIProvider(settings.base_url, os.environ.get(KEY) or "none")
    return OpenAIChatModel(name.removeprefix("openai:"), provider=provider)


async def ask(model: Any, question: Question, timeout: float) -> Reply:
    """Raises Unavailable."""
    from pydantic_ai import exceptions, messages
    from pydantic_ai.direct import model_request
    from pydantic_ai.models import ModelRequestParameters
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.tools import ToolDefinition

    request = messages.ModelRequest(
        [
            messages.SystemPromptPart(question.instructions),
            messages.UserPromptPart(question.record.text),
        ]
    )
    tool = ToolDefinition(
        name="verdict",
        description=Ruling.__doc__,
        parameters_json_schema=Ruling.model_json_schema(),
        kind="output",
    )
    settings: Any = {"max_tokens": MOST_OUTPUT_TOKENS}
    if isinstance(model, OpenAIResponsesModel):  # which keeps what it is sent, unless told not to
        settings["openai_store"] = False
    try:
        async with asyncio.timeout(timeout):  # the SDKs' own timeouts let a trickle go on for ever
            response = await model_request(
                model,
                [request],
                model_settings=settings,
                model_request_parameters=ModelRequestParameters(
                    output_mode="tool", output_tools=[tool], allow_text_output=False
                ),
                instrument=False,
            )
    except (TimeoutError, exceptions.ModelTimeoutError):
        raise Unavailable(f"the judge took over {timeout:g} seconds", billed=True) from None
    except exceptions.ModelHTTPError as error:
        cause = f"the judge's provider answered {error.status_code}: {quoted(str(error.body))}"
        if error.status_code in (401, 402, 403, 404):
            raise Misconfigured(f"{cause}. Check the key and the model's name") from None
        if error.status_code in (408, 409, 429) or error.status_code >= 500:
            raise Unavailable(cause, error.retry_after) from None
        return Reply(Grade("error", cause), 0, 0)
    except exceptions.ModelConnectionError as error:
        raise Unavailable(f"the judge's provider cannot be reached: {error}") from None
    except Exception as error:
        return Reply(Grade("error", f"the judge's reply is unreadable: {describe(error)[:300]}"))
    calls = [call.args for call in response.tool_calls if call.tool_name == tool.name]
    grade = grade_from(calls or [response.text or ""], not calls, question.record)
    used = response.usage  # zero where the server reports nothing
    return Reply(grade, used.input_tokens or None, used.output_tokens or None)
