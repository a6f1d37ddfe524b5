"""The shell's own commands, and the programs that start others."""

import operator
import re
import shlex
from dataclasses import replace

from afterrun.replay.simulators.files.shell.process import (
    Options,
    Process,
    Session,
    Stream,
    has_suffix,
    number,
    options_of,
    read_options,
)
from afterrun.replay.simulators.files.shell.script import Unsupported
from afterrun.replay.simulators.files.shell.words import unescape
from afterrun.replay.simulators.files.texts import lines_of
from afterrun.replay.simulators.files.tree import NotKnown

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_CONVERSION = re.compile(r"%(-?\d{0,3}(?:\.\d{1,3})?)(.?)", re.DOTALL)


class Leave(Exception):
    """Raised by `exit`, `break` and `continue`."""

    def __init__(self, how: str, status: int | None = 0) -> None:
        self.how, self.status = how, status


def leave(process: Process) -> None:
    if process.args[process.name == "exit" :]:
        raise Unsupported(f"this use of {process.name} is not implemented")
    status = number(process.args[0]) % 256 if process.args else None
    raise Leave(process.name, status if process.name == "exit" else 0)


def succeed(process: Process) -> None:
    process.status = int(process.name == "false")


def sleep(process: Process) -> None:
    if not re.fullmatch(r"[0-9](\.[0-9]+)?", " ".join(process.args)):
        raise Unsupported("the tool may stop a command that sleeps for so long")


def cd(process: Process) -> None:
    if len(process.args) != 1 or process.args[0].startswith("-"):
        raise Unsupported("this use of cd is not implemented")
    path = process.args[0]
    kind = process.kind(path)
    if kind == "present" and process.succeeded:
        process.tree.learn_kind(process.key(path), "folder")
    if kind == "unseen":
        raise NotKnown(process.key(path), "path")
    if kind in ("folder", "present"):
        process.host.session.cwd = process.key(path)
    else:
        process.name = "bash: line 1: cd"
        process.fail(f"{path}: {'Not a directory' if kind == 'file' else process.missing(path)}")
        process.estimate()


def is_activation(words: list[str]) -> bool:
    return len(words) == 2 and words[0] in ("source", ".") and words[1].endswith("/bin/activate")


def source(process: Process) -> None:
    """Activate a Python environment, which changes no file and nothing that is interpreted."""
    if not is_activation([process.name, *process.args]):
        raise Unsupported(f"the program {process.name} is not interpreted")
    if process.name == "source":
        process.needs_bash("source")
    if process.kind(process.args[0]) == "absent":
        raise NotKnown(process.key(process.args[0]), "path")
    process.estimate()


def pwd(process: Process) -> None:
    options_of(process, "L")
    process.write_lines([process.tree.absolute(process.host.session.cwd)])


def echo(process: Process) -> None:
    words, flags = process.args, ""
    while words and re.fullmatch(r"-[neE]+", words[0]):
        flags, words = flags + words[0][1:], words[1:]
    text = " ".join(words)
    if flags not in ("", "n") or re.search(r"\\[\\0-9abcefnrtv]", text):
        process.needs_bash("echo with -e or a backslash")
    text = unescape(text) if flags.rfind("e") > flags.rfind("E") else text
    process.write(text + "\n" * ("n" not in flags))


def printf(process: Process) -> None:
    args = process.args[process.args[:1] == ["--"] :]
    if not args or (process.args[0].startswith("-") and process.args[0] != "--"):
        raise Unsupported("this use of printf is not implemented")
    if re.search(r"\\[x'\"?e]", args[0]):
        process.needs_bash("this escape in printf")
    values, pieces = args[:0:-1], _CONVERSION.split(args[0])
    while True:
        left = len(values)
        process.host.budget.step(len(pieces))
        for at in range(0, len(pieces), 3):
            process.write(unescape(pieces[at], "'\"?"))
            if at + 1 < len(pieces):
                process.write(_converted(pieces[at + 1], pieces[at + 2], values))
        if not values or len(values) == left:
            return


def _converted(size: str, letter: str, values: list[str]) -> str:
    if letter == "%" and not size:
        return "%"
    value = values.pop() if values else ""
    if letter in ("d", "i") and not re.match(r"[+-]?0\d", value) and "." not in size:
        return f"%{size}d" % number(value or "0")
    if letter in ("s", "b") and (not size or value.isascii()):
        return f"%{size}s" % (unescape(value) if letter == "b" else value)
    raise Unsupported(f"%{size}{letter} in printf is not implemented")


def test(process: Process) -> None:
    words = process.args
    if process.name != "test":
        if words[-1:] != ["]" * len(process.name)]:
            raise Unsupported(f"{process.name} is not closed")
        words = words[:-1]
    if process.name == "[[" or "==" in words:
        process.needs_bash("[[ or ==")
    process.status = int(not _holds(process, words))


def _holds(process: Process, words: list[str]) -> bool:
    is_double = process.name == "[["
    for joint, combine in (("||", any), ("&&", all)) if is_double else (("-o", any), ("-a", all)):
        if joint in words[1:-1]:
            at = words.index(joint, 1)
            return combine(_holds(process, side) for side in (words[:at], words[at + 1 :]))
    match words:
        case [] | [_]:
            return any(words)
        case [left, "=" | "==" | "!=" as how, right]:
            if not is_double or not re.search(r"[*?[\\]", right):
                return (left == right) != (how == "!=")
        case [left, "-eq" | "-ne" | "-lt" | "-le" | "-gt" | "-ge" as how, right]:
            return bool(getattr(operator, how[1:])(number(left.strip()), number(right.strip())))
        case ["!", *rest]:
            return not _holds(process, rest)
        case ["-z" | "-n" as how, text]:
            return bool(text) == (how == "-n")
        case ["-e" | "-f" | "-d" | "-s" as how, path]:
            return _file_test(process, how, path)
    raise Unsupported(f"the test {' '.join(words)[:40]} is not implemented")


def _file_test(process: Process, how: str, path: str) -> bool:
    kind = process.kind(path, is_needed=False) if path else "absent"
    if kind == "unseen" or (kind == "present" and how != "-e" and not has_suffix(path)):
        raise NotKnown(process.key(path), "path")
    if how == "-s" and kind == "file":
        return bool(process.read(path))
    return {"-f": kind == "file", "-d": kind == "folder"}.get(how, kind != "absent")


def export(process: Process) -> None:
    session = process.host.session
    for word in process.args or [""]:
        name, equals, value = word.partition("=")
        check_variable(name)
        session.variables |= {name: value} if equals else {}
        session.exported |= {name}


def check_variable(name: str) -> None:
    """Refuse a variable that would change how commands are found or expanded."""
    if not _NAME.fullmatch(name) or name in ("PATH", "PWD", "CDPATH", "GLOBIGNORE", "BASH_ENV"):
        raise Unsupported(f"setting {name[:40] or 'no variable'} is not implemented")


def set_options(process: Process) -> None:
    text = " ".join(process.args)
    if not re.fullmatch(r"(?:-(?:[eu]+|[eu]*o pipefail)(?: |$))+", text):
        raise Unsupported(f"set {text[:40]} is not implemented")
    if "pipefail" in text:
        process.needs_bash("pipefail")
    chosen = {"e"} if "e" in text.replace("pipefail", "") else set()
    process.host.session.options |= chosen | ({"pipefail"} if "pipefail" in text else set())


def read(process: Process) -> None:
    options = options_of(process, "r")
    separators = (process.host.session.variables | process.variables).get("IFS")
    line, newline, rest = process.read_stdin().partition("\n")
    assert process.stdin
    process.stdin.chunks = [rest]
    if separators or not options.operands or ("\\" in line and "r" not in options):
        raise Unsupported("this use of read is not implemented")
    for at, name in enumerate(options.operands, 1):
        check_variable(name)
        value, line = (line, "") if separators == "" else (line.strip(" \t"), "")
        if at < len(options.operands) and separators is None:
            value, line = [*re.split(r"[ \t]+", value, maxsplit=1), ""][:2]
        process.host.session.variables[name] = value
    if process.doubt:
        process.host.depend_on(process.doubt)
    process.status = int(not newline)


def xargs_options(args: list[str]) -> Options:
    spec = "0|null r|no-run-if-empty I= n|max-args="
    return read_options("xargs", args, spec, in_order=True)


def xargs(process: Process) -> None:
    options = xargs_options(process.args)
    words, text, mark = options.operands or ["echo"], process.read_stdin(), options.get("I")
    if "0" in options:
        items = text.removesuffix("\0").split("\0") if text else []
    elif re.search(r"['\"\\]", text):
        raise Unsupported("quotes in the input of xargs are not implemented")
    elif mark:
        items = [line.lstrip(" \t") for line in lines_of(text) if line.strip(" \t")]
    else:
        items = re.findall(r"[^ \t\n]+", text)
    size = number(options.get("n", "5000"))
    if size < 1 or (mark and "n" in options) or len(items) > 5000:
        raise Unsupported("this use of xargs is not implemented")
    if mark:
        process.host.budget.produce(len(text) * "".join(words).count(mark))
        runs = [[word.replace(mark, item) for word in words] for item in items]
    else:
        runs = [words + items[at : at + size] for at in range(0, len(items), size)]
        runs = runs or ([] if "r" in options else [words])
    if not items:
        process.needs_gnu()
    for command in runs:
        if process.host.spawn(replace(process, stdin=Stream()), command):
            process.status = 123


def wrapped_command(name: str, args: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the variables that `env` or `timeout` sets, and the command that it runs."""
    count = next((at for at, word in enumerate(args) if "=" not in word), len(args))
    if name == "timeout":
        count = 1 if args and re.fullmatch(r"[0-9]+[sm]?", args[0]) else len(args)
    if count == len(args) or args[0].startswith("-") or args[count].startswith("-"):
        raise Unsupported(f"this use of {name} is not implemented")
    pairs = (word.partition("=") for word in args[:count] if name == "env")
    return {variable: value for variable, _, value in pairs}, args[count:]


def wrapper(process: Process) -> None:
    variables, words = wrapped_command(process.name, process.args)
    for name in variables:
        check_variable(name)
    process.variables |= variables
    process.status = process.host.spawn(process, words)


def script_of(words: list[str]) -> str | None:
    """Return the script of a command like `bash -lc SCRIPT`."""
    is_shell = len(words) == 3 and re.fullmatch(r"(/usr)?(/bin/)?(ba)?sh", words[0])
    return words[2] if is_shell and words[1] in ("-c", "-lc") else None


def shell(process: Process) -> None:
    words = [process.name, *process.args]
    if (source := script_of(words)) is None:
        raise Unsupported(f"{shlex.join(words)[:40]} is not implemented")
    outer = process.host.session
    variables = {n: v for n, v in outer.variables.items() if n in outer.exported}
    variables |= process.variables
    session = Session(outer.cwd, variables, frozenset(variables), is_bash=process.name == "bash")
    process.status = process.host.run_text(process, source, session)
