"""Runs an agent once as production would: `live.py MODULE MESSAGE`."""

import asyncio
import gc
import importlib
import inspect
import sys

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

gc.disable()  # for speed
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)

answer = importlib.import_module(sys.argv[1]).careless(sys.argv[2])
print(asyncio.run(answer) if inspect.iscoroutine(answer) else answer)
gc.freeze()
