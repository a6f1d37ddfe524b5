"""A route: a method and a pattern of URLs. It gives the plain arguments of a request that fits."""

import re
from functools import lru_cache
from typing import Annotated, NamedTuple
from urllib.parse import quote, unquote

from pydantic import AfterValidator, BeforeValidator, Field

from afterrun.model import naming
from afterrun.model.values import Json, as_text, decoded
from afterrun.project.yaml_files import Section
from afterrun.replay.simulators.credentials import is_secret_header
from afterrun.replay.simulators.records.rules import Names
from afterrun.replay.simulators.records.translation import Untranslatable, WithNulls
from afterrun.replay.simulators.translations.http.requests import METHODS, Request

# Words that stand where an id could, and name something else.
RESERVED = naming.word_set(
    "me self current mine my all search count query new latest recent batch bulk export import "
    "stats summary list find lookup filter default"
)
_ROUTE = re.compile(rf"({'|'.join(METHODS)}) (https?://[^/\s]+)?(/\S*)")
_PLACEHOLDER = re.compile(r"/\{(\w+)(?::(number|code))?\}")
_ENDING = re.compile(r"(?<=[^/])(\.(?:json|xml|csv|txt)|:[a-z][A-Za-z]+)$")


def split_path(path: str) -> list[str]:
    """Split a path into parts that keep their separators: `/issues`, `/7` and `.json`."""
    path, *ending = _ENDING.split(path)
    return [*re.findall(r"/[^/]*", path), *ending[:1]]


def placeholder(part: str) -> tuple[str, str | None] | None:
    """Return the name and the kind of id of a part such as `/{issue_id:number}`."""
    return (found[1], found[2]) if (found := _PLACEHOLDER.fullmatch(part)) else None


class Pattern(NamedTuple):
    method: str
    origin: str
    parts: tuple[str, ...]

    @property
    def shape(self) -> tuple[str, ...]:
        """The origin and the parts, with `*` for each id."""
        return (self.origin, *("*" if placeholder(part) else part for part in self.parts))

    @property
    def ids(self) -> list[str]:
        return [found[0] for found in map(placeholder, self.parts) if found]

    def values_in(self, request: Request) -> dict[str, str] | None:
        """Return the ids in a request's path by name, or None if the request does not fit."""
        parts = split_path(request.path)
        if (request.method, request.origin, len(parts)) != (*self[:2], len(self.parts)):
            return None
        values: dict[str, str] = {}
        for own, part in zip(self.parts, parts, strict=True):
            found, value = placeholder(own), unquote(part[1:])
            if not (part[0] == "/" and _is_id(value, found[1]) if found else own == part):
                return None
            values |= {found[0]: value} if found else {}
        return values


def _is_id(value: str, kind: str | None) -> bool:
    if kind == "number":
        return value.isascii() and value.isdecimal()
    return bool(re.search(r"[\d@]", value) if kind else value and value not in RESERVED)


@lru_cache(maxsize=4096)
def parse_route(text: str, base: str = "") -> Pattern:
    if not (found := _ROUTE.fullmatch(text)):
        raise ValueError("write a method and a path or a URL, as in `GET /issues/{issue_id}`.")
    parts = split_path(found[3])
    if any("{" in part and not placeholder(part) for part in parts):
        raise ValueError(
            "write each id between two slashes, as {NAME}, {NAME:number} or {NAME:code}."
        )
    return Pattern(found[1], found[2] or base, tuple(parts))


def _checked_route(text: str) -> str:
    parse_route(text)
    return text


class Route(Section):
    """One method on one kind of URL."""

    route: Annotated[str, AfterValidator(_checked_route)]
    status: Annotated[
        list[int], BeforeValidator(lambda v: [v] if type(v) is int else v), Field(min_length=1)
    ] = [200]
    """The statuses of a success. With several, the first is given as an estimate."""
    empty: bool = False
    """Whether a success may come with no body."""
    body_in: str | None = None
    """The one field of the request's body that holds all the others."""
    needs: Names = []
    """The credentials and the fields without which the answer is not known."""
    texts: Names = []
    """The ids and parameters that stay text, although they look like numbers or flags."""
    adds: Names = []
    """The ids in the path that the reply's records do not repeat, and that plain records gain."""

    def arguments(self, request: Request, ids: dict[str, str]) -> dict[str, Json]:
        """Return the plain arguments of a request, or raise Untranslatable."""
        pattern, is_read = parse_route(self.route), request.method == "GET"
        numbers = {
            found[0] for p in pattern.parts if (found := placeholder(p)) and found[1] == "number"
        }
        made: dict[str, Json] = {
            n: self._typed(n, v) if n in numbers else v for n, v in ids.items()
        }
        fields = self._fields(request)
        if lacking := [n for n in self.needs if n not in fields and n not in request.credentials]:
            reason = f"it leaves out {lacking[0]}, and its route is known to work only with that"
            raise Untranslatable(reason, request.only_reads)
        # A server looks for each value in one place, so the place is part of an unusual one's name.
        query = {
            name if is_read else f"query_{name}": self._typed(name, value)
            for name, value in request.query.items()
        }
        fields = {f"body_{name}": v for name, v in fields.items()} if is_read else fields
        for name, value in [*fields.items(), *query.items(), *request.others.items()]:
            is_repeat = name in made and as_text(made[name]) == as_text(value)
            made |= {} if is_repeat else {f"new_{name}" if name in made else name: value}
        return WithNulls(made) if request.method in ("PATCH", "PUT") else made

    def request(self, arguments: dict[str, Json], base: str) -> Request:
        """Return the request with these plain arguments."""
        pattern = parse_route(self.route, base)
        if not arguments.keys() >= {*pattern.ids}:
            raise Untranslatable("an id in its path is not known")
        path = "".join(
            f"/{quote(as_text(arguments[found[0]]), '@')}" if (found := placeholder(part)) else part
            for part in pattern.parts
        )
        rest = {name: value for name, value in arguments.items() if name not in pattern.ids}
        is_read = pattern.method == "GET"
        body = None if is_read or not rest else {self.body_in: rest} if self.body_in else rest
        lacking = frozenset(self.needs) - rest.keys()
        if not all(map(is_secret_header, lacking)):
            raise Untranslatable("a field that its route needs is not known")
        query = rest if is_read else {}
        return Request(pattern.method, pattern.origin, path, query, body, credentials=lacking)

    def _fields(self, request: Request) -> dict[str, Json]:
        body = request.body
        if self.body_in:
            if not isinstance(body, dict) or [*body] != [self.body_in]:
                reason = f"its body is not an object with only the field {self.body_in}"
                raise Untranslatable(reason, request.only_reads)
            body = body[self.body_in]
        if body is None or isinstance(body, dict):
            return body or {}
        return {"items" if isinstance(body, list) else "body": body}

    def _typed(self, name: str, value: Json) -> Json:
        """Return a text from a URL as the number or the flag that it spells."""
        if isinstance(value, list):
            return [self._typed(name, item) for item in value]
        typed = decoded(value)
        is_exact = isinstance(typed, int | float) and as_text(typed) == value
        return typed if is_exact and name not in self.texts else value
