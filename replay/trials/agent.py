"""What the runner asks of any kind of agent."""

from typing import Protocol

from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending


class AgentAdapter(Protocol):
    name: str
    """As a run's record and its report show it."""

    def check(self, url: str, tasks: list[Task], known_tools: set[str]) -> None:
        """Before the first trial. Raises AfterrunError. No trial is running at `url`."""

    def play(self, attempt: Attempt, url: str) -> Ending:
        """One trial, in a thread of its own. An AfterrunError stops the whole run."""

    def cancel(self) -> None:
        """Ends the trials that are running."""

    def close(self) -> None:
        """Once no trial is running."""
