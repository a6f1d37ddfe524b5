"""Tables of records that calls write to. Live traces and trials get their outcome from this."""

from copy import deepcopy

from afterrun.model.outcome import Outcome, Write
from afterrun.model.values import Json
from afterrun.replay.rules import Rules
from afterrun.replay.seed import Seed


class State:
    def __init__(self, seed: Seed, rules: Rules) -> None:
        self.tables = deepcopy(seed.tables)
        self.writes: list[Write] = []
        self._seed = seed
        self._rules = rules
        self._hidden_by: str | None = None

    def write(self, tool: str, arguments: dict[str, Json], table: str, key: str, step: int) -> None:
        record = self.tables[table][key]
        values = self._rules[tool].values_set(arguments, record)
        record.update(values)
        self.writes.append(Write(tool, deepcopy(arguments), table, key, values, step))

    def lose_track(self, reason: str) -> None:
        """A call may have written something, and we cannot say what."""
        self._hidden_by = self._hidden_by or reason

    @property
    def outcome(self) -> Outcome:
        settable = frozenset(
            (rule.updates, name)
            for rule in self._rules.values()
            if rule.updates
            for name in rule.sets
        )
        partial = frozenset(self._seed.partial)
        return Outcome(self._seed.tables, tuple(self.writes), partial, settable, self._hidden_by)


def no_rule(tool: str) -> str:
    return f"{tool} has no rule: run `afterrun tools learn`, or write one in evals/tools.yaml"
