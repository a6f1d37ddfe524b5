"""Tells whether a reply is an error, and learns and gives the wording of errors."""

import re
from dataclasses import replace
from typing import Literal

from afterrun.model.tool_status import may_have_acted
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.simulators.protocol import Answer
from afterrun.replay.simulators.sql.problems import ErrorKind, Refused
from afterrun.replay.simulators.sql.rendering import Filling

Kind = ErrorKind | Literal["read_only"]

_MAX_LENGTH = 400
_RECOGNISED: dict[Kind, str] = {
    "no_column": r"no such column|table \S+ has no column named|column \S+ (?:of relation \S+ )?"
    r"does not exist|Unknown column",
    "no_table": r"no such table|relation \S+ does not exist|Table \S+ doesn't exist",
    "ambiguous": r"ambiguous column name|[Cc]olumn (?:reference )?\S+ (?:in \w+ \w+ )?is ambiguous",
    "unique": r"UNIQUE constraint failed|duplicate key value|Duplicate entry",
    "not_null": r"NOT NULL constraint failed|null value in column|Column \S+ cannot be null",
    "foreign_key": r"FOREIGN KEY constraint failed|(?:update or delete|insert or update) on table"
    r"|Cannot (?:delete|add) or update a (?:parent|child) row",
    "syntax": r"near \S+: syntax error|syntax error at|You have an error in your SQL syntax",
    "check": r"CHECK constraint failed|new row for relation|Check constraint \S+ is violated",
}
_READ_ONLY = re.compile(
    r"read.?only|only (?:\w+ )?select|select (?:\w+ )?only|(?:writes?|modif\w+).{0,30} not allowed",
    re.IGNORECASE,
)
_ERROR = re.compile(r"error\b|exception\b|\bfailed\b|denied|not allowed|not found", re.IGNORECASE)
# The rest of a database's message may quote values, so no template keeps it.
_REST = r"[^\n]*(?:\n(?:LINE \d|DETAIL|HINT|CONTEXT| +\^)[^\n]*)*"
_MESSAGES: dict[str, dict[ErrorKind, str]] = {
    "sqlite": {
        "syntax": "{}",
        "no_table": "no such table: {}",
        "no_column": "no such column: {}",
        "ambiguous": "ambiguous column name: {}",
        "unique": "UNIQUE constraint failed: {}",
        "not_null": "NOT NULL constraint failed: {}",
        "foreign_key": "FOREIGN KEY constraint failed",
        "check": "CHECK constraint failed: {}",
    },
    "postgres": {
        "no_table": 'relation "{}" does not exist',
        "no_column": 'column "{}" does not exist',
        "ambiguous": 'column reference "{}" is ambiguous',
        "unique": "duplicate key value violates unique constraint on {}",
        "not_null": 'null value in column "{}" violates not-null constraint',
        "foreign_key": 'the change to table "{}" violates foreign key constraint',
        "check": "new row violates check constraint {}",
    },
    "mysql": {
        "no_table": "Table '{}' doesn't exist",
        "no_column": "Unknown column '{}'",
        "ambiguous": "Column '{}' is ambiguous",
        "unique": "Duplicate entry for key '{}'",
        "not_null": "Column '{}' cannot be null",
        "foreign_key": "a foreign key constraint fails on {}",
        "check": "Check constraint '{}' is violated.",
    },
}


def error_text(call: ToolCall, has_rows: bool = False) -> str | None:
    """Return the words of a call's error, or None if it shows none."""
    result = call.result
    if call.error is not None:
        return call.error
    if isinstance(result, dict):
        says_so = any(result.get(key) for key in ("error", "errors", "isError", "is_error"))
        says_so |= any(result.get(key) is False for key in ("success", "ok"))
        if says_so or result.get("status") in ("error", "failed"):
            return " ".join(map(as_text, leaves(result)))
        result = next(iter(result.values())) if len(result) == 1 else None
    if not isinstance(result, str) or (has_rows and not re.match(r"(?i)\W*error:", result)):
        return None
    first = result.lstrip().partition("\n")[0][:_MAX_LENGTH]
    for given in (one for one in call.named_arguments.values() if isinstance(one, str) and one):
        first = first.replace(given, "")
    is_error = _ERROR.search(first) or _READ_ONLY.search(first) or kind_of(first)
    return result if is_error else None


def is_clean(call: ToolCall, words: str) -> bool:
    """Return whether an error shows that the statement did not run, as a timeout does not."""
    return kind_of(words) is not None or not may_have_acted(replace(call, error=words))


def kind_of(words: str) -> Kind | None:
    words = words[: 5 * _MAX_LENGTH]
    found = (kind for kind, pattern in _RECOGNISED.items() if re.search(pattern, words))
    return next(found, "read_only" if _READ_ONLY.search(words) else None)


def error_template(call: ToolCall, kind: Kind, statement: str, command: str) -> Json:
    """Return an error's wording without the database's own message, or None if it holds more."""

    def without_values(value: Json) -> Json:
        if isinstance(value, dict):
            return {name: without_values(item) for name, item in value.items()}
        if not isinstance(value, str):
            return value if isinstance(value, int | None) else "$unknown"
        text = value.replace(statement, "$statement")
        if kind != "read_only":
            text = re.sub(f"(?:{_RECOGNISED[kind]}){_REST}", "$message", text, count=1)
        text = re.sub(r"\[parameters: .*\]", "[parameters: $unknown]", text)
        text = re.sub(rf"(?<=execute ){command}\b", "$command", text)
        has_values = len(text) > _MAX_LENGTH or re.search(r"'.*'|@", text)
        return ("Error: $message" if "$message" in text else "$unknown") if has_values else text

    return without_values(call.result if call.error is None else {"$error": call.error})


def refusal(filling: Filling, refused: Refused) -> Answer:
    """Return the answer to a statement that the database refuses."""
    settings, kind = filling.settings, refused.kind
    table, colon, name = refused.name.rpartition(":") if kind == "no_column" else ("", "", "")
    message = _MESSAGES.get(settings.dialect, _MESSAGES["sqlite"])[kind].format(
        name or refused.name
    )
    if colon and settings.dialect == "sqlite":
        message = f"table {table} has no column named {name}"
    filling.words["message"] = message
    # A driver has one class of error for names, and another for constraints.
    names = ("no_table", "no_column", "ambiguous", "syntax")
    others = [one for one in settings.errors if one != "read_only"]
    alike = [one for one in others if (one in names) == (kind in names)]
    chosen = kind if kind in settings.errors else next(iter(alike + others), None)
    template = settings.errors[chosen] if chosen else "Error: $message"
    has_class = re.search(r"[a-z]Error|SQLITE_|[Ii]ntegrity|onstraint|\d", as_text(template))
    is_exact = settings.dialect == "sqlite" and chosen and (chosen in alike or not has_class)
    # SQLite quotes a CHECK as it was typed, and people space longer ones in many ways.
    is_exact = is_exact and (kind != "check" or len(refused.name.split()) <= 3)
    return filling.answer(template, not is_exact, refused=True)
