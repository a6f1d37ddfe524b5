"""What a trace lacks, and the setting that would supply it."""

from afterrun.collector.messages import is_cut
from afterrun.collector.placeholders import Missing
from afterrun.collector.steps import Dialect, ModelCall, Placed, Said, ToolRun
from afterrun.collector.timeline import Timeline
from afterrun.model.spans import Span
from afterrun.model.transcript import Transcript

OBJECT_WARNING = (
    "an object such as a stream was recorded in place of its content: record the text, "
    "once it has been awaited or read"
)


def has_root(spans: list[Span]) -> bool:
    return any(span.parent_span_id is None for span in spans)


def lacks_root(timeline: Timeline) -> bool:
    return not has_root(timeline.spans) and not timeline.spans[0].has_remote_parent


def note_what_is_missing(transcript: Transcript, timeline: Timeline) -> None:
    calls = [(placed, call) for placed, call in timeline.of_kind(ModelCall) if not placed.failed]
    heard = any(said.text for _, call in calls for said in call.inputs)
    silent = [placed for placed, call in calls if _is_unheard(call.reply)]
    dropped = [p for p in timeline.steps if p.span.dropped_attributes or p.span.dropped_events]
    cut = any(map(_has_cut_text, timeline.steps))
    tool_runs = timeline.of_kind(ToolRun)
    blank = silent + [placed for placed, _ in calls if not heard and transcript.input is None]
    if any(call.arguments is None for call in transcript.tool_calls):
        blank += [placed for placed, _ in [*calls, *tool_runs]]

    missing = []
    if dropped:
        missing.append(
            "the exporter dropped attributes or events: raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT "
            "and OTEL_SPAN_EVENT_COUNT_LIMIT, for example to 10000"
        )
    if cut:
        missing.append("text was cut short: raise or unset OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT")
    hidden = _hidden(transcript, timeline)
    if masking := timeline.hidden_by or hidden.get("masked"):
        missing.append(f"the sender hid some text: turn off any masking, and {masking.capture}")
    if "object" in hidden:
        missing.append(OBJECT_WARNING)
    if not missing and blank:
        missing.append(f"messages were not captured: {blank[0].dialect.capture}")
    if lacks_root(timeline):
        missing.append(
            "the root span never arrived, so steps may be missing: shut the tracer provider down "
            "before the process exits, and export every service's spans here"
        )
    transcript.complete = not missing
    transcript.calls_known = bool(tool_runs) or (
        bool(transcript.llm_calls) and not (silent or dropped)
    )
    # A session's earlier turns are traces too, so they are known even if this one hides them.
    transcript.history_known = not (dropped or (cut and transcript.input is None)) and (
        heard or not calls or transcript.session_id is not None
    )
    transcript.warnings += missing + [
        f"the arguments of {call.name} are not a JSON object and were kept as they came"
        for call in transcript.tool_calls
        if call.arguments is not None and not isinstance(call.arguments, dict)
    ]


def _is_unheard(reply: Said | None) -> bool:
    return reply is None or bool(reply.hidden and not reply.calls)


def _hidden(transcript: Transcript, timeline: Timeline) -> dict[Missing, Dialect]:
    """What stands in for content, with its sender. Another span may hold a tool's real result."""
    found: dict[Missing | None, Dialect] = {}
    lacks_results = not all(c.answered for c in transcript.tool_calls + transcript.history_calls)
    for placed, call in timeline.of_kind(ModelCall):
        for said in [*call.inputs, call.reply] if call.reply else call.inputs:
            found[said.hidden] = placed.dialect
            if lacks_results:
                found |= {result.hidden: placed.dialect for result in said.results}
    for placed, run in timeline.of_kind(ToolRun) if lacks_results else ():
        found[run.result.hidden if run.result else None] = placed.dialect
    return {kind: dialect for kind, dialect in found.items() if kind}


def _has_cut_text(placed: Placed) -> bool:
    """A model's own broken arguments look the same, and are reported as such instead."""
    attributes = placed.span.attributes
    for key, value in attributes.items():
        is_open = type(value) is str and value[:1] in "{[" and value[-1:] not in "}]"
        if is_open and not key.endswith("arguments") and is_cut(value):
            return True
    return attributes.get("body_truncated") in (True, "true")
