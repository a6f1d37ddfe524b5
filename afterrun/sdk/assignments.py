"""Reads from a function's source which parts of the run's context it assigns to."""

import ast
from collections.abc import Collection, Iterator

Definition = ast.FunctionDef | ast.AsyncFunctionDef

HOLDERS = ("context", "deps", "state")
"""The attributes under which frameworks hold the user's context."""


def assigned_parts(function: Definition, contexts: Collection[str]) -> set[str]:
    """Return the names of what a function sets, through these parameters or a Command."""
    roots = set(contexts)
    for node in ast.walk(function):
        match node:
            case ast.Assign([ast.Name(alias)], value) | ast.AnnAssign(ast.Name(alias), _, value):
                if value and root_of(value) in roots:
                    roots.add(alias)
    return {part for node in ast.walk(function) for part in _parts(node, roots)}


def _parts(node: ast.AST, roots: set[str]) -> Iterator[str]:
    match node:
        case (
            ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del())
        ) if root_of(node) in roots:
            yield _last_name(node)
        case ast.Call(ast.Attribute(owner, method)) if root_of(owner) in roots:
            # Inside the context, `update` or `add` is as likely to be a database's method.
            is_whole = _last_name(owner) in HOLDERS and method in ("update", "pop", "clear")
            if is_whole or method in ("append", "extend", "setdefault"):
                yield _last_name(owner)
        case ast.Call(ast.Name("setattr"), [owner, *_]) if root_of(owner) in roots:
            yield _last_name(owner)
        case ast.Call(ast.Name("Command") | ast.Attribute(_, "Command"), _, keywords):
            for update in (word.value for word in keywords if word.arg == "update"):
                keys = update.keys if isinstance(update, ast.Dict) else [None]
                names = (str(k.value) if isinstance(k, ast.Constant) else "state" for k in keys)
                yield from (name for name in names if name != "messages")


def root_of(node: ast.AST) -> str | None:
    """Return the variable that a chain of attributes and items starts from."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _last_name(node: ast.expr) -> str:
    match node:
        case ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))) | ast.Name(name):
            return name
        case ast.Subscript(owner):
            return _last_name(owner)
    return "context"
