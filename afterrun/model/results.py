"""The record of one attempt at a task.

What is kept of one execution of a set of tasks.

What failures have in common when they are the same failure.
"""

import hashlib
import re
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from typing import Literal

from afterrun.model.grading import Grade
from afterrun.model.outcome import OutcomeSummary
from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import ToolCall, Transcript
from afterrun.model.values import Json, as_text, dump_json, leaves

TrialStatus = Literal["pass", "fail", "inconclusive", "error"]


@dataclass(slots=True)
class Trial:
    task_id: str
    number: int
    status: TrialStatus
    score: float | None
    """The weighted share of decided graders that passed. None unless the trial was decided."""
    reason: str | None
    transcript: Transcript
    grades: list[Grade]
    outcome: OutcomeSummary
    origin: str | None = None
    """The transcript that its task was promoted from, whose data it repeats."""
    task_version: str | None = None
    extra: bool = False
    """It was added because its task was in doubt."""


@dataclass(frozen=True)
class ImportedTrial:
    """A trial that was run elsewhere, as a chat log reports it."""

    run_id: str
    task_id: str
    number: int
    reward: float | None


@dataclass
class TaskRecord:
    suite: str = "regression"
    expected_pass_rate: float = 0.95
    version: str | None = None
    graders: dict[str, str] = field(default_factory=dict)
    """Their versions."""
    path: str | None = None


@dataclass
class RunRecord:
    """A run that was imported from a chat log has only its id and its tasks."""

    id: str
    tasks: dict[str, TaskRecord]
    started_at: datetime | None = None
    agent: str | None = None
    choice: dict[str, Json] = field(default_factory=dict)
    """The flags that chose the agent."""
    limits: dict[str, Json] = field(default_factory=dict)
    k: int | None = None
    """None where doubtful tasks got more trials."""
    git_commit: str | None = None
    git_changes: str | None = None
    """A digest of what was not committed."""
    rules_version: str | None = None
    cost_usd: float | None = None
    """With attempts that were tried again, and simulated users."""
    unpriced: int = 0
    """Attempts that broke off without showing their cost, which `cost_usd` then lacks."""
    rebuilt_version: str | None = None
    """Of the prompts and harness files that the rebuilt agent read."""
    finished: bool = False


@dataclass
class TrialReport:
    task: str
    trial: int
    transcript: str
    status: TrialStatus
    score: float | None
    reason: str | None
    grades: list[Grade]
    cost_usd: float | None
    model: str | None
    harness: str | None
    extra: bool
    """It was added because its task was in doubt, so it counts for the gate and in no estimate."""

    @classmethod
    def of(cls, trial: Trial) -> "TrialReport":
        made = trial.transcript
        return cls(
            *(trial.task_id, trial.number, made.id, trial.status, trial.score, trial.reason),
            *(trial.grades, made.cost_usd, made.model, made.harness, trial.extra),
        )


@dataclass
class Run:
    record: RunRecord
    trials: list[TrialReport]

    def by_task(self) -> dict[str, list[TrialReport]]:
        found: dict[str, list[TrialReport]] = {task: [] for task in self.record.tasks}
        for trial in sorted(self.trials, key=lambda trial: trial.trial):
            found[trial.task].append(trial)
        return found


def count_passes(trials: list[TrialReport]) -> tuple[int, int]:
    """How many passed, and how many were decided."""
    statuses = [trial.status for trial in trials]
    return statuses.count("pass"), statuses.count("pass") + statuses.count("fail")


def planned_trials(trials: list[TrialReport]) -> list[TrialReport]:
    return [trial for trial in trials if not trial.extra]


_PATH_STEPS = 2
# An HTTP status is the kind of error, not a particular of it. A price can look like one.
_STATUS_OR_PARTICULAR = re.compile(
    r"(?P<status>(?:^|(?i:\b(?:http\w*|status\w*|code|\w*error))\W{1,3})[45][02]\d\b)"
    r"|[^\s\"'{}]*[\d@][^\s\"',}]*"
)


@dataclass(frozen=True)
class Cause:
    service: str | None
    grader: str
    tool: str | None
    """The one that the grade blames, or else the last that gave an error."""
    error: str | None
    """That call's, without the values that differ from one customer to the next."""
    path: list[str]
    """The last tools up to there, with repeats folded."""

    @classmethod
    def of(cls, transcript: Transcript, grade: Grade) -> "Cause":
        if grade.layer == "cost":  # which call went over the limit is chance
            return cls(transcript.service, grade.grader, None, None, [])
        if grade.grader == "no_empty_answer":  # its reason tells a cut reply from a blank one
            return cls(transcript.service, grade.grader, None, grade.reason, [])
        if grade.grader == "no_crash" and transcript.error:
            given = [call.arguments for call in transcript.tool_calls]
            words = _generic_error(ToolCall("", given, error=transcript.error))
            return cls(transcript.service, grade.grader, None, words, [])
        calls, step = transcript.tool_calls, grade.step
        if step is None or step >= len(calls):
            step = next((at for at in reversed(range(len(calls))) if is_refusal(calls[at])), None)
        blamed = None if step is None else calls[step]
        taken = calls if step is None else calls[: step + 1]
        return cls(
            transcript.service,
            grade.grader,
            blamed.name if blamed else None,
            _generic_error(blamed) if blamed and is_refusal(blamed) else None,
            [name for name, _ in groupby(call.name for call in taken)][-_PATH_STEPS:],
        )

    @property
    def id(self) -> str:
        # An error says what went wrong, and many paths lead to it.
        parts = [self.service, self.grader, self.tool, self.error, [] if self.error else self.path]
        return hashlib.sha256(dump_json(parts).encode()).hexdigest()[:8]


def _generic_error(call: ToolCall) -> str:
    words = (call.error or as_text(call.result))[:1000]
    for given in leaves(call.arguments):
        if isinstance(given, str) and len(given) > 2:
            words = re.sub(rf"(?<!\w){re.escape(given[:1000])}(?!\w)", "_", words)
    general = _STATUS_OR_PARTICULAR.sub(lambda found: found["status"] or "_", words)
    return " ".join(general.split())[:120]
