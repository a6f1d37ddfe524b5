"""The record of one attempt at a task.

What is kept of one execution of a set of tasks.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from afterrun.model.grading import Grade
from afterrun.model.outcome import OutcomeSummary
from afterrun.model.transcript import Transcript
from afterrun.model.values import Json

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
