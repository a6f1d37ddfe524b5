"""A run as one HTML file that needs no server, no script and no network."""

import logging

from afterrun.client import connect
from afterrun.errors import AfterrunError
from afterrun.model.results import TrialReport
from afterrun.project.settings import Project
from afterrun.replay.trials.report import RunReport
from afterrun.server.web.conversation import arranged, room_for
from afterrun.server.web.rendering import render
from afterrun.server.web.runs import run_values

MOST_TRANSCRIPTS = 100

log = logging.getLogger(__name__)


def as_html(project: Project, report: RunReport) -> bytes:
    """Transcripts come from the store, where they are redacted."""
    trials = _worth_reading(report)
    try:
        with connect(project) as service:
            found = [service.explain(trial.transcript) for trial in trials]
    except (AfterrunError, OSError) as problem:
        log.warning("the HTML report has no transcripts: %s", problem)
        found = []
    anchors = {one.transcript.id: f"trial-{at}" for at, one in enumerate(found)}

    def link(trial: TrialReport) -> str | None:
        return f"#{anchors[trial.transcript]}" if trial.transcript in anchors else None

    trials_shown = [
        {
            "anchor": anchors[one.transcript.id],
            "found": one,
            "history": arranged(one.transcript.history),
            "conversation": arranged(one.transcript.messages, one.grades),
        }
        for one in found
    ]
    return render(
        "report",
        **run_values(report),
        link=link,
        contrast=lambda _: None,
        trials=trials_shown,
        trial_count=sum(len(task.trials) for task in report.tasks),
        room=room_for([one.transcript for one in found]),
    ).encode()


def no_run_as_html(cause: str) -> bytes:
    return render("report", report=None, cause=cause).encode()


def _worth_reading(report: RunReport) -> list[TrialReport]:
    """A trial of each task that has trouble comes before a second one of any, and passes last."""
    ranked = [
        ((trial.status == "pass", nth), trial)
        for task in report.tasks
        for nth, trial in enumerate(sorted(task.trials, key=lambda t: t.status == "pass"))
    ]
    return [trial for _, trial in sorted(ranked, key=lambda pair: pair[0])][:MOST_TRANSCRIPTS]
