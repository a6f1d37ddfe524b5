"""Typed operations on the store, for commands and the server. Start with `operations.Api`."""
