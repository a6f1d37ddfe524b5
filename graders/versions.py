"""The code that a grader depends on, from which its version is made."""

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
            tree = ast.parse(textwrap.dedent(_source(found)))
            lines = [ast.unparse(tree)]
            for name, value in _used_by(found, tree):
                if isinstance(value, ModuleType) or callable(value):
                    pending.append(value)
                elif (text := _stable(value)) is not None:
                    lines.append(f"{name} = {text}")
            parts[id(found)] = "\n".join(lines)
    return "\n".join(parts.values())


def _lives_in(found: Any, folder: str) -> bool:
    try:
        file = inspect.getfile(found)
    except (TypeError, OSError):
        return False
    return file.startswith(folder) and "site-packages" not in file.removeprefix(folder)


def _source(found: Any) -> str:
    if isinstance(found, ModuleType):
        return Path(inspect.getfile(found)).read_text("utf-8-sig")
    return inspect.getsource(found)


def _used_by(found: Any, tree: ast.AST) -> Iterator[tuple[str, Any]]:
    home = found if isinstance(found, ModuleType) else sys.modules.get(found.__module__)
    names = getattr(found, "__globals__", None) or getattr(home, "__dict__", {})
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    yield from ((n, names[n]) for n in sorted(used & names.keys()) if not n.startswith("__"))
    for cell in getattr(found, "__closure__", None) or ():
        with suppress(ValueError):
            yield "closed over", cell.cell_contents


def _stable(value: object) -> str | None:
    """None for a value whose text may differ from one process to the next."""
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, re.Pattern):
        return f"{value.pattern!r} {value.flags}"
    if isinstance(value, dict | list | tuple | set | frozenset):
        items = [str(_stable(v)) for v in (value.items() if isinstance(value, dict) else value)]
        return str(sorted(items) if isinstance(value, set | frozenset) else items)
    return None
