"""Whose fault an error is, as the real SDKs raise it against a scripted loopback server."""

import threading
import traceback
import urllib.request
from functools import partial

import httpx
import httpx2
import pytest
import requests
from starlette.exceptions import HTTPException

from afterrun.model.provider_errors import classify_error_text, classify_exception, failure_advice
from afterrun.sdk import ToolError
from helpers import listening
from providers import (
    BAD_KEY,
    NO_CREDIT,
    anthropic_error,
    aws_error,
    google_error,
    in_aws_stream,
    in_stream,
    openai_error,
    with_anthropic,
    with_bedrock,
    with_google,
    with_langchain,
    with_openai,
)

QUOTA = "You exceeded your current quota, please check your plan and billing details."
OPENAI_STREAM, ANTHROPIC_STREAM, BEDROCK_STREAM = (
    partial(ask, stream=True) for ask in (with_openai, with_anthropic, with_bedrock)
)


def posting(client, path):
    return lambda url: client.post(url + path, json={}).raise_for_status()


def google_quota(name):
    return google_error(429, "RESOURCE_EXHAUSTED", QUOTA, {"violations": [{"quotaId": name}]})


def raised(ask, *args):
    with pytest.raises(Exception) as caught:
        ask(*args)
    return caught.value


def kind_of(error):
    return (classify_exception(error) or [None])[0]


@pytest.mark.parametrize(
    ("ask", "reply", "kind"),
    [
        (with_openai, openai_error(429, "rate_limit_exceeded"), "outage"),
        (with_openai, (502, "<html>Bad gateway</html>", {}), "outage"),
        (with_openai, NO_CREDIT, "credit"),
        (with_openai, openai_error(402, None), "credit"),
        (with_openai, BAD_KEY, "key"),
        (with_openai, openai_error(403, None), "key"),
        (with_openai, openai_error(404, "model_not_found"), "model"),
        (with_openai, openai_error(404, None, "No such file: file-1"), None),
        (with_openai, openai_error(400, "context_length_exceeded"), None),
        (with_openai, openai_error(400, "content_filter"), None),
        (OPENAI_STREAM, in_stream(openai_error(0, "server_error")), "outage"),
        (OPENAI_STREAM, in_stream(openai_error(0, 502)), "outage"),
        (OPENAI_STREAM, in_stream(openai_error(0, None, "Overloaded")), "outage"),
        (OPENAI_STREAM, in_stream(NO_CREDIT), "credit"),
        (with_langchain, openai_error(503, None), "outage"),
        (with_langchain, NO_CREDIT, "credit"),
        (with_anthropic, anthropic_error(529, "overloaded_error"), "outage"),
        (ANTHROPIC_STREAM, in_stream(anthropic_error(0, "overloaded_error")), "outage"),
        (ANTHROPIC_STREAM, in_stream(anthropic_error(0, "api_error")), "outage"),
        (ANTHROPIC_STREAM, in_stream(anthropic_error(0, "invalid_request_error")), None),
        (with_anthropic, anthropic_error(400, "x", "Your credit balance is too low"), "credit"),
        (with_anthropic, anthropic_error(401, "authentication_error"), "key"),
        (with_anthropic, anthropic_error(404, "not_found_error", "model: m"), "model"),
        (with_google, google_quota("RequestsPerMinutePerProject"), "outage"),
        (with_google, google_quota("RequestsPerDayPerProject"), "credit"),
        (with_google, google_error(503, "UNAVAILABLE"), "outage"),
        (with_google, google_error(400, "INVALID_ARGUMENT", "API key not valid."), "key"),
        (with_google, google_error(400, "INVALID_ARGUMENT"), None),
        (with_bedrock, aws_error(429, "ThrottlingException"), "outage"),
        (with_bedrock, aws_error(400, "ThrottlingException"), "outage"),
        (with_bedrock, aws_error(424, "ModelErrorException"), "outage"),
        (with_bedrock, aws_error(403, "AccessDeniedException"), "key"),
        (with_bedrock, aws_error(400, "ValidationException"), None),
        (BEDROCK_STREAM, in_aws_stream("throttlingException"), "outage"),
        (BEDROCK_STREAM, in_aws_stream("validationException"), None),
        (posting(httpx, "/v1/chat/completions"), NO_CREDIT, "credit"),
        (posting(requests, "/v1/messages"), (401, "", {}), "key"),
        (posting(httpx2, "/orders"), (503, "", {}), "outage"),
        (posting(httpx2, "/orders"), (401, "", {}), None),
        (posting(httpx, "/orders"), (404, "", {}), None),
        (lambda url: urllib.request.urlopen(f"{url}/api/chat", b"{}"), (403, "", {}), "key"),
    ],
)
def test_each_sdks_errors(ask, reply, kind):
    with listening(lambda post: reply) as server:
        assert kind_of(raised(ask, server.url)) == kind


@pytest.mark.parametrize(
    "ask",
    [
        *(partial(client.post, json={}, timeout=0.05) for client in (httpx, httpx2, requests)),
        partial(urllib.request.urlopen, data=b"{}", timeout=0.05),
        partial(with_openai, timeout=0.05),
    ],
)
def test_a_timeout_and_a_closed_port_are_outages_also_by_their_text(ask):
    released = threading.Event()
    with listening(lambda post: (released.wait(), (200, "", {}))[1]) as server:
        errors = [raised(ask, server.url)]
        released.set()
    errors.append(raised(ask, server.url))
    for error in errors:
        last_line = traceback.format_exception_only(error)[-1].strip()
        assert (kind_of(error), classify_error_text(last_line)) == ("outage", "outage"), last_line


def while_handling(first, then):
    try:
        raise first
    except Exception:
        return raised(then)


def throw(error):
    raise error


def test_an_outage_is_found_behind_other_errors_and_a_bug_is_not_excused():
    down = httpx.ReadTimeout("")
    assert kind_of(while_handling(down, lambda: throw(RuntimeError("no answer")))) == "outage"
    assert kind_of(ExceptionGroup("", [ValueError(), ExceptionGroup("", [down])])) == "outage"
    assert kind_of(ExceptionGroup("", [down, ZeroDivisionError()])) is None
    assert kind_of(while_handling(down, lambda: {}["rate_limit_error"])) is None
    assert kind_of(while_handling(ValueError(), lambda: throw(HTTPException(500)))) is None
    for own in (TimeoutError(), BrokenPipeError(), ValueError("500 rows are overloaded")):
        assert kind_of(own) is None
    down.__cause__ = circle = RuntimeError()
    circle.__cause__ = down
    assert kind_of(circle) == "outage"


def test_a_tools_refusal_is_no_outage_whatever_its_class_and_words():
    refusal = type("Refusal", (ToolError, httpx.ReadTimeout), {})("503 Service Unavailable")
    assert kind_of(refusal) is None
    assert kind_of(while_handling(refusal, lambda: throw(RuntimeError(refusal)))) is None


def test_a_key_that_is_not_set_is_said_to_be_so(monkeypatch):
    import anthropic
    import openai

    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with listening(lambda post: BAD_KEY) as server:
        asked = {"model": "m", "max_tokens": 9, "messages": []}
        errors = [
            raised(lambda: openai.OpenAI(base_url=server.url)),
            raised(lambda: anthropic.Anthropic(base_url=server.url).messages.create(**asked)),
            KeyError("MISTRAL_API_KEY"),
        ]
    assert list(map(kind_of, errors)) == ["key"] * 3 and server.posts == []


def test_advice_does_not_repeat_the_key(monkeypatch):
    monkeypatch.setenv("SOME_KEY", "a-dummy-of-some-length")
    said = failure_advice("key", "Wrong:\na-dummy-of-some-length.")
    assert said == "Wrong: $SOME_KEY. Check the key"
