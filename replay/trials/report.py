"""What a run's trials add up to."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from afterrun.model.runs import Run, RunRecord, TrialReport, counted, planned
from afterrun.replay.trials.gate import verdict_of
from afterrun.stats.gate import Standing
from afterrun.stats.rates import Estimate, pass_at_k, pass_hat_k, wilson
from afterrun.stats.suites import mean_of_tasks


@dataclass
class TaskAtK:
    k: int
    pass_at_k: float | None
    pass_hat_k: float | None


@dataclass
class TaskReport:
    """The counts are of all its trials, and the estimates of the planned ones."""

    task: str
    suite: str
    gate: Standing | None
    passed: int
    failed: int
    inconclusive: int
    errors: int
    pass_rate: Estimate | None
    score: float | None
    pass_k: list[TaskAtK]
    trials: list[TrialReport]

    @property
    def is_solved(self) -> bool:
        return 0 < self.passed == len(self.trials)


@dataclass
class SuiteAtK:
    k: int
    tasks: int
    """Those with at least k decided trials."""
    pass_at_k: Estimate | None
    pass_hat_k: Estimate | None


@dataclass
class SuiteReport:
    suite: str
    tasks: int
    pass_rate: Estimate | None
    score: Estimate | None
    pass_k: list[SuiteAtK]


@dataclass
class RunReport:
    run_id: str
    gate: Standing | None
    """None for a run that was imported."""
    reason: str
    has_slipped: bool
    models: list[str]
    harnesses: list[str]
    record: RunRecord
    suites: list[SuiteReport]
    tasks: list[TaskReport]


def report_run(run: Run) -> RunReport:
    record = run.record
    verdict = verdict_of(run) if record.agent else None
    standings = verdict.tasks if verdict else {}
    tasks = [
        _report_task(task, record.tasks[task].suite, standings.get(task), trials)
        for task, trials in run.by_task().items()
    ]
    suites = sorted({task.suite for task in tasks}, reverse=True)
    return RunReport(
        run_id=record.id,
        gate=verdict.gate if verdict else None,
        reason=verdict.reason if verdict else "",
        has_slipped=bool(verdict and verdict.has_slipped),
        models=sorted({trial.model for trial in run.trials if trial.model}),
        harnesses=sorted({trial.harness for trial in run.trials if trial.harness}),
        record=record,
        suites=[_report_suite(name, [t for t in tasks if t.suite == name]) for name in suites],
        tasks=tasks,
    )


def _report_task(
    task: str, suite: str, gate: Standing | None, trials: list[TrialReport]
) -> TaskReport:
    counts, (passed, decided) = Counter(t.status for t in trials), counted(planned(trials))
    scores = [trial.score for trial in planned(trials) if trial.score is not None]
    return TaskReport(
        task=task,
        suite=suite,
        gate=gate,
        passed=counts["pass"],
        failed=counts["fail"],
        inconclusive=counts["inconclusive"],
        errors=counts["error"],
        pass_rate=wilson(passed, decided),
        score=fmean(scores) if scores else None,
        pass_k=[
            TaskAtK(k, pass_at_k(decided, passed, k), pass_hat_k(decided, passed, k))
            for k in range(1, decided + 1)
        ],
        trials=trials,
    )


def _report_suite(suite: str, tasks: list[TaskReport]) -> SuiteReport:
    def mean(figure: Callable[[TaskReport], float | None], k: int = 1) -> Estimate | None:
        known = [(figure(task), len(task.pass_k)) for task in tasks if len(task.pass_k) >= k]
        shares = [share for share, _ in known if share is not None]
        return mean_of_tasks(shares, sum(trials // k for _, trials in known))

    def at(k: int) -> SuiteAtK:
        return SuiteAtK(
            k,
            sum(len(task.pass_k) >= k for task in tasks),
            mean(lambda task: task.pass_k[k - 1].pass_at_k, k),
            mean(lambda task: task.pass_k[k - 1].pass_hat_k, k),
        )

    pass_k = [at(k) for k in range(1, max(len(task.pass_k) for task in tasks) + 1)]
    rate = pass_k[0].pass_hat_k if pass_k else None
    return SuiteReport(suite, len(tasks), rate, mean(lambda task: task.score), pass_k)
