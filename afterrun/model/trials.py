"""The record of one attempt at a task."""

from dataclasses import dataclass
from typing import Literal

from afterrun.model.differences import OutcomeSummary
from afterrun.model.grading import Grade
from afterrun.model.transcript import Transcript

Status = Literal["pass", "fail", "inconclusive", "error"]


@dataclass(slots=True)
class Trial:
    task_id: str
    number: int
    status: Status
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
class TrialResult:
    """A trial that was run elsewhere, as a chat log reports it."""

    run_id: str
    task_id: str
    number: int
    reward: float | None
