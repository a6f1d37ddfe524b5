"""After a trial: was it the model's provider, and not the agent, that ended it this way?"""

import re

from afterrun.collector.endings import CUT_WARNINGS
from afterrun.collector.exceptions import has_failed, raised_in
from afterrun.collector.finish_reasons import finish_in
from afterrun.collector.steps import ModelCall
from afterrun.collector.timeline import read_timeline
from afterrun.errors import AfterrunError
from afterrun.model.provider_errors import Trouble, advice, trouble_in_text
from afterrun.replay.trials.attempt import Attempt, Ending

Shown = tuple[Trouble, str]
"""The kind of trouble, and the words that show it."""

# What Python and Node print after the first line of an uncaught exception.
_GOES_ON = re.compile(r"\s|$|[}\]]|Node\.js v\d|For more information check: ")


def ending_after(ending: Ending, attempt: Attempt, shown: Shown | None) -> Ending:
    """Raises AfterrunError where every further trial would end the same way.

    An agent that apologises for an outage was no more tested than one that crashes on it.
    """
    if ending.kind == "broken" or not (shown := shown or _in_spans(attempt)):
        return ending
    trouble, cause = shown
    if trouble == "outage":
        return Ending("outage", f"a provider was not available: {cause}")
    unlisted = ", and list its variable under `env` in afterrun.yaml if the agent does not get it"
    raise AfterrunError(
        f"the run was stopped, since the agent cannot use its model: {advice(trouble, cause)}"
        f"{unlisted if trouble == 'key' else ''}."
    )


def in_standard_error(complaints: str, attempt: Attempt) -> Shown | None:
    """Only the last error counts, since the agent may have got over the earlier ones."""
    lines = complaints.splitlines()
    starts = [at for at, line in enumerate(lines) if not _GOES_ON.match(line)]
    if not starts:
        return None
    error = "\n".join(lines[starts[-1] :]).strip()
    if any(call.error and call.error in error for call in attempt.calls):
        return None  # a tool's refusal, which may have the words of an outage
    trouble = trouble_in_text(error)
    return (trouble, lines[starts[-1]][:1000]) if trouble else None


def _in_spans(attempt: Attempt) -> Shown | None:
    """The last call to a model tells, since a retry or another model may have made up for one."""
    calls = [placed.span for placed, _ in read_timeline(attempt.telemetry).of_kind(ModelCall)]
    last = max(calls, key=lambda span: span.end_ns, default=None)
    if last is None or not has_failed(last) or not (raised := raised_in(last)):
        return None
    # The JavaScript SDKs start a message with its status, and some senders make it the type.
    stated = (
        f"{raised.type} {last.attributes.get('http.response.status_code')} {raised.message[:4]}"
    )
    status = int(found[0]) if (found := re.search(r"\b[45]\d\d\b", stated)) else 0
    trouble = trouble_in_text(str(raised), is_from_model=True, status=status)
    if trouble or raised.is_transient:
        return trouble or "outage", str(raised)
    return None


def warn_of_cuts(attempt: Attempt, finishes: list[str]) -> None:
    """From the provider's own words for why each reply ended, unless the spans tell it too."""
    seen = {finish_in({"finish_reason": word}) for word in finishes}
    if seen & CUT_WARNINGS.keys():
        seen -= {call.finish for _, call in read_timeline(attempt.telemetry).of_kind(ModelCall)}
        attempt.warnings += [words for finish, words in CUT_WARNINGS.items() if finish in seen]
