"""Decides which simulators a project uses: the built-in ones, and those in evals/tools.py."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from afterrun.errors import AfterrunError, suggest
from afterrun.model.values import Json
from afterrun.replay.simulators.custom import BackendSimulator, CustomSimulator
from afterrun.replay.simulators.protocol import RECORDS_SIMULATOR, Simulator, tool_owners
from afterrun.replay.simulators.records.recordings import Recording
from afterrun.replay.simulators.records.rules import ClaimedRule, Rules, read_rules
from afterrun.replay.simulators.records.simulator import RecordsSimulator, ToolCode

BUILT_IN: dict[str, Callable[[frozenset[str]], Simulator]] = {}
"""The built-in simulators, by the name that `simulator` in evals/tools.yaml and `seeds` use.

Register a new one here. It is given the tools that a project assigns to it, and is made only if
there are any. The records simulator is not listed, because it is always there for the other tools.
"""

_PROJECT_REGISTRY = "SIMULATORS"


def load_rules(path: Path) -> Rules:
    """Read evals/tools.yaml, and mark the tools that a simulator claims.

    A claimed tool's rule in the file is ignored. evals/tools.py is run only if it has simulators.
    """
    rules = read_rules(path)
    code = ToolCode(rules if _declares_simulators(rules) else Rules())
    owners = tool_owners(claiming_simulators(rules, code))
    claimed = {tool: ClaimedRule.by(name) for tool, name in owners.items()}
    return replace(rules, tools=rules.tools | claimed)


def make_simulators(
    rules: Rules, said: Json = None, runs: Sequence[list[Recording]] = (), *, live: bool = False
) -> dict[str, Simulator]:
    """Return fresh simulators by name, not yet started.

    `said` is what the agent is told, and `runs` are a task's recordings. A `Backend` takes the
    place of the records simulator: always in trials, and in live grading if it has `observe`.
    """
    code = ToolCode(rules)
    records: Simulator
    if code.backend and (not live or hasattr(code.backend, "observe")):
        records = BackendSimulator(rules, code, runs)
    else:
        records = RecordsSimulator(rules, code, said, runs)
    return {RECORDS_SIMULATOR: records} | claiming_simulators(rules, code)


def claiming_simulators(rules: Rules, code: ToolCode) -> dict[str, Simulator]:
    """Return fresh simulators for the tools that the records simulator does not answer."""

    def assigned(name: str) -> frozenset[str]:
        return frozenset(tool for tool, rule in rules.tools.items() if rule.simulator == name)

    made = {name: make(tools) for name, make in BUILT_IN.items() if (tools := assigned(name))}
    classes = code.names.get(_PROJECT_REGISTRY, {}) if _declares_simulators(rules) else {}
    if not isinstance(classes, dict) or not all(isinstance(name, str) for name in classes):
        raise AfterrunError(
            f"{_PROJECT_REGISTRY} in evals/tools.py is not a dictionary of classes by name. "
            f'Write it like {_PROJECT_REGISTRY} = {{"notes": Notes}}.'
        )
    for name, kind in classes.items():
        if name == RECORDS_SIMULATOR or name in BUILT_IN:
            raise AfterrunError(
                f"{name} is the name of a built-in simulator. Rename yours in evals/tools.py."
            )
        made[name] = CustomSimulator(name, kind, code.root, assigned(name))
    for tool, rule in rules.tools.items():
        if rule.simulator and not rule.is_claimed and rule.simulator not in made:
            raise AfterrunError(
                f"evals/tools.yaml gives {tool} to {rule.simulator}, which is no simulator. "
                f"{suggest(rule.simulator, [*BUILT_IN, *made]) or 'Add it to SIMULATORS.'}"
            )
    return made


def _declares_simulators(rules: Rules) -> bool:
    return rules.code is not None and _PROJECT_REGISTRY.encode() in rules.code[1]
