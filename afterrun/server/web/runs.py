"""Runs: the list, one as a grid, two compared, and two transcripts side by side."""

from collections import Counter
from dataclasses import dataclass, field

from starlette.responses import Response

from afterrun.errors import AfterrunError
from afterrun.model.results import TrialReport, count_passes
from afterrun.model.transcript import calls_in
from afterrun.replay.simulators.records.gaps import is_gap_message
from afterrun.replay.trials import report as ci_files
from afterrun.replay.trials.comparison import sample_size_advice
from afterrun.replay.trials.report import RunReport, report_run
from afterrun.server.web.conversation import arranged, parting, room_for
from afterrun.server.web.rendering import url
from afterrun.server.web.visit import Visit

RUNS_LISTED = 200


@dataclass
class Obstacle:
    """What left trials undecided."""

    reason: str
    is_gap: bool
    trials: list[TrialReport] = field(default_factory=list)


@dataclass
class TaskPair:
    task: str
    before: list[TrialReport]
    after: list[TrialReport]

    @property
    def shift(self) -> float | None:
        (old, of_old), (new, of_new) = count_passes(self.before), count_passes(self.after)
        return new / of_new - old / of_old if of_old and of_new else None

    @property
    def telling(self) -> tuple[TrialReport, TrialReport]:
        """A trial from each side that shows how the task moved."""
        shift = self.shift or 0
        wanted = ("fail", "pass") if shift > 0 else ("pass", "fail") if shift else (None, None)
        return _first(self.before, wanted[0]), _first(self.after, wanted[1])


def listing(visit: Visit) -> Response:
    return visit.page("runs", runs=visit.store.runs(RUNS_LISTED), most=RUNS_LISTED)


def one(visit: Visit) -> Response:
    report = report_run(visit.store.run(visit.id))
    return visit.page("run", 200, **run_values(report), link=_link, contrast=_contrast)


def run_values(report: RunReport) -> dict[str, object]:
    """For the grid, which the HTML report has too."""
    order = {"failed": 0, "undecided": 1}
    return {
        "report": report,
        "headline": report.gate and ci_files.HEADLINES[report.gate],
        "cost": ci_files.cost_text(report.record),
        "left_out": ci_files.undecided_note(report),
        "tasks": sorted(report.tasks, key=lambda task: order.get(task.gate or "", 2)),
        "usual_reason": _usual_reason,
        "obstacles": _obstacles(report),
    }


def compare(visit: Visit) -> Response:
    names = [name for side in ("before", "after") if (name := visit.text(side))]
    found = visit.store.compare(names)
    old, new = (visit.store.run(name).by_task() for name in (found.before, found.after))
    pairs = [TaskPair(task, old[task], new[task]) for task in old if old[task] and new.get(task)]
    pairs.sort(key=lambda pair: (not pair.shift, pair.shift or 0))
    return visit.page(
        "compare", found=found, pairs=pairs, advice=sample_size_advice(found), link=_link
    )


def side_by_side(visit: Visit) -> Response:
    names = [name for side in ("left", "right") if (name := visit.text(side))]
    if len(names) != 2:
        raise AfterrunError("this needs two transcripts. Name them as ?left=ID&right=ID.")
    both = list(map(visit.explanation, names))
    split = parting(both[0].transcript, both[1].transcript)
    sides = []
    for found, at in zip(both, split.at, strict=True):
        shared, own = found.transcript.messages[:at], found.transcript.messages[at:]
        rest = arranged(own, found.grades, len(calls_in(shared)))
        sides.append({"found": found, "shared": arranged(shared, found.grades), "own": rest})
    room = room_for([found.transcript for found in both])
    return visit.page("side_by_side", sides=sides, split=split, room=room)


def _link(trial: TrialReport) -> str:
    return url("/transcripts", trial.transcript)


def _contrast(trials: list[TrialReport]) -> str | None:
    good, bad = _first(trials, "pass"), _first(trials, "fail")
    is_mixed = (good.status, bad.status) == ("pass", "fail")
    return url("/side-by-side", left=good.transcript, right=bad.transcript) if is_mixed else None


def _first(trials: list[TrialReport], status: str | None) -> TrialReport:
    return next((trial for trial in trials if trial.status == status), trials[0])


def _usual_reason(trials: list[TrialReport]) -> str:
    reasons = Counter((t.status == "fail", t.reason) for t in trials if t.reason)
    return max(reasons, key=lambda key: (key[0], reasons[key]), default=(0, ""))[1].split("\n")[0]


def _obstacles(report: RunReport) -> list[Obstacle]:
    found: dict[str, Obstacle] = {}
    for trial in (trial for task in report.tasks for trial in task.trials):
        if trial.reason and trial.status not in ("pass", "fail"):
            obstacle = Obstacle(trial.reason, is_gap_message(trial.reason))
            found.setdefault(trial.reason, obstacle).trials.append(trial)
    return sorted(found.values(), key=lambda obstacle: -len(obstacle.trials))
