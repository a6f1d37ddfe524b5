"""Labels from a CSV file, as spreadsheets save it."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import charset_normalizer

from afterrun.errors import AfterrunError
from afterrun.model.grading import Verdict, parse_verdict

MOST_BYTES = 100 * 2**20
_HEADERS = {
    "id": ("id", "transcriptid", "transcript", "traceid"),
    "verdict": ("label", "verdict"),
    "grader": ("grader",),
    "note": ("note", "notes", "comment", "comments"),
}
_NUMERALS: dict[str, Verdict] = {"1": "pass", "0": "fail"}


@dataclass(frozen=True)
class Label:
    transcript: str
    """Its id, or the start of it."""
    verdict: Verdict
    grader: str | None = None
    note: str = ""
    place: str = ""
    """Where it was written, for messages."""


def verdict_from(word: str) -> Verdict:
    if verdict := parse_verdict(word) or _NUMERALS.get(re.sub(r"[.,]0+$", "", word.strip())):
        return verdict
    raise AfterrunError(f"{word[:60]!r} is not a verdict. Write pass, fail or unknown.")


def read_labels(path: Path, grader: str | None) -> tuple[list[Label], list[str]]:
    """With the problems of the other rows. A row with no verdict has not been labelled yet."""
    labels, problems = [], []
    for line, row in _rows(path):
        place = f"{path}:{line}: "
        try:
            if row.get("verdict") and not row.get("id"):
                raise AfterrunError("this verdict has no id. Add it, or clear the row.")
            if row.get("verdict"):
                verdict, note = verdict_from(row["verdict"]), row.get("note", "")
                labels.append(Label(row["id"], verdict, row.get("grader") or grader, note, place))
        except AfterrunError as problem:
            problems.append(f"{place}{problem}")
    return labels, problems


def _rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    if path.stat().st_size > MOST_BYTES:
        raise AfterrunError(f"{path} is over {MOST_BYTES // 2**20} MB. Split it.")
    text = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1
    ).best()
    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n|\Z)", str(text or ""))
    start, separator, columns = _header(path, lines)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    csv.field_size_limit(MOST_BYTES)
    try:
        for cells in reader:
            row = {name: cells[at].strip() for name, at in columns.items() if at < len(cells)}
            if _columns(cells) != columns:  # files that were joined repeat the header
                yield start + reader.line_num, row
    except csv.Error as error:
        place = f"{path}:{start + reader.line_num}"
        raise AfterrunError(f"{place}: {error}. Check the quotes up to that line.") from None


def _header(path: Path, lines: list[str]) -> tuple[int, str, dict[str, int]]:
    for at, line in enumerate(lines[:50]):
        for separator in ",;\t|":
            cells = next(csv.reader([line[:100_000].replace("\0", "")], delimiter=separator), [])
            if (columns := _columns(cells)).keys() >= {"id", "verdict"}:
                return at, separator, columns
    raise AfterrunError(
        f"{path} has no header with the columns id and verdict. Add one, and save it as CSV."
    )


def _columns(cells: list[str]) -> dict[str, int]:
    """`label` wins over `verdict`, which in an export of grades is the grader's."""
    names = [re.sub(r"[\W_]", "", cell[:50]).lower() for cell in cells]
    found = {
        column: next((names.index(name) for name in spellings if name in names), None)
        for column, spellings in _HEADERS.items()
    }
    return {column: at for column, at in found.items() if at is not None}
