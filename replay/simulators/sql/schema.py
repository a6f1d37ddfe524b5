"""What is known of a table's definition, read from and written as CREATE TABLE."""

import re
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache

from sqlglot import exp
from sqlglot.tokens import Tokenizer

from afterrun.replay.simulators.sql.settings import Extent, TableEntry
from afterrun.replay.simulators.sql.statements import Node, parse_one, table_name
from afterrun.replay.simulators.sql.values import Type, type_of

_EXTENTS: tuple[Extent, ...] = ("some columns", "all columns", "everything")
_MAX_PARTS = 2000
_RULE = re.compile(
    r"(?:constraint|primary|unique|foreign|check|key|index|exclude|fulltext)\b", re.IGNORECASE
)
_MADE_BY_THE_DATABASE = "computed()"


@dataclass(frozen=True)
class Column:
    name: str
    declared: str = ""
    """Its type, as SQL spells it."""
    required: bool = False
    default: str = ""
    """The SQL of its default value."""
    ignores_case: bool = False
    computed: bool = False

    @cached_property
    def type(self) -> Type:
        return type_of(self.declared)


@dataclass(frozen=True)
class Link:
    """A foreign key. With no `to`, it points at the parent's primary key."""

    columns: tuple[str, ...]
    parent: str
    to: tuple[str, ...] = ()
    on_delete: str = ""
    is_guess: bool = False


@dataclass(frozen=True)
class Table:
    """A table's definition. Columns go by their names in lower case."""

    name: str
    columns: dict[str, Column] = field(default_factory=dict)
    known: Extent = "some columns"
    primary: tuple[str, ...] = ()
    unique: tuple[tuple[str, ...], ...] = ()
    links: tuple[Link, ...] = ()
    checks: tuple[str, ...] = ()
    guards_deletes: bool | None = None
    repeats_ids: bool = False
    statuses: frozenset[str] = frozenset()

    @property
    def has_all_columns(self) -> bool:
        return self.known != "some columns"

    @cached_property
    def key(self) -> tuple[str, ...]:
        """The primary key, or else the column that is named like one."""
        if self.primary or self.known == "everything" or self.repeats_ids:
            return self.primary
        if "id" in self.columns:
            return ("id",)
        # While columns are missing, `order_id` may be a link beside an `id` that was never seen.
        return tuple(name for name in self.columns if points_at(name, self.name))[:1]

    @cached_property
    def keys(self) -> tuple[tuple[str, ...], ...]:
        """Each set of columns in which no two rows agree."""
        return tuple(dict.fromkeys(filter(None, (self.key, *self.unique))))

    def merged(self, other: "Table") -> "Table":
        """Return this definition, with what only the other one shows."""
        first, second = self, other
        if _EXTENTS.index(other.known) > _EXTENTS.index(self.known):
            first, second = other, self
        guards = other.guards_deletes if self.guards_deletes is None else self.guards_deletes
        if first.known == "everything":
            return replace(first, guards_deletes=guards)
        columns = {n: _merged(one, second.columns.get(n)) for n, one in first.columns.items()}
        if not first.has_all_columns:
            columns |= {n: one for n, one in second.columns.items() if n not in columns}
        return replace(
            first,
            columns=columns,
            primary=first.primary or tuple(n for n in second.primary if n in columns),
            unique=tuple(
                dict.fromkeys(u for u in first.unique + second.unique if {*u} <= columns.keys())
            ),
            links=first.links or tuple(k for k in second.links if {*k.columns} <= columns.keys()),
            repeats_ids=first.repeats_ids or second.repeats_ids,
            statuses=first.statuses | second.statuses,
            checks=tuple(dict.fromkeys(first.checks + second.checks)),
            guards_deletes=guards,
        )

    def entry(self, dialect: str) -> TableEntry:
        """Return the definition as a file holds it."""

        def listed(names: tuple[str, ...]) -> str:
            shown = (self.columns[n].name if n in self.columns else n for n in names)
            return f"({', '.join(spelled(name, dialect) for name in shown)})"

        parts = [
            f"{spelled(one.name, dialect)} {one.declared}".rstrip()
            + " NOT NULL" * one.required
            + " COLLATE NOCASE" * one.ignores_case
            + (f" DEFAULT {one.default}" if one.default else "")
            + f" DEFAULT ({_MADE_BY_THE_DATABASE})" * one.computed
            for one in self.columns.values()
        ]
        parts += [f"PRIMARY KEY {listed(self.primary)}"] if self.primary else []
        parts += [f"UNIQUE {listed(names)}" for names in self.unique]
        parts += [f"CHECK ({check})" for check in self.checks]
        for link in self.links:
            parts.append(
                f"FOREIGN KEY {listed(link.columns)} REFERENCES {_path(link.parent, dialect)}"
                + (f" {listed(link.to)}" if link.to else "")
                + (f" ON DELETE {link.on_delete}" if link.on_delete else "")
            )
        return TableEntry(
            create=f"CREATE TABLE {_path(self.name, dialect)} ({', '.join(parts)})",
            known=self.known,
            repeats_ids=self.repeats_ids,
            guards_deletes=self.guards_deletes,
            statuses=sorted(self.statuses),
        )


Schema = dict[str, Table]
"""Tables by their names in lower case."""


def add(schema: Schema, table: Table) -> None:
    """Add what a definition shows to the schema. What the schema holds already wins."""
    held = schema.get(table.name.lower())
    schema[table.name.lower()] = held.merged(table) if held else table


def _merged(one: Column, other: Column | None) -> Column:
    if other is None:
        return one
    is_wider = one.type.kind == "integer" and other.type.kind in ("real", "decimal")
    is_finer = one.type == Type("decimal") and other.type.kind == "decimal"
    declared = other.declared if is_wider or is_finer or not one.declared else one.declared
    return replace(one, declared=declared, required=one.required or other.required)


def points_at(column: str, table: str) -> bool:
    """Return whether a column is named like the id of a table, as `order_id` is for `orders`."""
    stem = re.fullmatch(r"(.+?)_?id", column.lower())
    name = table.lower().rpartition(".")[2]
    return stem is not None and name in (
        stem[1],
        f"{stem[1]}s",
        f"{stem[1]}es",
        f"{stem[1][:-1]}ies",
    )


def links_to(parent: Table, schema: Schema) -> list[tuple[Table, Link]]:
    """Return the foreign keys that point at a table. Names suggest those that were not shown."""
    found, name = [], parent.name.lower()
    for child in schema.values():
        links = [link for link in child.links if link.parent == name]
        if not links and child.known != "everything" and child is not parent:
            named = (column for column in child.columns if points_at(column, name))
            links = [Link((column,), name, is_guess=True) for column in named]
        found += [(child, replace(link, to=link.to or parent.key)) for link in links]
    return found


def guessed_links(child: Table, schema: Schema) -> list[Link]:
    """Return the foreign keys that only the names of a table's columns suggest."""
    if child.known == "everything":
        return []
    found = (pair for parent in schema.values() for pair in links_to(parent, {"": child}))
    return [link for _, link in found if link.is_guess]


def spelled(name: str, dialect: str) -> str:
    """Return a name as SQL, in quotes only if it needs them."""
    return str(exp.to_identifier(name, quoted=needs_quotes(name)).sql(dialect))


def needs_quotes(name: str) -> bool:
    return not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or name.upper() in _keywords()


@cache
def _keywords() -> set[str]:
    words = {word for phrase in Tokenizer.KEYWORDS for word in phrase.split()}
    return words | {"CHECK", "USER", "KEY", "EXCLUDE", "PERIOD"}


def _path(name: str, dialect: str) -> str:
    return ".".join(spelled(part, dialect) for part in name.split(".", 1))


def from_entry(entry: TableEntry, dialect: str) -> Table | None:
    table = from_definition(entry.create, dialect, folds=False)
    rest = entry.model_dump(exclude={"create", "statuses"})
    return table and replace(table, statuses=frozenset(entry.statuses), **rest)


@lru_cache(maxsize=512)
def from_definition(text: str, dialect: str, folds: bool = True) -> Table | None:
    """Return the table that a CREATE TABLE defines, or None if the text is something else.

    With `folds`, names outside quotes are put in lower case where the database would do that.
    """
    text = re.sub(r"(?is)\)\s*(?:without rowid|strict|engine\s*=[^()]*)\s*;?\s*$", ")", text)
    text = re.sub(r"(?i)\bNULLS DISTINCT\b", "", text)  # the default, which sqlglot cannot read
    tree, known = parse_one(text, dialect), _EXTENTS[-1]
    if not isinstance(tree, exp.Create) and folds:
        tree, known = parse_one(_readable_parts(text, dialect), dialect), "all columns"
    if not isinstance(tree, exp.Create) or not isinstance(tree.this, exp.Schema):
        return None
    if folds and dialect == "postgres":
        for name in (one for one in tree.find_all(exp.Identifier) if not one.quoted):
            name.set("this", name.this.lower())
    table = Table(table_name(tree.this.this), known=known)
    for part in tree.this.expressions:
        if isinstance(part, exp.ColumnDef | exp.Identifier):
            table = _with_column(table, part, dialect)
    for part in tree.this.expressions:
        for rule in part.expressions if isinstance(part, exp.Constraint) else [part]:
            table = _with_rule(table, rule, (), dialect)
    named = {*table.primary, *(n for one in table.unique for n in one)}
    named |= {name for link in table.links for name in link.columns}
    return table if named <= table.columns.keys() else None


def _readable_parts(text: str, dialect: str) -> str:
    """Return a definition without the rules and the types that cannot be parsed."""
    head, _, body = text.rstrip("; \n").removesuffix(")").partition("(")
    parts, depth, start = [], 0, 0
    for mark in re.finditer(r"""'[^']*+'|"[^"]*+"|[(),]|\Z""", body):
        depth += {"(": 1, ")": -1}.get(mark[0], 0)
        if depth == 0 and mark[0] in (",", ""):
            parts.append(body[start : mark.start()].strip())
            start = mark.end()
    kept = []
    for part in parts[:_MAX_PARTS]:
        shorter = [] if _RULE.match(part) else [" ".join(part.split()[:n]) for n in (2, 1)]
        trees = ((one, parse_one(f"CREATE TABLE t ({one})", dialect)) for one in [part, *shorter])
        kept += next(([one] for one, tree in trees if isinstance(tree, exp.Create)), [])
    return f"{head}({', '.join(kept)})"


def _with_column(table: Table, node: Node, dialect: str) -> Table:
    kind, name = node.args.get("kind"), node.name.lower()
    column = Column(node.name, kind.sql("" if dialect == "sqlite" else dialect) if kind else "")
    for rule in (one.args.get("kind") for one in node.args.get("constraints") or []):
        if isinstance(rule, exp.NotNullColumnConstraint):
            column = replace(column, required=not rule.args.get("allow_null"))
        elif isinstance(rule, exp.DefaultColumnConstraint):
            default = rule.this.sql(dialect)
            is_computed = _MADE_BY_THE_DATABASE in default.lower()
            column = replace(column, default="" if is_computed else default, computed=is_computed)
        elif isinstance(rule, exp.CollateColumnConstraint):
            column = replace(column, ignores_case=rule.this.name.lower() == "nocase")
        elif isinstance(rule, exp.ComputedColumnConstraint) or (
            isinstance(rule, exp.GeneratedAsIdentityColumnConstraint) and rule.expression
        ):
            column = replace(column, computed=True)
        else:
            table = _with_rule(table, rule, (name,), dialect)
    return replace(table, columns=table.columns | {name: column})


def _with_rule(table: Table, rule: Node, own: tuple[str, ...], dialect: str) -> Table:
    def names(node: Node) -> tuple[str, ...]:
        parts = node.expressions if isinstance(node, exp.Expression) else []
        return tuple(one.name.lower() for part in parts if (one := part.find(exp.Identifier)))

    if isinstance(rule, exp.PrimaryKey | exp.PrimaryKeyColumnConstraint):
        return replace(table, primary=own or names(rule))
    if isinstance(rule, exp.UniqueColumnConstraint) and (unique := own or names(rule.this)):
        return replace(table, unique=(*table.unique, unique))
    if isinstance(rule, exp.CheckColumnConstraint | exp.Check):
        return replace(table, checks=(*table.checks, rule.this.sql(dialect)))
    if isinstance(rule, exp.ForeignKey | exp.Reference) and (to := rule.find(exp.Reference)):
        options = " ".join(map(str, to.args.get("options") or [])).upper()
        action = re.search("ON DELETE (CASCADE|SET NULL|SET DEFAULT)", options)
        parent = table_name(to.find(exp.Table)).lower()
        link = Link(own or names(rule), parent, names(to.this), action[1] if action else "")
        return replace(table, links=(*table.links, link))
    return table
