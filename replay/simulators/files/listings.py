"""Takes real listings and search results apart, whatever their layout."""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache

from afterrun.model.naming import words
from afterrun.model.result_texts import FOUND_NONE
from afterrun.model.values import Json, decoded
from afterrun.replay.simulators.files.tree import MAX_PATH, Kind

_ENTRY = re.compile(
    r"(?P<indent>(?:[│| ]   |[├└|`][─-]{2} | )*)"
    r"(?P<before>(?:[-*•] )?(?:\[\w+\] +|<DIR> +|(?i:dir|directory|folder|file|[df]):? +"
    r"|[^\x00-\x7f\w]{1,2} )?)"
    r"(?P<name>[^\s:].*?)(?P<after>/?(?: +[(\[][^()\[\]]*[)\]]|\t.*|  .*| - .*)?)"
)
_HIT = re.compile(r"(?P<name>[^\s:]+)(?P<a>: ?| \(?line )(?P<number>\d+)(?P<b>\)?:)(?P<line>.*)")
_UNNUMBERED_HIT = re.compile(r"(?P<name>[^\s:]*[./][^\s:]*):(?P<line>.+)")
_GROUPED_HIT = re.compile(r"(?P<a> +(?:Line )?)(?P<number>\d+)(?P<b>:)(?P<line>.*)")
_FOLDER = re.compile(r"\b(?:dir|directory|folder|d|tree)\b|📁|📂|^/", re.IGNORECASE)
_FILE = re.compile(r"\b(?:file|f|blob|bytes)\b|📄|\d ?[KM]?B\b", re.IGNORECASE)
_EMPTY = re.compile(r"\W*(?:empty|none)\W*$|.*\b(?:is empty|empty (?:dir|folder))|\W*no files")
_CUT_SHORT = re.compile(
    r"truncated|\bmore (?:files|entries|results|items|matches)|showing|^\.\.\.$"
)
_NAME_KEYS = ("path", "file_path", "filepath", "relative_path", "file", "filename", "name")
_MAX_NESTING = 40


@dataclass
class Entry:
    """A file, a folder or a matching line, as one result showed it."""

    name: str
    kind: Kind
    shape: Json
    """How it was shown, with `{name}` for its name."""
    number: int | None = None
    line: str | None = None


@dataclass
class Listing:
    frame: Json
    """The result, with `{entries}` in place of its entries."""
    entries: list[Entry] = field(default_factory=list)
    separator: str = "\n"
    indent: str | None = None
    heading: str | None = None
    """The line that names a file above its matching lines."""
    is_cut: bool = False


def is_like_a_path(text: Json) -> bool:
    """Return whether a value could name a file, and is not a sentence, a URL or code."""
    return (
        isinstance(text, str)
        and 0 < len(text) <= MAX_PATH
        and text.count(" ") <= 3
        and not re.search(r"""[\n\t\0\\<>|"?*:;={}]|^\s|\s$|\w[.!]$""", text)
    )


def listing_in(reply: Json, is_grep: bool = False) -> Listing | None:
    """Return the entries of a result, or None if it is not a list of paths."""
    if isinstance(reply, str) and isinstance(value := decoded(reply), list):
        found = listing_in(value, is_grep)
        return found and replace(found, frame="{json}")
    if isinstance(reply, str):
        return _in_text(reply, is_grep)
    if isinstance(reply, list):
        entries = _in_items(reply, is_grep, 0)
        return None if entries is None else Listing("{entries}", entries)
    if not isinstance(reply, dict):
        return None
    is_cut = any(v is True and re.search("trunc|more", key, re.I) for key, v in reply.items())
    lists = [key for key, item in reply.items() if isinstance(item, list)]
    if len(lists) == 2 and any(_FOLDER.search(key[:3]) or "folder" in key for key in lists):
        found = Listing(dict(reply), is_cut=is_cut)
        for key in lists:
            kind: Kind = "file" if "file" in key.lower() else "folder"
            if (entries := _in_items(reply[key], False, 0)) is None:
                return None
            found.entries += [Entry(entry.name, kind, entry.shape) for entry in entries]
            found.frame[key] = f"{{{kind}s}}"
        return found
    texts = [key for key, item in reply.items() if isinstance(item, str) and "\n" in item]
    keys = lists or texts or ([*reply] if len(reply) == 1 else [])
    inner = listing_in(reply[keys[0]], is_grep) if len(keys) == 1 else None
    if inner is None:
        return None
    return replace(inner, frame=reply | {keys[0]: inner.frame}, is_cut=inner.is_cut or is_cut)


def _in_items(items: list[Json], is_grep: bool, depth: int) -> list[Entry] | None:
    entries: list[Entry] = []
    for item in items:
        if isinstance(item, str):
            entry = (_hit(item) if is_grep else None) or _entry(item)
            found = [entry] if entry else None
        else:
            is_usable = isinstance(item, dict) and depth < _MAX_NESTING
            found = _in_object(item, is_grep, depth) if is_usable else None
        if found is None:
            return None
        entries += found
    return entries


def _in_object(item: dict[str, Json], is_grep: bool, depth: int) -> list[Entry] | None:
    by_words = {"_".join(words(key)): key for key in item}
    key = next((by_words[one] for one in _NAME_KEYS if one in by_words), None)
    if key is None or not is_like_a_path(item[key]) or "id" in by_words:
        return None
    entry, children = Entry(item[key], "present", item | {key: "{name}"}), list[Entry]()
    for name, value in item.items():
        said = " ".join(words(name))
        if isinstance(value, list):
            if (inside := _in_items(value, is_grep, depth + 1)) is None:
                return None
            children = inside
            entry.kind, entry.shape[name] = "folder", "{entries}"
        elif isinstance(value, bool) and (_FOLDER.search(said) or _FILE.search(said)):
            entry.kind = "folder" if value == bool(_FOLDER.search(said)) else "file"
        elif said in ("type", "kind") and isinstance(value, str):
            entry.kind = "folder" if _FOLDER.search(value) else "file"
        elif is_grep and type(value) is int and "line" in said:
            entry.kind, entry.number, entry.shape[name] = "file", value, "{number}"
        elif is_grep and isinstance(value, str) and name != key:
            entry.kind, entry.line, entry.shape[name] = "file", value, "{line}"
    for child in children if "name" in words(key) else ():
        child.name = f"{entry.name}/{child.name}"
    return [entry, *children]


@lru_cache(maxsize=64)  # learning takes the same results apart many times
def _in_text(text: str, is_grep: bool) -> Listing | None:
    rows = text.split("\n")
    if not text.strip() or (len(rows) < 3 and _says_empty(rows[0])):
        return Listing(text)
    start, end = 0, len(rows)
    while start < min(2, end - 1) and _is_remark(rows[start], is_grep):
        start += 1
    while end > max(start + 1, len(rows) - 4) and _is_remark(rows[end - 1], is_grep):
        end -= 1
    found = Listing("\n".join([*rows[:start], "{entries}", *rows[end:]]))
    found.is_cut = bool(_CUT_SHORT.search("\n".join([*rows[:start], *rows[end:]]).lower()))
    rows = rows[start:end]
    if len(rows) == 1 and _says_empty(rows[0]):
        return Listing(text)
    if len(rows) == 1 and ", " in rows[0] and not is_grep:
        label, colon, rest = rows[0].rpartition(": ")
        found.frame = found.frame.replace("{entries}", f"{label}{colon}{{entries}}")
        found.separator, rows = ", ", rest.split(", ")
    return _with_hits(found, rows) if is_grep else _with_entries(found, rows)


def _says_empty(row: str) -> bool:
    return " " in row.strip("()") + " " * ("(" in row) and bool(
        FOUND_NONE.match(row[:200].lower()) or _EMPTY.match(row[:200].lower())
    )


def _is_remark(row: str, is_grep: bool) -> bool:
    """Return whether a line is a heading or a total, and not an entry."""
    if is_grep and (_hit(row) or _GROUPED_HIT.fullmatch(row) or re.fullmatch(r"\S+:", row)):
        return False
    is_count = re.match(r"\W*(?:Found|Total|\d+ (?:director|file|item|entr|match))", row)
    return bool(is_count or _CUT_SHORT.search(row.lower()) or _entry(row) is None)


def _with_entries(found: Listing, rows: list[str]) -> Listing | None:
    above: list[tuple[int, Entry]] = []
    for row in rows:
        if (entry := _entry(row)) is None or not (match := _ENTRY.fullmatch(row)):
            return None
        indent = match["indent"]
        while above and above[-1][0] >= len(indent):
            above.pop()
        if above:
            above[-1][1].kind = "folder"
            entry.name = f"{above[-1][1].name.rstrip('/')}/{entry.name}"
            found.indent = found.indent or " " * (len(indent) - above[-1][0])
        if "─" in indent:
            found.indent = "├── "
        elif not above:
            entry.shape = indent + entry.shape
        above.append((len(indent), entry))
        found.entries.append(entry)
    return found


def _entry(row: str) -> Entry | None:
    match = _ENTRY.fullmatch(row) if len(row) <= MAX_PATH else None
    if not match or not is_like_a_path(match["name"]):
        return None
    marks = [match["before"], match["after"]]
    kind: Kind = "present"
    if any(map(_FOLDER.search, marks)):
        kind = "folder"
    elif any(map(_FILE.search, marks)):
        kind = "file"
    return Entry(match["name"], kind, "{name}".join(marks))


def _with_hits(found: Listing, rows: list[str]) -> Listing | None:
    name = None
    for row in rows:
        if name and (match := _GROUPED_HIT.fullmatch(row)):
            shape = f"{match['a']}{{number}}{match['b']}{{line}}"
            found.entries.append(Entry(name, "file", shape, int(match["number"]), match["line"]))
        elif re.fullmatch(r"[^\s:]+:", row):
            name, found.heading = row[:-1], "{name}:"
        elif entry := _hit(row) or _entry(row):
            found.entries.append(entry)
        else:
            return None
    return found


def _hit(row: str) -> Entry | None:
    if match := _HIT.fullmatch(row):
        shape = f"{{name}}{match['a']}{{number}}{match['b']}{{line}}"
        return Entry(match["name"], "file", shape, int(match["number"][:9]), match["line"])
    if match := _UNNUMBERED_HIT.fullmatch(row[: 4 * MAX_PATH]):
        return Entry(match["name"], "file", "{name}:{line}", line=match["line"])
    return None
