"""Checks before a Python agent's first trial that every known tool is marked.

Importing the agent shows most marks. For tools and agents that are marked only once the agent runs,
the project's source is read.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from afterrun.errors import AfterrunError
from afterrun.model.values import Json
from afterrun.project.yaml_files import short_path

_PACKAGES = ("afterrun", "afterrun_sdk")
_NAME_KEYWORDS = ("name", "name_override")
_MAKES_AN_AGENT = re.compile(
    r"\w*Agent|AgentExecutor|\w*StateGraph|create_(\w*agent|swarm|supervisor)|compile|clone"
)

_Sources = dict[Path, ast.Module]
_Definition = ast.FunctionDef | ast.AsyncFunctionDef


def check_marks(report: dict[str, Json], root: Path, known_tools: set[str]) -> None:
    """Raise AfterrunError if a known tool is not marked. `report` describes the imported agent."""
    missing = known_tools - {*report["wrapped"], *report["delegations"]}
    if not missing or report["marks_every_tool"]:
        return
    loaded = _parsed(Path(file) for file in report["files"] if file.endswith(".py"))
    later = _parsed(set(_imported_later(loaded, root)) - loaded.keys())
    # A tool that is defined, imported or listed inside a function is wrapped only once that runs.
    wrapped = _WrappedInSource(loaded.values(), later.values())
    if wrapped.has_whole_agent():
        return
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
            f"{'; '.join(fixes)}. With pydantic-ai, the OpenAI Agents SDK, LangChain or LangGraph, "
            "afterrun.tool(agent) marks them all."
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
        self._arguments: list[ast.expr] = []
        self._values: dict[str, list[ast.expr]] = {}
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

    def has_whole_agent(self) -> bool:
        """Return whether a framework's agent is passed to `afterrun.tool`."""
        # A function that is passed itself is a tool, whatever it returns.
        tools = {definition.name for definition in self._definitions}
        waiting, seen = [one for one in self._arguments if ast.unparse(one) not in tools], set()
        while waiting:
            match waiting.pop():
                case ast.Call(inner) | ast.Await(inner) | ast.Subscript(inner):
                    waiting.append(inner)
                case ast.Name(name) | ast.Attribute(_, name) if name not in seen:
                    if _MAKES_AN_AGENT.fullmatch(name):
                        return True
                    seen.add(name)
                    waiting += self._values.get(name, [])
        return False

    def _read(self, tree: ast.Module, not_yet_run: set[ast.AST]) -> None:
        spellings = set(_spellings(tree))
        for node in ast.walk(tree):
            for name, value in _values_in(node):
                self._values.setdefault(name, []).append(value)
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
        for argument in call.args:
            self._arguments += getattr(argument, "elts", [argument])
        items = list(_items(ast.List(call.args), tree))
        passed = {name for item in items for name in _functions_in(item)}
        self._passed |= passed
        self._names.update(list(_given_names([call])) or passed, _given_names(items))


def _values_in(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """Yield what a node says that a name holds or returns: a value, or else its annotation."""
    match node:
        case ast.Assign([ast.Name(name) | ast.Attribute(_, name), *_], value):
            yield name, value
        case ast.AnnAssign(ast.Name(name) | ast.Attribute(_, name), annotation, given):
            yield from ((name, one) for one in (annotation, given) if one)
        case ast.arg(name, ast.expr() as annotation):
            yield name, annotation
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
            returned = (one.value for one in ast.walk(node) if isinstance(one, ast.Return))
            yield from ((name, one) for one in (node.returns, *returned) if one)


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
