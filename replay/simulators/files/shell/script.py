"""The parts of a parsed shell script."""

from collections.abc import Iterator
from dataclasses import dataclass, field


class Unsupported(Exception):
    """A command uses something that the interpreter does not implement, or exceeds a limit."""


@dataclass(frozen=True)
class Text:
    text: str
    is_quoted: bool = False


@dataclass(frozen=True)
class Parameter:
    """`$name`, or `${name...}` with an operator such as `%` and its operands."""

    name: str
    is_quoted: bool
    operator: str = ""
    operands: "tuple[Word, ...]" = ()


@dataclass(frozen=True)
class Substitution:
    script: "Script"
    is_quoted: bool


@dataclass(frozen=True)
class Arithmetic:
    expression: "Word"
    is_quoted: bool


Part = Text | Parameter | Substitution | Arithmetic
Word = tuple[Part, ...]


@dataclass(frozen=True)
class Redirect:
    """The `target` of a here-document is its text."""

    descriptor: int
    operator: str
    target: Word


@dataclass(eq=False)
class Command:
    redirects: list[Redirect] = field(default_factory=list, kw_only=True)


@dataclass(eq=False)
class Simple(Command):
    assignments: list[tuple[str, Word]]
    words: list[Word]


@dataclass(eq=False)
class Group(Command):
    body: "Script"
    is_subshell: bool


@dataclass(eq=False)
class If(Command):
    branches: "list[tuple[Script, Script]]"
    """Each condition with its body. The condition of `else` is empty."""


@dataclass(eq=False)
class For(Command):
    name: str
    words: list[Word]
    body: "Script"


@dataclass(eq=False)
class While(Command):
    condition: "Script"
    body: "Script"
    is_until: bool


@dataclass(eq=False)
class Pipeline:
    commands: list[Command] = field(default_factory=list)
    after: str = ";"
    """The operator before it: `;`, `&&` or `||`."""
    is_negated: bool = False


Script = list[Pipeline]


def literal(word: Word) -> str | None:
    """Return a word's text, or None if it has a part that is only known when it runs."""
    texts = [part.text for part in word if isinstance(part, Text)]
    return "".join(texts) if len(texts) == len(word) else None


def commands_in(script: Script) -> Iterator[Command]:
    """Yield every command at any depth, those in substitutions included."""
    for command in (one for pipeline in script for one in pipeline.commands):
        yield command
        words = [redirect.target for redirect in command.redirects]
        match command:
            case Simple():
                words += [*command.words, *(value for _, value in command.assignments)]
            case Group():
                yield from commands_in(command.body)
            case If():
                for condition, body in command.branches:
                    yield from commands_in(condition + body)
            case For():
                words += command.words
                yield from commands_in(command.body)
            case While():
                yield from commands_in(command.condition + command.body)
        while words:
            for part in words.pop():
                if isinstance(part, Substitution):
                    yield from commands_in(part.script)
                elif isinstance(part, Parameter):
                    words += part.operands
                elif isinstance(part, Arithmetic):
                    words.append(part.expression)
