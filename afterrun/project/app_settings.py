"""The settings of an agent that is a web app, and the placeholders that they may hold."""

import re
import shlex
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from afterrun.errors import suggest
from afterrun.model.values import Json, as_text, leaves
from afterrun.project.yaml_files import Section

MESSAGE_LISTS = ("history", "full_history", "messages", "ui_messages")
_WITH_INPUT = ("input", "messages", "ui_messages")
_NAMES = ("input", *MESSAGE_LISTS, "session", "context", "now", "reply", "env", "port")
_REST = r"(?P<path>(?:\.[^\s{}|.]+)*)(?:\|(?P<default>[^{}]*))?"
# Other tools write placeholders with two braces, so both forms are read.
PLACEHOLDER = re.compile(
    rf"(?P<two>\{{)?\{{(?(two) ?)(?P<name>{'|'.join(_NAMES)}){_REST}(?(two) ?\}})\}}"
)
_ANY_PLACEHOLDER = re.compile(rf"\{{\{{?(?P<name>\w+){_REST}\}}\}}?")
_OWN_URL = re.compile(
    r"http://(?:127\.0\.0\.1|localhost|0\.0\.0\.0|\[::1?\])"
    r"(?::(?P<port>\{port\}|[1-9]\d{0,4}))?(?P<path>[/?].*)?",
    re.IGNORECASE,
)
PORT = re.compile(r"\$\{PORT\}|\$PORT\b|\$?\{\{port\}\}|\$?\{port\}")
"""The ways to write the app's port in its command and its URL."""
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def _checked_template(value: Json) -> Json:
    """Refuse a mistyped placeholder, which would otherwise be sent as it is."""
    for inner in _nested(value):
        is_one_word = isinstance(inner, dict) and list(inner.values()) == [None]
        if is_one_word and PLACEHOLDER.fullmatch(written := f"{{{next(iter(inner))}}}"):
            raise ValueError(f'YAML reads {written} as a mapping. Write "{written}".')
    for text in (leaf for leaf in leaves(value) if isinstance(leaf, str)):
        for found in _ANY_PLACEHOLDER.finditer(text):
            name = found["name"]
            if name not in _NAMES and (found[0] == text or get_close_matches(name.lower(), _NAMES)):
                raise ValueError(f"{found[0]} is not a placeholder. {suggest(name, _NAMES)}")
            if name == "env" and not found["path"]:
                raise ValueError("name the variable, as in {env.API_TOKEN}.")
    return value


def _nested(value: Json) -> Iterator[Json]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield item
            yield from _nested(item)


def _checked_url(text: str) -> str:
    """Return the URL in full, if it is on the machine that runs the app."""
    url = PORT.sub("{port}", text.strip())
    url = url if "://" in url.partition("?")[0] else f"http://{url}"
    url = re.sub("^http:///", "http://127.0.0.1:{port}/", url)
    found = _OWN_URL.fullmatch(url)
    if not found or ((found["port"] or "").isdigit() and int(found["port"]) > 65535):
        raise ValueError(
            f"{text} is not the address of the app that `start` starts, and a trial talks to no "
            "other. Write it like http://127.0.0.1:{port}/chat."
        )
    return str(_checked_template(url))


def _port_in(url: str) -> str:
    found = _OWN_URL.fullmatch(url)
    return (found and found["port"]) or "80"


def path_of(url: str) -> str:
    """Return the part of an app's URL that follows the port."""
    found = _OWN_URL.fullmatch(url)
    return (found and found["path"]) or ""


def _checked_command(value: Json) -> Json:
    if isinstance(value, str) and value.strip():
        try:
            shlex.split(value)
        except ValueError:
            raise ValueError("a quote is not closed, or it ends in \\. Correct it.") from None
        return value.strip()
    if not isinstance(value, list) or not value or value[0] == "":
        raise ValueError('write the command that starts the app, such as [node, "server.js"].')
    words = ["{port}" if word == {"port": None} else word for word in value]
    if any(isinstance(word, dict | list | None) for word in words):
        raise ValueError("YAML reads one of its words as something else. Put each in quotes.")
    return [as_text(word) for word in words]


def _checked_headers(value: Json) -> Json:
    if not isinstance(value, dict):
        return value
    if wrong := [name for name in value if not _HEADER_NAME.fullmatch(name)]:
        raise ValueError(f"{wrong[0]!r} is not the name of a header. Write `Name: value`.")
    _checked_template(value)
    return {k: as_text(v) if isinstance(v, int | float) else v for k, v in value.items()}


def _checked_path(value: Json) -> Json:
    """Return a path as dotted text, also if it was written like `$.choices[0].text`."""
    if value is None:
        return None
    if isinstance(value, list):
        value = ".".join(map(as_text, value))
    if not isinstance(value, str | int) or value == "":
        raise ValueError("write a dotted path into the reply, such as reply.text.")
    dotted = re.sub(r"\[(-?\d+|\*)\]", r".\1", str(value).strip())
    return re.sub(r"^\$(?=\.|$)", "", dotted).strip(".") or "."


AppUrl = Annotated[str, AfterValidator(_checked_url)]


class AppRequest(Section):
    """One request to the app. Its values may hold placeholders."""

    url: AppUrl
    method: Annotated[
        Literal["GET", "POST", "PUT", "PATCH"] | None,
        BeforeValidator(lambda word: word.upper() if isinstance(word, str) else word),
    ] = None
    """By default it is POST with a body, and GET without one."""
    body: Annotated[Json, AfterValidator(_checked_template)] = None


class AppSettings(AppRequest):
    """`agent`, when it is a web app that is started for each trial."""

    start: Annotated[str | list[str], BeforeValidator(_checked_command)]
    headers: Annotated[dict[str, str], BeforeValidator(_checked_headers)] = {}
    answer: Annotated[str | None, BeforeValidator(_checked_path)] = None
    """A dotted path into the reply, or into each event of a stream."""
    before: Annotated[
        list[AppRequest], BeforeValidator(lambda one: [one] if isinstance(one, dict) else one)
    ] = []
    """Requests that sign in or open a conversation, before the first message."""
    ready: AppUrl | None = None
    """A URL that answers with status 200 once the app can take messages."""
    start_timeout: float | None = Field(default=None, gt=0)

    @model_validator(mode="after")
    def _is_one_app_that_gets_the_message(self) -> Self:
        if not self.placeholders() & {*_WITH_INPUT}:
            raise ValueError(
                'the app would not get the user\'s message. Add `body: {message: "{input}"}`, '
                "with the key that the app reads."
            )
        for url in (*(request.url for request in self.before), self.ready or self.url):
            if _port_in(url) not in ("{port}", _port_in(self.url)):
                raise ValueError(f"{url} has another port than `url`. Give both the same.")
        for request in self.before:  # Cookies are kept by the name of the host.
            request.url = self.url.removesuffix(path_of(self.url)) + path_of(request.url)
        return self

    @property
    def fixed_port(self) -> int | None:
        """The port that `url` names, or None if each trial is given a free one."""
        return int(port) if (port := _port_in(self.url)).isdigit() else None

    def placeholders(self) -> set[str]:
        """Return the names of the placeholders in all requests."""
        parts = [self.headers, *([one.url, one.body] for one in (self, *self.before))]
        texts = (leaf for leaf in leaves(parts) if isinstance(leaf, str))
        return {found["name"] for text in texts for found in PLACEHOLDER.finditer(text)}
