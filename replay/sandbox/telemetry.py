"""Inside a trial's process: the agent's spans go to the runner, and nowhere else."""

import os
import sys
from collections.abc import Callable
from typing import Any

from wrapt import register_post_import_hook

from afterrun.sdk.trial import TRIAL_URL


def keep_traces_here() -> None:
    """The Agents SDK uploads to the host that also serves the model, so no socket guard can tell.

    Its own switch would turn off the spans that instrumentations make from its traces too.
    """

    def disarm(processors: Any) -> None:
        if exporter := getattr(processors, "BackendSpanExporter", None):
            exporter.export = exporter._export_with_deadline = lambda *args, **kwargs: None

    register_post_import_hook(disarm, "agents.tracing.processors")


def collect_spans() -> Callable[[], object]:
    """For an agent that is instrumented, but leaves it to its host to set an exporter up.

    Returns a function that sends the spans that have ended.
    """
    if "opentelemetry.trace" not in sys.modules:
        return lambda: None
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(TracerProvider())
    if not isinstance(provider := trace.get_tracer_provider(), TracerProvider):
        return lambda: None
    processor = BatchSpanProcessor(OTLPSpanExporter(f"{os.environ[TRIAL_URL]}/v1/traces"))
    provider.add_span_processor(processor)
    return processor.force_flush
