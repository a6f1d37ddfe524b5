"""Parses the text of a call into statements, and says what kind each one is."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any, Literal

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from afterrun.model.values import Json, dump_json
from afterrun.replay.simulators.sql.problems import Unseen

MAX_LENGTH = 100_000
MAX_STATEMENTS = 200
MAX_DEPTH = 100

Node = Any
"""A node of sqlglot's tree. Its arguments have no static types."""
Kind = Literal[
    "select", "catalog", "insert", "update", "delete", "begin", "commit", "rollback", "other"
]
WRITES = ("insert", "update", "delete")

_PARAMETER = re.compile(
    r"""'(?:[^']|'')*+'|"[^"]*+"|`[^`]*+`|--[^\n]*+|/\*.*?(?:\*/|\Z)|::"""
    r"|(?P<mark>\?\d{0,6}|%s|%%|%\(\w+\)s|[$:@]\w+)",
    re.DOTALL,
)
_CONTROL: dict[Kind, str] = {
    "begin": r"(?:begin|start)(?: (?:deferred|immediate|exclusive))?(?: (?:transaction|work))?",
    "commit": r"(?:commit|end)(?: (?:transaction|work))?",
    "rollback": r"rollback(?: (?:transaction|work))?",
}
_LOOKS = re.compile(
    r"(?:show|describe|desc) |explain (?!.*\banaly[sz]e\b)"
    r"|pragma (?:\w+\.)?(?:table_x?info|table_list|foreign_key_list|index_list|index_x?info"
    r"|database_list|foreign_keys$)"
)
_CATALOGS = re.compile(r"(?:sqlite_|pragma_|pg_|information_schema\.|sys\.)")
_WRITING_WORDS = re.compile(r"\b(?:into|insert|update|delete|merge|call|exec\w*)\b")
# sqlglot has no node for these, and they are known to change nothing.
_PURE = re.compile(
    r"now|age|date\w*|time\w*|julianday|unixepoch|to_(?:char|date|timestamp|json\w*)|jsonb?_\w+"
    r"|row_to_json|format_type|pg_(?:get_\w+|size_pretty|\w+_size|typeof)|(?:obj|col)_description"
    r"|cur(?:date|time)|last_insert_id|lastval|currval|database|version|total|field|uuid\w*"
)

# sqlglot logs each statement that it cannot parse in full, and those come from traces.
logging.getLogger("sqlglot").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Statement:
    """One statement, with its parameters filled in. Its tree is shared, so copy it to change it."""

    text: str
    kind: Kind
    tree: Node = None
    """None if it could not be parsed."""
    problem: str = "the statement could not be parsed"

    @property
    def only_reads(self) -> bool:
        return self.kind in ("select", "catalog")

    @property
    def command(self) -> str:
        """The word that says what it does, in capitals."""
        is_plain = self.kind in ("select", *WRITES)
        return (self.kind if is_plain else "".join(self.text.split(None, 1)[:1])).upper()

    @property
    def tables(self) -> set[str]:
        """The names of the tables that it mentions."""
        if self.tree is None:
            return set()
        own = {cte.alias.lower() for cte in self.tree.find_all(exp.CTE)}
        return {table_name(table).lower() for table in self.tree.find_all(exp.Table)} - own


def parse(text: str, dialect: str, parameters: Json = None) -> tuple[Statement, ...]:
    """Return the statements in a text, or raise Unseen if it cannot be taken apart."""
    if len(text) <= MAX_LENGTH and parameters not in (None, [], {}):
        text = _filled_in(text, parameters, dialect)
    if len(text) > MAX_LENGTH:
        raise Unseen(f"the statement is longer than {MAX_LENGTH:,} characters")
    return _parse(text, dialect)


@lru_cache(maxsize=512)
def _parse(text: str, dialect: str) -> tuple[Statement, ...]:
    pieces = list(_split(text, dialect))
    if not 0 < len(pieces) <= MAX_STATEMENTS:
        raise Unseen(f"a call must hold between 1 and {MAX_STATEMENTS} statements")
    return tuple(_statement(piece, dialect) for piece in pieces)


def _split(text: str, dialect: str) -> Iterator[str]:
    """Yield each statement, without the comments before it."""
    try:
        tokens = sqlglot.tokenize(text, read=dialect)
    except SqlglotError:
        raise Unseen("the statement could not be parsed") from None
    start = None
    for token in tokens:
        if token.token_type.name != "SEMICOLON":
            start = token.start if start is None else start
        elif start is not None:
            yield text[start : token.start].strip()
            start = None
    if start is not None:
        yield text[start:].strip()


def _statement(text: str, dialect: str) -> Statement:
    words = " ".join(text.lower().split())
    for kind, pattern in _CONTROL.items():
        if re.fullmatch(pattern, words):
            return Statement(text, kind)
    if _LOOKS.match(words):
        return Statement(text, "catalog")
    tree = parse_one(re.sub(r"(?i)^replace\b", "INSERT OR REPLACE", text), dialect)
    if tree is None:
        is_plain = words.startswith("select ") and "(" not in words
        return Statement(
            text, "select" if is_plain and not _WRITING_WORDS.search(words) else "other"
        )
    return Statement(text, _kind(tree, dialect), tree)


def parse_one(text: str, dialect: str) -> Node:
    """Return the tree of one statement or expression, or None."""
    try:
        tree = sqlglot.parse_one(text, read=dialect) if len(text) <= MAX_LENGTH else None
    except Exception:  # sqlglot raises more than its own errors on odd text
        return None
    level, depth = [tree] if tree else [], 0
    while level and (depth := depth + 1) <= MAX_DEPTH:
        level = [child for node in level for child in node.iter_expressions()]
    return None if level else tree


def _kind(tree: Node, dialect: str) -> Kind:
    for node in tree.walk():
        if node is not tree and isinstance(node, exp.DML | exp.Into | exp.NextValueFor):
            return "other"
        # A function of the database's own may write. SQLite has no such functions.
        is_own = isinstance(node, exp.Anonymous) and not _PURE.fullmatch(node.name.lower())
        if is_own and dialect != "sqlite":
            return "other"
    if isinstance(tree, exp.Query):
        names = (table_name(table).lower() for table in tree.find_all(exp.Table))
        return "catalog" if any(map(_CATALOGS.match, names)) else "select"
    if isinstance(tree, exp.Update) and not tree.expressions:
        return "other"
    kinds: dict[type, Kind] = {exp.Insert: "insert", exp.Update: "update", exp.Delete: "delete"}
    return kinds.get(type(tree), "other")


def is_harmless(statement: Statement) -> bool:
    """Return whether a statement is safe to send to a real database of any kind."""
    tree = statement.tree
    is_query = tree is not None and _kind(tree, "") in ("select", "catalog")
    # MySQL runs what is in a comment that starts with `/*!`.
    return is_query and not tree.find(exp.Lock) and not re.search(r"/\*M?!|\\", statement.text)


def table_name(table: Node) -> str:
    """Return a table's name, with its schema unless that is the default one."""
    name = str(table.name or getattr(table.this, "name", ""))
    is_default = table.db.lower() in ("", "main", "public", "dbo")
    return name if is_default else f"{table.db}.{name}"


def literal(value: Json) -> Node:
    """Return the node that spells a value."""
    if value is None or isinstance(value, bool):
        return exp.null() if value is None else exp.Boolean(this=value)
    if isinstance(value, int | float):
        return exp.Literal.number(value)
    return exp.Literal.string(value if isinstance(value, str) else dump_json(value))


def constant(node: Node) -> tuple[Json] | None:
    """Return the value that a node spells, in a tuple, or None if it is no plain constant."""
    node = node.unnest() if isinstance(node, exp.Paren) else node
    if isinstance(node, exp.Null | exp.Boolean):
        return (node.this if isinstance(node, exp.Boolean) else None,)
    if isinstance(node, exp.Neg) and (inner := constant(node.this)):
        return (-inner[0],) if type(inner[0]) in (int, float) else None
    if not isinstance(node, exp.Literal):
        return None
    if node.is_string:
        return (node.this,)
    if re.fullmatch(r"-?\d{1,18}", node.this):
        return (int(node.this),)
    return (float(node.this),) if re.fullmatch(r"-?\d{0,15}\.\d+", node.this) else None


def _filled_in(text: str, parameters: Json, dialect: str) -> str:
    """Return the text with a literal in place of each parameter."""
    if isinstance(parameters, str):
        try:
            parameters = json.loads(parameters)
        except (ValueError, RecursionError):
            raise Unseen("its parameters are neither a list nor a mapping") from None
    positions, size = count(), 0

    def value_of(match: re.Match[str]) -> str:
        nonlocal size
        if (mark := match["mark"]) is None or mark == "%%":
            return "%" if mark else match[0]
        name = mark[2:-2] if mark.startswith("%(") else "" if mark == "%s" else mark[1:]
        found: list[Json] = []
        if isinstance(parameters, dict):
            found = [parameters[key] for key in (name, mark) if key in parameters]
        elif isinstance(parameters, list):
            at = int(name[:6]) - 1 if name.isdecimal() else next(positions)
            found = parameters[at : at + 1] if at >= 0 else []
        if not found or isinstance(found[0], list | dict):
            raise Unseen(f"the parameter {mark} has no plain value")
        spelled = str(literal(found[0]).sql(dialect))
        if (size := size + len(spelled)) > MAX_LENGTH:
            raise Unseen(f"the statement is longer than {MAX_LENGTH:,} characters")
        return f"({spelled})" if spelled.startswith("-") else spelled

    return _PARAMETER.sub(value_of, text)
