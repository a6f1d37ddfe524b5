"""Reads the Model Context Protocol's spans. A client's and a server's can report the same call."""

from afterrun.collector.attributes import error_message, text
from afterrun.collector.dialects.genai import CAPTURE_ADVICE
from afterrun.collector.messages import read_arguments, read_result
from afterrun.collector.steps import Dialect, Step, ToolRun
from afterrun.model.spans import Span


def read(span: Span) -> Step | None:
    attributes = span.attributes
    if attributes.get("mcp.method.name") != "tools/call":
        return None
    # The convention names a span `tools/call NAME`, and SDKs put words of their own before that.
    name = text(attributes, "gen_ai.tool.name") or span.name.rpartition("tools/call ")[2]
    result = read_result(attributes.get("gen_ai.tool.call.result"))
    request = text(attributes, "jsonrpc.request.id")
    return ToolRun(
        name=name,
        arguments=read_arguments(attributes.get("gen_ai.tool.call.arguments")),
        result=result,
        error=error_message(span, result and result.value),
        request_id=request and f"{name} {request}",
    )


DIALECT = Dialect(
    "mcp",
    read,
    CAPTURE_ADVICE,
    prefixes=("mcp.", "jsonrpc.", "rpc."),
    signs=("mcp.method.name",),
)
