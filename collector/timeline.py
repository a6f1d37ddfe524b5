"""A trace's spans as steps in order of time, each told once."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from afterrun.collector.attributes import text
from afterrun.collector.dialects import DIALECTS
from afterrun.collector.duplicates import once_each
from afterrun.collector.finish_reasons import finish_in
from afterrun.collector.messages import forget_inputs
from afterrun.collector.placeholders import WHOLE_ATTRIBUTES
from afterrun.collector.steps import AgentRun, Dialect, ModelCall, Placed, StepT, ToolRun, fill_in
from afterrun.model.spans import Batch, Span

_SIGNS = [(sign, dialect) for dialect in DIALECTS for sign in dialect.signs]


@dataclass
class Timeline:
    spans: list[Span]
    """Parents before their children, siblings by their start."""
    steps: list[Placed] = field(default_factory=list)
    hidden_by: Dialect | None = None
    """The dialect whose sender put placeholders where text would be."""
    _by_kind: dict[type, list[tuple[Placed, Any]]] = field(default_factory=dict)

    def of_kind(self, kind: type[StepT]) -> list[tuple[Placed, StepT]]:
        if kind not in self._by_kind:
            self._by_kind[kind] = [(p, p.step) for p in self.steps if isinstance(p.step, kind)]
        return self._by_kind[kind]

    @cached_property
    def start_ns(self) -> int | None:
        return min((span.start_ns for span in self.spans if span.start_ns), default=None)


def read_timeline(trace: Batch) -> Timeline:
    dialects = _likely_dialects(trace)
    timeline = Timeline(_in_tree_order(_with_their_logs(trace, dialects)))
    nearest: dict[str | None, Placed | None] = {}
    for span in timeline.spans:
        above = nearest.get(span.parent_span_id)
        visible = _without_placeholders(span)
        placed = _read(visible, dialects)
        nearest[span.span_id] = placed or above
        if placed:
            _place(placed, above)
            timeline.steps.append(placed)
            if visible is not span:
                timeline.hidden_by = placed.dialect
    forget_inputs()
    timeline.steps = once_each(timeline.steps)
    return timeline


def _likely_dialects(trace: Batch) -> list[Dialect]:
    """A sign may start or end with a space, as each name and key here does."""
    if trace.logs or any(span.events for span in trace.spans):
        return DIALECTS
    words: set[str] = set()
    for span in trace.spans:
        words.update(span.attributes)
        words.add(span.name)
    text = f" {' '.join(words)} "
    shown = [dialect for sign, dialect in _SIGNS if sign in text]
    return list(dict.fromkeys(shown))


def _with_their_logs(trace: Batch, dialects: list[Dialect]) -> list[Span]:
    """A log record about a span is one more of its events."""
    once = {log.digest: log for log in trace.logs}.values()
    spans = list({span.span_id: span for span in trace.spans}.values())
    trace = Batch(spans, sorted(once, key=lambda log: log.event.time_ns))
    for dialect in dialects:
        trace = dialect.prepare(trace) if dialect.prepare else trace
    logged = defaultdict(list)
    for log in trace.logs:
        logged[log.span_id].append(log.event)
    return [
        replace(span, events=span.events + logged[span.span_id]) if span.span_id in logged else span
        for span in trace.spans
    ]


def _in_tree_order(spans: list[Span]) -> list[Span]:
    """Also takes what is not a tree: missing parents and cycles."""
    by_time = sorted(spans, key=lambda span: (span.start_ns, span.end_ns, span.span_id))
    waiting = {span.span_id: span for span in by_time}
    children = defaultdict(list)
    for span in reversed(by_time):
        children[span.parent_span_id].append(span)
    tops = [span for span in by_time if span.parent_span_id not in waiting]
    stack, ordered = [*reversed(by_time), *reversed(tops)], []
    while stack:
        if next_span := waiting.pop(stack.pop().span_id, None):
            ordered.append(next_span)
            stack += children[next_span.span_id]
    return ordered


def _without_placeholders(span: Span) -> Span:
    if not any(map(WHOLE_ATTRIBUTES.__contains__, span.attributes.values())):
        return span
    kept = {key: value for key, value in span.attributes.items() if value not in WHOLE_ATTRIBUTES}
    return replace(span, attributes=kept)


def _read(span: Span, dialects: list[Dialect]) -> Placed | None:
    placed = None
    for dialect in dialects:
        if (step := dialect.read(span)) is None:
            continue
        if placed is None:
            placed = Placed(span, step, dialect)
        elif type(step) is type(placed.step):
            fill_in(placed.step, step)
    if placed and isinstance(call := placed.step, ModelCall):
        of_reply = call.reply.finish if call.reply else None
        call.finish = finish_in(span.attributes) or call.finish or of_reply
    return placed


def _place(placed: Placed, above: Placed | None) -> None:
    own_name = placed.step.name if isinstance(placed.step, AgentRun) else None
    placed.agent = own_name or text(placed.span.attributes, "gen_ai.agent.name", "agent_id")
    placed.outermost = above is None
    if above is None:
        return
    placed.agent = placed.agent or above.agent
    placed.within_tool = above if isinstance(above.step, ToolRun) else above.within_tool
    placed.depth = above.depth + isinstance(above.step, ToolRun)
    if isinstance(above.step, ModelCall):
        placed.within_model_call = above
    elif not isinstance(above.step, ToolRun):
        placed.within_model_call = above.within_model_call
