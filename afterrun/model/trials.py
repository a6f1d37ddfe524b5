"""The record of one attempt at a task."""

from dataclasses import dataclass
from typing import Literal

from afterrun.model.grading import Grade
from afterrun.model.outcome import OutcomeSummary
from afterrun.model.transcript import Transcript

Status = Literal["pass", "fail", "inconclusive", "error"]


@dataclass(slots=True)
class Trial:
    task_id: str
    number: int
    status: Status
    score: float | None
    """The share of decided graders that passed. None unless the trial passed or failed."""
    reason: str | None
    transcript: Transcript
    grades: list[Grade]
    outcome: OutcomeSummary
