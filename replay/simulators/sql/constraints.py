"""Decides whether the database would accept a row, from the rules that are known of its table."""

import re
from decimal import ROUND_HALF_UP, Decimal

from sqlglot import exp

from afterrun.model import naming
from afterrun.model.values import Json, decoded
from afterrun.replay.simulators.sql.binding import name_node
from afterrun.replay.simulators.sql.conditions import Condition, one_of
from afterrun.replay.simulators.sql.problems import Refused, Unseen
from afterrun.replay.simulators.sql.schema import Column, Link, Table, guessed_links
from afterrun.replay.simulators.sql.state import Database, Held, Known, Row
from afterrun.replay.simulators.sql.statements import parse_one
from afterrun.replay.simulators.sql.values import UNKNOWN, moment

_OFTEN_UNIQUE = re.compile(r"e_?mail(?:_?address)?|user_?name|login|slug|sku|isbn")
_USUAL_GROWTH = 4
_NUMBER = re.compile(r"-?\d{1,15}(\.\d{1,15})?")
_TRUTHS = {"true": True, "t": True, "false": False, "f": False}


def stored(value: Json, column: Column, dialect: str) -> Json:
    """Return a value as a column would keep it, or UNKNOWN. Raise Unseen if it may be refused."""
    kind, places = column.type.kind, column.type.places
    if value is None or value is UNKNOWN:
        return value
    if isinstance(value, bool) and dialect in ("sqlite", "mysql"):
        value = int(value)
    if isinstance(value, str) and column.type.is_number and (number := _NUMBER.fullmatch(value)):
        value = float(value) if number[1] else int(value)
    is_number = type(value) in (int, float)
    if is_number and kind == "text":
        return str(value)
    if is_number and kind == "real":
        return float(value)
    if is_number and (kind == "integer" or (kind and dialect == "sqlite")) and value == int(value):
        return int(value)
    if dialect == "sqlite" or not kind:
        return value
    if is_number and kind == "decimal" and abs(value) < 1e15:
        exact = Decimal(f"{value:.15g}")
        step = Decimal(1).scaleb(-min(places or 0, 12))
        return float(exact if places is None else exact.quantize(step, ROUND_HALF_UP))
    if kind == "boolean" and (isinstance(value, bool) or (is_number and dialect == "mysql")):
        return value
    if kind == "boolean" and isinstance(value, str) and value.lower() in _TRUTHS:
        return _TRUTHS[value.lower()]
    if isinstance(value, str):
        longest = re.search(r"CHAR\w* ?\w*\((\d+)\)", column.declared.upper())
        if kind == "uuid" or (kind == "text" and not (longest and len(value) > int(longest[1]))):
            return value
        if kind == "json" and isinstance(decoded(value), dict | list):
            return decoded(value)
        if kind in ("date", "time") and (time := moment(value)):
            return str(time.date() if kind == "date" else time)
    raise Unseen(f"{column.name} may not take the value {str(value)[:60]}")


def pins(db: Database, names: tuple[str, ...], values: list[Json]) -> list[Condition]:
    return [one_of(name, [value], db.dialect) for name, value in zip(names, values, strict=True)]


def is_enforced(db: Database, link: Link) -> bool | None:
    """Return whether the database keeps to a foreign key, or None if that was never shown.

    SQLite does so only on connections that ask for it.
    """
    parent = db.schema.get(link.parent)
    if parent and parent.guards_deletes is not None:
        return parent.guards_deletes
    if link.is_guess:
        return None
    is_server = db.dialect in ("postgres", "mysql", "tsql", "oracle", "duckdb")
    return is_server or any(table.guards_deletes for table in db.schema.values()) or None


def check_row(db: Database, held: Held, row: Row, names: set[str], old: Known | None) -> bool:
    """Return whether a row with new values in these columns is accepted for certain.

    Raise Refused if it is not, and Unseen if there is a reason to think that it may not be.
    """
    table, cells = held.table, row.now.cells
    is_sure = True
    for name in sorted(names & table.columns.keys(), key=list(table.columns).index):
        column, value = table.columns[name], cells.get(name, UNKNOWN)
        if value is None and column.required:
            raise Refused("not_null", f"{table.name}.{column.name}")
        if table.known != "everything":
            _check_by_habit(db, held, row, name, old)
        is_sure &= value not in (None, UNKNOWN) or table.known == "everything"
    for text in table.checks:
        is_sure &= _passes(db, table, row.now, text, names)
    for key in (key for key in table.keys if names & {*key} and not row.now.guessed & {*key}):
        is_sure &= (row.has_fresh_key and key == table.key) or _is_unique(db, held, row, key, old)
    for link in (link for link in table.links if names & {*link.columns}):
        is_sure &= _has_parent(db, held, row, link)
    for link in (link for link in guessed_links(table, db.schema) if names & {*link.columns}):
        _has_parent(db, held, row, link)  # a guess counts only if the parent is known to be absent
    return is_sure


def _check_by_habit(db: Database, held: Held, row: Row, name: str, old: Known | None) -> None:
    """Raise Unseen for a value that tables often forbid, since this one's rules were not shown."""
    value, before = row.now.cells.get(name), old.cells.get(name) if old else None
    is_open = f"{held.name}.{name}" not in db.may_be_negative and not held.table.checks
    if is_open and is_negative(value) and before is not None and not is_negative(before):
        raise Unseen(f"it is not known whether {held.name}.{name} may be below zero")
    if (name,) in held.table.keys or not (isinstance(value, str) and _OFTEN_UNIQUE.fullmatch(name)):
        return
    if any(other is not row for other in db.members(held, pins(db, (name,), [value]))):
        raise Unseen(f"it is not known whether two rows may share {held.name}.{name}")


def is_usual_value(held: Held, row: Row, name: str) -> bool:
    """Return whether a row's new value is of a kind that rules which were never shown let pass.

    Such rules often keep an email address unique, a status to a few words and a number in a range.
    """
    table, value = held.table, row.now.cells.get(name, UNKNOWN)
    if value is UNKNOWN or (row.start and row.start.cells.get(name, UNKNOWN) == value):
        return True
    if value is None:
        return table.known == "everything"
    # SQLAlchemy leaves a column's own UNIQUE out of the definitions that it shows for SQLite.
    if _OFTEN_UNIQUE.fullmatch(name) and (name,) not in table.keys:
        return False
    if table.known == "everything" or any(name in check.lower() for check in table.checks):
        return True
    seen = [other.start.cells.get(name) for other in held.rows if other.start]
    if naming.is_status(name):
        return value in seen or f"{name}.{value}" in table.statuses
    numbers = [abs(one) for one in seen if isinstance(one, int | float)]
    if type(value) in (int, float) and any(numbers) and not name.endswith("id"):
        return bool(abs(value) <= _USUAL_GROWTH * max(numbers))
    return True


def is_negative(value: Json) -> bool:
    return type(value) in (int, float) and value < 0


def _passes(db: Database, table: Table, row: Known, text: str, names: set[str]) -> bool:
    if (node := parse_one(text, db.dialect)) is None:
        return False
    columns = list(node.find_all(exp.Column))
    for column in columns:
        column.set("this", name_node(column.name))
    if names.isdisjoint(column.name for column in columns):
        return True
    [value] = db.evaluate(table, [row], node)
    if value == 0:
        raise Refused("check", text)
    if value is UNKNOWN:
        raise Unseen(f"it is not known whether the row passes CHECK ({text[:100]})", table.name)
    return True


def _is_unique(db: Database, held: Held, row: Row, key: tuple[str, ...], old: Known | None) -> bool:
    table, values = held.table, [row.now.cells.get(name, UNKNOWN) for name in key]
    if None in values or (old and values == [old.cells.get(name) for name in key]):
        return True
    if UNKNOWN in values:
        return False
    conditions = pins(db, key, values)
    if any(other is not row for other in db.members(held, conditions)):
        if key not in (table.primary, *table.unique):
            raise Unseen(f"it is not known whether two rows may share {held.name}.{key[0]}")
        raise Refused("unique", ", ".join(f"{table.name}.{table.columns[n].name}" for n in key))
    row.is_gone = True  # the row must not vouch for its own key
    is_free = db.select(held, conditions).is_exact
    row.is_gone = False
    return is_free


def _has_parent(db: Database, held: Held, row: Row, link: Link) -> bool:
    values = [row.now.cells.get(name, UNKNOWN) for name in link.columns]
    if None in values or is_enforced(db, link) is False:
        return True
    if UNKNOWN in values:
        return False
    if link.parent in db.schema and len(to := link.to or db.schema[link.parent].key) == len(values):
        parent = db.held(link.parent)
        found = db.select(parent, pins(db, to, values))
        if found.sure:
            return True
        was_deleted = any(
            other.is_gone and not other.doubt and values == [other.now.cells.get(n) for n in to]
            for other in parent.rows
        )
        if (found.is_exact or was_deleted) and is_enforced(db, link) and not link.is_guess:
            raise Refused("foreign_key", held.table.name)
        if found.is_exact or was_deleted:
            raise Unseen("it is not known whether the database keeps to its foreign keys")
    return any(other is not row for other in db.members(held, pins(db, link.columns, values)))
