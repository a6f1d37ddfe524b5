"""One shell tool: turns its calls into scripts, and their runs into answers."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from afterrun.model.transcript import ToolCall
from afterrun.model.values import as_text
from afterrun.replay.simulators.files.shell.interpreter import EffectUnknown, Interpreter, Witness
from afterrun.replay.simulators.files.shell.observing import observe
from afterrun.replay.simulators.files.shell.parsing import parse
from afterrun.replay.simulators.files.shell.process import Doubt, Session
from afterrun.replay.simulators.files.shell.programs import script_may_write, words_of
from afterrun.replay.simulators.files.shell.programs.builtins import script_of
from afterrun.replay.simulators.files.shell.programs.runners import is_script
from afterrun.replay.simulators.files.shell.replies import read_reply, write_reply
from afterrun.replay.simulators.files.shell.sandbox_runs import SandboxRuns
from afterrun.replay.simulators.files.shell.script import Script, Unsupported, commands_in
from afterrun.replay.simulators.files.shell.settings import ShellSettings
from afterrun.replay.simulators.files.tree import UNKNOWN_FOLDER, NotKnown, Tree
from afterrun.replay.simulators.protocol import Answer
from afterrun.replay.simulators.records.gaps import Gap, unrecorded

_MAY_WRITE = re.compile(
    r"""(?i)write|dump\(|save|to_csv|['"][wax][bt+]?['"]|\b(?:os|fs)\b|shutil|pathlib|fileinput"""
    r"|sqlite|subprocess|child_process|argv|argparse"
)


def source_of(settings: ShellSettings, call: ToolCall) -> tuple[str, bool]:
    """Return a call's script, and whether the call itself asks for bash."""
    given = call.named_arguments.get(settings.command)
    if isinstance(given, str):
        return given, False
    if not isinstance(given, list) or not given or not all(isinstance(w, str) for w in given):
        raise Unsupported(f"its argument {settings.command} holds no command")
    if settings.lists == "commands":
        return ";".join(given), False
    source = script_of(given)
    return (shlex.join(given), False) if source is None else (source, given[0].endswith("bash"))


class Shell:
    """Answers and observes the calls of one shell tool. All its state is in the tree.

    With `may_run`, tests and scripts are run for real in the sandbox.
    """

    def __init__(self, settings: ShellSettings, may_run: bool = False) -> None:
        self._settings, self._may_run = settings, may_run

    def may_write(self, call: ToolCall) -> bool:
        """Return whether a call may change files, or the folder in which later calls run."""
        try:
            script = self._script(call)
        except Unsupported:
            return True
        moves = self._settings.keeps_cwd is not False and _changes_folder(script)
        return moves or script_may_write(script, self._settings.read_only)

    def call(self, tree: Tree, call: ToolCall) -> Answer:
        """Answer a call and apply its effect, or raise Gap or NotKnown."""
        with self._giving_up(tree, call) as lost:
            shell = self._run(tree, call, Witness(), is_final=True)
        if lost or shell.gap:
            raise _gap(call, lost[0] if lost else shell.gap, bool(lost))
        streams = {"stdout": shell.stdout, "stderr": shell.stderr, "output": shell.both}
        texts = {name: stream.text for name, stream in streams.items()}
        source = source_of(self._settings, call)[0]
        result, estimated = write_reply(self._settings, source, texts, shell.status)
        is_unordered = shell.stdout.is_unordered and bool(texts["stdout"])
        if is_unordered or shell.guessed_course or shell.status_doubt:
            estimated = [""]
        if any(stream.doubt or stream.is_estimate for stream in streams.values()):
            estimated = [""]
        if shell.status and self._settings.raises:
            return Answer(error=as_text(result), estimated=estimated, refused=True)
        return Answer(result, estimated=estimated, refused=bool(shell.status))

    def observe(self, tree: Tree, call: ToolCall) -> None:
        """Teach the tree what a recorded call showed, and apply its writes."""
        with self._giving_up(tree, call):
            script = self._script(call)
            if not call.answered:
                if script_may_write(script, self._settings.read_only):
                    raise Unsupported("its result was not recorded")
                return
            # A program is run again only to see what it changes.
            may_run = script_may_write(script, self._settings.read_only)

            def run(tree: Tree, witness: Witness, is_final: bool) -> Interpreter:
                return self._run(tree, call, witness, is_final and may_run)

            reply = read_reply(self._settings, source_of(self._settings, call)[0], call)
            observe(script, self._settings, reply, tree, run)

    def presuming_no_writes(self, tree: Tree, call: ToolCall) -> "Shell":
        """Return a shell that takes a call's scripts to only read, if their own code suggests so.

        It serves to recover a seed, which would otherwise lose all that later calls showed.
        """
        try:
            commands = map(words_of, commands_in(self._script(call)))
            scripts = [words for words in commands if is_script(words)]
            files = [word for words in scripts for word in words if word.endswith((".py", "js"))]
            code = [source_of(self._settings, call)[0], *(tree.read(tree.key(f)) for f in files)]
        except (Unsupported, NotKnown, OSError):
            return self
        if _MAY_WRITE.search("\n".join(code)):
            return self
        read_only = [*self._settings.read_only, *(" ".join(words[:2]) for words in scripts)]
        return Shell(self._settings.model_copy(update={"read_only": read_only}))

    def _script(self, call: ToolCall) -> Script:
        known = {self._settings.command, self._settings.cwd, *self._settings.ignores}
        for name, value in call.named_arguments.items():
            if name not in known and value not in (None, False, "", [], {}):
                raise Unsupported(f"the tool's settings do not cover the argument {name}")
        return parse(source_of(self._settings, call)[0])

    def _run(self, tree: Tree, call: ToolCall, witness: Witness, is_final: bool) -> Interpreter:
        settings, script = self._settings, self._script(call)
        is_bash = settings.bash or source_of(settings, call)[1]
        others = SandboxRuns() if self._may_run and is_final else None
        shell = Interpreter(tree, settings, Session(is_bash=is_bash), witness, others)
        given = call.named_arguments.get(settings.cwd or "")
        first = words_of(script[0].commands[0]) if script else []
        doubt: Doubt | None = None
        if given:
            try:
                shell.session.cwd = tree.key(as_text(given), "")
                if tree.node(shell.session.cwd).kind in ("absent", "file"):
                    raise Unsupported(f"its working folder {given} is not there")
            except (NotKnown, OSError, Unsupported) as problem:
                shell.gap = doubt = (
                    problem if isinstance(problem, NotKnown) else Unsupported(problem)
                )
        elif settings.keeps_cwd and tree.cwd != UNKNOWN_FOLDER:
            shell.session.cwd = tree.cwd
        elif (
            tree.cwd and settings.keeps_cwd is not False and not " ".join(first).startswith("cd /")
        ):
            doubt = Unsupported(
                "the folder that an earlier command moved to is not known"
                if settings.keeps_cwd
                else "it is not known whether `cd` lasts: set `keeps_cwd` in the tool's settings"
            )
        shell.run(script, doubt)
        if settings.keeps_cwd is not False and not given and not doubt:
            is_unsure = shell.guessed_course and _changes_folder(script)
            tree.cwd = UNKNOWN_FOLDER if is_unsure else shell.session.cwd
        return shell

    @contextmanager
    def _giving_up(self, tree: Tree, call: ToolCall) -> Iterator[list[Doubt]]:
        """Make the outcome unknown if the block cannot follow the call. The list gets the cause."""
        causes: list[Doubt] = []
        try:
            yield causes
        except (EffectUnknown, Unsupported) as problem:
            causes.append(problem.doubt if isinstance(problem, EffectUnknown) else problem)
            tree.lose_track(f"a call of {call.name} has an unknown effect, since {causes[0]}")
            command = as_text(call.named_arguments.get(self._settings.command))
            if self._settings.keeps_cwd is not False and "cd " in command:
                tree.cwd = UNKNOWN_FOLDER


def _changes_folder(script: Script) -> bool:
    return any(words_of(command)[:1] == ["cd"] for command in commands_in(script))


def _gap(call: ToolCall, doubt: Doubt | None, may_have_written: bool) -> NotKnown | Gap:
    if isinstance(doubt, NotKnown):
        return doubt
    is_program = may_have_written and str(doubt).startswith(("the program", "its program"))
    hint = ". If it changes no files, add it to `read_only` in the tool's settings"
    return unrecorded(call, f"{doubt}{hint if is_program else ''}")
