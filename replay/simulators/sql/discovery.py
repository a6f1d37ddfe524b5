"""Works out the schema from recorded calls: from descriptions, and from statements that ran."""

import re
from collections import defaultdict
from collections.abc import Iterable

from sqlglot import exp

from afterrun.model.naming import is_status
from afterrun.replay.simulators.sql.binding import LABEL, TABLE, bind, outputs_of, sources_of
from afterrun.replay.simulators.sql.calls import SqlCall
from afterrun.replay.simulators.sql.conditions import conditions_in
from afterrun.replay.simulators.sql.problems import Refused, Unseen
from afterrun.replay.simulators.sql.refusals import kind_of
from afterrun.replay.simulators.sql.schema import Column, Schema, Table, add
from afterrun.replay.simulators.sql.statements import WRITES, Node, Statement, parse_one, table_name
from afterrun.replay.simulators.sql.values import Type, declared_for

_STATUS_WORD = re.compile(r"[a-z_]{1,20}|[A-Z_]{3,20}")


def discover(calls: Iterable[SqlCall], known: Schema, dialect: str) -> Schema:
    """Return the known schema with what the calls show. Their descriptions win, being its own."""
    calls, schema = list(calls), Schema()
    for one in (one for call in calls for one in call.described):
        add(schema, one.table)
    for table in known.values():
        add(schema, table)
    queries = [call for call in calls if call.settings.does == "query"]
    ran = [
        (c, s)
        for c in queries
        if c.has_worked
        for s in c.statements
        if s.kind in ("select", *WRITES) and s.tree
    ]
    for call, statement in ran:
        _add_tables(schema, statement, call.shown.labels if statement is call.main else None)
    types: dict[tuple[str, str], set[str]] = defaultdict(set)
    # A column that one statement ties to its table lets another be read.
    for call, statement in sorted(ran, key=lambda pair: len(pair[1].tables)):
        try:
            tree = bind(statement.tree, schema, dialect)
        except (Refused, Unseen):
            continue
        _add_columns(schema, tree, statement.tree)
        if isinstance(tree, exp.Update | exp.Insert) and call.shown.count != 0:
            _note_statuses(schema, tree)
        if statement is call.main and call.wants_rows:
            _note_types(types, call, outputs_of(tree.args.get("returning") or tree), dialect)
            _note_repeats(schema, call, tree)
    for (name, column), seen in types.items():
        if own := schema[name].columns.get(column):
            # A description that leaves out a number's digits is completed by its values.
            is_open = not own.declared or own.type == Type("decimal")
            typed = {column: Column(own.name, widest(seen, dialect))}
            add(schema, Table(name, typed if is_open else {}))
    for call in (call for call in queries if call.error and call.table):
        _add_rule(schema, call, dialect)
    return schema


def _add_rule(schema: Schema, call: SqlCall, dialect: str) -> None:
    """Add the rule that a write's error names."""
    name, words = call.table, call.error or ""
    kind = kind_of(words)
    if kind == "foreign_key" and call.main.kind == "delete":
        add(schema, Table(name, guards_deletes=True))
    # Only SQLite spells the rule out.
    elif found := re.search(r"constraint failed: ([^\n]{1,300})", words):
        names = re.findall(rf"{re.escape(name)}\.(\w+)", found[1])
        columns = {one.lower(): Column(one, required=kind == "not_null") for one in names}
        check = parse_one(found[1], dialect) if kind == "check" else None
        is_rule = isinstance(check, exp.Predicate | exp.Connector)
        unique = (tuple(columns),) if kind == "unique" and columns else ()
        add(schema, Table(name, columns, unique=unique, checks=(found[1],) if is_rule else ()))


def _add_tables(schema: Schema, statement: Statement, labels: list[str] | None) -> None:
    tree, names = statement.tree, statement.tables
    for node in tree.find_all(exp.Table):
        if table_name(node).lower() in names and isinstance(node.this, exp.Identifier):
            add(schema, Table(table_name(node)))
    sources = sources_of(tree) if isinstance(tree, exp.Select) else []
    is_one = len(sources) == 1 and isinstance(sources[0], exp.Table) and len(tree.expressions) == 1
    is_star = is_one and tree.is_star and not any(tree.expressions[0].find(exp.Star).args.values())
    if is_star and labels and (name := table_name(sources[0])).lower() in names:
        add(schema, Table(name, {label.lower(): Column(label) for label in labels}, "all columns"))


def _add_columns(schema: Schema, tree: Node, written: Node) -> None:
    found = [
        (c.meta.get(TABLE), c.meta.get(LABEL) or c.name)
        for c in tree.find_all(exp.Column)
        if not c.is_star
    ]
    if isinstance(tree, exp.DML):
        table = tree.this.find(exp.Table).meta[TABLE]
        spelled = {one.name.lower(): one.name for one in written.find_all(exp.Identifier)}
        names = [*tree.meta["columns"], *(one.this.name for one in tree.expressions)]
        found += [(table, spelled.get(name, name)) for name in names]
    for table, name in found:
        if table and name.lower() not in schema[table].columns:
            add(schema, Table(table, {name.lower(): Column(name)}))


def _note_statuses(schema: Schema, write: Node) -> None:
    """Note the words that an accepted write gave to columns such as `status`."""
    given = [(one.this.name, one.expression) for one in write.expressions]
    if isinstance(write.expression, exp.Values):
        for row in write.expression.expressions:
            given += zip(write.meta["columns"], row.expressions, strict=False)
    words = frozenset(
        f"{name}.{node.name}"
        for name, node in given
        if is_status(name) and node.is_string and _STATUS_WORD.fullmatch(node.name)
    )
    add(schema, Table(write.this.find(exp.Table).meta[TABLE], statuses=words))


def _note_types(
    types: dict[tuple[str, str], set[str]], call: SqlCall, outputs: list[Node], dialect: str
) -> None:
    shown, none = call.shown, call.settings.cells.none
    for row in call.rows_for(outputs) or []:
        for output, cell in zip(map(exp.Expression.unalias, outputs), row, strict=True):
            is_null = cell is None or (shown.form == "text" and cell == none)
            if isinstance(output, exp.Column) and output.meta.get(TABLE) and not is_null:
                declared = declared_for(cell, shown.form, dialect)
                types[output.meta[TABLE], output.name].add(declared)


def _note_repeats(schema: Schema, call: SqlCall, tree: Node) -> None:
    """Note it if rows of one table share the column that was taken for its key."""
    sources = sources_of(tree) if isinstance(tree, exp.Select) else []
    table = schema.get(sources[0].meta.get(TABLE, "")) if len(sources) == 1 else None
    if table is None or table.primary or len(table.key) != 1:
        return
    key, rows = table.key[0], call.rows_for(tree.expressions) or []
    outputs = [one.unalias() for one in tree.expressions]
    places = [
        at for at, one in enumerate(outputs) if isinstance(one, exp.Column) and one.name == key
    ]
    choices = (one.choices for one in conditions_in(tree.args.get("where"), call.settings.dialect))
    is_pinned = any(one and one[0] == key and len(one[1]) < len(rows) for one in choices)
    values = [repr(row[at]) for row in rows for at in places[:1]]
    if is_pinned or len(set(values)) < len(values):
        add(schema, Table(table.name, repeats_ids=True))


def widest(types: set[str], dialect: str) -> str:
    """Return the type that values of all these types have."""
    if len(types) == 1:
        return next(iter(types))
    if "TEXT" in types:
        return "TEXT"
    if all(one.startswith(("INTEGER", "REAL", "DECIMAL")) for one in types) and types:
        # A column of SQLite that shows whole numbers as integers is NUMERIC.
        return "REAL" if "REAL" in types and dialect != "sqlite" else "DECIMAL"
    return ""
