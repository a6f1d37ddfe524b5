"""Keeps answers honest when an agent reaches one table both with SQL and with record tools.

Each of the two simulators has its own copy of such a table. Once one has written it, the other's
copy is out of date, and only a recording made after the same writes can answer for it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from afterrun.model import naming
from afterrun.model.outcome import Outcome
from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.protocol import RECORDS_SIMULATOR, Answer
from afterrun.replay.simulators.records.gaps import Gap
from afterrun.replay.simulators.records.recordings import Recording, call_key
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.registry import settings_of
from afterrun.replay.simulators.sql import tables_of

_SQL = "sql"


class SharedTables:
    """Follows the writes of one run to the tables that both kinds of tool reach."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._sql = settings_of(_SQL, rules)
        self._names = _spelled_alike(rules.table_names) if self._sql else set()
        self._writes: list[tuple[ToolCall, set[str]]] = []
        self._recorded: dict[tuple[str, ...], ToolCall] = {}

    def note(self, call: ToolCall) -> None:
        """Take in a call that was made."""
        if (written := self._reach(call)[1]) and not (call.answered and is_refusal(call)):
            self._writes.append((call, written))

    def answer(self, call: ToolCall) -> Answer | None:
        """Return a recording or a gap if the call's own simulator is out of date, or else None."""
        if not (others := self._others_writes(call)):
            return None
        if real := self._recorded.get(self._place(call)):
            return Answer(real.result, real.error, "recorded", refused=is_refusal(real))
        gap = Gap(f"{others[0].name} wrote its table, and record tools and SQL share no rows")
        return Answer(error=gap.message(call, []), source="gap")

    def take_recordings(self, run: list[Recording]) -> list[Recording]:
        """Keep the recordings that follow the other side's write, and return the rest."""
        past, rest = SharedTables(self._rules), []
        for one in run:
            if not past._others_writes(one.call):
                rest.append(one)
            elif one.call.answered:
                self._recorded.setdefault(past._place(one.call), one.call)
            past.note(one.call)
        return rest

    def for_seeds(
        self, history: Sequence[ToolCall], calls: Sequence[ToolCall]
    ) -> tuple[list[ToolCall], list[ToolCall]]:
        """Return the calls whose results show the state at the start of `calls`."""
        later, earlier = SharedTables(self._rules), SharedTables(self._rules)
        return later._until_written(history[::-1])[::-1], earlier._until_written(calls)

    def reconciled(self, outcomes: dict[str, Outcome]) -> dict[str, Outcome]:
        """Return the outcomes with only the records' copy of each shared table."""
        if not self._names or not outcomes.keys() >= {_SQL, RECORDS_SIMULATOR}:
            return outcomes
        own, records = outcomes[_SQL], outcomes[RECORDS_SIMULATOR]
        held = _spelled_alike(table for table, rows in records._seed.items() if rows)
        held |= {table for _, tables in self._writes for table in tables}
        seed = {name: rows for name, rows in own._seed.items() if not _spelled_alike([name]) & held}
        own = replace(own, _seed=seed)
        if call := next((call for call, _ in self._writes if call.name in self._sql), None):
            reason = f"{call.name} wrote a table that record tools have too"
            own = Outcome(seed, _hidden_by=reason, _comparable=False)
        return outcomes | {_SQL: own}

    def _until_written(self, calls: Sequence[ToolCall]) -> list[ToolCall]:
        kept = []
        for call in calls:
            kept += [] if self._others_writes(call) else [call]
            self.note(call)
        return kept

    def _others_writes(self, call: ToolCall) -> list[ToolCall]:
        is_sql = call.name in self._sql
        others = [one for one in self._writes if (one[0].name in self._sql) != is_sql]
        reached = self._reach(call)[0] if others else set()
        return [write for write, tables in others if tables & reached]

    def _place(self, call: ToolCall) -> tuple[str, ...]:
        calls = [*(write for write, _ in self._writes), call]
        return tuple(call_key(one.name, one.arguments) for one in calls)

    def _reach(self, call: ToolCall) -> tuple[set[str], set[str]]:
        """Return the shared tables that a call uses, and those of them that it writes."""
        if not self._names:
            return set(), set()
        if call.name in self._sql:
            used, written = tables_of(self._sql[call.name], call)
        else:
            rules = [self._rules[one.name] for one in self._rules.plain([call])]
            accesses = [access for rule in rules for access in (rule, *rule.also)]
            written = {access.written_table for access in accesses if access.written_table}
            used = written | {one.table for rule in rules for one in rule.by_table if one.table}
        return _spelled_alike(used) & self._names, _spelled_alike(written) & self._names


def _spelled_alike(tables: Iterable[str]) -> set[str]:
    """Return the names in one form, in which `InvoiceLine` equals `invoice_lines`."""
    words = (naming.words(table.rpartition(".")[2]) for table in tables)
    return {naming.table_name(["".join(one)]) for one in words}
