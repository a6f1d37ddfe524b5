"""Stores a run's trials as it goes, so that one that is cut short can be resumed."""

import logging
import time

from afterrun.client import connect
from afterrun.errors import AfterrunError
from afterrun.model.runs import Run, TrialReport
from afterrun.model.trials import Trial
from afterrun.project.settings import Project
from afterrun.replay.trials.budget import Budget

SAVE_SECONDS = 10

log = logging.getLogger(__name__)


class RunKeeper:
    """A store that fails does not stop the run: its trials are paid for, and give a verdict."""

    def __init__(self, project: Project, run: Run, budget: Budget) -> None:
        self._project, self._run, self._budget = project, run, budget
        self._unsaved: list[Trial] = []
        self._saved_at = time.monotonic()

    def add(self, trial: Trial) -> None:
        self._unsaved.append(trial)
        self._run.trials.append(TrialReport.of(trial))

    def save_if_due(self) -> None:
        if self._unsaved and time.monotonic() - self._saved_at > SAVE_SECONDS:
            self._save()

    def close(self) -> None:
        if self._run.trials and self._save() and not self._run.record.finished:
            kept = len(self._run.trials)
            log.warning("finished trials are kept (%s). `afterrun run --resume` goes on.", kept)

    def _save(self) -> bool:
        record = self._run.record
        record.cost_usd, record.unpriced = self._budget.cost, self._budget.unpriced
        try:
            with connect(self._project) as service:
                service.save_trials(record, self._unsaved)
        except (AfterrunError, OSError) as problem:
            log.warning("the latest trials are not stored: %s", problem)
            return False
        finally:
            self._saved_at = time.monotonic()
        self._unsaved = []
        return True
