"""Runs one untrusted query on rows that are handed to it, in a locked-down SQLite in memory.

The query can only read those rows and call plain functions. Its steps, time, memory and rows are
limited. Writes never get here: `writing` asks for their new values with a query.
"""

import math
import re
import sqlite3
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import psutil

from afterrun.model.values import Json, dump_json
from afterrun.replay.simulators.sql.problems import Unseen
from afterrun.replay.simulators.sql.schema import Column
from afterrun.replay.simulators.sql.values import moment

MAX_STEPS = 10_000_000
MAX_SECONDS = 5
MAX_MEMORY = 256 * 2**20
MAX_ROWS = 10_000
MAX_CHARACTERS = 5_000_000

_STEPS_BETWEEN_CHECKS = 200
_SPARE_LENGTH = 20_000
_MAX_LIKE_WORK = 10_000_000
_FUNCTIONS = re.compile(
    "abs|avg|ceil|ceiling|char|coalesce|concat|concat_ws|count|cume_dist|date|datetime|dense_rank"
    "|exp|first_value|floor|format|group_concat|hex|ifnull|iif|instr|julianday|lag|last_value"
    "|lead|length|like|ln|log|log10|log2|lower|ltrim|max|min|mod|nth_value|ntile|nullif|pi|pow"
    "|percent_rank|power|printf|quote|rank|replace|round|row_number|rtrim|sign|sqrt|strftime|sum"
    r"|string_agg|substr|substring|time|total|trim|trunc|typeof|unicode|unixepoch|upper|json\w*|->>?"
)
_AFFINITIES = {"integer": "INTEGER", "real": "REAL", "text": "TEXT", "uuid": "TEXT", "": ""}


@dataclass
class Rows:
    """A table to run a query on."""

    columns: Mapping[str, Column]
    rows: Sequence[Mapping[str, Json]]


class Engine:
    def __init__(self, dialect: str) -> None:
        self._dialect = dialect
        self._connection: sqlite3.Connection | None = None
        self._budget = _Budget()

    def renew_budget(self) -> None:
        """Start counting anew. All queries that one call needs share a budget."""
        self._budget = _Budget()

    def run(
        self, query: str, tables: Mapping[str, Rows], *, shaken: bool = False
    ) -> list[list[Json]]:
        """Return a query's rows, or raise Unseen.

        `shaken` changes what SQL leaves open: the order of rows, how a server sorts words and, if
        the dialect is not known, whether LIKE heeds case.
        """
        connection = self._connection = self._connection or self._connect()
        try:
            is_loose = self._dialect == "sqlite" or ignores_case(self._dialect)
            heeds_case = not is_loose if self._dialect else shaken
            for arguments in (2, 3):
                connection.create_function("like", arguments, partial(_like, heeds_case))
            connection.execute("BEGIN")
            widths = [self._load(connection, *table, shaken) for table in tables.items()]
            longest = 2 * (sum(widths) + len(query.encode())) + _SPARE_LENGTH
            return self._guarded(connection, query, set(tables), longest)
        except (sqlite3.Error, OverflowError, ValueError, MemoryError) as error:
            cause = "it needs too many steps" if "interrupt" in str(error) else str(error)[:200]
            raise Unseen(f"the simulator's engine cannot run it ({cause})") from None
        finally:
            connection.set_authorizer(None)
            connection.set_progress_handler(None, 0)
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 4 * MAX_CHARACTERS)
            connection.rollback()

    def syntax_error(self, text: str) -> str | None:
        """Return what SQLite says if it cannot parse a statement. Nothing of it is run."""
        connection = self._connection = self._connection or self._connect()
        connection.set_authorizer(lambda *_: sqlite3.SQLITE_DENY)
        try:
            connection.execute(f"EXPLAIN {text}").close()
        except (sqlite3.Error, ValueError) as error:
            is_syntax = re.match(
                r"near .*: syntax error$|incomplete input|unrecognized", str(error)
            )
            return str(error) if is_syntax else None
        finally:
            connection.set_authorizer(None)
        return None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _connect(self) -> sqlite3.Connection:
        # A trial's calls come one at a time, but not all from one thread.
        connection = sqlite3.connect(
            ":memory:", isolation_level=None, check_same_thread=False, cached_statements=0
        )
        connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.create_collation("moments", _compare_moments)
        connection.create_collation("words", _compare_words)
        if self._dialect != "sqlite":
            connection.create_function("lower", 1, lambda v: v.lower() if type(v) is str else v)
            connection.create_function("upper", 1, lambda v: v.upper() if type(v) is str else v)
        return connection

    def _load(self, connection: sqlite3.Connection, name: str, table: Rows, shaken: bool) -> int:
        """Create a table, and return how many bytes all of its values have."""
        columns = [f"{_quoted(n)} {self._traits(one, shaken)}" for n, one in table.columns.items()]
        connection.execute(f"CREATE TABLE {_quoted(name)} ({', '.join(columns) or 'x'})")
        rows = [[_stored(row.get(n)) for n in table.columns] or [0] for row in table.rows]
        marks = ", ".join("?" * max(len(columns), 1))
        insert = f"INSERT INTO {_quoted(name)} VALUES ({marks})"
        connection.executemany(insert, rows[::-1] if shaken else rows)
        return sum(len(str(value).encode()) + 9 for row in rows for value in row)

    def _traits(self, column: Column, shaken: bool) -> str:
        kind = column.type.kind
        if self._dialect == "sqlite":
            return _AFFINITIES.get(kind, "NUMERIC") + " COLLATE NOCASE" * column.ignores_case
        if kind in ("date", "time"):
            return "TEXT COLLATE moments"
        if kind in ("text", ""):
            is_loose = column.ignores_case or ignores_case(self._dialect)
            collation = "NOCASE" if is_loose else "words" if shaken else "BINARY"
            return f"{_AFFINITIES[kind]} COLLATE {collation}"
        return _AFFINITIES.get(kind, "REAL" if kind == "decimal" else "")

    def _guarded(
        self, connection: sqlite3.Connection, query: str, tables: set[str], longest: int
    ) -> list[list[Json]]:
        def allowed(action: int, first: str | None, second: str | None, *_: str | None) -> int:
            is_allowed = (
                action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_RECURSIVE)
                # Counting the rows of a subquery is a read with no column.
                or (action == sqlite3.SQLITE_READ and (first in tables or not second))
                or (action == sqlite3.SQLITE_FUNCTION and _FUNCTIONS.fullmatch(second or ""))
            )
            return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY

        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, min(longest, MAX_CHARACTERS))
        connection.set_authorizer(allowed)
        connection.set_progress_handler(self._budget.is_spent, _STEPS_BETWEEN_CHECKS)
        cursor, size = connection.execute(query), 0
        rows: list[list[Json]] = []
        try:
            for row in cursor:
                size += sum(len(value) for value in row if isinstance(value, str))
                if len(rows) >= MAX_ROWS or size > MAX_CHARACTERS:
                    raise Unseen(
                        f"it gives over {MAX_ROWS:,} rows or {MAX_CHARACTERS:,} characters"
                    )
                if any(type(v) is bytes or (type(v) is float and math.isinf(v)) for v in row):
                    raise Unseen("it gives a value that JSON cannot hold")
                rows.append(list(row))
        finally:
            cursor.close()
        return rows


class _Budget:
    def __init__(self) -> None:
        self._steps = 0
        self._began: float | None = None
        self._memory: int | None = None

    def is_spent(self) -> bool:
        self._steps += _STEPS_BETWEEN_CHECKS
        self._began = self._began or time.thread_time()
        # SQLite's own limit on memory holds for the whole process, and can never be raised again.
        if self._steps % (5 * _STEPS_BETWEEN_CHECKS) == 0:
            used = psutil.Process().memory_info().rss
            self._memory = self._memory or used
            if used - self._memory > MAX_MEMORY:
                return True
        return self._steps > MAX_STEPS or time.thread_time() - self._began > MAX_SECONDS


def is_function(name: str) -> bool:
    """Return whether every SQLite has a function of this name."""
    others = ("last_insert_rowid", "changes", "random", "randomblob", "zeroblob")
    return name in others or bool(_FUNCTIONS.fullmatch(name))


def ignores_case(dialect: str) -> bool:
    """Return whether the database's default is to compare text without regard to case."""
    return dialect in ("mysql", "tsql")


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _stored(value: Json) -> Json:
    return dump_json(value) if isinstance(value, dict | list) else value


def _like(heeds_case: bool, pattern: Json, text: Json, escape: Json = "") -> bool | None:
    """Stand in for SQLite's LIKE, which can take exponential time and cannot be interrupted."""
    if None in (pattern, text, escape):
        return None
    pattern, text, escape = str(pattern), str(text), str(escape)
    if len(pattern) * max(len(text), len(pattern)) > _MAX_LIKE_WORK or len(escape) > 1:
        raise ValueError("the pattern cannot be matched")
    return bool(_like_expression(pattern, escape, heeds_case).fullmatch(text))


@lru_cache(maxsize=64)
def _like_expression(pattern: str, escape: str, heeds_case: bool) -> re.Pattern[str]:
    parts, signs = [""], iter(pattern)
    for sign in signs:
        if sign == escape:
            parts[-1] += re.escape(next(signs, "")) or "(?!)"
        elif sign == "%":
            parts.append("")
        else:
            parts[-1] += "." if sign == "_" else re.escape(sign)
    # The first place where a middle part fits is as good as any, so no other is tried.
    middle = "".join(f"(?>.*?{part})" for part in parts[1:-1])
    last = f".*{parts[-1]}" if len(parts) > 1 else ""
    flags = re.DOTALL | re.ASCII | (re.NOFLAG if heeds_case else re.IGNORECASE)
    return re.compile(parts[0] + middle + last, flags)


def _compare_moments(one: str, other: str) -> int:
    left, right = moment(one), moment(other)
    if left is None or right is None:
        raise ValueError("a date is compared with other text")
    return (left > right) - (left < right)


def _compare_words(one: str, other: str) -> int:
    left, right = ((re.sub(r"[\W_]", "", t.casefold()), t.swapcase(), t) for t in (one, other))
    return (left > right) - (left < right)
