"""Runs a parsed script over the file tree. Nothing here touches the host.

Output that rests on something unknown is passed on as a guess. A file that gets such output has
unknown text, and if a guess could decide whether or where a command writes, the run is given up.
"""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from afterrun.replay.simulators.files.shell.expansion import Expander
from afterrun.replay.simulators.files.shell.parsing import as_assignment, parse
from afterrun.replay.simulators.files.shell.process import (
    COMMAND_STEPS,
    Budget,
    Doubt,
    LimitReached,
    Process,
    Program,
    Session,
    Stream,
    key_of,
    not_bash,
)
from afterrun.replay.simulators.files.shell.programs import (
    BUILTINS,
    PROGRAMS,
    may_write,
    program_name,
    script_may_write,
)
from afterrun.replay.simulators.files.shell.programs.builtins import Leave, check_variable
from afterrun.replay.simulators.files.shell.script import (
    Command,
    For,
    Group,
    If,
    Pipeline,
    Redirect,
    Script,
    Simple,
    Unsupported,
    While,
    literal,
)
from afterrun.replay.simulators.files.shell.settings import ShellSettings
from afterrun.replay.simulators.files.tree import NotKnown, Tree

_MAX_NESTING = 40


class EffectUnknown(Exception):
    """The script may change files in a way that cannot be worked out."""

    def __init__(self, doubt: Doubt) -> None:
        self.doubt = doubt


@dataclass(frozen=True)
class Streams:
    stdin: Stream | None
    stdout: Stream
    stderr: Stream


@dataclass
class Printed:
    """What one pipeline printed for the agent."""

    pipeline: Pipeline
    commands: list[list[str]]
    """The expanded words of its commands. It is empty unless they tell where the text is from."""
    cwd: str
    text: str
    is_exact: bool
    hides_errors: bool


class Witness:
    """What a recording says about a run. This one is for a run that has none."""

    def before_pipeline(self, shell: "Interpreter") -> None:
        """Teach the tree what the pipeline that is about to run printed."""

    def before_program(self, process: Process, command: Command | None) -> None:
        """Teach the tree what a program's errors showed, and say whether it had none."""

    def is_known_to_succeed(self, pipeline: Pipeline) -> bool:
        return False


@dataclass
class Interpreter:
    """One run of a script."""

    tree: Tree
    settings: ShellSettings
    session: Session
    witness: Witness = field(default_factory=Witness)
    other_programs: Program | None = None
    """Runs a program that is not interpreted, or raises Unsupported."""

    def __post_init__(self) -> None:
        self.budget = Budget()
        self.both = Stream()
        """The two outputs in the order in which they were written."""
        self.stdout, self.stderr = Stream(copy_to=self.both), Stream(copy_to=self.both)
        self.status = 0
        self.status_doubt: Doubt | None = None
        self.gap: Doubt | None = None
        """The first reason why some output could not even be guessed."""
        self.guessed_course: Doubt | None = None
        """Why it is only a guess which commands ran, or with which words."""
        self.is_unordered = False
        """Whether the order of the words that were just expanded is unsure."""
        self.printed: dict[int, Printed] = {}
        """By the number of the pipeline, in the order in which they started."""
        self.pipelines = 0
        self._streams = Streams(None, self.stdout, self.stderr)
        self._expander = Expander(self)
        self._ahead: list[tuple[Script, int]] = []
        self._piped: list[list[str]] = []
        self._doubts = self._conditions = self._loops = self._substitutions = 0
        self._in_unordered_loop = False

    def run(self, script: Script, doubt: Doubt | None = None) -> None:
        """Run a whole script. `doubt` says why its working folder is a guess."""
        try:
            self._ahead = [(script, 0)]
            if doubt:
                self.depend_on(doubt)
            self._ahead = []
            self._until_exit(script)
        except (NotKnown, Unsupported, LimitReached, OSError, RecursionError) as error:
            cause = _as_doubt(error)
            if script_may_write(script, self.settings.read_only):
                raise EffectUnknown(cause) from None
            self.gap, self.guessed_course = self.gap or cause, cause

    # What programs and the expander ask for

    def depend_on(self, doubt: Doubt) -> None:
        """Note that what runs from here on rests on a guess."""
        if any(script_may_write(s[at:], self.settings.read_only) for s, at in self._ahead):
            raise EffectUnknown(doubt)
        self.guessed_course = self.guessed_course or doubt

    def use_status(self) -> None:
        if self.status_doubt:
            self.depend_on(self.status_doubt)

    def substitute(self, script: Script) -> str:
        output, was_unordered = Stream(), self.is_unordered
        session = self._copy_of_session()
        session.options -= {"e"} if session.is_bash else set()
        self.status, self._substitutions = self.status * bool(script), self._substitutions + 1
        with self._subshell(session, replace(self._streams, stdout=output)):
            self._until_exit(script)
        if output.doubt:
            self.depend_on(output.doubt)
        self.is_unordered = was_unordered or output.is_unordered or output.is_estimate
        return output.text

    def spawn(self, parent: Process, words: list[str]) -> int:
        if parent.doubt and may_write(words, self.settings.read_only):
            raise EffectUnknown(parent.doubt)
        child = replace(parent, name=program_name(words[0]), args=words[1:], status=0, doubt=None)
        if child.name in BUILTINS:
            raise Unsupported(f"{child.name} is no program")
        child.is_unordered, child.variables = False, dict(parent.variables)
        self._execute(child, None)
        parent.doubt = parent.doubt or child.doubt
        return child.status

    def run_text(self, parent: Process, source: str, session: Session) -> int:
        with self._subshell(session, Streams(parent.stdin, parent.stdout, parent.stderr)):
            self._until_exit(parse(source))
        parent.doubt = parent.doubt or self.status_doubt
        return self.status

    # Lists and pipelines

    def _until_exit(self, script: Script) -> None:
        try:
            self._script(script)
        except Leave as leave:
            if leave.status is not None:
                self.status, self.status_doubt = leave.status, None

    def _script(self, script: Script) -> None:
        if len(self._ahead) > _MAX_NESTING:
            raise LimitReached("it is nested too deeply")
        self._ahead.append((script, 0))
        try:
            for at, pipeline in enumerate(script):
                self._ahead[-1] = script, at
                if pipeline.after != ";":
                    self.use_status()
                    if bool(self.status) == (pipeline.after == "&&"):
                        continue
                is_tested = pipeline.is_negated or any(p.after != ";" for p in script[at + 1 :][:1])
                self._conditions += is_tested
                try:
                    self._pipeline(pipeline)
                finally:
                    self._conditions -= is_tested
                self._ahead[-1] = script, at + 1
                if not is_tested and self._stops_on_error(pipeline):
                    self.use_status()
                    if self.status:
                        raise Leave("exit", None)
        finally:
            self._ahead.pop()

    def _stops_on_error(self, pipeline: Pipeline) -> bool:
        last = pipeline.commands[-1]
        is_process = isinstance(last, Simple) or (isinstance(last, Group) and last.is_subshell)
        is_checked = is_process or len(pipeline.commands) > 1
        return "e" in self.session.options and not self._conditions and is_checked

    def _pipeline(self, pipeline: Pipeline) -> None:
        self.witness.before_pipeline(self)
        number, self.pipelines = self.pipelines, self.pipelines + 1
        outer, self._piped = self._piped, []
        cwd, doubts, printed = self.session.cwd, self._doubts, len(self.printed)
        start, streams = len(self.stdout.chunks), self._streams
        if len(pipeline.commands) == 1:
            self._command(pipeline.commands[0])
        else:
            self._connect(pipeline.commands)
        commands, self._piped = self._piped, outer
        self.status = int(not self.status) if pipeline.is_negated else self.status
        if self.status_doubt and self.witness.is_known_to_succeed(pipeline):
            self.status, self.status_doubt = 0, None
        text = "".join(self.stdout.chunks[start:])
        redirects = [one for command in pipeline.commands for one in command.redirects]
        is_plain = all(one.descriptor == 2 for one in redirects) and streams.stdin is None
        is_shown = streams.stdout is self.stdout and len(self.printed) == printed
        is_shown &= not any(one.descriptor == 1 for one in pipeline.commands[-1].redirects)
        if is_shown and (text or self._doubts > doubts):
            is_plain &= len(commands) == len(pipeline.commands)
            is_exact = self._doubts == doubts
            hides = bool(redirects) or streams.stderr is not self.stderr
            self.printed[number] = Printed(
                pipeline, commands * is_plain, cwd, text, is_exact, hides
            )

    def _connect(self, commands: list[Command]) -> None:
        stdin, status, doubt = self._streams.stdin, 0, None
        before = self.status, self.status_doubt
        for command in commands:
            stdout = self._streams.stdout if command is commands[-1] else Stream()
            self.status, self.status_doubt = before
            with self._subshell(
                self._copy_of_session(), Streams(stdin, stdout, self._streams.stderr)
            ):
                try:
                    self._command(command)
                except Leave as leave:
                    self.status = self.status if leave.status is None else leave.status
            stdin, status, doubt = stdout, self.status or status, doubt or self.status_doubt
        if "pipefail" in self.session.options:
            self.status, self.status_doubt = status, doubt

    def _copy_of_session(self) -> Session:
        return replace(self.session, variables=dict(self.session.variables))

    @contextmanager
    def _subshell(self, session: Session, streams: Streams) -> Iterator[None]:
        outer = self.session, self._streams, self._loops
        self.session, self._streams, self._loops = session, streams, 0
        try:
            yield
        finally:
            self.session, self._streams, self._loops = outer

    # Commands

    def _command(self, command: Command) -> None:
        self.budget.step(COMMAND_STEPS)
        self.is_unordered, outer = False, self._streams
        words = self._words(command) if isinstance(command, Simple) else []
        files: list[Stream] = []
        try:
            for redirect in command.redirects:
                if not self._redirect(redirect, command, files):
                    return
            if isinstance(command, Simple):
                self._simple(command, words)
            else:
                self._compound(command)
        finally:
            self._streams = outer
        for stream in files:
            self._flush(stream)

    def _words(self, command: Simple) -> list[str]:
        first = literal(command.words[0]) if command.words else None
        if first == "[[":
            return [self._expander.text(word) for word in command.words]
        words = []
        for word in command.words:
            if first == "export" and (pair := as_assignment(word)):
                words.append(f"{pair[0]}={self._expander.text(pair[1])}")
            else:
                words += self._expander.fields([word])
        return words

    def _simple(self, command: Simple, words: list[str]) -> None:
        variables, own = {}, self.session.variables
        self.session.variables = dict(own) if words and command.assignments else own
        substitutions = self._substitutions
        for name, value in command.assignments:
            check_variable(name)
            variables[name] = self.session.variables[name] = self._expander.text(value)
            if self.is_unordered and not words:
                self.depend_on(Unsupported(f"the order of the names in {name} is not known"))
        self.session.variables = own
        if not words:
            if self._substitutions == substitutions:
                self.status, self.status_doubt = 0, None
            return
        name, streams = program_name(words[0]), self._streams
        if name == "tee":
            self._refuse_race(words[1:])
        if name in ("break", "continue") and not self._loops:
            raise Unsupported(f"{name} is outside a loop")
        self._piped.append([name, *words[1:]])
        process = Process(self, name, words[1:], streams.stdin, streams.stdout, streams.stderr)
        process.variables, process.is_unordered = variables, self.is_unordered
        self._execute(process, command)
        self.status, self.status_doubt = process.status, process.doubt

    def _execute(self, process: Process, command: Command | None) -> None:
        self.budget.step(COMMAND_STEPS // 2)
        name, words = process.name, [process.name, *process.args]
        program = BUILTINS.get(name) or PROGRAMS.get(name) or self.other_programs
        try:
            self.witness.before_program(process, command)
            if program is None:
                raise not_interpreted(name)
            program(process)
            if process.doubt and name in ("find", "xargs"):
                self._give_up_if_writing(words, process.doubt)
        except (NotKnown, Unsupported, OSError) as error:
            process.doubt = _as_doubt(error)
            self._give_up_if_writing(words, process.doubt)
            self.gap = self.gap or process.doubt
            if name in BUILTINS and name != "[[":
                self.depend_on(process.doubt)
        self._doubts += bool(process.doubt or process.is_estimate or process.is_unordered)
        process.stdout.is_unordered |= process.is_unordered
        for stream in (process.stdout, process.stderr):
            stream.doubt = stream.doubt or process.doubt
            stream.is_estimate |= process.is_estimate and bool(stream.size)
            self._flush(stream)

    def _give_up_if_writing(self, words: list[str], doubt: Doubt) -> None:
        if may_write(words, self.settings.read_only):
            raise EffectUnknown(doubt) from None

    def _compound(self, command: Command) -> None:
        match command:
            case Group(is_subshell=True):
                with self._subshell(self._copy_of_session(), self._streams):
                    self._until_exit(command.body)
            case Group():
                self._script(command.body)
            case If():
                chosen = (body for test, body in command.branches if not test or self._holds(test))
                if body := next(chosen, None):
                    self._script(body)
                else:
                    self.status, self.status_doubt = 0, None
            case For():
                check_variable(command.name)
                values = self._expander.fields(command.words)
                self._loop(self._assigning(command.name, values), command.body, self.is_unordered)
            case While():
                rounds = iter(lambda: self._holds(command.condition) != command.is_until, False)
                stdin = self._streams.stdin
                self._loop(rounds, command.body, bool(stdin and stdin.is_unordered))

    def _assigning(self, name: str, values: list[str]) -> Iterator[bool]:
        for value in values:
            self.session.variables[name] = value
            yield True

    def _holds(self, condition: Script) -> bool:
        self._conditions += 1
        try:
            self._script(condition)
        finally:
            self._conditions -= 1
        self.use_status()
        return not self.status

    def _loop(self, rounds: Iterator[bool], body: Script, is_unordered: bool) -> None:
        outer = self._in_unordered_loop
        self._in_unordered_loop, self._loops = outer or is_unordered, self._loops + 1
        self._streams.stdout.is_unordered |= is_unordered
        last: tuple[int, Doubt | None] = 0, None
        for _ in rounds:
            try:
                self._script(body)
                last = self.status, self.status_doubt
            except Leave as leave:
                if leave.how == "exit":
                    raise
                last = self.status, self.status_doubt = 0, None
                if leave.how == "break":
                    break
        self.status, self.status_doubt = last
        self._in_unordered_loop, self._loops = outer, self._loops - 1

    # Redirects

    def _redirect(self, redirect: Redirect, command: Command, files: list[Stream]) -> bool:
        """Apply a redirect, or report that it failed and return False."""
        how, streams = redirect.operator, self._streams
        if how in ("<<<", "&>", "&>>") and not self.session.is_bash:
            self.depend_on(not_bash(how))
        if how.startswith("<<"):
            text = self._expander.text(redirect.target) + "\n" * (how == "<<<")
            self._streams = replace(streams, stdin=Stream([text], is_unordered=self.is_unordered))
            return True
        targets = self._expander.fields([redirect.target])
        if len(targets) != 1 or redirect.descriptor not in ((0,) if how == "<" else (1, 2)):
            raise Unsupported(f"this use of {how} is not implemented")
        own = {"1": streams.stdout, "2": streams.stderr}
        names = own if how == ">&" else {"/dev/null": Stream(), "/dev/stderr": own["2"]}
        if not (stream := names.get(targets[0])):
            opener = Process(self, "bash: line 1", [], None, streams.stdout, streams.stderr)
            self.witness.before_program(opener, command)
            try:
                stream = self._open(opener, targets[0], how)
            except OSError as error:
                opener.fail(f"{targets[0]}: {opener.reason(error)}")
                streams.stderr.is_estimate = True
                self.status, self.status_doubt = 1, None
                return False
            files += [stream] * (how != "<")
        if how == "<":
            self._streams = replace(streams, stdin=stream)
        else:
            stdout = stream if redirect.descriptor == 1 else streams.stdout
            stderr = stream if redirect.descriptor == 2 or how[0] == "&" else streams.stderr
            self._streams = Streams(streams.stdin, stdout, stderr)
        return True

    def _open(self, opener: Process, path: str, how: str) -> Stream:
        key = key_of(self, path)
        if how == ">&" or path.endswith("/") or (how == "<" and opener.kind(path) == "folder"):
            raise Unsupported(f"{how} {path[:40]} is not implemented")
        if how == "<":
            try:
                return Stream([opener.read(f"./{path}" if path == "-" else path)], file=key)
            except NotKnown as doubt:
                self.gap = self.gap or doubt
                return Stream(doubt=doubt)
        self._refuse_race([path])
        opener.kind(f"{posixpath.dirname(path) or '.'}/")
        is_append = how.endswith(">>")
        (self.tree.append if is_append else self.tree.write)(key, "")
        return Stream(file=key, is_unordered=is_append and self._in_unordered_loop)

    def _refuse_race(self, paths: list[str]) -> None:
        named = {posixpath.normpath(word) for words in self._piped for word in words[1:]}
        if any(posixpath.normpath(path) in named for path in paths if path[:1] != "-"):
            raise Unsupported("one pipeline both reads and writes a file")

    def _flush(self, stream: Stream) -> None:
        if stream.file is None:
            return
        if text := stream.take():
            self.budget.produce(0, len(self.tree.node(stream.file).text or ""))
            self.tree.append(stream.file, text)
        if stream.doubt or stream.is_estimate or (stream.is_unordered and stream.size):
            self.tree.forget(stream.file)


def not_interpreted(name: str) -> Unsupported:
    return Unsupported(f"the program {re.sub(r'[^ -~]', '?', name[:40])} is not interpreted")


def _as_doubt(error: BaseException) -> Doubt:
    if isinstance(error, NotKnown | Unsupported):
        return error
    if isinstance(error, TimeoutError):
        return Unsupported("its pattern takes too long to match")
    return Unsupported("it is nested too deeply" if isinstance(error, RecursionError) else error)
