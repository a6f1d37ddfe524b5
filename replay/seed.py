"""The state before the agent acted, recovered from what its calls showed."""

from dataclasses import dataclass, field

from afterrun.model.outcome import RecordId, Tables
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.refusals import found_nothing, is_accepted
from afterrun.replay.rules import Rule, Rules, reader_of
from afterrun.replay.templates import RECORD


@dataclass
class Seed:
    tables: Tables = field(default_factory=dict)
    partial: set[RecordId] = field(default_factory=set)
    """The records of which some fields were never seen."""

    def record(self, table: str, key: str) -> dict[str, Json]:
        if key not in self.tables.setdefault(table, {}):
            self.tables[table][key] = {}
            self.partial.add((table, key))
        return self.tables[table][key]


def recover_seed(history: list[ToolCall], calls: list[ToolCall], rules: Rules) -> Seed:
    seed = Seed()
    for call in history:
        _replay_earlier(seed, call, rules)
    # A field's first sight in this turn wins over earlier turns: the world moves between them.
    settled: dict[RecordId, set[str]] = {}
    for call in calls:
        if not (target := _target(call, rules)):
            continue
        rule, table, key = target
        record = _seen_record(seed, call, rule, rules, table, key)
        done = settled.setdefault((table, key), set())
        shown = rule.fields_shown(call.result)
        record.update({name: value for name, value in shown.items() if name not in done})
        if rule.reads and rule.returns == RECORD and done <= record.keys():
            seed.partial.discard((table, key))
        done.update(shown, rule.values_set(call.arguments, record))
    return seed


def _replay_earlier(seed: Seed, call: ToolCall, rules: Rules) -> None:
    if target := _target(call, rules):
        rule, table, key = target
        record = _seen_record(seed, call, rule, rules, table, key)
        record.update(rule.fields_shown(call.result))
        record.update(rule.values_set(call.arguments, record))
        if rule.reads and rule.returns == RECORD:
            seed.partial.discard((table, key))
    elif is_accepted(call) and rules.get(call.name, Rule()).is_empty:
        # A tool with no rule may have changed any record that it was pointed at.
        for key in map(as_text, leaves(call.arguments)):
            for table, records in seed.tables.items():
                if key in records:
                    records[key] = {f: v for f, v in records[key].items() if as_text(v) == key}
                    seed.partial.add((table, key))


def _target(call: ToolCall, rules: Rules) -> tuple[Rule, str, str] | None:
    """The rule, table and key of a call that reached an existing record."""
    rule = rules.get(call.name, Rule())
    key = rule.key_in(call.arguments)
    if not rule.table or key is None or not is_accepted(call):
        return None
    if rule.reads and (found_nothing(call) or not isinstance(call.result, dict)):
        return None
    return rule, rule.table, key


def _seen_record(
    seed: Seed, call: ToolCall, rule: Rule, rules: Rules, table: str, key: str
) -> dict[str, Json]:
    record = seed.record(table, key)
    reader = reader_of(rules, table)
    if rule.updates and rule.key and (reader is None or rule.key in reader.fields):
        record.setdefault(rule.key, call.arguments[rule.key])
    return record
