"""From the entries under `live` or a task's `graders` to graders."""

import hashlib
import inspect
from collections import Counter
from dataclasses import dataclass
from typing import Any, get_type_hints

from pydantic import ValidationError, create_model

from afterrun.errors import suggest
from afterrun.graders import outcome, trajectory
from afterrun.graders.custom import Check, is_grader, load_functions
from afterrun.graders.grader import Grader
from afterrun.model.values import Json, as_text, dump_json
from afterrun.project import Project
from afterrun.yaml_files import Section, YamlFile, explain

BUILT_IN: dict[str, Check] = {
    "state": outcome.state,
    "unchanged": outcome.unchanged,
    "same_outcome": outcome.same_outcome,
    "called_before": trajectory.called_before,
    "max_calls": trajectory.max_calls,
}


@dataclass(frozen=True)
class _Entry:
    kind: str
    name: str | None
    settings: dict[str, Json]

    def default_names(self) -> list[str]:
        """From the shortest to the most specific."""
        values = [
            ".".join(map(str, value)) if isinstance(value, list) else as_text(value)
            for value in self.settings.values()
            if value is not None
        ]
        return [":".join([self.kind, *values[:count]]) for count in range(len(values) + 1)]


class Catalog:
    """The built-in graders and a project's own. The project's win a clash of names."""

    def __init__(self, project: Project, source: bytes | None = None) -> None:
        """`source` stands in for what evals/graders.py holds now."""
        self._root = str(project.root)
        self._functions = load_functions(project, source)
        self._own = {name: f for name, f in self._functions.items() if is_grader(f)}
        self._checks = BUILT_IN | self._own

    def build(self, file: YamlFile, key: str) -> list[Grader]:
        """The graders listed under `key` in a file that has been parsed."""
        entries = []
        for index, written in enumerate((file.data or {}).get(key) or []):
            try:
                entries.append(self._read(written))
            except ValueError as error:
                raise file.error([key, index], str(error)) from None
        names = _names(entries)
        for index, name in enumerate(names):
            if name in names[:index]:
                problem = f"two graders are called {name}. Remove one, or give it a `name`."
                raise file.error([key, index], problem)
        return [
            Grader(
                name,
                self._version(entry),
                self._checks[entry.kind],
                entry.settings,
                self._root,
                entry.kind in self._own,
            )
            for name, entry in zip(names, entries, strict=True)
        ]

    def _read(self, written: Json) -> _Entry:
        fields = dict(written) if isinstance(written, dict) else {as_text(written): None}
        name = fields.pop("name", None)
        if len(fields) != 1:
            raise ValueError(
                f"an entry holds one grader, and this has {', '.join(fields) or 'none'}. "
                "Start each grader with a dash, and indent its settings under it."
            )
        [(kind, given)] = fields.items()
        if kind not in self._checks:
            if kind in self._functions:
                raise ValueError(f"put @afterrun.grader above `def {kind}` in evals/graders.py.")
            raise ValueError(f"there is no grader {kind}. {suggest(kind, self._checks)}")
        if inspect.iscoroutinefunction(self._checks[kind]):
            raise ValueError(f"{kind} is async. Make it a plain function.")
        return _Entry(kind, None if name is None else as_text(name), self._settings(kind, given))

    def _settings(self, kind: str, given: Json) -> dict[str, Json]:
        """A grader's settings are its function's parameters after the episode."""
        check = self._checks[kind]
        rest = list(inspect.signature(check).parameters.values())[1:]
        parameters = [p for p in rest if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if not isinstance(given, dict):
            required = any(p.default is p.empty for p in parameters)
            bare = given is None or (given is True and not required)  # as in `unchanged: true`
            if not bare and not parameters:
                raise ValueError(f"{kind} takes no settings. Write only its name.")
            given = {} if bare else {parameters[0].name: given}
        hints = {} if kind in self._own else get_type_hints(check, include_extras=True)
        fields: dict[str, Any] = {
            p.name: (hints.get(p.name, Any), ... if p.default is p.empty else p.default)
            for p in parameters
        }
        section = create_model(kind, __base__=Section, **fields)
        try:
            return dict(section.model_validate(given))
        except ValidationError as error:
            location, problem = explain(error, section)
            raise ValueError(f"{kind}.{location[0]}: {problem}") from None

    def _version(self, entry: _Entry) -> str:
        code = inspect.getsource(self._own[entry.kind]) if entry.kind in self._own else ""
        settings = {name: repr(value) for name, value in entry.settings.items()}
        return hashlib.sha256(dump_json([entry.kind, code, settings]).encode()).hexdigest()[:8]


def _names(entries: list[_Entry]) -> list[str]:
    """An entry's default name is its kind, plus as many of its settings as tell it apart."""
    options = [[entry.name] if entry.name else entry.default_names() for entry in entries]
    uses = Counter(name for names in options for name in names)
    return [next((name for name in names if uses[name] == 1), names[-1]) for names in options]
