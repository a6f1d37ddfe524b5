"""GNU sed, with the commands s, d, p, a, i, c, q, = and blocks.

An edit in place of an unread file is noted in the tree, so that equal edits compare as equal.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from afterrun.replay.simulators.files.shell.patterns import (
    MAX_MATCH_SECONDS,
    Syntax,
    as_literal,
    compiled,
    translate,
)
from afterrun.replay.simulators.files.shell.process import (
    Options,
    Process,
    lines_with_ends,
    read_options,
)
from afterrun.replay.simulators.files.shell.programs.text import known_lines
from afterrun.replay.simulators.files.shell.script import Unsupported
from afterrun.replay.simulators.files.tree import Edit, NotKnown

if TYPE_CHECKING:
    from regex import Match, Pattern

_MAX_SCRIPT = 30_000
_OPTIONS = "n|quiet|silent e|expression= E|r|regexp-extended i|in-place?"
_MAY_WRITE = re.compile(r"(?<![A-Za-z])(?:[gpiImM]*[wWe]|s[A-Za-z])|\\[A-Za-z].*[wWe]")
"""Finds whatever may be one of the commands or flags that write a file or start a program."""
_TEXT = re.compile(r"[ \t]*(\\\n|\\(?=[ \t\w#]))?((?:[^\\\n]|\\.)*)", re.DOTALL)


@dataclass
class _Step:
    """One command of a script. An address is a line number, "$", "+N" or a pattern."""

    addresses: "list[int | str | Pattern[str]]"
    is_negated: bool
    name: str
    text: str = ""
    pattern: "Pattern[str] | None" = None
    replacement: list[str | int] = field(default_factory=list)
    flags: str = ""
    literal: str | None = None
    block: "list[_Step]" = field(default_factory=list)
    since: int | None = None
    """The line at which its range opened, while that is open."""
    has_opened: bool = False


def sed_options(args: list[str]) -> tuple[Options, str, list[str]]:
    """Return the options, the script and the files."""
    options = read_options("sed", args, _OPTIONS)
    if "e" in options:
        return options, "\n".join(options.all("e")), options.operands
    return options, "".join(options.operands[:1]), options.operands[1:]


def printed_range(args: list[str]) -> tuple[int, int, list[str]] | None:
    """Return the first line, the last and the files of a plain `sed -n 5,9p`."""
    options, script, paths = sed_options(args)
    found = re.fullmatch(r"([1-9]\d{0,8})(?:,([1-9]\d{0,8}|\$))?p", script)
    if not found or "n" not in options or "i" in options:
        return None
    last = found[2] or found[1]
    return int(found[1]), 10**9 if last == "$" else max(int(last), int(found[1])), paths


def sed_may_write(args: list[str]) -> bool:
    """Return whether sed may write, or raise Unsupported if it is not understood well enough."""
    options, script, _ = sed_options(args)
    if "i" in options or "\0" in script:
        return True
    if _MAY_WRITE.search(script):
        _Reader(script, "extended" if "E" in options else "basic").steps()
    return False


def sed(process: Process) -> None:
    args, is_bsd = process.args, process.host.settings.system == "bsd"
    if is_bsd and "-i" in args and args[args.index("-i") + 1 :][:1] == [""]:
        args = [word for word in args if word]
    elif is_bsd and "-i" in args:
        process.needs_gnu()
    options, script, paths = sed_options(args)
    syntax: Syntax = "extended" if "E" in options else "basic"
    if not script or re.search(r"[*/]", options.get("i")) or ("i" in options and not paths):
        raise Unsupported("this use of sed is not implemented")
    steps = _Reader(script, syntax).steps()
    if re.search(r"\\[^\W\d]|\\[+?|<>]", script) or any(step.text for step in steps):
        process.needs_gnu()
    if "i" not in options:
        span = printed_range(args)
        if span and len(paths) == 1 and (shown := known_lines(process, paths[0], *span[:2])):
            process.write_lines(shown)
            return
        texts = [text for _, text in process.inputs(paths, "can't read {}", 2)]
        if any(step.addresses or step.name in "q=" for step in steps):
            process.needs_order()
        ended = [text if text[-1:] in "\n" else f"{text}\n" for text in texts[:-1]]
        process.write(_run(process, steps, "".join(ended + texts[-1:]), "n" in options))
        return
    if process.doubt:
        raise process.doubt
    if paths[1:] and re.search(r"q\s*($|[;}\n])", script):
        raise Unsupported("q over several files is not implemented for sed -i")
    for path in paths:
        key, kind = process.key(path), process.kind(path)
        if kind == "absent":
            process.fail(f"can't read {path}: {process.missing(path)}", 2)
            continue
        if kind == "folder":
            raise Unsupported("sed on a folder is not implemented")
        if kind == "unseen" and not options.get("i"):
            process.guess(NotKnown(key, "path"))
            process.tree.forget(key)
            continue
        if options.get("i"):
            process.tree.copy(key, key + options.get("i"))
        if (node := process.tree.node(key)).text is None:
            flags = "".join(flag for flag in "nE" if flag in options)
            # Only a plain replacement that finds its text is sure to fit a JSON file's real layout.
            guess = None
            if node.guess and all(step.literal and not step.addresses for step in steps):
                guess = _run(process, _Reader(script, syntax).steps(), node.guess, "n" in options)
            edit = _as_edit(steps, flags) or ("sed", flags, script)
            process.tree.edit_unread(key, edit, None if guess == node.guess else guess)
            continue
        text = process.read(path)
        if (new := _run(process, _Reader(script, syntax).steps(), text, "n" in options)) != text:
            process.tree.write(key, new)


def _as_edit(steps: list[_Step], flags: str) -> Edit | None:
    """Return a plain `s/old/new/g` in the form that edit tools use."""
    if len(steps) != 1 or "n" in flags or steps[0].addresses or steps[0].flags != "g":
        return None
    texts = [part for part in steps[0].replacement if isinstance(part, str)]
    if not steps[0].literal or steps[0].is_negated or len(texts) < len(steps[0].replacement):
        return None
    return ("replace_all", steps[0].literal, "".join(texts))


class _Reader:
    def __init__(self, script: str, syntax: Syntax) -> None:
        if len(script) > _MAX_SCRIPT:
            raise Unsupported("its sed script is too long")
        self._rest, self._syntax = script, syntax

    def steps(self, in_block: bool = False) -> list[_Step]:
        steps: list[_Step] = []
        while self._take(r"[\s;]*") is not None and self._rest:
            if in_block and self._take(r"\}"):
                return steps
            steps.append(self._step())
        if in_block:
            raise self._unsupported()
        return steps

    def _step(self) -> _Step:
        addresses = [] if (first := self._address(r"[1-9]\d{0,8}|\$|0(?=,/)")) is None else [first]
        if addresses and self._take(r" *, *"):
            if (last := self._address(r"\+?\d{1,9}|\$")) is None:
                raise self._unsupported()
            addresses.append(last)
        step = _Step(
            addresses, "!" in (self._take(r" *!? *") or ""), self._take("[sdpaicq={]") or ""
        )
        if addresses[:1] == [0]:  # such a range is open before the first line
            step.since, step.has_opened = 0, True
        if step.name == "{":
            step.block = self.steps(in_block=True)
        elif step.name == "s":
            self._substitution(step)
        elif step.name in ("a", "i", "c"):
            step.text = self._text()
        is_ended = re.match(r"[ \t]*($|[;}\n])", self._rest)
        if not step.name or not is_ended or (step.name == "q" and addresses[1:]):
            raise self._unsupported()
        return step

    def _address(self, plain: str) -> "int | str | Pattern[str] | None":
        if text := self._take(plain):
            return int(text) if text.isdecimal() else text
        if not self._take("/"):
            return None
        pattern = self._until("/", is_pattern=True)
        return self._compiled(pattern, bool(self._take("I")))

    def _substitution(self, step: _Step) -> None:
        if not (delimiter := self._take(r"[/|#@,:!~%;_=]")):
            raise self._unsupported()
        pattern, new = self._until(delimiter, is_pattern=True), self._until(delimiter)
        step.flags = self._take(r"[gpiI]*(?:[1-9]\d{0,3})?[gpiI]*") or ""
        own = [one for one in step.addresses if not isinstance(one, int | str)]
        if not pattern and len(own) == 1 and step.addresses[0] in (0, own[0]):
            # An empty pattern means the last one used, which here is always the address.
            step.pattern = own[0]
        if pattern or not step.pattern or "i" in step.flags.lower():
            step.pattern = self._compiled(pattern, "i" in step.flags.lower())
        step.literal = None if "\n" in pattern else as_literal(pattern, self._syntax)
        for token in re.findall(r"\\.|&|[^\\&]+", new, re.DOTALL):
            if token == "&" or re.fullmatch(r"\\[0-9]", token):
                step.replacement.append(int(token[1:] or 0))
            else:
                step.replacement.append(self._unescaped(token))
        is_group = (isinstance(one, int) and one > step.pattern.groups for one in step.replacement)
        if any(is_group) or step.flags.count("g") > 1 or step.flags.count("p") > 1:
            raise self._unsupported()

    def _text(self) -> str:
        found = _TEXT.match(self._rest)
        if not found or not found[2]:
            raise self._unsupported()
        self._rest = self._rest[found.end() :]
        return re.sub(r"\\.", lambda one: self._unescaped(one[0]), found[2], flags=re.DOTALL) + "\n"

    def _unescaped(self, token: str) -> str:
        if token[0] != "\\":
            return token
        if token[1].isalnum() and token[1] not in "nt":
            raise Unsupported(f"{token} in sed is not implemented")
        return {"n": "\n", "t": "\t"}.get(token[1], token[1])

    def _until(self, delimiter: str, is_pattern: bool = False) -> str:
        mark = re.escape(delimiter)
        bracket = r"\[\^?\]?(?:\[:\w+:\]|[^\]\n])*+\]|" if is_pattern else ""
        text = self._take(rf"(?s)(?:\\.|{bracket}[^\\\n{mark}])*+{mark}")
        if text is None or (is_pattern and delimiter == "|" and "\\|" in text):
            raise self._unsupported()
        return text[:-1]

    def _compiled(self, pattern: str, ignore_case: bool) -> "Pattern[str]":
        if not pattern:
            raise self._unsupported()
        return compiled(translate(pattern, self._syntax, in_sed=True), ignore_case)

    def _take(self, pattern: str) -> str | None:
        if not (found := re.match(pattern, self._rest)):
            return None
        self._rest = self._rest[found.end() :]
        return found[0]

    def _unsupported(self) -> Unsupported:
        return Unsupported(f"its sed script is not understood near {self._rest[:20]!r}")


def _run(process: Process, steps: list[_Step], text: str, is_quiet: bool) -> str:
    run = _Run(process, len(lines := lines_with_ends(text)))
    for run.at, line in enumerate(lines, 1):
        run.line, run.end = line.removesuffix("\n"), "\n" * line.endswith("\n")
        stop = run.apply(steps)
        if stop != "d" and not is_quiet:
            run.emit(run.line, run.end)
        while run.appended:
            run.emit(run.appended.pop(0)[:-1])
        if stop == "q":
            run.output += ["\n"] * run.lacks_newline
            break
    return "".join(run.output)


class _Run:
    """The state of a script on its way through one text."""

    def __init__(self, process: Process, count: int) -> None:
        self._budget, self._count, self._size = process.host.budget, count, 0
        self.at, self.line, self.end = 0, "", ""
        self.output: list[str] = []
        self.appended: list[str] = []
        self.lacks_newline = False

    def emit(self, text: str, end: str = "\n") -> None:
        self._budget.produce(len(text), self._size)
        self._size += len(text)
        self.output.append("\n" * self.lacks_newline + text + end)
        self.lacks_newline = not end

    def apply(self, steps: list[_Step]) -> str | None:
        """Apply steps to the line. Return "d" or "q" if one of them ends the work on it."""
        for step in steps:
            self._budget.step(self.at % 4 == 0)
            if self._is_selected(step) == step.is_negated:
                continue
            if step.name == "{" and (stop := self.apply(step.block)):
                return stop
            if step.name == "a":
                self.appended.append(step.text)
            if step.name == "i" or (step.name == "c" and step.since is None):
                self.emit(step.text[:-1])
            if step.name in "dcq":
                return "q" if step.name == "q" else "d"
            if step.name == "=":
                self.emit(str(self.at))
            if step.name == "p" or (self._substitute(step) and "p" in step.flags):
                self.emit(self.line, self.end)
        return None

    def _is_selected(self, step: _Step) -> bool:
        if len(step.addresses) < 2:
            return all(map(self._is_at, step.addresses))
        first, last = step.addresses
        is_new = step.since is None
        if step.since is None:
            # A range also opens if an earlier `d` kept it from seeing its first line.
            is_late = isinstance(first, int) and self.at > first and not step.has_opened
            if not self._is_at(first) and not (is_late and not self._is_past(last)):
                return False
            step.since, step.has_opened = self.at, True
        if isinstance(last, str) and last != "$":
            is_last = self.at >= step.since + int(last)
        elif isinstance(last, int):
            is_last = self.at >= last
        else:
            is_last = (not is_new or last == "$") and self._is_at(last)
        step.since = None if is_last else step.since
        return is_new or not self._is_past(last)

    def _is_past(self, address: "int | str | Pattern[str]") -> bool:
        return isinstance(address, int) and self.at > address

    def _is_at(self, address: "int | str | Pattern[str]") -> bool:
        if isinstance(address, int | str):
            return self.at == (self._count if address == "$" else address)
        return bool(address.search(self.line, timeout=MAX_MATCH_SECONDS))

    def _substitute(self, step: _Step) -> bool:
        if step.pattern is None:
            return False
        nth, done, parts, size = int(step.flags.strip("gpiI") or 1), 0, [], len(self.line)
        for count, found in enumerate(_matches(step.pattern, self.line), 1):
            if count >= nth:
                parts.append(self.line[done : found.start()])
                for one in step.replacement:
                    parts.append(one if isinstance(one, str) else found[one] or "")
                    self._budget.produce(len(parts[-1]) + 1, size := size + len(parts[-1]))
                done = found.end()
                if "g" not in step.flags:
                    break
        self.line = "".join(parts) + self.line[done:]
        return bool(parts)


def _matches(pattern: "Pattern[str]", line: str) -> "Iterator[Match[str]]":
    """Yield the matches. Unlike Python, sed skips an empty one that follows another directly."""
    end = -1
    for found in pattern.finditer(line, timeout=MAX_MATCH_SECONDS):
        if found[0] or found.start() != end:
            yield found
        end = found.end()
