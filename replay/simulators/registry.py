"""Decides which simulators a project uses: the built-in ones, and those in evals/tools.py."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from afterrun.errors import AfterrunError, suggest
from afterrun.model.values import Json
from afterrun.project.yaml_files import SectionT, YamlFile, explain
from afterrun.replay.simulators.built_in import BuiltIn, TranslationKind, WithRecordings
from afterrun.replay.simulators.custom import BackendSimulator, CustomSimulator
from afterrun.replay.simulators.files.declaration import FILES
from afterrun.replay.simulators.graph import GRAPH
from afterrun.replay.simulators.protocol import RECORDS_SIMULATOR, Simulator, tool_owners
from afterrun.replay.simulators.records.recordings import Recording
from afterrun.replay.simulators.records.rules import (
    ClaimedRule,
    Rule,
    Rules,
    Translations,
    is_edited,
    read_rules,
)
from afterrun.replay.simulators.records.simulator import RecordsSimulator, ToolCode
from afterrun.replay.simulators.records.translating import TranslatingSimulator
from afterrun.replay.simulators.sql import SQL
from afterrun.replay.simulators.text.content import ContentBlocks, propose_blocks
from afterrun.replay.simulators.text.formats import TextFormat
from afterrun.replay.simulators.text.learning.propose import propose_formats
from afterrun.replay.simulators.translations.batch.learning import propose_batches
from afterrun.replay.simulators.translations.batch.translation import Batch
from afterrun.replay.simulators.translations.http.learning import propose as propose_http
from afterrun.replay.simulators.translations.http.translation import Http

BUILT_IN: dict[str, BuiltIn] = {"sql": SQL, "files": FILES, "graph": GRAPH}
"""The built-in simulators, by the name that `simulator` in evals/tools.yaml and `seeds` use.

Register a new one here. Learning offers them each new tool in this order. One is made only if it
has tools. The records simulator is not listed, because it is always there for the other tools.
"""

TRANSLATIONS: dict[str, TranslationKind] = {
    "blocks": TranslationKind(ContentBlocks, propose_blocks),
    "http": TranslationKind(Http, propose_http),
    "text": TranslationKind(TextFormat, propose_formats),
    "batch": TranslationKind(Batch, propose_batches),
}
"""The kinds of translation, by their name under `translations` in evals/tools.yaml.

A call goes through them in this order, so the kind for the outermost wrapping comes first.
"""

_PROJECT_REGISTRY = "SIMULATORS"


def load_rules(path: Path) -> Rules:
    """Read evals/tools.yaml, and mark the tools that a class in evals/tools.py claims.

    A claimed tool's rule in the file is ignored. So is the simulator that was learned for a tool
    which evals/tools.py answers. That file is run only if either may apply.
    """
    rules = read_rules(path)
    for tool, rule in rules.tools.items():
        if kind := BUILT_IN.get(rule.simulator):
            _parse(kind.settings, rule.settings, path, ["tools", tool, "settings"])
    for tool, entry in rules.translations.items():
        _read_steps(path, tool, entry)
    learned = [tool for tool in rules.claimed if not is_edited(rules[tool])]
    taken = {tool: Rule(learned=rules[tool].learned) for tool in tools_in_code(rules, learned)}
    rules = replace(rules, tools=rules.tools | taken)
    code = ToolCode(rules if _declares_simulators(rules) else Rules())
    owners = tool_owners(claiming_simulators(rules, code))
    claimed = {tool: ClaimedRule.by(name) for tool, name in owners.items() if name not in BUILT_IN}
    return replace(rules, tools=rules.tools | claimed)


def _read_steps(path: Path, tool: str, entry: Translations) -> None:
    for name, settings in (entry.model_extra or {}).items():
        place = ["translations", tool, name]
        if name not in TRANSLATIONS:
            hint = suggest(name, TRANSLATIONS) or f"Use one of {', '.join(TRANSLATIONS)}."
            raise YamlFile.read(path).error(place, f"there is no translation {name}. {hint}")
        form = TRANSLATIONS[name].settings
        entry._steps[[*TRANSLATIONS].index(name)] = _parse(form, settings or {}, path, place)


def _parse(form: type[SectionT], settings: Json, path: Path, place: list[str]) -> SectionT:
    """Validate a part of evals/tools.yaml. An error names the part's line."""
    try:
        return form.model_validate(settings)
    except ValidationError as error:
        location, problem = explain(error, form)
        raise YamlFile.read(path).error([*place, *location], problem) from None


def tools_in_code(rules: Rules, tools: Iterable[str]) -> set[str]:
    """Return those of the tools that a function, a class or a Backend in evals/tools.py answers."""
    tools = set(tools)
    if not tools or rules.code is None:
        return set()
    code = ToolCode(rules)
    claimed = tool_owners(_project_simulators(Rules(code=rules.code), code))
    return {tool for tool in tools if code.backend or code.function(tool) or tool in claimed}


def settings_of(simulator: str, rules: Rules) -> dict[str, Any]:
    """Return the settings of each tool that a built-in simulator has."""
    form = BUILT_IN[simulator].settings
    own = (tool for tool, name in rules.claimed.items() if name == simulator)
    return {tool: form.model_validate(rules[tool].settings) for tool in own}


def merge_seeds(own: dict[str, Json], others: dict[str, Json]) -> dict[str, Json]:
    """Add to a task's `seeds` what others show. A project's own seeds have no form to merge by."""
    shared = own.keys() & others.keys() & BUILT_IN.keys()
    return others | own | {name: BUILT_IN[name].merge(own[name], others[name]) for name in shared}


def make_simulators(
    rules: Rules, said: Json = None, runs: Sequence[list[Recording]] = (), *, live: bool = False
) -> dict[str, Simulator]:
    """Return fresh simulators by name, not yet started.

    `said` is what the agent is told, and `runs` are a task's recordings. A `Backend` takes the
    place of the records simulator: always in trials, and in live grading if it has `observe`.
    """
    code = ToolCode(rules)
    records: Simulator
    own = rules if live else rules.for_trials
    if code.backend and (not live or hasattr(code.backend, "observe")):
        records = BackendSimulator(rules, code, runs)
    elif rules.translations:
        records = TranslatingSimulator(own, code, said, runs)
    else:
        records = RecordsSimulator(own, code, said, runs)
    return {RECORDS_SIMULATOR: records} | claiming_simulators(rules, code, runs)


def claiming_simulators(
    rules: Rules, code: ToolCode, runs: Sequence[list[Recording]] = ()
) -> dict[str, Simulator]:
    """Return fresh simulators for the tools that the records simulator does not answer."""
    made: dict[str, Simulator] = {
        name: WithRecordings(partial(kind.make, settings), rules, runs)
        for name, kind in BUILT_IN.items()
        if (settings := settings_of(name, rules))
    }
    made |= _project_simulators(rules, code, runs)
    for tool, name in rules.claimed.items():
        if name not in made and not isinstance(rules[tool], ClaimedRule):
            raise AfterrunError(
                f"evals/tools.yaml gives {tool} to {name}, which is no simulator. "
                f"{suggest(name, [*BUILT_IN, *made]) or 'Add it to SIMULATORS.'}"
            )
    return made


def _project_simulators(
    rules: Rules, code: ToolCode, runs: Sequence[list[Recording]] = ()
) -> dict[str, Simulator]:
    made: dict[str, Simulator] = {}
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
        assigned = frozenset(tool for tool, owner in rules.claimed.items() if owner == name)
        made[name] = CustomSimulator(name, kind, code.root, assigned, runs)
    return made


def _declares_simulators(rules: Rules) -> bool:
    return rules.code is not None and _PROJECT_REGISTRY.encode() in rules.code[1]
