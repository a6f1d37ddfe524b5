"""Finds the credentials that calls carry in HTTP requests, so that no file keeps them."""

import re
from collections.abc import Callable, Iterator
from copy import deepcopy

from afterrun.model.naming import words
from afterrun.model.values import Json, as_text, decoded
from afterrun.replay.simulators.file_secrets import secrets_in

_SECRET_NAME = re.compile(
    r"(?:^| )(?:authorization|authentication|cookie|api ?key|secret|password|passwd|signature|sig"
    r"|credentials?|jwt|appid|(?:access|auth|refresh|api|private|session|security|id|csrf) ?token"
    r"|(?:access|auth|secret|subscription|app|application|consumer) ?key|session ?id)$"
)
# A body's `signature` or `session_id` is more often data.
_SECRET_FIELD = re.compile(
    r"(?:^| )(?:api ?key|secret|password|passwd|jwt|(?:access|auth|refresh|api|id) ?token)$"
)
_MAYBE_SECRET = ("key", "token", "auth")
_MIN_TOKEN_LENGTH = 16
# A shorter value, replaced everywhere, would hit unrelated text.
_MIN_UNIQUE_LENGTH = 8
_URL = re.compile(r"""(?:https?://|(?<![^\s"'])/)[^\s"'<>]{1,8000}""")
_REQUEST = re.compile(
    r"""["']?(?:[A-Z]+ )?(?:https?://|[\w/.-]*/[\w/.-]*\?).*|(?i:get|post|put|patch|delete)"""
)
_USER = re.compile(r"(?<=://)([^/?#@]+)@")
_PARAMETER = re.compile(r"(?<=[?&])([^=&#?]{1,60})=([^&#]+)")
_PATH_SECRET = re.compile(
    r"((?://hooks\.[^/]+|/webhooks/\d+)(?:/[\w-]+)*?/|/bot\d+:)"
    r"([\w-]{20,}|credential(?:-\d+)?)(?=$|[/?#])"
)
"""The token in a webhook's URL, as Slack and Discord have it, or in a Telegram bot's."""
_FIELD_IN_TEXT = re.compile(r"""(["']([\w-]{1,40})["']: ?["'])([^"'\s]+)(?=["'])""")
_HEADER_LINE = re.compile(r"^([\w-]{1,60}): *(.+?)(?=\r?$)", re.MULTILINE)
_SCHEME = re.compile(r"(?:(?:basic|bearer|token|apikey) )?", re.IGNORECASE)
_QUERY_NAMES = {"params", "parameters", "query", "qs", "querystring"}
_FORM_NAMES = {*_QUERY_NAMES, "body", "data", "form", "payload"}

_Replace = Callable[[str], str]


def is_secret_header(name: str) -> bool:
    named = words(name)
    is_key = named[-1:] in [(one,) for one in _MAYBE_SECRET] and "idempotency" not in named
    return is_key or bool(_SECRET_NAME.search(" ".join(named)))


def is_secret_parameter(name: str, value: Json) -> bool:
    """Return whether a query parameter is a credential. A short `key` names a record instead."""
    if name.lower() in _MAYBE_SECRET:
        return len(as_text(value)) >= _MIN_TOKEN_LENGTH or as_text(value).startswith("credential")
    return bool(_SECRET_NAME.search(" ".join(words(name))))


def _is_secret_field(name: str, value: str) -> bool:
    """Return whether a field in the body of a request or of a reply is a credential."""
    if name.lower() == "token":
        return is_secret_parameter(name, value)
    return bool(_SECRET_FIELD.search(" ".join(words(name))))


def masked(value: Json, is_http: bool = False) -> Json:
    """Return a value in which all credentials are the same word.

    `is_http` says that it is a part of a request, which a call's arguments show by themselves.
    """
    return _replaced(value, lambda _: "credential", is_http or _is_a_request(value))


def without_credentials(document: dict[str, Json]) -> dict[str, Json]:
    """Return a task's document with a numbered stand-in for each credential.

    The value is replaced wherever it stands, since a prompt or an earlier result may hold it too.
    """
    found: dict[str, str] = {}

    def stand_in(secret: str) -> str:
        return found.setdefault(secret, f"credential-{len(found) + 1}")

    made = deepcopy(document)
    for holder, key in _parts_of_requests(made):
        holder[key] = _replaced(holder[key], stand_in, is_http=True)
    unique = [secret for secret in found if len(secret) >= _MIN_UNIQUE_LENGTH]
    for before, secret in dict.fromkeys(secrets_in(made)):
        found[before + secret] = before + stand_in(secret)
        unique.append(before + secret)
    if unique:
        unique.sort(key=len, reverse=True)
        pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, unique))})(?!\w)")
        made = _in_texts(made, lambda text: pattern.sub(lambda hit: found[hit[0]], text))
    return made


def _parts_of_requests(document: dict[str, Json]) -> Iterator[tuple[dict[str, Json], str]]:
    """Yield where the arguments and the results of a task's HTTP requests stand."""
    for call in [*document["recorded"].get("calls", []), *document.get("recordings", [])]:
        if _is_a_request(call["arguments"]):
            yield from ((call, key) for key in ("arguments", "result", "error") if key in call)
    for call in (document.get("reference") or {}).get("calls", []):
        yield from ((call, tool) for tool in call if _is_a_request(call[tool]))
    requests = set()
    for message in document.get("history", []):
        for call in message.get("tool_calls", []):
            if _is_a_request(call["function"]["arguments"]):
                requests.add(call["id"])
                yield call["function"], "arguments"
        if message.get("tool_call_id") in requests:
            yield message, "content"


def _is_a_request(arguments: Json) -> bool:
    named = decoded(arguments)
    return isinstance(named, dict) and any(
        "headers" in words(name)
        or (isinstance(value, str) and bool(_REQUEST.fullmatch(value)))
        or (isinstance(inner := decoded(value), dict) and bool(_URL.match(str(inner.get("url")))))
        for name, value in named.items()
    )


def _in_texts(value: Json, change: _Replace) -> Json:
    if isinstance(value, dict):
        return {change(key): _in_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_in_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _replaced(value: Json, replace: _Replace, is_http: bool, under: str = "") -> Json:
    """Replace the credentials in a value, which stands under the key `under`."""
    if isinstance(value, list):
        return [_replaced(item, replace, is_http, under) for item in value]
    named = set(words(under))
    is_headers = not named.isdisjoint(("header", "headers"))
    if isinstance(value, dict):
        has_url = not under and any(
            isinstance(one, str) and _URL.match(one) for one in value.values()
        )
        made = {}
        for name, item in value.items():
            is_secret = isinstance(item, str) and (
                is_secret_header(name)
                if is_headers
                else (named & _QUERY_NAMES and is_secret_parameter(name, item))
                or (has_url and is_secret_argument(name, item))
                or (is_http and _is_secret_field(name, item))
            )
            is_own = is_headers and name == "value" and is_secret_header(str(value.get("name")))
            if item and isinstance(item, str) and (is_secret or is_own):
                made[name] = _after_scheme(item, replace)
            else:
                made[name] = _replaced(item, replace, is_http, name)
        return made
    if not isinstance(value, str):
        return value
    if isinstance(inner := decoded(value), dict):
        new = _replaced(inner, replace, is_http, under)
        return value if new == inner else as_text(new)
    if is_http:
        value = _FIELD_IN_TEXT.sub(
            lambda f: f[1] + replace(f[3]) if _is_secret_field(f[2], f[3]) else f[0], value
        )
    if is_headers or value.startswith("HTTP"):
        value = _HEADER_LINE.sub(
            lambda h: f"{h[1]}: {_after_scheme(h[2], replace)}" if is_secret_header(h[1]) else h[0],
            value,
        )
    if named & (_FORM_NAMES if is_http else _QUERY_NAMES) and "=" in value and " " not in value:
        return _in_url(f"?{value}", replace)[1:]
    return _URL.sub(lambda url: _in_url(url[0], replace), value) if "/" in value else value


def is_secret_argument(name: str, value: Json) -> bool:
    """Return whether an argument beside a URL is a credential."""
    return name.lower() != "key" and is_secret_parameter(name, value)


def _after_scheme(value: str, replace: _Replace) -> str:
    end = scheme.end() if (scheme := _SCHEME.match(value)) else 0
    return value[:end] + replace(value[end:])


def _in_url(url: str, replace: _Replace) -> str:
    if user := _USER.search(url):  # it is cut out, since a stand-in would look like an email
        replace(user[1].rpartition(":")[2])
        url = url[: user.start()] + url[user.end() :]
    url = _PATH_SECRET.sub(lambda found: found[1] + replace(found[2]), url)
    return _PARAMETER.sub(
        lambda p: f"{p[1]}={replace(p[2])}" if is_secret_parameter(p[1], p[2]) else p[0], url
    )
