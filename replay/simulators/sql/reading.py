"""Answers a query from the rows that are held, if those are all that it needs.

For each table that the query names, the conditions on it must pick rows that are wholly known, and
those rows must have each column that the query uses. The engine then runs it on just those rows.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

from sqlglot import exp

from afterrun.model.values import Json, decoded
from afterrun.replay.simulators.sql.binding import (
    TABLE,
    name_node,
    outputs_of,
    own_nodes,
    sources_of,
)
from afterrun.replay.simulators.sql.conditions import (
    Condition,
    as_text,
    conditions_in,
    conjuncts,
    one_of,
)
from afterrun.replay.simulators.sql.engine import Rows
from afterrun.replay.simulators.sql.portability import for_sqlite, type_in
from afterrun.replay.simulators.sql.problems import Unseen
from afterrun.replay.simulators.sql.results import Result, recalled
from afterrun.replay.simulators.sql.state import (
    Database,
    Held,
    Row,
    Selection,
    columns_of,
    columns_read,
)
from afterrun.replay.simulators.sql.statements import Node, literal
from afterrun.replay.simulators.sql.values import Type, comparable

POSITION = "row position"
"""A column that any table has for the simulator's own queries: the row's place in `Held.rows`."""

_MAX_TABLES = 64
_NAMING = re.compile(r"name$|mail|title|label|phone|login|slug|sku|isbn|reference|number")
_ORDER_MATTERS = (exp.Order, exp.Limit, exp.AggFunc, exp.Group, exp.Window, exp.Distinct)

Side = tuple[str, str]
"""An alias and one of its columns."""


@dataclass
class Shape:
    """What the WHERE and the joins of one SELECT say about its tables, which go by alias."""

    tables: dict[str, Held] = field(default_factory=dict)
    own: dict[str, list[Condition]] = field(default_factory=dict)
    """The conditions that each table's rows must meet to make a difference."""
    own_nodes: list[Node] = field(default_factory=list)
    equal: list[tuple[Side, Side]] = field(default_factory=list)
    """Pairs in which the first column must have a value of the second."""
    optional: set[str] = field(default_factory=set)
    """The tables for which an outer join may fill in NULLs."""
    has_more: bool = False
    """Whether anything else filters or multiplies the rows."""


def shape_of(db: Database, select: Node) -> Shape:
    shape, joins = Shape(), select.args.get("joins") or []
    for source in sources_of(select):
        if name := source.meta.get(TABLE):
            shape.tables[source.alias], shape.own[source.alias] = db.held(name), []
        else:
            shape.has_more = True
    if any(join.side not in ("", "LEFT") for join in joins):
        shape.optional, shape.has_more = set(shape.tables), True
        return shape
    shape.optional = {join.this.alias for join in joins if join.side}
    required = shape.tables.keys() - shape.optional
    clauses = [(select.args.get("where"), required)]
    clauses += [(j.args.get("on"), {j.this.alias} if j.side else required) for j in joins]
    for clause, narrowed in clauses:
        for node in conjuncts(clause):
            aliases = {column.table for column in node.find_all(exp.Column)}
            sides = [node.this, node.expression] if isinstance(node, exp.EQ) else []
            if (
                len(aliases) == 1
                and aliases <= narrowed & shape.own.keys()
                and not node.find(exp.Query)
            ):
                shape.own[aliases.pop()] += conditions_in(node, db.dialect)
                shape.own_nodes.append(node)
            elif len(aliases) == 2 and sides and all(isinstance(s, exp.Column) for s in sides):
                one, other = ((side.table, side.name) for side in sides)
                pairs = [p for p in ((one, other), (other, one)) if p[0][0] in narrowed]
                shape.equal += [pair for pair in pairs if pair[0][0] in shape.tables]
                shape.has_more |= not pairs or (len(pairs) == 1 and narrowed is required)
            else:
                shape.has_more = True
    return shape


def read(db: Database, query: Node) -> Result:
    """Return the result of a bound query, or raise Unseen."""
    if (result := recalled(db, query)) is not None:
        return result
    outputs = outputs_of(query)
    types = [type_in(output, db.schema, db.dialect) for output in outputs]
    plan = _Plan(db, query.copy())
    sql, tables = plan.finished()
    rows = db.engine.run(sql, tables)
    result = Result([[*map(_typed, row, types)] for row in rows], outputs, types)
    is_shakable = query.find(*_ORDER_MATTERS) or db.dialect != "sqlite"
    if is_shakable and any(len(table.rows) > 1 for table in tables.values()):
        other = db.engine.run(sql, tables, shaken=True)
        one, two = ([tuple(map(comparable, row)) for row in each] for each in (rows, other))
        result.is_guess = one != two if query.args.get("order") else Counter(one) != Counter(two)
    if plan.assumption and not rows:
        raise plan.assumption
    result.is_guess |= plan.assumption is not None or _reads_an_unsure_write(db, query)
    _mark_guesses(db, result, query, plan.guesses)
    return result


def _reads_an_unsure_write(db: Database, query: Node) -> bool:
    unsure = {name: held.unsure for name, held in db.tables.items() if held.unsure}
    used = columns_read(query) if unsure else {}
    return any(used[name] & {"*", *unsure[name]} for name in unsure.keys() & used.keys())


def _typed(value: Json, type_: Type) -> Json:
    """Return a value from the engine in the form in which it is held."""
    if type_.kind == "boolean" and value in (0, 1):
        return bool(value)
    return decoded(value) if type_.kind == "json" else value


def _mark_guesses(
    db: Database, result: Result, query: Node, guesses: dict[Side, set[Json]]
) -> None:
    """Note the cells that may differ from the real ones."""
    plain = [output.unalias() for output in result.outputs]
    for column in query.find_all(exp.Column):
        if (column.table, column.name) in guesses and not any(column is one for one in plain):
            # A fresh id finds its own row whatever it is, and sorts last.
            is_key = column.name in db.schema[column.meta[TABLE]].key
            is_harmless = is_key and isinstance(column.parent, exp.EQ | exp.Ordered | exp.Count)
            result.is_guess |= not is_harmless
    for at, (output, type_) in enumerate(zip(plain, result.types, strict=True)):
        is_column = isinstance(output, exp.Column)
        values = guesses.get((output.table, output.name), set()) if is_column else set()
        held = db.tables.get(output.meta.get(TABLE, "")) if is_column else None
        for number, row in enumerate(result.rows):
            value = row[at]
            if db.dialect == "sqlite":
                if type_.kind in ("boolean", "json"):  # SQLite has no such types
                    row[at] = _plain(value)
                is_unsure = False
            else:
                is_unsure = value is not None and (
                    (type_.kind == "decimal" and type_.places is None and not is_column)
                    or (type_.kind == "" and not is_column and not isinstance(value, str))
                    or (type_.kind == "time" and bool(held and held.written & {"*", output.name}))
                )
            if is_unsure or comparable(value) in values:
                result.guessed.add((number, at))


def _plain(value: Json) -> Json:
    return int(value) if isinstance(value, bool) else value


def fold(db: Database, root: Node, may_guess: bool = False) -> bool:
    """Put values in place of the subqueries under a node that stand alone and are known.

    Return whether any of those values is a guess.
    """
    has_guessed = False
    for query in [one for one in own_nodes(root) if isinstance(one, exp.Select | exp.SetOperation)]:
        inside = {source.alias for source in query.find_all(exp.Table, exp.Subquery)}
        stands_alone = all(column.table in inside for column in query.find_all(exp.Column))
        if not stands_alone or not all(t.meta.get(TABLE) for t in query.find_all(exp.Table)):
            continue
        try:
            result = read(db, query)
        except Unseen:
            continue
        if result.is_guess and not may_guess:
            continue
        has_guessed |= result.is_guess
        holder, values = query.parent, [literal(row[0]) for row in result.rows]
        if isinstance(holder, exp.Exists):
            holder.replace(literal(bool(values)))
        elif len(result.outputs) != 1 or not isinstance(holder, exp.Subquery):
            continue
        elif isinstance(holder.parent, exp.In) and holder.arg_key == "query":
            holder.parent.set("expressions", values)
            holder.parent.set("query", None)
        elif len(values) <= 1 and not isinstance(holder.parent, exp.Any | exp.All):
            holder.replace(values[0] if values else literal(None))
    for call in list(root.find_all(exp.Anonymous)):
        is_last_id = call.name.lower() in ("last_insert_rowid", "last_insert_id", "lastval")
        if is_last_id and db.last_id and root.find_ancestor(exp.DML):
            call.replace(literal(db.last_id[0]))
    return has_guessed


class _Plan:
    """Finds the rows that a query needs, and points its tables at them."""

    def __init__(self, db: Database, query: Node) -> None:
        self._db, self._query = db, query
        self._rows: dict[str, tuple[Held, list[Row]]] = {}
        self.guesses: dict[Side, set[Json]] = {}
        self.assumption: Unseen | None = None
        """What is missing, if the rows are only likely to be all."""
        if sum(1 for _ in query.find_all(exp.Table, exp.Select)) > _MAX_TABLES:
            raise Unseen(f"it has over {_MAX_TABLES} tables and subqueries")
        self._visit(query)

    def finished(self) -> tuple[str, dict[str, Rows]]:
        """Return the SQL for the engine, and its tables."""
        needed: dict[str, set[str]] = {alias: set() for alias in self._rows}
        for column in self._query.find_all(exp.Column):
            needed.get(column.table, set()).add(column.name)
        tables = {f"held {alias}": self._table(alias, needed[alias]) for alias in self._rows}
        for table in self._query.find_all(exp.Table):
            if table.alias in self._rows:
                table.set("this", name_node(f"held {table.alias}"))
        return for_sqlite(self._query, self._db.schema, self._db.dialect), tables

    def _table(self, alias: str, names: set[str]) -> Rows:
        held, rows = self._rows[alias]
        for row in rows:
            if lacking := sorted(names - row.now.cells.keys() - {POSITION}):
                cause = f"{held.name}.{lacking[0]} was not seen in every row that it needs"
                raise Unseen(cause, held.name, tuple(lacking))
            for name in names & row.now.guessed:
                self.guesses.setdefault((alias, name), set()).add(comparable(row.now.cells[name]))
        places = {row: at for at, row in enumerate(held.rows)}
        cells = [row.now.cells | {POSITION: places[row]} for row in rows]
        key = held.table.key
        if self._db.dialect == "postgres":  # it stores a row anew when it is written
            steps = [max((t.write.step or 0 for t in row.touches), default=-1) for row in rows]
            cells = [one for _, one in sorted(zip(steps, cells, strict=True), key=lambda p: p[0])]
        elif len(key) == 1 and all(type(one.get(key[0])) is int for one in cells):
            cells.sort(key=lambda one: one[key[0]])
        return Rows(columns_of(held.table, names), cells)

    def _visit(self, query: Node) -> None:
        if isinstance(query, exp.Select):
            if query.is_star:
                raise Unseen("not all columns that * stands for were seen")
            joins = query.args.get("joins") or []
            for clause in [query.args.get("where"), *(join.args.get("on") for join in joins)]:
                if clause and fold(self._db, clause, may_guess=True):
                    self.assumption = Unseen("the rows of one of its subqueries are not certain")
            self._settle(shape_of(self._db, query))
        for part in list(query.iter_expressions()):
            for node in list(own_nodes(part)):
                if isinstance(node, exp.Select | exp.SetOperation):
                    self._visit(node)

    def _settle(self, shape: Shape) -> None:
        """Narrow each table by the values that its joins allow, until nothing changes."""
        found: dict[str, Selection] = {}
        tried: dict[str, list[Condition]] = {}
        for turn in range(4 * len(shape.tables)):
            for alias, held in shape.tables.items():
                if turn == 2 * len(shape.tables) and _is_named(found[alias], shape.own[alias]):
                    self.assumption = unseen_rows(held, tried[alias], found[alias])
                    found[alias] = Selection(found[alias].sure, [], True)
                conditions = shape.own[alias] + self._joined(alias, shape, found)
                if tried.get(alias) != conditions and not (
                    alias in found and found[alias].is_exact
                ):
                    tried[alias], found[alias] = conditions, self._db.select(held, conditions)
        for alias, held in shape.tables.items():
            if not found[alias].is_exact:
                raise unseen_rows(held, tried[alias], found[alias])
            self._rows[alias] = held, found[alias].sure
        for node in shape.own_nodes:
            node.replace(literal(True))

    def _joined(self, alias: str, shape: Shape, found: dict[str, Selection]) -> list[Condition]:
        conditions = []
        for (own, column), (other, name) in shape.equal:
            selection = found.get(other)
            rows = self._rows[other][1] if other in self._rows else None
            if selection and selection.is_whole:
                rows = selection.sure + selection.maybe
            if own == alias and rows is not None and all(name in row.now.cells for row in rows):
                values = [row.now.cells[name] for row in rows]
                conditions.append(one_of(column, values, self._db.dialect))
        return conditions


def _is_named(found: Selection, conditions: list[Condition]) -> bool:
    """Return whether the conditions spell out the name of one held row, which few others share."""
    if found.is_exact or len(found.sure) != 1:
        return False
    for one in conditions:
        if isinstance(one.node, exp.EQ | exp.Like | exp.ILike) and not one.node.args.get("negate"):
            texts = {text.name.strip("%").casefold() for text in one.node.find_all(exp.Literal)}
            cells = (found.sure[0].now.cells.get(n) for n in one.columns if _NAMING.search(n))
            if any(isinstance(cell, str) and cell.casefold() in texts for cell in cells):
                return True
    return False


def unseen_rows(held: Held, conditions: list[Condition], selection: Selection) -> Unseen:
    """Return why it is not known which rows meet the conditions."""
    names = tuple(sorted({name for one in conditions for name in one.columns}))
    which = f" where {as_text(conditions)[:200]}" if conditions else ""
    if selection.is_whole:
        return Unseen(
            f"it is not known which rows of {held.name} are those{which}", held.name, names
        )
    return Unseen(f"not all rows of {held.name}{which} were seen", held.name, names)
