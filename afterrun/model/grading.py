"""What a grader sees and what it returns, and feedback: verdicts that were given elsewhere."""

import pickle
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Literal, get_args

from afterrun.errors import Unknown
from afterrun.model.outcome import Outcome
from afterrun.model.transcript import ToolCall, Transcript

Verdict = Literal["pass", "fail", "unknown", "error"]
Layer = Literal["outcome", "reasoning", "action", "cost"]

_VERDICTS = get_args(Verdict)

LABEL = "label"
EVALUATION_EVENT = "gen_ai.evaluation.result"

_PASSING = "pass passed passing ok yes y true good correct positive thumbs_up up success helpful"
_FAILING = "fail failed failing no n false bad incorrect wrong negative thumbs_down down failure"
_VERDICT_BY_WORD: dict[str, Verdict] = {
    **dict.fromkeys([*_PASSING.split(), "p", "relevant", "like", "👍"], "pass"),
    **dict.fromkeys([*_FAILING.split(), "f", "irrelevant", "not_relevant", "unhelpful"], "fail"),
    **dict.fromkeys(["not_helpful", "dislike", "👎"], "fail"),
    **dict.fromkeys(["unknown", "unsure", "u", "?"], "unknown"),
}


@dataclass(frozen=True)
class CommandResult:
    """How a command ended that was run on the files of an outcome."""

    status: int | None
    """Its exit status, or None if it ran out of time."""
    output: str
    """The end of what it printed."""
    problem: str | None = None
    """Why it could not do its work, if that is no fault of the agent's."""


CommandRunner = Callable[[list[str], float], CommandResult]
"""Runs a command for at most so many seconds, or raises Unknown."""


class Episode:
    """A transcript with its outcome, live or from a trial.

    The properties raise Unknown where the evidence is missing; `transcript` is the plain data.
    """

    def __init__(
        self,
        transcript: Transcript,
        work_out_outcome: Callable[[], Outcome],
        work_out_reference: Callable[[], Outcome] | None = None,
        run_command: CommandRunner | None = None,
    ) -> None:
        self.transcript = transcript
        self._run_command = run_command
        self._work_out_outcome = work_out_outcome
        self._work_out_reference = work_out_reference

    @cached_property
    def outcome(self) -> Outcome:
        return self._work_out_outcome()

    @cached_property
    def reference_outcome(self) -> Outcome:
        if self._work_out_reference is None:
            raise Unknown("there is no `reference` to compare with")
        return self._work_out_reference()

    def __deepcopy__(self, memo: object) -> "Episode":
        return _LazyCopy(self)

    @property
    def input(self) -> str:
        if self.transcript.input is None:
            raise Unknown("the trace does not hold the user's message")
        return self.transcript.input

    @property
    def final_message(self) -> str:
        if self.transcript.final_message is None:
            raise Unknown("the trace holds no answer")
        return self.transcript.final_message

    @property
    def tool_calls(self) -> list[ToolCall]:
        if not self.transcript.calls_known:
            raise Unknown("the trace does not show which tools were called")
        return self.transcript.tool_calls

    @property
    def history_calls(self) -> list[ToolCall]:
        return self.transcript.history_calls


class _LazyCopy(Episode):
    """A copy of an episode that copies the transcript on first use.

    The outcome is shared, because it hands out only copies.
    """

    def __init__(self, original: Episode) -> None:
        self._original, self._run_command = original, original._run_command
        self._work_out_outcome = lambda: original.outcome
        self._work_out_reference = original._work_out_reference

    @cached_property
    def transcript(self) -> Transcript:  # type: ignore[override]
        # Pickling is several times faster than deepcopy.
        copy: Transcript = pickle.loads(pickle.dumps(self._original.transcript))
        return copy


@dataclass(frozen=True, slots=True)
class Grade:
    """A grader's verdict on one episode, with its reason."""

    verdict: Verdict
    reason: str = ""
    _: KW_ONLY
    step: int | None = None
    """The tool call to blame, counted from 0."""
    grader: str = ""
    version: str = ""
    layer: Layer | None = None
    weight: float = 1
    gates: bool = True

    def __post_init__(self) -> None:
        if self.verdict not in _VERDICTS:
            raise ValueError(f"a verdict is one of {_VERDICTS}, not {self.verdict!r}")

    @property
    def score(self) -> float | None:
        return {"pass": 1.0, "fail": 0.0}.get(self.verdict)


@dataclass(slots=True)
class GradedTranscript:
    """A transcript with the grades that it has so far."""

    transcript: Transcript
    grades: list[Grade]
    awaited: list[str] = field(default_factory=list)
    """The names of the judges whose grades are still to come."""


# Feedback


@dataclass(frozen=True)
class Feedback:
    """A verdict from a person, the application or another evaluation tool."""

    target: str
    """The id of a transcript, or of one of its model's responses."""
    grader: str
    verdict: Verdict
    reason: str
    given_ns: int
    score: float | None = None
    version: str = "none"
    origin: str | None = None
    """The id of the trace that carried the feedback."""


def parse_verdict(word: str) -> Verdict | None:
    """Return the verdict that a word such as "thumbs up" stands for, or None."""
    return _VERDICT_BY_WORD.get("_".join(word.casefold().replace("-", " ").split()))


def label_name(grader: str | None) -> str:
    """Return the grader name under which a person's label is stored.

    A label that names no grader is about the run as a whole.
    """
    return f"{LABEL}:{grader}" if grader else LABEL


def is_label(grader: str) -> bool:
    """Return whether a grader name is that of a person's label."""
    return grader.partition(":")[0] == LABEL
