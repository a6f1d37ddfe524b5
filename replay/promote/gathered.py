"""A seed in the making."""

from dataclasses import dataclass, field

from afterrun.model.outcome import Effects, Record, RecordId
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.records.following import follow
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.scope import Setting
from afterrun.replay.simulators.records.state import Seed, State


@dataclass
class Gathered:
    seed: Seed
    rules: Rules
    setting: Setting
    calls: list[ToolCall]
    """Those of the conversation that it is for."""
    sources: dict[str, list[str]] = field(default_factory=dict)
    recordings: list[ToolCall] = field(default_factory=list)
    by_hand: list[RecordId] = field(default_factory=list)
    """The records that a person added to."""
    left_out: set[RecordId] = field(default_factory=set)

    def add(self, found: RecordId, record: Record, whole: bool, source: str) -> bool:
        """What is there already stays. Says whether anything was added."""
        table, key = found
        is_new = found not in self.seed
        if not is_new and found not in self.seed.partial:
            return False
        known = self.seed.tables.setdefault(table, {}).get(key, {})
        merged = self.seed.tables[table][key] = record | known
        expected = self.rules.table(table).fields
        is_whole = whole or (bool(expected) and merged.keys() >= {*expected})
        (self.seed.partial.discard if is_whole else self.seed.partial.add)(found)
        has_grown = is_new or len(merged) > len(known)
        if has_grown and f"{table}.{key}" not in self.sources.setdefault(source, []):
            self.sources[source].append(f"{table}.{key}")
        return has_grown

    def add_all(self, seed: Seed, source: str) -> None:
        for table, key in seed:
            self.add(
                (table, key), seed.tables[table][key], (table, key) not in seed.partial, source
            )

    def effects(self) -> Effects:
        """What the conversation did to its records."""
        state = State(self.seed, self.rules, self.setting, adopts=True)
        for step, call in enumerate(self.calls):
            follow(state, call, step)
        return state.effects
