"""Runs the statements of calls on a database that is known in part, or observes them."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass, field

from sqlglot import exp

from afterrun.model.outcome import Write
from afterrun.model.values import Json
from afterrun.replay.simulators.sql.binding import TABLE, bind, outputs_of
from afterrun.replay.simulators.sql.calls import SqlCall
from afterrun.replay.simulators.sql.catalog import Described
from afterrun.replay.simulators.sql.engine import is_function
from afterrun.replay.simulators.sql.observing import (
    Contradiction,
    learn_cells,
    learn_from_count,
    learn_from_query,
    learn_rows,
)
from afterrun.replay.simulators.sql.portability import type_in
from afterrun.replay.simulators.sql.problems import Refused, Unseen
from afterrun.replay.simulators.sql.reading import read
from afterrun.replay.simulators.sql.results import Result, recalled_as, unbound_form
from afterrun.replay.simulators.sql.settings import Cells
from afterrun.replay.simulators.sql.state import Database, Held, Known, key_of
from afterrun.replay.simulators.sql.statements import WRITES, Node, Statement
from afterrun.replay.simulators.sql.values import UNKNOWN, Type, comparable, held
from afterrun.replay.simulators.sql.writing import (
    Writer,
    Written,
    filters_of,
    fold_write,
    target_of,
)

_SAMPLE_LENGTH = 100
_PLAIN_COMMANDS = ("SELECT", "INSERT", "UPDATE", "DELETE")
_FORMS = ("cast", "case", "exists", "in", "not", "and", "or")


@dataclass
class Done:
    """What one statement did."""

    result: Result | None = None
    written: Written | None = None
    tree: Node = None


@dataclass
class Session:
    db: Database
    log: list[str] = field(default_factory=list)
    """The calls that may have written."""
    _before_transaction: dict[str, Held] | None = None
    _writes_in_transaction: set[int] = field(default_factory=set)
    """The steps of the calls that wrote in the open transaction."""

    @property
    def is_uncommitted(self) -> bool:
        return bool(self._writes_in_transaction)

    @property
    def has_written(self) -> bool:
        return any(one.written for one in self.db.tables.values())

    def run(self, call: SqlCall, step: int) -> Done:
        """Run a call's statements. If it raises, the call has changed nothing."""
        write, done = Write(call.call.name, call.call.named_arguments, step), Done()
        before = self.db.snapshot() if call.may_write else None
        transaction = self._before_transaction, set(self._writes_in_transaction)
        try:
            for statement in call.statements:
                one = self._run(statement, call, write)
                done = one if statement is call.main else done
        except (Refused, Unseen) as problem:
            self.db.tables = self.db.tables if before is None else before
            self._before_transaction, self._writes_in_transaction = transaction
            # Servers differ in what an error leaves of a script or a transaction.
            is_open = transaction[0] is not None and self.db.dialect != "sqlite"
            if isinstance(problem, Refused) and (is_open or statement is not call.statements[0]):
                raise Unseen(
                    "it is not known what its error leaves of the statements before"
                ) from None
            raise
        return done

    def _run(self, statement: Statement, call: SqlCall, write: Write) -> Done:
        if statement.kind in ("begin", "commit", "rollback"):
            self._control(statement, call, write)
            return Done()
        if self.db.dialect == "sqlite" and statement.command in _PLAIN_COMMANDS:
            self._check_for_sqlite(statement)
        if statement.kind == "other" or statement.tree is None:
            raise _unmodelled(statement)
        if statement.kind in WRITES:
            tree = self._bound(statement)
            return Done(written=self._write(tree, write), tree=tree)
        if statement.kind == "catalog":
            raise Unseen("this query about the schema was never seen")
        if result := recalled_as(self.db, unbound_form(statement.tree), [], self.db.kept):
            return Done(result)
        return Done(read(self.db, self._bound(statement)))

    def _check_for_sqlite(self, statement: Statement) -> None:
        """Raise if the statement is another database's SQL, which sqlglot would let through."""
        error = self.db.engine.syntax_error(statement.text)
        # Whether a write may have a LIMIT depends on how SQLite was built.
        if error and statement.kind in WRITES and statement.tree.args.get("limit"):
            raise Unseen("only some builds of SQLite let a write have a LIMIT")
        if error:
            raise Refused("syntax", error)
        functions = statement.tree.find_all(exp.Func) if statement.tree else ()
        for start, end in ((one.meta.get("start"), one.meta.get("end")) for one in functions):
            name = statement.text[start : end + 1].lower() if start and end else ""
            is_called = re.search(rf"\b{re.escape(name)}\s*\(", statement.text, re.IGNORECASE)
            if name.isidentifier() and is_called and not (is_function(name) or name in _FORMS):
                raise Unseen(f"it is not known whether the database has a function {name}")

    def _bound(self, statement: Statement) -> Node:
        tree = bind(statement.tree, self.db.schema, self.db.dialect, self.db.has_all_tables)
        if statement.kind in WRITES:
            fold_write(self.db, tree)
        return tree

    def _write(
        self, tree: Node, write: Write, is_real: bool = False, count: int | None = None
    ) -> Written:
        history = hashlib.sha256("\n".join(self.log[:-1]).encode()).hexdigest()[:12]
        name = f"{history} {hashlib.sha256(tree.sql().encode()).hexdigest()[:12]}"
        written = Writer(self.db, write, name, is_real, count).apply(tree)
        if self._before_transaction is not None:
            self._writes_in_transaction.add(write.step or 0)
        return written

    def _control(self, statement: Statement, call: SqlCall, write: Write) -> None:
        if statement.kind == "begin":
            if self._before_transaction is None:
                self._before_transaction = self.db.snapshot()
            return
        if statement.kind == "rollback":
            is_own = self._writes_in_transaction <= {write.step}
            if self._before_transaction is None and self.has_written:
                raise Unseen("it is not known whether the tool had committed the earlier writes")
            if not (is_own or call.settings.keeps_transactions):
                raise Unseen("it is not known whether the tool keeps a transaction between calls")
            if self._before_transaction is not None:
                self.db.tables = self._before_transaction
        self._before_transaction, self._writes_in_transaction = None, set()

    def returned(self, done: Done) -> Result:
        """Return the rows of a write's RETURNING, or raise Unseen."""
        assert done.written
        db, table, rows = self.db, done.written.held.table, done.written.rows
        outputs = outputs_of(done.tree.args["returning"])
        if not done.written.is_whole or any(output.is_star for output in outputs):
            raise Unseen("not all of the rows and columns that it returns were seen", table.name)
        result = Result(
            [[] for _ in rows], outputs, [type_in(o, db.schema, db.dialect) for o in outputs]
        )
        for at, node in enumerate(output.unalias() for output in outputs):
            is_column = isinstance(node, exp.Column)
            values = [row.now.cells.get(node.name, UNKNOWN) for row in rows]
            values = values if is_column else db.evaluate(table, [row.now for row in rows], node)
            for number, (row, value) in enumerate(zip(rows, values, strict=True)):
                if value is UNKNOWN and row.start is not None:
                    raise Unseen(
                        f"{node.name or 'a value'} is not known for a row that it returns",
                        table.name,
                    )
                result.rows[number].append(None if value is UNKNOWN else value)
                is_reworded = result.types[at].kind == "time" and node.name in row.written
                if value is UNKNOWN or not is_column or node.name in row.now.guessed or is_reworded:
                    result.guessed.add((number, at))
        return result

    # Observing

    def observe(self, call: SqlCall, step: int) -> None:
        """Apply a call that worked. Raise Unseen or Contradiction if its effect is not known."""
        write = Write(call.call.name, call.call.named_arguments, step)
        for statement in call.statements:
            is_shown = statement is call.main and len(call.statements) == 1
            if statement.kind in WRITES:
                try:
                    self._observe_write(self._bound(statement), write, call if is_shown else None)
                except Refused:
                    raise Unseen("it does not fit the schema that is known") from None
            elif statement.kind == "other":
                raise _unmodelled(statement)
            elif not statement.only_reads:
                self._control(statement, call, write)
            elif is_shown and statement.kind == "select" and statement.tree:
                self._observe_query(statement, call)

    def _observe_query(self, statement: Statement, call: SqlCall) -> None:
        try:
            query = self._bound(statement)
        except (Refused, Unseen):
            return
        if (rows := self._cells(call, outputs_of(query))) is None:
            return
        if self.has_written and not call.shown.is_cut and not any(UNKNOWN in row for row in rows):
            try:
                ours = read(self.db, query)
            except Unseen:
                ours = None
            if ours and not (ours.is_guess or ours.guessed) and _bag(ours.rows) != _bag(rows):
                raise Contradiction("a query gave other rows than the writes before it explain")
        learn_from_query(self.db, query, rows, call.shown.is_cut)

    def _cells(self, call: SqlCall, outputs: list[Node]) -> list[list[Json]] | None:
        """Return the rows of a reply as values to hold, or None if they do not fit the outputs."""
        if (rows := call.rows_for(outputs)) is None:
            return None
        types = [type_in(output, self.db.schema, self.db.dialect) for output in outputs]
        if self.db.dialect == "sqlite":
            types = [Type() if one.kind in ("boolean", "json") else one for one in types]
        is_text, cells = call.shown.form == "text", call.settings.cells
        return [
            [held(*one, cells, is_text) for one in zip(row, types, strict=True)] for row in rows
        ]

    def _observe_write(self, tree: Node, write: Write, call: SqlCall | None) -> None:
        db, table = self.db, self.db.held(target_of(tree).meta[TABLE])
        count = call.shown.count if call else None
        returned: list[dict[str, Json]] = []
        if call and tree.args.get("returning") and call.shown.rows is not None:
            outputs = [one.unalias() for one in outputs_of(tree.args["returning"])]
            is_plain = [isinstance(one, exp.Column) and not one.is_star for one in outputs]
            for row in self._cells(call, outputs_of(tree.args["returning"])) or []:
                named = zip(outputs, row, is_plain, strict=True)
                returned.append({o.name: v for o, v, plain in named if plain and v is not UNKNOWN})
            count = None if call.shown.is_cut else len(call.shown.rows)
        is_counted = count is not None and not isinstance(tree, exp.Insert)
        conditions, is_all = filters_of(db, tree)
        if db.dialect == "mysql" and isinstance(tree, exp.Update):
            # It counts only the rows that it changed, unless it is asked to count all.
            keys = {
                one.choices[0] for one in conditions if one.choices and len(one.choices[1]) == 1
            }
            is_counted = count == 1 and any(keys >= {*key} for key in table.table.keys)
        if count is not None and is_counted and is_all:
            changed = {one.this.name for one in tree.expressions}
            before = [Known({n: v for n, v in r.items() if n not in changed}) for r in returned]
            if before and all(key_of(table.table, one) for one in before):
                learn_rows(db, table, before, conditions, True)
            else:
                learn_from_count(db, table, conditions, count)
        if isinstance(tree, exp.Insert) or count != 0:
            self._confirm(self._write(tree, write, True, count), returned, call)

    def _confirm(
        self, written: Written, returned: list[dict[str, Json]], call: SqlCall | None
    ) -> None:
        """Believe the new values and ids that a write's reply shows."""
        table, rows = written.held.table, written.rows
        created = [row for row in rows if row.start is None and row.has_fresh_key]
        is_one = len(created) == len(rows) == len(table.key) == 1 and not returned
        if (
            call
            and call.shown.last_id
            and is_one
            and type(rows[0].now.cells.get(table.key[0])) is int
        ):
            returned = [{table.key[0]: call.shown.last_id}]
        by_key = {key_of(table, Known(cells)): cells for cells in returned}
        is_in_order = len(returned) == len(rows) and (len(rows) == 1 or created == rows)
        for at, row in enumerate(rows):
            key = key_of(table, row.now)
            learn_cells(
                written.held,
                row,
                returned[at] if is_in_order else by_key.get(key, {}) if key else {},
            )
            if row in created and len(table.key) == 1 and table.key[0] in row.now.cells:
                self.db.last_id = row.now.cells[table.key[0]], table.key[0] in row.now.guessed

    def observe_samples(self, one: Described) -> None:
        """Learn the sample rows of a description, as far as its text shows their values."""
        table, cells = self.db.held(one.table.name.lower()), Cells(none="None")
        # SQLAlchemy converts the values of a sample by their column's type, and cuts long ones.
        kinds = {"integer", "real", "text", "decimal", "date"}
        kinds |= set() if self.db.dialect == "sqlite" else {"boolean", "time", "uuid"}
        rows = []
        for sample in one.samples:
            shown = (
                (n, text, c.type) for n, text in sample.items() if (c := table.table.columns.get(n))
            )
            values = {
                name: held(text, type_, cells, True)
                for name, text, type_ in shown
                if len(text) < _SAMPLE_LENGTH and (type_.kind in kinds or text == cells.none)
            }
            rows.append(Known({name: v for name, v in values.items() if v is not UNKNOWN}))
        learn_rows(self.db, table, rows, [], one.has_all_rows)


def _unmodelled(statement: Statement) -> Unseen:
    cause = f"the simulator does not model this {statement.command[:20]} statement"
    return Unseen(cause if statement.tree else statement.problem)


def _bag(rows: list[list[Json]]) -> Counter[tuple[Json, ...]]:
    return Counter(tuple(map(comparable, row)) for row in rows)
