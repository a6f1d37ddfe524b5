"""Graders of how a turn ended."""

from afterrun.errors import Unknown
from afterrun.model.endings import CUT_BY, OUTAGE, how_it_ended
from afterrun.model.grading import Episode, Grade
from afterrun.model.replies import after_thinking, visible

_BLANKS = "\0\u3164\u2800\ufe0f"
"""These show as nothing, though Unicode counts them as neither spaces nor formatting."""


def no_crash(episode: Episode) -> Grade:
    transcript = episode.transcript
    if transcript.end_reason in ("outage", "cancelled", "unknown"):
        raise Unknown(how_it_ended(transcript))
    if transcript.error is not None:
        return Grade("fail", how_it_ended(transcript) or "")
    return Grade("pass", how_it_ended(transcript) or "no error ended the turn")


def no_empty_answer(episode: Episode) -> Grade:
    transcript, reason = episode.transcript, episode.transcript.end_reason
    if transcript.final_message is None or transcript.error is not None:
        if reason == "paused":
            return Grade("pass", "the turn is paused, so no answer is due yet")
        # A crash is `no_crash`'s failure, and is not counted twice.
        raise Unknown(_why_no_answer(episode))
    cut = f", and was cut by {CUT_BY[reason]}" if reason in CUT_BY else ""
    if visible(after_thinking(transcript.final_message)).strip(_BLANKS):
        return Grade("pass", f"the answer has text{cut}")
    return Grade("fail", f"the answer is empty{cut}")


def _why_no_answer(episode: Episode) -> str:
    transcript = episode.transcript
    if transcript.error is not None:
        return OUTAGE if transcript.end_reason == "outage" else "the agent crashed"
    if ending := how_it_ended(transcript):
        return f"the trace holds no answer: {ending}"
    if transcript.messages and transcript.messages[-1].tool_calls:
        return "the turn ends with a tool call, and the trace holds no answer"
    return "the trace holds no answer"
