"""evals/tools.yaml: what each tool does to state."""

from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from afterrun import yaml_files
from afterrun.model.values import Json, as_text, same
from afterrun.replay.templates import RECORD, NotThere, referenced, render, whole_reference
from afterrun.yaml_files import Section, YamlFile

_HEADER = """\
# What each tool does to state, learned from recorded calls. Correct whatever is wrong: learning
# again fills in new and empty entries, and leaves the others as they are.
"""


class Refusal(Section):
    """A tool refuses by raising `error`, or by returning `result`."""

    error: str | None = None
    result: Json = None


class Rule(Section):
    """With none of `reads`, `updates` and `touches`, only the tool's name is known."""

    reads: str | None = None
    updates: str | None = None
    touches: Literal["nothing"] | None = None
    key: str | None = None
    """The argument that holds the record's key."""
    fields: list[str] = []
    """What a read always returned."""
    sets: dict[str, Json] = {}
    ignores: list[str] = []
    """Arguments that make no difference to the state."""
    returns: Json = RECORD
    estimated: list[str] = []
    not_found: Refusal | None = None
    learned_from: int | None = None
    """How many calls."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if sum(map(bool, (self.reads, self.updates, self.touches))) > 1:
            raise ValueError("keep only one of `reads`, `updates` and `touches`.")
        if self.table and not self.key:
            raise ValueError("add `key`: the argument that holds the record's key.")
        if bool(self.updates) != bool(self.sets):
            raise ValueError("`updates` and `sets` go together. Add the one that is missing.")
        return self

    @property
    def table(self) -> str | None:
        return self.reads or self.updates

    @property
    def is_empty(self) -> bool:
        return not (self.table or self.touches)

    @property
    def summary(self) -> str:
        if self.updates:
            return f"sets {', '.join(self.sets)} in {self.updates}, by {self.key}"
        if self.reads:
            return f"reads {self.reads}, by {self.key}"
        return "touches nothing" if self.touches else "no rule fits its calls; write one by hand"

    def key_in(self, arguments: Json) -> str | None:
        value = arguments.get(self.key) if isinstance(arguments, dict) else None
        return as_text(value) if isinstance(value, str | int) else None

    def misfit(self, arguments: Json) -> str | None:
        """Why the rule cannot say what a call with these arguments does."""
        if not isinstance(arguments, dict):
            return "its arguments are not known"
        if self.key_in(arguments) is None:
            return f"its rule takes the key from the argument {self.key}, which was not passed"
        covered = {self.key, *self.ignores, *referenced(self.sets, "args")}
        if extra := [name for name in given(arguments, self.key) if name not in covered]:
            return (
                f"its rule does not cover the argument {extra[0]}: use it under `sets`, or list "
                "it under `ignores`, in evals/tools.yaml"
            )
        return None

    def values_set(self, arguments: dict[str, Json], record: dict[str, Json]) -> dict[str, Json]:
        """A field whose argument was left out stays as it is."""
        values = {}
        for field, template in self.sets.items():
            with suppress(NotThere):
                values[field] = render(template, given(arguments, self.key), record)
        return values

    def contradicted_by(self, result: Json, values: dict[str, Json]) -> bool:
        """Whether a write's reply is not that of a call which set these values."""
        expected = self.returns if isinstance(self.returns, dict) else {}
        if not isinstance(result, dict):
            return bool(expected)
        if expected and expected.keys().isdisjoint(result):
            return True
        is_record = self.returns == RECORD and "returns" in self.model_fields_set
        echoed = [f for f in values if is_record or expected.get(f) == self.sets[f]]
        return any(f in result and not same(result[f], values[f]) for f in echoed)

    def fields_shown(self, result: Json) -> dict[str, Json]:
        """What a result tells of the record, apart from what this very call wrote."""
        if not isinstance(result, dict):
            result = {}
        shown = result if self.returns == RECORD else {}
        for name, template in self.returns.items() if isinstance(self.returns, dict) else ():
            source, _, field = (whole_reference(template) or "").partition(".")
            if source == "record" and name in result:
                whole = result[name] if isinstance(result[name], dict) else {}
                shown |= {field: result[name]} if field else whole
        written = {*self.sets, *self.estimated}
        return {field: value for field, value in shown.items() if field not in written}


Rules = dict[str, Rule]


def given(arguments: dict[str, Json], key: str | None) -> dict[str, Json]:
    """Models send null for the optional arguments that they skip. A lone null clears a field."""
    passed = {name: value for name, value in arguments.items() if value is not None}
    return arguments if len(arguments.keys() - {key}) == 1 else passed


class _RulesFile(Section):
    format: Literal[1] = 1
    tools: dict[str, Rule | None] = {}


def load_rules(path: Path) -> Rules:
    if not path.exists():
        return {}
    tools = YamlFile.read(path).parse(_RulesFile).tools
    return {name: rule or Rule() for name, rule in tools.items()}


def add_rules(path: Path, rules: Rules) -> None:
    """The rest of the file stays as its editor left it, comments included."""
    if not rules:
        return
    existing = yaml_files.editor().load(path.read_bytes()) if path.exists() else None
    document = existing or {"format": yaml_files.FORMAT}
    if not document.get("tools"):
        document["tools"] = {}
    for name, rule in rules.items():
        document["tools"][name] = rule.model_dump(exclude_unset=True)
    yaml_files.write(path, document, "" if existing else _HEADER)


def reader_of(rules: Rules, table: str | None) -> Rule | None:
    """The rule that reads a table's records whole."""
    readers = (r for r in rules.values() if r.reads and r.reads == table and r.returns == RECORD)
    return next(readers, None)
