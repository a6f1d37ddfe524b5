"""`init` and `serve`."""

from contextlib import suppress
from pathlib import Path

import click

from afterrun.cli.command import Command, wait_for_interrupt
from afterrun.cli.output import say

_STARTING_CONFIG = """\
# The function that `afterrun run` tests. It takes the user's message and returns the answer.
# agent: my_package.agent:answer

# The graders of every live trace. `afterrun promote` copies them into each new task.
live:
  - defaults    # crashes, empty answers, false claims, loops, invalid arguments, tool errors
  - max_calls: 20
  # - called_before: {first: get_order, then: update_address}
  # - my_own_grader    # a function in evals/graders.py, marked with @afterrun.grader
"""

_NEXT_STEPS = """
Start the collector:

  afterrun serve

Then run your agent with its OpenTelemetry exporter pointed there:

  export OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318
  export OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf

OpenTelemetry's own instrumentations leave message text out unless you also set:

  export OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental
  export OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY

If your traces already go somewhere else, add Afterrun as a second exporter instead.

In Python:

  from opentelemetry import trace
  from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
  from opentelemetry.sdk.trace.export import BatchSpanProcessor

  exporter = OTLPSpanExporter("http://127.0.0.1:4318/v1/traces")
  trace.get_tracer_provider().add_span_processor(BatchSpanProcessor(exporter))

In Node, in the spanProcessors of your NodeSDK or NodeTracerProvider:

  new BatchSpanProcessor(new OTLPTraceExporter({ url: "http://127.0.0.1:4318/v1/traces" }))

In an OpenTelemetry Collector, add this exporter and list it in the traces and logs pipelines:

  exporters:
    otlphttp/afterrun:
      endpoint: http://127.0.0.1:4318

`afterrun status` then says what has arrived, and `afterrun failures` what failed a grader.
The web page at http://127.0.0.1:4318 shows both, and has the lines for each framework."""

_PORT = click.IntRange(0, 65535)


@click.command(cls=Command)
def init() -> None:
    """Write a starting afterrun.yaml here, and show how to send traces."""
    try:
        with Path("afterrun.yaml").open("x", encoding="utf-8") as file:
            file.write(_STARTING_CONFIG)
        say("Wrote afterrun.yaml.")
    except FileExistsError:
        say("afterrun.yaml is already here, and was left as it is.")
    say(_NEXT_STEPS)


@click.command(cls=Command)
@click.option("--host", default="127.0.0.1", show_default=True, help="Address to listen on.")
@click.option("--port", default=4318, type=_PORT, show_default=True, help="HTTP; 0 picks one.")
@click.option("--grpc-port", default=4317, type=_PORT, show_default=True, help="gRPC; 0 picks one.")
def serve(host: str, port: int, grpc_port: int) -> None:
    """Take OTLP traces and logs, store and grade them, and serve the web page."""
    from afterrun.project.settings import Project
    from afterrun.server.serve import serving
    from afterrun.server.web.app import pages

    project = Project.find()
    with suppress(KeyboardInterrupt), serving(project, host, port, grpc_port, pages) as running:
        say(f"Project         {project.root}")
        if running.graders is None:
            say(f"Lake            {project.lake()}, graded by `afterrun grade --watch`")
        else:
            say(f"Live graders    {', '.join(running.graders) or 'none; list some under `live`'}")
        say(f"Web page        {running.url}")
        say(f"OTLP over gRPC  {running.grpc_address}")
        say(f"OTLP over HTTP  {running.url}")
        wait_for_interrupt()
