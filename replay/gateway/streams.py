"""Reads and writes the bodies of providers' replies: JSON, or a stream of server-sent events."""

import re
from contextlib import suppress

from afterrun.model.values import dump_json, parse_json
from afterrun.replay.gateway.apis.protocol import DONE, Body

_LINE_END = re.compile(r"\r\n|\r|\n")
_STREAM_START = re.compile(rb"(\xef\xbb\xbf)?\s*(data|event|id|retry|):")


def is_stream(content: bytes) -> bool:
    """Return whether a body is a stream. Some servers do not say so in their headers."""
    return bool(_STREAM_START.match(content))


def read_events(content: bytes) -> list[Body]:
    """Return the events of a stream. There are none if one is not JSON, as after a cut."""
    events: list[Body] = []
    data: list[str] = []
    for line in [*_LINE_END.split(content.decode("utf-8-sig", "replace")), ""]:
        name, _, value = line.partition(":")
        if name == "data":
            data.append(value.removeprefix(" "))
        elif not line:
            if written := "\n".join(data).strip():
                if (event := {DONE: True} if written == DONE else _parsed(written)) is None:
                    return []
                events.append(event)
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


def object_in(content: bytes) -> Body:
    """Return the JSON object that a body holds, or else an empty one."""
    return _parsed(content.decode("utf-8-sig", "replace")) or {}


def _parsed(text: str) -> Body | None:
    with suppress(ValueError):
        value = parse_json(text, any_depth=True)
        return value if isinstance(value, dict) else None
    return None
