"""Splits the text of one command into words, and each word into its quoted and expanding parts.

tree-sitter's own word nodes are not used: it splits `${a}b$c.d` in two, and joins two substitutions
in backticks, without reporting an error.
"""

import re
from collections.abc import Callable
from itertools import groupby

from afterrun.replay.simulators.files.shell.script import (
    Arithmetic,
    Parameter,
    Part,
    Script,
    Substitution,
    Text,
    Unsupported,
    Word,
    literal,
)

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9?#@*$!-]")
_OPERATOR = re.compile(r":-|:\+|-|\+|##?|%%?|//?|\^\^|,,")
_BLANKS = re.compile(r"(?:[ \t]|\\\n)*")
_PLAIN = re.compile(r"[A-Za-z0-9_.=]+")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>]")
_ANSI_STRING = re.compile(r"'((?:[^'\\]|\\.)*)'", re.DOTALL)
_BACKTICKS = re.compile(r"((?:[^`\\]|\\.)*)`", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{1,2}|[0-7]{1,4}|.)", re.DOTALL)
_ESCAPED = dict(zip("abefnrtv\\", "\a\b\x1b\f\n\r\t\v\\", strict=True))


def unescape(text: str, quotes: str = "") -> str:
    """Replace backslash escapes as `printf` does. Each of `quotes` may be escaped too."""

    def character(found: re.Match[str]) -> str:
        code = found[1]
        if code[0] == "x" and code[1:] and 0 < int(code[1:], 16) < 128:
            return chr(int(code[1:], 16))
        if code == "033":
            return "\x1b"
        if code[0] in "01234567xuUcE":
            raise Unsupported(f"the escape \\{code} is not implemented")
        return _ESCAPED.get(code, code if code in quotes else found[0])

    return _ESCAPE.sub(character, text)


class WordReader:
    """Reads words from text. `parse` parses the script inside a substitution."""

    def __init__(self, text: str, parse: Callable[[str], Script | None]) -> None:
        self._text, self._parse, self._at = text, parse, 0

    def words(self) -> list[Word]:
        found: list[Word] = []
        while self._take(_BLANKS) and self._at < len(self._text):
            is_test = found[:1] == [(Text("[["),)]
            if is_test and (operator := self._take(_TEST_OPERATOR)):
                found.append((Text(operator[0]),))
            elif word := self._parts(" \t\n;&|<>()", is_quoted=False):
                found.append(word)
            else:
                raise Unsupported(f"its syntax is not understood near {self._rest()!r}")
        return found

    def here_document(self) -> Word:
        return self._parts("", is_quoted=True, escapable="$`\\")

    def _parts(self, ends: str, is_quoted: bool, escapable: str = '$`\\"') -> Word:
        parts: list[Part] = []
        while self._at < len(self._text) and self._text[self._at] not in ends:
            if plain := self._take(_PLAIN):
                parts.append(Text(plain[0], is_quoted))
                continue
            character = self._next()
            if character == "\\":
                escaped = self._next()
                is_kept = is_quoted and escaped not in escapable
                parts += [] if escaped == "\n" else [Text("\\" * is_kept + escaped, True)]
            elif character == "$":
                parts.append(self._after_dollar(is_quoted))
            elif character == "`":
                parts.append(self._in_backticks(is_quoted))
            elif character == "'" and not is_quoted:
                text = self._text[self._at : max(self._text.find("'", self._at), self._at)]
                self._at += len(text)
                self._expect("'")
                parts.append(Text(text, True))
            elif character == '"' and not is_quoted:
                parts += self._parts('"', is_quoted=True) or [Text("", True)]
                self._expect('"')
            else:
                parts.append(Text(character, is_quoted))
        return _joined(parts)

    def _after_dollar(self, is_quoted: bool) -> Part:
        if self._skip("(("):
            return self._arithmetic(is_quoted)
        if self._skip("("):
            return self._substitution(is_quoted)
        if self._skip("{"):
            return self._parameter(is_quoted)
        if not is_quoted and (string := self._take(_ANSI_STRING)):
            return Text(unescape(string[1], "'\""), True)
        if name := self._take(_NAME):
            return Parameter(name[0], is_quoted)
        if self._text.startswith("[" if is_quoted else ("[", '"'), self._at):
            raise Unsupported(f"${self._rest()} is not implemented")
        return Text("$", is_quoted)

    def _arithmetic(self, is_quoted: bool) -> Arithmetic:
        parts: list[Part] = []
        depth = 0
        while True:
            parts += self._parts("()", is_quoted=True)
            if not depth and self._skip("))"):
                return Arithmetic(tuple(parts), is_quoted)
            parts.append(Text(bracket := self._next()))
            depth += 1 if bracket == "(" else -1

    def _substitution(self, is_quoted: bool) -> Substitution:
        end = self._at - 1
        while (end := self._text.find(")", end + 1)) >= 0:
            if (script := self._parse(self._text[self._at : end])) is not None:
                self._at = end + 1
                return Substitution(script, is_quoted)
        raise Unsupported(f"its syntax is not understood near {self._rest()!r}")

    def _in_backticks(self, is_quoted: bool) -> Substitution:
        found = self._take(_BACKTICKS)
        script = self._parse(found[1]) if found and "\\" not in found[1] else None
        if script is None:
            raise Unsupported("its command in backticks is not understood")
        return Substitution(script, is_quoted)

    def _parameter(self, is_quoted: bool) -> Parameter:
        is_length = self._skip("#")
        if not (name := self._take(_NAME)):
            raise Unsupported(f"${{{self._rest()} is not implemented")
        operator = "length" if is_length else (self._take(_OPERATOR) or [""])[0]
        operands = []
        if operator.startswith("/"):
            operands.append(self._parts("/}", is_quoted=False))
            self._skip("/")
        if operator not in ("", "length", "^^", ",,"):
            operands.append(self._parts("}", is_quoted=False))
        self._expect("}")
        return Parameter(name[0], is_quoted, operator, tuple(operands))

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _skip(self, text: str) -> bool:
        is_there = self._text.startswith(text, self._at)
        self._at += len(text) * is_there
        return is_there

    def _expect(self, text: str) -> None:
        if not self._skip(text):
            raise Unsupported(f"its syntax is not understood near {self._rest()!r}")

    def _next(self) -> str:
        if self._at >= len(self._text):
            raise Unsupported("it ends in the middle of a word")
        self._at += 1
        return self._text[self._at - 1]

    def _rest(self) -> str:
        return self._text[self._at : self._at + 20]


def _joined(parts: list[Part]) -> Word:
    """Join neighbouring texts that are quoted alike."""
    joined: list[Part] = []
    for (_, is_quoted), group in groupby(parts, lambda part: (type(part), part.is_quoted)):
        text = literal(alike := tuple(group))
        joined += alike if text is None else [Text(text, is_quoted)]
    return tuple(joined)
