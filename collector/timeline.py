"""A trace's spans as steps in order of time, each told once."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from afterrun.collector.attributes import error_of, text
from afterrun.collector.dialects import DIALECTS, Dialect
from afterrun.collector.steps import AgentRun, ModelCall, Step, ToolRun, fill_in
from afterrun.model.spans import Span

_PLACEHOLDERS = ("__REDACTED__", "<REDACTED>", "[REDACTED]")


@dataclass(slots=True, eq=False)
class Placed:
    """A step, and where in the trace it stands."""

    span: Span
    step: Step
    dialect: Dialect
    agent: str | None = None
    within_tool: "Placed | None" = None
    within_model_call: "Placed | None" = None
    outermost: bool = False

    @property
    def failed(self) -> bool:
        return error_of(self.span) is not None


@dataclass
class Timeline:
    spans: list[Span]
    """Parents before their children, siblings by their start."""
    steps: list[Placed] = field(default_factory=list)
    hidden_by: Dialect | None = None
    """The dialect whose sender put placeholders where text would be."""

    def of_kind(self, kind: type[Step]) -> list[Placed]:
        return [placed for placed in self.steps if isinstance(placed.step, kind)]


def read_timeline(spans: list[Span]) -> Timeline:
    timeline = Timeline(_in_tree_order(spans))
    nearest: dict[str | None, Placed | None] = {}
    for span in timeline.spans:
        above = nearest.get(span.parent_span_id)
        visible = _without_placeholders(span)
        placed = _read(visible)
        nearest[span.span_id] = placed or above
        if placed:
            _place(placed, above)
            timeline.steps.append(placed)
            if visible is not span:
                timeline.hidden_by = placed.dialect
    # The sort is stable, so the tree's order settles the ties that coarse clocks make.
    timeline.steps = sorted(_once_each(timeline.steps), key=lambda placed: placed.span.start_ns)
    return timeline


def _in_tree_order(spans: list[Span]) -> list[Span]:
    """Also takes what is not a tree: repeated spans, missing parents and cycles."""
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
    kept = {key: value for key, value in span.attributes.items() if value not in _PLACEHOLDERS}
    return span if len(kept) == len(span.attributes) else replace(span, attributes=kept)


def _read(span: Span) -> Placed | None:
    placed = None
    for dialect in DIALECTS:
        if (step := dialect.read(span)) is None:
            continue
        if placed is None:
            placed = Placed(span, step, dialect)
        elif type(step) is type(placed.step):
            fill_in(placed.step, step)
    return placed


def _place(placed: Placed, above: Placed | None) -> None:
    own_name = placed.step.name if isinstance(placed.step, AgentRun) else None
    placed.agent = own_name or text(placed.span.attributes, "gen_ai.agent.name")
    placed.outermost = above is None
    if above is None:
        return
    placed.agent = placed.agent or above.agent
    placed.within_tool = above if isinstance(above.step, ToolRun) else above.within_tool
    if isinstance(above.step, ModelCall):
        placed.within_model_call = above
    elif not isinstance(above.step, ToolRun):
        placed.within_model_call = above.within_model_call


def _once_each(steps: list[Placed]) -> list[Placed]:
    """A framework and the client library under it often both report the same call."""
    dropped: set[Placed] = set()
    by_response: dict[str, Placed] = {}
    inner_calls: dict[Placed, list[Placed]] = defaultdict(list)
    for placed in reversed(steps):  # children first
        step, tool = placed.step, placed.within_tool
        if isinstance(step, ModelCall):
            if inner := inner_calls[placed]:
                dropped.add(placed)
                if len(inner) == 1:
                    fill_in(inner[0].step, step)
            elif (twin := by_response.get(step.response_id or "")) and _overlap(twin, placed):
                dropped.add(placed)
                fill_in(twin.step, step)
            else:
                inner = [placed]
                if step.response_id:
                    by_response[step.response_id] = placed
            if placed.within_model_call:
                inner_calls[placed.within_model_call] += inner[:2]
        elif isinstance(step, ToolRun) and tool and _same_call(step, tool.step):
            dropped.add(placed)
            fill_in(tool.step, step)
    return [placed for placed in steps if placed not in dropped]


def _overlap(one: Placed, other: Placed) -> bool:
    """Local and scripted models give every reply the same id, so that alone proves nothing."""
    return one.span.start_ns < other.span.end_ns and other.span.start_ns < one.span.end_ns


def _same_call(inner: ToolRun, outer: Step) -> bool:
    if not isinstance(outer, ToolRun) or inner.name != outer.name:
        return False
    both_known = isinstance(inner.arguments, dict) and isinstance(outer.arguments, dict)
    return not both_known or bool(inner.arguments == outer.arguments)
