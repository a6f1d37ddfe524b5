"""Verdicts that were given elsewhere: by people, by the application or by another tool."""

from dataclasses import dataclass

from afterrun.model.grading import Verdict

LABEL = "label"
EVALUATION_EVENT = "gen_ai.evaluation.result"

_PASSING = "pass passed passing ok yes y true good correct positive thumbs_up up success helpful"
_FAILING = "fail failed failing no n false bad incorrect wrong negative thumbs_down down failure"
_WORDS: dict[str, Verdict] = {
    **dict.fromkeys([*_PASSING.split(), "p", "relevant", "like", "👍"], "pass"),
    **dict.fromkeys([*_FAILING.split(), "f", "irrelevant", "not_relevant", "unhelpful"], "fail"),
    **dict.fromkeys(["not_helpful", "dislike", "👎"], "fail"),
    **dict.fromkeys(["unknown", "unsure", "u", "?"], "unknown"),
}


@dataclass(frozen=True)
class Feedback:
    target: str
    """A transcript's id, or that of one of its model's responses."""
    grader: str
    verdict: Verdict
    reason: str
    given_ns: int
    score: float | None = None
    version: str = "none"
    origin: str | None = None
    """The trace that carried it."""


def verdict_in(word: str) -> Verdict | None:
    return _WORDS.get("_".join(word.casefold().replace("-", " ").split()))


def label_name(grader: str | None) -> str:
    """With no grader, a label is of the run as a whole."""
    return f"{LABEL}:{grader}" if grader else LABEL


def is_label(grader: str) -> bool:
    return grader.partition(":")[0] == LABEL
