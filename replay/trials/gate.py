"""Applies the gate to a run: which trials the run still needs, and whether it passes."""

from collections.abc import Container
from dataclasses import dataclass
from math import ceil

from afterrun.model.results import Run, TrialReport, count_passes, planned_trials
from afterrun.stats import rates
from afterrun.stats.rates import FIRST_TRIALS, MORE_TRIALS, Standing, Tally


@dataclass(frozen=True)
class PlannedTrial:
    """A trial that a run needs. It is `extra` if it was added to settle a doubt about its task."""

    task: str
    number: int
    extra: bool = False


@dataclass(frozen=True)
class GateVerdict:
    """Where a run stands, and why."""

    gate: Standing
    reason: str
    tasks: dict[str, Standing]
    """The regression tasks."""
    has_slipped: bool


def next_trials(run: Run) -> list[PlannedTrial]:
    """Return the trials to run next: those that are missing, or else more for the tasks in doubt.

    A run with a fixed k gets no extra trials. An empty list means that the run is finished.
    """
    if (missing := _missing_trials(run)) or run.record.k:
        return missing
    tallies, by_task = _tallies(run), run.by_task()
    doubtful = [task for task, tally in tallies.items() if rates.is_doubtful(tally, len(tallies))]
    # Once the gate has failed, settling the other doubts would change nothing.
    if not doubtful or _has_failed(run, tallies.keys() - doubtful):
        return []
    return [
        PlannedTrial(task, by_task[task][-1].trial + 1 + n, extra=True)
        for task in doubtful
        for n in range(MORE_TRIALS)
    ]


def _missing_trials(run: Run) -> list[PlannedTrial]:
    """Return the trials that were planned and have no result.

    That includes the rest of a round of extra trials, since those that end first are no fair
    sample.
    """
    size, missing = run.record.k or FIRST_TRIALS, []
    for task, trials in run.by_task().items():
        done = {trial.trial for trial in trials}
        rounds = ceil(max(0, max(done, default=0) + 1 - size) / MORE_TRIALS)
        missing += [
            PlannedTrial(task, n, n >= size) for n in set(range(size + rounds * MORE_TRIALS)) - done
        ]
    # Every task's first trial comes first, so a run that is cut short has seen them all.
    return sorted(missing, key=lambda trial: trial.number)


def _has_failed(run: Run, settled: Container[str]) -> bool:
    """Return whether the gate has failed on a settled task, or on all tasks together."""
    verdict = gate_verdict(run)
    failed = (task for task, standing in verdict.tasks.items() if standing == "failed")
    return verdict.has_slipped or any(task in settled for task in failed)


def gate_verdict(run: Run) -> GateVerdict:
    """Judge each regression task, and then those that did not fail as one pool."""
    tallies, by_task = _tallies(run), run.by_task()
    standings = {task: rates.gate_standing(tally, len(tallies)) for task, tally in tallies.items()}
    pool = [
        _tally(planned_trials(by_task[task]), tally.expected, 0)
        for task, tally in tallies.items()
        if standings[task] != "failed"
    ]
    has_slipped = rates.has_slipped(pool)

    def names_of(standing: Standing) -> str:
        names = [task for task in standings if standings[task] == standing]
        return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)

    def ended(standing: Standing, reason: str) -> GateVerdict:
        return GateVerdict(standing, reason, standings, has_slipped)

    if run.record.finished and _missing_trials(run):
        return ended("undecided", "Some of its trials have since been deleted.")
    if failed := names_of("failed"):
        return ended("failed", f"Too many trials failed in {failed}.")
    if has_slipped:
        failures, decided = sum(t.failed for t in pool), sum(t.passed + t.failed for t in pool)
        usual = sum((1 - t.expected) * (t.passed + t.failed) for t in pool)
        reason = f"{failures} of {decided} trials failed, where about {usual:.1f} are expected."
        return ended("failed", f"Over all tasks, {reason}")
    if not run.record.finished:
        return ended("undecided", "The run is not finished.")
    if undecided := names_of("undecided"):
        return ended("undecided", f"Under half of the trials were decided in {undecided}.")
    if failures := sum(tally.failed for tally in tallies.values()):
        return ended("holds", f"Chance can explain the failed trials ({failures}).")
    return ended("holds", "" if tallies else "No task is in the regression suite.")


def _tallies(run: Run) -> dict[str, Tally]:
    fewest = run.record.k or FIRST_TRIALS
    return {
        task: _tally(trials, run.record.tasks[task].expected_pass_rate, fewest)
        for task, trials in run.by_task().items()
        if run.record.tasks[task].suite == "regression"
    }


def _tally(trials: list[TrialReport], expected: float, fewest: int) -> Tally:
    passed, decided = count_passes(trials)
    return Tally(expected, max(fewest, len(trials)), passed, decided - passed, len(trials) < fewest)
