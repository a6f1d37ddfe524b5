"""A route that was found in a project's source, and the request that it seems to want."""

import re
from dataclasses import dataclass, field
from typing import Literal

from afterrun.model.naming import words
from afterrun.model.values import Json

# Each list has its likeliest word first.
_MESSAGE_WORDS = (
    *("message", "input", "question", "prompt", "query", "text", "msg", "content", "utterance"),
    *("q", "task", "mensagem", "pergunta", "mensaje", "pregunta"),
)
_ANSWER_WORDS = (
    *("answer", "reply", "response", "output", "text", "content", "message", "result"),
    *("completion", "resposta", "respuesta"),
)
_SESSION_WORDS = {"session", "conversation", "thread", "chat", "convo", "dialog"}
_USER_WORDS = {"user", "customer", "account", "tenant", "client"}
_ROUTE_WORDS = {
    *("chat", "agent", "ask", "message", "messages", "invoke", "answer", "assistant", "query"),
    *("completions", "conversation", "run", "reply", "respond", "talk", "support"),
}
_OTHER_ROUTE_WORDS = {"feedback", "login", "upload", "webhook", "reset", "health", "title", "admin"}
_PATH_PARAMETER = re.compile(r"\{(\w+)(?::\w+)?\}|<(?:\w+:)?(\w+)>|:(\w+)|\[(\w+)\]")


@dataclass
class Field:
    """A value that a route reads from its request."""

    name: str
    is_required: bool = False
    is_list: bool = False
    inner: list["Field"] = field(default_factory=list)


@dataclass
class Route:
    """One handler of a web app."""

    file: str
    line: int
    path: str
    method: Literal["GET", "POST"] = "POST"
    body: list[Field] = field(default_factory=list)
    query: list[Field] = field(default_factory=list)
    headers: list[str] = field(default_factory=list)
    """The headers that it needs."""
    is_form: bool = False
    replies: list[str] = field(default_factory=list)
    """The dotted paths of the values in its JSON reply."""
    is_stream: bool = False
    takes_ui_messages: bool = False
    doubts: list[str] = field(default_factory=list)

    @property
    def place(self) -> str:
        return f"{self.method} {self.path} ({self.file}:{self.line})"

    @property
    def score(self) -> float:
        """How much it looks like the route that takes a user's message."""
        named = set(words(self.path))
        return (
            3 * bool(_message_field([*self.body, *self.query]))
            + 2 * bool(named & _ROUTE_WORDS)
            + 0.5 * ("chat" in named)
            + bool(self.is_stream or _answer_path(self.replies))
            - 0.25 * self.is_stream
            - 2 * (self.method == "GET")
            - 4 * bool(named & _OTHER_ROUTE_WORDS)
        )

    def settings(self, port: str, doubts: list[str]) -> dict[str, Json]:
        """Return the `url`, `headers`, `body` and `answer` for it, and add to `doubts`."""
        doubts += self.doubts
        message = _message_field([*self.body, *self.query])
        body = self._values(self.body, message, doubts)
        query = self._values(self.query, message, doubts)
        if not message:
            body["message"] = "{input}"
            doubts.append(f"Under which key {self.path} reads the message. Check `body`.")
        path = _PATH_PARAMETER.sub(lambda found: _in_path(found, doubts), self.path)
        parameters = "&".join(f"{name}={value}" for name, value in query.items())
        entry: dict[str, Json] = {"url": f"http://127.0.0.1:{port}{path}?{parameters}".rstrip("?")}
        if self.method == "POST" and not body:
            entry["method"] = "POST"
        headers = {name: _unknown(name, "headers", doubts) for name in self.headers}
        if self.is_form:
            headers["Content-Type"] = "application/x-www-form-urlencoded"
        answer = None if self.is_stream else _answer_path(self.replies)
        if not answer and not self.takes_ui_messages:
            doubts.append(
                "Where the answer is in the reply. If it needs `answer`, `afterrun try` says so."
            )
        more = {"headers": headers, "body": body, "answer": answer}
        return entry | {key: value for key, value in more.items() if value}

    def _values(self, fields: list[Field], message: Field | None, doubts: list[str]) -> Json:
        values: dict[str, Json] = {}
        for one in fields:
            named = set(words(one.name))
            has_message = message is not None and _message_field(one.inner) is message
            if one.inner and not one.is_list and (one.is_required or has_message):
                values[one.name] = self._values(one.inner, message, doubts)
            elif one is message:
                listed = "{ui_messages}" if self.takes_ui_messages else "{messages}"
                values[one.name] = listed if _is_messages(one) else "{input}"
            elif "history" in named or _is_messages(one):
                values[one.name] = "{history}"
            elif _is_session(one.name):
                # An app that returns the id may not know one that it did not make.
                is_its_own = one.name in self.replies and not one.is_required
                values[one.name] = f"{{reply.{one.name}}}" if is_its_own else "{session}"
            elif one.name == "role":
                values[one.name] = "user"
            elif named & _USER_WORDS and named <= {*_USER_WORDS, "id"}:
                values[one.name] = _from_context(one.name)
            elif one.is_required:
                values[one.name] = _unknown(one.name, "body", doubts)
        return values


def message_rank(name: str) -> int | None:
    """Return how unlikely a name is to be that of the user's message, or None if it is not."""
    last = (words(name) or [""])[-1]
    is_of_another = bool({"system", "last", "previous", "error"}.intersection(words(name)))
    return _MESSAGE_WORDS.index(last) if last in _MESSAGE_WORDS and not is_of_another else None


def _message_field(fields: list[Field]) -> Field | None:
    """Return the field that takes the user's message, or else the whole list of messages."""
    single = [one for one in fields if not one.inner and not one.is_list]
    ranked = [
        (not one.is_required, rank, at)
        for at, one in enumerate(single)
        if (rank := message_rank(one.name)) is not None
    ]
    listed = next(filter(_is_messages, fields), None)
    if ranked and (not listed or min(ranked)[1] == 0 or not min(ranked)[0]):
        return single[min(ranked)[2]]
    inner = (_message_field(one.inner) for one in fields if not one.is_list)
    return listed or next(filter(None, inner), None)


def _is_messages(one: Field) -> bool:
    return words(one.name)[-1:] == ("messages",) or (one.is_list and one.name == "input")


def _is_session(name: str) -> bool:
    named = set(words(name))
    return bool(named & _SESSION_WORDS) and named <= {*_SESSION_WORDS, "id", "key", "uuid", "x"}


def _from_context(name: str) -> str:
    is_user = bool({"user", "customer"}.intersection(words(name)))
    return f"{{context.{'user_id' if is_user else name}|test}}"


def _in_path(found: re.Match[str], doubts: list[str]) -> str:
    name = next(filter(None, found.groups()))
    if name == "id" or _is_session(name):
        doubts.append(
            f"Whether the app takes any {name}. If it has to make one first, add that request "
            "under `before`."
        )
        return "{session}"
    return _unknown(name, "url", doubts)


def _unknown(name: str, key: str, doubts: list[str]) -> str:
    if _is_session(name):
        return "{session}"
    if not _USER_WORDS.intersection(words(name)):
        doubts.append(f"What the app wants as {name}. Give it a value in `{key}`.")
        return "test"
    return _from_context(name)


def _answer_path(paths: list[str]) -> str | None:
    """Return the path whose last key is most like that of an answer."""

    def rank(path: str) -> int:
        last = (words(path.rpartition(".")[2]) or [""])[-1]
        return _ANSWER_WORDS.index(last) if last in _ANSWER_WORDS else 99

    best = min(paths, key=rank, default=None)
    return best if best and (rank(best) < 99 or len(paths) == 1) else None
