"""Applies INSERT, UPDATE and DELETE to what is known.

A write changes the held rows that it reaches for certain. Those that it may reach lose the cells
that it sets and are in doubt. If it may reach rows that are not held, the table notes the write.
"""

import re
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime

from sqlglot import exp

from afterrun.model.outcome import RecordWrite, Write
from afterrun.model.values import Json
from afterrun.replay.simulators.sql.binding import TABLE, column_node, sources_of
from afterrun.replay.simulators.sql.conditions import (
    Condition,
    as_text,
    conditions_in,
    conjuncts,
    one_of,
    reads_the_clock,
)
from afterrun.replay.simulators.sql.constraints import (
    check_row,
    is_enforced,
    is_negative,
    is_usual_value,
    pins,
    stored,
)
from afterrun.replay.simulators.sql.observing import learn_rows
from afterrun.replay.simulators.sql.problems import Refused, Unseen
from afterrun.replay.simulators.sql.reading import POSITION, fold, read
from afterrun.replay.simulators.sql.schema import Column, Link, links_to
from afterrun.replay.simulators.sql.state import Database, Held, Known, Row, Selection, key_of
from afterrun.replay.simulators.sql.statements import Node, constant, literal, parse_one
from afterrun.replay.simulators.sql.values import UNKNOWN

MAX_INSERTED = 2000

_MAX_CASCADES = 100
_MAX_FREED_KEYS = 50
_ID_MARGIN = 1000
_STAMP = re.compile(r"(?:last_?)?(?:updated?|modified)(?:_?(?:at|on|date|time))?")
_STANDING_TIME = datetime(2000, 1, 1)


@dataclass
class Written:
    """What a write did."""

    held: Held
    rows: list[Row] = field(default_factory=list)
    """The held rows that it reached for certain."""
    is_whole: bool = True
    """Whether it reached no others."""
    is_sure: bool = True
    """Whether no rule that may exist is likely to refuse it."""
    changed_all: bool = True
    """Whether each of the rows is known to differ now. MySQL counts only those."""


def target_of(tree: Node) -> Node:
    return tree.this.this if isinstance(tree.this, exp.Schema) else tree.this


def filters_of(db: Database, tree: Node) -> tuple[list[Condition], bool]:
    """Return the plain conditions of an UPDATE or a DELETE, and whether they are all there is."""
    alias, parts = target_of(tree).alias, list(conjuncts(tree.args.get("where")))
    plain = [
        part
        for part in parts
        if not part.find(exp.Query) and all(c.table == alias for c in part.find_all(exp.Column))
    ]
    is_all = len(plain) == len(parts) and not any(map(tree.args.get, ("from_", "using", "limit")))
    return [one for part in plain for one in conditions_in(part, db.dialect)], is_all


def fold_write(db: Database, tree: Node) -> None:
    """Put values in place of the subqueries of a write that stand alone."""
    given = tree.args.get("expression")
    for part in [tree.args.get("where"), *tree.expressions, given]:
        if part and not (part is given and isinstance(part, exp.Query)):
            fold(db, part)


@dataclass
class Writer:
    """Applies one bound statement. If it raises, the caller must restore the tables."""

    db: Database
    write: Write
    history: str
    """Stands for all writes so far. An effect that depends on unknown rows is compared by it."""
    is_accepted: bool = False
    """Whether the real database is known to have accepted the statement."""
    count: int | None = None
    """How many rows the real database said that it reached."""
    _cascades: int = 0

    def apply(self, tree: Node) -> Written:
        held = self.db.held(target_of(tree).meta[TABLE])
        self._done = Written(held)
        if isinstance(tree, exp.Insert):
            self._insert(held, tree)
            return self._done
        changes = {one.this.name: one.expression for one in tree.expressions}
        conditions, is_plain = filters_of(self.db, tree)
        found, values = self.db.select(held, conditions), None
        if not is_plain or any(node.find(exp.Query) for node in changes.values()):
            try:
                found, values = self._by_query(held, tree, changes)
            except Unseen:
                if not is_plain:
                    found = Selection([], found.sure + found.maybe, found.is_whole)
        self._done.rows, self._done.is_whole = found.sure, found.is_exact
        where = conditions if is_plain else None
        if isinstance(tree, exp.Delete):
            self._delete(held, found, where, self.count)
        else:
            self._update(held, found, where, changes, values)
        return self._done

    def _by_query(
        self, held: Held, tree: Node, changes: dict[str, Node]
    ) -> tuple[Selection, dict[str, list[Json]]]:
        """Return the rows that a write with joins or subqueries reaches, and their new values."""
        target = target_of(tree)
        asked = {name: node for name, node in changes.items() if node.find(exp.Column, exp.Query)}
        outputs = [column_node(POSITION, target.alias, held.name), *asked.values()]
        query = exp.Select(expressions=[one.copy() for one in outputs])
        query.set("from_", exp.From(this=target.copy()))
        others = [*sources_of(tree), *(tree.args.get("using") or [])]
        query.set("joins", [exp.Join(this=one.copy()) for one in others])
        for name in ("with_", "where", "order", "limit"):
            query.set(name, tree.args[name].copy() if tree.args.get(name) else None)
        result = read(self.db, query)
        rows = {row[0]: row for row in result.rows}
        if result.is_guess or any(rows[row[0]] != row for row in result.rows):
            raise Unseen("it is left to chance which rows it takes")
        values = {name: [row[at] for row in rows.values()] for at, name in enumerate(asked, 1)}
        return Selection([held.rows[at] for at in rows], [], True), values

    # Updating

    def _update(
        self,
        held: Held,
        found: Selection,
        where: list[Condition] | None,
        changes: dict[str, Node],
        given: dict[str, list[Json]] | None = None,
    ) -> None:
        db, table, rows = self.db, held.table, found.sure + found.maybe
        for _, link in links_to(table, db.schema):
            if changes.keys() & {*link.to} and (rows or not found.is_whole):
                raise Unseen(f"other rows may point at the key of {held.name} that it changes")
        nodes = {name: self._or_default(held, name, node) for name, node in changes.items()}
        values = {
            name: [self._stored(held, name, value) for value in each]
            for name, node in nodes.items()
            for each in [(given or {}).get(name) or self._values(held, rows, node)]
        }
        made_up = {name for name, node in nodes.items() if _is_made_up(node)}
        spelled = {name: self._spelled(node) for name, node in sorted(nodes.items())}
        reach = self._reach("UPDATE", where, spelled)
        # A trigger or ON UPDATE may keep these, and a computed column follows the others.
        stamps = {name for name in table.columns if _STAMP.fullmatch(name)} - changes.keys()
        computed = {name for name, column in table.columns.items() if column.computed}
        affected, olds = changes.keys() | computed | stamps, [row.now.copy() for row in rows]
        for at, row in enumerate(rows):
            new = {name: values[name][at] for name in nodes}
            differing = {n for n, value in new.items() if row.now.cells.get(n, self) != value}
            is_sure = at < len(found.sure)
            self._done.changed_all &= bool(differing & row.now.cells.keys())
            if not is_sure and not differing:
                continue
            if not is_sure:
                new = dict.fromkeys(differing, UNKNOWN)
                row.doubt = f"it is not known whether {reach[:200]} reached a row"
            open_ = {n: spelled[n] for n in sorted(new) if new[n] is UNKNOWN or n in made_up}
            _set(row, new | dict.fromkeys(computed, UNKNOWN), made_up)
            row.now.guessed |= stamps & row.now.cells.keys()
            row.written |= stamps
            row.touches += (
                RecordWrite(
                    self.write,
                    frozenset(_shown(held, name) for name in new),
                    (open_ or spelled) if is_sure else reach,
                    partly_known=bool(open_),
                    is_side_effect=bool(open_.keys() - made_up),
                ),
            )
        for row, old in zip(found.sure, olds, strict=False):
            self._check(held, row, set(changes), old)
        if rows or not found.is_whole:
            held.written |= affected
        if not found.is_whole:
            held.unseen_written |= affected
            held.whole = {w for w in held.whole if all(affected.isdisjoint(c.columns) for c in w)}
            plain = {n: one[0] for n, node in nodes.items() if (one := constant(node))}
            self._check_unseen(held, plain, set(changes))
            sets = {_shown(held, name): plain.get(name, UNKNOWN) for name in nodes}
            self._note_unseen(held, found, reach, sets, self.count)
        self._keep_wholes_true(held, rows, affected)

    def _check_unseen(self, held: Held, values: dict[str, Json], names: set[str]) -> None:
        """Check the new values of rows that are not held, as far as the statement gives them."""
        self._done.is_sure &= held.table.known == "everything" and values.keys() == names
        cells = {name: self._stored(held, name, value) for name, value in values.items()}
        try:
            self._check(held, Row(None, Known(cells)), names, None)
        except Refused:
            raise Unseen("it is refused if it reaches a row, and that is not known") from None

    def _values(self, held: Held, rows: list[Row], node: Node) -> list[Json]:
        if one := constant(node):
            return [one[0]] * len(rows)
        if _is_made_up(node):
            return [self._made_up(held, node) for _ in rows]
        return self.db.evaluate(held.table, [row.now for row in rows], node)

    def _made_up(self, held: Held, node: Node) -> str:
        if not reads_the_clock(node):
            held.ids_used += 1
            return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{held.name} {held.ids_used}"))
        now = self.db.now.astimezone(UTC) if self.db.now else _STANDING_TIME
        is_day = isinstance(node, exp.CurrentDate | exp.Date)
        return f"{now:%Y-%m-%d}" if is_day else f"{now:%Y-%m-%d %H:%M:%S}"

    def _or_default(self, held: Held, name: str, node: Node) -> Node:
        """Return the expression that DEFAULT stands for, and any other as it is."""
        if not (isinstance(node, exp.Var) and node.name.upper() == "DEFAULT"):
            return node
        column = held.table.columns.get(name, Column(name))
        if held.table.known != "everything" or column.computed:
            return node
        default = parse_one(column.default or "NULL", self.db.dialect) or node
        is_typed_text = isinstance(default, exp.Cast) and constant(default.this)
        return default.this if is_typed_text else default.unnest()

    def _stored(self, held: Held, name: str, value: Json) -> Json:
        try:
            return stored(value, held.table.columns.get(name, Column(name)), self.db.dialect)
        except Unseen:
            if self.is_accepted:
                return UNKNOWN
            raise

    def _spelled(self, node: Node) -> str:
        """Return a text that is the same for expressions that give the same value."""
        if _is_made_up(node):
            return "now" if reads_the_clock(node) else "a fresh id"
        text = Condition.of(node, self.db.dialect).text
        is_own = len({column.table for column in node.find_all(exp.Column)}) <= 1
        return text if is_own and not node.find(exp.Query) else f"{text} after {self.history}"

    def _reach(self, command: str, where: list[Condition] | None, sets: dict[str, str]) -> str:
        changes = ", ".join(f"{name} = {text}" for name, text in sets.items())
        rows = f"some rows after {self.history}" if where is None else as_text(where)
        return f"{command}{f' SET {changes}' if changes else ''} WHERE {rows}"

    def _check(self, held: Held, row: Row, names: set[str], old: Known | None) -> None:
        if self.is_accepted:
            below = (name for name in names if is_negative(row.now.cells.get(name)))
            self.db.may_be_negative |= {f"{held.name}.{name}" for name in below}
            return
        if lacking := sorted(names - held.table.columns.keys()):
            raise Unseen(f"it is not known whether {held.name} has a column {lacking[0]}")
        is_usual = all(is_usual_value(held, row, name) for name in names)
        self._done.is_sure &= check_row(self.db, held, row, names, old) and is_usual
        held.unsure |= set() if is_usual else names

    def _keep_wholes_true(self, held: Held, rows: list[Row], names: set[str] | None = None) -> None:
        """Forget each whole set of rows of which it is no longer known whether these belong."""
        for whole in list(held.whole):
            is_affected = names is None or any(names & one.columns for one in whole)
            if is_affected and None in self.db.truths(held.table, [r.now for r in rows], whole):
                held.whole.discard(whole)

    def _note_unseen(
        self, held: Held, found: Selection, reach: str, sets: dict[str, Json], count: int | None
    ) -> None:
        is_certain = count is not None and count > len(found.sure) + len(found.maybe)
        held.unseen_values = sets if is_certain and not held.unseen_writes else None
        touch = RecordWrite(self.write, frozenset(sets), reach, partly_known=True, unexplained=True)
        held.unseen_writes += (touch,)

    # Deleting

    def _delete(
        self, held: Held, found: Selection, where: list[Condition] | None, count: int | None = None
    ) -> None:
        if found.is_exact and not found.sure:
            return
        if (cascades := self._cascades + 1) > _MAX_CASCADES:
            raise Unseen(f"it cascades more than {_MAX_CASCADES} times")
        self._cascades, reach = cascades, self._reach("DELETE", where, {})
        for whole in list(held.whole):
            if any(self.db.truths(held.table, [row.now for row in found.maybe], whole)):
                held.whole.discard(whole)
        for row in found.sure:
            row.is_gone, row.doubt = True, ""
            row.touches += (RecordWrite(self.write, frozenset(), "DELETE"),)
        for row in found.maybe:
            row.is_gone, row.doubt = True, f"it is not known whether {reach[:200]} reached a row"
            row.touches += (RecordWrite(self.write, frozenset(), reach),)
        held.written.add("*")
        for row in found.sure[:_MAX_FREED_KEYS]:  # no other row can have had its keys
            for key in (key for key in held.table.keys if row.now.guessed.isdisjoint(key)):
                if key_of(held.table, row.now, key):
                    held.whole.add(frozenset(pins(self.db, key, [row.now.cells[n] for n in key])))
        if not found.is_exact:
            held.unseen_written.add("*")
            held.whole |= set() if where is None else {frozenset(where)}
        if not found.is_whole:
            self._note_unseen(held, found, reach, {}, count)
        links = links_to(held.table, self.db.schema)
        if held.table.guards_deletes and not links and not self.is_accepted:
            raise Unseen(f"a foreign key that was never shown may refuse a delete from {held.name}")
        for child, link in links:
            self._follow(held, found, self.db.held(child.name.lower()), link)

    def _follow(self, parent: Held, deleted: Selection, child: Held, link: Link) -> None:
        """Do what a foreign key does when rows that it may point at are deleted."""
        if (enforced := is_enforced(self.db, link)) is False:
            return
        values = [[row.now.cells.get(name, UNKNOWN) for name in link.to] for row in deleted.sure]
        is_plain = deleted.is_exact and not any(UNKNOWN in one for one in values)
        where = None
        if is_plain and len(link.to) == len(link.columns) == 1:
            where = [one_of(link.columns[0], [one[0] for one in values], self.db.dialect)]
        found = self.db.select(child, where or [])
        if found.is_exact and not found.sure:
            return
        if where is None:
            found = Selection([], found.sure + found.maybe, found.is_whole)
        if enforced and link.on_delete == "CASCADE":
            self._delete(child, found, where)
        elif enforced and link.on_delete == "SET NULL":
            count, self.count = self.count, None
            self._update(child, found, where, dict.fromkeys(link.columns, literal(None)))
            self.count = count
        elif not self.is_accepted:
            if enforced and found.sure and not link.on_delete:
                raise Refused("foreign_key", parent.table.name)
            cause = f"rows of {child.name} may point at those that it deletes from {parent.name}"
            raise Unseen(cause, child.name, link.columns)
        elif enforced and where and not (link.on_delete or link.is_guess or found.sure):
            learn_rows(self.db, child, [], where, True)  # any such row would have stopped it
        elif link.on_delete or (link.is_guess and not enforced):
            self._delete(child, Selection([], found.sure + found.maybe, found.is_whole), None)

    # Inserting

    def _insert(self, held: Held, tree: Node) -> None:
        table, given = held.table, tree.expression
        names = tree.meta["columns"] or list(table.columns)
        if not (tree.meta["columns"] or table.has_all_columns):
            raise Unseen(f"not all columns of {held.name} were seen", held.name)
        if isinstance(given, exp.Values):
            rows = [list(one.expressions) for one in given.expressions]
        elif isinstance(given, exp.Query) and not (result := read(self.db, given)).is_guess:
            rows = [[*map(literal, row)] for row in result.rows]
        elif tree.args.get("default"):
            names, rows = [], [[]]
        else:
            raise Unseen("the rows that it inserts are not known")
        if len(rows) > MAX_INSERTED or any(len(row) != len(names) for row in rows):
            raise Unseen(f"it must give one value a column, for at most {MAX_INSERTED:,} rows")
        for values in rows:
            self._insert_row(held, tree, dict(zip(names, values, strict=True)))

    def _insert_row(self, held: Held, tree: Node, given: dict[str, Node]) -> None:
        table, default = held.table, exp.Var(this="DEFAULT")
        given = {name: node for name, node in given.items() if node != default}
        nodes = {name: self._or_default(held, name, default) for name in table.columns} | given
        nodes = {name: node for name, node in nodes.items() if node != default}
        row = Row(None, Known())
        made_up = {name for name, node in nodes.items() if _is_made_up(node)}
        values = {
            n: self._stored(held, n, self._values(held, [row], v)[0]) for n, v in nodes.items()
        }
        is_counted = len(table.key) == 1 and table.columns[table.key[0]].type.kind in (
            "integer",
            "",
        )
        wants_id = is_counted and values.get(table.key[0]) in (None, UNKNOWN)
        if wants_id and table.key[0] in given and values[table.key[0]] is UNKNOWN:
            raise Unseen(f"the id that it gives the new row of {held.name} is not known")
        if self._resolves_conflict(held, tree, nodes, values):
            return
        if wants_id:
            values[table.key[0]], is_known = self._fresh_id(held)
            made_up |= set() if is_known else {table.key[0]}
            self.db.last_id = values[table.key[0]], not is_known
        elif is_counted and type(own := values[table.key[0]]) is int:
            self.db.last_id = own, False
            row.has_fresh_key = held.next_id is not None and own == held.next_id + held.ids_used
            held.ids_used += row.has_fresh_key
        _set(row, values, made_up)
        is_keyless = any(values.get(name) in (None, UNKNOWN) for name in table.key) or not table.key
        row.has_fresh_key |= wants_id or is_keyless or bool(made_up & {*table.key})
        open_ = {
            name: self._spelled(given[name]) for name in sorted(given) if values[name] is UNKNOWN
        }
        fields = frozenset(_shown(held, name) for name in given)
        row.touches = (RecordWrite(self.write, fields, open_, partly_known=bool(open_)),)
        held.rows.append(row)
        held.written.add("*")
        self._check(held, row, set(values), None)
        self._done.is_sure &= all(n in values for n, c in table.columns.items() if c.required)
        self._keep_wholes_true(held, [row])
        self._done.rows.append(row)

    def _fresh_id(self, held: Held) -> tuple[int, bool]:
        """Return the next id, and whether it is the one that the real database would give."""
        ids = [row.now.cells.get(held.table.key[0]) for row in held.rows]
        highest = max((one for one in ids if type(one) is int), default=0)
        held.ids_used += 1
        if held.next_id is not None:
            fresh = max(held.next_id + held.ids_used - 1, highest + 1)
            return fresh, not any(row.is_gone for row in held.rows) and not held.unseen_writes
        # A guess stays clear of the ids that rows which were never seen are likely to have.
        is_near = held.ids_used > 1 or frozenset() in held.whole
        return highest + (1 if is_near else _ID_MARGIN), False

    def _resolves_conflict(
        self, held: Held, tree: Node, nodes: dict[str, Node], values: dict[str, Json]
    ) -> bool:
        """Apply what an upsert does if its key is taken, and return whether it is."""
        conflict, table = tree.args.get("conflict"), held.table
        how = str(tree.args.get("alternative") or "").upper() or "IGNORE" * bool(
            tree.args.get("ignore")
        )
        if not conflict and how not in ("IGNORE", "REPLACE"):
            return False
        listed = conflict.args.get("conflict_keys") or [] if conflict else []
        named = tuple(one.find(exp.Identifier).name.lower() for one in listed)
        taken: list[Row] = []
        for key in [named] if named else table.keys:
            own = [values.get(name) for name in key]
            found = None if UNKNOWN in own else self.db.select(held, pins(self.db, key, own))
            if not found or not (found.is_exact or found.sure):
                raise Unseen(
                    f"it is not known whether {held.name} has a row with that key", held.name, key
                )
            taken += [row for row in found.sure if row not in taken]
        if len(taken) > 1 or not (taken or named or table.known == "everything"):
            raise Unseen(f"it is not known which rows of {held.name} are in its way")
        changes = (
            {one.this.name: one.expression.copy() for one in conflict.expressions}
            if conflict
            else {}
        )
        if taken and how == "REPLACE":
            if table.known != "everything" or links_to(table, self.db.schema):
                raise Unseen(f"it is not known what replacing a row of {held.name} does")
            changes = {name: node for name, node in nodes.items() if name not in table.key}
        if taken and changes:
            if (conflict and conflict.args.get("where")) or any(
                n.find(exp.Anonymous) for n in changes.values()
            ):
                raise Unseen("the simulator does not model this form of upsert")
            changes = {name: node.transform(_as_given, nodes) for name, node in changes.items()}
            self._update(held, Selection(taken, [], True), None, changes)
            self._done.rows += taken
            self._done.changed_all = False
        return bool(taken)


def _as_given(node: Node, given: dict[str, Node]) -> Node:
    if not isinstance(node, exp.Column) or node.table != "excluded":
        return node
    if node.name not in given:
        raise Unseen(f"the default of {node.name} is not known")
    value = given[node.name].copy()
    return exp.Paren(this=value) if isinstance(value, exp.Binary) else value


def _is_made_up(node: Node) -> bool:
    """Return whether an expression is just the time, or a random id."""
    name = node.name.lower() if isinstance(node, exp.Anonymous) else ""
    if isinstance(node, exp.Uuid) or name.startswith("uuid"):
        return True
    texts = {one.name.lower() for one in node.find_all(exp.Literal)} - {"now", "utc", "localtime"}
    is_plain = not texts and not node.find(exp.Column, exp.Interval, exp.Case, exp.Query)
    return is_plain and reads_the_clock(node)


def _set(row: Row, values: dict[str, Json], made_up: set[str]) -> None:
    now = row.now
    now.cells = {n: value for n, value in (now.cells | values).items() if value is not UNKNOWN}
    now.guessed = ((now.guessed - values.keys()) | made_up) & now.cells.keys()
    now.meets = {one for one in now.meets if one.columns.isdisjoint(values)}
    row.written |= values.keys()


def _shown(held: Held, name: str) -> str:
    return held.table.columns.get(name, Column(name)).name
