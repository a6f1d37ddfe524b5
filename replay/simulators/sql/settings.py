"""The form of an SQL tool's settings in evals/tools.yaml, and of a task's `seeds.sql`."""

from typing import Any, Literal

from afterrun.project.yaml_files import Section
from afterrun.replay.simulators.sql.problems import ErrorKind
from afterrun.replay.simulators.text.tables import TableStyle

Dialect = Literal[
    "", "sqlite", "postgres", "mysql", "tsql", "oracle", "duckdb", "snowflake", "bigquery"
]
Extent = Literal["some columns", "all columns", "everything"]
Situation = Literal["rows", "no_rows", "insert", "update", "delete", "returning", "other"]

MEETS = "_meets"
"""The key in a seed's row for the conditions that it is known to meet."""


class TableEntry(Section):
    create: str
    """A CREATE TABLE with what is known."""
    known: Extent = "everything"
    repeats_ids: bool = False
    """Whether a column that is named like its key is none, as in a log or a view."""
    guards_deletes: bool | None = None
    """Whether the database keeps to the foreign keys that point at the table."""
    statuses: list[str] = []
    """The words that a column such as `status` was seen to accept, as `column.word`."""


class Cells(Section):
    """How a reply spells values that its format has no one way to spell."""

    none: str | None = None
    """What a table in text shows for NULL."""
    booleans: tuple[str, str] | None = None
    quoted: dict[Literal["decimal", "bigint"], bool] = {}
    """Whether JSON holds these kinds of number as text."""


class Settings(Section):
    does: Literal["query", "list_tables", "describe", "check"] = "query"
    argument: str = ""
    """The argument that holds the statement, or the names of the tables to describe."""
    parameters: str = ""
    limit: str = ""
    """The argument that limits how many rows are shown."""
    ignores: list[str] = []
    dialect: Dialect = ""
    writes: bool | None = None
    """Whether the tool accepts writes. With None, a write is a gap."""
    several: bool = False
    """Whether it accepts several statements in one call."""
    keeps_transactions: bool = False
    """Whether a transaction lasts from one call to the next."""
    side_effects: bool = True
    """Whether triggers, or cascades that `tables` does not show, may change other tables."""
    replies: dict[Situation, Any] = {}
    errors: dict[ErrorKind | Literal["read_only"], Any] = {}
    style: TableStyle | None = None
    cells: Cells = Cells()
    shows: dict[str, Any] = {}
    """Its replies about the schema, by the table or the query that was asked for."""
    has_samples: bool = False
    """Whether its real replies also hold sample rows, which `shows` leaves out."""
    tables: list[TableEntry] = []
    """What is known of the schema. All SQL tools share it, whichever holds it."""
    table_names: list[str] = []
    """The names of all of the database's tables, if those were shown."""


class KeptResult(Section):
    query: str
    columns: list[str]
    types: list[str] = []
    rows: list[list[Any]]


class Seed(Section):
    dialect: Dialect = ""
    tables: list[TableEntry] = []
    rows: dict[str, list[dict[str, Any]]] = {}
    complete: dict[str, list[str]] = {}
    """For each table, the conditions for which `rows` has every row that meets them."""
    next_ids: dict[str, int] = {}
    results: list[KeptResult] = []
    shows: dict[str, dict[str, Any]] = {}
    """Each tool's replies about the schema that hold data too."""
    arguments: dict[str, dict[str, Any]] = {}
    """Each tool's further arguments, such as the name of the database."""
    unexplained: list[str] = []
    """Statements that the real database refused or accepted against all that is known."""
    may_be_negative: list[str] = []
    """The columns, as `table.column`, that the real database let fall below zero."""
    order_is_unknown: bool = False
    """Whether rows came in an order that the simulator would not have given them."""
