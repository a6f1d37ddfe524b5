"""What the kinds of fixture share: the interface of a copied part, and the rows of a database."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from afterrun.errors import AfterrunError, Unknown, suggest
from afterrun.model.outcome import Record, Tables
from afterrun.model.values import as_text, dump_json
from afterrun.project.settings import Project

MAX_BYTES = 256 * 2**20
MAX_ROWS = 200_000
_UNKEYED = re.compile(r"row \d+")

Changes = Mapping[str, Mapping[str, Record | None]]
"""Records to write, by table and key. A record may lack fields, and None removes one."""


class Part(Protocol):
    """The copy of one folder or one database."""

    address: str
    """The path or URL at which the trial finds it."""

    def table_names(self) -> list[str]: ...

    def structure(self) -> str:
        """Return what makes a difference to a trial besides the records, such as triggers."""

    def read(self) -> Tables:
        """Return all of its records as they are now, or raise Unknown."""

    def write(self, changes: Changes, is_strict: bool) -> None:
        """Write records, or raise AfterrunError. Unless `is_strict`, foreign fields are skipped."""


def fixture_path(project: Project, key: str, named: str) -> Path:
    """Return the real path of a fixture, or raise AfterrunError if it must not be copied."""
    root = Path(os.path.realpath(project.root))
    path, subject = Path(os.path.realpath(root / named.replace("\0", ""))), f"the {key} {named}"
    if not path.is_relative_to(root):
        raise AfterrunError(f"{subject} is outside the project. Move it into {root}.")
    if not path.exists():
        raise AfterrunError(f"{subject} does not exist. Give its path from {root}.")
    for own in (Project(root).tasks_dir, Project(root).graders_path, Project(root).data_dir):
        if own.is_relative_to(path) or path.is_relative_to(own):
            raise AfterrunError(
                f"{subject} overlaps {own.relative_to(root).as_posix()}, which trials must not "
                "read. Give the fixture a folder of its own, such as fixtures/."
            )
    return path


def keyed(rows: Iterable[Record], key: Sequence[str]) -> dict[str, Record]:
    """Return rows by their primary key, or by their content if the table has none."""
    found, seen = {}, Counter[str]()
    for row in rows:
        name = "/".join(as_text(row[column]) for column in key)
        name = name if key else hashlib.sha256(dump_json(row).encode()).hexdigest()[:8]
        seen[name] += 1
        found[name if seen[name] == 1 else f"{name}#{seen[name]}"] = row
    return found


def check_row_count(tables: Tables) -> None:
    if sum(map(len, tables.values())) > MAX_ROWS:
        raise Unknown(f"the database has more than {MAX_ROWS:,} rows")


def row_to_write(
    table: str, name: str, record: Record, columns: list[str], key: list[str], is_strict: bool
) -> tuple[Record, list[str]]:
    """Return a record's values by the table's own columns, and the columns to find its row by.

    A person's name for a record is its primary key. A simulator's may be other values of it, or
    only a number. There are no columns if nothing tells which row a trace showed.
    """
    spelled = {column.casefold(): column for column in columns}
    if is_strict and (stray := [field for field in record if field.casefold() not in spelled]):
        raise AfterrunError(f"{table} has no column {stray[0]}. {suggest(stray[0], columns)}")
    row = {spelled[f.casefold()]: value for f, value in record.items() if f.casefold() in spelled}
    parts = name.split("/", len(key) - 1)
    if is_strict and len(parts) == len(key) and not _UNKEYED.fullmatch(name):
        row = dict(zip(key, parts, strict=True)) | row
    if key and row.keys() >= {*key}:
        return row, key
    if is_strict and not row:
        raise cannot_write(table, name, "it has no primary key, and no value to find it by")
    naming = [column for column, value in row.items() if as_text(value) == name]
    return row, list(row) if is_strict or not key else naming


def cannot_write(table: str, name: str, cause: object) -> AfterrunError:
    first_line = str(cause).partition("\n")[0].rstrip(".")
    return AfterrunError(
        f"the row {table}.{name} cannot be written onto the copy: {first_line}. Complete it in the "
        "task, or add it to the fixture."
    )
