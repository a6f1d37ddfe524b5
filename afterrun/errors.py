"""The exceptions that reach users, and helpers for wording error messages."""

import sys
from collections.abc import Iterable


class AfterrunError(Exception):
    """Bad input or usage. The message is one line: the cause, then the next step."""


class Unknown(Exception):
    """The evidence is missing. A grader that lets this escape has the verdict `unknown`."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the sentence to put after a mistyped name: the closest choice, or else all of them."""
    from difflib import get_close_matches

    by_folded = {choice.casefold(): choice for choice in choices}
    if close := get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.7):
        return f"Did you mean {by_folded[close[0]]}?"
    return f"Choose from: {', '.join(sorted(by_folded.values()))}." if by_folded else ""


def describe(error: BaseException, within: str = "") -> str:
    """Return an exception's type and message on one line.

    If its traceback passes through the folder `within`, the last such file and line are added.
    """
    from traceback import extract_tb

    text = " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")
    frames = [
        frame
        for frame in extract_tb(error.__traceback__)
        if within and frame.filename.startswith(within) and "site-packages" not in frame.filename
    ]
    if not frames:
        return text
    return f"{text} (at {frames[-1].filename[len(within) + 1 :]}:{frames[-1].lineno})"


def cause_of(error: BaseException) -> str:
    """Return an error's text for users, with its type unless it is an AfterrunError."""
    return str(error) if isinstance(error, AfterrunError) else describe(error)


def install_advice(extra: str) -> str:
    """Return the sentence that says how to add an extra, such as "llm", to this installation.

    The command names the extra's own requirements and this interpreter. So it works whether
    Afterrun came from a clone, a wheel or a git URL, and whichever environment is active. It must
    not name Afterrun, which is in no package index.
    """
    from importlib.metadata import PackageNotFoundError, requires

    try:
        listed = [line.partition(";") for line in requires("afterrun") or []]
    except PackageNotFoundError:
        listed = []
    wanted = [
        name.strip()
        for name, _, marker in listed
        if f'extra == "{extra}"' in marker and not _is_for_older_python(marker)
    ]
    return f"Run `{install_command(*(wanted or [f'path/to/clone[{extra}]']))}`."


def install_command(*requirements: str) -> str:
    """Return the shell command that installs packages for this interpreter."""
    from importlib.util import find_spec
    from shlex import quote
    from shutil import which

    python = sys.executable
    if find_spec("pip"):
        words = [python, "-m", "pip", "install"]
    elif which("uv"):  # uv's environments have no pip.
        words = ["uv", "pip", "install", "--python", python]
    else:
        words = ["pip", "--python", python, "install"]
    if sys.platform == "win32":  # cmd.exe knows only double quotes.
        words = [f'"{word}"' if " " in word else word for word in words]
        return " ".join([*words, *(f'"{one}"' for one in requirements)])
    return " ".join(map(quote, [*words, *requirements]))


def _is_for_older_python(marker: str) -> bool:
    import re

    limit = re.search(r'python_version < "3\.(\d+)"', marker)
    return limit is not None and sys.version_info[1] >= int(limit[1])
