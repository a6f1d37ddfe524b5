"""The built-in code graders, with the layer that each one tests, and their revisions.

The code that one of the user's graders depends on, from which its version is made.

From the entries under `live` or a task's `graders` to graders.
"""

import ast
import hashlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from afterrun.errors import suggest
from afterrun.graders import answer, claims, outcome, trajectory
from afterrun.graders import answer as endings
from afterrun.graders import trajectory as conduct
from afterrun.graders import trajectory as limits
from afterrun.graders.grader import (
    Check,
    Entry,
    Grader,
    is_grader,
    names_of,
    settings_for,
    split_entry,
)
from afterrun.graders.judging.judge import JUDGE_KINDS, Judge, judge_entries
from afterrun.model.grading import Layer
from afterrun.model.values import Json, dump_json
from afterrun.project.settings import DEFAULTS, Config, Project
from afterrun.project.user_code import load_module
from afterrun.project.yaml_files import YamlFile

_BY_LAYER: dict[Layer, list[Check]] = {
    "outcome": [
        *(outcome.state, outcome.unchanged, outcome.only_changed, outcome.same_outcome),
        *(answer.contains, answer.not_contains, answer.matches, answer.number, answer.json_schema),
        *(endings.no_crash, endings.no_empty_answer),
    ],
    "reasoning": [claims.no_false_claim, conduct.no_loops],
    "action": [
        *(trajectory.called, trajectory.not_called, trajectory.called_before),
        *(conduct.valid_arguments, conduct.no_unrecovered_error),
    ],
    "cost": [
        *(limits.max_calls, limits.max_turns, limits.max_tokens),
        *(limits.max_cost, limits.max_seconds),
    ],
}
BUILT_IN = {check.__name__: check for checks in _BY_LAYER.values() for check in checks}
LAYERS = {check.__name__: layer for layer, checks in _BY_LAYER.items() for check in checks}

REVISIONS = {
    "state": "2",
    "unchanged": "2",
    "only_changed": "2",
    "same_outcome": "2",
    "contains": "2",
    "not_contains": "2",
    "matches": "1",
    "number": "2",
    "json_schema": "2",
    "no_crash": "1",
    "no_empty_answer": "1",
    "no_false_claim": "2",
    "no_loops": "45b6c523",
    "called": "2",
    "not_called": "2",
    "called_before": "1",
    "valid_arguments": "2",
    "no_unrecovered_error": "2",
    "max_calls": "1",
    "max_turns": "1",
    "max_tokens": "1",
    "max_cost": "1",
    "max_seconds": "1",
    "judge": "2",
    "rubric": "2",
}
"""Raise one when the same episode and settings can get another verdict, and only then, since it
restarts users' trends. The hash is a first revision, under the name that stored grades have."""

DEFAULT_SET = (
    *("no_crash", "no_empty_answer", "no_false_claim"),
    *("no_loops", "valid_arguments", "no_unrecovered_error"),
)
READS_STATE = ("state", "unchanged", "only_changed", "same_outcome")
"""The tool rules are part of their meaning."""
MAY_STALL = ("matches", "json_schema")
"""They run the user's regular expressions on untrusted text."""


def _code_of(check: Check, folder: str) -> str:
    """Its source, and that of the helpers and constants under `folder` that it reaches by name.

    Comments, layout and the file's other graders make no difference.
    """
    parts: dict[int, str] = {}
    pending: list[Any] = [check]
    while pending:
        found = inspect.unwrap(pending.pop())
        if id(found) in parts or not _lives_in(found, folder):
            continue
        parts[id(found)] = ""
        with suppress(OSError, TypeError, SyntaxError):
            parts[id(found)] = "\n".join(_lines_of(found, pending))
    return "\n".join(parts.values())


def _lines_of(found: Any, pending: list[Any]) -> Iterator[str]:
    """The helpers that it names are added to `pending`."""
    home = found if isinstance(found, ModuleType) else sys.modules.get(found.__module__)
    names = getattr(found, "__globals__", None) or getattr(home, "__dict__", {})
    trees: list[ast.AST] = [ast.parse(textwrap.dedent(_source(found)))]
    seen: set[str] = set()
    for tree in trees:
        yield ast.unparse(tree)
        pending += _modules_in(tree)
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        for name in sorted(n for n in used & names.keys() - seen if not n.startswith("__")):
            seen.add(name)
            if _has_source(value := names[name]):
                pending.append(value)
            elif (text := _stable_text(value)) is not None:
                yield f"{name} = {text}"
            elif home is not found:
                # Such as a Decimal, a date or a table of functions.
                pending.append(getattr(value, "__wrapped__", type(value)))
                trees += _definitions(name, home)
    for cell in getattr(found, "__closure__", None) or ():
        with suppress(ValueError):
            pending.append(cell.cell_contents)
            yield f"closed over {_stable_text(cell.cell_contents)}"


def _has_source(value: Any) -> bool:
    return isinstance(value, ModuleType | type) or inspect.isroutine(value)


def _lives_in(found: Any, folder: str) -> bool:
    try:
        file = inspect.getfile(found)
    except (TypeError, OSError):
        return False
    return Path(file).is_relative_to(folder) and "site-packages" not in file.removeprefix(folder)


def _source(found: Any) -> str:
    if isinstance(found, ModuleType):
        return Path(inspect.getfile(found)).read_text("utf-8-sig")
    return inspect.getsource(found)


def _modules_in(tree: ast.AST) -> list[ModuleType]:
    """Such as `shop.rules`, which is not in the source of `shop`."""
    nodes = list(ast.walk(tree))
    named = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    named += [node.module or "" for node in nodes[:1] if isinstance(node, ast.ImportFrom)]
    return [sys.modules[name] for name in named if name in sys.modules]


def _definitions(name: str, module: Any) -> Iterator[ast.stmt]:
    """The module's own statements that set or import the name."""
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, ast.ImportFrom):
            for alias in statement.names:
                if name == (alias.asname or alias.name):
                    yield ast.ImportFrom(statement.module, [alias], statement.level)
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and any(
            isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)
            for node in ast.walk(statement)
        ):
            yield statement


def _stable_text(value: object) -> str | None:
    """None for a value whose text may differ from one process to the next."""
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, re.Pattern):
        return f"{value.pattern!r} {value.flags}"
    if isinstance(value, dict | list | tuple | set | frozenset):
        items = [_stable_text(v) for v in (value.items() if isinstance(value, dict) else value)]
        if None not in items:
            return str(sorted(map(str, items)) if isinstance(value, set | frozenset) else items)
    return None


def load_functions(project: Project, source: bytes | None = None) -> dict[str, Check]:
    """Every function of the file, marked or not."""
    path = project.graders_path
    if source is None:
        source = path.read_bytes() if path.exists() else b""
    if not source:
        return {}
    module = load_module(path, source)
    return {name: value for name, value in vars(module).items() if callable(value)}


_READS_OUTCOME = re.compile(r"\.(reference_)?outcome\b")


class Catalog:
    """The built-in graders and a project's own. The project's win a clash of names."""

    def __init__(
        self,
        project: Project,
        rules_version: str = "",
        config: Config | None = None,
        source: bytes | None = None,
    ) -> None:
        """`config` and `source` stand in for what afterrun.yaml and evals/graders.py hold now."""
        self._root = str(project.root)
        self._rules_version = rules_version
        self._config = config or project.config()
        self._functions = load_functions(project, source)
        self._own = {name: f for name, f in self._functions.items() if is_grader(f)}
        self._own_code = {name: _code_of(check, self._root) for name, check in self._own.items()}
        self._checks = BUILT_IN | self._own

    def build(self, file: YamlFile, key: str) -> list[Grader]:
        """The graders listed under `key` in a file that has been parsed."""
        listed = self._config.live if key == "live" else (file.data or {}).get(key) or []
        entries: list[tuple[int, Entry]] = []
        for index, written in enumerate(listed):
            try:
                entries += [(index, entry) for entry in self._read(written, listed)]
            except ValueError as error:
                raise file.error([key, index], str(error)) from None
        graders: dict[str, Grader] = {}
        for (index, entry), name in zip(entries, names_of([e for _, e in entries]), strict=True):
            if name in graders:
                problem = f"two graders are called {name}. Remove one, or give it a `name`."
                raise file.error([key, index], problem)
            if name.partition(":")[0] in ("label", "feedback"):
                raise file.error([key, index], f"{name} is kept for people's verdicts. Rename it.")
            graders[name] = self._grader(name, entry)
        return list(graders.values())

    def _read(self, written: Json, listed: list[Json]) -> list[Entry]:
        kind, given, options = split_entry(written)
        if kind == DEFAULTS and kind not in self._own:
            if given not in (None, True) or options.name:
                raise ValueError("`defaults` takes no settings and no name. List its graders.")
            beside = [k for one in listed for k in (one if isinstance(one, dict) else [one])]
            return [
                Entry(name, settings_for(name, self._checks[name], None, True), options)
                for name in DEFAULT_SET
                if name not in beside
            ]
        if kind in JUDGE_KINDS and kind not in self._own:
            return judge_entries(kind, given, options, self._config)
        if kind not in self._checks:
            if kind in self._functions:
                raise ValueError(f"put @afterrun.grader above `def {kind}` in evals/graders.py.")
            hint = suggest(kind, [*self._checks, *JUDGE_KINDS, DEFAULTS])
            raise ValueError(f"there is no grader {kind}. {hint}")
        if inspect.iscoroutinefunction(self._checks[kind]):
            raise ValueError(f"{kind} is async. Make it a plain function.")
        settings = settings_for(kind, self._checks[kind], given, typed=kind not in self._own)
        if "synonyms" in settings and kind not in self._own:
            settings["synonyms"] = [*settings["synonyms"], *self._config.synonyms]
        return [Entry(kind, settings, options)]

    def _grader(self, name: str, entry: Entry) -> Grader:
        kind, settings = entry.kind, entry.settings
        if kind in self._own:
            check, layer = self._own[kind], _layer_of(self._own_code[kind])
            version = self._own_version(entry)
        elif kind in BUILT_IN:
            check, layer = BUILT_IN[kind], LAYERS[kind]
            version = self._built_in_version(name, entry, _non_default(check, settings))
        else:
            check, layer = (
                Judge(settings["assertion"], settings["model"], self._config),
                "reasoning",
            )
            asked = settings | {"max_chars": self._config.judges.max_chars}
            version, settings = self._built_in_version(name, entry, asked), {}
        options = entry.options.model_copy(update={"layer": entry.options.layer or layer})
        return Grader(
            name,
            version,
            check,
            settings,
            options,
            own_root=self._root if kind in self._own else "",
            may_stall=kind in self._own or kind in MAY_STALL,
        )

    def _own_version(self, entry: Entry) -> str:
        code = self._own_code[entry.kind]
        # A default in the user's code may be any object, and is in that code anyway.
        settings = {name: _stable_text(value) for name, value in entry.settings.items()}
        rules = self._rules_version if _READS_OUTCOME.search(code) else ""
        return _digest([entry.kind, code, settings, entry.options.only, rules])

    def _built_in_version(self, name: str, entry: Entry, settings: dict[str, Json]) -> str:
        """The revision, followed by a hash of whatever the project adds to its meaning."""
        rules = self._rules_version if entry.kind in READS_STATE else ""
        added = [{k: repr(v) for k, v in sorted(settings.items())}, entry.options.only, rules]
        if name == entry.kind and not any(added):
            return REVISIONS[entry.kind]
        return f"{REVISIONS[entry.kind]}-{_digest([entry.kind, *added])}"


def _non_default(check: Check, settings: dict[str, Json]) -> dict[str, Json]:
    """The settings that differ from their defaults, so that a new setting changes no version."""
    parameters = inspect.signature(check).parameters
    return {
        name: value
        for name, value in settings.items()
        if (() if value == [] else value) != parameters[name].default
    }


def _digest(parts: list[Json]) -> str:
    return hashlib.sha256(dump_json(parts).encode()).hexdigest()[:8]


def _layer_of(code: str) -> Layer:
    """A guess from what the user's grader reads."""
    if not _READS_OUTCOME.search(code):
        if re.search(r"\.(tool|history)_calls\b", code):
            return "action"
        if re.search(r"\.(\w+_tokens|cost_usd|duration_ms|llm_calls)\b", code):
            return "cost"
    return "outcome"
