"""Ties each name in a statement to its table, as far as the schema is known.

Afterwards every source has an alias of its own, every column names its source, all names are in
lower case, stars are spelled out, and no clause refers to an output by its alias or position.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sqlglot import exp

from afterrun.replay.simulators.sql.problems import Refused, Unseen
from afterrun.replay.simulators.sql.schema import Schema, Table, needs_quotes
from afterrun.replay.simulators.sql.statements import Node, constant, table_name

MAX_NODES = 50_000
TABLE = "table"
"""The key in a node's `meta` for the name of the table that it is, or that its column is of."""
LABEL = "label"
"""The key in an output's `meta` for its alias or its column's name, as a reply spells it."""

_HIDDEN_COLUMNS = ("rowid", "oid", "_rowid_", "ctid", "xmin", "user", "current_schema")


@dataclass
class _Source:
    written: str
    alias: str
    columns: dict[str, str]
    """Each column's spelling, by its name in lower case."""
    is_whole: bool
    table: Table | None = None
    merged: set[str] = field(default_factory=set)
    """The columns that USING has joined with those of an earlier source."""


def bind(tree: Node, schema: Schema, dialect: str, has_all_tables: bool = False) -> Node:
    """Return a bound copy of a query or a write. Raise Refused or Unseen if a name does not fit."""
    tree = tree.copy()
    for node in tree.walk():
        node.comments = None
    binder = _Binder(schema, dialect, has_all_tables)
    if isinstance(tree, exp.Query):
        binder.query(tree, [], {})
    else:
        binder.write(tree)
    return tree


def name_node(name: str) -> Node:
    return exp.Identifier(this=name.lower(), quoted=needs_quotes(name))


def column_node(name: str, alias: str = "", table: str = "") -> Node:
    node = exp.Column(this=name_node(name), table=name_node(alias) if alias else None)
    node.meta[TABLE] = table
    return node


def sources_of(node: Node) -> list[Node]:
    """Return what a SELECT reads from, in order."""
    first = [node.args["from_"].this] if node.args.get("from_") else []
    return first + [join.this for join in node.args.get("joins") or []]


def own_nodes(node: Node) -> Iterator[Node]:
    """Yield a node and those under it, with the queries among them but not their insides."""
    yield from node.walk(bfs=False, prune=lambda n: isinstance(n, exp.Select | exp.SetOperation))


def outputs_of(query: Node) -> list[Node]:
    """Return the outputs of a query, which for a UNION are those of its first part."""
    while isinstance(query, exp.SetOperation | exp.Subquery):
        query = query.this
    return list(query.expressions)


class _Binder:
    def __init__(self, schema: Schema, dialect: str, has_all_tables: bool) -> None:
        self._schema, self._dialect, self._has_all_tables = schema, dialect, has_all_tables
        self._aliases: set[str] = set()
        self._copied = 0

    def query(self, node: Node, outer: list[list[_Source]], ctes: dict[str, Node]) -> None:
        ctes = self._with(node, ctes)
        if isinstance(node, exp.Subquery):
            return self.query(node.this, outer, ctes)
        if isinstance(node, exp.SetOperation):
            self.query(node.this, outer, ctes)
            return self.query(node.expression, outer, ctes)
        if not isinstance(node, exp.Select) or node.args.get("laterals"):
            raise Unseen("the simulator does not model this form of query")
        scope = [self._source(one, outer, ctes) for one in sources_of(node)]
        scopes = [scope, *outer]
        for at, join in enumerate(node.args.get("joins") or [], 1):
            self._expression(join.args.get("on"), scopes, ctes)
            self._using(join, scope[:at], scope[at])
        self._outputs(node, scopes, ctes)
        for name in ("where", "group", "having", "order", "distinct", "windows", "limit", "offset"):
            clause = node.args.get(name)
            for one in clause if isinstance(clause, list) else [clause]:
                self._expression(one, scopes, ctes, node.expressions)
        group, order = node.args.get("group"), node.args.get("order")
        ordered = [one.this for one in order.expressions] if order else []
        for one in [*(group.expressions if group else []), *ordered]:
            position = constant(one)
            is_position = position and type(position[0]) is int and not node.is_star
            if position and is_position and 0 < position[0] <= len(node.expressions):
                output = node.expressions[position[0] - 1].unalias()
                if not constant(output):
                    one.replace(self._copy(output))
        return None

    def write(self, node: Node) -> None:
        ctes = self._with(node, {})
        is_listed = isinstance(node.this, exp.Schema)
        target = node.this.this if is_listed else node.this
        if not isinstance(target, exp.Table) or target.args.get("joins") or node.args.get("tables"):
            raise Unseen("the simulator does not model this form of write")
        names = node.this.expressions if is_listed else []
        if alias := target.args.get("alias"):
            names = names or alias.columns
        scope = [own := self._source(target, [], {})]
        node.meta["columns"] = [self._assigned(name, own, is_insert=True) for name in names]
        others = [*sources_of(node), *(node.args.get("using") or [])]
        if any(one.args.get("joins") for one in others):
            raise Unseen("the simulator does not model this form of write")
        scope += [self._source(one, [], ctes) for one in others]
        self._expression(node.args.get("expression"), [], ctes)
        self._assignments(node, own, [scope], ctes)
        if conflict := node.args.get("conflict"):
            new = _Source("excluded", "excluded", own.columns, own.is_whole, own.table)
            self._assignments(conflict, own, [scope, [new]], ctes)
        for name in ("order", "limit"):
            self._expression(node.args.get(name), [scope], ctes)
        if returning := node.args.get("returning"):
            self._outputs(returning, [[own]], ctes)

    def _assignments(
        self, node: Node, own: _Source, scopes: list[list[_Source]], ctes: dict[str, Node]
    ) -> None:
        for one in node.expressions:
            if not isinstance(one, exp.EQ) or not isinstance(one.this, exp.Column):
                raise Unseen("the simulator does not model this form of SET")
            one.set("this", column_node(self._assigned(one.this.this, own)))
            self._expression(one.expression, scopes, ctes)
        self._expression(node.args.get("where"), scopes, ctes)

    def _assigned(self, name: Node, own: _Source, is_insert: bool = False) -> str:
        if own.is_whole and not self._has(own, name):
            raise Refused("no_column", f"{own.written}:{name.name}" if is_insert else name.name)
        return str(name.name.lower())

    def _with(self, node: Node, ctes: dict[str, Node]) -> dict[str, Node]:
        for cte in node.args["with_"].expressions if node.args.get("with_") else []:
            name, alias = cte.alias.lower(), cte.args["alias"]
            alias.set("this", name_node(self._alias(f"with_{name}")))
            is_recursive = node.args["with_"].args.get("recursive")
            self.query(cte.this, [], ctes | {name: cte} if is_recursive else ctes)
            ctes = ctes | {name: cte}
        return ctes

    def _source(self, node: Node, outer: list[list[_Source]], ctes: dict[str, Node]) -> _Source:
        written = (node.alias or (node.name if isinstance(node, exp.Table) else "")).lower()
        if isinstance(node, exp.Subquery) and not node.alias_column_names:
            self.query(node.this, outer, ctes)
            source = self._derived(written, "derived", node.this, [])
        elif not isinstance(node, exp.Table) or not isinstance(node.this, exp.Identifier):
            raise Unseen("the simulator does not model this kind of source")
        elif cte := None if node.db else ctes.get(node.name.lower()):
            source = self._derived(written, cte.alias, cte.this, cte.alias_column_names)
            node.set("this", name_node(cte.alias))
        else:
            table = self._table(node)
            name = node.meta[TABLE] = table.name.lower()
            columns = {name: one.name for name, one in table.columns.items()}
            source = _Source(written, self._alias(name), columns, table.has_all_columns, table)
            node.set("this", name_node(name))
            node.set("db", None)
            node.set("catalog", None)
        node.set("alias", exp.TableAlias(this=name_node(source.alias)))
        return source

    def _derived(self, written: str, stem: str, query: Node, names: list[str]) -> _Source:
        outputs = outputs_of(query)
        names = names or [one.meta.get(LABEL) or one.alias_or_name for one in outputs]
        columns = {name.lower(): name for name in names}
        if len(columns) < len(outputs) or "" in columns:
            raise Unseen("the columns of a subquery have no names of their own")
        return _Source(written, self._alias(stem), columns, "*" not in columns)

    def _table(self, node: Node) -> Table:
        name = table_name(node)
        last = name.lower().rpartition(".")[2]
        alike = [one for one in self._schema if one.rpartition(".")[2] == last]
        if name.lower() not in self._schema:
            if self._has_all_tables and not alike and not node.db and last != "dual":
                raise Refused("no_table", name)
            raise Unseen(f"the table {name} was never seen", name)
        if len(alike) > 1 and last in alike:
            raise Unseen(f"{' and '.join(alike)} may be the same table")
        table = self._schema[name.lower()]
        if table.has_all_columns and not self._fits(node.this, table.name.rpartition(".")[2]):
            raise Refused("no_table", name.lower())
        return table

    def _alias(self, stem: str) -> str:
        numbered = (f"{stem}_{n}" if n > 1 else stem for n in range(1, len(self._aliases) + 2))
        alias = next(one for one in numbered if one not in self._aliases)
        self._aliases.add(alias)
        return alias

    def _using(self, join: Node, earlier: list[_Source], own: _Source) -> None:
        names = [one.name.lower() for one in join.args.get("using") or []]
        if join.method or (names and join.side in ("RIGHT", "FULL")):
            raise Unseen("the simulator does not model this kind of join")
        for name in names:
            having = [one for one in earlier if name in one.columns] or earlier
            if len(having) > 1 and name not in having[1].merged:
                raise Unseen(f"it is not known which table has the column {name}")
            own.merged.add(name)
            equal = exp.EQ(this=_reference(having[0], name), expression=_reference(own, name))
            on = join.args.get("on")
            join.set("on", exp.And(this=on, expression=equal) if on else equal)
        join.set("using", None)

    def _outputs(self, node: Node, scopes: list[list[_Source]], ctes: dict[str, Node]) -> None:
        outputs = []
        for one in list(node.expressions):
            if isinstance(one, exp.Star | exp.Column) and one.is_star:
                outputs += self._star(one, node, scopes[0])
                continue
            holder = exp.Paren(this=one)
            self._expression(one, scopes, ctes)
            if isinstance(one, exp.Alias):
                is_folded = self._dialect == "postgres" and not one.args["alias"].quoted
                one.meta[LABEL] = one.alias.lower() if is_folded else one.alias
            elif not isinstance(holder.this, exp.Column):
                holder.this.meta["unnamed"] = True
            outputs.append(holder.this)
        node.set("expressions", outputs)

    def _star(self, star: Node, select: Node, scope: list[_Source]) -> list[Node]:
        if isinstance(select.parent, exp.Exists):
            return [exp.Literal.number(1)]
        named = star.table.lower() if isinstance(star, exp.Column) else ""
        sources = [one for one in scope if named in ("", one.written)]
        is_reordered = self._dialect != "sqlite" and not named and any(s.merged for s in sources)
        if not sources or is_reordered or any(star.find(exp.Star).args.values()):
            raise Unseen("the simulator does not model this use of *")
        if not all(one.is_whole for one in sources):
            alias = name_node(sources[0].alias) if len(sources) == 1 else None
            return [exp.Column(this=exp.Star(), table=alias) if alias else exp.Star()]
        return [_reference(s, n) for s in sources for n in s.columns if named or n not in s.merged]

    def _expression(
        self,
        root: Node,
        scopes: list[list[_Source]],
        ctes: dict[str, Node],
        outputs: list[Node] | None = None,
    ) -> None:
        aliased = {one.alias.lower(): one.this for one in outputs or [] if one.alias}
        for node in list(own_nodes(root)) if root else []:
            if isinstance(node, exp.Select | exp.SetOperation):
                self.query(node, scopes, ctes)
            elif isinstance(node, exp.Column) and not node.is_star:
                name = node.name.lower()
                if name == "default" and not node.this.quoted:
                    node.replace(exp.Var(this="DEFAULT"))
                elif not node.table and name in aliased and self._is_alias(node, root, scopes[0]):
                    copy = self._copy(aliased[name])
                    node.replace(exp.Paren(this=copy) if isinstance(copy, exp.Binary) else copy)
                else:
                    node.replace(self._column(node, scopes))

    def _is_alias(self, node: Node, clause: Node, scope: list[_Source]) -> bool:
        """Return whether a name means the output that has it, rather than a column."""
        if isinstance(clause, exp.Order) and node.parent.parent is clause:
            return True
        if self._dialect == "postgres" and not isinstance(node.parent, exp.Group):
            return False
        return not any(node.name.lower() in source.columns for source in scope)

    def _column(self, node: Node, scopes: list[list[_Source]]) -> Node:
        name, named = node.name.lower(), node.table.lower()
        written = f"{node.table}.{node.name}" if named else node.name
        for depth, scope in enumerate(scopes):
            sources = [one for one in scope if named in ("", one.written)]
            having = [
                s for s in sources if self._has(s, node.this) and (named or name not in s.merged)
            ]
            if len(having) > 1:
                raise Refused("ambiguous", written)
            if having:
                return _reference(having[0], name, node.name if self._dialect == "mysql" else "")
            if unsure := [one for one in sources if not one.is_whole]:
                further = (s for outer in scopes[depth + 1 :] for s in outer if not named)
                is_outer = any(name in s.columns and s.alias != "excluded" for s in further)
                may_be_text = self._dialect in ("sqlite", "mysql") and node.this.quoted
                if len(unsure) > 1 or is_outer or (may_be_text and not named):
                    raise Unseen(f"it is not known which table has the column {node.name}")
                return _reference(unsure[0], name, node.name)
        if name in _HIDDEN_COLUMNS or any(name == s.written for one in scopes for s in one):
            raise Unseen(f"the simulator does not model {node.name}")
        if self._dialect == "sqlite" and node.this.quoted and not named:
            return exp.Literal.string(node.name)  # SQLite takes an unknown "name" for text.
        raise Refused("no_column", written)

    def _has(self, source: _Source, name: Node) -> bool:
        spelling = source.columns.get(name.name.lower())
        return spelling is not None and (not source.is_whole or self._fits(name, spelling))

    def _fits(self, name: Node, spelling: str) -> bool:
        is_strict = self._dialect == "postgres"
        return not is_strict or spelling == (name.name if name.quoted else name.name.lower())

    def _copy(self, node: Node) -> Node:
        self._copied += sum(1 for _ in node.walk())
        if self._copied > MAX_NODES:
            raise Unseen("the statement repeats too much of itself")
        return node.copy()


def _reference(source: _Source, name: str, written: str = "") -> Node:
    node = column_node(name, source.alias, source.table.name.lower() if source.table else "")
    node.meta[LABEL] = written or source.columns.get(name, name)
    return node
