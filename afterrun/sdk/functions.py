"""Describes a marked tool, and looks into its function without running it."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, get_type_hints

Raises = Callable[..., Exception]

FRAMEWORKS = {
    *("pydantic_ai", "agents", "langchain", "langchain_core", "langgraph"),
    *("google", "strands", "mcp", "fastmcp"),
}
# The base classes of what `afterrun.tool` takes as a whole agent.
AGENTS = {
    ("pydantic_ai", "AbstractAgent"),
    ("agents", "AgentBase"),
    ("langgraph", "Pregel"),
    ("langchain", "AgentExecutor"),
    ("langchain_classic", "AgentExecutor"),
}


class Tool(NamedTuple):
    """A marked function, with the options of its mark."""

    function: Callable[..., Any]
    name: str | None = None
    raises: Raises | None = None
    takes_json: bool = False
    """Whether its last argument holds all of the model's arguments, as JSON text."""
    returns_artifact: bool = False
    """Whether it returns a pair, of which the model and the trace see only the first."""
    is_unmarked: bool = False
    """Whether it is wrapped only because its whole agent is."""


def innermost(function: Any) -> Any:
    """Return the `def` under any decorators and partials."""
    function = inspect.unwrap(function)
    return innermost(function.func) if isinstance(function, functools.partial) else function


def resolved(function: Callable[..., Any], annotation: Any) -> Any:
    """Return what an annotation means, or its text if only a type checker can resolve that."""
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return get_type_hints(holder, names_seen_by(innermost(function)), include_extras=True)["it"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return annotation


def names_seen_by(function: Any) -> dict[str, Any]:
    """Return a function's globals, and the variables that it closes over."""
    names = dict(getattr(function, "__globals__", {}))
    for at, cell in enumerate(getattr(function, "__closure__", None) or ()):
        try:
            names[function.__code__.co_freevars[at]] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return names


def lineage(kind: type) -> set[tuple[str, str]]:
    """Return the package and name of a class and of each of its bases."""
    return {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}


def is_library(file: str) -> bool:
    """Return whether a source file is Python's or an installed package's, and not the user's."""
    import sysconfig

    return "site-packages" in file or file.startswith((sysconfig.get_path("stdlib"), "<"))
