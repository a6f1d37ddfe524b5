"""Reads annotations one at a time, so that one which does not resolve spoils no other."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, get_type_hints

from afterrun.wrapping.functions import innermost


def resolved(function: Callable[..., Any], annotation: Any) -> Any:
    """As written, if it names something that only a type checker can see."""
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return get_type_hints(holder, names_seen_by(innermost(function)), include_extras=True)["it"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return annotation


def names_seen_by(function: Any) -> dict[str, Any]:
    """A function's globals, and the variables that it closes over."""
    names = dict(getattr(function, "__globals__", {}))
    for at, cell in enumerate(getattr(function, "__closure__", None) or ()):
        try:
            names[function.__code__.co_freevars[at]] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return names
