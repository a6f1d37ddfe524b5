"""Routes each tool call to the simulator that owns the tool, and merges their outcomes."""

from collections.abc import Mapping
from copy import deepcopy

from afterrun.errors import AfterrunError
from afterrun.model.outcome import Effect, Outcome, Tables
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json
from afterrun.replay.environment.shared_tables import SharedTables
from afterrun.replay.simulators.protocol import (
    RECORDS_SIMULATOR,
    Answer,
    Call,
    CallContext,
    Simulator,
    tool_owners,
    unknown_outcome,
)
from afterrun.replay.simulators.records.rules import Rules


class Environment:
    """The simulators of one trial or one live trace, acting as one.

    Simulators and their seeds go by name. The one named `records` gets each unclaimed tool.
    """

    def __init__(
        self, simulators: Mapping[str, Simulator], shared: SharedTables | None = None
    ) -> None:
        self._shared = shared or SharedTables(Rules())
        self._simulators = simulators
        self._owners = tool_owners(simulators)
        self._step = 0

    def recover_seeds(
        self, history: list[ToolCall], calls: list[ToolCall], context: CallContext
    ) -> dict[str, Json]:
        """Return each simulator's state before `calls`, as its own recorded calls show it."""
        history, calls = self._shared.for_seeds(history, calls)
        return {
            name: simulator.recover_seed(self._own(name, history), self._own(name, calls), context)
            for name, simulator in self._simulators.items()
        }

    def start(self, seeds: Mapping[str, Json], context: CallContext) -> None:
        """Start each simulator from its seed. If that raises, the environment is closed."""
        try:
            for name, simulator in self._simulators.items():
                simulator.start(seeds.get(name), context)
            if len(self._simulators) > 1 and (clash := _table_clash(self._outcomes())):
                raise AfterrunError(clash)
        except BaseException:
            self.close()
            raise

    def call(self, name: str, arguments: Mapping[str, Json] | None = None) -> Answer:
        """Return the answer to one of the agent's tool calls."""
        owner = self._owner(name)
        call = self._numbered(ToolCall(name, deepcopy(dict(arguments or {}))))
        answer = self._shared.answer(call) or self._simulators[owner].call(call)
        if others := [one for name, one in self._simulators.items() if name != owner]:
            self._shared.note(_with_answer(call, answer))
            for simulator in others:
                simulator.notice(_with_answer(call, answer))
        return answer

    def observe(self, call: ToolCall) -> None:
        """Apply a call that really happened, believing its recorded result."""
        numbered = self._numbered(call)
        if not self._shared.answer(call):
            self._simulators[self._owner(call.name)].observe(numbered)
        self._shared.note(call)

    def notice(self, event: ToolCall | str) -> None:
        """Tell the simulators of a user's later message, or of a tool that ran for real."""
        told = event if isinstance(event, str) else self._numbered(event)
        for simulator in self._simulators.values():
            simulator.notice(told)

    @property
    def outcome(self) -> Outcome:
        """The outcome so far. It is unknown if that of any simulator is."""
        outcomes = self._outcomes()
        if len(outcomes) == 1:
            return outcomes.popitem()[1]
        clash = _table_clash(outcomes)
        return unknown_outcome(clash) if clash else _merged(list(outcomes.values()))

    def close(self) -> None:
        """Release what the simulators hold. The outcome can still be read."""
        for simulator in self._simulators.values():
            simulator.close()

    def _owner(self, tool: str) -> str:
        return self._owners.get(tool, RECORDS_SIMULATOR)

    def _own(self, name: str, calls: list[ToolCall]) -> list[ToolCall]:
        return [call for call in calls if self._owner(call.name) == name]

    def _numbered(self, call: ToolCall) -> Call:
        self._step += 1
        return Call.of(call, self._step - 1)

    def _outcomes(self) -> dict[str, Outcome]:
        outcomes = {name: simulator.outcome() for name, simulator in self._simulators.items()}
        return self._shared.reconciled(outcomes)


def _with_answer(call: Call, answer: Answer) -> Call:
    """Return a copy of the call that holds its answer. A gap leaves it unanswered."""
    told = deepcopy(call)
    if answer.source != "gap":
        told.result, told.error, told.answered = deepcopy(answer.result), answer.error, True
        told.status = "refused" if answer.refused else "ok"
    return told


def _table_clash(outcomes: dict[str, Outcome]) -> str | None:
    """Return the error message, if two simulators hold records of the same table."""
    holders: dict[str, str] = {}
    for name, outcome in outcomes.items():
        seeded = [table for table, rows in outcome._seed.items() if rows]
        for table in [*seeded, *(table for table, _ in outcome._effects)]:
            if holders.setdefault(table, name) != name:
                return (
                    f"the simulators {holders[table]} and {name} both have the table {table}. "
                    "Rename it in one of them, or take it out of one seed."
                )
    return None


def _merged(outcomes: list[Outcome]) -> Outcome:
    """Join outcomes that share no table. Records are ordered by the first call that wrote them."""

    def first_step(effect: Effect) -> int:
        return min((touch.write.step or 0 for touch in effect.touches), default=0)

    seed: Tables = {}
    for outcome in outcomes:
        seed |= {table: rows or seed.get(table, {}) for table, rows in outcome._seed.items()}
    effects = [pair for outcome in outcomes for pair in outcome._effects.items()]
    calls = [outcome._calls for outcome in outcomes]
    return Outcome(
        _seed=seed,
        _effects=dict(sorted(effects, key=lambda pair: first_step(pair[1]))),
        _partial=frozenset(found for one in outcomes for found in one._partial),
        _settable=frozenset(field for one in outcomes for field in one._settable),
        _lacks=tuple(lacks for one in outcomes for lacks in one._lacks),
        _marked={found: flags for one in outcomes for found, flags in one._marked.items()},
        _whole=frozenset(table for one in outcomes for table in one._whole),
        _side_effects={t: why for one in outcomes for t, why in one._side_effects.items()},
        _hidden_by=next(filter(None, (one._hidden_by for one in outcomes)), None),
        _presumed=frozenset(call for one in outcomes for call in one._presumed),
        _comparable=all(one._comparable for one in outcomes),
        _calls=None if None in calls else tuple(call for own in calls for call in own or ()),
    )
