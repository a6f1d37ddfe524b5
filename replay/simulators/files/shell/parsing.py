"""Parses a shell script with tree-sitter, and refuses whatever the interpreter cannot run."""

import re
from functools import cache, lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

from afterrun.replay.simulators.files.shell.script import (
    Command,
    For,
    Group,
    If,
    Pipeline,
    Redirect,
    Script,
    Simple,
    Text,
    Unsupported,
    While,
    Word,
)
from afterrun.replay.simulators.files.shell.words import WordReader

if TYPE_CHECKING:
    from tree_sitter import Language, Node

MAX_SCRIPT = 200_000
_MAX_PIPES, _MAX_HERE = 2000, 100
"""tree-sitter's memory grows quickly with a pipeline's length, and with open here-documents."""
_MAX_READ = 50 * MAX_SCRIPT
"""Limits the time: tree-sitter reads some text many times, and substitutions are parsed again."""
_CHUNK = 512

_SIMPLE = {"command", "test_command", "declaration_command", "unset_command"}
_SIMPLE |= {"variable_assignment", "variable_assignments"}
_REDIRECTS = {"file_redirect", "heredoc_redirect", "herestring_redirect"}
_SEQUENCES = {"program", "list", "pipeline", "negated_command"}
_OPERATORS = {";", "&&", "||", "|", "|&", "!"}
_REDIRECT = re.compile(r"(\d?)(<<<|&>>|&>|>>|>&|>\||>|<)(.*)", re.DOTALL)
_HERE_DOCUMENT = re.compile(r"<<(-?)[ \t]*(['\"]?)([\w.!-]{1,40})\2")
_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(\+?)=(.*)", re.DOTALL)

_Item = Command | str


@lru_cache(maxsize=256)
def parse(source: str) -> Script:
    """Return a script's pipelines, or raise Unsupported. The result must not be changed."""
    if len(source) > MAX_SCRIPT or source.count("|") > _MAX_PIPES or source.count("<<") > _MAX_HERE:
        raise Unsupported("it is too long")
    try:
        script = _Parsing().script(source)
    except (RecursionError, UnicodeError):
        script = None
    if script is None:
        raise Unsupported("its syntax is not understood")
    return script


def as_assignment(word: Word) -> tuple[str, Word] | None:
    first = word[0]
    if isinstance(first, Text) and not first.is_quoted and (got := _ASSIGNMENT.match(first.text)):
        if got[2]:
            raise Unsupported("+= is not implemented")
        return got[1], (Text(got[3]), *word[1:])
    return None


@cache
def _language() -> "Language":
    import tree_sitter_bash
    from tree_sitter import Language

    return Language(tree_sitter_bash.language())


class _Parsing:
    """Parses one script and those in its substitutions."""

    def __init__(self) -> None:
        self._left = _MAX_READ

    def script(self, source: str) -> Script | None:
        from tree_sitter import Parser

        def read(at: int, _: object) -> bytes:
            self._left -= _CHUNK
            end = at + _CHUNK
            while end < len(data) and data[end] & 0xC0 == 0x80:  # inside a character
                end += 1
            return data[at:end] if self._left > 0 else b""

        data = source.encode() + b"\n"
        self._left -= 10 * len(data)
        root = Parser(_language()).parse(read).root_node
        if self._left <= 0:
            raise Unsupported("it takes too long to parse")
        if root.has_error or b"\0" in data or re.search(rb"<<(?!<).*\r\n", data):
            return None
        return _Converter(data, self).script(root.children)


class _Converter:
    """Turns tree-sitter's nodes into a script.

    tree-sitter binds a redirect to the whole list before it, and puts what follows a here-document
    inside it. So its nodes are flattened into commands and operators, which are grouped anew.
    """

    def __init__(self, data: bytes, parsing: _Parsing) -> None:
        self._data, self._parsing = data, parsing

    def script(self, nodes: "list[Node]") -> Script:
        script: Script = []
        after, is_negated = ";", False
        for item in self._sequence(nodes):
            if item == "!":
                is_negated = not is_negated
            elif isinstance(item, str):
                after = item
            elif after in ("|", "|&"):
                joined = [Redirect(2, ">&", (Text("1"),))] if after == "|&" else []
                script[-1].commands[-1].redirects += joined
                script[-1].commands.append(item)
                after = ";"
            else:
                script.append(Pipeline([item], after, is_negated))
                after, is_negated = ";", False
        return script

    def _sequence(self, nodes: "list[Node]") -> list[_Item]:
        for one, following in pairwise(nodes):
            is_bare = one.is_named and following.is_named and following.type != "comment"
            if is_bare and "\n" not in self._between(one.end_byte - 1, following.start_byte + 1):
                raise Unsupported("its syntax is not understood")
        return [item for node in nodes for item in self._items(node)]

    def _items(self, node: "Node") -> list[_Item]:
        kind, children = node.type, node.children
        if kind == "comment":
            if self._data[node.start_byte - 1] not in b" \t\n;":
                raise Unsupported("its syntax is not understood")
            return []
        if kind in _OPERATORS:
            return [kind]
        if kind in _SEQUENCES:
            return self._sequence(children)
        if kind in _SIMPLE:
            return self._simple(node)
        if kind == "redirected_statement":
            has_body = children[0].type not in _REDIRECTS
            items: list[_Item] = self._items(children[0]) if has_body else [Simple([], [])]
            return self._redirected(items, children[has_body:])
        if kind in ("subshell", "compound_statement") and children[0].type in ("(", "{"):
            return [Group(self.script(children[1:-1]), kind == "subshell")]
        if kind == "if_statement":
            return [If(self._branches(children[:-1]))]
        if kind == "while_statement":
            body = self.script(children[-1].children[1:-1])
            return [While(self.script(children[1:-1]), body, children[0].type == "until")]
        if kind == "for_statement" and (children[0].type, children[2].type) == ("for", "in"):
            values = node.children_by_field_name("value") or [children[2]]
            words = self._words(self._between(children[2].end_byte, values[-1].end_byte))
            body = self.script(children[-1].children[1:-1])
            return [For(self._text(children[1]), words, body)]
        what = "running in the background" if kind == "&" else f"a {kind.replace('_', ' ')}"
        raise Unsupported(f"{what} is not implemented")

    def _branches(self, nodes: "list[Node]") -> list[tuple[Script, Script]]:
        clauses = [node for node in nodes if node.type in ("elif_clause", "else_clause")]
        own = [node for node in nodes[1:] if node not in clauses]
        then = next((at for at, node in enumerate(own) if node.type == "then"), -1)
        first = self.script(own[: max(then, 0)]), self.script(own[then + 1 :])
        return [first, *(one for clause in clauses for one in self._branches(clause.children))]

    def _simple(self, node: "Node") -> list[_Item]:
        redirects = [child for child in node.children if child.type in _REDIRECTS]
        starts = [node.start_byte, *(one.end_byte for one in redirects)]
        ends = [*(one.start_byte for one in redirects), node.end_byte]
        words = self._words(" ".join(map(self._between, starts, ends)))
        command = Simple([], words)
        while words and (assignment := as_assignment(words[0])):
            command.assignments.append(assignment)
            del words[0]
        return self._redirected([command], redirects)

    def _redirected(self, items: list[_Item], redirects: "list[Node]") -> list[_Item]:
        command = items[-1]
        if isinstance(command, str):
            raise Unsupported("its syntax is not understood")
        for node in redirects:
            if node.type == "heredoc_redirect":
                items += self._here_document(command, node)
                continue
            found = _REDIRECT.fullmatch(self._text(node))
            words = self._words(found[3]) if found else []
            if not found or not words or (words[1:] and not isinstance(command, Simple)):
                raise Unsupported(f"the redirect {self._text(node)[:20]} is not implemented")
            if isinstance(command, Simple):
                # tree-sitter reads the 0 of `0<` as an argument.
                if self._data[node.start_byte - 2 : node.start_byte] == b" 0":
                    raise Unsupported("the redirect 0< is not implemented")
                command.words += words[1:]
            descriptor = int(found[1] or found[2][0] != "<")
            command.redirects.append(Redirect(descriptor, found[2].rstrip("|"), words[0]))
        return items

    def _here_document(self, command: Command, node: "Node") -> list[_Item]:
        """Add a here-document to a command, and return what follows it on its first line."""
        _, start, *rest = [c for c in node.children if c.type not in ("heredoc_body", "comment")]
        end = rest.pop() if rest else start
        opening = _HERE_DOCUMENT.fullmatch(self._between(node.start_byte, start.end_byte))
        first = self._data.find(b"\n", (rest or [start])[-1].end_byte) + 1
        last = self._data.find(b"\n", end.end_byte)
        lines = self._between(first, last).split("\n")
        lines = [line.lstrip("\t") for line in lines] if opening and opening[1] else lines
        if not opening or lines[-1] != opening[3] or opening[3] in lines[:-1]:
            raise Unsupported("its here-document is not understood")
        text = "".join(f"{line}\n" for line in lines[:-1])
        reader = WordReader(text, self._parsing.script)
        body = (Text(text, True),) if opening[2] else reader.here_document()
        command.redirects.append(Redirect(0, "<<", body))
        self._redirected([command], [one for one in rest if one.type in _REDIRECTS])
        return self._sequence([one for one in rest if one.type not in _REDIRECTS])

    def _words(self, text: str) -> list[Word]:
        return WordReader(text, self._parsing.script).words()

    def _text(self, node: "Node") -> str:
        return self._between(node.start_byte, node.end_byte)

    def _between(self, start: int, end: int) -> str:
        return self._data[start:end].decode(errors="replace")
