"""Recorded calls, each with the state that it met."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from afterrun.model.naming import is_first_page
from afterrun.model.outcome import Record
from afterrun.model.values import same
from afterrun.replay.simulators.records.expressions import (
    MissingValue,
    Partial,
    Scope,
    other_record_functions,
)
from afterrun.replay.simulators.records.learning.evidence import Evidence, Use
from afterrun.replay.simulators.records.recordings import observe, recover_seed
from afterrun.replay.simulators.records.results import observed_records
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.state import NoSuchRecord, State, matches, other_records

_LATEST_WRITTEN = 20


@dataclass
class Try:
    use: Use
    scope: Scope
    record_seen: bool
    listed: list[Record] = field(default_factory=list)
    """What a list showed, or the known records of the table that a write is to."""
    left_out: list[Record] = field(default_factory=list)
    """Records written earlier that fit a list's arguments, and that it did not show."""


def tries_by_tool(evidence: Evidence, rules: Rules) -> dict[str, list[Try]]:
    """Each call, with its record as it then was."""
    tries = defaultdict(list)
    for conversation in evidence.conversations:
        calls, setting = [use.call for use in conversation.uses], conversation.setting
        has_refusal = any(use.refused for use in conversation.uses)
        seed = recover_seed([], calls if has_refusal else [], rules, setting)
        state = State(seed, rules, setting, adopts=True)
        for use in conversation.uses:
            rule, record = rules[use.call.name], Record(Partial())
            with suppress(MissingValue, NoSuchRecord, StopIteration):
                if rule.table and (rule.key or rule.written_table) and not rule.creates:
                    _, record = next(state.target(rule, use.scope))
            is_seen = len(record) > len(rule.key)
            scope = use.scope | {"record": record if is_seen else Partial()}
            tries[use.call.name].append(one := Try(use, scope, is_seen))
            if rule.written_table:
                tables = {name: dict(rows) for name, rows in state.tables.items()}
                scope |= other_record_functions(partial(other_records, tables, rule, use.scope))
                one.listed = list(tables.get(rule.written_table, {}).values())
            if rule.lists and not use.refused:
                _compare_with_state(one, state)
            observe(state, use.call, use.at)
    return tries


def _compare_with_state(one: Try, state: State) -> None:
    use, rule = one.use, state.rules[one.use.call.name]
    shown = {seen.key: seen.fields for seen in observed_records(use.call, state.rules, use.scope)}
    table = rule.lists or ""
    one.listed = [Partial((state.get(table, key) or {}) | fields) for key, fields in shown.items()]
    implied = {n: v for n, v in use.args.items() if n in rule.implied and not is_first_page(n, v)}
    may_be_cut = rule.limit_argument in use.args or len(shown) == rule.limit
    if may_be_cut or rule.searches:
        return
    one.left_out = [
        record
        for written, key in islice(reversed(state.effects), _LATEST_WRITTEN)
        if written == table and key not in shown and (record := state.get(table, key))
        if matches(rule.where, record, use.scope)
        and all(same(record.get(name), value) for name, value in implied.items())
    ]
