"""POSIX regular expressions and shell patterns, translated for an engine that has a time limit."""

import math
import re
from functools import lru_cache
from typing import TYPE_CHECKING, Literal

from afterrun.replay.simulators.files.shell.script import Unsupported

if TYPE_CHECKING:
    from regex import Pattern

Syntax = Literal["basic", "extended", "fixed", "perl"]

MAX_MATCH_SECONDS = 1.0
_MAX_PATTERN = 5000
_MAX_REPEATS = 50_000
"""The engine unrolls counted repeats as it compiles, which no time limit covers."""

_BRACKET = re.compile(r"\[(\^?)(\]?(?:\[:[a-z]+:\]|[^\]])*)\]")
_GLOB_BRACKET = re.compile(r"\[([!^]?)(\]?(?:\[:[a-z]+:\]|[^\]])*)\]")
_MEMBER = re.compile(r"\[:[a-z]+:\]|.-.|.", re.DOTALL)
_CLASSES = {"alnum", "alpha", "blank", "cntrl", "digit", "graph", "lower", "print", "punct"}
_CLASSES |= {"space", "upper", "xdigit"}
_ESCAPES = {"<": r"\m", ">": r"\M"} | {c: f"\\{c}" for c in "wWsSbB123456789"}
_INTERVAL = re.compile(r"(\d+,?\d*|,\d+)\\?\}")


def translate(pattern: str, syntax: Syntax, in_sed: bool = False) -> str:
    """Return a pattern in the engine's syntax. What POSIX leaves open raises Unsupported."""
    _check_size(pattern)
    if syntax == "fixed":
        return re.escape(pattern)
    if syntax == "perl":
        if re.search(r"\(\?[^:=!<i]|\(\*|\\[QEhHvVRNgkoceZ<>]", pattern):
            raise _unsupported(pattern)
        return pattern
    parts: list[str] = []
    at = 0
    while at < len(pattern):
        if pattern[at] == "[":
            found = _BRACKET.match(pattern, at)
            if not found or not found[2] or found[2].startswith(":"):
                raise _unsupported(pattern)
            members = found[2].replace("\\n", "\n").replace("\\t", "\t") if in_sed else found[2]
            parts.append(_bracket(bool(found[1]), members))
            at = found.end()
            continue
        is_escaped = pattern[at] == "\\"
        at += 1 + is_escaped
        if not (character := pattern[at - 1 : at]):
            raise _unsupported(pattern)
        is_first = not parts or parts[-1] in ("(", "|", "^")
        is_operator = character in "(){|+?" and is_escaped == (syntax == "basic")
        if (is_operator and character in "{+?") or (character == "*" and not is_escaped):
            interval = _INTERVAL.match(pattern, at) if character == "{" else None
            if is_first and character == "*" and syntax == "basic":
                parts.append(r"\*")
            elif is_first or parts[-1][0] in "*+?{" or (character == "{" and not interval):
                raise _unsupported(pattern)
            else:
                parts.append(f"{{{interval[1]}}}" if interval else character)
                at = interval.end() if interval else at
        elif is_operator:
            parts.append(character)
        elif is_escaped:
            parts.append(_escape(character, in_sed))
        elif character == "^" and (syntax == "extended" or (is_first and parts[-1:] != ["^"])):
            parts.append("^")
        elif character == "$" and (syntax == "extended" or pattern[at:][:2] in ("", "\\)", "\\|")):
            parts.append(r"\Z")
        else:
            parts.append("." if character == "." else re.escape(character))
    return "".join(parts)


def as_literal(pattern: str, syntax: Syntax) -> str | None:
    """Return the only text that a pattern matches, or None if it is not that simple."""
    special = r".*\[^$" + ("+?(){}|" if syntax == "extended" else "")
    token = rf"[^\\{special}]|\\[\]/\\{special}]"
    return re.sub(r"\\(.)", r"\1", pattern) if re.fullmatch(f"(?:{token})+", pattern) else None


@lru_cache(maxsize=256)
def compiled(source: str, ignore_case: bool = False, longest: bool = True) -> "Pattern[str]":
    """Compile a translated pattern. With `longest`, the longest alternative wins, as in POSIX."""
    import regex

    counts = (max(int(count[:9]), 1) for count in re.findall(r"(?<!\\)\{(\d+)", source))
    if len(source) > 3 * _MAX_PATTERN or math.prod(counts) > _MAX_REPEATS:
        raise Unsupported("its regular expression is too large")
    flags = regex.DOTALL | regex.IGNORECASE * ignore_case
    try:
        return regex.compile(source, flags | regex.POSIX * (longest and "|" in source))
    except (regex.error, ValueError, OverflowError):
        raise _unsupported(source) from None


def glob_source(pattern: str) -> str:
    """Return the regular expression for a shell pattern, in which a backslash quotes."""
    _check_size(pattern)
    parts: list[str] = []
    at = 0
    while at < len(pattern):
        character, found = pattern[at], _GLOB_BRACKET.match(pattern, at)
        if found and found[2]:
            parts.append(_bracket(bool(found[1]), re.sub(r"\\(.)", r"\1", found[2])))
            at = found.end() - 1
        elif character == "\\" and pattern[at + 1 :]:
            at += 1
            parts.append(re.escape(pattern[at]))
        else:
            parts.append({"*": ".*", "?": "."}.get(character) or re.escape(character))
        at += 1
    return "".join(parts)


def glob_matches(pattern: str, text: str, ignore_case: bool = False) -> bool:
    found = compiled(glob_source(pattern), ignore_case, False)
    return bool(found.fullmatch(text, timeout=MAX_MATCH_SECONDS))


def _check_size(pattern: str) -> None:
    if len(pattern) > _MAX_PATTERN:
        raise Unsupported("its pattern is too long")


def _escape(character: str, in_sed: bool) -> str:
    if in_sed and character in "nrt":
        return f"\\{character}"
    if character not in _ESCAPES and (character.isalnum() or character in "`'"):
        raise Unsupported(f"\\{character} in a regular expression is not implemented")
    return _ESCAPES.get(character) or re.escape(character)


def _bracket(is_negated: bool, members: str) -> str:
    parts = []
    for member in _MEMBER.findall(members):
        if len(member) > 3 and member[2:-2] not in _CLASSES:
            raise _unsupported(member)
        parts.append(member if len(member) > 3 else "-".join(map(re.escape, member[::2])))
    if "[." in members or "[=" in members:
        raise _unsupported(members)
    return f"[{'^' * is_negated}{''.join(parts)}]"


def _unsupported(pattern: str) -> Unsupported:
    return Unsupported(f"the regular expression {pattern[:60]!r} is not understood")
