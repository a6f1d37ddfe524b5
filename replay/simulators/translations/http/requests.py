"""Reads the HTTP request that a call's arguments describe, and learns which arguments do that."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Self, cast, get_args
from urllib.parse import parse_qsl, urlencode, urlsplit

from pydantic import model_validator

from afterrun.model import naming
from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.model.values import Json, as_text, decoded
from afterrun.project.yaml_files import Section
from afterrun.replay.simulators.credentials import (
    is_secret_argument,
    is_secret_header,
    is_secret_parameter,
    masked,
)
from afterrun.replay.simulators.records.rules import Names
from afterrun.replay.simulators.records.translation import Untranslatable

Method = Literal["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"]
METHODS: tuple[Method, ...] = get_args(Method)

_MAX_URL_LENGTH = 8000
_ADDRESS = re.compile(rf"""["']?(?:({"|".join(METHODS)}) +)?((?:https?://|/)[^\n]*?)["']?""")
_RELATIVE = re.compile(r"[\w.~%@-]+(?:[/?]\S*)?")
_FORM = re.compile(r"[\w.%\[\]-]+=[^\s&]*(?:&[\w.%\[\]-]+=[^\s&]*)*")
_ORDINARY_HEADER = re.compile(
    r"accept(?:-encoding|-charset)?|content-(?:type|length)|user-agent|host|connection"
    r"|cache-control|traceparent|(?:x-)?(?:request|correlation|trace)-id"
)
_HINTS = {
    "headers": naming.word_set("header headers"),
    "query": naming.word_set("query params parameters qs querystring"),
    "body": naming.word_set("body data json payload form content"),
    "ignores": naming.word_set("timeout verify retries description explanation reason purpose"),
}
_TOOL_WORDS = naming.word_set(
    "request requests http https api rest url tool call make send do json fetch web endpoint"
)


@dataclass(frozen=True)
class Request:
    """One HTTP request. Of its credentials it holds only the names."""

    method: str
    origin: str
    """The scheme and the host, or nothing if the tool adds them."""
    path: str
    query: dict[str, Json] = field(default_factory=dict)
    body: Json = None
    others: dict[str, Json] = field(default_factory=dict)
    """The headers and further arguments that may change the answer."""
    credentials: frozenset[str] = frozenset()

    @property
    def only_reads(self) -> bool:
        """Return whether it cannot write. Some old APIs delete on a GET."""
        told = [v for name, v in self.query.items() if naming.chooses_the_operation(name, v)]
        acts = any(map(naming.suggests_action, told)) or "_method" in self.query
        is_overridden = any("method" in naming.words(name) for name in self.others)
        removes = naming.suggests_delete(self.path.rstrip("/").rpartition("/")[2][:60])
        return self.method in METHODS[:3] and not (acts or is_overridden or removes)


class RequestForm(Section):
    """The names of the arguments that hold each part of a request."""

    inside: str | None = None
    """An argument whose value, an object or JSON text, holds all the others."""
    method: str | None = None
    default_method: Method | None = None
    url: str
    host: str | None = None
    query: str | None = None
    body: Names = []
    headers: str | None = None
    ignores: Names = []

    @model_validator(mode="after")
    def _names_each_once(self) -> Self:
        if self.url in (self.method, self.query, self.headers, *self.body):
            raise ValueError(f"{self.url} cannot hold both the URL and another part.")
        return self

    def read(self, arguments: Json) -> Request:
        """Return the request that a call makes, or raise Untranslatable."""
        given = _named(arguments, self.inside)
        text = given.pop(self.url, None)
        if not isinstance(text, str) or len(text) > _MAX_URL_LENGTH:
            raise Untranslatable(f"it has no URL in {self.url}")
        found = _ADDRESS.fullmatch(text.strip())
        spelled, url = found.groups() if found else (None, f"/{text.strip()}")
        method = as_text(given.pop(self.method or "", spelled or self.default_method)).upper()
        if method not in METHODS:
            raise Untranslatable("it names no HTTP method")
        if (host := given.pop(self.host or "", None)) and url.startswith("/"):
            url = as_text(host).rstrip("/") + url
        try:
            parts = urlsplit(url)._replace(path=urlsplit(masked(url)).path)
        except ValueError:
            raise Untranslatable("its URL is not valid") from None
        place = parts.netloc.rpartition("@")[2]
        # One argument may serve as the query of a read and as the body of a write.
        bodies = [n for n in self.body if n in given and (n != self.query or method != "GET")]
        if len(bodies) > 1:
            raise Untranslatable(f"it gives both {bodies[0]} and {bodies[1]}")
        body = masked(_body(given.pop(bodies[0])), is_http=True) if bodies else None
        query = _pairs(parts.query) | _mapping(given.pop(self.query or "", {}))
        headers = {n.lower(): v for n, v in _mapping(given.pop(self.headers or "", {})).items()}
        secrets = {
            *filter(is_secret_header, headers),
            *(name for name, value in query.items() if is_secret_parameter(name, value)),
            *(name for name, value in given.items() if is_secret_argument(name, value)),
        }
        others = {
            "_".join(["header", *naming.words(name)]): value
            for name, value in headers.items()
            if name not in secrets and not _ORDINARY_HEADER.fullmatch(name)
        } | {name: v for name, v in given.items() if name not in {*secrets, *self.ignores}}
        return Request(
            method,
            f"{parts.scheme}://{place.lower()}" if place else "",
            parts.path or "/",
            {name: value for name, value in query.items() if name not in secrets},
            body,
            others,
            frozenset(secrets),
        )

    def write(self, request: Request) -> dict[str, Json]:
        """Return the arguments of a call that makes a request, with a word for each credential."""
        in_query = {name for name in request.credentials if not self.headers}
        query = urlencode(request.query | dict.fromkeys(sorted(in_query), "credential"))
        url = request.origin + request.path + (f"?{query}" if query else "")
        if not (self.method or self.default_method):
            url = f"{request.method} {url}"
        made: dict[str, Json] = {self.method: request.method} if self.method else {}
        made[self.url] = url
        if request.body is not None:
            if not self.body:
                raise Untranslatable("no argument is known to hold a body")
            made[self.body[0]] = request.body
        if self.headers and request.credentials:
            made[self.headers] = dict.fromkeys(sorted(request.credentials), "credential")
        return {self.inside: as_text(made)} if self.inside else made


def _named(arguments: Json, inside: str | None) -> dict[str, Json]:
    """Return a call's arguments, without the empty ones that models send for those they skip."""
    named = dict(arguments) if isinstance(arguments, dict) else {}
    if inside:
        inner = decoded(named.pop(inside, None))
        named |= inner if isinstance(inner, dict) else {}
    return {name: value for name, value in named.items() if value not in (None, "", {}, "{}")}


def _pairs(text: str) -> dict[str, Json]:
    found: dict[str, list[str]] = {}
    for name, value in parse_qsl(text, keep_blank_values=True):
        found.setdefault(name, []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in found.items()}


def _mapping(value: Json) -> dict[str, Json]:
    """Return a query or headers as they are sent, with each number and flag as text."""
    value = decoded(value)
    if isinstance(value, str) and _FORM.fullmatch(value.removeprefix("?")):
        return _pairs(value.removeprefix("?"))
    if not isinstance(value, dict):
        raise Untranslatable("its query or its headers are not an object")
    return {
        name: as_text(item) if isinstance(item, int | float) else item
        for name, item in value.items()
        if item is not None
    }


def _body(value: Json) -> Json:
    body = decoded(value.strip()) if isinstance(value, str) else value
    if isinstance(body, str) and body.startswith(("{", "[")):
        raise Untranslatable("its body is not valid JSON")
    return _pairs(body) if isinstance(body, str) and _FORM.fullmatch(body) else body


def learn_form(
    tool: ToolDefinition, calls: list[ToolCall], other_tools: set[str]
) -> RequestForm | None:
    """Return where a tool's calls have each part of a request, or None if they make none."""
    for inside in (None, *list(calls[0].named_arguments)[:3]):
        if inside and not isinstance(decoded(calls[0].arguments[inside]), dict):
            continue
        given = [_named(call.arguments, inside) for call in calls]
        passed = [name for call in calls for name in call.arguments if not inside]
        if any(given) and (form := _form_of(tool, given, passed, other_tools, inside)):
            return form
    return None


def _form_of(
    tool: ToolDefinition,
    given: list[dict[str, Json]],
    passed: list[str],
    other_tools: set[str],
    inside: str | None,
) -> RequestForm | None:
    names = Counter(name for one in given for name in one)
    texts = {n: [v for one in given if isinstance(v := one.get(n), str)] for n in names}
    method = next((n for n in names if _count(texts[n], _is_method) >= 0.9 * names[n]), None)
    usual = [n for n in names if n != method and len(texts[n]) >= 0.9 * len(given)]
    urls = [n for n in usual if _count(texts[n], _ADDRESS.fullmatch) >= 0.9 * len(texts[n])]
    hosts = [n for n in urls if all(re.fullmatch(r"https?://[^/]+/?", t) for t in texts[n])]
    urls = [n for n in urls if n not in hosts]
    if method and not urls:  # a path such as `issues/7`
        urls = [n for n in usual if all(map(_RELATIVE.fullmatch, texts[n]))]
        urls = [n for n in urls if any("/" in text for text in texts[n])]
    if not urls:
        return None
    declared = tool.parameters.get("properties") if isinstance(tool.parameters, dict) else None
    declared = declared if isinstance(declared, dict) and not inside else {}
    method = method or next((n for n in declared if n.lower() in ("method", "http_method")), None)
    default = _default_method(tool, other_tools, method, declared, given)
    if not (
        method or default or all(_is_method(text.partition(" ")[0]) for text in texts[urls[0]])
    ):
        return None

    def reads(one: dict[str, Json]) -> bool:
        return as_text(one.get(method or "", default or one.get(urls[0]))).upper().startswith("GET")

    roles: dict[str, list[str]] = {role: [] for role in _HINTS}
    for name in dict.fromkeys([*names, *passed, *declared]):
        if name not in (method, urls[0], *hosts[:1]):
            values = [(reads(one), one[name]) for one in given if name in one]
            roles.get(_role(name, values), []).append(name)
    query = roles["query"][:1]
    is_sent_with_writes = any(name in one and not reads(one) for one in given for name in query)
    return RequestForm(
        inside=inside,
        method=method,
        default_method=default,
        url=urls[0],
        host=next(iter(hosts), None),
        query=next(iter(query), None),
        body=roles["body"] or query * is_sent_with_writes,
        headers=next(iter(roles["headers"]), None),
        ignores=roles["ignores"],
    )


def _role(name: str, values: list[tuple[bool, Json]]) -> str:
    """Return the part of a request that an argument holds. Each value says if its call reads."""
    objects = [(reads, v) for reads, value in values if isinstance(v := decoded(value), dict)]
    keys = [key.lower() for _, value in objects for key in value]
    if any(_ORDINARY_HEADER.fullmatch(k) or k == "authorization" or k[:2] == "x-" for k in keys):
        return "headers"
    hinted = next((role for role, hints in _HINTS.items() if hints & {*naming.words(name)}), "")
    is_form = any(isinstance(value, str) and _FORM.fullmatch(value) for _, value in values)
    if hinted == "headers" or not (objects or is_form):
        is_value = hinted == "query" and values  # a plain text, such as a search
        return "" if is_value or "type" in naming.words(name) else hinted
    return "query" if hinted == "query" or any(reads for reads, _ in values) else "body"


def _default_method(
    tool: ToolDefinition,
    other_tools: set[str],
    argument: str | None,
    declared: dict[str, Json],
    given: list[dict[str, Json]],
) -> Method | None:
    """Return the method of a call that names none, from the tool's schema, name or description."""
    if argument:
        schema = declared.get(argument)
        if isinstance(schema, dict) and _is_method(stated := as_text(schema.get("default"))):
            return cast(Method, stated.upper())
        return "GET" if any(argument not in one for one in given) else None
    words = naming.words(re.split(r"[./:]|__", tool.name)[-1])
    named = [word.upper() for word in words if _is_method(word)]
    rest = [word for word in words if not _is_method(word)]
    # `delete_bookmark(url)` sends no DELETE to that URL.
    has_sibling = any(
        [w for w in naming.words(other) if w not in ("post", "patch")] == rest
        for other in other_tools | {tool.name}
        if words and _is_method(words[-1])
    )
    if len(named) == 1 and (has_sibling or not _TOOL_WORDS.isdisjoint(rest[-1:] or ["http"])):
        return cast(Method, named[0])
    told = set(re.findall(rf"\b({'|'.join(METHODS)})\b", (tool.description or "")[:2000]))
    if len(told) == 1:
        return cast(Method, told.pop())
    return "GET" if "fetch" in words and {*words} <= _TOOL_WORDS else None


def _is_method(text: str) -> bool:
    return text.upper() in METHODS


def _count(texts: list[str], test: Callable[[str], object]) -> int:
    return sum(bool(test(text.strip()[:_MAX_URL_LENGTH])) for text in texts)
