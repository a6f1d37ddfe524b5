"""Small values that background work keeps across restarts."""

from afterrun.model.values import Json, dump_json, parse_json
from afterrun.store.database import Database, Transaction


def read_mark(database: Database, name: str) -> Json:
    found = database.rows("SELECT value FROM internal.marks WHERE name = ?", name)
    return parse_json(found[0]["value"]) if found else None


def write_mark(database: Database, name: str, value: Json) -> None:
    with database.writing() as tables:
        put_mark(tables, name, value)


def put_mark(tables: Transaction, name: str, value: Json) -> None:
    tables.delete("marks", "name", [name])
    tables.insert("marks", [{"name": name, "value": dump_json(value)}])


def drop_mark(database: Database, name: str) -> None:
    with database.writing() as tables:
        tables.delete("marks", "name", [name])
