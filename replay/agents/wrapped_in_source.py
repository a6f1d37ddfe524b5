"""Reads from a project's source which tools `afterrun.tool` will wrap once the agent runs."""

import ast
from collections.abc import Iterable, Iterator

Definition = ast.FunctionDef | ast.AsyncFunctionDef

_PACKAGES = ("afterrun", "afterrun_sdk")
_NAME_KEYWORDS = ("name", "name_override")


class WrappedInSource:
    def __init__(self, loaded: Iterable[ast.Module], later: Iterable[ast.Module]) -> None:
        self._decorated: set[ast.AST] = set()
        self._passed: set[str] = set()
        self._names: set[str] = set()
        self._definitions: list[Definition] = []
        for tree in loaded:
            # What ran as the module loaded has reported for itself.
            functions = [node for node in ast.walk(tree) if isinstance(node, Definition)]
            self._read(tree, {node for function in functions for node in ast.walk(function)})
        for tree in later:
            self._read(tree, set(ast.walk(tree)))
        for definition in self._definitions:
            if definition.name in self._passed:
                self._names.update(_given_names(definition.decorator_list))

    def covers(self, definition: Definition) -> bool:
        return definition in self._decorated or definition.name in self._passed

    def has(self, tool: str) -> bool:
        return tool in self._names

    def _read(self, tree: ast.Module, yet_to_run: set[ast.AST]) -> None:
        spellings = set(_spellings(tree))
        for node in ast.walk(tree):
            if isinstance(node, Definition):
                self._definitions.append(node)
                for line in node.decorator_list:
                    if ast.unparse(line.func if isinstance(line, ast.Call) else line) in spellings:
                        self._decorated.add(node)
                        self._names.update(list(_given_names([line])) or [node.name])
        for call in (node for node in yet_to_run if isinstance(node, ast.Call)):
            if ast.unparse(call.func) in spellings:
                self._read_call(call, tree)

    def _read_call(self, call: ast.Call, tree: ast.Module) -> None:
        items = list(_items(ast.List(call.args), tree))
        passed = {name for item in items for name in _functions_in(item)}
        self._passed |= passed
        self._names.update(list(_given_names([call])) or passed, _given_names(items))


def _spellings(tree: ast.Module) -> Iterator[str]:
    """How this module writes `afterrun.tool`. Frameworks have a `tool` of their own."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (f"{a.asname or a.name}.tool" for a in node.names if a.name in _PACKAGES)
        elif isinstance(node, ast.ImportFrom) and node.module in _PACKAGES:
            yield from (a.asname or a.name for a in node.names if a.name == "tool")


def _items(node: ast.expr, tree: ast.Module, seen: tuple[str, ...] = ()) -> Iterator[ast.expr]:
    """The tools in an argument, through lists and the module's own variables."""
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
    for call in expressions:
        if isinstance(call, ast.Call):
            given = [*call.args[:1], *(k.value for k in call.keywords if k.arg in _NAME_KEYWORDS)]
            yield from (str(value.value) for value in given if isinstance(value, ast.Constant))
