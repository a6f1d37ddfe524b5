"""The programs that are interpreted, and which commands are known to change no files."""

import re

from afterrun.replay.simulators.files.shell.parsing import parse
from afterrun.replay.simulators.files.shell.process import Program, read_options
from afterrun.replay.simulators.files.shell.programs import (
    awk,
    builtins,
    changing,
    diff,
    grep,
    listing,
    runners,
    sed,
    text,
)
from afterrun.replay.simulators.files.shell.script import (
    Command,
    Script,
    Simple,
    Unsupported,
    commands_in,
    literal,
)

VARYING = "\0"
"""Stands for a word that is only known when its command runs."""

BUILTINS: dict[str, Program] = {
    **dict.fromkeys(("exit", "break", "continue"), builtins.leave),
    "cd": builtins.cd,
    "export": builtins.export,
    "read": builtins.read,
    "set": builtins.set_options,
    "[[": builtins.test,
    ":": builtins.succeed,
}
"""The commands that only a shell can run."""

_READING: dict[str, Program] = {
    **dict.fromkeys(("true", "false"), builtins.succeed),
    **dict.fromkeys(("test", "["), builtins.test),
    **dict.fromkeys(("head", "tail"), text.head_or_tail),
    **dict.fromkeys(("grep", "egrep", "fgrep"), grep.grep),
    **dict.fromkeys(("diff", "cmp"), diff.diff),
    "basename": text.basename,
    "cat": text.cat,
    "cut": text.cut,
    "dirname": text.dirname,
    "echo": builtins.echo,
    "ls": listing.ls,
    "nl": text.nl,
    "printf": builtins.printf,
    "pwd": builtins.pwd,
    "realpath": text.realpath,
    "seq": text.seq,
    "sleep": builtins.sleep,
    "tac": text.tac,
    "tr": text.tr,
    "wc": text.wc,
}
PROGRAMS: dict[str, Program] = _READING | {
    **dict.fromkeys(("cp", "mv"), changing.copy_or_move),
    **dict.fromkeys(("env", "timeout"), builtins.wrapper),
    **dict.fromkeys(("bash", "sh"), builtins.shell),
    **dict.fromkeys(("source", "."), builtins.source),
    "awk": awk.awk,
    "find": listing.find,
    "mkdir": changing.mkdir,
    "rg": grep.grep,
    "rm": changing.rm,
    "rmdir": changing.rmdir,
    "sed": sed.sed,
    "sort": text.sort,
    "tee": changing.tee,
    "touch": changing.touch,
    "uniq": text.uniq,
    "xargs": builtins.xargs,
}

_NOT_INTERPRETED_READERS = re.compile(
    r"(?:which|type|command -v|whoami|id|uname|printenv|stat|du|df|ps|jq|readlink|od|hexdump"
    r"|strings|comm|paste|column|rev|md5sum|sha1sum|sha256sum|nproc|file(?!.* -\w*C)"
    r"|tree(?!.* -\w*[oR])|(?:python3? -m )?pip3? (?:list|show|freeze)|npm (?:ls|list)"
    r"|git (?:--no-pager )?(?:status|diff|log|show|blame|rev-parse|ls-files|grep(?!.* -O))"
    r"(?!.* --o(?:ut|pen)))(?: .*)?"
    r"|env|hostname|date(?: -u)?(?: \+.*)?|git (?:branch(?: -a| --show-current)?|remote(?: -v)?)"
    r"|(?:python3?|node|npm|pip3?|git|pytest|cargo|java|ruby|gcc|bash) --version",
    re.DOTALL,
)


def program_name(word: str) -> str:
    return re.sub(r"^(/usr)?/bin/", "", word)


def may_write(words: list[str], read_only: list[str]) -> bool:
    """Return whether a command may change files. `read_only` has commands that do not."""
    name, args = program_name(words[0]), words[1:]
    if name in _READING or name in BUILTINS or builtins.is_activation(words):
        return False
    for start in (one.split() for one in read_only):
        # An option may ask a test runner to write, as `--snapshot-update` does.
        is_bare = runners.runner_of(start) == " ".join(start)
        if start and words[: len(start)] == start and (not is_bare or runners.runner_of(words)):
            return False
    try:
        if (source := builtins.script_of(words)) is not None:
            return script_may_write(parse(source), read_only)
        if name in ("env", "timeout") and args:
            return may_write(builtins.wrapped_command(name, args)[1], read_only)
        if name == "xargs":
            command = builtins.xargs_options(args).operands or ["echo"]
            return may_write([*command, VARYING], read_only)
        if name == "find":
            runs = (args[at + 1 :] for at, word in enumerate(args[:-1]) if word == "-exec")
            is_acting = any(re.match("-(delete|execdir|ok|fprint|fls)", word) for word in args)
            return is_acting or any(may_write(_until_end(run), read_only) for run in runs)
        if name == "sed":
            return sed.sed_may_write(args)
        if name == "awk":
            program = "".join(read_options(name, args, "F= v=", in_order=True).operands[:1])
            return bool(re.search(r"\0|system|@|(?<!\|)\|(?!\|)|(?s:print.*>)", program))
        if name == "uniq":
            return len(read_options(name, args, "c d u i").operands) > 1
    except (Unsupported, RecursionError):
        return True
    if name in ("sort", "rg"):
        return any(re.match(r"-\w*o|--o|--co" if name == "sort" else "--pre", one) for one in args)
    return not _NOT_INTERPRETED_READERS.fullmatch(" ".join([name, *args]))


def _until_end(words: list[str]) -> list[str]:
    end = next((at for at, word in enumerate(words) if word in (";", "+")), len(words))
    return words[:end] or [VARYING]


def words_of(command: Command) -> list[str]:
    """Return a simple command's words before they are expanded."""
    words = command.words if isinstance(command, Simple) else []
    return [VARYING if (text := literal(word)) is None else text for word in words]


def script_may_write(script: Script, read_only: list[str]) -> bool:
    for command in commands_in(script):
        for redirect in command.redirects:
            harmless = ("1", "2") if redirect.operator == ">&" else ("/dev/null", "/dev/stderr")
            if ">" in redirect.operator and literal(redirect.target) not in harmless:
                return True
        if (words := words_of(command)) and may_write(words, read_only):
            return True
    return False
