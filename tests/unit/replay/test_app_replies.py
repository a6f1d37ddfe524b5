"""The requests that a web app gets, and the answers that are found in its replies."""

import json
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterrun.errors import AfterrunError
from afterrun.project.settings import Config
from afterrun.project.yaml_files import YamlFile
from afterrun.replay.agents.http.errors import Log
from afterrun.replay.agents.http.replies import Reply, SettingFault
from afterrun.replay.agents.http.requests import Values

ANSWER = "It is 42, olá."
PIECES = ["It is ", "42", ", olá."]


def sse(*events, end="\n"):
    """Return a stream. An event is its data, or a pair of its name and its data."""
    lines = [": ping", ""]
    for event in events:
        name, data = event if isinstance(event, tuple) else (None, event)
        text = data if isinstance(data, str) else json.dumps(data)
        lines += [f"event: {name}"] * bool(name) + [f"data: {one}" for one in text.split("\n")]
        lines.append("")
    return end.join(lines) + end


def each(make):
    return [make(piece) for piece in PIECES]


def ndjson(*events):
    return "".join(json.dumps(event) + "\n" for event in events)


def settings(text):
    return YamlFile.read(Path("afterrun.yaml"), f"agent: {text}").parse(Config).agent


REPLIES = {
    "text": (ANSWER, None),
    "json": (json.dumps({"a.b": [{}, {"c": ANSWER}]}, indent=1), "a.b.-1.c"),
    "content parts": (json.dumps({"c": each(lambda p: {"type": "text", "text": p})}), "c"),
    "plain events": (sse(*PIECES, ("done", "end"), "[DONE]", end="\r\n"), None),
    "events of JSON strings": (sse(*each(json.dumps)), None),
    "named plain events": (sse(("status", "thinking"), *each(lambda p: ("token", p))), "token"),
    "deltas": (sse({"status": "busy"}, *each(lambda p: {"delta": p}), {"done": True}), "delta"),
    "deltas and the whole": (sse(*each(lambda p: {"text": p}), {"text": ANSWER}), "text"),
    "one delta and the whole": (sse({"text": ANSWER}, {"text": ANSWER, "done": True}), "text"),
    "a final kind": (sse(*each(lambda p: ("d", {"t": p})), ("end", {"t": ANSWER})), "t"),
    "a chosen kind": (sse({"type": "a", "t": "Wait"}, {"type": "b", "t": ANSWER}), "b.t"),
    "growing": (sse({"t": "It"}, {"t": "It is"}, {"t": ANSWER}), "t"),
    "after the question": (ndjson({"role": "user", "t": "Hi"}, {"t": ANSWER}), "t"),
    "snapshots": (sse({"m": ["Hi"]}, {"m": ["Hi", "{}"]}, {"m": ["Hi", "{}", ANSWER]}), "m.-1"),
    "ndjson": (ndjson(*each(lambda p: {"message": {"content": p}})), "message.content"),
    "chat completions": (sse(*each(lambda p: {"choices": [{"delta": {"content": p}}]})), None),
    "ai sdk": (
        sse(
            {"type": "reasoning-delta", "delta": "Hm."},
            {"type": "text-delta", "delta": "One moment."},
            {"type": "tool-output-error", "errorText": "not found"},
            {"type": "finish-step"},
            *each(lambda p: {"type": "text-delta", "delta": p}),
            {"type": "finish-step"},
            "[DONE]",
        ),
        "delta",
    ),
    "ai sdk 4": ('f:{"id":"m"}\n' + "".join(each(lambda p: f"0:{json.dumps(p)}\n")) + "e:{}", None),
    "ag-ui": (
        sse(
            {"type": "TOOL_CALL_ARGS", "delta": "{}"},
            *each(lambda p: {"type": "TEXT_MESSAGE_CONTENT", "delta": p}),
        ),
        None,
    ),
}


@pytest.mark.parametrize("form", REPLIES)
def test_the_answer_is_found(form):
    text, path = REPLIES[form]
    reply = Reply(200, "text/plain", text)
    assert (reply.answer(path), reply.error) == (ANSWER, None)


@pytest.mark.parametrize("pieces", [["1", "1"], ["1", "100"], ["ha", "ha", "ha"], ["no", " no"]])
def test_short_pieces_that_repeat_are_all_kept(pieces):
    stream = sse(*({"t": piece} for piece in pieces))
    assert Reply(200, "", stream).answer("t") == "".join(pieces)


@pytest.mark.parametrize(
    ("text", "path", "advice"),
    [
        ('{"id": "c-123456789", "out": {"text": "Hi"}}', None, "Try `answer: out.text`"),
        ("Hello", "reply", "Remove `answer`"),
        (sse({"type": "token", "c": [{"v": "Hi there"}]}), "text", "Try `answer: token.c.0.v`"),
        (sse(("tool", {"t": "x"}), ("text", {"t": "Hi"})), "t", "`answer: text.t`"),
    ],
)
def test_an_answer_that_is_not_found_comes_with_a_path_that_works(text, path, advice):
    with pytest.raises(SettingFault, match=advice):
        Reply(200, "application/json", text).answer(path)


def test_an_error_in_a_stream_counts_unless_the_answer_goes_on():
    error, piece = ("error", "busy"), {"t": "Hi"}
    assert not Reply(200, "", sse(piece, error)).has_recovered("t")
    assert Reply(200, "", sse(error, piece)).has_recovered("t")


@given(
    st.lists(st.text(), max_size=6).map(lambda texts: [f"{n}<{t}>" for n, t in enumerate(texts)])
)
def test_any_pieces_are_joined_unchanged(pieces):
    events = [{"t": piece} for piece in pieces]
    for text in (sse(*events, "[DONE]"), ndjson(*events)):
        assert Reply(200, "application/x-ndjson", text).answer("t") == "".join(pieces)


@given(
    st.lists(st.sampled_from([*'\n\r{}[]":, 0a', "data:", "event:", '"type"', '"error"', "null"])),
    st.sampled_from([None, ".", "a", "*.0", "error"]),
    st.sampled_from(["", "application/json", "application/jsonl", "text/html"]),
)
def test_any_reply_gives_an_answer_or_a_fault_of_the_settings(parts, path, kind):
    reply = Reply(200, kind, "".join(parts))
    assert isinstance(reply.has_recovered(path), bool) and reply.summary
    with suppress(SettingFault):
        assert isinstance(reply.answer(path), str)


@given(st.text(min_size=1))
def test_a_message_stays_data_in_the_url_the_headers_and_the_body(message):
    app = settings('{start: x, url: "/a/{input}?q={input}", body: {m: "Say {input}"}}')
    job = {"input": message, "history": [], "context": {}, "now": None}
    sent = Values(job, "s", 8000, {}).request(app, {"X-Said": "{input}"})
    url = urlsplit(sent["url"])
    assert url.netloc == "127.0.0.1:8000"
    assert list(map(unquote, url.path.split("/"))) == ["", "a", message]
    assert parse_qs(url.query) == {"q": [message]}
    assert json.loads(sent["content"]) == {"m": f"Say {message}"}
    assert not set(sent["headers"]["x-said"]) & set(b"\r\n\0")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{start: x, url: 'https://api.example.com/c?q={input}'}", "not the address of the app"),
        ("{start: x, url: 'http://localhost:80@example.com/{input}'}", "not the address"),
        ("{start: x, url: 'http://127.0.0.1.example.com/{input}'}", "not the address"),
        ("{start: x, url: 'http://localhost:{port}{input}'}", "not the address"),
        ("{url: 'http://localhost:8000/{input}'}", "Give the command for that under `start`"),
        ("{start: x, url: /c, body: {m: hi}}", "would not get the user's message"),
        ("{start: x, url: /c, body: {m: {input}}}", 'Write "{input}"'),
        ("{start: x, url: /c, body: {m: '{imput}'}}", "Did you mean input"),
        ("{start: x, url: '/{input}', before: {url: 'localhost:1/'}}", "another port"),
        ("{start: x, url: '/{input}', anwser: a}", "Did you mean answer"),
    ],
)
def test_settings_that_cannot_work_are_refused(text, problem):
    with pytest.raises(AfterrunError) as refused:
        settings(text)
    assert problem in str(refused.value)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            '  + Exception Group Traceback (most recent call last):\n  |   File "/p/a.py", line 1\n'
            "  | ExceptionGroup: 1 error\n    | Traceback (most recent call last):\n"
            '    |   File "/p/app.py", line 9, in chat\n'
            '    |   File "/v/site-packages/x.py", line 2\n'
            "    | openai.RateLimitError: slow down\n    +-----\nINFO:     Shutting down\n",
            "openai.RateLimitError: slow down (at app.py:9)",
        ),
        (
            'Traceback (most recent call last):\n  File "a.py", line 3\n    x()\nshop.Closed: no\n',
            "shop.Closed: no (at a.py:3)",
        ),
        (
            "\x1b[31mTypeError: x is not a function\x1b[0m\n    at chat (file:///p/s.js:8:3)\n",
            "TypeError: x is not a function (at s.js:8)",
        ),
    ],
)
def test_the_cause_of_a_crash_is_read_from_the_log(log, cause):
    assert Log("", log).cause == cause
