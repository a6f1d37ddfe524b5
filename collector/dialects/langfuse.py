"""Reads Langfuse's observations."""

from afterrun.collector.attributes import error_message, mapping, number, settings, text, under
from afterrun.collector.messages import (
    read_arguments,
    read_request,
    read_response,
    read_result,
    read_run_input,
    read_run_output,
)
from afterrun.collector.steps import (
    AgentRun,
    Dialect,
    ModelCall,
    Retrieval,
    Step,
    ToolRun,
    merge_calls,
    read_usage,
)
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
            return merge_calls(stated, read_response(returned), read_request(given))
        case "tool":
            flagged = (
                (text(seen, "status_message") or "error") if seen.get("level") == "ERROR" else None
            )
            return ToolRun(
                name=span.name,
                arguments=read_arguments(given),
                result=read_result(returned),
                error=flagged or error_message(span),
            )
        case "retriever":
            return Retrieval(read_run_input(given), decoded(returned))
        case "agent" | "chain" | "span" if "gen_ai.operation.name" not in span.attributes:
            name = span.name if kind.lower() == "agent" else None
            return AgentRun(name, read_run_input(given), read_run_output(returned))
    return None


DIALECT = Dialect(
    "langfuse",
    read,
    "leave capture_input and capture_output on, and LANGFUSE_OBSERVE_DECORATOR_IO_CAPTURE_ENABLED",
    prefixes=("langfuse.",),
    metadata=("langfuse.trace.metadata", "langfuse.observation.metadata"),
    signs=("langfuse.",),
)
