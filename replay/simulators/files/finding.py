"""The operations that find files: listing a folder, matching names, and searching texts."""

import errno
import json
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import groupby, product
from typing import get_args

from afterrun.model.values import Json, dump_json
from afterrun.replay.simulators.files.listings import Entry, Listing, listing_in
from afterrun.replay.simulators.files.results import Result, sizes_of
from afterrun.replay.simulators.files.settings import (
    Matching,
    Operation,
    Order,
    PathStyle,
    Request,
)
from afterrun.replay.simulators.files.texts import lines_of
from afterrun.replay.simulators.files.tree import (
    Kind,
    Listed,
    NotKnown,
    Tree,
    failure,
    is_within,
    join,
    parents_of,
    relative,
)
from afterrun.replay.simulators.files.wording import Guess, fill, has
from afterrun.replay.simulators.records.gaps import Gap

_MAX_PATTERN = 1000
_MAX_ALTERNATIVES = 64
_SEARCH_SECONDS = 2
_SKIPPED = re.compile(r"(?:^|/)(?:node_modules|__pycache__|venv|dist|build|target)(?:/|$)")


def find(tree: Tree, operation: Operation, request: Request) -> Result:
    """Return a listing or a search's result. It is an estimate unless all readings agree."""
    folder = tree.key(request.get("path") or ".", "")
    if len(request.get("pattern", "")) > _MAX_PATTERN:
        raise Gap(f"its pattern is longer than {_MAX_PATTERN} characters")
    usual: Matching = "regex" if operation.does == "grep" else "path"
    orders: list[Order] = operation.order or ["name"]
    results = []
    for matching in operation.matches or [usual]:
        keys, hits = _found(tree, operation, request, folder, matching)
        for order, style in product(orders, operation.paths):
            layout = _Layout(tree, operation, request, folder, style, hits)
            results.append(layout.result(layout.sorted(keys, order)))
        results[0].is_estimate |= len(keys) > 1 and not operation.order
        # Tools that go through folders often pass over some of them.
        names = [relative(key, folder) for key in keys]
        results[0].is_estimate |= any("/" in name and _SKIPPED.search(name) for name in names)
        if operation.shows_hidden is None:
            holders = {folder, *(key for key in keys if _depth(operation, request) != 1)}
            entries = (pair for key in holders for pair in tree.entries(key).items())
            results[0].is_estimate |= any(n[0] == "." and node.exists for n, node in entries)
    results[0].is_estimate |= len({dump_json(one.values["entries"]) for one in results}) > 1
    return results[0]


def _depth(operation: Operation, request: Request) -> int:
    if operation.does != "list":
        return 0
    if "recursive" in operation.arguments and not request.get("recursive"):
        return 1
    return int(request.get("depth", 0 if request.get("recursive") else operation.depth))


def _need(operation: Operation) -> Listed:
    need = Listed.VISIBLE if operation.shows_folders else Listed.FILES
    return need | Listed.HIDDEN if operation.shows_hidden else need


def _found(
    tree: Tree, operation: Operation, request: Request, folder: str, matching: Matching
) -> tuple[list[str], dict[str, list[tuple[int, str]]]]:
    """Return the keys that a request finds, and for a search of texts the lines in each."""
    depth, pattern = _depth(operation, request), request.get("pattern", "")
    if operation.does == "glob" and pattern.startswith(("/", "./")):
        pattern = relative(tree.key(pattern, folder), folder)

    def enters(key: str) -> bool:
        if operation.does == "glob" and matching == "path":
            return matches_path(pattern, relative(key, folder), partly=True)
        return not depth or relative(key, folder).count("/") + 1 < depth

    if operation.does == "grep" and tree.node(folder).kind == "file":
        keys = [folder]
    else:
        keys = list(_walk(tree, folder, _need(operation), enters))
    if operation.does == "glob":
        keys = [key for key in keys if matches_name(matching, pattern, relative(key, folder))]
    if operation.does == "grep" or not operation.shows_folders:
        keys = [key for key in keys if _kind(tree, key) == "file"]
    if operation.does != "grep":
        return [folder] * operation.shows_itself + keys, {}
    if include := request.get("include"):
        how: Matching = "path" if "/" in include else "name"
        keys = [key for key in keys if matches_name(how, include, relative(key, folder))]
    is_hit = line_matcher(matching, request)
    hits = {
        key: [pair for pair in enumerate(lines_of(tree.read(key)), 1) if is_hit(pair[1])]
        for key in keys
    }
    return [key for key in keys if hits[key]], hits


def _walk(tree: Tree, folder: str, need: Listed, enters: Callable[[str], bool]) -> Iterator[str]:
    for name in tree.names(folder, need):
        yield (key := join(folder, name))
        if enters(key) and _kind(tree, key) == "folder":
            yield from _walk(tree, key, need, enters)


def _kind(tree: Tree, key: str) -> Kind:
    """Return what is at a key. A listed name with a suffix is taken for a file."""
    is_file = tree.node(key).kind == "present" and re.search(r"[^/]\.[a-zA-Z]\w{0,5}$", key)
    return "file" if is_file else tree.kind(key)


def matches_name(matching: Matching, pattern: str, path: str) -> bool:
    name = posixpath.basename(path)
    if matching == "part":
        return pattern.lower() in name.lower()
    if matching == "name":
        return any(fnmatchcase(name, one) for one in _alternatives(pattern))
    return matches_path(pattern, path)


def matches_path(pattern: str, path: str, partly: bool = False) -> bool:
    """Return whether a glob matches a path, or with `partly` whether it may match below it."""
    for one in _alternatives(pattern):
        parts = one.split("/")
        places = _past_stars(parts, {0})
        for name in path.split("/"):
            open_ = [at for at in places if at < len(parts)]
            stay = {at for at in open_ if parts[at] == "**"}
            places = _past_stars(
                parts, stay | {at + 1 for at in open_ if fnmatchcase(name, parts[at])}
            )
        if places - {len(parts)} if partly else len(parts) in places:
            return True
    return False


def _past_stars(parts: list[str], places: set[int]) -> set[int]:
    for at, part in enumerate(parts[:-1]):
        if at in places and part == "**":
            places.add(at + 1)
    return places


def _alternatives(pattern: str) -> list[str]:
    """Return the patterns that `{a,b}` stands for."""
    pieces = re.split(r"\{([^{}]*,[^{}]*)\}", pattern)
    found = [""]
    for at, piece in enumerate(pieces):
        found = [
            start + one for start in found for one in (piece.split(",") if at % 2 else [piece])
        ]
        if len(found) > _MAX_ALTERNATIVES:
            raise Gap(f"its pattern has more than {_MAX_ALTERNATIVES} alternatives")
    return found


def line_matcher(matching: Matching, request: Request) -> Callable[[str], bool]:
    import regex

    pattern = regex.escape(request["pattern"]) if matching == "text" else request["pattern"]
    if re.search(r"\{\d*,?\d{3}|\}\)*\{\d", pattern):  # compiling it could fill the memory
        raise Gap("its pattern repeats too much to be searched for")
    try:
        compiled = regex.compile(pattern, regex.IGNORECASE if request.get("ignore_case") else 0)
    except (regex.error, RecursionError):
        raise Gap("its pattern is not a regular expression that can be read") from None
    deadline = time.monotonic() + _SEARCH_SECONDS

    def is_hit(line: str) -> bool:
        try:
            return bool(compiled.search(line, timeout=max(deadline - time.monotonic(), 0.001)))
        except TimeoutError:
            raise Gap(f"its pattern took more than {_SEARCH_SECONDS} seconds") from None

    return is_hit


def spelled(tree: Tree, key: str, folder: str, given: str, style: PathStyle) -> str:
    """Return a found path as a tool writes it."""
    if style == "absolute":
        return tree.absolute(key)
    if style == "as_given":
        return join(given, relative(key, folder))
    return key or "." if style == "from_root" else relative(key, folder) or posixpath.basename(key)


def sort_key(order: Order, path: str, is_folder: bool, line: str) -> Json:
    if order == "line":
        return line
    *above, name = (path.lower() if order.endswith("any_case") else path).split("/")
    is_late = order.startswith("folders_first") and not is_folder
    return [*((False, part) for part in above), (is_late, name)]


class _Layout:
    """Writes found paths as one tool does."""

    def __init__(
        self,
        tree: Tree,
        operation: Operation,
        request: Request,
        folder: str,
        style: PathStyle,
        hits: dict[str, list[tuple[int, str]]],
    ) -> None:
        self._tree, self._operation, self._folder, self._hits = tree, operation, folder, hits
        self._given, self._style = request.get("path") or ".", style
        self._is_nested = has(operation.folder, "entries")
        self._is_estimate = False

    def sorted(self, keys: list[str], order: Order) -> list[str]:
        def place(key: str) -> Json:
            is_folder = self._tree.node(key).kind == "folder"
            return sort_key(order, key, is_folder, str(self._entry(key, [])))

        return sorted(keys, key=place)

    def result(self, keys: list[str]) -> Result:
        operation, frame = self._operation, self._operation.replies.get("ok", "{entries}")
        if self._is_nested:
            entries = self._nested(self._folder, keys)
        elif operation.line is not None or (operation.does == "grep" and operation.file is None):
            entries = [line for key in keys for line in self._lines(key)]
        else:
            entries = [self._indented(key, keys, self._entry(key, [])) for key in keys]
        values: dict[str, Json] = {"entries": entries, "count": len(entries)}
        if operation.line is not None:
            values["count"] = sum(len(self._hits[key]) for key in keys)
        if has(frame, "json"):  # JSON in a string, which may be laid out in any way
            values["json"] = Guess(json.dumps(entries, indent=2, ensure_ascii=False))
        elif has(frame, "files"):
            folders = [self._tree.kind(key) == "folder" for key in keys]
            for name, wanted in (("files", False), ("folders", True)):
                values[name] = [e for e, f in zip(entries, folders, strict=True) if f == wanted]
        elif operation.separator and all(isinstance(entry, str) for entry in entries):
            values["entries"] = operation.separator.join(entries)
        is_empty = not keys and (bool(operation.separator) or "empty" in operation.replies)
        return Result("empty" if is_empty else "ok", values, self._is_estimate)

    def _name(self, key: str) -> str:
        is_inside = self._operation.indent or (self._is_nested and self._style == "from_folder")
        if is_inside and key != self._folder:
            return posixpath.basename(key)
        return spelled(self._tree, key, self._folder, self._given, self._style)

    def _entry(self, key: str, inside: list[Json]) -> Json:
        node, operation = self._tree.node(key), self._operation
        is_folder = node.kind == "folder" or (node.kind == "present" and "." not in key[-6:])
        template = operation.folder if is_folder else operation.file
        self._is_estimate |= template is None
        self._is_estimate |= node.kind == "present" and operation.folder != operation.file
        values = {"name": self._name(key), "base": posixpath.basename(key), "entries": inside}
        usual = "{name}/" if is_folder else "{name}"
        return self._filled(template or operation.file or usual, values | sizes_of(node.text))

    def _filled(self, template: Json, values: dict[str, Json]) -> Json:
        entry, unsure = fill(template, values)
        self._is_estimate |= bool(unsure)
        return entry

    def _nested(self, folder: str, keys: list[str]) -> list[Json]:
        own = [key for key in keys if key != folder and posixpath.dirname(key) == folder]
        return [self._entry(key, self._nested(key, keys)) for key in own]

    def _indented(self, key: str, keys: list[str], entry: Json) -> Json:
        indent = self._operation.indent
        if indent is None or key == self._folder:
            return entry
        path = [key, *(one for one in parents_of(key) if is_within(one, self._folder))][:-1]
        if "─" not in indent:
            return indent * (len(path) - 1 + self._operation.shows_itself) + str(entry)
        last = {posixpath.dirname(one): one for one in keys if one != self._folder}.values()
        lines = "".join("    " if one in last else "│   " for one in reversed(path[1:]))
        return f"{lines}{'└── ' if key in last else '├── '}{entry}"

    def _lines(self, key: str) -> Iterator[Json]:
        template = self._operation.line or "{name}:{number}:{line}"
        self._is_estimate |= self._operation.line is None
        if self._operation.file is not None:
            yield self._entry(key, [])
        for number, line in self._hits[key]:
            match = line if line == line.strip() else Guess(line)
            texts = {"line": line, "stripped": line.strip(), "match": match}
            yield self._filled(template, {"name": self._name(key), "number": number} | texts)


# Real results


def keys_of(tree: Tree, listing: Listing, folder: str, style: PathStyle) -> list[str]:
    """Return the keys of a listing's entries."""
    start = folder if style == "from_folder" else ""
    if style == "from_folder" and tree.node(folder).kind == "file":
        start = posixpath.dirname(folder)
    return [tree.key(entry.name, start) for entry in listing.entries]


def styles_of(
    tree: Tree, listing: Listing, request: Request, among: Sequence[PathStyle] = get_args(PathStyle)
) -> list[PathStyle]:
    """Return the ways of writing a path that give a listing's names."""
    given = request.get("path") or "."
    folder, names = (
        tree.key(given, ""),
        [entry.name.rstrip("/") or "/" for entry in listing.entries],
    )
    styles: list[PathStyle] = []
    for style in among:
        with suppress(NotKnown):
            keys = keys_of(tree, listing, folder, style)
            ours = [spelled(tree, key, folder, given, style).rstrip("/") or "/" for key in keys]
            if ours == names and all(is_within(key, folder) for key in keys):
                styles.append(style)
    # A folder seldom holds nothing but a folder of its own name.
    is_repeated = folder and len(styles) > 1 and any("/" in name for name in names)
    return [style for style in styles if not (is_repeated and style == "from_folder")]


def kind_shown(operation: Operation, entry: Entry) -> Kind:
    """Return what an entry is. Where folders are marked or left out, the others are files."""
    marks_folders = operation.folder not in (None, operation.file)
    is_file = entry.kind == "present" and (marks_folders or not operation.shows_folders)
    return "file" if is_file else entry.kind


def absorb_listing(tree: Tree, operation: Operation, request: Request, reply: Json) -> None:
    """Learn the paths that a result shows. Only a listing also shows what is not there."""
    folder = tree.key(request.get("path") or ".", "")
    if (listing := listing_in(reply, operation.does == "grep")) is None:
        return
    if not (styles := styles_of(tree, listing, request, operation.paths)):
        return
    keys = keys_of(tree, listing, folder, styles[0])
    kinds = {key: kind_shown(operation, e) for key, e in zip(keys, listing.entries, strict=True)}
    for key in keys:
        kinds |= {one: "folder" for one in parents_of(key) if is_within(one, folder)}
    is_all = operation.does == "list" or (request["pattern"] == "**/*" and operation.does == "glob")
    if listing.is_cut or not is_all or len(keys) in (100, 200, 500, 1000):
        for key, kind in kinds.items():
            tree.learn_kind(key, kind)
        return
    if not keys and tree.node(folder).kind == "file":
        raise failure(errno.ENOTDIR, folder)
    depth = _depth(operation, request)
    inside = sorted((key for key in kinds if key != folder), key=posixpath.dirname)
    held = {parent: list(group) for parent, group in groupby(inside, posixpath.dirname)}
    for key in [folder, *sorted(key for key in inside if kinds[key] == "folder")]:
        is_entered = not depth or relative(key, folder).count("/") + 1 < depth
        if key == folder or (is_entered and (key in held or not _SKIPPED.search(key))):
            names = {posixpath.basename(one): kinds[one] for one in held.get(key, ())}
            tree.learn_names(key, names, _need(operation))
