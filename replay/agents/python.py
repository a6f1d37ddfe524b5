"""The adapter for an agent that is a Python function, and its check before the first trial.

The check imports the agent in a process of its own, and makes sure that every known tool is
wrapped, so that none can reach production. For tools that are wrapped only once the agent runs, it
reads the project's source.
"""

import ast
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

from afterrun.errors import AfterrunError
from afterrun.model.values import Json, parse_json
from afterrun.project.settings import Config
from afterrun.project.yaml_files import short_path
from afterrun.replay.agents.diagnosis import (
    check_no_tool_ran_outside,
    failure_ending,
    note_refusals,
    warn_of_cut_replies,
    with_provider_trouble,
)
from afterrun.replay.sandbox import other_python
from afterrun.replay.sandbox.plan import MODEL_NOTE, MODEL_WAIT, REPORT
from afterrun.replay.sandbox.process import ForkClient, Launcher, ProcessResult
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending

_PACKAGES = ("afterrun", "afterrun_sdk")
_BORROWED = ("afterrun", "wrapt")
_NAME_KEYWORDS = ("name", "name_override")
_COMMAND = [sys.executable, "-P", "-m", "afterrun.replay.sandbox.python_trial"]

_Sources = dict[Path, ast.Module]
_Definition = ast.FunctionDef | ast.AsyncFunctionDef


class PythonAgent:
    """Runs each trial in one process of `sandbox.python_trial`, which is a fork where possible."""

    def __init__(self, name: str, launcher: Launcher, config: Config) -> None:
        self._config = config
        self.name = name
        self._launcher = launcher
        self._job: dict[str, Json] = {
            "root": str(launcher.root),
            "agent": name,
        }
        self._command = _command_in(config.python, launcher.root) if config.python else _COMMAND
        self._fork_client: ForkClient | None = None
        self._cleanup = ExitStack()

    def check(self, url: str, tasks: list[Task], known_tools: set[str]) -> None:
        _check_name(self.name)
        report, result = self._launch(url, {})
        if result.refusal or (report["kind"] != "inspected" and result.refusals):
            refusal = result.refusal or result.refusals[0]
            raise AfterrunError(f"cannot load the agent {self.name}: {refusal.reason}")
        _check_report(report, self.name, self._launcher.root, known_tools)
        if self._command == _COMMAND:
            job = self._job | {"libraries": report["libraries"]}
            self._fork_client = self._cleanup.enter_context(self._launcher.preloaded(job, url))

    def run_trial(self, attempt: Attempt, url: str) -> Ending:
        job = {"task": attempt.agent_input(), "known_arguments": _known_arguments(attempt.task)}
        report, result = self._launch(url, job)
        note_refusals(result, attempt)
        if result.refusal:
            return Ending("broken", result.refusal.reason, result.refusal.at)
        check_no_tool_ran_outside(attempt, self._config.unwrapped, report.get("wrapped", ()))
        warn_of_cut_replies(attempt, report.get("finishes", []))
        ending = Ending(report["kind"], report["text"])
        return with_provider_trouble(ending, attempt, report.get("trouble"))

    def cancel(self) -> None:
        self._launcher.cancelled.set()

    def close(self) -> None:
        self._cleanup.close()

    def _launch(self, url: str, job: dict[str, Json]) -> tuple[dict[str, Json], ProcessResult]:
        """Run a job in a new process. Return its report with its model note, and its result.

        With no task in the job, the process only imports the agent and describes it.
        """
        launcher, stdin = self._launcher, json.dumps(job | self._job)
        with launcher.start(
            self._command, url, stdin=stdin, fork_client=self._fork_client
        ) as process:
            report, note = process.notes / REPORT, process.notes / MODEL_NOTE
            result = launcher.finish(process, report.exists)
            model = parse_json(note.read_text()) if note.exists() else {}
            if report.exists():
                reported = parse_json(report.read_text())
                kind, text = reported["kind"], reported.get("text")
                is_late = kind == "crashed" and text.startswith("TimeoutError")
                if is_late and (waited := model.get("abandoned_after")):
                    model["trouble"] = _silent_provider(waited)
                return {**model, **reported}, process.result(text if kind != "answered" else None)
            waited = _seconds_waited(process.notes / MODEL_WAIT)
        if result.status is None and waited > launcher.timeout / 2:
            model["trouble"] = _silent_provider(waited)
        return {**model, **vars(failure_ending(result, launcher.timeout))}, result


def _command_in(python: str, root: Path) -> list[str]:
    """Return the command that runs a trial in another Python, which is named by `python`."""
    named = root / os.path.expanduser(python)
    candidates = [named / "bin" / "python", named / "Scripts" / "python", named, python]
    if not (found := next(filter(None, map(shutil.which, candidates)), None)):
        raise AfterrunError(
            f"`python` in afterrun.yaml names {python}, where there is no Python. Name the agent's "
            "virtual environment, such as .venv."
        )
    folders = (os.path.dirname(str(spec and spec.origin)) for spec in map(find_spec, _BORROWED))
    return [os.path.abspath(found), other_python.__file__, *folders]


def _seconds_waited(wait_file: Path) -> float:
    """Return how long the agent had been waiting for its provider when its process ended."""
    # The file is missing or empty if the agent never called its model.
    with suppress(OSError, ValueError):
        if since := float(wait_file.read_text().partition("\n")[0]):
            return time.time() - since
    return 0


def _silent_provider(seconds: float) -> list[str]:
    return ["outage", f"one request had no answer for {seconds:.0f} seconds"]


def _known_arguments(task: Task) -> dict[str, list[str]]:
    """Return, for each tool, the arguments that its rule or its recordings name."""
    rules = task.rules.tools.items()
    known = {name: rule.arguments_known for name, rule in rules if not rule.is_empty}
    for call in (*task.spec.recorded.calls, *task.spec.recordings):
        if isinstance(call.arguments, dict):
            known[call.tool] = known.get(call.tool, set()) | call.arguments.keys()
    return {name: sorted(arguments) for name, arguments in known.items()}


def _check_name(agent: str) -> None:
    if not re.fullmatch(r"[\w.]+:[\w.]+", agent) or ".py:" in agent:
        raise AfterrunError(
            f"the agent {agent!r} is not of the form MODULE:FUNCTION. "
            "Write it like support.agent:answer."
        )


def _check_report(report: dict[str, Json], agent: str, root: Path, known_tools: set[str]) -> None:
    """Raise AfterrunError if the agent did not load, or if a known tool is not wrapped."""
    if report.get("gave_up"):
        raise AfterrunError(f"cannot load the agent {agent}: {report['text']}")
    if report["kind"] != "inspected":
        elsewhere = " If it has a virtual environment of its own, name that under `python`." * (
            report["text"].startswith("ModuleNotFoundError")
        )
        raise AfterrunError(
            f"cannot load the agent {agent}: {report['text'].rstrip('.')}. It is imported "
            f"from {root}, in an empty folder, with only the variables under `env` in "
            f"afterrun.yaml and the model's keys.{elsewhere}"
        )
    missing = known_tools - {*report["wrapped"], *report["delegations"]}
    if not missing:
        return
    loaded = _parsed(Path(file) for file in report["files"] if file.endswith(".py"))
    later = _parsed(set(_imported_later(loaded, root)) - loaded.keys())
    # A tool that is defined, imported or listed inside a function is wrapped only once that runs.
    wrapped = _WrappedInSource(loaded.values(), later.values())
    fixes = []
    for tool in sorted(missing):
        found = _definitions(loaded, tool) or _definitions(later, tool)
        unwrapped = [(path, node) for path, node in found if not wrapped.covers(node)]
        if unwrapped:
            path, node = unwrapped[0]
            fixes.append(
                f"add @afterrun.tool above `def {tool}` at {short_path(path)}:{node.lineno}"
            )
        elif not wrapped.has(tool) and not report["takes_env"]:
            fixes.append(
                f"add @afterrun.tool above `def {tool}`, pass its tool object to afterrun.tool "
                f"as the module loads, or list {tool} under `unwrapped` in afterrun.yaml if the "
                "agent no longer has it"
            )
    if fixes:
        raise AfterrunError(
            f"no trial was run, since a tool that is not wrapped would run for real: "
            f"{'; '.join(fixes)}."
        )


def _parsed(files: Iterable[Path]) -> _Sources:
    sources = {}
    for path in files:
        with suppress(SyntaxError, ValueError, OSError):
            sources[path] = ast.parse(path.read_bytes())
    return sources


def _imported_later(sources: _Sources, root: Path) -> Iterator[Path]:
    """Yield the project's files that these sources import anywhere, also inside functions."""
    for path, tree in sources.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                modules = [root / alias.name.replace(".", "/") for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = path.parents[node.level - 1] if node.level else root
                package = base / (node.module or "").replace(".", "/")
                modules = [package, *(package / alias.name for alias in node.names)]
            else:
                continue
            candidates = (f for m in modules for f in (Path(f"{m}.py"), m / "__init__.py"))
            yield from filter(Path.is_file, candidates)


def _definitions(sources: _Sources, name: str) -> list[tuple[Path, _Definition]]:
    return [
        (path, node)
        for path, tree in sources.items()
        for node in ast.walk(tree)
        if isinstance(node, _Definition) and node.name == name
    ]


class _WrappedInSource:
    """Finds in a project's source the tools that `afterrun.tool` will wrap once the agent runs.

    `loaded` are the modules that importing the agent ran, and `later` are those that it did not.
    """

    def __init__(self, loaded: Iterable[ast.Module], later: Iterable[ast.Module]) -> None:
        self._decorated: set[ast.AST] = set()
        self._passed: set[str] = set()
        self._names: set[str] = set()
        self._definitions: list[_Definition] = []
        for tree in loaded:
            # Calls that ran as the module loaded are in the report, so only functions are read.
            functions = [node for node in ast.walk(tree) if isinstance(node, _Definition)]
            self._read(tree, {node for function in functions for node in ast.walk(function)})
        for tree in later:
            self._read(tree, set(ast.walk(tree)))
        for definition in self._definitions:
            if definition.name in self._passed:
                self._names.update(_given_names(definition.decorator_list))

    def covers(self, definition: _Definition) -> bool:
        """Return whether this function is decorated with `afterrun.tool`, or passed to it."""
        return definition in self._decorated or definition.name in self._passed

    def has(self, tool: str) -> bool:
        """Return whether some tool is wrapped under this name."""
        return tool in self._names

    def _read(self, tree: ast.Module, not_yet_run: set[ast.AST]) -> None:
        spellings = set(_spellings(tree))
        for node in ast.walk(tree):
            if isinstance(node, _Definition):
                self._definitions.append(node)
                for decorator in node.decorator_list:
                    called = decorator.func if isinstance(decorator, ast.Call) else decorator
                    if ast.unparse(called) in spellings:
                        self._decorated.add(node)
                        self._names.update(list(_given_names([decorator])) or [node.name])
        for call in (node for node in not_yet_run if isinstance(node, ast.Call)):
            if ast.unparse(call.func) in spellings:
                self._read_call(call, tree)

    def _read_call(self, call: ast.Call, tree: ast.Module) -> None:
        items = list(_items(ast.List(call.args), tree))
        passed = {name for item in items for name in _functions_in(item)}
        self._passed |= passed
        self._names.update(list(_given_names([call])) or passed, _given_names(items))


def _spellings(tree: ast.Module) -> Iterator[str]:
    """Yield the names by which a module refers to `afterrun.tool`.

    Frameworks have a `tool` of their own, which does not count.
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (f"{a.asname or a.name}.tool" for a in node.names if a.name in _PACKAGES)
        elif isinstance(node, ast.ImportFrom) and node.module in _PACKAGES:
            yield from (a.asname or a.name for a in node.names if a.name == "tool")


def _items(node: ast.expr, tree: ast.Module, seen: tuple[str, ...] = ()) -> Iterator[ast.expr]:
    """Yield the tools in an argument, following lists and the module's own variables."""
    match node:
        case ast.List(items) | ast.Tuple(items):
            for item in items:
                yield from _items(item, tree, seen)
        case ast.Starred(value):
            yield from _items(value, tree, seen)
        case ast.BinOp(left, ast.Add(), right):
            yield from _items(ast.List([left, right]), tree, seen)
        case ast.Name(name) if name not in seen:
            yield node
            yield from _items(ast.List(list(_assigned(name, tree))), tree, (*seen, name))
        case _:
            yield node


def _assigned(name: str, tree: ast.Module) -> Iterator[ast.expr]:
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(target)], value) | ast.AnnAssign(ast.Name(target), _, value):
                if target == name and value:
                    yield value


def _functions_in(item: ast.expr) -> Iterator[str]:
    match item:
        case ast.Name(name) | ast.Attribute(_, name):
            yield name
        case ast.Call(_, [function, *_]) | ast.Call(_, [], [ast.keyword("func", function), *_]):
            yield from _functions_in(function)  # as in Tool(get_order)


def _given_names(expressions: Iterable[ast.expr]) -> Iterator[str]:
    """Yield the tool names that these calls give as a first argument or by keyword."""
    for call in expressions:
        if isinstance(call, ast.Call):
            given = [*call.args[:1], *(k.value for k in call.keywords if k.arg in _NAME_KEYWORDS)]
            yield from (str(value.value) for value in given if isinstance(value, ast.Constant))
