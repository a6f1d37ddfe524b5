"""What the recorded output of a pipeline shows of the files: texts, lines and listings."""

import posixpath
import re
from collections.abc import Callable

from afterrun.replay.simulators.files.shell.patterns import glob_matches
from afterrun.replay.simulators.files.shell.process import Process, options_of
from afterrun.replay.simulators.files.shell.programs.grep import read_search
from afterrun.replay.simulators.files.shell.programs.listing import LS_OPTIONS, Find
from afterrun.replay.simulators.files.shell.programs.sed import printed_range
from afterrun.replay.simulators.files.shell.programs.text import end_options
from afterrun.replay.simulators.files.texts import lines_of
from afterrun.replay.simulators.files.tree import Kind, Listed

_LONG_ENTRY = re.compile(r"([-dl])[-rwxsStT]{9}\S* +\d+ +\S+ +\S+ +(\S+) +\S+ +\S+ +[\d:]+ (.+)")
_NUMBERED = re.compile(r" *(\d+)\t(.*)", re.DOTALL)
_NAME = re.compile(r"[^\s'\"/:\x00-\x1f](?:[^\t/:]*[^\s/:])?")
_END = 10**9


def teach(process: Process, filters: list[list[str]], text: str) -> None:
    """Teach the tree what a program and the filters after it showed by printing `text`."""
    name = process.name
    if name in ("cat", "nl", "head", "sed"):
        _teach_text(process, filters, text)
        return
    lesson = _LISTINGS.get(name)
    is_whole = True
    for words in filters:
        if (span := _span(words)) and not span[2]:
            is_whole &= span[0] == 1 and len(lines_of(text)) < span[1] and words is filters[-1]
        elif words[0] in ("grep", "tail") and not re.search(r" -\w*[cnlLoqHABC]", " ".join(words)):
            is_whole = False
        elif words not in (["sort"], ["cat"]):
            return
    if lesson:
        lesson(process, lines_of(text), is_whole)


def _span(words: list[str]) -> tuple[int, int, list[str]] | None:
    """Return the first and last line that a command passes on, and its files."""
    if words[0] == "sed":
        return printed_range(words[1:])
    if words[0] == "head":
        options = end_options("head", words[1:])
        count = options.get("n", "10")
        is_plain = "c" not in options and re.fullmatch(r"[1-9]\d{0,8}", count)
        return (1, int(count), options.operands) if is_plain else None
    is_whole = words[0] == "cat" and not any(word.startswith("-") for word in words)
    return (1, _END, words[1:]) if is_whole else None


def _teach_text(process: Process, filters: list[list[str]], text: str) -> None:
    words = [process.name, *process.args]
    is_numbered = words[:2] in (["cat", "-n"], ["nl", "-ba"])
    spans = [_span(one) for one in (["cat", *words[2:]] if is_numbered else words, *filters)]
    first, last, paths = 1, _END, list[str]()
    for span in spans:
        if span is None or len(span[2]) != (not paths):
            return
        first, last = first + span[0] - 1, min(last, first + span[1] - 1)
        paths += span[2]
    lines = lines_of(text)
    if is_numbered:
        numbered = [found for line in lines if (found := _NUMBERED.fullmatch(line))]
        if [int(found[1]) for found in numbered] != list(range(first, first + len(lines))):
            return
        lines = [found[2] for found in numbered]
        text = "\n".join(lines) + "\n" * text.endswith("\n")
    if not process.succeeded and not text:
        return
    key = process.key(paths[0])
    is_to_end = len(lines) <= last - first
    known = process.tree.node(key).lines
    if is_to_end and (first == 1 or (text and all(at in known for at in range(1, first)))):
        process.tree.learn_text(key, "".join(f"{known[at]}\n" for at in range(1, first)) + text)
    else:
        process.tree.learn_lines(key, dict(enumerate(lines, first)))


def _teach_ls(process: Process, lines: list[str], is_whole: bool) -> None:
    options = options_of(process, LS_OPTIONS)
    paths = options.operands or ["."]
    if paths[1:] or "d" in options or not (process.succeeded or lines):
        return
    if "R" not in options:
        sections = [(paths[0], lines)]
    elif is_whole and lines[:1] == [f"{paths[0]}:"]:
        blocks = (block.split("\n") for block in "\n".join(lines).split("\n\n"))
        sections = [(block[0].removesuffix(":"), block[1:]) for block in blocks]
    else:
        return
    for path, entries in sections:
        names: dict[str, Kind] = {}
        empty: list[str] = []
        for line in entries:
            kind: Kind = "file" if options.last_of("p", "F") else "present"
            if "l" in options and re.fullmatch(r"total [\d.,]+\w?", line):
                continue
            if "l" in options:
                if not (found := _LONG_ENTRY.fullmatch(line)):
                    return
                kinds: dict[str, Kind] = {"d": "folder", "-": "file", "l": "present"}
                kind, line = kinds[found[1]], found[3].partition(" -> ")[0]
                empty += [line] if (kind, found[2]) == ("file", "0") else []
            if "F" in options and line.endswith(("*", "@")):
                kind, line = "present" if line.endswith("@") else kind, line[:-1]
            if line == path and len(entries) == 1 and path != ".":  # a file lists as itself
                process.tree.learn_kind(process.key(path), "present" if kind == "folder" else kind)
                return
            if not _NAME.fullmatch(line.removesuffix("/")) or "  " in line:
                return
            if line.removesuffix("/") not in (".", ".."):
                names[line.removesuffix("/")] = "folder" if line.endswith("/") else kind
        listed = Listed.ALL if options.last_of("a", "A") else Listed.VISIBLE
        process.tree.learn_names(process.key(path), names, listed if is_whole else Listed.NOTHING)
        for name in names.keys() & empty:
            process.tree.learn_text(process.key(posixpath.join(path, name)), "")


def _teach_find(process: Process, lines: list[str], is_whole: bool) -> None:
    find = Find(process)
    used = set(find.used) - {"-print", "-maxdepth"}
    if used & {"-exec", "-delete", "-print0"} or not all(
        any(_is_below(line, start) for start in find.starts) for line in lines
    ):
        return
    is_typed = not used & {"-o", "("} and not any(
        find.used[at] == "!" and word.startswith("-type") for at, word in enumerate(find.used[1:])
    )
    kind: Kind = "file" if "-type f" in used else "folder" if "-type d" in used else "present"
    _teach_paths(process, lines, kind if is_typed else "present")
    # Leaving out hidden paths, as agents often do, still shows all the others.
    words = " ".join(process.args)
    skipped = re.findall(r"(?:-not|!) -path (\*/\.\*|[*.]/\.[\w-]+/?\*)(?= |$)", words)
    if find.used.count("!") == find.used.count("-path") == len(skipped):
        used -= {"!", "-path"}
    if not is_whole or used - {"-type f"} or not process.succeeded:
        return
    listed = Listed.FILES if used else Listed.VISIBLE
    if used and "-maxdepth" in find.used:
        return  # a folder that it did not enter is not shown
    for start in find.starts:
        if not any(glob_matches(glob, f"{start}/x") for glob in skipped):
            _teach_folders(process, start, lines, listed if skipped else listed | Listed.HIDDEN)


def _is_below(path: str, start: str) -> bool:
    return path == start or path.startswith(f"{start.rstrip('/')}/")


def _teach_paths(process: Process, paths: list[str], kind: Kind) -> None:
    for path in paths:
        process.host.budget.step()
        process.tree.learn_kind(process.key(path), kind)


def _teach_folders(process: Process, start: str, paths: list[str], listed: Listed) -> None:
    """Note that these are all the paths in the folders that they lie in, up to `start`."""
    folders: dict[str, dict[str, Kind]] = {}
    for path in (path for path in paths if _is_below(path, start) and path != start):
        folder = start
        for name in path[len(start) :].strip("/").split("/"):
            folders.setdefault(folder, {})[name] = "present"
            folder = posixpath.join(folder, name)
    for folder, names in folders.items():
        if Listed.HIDDEN in listed or "/." not in folder[len(start) :]:
            process.tree.learn_names(process.key(folder), names, listed)


def _teach_search(process: Process, lines: list[str], is_whole: bool) -> None:
    search = read_search(process.name, process.args)
    options, paths = search.options, search.paths
    if options.last_of("l", "L", "files"):
        _teach_paths(process, [line for line in lines if _is_searched(line, paths)], "file")
        return
    if options.last_of("c", "o", "q") or "-" in paths or not (paths or search.is_recursive):
        return
    is_numbered = options.last_of("n", "N") == "n"
    kinds = [process.kind(path, is_needed=False) for path in paths]
    if search.is_recursive and len(paths) == 1 and kinds[0] in ("unseen", "present"):
        kinds = ["folder" if all(_is_searched(line, paths) for line in lines) else "file"]
    has_names = search.shows_names(not paths or "folder" in kinds)
    if not has_names and (len(paths) != 1 or kinds == ["folder"]):
        return
    form = re.compile(("([^:]+):" if has_names else "()") + (r"(\d+):" if is_numbered else "()"))
    shown: dict[str, dict[int, str]] = {}
    for line in lines:
        found = form.match(line)
        path = (found[1] or paths[0]) if found else ""
        # A line of context may look like a match in a file whose name has the line's start in it.
        is_context = options.last_of("A", "B", "C") and re.search(r"-\d+-|\.\w+-", path)
        if found and _is_searched(path, paths) and not is_context:
            own = shown.setdefault(path, {})
            own |= {int(found[2]): line[found.end() :]} if is_numbered else {}
    for path, numbered in shown.items():
        process.tree.learn_lines(process.key(path), numbered)


def _is_searched(path: str, paths: list[str]) -> bool:
    return any(_is_below(path, start) for start in paths) if paths else " " not in path


_LISTINGS: dict[str, Callable[[Process, list[str], bool], None]] = {
    "ls": _teach_ls,
    "find": _teach_find,
    **dict.fromkeys(("grep", "egrep", "fgrep", "rg"), _teach_search),
}
