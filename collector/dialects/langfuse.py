"""Langfuse's observations."""

from afterrun.collector.attributes import error_of, mapping, number, settings, text, under
from afterrun.collector.otlp.bodies import answered_in, asked_in, read_request, read_response
from afterrun.collector.parts import read_arguments, read_result
from afterrun.collector.steps import AgentRun, Dialect, ModelCall, Retrieval, Step, ToolRun, merged
from afterrun.collector.tokens import read_usage
from afterrun.model.spans import Span
from afterrun.model.values import decoded


def read(span: Span) -> Step | None:
    if not (kind := text(span.attributes, "langfuse.observation.type")):
        return None
    seen = under(span.attributes, "langfuse.observation.")
    given, returned = seen.get("input"), seen.get("output")
    match kind.lower():
        case "generation":
            counts = mapping(seen.get("usage_details"))
            flat = "input" in counts  # Langfuse's own keys never overlap
            stated = ModelCall(
                model=text(seen, "model.name"),
                settings=settings(mapping(seen.get("model.parameters"))),
                usage=read_usage(counts, cache_apart=flat, reasoning_apart=flat),
                cost_usd=number(mapping(seen.get("cost_details")), "total", "total_cost"),
            )
            return merged(stated, read_response(returned), read_request(given))
        case "tool":
            flagged = (
                (text(seen, "status_message") or "error") if seen.get("level") == "ERROR" else None
            )
            return ToolRun(
                name=span.name,
                arguments=read_arguments(given),
                result=read_result(returned),
                error=flagged or error_of(span),
            )
        case "retriever":
            return Retrieval(asked_in(given), decoded(returned))
        case "agent" | "chain" | "span" if "gen_ai.operation.name" not in span.attributes:
            name = span.name if kind.lower() == "agent" else None
            return AgentRun(name, asked_in(given), answered_in(returned))
    return None


DIALECT = Dialect(
    "langfuse",
    read,
    "leave capture_input and capture_output on, and LANGFUSE_OBSERVE_DECORATOR_IO_CAPTURE_ENABLED",
    prefixes=("langfuse.",),
    metadata=("langfuse.trace.metadata", "langfuse.observation.metadata"),
    signs=("langfuse.",),
)
