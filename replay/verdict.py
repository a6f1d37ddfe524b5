"""From an attempt's grades to a trial's status, keeping our shortcomings off the agent's record."""

from dataclasses import replace

from afterrun.graders.grader import Grader
from afterrun.model.differences import OutcomeSummary
from afterrun.model.grading import Grade
from afterrun.model.trials import Status, Trial
from afterrun.replay.attempt import Attempt, Ending


def judge(attempt: Attempt, ending: Ending, graders: list[Grader], number: int) -> Trial:
    episode = attempt.episode(ending.text if ending.kind == "answered" else None)
    grades = [grader(episode) for grader in graders]
    cut_at = attempt.first_gap
    if cut_at is None and ending.kind in ("outage", "broken"):
        cut_at = len(attempt.calls)
    if cut_at is not None:
        grades = _on_evidence_before(cut_at, attempt, graders, grades)
    status, reason = _status(attempt, ending, [grade for grade in grades if grade.gates])
    return Trial(
        task_id=attempt.task.id,
        number=number,
        status=status,
        score=_score(grades) if status in ("pass", "fail") else None,
        reason=reason,
        transcript=episode.transcript,
        grades=grades,
        outcome=OutcomeSummary.of(episode.outcome),
        origin=attempt.task.spec.recorded.transcript,
        task_version=attempt.task.version,
    )


def _score(grades: list[Grade]) -> float | None:
    decided = sum(grade.weight for grade in grades if grade.score is not None)
    return sum(g.weight for g in grades if g.verdict == "pass") / decided if decided else None


def _on_evidence_before(
    step: int, attempt: Attempt, graders: list[Grader], grades: list[Grade]
) -> list[Grade]:
    """A failure stands only if something that the agent had already done caused it.

    Not having done the job yet is no such thing, so a grader that an idle agent also fails has
    to name the call that it blames.
    """
    so_far, idle = (attempt.rewound_to(stop).episode(None) for stop in (step, 0))

    def limited(grader: Grader, final: Grade) -> Grade:
        if final.verdict not in ("fail", "unknown"):
            return final
        early = grader(so_far)
        if early.verdict == "fail" and (early.step is not None or grader(idle).verdict == "pass"):
            return early
        if final.verdict == "unknown":
            return final
        reason = f"not held against the agent, since a gap or an outage came first: {final.reason}"
        return replace(final, verdict="unknown", reason=reason, step=None)

    return list(map(limited, graders, grades))


def _status(attempt: Attempt, ending: Ending, grades: list[Grade]) -> tuple[Status, str | None]:
    def first(verdict: str) -> str | None:
        return next((f"{g.grader}: {g.reason}" for g in grades if g.verdict == verdict), None)

    gap = None if attempt.first_gap is None else attempt.calls[attempt.first_gap].error
    if ending.kind in ("crashed", "timed out") and gap is None:
        return "fail", f"the agent {ending.kind}: {ending.text}"
    if reason := first("fail"):
        return "fail", reason
    if ending.kind in ("outage", "broken"):
        return "error", ending.text
    if reason := first("error"):
        return "error", reason
    if reason := gap or first("unknown"):
        return "inconclusive", reason
    if not grades:
        return "inconclusive", "the task has no graders that gate: add some under `graders`"
    return "pass", None
