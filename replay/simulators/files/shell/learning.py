"""Recognises a shell tool by its recorded calls, and finds its settings."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from afterrun.model.transcript import ToolCall
from afterrun.model.values import as_text
from afterrun.replay.simulators.files.shell.parsing import parse
from afterrun.replay.simulators.files.shell.process import sorts_alike
from afterrun.replay.simulators.files.shell.programs import PROGRAMS, program_name, words_of
from afterrun.replay.simulators.files.shell.programs.runners import runner_of
from afterrun.replay.simulators.files.shell.replies import Reply, learn_wording, read_reply
from afterrun.replay.simulators.files.shell.script import Unsupported, commands_in
from afterrun.replay.simulators.files.shell.settings import ShellSettings
from afterrun.replay.simulators.files.shell.tool import source_of
from afterrun.replay.simulators.files.texts import lines_of

_OTHER_PROGRAMS = "cd export git python python3 pytest pip uv npm npx node make cargo go tree which"
_COMMAND = re.compile(
    rf"\s*(?:\w+=\S* +)*(?:/usr)?(?:/bin/)?"
    rf"({'|'.join(map(re.escape, [*PROGRAMS, *_OTHER_PROGRAMS.split()]))})(?:\s|$)"
    r"|\s*(?:for \w+ in |if \[|\./\w)"
)
_SHELL_SYNTAX = re.compile(
    r" --?[a-zA-Z]|[|>]|&&| [\w.*-]*/|\w\.[a-z]{1,4}\b| \.$|^(?:ls|pwd|pytest)$|^git [a-z]+$"
)
_COMMAND_NAME = re.compile(r"(?i)cmd|command|script|argv|shell|bash")
_CWD_NAME = re.compile(r"(?i)cwd|(work(ing)?_?|exec_?)?(dir(ectory)?|folder)(_?path)?")
_IGNORED_NAME = re.compile(
    r"(?i).*time_?(out|limit).*|description|explanation|justification|reason|thought|purpose"
)
_PERSISTS = re.compile(r"(?i)(?<!not )(?<!non-)\bpersist(ent|s)\b")
_STARTS_AFRESH = re.compile(r"(?i)not persist|non-persistent|stateless|(new|fresh) (sub)?shell")

_Run = list[tuple[str, ToolCall, Reply]]


def propose_shell(runs: list[list[ToolCall]], description: str = "") -> ShellSettings | None:
    """Return the settings of a tool whose calls, by conversation, are shell commands."""
    calls = [call for run in runs for call in run if call.named_arguments]
    names = Counter(name for call in calls for name in call.named_arguments)
    if not (settings := next(filter(None, (_with_command(n, calls) for n in names)), None)):
        return None
    others = [name for name in names if name != settings.command]
    settings.cwd = next((name for name in others if _CWD_NAME.fullmatch(name)), None)
    settings.ignores = [name for name in others if _IGNORED_NAME.fullmatch(name)]
    settings.ignores += ["timeout"] * ("timeout" not in others and "timeout" in description)
    unexplained = set(others) - {settings.cwd, *settings.ignores}
    if sum(any(map(call.named_arguments.get, unexplained)) for call in calls) * 2 > len(calls):
        return None  # such as a host or a container, of which each has its own files
    answered = [(s, call) for call in calls if call.answered and (s := _source(settings, call))]
    settings = ShellSettings.model_validate(settings.model_dump() | learn_wording(answered))
    read = [_read(settings, run) for run in runs]
    everything = [one for run in read for one in run]
    errors = "\n".join(reply.stderr for _, _, reply in everything)
    if re.search(r"\b(?:z|da)?sh: ", errors) is None:
        settings.bash = "bash" in f"{errors} {calls[0].name} {description}".lower()
    if any(_is_bsd(source, reply) for source, _, reply in everything):
        settings.system = "bsd"
    settings.sorts_by_bytes = _sorts_by_bytes(everything)
    seen = {lasts for run in read for lasts in _whether_cd_lasts(settings, run)}
    if len(seen) == 1:
        settings.keeps_cwd = seen.pop()
    elif not seen and (settings.cwd or _STARTS_AFRESH.search(description)):
        settings.keeps_cwd = False
    elif not seen and _PERSISTS.search(description):
        settings.keeps_cwd = True
    commands = (words for source, _, _ in everything for words in _commands(source))
    settings.read_only = sorted({runner for words in commands if (runner := runner_of(words))})
    return settings


def _with_command(name: str, calls: list[ToolCall]) -> ShellSettings | None:
    """Return settings for an argument, if most calls hold a shell command in it."""
    settings = ShellSettings(command=name)
    lists = [given for call in calls if isinstance(given := call.named_arguments.get(name), list)]
    if any(" " in as_text(given[0]) for given in lists if given):
        settings.lists = "commands"
    sources = [_source(settings, call) for call in calls]
    commands = [source for source in sources if _COMMAND.match(source)]
    is_named = _COMMAND_NAME.search(f"{name} {calls[0].name}")
    # A sentence may begin with "find" or "make" too.
    plain = [source for source in commands if _SHELL_SYNTAX.search(source.partition("\n")[0])]
    if not plain or 2 * len(commands if is_named else plain) < len(calls):
        return None
    programs = {source.split()[0] for source in plain}
    return settings if is_named or len(programs) > 1 else None


def _source(settings: ShellSettings, call: ToolCall) -> str:
    try:
        source = source_of(settings, call)[0]
    except Unsupported:
        return ""
    return source if source.strip() else ""


def _read(settings: ShellSettings, calls: list[ToolCall]) -> _Run:
    sourced = ((_source(settings, call), call) for call in calls if call.answered)
    return [(s, call, read_reply(settings, s, call)) for s, call in sourced if s]


def _commands(source: str) -> list[list[str]]:
    try:
        found = [words for command in commands_in(parse(source)) if (words := words_of(command))]
    except Unsupported:
        return []
    return [[program_name(words[0]), *words[1:]] for words in found]


def _is_bsd(source: str, reply: Reply) -> bool:
    if re.search(r"""\bsed -i (''|"") """, source) and not reply.has_failed:
        return True
    is_count = re.search(r"\bwc -l[^|;&]*$", source) and re.fullmatch(r" {4,}\d.*\n?", reply.stdout)
    is_mac = re.search(r"(?m)^/Users/|^ls: [^'\n]*: No such", reply.stdout[:200] + reply.stderr)
    return bool(is_count or is_mac)


def _sorts_by_bytes(calls: _Run) -> bool:
    """Return whether the listings that could tell were all sorted by bytes."""
    plain = re.compile(r"ls(?: -[1aA]+)?(?: [\w./]+)?|.*\| *sort")
    listings = [lines_of(reply.stdout) for source, _, reply in calls if plain.fullmatch(source)]
    telling = [lines for lines in listings if sorted(lines) != sorted(lines, key=str.lower)]
    telling = [lines for lines in telling if not sorts_alike(sorted(lines))]
    return bool(telling) and all(lines == sorted(lines) for lines in telling)


def _whether_cd_lasts(settings: ShellSettings, run: _Run) -> Iterator[bool]:
    """Yield what each call that follows a successful `cd` shows."""
    own = [one for one in run if not one[1].named_arguments.get(settings.cwd or "")]
    for (source, _, reply), (next_source, _, following) in pairwise(own):
        moved = re.match(r"cd ([\w./-]+) *(?:&&|$)", source)
        if not moved or "cd: " in reply.stderr or re.search(r"\s(cd|rm|mv) ", source):
            continue
        path, words = posixpath.normpath(moved[1]), [*_commands(next_source), []][0]
        if path.startswith(".") or not words:
            continue
        if words == ["pwd"]:
            yield following.stdout.partition("\n")[0].endswith(path)
        elif path.startswith("/"):
            continue
        elif words[0] in ("cd", "cat", "ls") and any(
            f"{word}/".startswith(f"{path}/") for word in words[1:]
        ):
            # The path from the first folder still works only if the shell is back there.
            if not following.stderr and not following.has_failed and following.stdout:
                yield False
            elif words[1:] == [moved[1]] and "cd: " in following.stderr and not reply.has_failed:
                yield True


def root_shown(settings: ShellSettings, calls: list[ToolCall]) -> str | None:
    """Return the absolute path of the folder that a conversation's commands start in."""
    earlier: list[str] = []
    for at, (source, call, reply) in enumerate(run := _read(settings, calls)):
        given = as_text(call.named_arguments.get(settings.cwd or "") or "")
        moved = re.match(r"cd (/[\w./-]+) *(?:&&|;|\n|$)", source)
        if given.startswith("/") or (moved and "cd: " not in reply.stderr):
            # Earlier commands may have started somewhere else, unless they met the same names.
            path = posixpath.normpath(moved[1] if moved else given)
            later = " ".join(s for s, _, _ in run[at:] if s.startswith(f"cd {path} "))
            is_same = _first_names(later) & _first_names(" ".join(earlier))
            return path if path != "/tmp" and (is_same or not earlier) else None
        first = reply.stdout.partition("\n")[0]
        if _commands(source)[:1] == [["pwd"]] and given in ("", ".") and first.startswith("/"):
            return first
        if "cd " in source and settings.keeps_cwd is not False:
            return None
        is_listing = re.fullmatch(r"ls(?: -\w+)*(?: \.)?|find \. .*", source)
        names = re.findall(r"(?m)\S+$", reply.stdout) if is_listing else []
        earlier += [source, *(f"{name}/ {name}" for name in names)]
    return None


def _first_names(text: str) -> set[str]:
    """Return the first part of each relative path in a text."""
    return set(re.findall(r"(?<!\S)(?:\./)?([\w-]*\.[A-Za-z]\w*(?!\S)|[\w-]+(?=/))", text))
