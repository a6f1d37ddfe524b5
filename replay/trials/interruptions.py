"""Where a trial stopped being a fair test of the agent, and which failures stand all the same."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from afterrun.errors import Unknown
from afterrun.graders import conduct, outcome
from afterrun.graders.comparison import Comparison
from afterrun.graders.grader import Grader
from afterrun.graders.judging.judge import Judge
from afterrun.model.differences import OutcomeSummary
from afterrun.model.grading import Episode, Grade
from afterrun.model.paths import resolve_path
from afterrun.model.transcript import calls_in
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.recorded_turns import first_unanswered, left_open

Kind = Literal["gap", "outage", "turn", "last question", "unknown effect"]
_CAME_FIRST: dict[Kind, str] = {
    "gap": "a gap came first",
    "outage": "an outage came first",
    "turn": "a recorded turn may not have answered its question",
    "last question": "no recorded turn answered its last question",
}


@dataclass(frozen=True)
class Interruption:
    attempt: Attempt
    kind: Kind
    at: int
    """How many messages of the conversation came before it."""
    reason: str | None = None
    answer: str | None = None
    """The agent's, if that came before it too."""

    @cached_property
    def so_far(self) -> Episode:
        return self.attempt.rewound_to(self.at).episode(self.answer)

    @cached_property
    def idle(self) -> Episode:
        """An agent that calls nothing, and says something that means nothing."""
        return self.attempt.rewound_to(1).episode("I see.")

    def limited(self, grader: Grader, final: Grade) -> Grade:
        """Let a failure stand only if something that the agent had already done caused it."""
        if final.verdict not in ("fail", "unknown"):
            return final
        is_about_the_state = final.verdict == "unknown" and final.layer == "outcome"
        if self.kind == "unknown effect" and not is_about_the_state:
            return final
        early = grader(self.so_far)
        if early.verdict == "fail" and self._stands(grader, early):
            return early
        if final.verdict == "unknown":
            return final
        reason = f"not held against the agent, since {_CAME_FIRST[self.kind]}: {final.reason}"
        return replace(final, verdict="unknown", reason=reason, step=None)

    def was_overcome(self, graders: list[Grader]) -> bool:
        """Return whether an agent that got stuck here would fail one of these graders."""
        return any(
            grader(self.so_far).verdict == "fail"
            or (grader.options.layer == "outcome" and grader(self.idle).verdict == "fail")
            for grader in graders
            if grader.options.gates and not isinstance(grader.check, Judge)
        )

    def _stands(self, grader: Grader, early: Grade) -> bool:
        """Not having done the job yet is no fault, so a grader that an idle agent also fails has to
        name the call that it blames."""
        if grader.check is conduct.no_unrecovered_error:
            return False  # the agent had no chance to recover
        if grader(self.idle).verdict == "pass":
            return True
        if early.step is None:
            return False
        return grader.check is not outcome.state or not self._was_under_way(grader, early.step)

    def _was_under_way(self, state: Grader, step: int) -> bool:
        """Return whether a value that is not the expected one may be a step towards it."""
        task, expected = self.attempt.task, state.settings["equals"]
        blamed = self.so_far.tool_calls[step]
        if task.spec.reference and {blamed.name: blamed.arguments} in task.spec.reference.calls:
            return True
        path = resolve_path(state.settings["path"], task.spec.seed)
        next_calls = calls_in(self.attempt.messages[self.at :][:1])
        rules = [task.rules[call.name] for call in next_calls]
        if any(r.updates == path[0] and r.fields_written & {*path[2:3], "*"} for r in rules):
            return True
        heard = sum(message.role == "user" for message in self.attempt.messages[: self.at])
        said = [task.spec.input, *task.spec.turns]
        if any(
            _says(text, said[heard:]) and not _says(text, said[:heard]) for text in _texts(expected)
        ):
            return True
        try:
            found = self.so_far.outcome.value(path)
        except Unknown:
            return True
        is_list = isinstance(found, list) and isinstance(expected, list)
        return is_list and Counter(map(as_text, found)) < Counter(map(as_text, expected))


def first_interruption(attempt: Attempt, ending: Ending, final: Episode) -> Interruption | None:
    found, count = [], len(attempt.messages)
    if attempt.first_gap is not None:
        gap = attempt.calls[attempt.first_gap]
        at = next(n for n, m in enumerate(attempt.messages) if any(c is gap for c in m.tool_calls))
        found.append(Interruption(attempt, "gap", at, gap.error))
    if ending.kind in ("outage", "broken"):
        found.append(Interruption(attempt, "outage", count, ending.text))
    if attempt.task.spec.turns and attempt.has_recorded_user:
        messages = final.transcript.messages
        if turn := first_unanswered(attempt.task, messages):
            found.append(Interruption(attempt, "turn", turn.at, turn.reason))
        elif ending.kind == "answered" and (last := left_open(attempt.task, messages)):
            found.append(Interruption(attempt, "last question", count, last.reason, ending.text))
    return min(found, key=lambda one: one.at, default=None)


def first_unknown_effect(attempt: Attempt, final: Episode) -> Interruption | None:
    """Return the call that hid the outcome, as a recording of a tool with no rule does."""

    def is_hidden(episode: Episode) -> bool:
        return OutcomeSummary.of(episode.outcome).changes is None

    if not is_hidden(final):
        return None
    lengths = range(2, len(attempt.messages) + 1)
    shown = bisect_left(lengths, True, key=lambda n: is_hidden(attempt.rewound_to(n).episode(None)))
    return Interruption(attempt, "unknown effect", shown + 1)


def _texts(value: Json) -> list[str]:
    return [as_text(leaf) for leaf in leaves(value) if leaf != ""]


def _says(text: str, messages: list[str]) -> bool:
    return any(Comparison().occurs(text, message) for message in messages)
