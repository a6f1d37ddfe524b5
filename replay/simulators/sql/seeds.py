"""Turns a task's `seeds.sql` into a database that is known in part, and back."""

from collections.abc import Iterable
from contextlib import closing, suppress

from pydantic import ValidationError
from sqlglot import exp

from afterrun.errors import AfterrunError
from afterrun.model.values import Json, quoted
from afterrun.project.yaml_files import explain
from afterrun.replay.simulators.built_in import merge_mappings
from afterrun.replay.simulators.sql.binding import bind
from afterrun.replay.simulators.sql.conditions import Condition, as_text, conditions_in
from afterrun.replay.simulators.sql.observing import MAX_ROWS, Contradiction, learn_rows
from afterrun.replay.simulators.sql.outcome import named
from afterrun.replay.simulators.sql.problems import Refused, Unseen
from afterrun.replay.simulators.sql.results import Kept, form_of, is_current, unbound_form
from afterrun.replay.simulators.sql.schema import Column, Schema, Table, add, from_entry
from afterrun.replay.simulators.sql.settings import MEETS, KeptResult, Seed, TableEntry
from afterrun.replay.simulators.sql.state import (
    Database,
    Held,
    Known,
    Row,
    Whole,
    columns_read,
    key_of,
)
from afterrun.replay.simulators.sql.statements import Statement, parse, parse_one
from afterrun.replay.simulators.sql.values import type_of


def read_seed(data: Json) -> Seed:
    try:
        return Seed.model_validate({} if data is None else data)
    except ValidationError as error:
        location, problem = explain(error, Seed)
        raise _problem(".".join(map(str, location)), problem) from None


def as_data(seed: Seed) -> Json:
    return seed.model_dump(mode="json", exclude_defaults=True)


def _problem(place: str, problem: str) -> AfterrunError:
    return AfterrunError(f"{f'seeds.sql.{place}'.rstrip('.')} in the task: {problem}")


def schema_of(entries: Iterable[TableEntry], dialect: str, place: str) -> Schema:
    schema = Schema()
    for entry in entries:
        if (table := from_entry(entry, dialect)) is None:
            raise AfterrunError(
                f"{place} holds {quoted(entry.create)}, which cannot be read as a CREATE TABLE "
                "with a list of columns. Correct it, or take it out."
            )
        add(schema, table)
    return schema


def load(seed: Seed, known: Schema, dialect: str, has_all_tables: bool = False) -> Database:
    """Return the database that a seed describes. Raise AfterrunError if the seed is at fault."""
    schema = schema_of(seed.tables, dialect, "seeds.sql.tables in the task")
    for table in known.values():
        add(schema, table)
    for name in [*seed.rows, *seed.complete, *seed.next_ids]:
        columns = {
            c.lower(): Column(c) for row in seed.rows.get(name, []) for c in row if c != MEETS
        }
        add(schema, Table(name, columns))
        if lacking := [one for one in columns if one not in schema[name.lower()].columns]:
            raise _problem(
                f"rows.{name}", f"the table has no column {lacking[0]}. Add it under tables."
            )
    db = Database(dialect, schema, has_all_tables, may_be_negative=set(seed.may_be_negative))
    for name, rows in seed.rows.items():
        _load_rows(db, db.held(name.lower()), rows)
    for name, texts in seed.complete.items():
        held = db.held(name.lower())
        held.whole = {frozenset(_conditions(text, dialect, f"complete.{name}")) for text in texts}
        held.whole_at_start = set(held.whole)
    for name, next_id in seed.next_ids.items():
        db.held(name.lower()).next_id = next_id
    db.kept = [load_result(db, one) for one in seed.results]
    return db


def _load_rows(db: Database, held: Held, rows: list[dict[str, Json]]) -> None:
    place, keys = f"rows.{held.table.name}", set[Json]()
    if len(rows) > MAX_ROWS:
        raise _problem(
            place, f"a table may have {MAX_ROWS:,} rows. Keep those that the task needs."
        )
    for row in rows:
        known = Known({name.lower(): value for name, value in row.items() if name != MEETS})
        known.meets = set(_conditions(row.get(MEETS, "TRUE"), db.dialect, place))
        if (key := key_of(held.table, known)) in keys:
            raise _problem(place, f"two rows have the key {quoted(list(key or ()))}. Keep one.")
        keys |= {key} if key else set()
        held.rows.append(Row(known, known.copy()))


def _conditions(text: Json, dialect: str, place: str) -> list[Condition]:
    node = parse_one(text, dialect) if isinstance(text, str) else None
    if not isinstance(node, exp.Condition) or node.find(exp.Query):
        raise _problem(
            place, f"{quoted(text)} is not a condition. Write it like \"status = 'open'\"."
        )
    return conditions_in(node, dialect)


def load_result(db: Database, one: KeptResult) -> Kept:
    statements: tuple[Statement, ...] = ()
    with suppress(Unseen):
        statements = parse(one.query, db.dialect)
    if len(statements) != 1 or statements[0].kind != "select" or statements[0].tree is None:
        raise _problem("results", f"{quoted(one.query)} is not one SELECT. Correct it.")
    try:
        query = bind(statements[0].tree, db.schema, db.dialect)
        form, reads = form_of(query), columns_read(query)
    except (Refused, Unseen):
        form, reads = unbound_form(statements[0].tree), {t: {"*"} for t in statements[0].tables}
    types = one.types or [""] * len(one.columns)
    widths = {len(one.columns), len(types), *map(len, one.rows)}
    if one.rows and len(widths | ({len(form.outputs)} - {0})) > 1:
        raise _problem("results", f"{quoted(one.query)} needs one value and type for each column.")

    return Kept(form, reads, one.columns, list(map(type_of, types)), one.rows, one)


def dumped(db: Database, seed: Seed) -> Seed:
    """Return the seed with the database's starting state, and the tables that it mentions."""
    rows, complete, next_ids = {}, {}, dict[str, int]()
    for held in db.tables.values():
        db.engine.renew_budget()
        name = held.table.name
        rows[name] = [
            named(held.table, row.start) | ({MEETS: as_text(meets)} if meets else {})
            for row in held.rows
            if row.start
            for meets in [_unevident(db, held, row.start)]
        ]
        complete[name] = sorted(
            as_text(w) for w in held.whole_at_start if not _is_evident(db, held, w)
        )
        next_ids |= {} if held.next_id is None else {name: held.next_id}
    used = {*db.tables, *(name for kept in db.kept for name in kept.reads)} & db.schema.keys()
    made = {
        "tables": [db.schema[n].entry(db.dialect) for n in sorted(used) if db.schema[n].columns],
        "rows": {name: own for name, own in rows.items() if own},
        "complete": {name: own for name, own in complete.items() if own},
        "next_ids": next_ids,
        "may_be_negative": sorted(db.may_be_negative),
        "results": [kept.entry for kept in db.kept],
    }
    return seed.model_copy(update=made | {"dialect": db.dialect if any(made.values()) else ""})


def _unevident(db: Database, held: Held, row: Known) -> list[Condition]:
    cells = [Known(row.cells)]
    return [one for one in row.meets if db.truths(held.table, cells, [one]) != [True]]


def _is_evident(db: Database, held: Held, whole: Whole) -> bool:
    """Return whether a row's key shows that the set is whole, so that the seed need not say it."""
    pins = {one.choices[0]: one for one in whole if one.choices and len(one.choices[1]) == 1}
    rows = [row.start for row in held.rows if row.start]
    keys = ([pins[name] for name in key] for key in held.table.keys if pins.keys() >= {*key})
    return any(any(db.truths(held.table, rows, key)) for key in keys)


def start_here(db: Database) -> None:
    """Make the present state the starting state, without what was only guessed."""
    db.kept = [kept for kept in db.kept if is_current(db, kept.reads)]
    for name, held in list(db.tables.items()):
        guessed = {column for row in held.live for column in row.now.guessed}
        whole = {w for w in held.whole if all(guessed.isdisjoint(one.columns) for one in w)}
        rows = []
        for now in (row.now for row in held.live):
            known = Known({n: v for n, v in now.cells.items() if n not in now.guessed}, now.meets)
            rows.append(Row(known.copy(), known))
        next_id = held.next_id and held.next_id + held.ids_used
        db.tables[name] = Held(held.table, rows, whole, set(whole), next_id)


def merge(own: Json, other: Json) -> Json:
    """Add to a seed what another shows of the same state, where that agrees with the first."""
    first, second = read_seed(own), read_seed(other)
    dialect = first.dialect or second.dialect
    theirs = load(second, {}, dialect)
    db = load(first, theirs.schema, dialect)
    with closing(db.engine), closing(theirs.engine):
        for name, held in theirs.tables.items():
            groups = [
                (theirs.members(held, w), list(w), True) for w in sorted(held.whole, key=as_text)
            ]
            groups += [([row], list(row.now.meets), False) for row in held.rows]
            for rows, conditions, is_whole in groups:
                db.engine.renew_budget()
                columns = db.schema[name].columns.keys()
                shown = [
                    Known({n: r.now.cells[n] for n in r.now.cells if n in columns}) for r in rows
                ]
                with suppress(Contradiction):
                    learn_rows(db, db.held(name), shown, conditions, is_whole)
            db.held(name).next_id = db.held(name).next_id or held.next_id
        db.may_be_negative |= theirs.may_be_negative
        db.kept += [one for one in theirs.kept if all(one.form != kept.form for kept in db.kept)]
        rest = {
            "shows": merge_mappings(first.shows, second.shows),
            "arguments": second.arguments | first.arguments,
            "unexplained": list(dict.fromkeys(first.unexplained + second.unexplained)),
            "order_is_unknown": first.order_is_unknown or second.order_is_unknown,
        }
        return as_data(dumped(db, first.model_copy(update=rest)))
