"""Reads and writes the server-sent events in which providers stream their replies."""

import re

from afterrun.model.values import dump_json, parse_json
from afterrun.replay.gateway.apis.protocol import DONE, Body

_LINE_END = re.compile(r"\r\n|\r|\n")
_STREAM_START = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|):")


def is_stream(content: bytes) -> bool:
    """Return whether a body is a stream. Some servers do not say so in their headers."""
    return bool(_STREAM_START.match(content))


def read_events(content: bytes) -> list[Body]:
    """Return the events of a stream, or raise ValueError if one is not a JSON object."""
    events: list[Body] = []
    data: list[str] = []
    for line in [*_LINE_END.split(content.decode("utf-8-sig", "replace")), ""]:
        name, _, value = line.partition(":")
        if name == "data":
            data.append(value.removeprefix(" "))
        elif not line:
            if written := "\n".join(data).strip():
                events.append({DONE: True} if written == DONE else read_object(written))
            data = []
    return events


def write_events(events: list[Body], named: bool) -> bytes:
    """Return events as a stream. With `named`, each one's type is its name too."""
    lines = []
    for event in events:
        if named and isinstance(kind := event.get("type"), str) and kind.isprintable():
            lines.append(f"event: {kind}\n")
        lines.append(f"data: {DONE if DONE in event else dump_json(event)}\n\n")
    return "".join(lines).encode()


def read_object(text: str) -> Body:
    """Return a JSON object, or raise ValueError."""
    if not isinstance(value := parse_json(text, any_depth=True), dict):
        raise ValueError("it is not a JSON object")
    return value
