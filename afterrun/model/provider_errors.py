"""Tells a model provider's failure from an agent's own bug, by an exception or by its text.

It imports no SDK, since it also runs inside a trial's process. The names and codes are those of
openai, anthropic, google-genai, botocore, litellm, pydantic-ai, LangChain and the HTTP clients.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Literal

from afterrun.errors import describe
from afterrun.sdk import ToolError

ProviderFailure = Literal["outage", "key", "credit", "model"]
"""An outage passes. The others last until a person fixes the key, the credit or a model's name."""

MODEL_URL = re.compile(
    r"(/completions|/v1/(messages|responses)|/openai/responses|/embeddings|/(api|v2)/chat"
    r"|/api/generate|:(stream)?(generateContent|rawPredict)"
    r"|/model/[^/\s]{1,300}/(converse|invoke)[\w-]{0,30})(?![\w/-])",
    re.IGNORECASE,
)

_LONGEST_TEXT = 10_000
_MODEL_SDKS = {
    *("openai", "anthropic", "google", "litellm", "pydantic_ai", "ollama", "groq", "mistralai"),
    "cohere",
}
_BUGS = {
    *("NameError", "UnboundLocalError", "AttributeError", "TypeError", "KeyError", "IndexError"),
    *("ZeroDivisionError", "AssertionError", "ImportError", "RecursionError", "ReferenceError"),
}
_CLASSES: dict[ProviderFailure, set[str]] = {
    "credit": {"ModelQuotaExceededError", "PaymentRequiredError"},
    "key": {
        *("ModelAuthenticationError", "ModelPermissionDeniedError", "DefaultCredentialsError"),
        *("NoCredentialsError", "PartialCredentialsError", "AI_LoadAPIKeyError"),
        # Signing in to AWS, Google Cloud or Azure
        *("ProfileNotFound", "NoRegionError", "CredentialRetrievalError", "TokenRetrievalError"),
        *("UnauthorizedSSOTokenError", "SSOTokenLoadError", "CredentialsProviderError"),
        *("RefreshError", "ClientAuthenticationError", "CredentialUnavailableError"),
        *("AggregateAuthenticationError", "InvalidEndpointConfigurationError"),
    },
    "model": {"ModelNotFoundError"},
    "outage": {
        *("RateLimitError", "OverloadedError", "APIConnectionError", "APITimeoutError"),
        *("ModelRateLimitError", "ModelUnavailableError", "ModelServerError", "ModelTimeoutError"),
        *("ModelConnectionError", "ModelRequestTimeout", "IncompleteStreamError"),
        *("StreamChunkTimeoutError", "APIConnectionTimeoutError"),
        # httpx, httpx2 and requests
        *("ConnectError", "ReadError", "WriteError", "RemoteProtocolError", "ProxyError"),
        *("ConnectTimeout", "ReadTimeout", "WriteTimeout", "PoolTimeout", "ChunkedEncodingError"),
        # botocore, urllib3 and aiohttp
        *("EndpointConnectionError", "ConnectionClosedError", "ResponseStreamingError"),
        *("ConnectTimeoutError", "ReadTimeoutError", "ServerDisconnectedError"),
        *("ServerTimeoutError", "ClientConnectorError", "ClientPayloadError"),
        *("ConnectionRefusedError", "ConnectionResetError", "gaierror", "IncompleteRead"),
    },
}
_SERVER_CLASSES = {"InternalServerError", "ServiceUnavailableError", "BadGatewayError"}
# How each cloud's SDKs say that they found no credentials, and what shows a trial the user's own.
_SIGN_INS = {
    "Unable to locate credentials|must specify a region|Region is missing"
    "|[Cc]ould not (load credentials from any providers|resolve credentials from session)"
    "|requires AWS credentials": "For ~/.aws, set AWS_PROFILE and list it under `env`",
    "default credentials were not found|Could not load the default credentials": (
        "A trial reads gcloud's login only if GOOGLE_CLOUD_LOCATION is set"
    ),
    "(DefaultAzure|ChainedToken)Credential (authentication )?failed": (
        "A trial reads ~/.azure only if AZURE_OPENAI_ENDPOINT is set, and no key is"
    ),
}
# Providers send some of these under a status that means something else, or inside a stream.
_CODES: dict[ProviderFailure, re.Pattern[str]] = {
    "credit": re.compile(
        r"insufficient_quota|billing_(error|hard_limit_reached|not_active)|credit_balance_exhausted"
        r"|(spend|usage)_limit_(exceeded|reached)|exceeded_current_quota_error"
        r"|credit balance is too low|reached your specified [\w ]{0,20}API usage limits"
        r"|ServiceQuotaExceededException|quotaId\W{1,8}\w{0,60}PerDay|enable billing on your"
        # Gemini words a limit for each minute in the same way.
        r"|\A(?!.*(RESOURCE_EXHAUSTED|[Gg]emini|google)).*exceeded your current quota",
        re.DOTALL,
    ),
    "key": re.compile(
        r"invalid_api_key|Incorrect API key provided|authentication_error|API_KEY_INVALID"
        r"|API key not valid|UnrecognizedClientException|ExpiredTokenException"
        r"|api_key client option must be set|Missing credentials\. Please pass"
        r"|Could not resolve authentication method|No API key was provided"
        r"|Set the `\w{1,40}_API_KEY` environment variable|KeyError: '\w{1,40}_API_KEY'|"
        + "|".join(_SIGN_INS)
    ),
    "model": re.compile(r"model_not_found|DeploymentNotFound|model identifier is invalid"),
    "outage": re.compile(
        r"overloaded_error|rate_limit_(error|exceeded)|server_is_overloaded|RESOURCE_EXHAUSTED"
        r"|['\"=](server_error|api_error|timeout_error|too_many_requests|service_unavailable)\b"
        r"|(?i:(throttling|tooManyRequests|serviceUnavailable|internalServer"
        r"|model(Stream)?Error|modelTimeout|modelNotReady)Exception)"
        r"|\b(ECONNREFUSED|ECONNRESET|ENOTFOUND|EAI_AGAIN|ETIMEDOUT|UND_ERR_(\w+_TIMEOUT|SOCKET))\b"
        r"|\[Errno -?\d+\] (Connection (refused|reset)|Name or service not known)"
        r"|TimeoutError: (The read operation )?timed out$"  # a socket's, and not asyncio's
    ),
}
_STATUS = re.compile(
    r"(?:Error code|\bstatus(?:[_ ]code|Code)?): (?P<labelled>[45]\d\d)\b"
    r"|(?<![\w.-])(?P<worded>[45]\d\d):? (?P<words>[A-Za-z ]{1,40})"
)
_CLASS_NAME = re.compile(r"(?:^|\[cause\]: )([\w.]{1,100})(?: \[(\w{1,60})\])?(?=[:(]|$)")
_JAVASCRIPT_SDK = re.compile(r"(API|Authentication|PermissionDenied|NotFound)Error: 4\d\d ")
_BEDROCK_CALL = re.compile(r"when calling the (Converse|InvokeModel|InvokeAgent)")
_NO_SUCH_MODEL = re.compile(
    r"\bmodels?\b.{0,120}(not found|not exist)|['\"]model: |end of its life"
)
_FILTERED = re.compile(r"flagged_input|content_filter|content_policy_violation")
_BLAMES_REQUEST = re.compile(r"invalid|bad_?request|context.(length|window)|pars", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"KEY|TOKEN|SECRET")
_NEXT_STEP: dict[ProviderFailure, str] = {
    "key": "Check the key",
    "credit": "Add credit or raise the quota",
    "model": "Check the model's name",
}


@dataclass(frozen=True)
class _Evidence:
    """What is known about one error, whether it came as an exception or as text."""

    classes: set[str]
    status: int | None
    text: str
    is_from_model: bool
    """Whether a model's API gave it. A 401 or 404 from elsewhere may be the agent's mistake."""


def classify_exception(error: BaseException) -> tuple[ProviderFailure, str] | None:
    """Return the provider failure behind an exception, and the message of the cause that shows it.

    Return None if the provider is not to blame.
    """
    causes = list(exception_chain(error))
    if any(isinstance(one, ToolError) for one in causes):
        # A refusal comes from the environment, though it may have the class and words of an outage.
        causes = [one for one in causes if _evidence_in(one).is_from_model]
    groups = [one for one in causes if isinstance(one, BaseExceptionGroup)]
    found = [(failure, one) for one in causes if (failure := _classify(_evidence_in(one)))]
    lasting = [pair for pair in found if pair[0] != "outage"]
    if not lasting and any(_is_bug(member) for group in groups for member in group.exceptions):
        return None
    for failure, cause in lasting or found:
        words, code = describe(cause)[:1000], _attribute(cause, "code")
        is_unsaid = isinstance(code, str) and code not in words
        return failure, f"{words} ({code})" if is_unsaid else words
    return None


def classify_error_text(
    text: str, is_from_model: bool = False, status: int = 0
) -> ProviderFailure | None:
    """Return the provider failure, if any, that a span, a response or a process reports."""
    text = text[:_LONGEST_TEXT]
    names = [name for found in _CLASS_NAME.findall(text) for name in found if name]
    is_from_model |= any(name.partition(".")[0] in _MODEL_SDKS for name in names)
    is_from_model |= bool(_JAVASCRIPT_SDK.match(text))
    classes = {name.rpartition(".")[2] for name in names}
    if "ConnectionError" in classes:
        classes.add("ConnectError")
    if "[cause]" in text:  # Node's fetch reports a failed connection as a TypeError
        classes -= _BUGS
    return _classify(_Evidence(classes, status or None, text, is_from_model))


def error_in(body: object) -> object:
    """Return the error that a reply or a streamed event holds, or None."""
    match body:
        case {"error": error} | {"response": {"error": error}} if error:
            return error
        case {"choices": [{"error": error}]}:  # OpenRouter uses this form.
            return error
        case {"type": "error"}:
            return body
    return None


def classify_error_body(error: object) -> ProviderFailure | None:
    """Return the provider failure, if any, in an error that came with status 200. Such an error is
    taken for the server's fault, unless it blames the request.
    """
    text = json.dumps(error, default=str)
    stated = re.search(r'"(?:code|status(?:_code)?)": "?([45]\d\d)\b', text)
    status = int(stated[1]) if stated else 400 if _BLAMES_REQUEST.search(text) else 500
    return classify_error_text(text, is_from_model=True, status=status)


def failure_advice(failure: ProviderFailure, cause: str, key_variable: str | None = None) -> str:
    """Return one line that gives the cause of a lasting failure, and what to do.

    Secrets from the environment are replaced by their names, since a provider may repeat the key
    that it refuses.
    """
    for name, value in os.environ.items():
        if len(value) >= 12 and _SECRET_VARIABLE.search(name):
            cause = cause.replace(value, f"${name}")
    where = f" in {key_variable}" if key_variable and failure == "key" else ""
    hint = "".join(f" {hint}." for words, hint in _SIGN_INS.items() if re.search(words, cause))
    return f"{' '.join(cause.split())[:600].rstrip('.')}.{hint} {_NEXT_STEP[failure]}{where}"


def exception_chain(error: BaseException) -> Iterator[BaseException]:
    """Yield an exception and all that led to it.

    If a handler crashed with a bug of its own, the exception that it was handling is left out.
    """
    pending: list[object] = [error]
    seen = set()
    while pending:
        one = pending.pop()
        if not isinstance(one, BaseException) or id(one) in seen:
            continue
        seen.add(id(one))
        yield one
        handled = None if _is_bug(one) else one.__context__  # also after `from None`
        members = one.exceptions if isinstance(one, BaseExceptionGroup) else ()
        pending += [*members, _attribute(one, "reason"), one.__cause__ or handled]


def _classify(seen: _Evidence) -> ProviderFailure | None:
    text = seen.text
    if _FILTERED.search(text):  # it may come with a 403, and concerns only this request
        return None
    if seen.classes & _BUGS:  # how the SDKs and os.environ report a key that is not set
        return "key" if _CODES["key"].search(text) else None
    for failure in ("credit", "key", "model"):
        if seen.classes & _CLASSES[failure] or _CODES[failure].search(text):
            return failure
    status = seen.status or _status_in(text) or 0
    if seen.is_from_model or MODEL_URL.search(text) or _BEDROCK_CALL.search(text):
        if status in (401, 403) or "AuthenticationError" in seen.classes:
            return "key"
        if status == 402:
            return "credit"
        if status == 404 and _NO_SUCH_MODEL.search(text):
            return "model"
        is_overloaded = not status and "overloaded" in text.casefold()
        if is_overloaded or status == 409 or seen.classes & _SERVER_CLASSES:
            return "outage"
    if seen.classes & _CLASSES["outage"] or _CODES["outage"].search(text):
        return "outage"
    # An agent raises a web framework's HTTPException itself, often around its own bug.
    is_busy = status in (408, 429) or status >= 500
    return "outage" if is_busy and "HTTPException" not in seen.classes else None


def _evidence_in(error: BaseException) -> _Evidence:
    lineage = type(error).__mro__
    classes = {kind.__name__ for kind in lineage}
    if type(error).__name__ == "ConnectionError":  # its subclass BrokenPipeError is local
        classes.add("ConnectError")
    packages = {kind.__module__.partition(".")[0] for kind in lineage}
    if "urllib3" in packages and "ProtocolError" in classes:  # other libraries use the name too
        classes.add("RemoteProtocolError")
    response, body = _attribute(error, "response"), _attribute(error, "body")
    statuses = [
        _attribute(at, key) for at in (error, response) for key in ("status_code", "status")
    ]
    if packages & _MODEL_SDKS:
        statuses.append(_attribute(error, "code"))  # Google's, and a gateway's inside a stream
    if isinstance(response, dict):  # botocore's
        statuses.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    status = next((int(str(s)) for s in statuses if re.fullmatch(r"[45]\d\d", str(s))), None)
    parts = [describe(error), body or _attribute(response, "text"), _attribute(error, "url")]
    text = " ".join(str(part) for part in parts if part)[:_LONGEST_TEXT]
    return _Evidence(classes, status, text, bool(packages & _MODEL_SDKS))


def _status_in(text: str) -> int | None:
    """Find an HTTP status in text.

    A bare number counts only before its standard words, as in `503 Service Unavailable`.
    """
    for match in _STATUS.finditer(text):
        if match["labelled"]:
            return int(match["labelled"])
        with suppress(ValueError):
            status = HTTPStatus(int(match["worded"]))
            if match["words"].startswith((status.phrase, "UNAVAILABLE", "INTERNAL")):
                return status.value
    return None


def _is_bug(error: BaseException) -> bool:
    return type(error).__name__ in _BUGS


def _attribute(holder: object, name: str) -> object:
    """Return an attribute, or None if it raises, as `text` does on an unread response."""
    with suppress(Exception):
        return getattr(holder, name)
    return None
