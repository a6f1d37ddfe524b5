"""What a run's trials add up to, and whether the gate holds."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from afterrun.model.grading import Grade
from afterrun.model.trials import Status, Trial
from afterrun.replay.task import Task
from afterrun.stats.rates import pass_at_k, pass_hat_k

Gate = Literal["holds", "failed", "undecided"]


@dataclass
class TrialReport:
    trial: int
    transcript: str
    status: Status
    score: float | None
    reason: str | None
    grades: list[Grade]


@dataclass
class TaskReport:
    task: str
    suite: str
    passed: int
    failed: int
    inconclusive: int
    errors: int
    score: float | None
    pass_at_k: float | None
    pass_hat_k: float | None
    trials: list[TrialReport]


@dataclass
class RunReport:
    run_id: str
    agent: str
    k: int
    gate: Gate
    pass_at_k: float | None
    """The mean over the tasks for which it is defined."""
    pass_hat_k: float | None
    tasks: list[TaskReport]


def report_run(
    run_id: str, agent: str, k: int, tasks: list[Task], trials: list[Trial]
) -> RunReport:
    by_task: dict[str, list[Trial]] = {task.id: [] for task in tasks}
    for trial in sorted(trials, key=lambda trial: trial.number):
        by_task[trial.task_id].append(trial)
    reports = [_report_task(task, by_task[task.id], k) for task in tasks]
    return RunReport(
        run_id=run_id,
        agent=agent,
        k=k,
        gate=_gate(reports, k),
        pass_at_k=_mean([report.pass_at_k for report in reports]),
        pass_hat_k=_mean([report.pass_hat_k for report in reports]),
        tasks=reports,
    )


def _report_task(task: Task, trials: list[Trial], k: int) -> TaskReport:
    counts = Counter(trial.status for trial in trials)
    decided = counts["pass"] + counts["fail"]
    return TaskReport(
        task=task.id,
        suite=task.spec.suite,
        passed=counts["pass"],
        failed=counts["fail"],
        inconclusive=counts["inconclusive"],
        errors=counts["error"],
        score=_mean([trial.score for trial in trials]),
        pass_at_k=pass_at_k(decided, counts["pass"], k),
        pass_hat_k=pass_hat_k(decided, counts["pass"], k),
        trials=[
            TrialReport(t.number, t.transcript.id, t.status, t.score, t.reason, t.grades)
            for t in trials
        ],
    )


def _gate(reports: list[TaskReport], k: int) -> Gate:
    gating = [report for report in reports if report.suite == "regression"]
    if any(report.failed for report in gating):
        return "failed"
    return "undecided" if any(report.passed * 2 < k for report in gating) else "holds"


def _mean(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
