"""Plays fixed calls against a task, as the reference, the recorded agent or an idle one would."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from afterrun.graders.grader import Grader
from afterrun.model import naming
from afterrun.model.grading import Grade, Verdict
from afterrun.model.runs import Trial
from afterrun.model.tool_status import is_accepted
from afterrun.model.transcript import ToolCall
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.verdict import judge


@dataclass(frozen=True)
class Play:
    trial: Trial
    calls: list[ToolCall]
    """With the environment's answers."""
    gap: str | None
    actions: list[ToolCall]
    """The accepted calls that do more than look."""

    def graded(self, verdict: Verdict) -> list[Grade]:
        return [g for g in self.trial.grades if g.verdict == verdict and not is_unmeasured(g)]

    def gating(self, verdict: Verdict) -> list[Grade]:
        return [grade for grade in self.graded(verdict) if grade.gates]

    @property
    def passes(self) -> bool:
        return not (
            self.gap or self.gating("fail") or self.gating("unknown") or self.gating("error")
        )


def play(
    task: Task,
    graders: list[Grader],
    calls: Sequence[ToolCall],
    answer: str | None = None,
    error: str | None = None,
) -> Play:
    """With `error`, the agent then crashes."""
    attempt = Attempt(task)
    attempt.user = lambda _: None  # fixed calls ask the user nothing
    with closing(attempt.environment):
        for call in calls:
            if isinstance(call.arguments, dict):
                attempt.call(call.name, call.arguments)
    trial = judge(
        attempt, Ending("crashed", error) if error else Ending("answered", answer), graders, 0
    )
    gap = None if attempt.first_gap is None else attempt.calls[attempt.first_gap].error
    actions = [c for c in attempt.calls if acts(task.rules, c.name) and is_accepted(c)]
    return Play(trial, attempt.calls, gap and gap.partition("\n")[0], actions)


def play_recorded(task: Task, graders: list[Grader]) -> Play:
    recorded = task.spec.recorded
    return play(task, graders, task.recorded_calls, recorded.answer, recorded.error)


def reference_calls(task: Task) -> list[ToolCall]:
    entries = task.spec.reference.calls if task.spec.reference else []
    return [ToolCall(name, given or {}) for entry in entries for name, given in entry.items()]


def acts(rules: Rules, tool: str) -> bool:
    """Where no rule names a table, as for a tool in Python, only the tool's name can tell."""
    rule = rules[tool]
    return bool(rule.written_table) if rule.table else naming.suggests_action(tool)


def is_unmeasured(grade: Grade) -> bool:
    """Fixed calls use no model, so they have no tokens, cost or duration."""
    return grade.layer == "cost" and grade.verdict == "unknown"
