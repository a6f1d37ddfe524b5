"""Reads a call to an SQL tool: its statements, and what its recorded reply shows."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqlglot import exp

from afterrun.model.tool_status import status_of
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.sql.catalog import (
    Described,
    asked_tables,
    described,
    described_by_query,
)
from afterrun.replay.simulators.sql.problems import Unseen
from afterrun.replay.simulators.sql.refusals import error_text
from afterrun.replay.simulators.sql.replies import Asked, Shown, take_apart
from afterrun.replay.simulators.sql.settings import Settings, Situation
from afterrun.replay.simulators.sql.statements import WRITES, Node, Statement, parse, table_name

_USUAL_CAPS = (20, 25, 50, 100, 200, 250, 500, 1000, 2000, 5000, 10_000)
_ONLY_TRIES = re.compile("dry|preview|explain|valid|simul|rollback|check", re.IGNORECASE)


@dataclass
class SqlCall:
    call: ToolCall
    settings: Settings

    @cached_property
    def text(self) -> str:
        given = self.call.named_arguments.get(self.settings.argument)
        return given if isinstance(given, str) else ""

    @cached_property
    def statements(self) -> tuple[Statement, ...]:
        """The statements of a query tool's call. One that cannot be read is of the kind `other`."""
        if self.settings.does != "query":
            return ()
        parameters = self.call.named_arguments.get(self.settings.parameters)
        try:
            return parse(self.text, self.settings.dialect, parameters)
        except Unseen as problem:
            return (Statement(self.text, "other", problem=str(problem)),)

    @property
    def main(self) -> Statement:
        """The statement that the reply is about."""
        plain = [one for one in self.statements if one.kind not in ("begin", "commit", "rollback")]
        return (plain or self.statements)[-1]

    @property
    def may_write(self) -> bool:
        return not all(statement.only_reads for statement in self.statements)

    @property
    def further_arguments(self) -> dict[str, Json]:
        """The arguments that may choose another database, or change what the call does."""
        own = self.settings
        known = (own.argument, own.parameters, own.limit, *own.ignores)
        given = self.call.named_arguments.items()
        return {name: v for name, v in given if name not in known and v not in (None, "", [], {})}

    @property
    def only_tries(self) -> bool:
        return any(v is True and _ONLY_TRIES.search(n) for n, v in self.further_arguments.items())

    @property
    def limit(self) -> int | None:
        given = self.call.named_arguments.get(self.settings.limit)
        return given if type(given) is int and given > 0 else None

    @property
    def table(self) -> str:
        """The table that a write names."""
        tree = self.main.tree if self.main.kind in WRITES else None
        target = tree.this.find(exp.Table) if tree and tree.this else None
        return table_name(target) if target else ""

    @property
    def wants_rows(self) -> bool:
        main = self.main
        return main.only_reads or bool(main.tree and main.tree.args.get("returning"))

    @cached_property
    def shown(self) -> Shown:
        tree = self.main.tree
        texts = (one.name for one in tree.find_all(exp.Literal) if one.is_string) if tree else ()
        values = frozenset(text for text in texts if 2 < len(text) < 300)
        asked = Asked(self.text, self.main.command, self.table, values, self.wants_rows)
        shown = take_apart(self.call.result, asked, self.settings.style)
        # A tool may silently stop at a round number of rows.
        shown.is_cut |= len(shown.rows or ()) in (*_USUAL_CAPS, self.limit)
        return shown

    def rows_for(self, outputs: list[Node]) -> list[list[Any]] | None:
        """Return the reply's rows with a cell for each output, or None if they do not fit those.

        Some tools sort the keys of an object, so cells go by their labels where there are any.
        """
        rows, labels = self.shown.rows or [], [one.lower() for one in self.shown.labels or []]
        if any(len(row) != len(outputs) for row in rows):
            return None
        if not rows or not labels or any(one.is_star for one in outputs):
            return rows
        places = [_place_of(output, labels) for output in outputs]
        # An expression has no certain label, so it takes the next place that is free.
        free = [at for at in range(len(labels)) if at not in places]
        unnamed = [o for o, place in zip(outputs, places, strict=True) if place is None]
        may_be_sorted = labels == sorted(labels) and "$objects" in as_text(self.shown.template)
        is_named = any(isinstance(one, exp.Alias | exp.Column) for one in unnamed)
        if is_named or len(free) != len(unnamed) or (may_be_sorted and len(free) > 1):
            is_plain = all(
                o.alias_or_name.lower() == n for o, n in zip(outputs, labels, strict=True)
            )
            return rows if is_plain else None
        order = [free.pop(0) if place is None else place for place in places]
        return [[row[at] for at in order] for row in rows]

    @cached_property
    def error(self) -> str | None:
        has_rows = self.settings.does == "query" and bool(self.shown.rows)
        return error_text(self.call, has_rows)

    @property
    def has_worked(self) -> bool:
        """Whether the reply shows that the statements ran."""
        if not self.call.answered or self.error is not None:
            return False
        if self.settings.does != "query":
            return True
        if self.main.only_reads:
            return self.shown.rows is not None
        shown, words = self.shown, as_text(self.shown.template)
        is_bare = self.call.result in (None, "", [], {}) or self.main.command in words.upper()[:30]
        is_counted = shown.count is not None or shown.rows is not None or shown.last_id is not None
        return is_bare or is_counted or status_of(self.call) == "ok"

    @property
    def situation(self) -> Situation:
        kind = self.main.kind
        if self.main.only_reads:
            return "rows" if self.shown.rows else "no_rows"
        if kind == "insert" or kind == "update" or kind == "delete":
            return "returning" if self.wants_rows else kind
        return "other"

    @property
    def asked_tables(self) -> list[str]:
        return asked_tables(self.call.named_arguments.get(self.settings.argument))

    @cached_property
    def described(self) -> list[Described]:
        """The tables whose definitions the reply shows."""
        result, dialect = self.call.result, self.settings.dialect
        if not self.call.answered or self.call.error is not None:
            return []
        if self.settings.does == "describe":
            return described(result, self.asked_tables, dialect)
        if self.settings.does == "query" and self.main.kind == "catalog":
            return described_by_query(self.main, result, dialect)
        return []


def _place_of(output: Node, labels: list[str]) -> int | None:
    """Return the place of the one label that is an output's name, or starts with its function's."""
    if isinstance(output, exp.Alias | exp.Column):
        found = [at for at, label in enumerate(labels) if label == output.alias_or_name.lower()]
    else:
        found = [at for at, label in enumerate(labels) if label.partition("(")[0] == output.key]
    return found[0] if len(found) == 1 else None
