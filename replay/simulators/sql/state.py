"""A database that is known in part: some cells of some rows, and which sets of rows are whole.

Two things always hold. No real row is held twice. And each real row that meets a `whole` set of
conditions is held and is known to meet them, so a held row that is not known to meet them does not.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from sqlglot import exp

from afterrun.model.outcome import RecordWrite
from afterrun.model.values import Json
from afterrun.replay.simulators.sql.binding import TABLE, column_node
from afterrun.replay.simulators.sql.conditions import Condition
from afterrun.replay.simulators.sql.engine import Engine, Rows, ignores_case
from afterrun.replay.simulators.sql.portability import for_sqlite
from afterrun.replay.simulators.sql.problems import Unseen
from afterrun.replay.simulators.sql.schema import Column, Schema, Table
from afterrun.replay.simulators.sql.statements import Node
from afterrun.replay.simulators.sql.values import UNKNOWN, comparable

Whole = frozenset[Condition]

_MAX_BRANCHES = 2000


@dataclass
class Known:
    """What is known of one row at one time."""

    cells: dict[str, Json] = field(default_factory=dict)
    meets: set[Condition] = field(default_factory=set)
    """Conditions that it is known to meet, though its cells do not show that."""
    guessed: set[str] = field(default_factory=set)
    """The cells that the database makes up, such as a fresh id or a time."""

    def copy(self) -> "Known":
        return Known(dict(self.cells), set(self.meets), set(self.guessed))


@dataclass(eq=False)
class Row:
    start: Known | None
    """The row before the agent acted. None if the agent created it."""
    now: Known
    is_gone: bool = False
    written: set[str] = field(default_factory=set)
    """The columns that may have been written since the start."""
    touches: tuple[RecordWrite, ...] = ()
    doubt: str = ""
    """Why it is not known whether a write reached the row."""
    has_fresh_key: bool = False

    def copy(self) -> "Row":
        start = self.start and self.start.copy()
        return replace(self, start=start, now=self.now.copy(), written=set(self.written))


@dataclass
class Held:
    """What is known of one table's rows."""

    table: Table
    rows: list[Row] = field(default_factory=list)
    whole: set[Whole] = field(default_factory=set)
    whole_at_start: set[Whole] = field(default_factory=set)
    next_id: int | None = None
    """The id that the first inserted row gets."""
    ids_used: int = 0
    written: set[str] = field(default_factory=set)
    """The columns that were written in any row. `*` stands for an insert or a delete."""
    unseen_written: set[str] = field(default_factory=set)
    """The same, for rows that are not held."""
    unsure: set[str] = field(default_factory=set)
    """The columns set by a write that an unknown rule may have refused."""
    unseen_writes: tuple[RecordWrite, ...] = ()
    unseen_values: dict[str, Json] | None = None
    """What was set in rows that are not held, if there were such rows for certain."""

    @property
    def name(self) -> str:
        return self.table.name.lower()

    @property
    def live(self) -> list[Row]:
        return [row for row in self.rows if not row.is_gone]

    def copy(self) -> "Held":
        return replace(
            self,
            rows=[row.copy() for row in self.rows],
            whole=set(self.whole),
            whole_at_start=set(self.whole_at_start),
            written=set(self.written),
            unseen_written=set(self.unseen_written),
            unsure=set(self.unsure),
        )


@dataclass
class Selection:
    """The held rows that meet some conditions, and those that may."""

    sure: list[Row]
    maybe: list[Row]
    is_whole: bool
    """Whether no row that is not held can meet them."""

    @property
    def is_exact(self) -> bool:
        return self.is_whole and not self.maybe


@dataclass
class Database:
    dialect: str
    schema: Schema
    has_all_tables: bool = False
    now: datetime | None = None
    tables: dict[str, Held] = field(default_factory=dict)
    kept: list[Any] = field(default_factory=list)
    """The results that the seed keeps, as `results.Kept`."""
    wants_keys: bool = False
    """Whether shown rows that have no key are passed over."""
    may_be_negative: set[str] = field(default_factory=set)
    last_id: tuple[Json, bool] | None = None
    """The id of the row that was inserted last, and whether it is a guess."""

    def __post_init__(self) -> None:
        self.engine = Engine(self.dialect)

    def held(self, name: str) -> Held:
        if name not in self.tables:
            self.tables[name] = Held(self.schema[name])
        return self.tables[name]

    def snapshot(self) -> dict[str, Held]:
        return {name: held.copy() for name, held in self.tables.items()}

    def select(self, held: Held, conditions: Sequence[Condition]) -> Selection:
        cover = self._cover(held, list(conditions), [_MAX_BRANCHES], {})
        rows = [row for row in held.live if cover is None or row in cover]
        truths = self.truths(held.table, [row.now for row in rows], conditions)
        sure = [row for row, truth in zip(rows, truths, strict=True) if truth]
        maybe = [row for row, truth in zip(rows, truths, strict=True) if truth is None]
        return Selection(sure, maybe, cover is not None)

    def truths(
        self, table: Table, rows: Sequence[Known], conditions: Iterable[Condition]
    ) -> list[bool | None]:
        """Return whether each row meets all of the conditions, or None where that is not known."""
        found: list[bool | None] = [True] * len(rows)
        for condition in sorted(conditions, key=lambda one: (not one.choices, one.text)):
            left = [at for at, truth in enumerate(found) if truth is not False]
            truths = self._truths(table, [rows[at] for at in left], condition)
            for at, truth in zip(left, truths, strict=True):
                found[at] = found[at] if truth else truth
        return found

    def members(self, held: Held, conditions: Iterable[Condition]) -> list[Row]:
        """Return the rows that are known to meet the conditions."""
        rows = held.live
        truths = self.truths(held.table, [row.now for row in rows], conditions)
        return [row for row, truth in zip(rows, truths, strict=True) if truth]

    def evaluate(self, table: Table, rows: Sequence[Known], node: Node) -> list[Json]:
        """Return an expression's value for each row, or UNKNOWN where it lacks a cell."""
        names = {column.name for column in node.find_all(exp.Column)}
        usable = [
            at
            for at, row in enumerate(rows)
            if names <= row.cells.keys() and names.isdisjoint(row.guessed - {*table.key})
        ]
        values = [UNKNOWN] * len(rows)
        if not usable or node.find(exp.Query):
            return values
        query = exp.Select(expressions=[node.copy()]).from_(exp.table_("held"), copy=False)
        for column in list(query.find_all(exp.Column)):
            column.replace(column_node(column.name, "held", table.name.lower()))
        given = Rows(columns_of(table, names), [rows[at].cells for at in usable])
        try:
            sql = for_sqlite(query, self.schema, self.dialect)
            found = self.engine.run(sql, {"held": given})
            if self.dialect != "sqlite" and node.find(exp.Like, exp.LT, exp.GT, exp.LTE, exp.GTE):
                others = self.engine.run(sql, {"held": given}, shaken=True)[::-1]
                found = [a if a == b else [UNKNOWN] for a, b in zip(found, others, strict=True)]
        except Unseen:
            return values
        for at, row in zip(usable, found, strict=True) if len(found) == len(usable) else ():
            values[at] = row[0]
        return values

    def _truths(self, table: Table, rows: list[Known], condition: Condition) -> list[bool | None]:
        found = self._plain_truths(table, rows, condition)
        if left := [at for at, truth in enumerate(found) if truth is None]:
            test = exp.Case(ifs=[exp.If(this=condition.node.copy(), true=exp.Literal.number(1))])
            values = self.evaluate(table, [rows[at] for at in left], test)
            for at, value in zip(left, values, strict=True):
                if value is not UNKNOWN:
                    found[at] = value == 1
                elif any(one.narrows(condition) for one in rows[at].meets):
                    found[at] = True
        if None in found and isinstance(condition.node, exp.Or):
            each = zip(*(self.truths(table, rows, one) for one in condition.branches), strict=True)
            for at, truths in enumerate(each):
                if found[at] is None:
                    found[at] = True if True in truths else None if None in truths else False
        return found

    def _plain_truths(
        self, table: Table, rows: list[Known], condition: Condition
    ) -> list[bool | None]:
        """Decide without the engine where a cell is simply compared with values of its own type."""
        if not condition.choices:
            return [None] * len(rows)
        name, values = condition.choices
        types, allowed = set(map(type, values)), set(values)
        is_plain = types <= {int} or (types == {str} and self.is_literal(table, name))
        return [
            row.cells[name] in allowed
            if is_plain
            and type(row.cells.get(name)) in types
            and (name not in row.guessed or name in table.key)
            else (None if values else False)
            for row in rows
        ]

    def is_literal(self, table: Table, name: str) -> bool:
        """Return whether a column's texts are equal only if they are spelled the same."""
        column = table.columns.get(name, Column(name))
        is_dated = self.dialect != "sqlite" and column.type.kind in ("date", "time", "uuid")
        return not (column.ignores_case or ignores_case(self.dialect) or is_dated)

    def _cover(
        self,
        held: Held,
        conditions: list[Condition],
        budget: list[int],
        seen: dict[Whole, set[Row]],
    ) -> set[Row] | None:
        """Return held rows among which are all real rows that meet the conditions, or None."""
        if any(one.choices and not one.choices[1] for one in conditions):
            return set()
        pinned = {c.choices[0]: c for c in conditions if c.choices and len(c.choices[1]) == 1}
        for key in (key for key in held.table.keys if pinned.keys() >= {*key}):
            pins = [pinned[name] for name in key]
            if rows := self.members(held, pins):
                return set(rows)
        example = Known({n: c.choices[1][0] for n, c in pinned.items() if c.choices}, {*conditions})
        covers = []
        for whole in held.whole:
            if all(self._follows(held.table, one, conditions, example) for one in whole):
                seen[whole] = seen.get(whole) or set(self.members(held, whole))
                covers.append(seen[whole])
        if covers:
            return set.intersection(*covers)
        for split in (one for one in conditions if one.branches):
            rest, found = [one for one in conditions if one is not split], set[Row]()
            for branch in split.branches:
                budget[0] -= 1
                part = self._cover(held, rest + branch, budget, seen) if budget[0] > 0 else None
                if part is None:
                    break
                found |= part
            else:
                return found
        return None

    def _follows(self, table: Table, wanted: Condition, given: list[Condition], row: Known) -> bool:
        if any(one.narrows(wanted) for one in given):
            return True
        # Where case is ignored, `name = 'ana'` does not say how the name is spelled.
        texts = (name for name in wanted.columns if isinstance(row.cells.get(name), str))
        is_plain = wanted.choices or all(self.is_literal(table, name) for name in texts)
        return bool(is_plain and self.truths(table, [row], [wanted])[0])


def columns_of(table: Table, names: Iterable[str]) -> dict[str, Column]:
    return {name: table.columns.get(name, Column(name)) for name in sorted(names)}


def key_of(table: Table, row: Known, key: tuple[str, ...] | None = None) -> tuple[Json, ...] | None:
    """Return the values of a row's key, or None if one is unknown or NULL."""
    values = tuple(comparable(row.cells.get(name)) for name in key or table.key)
    return values if values and None not in values else None


def columns_read(tree: Node) -> dict[str, set[str]]:
    """Return the columns that a bound query reads, by table. `*` stands for all of them."""
    found: dict[str, set[str]] = {
        t.meta[TABLE]: set() for t in tree.find_all(exp.Table) if t.meta.get(TABLE)
    }
    is_starred = any(not isinstance(star.parent, exp.Count) for star in tree.find_all(exp.Star))
    for column in tree.find_all(exp.Column):
        found.get(column.meta.get(TABLE, ""), set()).add(column.name)
    return {table: {"*"} if is_starred else names for table, names in found.items()}
