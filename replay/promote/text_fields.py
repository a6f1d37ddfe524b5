"""Finds named values inside text: YAML, Markdown, tables, SQL, XML, query strings and reprs."""

import csv
import re
from collections.abc import Iterator

Pairs = list[tuple[str, str]]
"""The names and values of one record."""

MOST_PAIRS = 60

_QUOTED = re.compile(
    r"""(?<!\w)(\w{1,64})\\{0,8}['"`]?\s?(?:[:=]|\b(?i:i?like))\s?\\{0,8}(['"])%?(.{1,500}?)%?\\{0,8}\2"""
)
_LINE = re.compile(
    r"[ \t>*•-]{0,20}([^\W\d][\w '/().-]{0,40}?)\*{0,2} ?[:\uff1a]\*{0,2}[ \t]*(.{0,300})"
)
_INLINE = re.compile(
    r"(?<![\w/])([^\W\d][\w.]{0,40})(?:=|: )([^\s&,;|'\"(){}][^&,;|=:\n\"(){}]{0,100})"
    r"(?![^&,;|\n\"(){}])"
)
_TAG = re.compile(r"<(/?)(?:\w{1,20}:)?(\w{1,64})[^<>]{0,200}(?<!/)>([^<>]{0,300})")
_INSERT = re.compile(r"(?i)\binto\s+\W?([\w.]{1,80})\W?\s*\(([^()]{1,2000})\)\s*values")
_TUPLE = re.compile(r"\s*,?\s*\(((?:'[^']*'|[^()'])*+)\)")
_RULE = re.compile(r"[\s|:+=-]*")


def records_in(text: str) -> Iterator[tuple[str, Pairs]]:
    """Each with the name of what holds it, where the text gives one."""
    if "'" in text or '"' in text:
        for piece in re.split(r"[{}]|\),", text):
            yield "", [(name, value) for name, _, value in _QUOTED.findall(piece)]
    if ":" in text or "=" in text or "\uff1a" in text:
        yield from _lines(text)
        for line in text.splitlines():
            yield "", [(k, v.replace("+", " ").strip()) for k, v in _INLINE.findall(line)]
    if "</" in text:
        yield from _elements(text)
    for insert in _INSERT.finditer(text):
        names, position = re.findall(r"\w+", insert[2]), insert.end()
        while row := _TUPLE.match(text, position):
            cells = next(
                csv.reader(
                    [" ".join(row[1][:10_000].split())], quotechar="'", skipinitialspace=True
                )
            )
            yield insert[1], list(zip(names, cells, strict=False))
            position = row.end()
    if "\n" in text:
        for separator in "|\t,;":
            yield from (("", row) for row in _rows(text, separator)) if separator in text else ()
        if "  " in text:  # columns that are lined up with spaces
            lined_up = "\n".join("\t".join(re.split("  +", s.strip())) for s in text.splitlines())
            yield from (("", row) for row in _rows(lined_up, "\t"))


def _lines(text: str) -> Iterator[tuple[str, Pairs]]:
    """`name: value` lines. A record ends at a blank line, or where a name comes again."""
    holder, pairs = "", dict[str, str]()
    for line in text.splitlines():
        match = _LINE.match(line)
        name, value = (match[1], match[2].strip(" *`'\",")) if match else ("", "")
        is_heading = line.startswith("#") or (name and not value)
        if not line.strip() or is_heading or name in pairs:
            yield holder, list(pairs.items())
            pairs = {}
        if is_heading:
            holder = name or "".join(re.findall(r"[^\W\d_]+", line)[:1])
        elif name:
            pairs[name] = value
    yield holder, list(pairs.items())


def _elements(text: str) -> Iterator[tuple[str, Pairs]]:
    """The children of each element of XML."""
    inside: list[tuple[str, str, Pairs]] = [("", "", [])]
    for is_end, name, content in _TAG.findall(text):
        if not is_end:
            inside.append((name, content.strip(), []))
        elif len(inside) > 1:
            name, content, children = inside.pop()
            if children:
                yield name, children
            elif content:
                inside[-1][2].append((name, content))
    yield from ((name, children) for name, _, children in inside)


def _rows(text: str, separator: str) -> Iterator[Pairs]:
    names: list[str] = []
    for line in text.splitlines():
        if line.strip() and _RULE.fullmatch(line):
            continue
        row = next(csv.reader([line[:10_000].strip(" |")], delimiter=separator), [])
        cells = [cell.strip(" *`") for cell in row]
        if len(cells) == 2 and separator in "|\t":  # a table of one record, a field a row
            yield [(cells[0], cells[1])]
        if len(cells) == len(names) > 1:
            yield list(zip(names, cells, strict=True))
        else:
            names = cells if all(0 < len(cell) <= 40 for cell in cells) else []
