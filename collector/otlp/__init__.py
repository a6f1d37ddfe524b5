"""Receives and decodes OTLP, over HTTP and gRPC."""
