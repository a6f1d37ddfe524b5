"""Reads a LangGraph graph as an agent, which its span does not say under any instrumentation."""

from dataclasses import replace

from afterrun.collector.attributes import mapping, text
from afterrun.collector.steps import AgentRun, Dialect, Step
from afterrun.model.spans import Batch, Span

GRAPH = "langgraph_graph"
_UNNAMED = "LangGraph"


def prepare(trace: Batch) -> Batch:
    """Mark the spans of graphs.

    Only nodes can be recognised, so a graph is found as their parent.
    """
    by_id = {span.span_id: span for span in trace.spans}
    graphs = {
        parent.span_id
        for span in trace.spans
        if _metadata(span, "langgraph_node") == _name(span)
        and (parent := by_id.get(span.parent_span_id or ""))
        # What runs inside a node can have the node's name too, but shares its namespace.
        and _metadata(parent, "langgraph_checkpoint_ns")
        != _metadata(span, "langgraph_checkpoint_ns")
    }
    spans = [
        replace(span, attributes=span.attributes | {GRAPH: _name(span)})
        if span.span_id in graphs
        else span
        for span in trace.spans
    ]
    return Batch(spans, trace.logs)


def read(span: Span) -> Step | None:
    name = text(span.attributes, GRAPH)
    return None if name in (None, _UNNAMED) else AgentRun(name)


def _name(span: Span) -> str:
    return text(span.attributes, "traceloop.entity.name") or span.name


def _metadata(span: Span, key: str) -> str | None:
    flat = (f"traceloop.association.properties.{key}", f"langsmith.metadata.{key}")
    return text(span.attributes, *flat) or text(mapping(span.attributes.get("metadata")), key)


DIALECT = Dialect(
    "langgraph",
    read,
    "turn on the content in its instrumentation",
    prefixes=("langgraph_", "checkpoint_"),
    prepare=prepare,
    signs=("langgraph", "metadata"),
)
