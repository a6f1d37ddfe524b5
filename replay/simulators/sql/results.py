"""A query's result, and the results that a seed keeps because its rows cannot give them.

A count or a top five over rows that were never shown is such a result. It serves each query that
differs only in wording, or asks for fewer columns or rows, until a write may have changed it.
"""

from dataclasses import dataclass, field

from sqlglot import exp

from afterrun.model.values import Json
from afterrun.replay.simulators.sql.binding import TABLE, name_node, outputs_of, sources_of
from afterrun.replay.simulators.sql.conditions import conjuncts, normal
from afterrun.replay.simulators.sql.portability import has_aggregate
from afterrun.replay.simulators.sql.settings import KeptResult
from afterrun.replay.simulators.sql.state import Database, columns_read
from afterrun.replay.simulators.sql.statements import Node, constant
from afterrun.replay.simulators.sql.values import Type


@dataclass
class Result:
    rows: list[list[Json]]
    outputs: list[Node]
    types: list[Type]
    guessed: set[tuple[int, int]] = field(default_factory=set)
    """The row and the column of each cell that is a guess."""
    is_guess: bool = False
    labels: list[str] | None = None
    """The names of the columns, where the outputs do not give them."""


@dataclass(frozen=True)
class Form:
    """A query without its wording."""

    body: str
    outputs: tuple[str, ...] = ()
    """Empty if the body has them, because they cannot be taken singly."""
    limit: int | None = None


@dataclass(frozen=True)
class Kept:
    form: Form
    reads: dict[str, set[str]]
    labels: list[str]
    types: list[Type]
    rows: list[list[Json]]
    entry: KeptResult


def form_of(query: Node) -> Form:
    """Return the form of a bound query."""
    query = query.copy()
    query.parent = None
    _rename_sources(query)
    if not isinstance(query, exp.Select):
        return Form(query.sql())
    limit = limit_of(query)
    outputs = tuple(_spelled(one.unalias()) for one in query.expressions)
    parts = [f"one row of many: {has_aggregate(query)}"]
    joins, filters = query.args.get("joins") or [], [query.args.get("where")]
    if any(join.side for join in joins):
        parts += [one.sql() for one in sources_of(query)[:1]]
        for join in joins:
            parts += [
                join.side,
                join.this.sql(),
                *sorted(map(_spelled, conjuncts(join.args.get("on")))),
            ]
    else:
        parts += sorted(source.sql() for source in sources_of(query))
        filters += [join.args.get("on") for join in joins]
    parts += sorted({_spelled(one) for clause in filters for one in conjuncts(clause)})
    for name, clause in sorted(query.args.items()):
        is_done = name in ("expressions", "from_", "joins", "where") or (name == "limit" and limit)
        if name == "group" and clause:
            parts += ["GROUP", *sorted(map(_spelled, clause.iter_expressions()))]
        elif name == "order" and clause:
            for one in clause.expressions:
                how = [bool(one.args.get(key)) for key in ("desc", "nulls_first")]
                parts.append(f"ORDER {_spelled(one.this)} {how}")
        elif clause and not is_done:
            parts += [f"{name} {one}" for one in (clause if isinstance(clause, list) else [clause])]
    if query.args.get("distinct") or query.is_star:
        return Form("\n".join([*parts, *outputs]), (), limit)
    return Form("\n".join(parts), outputs, limit)


def unbound_form(tree: Node) -> Form:
    """Return the form of a query whose names could not be tied to tables."""
    return Form(tree.sql(comments=False, normalize=True, normalize_functions="upper"))


def limit_of(query: Node) -> int | None:
    """Return the most rows that a query gives, if it says so in a plain number."""
    limit = query.args.get("limit")
    is_plain = isinstance(limit, exp.Limit) and not limit.args.get("limit_options")
    found = constant(limit.expression) if is_plain else None
    return found[0] if found and type(found[0]) is int and found[0] > 0 else None


def _rename_sources(query: Node) -> None:
    """Name the sources by their order in this query alone, which may be part of another."""
    names: dict[str, str] = {}
    tables = [table for table in query.find_all(exp.Table) if table.meta.get(TABLE)]
    for at, table in enumerate(tables):
        earlier = sum(other.name == table.name for other in tables[:at])
        names[table.alias] = f"{table.name} {earlier}"
        table.set("alias", exp.TableAlias(this=name_node(names[table.alias])))
    for column in query.find_all(exp.Column):
        if column.table in names:
            column.set("table", name_node(names[column.table]))


def _spelled(node: Node) -> str:
    node = exp.Paren(this=node.copy())
    for count in node.find_all(exp.Count):
        if constant(count.this) == (1,):
            count.set("this", exp.Star())
    return str(normal(node).sql(normalize_functions="upper"))


def is_current(db: Database, reads: dict[str, set[str]]) -> bool:
    """Return whether no write so far can have changed what a query of these columns gives."""
    for name, columns in reads.items():
        written = db.tables[name].written if name in db.tables else set()
        if written and ("*" in written | columns or written & columns):
            return False
    return True


def recalled(db: Database, query: Node) -> Result | None:
    """Return the result that the seed keeps for a bound query, if it still holds."""
    reads = columns_read(query).keys() if db.kept else None
    alike = [kept for kept in db.kept if kept.reads.keys() == reads]
    return recalled_as(db, form_of(query), outputs_of(query), alike) if alike else None


def recalled_as(db: Database, form: Form, outputs: list[Node], among: list[Kept]) -> Result | None:
    for kept in among:
        is_whole = kept.form.limit is None or len(kept.rows) < kept.form.limit
        has_rows = is_whole or (form.limit is not None and form.limit <= len(kept.rows))
        has_columns = {*form.outputs} <= {*kept.form.outputs}
        if kept.form.body == form.body and has_rows and has_columns and is_current(db, kept.reads):
            places = [kept.form.outputs.index(one) for one in form.outputs]
            places = places or list(range(len(kept.labels)))
            rows = [[row[at] for at in places] for row in kept.rows[: form.limit]]
            result = Result(rows, outputs, [kept.types[at] for at in places] if rows else [])
            if not outputs or any(output.is_star for output in outputs):
                result.labels = kept.labels
            return result
    return None
