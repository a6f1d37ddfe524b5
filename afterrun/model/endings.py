"""Words for how a turn ended, shared by its grades and the pages that show it."""

from afterrun.model.transcript import EndReason, Transcript

OUTAGE = "an outage of the model's provider ended the turn"
CUT_BY: dict[EndReason | None, str] = {
    "length": "the model's limit on tokens",
    "filtered": "the provider's content filter",
}
_OTHERS: dict[EndReason | None, str] = {
    "paused": "the turn is paused, waiting for approval or input",
    "cancelled": "the turn was cancelled by its caller or a guardrail",
    "unknown": "the trace does not show how the turn ended",
}


def how_it_ended(transcript: Transcript) -> str | None:
    """None for a turn that ran its course."""
    reason = transcript.end_reason
    if reason == "outage":
        return f"{OUTAGE}: {transcript.error}"
    cut = f"its last reply was cut by {CUT_BY[reason]}" if reason in CUT_BY else None
    if transcript.error is not None:
        return f"the agent crashed{f' after {cut}' if cut else ''}: {transcript.error}"
    return f"the turn ended, but {cut}" if cut else _OTHERS.get(reason)
