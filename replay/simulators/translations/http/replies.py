"""Takes the status and the body out of an HTTP tool's result, and puts them back in the same form.

A form is a template: an object or a text in which `$status` and `$body` stand for those parts.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from typing import Literal

from afterrun.model import naming
from afterrun.model.values import Json, as_text, decoded, dump_json, same

BARE = "$body"
Style = Literal["spaced", "compact", "indented", "indented by 4"]

_STYLES: dict[Style, tuple[int | None, tuple[str, str]]] = {
    "spaced": (None, (", ", ": ")),
    "compact": (None, (",", ":")),
    "indented": (2, (",", ": ")),
    "indented by 4": (4, (",", ": ")),
}
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_MARK = re.compile(r"(\$(?:status|reason|body|unknown))")
_PATTERNS = {
    "$status": r"(?P<status>[1-5]\d\d)",
    "$reason": r"[A-Z][A-Za-z' -]{0,40}?",
    "$unknown": r".{0,20000}?",
    "$body": r"(?P<body>.*?)",
}
_STATUS_LINE = re.compile(
    r"((?:HTTP/[\d.]+ |[^\d\n{]{0,40}?(?:http|status|code|response|error)\W{1,4}|\W?))"
    r"([1-5]\d\d)(?![\w.])",
    re.IGNORECASE,
)
_BEFORE_BODY = re.compile(
    r"[^\w{}]{0,8}(?:(?:response|body|content|data|text|result|json)[^\w{}]{1,4}){0,2}\Z", re.I
)
_MAX_BODY_STARTS = 20
_MAX_ENVELOPE_FIELDS = 12
_STATUS_WORDS = naming.word_set("status code http statuscode")
_BODY_WORDS = naming.word_set("body data json content text response result payload error message")


@dataclass(frozen=True)
class Reply:
    status: int | None
    """None if the tool does not show it."""
    body: Json


def read_reply(form: Json, result: Json) -> Reply | None:
    """Return the reply in a result, or None if the result has another form."""
    if form == BARE:
        return Reply(None, result)
    if isinstance(form, str) and isinstance(result, str):
        if not (found := _pattern(form).fullmatch(result)):
            return None
        parts = found.groupdict()
        status = int(parts["status"]) if "status" in parts else None
        return Reply(status, _parsed(parts.get("body")))
    if not isinstance(form, dict) or not isinstance(result, dict):
        return Reply(None, None) if same(form, result) else None
    marks = {mark: name for name, mark in form.items() if isinstance(mark, str)}
    name = marks.get("$body") or marks.get("$body_text")
    status = result.get(marks.get("$status", ""))
    if not _is_status(status) or result.keys() != form.keys():
        return None
    body = result[name] if name else None
    if not name and not all(same(v, result[k]) for k, v in form.items() if _is_empty(v)):
        return None
    return Reply(status, _parsed(body) if "$body_text" in marks else body)


def write_reply(
    form: Json, reply: Reply, guessed: list[str], style: Style, is_status_guessed: bool
) -> tuple[Json, list[str]]:
    """Return the result for a reply and its guessed paths. `guessed` holds paths into the body."""
    if form == BARE:
        return reply.body, guessed
    status = reply.status or 200
    indent, separators = _STYLES[style]
    text = reply.body if isinstance(reply.body, str) else ""
    if not isinstance(reply.body, str | None):
        text = json.dumps(reply.body, indent=indent, separators=separators, ensure_ascii=False)
    by_status = {"$status": status, "$reason": _PHRASES.get(status, ""), "$ok": status < 400}
    if isinstance(form, str):
        values = by_status | {"$body": text, "$unknown": ""}
        is_guess = guessed or "$unknown" in form or (is_status_guessed and "$status" in form)
        return _MARK.sub(lambda mark: str(values[mark[0]]), form), [""] if is_guess else []
    if not isinstance(form, dict):
        return form, []
    # A list whose items are all guesses may also have another length.
    is_whole = isinstance(reply.body, list) and {*map(str, range(len(reply.body)))} <= {*guessed}
    inner = [""] if guessed and is_whole else guessed
    result: dict[str, Json] = {}
    paths: list[str] = []
    for name, mark in form.items():
        if mark == "$body":
            result[name] = reply.body
            paths += [f"{name}.{path}" if path else name for path in inner]
        elif mark == "$body_text":
            result[name] = text
            paths += [name] if guessed else []
        elif mark in ("$unknown", "$headers"):
            result[name] = {} if mark == "$headers" else None
            paths.append(name)
        elif isinstance(mark, str) and mark in by_status:
            result[name] = by_status[mark]
            paths += [name] * is_status_guessed
        else:
            result[name] = mark
    return result, paths


@lru_cache(maxsize=256)
def _pattern(form: str) -> re.Pattern[str]:
    pieces, used = [], set[str]()
    for piece in _MARK.split(form):
        pieces.append(_PATTERNS[piece] if piece in _PATTERNS.keys() - used else re.escape(piece))
        used.add(piece)
    return re.compile("".join(pieces), re.DOTALL)


def _parsed(body: Json) -> Json:
    return found if isinstance(found := decoded(body), dict | list) else body


def _is_status(value: Json) -> bool:
    return type(value) is int and value in _PHRASES


def _is_empty(value: Json) -> bool:
    return value in (None, "", {})


def records_in(body: Json) -> list[dict[str, Json]]:
    """Return the records in a body, which may be listed and may stand in a wrapper."""
    if isinstance(body, dict) and not any(map(naming.is_id_name, body)):
        inner = [value for value in body.values() if isinstance(value, dict | list)]
        body = next(filter(None, inner), inner[0] if inner else body)
    return [one for one in (body if isinstance(body, list) else [body]) if isinstance(one, dict)]


def status_line(status: int) -> str:
    """Return a status in words. The learner takes a number that it saw twice for an amount."""
    return f"{status} {_PHRASES.get(status, 'Error')}"


def has_no_body(reply: Reply) -> bool:
    return reply.status == 204 or _is_empty(reply.body)


def learn_forms(results: list[Json]) -> dict[str, Json]:
    """Return the forms of a tool's replies, refusals and empty replies, and its style of JSON."""
    name = _status_field(results)
    found = [(r, one) for r in results if (one := _text_form(r) or _object_form(r, name))]
    accepted = [one for _, one in found if (one[1].status or 0) < 400]
    if 2 * len(accepted) <= len(results) - (len(found) - len(accepted)):
        empty = [result for result in results if result in (None, "")]
        return {"empty": empty[0]} if empty else {}  # at most its errors show a status
    groups: dict[str, list[tuple[Json, Json]]] = {"reply": [], "refusal": [], "empty": []}
    for result, (form, reply) in found:
        kind = "refusal" if (reply.status or 0) >= 400 else "reply"
        groups["empty" if kind == "reply" and has_no_body(reply) else kind].append((result, form))
    forms = {kind: _common_form(pairs) for kind, pairs in groups.items() if pairs}
    forms.setdefault("reply", forms.get("refusal") or found[0][1][0])
    if isinstance(empty_form := forms.get("empty"), dict):
        example = groups["empty"][0][0]
        forms["empty"] = {
            key: (example.get(key) if _is_empty(example.get(key)) else "$unknown")
            if mark in ("$body", "$body_text")
            else mark
            for key, mark in empty_form.items()
        }
    if forms.get("refusal") == forms["reply"]:
        del forms["refusal"]
    bodies = [
        (r, reply.body) for r, (_, reply) in found[:50] if isinstance(reply.body, dict | list)
    ]
    return forms | {"style": max(_STYLES, key=lambda style: _count_in_style(style, bodies))}


def _count_in_style(style: Style, bodies: list[tuple[Json, Json]]) -> int:
    def fits(result: Json, body: Json) -> bool:
        text, _ = write_reply("$body ", Reply(200, body), [], style, False)
        places = result.values() if isinstance(result, dict) else [result]
        return any(isinstance(place, str) and text.strip() in place for place in places)

    return sum(fits(*pair) for pair in bodies)


def _status_field(results: list[Json]) -> str | None:
    """Return the field that holds an HTTP status in most results, with a success among them."""
    objects = [r for r in results if isinstance(r, dict) and len(r) <= _MAX_ENVELOPE_FIELDS]
    counts: Counter[str] = Counter(
        name for r in objects for name, value in r.items() if _is_status(value)
    )
    for name, count in counts.most_common():
        is_named = not _STATUS_WORDS.isdisjoint(naming.words(name))
        has_success = any(one.get(name) in (200, 201, 204) for one in objects)
        is_small = all(len(one) <= 3 and not naming.is_id_name(name) for one in objects)
        if 2 * count > len(results) and has_success and (is_named or is_small):
            return name
    return None


def _object_form(result: Json, status_field: str | None) -> tuple[Json, Reply] | None:
    if not isinstance(result, dict) or not _is_status(result.get(status_field or "")):
        return None
    status: int = result[status_field]
    form: dict[str, Json] = {}
    for name, value in result.items():
        if name == status_field:
            form[name] = "$status"
        elif value is (status < 400) and name.lower() in ("ok", "success", "is_success"):
            form[name] = "$ok"
        elif value == _PHRASES[status] and _BODY_WORDS.isdisjoint(naming.words(name)[:1]):
            form[name] = "$reason"
        else:
            form[name] = "$headers" if _are_headers(name, value) else "$unknown"

    def rank(name: str) -> tuple[bool, bool, bool]:
        is_named = not _BODY_WORDS.isdisjoint(naming.words(name)[-1:])
        return isinstance(_parsed(result[name]), dict | list), is_named, bool(result[name])

    body = max((name for name in form if form[name] == "$unknown"), key=rank, default=None)
    if body is None or not (any(rank(body)[:2]) or len(result) == 2):
        return form, Reply(status, None)
    is_text = isinstance(result[body], str) and _parsed(result[body]) is not result[body]
    form[body] = "$body_text" if is_text else "$body"
    return form, Reply(status, _parsed(result[body]))


def _are_headers(name: str, value: Json) -> bool:
    keys = {key.lower() for key in value} if isinstance(value, dict) else set()
    return isinstance(value, dict) and ("headers" in naming.words(name) or "content-type" in keys)


def _text_form(result: Json) -> tuple[Json, Reply] | None:
    if not isinstance(result, str) or not (line := _STATUS_LINE.match(result)):
        return None
    status, rest = int(line[2]), result[line.end() :]
    if status not in _PHRASES:
        return None
    form = f"{line[1]}$status"
    if reason := re.match(rf"(\W{{1,3}}){re.escape(_PHRASES[status])}\b", rest, re.IGNORECASE):
        form, rest = f"{form}{reason[1]}$reason", rest[reason.end() :]
    starts = [found.start() for found in re.finditer(r"[{\[]", rest[:20_000])][:_MAX_BODY_STARTS]
    start = next((at for at in starts if not isinstance(_parsed(rest[at:]), str)), None)
    if start is None:  # the body is text, or there is none
        has_headers = re.match(r"\r?\n[\w-]+: .*?\r?\n\r?\n", rest, re.DOTALL)
        ends = (at for at in range(min(len(rest), 30), -1, -1) if _BEFORE_BODY.match(rest[:at]))
        start = has_headers.end() if has_headers else next(ends)
        start = min([start, *starts[:1]]) if not has_headers else start
    between, body = rest[:start], rest[start:]
    label = _BEFORE_BODY.search(between)
    if label and label.start():  # what comes before it differs from call to call, as headers do
        between = "$unknown" + between[label.start() :]
    ending = body[len(body.rstrip()) :] if body.strip() else ""
    return f"{form}{between}$body{ending}", Reply(status, _parsed(body.strip()))


def _common_form(pairs: list[tuple[Json, Json]]) -> Json:
    """Return the commonest form, with the flags and blanks that all of its results share."""
    counts = Counter(dump_json(form) for _, form in pairs)
    # A body that is JSON text shows more of the form than one that is empty or a sentence.
    form = max(
        (f for _, f in pairs), key=lambda f: ("$body_text" in as_text(f), counts[dump_json(f)])
    )
    if not isinstance(form, dict):
        return form
    results = [result for result, other in pairs if other == form]
    made = dict(form)
    for name in (name for name, mark in form.items() if mark in ("$unknown", "$headers")):
        value = results[0][name]
        is_plain = isinstance(value, bool) or _is_empty(value)
        is_plain |= isinstance(value, dict) and [*map(str.lower, value)] == ["content-type"]
        if is_plain and all(same(result[name], value) for result in results):
            made[name] = value
    return made
