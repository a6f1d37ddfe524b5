"""Applies a command that really ran: learns from its result, and then interprets it.

A first run on a copy of the tree shows which part of the output each pipeline printed. The second
run teaches the tree each part just before its pipeline, so that writes in between do not mislead.
"""

import re
from collections.abc import Callable
from contextlib import suppress

from afterrun.model.values import as_text
from afterrun.replay.simulators.files.shell.interpreter import (
    EffectUnknown,
    Interpreter,
    Printed,
    Witness,
)
from afterrun.replay.simulators.files.shell.lessons import teach
from afterrun.replay.simulators.files.shell.process import Process, Stream
from afterrun.replay.simulators.files.shell.programs import script_may_write, words_of
from afterrun.replay.simulators.files.shell.replies import ERROR_LINE, Reply, shows_errors
from afterrun.replay.simulators.files.shell.script import Command, Pipeline, Script, Unsupported
from afterrun.replay.simulators.files.shell.settings import ShellSettings
from afterrun.replay.simulators.files.tree import NotKnown, Tree

_MISSING = re.compile(
    r"(?m)\b(\w+): (?:cannot (?:access|stat|remove|open) |can't read )?['‘]?([^\n'’:]+)['’]?"  # noqa: RUF001
    r"(?: for reading)?: No such file or directory|\b(cd): can't cd to (.+)"
)
_TESTS = [[name] for name in ("test", "[", "[[", "grep", "egrep", "fgrep", "rg", "cmp", "diff")]

Run = Callable[[Tree, Witness, bool], Interpreter]
"""Runs the script on a tree. The flag says whether this is the run that counts."""


class _Recorded(Witness):
    def __init__(self, script: Script, settings: ShellSettings, reply: Reply) -> None:
        self._reply = reply
        self._shows_errors = shows_errors(settings) or (bool(reply.stderr) and not reply.has_failed)
        self._last_chain = [] if reply.has_failed else _last_chain(script)
        self._shows_status = reply.code == 0 or "{code}" in as_text(settings.failed)
        self.lessons: dict[int, tuple[Printed, str]] = {}

    def before_pipeline(self, shell: Interpreter) -> None:
        printed, text = self.lessons.get(shell.pipelines, (None, ""))
        if printed is None or not printed.commands or printed.cwd != shell.session.cwd:
            return
        (name, *args), *filters = printed.commands
        process = Process(shell, name, args, None, Stream(), Stream())
        process.succeeded = not self._reply.has_failed and not self._reply.stderr
        # An empty output may also come from a failure whose message was not shown.
        is_heard = self._shows_errors and not printed.hides_errors
        is_sure = self._shows_status and not filters and printed.pipeline in self._last_chain
        process.succeeded &= bool(text) or is_heard or is_sure
        with suppress(Unsupported, NotKnown, OSError):
            if self._reply.parsed is None:
                teach(process, filters, text)
            elif name == "cat" and len(args) == len(self.lessons) == 1 and not filters:
                shell.tree.learn_json(process.key(args[0]), self._reply.parsed)

    def before_program(self, process: Process, command: Command | None) -> None:
        if process.host.guessed_course:
            return
        for found in _MISSING.finditer(self._reply.stderr):
            name, path = found[1] or found[3], found[2] or found[4]
            is_own = name == process.name and path in process.args and name != "tee"
            if is_own and process.tree.node(process.key(path)).kind == "unseen":
                process.tree.learn_kind(process.key(path), "absent")
        if command is None:
            return
        is_last = any(command is pipeline.commands[-1] for pipeline in self._last_chain)
        is_silenced = any(re.match(r"-\w*[sq]|--(no-mes|sil|qui)", one) for one in process.args)
        is_heard = process.stderr is process.host.stderr and not is_silenced
        is_blamed = any(
            f"{process.name}: " in line or "sh: " in line or not ERROR_LINE.match(line)
            for line in self._reply.stderr.splitlines()
        )
        # After a failure it is not known which commands ran at all.
        is_clean = is_heard and self._shows_errors and not self._reply.has_failed and not is_blamed
        process.succeeded = is_last or is_clean

    def is_known_to_succeed(self, pipeline: Pipeline) -> bool:
        # A status that the tool does not show is no evidence for what a silent test found.
        is_test = any(words_of(one)[:1] in _TESTS for one in pipeline.commands)
        return pipeline in self._last_chain and (self._shows_status or not is_test)


def _last_chain(script: Script) -> list[Pipeline]:
    """Return the pipelines that succeeded if the script did."""
    chain = []
    for pipeline in reversed(script):
        if pipeline.after == "||" or pipeline.is_negated:
            break
        chain.append(pipeline)
        if pipeline.after == ";":
            break
    return chain[::-1]


def observe(
    script: Script, settings: ShellSettings, reply: Reply, tree: Tree, run: Run
) -> Interpreter:
    """Apply a recorded run. Raise EffectUnknown if it may have gone otherwise than interpreted."""
    witness = _Recorded(script, settings, reply)
    is_refused = reply.has_failed and not reply.stderr and not reply.code
    with suppress(EffectUnknown):
        first = run(tree.snapshot(), witness, False)
        is_clear = not (first.guessed_course or reply.is_cut or is_refused)
        if is_clear and _explains_errors(first, reply):
            witness.lessons = _lessons(first.printed, reply.stdout, settings.trims)
    shell = run(tree, witness, True)
    if script_may_write(script, settings.read_only) and not _agrees(shell, reply):
        raise EffectUnknown(Unsupported("its recorded result is not the one that was expected"))
    return shell


def _explains_errors(shell: Interpreter, reply: Reply) -> bool:
    """A line that looks like an error and was not expected may also be a line of a file."""
    expected = shell.stderr.text.count("\n") + len(ERROR_LINE.findall(shell.stdout.text))
    return len(ERROR_LINE.findall(reply.stderr)) <= expected


def _agrees(shell: Interpreter, reply: Reply) -> bool:
    """Return whether a recording shows the same failures and output as the interpreted run."""
    if not _explains_errors(shell, reply):
        return False
    is_status_shown = reply.code is not None or reply.has_failed
    if is_status_shown and not shell.status_doubt and reply.has_failed != bool(shell.status):
        return reply.code is None and bool(shell.stderr.text)
    is_exact = all(one.is_exact for one in shell.printed.values()) and not shell.guessed_course
    if not is_exact or reply.is_cut or reply.parsed is not None:
        return reply.code is not None or not reply.has_failed or bool(reply.stderr)
    is_left_out = bool(shell.status) and not reply.stdout
    return is_left_out or shell.stdout.text.split() == reply.stdout.split()


def _lessons(printed: dict[int, Printed], text: str, trims: bool) -> dict[int, tuple[Printed, str]]:
    """Return the part of the output for each pipeline of which it may show something new."""
    if len(printed) == 1:
        [(number, one)] = printed.items()
        is_same = one.text.strip() == text.strip() if trims else one.text == text
        return {} if one.is_exact and is_same else {number: (one, text)}
    known, open_ones = [""], []
    for number, one in printed.items():
        if one.is_exact:
            known[-1] += one.text
        else:
            known.append("")
            open_ones.append(number)
    if not text.startswith(known[0]) or not text[len(known[0]) :].endswith(known[-1]):
        return {}
    rest, lessons = text[len(known[0]) : len(text) - len(known[-1])], {}
    for number, after in zip(open_ones, [*known[1:-1], None], strict=False):
        if after is not None and (not after or rest.count(after) != known[1:-1].count(after)):
            return {}
        part, _, following = rest.partition(after) if after else (rest, "", "")
        lessons[number] = printed[number], part
        known, rest = [known[0], *known[2:]], following
    return lessons
