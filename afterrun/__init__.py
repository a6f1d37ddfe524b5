"""Turn an AI agent's production failures into regression tests.

Production agents import this package for `tool`, so the other names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from afterrun.errors import AfterrunError, Unknown
from afterrun.sdk import ToolError, in_trial, tool

if TYPE_CHECKING:
    from afterrun.connection import connect
    from afterrun.graders.grader import grader
    from afterrun.model.grading import Episode, Grade
    from afterrun.replay.tasks.task import load_task

__all__ = [
    "AfterrunError",
    "Episode",
    "Grade",
    "ToolError",
    "Unknown",
    "connect",
    "grader",
    "in_trial",
    "load_task",
    "tool",
]

_LAZY = {
    "Episode": "afterrun.model.grading",
    "Grade": "afterrun.model.grading",
    "connect": "afterrun.connection",
    "grader": "afterrun.graders.grader",
    "load_task": "afterrun.replay.tasks.task",
}

if not TYPE_CHECKING:  # hidden from type checkers, which would otherwise accept any name

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'afterrun' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)
