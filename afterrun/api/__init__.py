"""Wires the collector, store, graders and replay together, for the CLI and the server."""
