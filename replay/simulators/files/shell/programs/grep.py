"""grep and rg. A search that passes over unread files or unlisted folders is a guess."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from afterrun.replay.simulators.files.shell.patterns import (
    MAX_MATCH_SECONDS,
    Syntax,
    compiled,
    glob_matches,
    translate,
)
from afterrun.replay.simulators.files.shell.process import Options, Process, number, read_options
from afterrun.replay.simulators.files.shell.script import Unsupported
from afterrun.replay.simulators.files.texts import lines_of
from afterrun.replay.simulators.files.tree import Listed, NotKnown, join, parents_of

if TYPE_CHECKING:
    from regex import Pattern

_SHARED = (
    "e|regexp= F|fixed-strings i|ignore-case w|word-regexp x|line-regexp v|invert-match "
    "n|line-number l|files-with-matches c|count o|only-matching q|quiet H|with-filename "
    "m|max-count= A|after-context= B|before-context= C|context= "
)
_GREP = _SHARED + (
    "E|extended-regexp P|perl-regexp r|R|recursive h|no-filename L|files-without-match "
    "s|no-messages I include= exclude= exclude-dir= color?"
)
_RG = _SHARED + (
    "S|smart-case N|no-line-number no-filename|I g|glob= t|type= files hidden no-heading "
    "no-ignore color="
)
_TYPES = {
    "py": "*.py *.pyi",
    "js": "*.js *.jsx *.mjs *.cjs *.vue",
    "ts": "*.ts *.tsx *.mts *.cts",
    "md": "*.md *.markdown *.mdx",
    "yaml": "*.yaml *.yml",
    "go": "*.go",
    "rust": "*.rs",
}


@dataclass
class Search:
    """A search as its arguments describe it."""

    options: Options
    pattern: "Pattern[str]"
    paths: list[str]
    is_rg: bool

    @property
    def is_recursive(self) -> bool:
        return self.is_rg or "r" in self.options

    def shows_names(self, has_folder: bool) -> bool:
        chosen = self.options.last_of("H", "h", "no-filename")
        return chosen == "H" if chosen else has_folder or len(self.paths) > 1


def read_search(name: str, args: list[str]) -> Search:
    is_rg = name == "rg"
    args = {"egrep": ["-E"], "fgrep": ["-F"]}.get(name, []) + args
    options = read_options(name, args, _RG if is_rg else _GREP)
    paths = options.operands
    patterns = options.all("e") or [""] * ("files" in options)
    patterns, paths = (patterns, paths) if patterns else (paths[:1], paths[1:])
    kinds: dict[str, Syntax] = {"E": "extended", "F": "fixed", "P": "perl"}
    syntaxes = [syntax for flag, syntax in kinds.items() if flag in options]
    modes = [flag for flag in "lLcoq" if flag in options]
    is_odd = syntaxes[1:] or modes[1:] or options.get("color", "never") not in ("never", "auto", "")
    if not patterns or is_odd or (is_rg and any("\n" in p or "\\n" in p for p in patterns)):
        raise Unsupported(f"this use of {name} is not implemented")
    default: Syntax = "perl" if is_rg else "basic"
    syntax = syntaxes[0] if syntaxes else default
    sources = [translate(line, syntax) for pattern in patterns for line in pattern.split("\n")]
    source = "|".join(sources)
    if (sources[1:] and re.search(r"\\\d", source)) or (
        is_rg and syntax == "perl" and re.search(r"\(\?[=!<]|\\[\dK]|(?<!\\)\{(?!\d)", source)
    ):
        raise Unsupported("its regular expression is not understood")
    if "x" in options:
        source = rf"^(?:{source})\Z"
    elif "w" in options:
        source = rf"(?<!\w)(?:{source})(?!\w)"
    is_smart = options.last_of("i", "S") == "S"
    has_capitals = any(map(str.isupper, re.sub(r"\\.", "", "".join(patterns))))
    ignore_case = not has_capitals if is_smart else "i" in options
    longest = "o" in options and not is_rg and syntax != "perl"
    return Search(options, compiled(source, ignore_case, longest), paths, is_rg)


def grep(process: Process) -> None:
    search = read_search(process.name, process.args)
    options, paths = search.options, search.paths
    reads_input = process.stdin is not None and "files" not in options
    if not paths:
        paths = ["-" if not search.is_recursive or (search.is_rg and reads_input) else ""]
    printer, has_failed = _Printer(process, search), False
    for path in paths:
        kind = "file" if path in ("-", "/dev/null") else process.kind(path or ".")
        if kind in ("present", "unseen") and search.is_recursive:
            raise NotKnown(process.key(path), "path")
        if kind == "absent" or (kind == "folder" and not search.is_recursive):
            if kind == "folder" and options.last_of("c", "L"):
                raise Unsupported("counting in a folder is not implemented")
            has_failed = True
            process.is_estimate |= search.is_rg
            if "s" not in options:
                process.fail(f"{path}: {process.missing(path)}")
        elif path.endswith("//"):
            raise Unsupported(f"the path {path} is not implemented")
        elif kind == "folder":
            before = printer.files_printed
            for found in _files_below(process, path, search):
                printer.search(found, search.shows_names(True), is_named=False)
            process.is_unordered |= printer.files_printed > before + 1
        elif search.is_rg or path == "-" or _is_included(posixpath.basename(path), options):
            printer.search(path, search.shows_names(False), is_named=len(paths) == 1)
        if printer.has_match and "q" in options:
            process.status = 0
            return
    # rg searches its files at the same time.
    process.is_unordered |= search.is_rg and printer.files_printed > 1
    if process.doubt and not printer.has_match and "v" not in options and paths != ["-"]:
        raise process.doubt  # finding nothing in what is known would pass for "not found"
    if search.is_rg and not printer.files_searched and not has_failed:
        raise Unsupported("rg has no file to search")
    process.status = 2 if has_failed else int(not printer.has_match)


def _is_included(name: str, options: Options) -> bool:
    """The last pattern that matches decides. With none, the first option's opposite does."""
    rules = [(kind, glob) for kind, glob in options.given if kind in ("include", "exclude")]
    matching = [kind for kind, glob in rules if glob_matches(glob, name)]
    return matching[-1] == "include" if matching else not rules or rules[0][0] == "exclude"


def _files_below(process: Process, path: str, search: Search) -> Iterator[str]:
    options = search.options

    def is_wanted(name: str, is_folder: bool) -> bool:
        if search.is_rg:
            return _rg_wants(name, is_folder, options)
        if is_folder:
            return not any(glob_matches(g.rstrip("/"), name) for g in options.all("exclude-dir"))
        return _is_included(name, options)

    if not search.is_rg and path and not is_wanted(posixpath.basename(path.rstrip("/")), True):
        raise Unsupported("grep on a folder that it excludes is not implemented")
    need = Listed.FILES | Listed.HIDDEN
    if search.is_rg:
        need = need if options.last_of("hidden", "g", "t") else Listed.FILES
        key = process.key(path or ".")
        for folder in () if "no-ignore" in options else (key, *parents_of(key)):
            if any(process.tree.node(join(folder, n)).exists for n in (".gitignore", ".ignore")):
                process.guess(Unsupported("the ignore files of rg are not implemented"))
    for name in process.children(path or ".", need):
        child = posixpath.join(path, name)
        kind = process.kind(child, is_needed=False)
        if kind == "present":
            process.guess(NotKnown(process.key(child), "path"))
        elif is_wanted(name, kind == "folder"):
            yield from _files_below(process, child, search) if kind == "folder" else [child]


def _rg_wants(name: str, is_folder: bool, options: Options) -> bool:
    globs = [glob.replace("**/", "", 1) for glob in options.all("g")]
    if any(re.search(r"[/{]", glob) for glob in globs) or {*options.all("t")} - _TYPES.keys():
        raise Unsupported("this choice of files is not implemented for rg")
    if matching := [glob for glob in globs if glob_matches(glob.removeprefix("!"), name)]:
        return not matching[-1].startswith("!")
    typed = [glob for kind in options.all("t") for glob in _TYPES[kind].split()]
    is_typed = not typed or any(glob_matches(glob, name) for glob in typed)
    if name[0] == "." and "hidden" not in options and (is_folder or not typed):
        return False
    return is_folder or (is_typed and all(glob.startswith("!") for glob in globs))


class _Printer:
    """Searches one file after another, and prints what the options ask for."""

    def __init__(self, process: Process, search: Search) -> None:
        self._process, self._search, self._options = process, search, search.options
        self.has_match = False
        self.files_searched = self.files_printed = 0
        around = self._options.get("C", "0")
        self._before, self._after = (number(self._options.get(side, around)) for side in "BA")
        self._limit = number(self._options.get("m")) if "m" in self._options else None
        self._has_context = bool(self._options.last_of("A", "B", "C"))
        is_only = "o" in self._options and (self._has_context or "v" in self._options)
        is_limited = self._limit is not None and (self._limit < 1 or self._has_context)
        is_empty = self._has_context and not self._before and not self._after
        if is_only or is_limited or is_empty or min(self._before, self._after) < 0:
            raise Unsupported(f"this use of {process.name} is not implemented")

    def search(self, path: str, with_name: bool, is_named: bool) -> None:
        process, options = self._process, self._options
        self.files_searched += 1
        if "files" in options:
            self.has_match = True
            self._print([path])
            return
        lines = self._lines(path, is_named)
        process.host.budget.step(len(lines) // 10)
        find, wanted = self._search.pattern.search, "v" not in options
        hits = []
        for at, line in lines.items():
            if bool(find(line, timeout=MAX_MATCH_SECONDS)) == wanted:
                hits.append(at)
            process.host.budget.step(0)
        hits = hits[: self._limit]
        self.has_match |= bool(hits)
        name = path if path != "-" else "<stdin>" if self._search.is_rg else "(standard input)"
        if path == "-" and options.last_of("n", "m", "A", "B", "C"):
            process.needs_order()
        if mode := options.last_of("l", "L", "q"):
            self._print([name] if mode == ("l" if hits else "L") else [])
        elif "c" in options:
            process.is_unordered &= path != "-"
            if hits or not self._search.is_rg:
                self._print([f"{name}:" * with_name + str(len(hits))])
        else:
            self._print(list(self._shown(lines, hits, name if with_name else None)))

    def _lines(self, path: str, is_named: bool) -> dict[int, str]:
        process = self._process
        if path not in ("-", "/dev/null") and process.key(path) == process.stdout.file:
            raise Unsupported(f"{process.name} searches the file that it writes")
        try:
            return dict(enumerate(lines_of(process.read(path)), 1))
        except NotKnown as doubt:
            node = process.tree.node(process.key(path))
            if is_named and not node.lines:
                raise
            process.guess(doubt)
            return dict(sorted(node.lines.items()))

    def _shown(self, lines: dict[int, str], hits: list[int], name: str | None) -> Iterator[str]:
        is_numbered = self._options.last_of("n", "N") == "n"
        last, matched, upcoming = None, set(hits), iter(hits)
        previous, following = None, next(upcoming, None)
        for at, line in lines.items():
            if at == following:
                previous, following = at, next(upcoming, None)
            is_after = previous is not None and at - previous <= self._after
            if not is_after and (following is None or following - at > self._before):
                continue
            if self._has_context and last != at - 1 and (last or self.files_printed):
                yield "--"
            last, mark = at, ":" if at in matched else "-"
            label = f"{name}{mark}" * (name is not None) + f"{at}{mark}" * is_numbered
            self._process.host.budget.produce(len(label))
            if "o" not in self._options:
                yield label + line
                continue
            for found in self._search.pattern.finditer(line, timeout=MAX_MATCH_SECONDS):
                if not found[0] and self._search.is_rg:
                    raise Unsupported("rg -o with an empty match is not implemented")
                self._process.host.budget.produce(len(label))
                yield from [label + found[0]] if found[0] else []

    def _print(self, lines: list[str]) -> None:
        self.files_printed += bool(lines)
        self._process.write_lines(lines)
