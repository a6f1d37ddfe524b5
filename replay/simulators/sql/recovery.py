"""Recovers a seed from recorded calls, by observing them and keeping what held at the start."""

from dataclasses import replace
from typing import Any

from sqlglot import exp

from afterrun.model.outcome import in_any_order
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, same
from afterrun.replay.simulators.protocol import Answer, CallContext
from afterrun.replay.simulators.records.simulator import differences, is_equal
from afterrun.replay.simulators.sql.answers import shown_key
from afterrun.replay.simulators.sql.binding import TABLE, bind, outputs_of
from afterrun.replay.simulators.sql.calls import SqlCall
from afterrun.replay.simulators.sql.catalog import catalog_key
from afterrun.replay.simulators.sql.discovery import discover, widest
from afterrun.replay.simulators.sql.problems import Refused, Unseen
from afterrun.replay.simulators.sql.refusals import is_clean
from afterrun.replay.simulators.sql.results import is_current, limit_of
from afterrun.replay.simulators.sql.seeds import as_data, dumped, load_result, start_here
from afterrun.replay.simulators.sql.settings import KeptResult, Seed
from afterrun.replay.simulators.sql.simulator import SqlSimulator
from afterrun.replay.simulators.sql.state import Database
from afterrun.replay.simulators.sql.statements import Node
from afterrun.replay.simulators.sql.values import UNKNOWN, declared_for, held, shown_as, type_of


class RecoveringSimulator(SqlSimulator):
    def recover_seed(
        self, history: list[ToolCall], calls: list[ToolCall], context: CallContext
    ) -> Json:
        own = SqlSimulator(self.settings)
        try:
            return as_data(
                _recover(own, [*map(own.read, history)], [*map(own.read, calls)], context)
            )
        finally:
            own.close()


def _recover(
    simulator: SqlSimulator, history: list[SqlCall], calls: list[SqlCall], context: CallContext
) -> Seed:
    def restart(seed: Seed) -> None:
        simulator.close()
        simulator.begin(seed, context)

    simulator.schema = discover(history + calls, simulator.schema, simulator.dialect)
    blank = Seed(arguments=_further_arguments(history + calls))
    restart(blank.model_copy(deep=True))
    for step, call in enumerate(history):
        _rehearse(simulator, call, step)
        if simulator.unknown:  # nothing that was seen so far need still hold
            restart(blank.model_copy(deep=True))
            if not call.may_write:
                _rehearse(simulator, call, step)
        elif not simulator.session.is_uncommitted:
            start_here(simulator.session.db)
    start_here(simulator.session.db)
    seed = dumped(simulator.session.db, simulator.seed)
    # What a late call shows of a row may tell which rows an early call was about.
    # Rows with a key come first, since those without one are matched against them.
    for wants_keys in (True, False):
        restart(seed)
        simulator.session.db.wants_keys = wants_keys
        for step, call in enumerate(calls):
            simulator.take_in(call, step)
        seed = dumped(simulator.session.db, seed)
    restart(seed)
    for step, call in enumerate(calls):
        _rehearse(simulator, call, step)
    db = simulator.session.db
    for name in {name for call in calls for one in call.statements for name in one.tables}:
        if name in db.schema:
            db.held(name)
    return seed.model_copy(
        update={"results": [k.entry for k in db.kept], "tables": dumped(db, seed).tables}
    )


def _further_arguments(calls: list[SqlCall]) -> dict[str, dict[str, Json]]:
    """Return each tool's further arguments, as the first call that used each of them had them."""
    first: dict[str, Json] = {}
    found: dict[str, dict[str, Json]] = {}
    for call in (call for call in calls if call.has_worked and not call.only_tries):
        given = call.further_arguments
        if all(same(first.setdefault(name, value), value) for name, value in given.items()):
            found.setdefault(call.call.name, given)
    return found if any(found.values()) else {}


def _rehearse(simulator: SqlSimulator, call: SqlCall, step: int) -> None:
    """Observe a call, and add to the seed what a trial would need to answer it rightly."""
    if call.call.answered and not simulator.unknown and call.settings.does != "check":
        if not call.may_write:
            simulator.take_in(call, step)
            if not simulator.unknown:
                _note(simulator, call, _tried(simulator, call, step))
            return
        _note(simulator, call, _tried(simulator, call, step))
    simulator.take_in(call, step)


def _tried(simulator: SqlSimulator, call: SqlCall, step: int) -> Answer | None:
    """Return the answer that a call would get, or None for a gap, and leave the state alone."""
    session = simulator.session
    if call.may_write:
        copy = replace(session.db, tables=session.db.snapshot())
        simulator.session = replace(session, db=copy, _writes_in_transaction=set())
    try:
        return simulator.answer(call, step)
    except Unseen:
        return None
    finally:
        if call.may_write:
            simulator.close()
        simulator.session, simulator.unknown = session, None


def _note(simulator: SqlSimulator, call: SqlCall, answer: Answer | None) -> None:
    seed, real = simulator.seed, call.call
    if answer and not answer.estimated and is_equal(answer, real):
        return
    if call.settings.does != "query" or call.main.kind == "catalog":
        if (
            call.has_worked
            and not simulator.session.has_written
            and not simulator.other_database(call)
        ):
            seed.shows.setdefault(real.name, {}).update(shows_of(call))
    elif answer and (answer.refused != (call.error is not None) or _is_misworded(answer, real)):
        if call.has_worked or (call.error is not None and is_clean(real, call.error)):
            seed.unexplained += [
                key for key in [catalog_key(call.main)] if key not in seed.unexplained
            ]
    elif call.has_worked and not call.may_write and not simulator.other_database(call):
        is_reordered = (
            answer is not None and bool(differences(answer, real)) and _is_reordered(answer, real)
        )
        if not _keep(simulator, call):
            seed.order_is_unknown |= is_reordered


def _is_misworded(answer: Answer, real: ToolCall) -> bool:
    return answer.refused and bool(differences(answer, real))


def shows_of(call: SqlCall) -> dict[str, Json]:
    """Return a reply about the schema by its key, or in parts if it is a row of definitions."""
    parts = {one.table.name: one.text for one in call.described if one.text}
    if parts and call.asked_tables and "\n\n".join(parts.values()) == call.call.result:
        return dict(parts)
    return {shown_key(call): call.call.result}


def _is_reordered(answer: Answer, real: ToolCall) -> bool:
    if isinstance(real.result, str):
        return sorted(real.result) == sorted(as_text(answer.result))
    return bool(in_any_order(real.result) == in_any_order(answer.result))


def _keep(simulator: SqlSimulator, call: SqlCall) -> bool:
    """Keep a query's result in the seed if it held at the start, and return whether it did."""
    db, tree = simulator.session.db, call.main.tree
    if tree is None or len(call.statements) > 1 or tree.find(exp.Rand, exp.Uuid):
        return False
    if (call.shown.is_cut and not _is_at_own_limit(call)) or not (entry := _as_kept(db, call)):
        return False
    kept = load_result(db, entry)
    if not is_current(db, kept.reads) or any(one.form == kept.form for one in db.kept):
        return False
    db.kept.append(kept)
    return True


def _is_at_own_limit(call: SqlCall) -> bool:
    return limit_of(call.main.tree) == len(call.shown.rows or [])


def _as_kept(db: Database, call: SqlCall) -> KeptResult | None:
    """Return a query's result as a seed holds it, or None if it could not be given again."""
    shown, cells, is_text = call.shown, call.settings.cells, call.shown.form == "text"
    try:
        outputs = outputs_of(bind(call.main.tree, db.schema, db.dialect))
    except (Refused, Unseen):
        outputs = []
    is_bound = bool(outputs) and not any(one.is_star for one in outputs)
    if (rows := call.rows_for(outputs) if is_bound else shown.rows) is None:
        return None
    columns = list(zip(*rows, strict=True))
    known = ([cell for cell in column if cell not in (None, cells.none)] for column in columns)
    types = [
        widest({declared_for(cell, shown.form, db.dialect) for cell in own}, db.dialect)
        for own in known
    ]

    def kept_cell(cell: Any, declared: str) -> Json:
        type_ = type_of("" if db.dialect == "sqlite" else declared)
        for value in (held(cell, type_of(declared), cells, is_text), str(cell)):
            again = value is not UNKNOWN and repr(shown_as(value, type_, cells, shown.form))
            if again == repr(cell):
                return value
        return UNKNOWN

    values = [[*map(kept_cell, row, types)] for row in rows]
    if any(UNKNOWN in row for row in values):
        return None
    labels = shown.labels or [f"column {at}" for at in range(1, len(columns) + 1)]
    is_typed = any(type_of(one).kind in ("decimal", "date", "time", "uuid") for one in types)
    return KeptResult(
        query=call.main.text,
        columns=[*map(_origin, outputs)] if is_bound else labels,
        types=types * is_typed,
        rows=values,
    )


def _origin(output: Node) -> str:
    """Return a name for an output. A table's name tells `promote` if a `name` is a person's."""
    columns = [one for one in output.find_all(exp.Column) if one.meta.get(TABLE)]
    if columns and not output.find(exp.Count, exp.Sum, exp.Avg):
        return f"{columns[0].meta[TABLE]}.{columns[0].name}"
    return str(output.alias or output.key)
