"""What `check` has to say about a task or a suite."""

from dataclasses import dataclass, field
from typing import Literal

Level = Literal["unsound", "warning"]
Topic = Literal["file", "grader", "reference", "recorded", "idle", "value", "trials", "suite"]


@dataclass(frozen=True)
class Finding:
    level: Level
    check: Topic
    cause: str
    next_step: str


@dataclass
class Checked:
    task: str
    path: str
    sound: bool = field(init=False)
    findings: list[Finding]
    skipped: list[str] = field(default_factory=list)
    """The graders that had no say: judges that were not asked, and limits on what a run uses."""

    def __post_init__(self) -> None:
        self.sound = all(finding.level != "unsound" for finding in self.findings)
