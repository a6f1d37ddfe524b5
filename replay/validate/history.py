"""What the stored trials say of a task as it is now."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from afterrun.replay.validate.findings import Finding

_MANY_TRIALS = 10


@dataclass(frozen=True)
class Tally:
    """Of one task's trials."""

    passed: int = 0
    failed: int = 0
    undecided: int = 0

    @property
    def decided(self) -> int:
        return self.passed + self.failed

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.passed + other.passed, self.failed + other.failed, self.undecided + other.undecided
        )


def latest(runs: Sequence[Tally], decided: int) -> Tally:
    """As many whole runs as hold so many decided trials. `runs` has the newest first."""
    total = Tally()
    for run in runs:
        if total.decided < decided:
            total += run
    return total


def never_solved(task: str, total: Tally) -> Iterator[Finding]:
    if total.failed >= _MANY_TRIALS and not total.passed:
        yield Finding(
            "warning",
            "trials",
            f"0% of {total.failed} decided trials passed, so the task is likely broken, unless "
            "the agent still awaits its fix",
            f"Run `afterrun run {task} -k 1`, and read the trial to see whether it fails fairly.",
        )
