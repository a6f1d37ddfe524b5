"""Plays production: `python -m support.traffic [answer|careless]` serves a customer per order."""

import sys

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from support import agent, shop


def main(name: str = "answer") -> None:
    provider = TracerProvider(resource=Resource.create({"service.name": "support-agent"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    for order_id in shop.ORDERS:
        getattr(agent, name)(f"Quero trocar o endereço do pedido {order_id} para Av. Brasil, 200.")
    provider.shutdown()
    print(f"Served {len(shop.ORDERS)} customers.")


if __name__ == "__main__":
    main(*sys.argv[1:])
