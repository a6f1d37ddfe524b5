"""The exceptions that reach users, and helpers for wording error messages."""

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
