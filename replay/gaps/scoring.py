"""Tests a written simulator against recorded conversations, in the sandbox.

`score_in_sandbox` starts this module as a program, which reads its job on standard input and prints
a `Score`.
"""

import sys
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from afterrun.errors import AfterrunError, Unknown
from afterrun.model import naming
from afterrun.model.outcome import Outcome
from afterrun.model.tool_status import is_accepted
from afterrun.model.transcript import ToolCall
from afterrun.model.values import quoted
from afterrun.project.settings import Config, Project
from afterrun.project.user_code import load_module
from afterrun.replay.sandbox.mechanisms import find_mechanisms
from afterrun.replay.sandbox.policy import Policy
from afterrun.replay.sandbox.process import Launcher
from afterrun.replay.simulators.custom import CustomSimulator
from afterrun.replay.simulators.protocol import Answer, Call, CallContext, Simulator
from afterrun.replay.simulators.records.simulator import differences, fidelity

_NO_RUNNER = "http://127.0.0.1:1"
_MAX_MISSES = 10
MAX_CALLS = 40
"""How many calls of a conversation are tested. Each is predicted from all before it."""


@dataclass
class Example:
    """The calls that one conversation made to the simulator's tools."""

    calls: list[ToolCall]
    context: CallContext


@dataclass
class Job:
    source: str
    class_name: str
    examples: list[Example]


@dataclass
class Score:
    """How a simulator did. It predicts a call if it answers from the earlier calls alone."""

    calls: int = 0
    answered: int = 0
    """The calls that it got right, with a seed from their whole conversation, as a task has."""
    predicted: int = 0
    wrong: int = 0
    misses: list[str] = field(default_factory=list)
    """The first few wrong answers and other faults, in words."""
    gaps: list[str] = field(default_factory=list)
    tables: set[str] = field(default_factory=set)

    def miss(self, text: str) -> None:
        self.wrong += 1
        if len(self.misses) < _MAX_MISSES and text not in self.misses:
            self.misses.append(text)


_JOB, _SCORE = TypeAdapter(Job), TypeAdapter(Score)


def score_in_sandbox(project: Project, job: Job) -> Score:
    """Return the score of a job, which runs with no network and none of the user's exceptions."""
    if problem := find_mechanisms().problem:
        raise AfterrunError(
            f"written code is tested only in the sandbox, which cannot be enforced here, since "
            f"{problem}. Run this on another machine."
        )
    timeout = project.config().timeout
    launcher = Launcher(Policy(project, Config(), is_sealed=True), timeout)
    command = [sys.executable, "-P", "-m", __spec__.name]
    with launcher.start(command, _NO_RUNNER, stdin=_JOB.dump_json(job).decode()) as process:
        result = launcher.finish(process)
    try:
        return _SCORE.validate_json(result.stdout)
    except ValidationError:
        cause = result.refusal.reason if result.refusal else result.last_error_line
        cause = f"it ran for over {timeout:g} s" if result.status is None else cause
        return Score(wrong=1, misses=[f"the test did not finish: {cause}"])


def _score(make: Callable[[], Simulator], examples: list[Example]) -> Score:
    score, changed = Score(), set[str]()
    for example in examples:
        changed |= _test_whole(make, example, score)
        _test_predictions(make, example, score)
    accepted = {call.name for one in examples for call in one.calls if is_accepted(call)}
    for tool in sorted(accepted - changed):
        if naming.suggests_definite_action(tool):
            score.miss(f"{tool} never changes a table, so graders would not see what it does")
    return score


def _test_whole(make: Callable[[], Simulator], example: Example, score: Score) -> set[str]:
    """Play a conversation as a trial and as live grading would. Return the tools that wrote."""
    calls, is_on_track = example.calls, True
    with _started(make, calls, example) as trial, _started(make, calls, example) as live:
        for step, real in enumerate(calls):
            answer = trial.call(Call(real.name, real.arguments, step=step))
            live.observe(Call.of(real, step))
            score.calls += 1
            if is_on_track:
                score.answered += _judge(answer, example, step, score)
            if answer.source == "gap" and is_on_track and len(score.gaps) < _MAX_MISSES:
                score.gaps.append(answer.error or "")
            is_on_track &= not differences(answer, real) or answer.source == "gap"
        if trial.outcome().same_as(live.outcome()) is False:
            score.miss(f"call() and observe() leave different tables after {_told(calls)}")
        writers = _steps_that_wrote(outcome := live.outcome())
        score.tables |= {*outcome._seed, *(table for table, _ in outcome._effects)}
    return {call.name for step, call in enumerate(calls) if writers is None or step in writers}


def _test_predictions(make: Callable[[], Simulator], example: Example, score: Score) -> None:
    """Ask for each call with a seed from the earlier calls only, which cannot hold its result."""
    for step, real in enumerate(example.calls):
        earlier, asked = example.calls[:step], Call(real.name, real.arguments, step=step)
        with _started(make, earlier, example) as simulator:
            for at, call in enumerate(earlier):
                simulator.observe(Call.of(call, at))
            writers = _steps_that_wrote(simulator.outcome())
            answer = simulator.call(asked)
        score.predicted += _judge(answer, example, step, score)
        if writers is None or answer.source == "gap":
            continue
        # State that is kept outside the tables would make a real change look like none.
        with _started(make, earlier, example) as simulator:
            for at in sorted(writers):
                simulator.observe(Call.of(earlier[at], at))
            other = simulator.call(asked)
        if (other.result, other.error) != (answer.result, answer.error):
            score.miss(
                f"the answer to {_told([real])} depends on an earlier call that changed no table. "
                "Keep all state in TrackedTables"
            )


def _started(
    make: Callable[[], Simulator], calls: list[ToolCall], example: Example
) -> closing[Simulator]:
    with closing(make()) as reader:
        seed = reader.recover_seed([], calls, example.context)
    simulator = make()
    simulator.start(seed, example.context)
    return closing(simulator)


def _steps_that_wrote(outcome: Outcome) -> set[int] | None:
    try:
        return {write.step or 0 for write in outcome.writes}
    except Unknown:
        return None


def _judge(answer: Answer, example: Example, step: int, score: Score) -> bool:
    """Return whether an answer is right, and count it if it is wrong."""
    real = example.calls[step]
    if (kind := fidelity(answer, real)) == "wrong":
        path, ours, theirs = differences(answer, real)[0]
        before = _told(example.calls[:step][-6:]) or "nothing"
        score.miss(
            f"{_told([real])}: {path or 'the answer'} was {quoted(ours, 400)}, and really "
            f"{quoted(theirs, 400)}. Before it came: {before}"
        )
    return kind in ("exact", "estimated")


def _told(calls: list[ToolCall]) -> str:
    return "; ".join(
        f"{call.name}({quoted(call.arguments, 300)}) -> {quoted(call.error or call.result, 300)}"
        for call in calls
    )


def main() -> None:
    job = _JOB.validate_json(sys.stdin.buffer.read())
    root = Path.cwd()
    with redirect_stdout(sys.stderr):
        try:
            module = load_module(root / "evals" / "tools.py", job.source.encode())
            kind = getattr(module, job.class_name)
            if missing := [name for name in ("recover_seed", "observe") if not hasattr(kind, name)]:
                raise AfterrunError(f"the class has no method {missing[0]}. Add it.")
            make = partial(CustomSimulator, job.class_name, kind, str(root), frozenset())
            score = _score(make, job.examples)
        except AfterrunError as problem:
            score = Score(wrong=1, misses=[str(problem)])
    sys.stdout.buffer.write(_SCORE.dump_json(score))


if __name__ == "__main__":
    main()
