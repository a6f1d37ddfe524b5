"""Learns rows from what the real database answered, and which sets of rows were shown whole."""

from dataclasses import dataclass, field
from typing import Any

from sqlglot import exp

from afterrun.model.values import Json
from afterrun.replay.simulators.sql.conditions import Condition, one_of
from afterrun.replay.simulators.sql.constraints import stored
from afterrun.replay.simulators.sql.portability import has_aggregate
from afterrun.replay.simulators.sql.problems import Unseen
from afterrun.replay.simulators.sql.reading import Shape, fold, shape_of
from afterrun.replay.simulators.sql.results import limit_of
from afterrun.replay.simulators.sql.state import Database, Held, Known, Row, key_of
from afterrun.replay.simulators.sql.statements import Node, constant
from afterrun.replay.simulators.sql.values import UNKNOWN, comparable

MAX_ROWS = 2000
"""How many rows of a table are held."""

_MAX_KEYLESS_ROWS = 200


class Contradiction(Exception):
    """Raised when the real database showed something else than what is held."""


def learn_from_query(db: Database, query: Node, rows: list[list[Json]], is_cut: bool) -> None:
    """Learn from the rows of a bound query. With `is_cut`, the tool may have left some out."""
    if not isinstance(query, exp.Select) or query.is_star:
        return
    query = query.copy()
    if where := query.args.get("where"):
        fold(db, where)
    shape, outputs = shape_of(db, query), [one.unalias() for one in query.expressions]
    limit, group = limit_of(query), query.args.get("group")
    is_limited = query.args.get("limit") and not (limit and len(rows) < limit)
    is_whole = not (is_cut or is_limited or shape.has_more)
    is_whole = is_whole and not any(map(query.args.get, ("offset", "having", "qualify")))
    if any(len(row) != len(outputs) for row in rows):
        return
    if not group and has_aggregate(query):
        counts = [v for row in rows for o, v in zip(outputs, row, strict=True) if _counts_rows(o)]
        if is_whole and len(shape.tables) == 1 and counts and type(counts[0]) is int:
            [(alias, held)] = shape.tables.items()
            learn_from_count(db, held, shape.own[alias], counts[0])
        return
    is_merged = bool(rows and (group or query.args.get("distinct")))
    grouped = (
        {(c.table, c.name) for c in group.expressions if isinstance(c, exp.Column)}
        if group
        else None
    )
    shown = [_cells(db, shape, outputs, row) for row in rows]
    for alias, held in shape.tables.items():
        keys = held.table.keys
        own = [Known(cells[alias]) for cells in shown]
        if alias in shape.optional:
            own = [one for one in own if any(value is not None for value in one.cells.values())]
        if query.args.get("order"):
            own = _in_stored_order(held, own)
        keyed = [one for one in own if any(key_of(held.table, one, key) for key in keys)]
        if grouped is not None and not any(all((alias, n) in grouped for n in k) for k in keys):
            keyed = []
        is_alone = len(shape.tables) == 1 and not shape.has_more and not is_merged
        joined = _implied_by_joins(db, shape, alias) if is_whole else None
        has_all = joined is not None and (is_alone or len(keyed) == len(own))
        conditions = shape.own[alias] + (joined or [])
        learn_rows(db, held, own if is_alone else keyed, conditions, has_all)


def _in_stored_order(held: Held, rows: list[Known]) -> list[Known]:
    """Return rows that a query sorted in the order of their ids, in which they were likely made."""
    key = held.table.key
    if len(key) != 1 or any(type(one.cells.get(key[0])) is not int for one in rows):
        return rows
    return sorted(rows, key=lambda one: one.cells[key[0]])


def _counts_rows(node: Node) -> bool:
    is_count = isinstance(node, exp.Count)
    return is_count and (isinstance(node.this, exp.Star) or constant(node.this) == (1,))


def _cells(
    db: Database, shape: Shape, outputs: list[Node], row: list[Json]
) -> dict[str, dict[str, Json]]:
    """Return the cells that one row of a result shows or implies, by alias."""
    cells: dict[str, dict[str, Json]] = {alias: {} for alias in shape.tables}
    for output, value in zip(outputs, row, strict=True):
        if isinstance(output, exp.Column) and output.table in cells and value is not UNKNOWN:
            cells[output.table][output.name] = value
    present = {
        alias
        for alias in cells
        if alias not in shape.optional or any(value is not None for value in cells[alias].values())
    }
    for alias in present:
        cells[alias] = pinned_cells(db, shape.tables[alias], shape.own[alias]) | cells[alias]
    for (alias, name), (other, source) in shape.equal * 2:
        value = cells.get(other, {}).get(source)
        is_same = type(value) is int or db.is_literal(shape.tables[alias].table, name)
        if alias in present and value is not None and is_same:
            cells[alias].setdefault(name, value)
    return cells


def pinned_cells(db: Database, held: Held, conditions: list[Condition]) -> dict[str, Json]:
    """Return the cells that a row must have to meet the conditions."""
    cells = {}
    for one in conditions:
        if one.choices and len(one.choices[1]) == 1:
            name, [value] = one.choices
            column = held.table.columns.get(name)
            if column and (not isinstance(value, str) or db.is_literal(held.table, name)):
                try:
                    cells[name] = stored(value, column, db.dialect)
                except Unseen:
                    continue
    return cells


def _implied_by_joins(db: Database, shape: Shape, alias: str) -> list[Condition] | None:
    """Return all that the joins ask of a table's rows, or None if no condition says that."""
    conditions = []
    for other, held in shape.tables.items():
        pairs = {frozenset(p) for p in shape.equal if other in (p[0][0], p[1][0])}
        if other == alias:
            continue
        if len(pairs) != 1:
            return None
        sides = dict(pairs.pop())
        if alias not in sides:
            return None
        if other in shape.optional and alias not in shape.optional:
            continue
        found, table = db.select(held, shape.own[other]), shape.tables[alias].table
        if found.is_exact and all(sides[other] in row.now.cells for row in found.sure):
            values = [row.now.cells[sides[other]] for row in found.sure]
            conditions.append(one_of(sides[alias], values, db.dialect))
            continue
        # Each row has its parent, so joining that drops none.
        links = (k for k in table.links if k.columns == (sides[alias],) and k.parent == held.name)
        is_linked = any((link.to or held.table.key) == (sides[other],) for link in links)
        is_look_up = is_linked and table.columns[sides[alias]].required and not shape.own[other]
        if not is_look_up or alias in shape.optional:
            return None
    return conditions


def learn_from_count(db: Database, held: Held, conditions: list[Condition], count: int) -> None:
    """Learn from how many rows meet the conditions."""
    found = db.select(held, conditions)
    if count < len(found.sure) or (found.is_whole and count > len(found.sure + found.maybe)):
        raise Contradiction(f"{held.name} has other rows than those that were seen")
    listed = [c.choices for c in conditions if c.choices and (c.choices[0],) in held.table.keys]
    if count == len(found.sure):
        learn_rows(db, held, [row.now.copy() for row in found.sure], conditions, True, found.sure)
    elif listed and len(listed[0][1]) == count:
        name, values = listed[0]
        each = [pinned_cells(db, held, [one_of(name, [value], db.dialect)]) for value in values]
        learn_rows(db, held, [Known(cells) for cells in each], conditions, True)
    elif count == 1 and pinned_cells(db, held, conditions):
        learn_rows(db, held, [Known()], conditions, True)


def learn_rows(
    db: Database,
    held: Held,
    shown: list[Known],
    conditions: list[Condition],
    is_whole: bool,
    known_as: list[Row] | None = None,
) -> None:
    """Take in rows that meet the conditions. With `is_whole`, no other row does."""
    pinned = pinned_cells(db, held, conditions)
    for one in shown:
        one.cells = pinned | one.cells
    matching = _Matching(
        db, held, shown[:MAX_ROWS], conditions, is_whole and len(shown) <= MAX_ROWS
    )
    rows = list(zip(shown, known_as, strict=True)) if known_as else matching.pairs()
    for one, row in rows:
        for name, value in one.cells.items():
            is_firm = name in row.now.cells and name not in row.now.guessed
            if is_firm and not _agree(row.now.cells[name], value):
                raise Contradiction(f"{held.name}.{name} has another value than was expected")
    found = {row for _, row in rows}
    if matching.is_whole and any(row not in found for row in db.members(held, conditions)):
        raise Contradiction(f"a row of {held.name} that was expected is missing")
    for one, row in rows if not known_as else ():
        learn_cells(held, row, one.cells)
    for condition in conditions:
        truths = db.truths(held.table, [row.now for _, row in rows], [condition])
        if False in truths:
            return  # the engine reads the condition in another way than the database did
        for (_, row), truth in zip(rows, truths, strict=True):
            if truth is None:
                row.now.meets.add(condition)
            if truth is None and row.start and row.written.isdisjoint(condition.columns):
                row.start.meets.add(condition)
    if matching.is_whole:
        _add_whole(db, held, conditions)


def learn_cells(held: Held, row: Row, cells: dict[str, Json]) -> None:
    """Believe what the real database showed of a row."""
    key = held.table.key
    if row.has_fresh_key and len(key) == 1 and type(real := cells.get(key[0])) is int:
        # SQLite gives the id of a deleted row again.
        has_deleted = "*" in held.unseen_written or any(one.is_gone for one in held.rows)
        if held.next_id is None and key[0] in row.now.guessed and not has_deleted:
            held.next_id = real - [one for one in held.rows if one.has_fresh_key].index(row)
        row.now.guessed.discard(key[0])
    row.now.cells |= cells
    if row.start:
        row.start.cells = {n: v for n, v in cells.items() if n not in row.written} | row.start.cells


def _add_whole(db: Database, held: Held, conditions: list[Condition]) -> None:
    whole, names = frozenset(conditions), {name for one in conditions for name in one.columns}
    held.whole.add(whole)
    touched = [row.start for row in held.rows if row.start and (row.is_gone or row.written & names)]
    is_untouched = held.unseen_written.isdisjoint({"*", *names})
    if is_untouched and None not in db.truths(held.table, touched, whole):
        held.whole_at_start.add(whole)


def _agree(one: Json, other: Json) -> bool:
    return bool(comparable(one) == comparable(other))


@dataclass
class _Matching:
    """Finds the held row that each shown row is, and adds a row for each that is none of them."""

    db: Database
    held: Held
    shown: list[Known]
    conditions: list[Condition]
    is_whole: bool
    _found: dict[int, Row] = field(default_factory=dict)

    def pairs(self) -> list[tuple[Known, Row]]:
        table, found = self.held.table, self._found
        by_key: dict[Any, Row] = {}
        for old in (row for row in self.held.rows if not row.is_gone or row.doubt):
            firm = (key for key in table.keys if old.now.guessed.isdisjoint(key))
            by_key |= {(key, key_of(table, old.now, key)): old for key in firm}
        for at, one in enumerate(self.shown):
            names = [(key, values) for key in table.keys if (values := key_of(table, one, key))]
            if known := next((by_key[name] for name in names if name in by_key), None):
                if known.is_gone:  # a delete that may have reached it did not
                    known.is_gone, known.doubt = False, ""
                found[at] = known
        self._match_created()
        others = self.db.select(self.held, self.conditions)
        taken = set(found.values())
        left = [row for row in others.sure + others.maybe if row not in taken]
        keyless = [row for row in left if not key_of(table, row.now)]
        created = [row for row in self._with_guessed_ids() if row not in taken]
        added: dict[Any, Row] = {}
        for at, one in enumerate(self.shown):
            if at in found:
                continue
            name = next(((k, v) for k in table.keys if (v := key_of(table, one, k))), None)
            if name in added:
                found[at] = added[name]
            elif name and any(self._may_be(one, new) for new in created):
                self.is_whole = False
            elif row := self._place(one, keyless if key_of(table, one) else left, others.sure):
                found[at] = row
                added |= {name: row} if name else {}
                left, keyless = ([r for r in rows if r is not row] for rows in (left, keyless))
            else:
                self.is_whole = False
        return [(self.shown[at], row) for at, row in found.items()]

    def _match_created(self) -> None:
        """Pair rows whose id is a guess with the newest shown rows that must be them."""
        table = self.held.table
        is_by_id = any(one.columns & {*table.key} for one in self.conditions)
        for row in reversed(self._with_guessed_ids()):
            [truth] = self.db.truths(table, [row.now], self.conditions)
            is_among_them = self.is_whole and truth and not is_by_id
            given = {name.lower() for name in row.touches[0].fields} - row.now.guessed
            alike = [
                (key[0] if type(key[0]) is int else at, at)
                for at, one in enumerate(self.shown)
                if at not in self._found and (key := key_of(table, one)) and self._may_be(one, row)
                if is_among_them or (given and given <= one.cells.keys())
            ]
            if alike and row not in self._found.values():
                self._found[max(alike)[1]] = row

    def _with_guessed_ids(self) -> list[Row]:
        return [row for row in self.held.live if row.now.guessed & {*self.held.table.key}]

    def _may_be(self, one: Known, created: Row) -> bool:
        """Return whether a shown row may be one that was inserted, and so has the highest id."""
        name = self.held.table.key[0]
        own, others = (
            one.cells.get(name),
            (r.start.cells.get(name) for r in self.held.rows if r.start),
        )
        is_old = type(own) is int and any(type(other) is int and other > own for other in others)
        return not is_old and self._fits(one, created)

    def _place(self, one: Known, left: list[Row], sure: list[Row]) -> Row | None:
        """Return the row that a shown one is, a new row, or None if that cannot be told."""
        db, held, table = self.db, self.held, self.held.table
        is_keyed = key_of(table, one) is not None
        if len(held.rows) >= MAX_ROWS or (not is_keyed and len(self.shown) > _MAX_KEYLESS_ROWS):
            return None
        if db.wants_keys and not any(key_of(table, one, key) for key in table.keys):
            return None
        if any(row.is_gone and row.doubt and self._fits(one, row) for row in held.rows):
            return None  # it may be a row that a delete may have missed
        alike = [row for row in left if not row.is_gone and self._fits(one, row)]
        example = Known(one.cells, set(self.conditions))
        for whole in held.whole:
            if db.truths(table, [example], whole) == [True]:
                truths = db.truths(table, [row.now for row in alike], whole)
                alike = [row for row, truth in zip(alike, truths, strict=True) if truth]
                if not alike:
                    raise Contradiction(f"{held.name} has a row that was not expected")
                if len(alike) == 1:
                    return alike[0]
        for row in (row for row in alike if row in sure):
            is_only = self.is_whole and sum(self._fits(other, row) for other in self.shown) == 1
            if is_only or one.cells.keys() <= row.now.cells.keys():
                return row
        if alike and (not is_keyed or any(row.touches for row in alike)):
            return None
        for row in alike:  # a row with a key is worth more than those that it may be
            self._forget(row)
        row = Row(Known(), Known(), written=held.unseen_written - {"*"})
        learn_cells(held, row, one.cells)
        held.rows.append(row)
        return row

    def _fits(self, one: Known, row: Row) -> bool:
        now = row.now
        shared = one.cells.keys() & (now.cells.keys() - now.guessed)
        if not all(_agree(one.cells[name], now.cells[name]) for name in shared):
            return False
        return not now.meets or self.db.truths(self.held.table, [one], now.meets) != [False]

    def _forget(self, row: Row) -> None:
        held = self.held
        for wholes, known in ((held.whole, row.now), (held.whole_at_start, row.start or row.now)):
            wholes -= {whole for whole in wholes if self.db.truths(held.table, [known], whole)[0]}
        row.is_gone = True
        held.rows.remove(row)
