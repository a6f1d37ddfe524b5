"""Reads and writes tables in text: CSV and its kin, Markdown, psql's, boxes and aligned columns.

A style is kept for a text only if writing the cells again gives the same text.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Annotated, Literal

from pydantic import Field

from afterrun.project.yaml_files import Section

MAX_LENGTH = 1_000_000
MAX_COLUMNS = 200

Cells = tuple[list[str], list[list[str]]]
"""A table's header and its rows."""

_EXAMPLES = 20
_NUMBER = re.compile(r"-?\d[\d,]*+(?:\.\d++)?")
_RULE = re.compile(r"[-+|: ]*+")
_FOOTER = re.compile(r"\(\d+ rows?\)")


class TableStyle(Section):
    """How a table is laid out."""

    row: Annotated[str, Field(pattern=r"^[^ab]*a[^ab]+b[^ab]*$")]
    """A row of the two cells `a` and `b`. A bare `,`, `;` or tab between them means CSV."""
    rule: Annotated[str, Field(pattern=r"^([^ab]*a[^ab]+b[^ab]*)?$")] = ""
    """The line under the header, where `a` and `b` stand for dashes."""
    dashes: Annotated[int, Field(ge=0, le=100)] = 0
    """How many dashes a column has in the rule. With 0, as many as it is wide."""
    colons: bool = False
    """Whether the rule shows each column's alignment, as in Markdown."""
    boxed: bool = False
    """Whether the rule is also above and below the table."""
    align: Literal["none", "left", "right", "numbers"] = "none"
    """How cells are padded. With `numbers`, those go right and all else goes left."""
    header: Literal["same", "left", "center"] = "same"
    margin: Annotated[int, Field(ge=0, le=100)] = 0
    """How much wider than its header a column is at least."""
    counted: bool = False
    """Whether a line such as `(2 rows)` follows."""
    newline: Literal["\n", "\r\n"] = "\n"
    end: str = ""
    """What follows the last line."""

    @property
    def is_csv(self) -> bool:
        return self.row in ("a,b", "a;b", "a\tb")


def learn_style(texts: Sequence[str]) -> TableStyle | None:
    """Return the style that gives the most of these texts again, or None if none gives any."""
    examples = sorted(set(texts), key=lambda text: (-min(text.count("\n"), 5), len(text), text))
    examples = examples[:_EXAMPLES]
    styles = [one for text in examples[:3] for one in _styles(text) if read_table(text, one)]
    return max(styles, key=lambda s: sum(bool(read_table(t, s)) for t in examples), default=None)


def read_table(text: str, style: TableStyle) -> Cells | None:
    """Return a table's cells, or None if the text is not a table in just this style."""
    if len(text) > MAX_LENGTH or not text.endswith(style.end):
        return None
    body = text.removesuffix(style.end)
    try:
        header, *rows = _csv_rows(body, style) if style.is_csv else _rows(body, style)
    except (csv.Error, ValueError):
        return None
    if len(header) > MAX_COLUMNS or any(len(row) != len(header) for row in rows):
        return None
    if style.align != "none" and sum(_widths(header, rows, style)[:-1]) * len(rows) > len(text):
        return None  # one long cell must not make a huge table
    return (header, rows) if write_table(header, rows, style) == text else None


def write_table(header: Sequence[str], rows: Sequence[Sequence[str]], style: TableStyle) -> str:
    """Return the text of a table."""
    if style.is_csv:
        file = io.StringIO()
        writer = csv.writer(file, delimiter=style.row[1], lineterminator=style.newline)
        writer.writerows([header, *rows])
        return file.getvalue().removesuffix(style.newline) + style.end
    widths = _widths(header, rows, style)
    rights = [
        style.align == "right" or (style.align == "numbers" and _are_numbers(rows, at))
        for at in range(len(header))
    ]

    def line(cells: Sequence[str], how: str = "same") -> str:
        if style.align == "none":
            return _joined(style.row, cells)
        padded = [_padded(*one, how) for one in zip(cells, widths, rights, strict=True)]
        if style.row.endswith("b") and how != "center" and not rights[-1]:
            padded[-1] = cells[-1]
        return _joined(style.row, padded) + " " * (how == "center")

    rule = [_rule(widths, rights, style)] if style.rule else []
    frame = rule * style.boxed
    count = [f"({len(rows)} row{'s' * (len(rows) != 1)})"] * style.counted
    lines = [*frame, line(header, style.header), *rule, *map(line, rows), *frame, *count]
    return style.newline.join(lines) + style.end


def _widths(header: Sequence[str], rows: Sequence[Sequence[str]], style: TableStyle) -> list[int]:
    shown = rows if style.align != "none" else []
    return [
        max([len(name) + style.margin, *(len(row[at]) for row in shown)])
        for at, name in enumerate(header)
    ]


def _are_numbers(rows: Sequence[Sequence[str]], at: int) -> bool:
    cells = [row[at] for row in rows if row[at] not in ("", "NULL")]
    return bool(cells) and all(map(_NUMBER.fullmatch, cells))


def _padded(cell: str, width: int, is_right: bool, how: str) -> str:
    if how == "center":
        return (" " * ((width - len(cell)) // 2) + cell).ljust(width)
    return cell.rjust(width) if is_right and how == "same" else cell.ljust(width)


def _rule(widths: list[int], rights: list[bool], style: TableStyle) -> str:
    dashes = ["-" * (style.dashes or width) for width in widths]
    if style.colons:
        dashes = [f"-{one}:" if r else f":{one}-" for one, r in zip(dashes, rights, strict=True)]
    return _joined(style.rule, dashes)


def _joined(pattern: str, cells: Sequence[str]) -> str:
    left, between, right = re.split("[ab]", pattern)
    return left + between.join(cells) + right


def _csv_rows(body: str, style: TableStyle) -> list[list[str]]:
    return list(csv.reader(io.StringIO(body, newline=""), delimiter=style.row[1]))


def _rows(body: str, style: TableStyle) -> list[list[str]]:
    lines = body.split(style.newline)
    lines = lines[: len(lines) - style.counted]
    header, *rest = lines[1:-1] if style.boxed else lines
    lines = [header, *rest[bool(style.rule) :]]
    left, between, right = re.split("[ab]", style.row)
    if between.strip():
        inner = (line.removeprefix(left).removesuffix(right) for line in lines)
        return [[cell.strip() for cell in line.split(between.strip())] for line in inner]
    # Only the header shows where columns are, since a cell may hold spaces or nothing.
    names = list(re.finditer(r"\S++(?: \S++)*+" if len(between) > 1 else r"\S++", header))
    if len(names) > MAX_COLUMNS:
        raise ValueError("too many columns")
    if rest and style.rule:
        cuts = [one.start() for one in re.finditer("-++", rest[0])][1:MAX_COLUMNS]
    elif style.align == "right":
        cuts = [one.end() for one in names[:-1]]
    else:
        cuts = [one.start() for one in names[1:]]
    spans = list(zip([0, *cuts], [*cuts, None], strict=True))
    return [[line[start:end].strip() for start, end in spans] for line in lines]


def _styles(text: str) -> Iterator[TableStyle]:
    """Yield the styles that the look of a text allows, the simplest first."""
    body = text.rstrip("\r\n")
    newline = "\r\n" if "\r\n" in text else "\n"
    lines = body.split(newline)
    shared: dict[str, object] = {"newline": newline, "end": text[len(body) :]}
    boxed = len(lines) > 3 and lines[0].startswith("+-")
    header, second = [*lines[boxed:], ""][:2]
    has_rule = "-" in second and bool(_RULE.fullmatch(second))
    if len(text) > MAX_LENGTH or not header.strip():
        return
    if "|" not in header and not has_rule:
        for mark in (mark for mark in ",\t;" if mark in header):
            yield TableStyle.model_validate(shared | {"row": f"a{mark}b"})
    shared |= {"boxed": boxed, "counted": bool(_FOOTER.fullmatch(lines[-1]))}
    if header.startswith("|"):
        rows, rules = ["| a | b |", "|a|b|"], ["|a|b|", "| a | b |", "|-a-|-b-|", "+-a-+-b-+"]
    elif "|" in header or (has_rule and shared["counted"]):
        rows, rules = ["a | b", "a|b", " a | b"], ["a | b", "a|b", "a-|-b", "a-+-b", "-a-+-b-"]
    else:
        rows = rules = [f"a{' ' * gap}b" for gap in (2, 3, 1, 4) if has_rule or "  " in header]
    run = min(len(re.findall("-++", second)[0]), 100) if has_rule else 0
    for row, align, margin in product(rows, ("none", "left", "numbers", "right"), (0, 2)):
        if (align == "none" and (margin or "|" not in row)) or row[0] == " " != header[0]:
            continue
        for rule, dashes in product(rules, (run, 0)) if has_rule else [("", 0)]:
            if second.startswith(rule.partition("a")[0]) and ("|" in row or rule in ("", row)):
                usual = shared | {"row": row, "rule": rule, "align": align, "margin": margin}
                usual |= {"dashes": dashes * (align == "none"), "colons": ":" in second}
                for how in ["center"] if row[0] == " " else ["same", "left"][: 1 + boxed]:
                    yield TableStyle.model_validate(usual | {"header": how})
