"""Finds the agent's answer in an app's reply, which is JSON, plain text or a stream of events."""

import html
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, takewhile

from afterrun.model.values import Json, as_text, decoded, one_line, parse_json, quoted, resolve_path

_LINE_END = re.compile(r"\r\n|\r|\n")
_EVENT_STREAM = re.compile(r"(?::.*\s+)*(?:(?:id|retry|event):.*\s+)*data:")
# The AI SDK streamed such lines up to its version 4.
_CODED_LINE = re.compile(r'([0-9a-k]):(["\[{].*)')
_CODES = {"0": "text-delta", "3": "error", "e": "finish-step"}
_END_MARK = "[DONE]"

# The kinds of event that hold a piece of the answer, and where, in the AI SDK, AG-UI, OpenAI's
# Responses and Anthropic's Messages.
_PIECES = {
    "text-delta": "delta",
    "TEXT_MESSAGE_CONTENT": "delta",
    "TEXT_MESSAGE_CHUNK": "delta",
    "response.output_text.delta": "delta",
    "content_block_delta": "delta.text",
}
_NEW_MESSAGE = {"finish-step", "TEXT_MESSAGE_START", "response.created", "message_start"}
_CHAT_COMPLETION = ("choices.0.delta.content", "choices.0.message.content")
_ERROR_KIND = re.compile(r"(?:run[_.-]?)?(?:error|failed)|response\.failed", re.IGNORECASE)
_LIKELY_KEY = re.compile(r"answer|reply|response|output|text|content|message|delta|token", re.I)
_MOST_PATHS_SHOWN = 6
_LONGEST_CHANCE_REPEAT = 3


class SettingFault(Exception):
    """The settings do not fit the app. `key` is the one under `agent` that has to change."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


@dataclass(frozen=True)
class Event:
    kind: str
    """The event's name, or else the `type` or `event` in its data. It may be empty."""
    data: Json

    @property
    def is_error(self) -> bool:
        inner = self.data.get("error") if isinstance(self.data, dict) else None
        return bool(_ERROR_KIND.fullmatch(self.kind) or (inner and "tool" not in self.kind.lower()))


@dataclass(frozen=True)
class Reply:
    """What the app sent back for one request."""

    status: int
    content_type: str
    text: str

    @cached_property
    def events(self) -> list[Event] | None:
        """The events of a stream, or None if the reply is not one.

        Apps often label a stream wrongly, so its text decides.
        """
        if _EVENT_STREAM.match(self.text.lstrip()):
            return _server_sent_events(self.text)
        lines = [line for line in _LINE_END.split(self.text) if line.strip()]
        if lines and all(coded := [_CODED_LINE.fullmatch(line) for line in lines]):
            parts = [(_CODES.get(one[1], one[1]), decoded(one[2])) for one in coded if one]
            return [Event(kind, {"delta" if kind in _PIECES else kind: v}) for kind, v in parts]
        is_labelled = re.search("ndjson|jsonl|json-?lines|json-seq", self.content_type)
        if len(lines) > 1 or is_labelled:
            values = [decoded(line.strip("\x1e ")) for line in lines]
            if all(isinstance(value, dict) for value in values) or is_labelled:
                return [_event("", value) for value in values]
        return None

    @cached_property
    def documents(self) -> list[Json]:
        """The JSON values in the reply: one for each event, or one in all, or none."""
        if self.events is not None:
            return [event.data for event in self.events]
        with suppress(ValueError):
            return [parse_json(self.text)]
        return []

    @property
    def error(self) -> str | None:
        """The last error that the reply reports in spite of its status."""
        events = self.events or [_event("", document) for document in self.documents]
        return next((as_text(event.data) for event in reversed(events) if event.is_error), None)

    def has_recovered(self, path: str | None) -> bool:
        """Return whether the reply has an answer beside its error, or in a stream after it."""
        with suppress(SettingFault):
            if self.events is None:
                return bool(self.answer(path))
            after = list(takewhile(lambda event: not event.is_error, reversed(self.events)))
            return bool(_streamed_answer(after[::-1], path))
        return False

    @property
    def summary(self) -> str:
        """The reply on one line, with the markup of an error page removed."""
        text = self.text[:20_000]
        if "html" in self.content_type:
            text = html.unescape(re.sub(r"(?s)<(style|script)\b.*?</\1>|<[^<>]*>", " ", text))
        return one_line(text, 400) or "an empty body"

    def answer(self, path: str | None) -> str:
        """Return the answer, which may be empty. Raise SettingFault if it cannot be found."""
        if self.events is not None:
            found = _streamed_answer(self.events, path)
        elif path is None:
            found = self._answer_without_path()
        else:
            values = [value for root in self.documents for value in values_at(root, path)]
            texts = (_text_of(value) for value in values)
            found = "\n\n".join(filter(None, texts)) if values else None
        if found is None:
            problem = f"{path} finds nothing in the reply" if path else "the reply is not text"
            raise SettingFault("answer", f"{problem}. {self._advice()}")
        return found.strip()

    def _answer_without_path(self) -> str | None:
        if "html" in self.content_type and re.match(r"\s*<(!doctype|html)", self.text, re.I):
            raise SettingFault("url", f"the reply is a web page: {self.summary}. Name the API.")
        if "json" not in self.content_type or not self.documents:
            return self.text
        [document] = self.documents
        if isinstance(document, dict | list):
            return _streamed_answer([Event("", document)], None)
        return _text_of(document)

    def _advice(self) -> str:
        if not self.documents:
            return f"It is not JSON, but {quoted(self.summary)}. Remove `answer` to take it all."
        texts: dict[str, str] = {}
        for event in self.events or [Event("", self.documents[0])]:
            start, only = [event.kind] if event.kind else [], "0" if self.events else "-1"
            for path, text in _text_paths(event.data, start, only):
                texts[path] = texts.get(path, "") + text
        if not texts:
            return f"It holds no text: {self.summary}. Check `url` and `body`."
        ranked = sorted(texts, key=lambda path: _likeness(path, texts[path]), reverse=True)
        shown = ranked[:_MOST_PATHS_SHOWN]
        held = ", ".join(f"{one_line(p, 80)} = {quoted(texts[p], 60)}" for p in shown)
        return f"It holds {held}. Try `answer: {one_line(ranked[0], 80)}`."


def values_at(root: Json, path: str) -> list[Json]:
    """Return the values at a dotted path. `-1` is a list's last item, and `*` is every item."""
    level = [root]
    for key in [] if path == "." else resolve_path(path.split("."), root):
        inner: list[Json] = []
        for node in level:
            if isinstance(node, dict):
                inner += node.values() if key == "*" else [node[key]] if key in node else []
            elif isinstance(node, list) and key == "*":
                inner += node
            elif isinstance(node, list) and re.fullmatch(r"-?\d{1,9}", key):
                inner += [node[int(key)]] if -len(node) <= int(key) < len(node) else []
        level = inner
    return level


def has_ended(tail: bytes) -> bool:
    """Return whether a stream ends with its end mark, after which some apps keep it open."""
    return bool(re.search(rb"(?:^|[\r\n])data: ?\[DONE\]\s*[\r\n]$", tail))


def _server_sent_events(text: str) -> list[Event]:
    """Parse an event stream. Unlike a browser, it keeps a last event that no blank line ends."""
    raw: list[tuple[str, str]] = []
    name, data = "", []
    for line in [*_LINE_END.split(text), ""]:
        field, _, value = line.partition(":")
        if field == "event":
            name = value.strip()
        elif field == "data":
            data.append(value.removeprefix(" "))
        elif not line:
            if data and data != [_END_MARK]:
                raw.append(("" if name == "message" else name, "\n".join(data)))
            name, data = "", []
    # A piece of plain text may happen to be JSON, as 42 or "yes" is.
    values = [decoded(data) for _, data in raw]
    plain = {name for (name, data), value in zip(raw, values, strict=True) if value == data}
    return [
        _event(name, value if _is_structure(value, name in plain) else data)
        for (name, data), value in zip(raw, values, strict=True)
    ]


def _is_structure(value: Json, is_among_text: bool) -> bool:
    if is_among_text:
        return isinstance(value, dict) and bool(value)
    return isinstance(value, dict | list | str)


def _event(name: str, data: Json) -> Event:
    own = (data.get("type") or data.get("event")) if isinstance(data, dict) else None
    return Event(name or (own if isinstance(own, str) else ""), data)


def _streamed_answer(events: list[Event], path: str | None) -> str | None:
    """Return the answer in a stream, or None if no event has it."""
    if not events:
        return ""
    kinds = {event.kind for event in events}
    is_known = kinds & (_PIECES.keys() | _NEW_MESSAGE) and path in (None, *_PIECES.values())
    if is_known and (message := _last_message(events)) is not None:
        return message
    for tried in [path] if path else [*_CHAT_COMPLETION, None]:
        pieces: dict[str, list[str]] = {}
        for event in events:
            is_an_echo = isinstance(event.data, dict) and event.data.get("role") in ("user", "tool")
            if not is_an_echo and (values := _values_in(event, tried)):
                pieces.setdefault(event.kind, []).append("".join(map(_text_of, values)))
        if pieces:
            # Such a path names the latest message of a conversation that each event repeats.
            is_of_snapshots = "-1" in (tried or "").split(".")
            whole = {
                k: texts[-1] if is_of_snapshots else _joined(texts) for k, texts in pieces.items()
            }
            return _one_answer(whole, tried)
    return None


def _last_message(events: list[Event]) -> str | None:
    """Return the last message of a known protocol. Earlier ones were said before tool calls."""
    messages: list[list[Json]] = [[]]
    for event in events:
        if event.kind in _NEW_MESSAGE:
            messages.append([])
        elif event.kind in _PIECES:
            messages[-1] += values_at(event.data, _PIECES[event.kind])
    if not any(messages) and any(event.kind in _PIECES for event in events):
        return None  # The app only borrows the protocol's names.
    texts = ["".join(map(_text_of, message)) for message in messages]
    return next((text for text in reversed(texts) if text.strip()), "")


def _values_in(event: Event, path: str | None) -> list[Json]:
    """Return an event's values at a path, which may start with the kind of the event."""
    if path is None:
        return [event.data] if isinstance(event.data, str) else []
    if found := values_at(event.data, path):
        return found
    if path == event.kind:
        return [event.data] if isinstance(event.data, str) else []
    if event.kind and path.startswith(f"{event.kind}."):
        return values_at(event.data, path[len(event.kind) + 1 :])
    return []


def _joined(pieces: list[str]) -> str:
    """Join a text's pieces, unless each repeats those before it, or the last repeats them all."""
    pieces = list(filter(None, pieces))
    if len(pieces) < 2:
        return "".join(pieces)
    before, last = "".join(pieces[:-1]).strip(), pieces[-1].strip()
    grows = all(later.startswith(earlier) for earlier, later in pairwise(pieces))
    if " " in last:
        is_whole = grows or before.endswith(last)
    else:  # Short pieces repeat each other by chance, as in 1 and 100.
        is_whole = (len(pieces) > 2 or len(last) > _LONGEST_CHANCE_REPEAT) and (
            before == last or (grows and len(set(pieces)) == len(pieces))
        )
    return last if is_whole else "".join(pieces)


def _one_answer(texts: dict[str, str], path: str | None) -> str:
    """Choose among the texts of several kinds of event, or raise SettingFault if they differ."""
    texts = {kind: text for kind, text in texts.items() if text.strip()}
    if len(texts) <= 1:
        return next(iter(texts.values()), "")
    *earlier, last = texts.values()
    if any(text.strip().endswith(last.strip()) for text in earlier):
        return last
    if path is None and "" in texts:  # A browser's `onmessage` gets only the unnamed events.
        return texts[""]
    held = ", ".join(f"{one_line(k, 40) or 'unnamed'} = {quoted(t, 60)}" for k, t in texts.items())
    best = max(filter(None, texts), key=lambda kind: _likeness(kind, texts[kind]))
    raise SettingFault(
        "answer",
        f"several kinds of event hold text: {one_line(held, 400)}. Start the path with the right "
        f"one, as in `answer: {one_line('.'.join(filter(None, [best, path])), 80)}`.",
    )


def _text_of(value: Json) -> str:
    """Return a value as text. A list of content parts gives the text of those."""
    if isinstance(value, list) and all(isinstance(p, dict) and "type" in p for p in value):
        texts = [part["text"] for part in value if part["type"] != "reasoning" and "text" in part]
        if texts or not value:
            return "".join(map(as_text, texts))
    return "" if value is None else as_text(value)


def _text_paths(value: Json, path: list[str], only: str) -> Iterator[tuple[str, str]]:
    """Yield the path of each text in a value.

    Of a list, just the last item is looked at. `only` is its index if there is no other.
    """
    if isinstance(value, str) and value:
        yield ".".join(path) or ".", value
    elif isinstance(value, dict):
        for key, item in value.items():
            if key != "type":
                yield from _text_paths(item, [*path, key], only)
    elif isinstance(value, list) and value:
        yield from _text_paths(value[-1], [*path, "-1" if value[1:] else only], only)


def _likeness(path: str, text: str) -> tuple[bool, bool, int]:
    """Return a key that sorts the texts that are most like an answer last."""
    last = path.rpartition(".")[2]
    is_named = bool(_LIKELY_KEY.search(last)) and not last.lower().endswith("id")
    return is_named, " " in text, len(text)
