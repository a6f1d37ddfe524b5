"""LangSmith's OpenTelemetry mode: each run's inputs and outputs as JSON."""

from afterrun.collector.attributes import error_of, mapping, text
from afterrun.collector.otlp.bodies import answered_in, asked_in, read_request, read_response
from afterrun.collector.parts import read_arguments, read_result
from afterrun.collector.steps import AgentRun, Dialect, Retrieval, Step, ToolRun, merged
from afterrun.collector.tokens import read_usage
from afterrun.model.spans import Span
from afterrun.model.values import Json, decoded


def read(span: Span) -> Step | None:
    attributes = span.attributes
    given, returned = attributes.get("gen_ai.prompt"), attributes.get("gen_ai.completion")
    match (text(attributes, "langsmith.span.kind") or "").lower():
        case "llm":
            call = merged(read_response(returned), read_request(given))
            call.usage = (
                read_usage(attributes.get("langsmith.metadata.usage_metadata")) or call.usage
            )
            return call
        case "tool":
            return ToolRun(
                name=text(attributes, "gen_ai.tool.name") or span.name,
                arguments=read_arguments(given),
                result=read_result(_output(returned)),
                error=error_of(span),
            )
        case "retriever":
            return Retrieval(asked_in(given), _output(returned))
        case "chain":
            return AgentRun(input=asked_in(given), output=answered_in(returned))
    return None


def _output(returned: Json) -> Json:
    """What is not an object is wrapped in one, and hidden outputs leave an empty one."""
    outputs = mapping(returned)
    if outputs.keys() in ({"output"}, {"documents"}):
        return next(iter(outputs.values()))
    return decoded(returned) or None


DIALECT = Dialect(
    "langsmith",
    read,
    "unset LANGSMITH_HIDE_INPUTS and LANGSMITH_HIDE_OUTPUTS",
    prefixes=("langsmith.",),
    metadata=("langsmith.metadata",),
    signs=("langsmith.",),
)
