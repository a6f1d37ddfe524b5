"""A trial is stored under the same redaction as a trace: an agent may say its own keys."""

from dataclasses import replace

from pydantic import TypeAdapter

from afterrun.collector.redaction import Redactor
from afterrun.model.trials import Trial

_TRIAL = TypeAdapter(Trial)
_HOLD_TEXT = (
    *("session_id", "user_id", "attributes", "system_prompt", "history", "messages"),
    *("input", "final_message"),
)


def redacted_trial(trial: Trial, redactor: Redactor) -> Trial:
    plain = _TRIAL.dump_python(trial, mode="json")
    # Only the values: a field that the user names must not match one of the model's own keys.
    texts = [plain["transcript"].pop(key) for key in _HOLD_TEXT]
    reasons = [grade.reason for grade in trial.grades]
    *texts, outcome, reason, reasons = redactor.value(
        [*texts, plain["outcome"], trial.reason, reasons]
    )
    plain["transcript"] |= dict(zip(_HOLD_TEXT, texts, strict=True))
    cleaned = _TRIAL.validate_python(plain | {"outcome": outcome, "reason": reason})
    grades = [replace(g, reason=r) for g, r in zip(trial.grades, reasons, strict=True)]
    return replace(cleaned, grades=grades)
