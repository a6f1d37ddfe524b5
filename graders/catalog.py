"""Builds graders from the entries of afterrun.yaml or of a task file, and gives each a version.

Trends are kept for each version. A built-in grader's version is its declared revision, and that of
a user's grader is a hash of its code. Both include the settings.
"""

import ast
import hashlib
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from afterrun.errors import suggest
from afterrun.graders import (
    answer,
    call_order,
    call_records,
    call_sources,
    claims,
    conversation,
    expected,
    outcome,
    same_facts,
    trajectory,
)
from afterrun.graders.grader import (
    Check,
    Entry,
    Grader,
    is_grader,
    names_of,
    settings_for,
    split_entry,
    traits_of,
)
from afterrun.graders.grounding import grounded, retrieved
from afterrun.graders.judging.judge import (
    JUDGE_KINDS,
    JUDGE_REVISION,
    Judge,
    agreement_with,
    judge_entries,
)
from afterrun.graders.pool import GraderPool, Runner
from afterrun.model.grading import Episode, Grade, Layer
from afterrun.model.values import Json, dump_json
from afterrun.project.settings import DEFAULTS, Config, Project
from afterrun.project.user_code import load_module
from afterrun.project.yaml_files import YamlFile

BUILT_IN: dict[str, Check] = {
    name: value
    for module in (
        outcome,
        answer,
        expected,
        grounded,
        same_facts,
        retrieved,
        claims,
        conversation,
        trajectory,
        call_order,
        call_records,
        call_sources,
    )
    for name, value in vars(module).items()
    if traits_of(value)
}
"""Every function of these modules that is declared with `@built_in`, by name."""

DEFAULT_SET = (
    *("no_crash", "no_empty_answer", "no_false_claim"),
    *("no_loops", "valid_arguments", "no_unrecovered_error"),
)
"""The graders that the entry `defaults` stands for."""

_READS_OUTCOME = re.compile(r"\.(reference_)?outcome\b")


class Catalog:
    """The graders that a project can name: the built-in ones, the judges and its own.

    The project's own grader wins if it has the name of a built-in one.
    """

    def __init__(
        self,
        project: Project,
        rules_version: str = "",
        config: Config | None = None,
        source: bytes | None = None,
        outcome_may_stall: bool = False,
        runner: Runner | None = None,
    ) -> None:
        """Load the project's graders.

        `rules_version` identifies the tool rules, and counts in the version of graders that read
        the outcome. `config` and `source`, if given, replace what afterrun.yaml and
        evals/graders.py hold.

        Graders that may stall are run by `runner`, which is by default a pool of this catalog's
        own. With `outcome_may_stall`, reading an outcome runs the user's code, so any grader may.
        """
        self._root = str(project.root)
        self._rules_version = rules_version
        self._config = config or project.config()
        if source is None:
            source = project.graders_path.read_bytes() if project.graders_path.exists() else b""
        load = partial(Catalog, project, rules_version, self._config, source, outcome_may_stall)
        self._runner = runner or GraderPool(load, self._config.grader_timeout).grade
        self._outcome_may_stall = outcome_may_stall
        self._functions = _load_functions(project.graders_path, source)
        self._own = {name: f for name, f in self._functions.items() if is_grader(f)}
        self._own_code = {name: _code_of(check, self._root) for name, check in self._own.items()}
        self._checks = BUILT_IN | self._own

    def build(self, file: YamlFile, key: str) -> list[Grader]:
        """Return the graders listed under `key` in a parsed file.

        A mistake raises an AfterrunError that names its line.
        """
        listed = self._config.live if key == "live" else (file.data or {}).get(key) or []
        # An imported task that waits for a judge must not keep the others from running.
        may_wait = key != "live" and "imported" in (file.data or {})
        entries: list[tuple[int, Entry]] = []
        for index, written in enumerate(listed):
            try:
                entries += [(index, entry) for entry in self._entries(written, listed, may_wait)]
            except ValueError as error:
                raise file.error([key, index], str(error)) from None
        graders: dict[str, Grader] = {}
        for (index, entry), name in zip(entries, names_of([e for _, e in entries]), strict=True):
            if name in graders:
                problem = f"two graders are called {name}. Remove one, or give it a `name`."
                raise file.error([key, index], problem)
            if name.partition(":")[0] in ("label", "feedback"):
                raise file.error([key, index], f"{name} is kept for people's verdicts. Rename it.")
            graders[name] = self._grader(name, entry, partial(self._runner, file, key))
        return [one if key == "live" else self._with_judge(one) for one in graders.values()]

    def _with_judge(self, grader: Grader) -> Grader:
        """Give a task's `answer` or `grounded` the project's judge, for what code cannot decide."""
        model, settings = self._config.judges.model, grader.settings
        if not model or not find_spec("pydantic_ai"):
            return grader
        if grader.check is expected.answer:
            grader = replace(grader, is_open=expected.is_open)
            assertion = agreement_with(settings["expected"])
        elif grader.check is grounded.grounded and settings["values"] is None:
            assertion = grounded.assertion(settings["allow"] or [])
        else:
            return grader
        version = f"{grader.version}-{_digest([JUDGE_REVISION, model])}"
        judge = Judge(assertion, model, self._config)
        return replace(grader, version=version, judge=judge)

    def _entries(self, written: Json, listed: list[Json], may_wait: bool) -> list[Entry]:
        """Validate one written entry, and expand `defaults` or a rubric into several."""
        kind, given, options = split_entry(written)
        if kind == DEFAULTS and kind not in self._own:
            if given not in (None, True) or options.name:
                raise ValueError("`defaults` takes no settings and no name. List its graders.")
            also_listed = [k for one in listed for k in (one if isinstance(one, dict) else [one])]
            return [
                Entry(name, settings_for(name, self._checks[name], None, True), options)
                for name in DEFAULT_SET
                if name not in also_listed
            ]
        if kind in JUDGE_KINDS and kind not in self._own:
            return judge_entries(kind, given, options, self._config, may_wait)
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

    def _grader(
        self, name: str, entry: Entry, runner: Callable[[Grader, Episode], Grade]
    ) -> Grader:
        kind, settings = entry.kind, entry.settings
        may_stall = is_own = kind in self._own
        if is_own:
            check, layer = self._own[kind], _guess_layer(self._own_code[kind])
            reads_outcome = bool(_READS_OUTCOME.search(self._own_code[kind]))
            version = self._own_version(entry, self._rules_version * reads_outcome)
        elif traits := traits_of(BUILT_IN.get(kind)):
            check, layer = BUILT_IN[kind], traits.layer
            may_stall = traits.may_stall or self._outcome_may_stall
            reads_outcome = traits.reads_state
            rules = self._rules_version * reads_outcome
            chosen = _non_default(check, settings)
            version = _built_in_version(traits.revision, name, entry, chosen, rules)
        else:
            check = Judge(settings["assertion"], settings["model"], self._config)
            asked = settings | {"max_chars": self._config.judges.max_chars}
            version = _built_in_version(JUDGE_REVISION, name, entry, asked)
            layer, settings, reads_outcome = "reasoning", {}, False
        options = entry.options.model_copy(update={"layer": entry.options.layer or layer})
        own_root = self._root if is_own else ""
        return Grader(
            name,
            version,
            check,
            settings,
            options,
            own_root,
            runner if may_stall else None,
            reads_outcome,
        )

    def _own_version(self, entry: Entry, rules: str) -> str:
        """Return a hash of a user's grader: its code, its settings and any rules that it reads."""
        code = self._own_code[entry.kind]
        # A default value may be any object. One with no stable text is covered by the code.
        settings = {name: _stable_text(value) for name, value in entry.settings.items()}
        return _digest([entry.kind, code, settings, entry.options.only, rules])


def _load_functions(path: Path, source: bytes) -> dict[str, Check]:
    """Return every function of evals/graders.py, whether or not it is marked as a grader."""
    if not source:
        return {}
    module = load_module(path, source)
    return {name: value for name, value in vars(module).items() if callable(value)}


def _guess_layer(code: str) -> Layer:
    """Guess the layer of a user's grader from the attributes that its code reads."""
    if not _READS_OUTCOME.search(code):
        if re.search(r"\.(tool|history)_calls\b", code):
            return "action"
        if re.search(r"\.(\w+_tokens|cost_usd|duration_ms|llm_calls)\b", code):
            return "cost"
    return "outcome"


def _built_in_version(
    revision: str, name: str, entry: Entry, settings: dict[str, Json], rules: str = ""
) -> str:
    """Return the revision, followed by a hash of whatever the project adds to its meaning."""
    added = [{k: repr(v) for k, v in sorted(settings.items())}, entry.options.only, rules]
    if name == entry.kind and not any(added):
        return revision
    return f"{revision}-{_digest([entry.kind, *added])}"


def _non_default(check: Check, settings: dict[str, Json]) -> dict[str, Json]:
    """Return the settings that differ from their defaults, so that a new one changes no version."""
    parameters = inspect.signature(check).parameters
    return {
        name: value
        for name, value in settings.items()
        if (() if value == [] else value) != parameters[name].default
    }


def _digest(parts: list[Json]) -> str:
    return hashlib.sha256(dump_json(parts).encode()).hexdigest()[:8]


def _code_of(check: Check, folder: str) -> str:
    """Return the code that a user's grader depends on, as the text that its version hashes.

    That is its own source, and the source of the helpers and constants under `folder` that it
    reaches by name. Comments, layout and the file's other graders make no difference.
    """
    parts: dict[int, str] = {}
    pending: list[Any] = [check]
    while pending:
        found = inspect.unwrap(pending.pop())
        if id(found) in parts or not _is_defined_under(found, folder):
            continue
        parts[id(found)] = ""
        with suppress(OSError, TypeError, SyntaxError):
            parts[id(found)] = "\n".join(_lines_of(found, pending))
    return "\n".join(parts.values())


def _lines_of(found: Any, pending: list[Any]) -> Iterator[str]:
    """Yield the normalised source of a function, class or module, and the constants that it uses.

    The helpers that it names are added to `pending`.
    """
    module = found if isinstance(found, ModuleType) else sys.modules.get(found.__module__)
    names = getattr(found, "__globals__", None) or getattr(module, "__dict__", {})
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
            elif module is not found:
                # The value has no stable text (a Decimal, a date, a table of functions), so the
                # statements that define it are used instead.
                pending.append(getattr(value, "__wrapped__", type(value)))
                trees += _definitions(name, module)
    for cell in getattr(found, "__closure__", None) or ():
        with suppress(ValueError):
            pending.append(cell.cell_contents)
            yield f"closed over {_stable_text(cell.cell_contents)}"


def _has_source(value: Any) -> bool:
    return isinstance(value, ModuleType | type) or inspect.isroutine(value)


def _is_defined_under(found: Any, folder: str) -> bool:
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
    """Return the submodules that the code names, as `shop.rules` is not in the source of `shop`."""
    nodes = list(ast.walk(tree))
    named = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    named += [node.module or "" for node in nodes[:1] if isinstance(node, ast.ImportFrom)]
    return [sys.modules[name] for name in named if name in sys.modules]


def _definitions(name: str, module: Any) -> Iterator[ast.stmt]:
    """Yield the module's top-level statements that assign or import the name."""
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
    """Return a text for the value that is the same in every process, or None if it has none."""
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, re.Pattern):
        return f"{value.pattern!r} {value.flags}"
    if isinstance(value, dict | list | tuple | set | frozenset):
        items = [_stable_text(v) for v in (value.items() if isinstance(value, dict) else value)]
        if None not in items:
            return str(sorted(map(str, items)) if isinstance(value, set | frozenset) else items)
    return None
