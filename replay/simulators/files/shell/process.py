"""What one interpreted program works with: its streams, the file tree, and the limits.

A program says how sure it is. It calls `estimate` if only the wording of its output is unsure, and
`guess` if the content is. With no answer at all it raises NotKnown or Unsupported.
"""

import errno
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from afterrun.replay.simulators.files.shell.script import Unsupported
from afterrun.replay.simulators.files.shell.settings import ShellSettings
from afterrun.replay.simulators.files.tree import Kind, Listed, NotKnown, Tree, failure, join

MAX_STEPS = 200_000
MAX_SECONDS = 5
MAX_OUTPUT = 4_000_000
MAX_PRODUCED = 40_000_000
COMMAND_STEPS = 20
"""What a command costs. A line that a program handles, or a path that it visits, costs one step."""

Doubt = NotKnown | Unsupported

# The C library's words differ between systems, and these are those of Linux.
_ERRORS = {
    errno.ENOENT: "No such file or directory",
    errno.EISDIR: "Is a directory",
    errno.ENOTDIR: "Not a directory",
    errno.EEXIST: "File exists",
    errno.ENOTEMPTY: "Directory not empty",
}


class LimitReached(Exception):
    """A script takes too long, or makes too much text. It ends the whole script."""


class Budget:
    """What one script may still use."""

    def __init__(self) -> None:
        self._steps, self._produced = 0, 0
        self._deadline = time.thread_time() + MAX_SECONDS

    def step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps > MAX_STEPS or time.thread_time() > self._deadline:
            raise LimitReached("it takes too many steps")

    def produce(self, size: int, held: int = 0) -> None:
        """Count new text, which is added to `held` characters."""
        self._produced += size
        if size + held > MAX_OUTPUT or self._produced > MAX_PRODUCED:
            raise LimitReached("it makes too much output")


@dataclass(eq=False)
class Stream:
    """Text on its way to a pipe, a file or the agent."""

    chunks: list[str] = field(default_factory=list)
    size: int = 0
    doubt: Doubt | None = None
    """Why the text is only a guess."""
    is_unordered: bool = False
    """Whether the order of its lines is up to the real file system."""
    is_estimate: bool = False
    file: str | None = None
    """The key of the file that it is written to or read from."""
    copy_to: "Stream | None" = None

    def write(self, text: str) -> None:
        self.chunks.append(text)
        self.size += len(text)
        if self.copy_to:
            self.copy_to.write(text)

    @property
    def text(self) -> str:
        return "".join(self.chunks)

    def take(self) -> str:
        text, self.chunks = self.text, []
        return text


@dataclass
class Session:
    """The state of a shell, of which a subshell gets a copy."""

    cwd: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    exported: frozenset[str] = frozenset()
    options: frozenset[str] = frozenset()
    is_bash: bool = False


class Host(Protocol):
    """The interpreter, as a program sees it."""

    tree: Tree
    settings: ShellSettings
    session: Session
    budget: Budget
    stderr: Stream
    guessed_course: Doubt | None

    def spawn(self, parent: "Process", words: list[str]) -> int: ...

    def run_text(self, parent: "Process", source: str, session: Session) -> int: ...

    def depend_on(self, doubt: Doubt) -> None: ...


@dataclass
class Process:
    """One run of a program."""

    host: Host
    name: str
    args: list[str]
    stdin: Stream | None
    stdout: Stream
    stderr: Stream
    variables: dict[str, str] = field(default_factory=dict)
    """Those that were set for this command alone."""
    succeeded: bool = False
    """Whether a recording shows that it reported no error."""
    status: int = 0
    doubt: Doubt | None = None
    is_estimate: bool = False
    is_unordered: bool = False

    @property
    def tree(self) -> Tree:
        return self.host.tree

    # How sure it is

    def estimate(self) -> None:
        self.is_estimate = True

    def guess(self, doubt: Doubt) -> None:
        self.doubt = self.doubt or doubt

    def needs_bash(self, what: str) -> None:
        if not self.host.session.is_bash:
            self.guess(not_bash(what))

    def needs_gnu(self) -> None:
        if self.host.settings.system != "gnu":
            self.guess(Unsupported(f"only GNU's {self.name} is implemented"))

    def needs_order(self) -> None:
        if self.is_unordered:
            self.guess(Unsupported("the order in which a folder is searched is not known"))

    def sorts_plainly(self, texts: list[str]) -> bool:
        """Return whether these texts, sorted by bytes, are in the real system's order."""
        locale = (self.host.session.variables | self.variables).get("LC_ALL")
        return locale == "C" or self.host.settings.sorts_by_bytes or sorts_alike(texts)

    # Streams

    def write(self, text: str) -> None:
        self.host.budget.produce(len(text), self.stdout.size)
        self.stdout.write(text)

    def write_lines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(f"{line}\n")

    def fail(self, message: str, status: int = 1) -> None:
        self.host.budget.produce(len(message), self.stderr.size)
        self.stderr.write(f"{self.name}: {message}\n")
        self.status = status
        self.is_estimate |= self.host.settings.system != "gnu"

    def read_stdin(self) -> str:
        if self.stdin is None:
            raise Unsupported(f"{self.name} would wait for input")
        if self.stdin.doubt:
            self.guess(self.stdin.doubt)
        self.is_unordered |= self.stdin.is_unordered
        self.is_estimate |= self.stdin.is_estimate
        text = self.stdin.take()
        self.host.budget.produce(len(text))
        return text

    def inputs(
        self, paths: list[str], complaint: str = "{}", status: int = 1
    ) -> Iterator[tuple[str, str]]:
        """Yield each path with its text, or else the standard input. Report what is missing."""
        for path in paths or ["-"]:
            try:
                yield path, self.read(path)
            except OSError as error:
                if error.errno == errno.EISDIR and self.name != "cat":
                    raise Unsupported(f"{self.name} on a folder is not implemented") from None
                self.fail(f"{complaint.format(path)}: {self.reason(error, path)}", status)

    # Files

    def key(self, path: str) -> str:
        return key_of(self.host, path)

    def read(self, path: str) -> str:
        if path in ("-", "/dev/null"):
            return self.read_stdin() if path == "-" else ""
        self.kind(path)
        node = self.tree.node(key := self.key(path))
        if node.text is None and node.guess is not None:
            self.guess(NotKnown(key, "text"))
            self.host.budget.produce(len(node.guess))
            return node.guess
        text = self.tree.read(key)
        self.host.budget.produce(len(text))
        if "\0" in text:
            raise Unsupported(f"{path} is not text")
        return text

    def kind(self, path: str, *, is_needed: bool = True) -> Kind:
        """Return what is at a path. If the program needs it and succeeded, it is there."""
        self.host.budget.step()
        key = self.key(path)
        is_folder = path.endswith("/")
        if self.succeeded and is_needed and self.tree.node(key).kind in ("unseen", "present"):
            self.tree.learn_kind(key, "folder" if is_folder else "present")
        kind = self.tree.node(key).kind
        if kind == "file" and is_folder:
            raise Unsupported(f"{path} is not a folder")
        return "file" if kind == "present" and has_suffix(key) else kind

    def known_kind(self, path: str) -> Kind:
        """Return "file", "folder" or "absent"."""
        if (kind := self.kind(path)) in ("unseen", "present"):
            raise NotKnown(self.key(path), "path")
        return kind

    def children(self, path: str, need: Listed) -> list[str]:
        """Return the known names in a folder, as a guess if there may be more."""
        key = self.key(path)
        self.host.budget.step(1 + (len(self.tree.seed) + len(self.tree.written)) // 100)
        try:
            return self.tree.names(key, need)
        except NotKnown as doubt:
            self.guess(doubt)
        names = (name for name in self.tree.entries(key) if self.tree.node(join(key, name)).exists)
        return [name for name in names if Listed.HIDDEN in need or name[0] != "."]

    def reason(self, error: OSError, path: str = "") -> str:
        """Return the words for an error. An odd `path` would be quoted in ways that vary."""
        if error.errno not in _ERRORS:
            raise Unsupported(f"{self.name} failed in a way that is not implemented")
        self.is_estimate |= not re.fullmatch(r"[\w./-]*", path, re.ASCII)
        return _ERRORS[error.errno]

    def missing(self, path: str) -> str:
        """Return the words for why nothing is at a path."""
        try:
            self.tree.read(self.key(path))
        except OSError as error:
            return self.reason(error, path)
        return self.reason(failure(errno.ENOENT, path), path)


def key_of(host: Host, path: str) -> str:
    """Return the key of a path. The system looks at each folder before a `..`, so this does too."""
    if not path or (path.startswith(("/dev/", "/proc/"))):
        raise Unsupported(f"the path {path!r} is not implemented")
    before, up, _ = f"{path}/".rpartition("/../")
    if up and before and host.tree.node(key_of(host, before)).kind != "folder":
        raise NotKnown(key_of(host, before), "path")
    try:
        return host.tree.key(path, host.session.cwd)
    except OSError:
        raise Unsupported("one of its paths is too long") from None


def not_bash(what: str) -> Unsupported:
    return Unsupported(f"{what} differs between shells, and the tool's settings lack `bash: true`")


def has_suffix(path: str) -> bool:
    """Return whether a name ends like that of a file, and not like `v1.2` or `conf.d`."""
    found = re.search(r"[^/]\.([A-Za-z][A-Za-z0-9]{0,4})$", path)
    return bool(found) and not path.endswith((".d", ".git", ".app"))


def sorts_alike(texts: list[str]) -> bool:
    """Return whether texts that are sorted by bytes are also in the order of a language."""
    letters = [re.sub(r"[\W_]", "", text.lower()) for text in texts]
    lower = [text.lower() for text in texts]
    is_distinct = len(set(letters)) == len(set(texts))
    return is_distinct and letters == sorted(letters) and lower == sorted(lower)


def lines_with_ends(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def number(text: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,15}", text):
        raise Unsupported(f"{text[:20]!r} is not understood as a number")
    return int(text)


@dataclass
class Options:
    """A program's options in order, by their short names where they have one, and its operands."""

    given: list[tuple[str, str]]
    operands: list[str]

    def __contains__(self, name: str) -> bool:
        return any(one == name for one, _ in self.given)

    def all(self, name: str) -> list[str]:
        return [value for one, value in self.given if one == name]

    def get(self, name: str, default: str = "") -> str:
        return (self.all(name) or [default])[-1]

    def last_of(self, *names: str) -> str | None:
        return next((one for one, _ in reversed(self.given) if one in names), None)


def read_options(name: str, args: list[str], spec: str, *, in_order: bool = False) -> Options:
    """Read options as getopt_long does, and raise Unsupported for any that is not in `spec`.

    `spec` has an entry like `n|lines=` for each option, where `=` means that it takes a value, and
    `?` that it may have one attached. With `in_order`, the first operand ends the options.
    """
    known = {
        alias: (entry.rstrip("=?").split("|")[0], entry[-1])
        for entry in spec.split()
        for alias in entry.rstrip("=?").split("|")
    }
    options, rest = Options([], []), args[::-1]
    while rest:
        word = rest.pop()
        if word == "--" or (in_order and not word.startswith("-")):
            options.operands += [word] * (word != "--") + rest[::-1]
            break
        if word == "-" or not word.startswith("-"):
            options.operands.append(word)
            continue
        is_long = word.startswith("--")
        alias, equals, value = word[2:].partition("=") if is_long else (word[1], "", word[2:])
        short, takes = known.get(alias, ("", ""))
        if not short or is_long == (len(alias) == 1) or (equals and takes not in "=?"):
            raise Unsupported(f"{name} {'-' * (1 + is_long)}{alias[:40]} is not implemented")
        if takes == "=" and not value and not equals:
            if not rest:
                raise Unsupported(f"{name} {word} lacks its value")
            value = rest.pop()
        elif takes not in "=?" and value:
            rest.append(f"-{value}")
            value = ""
        options.given.append((short, value))
    return options


def options_of(process: Process, spec: str, *, in_order: bool = False) -> Options:
    return read_options(process.name, process.args, spec, in_order=in_order)


Program = Callable[[Process], None]
