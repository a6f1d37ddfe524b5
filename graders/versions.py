"""The code that one of the user's graders depends on, from which its version is made."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from afterrun.graders.custom import Check


def code_of(check: Check, folder: str) -> str:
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
            elif (text := stable(value)) is not None:
                yield f"{name} = {text}"
            elif home is not found:
                # Such as a Decimal, a date or a table of functions.
                pending.append(getattr(value, "__wrapped__", type(value)))
                trees += _definitions(name, home)
    for cell in getattr(found, "__closure__", None) or ():
        with suppress(ValueError):
            pending.append(cell.cell_contents)
            yield f"closed over {stable(cell.cell_contents)}"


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


def stable(value: object) -> str | None:
    """None for a value whose text may differ from one process to the next."""
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, re.Pattern):
        return f"{value.pattern!r} {value.flags}"
    if isinstance(value, dict | list | tuple | set | frozenset):
        items = [stable(v) for v in (value.items() if isinstance(value, dict) else value)]
        if None not in items:
            return str(sorted(map(str, items)) if isinstance(value, set | frozenset) else items)
    return None
