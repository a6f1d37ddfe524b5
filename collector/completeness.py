"""What a trace lacks, and the setting that would supply it."""

from afterrun.collector.messages import is_cut
from afterrun.collector.steps import ModelCall, ToolRun
from afterrun.collector.timeline import Placed, Timeline
from afterrun.model.spans import Span
from afterrun.model.transcript import Transcript


def has_root(spans: list[Span]) -> bool:
    return any(span.parent_span_id is None for span in spans)


def note_what_is_missing(transcript: Transcript, timeline: Timeline) -> None:
    calls = [(p, p.step) for p in timeline.steps if isinstance(p.step, ModelCall) and not p.failed]
    unheard = [p for p, call in calls if not any(s.text or s.results for s in call.inputs)]
    silent = [p for p, call in calls if call.reply is None]
    dropped = [p for p in timeline.steps if p.span.dropped_attributes or p.span.dropped_events]
    cut = any(map(_has_cut_text, timeline.steps))

    missing = []
    if dropped:
        missing.append(
            "the exporter dropped attributes or events: raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT "
            "and OTEL_SPAN_EVENT_COUNT_LIMIT, for example to 10000"
        )
    if cut:
        missing.append("text was cut short: raise or unset OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT")
    if timeline.hidden_by:
        missing.append(f"the sender hid some text: {timeline.hidden_by.CAPTURE}")
    if not missing and (blank := unheard + silent):
        missing.append(f"messages were not captured: {blank[0].dialect.CAPTURE}")
    if not has_root(timeline.spans) and not timeline.spans[0].has_remote_parent:
        missing.append(
            "the root span never arrived, so steps may be missing: shut the tracer provider down "
            "before the process exits, and export every service's spans here"
        )
    transcript.complete = not missing
    transcript.calls_known = bool(timeline.of_kind(ToolRun)) or not (silent or dropped)
    transcript.history_known = not (unheard or dropped or (cut and transcript.input is None))
    transcript.warnings += missing + [
        f"the arguments of {call.name} are not a JSON object and were kept as they came"
        for call in transcript.tool_calls
        if call.arguments is not None and not isinstance(call.arguments, dict)
    ]


def _has_cut_text(placed: Placed) -> bool:
    """A model's own broken arguments look the same, and are reported as such instead."""
    return any(
        isinstance(value, str) and not value.endswith(("}", "]")) and is_cut(value)
        for key, value in placed.span.attributes.items()
        if not key.endswith("arguments")
    )
