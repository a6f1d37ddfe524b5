"""Sends requests on to the provider, and tells its trouble from the agent's own failure."""

import json
import re
from dataclasses import dataclass

import httpx2

from afterrun.errors import describe
from afterrun.model.provider_errors import (
    ProviderFailure,
    classify_error_body,
    classify_error_text,
)
from afterrun.model.values import Json
from afterrun.replay.gateway.recording import Period
from afterrun.replay.trials.attempt import Ending

_Trouble = tuple[ProviderFailure, str]

_KEY_HEADERS = ("authorization", "x-api-key", "api-key")
_LONGEST_CAUSE = 1000
_TRANSPORT = re.compile(
    rb"host|connection|keep-alive|te|upgrade|http2-settings|expect|date|server|proxy-.*"
    rb"|(content|transfer|accept)-encoding|content-(length|md5)"
)


@dataclass
class Asking:
    """One request to a model, and how it went."""

    period: Period
    patience: float | None
    """How many seconds the agent's client waits for a reply, if it says so."""
    keys: list[str]
    is_recorded: bool
    """Whether it goes through the gateway, which makes a span of it."""
    heard_at: float = 0
    """For how many seconds the request had lasted when the provider last sent something."""
    is_answered: bool = False
    trouble: _Trouble | None = None

    @property
    def silence(self) -> float:
        return self.period.seconds - self.heard_at

    @property
    def is_outage(self) -> bool:
        return self.trouble is not None and self.trouble[0] == "outage"

    def note_status(self, status: int, content: bytes) -> None:
        text = content.decode(errors="replace")
        kind = classify_error_text(text, is_from_model=True, status=status)
        self.note(kind, f"{status} {text}")

    def note_error(self, error: Json) -> None:
        """Note an error that came with status 200."""
        self.note(classify_error_body(error), json.dumps(error))

    def note(self, kind: ProviderFailure | None, cause: str) -> None:
        self.trouble = kind and (kind, self.without_keys(cause))

    def without_keys(self, words: str) -> str:
        """Return the start of a provider's words, which may repeat the key that it refuses."""
        for key in self.keys:
            words = words.replace(key, "[the key]")
        return " ".join(words[:_LONGEST_CAUSE].split())


class ProviderWatch:
    """The requests of one trial to its model."""

    def __init__(self) -> None:
        self.askings: list[Asking] = []

    def start(self, headers: httpx2.Headers, is_recorded: bool) -> Asking:
        keys = (headers.get(name, "").removeprefix("Bearer ") for name in _KEY_HEADERS)
        secret = [key for key in keys if len(key) >= 12]
        asking = Asking(Period.from_now(), patience_of(headers), secret, is_recorded)
        self.askings.append(asking)
        return asking

    @property
    def periods(self) -> list[Period]:
        """The times at which the gateway was asking a model."""
        return [one.period for one in self.askings if one.is_recorded]

    @property
    def latest_trouble(self) -> _Trouble | None:
        answered = [one for one in self.askings if one.is_answered]
        return max(answered, key=lambda one: one.period.last).trouble if answered else None

    def trouble(self, ending: Ending, timeout: float) -> _Trouble | None:
        """Return the trouble that ended the trial, if any.

        Only the last request counts, since a retry or another model may have made up for others.
        """
        askings = sorted(self.askings, key=lambda one: one.period.last)
        for one in reversed(askings):
            if one.is_answered:
                return one.trouble
            in_all = (one.period.last - min(other.period.start for other in askings)) / 1e9
            limit = {"timed out": timeout / 2, "crashed": max(1, in_all / 2)}.get(ending.kind)
            # The client starts its clock a little earlier.
            limits = [seconds for seconds in (limit, 0.8 * (one.patience or 0)) if seconds]
            if any(one.silence > seconds for seconds in limits):
                return "outage", f"one request had no answer for {one.silence:.0f} seconds"
        return None


async def send(
    client: httpx2.AsyncClient, request: httpx2.Request, asking: Asking | None
) -> httpx2.Response:
    """Return the provider's whole response, or one with status 502 if there is none."""
    chunks = []
    try:
        response = await client.send(request, stream=True)
        try:
            async for chunk in response.aiter_bytes():
                chunks.append(chunk)
                if asking and response.is_success:
                    asking.heard_at = asking.period.seconds
        finally:
            await response.aclose()
        headers = passed_on(response.headers.raw)
        whole = httpx2.Response(response.status_code, headers=headers, content=b"".join(chunks))
    except httpx2.HTTPError as error:
        whole = failure(502, f"Afterrun could not reach {request.url.host}: {describe(error)}")
    finally:
        if asking:
            asking.period.close()
    if asking:
        asking.is_answered = True
        if whole.is_error:
            asking.note_status(whole.status_code, whole.content)
    return whole


def failure(status: int, message: str) -> httpx2.Response:
    """Return an error response in a form that OpenAI's and Anthropic's clients both read."""
    error = {"type": "api_error" if status >= 500 else "invalid_request_error", "message": message}
    return httpx2.Response(status, json={"type": "error", "error": error})


def passed_on(headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    """Return the headers that do not describe one connection or one encoding of the body."""
    return [(name, value) for name, value in headers if not _TRANSPORT.fullmatch(name.lower())]


def patience_of(headers: httpx2.Headers) -> float | None:
    """Return the time limit that the official SDKs state with each request."""
    stated = headers.get("x-stainless-read-timeout") or headers.get("x-stainless-timeout", "")
    return max(0.5, float(stated)) if re.fullmatch(r"\d{1,9}(\.\d+)?", stated) else None
