"""A trial is stored under the same redaction as a trace: an agent may say its own keys."""

from pydantic import TypeAdapter

from afterrun.collector.redaction import Redactor
from afterrun.model.results import Trial

_TRIAL = TypeAdapter(Trial)
_HOLD_TEXT = (
    *("session_id", "user_id", "attributes", "system_prompt", "input", "final_message", "error"),
)


def redacted_trial(trial: Trial, redactor: Redactor) -> Trial:
    plain = _TRIAL.dump_python(trial, mode="json")
    transcript, outcome = plain["transcript"], plain["outcome"]
    messages = transcript["history"] + transcript["messages"]
    # Only the values: a field that the user names must not match one of the model's own keys.
    places = [
        (holder, key)
        for holders, keys in (
            ([transcript], _HOLD_TEXT),
            (messages, ("content", "reasoning")),
            (
                [call for m in messages for call in m["tool_calls"]],
                ("arguments", "result", "error"),
            ),
            (outcome["changes"] or [], ("path", "before", "after")),
            ([outcome], ("unknown",)),
            ([plain, *plain["grades"]], ("reason",)),
        )
        for holder in holders
        for key in keys
    ]
    cleaned = redactor.value([holder[key] for holder, key in places])
    for (holder, key), value in zip(places, cleaned, strict=True):
        holder[key] = value
    return _TRIAL.validate_python(plain)
