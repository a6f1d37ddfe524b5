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
from afterrun.replay.simulators.sql.results import is_current
from afterrun.replay.simulators.sql.seeds import as_data, dumped, load_result, start_here
from afterrun.replay.simulators.sql.settings import KeptResult, Seed
from afterrun.replay.simulators.sql.simulator import SqlSimulator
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
    for _ in range(2):
        restart(seed)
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
    db, shown, statement = simulator.session.db, call.shown, call.main
    rows = shown.rows or []
    is_limited = statement.tree is not None and statement.tree.args.get("limit")
    if statement.tree is None or len(call.statements) > 1 or (shown.is_cut and not is_limited):
        return False
    is_text, cells = shown.form == "text", call.settings.cells
    columns = list(zip(*rows, strict=True))
    types = [
        widest(
            {declared_for(c, is_text, db.dialect) for c in column if c not in (None, cells.none)}
        )
        for column in columns
    ]

    def kept_cell(cell: Any, declared: str) -> Json:
        type_ = type_of("" if db.dialect == "sqlite" else declared)
        for value in (held(cell, type_of(declared), cells, is_text), str(cell)):
            if value is not UNKNOWN and repr(shown_as(value, type_, cells, shown.form)) == repr(
                cell
            ):
                return value
        return UNKNOWN

    values = [[*map(kept_cell, row, types)] for row in rows]
    labels = shown.labels or [f"column {at}" for at in range(1, len(columns) + 1)]
    try:
        outputs = outputs_of(bind(statement.tree, db.schema, db.dialect))
    except (Refused, Unseen):
        outputs = []
    if len(outputs) == len(labels):
        # The table's name tells `promote` whether a `name` is a person's.
        plain = [one.unalias() for one in outputs]
        labels = [
            f"{one.meta[TABLE]}.{one.name}"
            if isinstance(one, exp.Column) and one.meta.get(TABLE) and not one.is_star
            else label
            for one, label in zip(plain, labels, strict=True)
        ]
    elif rows and outputs and not any(one.is_star for one in outputs):
        return False
    if any(UNKNOWN in row for row in values) or statement.tree.find(exp.Rand, exp.Uuid):
        return False
    is_typed = any(type_of(one).kind in ("decimal", "date", "time", "uuid") for one in types)
    entry = KeptResult(query=statement.text, columns=labels, types=types * is_typed, rows=values)
    kept = load_result(db, entry)
    if not is_current(db, kept.reads) or any(one.form == kept.form for one in db.kept):
        return False
    db.kept.append(kept)
    return True
