"""What failures have in common when they are the same failure."""

import hashlib
import re
from dataclasses import dataclass
from itertools import groupby

from afterrun.model.grading import Grade
from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import ToolCall, Transcript
from afterrun.model.values import as_text, dump_json, leaves

_PATH_STEPS = 2
# An HTTP status is the kind of error, not a particular of it. A price can look like one.
_STATUS_OR_PARTICULAR = re.compile(
    r"(?P<status>(?:^|(?i:\b(?:http\w*|status\w*|code|\w*error))\W{1,3})[45][02]\d\b)"
    r"|[^\s\"'{}]*[\d@][^\s\"',}]*"
)


@dataclass(frozen=True)
class Cause:
    service: str | None
    grader: str
    tool: str | None
    """The one that the grade blames, or else the last that gave an error."""
    error: str | None
    """That call's, without the values that differ from one customer to the next."""
    path: list[str]
    """The last tools up to there, with repeats folded."""

    @classmethod
    def of(cls, transcript: Transcript, grade: Grade) -> "Cause":
        if grade.layer == "cost":  # which call went over the limit is chance
            return cls(transcript.service, grade.grader, None, None, [])
        if grade.grader == "no_empty_answer":  # its reason tells a cut reply from a blank one
            return cls(transcript.service, grade.grader, None, grade.reason, [])
        if grade.grader == "no_crash" and transcript.error:
            given = [call.arguments for call in transcript.tool_calls]
            words = _generic_error(ToolCall("", given, error=transcript.error))
            return cls(transcript.service, grade.grader, None, words, [])
        calls, step = transcript.tool_calls, grade.step
        if step is None or step >= len(calls):
            step = next((at for at in reversed(range(len(calls))) if is_refusal(calls[at])), None)
        blamed = None if step is None else calls[step]
        taken = calls if step is None else calls[: step + 1]
        return cls(
            transcript.service,
            grade.grader,
            blamed.name if blamed else None,
            _generic_error(blamed) if blamed and is_refusal(blamed) else None,
            [name for name, _ in groupby(call.name for call in taken)][-_PATH_STEPS:],
        )

    @property
    def id(self) -> str:
        # An error says what went wrong, and many paths lead to it.
        parts = [self.service, self.grader, self.tool, self.error, [] if self.error else self.path]
        return hashlib.sha256(dump_json(parts).encode()).hexdigest()[:8]


def _generic_error(call: ToolCall) -> str:
    words = (call.error or as_text(call.result))[:1000]
    for given in leaves(call.arguments):
        if isinstance(given, str) and len(given) > 2:
            words = re.sub(rf"(?<!\w){re.escape(given[:1000])}(?!\w)", "_", words)
    general = _STATUS_OR_PARTICULAR.sub(lambda found: found["status"] or "_", words)
    return " ".join(general.split())[:120]
