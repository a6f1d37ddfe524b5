"""Conditions on the rows of one table, in a form that is the same however they were worded."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from sqlglot import exp

from afterrun.model.values import Json
from afterrun.replay.simulators.sql.binding import name_node
from afterrun.replay.simulators.sql.statements import Node, constant, literal

_MIRRORED: dict[type, type] = {
    exp.EQ: exp.EQ,
    exp.NEQ: exp.NEQ,
    exp.LT: exp.GT,
    exp.GT: exp.LT,
    exp.LTE: exp.GTE,
    exp.GTE: exp.LTE,
}
_CLOCK_NODES = (exp.CurrentTimestamp, exp.CurrentDate, exp.CurrentTime, exp.CurrentDatetime)
_CLOCK_NAMES = re.compile("now|curdate|curtime|date|datetime|time|unixepoch|julianday")


@dataclass(frozen=True)
class Condition:
    """One of the conditions that AND joins. Its columns name no table."""

    text: str
    node: Node = field(compare=False)
    dialect: str = field(compare=False)

    @classmethod
    def of(cls, node: Node, dialect: str) -> "Condition":
        node = normal(node.copy())
        for column in node.find_all(exp.Column):
            column.set("table", None)
            column.set("this", name_node(column.name))
        return cls(node.sql(dialect), node, dialect)

    @cached_property
    def columns(self) -> frozenset[str]:
        return frozenset(column.name for column in self.node.find_all(exp.Column))

    @cached_property
    def choices(self) -> tuple[str, list[Json]] | None:
        """The column and the values that it may have, if the condition says no more than that."""
        node = self.node
        if isinstance(node, exp.EQ | exp.In) and isinstance(node.this, exp.Column):
            parts = [node.expression] if isinstance(node, exp.EQ) else node.expressions
            found = [one for part in parts if (one := constant(part))]
            is_listed = not any(map(node.args.get, ("query", "field", "unnest", "negate")))
            if is_listed and len(found) == len(parts):
                return node.this.name, [value for (value,) in found if value is not None]
        return None

    @cached_property
    def branches(self) -> "list[list[Condition]]":
        """The alternatives that it allows, if there are several."""
        if self.choices and len(self.choices[1]) > 1:
            return [[one_of(self.choices[0], [v], self.dialect)] for v in self.choices[1]]
        parts = self.node.flatten() if isinstance(self.node, exp.Or) else []
        return [conditions_in(part, self.dialect) for part in parts]

    @cached_property
    def bound(self) -> tuple[str, int, Json, bool] | None:
        """For `column > 5` and the like: the column, the side, the limit, and if it is in."""
        node = self.node
        if isinstance(node, exp.GT | exp.GTE | exp.LT | exp.LTE):
            limit = constant(node.expression)
            if isinstance(node.this, exp.Column) and limit and type(limit[0]) in (int, float):
                side = 1 if isinstance(node, exp.GT | exp.GTE) else -1
                return node.this.name, side, limit[0], isinstance(node, exp.GTE | exp.LTE)
        return None

    def narrows(self, other: "Condition") -> bool:
        """Return whether it plainly leaves no row that the other condition does not."""
        if self.choices and other.choices and self.choices[0] == other.choices[0]:
            theirs = set(other.choices[1])
            return all(value in theirs for value in self.choices[1])
        if self.bound and other.bound and self.bound[:2] == other.bound[:2]:
            ahead = self.bound[1] * (self.bound[2] - other.bound[2])
            return bool(ahead > 0 or (ahead == 0 and (other.bound[3] or not self.bound[3])))
        return self == other


def conditions_in(node: Node, dialect: str) -> list[Condition]:
    return [Condition.of(part, dialect) for one in conjuncts(node) for part in _ends(one)]


def one_of(column: str, values: Iterable[Json], dialect: str) -> Condition:
    listed = exp.In(this=exp.Column(this=name_node(column)), expressions=[*map(literal, values)])
    return Condition.of(listed, dialect)


def as_text(conditions: Iterable[Condition]) -> str:
    """Return the SQL for rows that meet all of the conditions."""
    parts = sorted(f"({c.text})" if isinstance(c.node, exp.Or) else c.text for c in conditions)
    return " AND ".join(parts) or "TRUE"


def conjuncts(node: Node) -> Iterator[Node]:
    """Yield the parts of a WHERE or an ON that AND joins, leaving out those that always hold."""
    while isinstance(node, exp.Where | exp.Paren):
        node = node.this
    if isinstance(node, exp.And):
        yield from conjuncts(node.this)
        yield from conjuncts(node.expression)
    elif node is not None and constant(node) != (True,):
        sides = [constant(node.this), constant(node.expression)] if type(node) is exp.EQ else []
        if not sides or sides != [(1,), (1,)]:
            yield node


def _ends(node: Node) -> list[Node]:
    if not isinstance(node, exp.Between) or node.args.get("symmetric") or node.args.get("negate"):
        return [node]
    ends = ((exp.GTE, "low"), (exp.LTE, "high"))
    return [kind(this=node.this.copy(), expression=node.args[end].copy()) for kind, end in ends]


def normal(node: Node) -> Node:
    """Return an expression in one of its equal spellings. This may change the node."""
    while isinstance(node, exp.Paren):
        node = node.this
    for inner in list(node.find_all(exp.Paren)):
        is_single = constant(inner) or isinstance(inner.this, exp.Column | exp.Func)
        if is_single and not isinstance(inner.this, exp.Binary | exp.Neg):
            inner.replace(inner.this)
    if isinstance(node, exp.In) and node.expressions and not node.args.get("negate"):
        parts = {part.sql(): part for part in node.expressions}
        if len(parts) == 1:
            return exp.EQ(this=node.this, expression=node.expressions[0])
        node.set("expressions", [parts[text] for text in sorted(parts)])
    elif kind := _MIRRORED.get(type(node)):
        sides = [node.this, node.expression]
        are_columns = all(isinstance(side, exp.Column) for side in sides)
        if (are_columns and sides[0].sql() > sides[1].sql()) or (
            not sides[0].find(exp.Column) and sides[1].find(exp.Column)
        ):
            return kind(this=node.expression, expression=node.this)
    return node


def reads_the_clock(node: Node) -> bool:
    return any(
        isinstance(one, _CLOCK_NODES)
        or (isinstance(one, exp.Literal) and one.this.lower() == "now" and _is_argument(one))
        or (isinstance(one, exp.Date) and not one.this)
        or (
            isinstance(one, exp.Anonymous)
            and not one.expressions
            and _CLOCK_NAMES.fullmatch(one.name.lower())
        )
        for one in node.walk()
    )


def _is_argument(node: Node) -> bool:
    return isinstance(node.parent, exp.Func) and not isinstance(node.parent, exp.Connector)
