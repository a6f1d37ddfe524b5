"""Expands words: braces, variables, substitutions, arithmetic, field splitting and file names."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Protocol

from afterrun.replay.simulators.files.shell.patterns import (
    MAX_MATCH_SECONDS,
    compiled,
    glob_matches,
    glob_source,
)
from afterrun.replay.simulators.files.shell.process import (
    Host,
    LimitReached,
    Process,
    Stream,
    not_bash,
    number,
)
from afterrun.replay.simulators.files.shell.script import (
    Arithmetic,
    Parameter,
    Part,
    Script,
    Substitution,
    Text,
    Unsupported,
    Word,
)
from afterrun.replay.simulators.files.tree import Listed, NotKnown

_MAX_WORDS = 10_000
_WILDCARD = re.compile(r"(?<!\\)(?:\\\\)*(?:[*?]|\[.{1,200}\])")
_BRACES = re.compile(r"\{(?=[^{}]*?(?:,|\.\.))([^{}]*+)\}")
_OPERATIONS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1),
    ast.Mod: lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
}


class Expanding(Host, Protocol):
    status: int
    is_unordered: bool

    def substitute(self, script: Script) -> str: ...

    def use_status(self) -> None: ...


class Expander:
    """Expands words in a running shell, and tells it when the result is a guess."""

    def __init__(self, shell: Expanding) -> None:
        self._shell = shell

    def fields(self, words: list[Word]) -> list[str]:
        found: list[str] = []
        for word in (one for whole in words for one in self._braces(whole)):
            for pieces in self._split(word):
                pattern = _as_pattern(pieces)
                paths = self._glob(pattern) if _WILDCARD.search(pattern) else []
                found += paths or ["".join(piece.text for piece in pieces)]
                self._count(found)
        return found

    def text(self, word: Word) -> str:
        """Expand a word as one value, as in an assignment."""
        return "".join(piece.text for piece in self._pieces(word))

    def pattern(self, word: Word) -> str:
        return _as_pattern(self._pieces(word))

    def _pieces(self, word: Word) -> list[Text]:
        first = word[0] if word else None
        if isinstance(first, Text) and not first.is_quoted and re.match(r"(\w+=)?~", first.text):
            raise Unsupported("the home folder is not known")
        pieces, size = [], 0
        for part in word:
            pieces.append(Text(self._value(part), part.is_quoted))
            self._shell.budget.produce(len(pieces[-1].text), size)
            size += len(pieces[-1].text)
        return pieces

    def _split(self, word: Word) -> list[list[Text]]:
        fields: list[list[Text]] = [[]]
        for part, piece in zip(word, self._pieces(word), strict=True):
            if isinstance(part, Text) or part.is_quoted:
                fields[-1].append(piece)
                continue
            if "IFS" in self._shell.session.variables:
                raise Unsupported("splitting words by IFS is not implemented")
            for at, text in enumerate(re.split(r"[ \t\n]+", piece.text, maxsplit=_MAX_WORDS + 1)):
                fields += [[]] if at else []
                fields[-1] += [Text(text)] if text else []
        return [pieces for pieces in fields if pieces]

    def _value(self, part: Part) -> str:
        match part:
            case Text():
                return part.text
            case Substitution():
                return self._shell.substitute(part.script).rstrip("\n")
            case Arithmetic():
                return str(self._calculate(self.text(part.expression)))
            case Parameter():
                return self._parameter(part)

    def _variable(self, name: str) -> str:
        shell = self._shell
        if name == "?":
            shell.use_status()
            return str(shell.status)
        if name == "PWD":
            return shell.tree.absolute(shell.session.cwd)
        if name not in shell.session.variables:
            raise Unsupported(f"the variable {name} is not known")
        return shell.session.variables[name]

    def _parameter(self, part: Parameter) -> str:
        value, how = self._variable(part.name), part.operator
        if how in ("/", "//", "^^", ",,"):
            self._needs_bash(f"${{name{how}}}")
        if how in ("", "-"):
            return value
        if how in ("length", "^^", ",,") and value.isascii():
            return {"length": str(len(value)), "^^": value.upper(), ",,": value.lower()}[how]
        if how in (":-", ":+", "+") and part.is_quoted:
            if bool(value) == (how == ":-") and how != "+":
                return value
            return self.text(part.operands[0])
        if how[0] in "#%":
            pattern, cuts = self.pattern(part.operands[0]), range(len(value) + 1)
            for cut in cuts if how in ("#", "%%") else reversed(cuts):
                self._shell.budget.step()
                head, tail = value[:cut], value[cut:]
                if glob_matches(pattern, head if how[0] == "#" else tail):
                    return tail if how[0] == "#" else head
            return value
        if how[0] == "/":
            pattern, new = self.pattern(part.operands[0]), self.text(part.operands[1])
            if pattern.strip("*") and pattern[0] not in "#%" and "&" not in new:
                self._shell.budget.produce(len(value) * len(new))
                found = compiled(glob_source(pattern), False, False)
                return found.sub(lambda _: new, value, int(how == "/"), timeout=MAX_MATCH_SECONDS)
        raise Unsupported(f"this use of ${{{part.name}}} is not implemented")

    def _calculate(self, expression: str) -> int:
        def value(node: ast.expr) -> int:
            match node:
                case ast.Constant(value=int() as found) if not isinstance(found, bool):
                    pass
                case ast.Name() if not re.match(r"-?0\d", text := self._variable(node.id).strip()):
                    found = number(text)
                case ast.UnaryOp(op=ast.USub()):
                    found = -value(node.operand)
                case ast.BinOp() if type(node.op) in _OPERATIONS:
                    found = _OPERATIONS[type(node.op)](value(node.left), value(node.right))
                case _:
                    raise SyntaxError
            if abs(found) >= 2**63:
                raise SyntaxError
            return found

        try:
            if len(expression) > 500 or re.search(r"--|[^\w\s()*/%+-]|\d[^\W\d]", expression):
                raise SyntaxError
            return value(ast.parse(expression.strip(), mode="eval").body)
        except (SyntaxError, ZeroDivisionError):
            raise Unsupported(f"the arithmetic {expression[:40]!r} is not implemented") from None

    def _braces(self, word: Word) -> list[Word]:
        bare = "".join(p.text if isinstance(p, Text) and not p.is_quoted else "\0" for p in word)
        if not (found := _BRACES.search(bare)):
            return [word]
        self._needs_bash("{a,b}")
        if "\0" in found[1] or bare.count("{", 0, found.start()) > bare.count(
            "}", 0, found.start()
        ):
            raise Unsupported("braces around quotes, variables or braces are not implemented")
        choices = found[1].split(",")
        if not choices[1:]:
            if not (ends := re.fullmatch(r"(0|[1-9]\d{0,3})\.\.(0|[1-9]\d{0,3})", found[1])):
                raise Unsupported(f"the range {found[0][:40]} is not implemented")
            first, last = int(ends[1]), int(ends[2])
            step = 1 if first <= last else -1
            choices = list(map(str, range(first, last + step, step)))
        at, part = next(
            (at, part)
            for at, part in enumerate(word)
            if isinstance(part, Text) and not part.is_quoted and found[0] in part.text
        )
        words: list[Word] = []
        for choice in choices:
            self._shell.budget.produce(len(bare))
            text = part.text.replace(found[0], choice, 1)
            words += self._braces((*word[:at], *[Text(text)] * bool(text), *word[at + 1 :]))
            self._count(words)
        return words

    def _glob(self, pattern: str) -> list[str]:
        """Return the paths that match. They are a guess if a folder is known only in part."""
        probe = Process(self._shell, "sh", [], None, Stream(), Stream())
        paths, segments = [""], pattern.split("/")
        for at, segment in enumerate(segments):
            slash = "/" * (at < len(segments) - 1)
            if not _WILDCARD.search(segment):
                paths = [path + re.sub(r"\\(.)", r"\1", segment) + slash for path in paths]
                continue
            if segment.startswith(".") and glob_matches(segment, ".."):
                raise Unsupported(f"shells differ on whether {segment} matches ..")
            need = Listed.ALL if segment.startswith((".", "\\.")) else Listed.VISIBLE
            need = Listed.FILES if need == Listed.VISIBLE and "." in segment else need
            paths = [
                path + name + slash
                for path in paths
                if _is_there(probe, path or "./")
                for name in probe.children(path or ".", need)
                if glob_matches(segment, name)
            ]
            self._count(paths)
        paths = sorted(path for path in paths if _is_there(probe, path))
        if probe.doubt:
            self._shell.depend_on(probe.doubt)
        self._shell.is_unordered |= not probe.sorts_plainly(paths)
        return paths

    def _needs_bash(self, what: str) -> None:
        if not self._shell.session.is_bash:
            self._shell.depend_on(not_bash(what))

    def _count(self, words: list[str] | list[Word]) -> None:
        self._shell.budget.step()
        if len(words) > _MAX_WORDS:
            raise LimitReached("it expands to too many words")


def _is_there(probe: Process, path: str) -> bool:
    kind = probe.kind(path.rstrip("/") or "/")
    is_there = kind == "folder" or (kind in ("file", "present") and not path.endswith("/"))
    if not is_there and kind in ("unseen", "present"):
        probe.guess(NotKnown(probe.key(path), "path"))
    return is_there


def _as_pattern(pieces: list[Text]) -> str:
    quoted = (re.sub(r"[*?[\]\\]", r"\\\g<0>", p.text) if p.is_quoted else p.text for p in pieces)
    return "".join(quoted)
