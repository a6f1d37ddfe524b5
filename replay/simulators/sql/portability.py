"""Turns a bound query into SQLite's SQL, but only where SQLite then does what the database does."""

from sqlglot import ErrorLevel, exp
from sqlglot.errors import SqlglotError

from afterrun.replay.simulators.sql.binding import TABLE, own_nodes
from afterrun.replay.simulators.sql.conditions import reads_the_clock
from afterrun.replay.simulators.sql.problems import Unseen
from afterrun.replay.simulators.sql.schema import Schema
from afterrun.replay.simulators.sql.statements import Node, constant
from afterrun.replay.simulators.sql.values import Type, moment, type_of

_PORTABLE = frozenset(
    """
    abs add alias and avg between boolean case cast coalesce column count cte datatype
    datatypeparam denserank distinct div dpipe eq escape except exists filter from group gt gte
    having identifier if ilike in intersect is join lag lead length like limit literal lower lt lte
    max min mod mul neg neq not null nullif nullsafeeq nullsafeneq offset or order ordered paren
    rank round rownumber select star sub subquery sum table tablealias trim tuple union upper where
    window with
    """.split()  # noqa: SIM905
)
_COMPARISONS = (exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.In, exp.Between)
_ARITHMETIC = (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Mod, exp.Neg, exp.Sum, exp.Avg, exp.Round)
_COUNTS = (exp.Count, exp.RowNumber, exp.Rank, exp.DenseRank)


def for_sqlite(tree: Node, schema: Schema, dialect: str) -> str:
    """Return the SQL to run, or raise Unseen."""
    if reads_the_clock(tree):
        raise Unseen("it depends on the time at which it runs")
    tree = exp.Paren(this=tree.copy()).this
    holder = tree.parent
    if dialect != "sqlite":
        for node in reversed(list(tree.walk())):
            _adapt(node, schema, dialect)
    try:
        return str(holder.this.sql("sqlite", identify=True, unsupported_level=ErrorLevel.RAISE))
    except SqlglotError:
        raise Unseen("the simulator's engine has no equal of something in it") from None


def _adapt(node: Node, schema: Schema, dialect: str) -> None:
    def kind(part: Node) -> str:
        return type_in(part, schema, dialect).kind

    problem = node.key not in _PORTABLE or (isinstance(node, exp.Distinct) and node.args.get("on"))
    if isinstance(node, exp.Cast):
        value, wanted = constant(node.this), kind(node)
        if value and wanted in ("date", "time", "uuid") and isinstance(value[0], str):
            problem = wanted == "date" and len(value[0]) != len("2000-01-01")
            node.replace(node.this)
        else:
            is_wider = wanted in ("real", "decimal") and not node.to.expressions
            is_number = type_in(node.this, schema, dialect).is_number
            problem = not ((is_wider and is_number) or kind(node.this) == wanted == "integer")
    elif isinstance(node, _COMPARISONS) and not node.args.get("query"):
        parts = list(node.iter_expressions())
        kinds = {kind(part) for part in parts if not constant(part)} - {""}
        values = [one[0] for part in parts if (one := constant(part)) and one[0] is not None]
        problem = not all(_compares(one, value, dialect) for one in kinds for value in values)
        # Only a column of dates is compared as a date.
        is_dated = not kinds.isdisjoint(("date", "time"))
        problem = problem or (is_dated and not any(isinstance(p, exp.Column) for p in parts))
    elif isinstance(node, _ARITHMETIC):
        numbers = ("integer", "real", "decimal", "")
        problem = any(kind(part) not in numbers for part in node.iter_expressions())
        problem = problem or (isinstance(node, exp.Div) and constant(node.expression) == (0,))
        problem = problem or (isinstance(node, exp.Div) and not dialect and kind(node) == "integer")
        problem = problem or (isinstance(node, exp.Mod) and kind(node) != "integer")
    elif isinstance(node, exp.Like | exp.ILike):
        problem = kind(node.this) not in ("text", "") or "\\" in node.expression.name
    elif isinstance(node, exp.DPipe | exp.Length):
        plain = ("text", "integer") if isinstance(node, exp.DPipe) else ("text",)
        problem = any(kind(part) not in plain for part in node.iter_expressions())
    elif isinstance(node, exp.Select):
        problem = not _is_grouped_strictly(node, schema)
    if problem:
        shown = node.sql(dialect)[:60]
        raise Unseen(f"the simulator's engine may not treat {shown} as the database does")


def _compares(kind: str, value: object, dialect: str) -> bool:
    """Return whether the database compares a value with one of this kind as SQLite would."""
    if kind in ("date", "time"):
        return isinstance(value, str) and moment(value) is not None
    if kind in ("text", "uuid"):
        return isinstance(value, str)
    if kind == "boolean":
        return isinstance(value, bool) or (dialect == "mysql" and value in (0, 1))
    if isinstance(value, str):
        return kind != "json" and value.isdecimal()
    return kind != "json" and (dialect == "mysql" or not isinstance(value, bool))


def _is_grouped_strictly(select: Node, schema: Schema) -> bool:
    """Return whether no output is a column of an arbitrary row, which only SQLite allows."""
    group = select.args.get("group")
    if not group and not has_aggregate(select):
        return True
    grouped = {one.unnest().sql() for one in group.expressions} if group else set()

    def is_settled(node: Node) -> bool:
        if isinstance(node, exp.AggFunc | exp.Filter | exp.Query) or node.sql() in grouped:
            return True
        if isinstance(node, exp.Column) and (table := schema.get(node.meta.get(TABLE, ""))):
            return bool(table.key) and all(f"{node.table}.{n}" in grouped for n in table.key)
        return not isinstance(node, exp.Column) and all(map(is_settled, node.iter_expressions()))

    clauses = [*select.expressions, select.args.get("having"), select.args.get("order")]
    return all(is_settled(one) for one in clauses if one)


def has_aggregate(select: Node) -> bool:
    """Return whether a SELECT makes one row out of many."""
    return any(
        (isinstance(node, exp.AggFunc) and not isinstance(node.parent, exp.Window))
        or (isinstance(node, exp.Anonymous) and node.name.lower() == "total")
        for output in select.expressions
        for node in own_nodes(output)
    )


def type_in(node: Node, schema: Schema, dialect: str) -> Type:
    """Return the type of a bound expression, as far as it is plain."""

    def inner(part: Node) -> Type:
        return type_in(part, schema, dialect)

    if isinstance(node, exp.Column):
        if table := schema.get(node.meta.get(TABLE, "")):
            return table.columns[node.name].type if node.name in table.columns else Type()
        return inner(made) if (made := _made_by(node)) else Type()
    if isinstance(node, exp.Literal):
        places = len(node.this.partition(".")[2])
        return Type(
            "text" if node.is_string else "decimal" if places else "integer", places or None
        )
    if isinstance(node, _COUNTS):
        return Type("integer", is_big=True)
    if isinstance(node, exp.Cast):
        return type_of(node.to.sql())
    if isinstance(node, exp.Predicate | exp.Not | exp.Connector | exp.Boolean):
        return Type("integer" if dialect in ("mysql", "sqlite") else "boolean" if dialect else "")
    if isinstance(node, exp.Lower | exp.Upper | exp.Trim | exp.DPipe | exp.Length):
        return Type("integer" if isinstance(node, exp.Length) else "text")
    if isinstance(node, exp.Subquery | exp.Select | exp.Distinct):
        parts = [node.this] if isinstance(node, exp.Subquery) else node.expressions
        return inner(parts[0]) if parts else Type()
    if isinstance(node, exp.Add | exp.Sub | exp.Mul | exp.Div | exp.Mod):
        return _arithmetic(node, inner(node.this), inner(node.expression), dialect)
    if isinstance(node, exp.Coalesce | exp.Case):
        parts = [node.this, *node.expressions]
        if isinstance(node, exp.Case):
            parts = [*(one.args["true"] for one in node.args["ifs"]), node.args.get("default")]
        types = [inner(part) for part in parts if part and not isinstance(part, exp.Null)]
        kinds = {one.kind for one in types}
        if kinds == {"integer", "decimal"}:
            return Type("decimal")  # the digits are those of the branch that is taken
        return types[0] if len(kinds) == 1 else Type()
    return _function(
        node, inner(node.this) if isinstance(node.this, exp.Expression) else Type(), dialect
    )


def _function(node: Node, given: Type, dialect: str) -> Type:
    if isinstance(node, exp.Sum) and given.kind == "integer":
        is_exact = given.is_big or dialect == "mysql"
        return Type("decimal", 0) if is_exact else Type("integer", is_big=True)
    if isinstance(node, exp.Avg):
        return given if given.kind == "real" else Type("decimal")
    if isinstance(node, exp.Round) and given.kind == "decimal":
        places = constant(node.args["decimals"]) if node.args.get("decimals") else (0,)
        return Type("decimal", places[0] if places and places[0] in range(20) else None)
    passing = (exp.Alias, exp.Paren, exp.Neg, exp.Abs, exp.Min, exp.Max, exp.Sum, exp.Nullif)
    return (
        given if isinstance(node, (*passing, exp.Window, exp.Filter, exp.Lag, exp.Lead)) else Type()
    )


def _arithmetic(node: Node, left: Type, right: Type, dialect: str) -> Type:
    kinds = {left.kind, right.kind}
    if not (left.is_number and right.is_number):
        return Type()
    if "real" in kinds:
        return Type("real")
    if kinds == {"integer"} and not (isinstance(node, exp.Div) and dialect == "mysql"):
        return Type("integer", is_big=left.is_big or right.is_big)
    one, other = (0 if side.kind == "integer" else side.places for side in (left, right))
    if one is None or other is None or isinstance(node, exp.Div):
        return Type("decimal")
    return Type("decimal", one + other if isinstance(node, exp.Mul) else max(one, other))


def _made_by(column: Node) -> Node:
    """Return the output of a subquery or a plain CTE that a column stands for."""
    root = column.root()
    for source in root.find_all(exp.Subquery, exp.Table):
        if source.alias == column.table:
            ctes = (cte for cte in root.find_all(exp.CTE) if cte.alias == source.name)
            query = source.this if isinstance(source, exp.Subquery) else next(ctes, source).this
            outputs = query.expressions if isinstance(query, exp.Select) else []
            return next((o for o in outputs if o.alias_or_name.lower() == column.name), None)
    return None
