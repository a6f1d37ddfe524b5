"""Reads the first schema of Google's Agent Development Kit.

Later ones use the GenAI conventions.
"""

from afterrun.collector.attributes import error_message, mapping, text
from afterrun.collector.messages import read_request, read_response, read_result
from afterrun.collector.steps import Dialect, Step, ToolRun, merge_calls
from afterrun.model.spans import Span

_KEY = "gcp.vertex.agent."


def read(span: Span) -> Step | None:
    attributes = span.attributes
    arguments = attributes.get(f"{_KEY}tool_call_args")
    if arguments is not None:
        if arguments == "N/A":  # the span that only sums up parallel calls
            return None
        # With content capture off, both are an empty object.
        result = read_result(mapping(attributes.get(f"{_KEY}tool_response")) or None)
        return ToolRun(
            name=text(attributes, "gen_ai.tool.name") or span.name.removeprefix("execute_tool "),
            arguments=mapping(arguments) or ({} if result else None),
            result=result,
            error=error_message(span, result and result.value),
        )
    request = attributes.get(f"{_KEY}llm_request")
    if request in (None, "{}"):
        return None
    return merge_calls(read_response(attributes.get(f"{_KEY}llm_response")), read_request(request))


DIALECT = Dialect(
    "google-adk",
    read,
    "set ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS=true",
    (_KEY,),
    signs=(_KEY,),
)
