"""Reads the schema from replies that list or describe tables."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from afterrun.model.values import Json, as_text, decoded, leaves
from afterrun.replay.simulators.sql.replies import Asked, table_part, take_apart
from afterrun.replay.simulators.sql.schema import Column, Table, from_definition
from afterrun.replay.simulators.sql.statements import Statement, parse_one
from afterrun.replay.simulators.sql.values import type_of
from afterrun.replay.simulators.text.tables import learn_style

_MAX_LENGTH = 500_000
_NAME = re.compile(r"[^\W\d][\w$.]*")
_CREATE = re.compile(r"CREATE TABLE\b", re.IGNORECASE)
_BRACKETS = re.compile(r"""'[^']*+'|"[^"]*+"|--[^\n]*+|[()]""")
_SAMPLES = re.compile(r"(\d{1,4}) rows from .{1,200} table:\n(.*)\n((?s:.*?))\n\*/")
_DATA = re.compile(
    r"sample|example|count\b|num_rows|n_live|reltuples|\d rows|size|pg_stat|sequence"
)
_COLUMN_LINE = re.compile(r"[-*\s]*+(\w++)[\s:(]++([A-Za-z][\w ]*+(?:\([\d, ]++\))?)")
_OF_ONE_TABLE = re.compile(
    r"(?:table_x?info ?\(|^desc(?:ribe)? |^show (?:full )?columns from |\btable_name ?= ?)"
    r"""\s*['"`]?([\w.]+)""",
    re.IGNORECASE,
)
_TABLE_FIELDS = ("table_name", "tablename", "table", "tbl_name")
_NAME_FIELDS = ("column_name", "column", "field", "col_name", "name")
_TYPE_FIELDS = ("type", "data_type", "column_type", "datatype")


@dataclass(frozen=True)
class Described:
    """One table of a reply."""

    table: Table
    text: str = ""
    """Its part of the reply, if that is a row of CREATE TABLE statements."""
    definition: str = ""
    """That part without the sample rows."""
    samples: tuple[dict[str, str], ...] = ()
    has_all_rows: bool = False


def holds_data(*values: Json) -> bool:
    """Return whether a reply about the schema, or its query, may also be about the rows."""
    return bool(_DATA.search(re.sub(r"account|discount", "", as_text(list(values)).lower())))


def asked_tables(argument: Json) -> list[str]:
    names = argument if isinstance(argument, list) else as_text(argument or "").split(",")
    return list(dict.fromkeys(filter(None, (as_text(name).strip() for name in names))))


def catalog_key(statement: Statement) -> str:
    """Return a text that is the same for a query about the schema, however it is spaced."""
    parts = re.split(r"('[^']*')", statement.text)
    spaced = (p if p.startswith("'") else " ".join(re.findall(r"\w+|\S", p.lower())) for p in parts)
    return re.sub(r" (?=[.,()])|(?<=[.(]) ", "", " ".join(filter(None, spaced)))


def described_by_query(statement: Statement, result: Json, dialect: str) -> list[Described]:
    text = " ".join(statement.text.split())
    is_filtered = re.search(r"(?i)\blimit\b|\b(?:where|and) (?!\S*table_\w+ ?(?:=|in))", text)
    if is_filtered and not _CREATE.search(as_text(result)[:_MAX_LENGTH]):
        return []
    named = _OF_ONE_TABLE.findall(text)
    return described(result, named, dialect, text.lower().startswith("pragma"))


def described(
    result: Json, asked: list[str], dialect: str, is_pragma: bool = False
) -> list[Described]:
    """Return the tables that a reply describes."""
    if len(as_text(result)) > _MAX_LENGTH:
        return []
    records = _records(result, is_pragma)
    inner = [value for record in records for value in record.values()]
    for values in (inner, list(leaves(result))):
        texts = (value for value in values if isinstance(value, str))
        if found := [one for text in texts for one in _definitions(text, dialect)]:
            return found
    groups: dict[str, list[dict[str, Any]]] = {}
    nested = decoded(result)
    if isinstance(nested, dict) and len(asked) != 1 and not records:
        groups = {str(name): _records(part) for name, part in nested.items()}
    for record in records:
        if name := _first(record, _TABLE_FIELDS) or (asked[0] if len(asked) == 1 else ""):
            groups.setdefault(as_text(name).removeprefix("public."), []).append(record)
    tables = (_from_columns(name, own, dialect) for name, own in groups.items())
    return [Described(table) for table in tables if table]


def listed(result: Json) -> list[str]:
    """Return the names in a reply that is a list of tables, or nothing if it is something else."""
    if len(as_text(result)) > _MAX_LENGTH:
        return []
    if isinstance(result, dict):
        parts = [part for part in result.values() if isinstance(part, list)] or [*result.values()]
        result = decoded(parts[0]) if len(parts) == 1 else None
    names: list[Any] = result if isinstance(result, list) else []
    if isinstance(result, str):
        words = re.sub(r"^[^\n]{0,60}:\s", "", result)
        names = [name.strip("-* \r") for name in re.split(r"[,\n]", words.strip())]
    if not all(isinstance(name, str) and _NAME.fullmatch(name) for name in names):
        records = _records(result)
        names = [
            _first(one, (*_TABLE_FIELDS, "name")) if len(one) > 1 else next(iter(one.values()), 0)
            for one in records
        ]
    return names if all(isinstance(name, str) and _NAME.fullmatch(name) for name in names) else []


def _records(result: Json, is_pragma: bool = False) -> list[dict[str, Any]]:
    """Return the rows of a reply, by their labels in lower case."""
    if isinstance(result, dict):
        lists = [part for part in result.values() if isinstance(part, list)]
        if "rows" not in result and isinstance(own := result.get("columns"), list):
            result = own
        elif not lists and len(result) == 1:
            result = decoded(next(iter(result.values())))
    style = learn_style([table_part(result)[1]]) if isinstance(result, str) else None
    shown = take_apart(result, Asked(), style)
    if not shown.rows and isinstance(result, str):
        lines = [
            _COLUMN_LINE.match(line)
            for line in re.split(r"\n|, (?=\D)", table_part(result)[1].strip())
        ]
        return [{"name": m[1], "type": m[2]} for m in lines if m] if all(lines) else []
    width = len(shown.rows[0]) if shown.rows else 0
    usual = ["cid", "name", "type", "notnull", "dflt_value", "pk"]
    is_usual = width == len(usual) and (is_pragma or (shown.rows or [[1]])[0][0] == 0)
    guessed = usual if is_usual else ["name", "type"] if width == 2 else [*map(str, range(width))]
    labels = [label.lower() for label in shown.labels or guessed]
    return [dict(zip(labels, row, strict=True)) for row in shown.rows or []]


def _first(record: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((record[name] for name in names if name in record), None)


def _from_columns(name: str, records: list[dict[str, Any]], dialect: str) -> Table | None:
    columns: dict[str, Column] = {}
    primary, unique = [], []
    for record in records:
        own, declared = _first(record, _NAME_FIELDS), _first(record, _TYPE_FIELDS)
        if not isinstance(own, str) or not isinstance(declared, str):
            return None
        said = {key: as_text(value).lower() for key, value in record.items()}
        key = as_text(_first(said, ("pk", "primary_key", "is_primary_key", "key", "column_key")))
        is_required = _first(said, ("notnull", "not_null")) in ("1", "true") or _first(
            said, ("is_nullable", "nullable", "null")
        ) in ("no", "false")
        words = re.sub(r"(?i) (?:primary key|not null|unique|default\b).*", "", declared).strip()
        is_type = parse_one(f"CAST(1 AS {words})", dialect) is not None
        columns[own.lower()] = Column(own, words if is_type else "", is_required)
        if (
            key in ("true", "pri", "yes")
            or key.strip("0").isdecimal()
            or "PRIMARY KEY" in declared.upper()
        ):
            primary.append(own.lower())
        unique += [(own.lower(),)] * (key == "uni")
    typed = sum(bool(type_of(column.declared).kind) for column in columns.values())
    if not _NAME.fullmatch(name) or 2 * typed < len(columns) or not columns:
        return None
    return Table(name, columns, "all columns", tuple(primary), tuple(unique))


def _definitions(text: str, dialect: str) -> Iterator[Described]:
    starts = [found.start() for found in _CREATE.finditer(text)]
    for start, end in zip(starts, [*starts[1:], len(text)], strict=False):
        part, depth = text[start:end], 0
        for mark in _BRACKETS.finditer(part):
            depth += {"(": 1, ")": -1}.get(mark[0], 0)
            if mark[0] == ")" and depth == 0:
                definition = part[: mark.end()]
                if table := from_definition(definition, dialect):
                    lead = "\n" * text.startswith("\n")
                    own = part if end == len(text) else part.removesuffix(f"\n\n{lead}")
                    yield _with_samples(Described(table, lead + own, lead + definition))
                break


def _with_samples(one: Described) -> Described:
    """Add the rows that LangChain shows in a comment under a definition."""
    if not (found := _SAMPLES.search(one.text)):
        return one
    labels = found[2].lower().split("\t")
    rows = [line.split("\t") for line in found[3].split("\n") if line]
    if any(len(row) != len(labels) for row in rows) or len(rows) > int(found[1]):
        return one
    samples = tuple(dict(zip(labels, row, strict=True)) for row in rows)
    # It also shows no rows if it may not read them.
    return replace(one, samples=samples, has_all_rows=0 < len(rows) < int(found[1]))
