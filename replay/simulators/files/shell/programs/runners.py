"""Recognises the commands that run a project's tests, or a script of the agent's."""

import re

_RUNNER = re.compile(
    r"(python3?(?:\.\d+)? -m (?:pytest|unittest)|pytest|node --test|npm (?:run )?test$)(?: |$)"
)
_SCRIPT = re.compile(
    r"python3?(?:\.\d+)?(?: -[uB])*(?:$| (?:-c?|[^ -]\S*\.py)(?: |$))"
    r"|node(?:$| (?:-[ep]?|[^ -]\S*\.[cm]?js)(?: |$))"
)
_PLAIN_OPTION = re.compile(
    r"-[qvxsbfkmptl]+|-r\w+|--(?:tb|maxfail|durations|test-name-pattern|color)(?:=.*)?"
    r"|--(?:test|quiet|verbose|no-header|disable-warnings|exitfirst|failfast|buffer)"
)


def runner_of(words: list[str]) -> str | None:
    """Return the first words of a command that runs tests and is asked for nothing more."""
    found = _RUNNER.match(" ".join(words))
    is_plain = all(_PLAIN_OPTION.fullmatch(word) for word in words if word.startswith("-"))
    return found[1] if found and is_plain else None


def is_script(words: list[str]) -> bool:
    """Return whether a command has Python or Node.js run a file, an argument or its input."""
    return bool(_SCRIPT.match(" ".join(words)))
