"""Expresses what was written as an outcome: tables of rows by primary key."""

from afterrun.model.outcome import Effect, Estimated, Outcome, Record, RecordId, Tables
from afterrun.model.values import as_text
from afterrun.replay.simulators.sql.schema import Column, Table
from afterrun.replay.simulators.sql.state import Database, Held, Known, Row, key_of
from afterrun.replay.simulators.sql.values import UNKNOWN

UNSEEN_ROWS = "rows never seen"
"""The key that stands for all the rows of a table which a write reached, and which are not held."""


def outcome_of(db: Database, calls: tuple[str, ...]) -> Outcome:
    seed: Tables = {}
    effects: dict[RecordId, Effect] = {}
    partial: set[RecordId] = set()
    for held in db.tables.values():
        table = held.table
        for number, row in enumerate(held.rows, 1):
            place = table.name, _key(table, row, number)
            if row.start:
                seed.setdefault(table.name, {})[place[1]] = named(table, row.start)
            if not _is_whole(table, row.start or row.now):
                partial.add(place)
            if row.touches:
                effects[place] = _joined(effects.get(place), _effect(held, row, place in partial))
        if held.unseen_writes:
            effects[table.name, UNSEEN_ROWS] = _unseen_effect(held)
            partial.add((table.name, UNSEEN_ROWS))
    ordered = sorted(effects.items(), key=lambda one: one[1].touches[0].write.step or 0)
    return Outcome(seed, dict(ordered), frozenset(partial), _calls=calls)


def named(table: Table, known: Known) -> Record:
    """Return a row's cells under their columns' own spellings, in the table's order."""
    names = [name for name in table.columns | known.cells if name in known.cells]
    return {table.columns.get(name, Column(name)).name: known.cells[name] for name in names}


def _key(table: Table, row: Row, number: int) -> str:
    known = row.start or row.now
    if not key_of(table, known):
        return f"row {number}"
    return "/".join(as_text(known.cells[name]) for name in table.key)


def _is_whole(table: Table, known: Known) -> bool:
    return table.has_all_columns and known.cells.keys() >= table.columns.keys()


def _effect(held: Held, row: Row, is_partial: bool) -> Effect:
    table, after = held.table, row.now.copy()
    assigned = {name.lower() for touch in row.touches for name in touch.fields}
    for name in row.written | after.guessed:
        if name in after.guessed:
            varies = row.start is None or name not in assigned
            after.cells[name] = Estimated(after.cells[name], varies=varies)
        elif name not in after.cells and (
            name in assigned or (row.start and name in row.start.cells)
        ):
            after.cells[name] = Estimated(varies=name not in assigned)
    for name in table.key if row.has_fresh_key else ():
        if name in row.now.cells:
            after.cells[name] = Estimated(row.now.cells[name], varies=True)
    record: Record | None = named(table, after)
    if row.is_gone:
        record = dict.fromkeys(record or ["row"], Estimated()) if row.doubt else None
    return Effect(
        named(table, row.start) if row.start else None,
        record,
        row.touches,
        fresh_key=row.has_fresh_key,
        in_doubt=bool(row.doubt),
        is_partial=is_partial and row.start is not None,
        may_have_missed=row.doubt,
    )


def _joined(earlier: Effect | None, later: Effect) -> Effect:
    """Return one effect for a row that was deleted, and then inserted under the same key."""
    if earlier is None:
        return later
    touches, doubt = earlier.touches + later.touches, earlier.may_have_missed
    return Effect(
        earlier.before, later.after, touches, False, bool(doubt), earlier.is_partial, doubt
    )


def _unseen_effect(held: Held) -> Effect:
    touches, values = held.unseen_writes, held.unseen_values
    if values is None or any(row.start is None for row in held.rows):
        what = as_text(touches[-1].significant_arguments)[:200]
        doubt = f"{what} may have reached rows of {held.table.name} that were never seen"
        after = {name: Estimated() for touch in touches for name in touch.fields or ["row"]}
        return Effect({}, after, touches, in_doubt=True, is_partial=True, may_have_missed=doubt)
    after = {name: Estimated() if value is UNKNOWN else value for name, value in values.items()}
    return Effect({}, after or None, touches, in_doubt=bool(after), is_partial=True)
