"""The built-in simulator of tools that take SQL.

sqlglot is slow to import, so the other modules are imported only once a project has such a tool.
"""

import re
from collections import Counter

from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json
from afterrun.replay.simulators.built_in import BuiltIn
from afterrun.replay.simulators.protocol import Simulator
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.sql.settings import Settings

_SQL = re.compile(
    r"(?:\s|--[^\n]*+|/\*[^*]*+\*/|\()*+"
    r"(?:select\b.*\bfrom\b|select \S+$|insert\s+(?:or\s+\w+\s+|ignore\s+)?into\b|replace\s+into\b"
    r"|update\s+\S+\s+(?:\S+\s+){0,2}set\b|delete\s+from\b|with\s.*\bas\s*\(|pragma\s+\w"
    r"|(?:create|alter|drop|truncate)\s+(?:unique\s+)?(?:table|index|view)\b|explain\s+(?:query|select)"
    r"|show\s+(?:tables|columns|create)\b|describe\s+\S+$|(?:begin|commit|rollback)\b\s*(?:;|$|trans))",
    re.IGNORECASE | re.DOTALL,
)


def _make(settings: dict[str, Settings]) -> Simulator:
    from afterrun.replay.simulators.sql.recovery import RecoveringSimulator

    return RecoveringSimulator(settings)


def _propose(
    conversations: list[Conversation], tools: list[str], kept: dict[str, Settings]
) -> dict[str, Settings]:
    calls: Counter[str] = Counter()
    with_sql: Counter[tuple[str, str]] = Counter()
    for call in (use.call for one in conversations for use in one.uses if use.call.name in tools):
        calls[call.name] += 1
        for name, value in call.named_arguments.items():
            with_sql[call.name, name] += isinstance(value, str) and bool(_SQL.match(value[:2000]))
    ranked = reversed(with_sql.most_common())
    arguments = {tool: name for (tool, name), count in ranked if 2 * count > calls[tool]}
    if not arguments and not kept:
        return {}
    from afterrun.replay.simulators.sql.learning import propose

    return propose(conversations, arguments, tools, kept)


def _merge(own: Json, other: Json) -> Json:
    from afterrun.replay.simulators.sql.seeds import merge

    return merge(own, other)


def _only_reads(settings: Settings, call: ToolCall) -> bool:
    from afterrun.replay.simulators.sql.calls import SqlCall
    from afterrun.replay.simulators.sql.statements import is_harmless

    statements = SqlCall(call, settings).statements
    if settings.does == "query":
        return len(statements) == 1 and is_harmless(statements[0])
    # A tool may put the name of a table straight into a statement.
    plain = all(re.fullmatch(r"[\w., ]*", str(value)) for value in call.named_arguments.values())
    return settings.does != "check" and plain


def tables_of(settings: Settings, call: ToolCall) -> tuple[set[str], set[str]]:
    """Return the tables that a call's statements name, and those that they write."""
    from afterrun.replay.simulators.sql.calls import SqlCall

    own = SqlCall(call, settings)
    used = {table for statement in own.statements for table in statement.tables}
    if not own.may_write:
        return used, set()
    return used, {own.table} if own.table and len(own.statements) == 1 else used


SQL = BuiltIn(Settings, _make, _propose, _merge, _only_reads, shares_tables=True)
