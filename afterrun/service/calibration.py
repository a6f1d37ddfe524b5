"""A grader held against labels, and which transcripts would tell most if labelled next."""

import hashlib
from collections import Counter
from dataclasses import dataclass

from afterrun.errors import AfterrunError, suggest
from afterrun.model.grading import LABEL, label_name
from afterrun.stats.agreement import (
    Agreement,
    Confusion,
    plain_agreement,
    verdicts_to_label,
    weighted_agreement,
)
from afterrun.stats.rates import Estimate, wilson
from afterrun.stats.trends import rates_differ
from afterrun.store import labels, summaries
from afterrun.store.database import Database
from afterrun.store.labels import LabelledGrade


@dataclass(frozen=True)
class Calibration(Agreement):
    grader: str
    version: str
    against: str
    labelled: int
    undecided: int
    """Labelled transcripts on which the grader said `unknown` or broke. They are in no figure."""
    counts: Confusion
    weighted: bool
    lopsided: bool
    """The grader passes another share of the labelled transcripts than of live ones."""
    live_pass_rate: Estimate | None
    disagreements: list[LabelledGrade]


def calibrate(
    database: Database, grader: str, against: str | None, by_verdict: bool | None
) -> Calibration:
    """Unless `by_verdict` says, labels were picked that way if `label` offered any of them."""
    version = version_of(database, grader)
    if against:
        version_of(database, against)
    for name in [against] if against else [label_name(grader), LABEL]:
        if pairs := labels.labelled_grades(database, grader, version, name):
            break
    else:
        raise AfterrunError(
            f"no transcript that today's {grader} graded has a verdict from "
            f"{against or 'a person'}. Add some with `afterrun label --grader {grader}`, or run "
            "`afterrun grade` if the grader has changed since."
        )
    decided = [pair for pair in pairs if pair.verdict in ("pass", "fail")]
    live = Counter(labels.verdict_counts(database, grader, version))
    passed, graded = live["pass"], live["pass"] + live["fail"]
    seen = _confusion(decided)
    weighted = any(pair.offered for pair in decided) if by_verdict is None else by_verdict
    if weighted:
        figures = weighted_agreement(labels.strata(database, grader, version, name))
    else:
        figures = plain_agreement(seen, passed, graded)
    return Calibration(
        **vars(figures),
        grader=grader,
        version=version,
        against=name,
        labelled=len(pairs),
        undecided=len(pairs) - len(decided),
        counts=seen,
        weighted=weighted,
        lopsided=rates_differ(
            (seen.both_pass + seen.only_grader_passes, len(decided)), (passed, graded)
        ),
        live_pass_rate=wilson(passed, graded),
        disagreements=[pair for pair in decided if pair.verdict != pair.label],
    )


def next_to_label(database: Database, grader: str | None, count: int) -> list[str]:
    name, seen, version = label_name(grader), Confusion(), None
    if grader:
        version = version_of(database, grader)
        seen = _confusion(labels.labelled_grades(database, grader, version, name))
    left, chosen = labels.unlabelled(database, grader, version, name, count), []
    for verdict in verdicts_to_label(seen, count):
        if among := left[verdict] or left["pass"] or left["fail"]:
            chosen.append(among.pop(0))
    labels.record_offers(database, name, chosen)
    # In any other order, their places would give the grader's verdicts away.
    return sorted(chosen, key=lambda one: hashlib.sha256(one.encode()).digest())


def version_of(database: Database, grader: str) -> str:
    if (version := labels.current_version(database, grader)) is None:
        hint = (
            suggest(grader, summaries.known_names(database, "grader")) or "See `afterrun status`."
        )
        raise AfterrunError(f"nothing has a grade from {grader}. {hint}")
    return version


def _confusion(pairs: list[LabelledGrade]) -> Confusion:
    counts = Counter((pair.verdict, pair.label) for pair in pairs)
    return Confusion(
        *(counts[ours, theirs] for ours in ("pass", "fail") for theirs in ("pass", "fail"))
    )
