"""Learns how a tool lays out what it reads: texts, listings and the results of searches."""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import get_args

from afterrun.model.values import Json, dump_json, leaves, named_leaves
from afterrun.replay.simulators.files import finding, reading
from afterrun.replay.simulators.files.hints import Usage
from afterrun.replay.simulators.files.listings import Entry, Listing, listing_in
from afterrun.replay.simulators.files.results import sizes_of, values_of
from afterrun.replay.simulators.files.settings import (
    Case,
    Matching,
    Operation,
    Order,
    PathStyle,
    Request,
)
from afterrun.replay.simulators.files.texts import lines_of
from afterrun.replay.simulators.files.tree import NotKnown, Tree, relative
from afterrun.replay.simulators.files.wording import LINE_RANGE, Sample, has, learn_template
from afterrun.replay.simulators.records.gaps import Gap

_FENCED = re.compile(r"(?:.*\n){0,3}?```[\w+-]*\n((?s:.*))```\s*")
_TAGGED = re.compile(r"<(file|content)\b.*>\n((?s:.*))</\1>\s*")
_HEADED = re.compile(r"((?:File|Path|Contents?|Here|===|---|\[)\W.*|.*:)\n(?:[-=]{3,}\n|\n)?")
_TAILS = ("", "\n", "```", "\n```", "</file>", "\n</file>")
_SEPARATORS = ("\n---\n", "\n\n---\n\n", "\n\n", "\n", "")
# An order is believed once chance would give it less than one time in twenty.
_MIN_ORDERINGS = 20


@dataclass
class Shown:
    """An accepted call that reads, with the tree as its whole conversation showed it."""

    request: Request
    reply: Json
    tree: Tree


def layouts_for(usage: Usage, operation: Operation, shown: list[Shown]) -> Iterator[Operation]:
    """Yield the operation with each layout that explains the replies, the likeliest first."""
    with suppress(NotKnown, OSError, Gap):
        if operation.does == "read":
            yield from _read_layouts(operation, shown)
        elif operation.does == "read_many":
            yield from _read_many_layouts(operation, shown)
        elif operation.does == "stat":
            if all(len(dump_json(one.reply)) < 600 for one in shown):
                yield operation
        elif layout := _listing_layout(usage, operation, shown):
            yield operation.model_copy(update=layout)


# Texts


def _read_layouts(operation: Operation, shown: list[Shown]) -> Iterator[Operation]:
    places = Counter(next(reading.places_of_text(one.reply), ()) for one in shown)
    place = max(places, key=lambda one: (places[one], len(one)), default=())
    usable = [(one, text) for one in shown if isinstance(text := _at(one.reply, place), str)]
    if place and any(name == "id" for one, _ in usable for name, _ in named_leaves(one.reply)):
        return  # a record, which has more to it than a file has
    filled = [(one, text) for one, text in usable if text and not _says_empty(text)]
    blocks = [block for _, text in filled if (block := reading.numbered_block(text))]
    is_numbered = len(blocks) > 0.7 * len(filled) and (
        len({block.lines[0] for block in blocks}) > 1 or not blocks[0].template.endswith(". {line}")
    )
    layout: dict[str, Json] = {}
    if is_numbered:
        layout = _numbering(operation, filled)
    for is_framed in (True, False):
        samples: dict[Case, list[Sample]] = {}
        for one, text in usable:
            if found := _sample(operation, one, place, text, layout, is_framed):
                samples.setdefault(found[0], []).append(found[1])
        replies = {case: learn_template(own) for case, own in samples.items()}
        replies = {case: t for case, t in replies.items() if case == "empty" or has(t, "text")}
        if not place and not usable and shown:
            replies["ok"] = "{text}"
        if replies or not shown:
            endings = [layout.get("last_newline", "kept")]
            if not is_numbered and not any("\n" in text[-4:] for _, text in usable):
                is_by_lines = has(replies.get("ok"), "last")
                endings = ["dropped"] if is_by_lines else ["kept", "dropped"]
            for ending in endings:
                update = layout | {"replies": replies, "last_newline": ending}
                yield operation.model_copy(update=update)
        if is_numbered or all(leaf == "{text}" for t in replies.values() for leaf in leaves(t)):
            return


def _at(value: Json, place: tuple[str, ...]) -> Json:
    for key in place:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _put(value: Json, place: tuple[str, ...], text: str) -> Json:
    return value | {place[0]: _put(value[place[0]], place[1:], text)} if place else text


def _says_empty(text: str) -> bool:
    return "\n" not in text and bool(re.search(r"(?i)(?:is|has|\W) ?empty\b", text[:200]))


def _numbering(operation: Operation, filled: list[tuple[Shown, str]]) -> dict[str, Json]:
    found = [(one, text, b) for one, text in filled if (b := reading.numbered_block(text))]
    longest = max((block for *_, block in found), key=lambda block: len(block.lines))
    layout: dict[str, Json] = {"line": longest.template, "last_newline": "dropped"}
    whole = [(text, block) for one, text, block in found if not _is_part(one.request, block)]
    if sum(block.lines[-1] == "" for _, block in whole) * 2 >= max(len(whole), 1):
        layout["last_newline"] = "numbered"
    elif any(text[block.end :] == "\n" for text, block in whole):
        layout["last_newline"] = "kept"
    starts = {one.request["start"] - b.first + 1 for one, _, b in found if one.request.get("start")}
    if starts in ({0}, {1}) and operation.first_line is None:
        layout["first_line"] = starts.pop()
    return layout


def _is_part(request: Request, block: reading.NumberedBlock) -> bool:
    is_full = len(block.lines) >= request.get("limit", math.inf)
    return block.first > 1 or is_full or bool({"end", "range", "tail"} & request.keys())


def _sample(
    operation: Operation,
    one: Shown,
    place: tuple[str, ...],
    text: str,
    layout: dict[str, Json],
    is_framed: bool,
) -> tuple[Case, Sample] | None:
    """Return a reply with `{text}` in place of the file's text, and the case that it is for."""
    request, values = one.request, values_of(one.tree, one.request)
    start, end = 0, len(text)
    if layout and text:
        if (block := reading.numbered_block(text)) is None:
            return ("empty", Sample(one.reply, values)) if _says_empty(text) else None
        is_part, start, end = _is_part(request, block), block.start, block.end
        end += not is_part and layout["last_newline"] == "kept" and text[end:] == "\n"
        last = block.first + len(block.lines) - 1
        own = "\n".join(block.lines) + "\n" * (layout["last_newline"] != "numbered")
        values |= ({} if is_part else sizes_of(own)) | {"first": block.first, "last": last}
    else:
        if is_framed:
            start, end = _frame_of(text, request["path"])
        count = len(lines_of(text[start:end]))
        is_part = count >= request.get("limit", math.inf) or request.get("start", 0) > 1
        is_part |= bool({"end", "range", "tail"} & request.keys())
        if "tail" in request:
            return None
        end -= is_part and text[start:end].endswith("\n")
        if said := LINE_RANGE.search(text[:start] + text[end:]):
            is_part = said["first"] != "1" or said["last"] != (said["lines"] or said["last"])
            values |= {name: int(one) for name, one in said.groupdict().items() if one}
        values = ({"count": count} if is_part else sizes_of(text[start:end])) | values
    reply = _put(one.reply, place, f"{text[:start]}{{text}}{text[end:]}")
    return "part" if is_part else "ok", Sample(
        reply, values | {"text": "{text}"}, [text[start:end]]
    )


def _frame_of(text: str, path: str) -> tuple[int, int]:
    """Return where a file's text starts and ends, inside a heading, a fence or tags."""
    is_markdown = path.endswith((".md", ".mdx")) and path not in text.partition("\n")[0]
    if not is_markdown and (match := _FENCED.fullmatch(text) or _TAGGED.fullmatch(text)):
        start, end = match.span(match.lastindex or 0)
        return start, end - text[start:end].endswith("\n\n")
    first, _, rest = text.partition("\n")
    if len(first) < 200 + len(path) and LINE_RANGE.search(first):
        return len(text) - len(rest), len(text)
    before, _, last = text.rpartition("\n")
    end = len(before) if len(last) < 200 and LINE_RANGE.search(last) else len(text)
    match = _HEADED.match(text)
    return match.end() if match and path in match[1] else 0, end


def _read_many_layouts(operation: Operation, shown: list[Shown]) -> Iterator[Operation]:
    if not shown:
        yield operation
        return
    paths, reply = shown[0].request["paths"], shown[0].reply
    place = (
        tuple(reply) if isinstance(reply, dict) and len(reply) == 1 and [*reply] != paths else ()
    )
    body, frame = _at(reply, place), _put(reply, place, "{entries}")
    forms: list[tuple[Json, str]] = []
    if isinstance(body, dict):
        forms = [("{text}", "\n")]
    elif isinstance(body, list) and body and (inner := next(reading.places_of_text(body[0]), ())):
        sample = Sample(_put(body[0], inner, "{text}"), {"path": paths[0], "text": "{text}"})
        forms = [(learn_template([sample]), "\n")]
    elif isinstance(body, str) and paths and paths[0] in (first := body.partition("\n")[0]):
        head = learn_template([Sample(first, {"path": paths[0]})])
        forms = [(f"{head}\n{{text}}{tail}", gap) for gap, tail in product(_SEPARATORS, _TAILS)]

    def neatness(layout: Operation) -> int:
        """Count the texts that end in one newline, as files do."""
        own = (reading.texts_in(layout, s.request["paths"], _at(s.reply, place)) for s in shown)
        texts = [text for found in own for text in found or () if isinstance(text, str)]
        return sum(1 + 2 * bool(re.search(r"(?<!\n)(?<!\n---)\n\Z", text)) for text in texts)

    layouts = [
        operation.model_copy(update={"file": form, "separator": gap, "replies": {"ok": frame}})
        for form, gap in forms
    ]
    if layouts and neatness(best := max(layouts, key=neatness)):
        yield best


# Listings and searches


@dataclass
class _Listed:
    shown: Shown
    listing: Listing
    folder: str
    keys: list[str]


def _listing_layout(
    usage: Usage, operation: Operation, shown: list[Shown]
) -> dict[str, Json] | None:
    is_grep = operation.does == "grep"
    parsed = [(one, found) for one in shown if (found := listing_in(one.reply, is_grep))]
    if len(parsed) < 0.8 * len(shown):
        return None
    fitting = [finding.styles_of(one.tree, listing, one.request) for one, listing in parsed]
    styles: list[PathStyle] = [
        style
        for style in get_args(PathStyle)
        if sum(style in own for own in fitting) >= 0.9 * len(fitting)
    ]
    if not styles:
        return None
    if not any(listing.entries for _, listing in parsed):
        is_full = operation.does != "list" and usage.says("(?:full|absolute) paths")
        styles = ["absolute"] if is_full else ["from_folder"]
    if not any(one.tree.root for one in shown) and styles[1:]:
        styles = [style for style in styles if style != "absolute"]
    listed = []
    for one, listing in parsed:
        folder = one.tree.key(one.request.get("path") or ".", "")
        listed.append(
            _Listed(one, listing, folder, finding.keys_of(one.tree, listing, folder, styles[0]))
        )
    names = [relative(key, one.folder) for one in listed for key in one.keys]
    layout = _entry_layout(operation, listed) | {"paths": styles, "replies": _frames(listed)}
    if any(part[:1] == "." for name in names for part in name.split("/")):
        layout["shows_hidden"] = True
    elif any("excluding hidden" in str(one.listing.frame) for one in listed):
        layout["shows_hidden"] = False
    layout["shows_itself"] = operation.does == "list" and "" in names
    is_nested = "indent" in layout or has(layout.get("folder"), "entries")
    layout["order"] = [order for order in _orders(listed) if order != "line" or not is_nested]
    if operation.does == "list":
        layout |= _reach(usage, operation, listed, layout)
    else:
        layout["shows_folders"] = "folder" in layout or usage.says("files and (?:dir|folder)")
        layout["matches"] = _matchings(usage, operation, listed)
        if not layout["matches"]:
            return None
    return layout


def _frames(listed: list[_Listed]) -> dict[Case, Json]:
    samples: dict[Case, list[Sample]] = {}
    for one in listed:
        values = values_of(one.shown.tree, one.shown.request) | {"count": len(one.keys)}
        values |= {name: f"{{{name}}}" for name in ("entries", "files", "folders", "json")}
        is_worded = not any(has(one.listing.frame, name) for name in ("entries", "files", "json"))
        if not one.listing.is_cut:
            own = samples.setdefault("empty" if is_worded else "ok", [])
            own.append(Sample(one.listing.frame, values))
    return {case: learn_template(own) for case, own in samples.items()}


def _kind(one: _Listed, key: str, entry: Entry) -> str:
    return one.shown.tree.node(key).kind if entry.kind == "present" else entry.kind


def _entry_layout(operation: Operation, listed: list[_Listed]) -> dict[str, Json]:
    samples: dict[str, list[Sample]] = {}
    marks = any(entry.kind == "folder" for one in listed for entry in one.listing.entries)
    layout: dict[str, Json] = {}
    for one in listed:
        is_text = isinstance(one.shown.reply, str) or not any(
            isinstance(item, list) for item in _containers(one.shown.reply)
        )
        is_text &= not has(one.listing.frame, "json")
        if one.keys or not is_text:
            layout["separator"] = one.listing.separator if is_text else ""
        layout |= {"indent": one.listing.indent} if one.listing.indent else {}
        layout |= {"file": one.listing.heading} if one.listing.heading else {}
        for key, entry in zip(one.keys, one.listing.entries, strict=True):
            own = {name: f"{{{name}}}" for name in ("name", "entries", "number", "line")}
            values = own | {"base": posixpath.basename(key)}
            kind = entry.kind if marks else _kind(one, key, entry)
            role = "line" if entry.line is not None else "folder" if kind == "folder" else "file"
            if key != one.folder or role != "folder":
                samples.setdefault(role, []).append(Sample(entry.shape, values))
    layout |= {role: learn_template(own[:200]) for role, own in samples.items()}
    if "line" in layout:
        layout["line"] = _with_indentation(layout["line"], listed)
    return layout


def _containers(value: Json) -> Iterator[Json]:
    yield value
    for item in value.values() if isinstance(value, dict) else ():
        yield from _containers(item)


def _with_indentation(template: Json, listed: list[_Listed]) -> Json:
    """Return the template of a matching line, with `{match}` unless it is seen to keep blanks."""
    lines = [entry.line for one in listed for entry in one.listing.entries if entry.line]
    gap = " " * (isinstance(template, str) and all(line[0] == " " for line in lines))
    gap *= any(line[1:2] != " " for line in lines)
    name = "line" if any(line[len(gap) :][:1].isspace() for line in lines) else "match"
    for one in listed:
        for key, entry in zip(one.keys, one.listing.entries, strict=True):
            real = dict(enumerate(lines_of(one.shown.tree.node(key).text or ""), 1))
            line = real.get(entry.number or 0, "")
            if name == "match" and line != line.strip() == (entry.line or "").strip():
                name = "stripped"
    if isinstance(template, dict):
        return {key: f"{{{name}}}" if item == "{line}" else item for key, item in template.items()}
    return template.replace("{line}", f"{gap}{{{name}}}")


def _orders(listed: list[_Listed]) -> list[Order]:
    orders: list[Order] = list(get_args(Order))
    orderings = 1
    for one in {tuple(one.keys): one for one in listed}.values():
        pairs = dict(zip(one.keys, one.listing.entries, strict=True))
        rows = [
            (
                key,
                _kind(one, key, entry) == "folder",
                str(entry.shape).replace("{name}", entry.name),
            )
            for key, entry in pairs.items()
        ]
        # Separate lists of files and of folders say nothing of how the two would be mixed.
        parts = [[r for r in rows if r[1] is f] for f in (True, False)]
        for part in parts if has(one.listing.frame, "files") else [rows]:
            orderings *= math.factorial(min(len(part), 5))
            orders = [
                order
                for order in orders
                if part == sorted(part, key=lambda row: finding.sort_key(order, *row))
            ]
    return orders if orderings >= _MIN_ORDERINGS else []


def _reach(
    usage: Usage, operation: Operation, listed: list[_Listed], layout: dict[str, Json]
) -> dict[str, Json]:
    """Return how deep a listing goes, and whether it shows folders."""
    plain = [one for one in listed if not one.shown.request.keys() & {"recursive", "depth"}]
    is_deep = any("/" in relative(key, one.folder) for one in plain for key in one.keys)
    is_deep |= has(layout.get("folder"), "entries")
    if "folder" not in layout and "recursive" not in operation.arguments:
        is_deep |= usage.says(r"(?<!non-)(?<!not )recursive|\btree\b")
    if not is_deep:
        return {}
    said = " ".join([*(str(one.listing.frame) for one in plain), usage.description])
    levels = re.search(r"(\d) levels", said)
    is_nested = any("/" in relative(key, one.folder) for one in listed for key in one.keys)
    shows_folders = "folder" in layout or not is_nested
    return {"depth": int(levels[1]) if levels else 0, "shows_folders": shows_folders}


def _matchings(usage: Usage, operation: Operation, listed: list[_Listed]) -> list[Matching]:
    """Return the ways of matching that explain what was found, the likeliest first."""
    is_about_texts = usage.says(
        r"grep|regex|regular exp|file contents|(?:in|inside) (?:the )?files"
    )
    is_about_texts |= bool(re.search("grep|content|text|code", usage.tool.lower()))
    hits = [(one, entry) for one in listed for entry in one.listing.entries]
    if operation.does == "grep":
        lines = [(one.shown.request, entry.line) for one, entry in hits if entry.line is not None]
        if not lines and not is_about_texts:
            return []
        ways: list[Matching] = ["regex", "text"]
        if usage.says(r"literal|not (?:a )?regex|plain text|substring"):
            ways = ["text"]
        elif usage.says("regex|regular exp"):
            ways = ["regex"]
        return [
            way
            for way in ways
            if sum(finding.line_matcher(way, r)(line or "") for r, line in lines)
            >= 0.8 * len(lines)
        ]
    if is_about_texts and not hits and "glob" not in usage.tool.lower():
        return []
    found: list[Matching] = ["path", "name", "part"]
    for one in listed:
        pattern = one.shown.request["pattern"].removeprefix("./")
        paths = [relative(key, one.folder) for key in one.keys if not pattern.startswith("/")]
        found = [way for way in found if all(finding.matches_name(way, pattern, p) for p in paths)]
    is_glob = "path" in found and (usage.says(r"\*\*") or "glob" in usage.tool.lower())
    return ["path"] if is_glob else found
