"""Reading files: writing a text as a tool shows it, and finding the text in a real result."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.files.results import Result, sizes_of
from afterrun.replay.simulators.files.settings import Operation, Request
from afterrun.replay.simulators.files.texts import lines_of, start_of_note
from afterrun.replay.simulators.files.tree import NotKnown, Tree
from afterrun.replay.simulators.files.wording import LINE_RANGE, Guess, capture, fill, fits, has
from afterrun.replay.simulators.records.gaps import Gap

_NUMBER = re.compile(r"( *)(\d{1,7})(\t|→|: | ?[|│] ?|  |:|\. | |$)")
_COMMON_LIMITS = (100, 200, 250, 500, 1000, 2000)
_TEXT_KEYS = ("content", "contents", "text", "data", "body", "result", "output")


@dataclass
class _Span:
    """The lines that a request asks for, counted from 0, without `end`."""

    start: int = 0
    end: int | None = None
    is_sure: bool = True

    @classmethod
    def of(cls, operation: Operation, request: Request) -> "_Span":
        if len(request.get("range", (1, 1))) != 2:
            raise Gap("its range of lines is not two numbers")
        start, end = [*request.get("range", ()), request.get("start"), request.get("end")][:2]
        first = 1 if operation.first_line is None else operation.first_line
        span = cls(max((start or 0) - first, 0))
        span.is_sure = operation.first_line is not None or not (start or end)
        span.is_sure &= (start or 0) >= 0 and request.get("limit", 1) > 0
        if end is not None and end >= 0:
            span.end = end
        elif request.get("limit", 0) > 0:
            span.end = span.start + request["limit"]
        return span


def read(tree: Tree, operation: Operation, request: Request) -> Result:
    key, span = tree.key(request["path"], ""), _Span.of(operation, request)
    node = tree.node(key)
    if node.lines and span.end is not None and span.end - span.start <= len(node.lines):
        wanted = range(span.start + 1, span.end + 1)
        if wanted and all(number in node.lines for number in wanted):
            return _part(operation, [node.lines[number] for number in wanted], span, {})
    text = node.guess if node.text is None and node.guess is not None else tree.read(key)
    lines, values = lines_of(text), sizes_of(node.text)
    if operation.last_newline == "numbered" and text.endswith("\n"):
        lines.append("")
    if "tail" in request:
        span = _Span(max(len(lines) - request["tail"], 0), is_sure=False)
    if span.start and span.start >= len(lines):
        return Result("out_of_range", values, is_estimate=True)
    span.is_sure &= node.text is not None or (not node.edits and operation.line is None)
    is_asked_in_part = any(request.get(role) is not None for role in ("tail", "range", "end"))
    if span.start or is_asked_in_part or (span.end is not None and span.end < len(lines)):
        span.is_sure &= node.text is not None
        return _part(operation, lines[span.start : span.end], span, values)
    if operation.line is not None:
        text = _numbered(operation, lines, 0) + "\n" * (
            operation.last_newline == "kept" and text.endswith("\n")
        )
    elif operation.last_newline == "dropped":
        text = text.removesuffix("\n")
    # A raw text may lose its last newline when the call has a limit, even one that it is within.
    is_limited = operation.line is None and "limit" in request
    is_sure = span.is_sure and not (is_limited and operation.replies.get("part") != "{text}\n")
    values |= {"text": text, "first": 1, "last": len(lines), "count": len(lines)}
    return Result("ok" if lines else "empty", values, not is_sure)


def _part(operation: Operation, lines: list[str], span: _Span, values: dict[str, Json]) -> Result:
    text = "\n".join(lines) if operation.line is None else _numbered(operation, lines, span.start)
    if "part" not in operation.replies and operation.line and operation.last_newline == "kept":
        text += "\n"
    place = {"first": span.start + 1, "last": span.start + len(lines), "count": len(lines)}
    return Result("part", {"text": text} | place | values, not span.is_sure)


def _numbered(operation: Operation, lines: list[str], skipped: int) -> str:
    last = skipped + len(lines)
    return "\n".join(
        str(fill(operation.line, {"number": number, "line": line, "last": last})[0])
        for number, line in enumerate(lines, skipped + 1)
    )


def read_many(tree: Tree, operation: Operation, request: Request) -> Result:
    template = operation.file or "{path}:\n{text}"
    entries, is_estimate = [], operation.file is None
    for path in request["paths"]:
        try:
            shown = read(tree, Operation(), {"path": path})
            entry, unsure = fill(template, shown.values | {"path": path})
            is_estimate |= shown.is_estimate or bool(unsure)
        except OSError as error:
            entry = fill(template, {"path": path, "text": f"Error: {error.strerror}"})[0]
            is_estimate = True
        entries.append(entry)
    if template == "{text}":
        return Result(
            "ok", {"entries": dict(zip(request["paths"], entries, strict=True))}, is_estimate
        )
    joined = operation.separator.join(map(str, entries)) if isinstance(template, str) else entries
    return Result("ok", {"entries": joined}, is_estimate)


def stat(tree: Tree, operation: Operation, request: Request) -> Result:
    key = tree.key(request["path"], "")
    if not tree.exists(key):
        return Result("missing")
    node, is_plain = tree.node(key), isinstance(operation.replies.get("ok", True), bool)
    if node.kind == "present" and not is_plain:
        raise NotKnown(key, "path")
    return Result("folder" if node.kind == "folder" else "ok", sizes_of(node.text))


# Real results


def text_in(operation: Operation, reply: Json) -> tuple[Json, Json] | None:
    """Return the template that a reply fits, and what stands in it for the file's text."""
    templates = [t for case, t in operation.replies.items() if has(t, "text")] or ["{text}"]
    for template in sorted(templates, key=lambda one: -len(str(one))):
        if found := capture(template, reply, "text"):
            is_bare = isinstance(template, str) and template.strip() == "{text}"
            return ("{text}", reply) if is_bare else (template, found[0])
    return None


def absorb_read(tree: Tree, operation: Operation, request: Request, reply: Json) -> None:
    """Learn what an accepted read shows of a file."""
    key, span = tree.key(request["path"], ""), _Span.of(operation, request)
    if "empty" in operation.replies and fits(operation.replies["empty"], reply):
        tree.learn_text(key, "")
        return
    _, body = text_in(operation, reply) or (None, Guess())
    if not operation.replies and not (isinstance(reply, str) and numbered_block(reply) is None):
        body = Guess()  # the tool was never called before, and lays out its replies in some way
    is_whole = not span.start and "tail" not in request
    if not isinstance(body, str):
        if is_whole and span.end is None and not isinstance(body, Guess) and not operation.line:
            tree.learn_json(key, body)
        else:
            tree.learn_kind(key, "file")
        return
    lines, text = lines_of(body), body
    if operation.line is not None and body:
        if (block := numbered_block(body)) is None:
            tree.learn_kind(key, "file")
            return
        lines, span = block.lines, _Span(block.first - 1, span.end)
        # A note after the lines may say that there are more.
        is_whole &= block.first == 1 and not re.search(r"\d|trunc|\.\.\.", body[block.end :])
        is_whole &= len(lines) not in _COMMON_LIMITS or span.end is not None
        text = "\n".join(lines) + "\n" * (operation.last_newline == "kept" and body[-1] == "\n")
    around = as_text(reply).replace(body if isinstance(reply, str) else as_text([body])[1:-1], "")
    if said := LINE_RANGE.search(around):
        is_whole &= said["first"] == "1" and said["lines"] in (None, said["last"])
    is_whole &= not re.search(r'"(?:\w*truncated|has_?[mM]ore)": true|truncated\W*$', around)
    if (cut := start_of_note(body)) is not None or _is_capped(body):
        # The last line before the cut may be there only in part.
        is_whole, lines = False, lines[: body[:cut].rstrip().count("\n")][: len(lines) - 1]
    if is_whole and (span.end is None or len(lines) < span.end):
        known = tree.node(key).text
        is_cut = operation.last_newline == "dropped" or (span.end and operation.line is None)
        if is_cut and text and not (operation.line is None and text.endswith("\n")):
            text = known if known is not None and known == text else f"{text}\n"
        tree.learn_text(key, text)
    elif span.is_sure and "tail" not in request:
        if operation.last_newline == "numbered" and lines[-1:] == [""]:
            lines = lines[:-1]  # it may only be the end of the line before
        tree.learn_lines(key, dict(enumerate(lines, span.start + 1)))
    else:
        tree.learn_kind(key, "file")


def _is_capped(body: str) -> bool:
    """Return whether a text is as long as a round limit, at which a tool would have cut it."""
    return len(body) >= 1000 and (len(body) % 1000 == 0 or len(body) % 1024 == 0)


def absorb_read_many(tree: Tree, operation: Operation, request: Request, reply: Json) -> None:
    found = capture(operation.replies.get("ok"), reply, "entries")
    texts = texts_in(operation, request["paths"], found[0]) if found else None
    for path, text in zip(request["paths"], texts or (), strict=False):
        if isinstance(text, str) and not re.match(r"Error\b[^\n]*\Z", text):
            tree.learn_text(tree.key(path, ""), text)


def texts_in(operation: Operation, paths: list[str], body: Json) -> list[Json] | None:
    """Return each file's text in the body of a reply, or None if it is laid out otherwise."""
    template = operation.file
    if isinstance(body, dict):
        return [body.get(path) for path in paths] if template == "{text}" else None
    if isinstance(body, str) and isinstance(template, str) and paths:
        heads = [template.partition("{text}")[0].replace("{path}", path) for path in paths]
        starts = [0]
        for head in heads[1:]:
            if body.count(operation.separator + head) != 1:
                return None
            starts.append(body.index(operation.separator + head) + len(operation.separator))
        ends = pairwise([*starts, len(body) + len(operation.separator)])
        body = [body[start : end - len(operation.separator)] for start, end in ends]
        if not body[0].startswith(heads[0]):
            return None
    if not isinstance(body, list) or len(body) != len(paths):
        return None
    return [(capture(template, entry, "text") or [None])[0] for entry in body]


@dataclass
class NumberedBlock:
    """A run of numbered lines in a text."""

    start: int
    end: int
    first: int
    lines: list[str]
    template: str


def numbered_block(text: str) -> NumberedBlock | None:
    """Return the numbered lines that make up a text, apart from a few lines around them."""
    rows = text.split("\n")
    at = next((at for at, row in enumerate(rows[:4]) if _NUMBER.match(row)), None)
    if at is None or not (head := _NUMBER.match(rows[at])):
        return None
    first, marks = int(head[2]), list[re.Match[str]]()
    for number, row in enumerate(rows[at:], first):
        if not (mark := _NUMBER.match(row)) or int(mark[2]) != number:
            break
        marks.append(mark)
    # An indented line makes the separator look longer than it is.
    separator = min((m[3] for m in marks if m.end() < len(m.string)), key=len, default=head[3])
    if not separator or len([row for row in rows[at + len(marks) :] if row.strip()]) > 3:
        return None
    width = head.end(2)
    if width == len(str(first)):
        layout = "" if marks[-1].end(2) > width or len(marks) < 10 else ":widest"
    else:
        layout = ":widest" if width == len(str(first + len(marks) - 1)) else f":{width}"
    layout = f":0{width}" if head[2][0] == "0" and first else layout
    start = sum(len(row) + 1 for row in rows[:at])
    end = start + sum(len(mark.string) + 1 for mark in marks) - 1
    lines = [mark.string[mark.end(2) + len(separator) :] for mark in marks]
    return NumberedBlock(start, end, first, lines, f"{{number{layout}}}{separator}{{line}}")


def places_of_text(reply: Json) -> Iterator[tuple[str, ...]]:
    """Yield the keys under which a structured reply may hold a file's text, the likeliest first."""
    if isinstance(reply, dict) and len(reply) <= 10:
        for key in _TEXT_KEYS:
            if isinstance(reply.get(key), str):
                yield (key,)
        for key, item in reply.items():
            if isinstance(item, dict):
                yield from ((key, *rest) for rest in places_of_text(item))
            elif isinstance(item, str) and "\n" in item and key not in _TEXT_KEYS:
                yield (key,)
